//! A model on its devices. It reads tokens of any sequences into the cache, and gives their logits.

use std::collections::HashSet;
use std::path::Path;

use hetr_runtime::internal::{ComputationExt, TransformerExt, errors};
use hetr_runtime::{
    Computation, DType, Error, Feed, Graph, GraphError, Plan, Precision, Result, Transformer,
};
use hetr_train::internal::WeightsExt;
use hetr_train::nn::Weights;
use ndarray::{Array1, Array3};

use super::decoder::{self, KEYS, OUTPUTS, TOKENS};
use super::pages::Pages;
use super::{LanguageModel, tensors};

/// The most tokens in one call.
pub const CHUNK: usize = 256;
/// In a pipeline a prompt is about this many chunks for each stage, and none is shorter than this.
const CHUNKS_PER_STAGE: usize = 4;
const MIN_CHUNK: usize = 48;
/// The calls whose inputs are made, and sent to a pipeline, at once.
const IN_FLIGHT: usize = 16;
/// Long calls are padded to a multiple of this, so that few lengths are ever compiled.
const PADDING: usize = 8;
const LOGITS: &str = "logits";

/// One that the model is to read, after all before it in its sequence.
#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    pub sequence: usize,
    pub position: usize,
    /// See [`Description::is_long`](crate::description::Description::is_long).
    pub is_long: bool,
    pub wants_logits: bool,
}

pub struct Engine {
    pub model: LanguageModel,
    /// Those of each pool, with the names of its inputs.
    pages: Vec<(Pages, [String; 2])>,
    graph: Graph,
    computation: Computation,
    stages: usize,
    /// The tokens of the longest call that may fit the memory budget.
    chunk: usize,
    /// The tokens and the outputs of the largest call so far.
    largest: [usize; 2],
    _hetr: Transformer,
}

/// The inputs of one call.
struct Inputs {
    integers: Vec<(&'static str, Array1<i32>)>,
    /// For each pool.
    slots: Vec<Array1<i32>>,
    factors: Vec<(String, Array3<f32>)>,
    lengths: [usize; 2],
}

fn padded(count: usize) -> usize {
    if count < PADDING { count.next_power_of_two() } else { count.next_multiple_of(PADDING) }
}

/// Refuses tensors that the graph has not taken.
fn check_used(
    weights: &Weights,
    path: &Path,
    problem: &str,
    is_spare: fn(&str) -> bool,
) -> Result<()> {
    let mut unused = weights.unused();
    unused.retain(|name| !is_spare(name));
    let [name, others @ ..] = &unused[..] else { return Ok(()) };
    let name = weights.describe(name).map_or(&**name, |(origin, _)| origin);
    let more =
        if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    Err(errors::file(
        path.into(),
        format!("{problem} the tensor {name:.200?}{more} of the weights"),
    ))
}

impl Engine {
    pub fn start(mut model: LanguageModel, hetr: Transformer) -> Result<Self> {
        model.weights = model.weights.afresh();
        let cache_dtype = match hetr.session()?.config.precision {
            _ if model.is_gguf => DType::F16,
            Precision::Bf16 => DType::BF16,
            _ => DType::F32,
        };
        let graph = Graph::new();
        // Tokens have been checked, and padding relies on indices that are outside their tables.
        graph.trust_indices();
        let logits = decoder::build(&graph, &model, cache_dtype).named(LOGITS);
        // The user wrote the files and not the graph, so where the op was made is of no help.
        graph.check().map_err(|error| match error {
            GraphError::Op { problem, .. } if problem.contains(".lora_") => {
                Error::Setting(format!("an adapter is for another model: {problem}"))
            }
            GraphError::Op { problem, .. } => errors::file(
                model.config.clone(),
                format!("it does not fit the weights: {problem}"),
            ),
            other => other.into(),
        })?;
        check_used(&model.weights, &model.config, "it has no place for", tensors::is_spare)?;
        for adapter in &model.adapters {
            let problem = "it is for another model, or changes more than linear layers outside experts: there is no place for";
            // PEFT saves a frozen copy of an output layer that it adapts.
            let is_spare = |name: &str| name == "lm_head.base_layer.weight";
            check_used(&adapter.weights, &adapter.path, problem, is_spare)?;
        }

        // The first plan decides the placement, so it is that of the call that is made most.
        let (computation, step) = (hetr.computation([logits])?, padded(model.batch).min(CHUNK));
        computation.plan_for(&[(TOKENS, step), (OUTPUTS, step)])?;
        let stages = {
            let session = hetr.session()?;
            let caches = session.homes.iter().filter(|(name, _)| name.ends_with(KEYS));
            HashSet::<_>::from_iter(caches.map(|(_, home)| &home.placement.mesh)).len()
        };
        let pages =
            |(at, pool)| (Pages::new(model.batch, model.context, pool), decoder::pool_inputs(at));
        let pages = model.pools().into_iter().enumerate().map(pages).collect();
        let mut engine = Self {
            model,
            pages,
            graph,
            computation,
            stages,
            chunk: CHUNK,
            largest: [step; 2],
            _hetr: hetr,
        };
        let nothing = engine.inputs(&[], [step; 2])?;
        engine.computation.run(engine.feeds(&nothing))?;
        Ok(engine)
    }

    /// Forgets a sequence.
    pub fn release(&mut self, sequence: usize) {
        self.pages.iter_mut().for_each(|(pages, _)| pages.release(sequence));
    }

