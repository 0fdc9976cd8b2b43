//! What each op must say about itself.

use std::fmt;
use std::ops::Range;

use super::{Factors, Op};
use crate::{Array, Kind, Region, Type, Val, ensure};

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

/// One device's part of an op whose [windows](super::Exchanged::windows) are split.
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
    pub(super) fn ty(&self) -> Type {
        self.whole.result.with_shape(self.wanted.iter().map(Range::len))
    }

    pub(super) fn zeros(&self) -> Val<'e> {
        self.operands[0].emitter.full(&self.ty(), 0)
    }

    /// What is wanted of `x`, which is the box `computed` of a result that is zero elsewhere.
    pub(super) fn fitted(&self, x: Val<'e>, computed: &[Range<usize>]) -> Val<'e> {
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
    /// [window](super::Exchanged::windows).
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
pub(super) trait Terminal: fmt::Display {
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

impl<'a> Signature<'a> {
    /// The operands, if there are `N`.
    pub(super) fn exactly<const N: usize>(&self) -> Result<[&'a Type; N], String> {
        let count = self.operands.len();
        self.operands[..].try_into().map_err(|_| format!("it takes {N} operands, not {count}"))
    }

    /// The two operands of a product, which may be followed by [zero points](Op::zero_points).
    pub(super) fn multiplicands(&self) -> Result<[&'a Type; 2], String> {
        let &[a, b, a_zero, b_zero] = &self.operands[..] else { return self.exactly() };
        ensure!(a_zero.rank() + b_zero.rank() == 0, "zero points are scalars");
        self.same_dtype(&[a_zero, b_zero])?;
        self.of_kind(&[Kind::Int]).map(|()| [a, b])
    }

    /// Checks that all of `operands` have the result's dtype.
    pub(super) fn same_dtype(&self, operands: &[&Type]) -> Result<(), String> {
        match operands.iter().find(|ty| ty.dtype != self.result.dtype) {
            Some(other) => {
                Err(format!("{} and {} do not mix; cast one", self.result.dtype, other.dtype))
            }
            None => Ok(()),
        }
    }

    /// Checks that there is one operand, of the result's dtype and rank and as long along `axis`.
    pub(super) fn same_shape_along(&self, axis: usize) -> Result<(), String> {
        let [x] = self.exactly()?;
        ensure!(x.rank() == self.result.rank() && axis < x.rank(), "bad axis {axis}");
        ensure!(x.dims[axis].agrees(self.result.dims[axis]), "the result differs in length");
        self.same_dtype(&[x])
    }

    /// Checks that the result, and so the operands, are of one of these kinds.
    pub(super) fn of_kind(&self, kinds: &[Kind]) -> Result<(), String> {
        ensure!(
            kinds.contains(&self.result.dtype.kind()),
            "it is not defined on {}",
            self.result.dtype
        );
        Ok(())
    }
}
