//! A compiled function of a graph.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hetr_graph::{Binding, Function};
use indexmap::IndexMap;

use crate::compile::Compiled;
use crate::internal::ComputationExt;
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
            let (_, compiled) = self.compiled_for(session, &feeds)?;
            let values = session.run(&compiled, &self.function, &feeds)?;
            Ok(Results::new(self.function.clone(), values, session.spare.clone()))
        })
    }

    /// The whole plan for `feeds`. Where a computed value decides a shape, this runs what leads to
    /// that value.
    pub(crate) fn compiled_for(
        &self,
        session: &mut Session,
        feeds: &[Feed<'_>],
    ) -> Result<(Binding, Arc<Compiled>)> {
        let mut binding = self.function.binding(feeds)?;
        loop {
            let compiled = self.compiled(session, binding.clone())?;
            if !compiled.plan.placed.module.is_prefix {
                return Ok((binding, compiled));
            }
            binding.push(session.run(&compiled, &self.function, feeds)?.remove(0));
        }
    }

    /// What a call does and costs, for a computation without open axes.
    pub fn plan(&self) -> Result<Plan> {
        self.plan_for(&[])
    }

    /// What a call does and costs when the open axes of these names have these lengths.
    pub fn plan_for(&self, lengths: &[(&str, usize)]) -> Result<Plan> {
        self.plan_of(binding(&self.function, lengths)?)
    }

    fn compiled(&self, session: &mut Session, binding: Binding) -> Result<Arc<Compiled>> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (session.generation, binding);
        let compiled = match plans.shift_remove(&key) {
            Some(compiled) => compiled,
            None => {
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
        let (_, compiled) =
            self.session()?.together("compiling", |session| self.compiled_for(session, feeds))?;
        let nodes = &compiled.plan.placed.module.nodes;
        Ok(nodes.iter().any(|node| matches!(node.ty.dtype, crate::DType::F16 | crate::DType::BF16)))
    }

    fn prepare(&self, lengths: &[(&str, usize)]) -> Result<()> {
        self.session()?.in_step(|session| {
            let compiled = self.compiled(session, binding(&self.function, lengths)?)?;
            session.prepare(&compiled, &self.function)
        })
    }

    fn submit(&self, feeds: &[Vec<Feed<'_>>], overlaps: bool) -> Result<Submitted> {
        self.session()?.in_step(|session| {
            let plans = feeds.iter().map(|feeds| Ok(self.compiled_for(session, feeds)?.1));
            let plans = plans.collect::<Result<Vec<_>>>()?;
            let calls = Vec::from_iter(plans.iter().zip(feeds.iter().map(Vec::as_slice)));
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
