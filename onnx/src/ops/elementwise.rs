//! Functions of single elements.

use hetr_graph::{Binary, DType, Kind, Scalar, Unary, Val};

use super::{Operator, many, map, one};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    map("Abs", |_, x| x.abs()),
    map("Neg", |_, x| -x),
    map("Not", |_, x| !x),
    map("Sign", |_, x| x.sign()),
    map("Floor", |_, x| x.floor()),
    map("Ceil", |_, x| x.ceil()),
    map("Round", |_, x| x.round()),
    map("Reciprocal", |_, x| 1.0 / x),
    map("Sqrt", |_, x| x.sqrt()),
    map("Exp", |_, x| x.exp()),
    map("Expm1", |_, x| x.expm1()),
    map("Log", |_, x| x.log()),
    map("Log1p", |_, x| x.log1p()),
    map("Erf", |_, x| x.erf()),
    map("Sin", |_, x| x.sin()),
    map("Cos", |_, x| x.cos()),
    map("Tan", |_, x| x.tan()),
    map("Asin", |_, x| x.asin()),
    map("Acos", |_, x| x.acos()),
    map("Atan", |_, x| x.atan()),
    map("Sinh", |_, x| x.sinh()),
    map("Cosh", |_, x| x.cosh()),
    map("Tanh", |_, x| x.tanh()),
    map("Asinh", |_, x| x.asinh()),
    map("Acosh", |_, x| x.acosh()),
    map("Atanh", |_, x| x.atanh()),
    map("IsNaN", |_, x| x.is_nan()),
    map("IsInf", is_infinite),
    map("BitwiseNot", |_, x| x.binary(Binary::BitXor, -1)),
    // Activations.
    map("Relu", |_, x| x.max(0)),
    map("LeakyRelu", |c, x| x.gt(0).select(x, x * c.float("alpha", 0.01))),
    map("ThresholdedRelu", |c, x| x.gt(c.float("alpha", 1.0)).select(x, 0)),
    map("Elu", |c, x| x.elu(c.float("alpha", 1.0))),
    map("Selu", |c, x| x.elu(c.float("alpha", 1.673_263_2)) * c.float("gamma", 1.050_701)),
    map("Celu", |c, x| {
        let (alpha, below) = (c.float("alpha", 1.0), x.gt(0).select(x.like(0), x));
        x.gt(0).select(x, (below / alpha).expm1() * alpha)
    }),
    map("Sigmoid", |_, x| x.sigmoid()),
    map("HardSigmoid", |c, x| (x * c.float("alpha", 0.2) + c.float("beta", 0.5)).clamp(0, 1)),
    map("HardSwish", |_, x| x * (x / 6.0 + 0.5).clamp(0, 1)),
    map("Swish", swish),
    map("Softplus", |_, x| x.softplus()),
    map("Softsign", |_, x| x / (1.0 + x.abs())),
    map("Mish", |_, x| x * x.softplus().tanh()),
    map("Shrink", |c, x| {
        x.abs().gt(c.float("lambd", 0.5)).select(x - x.sign() * c.float("bias", 0.0), 0)
    }),
    one("Gelu", gelu).formula(),
    one("GeGLU", |c| Ok(gelu(c)? * c.input(1)?)).formula(),
    one("SwiGLU", |c| c.inputs().map(|[a, b]| swish(c, a) * b)).formula(),
    one("PRelu", |c| c.inputs().map(|[x, slope]| x.gt(0).select(x, x * slope))).weights(&[1]),
    one("Clip", clip).settings(&[1, 2]),
    // Of two or more operands.
    one("Add", |c| c.inputs().map(|[a, b]| a + b)),
    one("Sub", |c| c.inputs().map(|[a, b]| a - b)),
    one("Mul", |c| c.inputs().map(|[a, b]| a * b)),
    one("Div", |c| c.inputs().map(|[a, b]| a / b)),
    one("Mod", |c| {
        c.inputs().map(|[a, b]| if c.flag("fmod", false) { a.remainder(b) } else { a.modulo(b) })
    })
    .formula(),
    one("Pow", |c| c.inputs().map(|[a, b]| a.power(b))).formula().settings(&[1]),
    one("Sum", |c| combine(c, Binary::Add)).formula(),
    one("Mean", |c| Ok(combine(c, Binary::Add)? / c.operands.len())).formula(),
    one("Max", |c| extreme(c, Binary::Max)),
    one("Min", |c| extreme(c, Binary::Min)),
    one("And", |c| c.inputs().map(|[a, b]| a.and_mask(b))),
    one("Or", |c| c.inputs().map(|[a, b]| a | b)),
    one("Xor", |c| c.inputs().map(|[a, b]| a.ne(b))),
    one("BitwiseAnd", |c| combine(c, Binary::BitAnd)),
    one("BitwiseOr", |c| combine(c, Binary::BitOr)),
    one("BitwiseXor", |c| combine(c, Binary::BitXor)),
    one("BitShift", shift),
    one("Equal", |c| c.inputs().map(|[a, b]| a.eq(b))).settings(&[0, 1]),
    one("Less", |c| c.inputs().map(|[a, b]| a.lt(b))).settings(&[0, 1]),
    one("LessOrEqual", |c| c.inputs().map(|[a, b]| a.le(b))).settings(&[0, 1]),
    one("Greater", |c| c.inputs().map(|[a, b]| a.gt(b))).settings(&[0, 1]),
    one("GreaterOrEqual", |c| c.inputs().map(|[a, b]| a.ge(b))).settings(&[0, 1]),
    one("Where", |c| c.inputs().map(|[condition, a, b]| condition.select(a, b))),
    one("Identity", |c| c.input(0).map(|x| if c.node.aten.is("detach") { x.detach() } else { x })),
    one("Cast", |c| Ok(cast(c.input(0)?, crate::data::dtype(c.int("to", 0))?))),
    one("CastLike", |c| c.inputs().map(|[x, like]| cast(x, like.dtype()))).settings(&[1]),
    one("BitCast", bit_cast),
    many("Dropout", dropout).formula().known(&[2]).settings(&[1]),
];

