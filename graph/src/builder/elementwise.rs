//! Operators and the other functions applied at each position.

use std::ops;

use super::axis::without;
use super::{Axis, Built, OpBuilder, Tensor};
use crate::model::Action;
use crate::{Binary, Compare, DType, Element, Elementwise, GraphError, Kind, Scalar, Unary};

/// A tensor, or a number that takes the dtype of the tensor beside it.
///
/// ```
/// use hetr::{Operand, Tensor};
///
/// fn halfway<'g>(x: Tensor<'g>, to: impl Operand<'g>) -> Tensor<'g> {
///     (x + to) / 2
/// }
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let x = g.constant(&[1f32, 5.], g.axis("n", 2));
/// assert_eq!(values(halfway(x, 3)), [2., 4.]);
/// assert_eq!(values(halfway(x, x * x)), [1., 15.]);
/// ```
pub trait Operand<'g> {
    #[doc(hidden)]
    fn term(self) -> Term<'g>;
}

#[derive(Clone, Copy)]
pub enum Term<'g> {
    Tensor(Tensor<'g>),
    Number(Scalar),
}

impl<'g> Operand<'g> for Tensor<'g> {
    fn term(self) -> Term<'g> {
        Term::Tensor(self)
    }
}

impl<'g, T: Element> Operand<'g> for T {
    fn term(self) -> Term<'g> {
        Term::Number(self.to_scalar())
    }
}

/// The axes of an elementwise result: those of an operand that has them all, the left one first,
/// and otherwise the left's followed by the right's new ones.
fn joint_axes<'g>(left: Vec<Axis<'g>>, right: Vec<Axis<'g>>) -> Vec<Axis<'g>> {
    let new = without(&right, &left);
    if !new.is_empty() && without(&left, &right).is_empty() { right } else { [left, new].concat() }
}

impl<'g> OpBuilder<'g> {
    /// A number as a tensor of `dtype`, unless that would change an integer or a bool.
    pub(super) fn literal(&self, dtype: DType, value: Scalar) -> Built<'g> {
        let as_float = |value| DType::F64.cast(value);
        if dtype.kind() != Kind::Float && as_float(dtype.cast(value)) != as_float(value) {
            return Err(self.mistake(format!("{value} is not a value of {dtype}")));
        }
        self.scalar(dtype, value)
    }

    /// Two tensors, of which a number takes the other's dtype. Two numbers are f32.
    fn pair(&self, a: Term<'g>, b: Term<'g>) -> Result<[Tensor<'g>; 2], GraphError> {
        let dtype = match (a, b) {
            (Term::Tensor(x), _) | (_, Term::Tensor(x)) => x.dtype(),
            _ => DType::F32,
        };
        let tensor = |term| match term {
            Term::Tensor(x) => Ok(x),
            Term::Number(value) => self.literal(dtype, value),
        };
        Ok([tensor(a)?, tensor(b)?])
    }

    fn elementwise(&self, op: Elementwise, operands: &[Tensor<'g>], dtype: DType) -> Built<'g> {
        self.match_axes(operands)?;
        let axes = operands.iter().map(|x| x.axes()).fold(Vec::new(), joint_axes);
        let operands =
            operands.iter().map(|&x| self.expand(x, &axes)).collect::<Result<Vec<_>, _>>()?;
        self.op(op, &operands, dtype, &axes)
    }

    pub(super) fn unary(&self, op: Unary, x: Tensor<'g>) -> Built<'g> {
        self.elementwise(Elementwise::Unary(op), &[x], x.dtype())
    }

    pub(super) fn binary(&self, op: Binary, a: impl Operand<'g>, b: impl Operand<'g>) -> Built<'g> {
        let operands = self.pair(a.term(), b.term())?;
        self.elementwise(Elementwise::Binary(op), &operands, operands[0].dtype())
    }

    pub(super) fn cast(&self, x: Tensor<'g>, dtype: DType) -> Built<'g> {
        if x.dtype() == dtype { Ok(x) } else { self.elementwise(Elementwise::Cast, &[x], dtype) }
    }

    /// The result `x` of a formula, back in the dtype of its operands.
    pub(super) fn downcast(&self, x: Tensor<'g>, dtype: DType) -> Built<'g> {
        match (x.dtype(), dtype) {
            (DType::F32, DType::F16) => self.push(Action::Downcast, &[x], dtype, &x.axes()),
            _ => self.cast(x, dtype),
        }
    }
}

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $method:ident: $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self) -> Self {
            self.graph.build(stringify!($method), |op| op.unary(Unary::$op, self))
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $method:ident: $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.graph.build(stringify!($method), |op| op.binary(Binary::$op, self, other))
        }
    )*};
}

