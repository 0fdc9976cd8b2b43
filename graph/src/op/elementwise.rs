//! The functions of single elements, with their meanings and gradients.
//!
//! `eval` is the definition: the reference interpreter calls it and every back end must agree with
//! it to rounding. It computes in the widest type of the operands' kind, and the caller casts the
//! result to the tensor's dtype.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Applied, Factors, Primitive, Rules, Signature, ensure};
use crate::{Array, DType, Kind, Scalar, Type, Val, random};

/// `gelu(x) = x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))`, the tanh approximation.
pub const GELU_LINEAR: f64 = 1.595_769_121_605_730_8;
/// See [`GELU_LINEAR`].
pub const GELU_CUBIC: f64 = GELU_LINEAR * 0.044_715;

/// A function of one element that keeps its dtype.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Unary {
    Not,
    Neg,
    Abs,
    Sign,
    Floor,
    /// Ties go to the even neighbour.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Sin,
    Cos,
    Atan,
    Tanh,
    Sigmoid,
    Gelu,
    Erf,
}

impl Unary {
    /// Whether the function is defined on this kind of element.
    pub fn accepts(self, kind: Kind) -> bool {
        match self {
            Self::Not => kind == Kind::Bool,
            Self::Neg | Self::Abs | Self::Sign => kind != Kind::Bool,
            _ => kind == Kind::Float,
        }
    }

    /// The value at `x`, whose kind the function must accept.
    pub fn eval(self, x: Scalar) -> Scalar {
        use Scalar::{Bool, Float, Int};
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        match (self, x) {
            (Self::Not, Bool(x)) => Bool(!x),
            (Self::Neg, Int(x)) => Int(x.wrapping_neg()),
            (Self::Abs, Int(x)) => Int(x.wrapping_abs()),
            (Self::Sign, Int(x)) => Int(x.signum()),
            (Self::Neg, Float(x)) => Float(-x),
            (Self::Abs, Float(x)) => Float(x.abs()),
            (Self::Sign, Float(x)) => Float(if x == 0.0 { 0.0 } else { x.signum() }),
            (Self::Floor, Float(x)) => Float(x.floor()),
            (Self::Round, Float(x)) => Float(x.round_ties_even()),
            (Self::Expm1, Float(x)) => Float(x.exp_m1()),
            (Self::Log1p, Float(x)) => Float(x.ln_1p()),
            (Self::Atan, Float(x)) => Float(x.atan()),
            (Self::Erf, Float(x)) => Float(libm::erf(x)),
            (Self::Sqrt, Float(x)) => Float(x.sqrt()),
            (Self::Exp, Float(x)) => Float(x.exp()),
            (Self::Log, Float(x)) => Float(x.ln()),
            (Self::Sin, Float(x)) => Float(x.sin()),
            (Self::Cos, Float(x)) => Float(x.cos()),
            (Self::Tanh, Float(x)) => Float(x.tanh()),
            (Self::Sigmoid, Float(x)) => Float(sigmoid(x)),
            (Self::Gelu, Float(x)) => Float(x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))),
            _ => unreachable!("{self:?} was checked to accept {x:?}"),
        }
    }
}

/// A function of two elements of one dtype that keeps the dtype.
///
/// Integer division truncates; dividing an integer by zero gives zero, and so does the remainder.
/// `Max` and `Min` propagate NaN, and on bools they are *or* and *and*.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Rem,
    Pow,
    Max,
    Min,
    BitAnd,
    BitOr,
    BitXor,
}

impl Binary {
    /// Whether the function is defined on this kind of element.
    pub fn accepts(self, kind: Kind) -> bool {
        match self {
            Self::Max | Self::Min => true,
            Self::Pow => kind == Kind::Float,
            Self::BitAnd | Self::BitOr | Self::BitXor => kind == Kind::Int,
            _ => kind != Kind::Bool,
        }
    }

