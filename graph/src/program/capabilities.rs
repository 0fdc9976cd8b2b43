//! What a back end can do, as plain data, so that a plan can be made for an absent device.

use super::{Collective, CollectiveKind};
use crate::op::{OpKind, Signature};
use crate::{DType, Op};

/// All that lowering knows of a back end.
#[derive(Clone, Debug, PartialEq)]
pub struct Capabilities {
    /// The ops that it runs whole. They include matmul, gather, the scatters and the check of
    /// indices, which have no decomposition.
    pub claims: Vec<Claim>,
    /// The dtypes that its kernels can hold.
    pub dtypes: &'static [DType],
    /// The most bytes of one buffer: the arena, a variable or a constant.
    pub max_buffer: usize,
    /// If it runs collectives among devices of its kind itself, the dtypes that it reduces.
    pub collectives: Option<&'static [DType]>,
    /// The most elements that a row of a [`Fused`](super::Fused) kernel may have.
    pub max_row: usize,
    /// Whether transfers may use its arena while its kernels run. See
    /// [`Step::Wait`](super::Step::Wait).
    pub overlaps: bool,
}

impl Capabilities {
    /// The first claim that covers `op` on these types.
    pub fn claim(&self, op: &Op, types: &Signature<'_>) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.covers(op, types))
    }

    /// Whether it runs `collective` itself. All members come to the same answer.
    pub fn claims_collective(&self, collective: &Collective) -> bool {
        let Collective { group, kind, dtype, compression, .. } = collective;
        let can_reduce = |dtypes: &[DType]| dtypes.contains(dtype) && compression.is_none();
        group.iter().all(|member| member.kind() == group[0].kind())
            && self
                .collectives
                .is_some_and(|dtypes| *kind == CollectiveKind::AllGather || can_reduce(dtypes))
    }
}

/// An op that a back end has a kernel for, within limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// The op.
    pub op: OpKind,
    /// What it computes in: the dtype of its accumulator, or else of its first operand.
    pub dtypes: &'static [DType],
    /// The dtypes of the operands, for each case in which some may stay in a low precision.
    pub low_precision: &'static [&'static [DType]],
    /// The most axes of an operand.
    pub max_rank: usize,
    /// How its tensors lie in memory.
    pub layout: Layout,
    /// Whether it applies an [`Epilogue`](super::Epilogue).
    pub epilogue: bool,
}

/// How the tensors of a call lie in memory. Unless it says otherwise, operands have any strides
/// and results are row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Operands are made row-major where that costs nothing.
    RowMajor,
    /// Operands stay as it suits the kernels that make them.
    Strided,
    /// The same, but an operand is copied if its last axis has gaps.
    ContiguousRows,
    /// The axes of result `i` lie in the order of those of operand `i`.
    LikeOperands,
    /// The first operand is the result, and the kernel writes only what changes.
    InPlace,
}

impl Claim {
    /// `op` in `dtypes`, at any rank.
    pub const fn new(op: OpKind, dtypes: &'static [DType]) -> Self {
        let (max_rank, layout) = (usize::MAX, Layout::RowMajor);
        Self { op, dtypes, low_precision: &[], max_rank, layout, epilogue: false }
    }

    /// With these cases of low-precision operands.
    pub const fn low_precision(self, low_precision: &'static [&'static [DType]]) -> Self {
        Self { low_precision, ..self }
    }

    /// For operands of no more axes than this.
    pub const fn max_rank(self, max_rank: usize) -> Self {
        Self { max_rank, ..self }
    }

    /// With this layout.
    pub const fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// With an epilogue.
    pub const fn epilogue(self) -> Self {
        Self { epilogue: true, ..self }
    }

    /// Whether the kernel can run `op` on these types.
    pub fn covers(&self, op: &Op, &Signature { ref operands, result }: &Signature<'_>) -> bool {
        let stored = || operands.iter().map(|ty| ty.dtype);
        let computed = if op.rules().accumulates() { Some(result.dtype) } else { stored().next() };
        op.kind() == self.op
            && computed.is_some_and(|dtype| self.dtypes.contains(&dtype))
            && operands.iter().all(|ty| ty.rank() <= self.max_rank)
            && (!stored().any(|dtype| op.widens(dtype, result.dtype))
                || self.low_precision.iter().any(|case| stored().eq(case.iter().copied())))
    }
}
