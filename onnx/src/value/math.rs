//! Arithmetic, comparisons, reductions and products.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use hetr_graph::op::{CumulativeSum, Dot, Identity, LayerNorm, Real, Reduce, Softmax};
use hetr_graph::{Binary, Compare, DType, Elementwise, Kind, Reduction, Scalar, Type, Unary};

use super::Value;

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

        impl<'a> Operand<'a> for $ty {
            fn beside(self, x: Value<'a>) -> Value<'a> {
                x.like(self)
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
pub trait Operand<'a>: Copy {
    fn beside(self, x: Value<'a>) -> Value<'a>;
}

impl<'a> Operand<'a> for Value<'a> {
    fn beside(self, _: Self) -> Self {
        self
    }
}

macro_rules! methods {
    ($apply:ident $kind:ident $operands:tt: $($method:ident $op:ident),*) => {
        $(methods!(@one $apply $kind $operands $method $op);)*
    };
    (@one $apply:ident $kind:ident ($($other:ident)?) $method:ident $op:ident) => {
        pub fn $method(self $(, $other: impl Operand<'a>)?) -> Self {
            self.$apply($kind::$op $(, $other)?)
        }
    };
}

impl<'a> Value<'a> {
    methods!(unary Unary (): abs Abs, floor Floor, round Round, sqrt Sqrt, exp Exp, expm1 Expm1);
    methods!(unary Unary (): log Log, log1p Log1p, sin Sin, cos Cos, atan Atan, tanh Tanh);
    methods!(unary Unary (): sigmoid Sigmoid, sign Sign, erf Erf);
    methods!(binary Binary (other): max Max, min Min, pow Pow, remainder Rem);
    methods!(compare Compare (other): eq Eq, ne Ne, lt Lt, le Le);

    pub fn is_float(self) -> bool {
        self.dtype().kind() == Kind::Float
    }

    /// A scalar of its dtype.
    pub fn like(self, value: impl Number) -> Self {
        self.cx.scalar(self.dtype(), value)
    }

    /// A tensor of its type that is `value` everywhere.
    pub fn fill(self, value: impl Number) -> Self {
        self.like(value).view(&[], &self.dims())
    }

    /// Applies `op` to this value and then `others`, once they are broadcast to one shape.
    pub fn elementwise(self, op: Elementwise, others: &[Self], dtype: DType) -> Self {
        let (cx, operands) = (self.cx, [&[self], others].concat());
        let dims = cx.common(operands.iter().map(|x| x.dims()));
        let operands: Vec<_> = operands.iter().map(|x| x.expand(&dims)).collect();
        cx.on_cores(&operands, &[], |cores, _| {
            cx.push(op, cores, Type { dtype, dims: cx.common(cores.iter().map(|x| x.dims())) })
        })
    }

    pub fn unary(self, op: Unary) -> Self {
        self.elementwise(Elementwise::Unary(op), &[], self.dtype())
    }

    pub fn binary(self, op: Binary, other: impl Operand<'a>) -> Self {
        self.elementwise(Elementwise::Binary(op), &[other.beside(self)], self.dtype())
    }

    fn compare(self, op: Compare, other: impl Operand<'a>) -> Self {
        self.elementwise(Elementwise::Compare(op), &[other.beside(self)], DType::Bool)
    }

    pub fn gt(self, other: impl Operand<'a>) -> Self {
        other.beside(self).lt(self)
    }

    pub fn ge(self, other: impl Operand<'a>) -> Self {
        other.beside(self).le(self)
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn select(self, if_true: Self, if_false: impl Operand<'a>) -> Self {
        self.elementwise(Elementwise::Select, &[if_true, if_false.beside(if_true)], if_true.dtype())
    }

    pub fn clamp(self, low: impl Operand<'a>, high: impl Operand<'a>) -> Self {
        self.max(low).min(high)
    }

    /// The same values in `dtype`. Later ops may see an f16 as it was before rounding.
    pub fn cast(self, dtype: DType) -> Self {
        if (self.dtype(), dtype) != (DType::F32, DType::F16) {
            return self.rounded_to(dtype);
        }
        let narrowed = |x: Self| x.cx.value(x.cx.folder.emitter.val(x.id).narrowed(dtype).id);
        self.cx.on_cores(&[self], &[], |cores, _| narrowed(cores[0]))
    }

    /// A cast whose rounding is part of the op's meaning.
    pub fn rounded_to(self, dtype: DType) -> Self {
        if self.dtype() == dtype { self } else { self.elementwise(Elementwise::Cast, &[], dtype) }
    }

    pub fn widened(self) -> Self {
        self.cast(self.dtype().widened())
    }

    /// The same values, through which no gradient flows.
    pub fn detach(self) -> Self {
        self.cx.on_cores(&[self], &[], |x, _| x[0].apply(Identity::Detach, &[], &x[0].dims()))
    }

    /// Its values, with the gradient of the finite value `other`.
    pub fn with_gradient_of(self, other: Self) -> Self {
        self.detach() + (other - other.detach())
    }

    /// The `p`-th root of a sum of powers. As in PyTorch, a norm of zero has no gradient.
    pub fn root(self, p: f64) -> Self {
        let (is_zero, root) =
            (self.eq(0), |x: Self| if p == 2.0 { x.sqrt() } else { x.pow(1.0 / p) });
        is_zero.select(self.like(0), root(is_zero.select(self.like(1), self)))
    }

    /// The remainder that has the sign of the divisor.
    pub fn modulo(self, divisor: impl Operand<'a>) -> Self {
        let (divisor, rest) = (divisor.beside(self), self.remainder(divisor));
        (rest.ne(0) & rest.lt(0).ne(divisor.lt(0))).select(rest + divisor, rest)
    }

    /// Combines the elements along `axes`, which stay with length one.
    pub fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        if axes.iter().all(|&axis| self.len(axis) == 1) {
            return self;
        }
        self.cx.on_cores(&[self], axes, |cores, axes| {
            let (x, mut axes) = (cores[0], axes.to_vec());
            axes.sort();
            let kept: Vec<_> = (0..x.rank()).filter(|axis| !axes.contains(axis)).collect();
            let mut dims = x.dims();
            axes.iter().for_each(|&axis| dims[axis] = self.cx.dim(1));
            if x.elements() == 0 {
                return x.like(reduction.identity(x.dtype())).view(&[], &dims);
            }
            let left: Vec<_> = kept.iter().map(|&axis| dims[axis]).collect();
            x.apply(Reduce { reduction, axes }, &[], &left).view(&kept, &dims)
        })
    }

    pub fn sum(self, axes: &[usize]) -> Self {
        self.reduce(Reduction::Sum, axes)
    }

    pub fn mean(self, axes: &[usize]) -> Self {
        let count: usize = axes.iter().map(|&axis| self.len(axis)).product();
        (self.widened().sum(axes) / count).cast(self.dtype())
    }

    /// Applies an op that works along one axis and keeps the shape.
    fn on_axis<O: Into<hetr_graph::Op>>(self, axis: usize, op: impl FnOnce(usize) -> O) -> Self {
        self.cx.on_cores(&[self], &[axis], |x, at| x[0].apply(op(at[0]), &[], &x[0].dims()))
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
        let batch = self.rank().max(other.rank()).saturating_sub(2);
        let [row, inner, column] = [batch, batch + 1, batch + 2];
        let letters = |x: Self, last: [usize; 2]| match x.rank() {
            ..2 => vec![inner],
            rank => (batch + 2 - rank..batch).chain(last).collect(),
        };
        let (a, b) = (letters(self, [row, inner]), letters(other, [inner, column]));
        let depth = |x: Self, letters: &[usize]| {
            x.len(letters.iter().take_while(|&&it| it != inner).count())
        };
        if depth(self, &a) != depth(other, &b) {
            let problem = format!("{:?} and {:?} do not multiply", self.shape(), other.shape());
            self.cx.fail(problem, ());
        }
        let is_kept =
            |letter: &usize| *letter != inner && (a.contains(letter) || b.contains(letter));
        contract([(self, &a), (other, &b)], &(0..=column).filter(is_kept).collect::<Vec<_>>())
    }
}

/// An einsum of two tensors, in which an axis of length one broadcasts. No tensor has a letter
/// twice, and each letter is on two of the three.
pub fn contract<'a, L: Copy + PartialEq>(
    operands: [(Value<'a>, &[L]); 2],
    result: &[L],
) -> Value<'a> {
    let cx = operands[0].0.cx;
    let dim = |letter: &L| {
        let on = |(x, letters): &(Value<'a>, &[L])| {
            Some(vec![x.dims()[letters.iter().position(|it| it == letter)?]])
        };
        cx.common(operands.iter().filter_map(on))[0]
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
        return a.like(0).view(&[], &dims);
    }
    a.apply(Dot::new(&lhs, &rhs, result), &[b], &dims)
}

macro_rules! operators {
    ($($name:ident $method:ident $op:ident),*) => {$(
        impl<'a, O: Operand<'a>> $name<O> for Value<'a> {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<'a> $name<Value<'a>> for f64 {
            type Output = Value<'a>;

            fn $method(self, other: Value<'a>) -> Value<'a> {
                other.like(self).binary(Binary::$op, other)
            }
        }
    )*};
}

// `&` and `|` are for bools.
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, BitAnd bitand Min, BitOr bitor Max);

impl Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl Not for Value<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
