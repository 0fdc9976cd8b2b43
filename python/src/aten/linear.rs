//! Matmuls and attention. Their operands keep their dtypes, so that 16-bit weights stay so.

use hetr_graph::op::{Activation, Experts};
use hetr_graph::{DType, Val, contract};

use super::Lower::One;
use super::Operator;
use super::call::Call;
use super::pointwise::times;
use super::source::dropped;

pub const TABLE: &[Operator] = &[
    ("mm", One(|c| unflattened(c.tensor("self")).matmul(c.tensor("mat2")))),
    ("bmm", One(|c| c.tensor("self").matmul(c.tensor("mat2")))),
    ("matmul", One(|c| c.tensor("self").matmul(c.tensor("other")))),
    ("addmm", One(|c| added(c, ["mat1", "mat2"]))),
    ("baddbmm", One(|c| added(c, ["batch1", "batch2"]))),
    ("linear", One(linear)),
    ("scaled_dot_product_attention", One(attention)),
    ("hetr::experts", One(experts)),
];

/// Rows that were flattened from several axes, on those again. A split of any but the first would
/// not survive the flattening.
pub fn unflattened(rows: Val<'_>) -> Val<'_> {
    let (before, dims) = (rows.unreshaped(), rows.dims());
    let has_rows = |&end: &usize| before.shape()[..end].iter().product::<usize>() == dims[0].len;
    match (2..before.rank()).find(|end| dims.len() == 2 && has_rows(end)) {
        Some(end) => before.reshape_to(&[&before.dims()[..end], &dims[1..]].concat()),
        None => rows,
    }
}

fn experts<'a>(c: &Call<'a>) -> Val<'a> {
    let activation = match c.text("activation") {
        "gelu" => Activation::Gelu,
        "gelu_new" => Activation::GeluNew,
        "relu" => Activation::Relu,
        _ => Activation::Silu,
    };
    let x = unflattened(c.tensor("x")).widened();
    let [choices, shares] = [c.value_as("choices", DType::I64), c.value("shares")]
        .map(|own| own.reshape_to(&x.ty().with_len(x.rank() - 1, own.len(1)).dims));
    let [gate, up, down] = ["gate", "up", "down"].map(|name| c.tensor(name));
    let op = Experts { activation, formats: [None; 3], start: 0, among: Some(gate.len(0)) };
    x.apply(op, &[choices, shares, gate, up, down], x.ty())
}

/// With a `beta` of zero, `self` is not read.
fn added<'a>(c: &Call<'a>, [a, b]: [&str; 2]) -> Val<'a> {
    let lhs = if c.tensor("self").rank() < 2 { unflattened(c.tensor(a)) } else { c.tensor(a) };
    let product = times(lhs.matmul(c.tensor(b)).widened(), c.float("alpha"));
    match c.float("beta") {
        0.0 => product,
        beta => product + times(c.value("self"), beta),
    }
}

fn linear<'a>(c: &Call<'a>) -> Val<'a> {
    let weight = c.value("weight");
    let x = unflattened(c.tensor("input")).cast(weight.dtype());
    let (inner, out) = (x.rank() - 1, x.rank());
    let weight_axes = &[out, inner][2 - weight.rank()..];
    let result = Vec::from_iter((0..inner).chain((weight.rank() == 2).then_some(out)));
    let y = contract([(x, &Vec::from_iter(0..=inner)), (weight, weight_axes)], &result);
    c.optional_value("bias").map_or(y, |bias| y + bias)
}

fn attention<'a>(c: &Call<'a>) -> Val<'a> {
    let (q, rate, causal) = (c.tensor("query"), c.float("dropout_p"), c.flag("is_causal"));
    let [k, v] = ["key", "value"].map(|name| match (c.tensor(name), c.flag("enable_gqa")) {
        (x, true) => {
            let (heads, own) = (q.len(q.rank() - 3), x.rank() - 3);
            x.repeated(own + 1, heads / x.len(own).max(1)).merge(own..own + 2)
        }
        (x, false) => x,
    });
    let last = q.rank() - 1;
    let scale = if c.has("scale") { c.float("scale") } else { (q.len(last) as f64).sqrt().recip() };
    let hide = |visible: Val<'a>| visible.select(q.widened().like(0), f64::NEG_INFINITY);
    let mask = c.optional("attn_mask");
    let mask = mask.map(|mask| if mask.dtype() == DType::Bool { hide(mask) } else { mask });

    let dropout = (rate > 0.0).then(|| (rate, c.key(0)));
    let fused = (rate < 1.0).then(|| q.fused_attention([k, v], mask, scale, causal, 0.0, dropout));
    fused.flatten().unwrap_or_else(|| {
        let [q, k, v] = [q, k, v].map(Val::widened);
        let mut scores = q.matmul(k.move_axis(k.rank() - 1, k.rank() - 2)) * scale;
        let key = scores.rank() - 1;
        if causal {
            scores = scores + hide(scores.positions(key).le(scores.positions(key - 1)));
        }
        let weights = mask.map_or(scores, |mask| scores + mask.cast(q.dtype())).safe_softmax(key);
        (if rate > 0.0 { dropped(c, weights, rate)[0] } else { weights }).matmul(v)
    })
}