    /// That of one step of decoding.
    pub fn plan(&self) -> Result<Plan> {
        let step = padded(self.model.batch).min(CHUNK);
        self.computation.plan_for(&[(TOKENS, step), (OUTPUTS, step)])
    }

    pub fn largest_plan(&self) -> Result<Plan> {
        self.computation.plan_for(&[(TOKENS, self.largest[0]), (OUTPUTS, self.largest[1])])
    }

    /// The length of each call for `count` tokens. All are alike, so that one plan serves.
    fn chunk_for(&self, count: usize) -> usize {
        let overlapping = (count / (CHUNKS_PER_STAGE * self.stages)).max(MIN_CHUNK);
        let most = if self.stages > 1 { overlapping.min(self.chunk) } else { self.chunk };
        padded(count.div_ceil(count.div_ceil(most).max(1))).min(self.chunk)
    }

    /// Reads `tokens` in order, and calls `take` with each that wants its logits.
    pub fn read(
        &mut self,
        mut tokens: &[Token],
        mut take: impl FnMut(&Token, &[f32]) -> Result<()>,
    ) -> Result<()> {
        let mut len = self.chunk_for(tokens.len());
        while !tokens.is_empty() {
            let chunks = tokens.chunks(len).take(if self.stages > 1 { IN_FLIGHT } else { 1 });
            let inputs = chunks.clone().map(|chunk| {
                // A stage that waited for logits could not go on. Elsewhere, one more plan costs more.
                let outputs = match chunk.iter().filter(|token| token.wants_logits).count() {
                    0 if self.stages > 1 => 0,
                    count => padded(count).min(len),
                };
                self.inputs(chunk, [len, outputs])
            });
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            let feeds = Vec::from_iter(inputs.iter().map(|inputs| self.feeds(inputs)));
            let all = match self.computation.run_all(&feeds) {
                Err(Error::OverBudget { .. }) if len > 1 => {
                    drop(feeds);
                    self.chunk = len / 2;
                    len = self.chunk_for(tokens.len());
                    continue;
                }
                outcome => outcome?,
            };
            drop(feeds);
            self.largest = inputs.iter().map(|inputs| inputs.lengths).fold(self.largest, Ord::max);
            let output = self.graph.tensor(LOGITS).expect("it was named when the graph was built");
            for (chunk, results) in chunks.zip(all) {
                let logits = results.get::<f32>(output)?;
                let rows = logits.as_slice().expect("results are dense");
                let rows = rows.chunks(self.model.description.vocabulary);
                let mut wanted = chunk.iter().filter(|token| token.wants_logits).zip(rows);
                wanted.try_for_each(|(token, logits)| take(token, logits))?;
                tokens = &tokens[chunk.len()..];
            }
        }
        Ok(())
    }

    /// Padding is at the position and the slot -1, so it sees no key and leaves none.
    fn inputs(&mut self, tokens: &[Token], lengths @ [len, outputs]: [usize; 2]) -> Result<Inputs> {
        let array = |len, values: &mut dyn Iterator<Item = i32>| {
            Array1::from_iter(values.chain(std::iter::repeat(-1)).take(len))
        };
        let of = |value: fn(&Token) -> usize| {
            array(len, &mut tokens.iter().map(|own| value(own) as i32))
        };
        let wanted = (0..).zip(tokens).filter(|(_, token)| token.wants_logits);
        let integers = vec![
            ("tokens", of(|token| token.id as usize)),
            ("positions", of(|token| token.position)),
            ("sequences", of(|token| token.sequence)),
            ("outputs", array(outputs, &mut wanted.map(|(at, _)| at))),
        ];
        let slots = self.pages.iter_mut().map(|(pages, _)| {
            let slots = tokens.iter().map(|token| pages.slot(token.sequence, token.position));
            Some(array(len, &mut slots.collect::<Option<Vec<_>>>()?.into_iter()))
        });
        let slots = slots.collect::<Option<_>>();
        let slots =
            slots.ok_or_else(|| Error::Data("the cache has no room for more tokens".into()))?;
        let mut factors = Vec::new();
        for (number, rotary) in self.model.description.rotaries.iter().enumerate() {
            let [mut first, mut second] = [(); 2].map(|()| Array3::zeros((len, 2, rotary.pairs())));
            for (at, token) in tokens.iter().enumerate() {
                for (pair, [cos, sin]) in rotary.at(token.position, token.is_long).enumerate() {
                    (first[[at, 0, pair]], second[[at, 0, pair]]) = (cos, -sin);
                    (first[[at, 1, pair]], second[[at, 1, pair]]) = (sin, cos);
                }
            }
            factors.extend(decoder::rotary_inputs(number).into_iter().zip([first, second]));
        }
        Ok(Inputs { integers, slots, factors, lengths })
    }

    fn feeds<'a>(&'a self, inputs: &'a Inputs) -> Vec<Feed<'a>> {
        let integers = inputs.integers.iter().map(|(name, array)| Feed::new(name, array));
        let factors = inputs.factors.iter().map(|(name, array)| Feed::new(name, array));
        let pools = self.pages.iter().zip(&inputs.slots).flat_map(|((pages, names), slots)| {
            [Feed::new(&names[0], slots), Feed::new(&names[1], &pages.table)]
        });
        integers.chain(factors).chain(pools).collect()
    }
}
