//! Pooling: the maximum or the sum of each window of a tensor `[batch.., space.., channel]`.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Applied, Canonical, Composite, Factors, Part, Rules, Signature, WindowAxis};
use super::{ensure, with_one_batch_axis};
use crate::types::MAX_RANK;
use crate::{Binary, Compare, DType, Dim, Kind, Op, Reduction, Region, Type, Val, autodiff};

/// Combines the elements of each window. Padding takes no part.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// How they combine.
    pub reduction: Reduction,
    /// For each axis of space, the size of the window and how it moves.
    pub windows: Vec<(usize, WindowAxis)>,
}

impl Pool {
    /// The axes of space in a tensor of this rank, each with its window.
    fn space(&self, rank: usize) -> impl DoubleEndedIterator<Item = (usize, (usize, WindowAxis))> {
        (rank - 1 - self.windows.len()..rank - 1).zip(self.windows.iter().copied())
    }

    fn check_types(&self, x: &Type, pooled: &Type) -> Result<(), String> {
        ensure!(x.rank() == pooled.rank() && x.rank() > self.windows.len(), "the ranks do not fit");
        ensure!(x.rank() < MAX_RANK, "it has too many axes");
        self.space(x.rank()).try_for_each(|(axis, (size, window_axis))| {
            window_axis.check(x.dims[axis], size, pooled.dims[axis])
        })
    }

    fn factors_of(&self, types: &Signature<'_>) -> Factors {
        let mut factors = Factors::aligned(types, None);
        for axes in factors.operands.iter_mut().chain([&mut factors.result]) {
            self.space(axes.len()).for_each(|(axis, _)| axes[axis] = None);
        }
        factors
    }

    /// With space, which is split as the result is. All operands are read through windows.
    fn mesh_factors_of(&self, types: &Signature<'_>) -> Factors {
        let mut factors = self.factors_of(types);
        for (axis, _) in self.space(types.result.rank()) {
            let operands = (0..types.operands.len()).map(|operand| (operand, axis));
            factors.add(Some(axis), &[], &Vec::from_iter(operands));
        }
        factors
    }

    /// The size of the windows along `axis` of a tensor of this rank, and how they move.
    fn along(&self, axis: usize, rank: usize) -> (usize, WindowAxis) {
        self.windows[axis + self.windows.len() + 1 - rank]
    }

    /// The op that makes some `windows` from the `elements` under them.
    fn of_part(&self, windows: &Region, elements: &Region) -> Self {
        let along = |(axis, (size, window_axis)): (usize, (usize, WindowAxis))| {
            (size, window_axis.part(&windows[axis], size, &elements[axis]))
        };
        Self { windows: self.space(windows.len()).map(along).collect(), ..*self }
    }

    /// `op` with one batch axis.
    fn canonical_of(&self, op: impl Into<Op>, types: &Signature<'_>) -> Option<Canonical> {
        let shape = |ty: &&Type| with_one_batch_axis(ty, ty.rank() - self.windows.len() - 1);
        let shapes = types.operands.iter().chain([&types.result]).map(shape).collect();
        Some(Canonical { op: op.into(), shapes })
    }

    /// The windows of `x` along `axis`, whose elements are the next axis.
    fn unfold<'e>(
        &self,
        x: Val<'e>,
        axis: usize,
        (size, window_axis): (usize, WindowAxis),
        pooled: &Type,
    ) -> Val<'e> {
        let parts = [pooled.dims[axis], Dim { len: size, ..pooled.dims[axis] }];
        let windows = window_axis.unfold(x, axis, parts);
        if self.reduction == Reduction::Sum || window_axis.padding == [0, 0] {
            return windows;
        }
        let (ty, indices) = (windows.ty(), window_axis.indices(x, &[], parts));
        let inside = indices.fill(0.0).compare(Compare::Le, indices);
        let inside = inside.binary(
            Binary::Min,
            indices.compare(Compare::Lt, indices.fill(x.ty().dims[axis].len as f64)),
        );
        let padding = x.emitter.full(&ty, self.reduction.identity(ty.dtype));
        inside.broadcast(&[axis, axis + 1], &ty.dims).select(windows, padding)
    }
}

