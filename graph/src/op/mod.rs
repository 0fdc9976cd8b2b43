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
mod scan;
mod shape;
mod sort;
mod source;
mod suppress;
mod window;

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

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
pub use scan::CumulativeSum;
pub use shape::{Broadcast, Concat, Identity, Reshape, Slice};
pub use sort::TopK;
pub use source::{Constant, Input, Iota, Variable};
pub use suppress::Suppress;
pub use window::WindowAxis;

use crate::{Array, DType, Kind, Region, Type, Val, ensure};

/// The types of an op's operands and result.
pub struct Signature<'a> {
    /// In order.
    pub operands: Vec<&'a Type>,
    /// The type of its value.
    pub result: &'a Type,
}

/// An op in the backward pass.
pub struct Applied<'a, 'e> {
    /// Its operands.
    pub operands: &'a [Val<'e>],
    /// Its value.
    pub result: Val<'e>,
    /// The gradient of its value.
    pub grad: Val<'e>,
}

/// One device's part of an op whose [windows](Exchanged::windows) are split.
pub struct Part<'a, 'e> {
    /// The types of the whole op.
    pub whole: &'a Signature<'a>,
    /// What the device has of each operand.
    pub operands: &'a [Val<'e>],
    /// Where that lies in the whole operand.
    pub held: &'a [Region],
    /// What it is to compute, which is not empty.
    pub wanted: &'a Region,
}

impl<'e> Part<'_, 'e> {
    fn ty(&self) -> Type {
        self.whole.result.with_shape(self.wanted.iter().map(Range::len))
    }

    fn zeros(&self) -> Val<'e> {
        self.operands[0].emitter.full(&self.ty(), 0)
    }

    /// What is wanted of `x`, which is the box `computed` of a result that is zero elsewhere.
    fn fitted(&self, x: Val<'e>, computed: &[Range<usize>]) -> Val<'e> {
        computed.iter().zip(self.wanted).enumerate().fold(x, |x, (axis, (own, wanted))| {
            let (kept, place) = (within(wanted, own), within(own, wanted));
            x.slice(axis, kept).pad(axis, [place.start, wanted.len() - place.end], 0)
        })
    }
}

/// What `outer` has of `range`, counted from its start.
pub fn within(range: &Range<usize>, outer: &Range<usize>) -> Range<usize> {
    let place = |index: usize| index.clamp(outer.start, outer.end) - outer.start;
    place(range.start)..place(range.end)
}

/// How an op may be used and rewritten.
pub trait Rules: fmt::Display {
    /// Checks the operand count, dtypes, ranks and parameters, and the lengths of axes that have no
    /// factor. [`Op::check`] compares the lengths of those that have one.
    fn check(&self, types: &Signature<'_>) -> Result<(), String>;

    /// Along which axes the op can be computed in parts.
    fn factors(&self, types: &Signature<'_>) -> Factors;

    /// The same, with those that devices can split by exchanging what their parts need.
    fn mesh_factors(&self, types: &Signature<'_>) -> Factors {
        self.factors(types)
    }

    /// What a `part` of a factor, which is not empty, reads of an operand's axis that is a
    /// [window](Exchanged::windows).
    fn reach(
        &self,
        _types: &Signature<'_>,
        _of: (usize, usize),
        part: Range<usize>,
    ) -> Range<usize> {
        part
    }

    /// The value of a part that has windows.
    fn part<'e>(&self, part: &Part<'_, 'e>) -> Val<'e> {
        part.operands[0]
    }

    /// What one float operand adds to the gradient; `None` for zero.
    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>>;

    /// The op that computes one part, of type `part`, where factor `f` starts at `starts[f]`. Only
    /// ops that depend on global positions differ from the whole.
    fn shifted(&self, _starts: &[usize], _part: &Type) -> Option<Op> {
        None
    }

    /// Whether applying the op to each partial of its operands gives the partials of its result.
    fn is_additive(&self) -> bool {
        false
    }

    /// Which operand holds indices, and which axis they must lie on.
    fn indices(&self, _types: &Signature<'_>) -> Option<(usize, crate::Dim)> {
        None
    }

    /// Roughly how many arithmetic operations it takes.
    fn flops(&self, _types: &Signature<'_>) -> u64 {
        0
    }

    /// Roughly how much of an operand it reads, from 0 to 1.
    fn share_read(&self, _types: &Signature<'_>, _operand: usize) -> f64 {
        1.0
    }

    /// If the op has several results, the op that stands for each. This is one of them. The op and
    /// its operands must decide the types of all.
    fn results(&self) -> Vec<Op> {
        Vec::new()
    }

    /// How many of the first operands it multiplies with each other. They may stay in a low
    /// precision, to be cast as they are read. The dtype of the result is then the accumulator's.
    fn multiplicands(&self) -> usize {
        0
    }

    /// The op as kernels get it, if they need not handle every rank.
    fn canonical(&self, _types: &Signature<'_>) -> Option<Canonical> {
        None
    }

    /// If it has something that few kernels take, an op without that and its operands. They give the
    /// same value.
    fn plainer<'e>(&self, _operands: &[Val<'e>]) -> Option<(Op, Vec<Val<'e>>)> {
        None
    }

