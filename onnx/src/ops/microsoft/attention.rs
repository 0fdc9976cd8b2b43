//! The fused attentions, with their caches. Queries, keys and values are `[batch, head, position, head_dim]`.

use hetr_graph::{Combine, DType, Val};

use super::integer::Quantized;
use super::plus;
use crate::call::{self, Call};
use crate::ops::attention::rotated;
use crate::ops::{Operator, Values, many, one};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("com.microsoft.Attention", attention).formula().weights(&[1, 2]).settings(&[5]),
    many("com.microsoft.QAttention", quantized_attention).settings(&[3, 4]),
    many("com.microsoft.MultiHeadAttention", multi_head).formula().weights(&[3]).settings(&[5]),
    many("com.microsoft.GroupQueryAttention", grouped).formula().known(&[6]).settings(&[7, 8, 10]),
    one("com.microsoft.RotaryEmbedding", rotary).formula().settings(&[2, 3]),
];

fn with_heads(x: Val<'_>, count: usize) -> Val<'_> {
    x.split(2, count).move_axis(2, 1)
}

fn scale(c: &Call<'_>, q: Val<'_>) -> f64 {
    Some(c.float("scale", 0.0))
        .filter(|&scale| scale != 0.0)
        .unwrap_or((q.len(3) as f64).sqrt().recip())
}

fn refuse(c: &Call<'_>, flags: &[&str], inputs: &[(usize, &str)]) -> Result<()> {
    let flags = flags.iter().copied().filter(|name| c.flag(name, false));
    let mut all = flags
        .chain(inputs.iter().filter(|input| c.optional(input.0).is_some()).map(|input| input.1));
    all.next().map_or(Ok(()), |name| Err(format!("{name} is not supported")))
}

/// What is done to the scores before the softmax.
#[derive(Default)]
struct Scores<'a> {
    /// They broadcast to `[batch, head, query, key]`.
    biases: Vec<Val<'a>>,
    /// Whether query `i` sees only the keys up to `i`.
    is_causal: bool,
    cap: f64,
    /// For each head, the score of one more key that has no value.
    sink: Option<Val<'a>>,
}

impl<'a> Scores<'a> {
    fn show_only(&mut self, q: Val<'a>, is_visible: Val<'a>) {
        self.biases.push(is_visible.select(q.like(0), f64::NEG_INFINITY));
    }

    /// Has each query see only the keys up to its own, which are the last.
    fn hide_later(&mut self, q: Val<'a>, k: Val<'a>) {
        let [query, key] = [q, k].map(|x| q.emitter.iota(x.dims()[2]));
        match k.len(2).saturating_sub(q.len(2)) {
            0 => self.is_causal = true,
            _ if q.len(2) == 1 => {}
            past => self.show_only(q, key.le(query.unsqueeze(1) + past)),
        }
    }

