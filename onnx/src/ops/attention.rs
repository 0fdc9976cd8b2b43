//! Attention, as ONNX's ops and as exporters spell it out, and rotary embeddings.

use hetr_graph::op::{Attention, Real};
use hetr_graph::{DType, Element, Reduction, Val, for_each_index};

use super::normalise::over_classes;
use super::shape::repeated;
use super::{Operator, Values, many, one};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("Attention", attention).formula().settings(&[3]),
    one("RotaryEmbedding", rotary).formula().settings(&[1, 2]),
];

/// `(q, transposed k, v, mask, divisor, and three factors)`, with the attributes of its `Softmax`.
pub const SPELLED_OUT_ATTENTION: &Operator =
    &one("Attention", spelled_out).formula().weights(&[0, 1, 2]).settings(&[4, 5, 6, 7]);

/// A `Softmax` whose NaNs are replaced by zeros.
pub const GUARDED_SOFTMAX: &Operator =
    &one("Softmax", |c| over_classes(c, c.input(0)?, guarded_softmax)).formula();

/// The most work that goes into finding out whether a mask is causal.
const MASK_WORK: u64 = 1 << 21;
/// Added to a score, this much or less leaves it no weight beside one that is not masked.
const MASKED: f64 = -1e4;
/// It swallows any score, and can still be scaled in f32.
const FAR_BELOW: f64 = -1e30;

/// What an additive mask `[.., query, key]` amounts to.
#[derive(PartialEq)]
enum Mask {
    Nothing,
    Causal,
    Other,
}

fn classify(mask: Val<'_>) -> Mask {
    let (axes, rank) = (mask.base().1, mask.rank());
    let known = mask.known_base(MASK_WORK);
    let Some(known) = known.filter(|known| known.elements() as u64 <= MASK_WORK) else {
        return Mask::Other;
    };
    let mut elements = known.scalars().map(f64::from_scalar);
    if known.scalars().all(|element| f64::from_scalar(element) == 0.0) {
        return Mask::Nothing;
    }
    let [Some(query), Some(key)] =
        [2, 1].map(|back| axes.iter().position(|&axis| axis + back == rank))
    else {
        return Mask::Other;
    };
    let mut is_causal = true;
    for_each_index(known.shape(), |at| {
        is_causal &= elements
            .next()
            .is_some_and(|it| if at[key] <= at[query] { it == 0.0 } else { it <= MASKED });
    });
    if is_causal { Mask::Causal } else { Mask::Other }
}

/// The graph's own attention of `q[.., query, depth]`, `k[.., key, depth]` and `v[.., key, value]`,
/// if it can express `mask`. A query that sees no key gets `if_blind`.
fn composite<'a>(
    [mut q, mut k, v]: [Val<'a>; 3],
    mask: Option<Val<'a>>,
    scale: f64,
    mut causal: bool,
    if_blind: f64,
) -> Option<Val<'a>> {
    let batch = q.rank().checked_sub(2)?;
    let fits = |x: Val<'a>| {
        x.rank() == q.rank() && x.shape()[..batch] == q.shape()[..batch] && x.elements() > 0
    };
    if ![q, k, v].into_iter().all(fits) || !scale.is_finite() {
        return None;
    }
    let mut sees = None;
    if let Some(mask) = mask {
        let scores = [&q.dims()[..=batch], &[k.dims()[batch]]].concat();
        let grows = |(own, dim): (&usize, &hetr_graph::Dim)| ![1, dim.len].contains(own);
        if mask.rank() > scores.len()
            || mask.shape().iter().rev().zip(scores.iter().rev()).any(grows)
        {
            return None;
        }
        let mask = mask.expand(&scores);
        let (base, axes) = mask.base();
        let is_per_key =
            axes.iter().zip(base.shape()).all(|(&axis, len)| axis != batch || len == 1);
        match classify(mask) {
            Mask::Nothing => {}
            Mask::Causal => causal = true,
            // A mask of padding is one more element of each key, which each query takes once.
            Mask::Other if is_per_key && !causal && scale >= 1e-4 => {
                let term = mask.at(batch, 0).unsqueeze(batch + 1);
                sees = Some(term.reduce_keepdims(Reduction::Max, &[batch]).ne(f64::NEG_INFINITY));
                k = k.emitter.concat(&[k, term.max(FAR_BELOW) / scale], batch + 1);
                q = q.pad(batch + 1, [0, 1], 1);
            }
            Mask::Other => return None,
        }
    }
    let mut dims = q.dims();
    dims[batch + 1] = v.dims()[batch + 1];
    let y = q.apply(Attention { scale: Real(scale), causal }, &[k, v], q.ty_with(&dims));
    Some(sees.map_or(y, |sees| sees.select(y, if_blind)))
}

