//! Which dtype an op computes in.
//!
//! No op computes in a low-precision dtype: it is emitted with casts around it. The range of f16 is
//! so small that a square or a gradient often leaves it, so an f16 value that was computed also
//! keeps its f32 form, which later ops read. It is rounded only where it is stored, returned, or
//! cast to f16 by the user.

use crate::op::Identity;
use crate::{DType, Elementwise, Emitter, Op, Type, Val};

impl Emitter {
    /// Appends `op` so that it computes in no low-precision dtype, and reads indices as i32 or i64.
    /// Gradients, decompositions and partial sums then all have the wide dtype.
    pub fn compute<'e>(&'e self, op: impl Into<Op>, inputs: &[Val<'e>], ty: Type) -> Val<'e> {
        let op = op.into();
        let mut inputs = inputs.to_vec();
        if let (
            Op::Gather(_) | Op::Scatter(_) | Op::ScatterAdd(_) | Op::CheckIndex(_),
            Some(indices),
        ) = (&op, inputs.last_mut())
        {
            let is_short = indices.dtype().widened() == DType::I32;
            *indices = indices.converted(if is_short { DType::I32 } else { DType::I64 });
        }
        if !op.takes_low_precision() {
            return self.push_widened(op, &inputs, &ty).downcast(ty.dtype);
        } else if inputs.iter().all(|input| input.unrounded().is_none()) {
            return self.push(op, &inputs, ty);
        }
        // Every path from such an input starts at its f32 form, so the gradient of that is whole.
        match op {
            Op::Elementwise(Elementwise::Cast) => {
                let unrounded = inputs[0].unrounded().unwrap_or(inputs[0]);
                let is_same = unrounded.dtype() == ty.dtype;
                self.push(if is_same { Identity::Copy.into() } else { op }, &[unrounded], ty)
            }
            Op::Assign(_) | Op::Scatter(_) => {
                let stored = |x: Val<'e>| x.unrounded().map_or(x, |wide| wide.converted(x.dtype()));
                self.push(op, &Vec::from_iter(inputs.into_iter().map(stored)), ty)
            }
            _ => {
                let unrounded = self.push_widened(op.clone(), &inputs, &ty);
                self.push(op, &inputs, ty).rounding(unrounded)
            }
        }
    }

    fn push_widened<'e>(&'e self, op: Op, inputs: &[Val<'e>], ty: &Type) -> Val<'e> {
        let widened =
            |x: &Val<'e>| x.unrounded().unwrap_or_else(|| x.converted(x.dtype().widened()));
        let inputs: Vec<_> = inputs.iter().map(widened).collect();
        self.push(op, &inputs, ty.with_dtype(ty.dtype.widened()))
    }
}

impl Val<'_> {
    /// A cast of this very node, which is neither checked nor folded.
    pub(crate) fn converted(self, dtype: DType) -> Self {
        match self.dtype() == dtype {
            true => self,
            false => self.emitter.compute(Elementwise::Cast, &[self], self.ty().with_dtype(dtype)),
        }
    }

    /// A cast of a result to the dtype of its op. Later ops may read the result itself instead.
    pub fn downcast(self, dtype: DType) -> Self {
        match (self.dtype(), dtype) {
            (DType::F32, DType::F16) => self.converted(dtype).rounding(self),
            _ => self.converted(dtype),
        }
    }

    /// The f32 form of this value, if it is an f16 that was computed.
    pub fn unrounded(self) -> Option<Self> {
        self.emitter.unrounded.borrow().get(&self.id).map(|&id| self.emitter.val(id))
    }

    fn rounding(self, unrounded: Self) -> Self {
        self.emitter.unrounded.borrow_mut().insert(self.id, unrounded.id);
        self
    }

    /// The low-precision value that this one was widened from, if it was.
    pub fn before_widening(self) -> Option<Self> {
        let module = self.emitter.module();
        let node = &module[self.id];
        module.is_widening(node).then(|| self.emitter.val(node.inputs[0]))
    }
}