    /// The value at `(a, b)`, whose kind the function must accept.
    pub fn eval(self, a: Scalar, b: Scalar) -> Scalar {
        use Scalar::{Float, Int};
        match (self, a, b) {
            (Self::Max | Self::Min, ..) if a.partial_cmp(&b).is_none() => Float(f64::NAN),
            (Self::Max, ..) if a > b => a,
            (Self::Min, ..) if a < b => a,
            (Self::Max | Self::Min, ..) => b,
            (Self::Add, Int(a), Int(b)) => Int(a.wrapping_add(b)),
            (Self::Sub, Int(a), Int(b)) => Int(a.wrapping_sub(b)),
            (Self::Mul, Int(a), Int(b)) => Int(a.wrapping_mul(b)),
            (Self::Div | Self::Rem, Int(_), Int(0)) => Int(0),
            (Self::Div, Int(a), Int(b)) => Int(a.wrapping_div(b)),
            (Self::Rem, Int(a), Int(b)) => Int(a.wrapping_rem(b)),
            (Self::BitAnd, Int(a), Int(b)) => Int(a & b),
            (Self::BitOr, Int(a), Int(b)) => Int(a | b),
            (Self::BitXor, Int(a), Int(b)) => Int(a ^ b),
            (Self::Add, Float(a), Float(b)) => Float(a + b),
            (Self::Sub, Float(a), Float(b)) => Float(a - b),
            (Self::Mul, Float(a), Float(b)) => Float(a * b),
            (Self::Div, Float(a), Float(b)) => Float(a / b),
            (Self::Rem, Float(a), Float(b)) => Float(a % b),
            (Self::Pow, Float(a), Float(b)) => Float(a.powf(b)),
            _ => unreachable!("{self:?} was checked to accept {a:?} and {b:?}"),
        }
    }
}

/// A comparison of two elements of one dtype. Only `Ne` is true of a NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Compare {
    Eq,
    Ne,
    Lt,
    Le,
}

impl Compare {
    /// Compares `a` with `b`.
    #[inline(always)]
    pub fn eval<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Eq => a == b,
            Self::Ne => a != b,
            Self::Lt => a < b,
            Self::Le => a <= b,
        }
    }
}

/// A way to combine any number of elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Max,
    Min,
}

impl Reduction {
    /// The function that combines two elements.
    pub fn binary(self) -> Binary {
        match self {
            Self::Sum => Binary::Add,
            Self::Max => Binary::Max,
            Self::Min => Binary::Min,
        }
    }

    /// The result for no elements, which is what an empty shard contributes.
    pub fn identity(self, dtype: DType) -> Scalar {
        match (self, dtype.kind()) {
            (Self::Sum, _) | (Self::Max, Kind::Bool) => dtype.cast(Scalar::Int(0)),
            (Self::Max, _) => dtype.cast(Scalar::Float(f64::NEG_INFINITY)),
            (Self::Min, _) => dtype.cast(Scalar::Float(f64::INFINITY)),
        }
    }
}

/// A function applied at each position of operands that all have the result's shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Elementwise {
    /// One operand.
    Unary(Unary),
    /// Two operands.
    Binary(Binary),
    /// Two operands; the result is bool.
    Compare(Compare),
    /// `(condition, if_true, if_false)`.
    Select,
    /// One operand, converted to the result's dtype by [`DType::cast`].
    Cast,
    /// `(key, counter)`, both i64: an f32 or f64 drawn uniformly from `[0, 1)`.
    Random,
}

impl Elementwise {
    /// The result, of dtype `result`, for one element of each operand.
    pub fn eval(self, operands: &[Scalar], result: DType) -> Scalar {
        result.cast(match (self, operands) {
            (Self::Unary(op), &[x]) => op.eval(x),
            (Self::Binary(op), &[a, b]) => op.eval(a, b),
            (Self::Compare(op), &[a, b]) => Scalar::Bool(op.eval(a, b)),
            (Self::Select, &[Scalar::Bool(true), x, _] | &[Scalar::Bool(false), _, x]) => x,
            (Self::Cast, &[x]) => x,
            (Self::Random, &[Scalar::Int(key), Scalar::Int(counter)]) => match result {
                DType::F64 => Scalar::Float(random::uniform_f64(key as i64, counter as i64)),
                _ => Scalar::Float(random::uniform_f32(key as i64, counter as i64).into()),
            },
            _ => unreachable!("{self:?} was checked to accept {operands:?}"),
        })
    }
}

