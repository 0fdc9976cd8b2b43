//! Names for the sizes and views of the calls that several back ends run.
//!
//! Each call has passed [`crate::check`], so it is in its canonical form.

use hetr_graph::Op;
use hetr_graph::op::{Attention, Band, Extras, PagedAttention, Real};
use hetr_graph::program::{Call, Operand, View};

pub const CANONICAL: &str = "the call was checked to be canonical";

/// Those of the first operands.
pub fn views<const N: usize>(call: &Call) -> [View; N] {
    std::array::from_fn(|at| call.inputs[at].view.clone())
}

/// The scalars that a matmul or a convolution of integers takes from its operands, if any.
pub fn zero_points(call: &Call) -> Option<[View; 2]> {
    let operands: &[Operand; 2] = call.inputs[2..].try_into().ok()?;
    Some(operands.each_ref().map(|operand| operand.view.clone()))
}

/// Those of the results that are wanted.
pub fn results<const N: usize>(call: &Call) -> [Option<View>; N] {
    std::array::from_fn(|at| Some(call.outputs.get(at)?.as_ref()?.view.clone()))
}

/// `out[b, m, n] = sum over k of lhs[b, m, k] * rhs[b, k, n]`, for any dtype but bool.
#[derive(Clone, Debug)]
pub struct MatMul {
    /// The leading axes `b` of all three views. An operand's strides on them may be zero.
    pub batch: Vec<usize>,
    /// Rows of the result.
    pub m: usize,
    /// Columns of the result.
    pub n: usize,
    /// The contracted length.
    pub k: usize,
    /// `[batch.., m, k]`
    pub lhs: View,
    /// `[batch.., k, n]`
    pub rhs: View,
    /// `[batch.., m, n]`
    pub out: View,
}

impl MatMul {
    pub fn of(call: &Call) -> Self {
        let (Operand { shape, view: out }, [lhs, rhs]) = (call.output().clone(), views(call));
        let (batch, &[m, n]) = shape.split_last_chunk().expect(CANONICAL);
        Self { batch: batch.into(), m, n, k: call.inputs[0].shape[batch.len() + 1], lhs, rhs, out }
    }

    /// The shapes of `lhs`, `rhs` and `out`.
    #[cfg(feature = "cuda")]
    pub fn shapes(&self) -> [Vec<usize>; 3] {
        let Self { m, n, k, .. } = *self;
        [[m, k], [k, n], [m, n]].map(|matrix| [&self.batch[..], &matrix].concat())
    }
}

/// What attention and its gradient share: `dropout(softmax(scale * q·kᵀ + bias))·v` for each batch
/// index. With no keys the result is zero.
#[derive(Clone, Debug)]
pub struct Heads {
    /// The leading axes of every view.
    pub batch: Vec<usize>,
    /// The number of queries.
    pub queries: usize,
    /// The number of keys and of values.
    pub keys: usize,
    /// The length of a query and of a key.
    pub head_dim: usize,
    /// The length of a value.
    pub value_dim: usize,
    /// The factor on the scores.
    pub scale: f64,
    /// Whether query `i` sees only keys `0..=i`.
    #[cfg_attr(not(feature = "cuda"), allow(dead_code))]
    pub causal: bool,
    /// All that a query's position hides, with any causal mask.
    pub band: Band,
    /// `[batch.., queries, head_dim]`
    pub q: View,
    /// `[batch.., keys, head_dim]`
    pub k: View,
    /// `[batch.., keys, value_dim]`
    pub v: View,
    /// `[batch.., queries]`, of i64: the last key that each query sees, whatever its value.
    pub last: Option<View>,
    /// `[batch.., queries, keys]`
    pub bias: Option<View>,
    pub dropout: Option<Dropout>,
    /// For the gradient of a block of the keys, the result and the log-sum-exp over all of them.
    pub totals: Option<[View; 2]>,
}

/// A weight is kept if its uniform f32 draw is at least the rate.
#[derive(Clone, Debug)]
pub struct Dropout {
    pub rate: f64,
    /// Both are `[batch.., queries]`, of i64: the random key, and the counter for the first key.
    pub draws: [View; 2],
}

