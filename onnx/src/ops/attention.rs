//! Attention and rotary embeddings.

use hetr_graph::op::Rounds;
use hetr_graph::{DType, Reduction, Round, Val};

use super::{Operator, Values, many, one};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("Attention", attention).formula().settings(&[3]),
    one("ai.onnx.preview.FlexAttention", flexible).formula(),
    many("LinearAttention", linear),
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
    let table = |position| -> Result<Val<'a>> {
        let table = c.ranked(position, 2..=3)?;
        let picked = c.optional(3).map(|ids| table.take(0, ids.indices_on(table.dims()[0])));
        Ok(picked.unwrap_or(table).unsqueeze(1))
    };
    like_first(c, rotated(x, [table(1)?, table(2)?], turned, c.flag("interleaved", false))?)
}

/// `x[batch, head, position, head_dim]` with its first elements `turned` in pairs.
pub fn rotated<'a>(
    x: Val<'a>,
    [cos, sin]: [Val<'a>; 2],
    turned: usize,
    is_interleaved: bool,
) -> Result<Val<'a>> {
    ensure!(turned <= x.len(3), "it turns {turned} elements of {}", x.len(3));
    let front = x.slice(3, 0..turned);
    let (pairs, axis) = match is_interleaved {
        true => (front.regroup(3..4, &[turned / 2, 2]), 4),
        false => (front.split(3, 2), 3),
    };
    let [a, b] = [0, 1].map(|part| pairs.at(axis, part));
    let rotated =
        x.emitter.stack(&[cos * a - sin * b, sin * a + cos * b], axis).reshape(&front.shape());
    Ok(x.emitter.concat(&[rotated, x.slice(3, turned..x.len(3))], 3))
}

fn flexible<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let q = c.ranked(0, 4..=4)?;
    let [k, v] = [c.ranked(1, 4..=4)?, c.ranked(2, 4..=4)?]
        .map(|x| x.repeated(2, q.len(1) / x.len(1).max(1)).merge(1..3));
    let scale =
        c.floats("scale").map_or((q.len(3) as f64).sqrt().recip(), |_| c.float("scale", 1.0));
    let changed = |x: Val<'a>, name: &str| match c.node.attributes.contains_key(name) {
        true => Ok(c
            .run(c.body(name)?, &[x])?
            .first()
            .ok_or(format!("{name} has no output"))?
            .expand(&x.dims())),
        false => Result::Ok(x),
    };
    let scores =
        (q.matmul(k.move_axis(3, 2)) * scale).cast(c.dtype("softmax_precision", q.dtype())?);
    Ok(changed(changed(scores, "score_mod")?.softmax(3), "prob_mod")?.cast(v.dtype()).matmul(v))
}

/// Attention whose state is a matrix for each head, which each token decays and corrects.
fn linear<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let rule = c.choice("update_rule", &["gated_delta", "linear", "gated", "delta"])?;
    let (queries, keys) = (c.count("q_num_heads")?, c.count("kv_num_heads")?);
    let heads = Some(c.counts("v_num_heads", 1, 0)?[0]).filter(|&count| count > 0).unwrap_or(keys);
    // `[position, batch, head, ..]`, with each head as often as there are more of the values'.
    let by_head = |position, count: usize| {
        let x = c.ranked(position, 3..=3)?.cast(DType::F32).move_axis(1, 0).split(2, count);
        Result::Ok(x.repeated(3, (heads / count).max(1)).merge(2..4))
    };
    let (q, k, v) = (by_head(0, queries)?.split(2, heads), by_head(1, keys)?, by_head(2, heads)?);
    let mut sliced = vec![q, k, v];
    if rule.starts_with("gated") {
        sliced.push(by_head(4, heads)?.exp());
    }
    if rule.ends_with("delta") {
        sliced.push(by_head(5, c.ranked(5, 3..=3)?.len(2).max(1))?);
    }
    c.emitter.check()?;
    ensure!(sliced.iter().all(|x| x.len(0) == q.len(0)), "its inputs differ in length");
    let past = c.optional(3).unwrap_or(c.input(0)?.like(0));
    let step = |state: &[Val<'a>], token: &[Val<'a>]| {
        let (q, k, mut v) = (token[0], token[1].unsqueeze(3), token[2].unsqueeze(2));
        let state =
            if rule.starts_with("gated") { state[0] * token[3].unsqueeze(3) } else { state[0] };
        if rule.ends_with("delta") {
            v = (v - k.move_axis(3, 2).matmul(state)) * token[token.len() - 1].unsqueeze(3);
        }
        let state = state + k * v;
        Ok(Round {
            state: vec![state],
            outputs: [q.matmul(state)].into_iter().chain(c.wants(2).then_some(state)).collect(),
        })
    };
    let first = past.cast(DType::F32).expand(&[&k.dims()[1..], &v.dims()[3..]].concat());
    let Round { state, outputs } =
        c.emitter.repeat(Rounds::along(q.dims()[0], false), &[first], &sliced, step)?;
    let scale = Some(c.float("scale", 0.0))
        .filter(|&scale| scale != 0.0)
        .unwrap_or((k.len(3) as f64).sqrt().recip());
    let y = (outputs[0] * scale).merge(2..5).move_axis(0, 1).cast(c.input(0)?.dtype());
    let states = state.into_iter().chain(outputs.get(1).map(|all| all.move_axis(0, 1)));
    Ok([y].into_iter().chain(states.map(|state| state.cast(past.dtype()))).collect())
}
