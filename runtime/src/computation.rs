//! A compiled function of a graph.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hetr_graph::{Array, Binding, Function};
use indexmap::IndexMap;

use crate::compile::Compiled;
use crate::internal::ComputationExt;
use crate::progress::Task;
use crate::session::{Session, Submitted};
use crate::transformer::Shared;
use crate::{Error, Feed, Plan, Result, Results};

/// How many plans, one per set of open lengths, a computation keeps.
const MAX_PLANS: usize = 32;

/// Outputs of a graph that can be run, from
/// [`Transformer::computation`](crate::Transformer::computation).
///
/// ```
/// use hetr::ndarray::array;
///
/// let g = hetr::Graph::new();
/// let row = g.open_axis("row");
/// let x = g.input::<f32>("x", row);
/// let total = x.sum(row);
///
/// let hetr = hetr::Transformer::new();
/// let sum = hetr.computation([total])?;
/// // Each new length of an open axis compiles once.
/// assert_eq!(sum.run([x.feed(&array![1f32, 2.])])?.scalar::<f32>(total)?, 3.0);
/// assert_eq!(sum.run([x.feed(&array![1f32, 2., 3.])])?.scalar::<f32>(total)?, 6.0);
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Computation {
    pub(crate) shared: Arc<Shared>,
    pub(crate) function: Arc<Function>,
    /// By the session's generation and the binding. The most recently used is last.
    plans: Mutex<IndexMap<(u32, Binding), Arc<Compiled>>>,
}

/// A call whose last stage is ready to run.
pub(crate) struct Staged {
    pub binding: Binding,
    earlier: Vec<Arc<Compiled>>,
    pub last: Arc<Compiled>,
    /// What the earlier stages have handed on.
    handed: Vec<(String, Array)>,
}

impl Staged {
    pub fn stages(&self) -> impl Iterator<Item = &Arc<Compiled>> {
        self.earlier.iter().chain([&self.last])
    }

    /// The call's own `feeds`, and all others that a stage reads.
    pub fn feeds<'a>(&'a self, feeds: &'a [Feed<'_>]) -> Vec<Feed<'a>> {
        let handed = self.handed.iter().map(|(name, array)| Feed::of_array(name, array));
        feeds.iter().map(Feed::borrowed).chain(handed).collect()
    }
}

impl Computation {
    pub(crate) fn new(shared: Arc<Shared>, function: Function) -> Result<Self> {
        let computation = Self { shared, function: Arc::new(function), plans: Mutex::default() };
        let mut session = computation.shared.session()?;
        if computation.function.is_closed() {
            computation.compiled(&mut session, Binding::new())?;
        }
        drop(session);
        Ok(computation)
    }

    /// Computes the values and applies the updates. A call that is refused for its inputs, an index
    /// out of range included, changes no variable.
    pub fn run<'a>(&self, feeds: impl IntoIterator<Item = Feed<'a>>) -> Result<Results> {
        let feeds: Vec<_> = feeds.into_iter().collect();
        self.shared.session()?.in_step(|session| {
            let staged = self.compiled_for(session, &feeds)?;
            let values = session.run(&staged.last, &self.function, &staged.feeds(&feeds))?;
            Ok(Results::new(self.function.clone(), values, session.spare.clone()))
        })
    }

    /// The plans for `feeds`. Where computed values decide shapes, this runs all stages but the last.
    pub(crate) fn compiled_for(&self, session: &mut Session, feeds: &[Feed<'_>]) -> Result<Staged> {
        let binding = self.function.binding(feeds)?;
        let last = self.compiled(session, binding.clone())?;
        let mut staged = Staged { binding, earlier: Vec::new(), last, handed: Vec::new() };
        while let Some(prefix) = staged.last.plan.placed.module.prefix.clone() {
            let results = session.run(&staged.last, &self.function, &staged.feeds(feeds))?;
            staged.handed.extend(staged.binding.advance(&prefix, results));
            let next = self.compiled(session, staged.binding.clone())?;
            staged.earlier.push(std::mem::replace(&mut staged.last, next));
        }
        Ok(staged)
    }

    /// What a call does and costs, for a computation without open axes.
    pub fn plan(&self) -> Result<Plan> {
        self.plan_for(&[])
    }

    /// What a call does and costs when the open axes of these names have these lengths.
    ///
    /// ```
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// let w = g.variable::<f32>("w", g.axis("feature", 8), hetr::Init::Zeros);
    /// let y = g.input::<f32>("x", [g.open_axis("batch"), w.axes()[0]]).dot(w);
    /// let plan = hetr.computation([y])?.plan_for(&[("batch", 100)])?;
    /// assert_eq!(plan.devices()[0].flops, 2 * 100 * 8);
    /// assert_eq!(hetr.computation([w * 2.0])?.plan()?.devices()[0].variable_bytes, 32);
    /// # Ok::<(), hetr::Error>(())
    /// ```
    pub fn plan_for(&self, lengths: &[(&str, usize)]) -> Result<Plan> {
        self.plan_of(binding(&self.function, lengths)?)
    }

    fn compiled(&self, session: &mut Session, binding: Binding) -> Result<Arc<Compiled>> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (session.generation, binding);
        let compiled = match plans.shift_remove(&key) {
            Some(compiled) => compiled,
            None => {
                let _task = Task::start("compiling");
                let compiled = session.compile_within_budget(&self.function, &key.1)?;
                tracing::debug!(plan = compiled.id, "compiled a plan");
                Arc::new(compiled)
            }
        };
        if plans.len() == MAX_PLANS {
            plans.shift_remove_index(0);
        }
        plans.insert(key, compiled.clone());
        Ok(compiled)
    }
}