impl Heads {
    pub fn of(call: &Call) -> Self {
        let view = |operand: &Operand| operand.view.clone();
        let (attention, extras, last) = match &call.op {
            Op::Attention(attention) => (*attention, &call.inputs[3..], None),
            Op::AttentionAt(attention) => (attention.unmasked(), &[][..], call.inputs.get(3)),
            Op::AttentionGrad(gradient) => (gradient.forward, &call.inputs[6..], None),
            other => unreachable!("{other} is no attention"),
        };
        let Extras { bias, draws } = attention.extras(&Vec::from_iter(extras.iter().map(view)));
        let Attention { scale: Real(scale), causal, dropout: Real(rate), .. } = attention;
        let (last, dropout) = (last.map(view), draws.map(|draws| Dropout { rate, draws }));
        let [(batch, &[queries, head_dim]), (_, &[keys, value_dim])] = [0, 2]
            .map(|at| call.inputs[at].shape.split_last_chunk().expect("the rank was checked"));
        let [q, k, v] = views(call);
        Self {
            batch: batch.into(),
            queries,
            keys,
            head_dim,
            value_dim,
            scale,
            causal,
            band: attention.visible(),
            q,
            k,
            v,
            last,
            bias,
            dropout,
            totals: matches!(&call.op, Op::AttentionGrad(op) if op.is_block)
                .then(|| [4, 5].map(|at| view(&call.inputs[at]))),
        }
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn count(&self) -> usize {
        self.batch.iter().product()
    }

    /// The shapes of `q`, `k`, `v` and the result.
    #[cfg(feature = "cuda")]
    pub fn shapes(&self) -> [Vec<usize>; 4] {
        let Self { queries, keys, head_dim, value_dim, .. } = *self;
        [[queries, head_dim], [keys, head_dim], [keys, value_dim], [queries, value_dim]]
            .map(|matrix| [&self.batch[..], &matrix].concat())
    }
}

/// Rows picked from a table, or put or added into one.
///
/// `Gather` writes `rows[b, p, c] = table[b, indices[b, p], c]`. `Scatter` does the reverse in order
/// of `p`, and leaves the other entries. `ScatterAdd` writes the whole table: zero plus, in order of
/// `p`, the rows that name each entry. An index outside the table gathers zeros and scatters
/// nothing.
#[derive(Clone, Debug)]
pub struct Indexed {
    /// Independent tables.
    pub batch: usize,
    /// Rows in each table.
    pub entries: usize,
    /// Indices for each table.
    pub picks: usize,
    /// Elements in a row.
    pub width: usize,
    /// `[batch, entries, width]`; any dtype, but a number for `ScatterAdd`.
    pub table: View,
    /// `[batch, picks]`, of i32 or i64.
    pub indices: View,
    /// `[batch, picks, width]`
    pub rows: View,
}

impl Indexed {
    pub fn of(call: &Call) -> Self {
        let (inputs, output) = (&call.inputs, call.output());
        let (batch, [table, indices, rows]) = match &call.op {
            Op::Gather(op) => (op.batch, [&inputs[0], &inputs[1], output]),
            Op::Scatter(op) => (op.batch, [output, &inputs[2], &inputs[1]]),
            Op::ScatterAdd(op) => (op.batch, [output, &inputs[1], &inputs[0]]),
            other => unreachable!("{other} takes no indices"),
        };
        let (1, &[batch, entries, width], &[_, picks]) =
            (batch, &table.shape[..], &indices.shape[..])
        else {
            panic!("{CANONICAL}")
        };
        let [table, indices, rows] = [table, indices, rows].map(|operand| operand.view.clone());
        Self { batch, entries, picks, width, table, indices, rows }
    }
}

/// Reports the first index that is outside `0..bound`.
pub struct CheckIndex {
    pub count: usize,
    /// `[count]`, of i32 or i64.
    pub indices: View,
    pub bound: usize,
    /// Which check of the plan this is, for the error.
    pub check: usize,
}

impl CheckIndex {
    pub fn of(call: &Call) -> Self {
        let (Op::CheckIndex(op), &[count]) = (&call.op, &call.inputs[0].shape[..]) else {
            panic!("{CANONICAL}")
        };
        let [indices] = views(call);
        Self { count, indices, bound: op.axis.len, check: call.source }
    }
}

/// The sizes of a mixture of experts.
#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub tokens: usize,
    /// Those of each token.
    pub choices: usize,
    pub experts: usize,
    pub width: usize,
    pub hidden: usize,
}

impl Mixture {
    pub fn of(call: &Call) -> Self {
        let [x, choices, gate] = [0, 1, 3].map(|at| &call.inputs[at].shape);
        Self { tokens: x[0], choices: choices[1], experts: gate[0], width: x[1], hidden: gate[1] }
    }
}

/// Attention over a paged cache, whose tensors are all dense.
#[derive(Clone, Debug)]
pub struct Paged {
    pub op: PagedAttention,
    pub tokens: usize,
    pub heads: usize,
    pub group: usize,
    pub head_dim: usize,
    pub slots: usize,
    pub sequences: usize,
    /// Those of each sequence.
    pub pages: usize,
    /// The queries, keys, values, positions, sequences and pages.
    pub operands: [View; 6],
    pub out: View,
    pub log_sum_exp: Option<View>,
}

impl Paged {
    pub fn of(call: &Call) -> Self {
        let (&Op::PagedAttention(op), &[tokens, heads, group, head_dim], &[sequences, pages]) =
            (&call.op, &call.inputs[0].shape[..], &call.inputs[5].shape[..])
        else {
            unreachable!("{} has no pages", call.op)
        };
        let (slots, operands, out) =
            (call.inputs[1].shape[1], views(call), call.output().view.clone());
        let [_, log_sum_exp] = results(call);
        Self {
            op,
            tokens,
            heads,
            group,
            head_dim,
            slots,
            sequences,
            pages,
            operands,
            out,
            log_sum_exp,
        }
    }
}
