//! Data-parallel training over a group.

use hetr_comm::engine::Kind;
use hetr_graph::Array;
use hetr_graph::codec::MIN_COMPRESSED;
use hetr_runtime::internal::ComputationExt;
use hetr_runtime::{
    Codec, Computation, DType, Error, Feed, Mode, Result, Results, Tensor, Transformer,
};
use hetr_train::internal::{Exchange, Exchanged, Method};
use hetr_train::optim::Optimizer;
use hetr_train::train::Learner;

use super::{Group, Reduce, error};

/// An optimizer that each worker applies to the mean of all workers' gradients, so that on like
/// devices their weights keep the same bits. Give it to [`Fit`](hetr_train::train::Fit), or
/// [`compile`](Self::compile) it for a loop of your own. Either starts from rank 0's variables.
///
/// ```
/// use hetr::collective::{DistributedOptimizer, Group};
/// use hetr::data::Arrays;
/// use hetr::optim::Sgd;
/// use hetr::train::{Fit, share_of};
/// use hetr::{Graph, Init, Transformer};
///
/// let g = Graph::new();
/// let y = g.input::<f32>("y", g.open_axis("batch"));
/// let w = g.variable::<f32>("w", [], Init::Zeros);
/// let loss = ((w - y) * (w - y)).mean(y.axes());
/// let data = Arrays::new().with("y", &[1f32, 2., 6.]);
///
/// let group = Group::init()?;
/// let (hetr, own) = (Transformer::new(), share_of(&data, group.rank(), group.size()));
/// Fit::new(loss, DistributedOptimizer::new(&group, Sgd::new(0.5))).run(&hetr, &own)?;
/// assert!((hetr.get::<f32>(w)?.sum() - 3.0).abs() < 1e-6);
/// # Ok::<(), hetr::Error>(())
/// ```
#[must_use]
pub struct DistributedOptimizer<'a> {
    group: &'a Group,
    optimizer: Box<dyn Optimizer + 'a>,
    batches: usize,
    codec: Codec,
    /// What the gradients and the statistics are called in the group.
    names: Vec<String>,
    statistics: Vec<String>,
}

impl<'a> DistributedOptimizer<'a> {
    /// Around `optimizer`, whose clipping and schedule see the combined gradient.
    pub fn new(group: &'a Group, optimizer: impl Optimizer + 'a) -> Self {
        let (optimizer, names, statistics) = (Box::new(optimizer), Vec::new(), Vec::new());
        Self { group, optimizer, batches: 1, codec: Codec::None, names, statistics }
    }

    /// Takes one step on the mean of this many batches, which must be at least 1, and exchanges
    /// nothing in between.
    pub fn accumulate(self, batches: usize) -> Self {
        Self { batches, ..self }
    }

    /// Compresses the f32 gradients of 1,024 elements or more. The codec sees a worker's share of the
    /// mean.
    pub fn compress(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// The step that minimises `loss`, and also computes `outputs`. All workers compile it together.
    ///
    /// ```
    /// use hetr::collective::{DistributedOptimizer, Group};
    /// use hetr::{Codec, optim::Sgd};
    ///
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// # let batch = g.open_axis("batch");
    /// # let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
    /// # let loss = w.squared_error(g.input::<f32>("y", batch)).mean(batch);
    /// let group = Group::init()?;
    /// let optimizer = DistributedOptimizer::new(&group, Sgd::new(0.5));
    /// let mut step = optimizer.accumulate(2).compress(Codec::Bf16).compile(&hetr, loss, [])?;
    /// for y in [2f32, 4.] {
    ///     step.run([hetr::Feed::new("y", &[y])])?;
    /// }
    /// assert_eq!(hetr.get::<f32>(w)?[[]], 3.0);
    /// # Ok::<(), hetr::Error>(())
    /// ```
    #[track_caller]
    pub fn compile<'g>(
        self,
        hetr: &Transformer,
        loss: Tensor<'g>,
        outputs: impl IntoIterator<Item = Tensor<'g>>,
    ) -> Result<DistributedStep<'g, 'a>> {
        let mut ranks = Exchanged::new(loss, self);
        let outputs = outputs.into_iter().chain([loss]).chain(ranks.gradients.clone());
        let started = hetr.computation_in(Mode::Train, outputs).and_then(|batch| {
            let functions = [ranks.compile(hetr)?.function().clone(), batch.function().clone()];
            let mut variables = loss.graph().variables();
            variables.retain(|&tensor| {
                functions.iter().any(|used| !used.source_ops_of(tensor).is_empty())
            });
            ranks.start(hetr, &variables, batch.function()).map(|()| batch)
        });
        let batch = started.inspect_err(|error| ranks.tell(error))?;
        Ok(DistributedStep { batch, ranks })
    }
}

impl<'a> Learner<'a> for DistributedOptimizer<'a> {
    fn method<'g>(self, loss: Tensor<'g>) -> Method<'g, 'a> {
        Method::exchanged(loss, self)
    }
}

