//! Matmuls and attention. Their operands keep their dtypes, so that 16-bit weights stay so.

use hetr_graph::{DType, Val, contract};

use super::Lower::One;
use super::Operator;
use super::call::Call;
use super::pointwise::times;
use super::source::dropped;

pub const TABLE: &[Operator] = &[
    ("mm bmm", One(|c| c.tensor("self").matmul(c.tensor("mat2")))),
    ("matmul", One(|c| c.tensor("self").matmul(c.tensor("other")))),
    ("addmm", One(|c| added(c, ["mat1", "mat2"]))),
    ("baddbmm", One(|c| added(c, ["batch1", "batch2"]))),
    ("linear", One(linear)),
    ("scaled_dot_product_attention", One(attention)),
];

/// With a `beta` of zero, `self` is not read.
fn added<'a>(c: &Call<'a>, [a, b]: [&str; 2]) -> Val<'a> {
    let product = times(c.tensor(a).matmul(c.tensor(b)).widened(), c.float("alpha"));
    match c.float("beta") {
        0.0 => product,
        beta => product + times(c.value("self"), beta),
    }
}

fn linear<'a>(c: &Call<'a>) -> Val<'a> {
    let (x, weight) = (c.value("input"), c.value("weight"));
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