fn spelled_out<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (q, k, v, mask) = (c.ranked(0, 1..)?, c.ranked(1, 1..)?, c.ranked(2, 1..)?, c.optional(3));
    let number = |position| {
        c.optional(position).map_or(Some(1.0), Val::number).ok_or("a scale is not a number")
    };
    let scale = number(5)? * number(6)? * number(7)? / number(4)?;
    let zero_nans = c.flag("zero_nans", false);
    let axis = c.int("axis", if c.opset() < 13 { 1 } else { -1 });
    if k.rank() > 1 && [-1, k.rank() as i64 - 1].contains(&axis) {
        let keys = k.move_axis(k.rank() - 1, k.rank() - 2);
        if let Some(y) =
            composite([q, keys, v], mask, scale, false, if zero_nans { 0.0 } else { f64::NAN })
        {
            return Ok(y);
        }
    }
    let scores = q.matmul(k) * scale;
    let softmax: fn(Val<'a>, usize) -> Val<'a> =
        if zero_nans { guarded_softmax } else { Val::softmax };
    Ok(over_classes(c, mask.map_or(scores, |mask| scores + mask), softmax)?.matmul(v))
}

/// Zeros where softmax gives NaNs, as for a query that sees no key. None gets into the gradient.
fn guarded_softmax(x: Val<'_>, axis: usize) -> Val<'_> {
    let is_finite = x.reduce_keepdims(Reduction::Max, &[axis]).abs().lt(f64::INFINITY);
    is_finite.select(is_finite.select(x, 0).softmax(axis), 0)
}

/// From `[batch, position, head * depth]` to `[batch, head, position, depth]`.
fn with_heads<'a>(c: &Call<'a>, position: usize, count: &str) -> Result<Val<'a>> {
    let x = c.ranked(position, 3..=4)?;
    Ok(if x.rank() == 4 { x } else { x.split(2, c.count(count)?).move_axis(2, 1) })
}

/// Undoes [`with_heads`] for the first input.
fn like_first<'a>(c: &Call<'a>, y: Val<'a>) -> Result<Val<'a>> {
    Ok(if c.input(0)?.rank() == 4 { y } else { y.move_axis(1, 2).merge(2..4) })
}

/// What is added to the scores, for all that hides keys but a plain causal mask.
fn bias<'a>(c: &Call<'a>, q: Val<'a>, k: Val<'a>, causal: bool) -> Result<Option<Val<'a>>> {
    let hide = |visible: Val<'a>| visible.select(q.like(0), f64::NEG_INFINITY);
    let (keys, mut terms) = (c.emitter.iota(k.dims()[2]), Vec::new());
    if c.optional(3).is_some() {
        let mask = c.ranked(3, 1..=4)?;
        let mask = if mask.dtype() == DType::Bool { hide(mask) } else { mask.cast(q.dtype()) };
        let last = mask.rank() - 1;
        terms.push(mask.pad(last, [0, k.len(2).saturating_sub(mask.len(last))], f64::NEG_INFINITY));
    }
    let filled = c.optional(6).map(|lengths| lengths.along(0, 4));
    terms.extend(filled.map(|filled| hide(keys.lt(filled))));
    let past = c.optional(4).map_or(keys.like(0), |past| keys.like(past.len(2)));
    let behind =
        c.emitter.iota(q.dims()[2]).unsqueeze(1) + filled.map_or(past, |it| it - q.len(2)) - keys;
    let window = |name| Some(c.int(name, -1)).filter(|&size| size >= 0);
    terms.extend(causal.then(|| hide(behind.ge(0))));
    terms.extend(window("left_window_size").map(|size| hide(behind.le(size))));
    terms.extend(window("right_window_size").map(|size| hide(behind.ge(-size))));
    Ok(terms.into_iter().reduce(|a, b| a + b))
}

