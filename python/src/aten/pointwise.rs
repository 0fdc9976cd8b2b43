//! Functions of single elements. Where PyTorch's gradient at a kink or a limit is not that of the
//! plain formula, the formula here gives PyTorch's.

use std::f64::consts::{FRAC_PI_2, LN_2, LN_10, PI};

use hetr_graph::{Binary, DType, Unary, Val};

use super::Lower::{Map, One};
use super::Operator;
use super::call::Call;

pub const TABLE: &[Operator] = &[
    ("abs", Map(|_, x| x.abs())),
    ("neg", Map(|_, x| -x)),
    ("sign sgn", Map(|_, x| if is_bool(x) { x } else { x.is_nan().select(x.like(0), x.sign()) })),
    ("floor", Map(|_, x| rounded(x, Val::floor))),
    ("ceil", Map(|_, x| rounded(x, Val::ceil))),
    ("round", Map(|_, x| rounded(x, Val::round))),
    ("trunc", Map(|_, x| rounded(x, truncated))),
    ("reciprocal", Map(|_, x| 1.0 / x)),
    ("sqrt", Map(|_, x| x.sqrt())),
    ("rsqrt", Map(|_, x| 1.0 / x.sqrt())),
    ("exp", Map(|_, x| x.exp())),
    ("expm1", Map(|_, x| x.expm1())),
    ("log", Map(|_, x| x.log())),
    ("log2", Map(|_, x| x.log() / LN_2)),
    ("log10", Map(|_, x| x.log() / LN_10)),
    ("log1p", Map(|_, x| x.log1p())),
    ("erf", Map(|_, x| x.erf())),
    ("sin", Map(|_, x| x.sin())),
    ("cos", Map(|_, x| x.cos())),
    ("tan", Map(|_, x| x.tan())),
    ("asin", Map(|_, x| x.asin())),
    ("acos", Map(|_, x| x.acos())),
    ("atan", Map(|_, x| x.atan())),
    ("sinh", Map(|_, x| x.sinh())),
    ("cosh", Map(|_, x| x.cosh())),
    ("tanh", Map(|_, x| x.tanh())),
    ("asinh", Map(|_, x| x.asinh())),
    ("acosh", Map(|_, x| x.acosh())),
    ("atanh", Map(|_, x| x.atanh())),
    ("isnan", One(|c| c.tensor("self").is_nan())),
    ("isinf", One(|c| is_infinite(c.tensor("self")))),
    ("logical_not", Map(|_, x| !x)),
    ("bitwise_not", Map(|_, x| if is_bool(x) { !x } else { x.binary(Binary::BitXor, -1) })),
    // Activations.
    ("relu", Map(|_, x| x.max(0))),
    ("leaky_relu", Map(|c, x| x.gt(0).select(x, x * c.float("negative_slope")))),
    ("elu", Map(elu)),
    (
        "gelu",
        Map(|c, x| if c.text("approximate") == "tanh" { x.unary(Unary::Gelu) } else { x.gelu() }),
    ),
    ("sigmoid", Map(|_, x| x.sigmoid())),
    ("silu", Map(|_, x| x * x.sigmoid())),
    ("softplus", Map(softplus)),
    ("log_sigmoid", Map(|_, x| -(-x).softplus())),
    ("hardtanh", Map(|c, x| x.clamp(c.value("min_val"), c.value("max_val")))),
    ("hardsigmoid", Map(|_, x| (x + 3.0).clamp(0, 6) / 6.0)),
    ("hardswish", Map(|_, x| x * (x + 3.0).clamp(0, 6) / 6.0)),
    ("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", Map(clamp)),
    // Of two or more operands.
    ("add.Tensor add.Scalar", Map(|c, x| if is_bool(x) { x | scaled(c) } else { x + scaled(c) })),
    ("sub.Tensor sub.Scalar", Map(|c, x| x - scaled(c))),
    ("mul.Tensor mul.Scalar", Map(|c, x| product(x, c.value("other")))),
    (
        "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode",
        Map(|c, x| divide(c, x, c.text("rounding_mode"))),
    ),
    ("floor_divide", Map(|c, x| divide(c, x, "floor"))),
    ("fmod.Tensor fmod.Scalar", Map(|c, x| x.remainder(c.value("other")))),
    (
        "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
        Map(|c, x| x.modulo(c.value("other"))),
    ),
    ("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", Map(power)),
    ("atan2", Map(|c, y| angle(y, c.value("other")))),
    ("logaddexp", Map(|c, x| x.log_add_exp(c.value("other")))),
    ("maximum", Map(|c, x| extreme(c, x, Binary::Max))),
    ("minimum", Map(|c, x| extreme(c, x, Binary::Min))),
    ("eq.Tensor eq.Scalar", One(|c| compare(c, Val::eq))),
    ("ne.Tensor ne.Scalar", One(|c| compare(c, Val::ne))),
    ("lt.Tensor lt.Scalar", One(|c| compare(c, Val::lt))),
    ("le.Tensor le.Scalar", One(|c| compare(c, Val::le))),
    ("gt.Tensor gt.Scalar", One(|c| compare(c, Val::gt))),
    ("ge.Tensor ge.Scalar", One(|c| compare(c, Val::ge))),
    ("logical_and", Map(|c, x| x.and_mask(c.value("other")))),
    ("logical_or", Map(|c, x| x | c.value("other"))),
    ("logical_xor", Map(|c, x| x.ne(c.value("other")))),
    (
        "bitwise_and.Tensor bitwise_and.Scalar",
        Map(|c, x| bitwise(c, x, Binary::BitAnd, Val::and_mask)),
    ),
    ("bitwise_or.Tensor bitwise_or.Scalar", Map(|c, x| bitwise(c, x, Binary::BitOr, Val::max))),
    ("bitwise_xor.Tensor bitwise_xor.Scalar", Map(|c, x| bitwise(c, x, Binary::BitXor, Val::ne))),
    ("where.self", Map(|c, x| c.value_as("condition", DType::Bool).select(x, c.value("other")))),
    (
        "masked_fill.Scalar masked_fill.Tensor",
        Map(|c, x| c.tensor("mask").select(c.value("value"), x)),
    ),
];

