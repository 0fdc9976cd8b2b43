//! The ops. Each is a struct whose [`Rules`] hold all that is known about it, so an op that lacks a
//! rule does not compile.
//!
//! Ops are positional and hold no lengths: those are in the type of their node. The same op thus
//! serves an open graph, a bound one, and one device's shard.
//!
//! An op with [several results](Rules::results) has a node for each, so that no pass meets a tuple.
//! Lowering makes one call of the nodes that have the same operands.

mod attention;
mod convolution;
mod dot;
mod effect;
mod elementwise;
mod experts;
mod factors;
mod forest;
mod indexed;
mod loops;
mod normalise;
mod pool;
mod quantized;
mod reduce;
mod resample;
mod rules;
mod scan;
mod shape;
mod sort;
mod source;
mod suppress;
mod window;

use std::borrow::Cow;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use attention::{Attention, AttentionAt, AttentionGrad, Band, Extras, PagedAttention};
pub use convolution::{Convolution, Role};
pub use dot::Dot;
pub use effect::{Assign, CheckIndex, Message};
pub use elementwise::{Binary, Compare, Elementwise, GELU_CUBIC, GELU_LINEAR, Reduction, Unary};
pub use experts::{Activation, Experts, ExpertsGrad};
pub use factors::{Exchanged, Factors, gcd};
pub use forest::Forest;
pub use indexed::{Gather, Scatter, ScatterAdd};
pub use loops::{Body, Loop, Output, Parameter, Rounds};
pub use normalise::{CrossEntropy, LayerNorm, Softmax};
pub use pool::{Pool, PoolGrad};
pub use quantized::{ACTIVATION_GROUP, Dequantize, MIN_ACTIVATION, QuantizedMatmul};
pub use reduce::Reduce;
pub use resample::Resample;
use rules::Terminal;
pub use rules::{
    Applied, Canonical, Composite, Meaning, Part, Primitive, Rules, Signature, within,
};
pub use scan::CumulativeSum;
pub use shape::{Broadcast, Concat, Identity, Reshape, Slice};
pub use sort::TopK;
pub use source::{Constant, Input, Iota, Variable};
pub use suppress::Suppress;
pub use window::WindowAxis;

use crate::{DType, Type, Val, ensure};

