//! Arithmetic, comparisons, reductions and matmuls.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use super::{Val, other_axes};
use crate::op::{CumulativeSum, Dot, Identity, LayerNorm, Real, Reduce, Softmax};
use crate::{Binary, Compare, DType, Dim, Elementwise, Op, Reduction, Scalar, Type, Unary};

/// A number that can be an element of any dtype.
pub trait Number: Copy {
    fn scalar(self) -> Scalar;
}

macro_rules! numbers {
    ($($ty:ty => $scalar:expr,)*) => {$(
        impl Number for $ty {
            fn scalar(self) -> Scalar {
                $scalar(self)
            }
        }

        impl<'e> Operand<'e> for $ty {
            fn beside(self, x: Val<'e>) -> Val<'e> {
                if x.emitter.is_importing() { x.like(self) } else { x.fill(self) }
            }
        }
    )*};
}

numbers! {
    f64 => Scalar::Float,
    i32 => |x| Scalar::Int(i128::from(x)),
    i64 => |x| Scalar::Int(i128::from(x)),
    usize => |x| Scalar::Int(x as i128),
    Scalar => std::convert::identity,
}

/// A value, or a number that takes the dtype of the other operand.
pub trait Operand<'e>: Copy {
    fn beside(self, x: Val<'e>) -> Val<'e>;
}

impl<'e> Operand<'e> for Val<'e> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

macro_rules! methods {
    ($apply:ident $kind:ident $operands:tt: $($method:ident $op:ident),*) => {
        $(methods!(@one $apply $kind $operands $method $op);)*
    };
    (@one $apply:ident $kind:ident ($($other:ident)?) $method:ident $op:ident) => {
        pub fn $method(self $(, $other: impl Operand<'e>)?) -> Self {
            self.$apply($kind::$op $(, $other)?)
        }
    };
}

impl<'e> Val<'e> {
    methods!(unary Unary (): abs Abs, floor Floor, round Round, sqrt Sqrt, exp Exp, expm1 Expm1);
    methods!(unary Unary (): log Log, log1p Log1p, sin Sin, cos Cos, atan Atan, tanh Tanh);
    methods!(unary Unary (): sigmoid Sigmoid, sign Sign, erf Erf);
    methods!(binary Binary (other): max Max, min Min, pow Pow, remainder Rem);
    methods!(compare Compare (other): eq Eq, ne Ne, lt Lt, le Le);

    /// Applies `op` to this value and then `others`, once they are broadcast to one shape.
    pub fn elementwise(self, op: Elementwise, others: &[Self], dtype: DType) -> Self {
        let (emitter, operands) = (self.emitter, [&[self], others].concat());
        if !emitter.is_importing() {
            let dims = operands[usize::from(op == Elementwise::Select)].dims();
            let lengths = || dims.iter().map(|dim| dim.len);
            let fits =
                |x: &Self| x.with_node(|node| node.ty.dims.iter().map(|dim| dim.len).eq(lengths()));
            if operands.iter().all(fits) {
                return emitter.apply(op, &operands, Type { dtype, dims });
            }
        }
        let dims = emitter.broadcast_dims(operands.iter().map(|x| x.dims()));
        let operands: Vec<_> = operands.iter().map(|x| x.expand(&dims)).collect();
        emitter.on_bases(&operands, &[], |bases, _| {
            emitter.apply(
                op,
                bases,
                Type { dtype, dims: emitter.broadcast_dims(bases.iter().map(|x| x.dims())) },
            )
        })
    }

    pub fn unary(self, op: Unary) -> Self {
        self.elementwise(Elementwise::Unary(op), &[], self.dtype())
    }

    pub fn binary(self, op: Binary, other: impl Operand<'e>) -> Self {
        self.elementwise(Elementwise::Binary(op), &[other.beside(self)], self.dtype())
    }

    pub fn compare(self, op: Compare, other: impl Operand<'e>) -> Self {
        self.elementwise(Elementwise::Compare(op), &[other.beside(self)], DType::Bool)
    }

    pub fn gt(self, other: impl Operand<'e>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'e>) -> Self {
        other.beside(self).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn select(self, if_true: Self, if_false: impl Operand<'e>) -> Self {
        self.elementwise(Elementwise::Select, &[if_true, if_false.beside(if_true)], if_true.dtype())
    }

    /// This value where `mask` is true, and zero elsewhere.
    pub fn masked(self, mask: Self) -> Self {
        mask.select(self, 0)
    }

    pub fn clamp(self, low: impl Operand<'e>, high: impl Operand<'e>) -> Self {
        self.max(low).min(high)
    }

    /// The same values in `dtype`. Later ops may see an f16 as it was before rounding.
    pub fn cast(self, dtype: DType) -> Self {
        if (self.dtype(), dtype) != (DType::F32, DType::F16) {
            return self.rounded_to(dtype);
        }
        self.emitter.on_bases(&[self], &[], |bases, _| bases[0].downcast(dtype))
    }

    /// A cast whose rounding is part of the op's meaning.
    pub fn rounded_to(self, dtype: DType) -> Self {
        let unrounded = self.unrounded().filter(|_| self.emitter.is_importing());
        let same = [Some(self), unrounded].into_iter().flatten().find(|x| x.dtype() == dtype);
        same.unwrap_or_else(|| self.elementwise(Elementwise::Cast, &[], dtype))
    }

    pub fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// The same values, through which no gradient flows.
    pub fn detach(self) -> Self {
        self.emitter.on_bases(&[self], &[], |x, _| x[0].apply(Identity::Detach, &[], x[0].ty()))
    }

    /// Combines the elements along `axes`, which ascend and which the result lacks.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        if axes.is_empty() {
            return self;
        }
        let Type { dtype, dims } = self.ty();
        let dims = other_axes(dims.len(), axes).map(|axis| dims[axis]).collect();
        self.apply(Reduce { reduction, axes: axes.to_vec() }, &[], Type { dtype, dims })
    }

    /// Combines the elements along `axes`, which stay with length one, as in `sum` and `mean`.
    pub fn reduce_keepdims(self, reduction: Reduction, axes: &[usize]) -> Self {
        if axes.iter().all(|&axis| self.len(axis) == 1) {
            return self;
        }
        self.emitter.on_bases(&[self], axes, |bases, axes| {
            let (x, mut axes, mut dims) = (bases[0], axes.to_vec(), bases[0].dims());
            axes.sort();
            axes.iter().for_each(|&axis| dims[axis] = self.emitter.dim(1));
            if x.elements() == 0 {
                return self.emitter.full(&x.ty_with(&dims), reduction.identity(x.dtype()));
            }
            x.reduce(reduction, &axes)
                .broadcast(&Vec::from_iter(other_axes(x.rank(), &axes)), &dims)
        })
    }

    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce_keepdims(Reduction::Sum, axes)
    }

    pub fn mean(self, axes: &[usize]) -> Self {
        let count: usize = axes.iter().map(|&axis| self.len(axis)).product();
        (self.widened().sum(axes) / count).cast(self.dtype())
    }

    /// Applies an op that works along one axis and keeps the shape.
    fn on_axis<O: Into<Op>>(self, axis: usize, op: impl FnOnce(usize) -> O) -> Self {
        self.emitter.on_bases(&[self], &[axis], |x, at| x[0].apply(op(at[0]), &[], x[0].ty()))
    }

    pub fn softmax(self, axis: usize) -> Self {
        self.on_axis(axis, |axis| Softmax { axis })
    }

    pub fn layer_norm(self, axis: usize, epsilon: f64) -> Self {
        self.on_axis(axis, |axis| LayerNorm { axis, epsilon: Real(epsilon) })
    }

    pub fn cumulative_sum(self, axis: usize, reverse: bool) -> Self {
        self.on_axis(axis, |axis| CumulativeSum { axis, reverse })
    }

    /// NumPy's `matmul`, for operands that have at least one axis.
    pub fn matmul(self, other: Self) -> Self {
        self.centred_matmul(other, None)
    }

    /// A matmul or a convolution. With [zero points](Op::zero_points), the operands may be any
    /// integers that are widened to their dtype, and stay narrow until a kernel reads them.
    pub(super) fn product(
        self,
        op: impl Into<Op>,
        other: Self,
        zero_points: Option<[Self; 2]>,
        dims: Vec<Dim>,
    ) -> Self {
        let Some([own_zero, other_zero]) = zero_points else {
            return self.apply(op, &[other], self.ty_with(&dims));
        };
        let ty = own_zero.ty_with(&dims);
        let [a, b] = [self, other].map(|x| x.converted(ty.dtype));
        a.apply(op, &[b, own_zero, other_zero], ty)
    }

    /// [`matmul`](Self::matmul), with any [zero points](crate::Op::zero_points).
    pub fn centred_matmul(self, other: Self, zero_points: Option<[Self; 2]>) -> Self {
        let batch = self.rank().max(other.rank()).saturating_sub(2);
        let [row, inner, column] = [batch, batch + 1, batch + 2];
        let letters = |x: Self, last: [usize; 2]| match x.rank() {
            ..2 => vec![inner],
            rank => (batch + 2 - rank..batch).chain(last).collect(),
        };
        let (a, b) = (letters(self, [row, inner]), letters(other, [inner, column]));
        let inner_len = |x: Self, letters: &[usize]| {
            x.len(letters.iter().take_while(|&&letter| letter != inner).count())
        };
        if inner_len(self, &a) != inner_len(other, &b) {
            let problem = format!("{:?} and {:?} do not multiply", self.shape(), other.shape());
            self.emitter.fail(problem, ());
        }
        let is_kept =
            |letter: &usize| *letter != inner && (a.contains(letter) || b.contains(letter));
        let result: Vec<_> = (0..=column).filter(is_kept).collect();
        centred_contraction([(self, &a), (other, &b)], &result, zero_points)
    }
}

