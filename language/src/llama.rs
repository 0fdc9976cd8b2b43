//! Llama: rotary positions, RMS norm, grouped-query attention and a gated MLP.

use std::io;

use hetr_runtime::{Axis, Tensor};
use hetr_train::nn::{Cache, Linear, RmsNorm};

use super::family::{Activation, Family, Head, Step, divide};
use super::keys::Keys;
use super::rotary::Rotary;

#[derive(Debug)]
pub struct Llama {
    tokens: usize,
    context: usize,
    layers: usize,
    width: usize,
    /// Those of keys and values, each of which serves a `group` of queries.
    heads: usize,
    group: usize,
    head_dim: usize,
    hidden: usize,
    epsilon: f64,
    activation: Activation,
    rotary: Rotary,
    has_attention_bias: bool,
    has_mlp_bias: bool,
    is_tied: bool,
}

impl Llama {
    pub fn new(keys: &mut Keys) -> io::Result<Self> {
        let (width, queries) =
            (keys.size("hidden_size", None)?, keys.size("num_attention_heads", None)?);
        let (heads, head_dim) =
            (keys.size("num_key_value_heads", queries)?, keys.size("head_dim", width / queries)?);
        let context = keys.size("max_position_embeddings", 2048)?;
        Ok(Self {
            tokens: keys.size("vocab_size", None)?,
            context,
            layers: keys.layers("num_hidden_layers")?,
            width,
            heads,
            group: divide(("num_attention_heads", queries), ("num_key_value_heads", heads))?,
            head_dim,
            hidden: keys.size("intermediate_size", None)?,
            epsilon: keys.positive("rms_norm_eps", 1e-6)?,
            activation: keys.take("hidden_act")?.unwrap_or(Activation::Silu),
            rotary: Rotary::new(keys, head_dim, context)?,
            has_attention_bias: keys.take("attention_bias")?.unwrap_or(false),
            has_mlp_bias: keys.take("mlp_bias")?.unwrap_or(false),
            is_tied: keys.take("tie_word_embeddings")?.unwrap_or(false),
        })
    }
}

impl Family for Llama {
    fn prefix(&self) -> &'static str {
        "model."
    }

    fn max_context(&self) -> usize {
        self.context
    }

    fn vocabulary(&self) -> usize {
        self.tokens
    }

    fn build<'g>(&self, step: &Step<'g>) -> (Tensor<'g>, Head<'g>) {
        let (g, weights) = (step.tokens.graph(), &step.weights);
        let (width, hidden) = (g.axis("width", self.width), g.axis("hidden", self.hidden));
        let (head, head_dim) = (g.axis("head", self.heads), g.axis("depth", self.head_dim));
        let grouped = [head, g.axis("group", self.group), head_dim];
        let norm =
            |name, x| RmsNorm::new(name, width).epsilon(self.epsilon).weights(weights).apply(x);
        let linear = |name, from: &[Axis<'g>], to: &[Axis<'g>], has_bias: bool, x| {
            let layer = Linear::new(name, from, to).outputs_first().weights(weights);
            if has_bias { layer } else { layer.no_bias() }.apply(x)
        };

        let (mut x, logits) =
            step.embed("embed_tokens", [g.axis("token", self.tokens), width], self.is_tied);
        let rotate = self.rotary.at(step.positions, head_dim);
        let attention = |x| {
            let project =
                |name, to: &[Axis<'g>]| linear(name, &[width], to, self.has_attention_bias, x);
            let (q, k, v) = (
                project("q_proj", &grouped),
                project("k_proj", &[head, head_dim]),
                project("v_proj", &[head, head_dim]),
            );
            let cache = Cache::new("cache", step.along, head_dim, step.context);
            let mixed = cache.attend([rotate(q), rotate(k), v], step.positions);
            linear("o_proj", &grouped, &[width], self.has_attention_bias, mixed)
        };
        let mlp = |x| {
            let [gate, up] = ["gate_proj", "up_proj"]
                .map(|name| linear(name, &[width], &[hidden], self.has_mlp_bias, x));
            linear(
                "down_proj",
                &[hidden],
                &[width],
                self.has_mlp_bias,
                self.activation.apply(gate) * up,
            )
        };
        for layer in 0..self.layers {
            g.scope(&format!("layers.{layer}"), || {
                let normal = norm("input_layernorm", x);
                x = x + g.scope("self_attn", || attention(normal));
                let normal = norm("post_attention_layernorm", x);
                x = x + g.scope("mlp", || mlp(normal));
            });
        }
        (norm("norm", x), logits)
    }
}
