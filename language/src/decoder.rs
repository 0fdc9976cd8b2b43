//! The graph of a model of any family. The tokens of all sequences share one flat axis.

use std::sync::Arc;

use hetr_graph::op::PagedAttention;
use hetr_graph::{Contents, Stored};
use hetr_runtime::{Axis, DType, Graph, Tensor};
use hetr_train::internal::WeightsExt;
use hetr_train::nn::{Embedding, LayerNorm, Linear, Weights};

use super::LanguageModel;
use super::description::{Description, Experts, Layer};
use super::family::Style;
use super::pages::{PAGE, Pool};
use super::tensors::HEAD_WEIGHT;

/// The open axis of the tokens of a call.
pub const TOKENS: &str = "batch";
/// That of those whose logits are wanted.
pub const OUTPUTS: &str = "output";
/// The cache of a layer is two variables, of which one has a name that ends so.
pub const KEYS: &str = "cache.keys";

/// The inputs that turn the first and the second element of each pair of a rotary.
pub fn rotary_inputs(rotary: usize) -> [String; 2] {
    ["first", "second"].map(|element| format!("rotary.{rotary}.{element}"))
}

/// The inputs that say where each token goes in a pool, and where the pages of each sequence are.
pub fn pool_inputs(pool: usize) -> [String; 2] {
    ["slots", "pages"].map(|name| format!("{name}.{pool}"))
}

/// The first value of a cache.
struct Blank;

impl Contents for Blank {
    fn read(&self, _: usize, bytes: &mut [u8]) -> Result<(), String> {
        bytes.fill(0);
        Ok(())
    }

    fn is_blank(&self) -> bool {
        true
    }
}

struct Decoder<'a, 'g> {
    g: &'g Graph,
    model: &'a LanguageModel,
    description: &'a Description,
    cache_dtype: DType,
    tokens: Axis<'g>,
    width: Axis<'g>,
    positions: Tensor<'g>,
    sequences: Tensor<'g>,
    pools: Vec<(Pool, [Tensor<'g>; 2])>,
    rotaries: Vec<[Tensor<'g>; 2]>,
}

/// The logits of the tokens that the input `outputs` picks. If it `copies_table`, an output layer
/// that is tied to the embedding has a variable of its own.
pub fn build<'g>(
    g: &'g Graph,
    model: &LanguageModel,
    cache_dtype: DType,
    copies_table: bool,
) -> Tensor<'g> {
    let (description, tokens) = (&*model.description, g.open_axis(TOKENS));
    let [ids, positions, sequences] =
        ["tokens", "positions", "sequences"].map(|name| g.input::<i32>(name, tokens));
    let table = [g.axis("sequence", model.batch), g.axis("page", model.context.div_ceil(PAGE))];
    let pools = model.pools().into_iter().enumerate().map(|(at, pool)| {
        let [slots, pages] = pool_inputs(at);
        (pool, [g.input::<i32>(&slots, tokens), g.input::<i32>(&pages, table)])
    });
    let rotaries = description.rotaries.iter().enumerate().map(|(at, rotary)| {
        let axes = [tokens, g.axis("element", 2), g.axis("pair", rotary.pairs())];
        rotary_inputs(at).map(|name| g.input::<f32>(&name, axes))
    });
    let decoder = Decoder {
        g,
        model,
        description,
        cache_dtype,
        tokens,
        width: g.axis("width", description.width),
        positions,
        sequences,
        pools: pools.collect(),
        rotaries: rotaries.collect(),
    };
    decoder.logits(ids, g.input::<i32>("outputs", g.open_axis(OUTPUTS)), copies_table)
}

fn scaled(x: Tensor<'_>, factor: f64) -> Tensor<'_> {
    if factor == 1.0 { x } else { x * factor }
}

impl<'g> Decoder<'_, 'g> {
    fn weights(&self) -> &Weights {
        &self.model.weights
    }

    fn logits(&self, ids: Tensor<'g>, outputs: Tensor<'g>, copies_table: bool) -> Tensor<'g> {
        let &Self { g, description, width, .. } = self;
        let (names, vocabulary) =
            (&description.family.names, g.axis("token", description.vocabulary));
        // As in Transformers, a tied weight may be saved under either name, and a file with two
        // that differ unties them.
        let (table_weight, weights) =
            (format!("{}.weight", names.embedding), self.weights().clone());
        let is_tied = description.is_tied && !weights.differ([HEAD_WEIGHT, &table_weight]);
        let weights = if is_tied { weights.or_from(&table_weight, HEAD_WEIGHT) } else { weights };
        let table = Embedding::new(names.embedding, vocabulary, width).weights(&weights);
        let mut x = scaled(table.apply(ids).cast(DType::F32), description.embedding_scale);
        if description.family.style == Style::Gpt2 {
            let places = Embedding::new("wpe", g.axis("place", description.context), width);
            x = x + places.weights(&weights).apply(self.positions).cast(DType::F32);
        }
        for (number, layer) in description.layers.iter().enumerate() {
            x = g.scope(&format!("{}.{number}", names.layers), || self.layer(layer, x));
        }
        let x = self.norm(names.last_norm, width, x.gather(self.tokens, outputs));
        let head = Linear::new("lm_head", width, vocabulary).no_bias().outputs_first();
        let logits = match (is_tied, copies_table) {
            (false, _) => head.weights(&weights).apply(x),
            (true, false) => table.scores(x),
            (true, true) => {
                let weights = weights.or_from(HEAD_WEIGHT, &table_weight);
                Embedding::new("lm_head", vocabulary, width).weights(&weights).scores(x)
            }
        };
        let logits = self
            .deltas("lm_head", [&[width], &[vocabulary]], x)
            .fold(logits, |sum, delta| sum + delta);
        let logits = scaled(logits, description.logit_divisor.recip());
        description.logit_cap.map_or(logits, |cap| (logits / cap).tanh() * cap)
    }