fn attention<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let q = with_heads(c, 0, "q_num_heads")?;
    let with_past = |position: usize| -> Result<Val<'a>> {
        let new = with_heads(c, position, "kv_num_heads")?;
        Ok(match c.optional(position + 3) {
            Some(_) => c.emitter.concat(&[c.ranked(position + 3, 4..=4)?, new], 2),
            None => new,
        })
    };
    let (keys, values) = (with_past(1)?, with_past(2)?);
    let [k, v] = [keys, values]
        .map(|x| repeated(x, 2, q.len(1) / x.len(1).max(1)).merge(1..3).cast(q.dtype()));
    let scale =
        c.floats("scale").map_or((q.len(3) as f64).sqrt().recip(), |_| c.float("scale", 1.0));
    let (cap, causal) = (c.float("softcap", 0.0), c.flag("is_causal", false));

    let starts_at_zero = causal && c.optional(4).or(c.optional(6)).is_none();
    if cap <= 0.0 && !c.wants(3) {
        let mask = bias(c, q, k, causal && !starts_at_zero)?;
        if let Some(y) = composite([q, k, v], mask, scale, starts_at_zero, 0.0) {
            return Ok(vec![like_first(c, y)?, keys, values]);
        }
    }
    let scores = q.matmul(k.move_axis(3, 2)) * scale;
    let capped = if cap > 0.0 { (scores / cap).tanh() * cap } else { scores };
    let bias = bias(c, q, k, causal)?.unwrap_or(q.like(0)).expand(&scores.dims());
    // A query that sees no key gets zeros.
    let sees = bias.reduce_keepdims(Reduction::Max, &[3]).ne(f64::NEG_INFINITY);
    let weights = sees.select((capped + sees.select(bias, 0)).softmax(3), 0);
    let stages = [scores, capped, capped + bias, weights];
    let shown = stages
        .get(c.counts("qk_matmul_output_mode", 1, 0)?[0])
        .ok_or("it has no such output mode")?;
    Ok(vec![like_first(c, weights.matmul(v))?, keys, values, *shown])
}

fn rotary<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = with_heads(c, 0, "num_heads")?;
    let turned =
        Some(c.counts("rotary_embedding_dim", 1, 0)?[0]).filter(|&it| it > 0).unwrap_or(x.len(3));
    ensure!(turned <= x.len(3), "it turns {turned} elements of {}", x.len(3));
    let table = |position| -> Result<Val<'a>> {
        let table = c.ranked(position, 2..=3)?;
        let picked = c.optional(3).map(|ids| table.take(0, ids.indices_on(table.dims()[0])));
        Ok(picked.unwrap_or(table).unsqueeze(1))
    };
    let (cos, sin, front) = (table(1)?, table(2)?, x.slice(3, 0..turned));
    let (pairs, axis) = match c.flag("interleaved", false) {
        true => (front.regroup(3..4, &[turned / 2, 2]), 4),
        false => (front.split(3, 2), 3),
    };
    let [a, b] = [0, 1].map(|part| pairs.at(axis, part));
    let rotated =
        c.emitter.stack(&[cos * a - sin * b, sin * a + cos * b], axis).reshape(&front.shape());
    like_first(c, c.emitter.concat(&[rotated, x.slice(3, turned..x.len(3))], 3))
}