fn is_bool(x: Val<'_>) -> bool {
    x.dtype() == DType::Bool
}

fn is_infinite(x: Val<'_>) -> Val<'_> {
    if x.is_float() { x.abs().eq(f64::INFINITY) } else { x.ne(x) }
}

fn rounded<'a>(x: Val<'a>, round: fn(Val<'a>) -> Val<'a>) -> Val<'a> {
    if x.is_float() { round(x) } else { x }
}

fn truncated(x: Val<'_>) -> Val<'_> {
    x.lt(0).select(x.ceil(), x.floor())
}

/// A factor of one is left out.
pub fn times(x: Val<'_>, factor: f64) -> Val<'_> {
    if factor == 1.0 { x } else { product(x, x.like(factor)) }
}

fn product<'a>(a: Val<'a>, b: Val<'a>) -> Val<'a> {
    if is_bool(a) { a & b } else { a * b }
}

fn scaled<'a>(c: &Call<'a>) -> Val<'a> {
    times(c.value("other"), c.float("alpha"))
}

fn elu<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let below = times(x.gt(0).select(x.like(0), x), c.float("input_scale")).expm1();
    times(x.gt(0).select(x, times(below, c.float("alpha"))), c.float("scale"))
}

fn softplus<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let (beta, threshold) = (c.float("beta"), c.float("threshold"));
    let inner = times(x, beta);
    inner.gt(threshold).select(x, times(inner.softplus(), 1.0 / beta))
}

/// At a bound the gradient passes.
fn clamp<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let x = c.optional_value("min").map_or(x, |low| low.max(x));
    c.optional_value("max").map_or(x, |high| high.min(x))
}

fn divide<'a>(c: &Call<'a>, a: Val<'a>, rounding: &str) -> Val<'a> {
    let b = c.value("other");
    match rounding {
        "trunc" => rounded(a / b, truncated),
        "floor" if a.is_float() => b.eq(0).select(a / b, (a - a.modulo(b)) / b).round(),
        "floor" => (a - a.modulo(b)) / b,
        _ => a / b,
    }
}

fn power<'a>(c: &Call<'a>, x: Val<'a>) -> Val<'a> {
    let exponent = c.value("exponent");
    match exponent.number().filter(|_| x.is_float()) {
        Some(1.0) => x,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => 1.0 / x.sqrt(),
        Some(-1.0) => 1.0 / x,
        _ if x.is_float() => x.power(exponent),
        _ => x.power(exponent).masked(x.ne(0) | exponent.ge(0)),
    }
}

/// It divides the smaller by the larger, so the quotient and its gradient stay finite.
fn angle<'a>(y: Val<'a>, x: Val<'a>) -> Val<'a> {
    let is_negative = |v: Val<'a>| v.lt(0) | (1.0 / v).lt(0);
    let (is_steep, sign) = (y.abs().gt(x.abs()), is_negative(y).select(y.like(-1), 1));
    let (small, large) = (is_steep.select(x, y), is_steep.select(y, x));
    let near = (small / large.eq(0).select(large.like(1), large)).atan();
    is_steep.select(sign * FRAC_PI_2 - near, is_negative(x).select(near + sign * PI, near))
}

fn extreme<'a>(c: &Call<'a>, x: Val<'a>, op: Binary) -> Val<'a> {
    let other = c.value("other");
    if c.trains && x.is_float() { x.extreme_of_two(op, other) } else { x.binary(op, other) }
}

type OfTwo<'a> = fn(Val<'a>, Val<'a>) -> Val<'a>;

fn compare<'a>(c: &Call<'a>, op: OfTwo<'a>) -> Val<'a> {
    let [a, b] = c.promoted();
    op(a, b)
}

fn bitwise<'a>(c: &Call<'a>, x: Val<'a>, op: Binary, on_bools: OfTwo<'a>) -> Val<'a> {
    if is_bool(x) { on_bools(x, c.value("other")) } else { x.binary(op, c.value("other")) }
}
