//! Checks and constant folding for imported ops, whose shapes come from a file.
//!
//! No method of a value fails. The first problem is kept until the op has been lowered, and a
//! placeholder of the same rank takes the bad node's place.

use std::sync::Arc;

use super::{Emitter, Trace, Val};
use crate::op::{Broadcast, Constant, Signature};
use crate::{Array, AxisId, Dim, Element, Op, Scalar, Type, ensure};

/// The most nodes that one binding may emit, which is what bounds unrolled loops.
pub const MAX_NODES: usize = 1 << 20;
/// Values this small are folded at once if they can be, which keeps shape arithmetic out of the
/// plan.
const SMALL: usize = 64;

pub(super) struct Import {
    /// The label of new axes.
    unnamed: AxisId,
    problem: Option<String>,
    unrolled: usize,
}

impl Emitter {
    /// Runs `lower`, which emits one imported op.
    pub(crate) fn importing<T>(
        &self,
        unnamed: AxisId,
        lower: impl FnOnce() -> Result<T, String>,
    ) -> Result<T, String> {
        self.import.replace(Some(Import { unnamed, problem: None, unrolled: 0 }));
        let trace = Trace::new(self);
        let lowered = lower().and_then(|lowered| self.check().map(|()| lowered));
        if lowered.is_err() {
            trace.take_checks();
        }
        self.import.take();
        lowered
    }

    pub(super) fn is_importing(&self) -> bool {
        self.import.borrow().is_some()
    }

    /// Whether the module will be thrown away, so that only its types matter.
    pub fn is_probe(&self) -> bool {
        self.folder.is_probe
    }

    /// Notes a problem of the imported op, and goes on with `placeholder`.
    pub fn fail<T>(&self, problem: String, placeholder: T) -> T {
        match &mut *self.import.borrow_mut() {
            Some(import) => _ = import.problem.get_or_insert(problem),
            None => unreachable!("a rule or a pass is wrong: {problem}"),
        }
        placeholder
    }

    /// The first problem so far.
    pub fn check(&self) -> Result<(), String> {
        self.import.borrow().as_ref().and_then(|import| import.problem.clone()).map_or(Ok(()), Err)
    }

    /// `None` if `lower` meets a problem, which is then forgotten, as are its checks of indices. A value
    /// that only devices can compute is still an error.
    pub fn attempt<T>(
        &self,
        lower: impl FnOnce() -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        self.check()?;
        let (trace, misses) = (Trace::new(self), self.folder.misses());
        let outcome = lower().and_then(|lowered| self.check().map(|()| lowered));
        if outcome.is_err() {
            trace.take_checks();
            self.import.borrow_mut().iter_mut().for_each(|import| import.problem = None);
        }
        if self.folder.misses() == misses { Ok(outcome.ok()) } else { outcome.map(Some) }
    }

    /// Counts `steps` of a loop whose length the model decides against [`MAX_NODES`].
    pub fn count_unrolled(&self, steps: usize) -> Result<(), String> {
        if let Some(Import { unrolled, .. }) = &mut *self.import.borrow_mut() {
            *unrolled = unrolled.saturating_add(steps);
            let nodes = self.module().nodes.len().max(*unrolled);
            ensure!(nodes <= MAX_NODES, "it unrolls to more than {MAX_NODES} ops");
        }
        self.check()
    }

    /// An axis whose label means nothing.
    pub fn dim(&self, len: usize) -> Dim {
        Dim { len, label: self.import.borrow().as_ref().map_or(AxisId(0), |import| import.unnamed) }
    }

    pub fn dims(&self, shape: &[usize]) -> Vec<Dim> {
        shape.iter().map(|&len| self.dim(len)).collect()
    }

    /// [Computes](Self::compute) `op`. Every method of a value comes down to this.
    pub fn apply<'e>(&'e self, op: impl Into<Op>, operands: &[Val<'e>], ty: Type) -> Val<'e> {
        let op = op.into();
        if !self.is_importing() {
            return self.compute(op, operands, ty);
        }
        let checked = {
            let module = self.module();
            let operands = operands.iter().map(|operand| &module[operand.id].ty).collect();
            Type::check_shape(ty.shape().into_iter())
                .and_then(|()| op.check(&Signature { operands, result: &ty }, &module.axis_names))
        };
        let checked = checked.map_err(|problem| format!("{op}: {problem}"));
        if let Err(problem) = checked.and_then(|()| self.count_unrolled(0)) {
            let value = Arc::new(Array::scalar(ty.dtype, Scalar::Int(0)));
            let zero = self.push(Constant { value }, &[], Type::scalar(ty.dtype));
            let ones = ty.with_shape(std::iter::repeat(1));
            return self.fail(problem, self.push(Broadcast { axes: Vec::new() }, &[zero], ones));
        }
        let is_small = !matches!(op, Op::Broadcast(_) | Op::CheckIndex(_))
            && !operands.is_empty()
            && ty.elements() <= SMALL;
        let computed = self.compute(op, operands, ty);
        let may_fold = is_small && computed.unrounded().is_none();
        match may_fold.then(|| computed.known_within((SMALL * SMALL) as u64)).flatten() {
            Some(value) => self.push(Constant { value }, &[], computed.ty()),
            None => computed,
        }
    }
}

impl Val<'_> {
    /// Its elements, on which a shape depends.
    pub fn known(self) -> Result<Arc<Array>, String> {
        self.emitter.check()?;
        self.emitter.folder.demand(&self.emitter.module(), self.id)
    }

    /// The same, with the `others` that its op goes on to read. If devices have to compute it, they
    /// hand those on too.
    pub fn known_beside(self, others: &[Self]) -> Result<Arc<Array>, String> {
        let are_real = !others.iter().any(|other| other.is_of_round());
        self.known().inspect_err(|_| {
            self.emitter.folder.keep(others.iter().filter(|_| are_real).map(|other| other.id))
        })
    }

    /// Whether it can differ between the rounds of a loop that is being [traced](super::Trace).
    pub fn is_of_round(self) -> bool {
        self.emitter.folder.is_of_round(&self.emitter.module(), self.id)
    }

    /// Its elements, if they are the same in every call and take no more than this much work.
    pub fn known_within(self, work: u64) -> Option<Arc<Array>> {
        self.emitter.check().ok()?;
        self.emitter.folder.value(&self.emitter.module(), self.id, work)
    }

    /// The same for its [base](Self::base), where knowing them only makes the plan faster.
    pub fn known_base(self, work: u64) -> Option<Arc<Array>> {
        (!self.emitter.is_probe()).then(|| self.base().0.known_within(work))?
    }

    /// Its one element, if that is a constant.
    pub fn number(self) -> Option<f64> {
        let value = (self.elements() == 1).then(|| self.known_within(SMALL as u64))??;
        value.scalars().next().map(Element::from_scalar)
    }
}
