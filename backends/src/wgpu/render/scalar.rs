//! Functions of single elements, as WGSL expressions.
//!
//! A short integer is held as one of 32 bits. The 16-bit floats and f64 are held as their bits.

use hetr_graph::half::{bf16, f16};
use hetr_graph::{Binary, Compare, DType, Element, Elementwise, Kind, Scalar, Unary};

use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};

/// What `doubles.wgsl` lacks.
pub const NOT_IN_F64: &[Elementwise] = &[
    Elementwise::Unary(Unary::Expm1),
    Elementwise::Unary(Unary::Log1p),
    Elementwise::Unary(Unary::Atan),
    Elementwise::Unary(Unary::Tanh),
    Elementwise::Unary(Unary::Sigmoid),
    Elementwise::Unary(Unary::Gelu),
    Elementwise::Unary(Unary::Erf),
    Elementwise::Binary(Binary::Rem),
];

/// About how often `function` goes round the loops in `doubles.wgsl`.
pub fn rounds(function: Elementwise, dtype: DType) -> usize {
    use Unary::{Cos, Exp, Log, Sin, Sqrt};
    match function {
        _ if dtype != F64 => 0,
        Elementwise::Binary(Binary::Div) | Elementwise::Unary(Sqrt) => 60,
        Elementwise::Unary(Exp | Log | Sin | Cos) => 800,
        Elementwise::Binary(Binary::Pow) => 1700,
        _ => 0,
    }
}

/// The type that holds a value.
pub fn ty(dtype: DType) -> &'static str {
    match dtype {
        Bool => "bool",
        F32 => "f32",
        I8 | I16 | I32 => "i32",
        I64 => "i64",
        U64 | F64 => "u64",
        _ => "u32",
    }
}

/// The value whose bits are the lowest of the u32 `bits`, or all of the u64.
pub fn decoded(dtype: DType, bits: &str) -> String {
    match dtype {
        Bool => format!("(({bits}) & 255u) != 0u"),
        I8 | I16 => format!("bitcast<i32>(({bits}) << {0}u) >> {0}u", 32 - 8 * dtype.size()),
        F32 | I32 | I64 => format!("bitcast<{dtype}>({bits})"),
        U32 | U64 | F64 => bits.into(),
        _ => format!("({bits}) & {:#x}u", mask(dtype)),
    }
}

/// The reverse. The other bits are zero.
pub fn encoded(dtype: DType, x: &str) -> String {
    match dtype {
        Bool => format!("u32({x})"),
        I8 | I16 => format!("(bitcast<u32>({x}) & {:#x}u)", mask(dtype)),
        F32 | I32 => format!("bitcast<u32>({x})"),
        I64 => format!("bitcast<u64>({x})"),
        _ => x.into(),
    }
}

/// The bits of a dtype that is shorter than a word.
pub fn mask(dtype: DType) -> u32 {
    !(!0 << (8 * dtype.size()))
}

pub fn literal(dtype: DType, value: Scalar) -> String {
    let value = dtype.cast(value);
    match dtype {
        Bool => value.to_string(),
        // The compiler would take `x * 0` for zero, and refuse an infinity.
        F32 => format!("from_bits({:#x}u)", f32::from_scalar(value).to_bits()),
        F64 => format!("{:#x}lu", f64::from_scalar(value).to_bits()),
        F16 => format!("{:#x}u", f16::from_scalar(value).to_bits()),
        BF16 => format!("{:#x}u", bf16::from_scalar(value).to_bits()),
        I64 | U64 => decoded(dtype, &format!("{:#x}lu", u64::from_scalar(value))),
        I8 | I16 | I32 => decoded(I32, &format!("{:#x}u", u32::from_scalar(value))),
        _ => format!("{:#x}u", u32::from_scalar(value)),
    }
}