macro_rules! ops {
    (@External $op:ident) => {{ _ = $op; Meaning::External }};
    (@$meaning:ident $op:ident) => { Meaning::$meaning($op) };
    ($($(#[$attribute:meta])* $op:ident $name:literal $meaning:ident,)*) => {
        /// Any op.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[allow(missing_docs)]
        pub enum Op {
            $($(#[$attribute])* $op($op),)*
        }

        /// An [`Op`] without its parameters.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum OpKind {
            $($op,)*
        }

        impl Op {
            /// All that is known about the op.
            pub fn rules(&self) -> &dyn Rules {
                match self { $(Self::$op(op) => op,)* }
            }

            /// Its definition.
            pub fn meaning(&self) -> Meaning<'_> {
                match self { $(Self::$op(op) => ops!(@$meaning op),)* }
            }

            /// Which op it is.
            pub fn kind(&self) -> OpKind {
                match self { $(Self::$op(_) => OpKind::$op,)* }
            }

            /// What profiles call it.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$op(_) => $name,)* }
            }
        }

        $(impl From<$op> for Op {
            fn from(op: $op) -> Self {
                Self::$op(op)
            }
        })*
    };
}

ops! {
    Input "input" External,
    Constant "constant" Primitive,
    Iota "iota" Primitive,
    Elementwise "elementwise" Primitive,
    Reduce "reduce" Primitive,
    Dot "matmul" Primitive,
    Identity "identity" Primitive,
    Broadcast "broadcast" Primitive,
    Reshape "reshape" Primitive,
    Slice "slice" Primitive,
    Concat "concat" Primitive,
    Gather "gather" Primitive,
    Scatter "scatter" Primitive,
    ScatterAdd "scatter-add" Primitive,
    Softmax "softmax" Composite,
    LayerNorm "layer norm" Composite,
    CrossEntropy "cross-entropy" Composite,
    Attention "attention" Composite,
    AttentionAt "attention" Composite,
    AttentionGrad "attention gradient" Composite,
    Convolution "convolution" Composite,
    Pool "pool" Composite,
    PoolGrad "pool gradient" Composite,
    CumulativeSum "cumulative sum" Composite,
    TopK "top-k" Composite,
    Dequantize "dequantize" Composite,
    QuantizedMatmul "quantized matmul" Composite,
    Experts "experts" Composite,
    PagedAttention "paged attention" Composite,
    Assign "assign" External,
    CheckIndex "check indices" External,
    ExpertsGrad "experts gradient" Composite,
    Suppress "non-maximum suppression" Composite,
    Forest "forest" Composite,
    // These stay last: serde does not count a skipped variant when it reads by number.
    #[serde(skip)] Resample "resample" Composite,
    #[serde(skip)] Loop "loop" Primitive,
    #[serde(skip)] Parameter "parameter" External,
    #[serde(skip)] Variable "variable" External,
    #[serde(skip)] Message "message" External,
}

impl Op {
    /// The whole shape rule. The error names the types.
    pub fn check(&self, types: &Signature<'_>, axis_names: &[String]) -> Result<(), String> {
        let checked = types.result.check_size().and_then(|()| self.check_rule(types, axis_names));
        checked.map_err(|problem| {
            let operands: Vec<_> =
                types.operands.iter().map(|ty| ty.describe(axis_names)).collect();
            match operands.as_slice() {
                [] => format!("{problem}, for {}", types.result.describe(axis_names)),
                operands => format!("{problem}; the operands are {}", operands.join(" and ")),
            }
        })
    }

    pub(crate) fn check_rule(&self, types: &Signature<'_>, names: &[String]) -> Result<(), String> {
        self.rules().check(types)?;
        match self {
            // Their factors are divisors of their lengths.
            Self::Reshape(_) | Self::Loop(_) => Ok(()),
            _ => self.rules().factors(types).check_lengths(types, names),
        }
    }

    /// Whether it casts an operand of this dtype to that of its accumulator, `result`.
    pub fn widens(&self, operand: DType, result: DType) -> bool {
        operand.is_low_precision() && !result.is_low_precision() && self.rules().multiplicands() > 0
    }

    /// A matmul or a convolution of integers may have two more operands: scalars that it takes from
    /// the first two before it multiplies or pads them. Each is a value that its operand can hold.
    pub fn zero_points<'a, T>(&self, operands: &'a [T]) -> Option<&'a [T; 2]> {
        let may_have = matches!(self, Self::Dot(_) | Self::Convolution(_));
        operands.get(2..).filter(|_| may_have)?.try_into().ok()
    }

    /// Whether its work is that of multiplying by matrices.
    pub fn is_matmul(&self) -> bool {
        matches!(self, Self::Dot(_) | Self::QuantizedMatmul(_) | Self::Experts(_))
    }

    /// Whether it is attention, or the gradient of attention, with a [`Band`].
    pub fn has_band(&self) -> bool {
        matches!(self, Self::Attention(op) | Self::AttentionGrad(AttentionGrad { forward: op, .. }) if !op.band.is_full())
    }

    /// Calls `rule` with the types that the op computes on, once it has read its operands.
    pub(crate) fn as_read<R>(
        &self,
        &Signature { ref operands, result }: &Signature<'_>,
        rule: impl FnOnce(&Signature<'_>) -> R,
    ) -> R {
        let count = self.rules().multiplicands();
        let read = operands.iter().enumerate().map(|(at, &ty)| {
            match at < count && self.widens(ty.dtype, result.dtype) {
                true => Cow::Owned(ty.with_dtype(result.dtype)),
                false => Cow::Borrowed(ty),
            }
        });
        let read: Vec<_> = read.collect();
        rule(&Signature { operands: read.iter().map(AsRef::as_ref).collect(), result })
    }

    /// Whether only binding and the passes make it, so that it is no part of the JSON format.
    pub(crate) fn is_internal(&self) -> bool {
        matches!(
            self,
            Self::AttentionGrad(_)
                | Self::PoolGrad(_)
                | Self::ExpertsGrad(_)
                | Self::CheckIndex(_)
                | Self::Suppress(_)
                | Self::Forest(_)
        )
    }

    /// Whether the op works on low-precision dtypes as they are stored, because it only moves
    /// elements or converts them itself. Any other is [emitted](crate::Emitter::compute) with casts around it.
    pub fn takes_low_precision(&self) -> bool {
        match self {
            Self::Elementwise(op) => *op == Elementwise::Cast,
            Self::Identity(_)
            | Self::Broadcast(_)
            | Self::Reshape(_)
            | Self::Slice(_)
            | Self::Concat(_)
            | Self::Gather(_)
            | Self::Resample(_)
            | Self::Scatter(_) => true,
            Self::Dequantize(_)
            | Self::QuantizedMatmul(_)
            | Self::Experts(_)
            | Self::PagedAttention(_) => true,
            Self::Constant(_)
            | Self::Input(_)
            | Self::Variable(_)
            | Self::Assign(_)
            | Self::Message(_) => true,
            _ => false,
        }
    }

    /// Whether the op must run even if nothing reads it.
    pub fn has_effect(&self) -> bool {
        matches!(self, Self::Assign(_) | Self::CheckIndex(_) | Self::Message(_))
    }

    /// Whether other ops can read it.
    pub fn has_value(&self) -> bool {
        !matches!(
            self,
            Self::Assign(_)
                | Self::CheckIndex(_)
                | Self::Message(Message::Send { .. } | Message::Commit { .. })
        )
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.rules().fmt(f)
    }
}

/// A float parameter of an op, compared by its bits.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Real(pub f64);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl std::hash::Hash for Real {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// Whether `axes` are different axes of a tensor of this rank.
fn are_distinct(axes: &[usize], rank: usize) -> bool {
    axes.iter().enumerate().all(|(i, axis)| *axis < rank && !axes[..i].contains(axis))
}

/// The elements of `index` at `positions`.
pub(crate) fn pick<T: Copy>(index: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&position| index[position]).collect()
}

/// The shape of `ty` with its first `count` axes as one.
fn with_one_batch_axis(ty: &Type, count: usize) -> Vec<usize> {
    let shape = ty.shape();
    [&[shape[..count].iter().product()], &shape[count..]].concat()
}

/// The two operands of a product, less any [zero points](Op::zero_points).
fn centred<'e>(operands: &[Val<'e>]) -> [Val<'e>; 2] {
    [0, 1].map(|at| match (operands[at], operands.get(2 + at)) {
        (x, Some(zero)) => x.cast(zero.dtype()) - zero.broadcast(&[], &x.dims()),
        (x, None) => x,
    })
}