    /// The result as `[batch, position, head * head_dim]`. Several heads may share keys and values.
    fn attend(mut self, [q, k, v]: [Val<'a>; 3], scale: f64) -> Result<Val<'a>> {
        let (emitter, groups) = (q.emitter, k.len(1).max(1));
        let dims = [&q.dims()[..3], &k.dims()[2..3]].concat();
        let is_plain = self.cap <= 0.0 && self.sink.is_none();
        if self.is_causal && (!is_plain || q.elements() * k.elements() == 0) {
            self.show_only(q, emitter.iota(dims[3]).le(emitter.iota(dims[2]).unsqueeze(1)));
        }
        // The heads that share keys get an axis of their own, which is that of the queries if there is one.
        let shared = (q.len(1) != groups).then_some(q.len(2) == 1 && !self.is_causal);
        let apart = |x: Val<'a>| match shared {
            Some(true) => x.split(1, groups).squeeze(&[3]),
            Some(false) => x.split(1, groups),
            None => x,
        };
        let bias = self.biases.iter().copied().reduce(|a, b| a + b).map(|bias| match shared {
            Some(is_query) if bias.rank() < 3 || bias.len(bias.rank() - 3) == 1 => {
                let bias =
                    bias.expand(&emitter.broadcast_dims([bias.dims(), emitter.dims(&[1; 4])]));
                if is_query { bias } else { bias.unsqueeze(1) }
            }
            _ => apart(bias.expand(&dims)),
        });
        emitter.check()?;
        let [k, v] = [k, v]
            .map(|x| if shared == Some(false) { x.repeated(2, q.len(1) / groups) } else { x });
        let (queries, last) = (apart(q), k.rank() - 1);
        emitter.check()?;
        let fused = is_plain
            .then(|| queries.fused_attention([k, v], bias, scale, self.is_causal, 0.0, None));
        let y = fused.flatten().unwrap_or_else(|| {
            let scores = queries.matmul(k.move_axis(last, last - 1)) * scale;
            let scores =
                if self.cap > 0.0 { (scores / self.cap).tanh() * self.cap } else { scores };
            let scores = bias.map_or(scores, |bias| scores + bias);
            let Some(sink) = self.sink else { return scores.safe_softmax(last).matmul(v) };
            let sink = apart(sink.along(1, 4).expand(&q.ty().with_len(3, 1).dims));
            emitter
                .concat(&[scores, sink], last)
                .softmax(last)
                .slice(last, 0..scores.len(last))
                .matmul(v)
        });
        let y = y.reshape(&[&q.shape()[..3], &[v.len(last)]].concat());
        emitter.check().map(|()| y.move_axis(1, 2).merge(2..4))
    }
}

/// The scores of `Attention` and `MultiHeadAttention`, whose mask and bias are at these positions.
fn masked<'a>(
    c: &Call<'a>,
    q: Val<'a>,
    k: Val<'a>,
    [mask, bias]: [Option<Val<'a>>; 2],
) -> Result<Scores<'a>> {
    let (mut scores, batch, key) = (Scores::default(), q.len(0), c.emitter.iota(k.dims()[2]));
    if let Some(mask) = mask.map(|mask| mask.cast(DType::I64)) {
        let of_batch = |part: usize| mask.slice(0, part * batch..(part + 1) * batch).trailing(4);
        let is_visible = match mask.shape()[..] {
            [len] if len == batch || len == 3 * batch + 2 => key.lt(of_batch(0)),
            [len] if len == 2 * batch => key.lt(of_batch(0)) & key.ge(of_batch(1)),
            [_, _] => mask.gt(0).unsqueeze(1).unsqueeze(1),
            [_, _, _] => mask.gt(0).unsqueeze(1),
            _ => return Err(format!("a mask of the shape {:?} is not supported", mask.shape())),
        };
        scores.biases.push(is_visible.select(q.like(0), c.float("mask_filter_value", -10000.0)));
    }
    ensure!(bias.is_none_or(|bias| bias.rank() <= 4), "its bias has too many axes");
    scores.biases.extend(bias);
    if c.flag("unidirectional", false) {
        scores.hide_later(q, k);
    }
    Ok(scores)
}

/// From the queries, keys and values side by side, and the positions of the mask and the past.
fn packed<'a>(
    c: &Call<'a>,
    all: Val<'a>,
    [mask, past]: [usize; 2],
    bias: Option<Val<'a>>,
) -> Result<Values<'a>> {
    refuse(c, &["do_rotary", "past_present_share_buffer"], &[])?;
    c.emitter.check()?;
    ensure!(all.rank() == 3, "its input must have three axes");
    let widths = c.ints("qkv_hidden_sizes").map_or(Ok(vec![all.len(2) / 3; 3]), call::shape)?;
    ensure!(
        widths.len() == 3 && widths.iter().sum::<usize>() == all.len(2),
        "its weights do not fit {widths:?}"
    );
    let heads = c.count("num_heads")?;
    let part = |at: usize| {
        with_heads(all.slice(2, widths[..at].iter().sum()..widths[..=at].iter().sum()), heads)
    };
    let past = c.optional(past).map(|_| c.ranked(past, 5..=5)).transpose()?;
    let [k, v] = [0, 1].map(|at| {
        past.map_or(part(1 + at), |past| c.emitter.concat(&[past.at(0, at), part(1 + at)], 2))
    });
    let (q, present) = (part(0), c.wants(1).then(|| c.emitter.stack(&[k, v], 0)));
    c.emitter.check()?;
    let y = masked(c, q, k, [c.optional(mask), bias])?.attend([q, k, v], scale(c, q))?;
    Ok([y].into_iter().chain(present).collect())
}