/// An einsum of two tensors, in which an axis of length one broadcasts. No tensor has a letter
/// twice, and each letter is on two of the three.
pub fn contract<'e, L: Copy + PartialEq>(operands: [(Val<'e>, &[L]); 2], result: &[L]) -> Val<'e> {
    centred_contraction(operands, result, None)
}

fn centred_contraction<'e, L: Copy + PartialEq>(
    operands: [(Val<'e>, &[L]); 2],
    result: &[L],
    zero_points: Option<[Val<'e>; 2]>,
) -> Val<'e> {
    let emitter = operands[0].0.emitter;
    let dim = |letter: &L| {
        let on = |(x, letters): &(Val<'e>, &[L])| {
            Some(vec![x.dims()[letters.iter().position(|own| own == letter)?]])
        };
        emitter.broadcast_dims(operands.iter().filter_map(on))[0]
    };
    let [(a, lhs), (b, rhs)] = operands.map(|(x, letters)| {
        let repeats = |&axis: &usize| x.len(axis) == 1 && dim(&letters[axis]).len != 1;
        let (gone, kept): (Vec<_>, Vec<_>) =
            (0..x.rank()).partition(|axis| repeats(axis) && result.contains(&letters[*axis]));
        let letters: Vec<_> = kept.iter().map(|&axis| letters[axis]).collect();
        (x.squeeze(&gone).expand(&letters.iter().map(dim).collect::<Vec<_>>()), letters)
    });
    let dims: Vec<_> = result.iter().map(dim).collect();
    if a.elements() == 0 || b.elements() == 0 {
        return zero_points.map_or(a, |[zero, _]| zero).like(0).broadcast(&[], &dims);
    }
    a.product(Dot::new(&lhs, &rhs, result), b, zero_points, dims)
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'e, O: Operand<'e>> $name<O> for Val<'e> {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<'e> $name<Val<'e>> for f64 {
            type Output = Val<'e>;

            fn $method(self, other: Val<'e>) -> Val<'e> {
                self.beside(other).binary(Binary::$op, other)
            }
        }
    )*};
}

// `&` and `|` are for bools.
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand Min, BitOr bitor Max);

impl Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl Not for Val<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