impl ComputationExt for Computation {
    fn has_16_bit_floats(&self, feeds: &[Feed<'_>]) -> Result<bool> {
        let staged =
            self.session()?.together("compiling", |session| self.compiled_for(session, feeds))?;
        let mut nodes = staged.stages().flat_map(|stage| &stage.plan.placed.module.nodes);
        Ok(nodes.any(|node| matches!(node.ty.dtype, crate::DType::F16 | crate::DType::BF16)))
    }

    fn prepare(&self, lengths: &[(&str, usize)]) -> Result<()> {
        self.session()?.in_step(|session| {
            let compiled = self.compiled(session, binding(&self.function, lengths)?)?;
            session.prepare(&compiled, &self.function)
        })
    }

    fn submit(&self, feeds: &[Vec<Feed<'_>>], overlaps: bool) -> Result<Submitted> {
        self.session()?.in_step(|session| {
            let plans = feeds.iter().map(|feeds| self.compiled_for(session, feeds));
            let plans = plans.collect::<Result<Vec<_>>>()?;
            let feeds =
                Vec::from_iter(plans.iter().zip(feeds).map(|(staged, own)| staged.feeds(own)));
            let calls = Vec::from_iter(
                plans.iter().map(|staged| &staged.last).zip(feeds.iter().map(Vec::as_slice)),
            );
            match overlaps {
                true => session.submit(&calls, &self.function),
                false => session.run_all(&calls, &self.function).map(Submitted::Done),
            }
        })
    }

    fn collect(&self, submitted: Submitted) -> Result<Vec<Results>> {
        let mut session = self.session()?;
        let all = session.collect(submitted)?.into_iter();
        Ok(all
            .map(|values| Results::new(self.function.clone(), values, session.spare.clone()))
            .collect())
    }

    fn function(&self) -> &Arc<Function> {
        &self.function
    }

    fn session(&self) -> Result<MutexGuard<'_, Session>> {
        self.shared.session()
    }

    fn plan_of(&self, binding: Binding) -> Result<Plan> {
        let mut session = self.shared.session()?;
        let compiled = self.compiled(&mut session, binding.clone())?;
        let (function, default_device) =
            (self.function.clone(), session.config.default_device.clone());
        Ok(Plan {
            compiled,
            function,
            binding,
            default_device,
            shared: Arc::downgrade(&self.shared),
        })
    }
}

/// The `lengths` that `function` needs.
pub(crate) fn binding(function: &Function, lengths: &[(&str, usize)]) -> Result<Binding> {
    let length = |axis: &String| {
        let given =
            lengths.iter().find(|(name, _)| name == axis).map(|&(_, len)| (axis.clone(), len));
        given.ok_or_else(|| {
            Error::Setting(format!(
                "axis {axis:?} is open; give its length, as in `plan_for`; found {lengths:?}"
            ))
        })
    };
    function.open_axes().iter().map(length).collect()
}

impl std::fmt::Debug for Computation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Computation")
            .field("open_axes", &self.function.open_axes())
            .finish_non_exhaustive()
    }
}
