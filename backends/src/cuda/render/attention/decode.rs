//! Attention of a few queries, as in decoding. Several blocks share the keys of each, so that there
//! are enough of them to keep the memory busy, and only the keys that it sees are read.

use hetr_graph::DType;
use hetr_graph::program::View;

use crate::cuda::render::function::{Function, emit};
use crate::cuda::render::{Renderer, THREADS};
use crate::problem::Heads;

const MAX_QUERIES: usize = 4;
/// A block has at least this many of the keys that there is room for.
const MIN_KEYS: usize = if cfg!(test) { 32 } else { 256 };
const ENOUGH_BLOCKS: usize = 256;

pub fn suits(heads: &Heads) -> bool {
    let lies_by_rows = |view: &View| view.strides.last() == Some(&1);
    heads.queries <= MAX_QUERIES
        && heads.dropout.is_none()
        && heads.q.dtype != DType::F64
        && [heads.head_dim, heads.value_dim].iter().all(|len| (1..=THREADS).contains(len))
        && [&heads.q, &heads.k, &heads.v].into_iter().all(lies_by_rows)
}

impl Renderer<'_> {
    pub(super) fn decode(&mut self, heads: &Heads, out: &View) {
        let Heads { queries, keys, head_dim, value_dim, .. } = *heads;
        let rows = heads.count() * queries;
        let parts = (keys / MIN_KEYS).min(ENOUGH_BLOCKS / rows).max(1);
        let partials = (parts > 1).then(|| self.scratch(DType::F32, &[rows, parts, value_dim + 2]));
        let result = |function: &mut Function| {
            let matrix = [heads.batch.len(), heads.batch.len() + 1].map(|axis| out.strides[axis]);
            let within =
                [("query", vec![(queries, matrix[0])]), ("value", vec![(value_dim, matrix[1])])];
            format!("({})[{}]", function.start(out, "head", &heads.batch), function.offset(within))
        };

        let mut function = Function::default();
        function.unravel("block", &[("head", heads.count()), ("query", queries), ("part", parts)]);
        heads.define_masks(&mut function);
        emit!(function, "const auto store = [&](u32 value, f32 sum, f32 most, f32 total) {{");
        match &partials {
            Some(partials) => {
                let all = function.pointer(partials);
                emit!(function, "f32* own = {all} + block * {};", value_dim + 2);
                emit!(function, "own[value] = sum;");
                emit!(
                    function,
                    "if (value == 0) own[{value_dim}] = most, own[{value_dim} + 1] = total;"
                );
            }
            None => emit!(function, "put({}, sum * share_of(total));", result(&mut function)),
        }
        emit!(function, "}};");
        let lanes = head_dim.max(value_dim).div_ceil(8).next_power_of_two().max(8);
        let [q, k, v] = heads.operands(&mut function);
        emit!(
            function,
            "attend_once<{lanes}, {head_dim}, {value_dim}>(masks, {q}[query], {k}, {v}, query, part, {parts}, store);"
        );
        self.launch(function, rows * parts * THREADS, THREADS);

        let Some(partials) = partials else { return };
        let mut function = Function::default();
        let count = function.spread_over(&[
            ("head", heads.count()),
            ("query", queries),
            ("value", value_dim),
        ]);
        let own =
            format!("{} + i / {value_dim} * {}", function.pointer(&partials), partials.strides[0]);
        emit!(
            function,
            "put({}, merge_parts<{value_dim}>({own}, {parts}, value));",
            result(&mut function)
        );
        self.launch(function, count, THREADS);
    }
}