impl Rules for Pool {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x] = types.exactly()?;
        self.check_types(x, types.result)?;
        types.same_dtype(&[x])?;
        types.of_kind(&[Kind::Int, Kind::Float])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.factors_of(types)
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        self.mesh_factors_of(types)
    }

    fn reach(
        &self,
        types: &Signature<'_>,
        (_, axis): (usize, usize),
        part: Range<usize>,
    ) -> Range<usize> {
        let (size, window_axis) = self.along(axis, types.result.rank());
        window_axis.under(&part, size, types.operands[0].dims[axis].len)
    }

    fn part<'e>(&self, part: &Part<'_, 'e>) -> Val<'e> {
        let emitter = part.operands[0].emitter;
        match part.operands[0].elements() {
            0 => emitter.full(&part.ty(), self.reduction.identity(part.whole.result.dtype)),
            _ => emitter.push(self.of_part(part.wanted, &part.held[0]), part.operands, part.ty()),
        }
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        let x = applied.operands[0];
        Some(x.apply(PoolGrad { forward: self.clone() }, &[applied.grad], x.ty()))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        self.windows
            .iter()
            .fold(types.result.elements() as u64, |all, (size, _)| all.saturating_mul(*size as u64))
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        self.canonical_of(self.clone(), types)
    }
}

impl Composite for Pool {
    /// One axis at a time, from the last.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        self.space(result.rank()).rev().fold(operands[0], |x, (axis, window)| {
            self.unfold(x, axis, window, result).reduce(self.reduction, &[axis + 1])
        })
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pool_{}", self.reduction)?;
        self.windows
            .iter()
            .try_for_each(|(size, window_axis)| write!(f, " (size {size}, {window_axis})"))
    }
}

/// `(x, gradient of the result)` to the gradient of `x`. Of equal extremes in a window, the first in
/// row-major order gets all of it, and in a window with a NaN the first NaN.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PoolGrad {
    /// The op that is differentiated.
    pub forward: Pool,
}

impl Rules for PoolGrad {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [x, grad] = types.exactly()?;
        ensure!(x.shape() == types.result.shape(), "the result differs in shape");
        self.forward.check_types(x, grad)?;
        types.same_dtype(&[x, grad])
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        self.forward.factors_of(types)
    }

    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        self.forward.mesh_factors_of(types)
    }

    /// The windows over the part, and all of `x` under those, which decides who wins in them.
    fn reach(
        &self,
        types: &Signature<'_>,
        (operand, axis): (usize, usize),
        part: Range<usize>,
    ) -> Range<usize> {
        let (size, window_axis) = self.forward.along(axis, types.result.rank());
        let windows = window_axis.over(&part, size, types.operands[1].dims[axis].len);
        match operand {
            0 => window_axis.under(&windows, size, types.result.dims[axis].len),
            _ => windows,
        }
    }

    fn part<'e>(&self, part: &Part<'_, 'e>) -> Val<'e> {
        let x = part.operands[0];
        if part.operands.iter().any(|operand| operand.elements() == 0) {
            return part.zeros();
        }
        let op = Self { forward: self.forward.of_part(&part.held[1], &part.held[0]) };
        part.fitted(x.emitter.push(op, part.operands, x.ty()), &part.held[0])
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        (operand == 1).then(|| autodiff::through_decomposition(applied, operand, self))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        2 * types.result.elements() as u64
    }

    fn canonical(&self, types: &Signature<'_>) -> Option<Canonical> {
        self.forward.canonical_of(self.clone(), types)
    }
}

impl Composite for PoolGrad {
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e> {
        let (pool, mut x, pooled) = (&self.forward, operands[0], operands[1].ty());
        let mut steps = Vec::new();
        for (axis, window) in pool.space(result.rank()).rev() {
            let windows = pool.unfold(x, axis, window, &pooled);
            x = windows.reduce(pool.reduction, &[axis + 1]);
            steps.push((axis, window.1, windows, x));
        }
        steps.into_iter().rev().fold(operands[1], |grad, (axis, window_axis, windows, extreme)| {
            let spread = |x: Val<'e>| x.spread(&[axis + 1], windows);
            let mut grad = spread(grad);
            if pool.reduction != Reduction::Sum {
                let is_nan = windows.compare(Compare::Ne, windows);
                let wins =
                    windows.compare(Compare::Eq, spread(extreme)).binary(Binary::Max, is_nan);
                let positions = windows.positions(axis + 1);
                let never = x.emitter.full(&positions.ty(), Reduction::Min.identity(DType::I64));
                let first = wins.select(positions, never).reduce(Reduction::Min, &[axis + 1]);
                grad = grad.masked(positions.compare(Compare::Eq, spread(first)));
            }
            window_axis.fold(grad, axis, result.dims[axis])
        })
    }
}

impl fmt::Display for PoolGrad {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gradient of {}", self.forward)
    }
}