macro_rules! comparisons {
    ($($(#[$doc:meta])* $method:ident: $op:ident, $swap:literal;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self, other: impl Operand<'g>) -> Self {
            self.graph.build(stringify!($method), |op| {
                let pair = op.pair(self.term(), other.term())?;
                op.match_axes(&pair)?;
                let axes = joint_axes(pair[0].axes(), pair[1].axes());
                let [a, b] = [op.expand(pair[0], &axes)?, op.expand(pair[1], &axes)?];
                let operands = if $swap { [b, a] } else { [a, b] };
                op.elementwise(Elementwise::Compare(Compare::$op), &operands, DType::Bool)
            })
        }
    )*};
}

/// Elementwise functions. The operators `+ - * / %` take numbers, and `& | ^ !` take bools.
///
/// ```
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let n = g.axis("n", 2);
/// let x = g.constant(&[-1.5f32, 2.5], n);
/// assert_eq!(values(x.abs() * 2 + x.sign()), [2., 6.]);
/// assert_eq!(values(-x.floor()), [2., -2.]);
/// assert_eq!(values(x.round()), [-2., 2.]);
/// assert_eq!(values(x.cast(hetr::DType::I32) % 2), [-1., 0.]);
/// assert_eq!(values(x.relu()), [0., 2.5]);
/// assert_eq!(values(x.pow(2).sqrt()), [1.5, 2.5]);
/// assert_eq!(values(x.maximum(-1).minimum(1)), [-1., 1.]);
///
/// let y = g.constant(&[0f32, 1.], n);
/// assert_eq!(values(y.exp()), [1., 2.718]);
/// assert_eq!(values(y.exp_m1()), [0., 1.718]);
/// assert_eq!(values(y.log_1p() + (y + 1).log()), [0., 1.386]);
/// assert_eq!(values(y.sin() / y.cos()), [0., 1.557]);
/// assert_eq!(values(y.atan() * 4), [0., 3.142]);
/// assert_eq!(values(y.erf()), [0., 0.843]);
/// assert_eq!(values(y.tanh()), [0., 0.762]);
/// assert_eq!(values(y.sigmoid()), [0.5, 0.731]);
/// assert_eq!(values(y.gelu()), [0., 0.841]);
///
/// let i = g.iota(g.axis("i", 4));
/// assert_eq!(values((i.ge(1) & i.lt(3)).select(10, 0)), [0., 10., 10., 0.]);
/// assert_eq!(values(i.le(0) | i.gt(2)), [1., 0., 0., 1.]);
/// assert_eq!(values(i.eq(1) ^ !i.ne(2)), [0., 1., 1., 0.]);
/// ```
impl<'g> Tensor<'g> {
    unary_methods! {
        /// The magnitude.
        abs: Abs,
        /// -1, 0 or 1.
        sign: Sign,
        /// The greatest whole number that is not greater.
        floor: Floor,
        /// The nearest whole number; of two, the even one.
        round: Round,
        /// The square root.
        sqrt: Sqrt,
        /// `e` to this power.
        exp: Exp,
        /// The natural logarithm.
        log: Log,
        /// `exp(x) - 1`, precise near zero.
        exp_m1: Expm1,
        /// `log(1 + x)`, precise near zero.
        log_1p: Log1p,
        /// The error function.
        erf: Erf,
        /// The inverse tangent.
        atan: Atan,
        /// The sine.
        sin: Sin,
        /// The cosine.
        cos: Cos,
        /// The hyperbolic tangent.
        tanh: Tanh,
        /// `1 / (1 + exp(-x))`.
        sigmoid: Sigmoid,
        /// GELU in its tanh approximation. PyTorch's default is [`exact_gelu`](Self::exact_gelu).
        gelu: Gelu,
    }