    fn layer(&self, layer: &Layer, x: Tensor<'g>) -> Tensor<'g> {
        let (&Self { g, description, width, .. }, names) = (self, &self.description.family.names);
        let add =
            |at: usize, scope: &str, x: Tensor<'g>, branch: &dyn Fn(Tensor<'g>) -> Tensor<'g>| {
                let normal = self.norm(names.norms[at], width, x);
                let y = g.scope(scope, || branch(normal));
                let y = names.post_norms.map_or(y, |norms| self.norm(norms[at], width, y));
                x + scaled(y, description.residual_scale)
            };
        let x = add(0, names.attention, x, &|x| self.attention(layer, x));
        add(1, "mlp", x, &|x| match description.experts.filter(|_| layer.has_experts) {
            Some(experts) => self.experts(experts, x),
            None => self.mlp(x),
        })
    }

    fn norm(&self, name: &str, axis: Axis<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let &Description { family, epsilon, gain_offset, .. } = self.description;
        if family.style == Style::Gpt2 {
            return LayerNorm::new(name, axis).epsilon(epsilon).weights(self.weights()).apply(x);
        }
        self.g.scope(name, || {
            let gain = self.weights().variable(self.g, "weight", &[axis]).cast(DType::F32);
            x.rms_norm(axis, epsilon) * if gain_offset == 0.0 { gain } else { gain + gain_offset }
        })
    }

    /// What each adapter adds to a linear layer.
    fn deltas(
        &self,
        name: &str,
        axes: [&[Axis<'g>]; 2],
        x: Tensor<'g>,
    ) -> impl Iterator<Item = Tensor<'g>> {
        self.model.adapters.iter().filter_map(move |adapter| adapter.delta(name, axes, x))
    }

    /// The model's own part of a linear layer.
    fn base(
        &self,
        name: &str,
        [from, to]: [&[Axis<'g>]; 2],
        has_bias: bool,
        x: Tensor<'g>,
    ) -> Tensor<'g> {
        let layer = Linear::new(name, from, to).weights(self.weights());
        let layer = if self.description.outputs_first { layer.outputs_first() } else { layer };
        if has_bias { layer } else { layer.no_bias() }.apply(x)
    }

    fn linear(
        &self,
        name: &str,
        axes: [&[Axis<'g>]; 2],
        has_bias: bool,
        x: Tensor<'g>,
    ) -> Tensor<'g> {
        let base = self.base(name, axes, has_bias, x);
        self.deltas(name, axes, x).fold(base, |sum, delta| sum + delta)
    }

    fn attention(&self, layer: &Layer, x: Tensor<'g>) -> Tensor<'g> {
        let &Self { g, description, width, .. } = self;
        let (head, head_dim) =
            (g.axis("head", description.heads), g.axis("depth", description.head_dim));
        let (grouped, biases) =
            ([head, g.axis("group", description.group), head_dim], description.biases);
        let turned = |name: &str, to: &[Axis<'g>]| {
            let (projection, axes) = (&format!("{name}_proj"), [&[width][..], to]);
            let (base, deltas) =
                (self.base(projection, axes, biases.qkv, x), self.deltas(projection, axes, x));
            let mut y = deltas.fold(base, |sum, delta| sum + self.in_stored_order(delta, head_dim));
            if description.family.has_head_norms {
                y = self.norm(&format!("{name}_norm"), head_dim, y);
            }
            self.rotaries.get(layer.rotary).map_or(y, |&factors| self.rotate(y, head_dim, factors))
        };
        let (queries, keys) = (turned("q", &grouped), turned("k", &[head, head_dim]));
        let values = self.linear("v_proj", [&[width], &[head, head_dim]], biases.qkv, x);

        let pool = self.pools.iter().find(|(pool, _)| pool.window == layer.window);
        let &(Pool { total, .. }, [slots, pages]) = pool.expect("each window has a pool");
        let slot = g.axis("slot", total * PAGE);
        let cache = [(KEYS, keys), ("cache.values", values)].map(|(name, new)| {
            let blank = Stored { file: None, contents: Arc::new(Blank) };
            let held = g.variable_from(
                name,
                g.stored(name, blank, self.cache_dtype, &[head, slot, head_dim]),
            );
            let slots = slots.broadcast([head, self.tokens]);
            let all = held.freeze().scatter(slot, slots, new.cast(self.cache_dtype));
            all.with_update(held.assign(all))
        });
        let op =
            PagedAttention::new(PAGE, description.score_scale, layer.window, description.score_cap);
        let mixed = queries.paged_attention(op, cache, [self.positions, self.sequences, pages]);
        self.linear(description.family.names.output, [&grouped, &[width]], biases.output, mixed)
    }

    /// Vectors whose pairs are half a vector apart, as the model's own weights give them.
    fn in_stored_order(&self, x: Tensor<'g>, head_dim: Axis<'g>) -> Tensor<'g> {
        if !self.description.is_interleaved {
            return x;
        }
        let (element, pair) =
            (self.g.axis("element", 2), self.g.axis("pair", self.description.head_dim / 2));
        x.unflatten(head_dim, [element, pair]).flatten([pair, element], &head_dim.name())
    }

    /// Turns the first elements along `head_dim`, the last axis. Their pairs end up half of them
    /// apart whatever their order was, which no product of a query and a key can tell.
    fn rotate(&self, x: Tensor<'g>, head_dim: Axis<'g>, factors: [Tensor<'g>; 2]) -> Tensor<'g> {
        let axes = x.axes();
        let (&[_, element, pair], [outer @ .., _]) = (&factors[0].axes()[..], &axes[..]) else {
            return x;
        };
        let (len, whole) = (2 * pair.len().unwrap_or(0), self.description.head_dim);
        let turning = if len < whole { x.slice(head_dim, ..len) } else { x };
        let order = if self.description.is_interleaved { [pair, element] } else { [element, pair] };
        let pairs = turning.unflatten(head_dim, order);
        let [first, second] = [0, 1].map(|at| {
            let own = pairs.slice(element, at..at + 1).reshape([outer, &[pair]].concat());
            own.broadcast([outer, &[element, pair]].concat()) * factors[at]
        });
        let turned = (first + second).reshape(turning.axes());
        if len < whole {
            self.g.concat([turned, x.slice(head_dim, len..)], head_dim)
        } else {
            turned
        }
    }

    fn mlp(&self, x: Tensor<'g>) -> Tensor<'g> {
        let &Description { family, hidden, activation, biases, .. } = self.description;
        let (width, hidden) = (&[self.width][..], &[self.g.axis("hidden", hidden)][..]);
        let up = |name| self.linear(name, [width, hidden], biases.mlp, x);
        let y = match family.style {
            Style::Gpt2 => activation.apply(up(family.names.up)),
            _ => activation.apply(up("gate_proj")) * up(family.names.up),
        };
        self.linear(family.names.down, [hidden, width], biases.mlp, y)
    }

    fn experts(&self, experts: Experts, x: Tensor<'g>) -> Tensor<'g> {
        let &Self { g, width, .. } = self;
        let (expert, hidden) = (g.axis("expert", experts.count), g.axis("hidden", experts.hidden));
        // Under another name, so that a split of the experts leaves the router whole.
        let route = g.axis("route", experts.count);
        let scores = self.linear("gate", [&[width], &[route]], false, x);
        let (shares, choices) = match experts.normalises {
            true => {
                let (best, choices) = scores.top_k(route, experts.chosen);
                (best.softmax(route), choices)
            }
            false => scores.softmax(route).top_k(route, experts.chosen),
        };
        let mixture = || {
            let sides = [("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)];
            let weights = sides.map(|(name, outputs, inputs)| {
                self.weights().matrices(
                    g,
                    &format!("{name}_proj.weight"),
                    [expert, outputs, inputs],
                )
            });
            x.experts([choices, shares], weights, self.description.activation)
        };
        g.scope("experts", || match &self.model.expert_devices {
            Some(devices) => g.on(devices.clone().parallel(expert), mixture),
            None => mixture(),
        })
    }
}