fn combine<'a>(c: &Call<'a>, op: Binary) -> Result<Val<'a>> {
    let all = c.all()?;
    Ok(all[1..].iter().fold(all[0], |a, &b| a.binary(op, b)))
}

/// Exporters put casts around the sums of an f16 model. So a cast to f16 rounds the digits, but
/// leaves a value outside f16's range as it is for later ops, as an op on f16 does.
fn cast(x: Val<'_>, dtype: DType) -> Val<'_> {
    if (x.dtype(), dtype) != (DType::F32, DType::F16) {
        return x.rounded_to(dtype);
    }
    let (fixed, zero) = (x.detach(), x.like(0));
    let is_normal = fixed.abs().ge(2f64.powi(-14)) & fixed.abs().le(65504.0);
    let excess = is_normal.select(fixed - fixed.rounded_to(dtype).widened(), zero);
    (x - excess).cast(dtype)
}

/// As in PyTorch, two equal operands share the gradient, unless the second is the bound of a clamp.
fn extreme<'a>(c: &Call<'a>, op: Binary) -> Result<Val<'a>> {
    match c.all()?[..] {
        [x, bound] if c.node.aten.op.starts_with("clamp") => Ok(bound.binary(op, x)),
        [a, b] if c.trains && a.is_float() => Ok(a.extreme_of_two(op, b)),
        _ => combine(c, op),
    }
}

fn is_infinite<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let is = |name, infinity: f64| x.eq(if c.flag(name, true) { infinity } else { f64::NAN });
    is("detect_positive", f64::INFINITY) | is("detect_negative", f64::NEG_INFINITY)
}

fn swish<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    x * (x * c.float("alpha", 1.0)).sigmoid()
}

fn gelu<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    Ok(match c.choice("approximate", &["none", "tanh"])? {
        "tanh" => x.unary(Unary::Gelu),
        _ => x.gelu(),
    })
}

fn clip<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let bound = |position, name| {
        c.optional(position).or(c.floats(name).map(|_| x.like(c.float(name, 0.0))))
    };
    let (low, high) = (bound(1, "min"), bound(2, "max"));
    // A tie gives the gradient to the second operand. PyTorch's clamp passes it on at a bound, and
    // its hardtanh does not. The older exporter does not say which it was, but ReLU6 is a hardtanh.
    let is_hardtanh = match &*c.node.aten.op {
        "" => [low, high].map(|bound| bound?.number()) == [Some(0.0), Some(6.0)],
        _ => c.node.aten.is("hardtanh") || c.node.aten.is("relu6"),
    };
    let limit = |x: Val<'a>, op, bound: Option<Val<'a>>| match bound {
        Some(bound) if c.trains && !is_hardtanh => bound.binary(op, x),
        Some(bound) => x.binary(op, bound),
        None => x,
    };
    Ok(limit(limit(x, Binary::Max, low), Binary::Min, high))
}

/// Multiplies or divides by a power of two from a table, beyond which a lookup gives zero, as does
/// a division by zero.
fn shift<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let ([x, by], direction) = (c.inputs()?, c.choice("direction", &["LEFT", "RIGHT"])?);
    ensure!(x.dtype().kind() == Kind::Int, "it is not defined on {}", x.dtype());
    let powers = c.emitter.table(DType::U64, &[8 * x.dtype().size()], |at| Scalar::Int(1 << at[0]));
    let power = powers.take(0, by.cast(DType::I64));
    if direction == "LEFT" {
        return Ok((x.cast(DType::U64) * power).cast(x.dtype()));
    }
    let flipped = |value: Val<'a>| x.lt(0).select(value.binary(Binary::BitXor, -1), value);
    Ok(flipped((flipped(x).cast(DType::U64) / power).cast(x.dtype())))
}

fn bit_cast<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, to) = (c.input(0)?, crate::data::dtype(c.int("to", 0))?);
    let is_cast = x.dtype().size() == to.size() && !x.is_float() && to.kind() == Kind::Int;
    ensure!(is_cast || x.dtype() == to, "from {} to {to} is not supported", x.dtype());
    Ok(x.cast(to))
}

fn dropout<'a>(c: &Call<'a>) -> Result<Vec<Val<'a>>> {
    let x = c.input(0)?;
    let mask = if c.opset() < 10 { x.dtype() } else { DType::Bool };
    // Before opset 12 the mode alone decides.
    if c.is_evaluated() || !c.optional(2).map_or(Ok(c.opset() < 12), |_| c.known_scalar(2))? {
        return Ok(vec![x, c.emitter.scalar(mask, 1).expand(&x.dims())]);
    }
    let ratio = c.optional(1).map_or(x.like(c.float("ratio", 0.5)), |ratio| ratio.cast(x.dtype()));
    let kept = super::source::uniform(c, 0, x.dtype(), &x.dims())?.ge(ratio);
    Ok(vec![kept.select(x / ratio.lt(1).select(1.0 - ratio, 1), 0), kept.cast(mask)])
}