fn attention<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    packed(c, plus(c, c.ranked(0, 3..=3)?.matmul(c.ranked(1, 2..=2)?), 2), [3, 4], c.optional(5))
}

fn quantized_attention<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let all = Quantized::at(c, [0, 3, 6])?.times(Quantized::at(c, [1, 4, 7])?);
    packed(c, plus(c, all, 2).cast(c.input(3)?.dtype()), [5, 8], None)
}

fn multi_head<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    refuse(c, &[], &[(8, "past_sequence_length"), (9, "cache_indirection")])?;
    ensure!(!c.wants(3), "its output of the scores is not supported");
    let (first, heads) = (c.input(0)?, c.count("num_heads")?);
    let unpacked = |all: Val<'a>, at: usize| all.at(3, at).merge(2..4);
    let given = match (first.rank(), c.optional(1)) {
        (5, _) => [0, 1, 2].map(|at| unpacked(first, at)),
        (3, Some(both)) if both.rank() == 5 => [first, unpacked(both, 0), unpacked(both, 1)],
        _ => [c.ranked(0, 3..=3)?, c.ranked(1, 3..=4)?, c.ranked(2, 3..=4)?],
    };
    let (mut parts, width) = (given, given[0].len(2));
    // Keys and values that already have heads come from a cache, and have their bias.
    for (at, part) in parts.iter_mut().enumerate().filter(|(_, part)| part.rank() == 3) {
        let bias =
            c.optional(3).map(|bias| bias.flat().slice(0, at * width..at * width + part.len(2)));
        *part = with_heads(bias.map_or(*part, |bias| *part + bias), heads);
    }
    for at in (1..3).filter(|at| c.optional(5 + at).is_some()) {
        parts[at] = c.emitter.concat(&[c.ranked(5 + at, 4..=4)?, parts[at]], 2);
    }
    c.emitter.check()?;
    let [q, k, v] = parts;
    Ok(vec![masked(c, q, k, [c.optional(4), c.optional(5)])?.attend(parts, scale(c, q))?, k, v])
}

/// `x` turned by the rows of the tables at `positions[batch, position]`.
fn turned<'a>(
    c: &Call<'a>,
    x: Val<'a>,
    first_table: usize,
    positions: Val<'a>,
    is_interleaved: bool,
) -> Result<Val<'a>> {
    let (cos, sin) = (c.ranked(first_table, 2..=2)?, c.ranked(first_table + 1, 2..=2)?);
    ensure!(positions.rank() == 2, "its positions must be [batch, position]");
    let positions = positions.cast(DType::I64).checked_on(cos.dims()[0]);
    rotated(
        x,
        [cos, sin].map(|table| table.take(0, positions).unsqueeze(1).cast(x.dtype())),
        2 * cos.len(1),
        is_interleaved,
    )
}

fn rotary<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    refuse(c, &["is_packed_batching"], &[])?;
    let (given, positions) = (c.ranked(0, 3..=4)?, c.input(1)?);
    let x = match c.counts("num_heads", 1, 0)?[0] {
        _ if given.rank() == 4 => given,
        0 => with_heads(given, given.len(2) / (2 * c.ranked(2, 2..=2)?.len(1)).max(1)),
        heads => with_heads(given, heads),
    };
    let positions = match positions.rank() {
        0 | 1 => {
            (c.emitter.iota(x.dims()[2]) + positions.reshape(&[]).cast(DType::I64)).unsqueeze(0)
        }
        _ => positions,
    };
    let y = turned(c, x, 2, positions, c.flag("interleaved", false))?;
    Ok(if given.rank() == 4 { y } else { y.move_axis(1, 2).merge(2..4) })
}

