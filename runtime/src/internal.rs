//! What the other crates of hetr need, and its users must not see.

use std::sync::{Arc, MutexGuard};

use hetr_graph::{Array, Binding, Function};

pub use crate::cluster::{interface, read_hostfile, trusts_network};
use crate::compile::Compiled;
pub use crate::error::{at, constructors as errors};
pub use crate::key::Batch;
use crate::passes::Bound;
pub use crate::progress::Task;
pub use crate::results::{Spare, variable_source_op, variable_value};
use crate::session::Session;
pub use crate::session::Submitted;
use crate::{Builder, Computation, Devices, Plan, Result, Tensor, Transformer};

pub mod checkpoint {
    pub use crate::checkpoint::{
        BEST_STEP, Position, RESIDUAL, Source, Store, check_finite, origin, owner_of_residual, save,
    };
}

pub trait TransformerExt {
    /// The session, if it can still be used.
    fn session(&self) -> Result<MutexGuard<'_, Session>>;
    /// The session, even if it has ended.
    fn lock(&self) -> Result<MutexGuard<'_, Session>>;
    /// The whole value of `variable`, of any dtype.
    fn array(&self, variable: Tensor<'_>) -> Result<Array>;
}

pub trait ComputationExt {
    fn function(&self) -> &Arc<Function>;
    /// The session of its transformer, if that can still be used.
    fn session(&self) -> Result<MutexGuard<'_, Session>>;
    /// Compiles the plan for these lengths and has the devices load it, so that no call waits.
    fn prepare(&self, lengths: &[(&str, usize)]) -> Result<()>;
    /// Runs it on each set of feeds in order, with the stages of a pipeline on several at once. If
    /// it `overlaps`, it may return before they are done.
    fn submit(&self, feeds: &[Vec<crate::Feed<'_>>], overlaps: bool) -> Result<Submitted>;
    /// The results of what was submitted first.
    fn collect(&self, submitted: Submitted) -> Result<Vec<crate::Results>>;
    fn plan_of(&self, binding: Binding) -> Result<Plan>;
    /// Whether a call with these feeds has a value in f16 or bf16.
    fn has_16_bit_floats(&self, feeds: &[crate::Feed<'_>]) -> Result<bool>;
}

pub trait ResultsExt {
    /// The value of an `output` of any dtype that has no axes.
    fn number(&self, output: Tensor<'_>) -> Result<f64>;
    /// By [`Function::result_position`].
    fn arrays(&self) -> &[Array];
    /// The same, with where to return their memory.
    fn into_arrays(self) -> (Vec<Array>, Spare);
    fn array(&self, output: Tensor<'_>) -> Result<&Array>;
}

pub trait CheckpointsExt {
    /// The same in a folder inside this one, for a rank that runs at its own pace.
    fn of_rank(self, rank: usize) -> Self;
    fn interval(&self) -> Option<u64>;
    /// Opens the folder for all ranks of the job.
    fn open_for(&self, hetr: &Transformer) -> Result<checkpoint::Store>;
}

pub trait PlanExt {
    fn compiled(&self) -> &Arc<Compiled>;
}

impl PlanExt for Plan {
    fn compiled(&self) -> &Arc<Compiled> {
        &self.compiled
    }
}

/// Settings that, without a list of devices, use every rank or server if they `fill_job`, and
/// otherwise the `fallback`.
pub fn builder(fill_job: bool, fallback: Option<Devices>) -> Builder {
    let mut builder = Builder::default();
    (builder.fills_job, builder.fallback) = (fill_job, fallback);
    builder
}

/// The same settings, in which shares without a split are those of a pipeline.
pub fn shares_as_pipeline(settings: Builder) -> Builder {
    match (&settings.split, &settings.shares) {
        (None, Some(_)) => settings.split("pipeline".parse().expect("it is a split")),
        _ => settings,
    }
}

/// [`Transformer::computation`] for outputs that another thread has built.
pub fn computation(transformer: &Transformer, function: Function) -> Result<Computation> {
    Computation::new(transformer.shared.clone(), function)
}

/// [`Bound::new`] for a `binding` that may hold values too.
pub fn bound(transformer: &Transformer, function: Function, binding: &Binding) -> Result<Bound> {
    Bound::of(transformer, function, binding)
}
