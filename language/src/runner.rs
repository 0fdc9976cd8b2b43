//! A model on its devices. It reads tokens of any sequences into the cache, and gives their logits.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use hetr_runtime::internal::{ComputationExt, Submitted, TransformerExt, errors};
use hetr_runtime::{
    Builder, Computation, DType, Error, Feed, Graph, GraphError, Plan, Precision, Result,
    Transformer,
};
use hetr_train::internal::WeightsExt;
use hetr_train::nn::Weights;
use ndarray::{Array1, Array3};

use super::cache::Cache;
use super::decoder::{self, KEYS, OUTPUTS, TOKENS};
use super::{LanguageModel, tensors};

/// The most tokens in one call.
pub const CHUNK: usize = 256;
/// In a pipeline a prompt is about this many chunks for each stage, and none is shorter than this.
const CHUNKS_PER_STAGE: usize = 4;
const MIN_CHUNK: usize = 48;
/// The chunks in one batch of a pipeline that cannot work on several batches.
const CHUNKS_AT_ONCE: usize = 16;
/// Long calls are padded to a multiple of this, so that few lengths are ever compiled.
const PADDING: usize = 8;
/// The lengths that are compiled ahead.
const LENGTHS: [usize; 15] = [1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, CHUNK];
/// With more padding than this, it is quicker to leave some tokens to the next call.
const MAX_PADDING: usize = 12;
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

/// The tokens and the outputs of a call, with their padding. Each has a plan of its own.
type Shape = [usize; 2];

pub struct Runner {
    pub model: LanguageModel,
    graph: Graph,
    computation: Computation,
    /// The names of the inputs of each pool.
    pool_inputs: Vec<[String; 2]>,
    stages: usize,
    /// Whether the stages of a pipeline can work on different batches.
    overlaps: bool,
    /// The tokens of the longest call that may fit the memory budget.
    chunk: usize,
    /// Those that have been compiled.
    shapes: BTreeSet<Shape>,
    /// Whether calls must make do with them.
    is_compiled_ahead: bool,
    hetr: Transformer,
}

/// Tokens that the devices have been given.
pub struct Batch {
    calls: Submitted,
    /// How many of each call want their logits.
    outputs: Vec<usize>,
}

