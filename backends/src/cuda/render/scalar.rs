//! Functions of single elements, as C++ expressions. A dtype's name is its C++ type.

use hetr_graph::{Binary, Compare, DType, Elementwise, Kind, Scalar, Unary};
use hetr_graph::{GELU_CUBIC, GELU_LINEAR};

pub fn literal(dtype: DType, value: Scalar) -> String {
    match (dtype, dtype.cast(value)) {
        (_, Scalar::Bool(value)) => value.to_string(),
        (_, Scalar::Int(value)) => format!("({dtype}){:#x}ull", value as u64),
        (DType::F64, Scalar::Float(value)) if value.is_finite() => format!("{value:?}"),
        (DType::F32, Scalar::Float(value)) if value.is_finite() => format!("{:?}f", value as f32),
        (_, Scalar::Float(value)) => {
            cast(DType::F32, &format!("__uint_as_float({:#x})", (value as f32).to_bits()), dtype)
        }
    }
}

pub fn cast(from: DType, x: &str, to: DType) -> String {
    let is_half = |dtype| matches!(dtype, DType::F16 | DType::BF16);
    match (from.kind(), to.kind()) {
        _ if from == to => x.into(),
        _ if is_half(from) => cast(DType::F32, &format!("widen({x})"), to),
        _ if is_half(to) => format!("to_{to}({})", cast(from, x, DType::F32)),
        (Kind::Float, Kind::Int) => {
            let [low, high] = [f64::MIN, f64::MAX].map(|end| literal(to, Scalar::Float(end)));
            format!("saturate({x}, {low}, {high})")
        }
        _ => format!("({to}){x}"),
    }
}

/// `function` of the named operands, the first of which has the dtype `from`.
pub fn apply(function: Elementwise, from: DType, operands: &[String], dtype: DType) -> String {
    match (function, operands) {
        (Elementwise::Unary(op), [x]) => unary(op, dtype, x),
        (Elementwise::Binary(op), [a, b]) => binary(op, dtype, a, b),
        (Elementwise::Compare(op), [a, b]) => match op {
            Compare::Eq => format!("{a} == {b}"),
            Compare::Ne => format!("{a} != {b}"),
            Compare::Lt => format!("{a} < {b}"),
            Compare::Le => format!("{a} <= {b}"),
        },
        (Elementwise::Select, [condition, a, b]) => format!("{condition} ? {a} : {b}"),
        (Elementwise::Cast, [x]) => cast(from, x, dtype),
        (Elementwise::Random, [key, counter]) => format!("uniform_{dtype}({key}, {counter})"),
        _ => unreachable!("{function:?} was checked to take {operands:?}"),
    }
}

/// A call of the C library's function for this float type.
fn math(name: &str, dtype: DType, operands: &str) -> String {
    format!("{name}{}({operands})", if dtype == DType::F32 { "f" } else { "" })
}

fn unary(op: Unary, dtype: DType, x: &str) -> String {
    let is_integer = dtype.kind() == Kind::Int;
    let name = match op {
        Unary::Not => return format!("!{x}"),
        Unary::Neg if is_integer => return format!("wrapping_neg({x})"),
        Unary::Neg => return format!("-{x}"),
        Unary::Abs if is_integer => return format!("{x} > 0 ? {x} : wrapping_neg({x})"),
        Unary::Sign => return format!("sign({x})"),
        Unary::Sigmoid => return format!("sigmoid({x})"),
        Unary::Gelu => {
            let [linear, cubic] =
                [GELU_LINEAR, GELU_CUBIC].map(|c| literal(dtype, Scalar::Float(c)));
            return format!("{x} * sigmoid({x} * ({linear} + {cubic} * {x} * {x}))");
        }
        Unary::Abs => "fabs",
        Unary::Floor => "floor",
        Unary::Round => "rint",
        Unary::Sqrt => "sqrt",
        Unary::Exp => "exp",
        Unary::Expm1 => "expm1",
        Unary::Log => "log",
        Unary::Log1p => "log1p",
        Unary::Sin => "sin",
        Unary::Cos => "cosine",
        Unary::Atan => "atan",
        Unary::Tanh => "tanh",
        Unary::Erf => "erf",
    };
    math(name, dtype, x)
}

fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    let (infix, call) = (|sign| format!("{a} {sign} {b}"), |name| format!("{name}({a}, {b})"));
    let either = |name, sign| if dtype.kind() == Kind::Int { call(name) } else { infix(sign) };
    match op {
        Binary::Add => either("wrapping_add", '+'),
        Binary::Sub => either("wrapping_sub", '-'),
        Binary::Mul => either("wrapping_mul", '*'),
        Binary::Div => either("quotient", '/'),
        Binary::Rem if dtype.kind() == Kind::Int => call("rest"),
        Binary::Rem => math("fmod", dtype, &format!("{a}, {b}")),
        Binary::Pow => math("pow", dtype, &format!("{a}, {b}")),
        Binary::Max => call("larger"),
        Binary::Min => call("smaller"),
        Binary::BitAnd => infix('&'),
        Binary::BitOr => infix('|'),
        Binary::BitXor => infix('^'),
    }
}