impl Rules for Elementwise {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let Type { dtype, dims } = types.result;
        ensure!(types.operands.iter().all(|ty| ty.rank() == dims.len()), "the ranks differ");
        let defined = match *self {
            Self::Unary(op) => {
                types.same_dtype(&types.exactly::<1>()?)?;
                op.accepts(dtype.kind())
            }
            Self::Binary(op) => {
                types.same_dtype(&types.exactly::<2>()?)?;
                op.accepts(dtype.kind())
            }
            Self::Compare(_) => {
                let [a, b] = types.exactly()?;
                ensure!(a.dtype == b.dtype, "{} and {} do not mix; cast one", a.dtype, b.dtype);
                *dtype == DType::Bool
            }
            Self::Select => {
                let [condition, a, b] = types.exactly()?;
                ensure!(condition.dtype == DType::Bool, "the condition must be bool");
                return types.same_dtype(&[a, b]);
            }
            Self::Cast => return types.exactly::<1>().map(drop),
            Self::Random => {
                let integers = types.exactly::<2>()?.iter().all(|ty| ty.dtype == DType::I64);
                integers && dtype.kind() == Kind::Float && !dtype.is_low_precision()
            }
        };
        ensure!(defined, "it is not defined on {dtype}");
        Ok(())
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        Factors::aligned(types, None)
    }

    fn gradient<'e>(&self, applied: &Applied<'_, 'e>, operand: usize) -> Option<Val<'e>> {
        let &Applied { operands, result, grad } = applied;
        match *self {
            Self::Unary(op) => unary_gradient(op, operands[0], result, grad),
            Self::Binary(op) => Some(binary_gradient(op, operand, operands, result, grad)),
            Self::Select if operand == 1 => Some(grad.masked(operands[0])),
            Self::Select => Some(operands[0].select(grad.fill(0.0), grad)),
            Self::Cast => Some(grad.downcast(operands[0].dtype())),
            Self::Compare(_) | Self::Random => None,
        }
    }

    // Scaling is left out: an empty shard's zero term times infinity would be NaN.
    fn is_additive(&self) -> bool {
        matches!(self, Self::Unary(Unary::Neg) | Self::Binary(Binary::Add | Binary::Sub))
    }

    fn flops(&self, types: &Signature<'_>) -> u64 {
        types.result.elements() as u64
    }
}

fn unary_gradient<'e>(op: Unary, x: Val<'e>, y: Val<'e>, g: Val<'e>) -> Option<Val<'e>> {
    Some(match op {
        Unary::Not | Unary::Sign | Unary::Floor | Unary::Round => return None,
        Unary::Neg => -g,
        Unary::Abs => g * x.unary(Unary::Sign),
        Unary::Sqrt => g * 0.5 / y,
        Unary::Exp => g * y,
        Unary::Expm1 => g * x.unary(Unary::Exp),
        Unary::Log => g / x,
        Unary::Log1p => g / (x + 1.0),
        Unary::Atan => g / (x * x + 1.0),
        Unary::Erf => g * (-(x * x)).unary(Unary::Exp) * std::f64::consts::FRAC_2_SQRT_PI,
        Unary::Sin => g * x.unary(Unary::Cos),
        Unary::Cos => -g * x.unary(Unary::Sin),
        Unary::Tanh => g * (1.0 - y * y),
        Unary::Sigmoid => g * y * (1.0 - y),
        Unary::Gelu => {
            let square = x * x;
            let gate = (x * (square * GELU_CUBIC + GELU_LINEAR)).unary(Unary::Sigmoid);
            let slope = square * (3.0 * GELU_CUBIC) + GELU_LINEAR;
            g * (gate * (1.0 - gate) * x * slope + gate)
        }
    })
}

fn binary_gradient<'e>(
    op: Binary,
    operand: usize,
    x: &[Val<'e>],
    y: Val<'e>,
    g: Val<'e>,
) -> Val<'e> {
    let (a, b) = (x[0], x[1]);
    let is_zero = |x: Val<'e>| x.compare(Compare::Eq, x.fill(0.0));
    match (op, operand) {
        (Binary::Add, _) | (Binary::Sub | Binary::Rem, 0) => g,
        (Binary::Sub, _) => -g,
        (Binary::Mul, 0) => g * b,
        (Binary::Mul, _) => g * a,
        (Binary::Div, 0) => g / b,
        (Binary::Div, _) => -(g * y / b),
        (Binary::Rem, _) => g * (y - a) / b,
        // The selects keep 0 times infinity out of the limits at zero.
        (Binary::Pow, 0) => g * b * a.binary(Binary::Pow, is_zero(b).select(b.fill(1.0), b - 1.0)),
        (Binary::Pow, _) => g * y * is_zero(a).select(a.fill(1.0), a).unary(Unary::Log),
        // A tie goes to `b`, so relu has slope 0 at 0. Asking `y` lets `a` be freed early.
        (Binary::Max | Binary::Min, 0) => g.masked(y.compare(Compare::Ne, b)),
        (Binary::Max | Binary::Min, _) => g.masked(y.compare(Compare::Eq, b)),
        (Binary::BitAnd | Binary::BitOr | Binary::BitXor, _) => {
            unreachable!("{op:?} takes no floats")
        }
    }
}

impl Primitive for Elementwise {
    fn evaluate(&self, operands: &[&Array], result: &Type) -> Array {
        Array::from_fn(result.dtype, result.shape(), |index| {
            let elements: Vec<_> = operands.iter().map(|operand| operand.get(index)).collect();
            self.eval(&elements, result.dtype)
        })
    }
}

impl fmt::Display for Elementwise {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Self::Unary(op) => format!("{op:?}"),
            Self::Binary(op) => format!("{op:?}"),
            Self::Compare(op) => format!("{op:?}"),
            other => format!("{other:?}"),
        };
        f.write_str(&name.to_lowercase())
    }
}