/// The inputs of one call.
struct Inputs {
    integers: Vec<(&'static str, Array1<i32>)>,
    /// For each pool.
    slots: Vec<Array1<i32>>,
    factors: Vec<(String, Array3<f32>)>,
}

fn padded(count: usize) -> usize {
    if count < PADDING { count.next_power_of_two() } else { count.next_multiple_of(PADDING) }
}

fn lengths([tokens, outputs]: Shape) -> [(&'static str, usize); 2] {
    [(TOKENS, tokens), (OUTPUTS, outputs)]
}

fn outputs(tokens: &[Token]) -> usize {
    tokens.iter().filter(|token| token.wants_logits).count()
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

impl Runner {
    /// One that compiles a plan when a call needs it.
    pub fn start(model: &LanguageModel, settings: Builder) -> Result<Self> {
        let runner = Self::place(model.clone(), settings.build()?, false)?;
        runner.warm_up()?;
        Ok(runner)
    }

    /// One that never compiles again.
    pub fn start_for_serving(model: &LanguageModel, settings: &Builder) -> Result<Self> {
        let hetr = settings.clone().build()?;
        let division = hetr.session()?.config.division.clone();
        // With one table for both ends, the first stage would wait for the last.
        let copies_table = model.description.is_tied
            && model.batch > 1
            && division.devices.len() > 1
            && division.split.may_be_pipeline();
        let mut runner = match Self::place(model.clone(), hetr, copies_table) {
            Err(Error::OverBudget { .. } | Error::NothingFits { .. }) if copies_table => {
                Self::place(model.clone(), settings.clone().build()?, false)
            }
            placed => placed,
        }?;
        runner.warm_up()?;
        let step = runner.step()[0];
        for len in LENGTHS {
            let few = (len > step).then_some(usize::from(runner.stages == 1));
            let shapes = [len.min(step)].into_iter().chain(few).map(|outputs| [len, outputs]);
            match shapes.clone().try_for_each(|shape| runner.computation.prepare(&lengths(shape))) {
                Err(Error::OverBudget { .. }) => break,
                prepared => prepared.map(|()| runner.shapes.extend(shapes))?,
            }
        }
        Ok(Self { chunk: runner.largest()[0], is_compiled_ahead: true, ..runner })
    }

    fn place(mut model: LanguageModel, hetr: Transformer, copies_table: bool) -> Result<Self> {
        model.weights = model.weights.afresh();
        let cache_dtype = match hetr.session()?.config.precision {
            _ if model.is_gguf => DType::F16,
            Precision::Bf16 => DType::BF16,
            _ => DType::F32,
        };
        let graph = Graph::new();
        // Tokens have been checked, and padding relies on indices that are outside their tables.
        graph.trust_indices();
        let logits = decoder::build(&graph, &model, cache_dtype, copies_table).named(LOGITS);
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

        let mut runner = Self {
            computation: hetr.computation([logits])?,
            pool_inputs: (0..model.pools().len()).map(decoder::pool_inputs).collect(),
            model,
            graph,
            stages: 1,
            overlaps: false,
            chunk: CHUNK,
            shapes: BTreeSet::new(),
            is_compiled_ahead: false,
            hetr,
        };
        // The first plan decides the placement, so it is that of the call that is made most.
        runner.plan()?;
        runner.shapes.insert(runner.step());
        let session = runner.hetr.session()?;
        let caches = session.homes.iter().filter(|(name, _)| name.ends_with(KEYS));
        runner.stages = HashSet::<_>::from_iter(caches.map(|(_, home)| &home.placement.mesh)).len();
        runner.overlaps = runner.stages > 1 && session.can_overlap_calls();
        drop(session);
        Ok(runner)
    }

    fn warm_up(&self) -> Result<()> {
        let cache = self.model.new_cache();
        self.computation.run(self.feeds(&self.inputs(&[], self.step(), &cache), &cache)).map(drop)
    }

    /// Fails if a device has been lost.
    pub fn check_devices(&self) -> Result<()> {
        let mut session = self.hetr.session()?;
        let devices = Vec::from_iter(session.devices.iter().cloned());
        session.memories(&devices).map(drop)
    }

    /// That of one step of decoding.
    fn step(&self) -> Shape {
        [padded(self.model.batch).min(CHUNK); 2]
    }

    fn largest(&self) -> Shape {
        self.shapes.last().copied().unwrap_or(self.step())
    }

    pub fn plan(&self) -> Result<Plan> {
        self.computation.plan_for(&lengths(self.step()))
    }

    pub fn largest_plan(&self) -> Result<Plan> {
        self.computation.plan_for(&lengths(self.largest()))
    }

    /// How many batches its devices can work on at once.
    pub fn concurrency(&self) -> usize {
        if self.overlaps { self.stages } else { 1 }
    }

    /// The length of the calls for `count` tokens. They are alike, so that one plan serves.
    pub fn chunk_for(&self, count: usize) -> usize {
        let overlapping = (count / (CHUNKS_PER_STAGE * self.stages)).max(MIN_CHUNK);
        let most = if self.stages > 1 { overlapping.min(self.chunk) } else { self.chunk };
        match self.is_compiled_ahead {
            true => most,
            false => padded(count.div_ceil(count.div_ceil(most).max(1))).min(self.chunk),
        }
    }

    /// How many of `count` tokens the next batch should have, in calls of up to `chunk`.
    pub fn batch_for(&self, count: usize, chunk: usize) -> usize {
        if self.stages > 1 && !self.overlaps && !self.is_compiled_ahead {
            return count.min(CHUNKS_AT_ONCE * chunk);
        }
        let count = count.min(chunk);
        let below = self.shapes.range(..[count, 0]).next_back();
        let is_wasteful = self.is_compiled_ahead && self.shape(count, 1)[0] > count + MAX_PADDING;
        below.filter(|_| is_wasteful).map_or(count, |&[len, _]| len)
    }

    fn shape(&self, tokens: usize, outputs: usize) -> Shape {
        let len = padded(tokens).min(self.chunk);
        // A stage that waited for logits could not go on. Elsewhere, one more plan costs more.
        let rows = if outputs == 0 && self.stages > 1 { 0 } else { padded(outputs).min(len) };
        let serves = |&&[own_len, own_rows]: &&Shape| match self.is_compiled_ahead {
            true => own_rows >= outputs,
            false => own_rows == rows && own_len <= len + len / 8,
        };
        self.shapes.range([tokens, 0]..).find(serves).copied().unwrap_or([len, rows])
    }

    /// Has the devices read `tokens`, which have their room in the cache, in calls of up to `chunk`.
    pub fn submit(&mut self, tokens: &[Token], chunk: usize, cache: &Cache) -> Result<Batch> {
        let chunk = chunk.min(self.chunk);
        let chunks = tokens.chunks(chunk);
        let shapes = Vec::from_iter(chunks.clone().map(|own| self.shape(own.len(), outputs(own))));
        let inputs =
            chunks.clone().zip(&shapes).map(|(own, &shape)| self.inputs(own, shape, cache));
        let inputs = Vec::from_iter(inputs);
        let feeds = Vec::from_iter(inputs.iter().map(|inputs| self.feeds(inputs, cache)));
        let submitted = self.computation.submit(&feeds, self.overlaps);
        drop(feeds);
        if matches!(submitted, Err(Error::OverBudget { .. })) && shapes[0][0] > 1 {
            self.chunk = shapes[0][0] / 2;
            return self.submit(tokens, chunk, cache);
        }
        self.shapes.extend(shapes);
        Ok(Batch { calls: submitted?, outputs: chunks.map(outputs).collect() })
    }

    /// Waits for the oldest batch, and calls `take` with the logits of each token that wants them.
    pub fn collect(&self, batch: Batch, mut take: impl FnMut(&[f32])) -> Result<()> {
        let output = self.graph.tensor(LOGITS).expect("it was named when the graph was built");
        for (results, count) in self.computation.collect(batch.calls)?.iter().zip(batch.outputs) {
            let logits = results.get::<f32>(output)?;
            let rows = logits.as_slice().expect("results are dense");
            rows.chunks(self.model.description.vocabulary).take(count).for_each(&mut take);
        }
        Ok(())
    }

    /// Padding is at the position and the slot -1, so it sees no key and leaves none.
    fn inputs(&self, tokens: &[Token], [len, outputs]: Shape, cache: &Cache) -> Inputs {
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
        let slots = cache.pools.iter().map(|pages| {
            array(len, &mut tokens.iter().map(|token| pages.slot(token.sequence, token.position)))
        });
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
        Inputs { integers, slots: slots.collect(), factors }
    }

    fn feeds<'a>(&'a self, inputs: &'a Inputs, cache: &'a Cache) -> Vec<Feed<'a>> {
        let integers = inputs.integers.iter().map(|(name, array)| Feed::new(name, array));
        let factors = inputs.factors.iter().map(|(name, array)| Feed::new(name, array));
        let pools = cache.pools.iter().zip(&self.pool_inputs).zip(&inputs.slots).flat_map(
            |((pages, names), slots)| {
                [Feed::new(&names[0], slots), Feed::new(&names[1], &pages.table)]
            },
        );
        integers.chain(factors).chain(pools).collect()
    }
}