    binary_methods! {
        /// This to the power `other`.
        pow: Pow,
        /// The greater of the two, or NaN if either is. At a tie the gradient goes to `other`.
        maximum: Max,
        /// The lesser of the two, or NaN if either is. At a tie the gradient goes to `other`.
        minimum: Min,
    }

    comparisons! {
        /// Where the two are equal.
        eq: Eq, false;
        /// Where the two differ, or either is NaN.
        ne: Ne, false;
        /// Where this is less than `other`.
        lt: Lt, false;
        /// Where this is at most `other`.
        le: Le, false;
        /// Where this is greater than `other`.
        gt: Lt, true;
        /// Where this is at least `other`.
        ge: Le, true;
    }

    /// `maximum(0)`.
    #[track_caller]
    pub fn relu(self) -> Self {
        self.graph.build("relu", |op| op.binary(Binary::Max, self, 0))
    }

    /// `if_true` where this bool tensor is true, and `if_false` elsewhere. Two numbers give f32.
    #[track_caller]
    pub fn select(self, if_true: impl Operand<'g>, if_false: impl Operand<'g>) -> Self {
        self.graph.build("select", |op| {
            let [a, b] = op.pair(if_true.term(), if_false.term())?;
            op.match_axes(&[self, a, b])?;
            let axes = joint_axes(joint_axes(a.axes(), b.axes()), self.axes());
            op.elementwise(Elementwise::Select, &[op.expand(self, &axes)?, a, b], a.dtype())
        })
    }

    /// The values converted as Rust's `as` does. Anything but zero becomes true.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        self.graph.build("cast", |op| op.cast(self, dtype))
    }

    /// `formula` of this tensor, computed in a wide dtype and rounded once.
    #[doc(hidden)]
    #[track_caller]
    pub fn widely(self, formula: impl FnOnce(Self) -> Self) -> Self {
        match self.dtype() {
            dtype if dtype.is_low_precision() => {
                let result = formula(self.cast(dtype.widened()));
                self.graph.build("cast", |op| op.downcast(result, dtype))
            }
            _ => formula(self),
        }
    }
}

macro_rules! arithmetic {
    ($($op:ident $method:ident),*) => {$(
        impl<'g, T: Operand<'g>> ops::$op<T> for Tensor<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.graph.build(stringify!($method), |op| op.binary(Binary::$op, self, other))
            }
        }

        // One type of each kind, so that `2.0 * x` and `1 + x` need no annotation.
        arithmetic!(@number f64, $op $method);
        arithmetic!(@number i64, $op $method);
    )*};
    (@number $number:ty, $op:ident $method:ident) => {
        impl<'g> ops::$op<Tensor<'g>> for $number {
            type Output = Tensor<'g>;

            #[track_caller]
            fn $method(self, other: Tensor<'g>) -> Tensor<'g> {
                other.graph.build(stringify!($method), |op| op.binary(Binary::$op, self, other))
            }
        }
    };
}

arithmetic!(Add add, Sub sub, Mul mul, Div div, Rem rem);

macro_rules! logic {
    ($($op:ident $method:ident: $on_bools:expr),*) => {$(
        impl<'g, T: Operand<'g>> ops::$op<T> for Tensor<'g> {
            type Output = Self;

            #[track_caller]
            fn $method(self, other: T) -> Self {
                self.graph.build(stringify!($method), |op| match self.dtype() {
                    DType::Bool => {
                        op.elementwise($on_bools, &op.pair(self.term(), other.term())?, DType::Bool)
                    }
                    _ => op.binary(Binary::$op, self, other),
                })
            }
        }
    )*};
}

logic!(
    BitAnd bitand: Elementwise::Binary(Binary::Min),
    BitOr bitor: Elementwise::Binary(Binary::Max),
    BitXor bitxor: Elementwise::Compare(Compare::Ne)
);

impl ops::Neg for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn neg(self) -> Self {
        self.graph.build("neg", |op| op.unary(Unary::Neg, self))
    }
}

impl ops::Not for Tensor<'_> {
    type Output = Self;

    #[track_caller]
    fn not(self) -> Self {
        self.graph.build("not", |op| op.unary(Unary::Not, self))
    }
}