impl Exchange for DistributedOptimizer<'_> {
    fn rank(&self) -> usize {
        self.group.rank()
    }

    fn optimizer(&self) -> Option<&dyn Optimizer> {
        Some(&*self.optimizer)
    }

    fn batches_per_step(&self) -> usize {
        self.batches
    }

    fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let own = Array::from_buffer(DType::U8, vec![own.len()], own);
        let all = self.group.run("a step of training", Kind::AllGather, own)?;
        let mut rest = all.array.bytes();
        Ok(all.rows.iter().flat_map(|&len| rest.split_off(..len)).map(Vec::from).collect())
    }

    fn start(&mut self, names: &[String], weights: &mut [Array]) -> Result<()> {
        if self.batches == 0 {
            return Err(Error::Setting("a step must accumulate at least 1 batch".into()));
        }
        // The type is part of the name, so that one group can train several models.
        let name =
            |(name, w): (_, &Array)| format!("gradient of {name} {}{:?}", w.dtype(), w.shape());
        self.names = names.iter().zip(&*weights).map(name).collect();
        // The first layers go first, as the next forward pass needs them first.
        self.names.iter().zip(weights).zip(0..).try_for_each(|((name, w), at)| {
            let is_worth_it = w.dtype() == DType::F32 && w.elements() >= MIN_COMPRESSED;
            self.group.declare(name, -at, if is_worth_it { self.codec } else { Codec::None })
        })
    }

    fn start_statistics(&mut self, names: &[String], values: &mut [Array]) -> Result<()> {
        let name = |(name, value): (_, &Array)| format!("mean of {name} {:?}", value.shape());
        self.statistics = names.iter().zip(&*values).map(name).collect();
        Ok(())
    }

    fn exchange(&mut self, arrays: &mut [Array]) -> Result<()> {
        sum(self.group, &self.names, arrays)
    }

    fn average(&mut self, values: &mut [Array]) -> Result<()> {
        sum(self.group, &self.statistics, values)
    }
}

/// Replaces `arrays` by their sums over the workers.
fn sum(group: &Group, names: &[String], arrays: &mut [Array]) -> Result<()> {
    let submit = |(name, array): (&String, &mut Array)| {
        let own = std::mem::replace(array, Array::zeros(DType::F32, vec![0]));
        group.submit(name, group.summing(name, Reduce::Sum), own)
    };
    let tickets = Vec::from_iter(names.iter().zip(&mut *arrays).map(submit));
    let mut outcome = Ok(());
    // Waiting for the last one first keeps this thread at the work until all are done.
    for ((name, array), ticket) in names.iter().zip(arrays).zip(tickets).rev() {
        match group.engine.wait(ticket) {
            Ok(done) => *array = done.array,
            Err(fault) => outcome = Err(error(name, fault)),
        }
    }
    outcome
}

impl std::fmt::Debug for DistributedOptimizer<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("DistributedOptimizer");
        fields
            .field("accumulate", &self.batches)
            .field("compress", &self.codec)
            .finish_non_exhaustive()
    }
}

/// A training step for a loop of your own, from [`DistributedOptimizer::compile`].
///
/// ```
/// use hetr::collective::{DistributedOptimizer, Group};
/// use hetr::{Graph, Init, Transformer, optim::Sgd};
///
/// Group::builder().on_threads(2, |group| {
///     let (g, hetr) = (Graph::new(), Transformer::new());
///     let (w, y) = (g.variable::<f32>("w", [], Init::Zeros), g.input::<f32>("y", []));
///     let optimizer = DistributedOptimizer::new(group, Sgd::new(1.0));
///     let mut step = optimizer.compile(&hetr, w * y, [])?;
///
///     // The gradients are the mean of 1 and 3, and then 10 from rank 1 alone.
///     for &batch in [&[1f32][..], &[3., 10.]][group.rank()] {
///         step.run([y.feed(&hetr::ndarray::arr0(batch))])?;
///     }
///     step.join()?;
///     assert_eq!(hetr.get::<f32>(w)?[[]], -12.0);
///     Ok(())
/// })?.into_iter().collect::<hetr::Result<()>>()?;
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct DistributedStep<'g, 'a> {
    batch: Computation,
    ranks: Exchanged<'g, 'a>,
}

impl DistributedStep<'_, '_> {
    /// Computes the loss, the outputs and the gradients of this worker's batch. When enough batches
    /// have accumulated, it steps with the other workers, on the mean over all their batches.
    ///
    /// A batch that is refused for its inputs changes nothing, and the others go on waiting for one.
    pub fn run<'f>(&mut self, feeds: impl IntoIterator<Item = Feed<'f>>) -> Result<Results> {
        let results = self.batch.run(feeds)?;
        if self.ranks.add(&results, 1.0)? {
            self.ranks.step()?;
        }
        Ok(results)
    }

    /// Says that this worker has run out of batches. It steps on those that have accumulated, and
    /// follows the others' steps until all have joined. Then all can go on, as with a new epoch.
    pub fn join(&mut self) -> Result<()> {
        while self.ranks.step()?.batches > 0 {}
        Ok(())
    }
}

impl std::fmt::Debug for DistributedStep<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DistributedStep").finish_non_exhaustive()
    }
}
