//! What a back end can do, as plain data, so that a plan can be made for an absent device.

use super::{Collective, CollectiveKind};
use crate::op::{Meaning, OpKind, Role, Signature};
use crate::{DType, Elementwise, Op, Unary};

/// All that lowering knows of a back end.
#[derive(Clone, Debug, PartialEq)]
pub struct Capabilities {
    /// The ops that it runs whole. They include matmul, gather, the scatters and the check of
    /// indices, which have no decomposition.
    pub claims: Vec<Claim>,
    /// The dtypes that its kernels can hold.
    pub dtypes: &'static [DType],
    /// A dtype that it has only in software, with the functions that it lacks for it. It has no
    /// matmuls or other composites of that dtype either.
    pub emulates: Option<(DType, &'static [Elementwise])>,
    /// The most bytes of one buffer: the arena, a variable or a constant.
    pub max_buffer: usize,
    /// If it runs collectives among devices of its kind itself, the dtypes that it reduces.
    pub collectives: Option<&'static [DType]>,
    /// The most elements that a row of a [`Fused`](super::Fused) kernel may have.
    pub max_row: usize,
    /// Whether transfers may use its arena while its kernels run. See
    /// [`Step::Wait`](super::Step::Wait).
    pub overlaps: bool,
    /// Whether it runs small kernels side by side, unless they share memory.
    pub batches: bool,
    /// Into how many [lanes](super::Kernel::Repeat) the rows of a loop may be divided.
    pub max_lanes: usize,
    /// The bytes that rows of 16-bit matrices should start at a multiple of, for a fast matmul.
    pub row_alignment: usize,
}

impl Capabilities {
    /// The first claim that covers `op` on these types.
    pub fn claim(&self, op: &Op, types: &Signature<'_>) -> Option<&Claim> {
        self.claims.iter().find(|claim| claim.covers(op, types))
    }

    /// Whether `function` can be applied to values of `dtype`.
    pub fn applies(&self, function: Elementwise, dtype: DType) -> bool {
        self.emulates.is_none_or(|(own, lacking)| own != dtype || !lacking.contains(&function))
    }

    /// Whether it can run `op` at all, whole or decomposed.
    pub fn runs(&self, op: &Op, types: &Signature<'_>) -> bool {
        let mut dtypes = types.operands.iter().chain([&types.result]).map(|ty| ty.dtype);
        let can_hold = dtypes.clone().all(|dtype| self.dtypes.contains(&dtype));
        can_hold
            && match op {
                Op::Loop(op) => {
                    let round = &op.body.module;
                    round.nodes.iter().all(|node| self.runs(&node.op, &round.signature(node)))
                }
                Op::Elementwise(function) => self.applies(*function, types.result.dtype),
                _ if op.rules().multiplicands() > 0
                    || matches!(op.meaning(), Meaning::Composite(_)) =>
                {
                    self.emulates.is_none_or(|(own, _)| !dtypes.any(|dtype| dtype == own))
                }
                _ => true,
            }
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
    /// The dtypes of the [multiplicands](crate::op::Rules::multiplicands), for each case in which
    /// some may stay in a low precision.
    pub low_precision: &'static [&'static [DType]],
    /// Whether it can round a result to the 16-bit float that all multiplicands have.
    pub rounds: bool,
    /// Whether it can [round its weights](super::Call::rounds_weights).
    pub rounds_weights: bool,
    /// Whether it takes integers only in a low precision, and then their zero points too.
    pub bytes: bool,
    /// Whether it takes attention with a [band](crate::op::Band).
    pub bands: bool,
    /// The fewest products of channels in a group of a convolution. The output of several groups, or
    /// of bytes, has no such limit.
    pub min_group: usize,
    /// The most axes of an operand.
    pub max_rank: usize,
    /// How its tensors lie in memory.
    pub layout: Layout,
    /// Whether it applies an [`Epilogue`](super::Epilogue).
    pub epilogue: bool,
    /// The activations that such an epilogue may have.
    pub activations: &'static [Unary],
    /// Whether it runs [any map that follows](super::Call::then).
    pub maps: bool,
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
    /// Operands are copied unless they are row-major without gaps.
    Dense,
    /// The axes of result `i` lie in the order of those of operand `i`.
    LikeOperands,
    /// The first operand is the result, and the kernel writes only what changes.
    InPlace,
}

impl Claim {
    /// `op` in `dtypes`, at any rank.
    pub const fn new(op: OpKind, dtypes: &'static [DType]) -> Self {
        Self {
            op,
            dtypes,
            low_precision: &[],
            rounds: false,
            rounds_weights: false,
            bytes: false,
            bands: false,
            min_group: 0,
            max_rank: usize::MAX,
            layout: Layout::RowMajor,
            epilogue: false,
            activations: &[],
            maps: false,
        }
    }

    /// With these cases of low-precision operands.
    pub const fn low_precision(self, low_precision: &'static [&'static [DType]]) -> Self {
        Self { low_precision, ..self }
    }

    /// With results that may be rounded.
    pub const fn rounds(self) -> Self {
        Self { rounds: true, ..self }
    }

    /// With weights that may be rounded.
    pub const fn rounds_weights(self) -> Self {
        Self { rounds_weights: true, ..self }
    }

    /// For these cases of bytes alone, with or without zero points.
    pub const fn bytes(self, low_precision: &'static [&'static [DType]]) -> Self {
        Self { low_precision, bytes: true, ..self }
    }

    /// With any band.
    pub const fn bands(self) -> Self {
        Self { bands: true, ..self }
    }

    /// With this limit on the groups of a convolution.
    pub const fn min_group(self, min_group: usize) -> Self {
        Self { min_group, ..self }
    }

    /// With any map that follows.
    pub const fn maps(self) -> Self {
        Self { maps: true, ..self }
    }

    /// For operands of no more axes than this.
    pub const fn max_rank(self, max_rank: usize) -> Self {
        Self { max_rank, ..self }
    }

    /// With this layout.
    pub const fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// With an epilogue, which may have one of these activations.
    pub const fn epilogue(self, activations: &'static [Unary]) -> Self {
        Self { epilogue: true, activations, ..self }
    }

    /// Whether the kernel can run `op` on these types.
    pub fn covers(&self, op: &Op, &Signature { ref operands, result }: &Signature<'_>) -> bool {
        if op.kind() != self.op
            || op.has_band() && !self.bands
            || operands.iter().any(|ty| ty.rank() > self.max_rank)
        {
            return false;
        }
        let count = op.rules().multiplicands();
        let mut multiplicands = operands.iter().take(count).map(|ty| ty.dtype);
        if count == 0 {
            return operands.first().is_some_and(|ty| self.dtypes.contains(&ty.dtype));
        }
        if let Op::Convolution(op) = op
            && let [_, filter, _] = op.by_role([operands[0], operands[1]], result)
            && let Some(&[inputs, groups, outputs]) = filter.shape().last_chunk()
            && (op.result != Role::Output || groups == 1 && !self.bytes)
            && inputs * outputs < self.min_group
        {
            return false;
        }
        let is_case = |case: &&[DType]| multiplicands.clone().eq(case.iter().copied());
        let is_wide = !multiplicands.clone().any(DType::is_low_precision);
        let are_read = (is_wide && !self.bytes || self.low_precision.iter().any(is_case))
            && (self.bytes || op.zero_points(operands).is_none());
        let is_written = !result.dtype.is_low_precision()
            || self.rounds && multiplicands.all(|dtype| dtype == result.dtype);
        are_read && is_written && self.dtypes.contains(&result.dtype.widened())
    }
}