pub fn cast(from: DType, x: &str, to: DType) -> String {
    let through = |middle| cast(middle, &cast(from, x, middle), to);
    match (from, to) {
        _ if from == to => x.into(),
        (F16 | BF16 | F64, F32) | (F32, F16 | BF16 | F64) => format!("{from}_to_{to}({x})"),
        (F16 | BF16, _) | (_, F16 | BF16) => through(F32),
        (F32, Bool) => format!("(size_of({x}) != 0u)"),
        (F64, Bool) => format!("(abs_f64({x}) != 0lu)"),
        (_, Bool) => format!("({x} != {}(0))", ty(from)),
        (Bool, _) => cast(U32, &format!("u32({x})"), to),
        (_, F32) => format!("f32({x})"),
        (F32, I32) | (F32 | F64, I64 | U64) | (I64 | U64, F64) => format!("{from}_to_{to}({x})"),
        (_, F64) => through(I64),
        (F32 | F64, _) => {
            let wide = if from == F32 && to.size() < 4 { I32 } else { I64 };
            let [low, high] =
                [f64::MIN, f64::MAX].map(|end| literal(wide, to.cast(Scalar::Float(end))));
            cast(wide, &format!("clamp({}, {low}, {high})", cast(from, x, wide)), to)
        }
        (I64 | U64, I64 | U64) => format!("bitcast<{to}>({x})"),
        (I64 | U64, _) => format!("({})", decoded(to, &format!("halved({}).x", encoded(from, x)))),
        (I8 | I16 | I32, I64) | (U8 | U16 | U32, U64) => format!("{}_to_{to}({x})", ty(from)),
        (_, I64) => through(U64),
        (_, U64) => through(I64),
        (I8 | I16 | I32, _) => format!("({})", decoded(to, &encoded(I32, x))),
        _ => format!("({})", decoded(to, x)),
    }
}

/// `function` of the named operands, the first of which has the dtype `from`.
pub fn apply(function: Elementwise, from: DType, operands: &[String], dtype: DType) -> String {
    let is_float = from.kind() == Kind::Float;
    match (function, operands) {
        (Elementwise::Compare(Compare::Ne), _) => {
            format!("!({})", apply(Elementwise::Compare(Compare::Eq), from, operands, dtype))
        }
        (Elementwise::Binary(op), [a, b]) => binary(op, dtype, a, b),
        (Elementwise::Select, [condition, a, b]) => format!("select({b}, {a}, {condition})"),
        (Elementwise::Cast, [x]) => cast(from, x, dtype),
        (Elementwise::Random, [key, counter]) => format!("random_{dtype}({key}, {counter})"),
        _ if is_float => format!("{function}_{from}({})", operands.join(", ")),
        (Elementwise::Compare(op), [a, b]) => {
            let [a, b] = [a, b].map(|x| if from == Bool { encoded(from, x) } else { x.clone() });
            let sign = if op == Compare::Eq {
                "=="
            } else if op == Compare::Lt {
                "<"
            } else {
                "<="
            };
            format!("{a} {sign} {b}")
        }
        (Elementwise::Unary(op), [x]) => match op {
            Unary::Not => format!("!{x}"),
            Unary::Neg => format!("{dtype}(0) - {x}"),
            Unary::Abs => format!("abs_{dtype}({x})"),
            _ => format!("{dtype}({x} > {dtype}(0)) - {dtype}({x} < {dtype}(0))"),
        },
        _ => unreachable!("{function:?} was checked to take {operands:?}"),
    }
}

pub fn binary(op: Binary, dtype: DType, a: &str, b: &str) -> String {
    let name = Elementwise::Binary(op);
    let sign = match op {
        _ if dtype.kind() == Kind::Float => return format!("{name}_{dtype}({a}, {b})"),
        Binary::Div | Binary::Rem | Binary::Pow => return format!("{name}_{dtype}({a}, {b})"),
        Binary::Max | Binary::Min if dtype != Bool => return format!("{name}({a}, {b})"),
        Binary::Add => '+',
        Binary::Sub => '-',
        Binary::Mul => '*',
        Binary::BitAnd | Binary::Min => '&',
        Binary::BitOr | Binary::Max => '|',
        Binary::BitXor => '^',
    };
    format!("({a} {sign} {b})")
}