/// Each sequence has its own length, and its new keys go right after its earlier ones. The cache grows
/// only if it lacks room.
fn grouped<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    refuse(
        c,
        &["sliding_window_cache", "qk_output"],
        &[(12, "a quantized cache"), (13, "a quantized cache"), (16, "query_seqlens")],
    )?;
    let (first, heads, groups) =
        (c.ranked(0, 3..=3)?, c.count("num_heads")?, c.count("kv_num_heads")?);
    let [mut q, mut k, v] = match c.optional(1) {
        Some(_) => [
            with_heads(first, heads),
            with_heads(c.ranked(1, 3..=3)?, groups),
            with_heads(c.ranked(2, 3..=3)?, groups),
        ],
        None => [0..heads, heads..heads + groups, heads + groups..heads + 2 * groups]
            .map(|own| with_heads(first, heads + 2 * groups).slice(1, own)),
    };
    let (count, total) = (q.len(2), call::length(c.known_scalar(6)?)?);
    ensure!(
        count <= total && k.len(2) == count,
        "{count} queries and {} keys do not fit a total length of {total}",
        k.len(2)
    );
    for (x, position, name) in [(&mut q, 14, "q_norm_epsilon"), (&mut k, 15, "k_norm_epsilon")] {
        let epsilon = c.float(name, c.float("qk_norm_epsilon", 1e-6) as f32);
        *x = c
            .optional(position)
            .map_or(*x, |gain| *x * (1.0 / ((*x * *x).mean(&[3]) + epsilon).sqrt()) * gain);
    }

    let is_prompt = count == total;
    let lengths =
        c.input(5)?.cast(DType::I64).reshape(&[q.len(0), 1]).checked_on(c.emitter.dim(total)) + 1;
    let earlier =
        if is_prompt { lengths.like(0).reshape(&[1, 1]) } else { (lengths - count).max(0) };
    let places = earlier + c.emitter.iota(q.dims()[2]);
    if c.flag("do_rotary", false) {
        // ONNX Runtime gives the padding of a prompt the position 1.
        let own =
            if is_prompt && q.len(0) > 1 { places.lt(lengths).select(places, 1) } else { places };
        let positions = c.optional(9).unwrap_or(own);
        for x in [&mut q, &mut k] {
            *x = turned(c, *x, 7, positions, c.flag("rotary_interleaved", false))?;
        }
    }
    let cached = |new: Val<'a>, position: usize| {
        let past = c.optional(position).map(|_| c.ranked(position, 4..=4)).transpose()?;
        let room = past.map_or(0, |past| past.len(2)).max(total);
        let Some(past) = past.filter(|_| !is_prompt) else {
            return Result::Ok(new.pad(2, [0, room - count], 0));
        };
        let all = past.masked(past.positions(2).lt(earlier.trailing(4))).pad(
            2,
            [0, room - past.len(2)],
            0,
        );
        Ok(all.scatter(places.unsqueeze(1).expand(&new.dims()[..3]), new, Combine::Replace, false))
    };
    let present = [cached(k, 3)?, cached(v, 4)?];
    c.emitter.check()?;
    let [k, v] = if is_prompt { [k, v] } else { present.map(|all| all.slice(2, 0..total)) };

    let sink = c
        .optional(11)
        .or((c.int("smooth_softmax", 0) == 1).then(|| q.like(0).expand(&q.dims()[1..2])));
    let mut scores = Scores { cap: c.float("softcap", 0.0), sink, ..Scores::default() };
    let (key, query) = (c.emitter.iota(k.dims()[2]), places.unsqueeze(1).unsqueeze(3));
    match c.flag("causal", true) {
        false => scores.show_only(q, key.lt(lengths.trailing(4))),
        true if is_prompt => scores.is_causal = true,
        true => scores.show_only(q, key.le(query)),
    }
    if let window @ 0.. = c.int("local_window_size", -1) {
        scores.show_only(q, (query - key).lt(window));
    }
    if c.optional(10).is_some() {
        scores.biases.push(c.ranked(10, 4..=4)?.slice(3, 0..total));
    }
    Ok(vec![scores.attend([q, k, v], scale(c, q))?, present[0], present[1]])
}
