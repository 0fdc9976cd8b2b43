//! Attention and rotary embeddings.

use hetr_graph::{DType, Reduction, Val};

use super::{Operator, Values, many, one};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("Attention", attention).formula().settings(&[3]),
    one("RotaryEmbedding", rotary).formula().settings(&[1, 2]),
];

/// From `[batch, position, head * head_dim]` to `[batch, head, position, head_dim]`.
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
    let (keys, mut masks) = (c.emitter.iota(k.dims()[2]), Vec::new());
    if c.optional(3).is_some() {
        let mask = c.ranked(3, 1..=4)?;
        let mask = if mask.dtype() == DType::Bool { hide(mask) } else { mask.cast(q.dtype()) };
        let last = mask.rank() - 1;
        masks.push(mask.pad(last, [0, k.len(2).saturating_sub(mask.len(last))], f64::NEG_INFINITY));
    }
    let filled = c.optional(6).map(|lengths| lengths.along(0, 4));
    masks.extend(filled.map(|filled| hide(keys.lt(filled))));
    let past = c.optional(4).map_or(keys.like(0), |past| keys.like(past.len(2)));
    let behind = c.emitter.iota(q.dims()[2]).unsqueeze(1)
        + filled.map_or(past, |filled| filled - q.len(2))
        - keys;
    let window = |name| Some(c.int(name, -1)).filter(|&size| size >= 0);
    masks.extend(causal.then(|| hide(behind.ge(0))));
    masks.extend(window("left_window_size").map(|size| hide(behind.le(size))));
    masks.extend(window("right_window_size").map(|size| hide(behind.ge(-size))));
    Ok(masks.into_iter().reduce(|a, b| a + b))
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
        .map(|x| x.repeated(2, q.len(1) / x.len(1).max(1)).merge(1..3).cast(q.dtype()));
    let scale =
        c.floats("scale").map_or((q.len(3) as f64).sqrt().recip(), |_| c.float("scale", 1.0));
    let (cap, causal) = (c.float("softcap", 0.0), c.flag("is_causal", false));

    let starts_at_zero = causal && c.optional(4).or(c.optional(6)).is_none();
    if cap <= 0.0 && !c.wants(3) {
        let mask = bias(c, q, k, causal && !starts_at_zero)?;
        if let Some(y) = q.fused_attention([k, v], mask, scale, starts_at_zero, 0.0, None) {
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
        Some(c.counts("rotary_embedding_dim", 1, 0)?[0]).filter(|&len| len > 0).unwrap_or(x.len(3));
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