    /// If the op may have an [epilogue](crate::program::Epilogue), how many of the result's last
    /// axes a bias runs along.
    fn bias_axes(&self) -> Option<usize> {
        None
    }
}

/// An op on reshaped tensors.
pub struct Canonical {
    /// The op.
    pub op: Op,
    /// The shape of each operand, and then that of the result.
    pub shapes: Vec<Vec<usize>>,
}

/// The [`Rules`] of an op at which values enter or leave the graph. It can be split along any axis,
/// and passes no gradient.
trait Terminal: fmt::Display {
    fn check(&self, types: &Signature<'_>) -> Result<(), String>;

    fn shifted(&self, _starts: &[usize], _part: &Type) -> Option<Op> {
        None
    }
}

impl<T: Terminal> Rules for T {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        Terminal::check(self, types)
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, None)
    }

    fn gradient<'e>(&self, _: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        None
    }

    fn shifted(&self, starts: &[usize], part: &Type) -> Option<Op> {
        Terminal::shifted(self, starts, part)
    }
}

/// How an op is defined.
pub enum Meaning<'a> {
    /// By plain loops.
    Primitive(&'a dyn Primitive),
    /// By simpler ops.
    Composite(&'a dyn Composite),
    /// By the call that runs it: it reads or writes something outside the graph.
    External,
}

/// An op that the reference interpreter computes directly.
pub trait Primitive {
    /// Its value, of type `result`. Written to be obviously right, not fast.
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array;
}

/// An op that a back end may run whole, and that is otherwise replaced by its decomposition.
pub trait Composite {
    /// Its value, of type `result`, in terms of simpler ops.
    fn decompose<'e>(&self, operands: &[Val<'e>], result: &Type) -> Val<'e>;
}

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

impl<'a> Signature<'a> {
    /// The operands, if there are `N`.
    fn exactly<const N: usize>(&self) -> Result<[&'a Type; N], String> {
        let count = self.operands.len();
        self.operands[..].try_into().map_err(|_| format!("it takes {N} operands, not {count}"))
    }

    /// The two operands of a product, which may be followed by [zero points](Op::zero_points).
    fn multiplicands(&self) -> Result<[&'a Type; 2], String> {
        let &[a, b, a_zero, b_zero] = &self.operands[..] else { return self.exactly() };
        ensure!(a_zero.rank() + b_zero.rank() == 0, "zero points are scalars");
        self.same_dtype(&[a_zero, b_zero])?;
        self.of_kind(&[Kind::Int]).map(|()| [a, b])
    }

    /// Checks that all of `operands` have the result's dtype.
    fn same_dtype(&self, operands: &[&Type]) -> Result<(), String> {
        match operands.iter().find(|ty| ty.dtype != self.result.dtype) {
            Some(other) => {
                Err(format!("{} and {} do not mix; cast one", self.result.dtype, other.dtype))
            }
            None => Ok(()),
        }
    }

    /// Checks that there is one operand, of the result's dtype and rank and as long along `axis`.
    fn same_shape_along(&self, axis: usize) -> Result<(), String> {
        let [x] = self.exactly()?;
        ensure!(x.rank() == self.result.rank() && axis < x.rank(), "bad axis {axis}");
        ensure!(x.dims[axis].agrees(self.result.dims[axis]), "the result differs in length");
        self.same_dtype(&[x])
    }

    /// Checks that the result, and so the operands, are of one of these kinds.
    fn of_kind(&self, kinds: &[Kind]) -> Result<(), String> {
        ensure!(
            kinds.contains(&self.result.dtype.kind()),
            "it is not defined on {}",
            self.result.dtype
        );
        Ok(())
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
