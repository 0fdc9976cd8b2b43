//! Attention of a few queries, as in decoding. Several blocks share the keys of each, so that there
//! are enough of them to keep the memory busy, and only the keys that it sees are read.

use hetr_graph::op::Real;
use hetr_graph::program::{Call, Instr, View};
use hetr_graph::{DType, Scalar};

use crate::cuda::render::function::{Function, emit};
use crate::cuda::render::scalar::literal;
use crate::cuda::render::{Renderer, THREADS};
use crate::problem::{Heads, Paged};

const MAX_QUERIES: usize = 4;
/// A block has at least this many of the keys that there is room for.
const MIN_KEYS: usize = if cfg!(test) { 32 } else { 64 };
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
        let result = |function: &mut Function| {
            let matrix = [heads.batch.len(), heads.batch.len() + 1].map(|axis| out.strides[axis]);
            let within =
                [("query", vec![(queries, matrix[0])]), ("value", vec![(value_dim, matrix[1])])];
            format!("({})[{}]", function.start(out, "head", &heads.batch), function.offset(within))
        };
        let rows = [("head", heads.count()), ("query", queries)];
        self.attend_by_rows(&rows, [keys, head_dim, value_dim], (result, None), |function| {
            heads.define_masks(function);
            emit!(function, "const u32 first = 0, seen = seen_by(masks, query);");
            emit!(function, "const auto score = [&](f32 dot, u32 key) {{ return biased(masks, dot * masks.scale, query, key); }};");
            let [q, k, v] = heads.operands(function);
            format!("{q}[query], {k}, {v}")
        });
    }

    /// Each query has blocks of its own, so those of a prompt share keys only through the L2 cache.
    pub(in crate::cuda::render) fn paged_attention(&mut self, call: &Call) {
        let Paged {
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
        } = Paged::of(call);
        if [tokens, heads, group, head_dim, slots].contains(&0) {
            let nothing = Instr::Constant(Scalar::Float(f64::NEG_INFINITY));
            log_sum_exp
                .iter()
                .for_each(|view| self.write(&[tokens, heads, group], nothing.clone(), view));
            return self.clear(&call.output().shape, &out);
        }
        let (rows, context) =
            ([("token", tokens), ("head", heads), ("member", group)], pages * op.page);
        let query = format!("(((u64)token * {heads} + head) * {group} + member) * {head_dim}");
        let result =
            |function: &mut Function| format!("{}[{query} + value]", function.pointer(&out));
        self.attend_by_rows(&rows, [context, head_dim, head_dim], (result, log_sum_exp), |function| {
            let [q, keys, values, positions, numbers, table] =
                operands.each_ref().map(|view| function.pointer(view));
            emit!(function, "const i64 end = (i64){positions}[token] + 1;");
            emit!(function, "const u32 seen = larger<i64>(smaller<i64>(end, {context}), 0);");
            emit!(
                function,
                "const u32 first = larger<i64>(end - {}, 0);",
                op.window.unwrap_or(1 << 31)
            );
            emit!(function, "const u64 sequence = {numbers}[token];");
            emit!(
                function,
                "const i32* own = sequence < {sequences} ? {table} + sequence * {pages} : nullptr;"
            );
            let number = |Real(x)| literal(DType::F32, Scalar::Float(x));
            let score = format!("dot * {}", number(op.scale));
            let score = op
                .cap
                .map(number)
                .into_iter()
                .fold(score, |score, cap| format!("{cap} * tanhf({score} / {cap})"));
            emit!(function, "const auto score = [](f32 dot, u32) {{ return {score}; }};");
            let [keys, values] = [keys, values].map(|cache| {
                let (dtype, start) =
                    (operands[1].dtype, format!("{cache} + (u64)head * {}", slots * head_dim));
                format!("PagedRows<{dtype}>{{{{{start}, {head_dim}}}, own, {}, {}, {slots}}}", op.page, op.start)
            });
            format!("{q} + {query}, {keys}, {values}")
        });
    }

    /// For each position of `rows`, `operands` defines the `first` key, how many are `seen` and their
    /// `score`, and gives the query, keys and values. `result` is where a `value` of it goes, and any
    /// `log_sum_exp` has an element for each position.
    fn attend_by_rows(
        &mut self,
        rows: &[(&str, usize)],
        [keys, head_dim, value_dim]: [usize; 3],
        (result, log_sum_exp): (impl Fn(&mut Function) -> String, Option<View>),
        operands: impl Fn(&mut Function) -> String,
    ) {
        let count: usize = rows.iter().map(|(_, len)| len).product();
        let parts = (keys / MIN_KEYS).min(ENOUGH_BLOCKS / count).max(1);
        let partials =
            (parts > 1).then(|| self.scratch(DType::F32, &[count, parts, value_dim + 2]));

        let mut function = Function::default();
        function.unravel("block", &[rows, &[("part", parts)]].concat());
        let operands = operands(&mut function);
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
            None => {
                emit!(function, "put({}, sum * share_of(total));", result(&mut function));
                if let Some(all) = log_sum_exp.as_ref().map(|view| function.pointer(view)) {
                    emit!(function, "if (value == 0) {all}[block] = most + logarithm(total);");
                }
            }
        }
        emit!(function, "}};");
        let lanes = head_dim.max(value_dim).div_ceil(8).next_power_of_two().clamp(8, 32);
        emit!(
            function,
            "attend_once<{lanes}, {head_dim}, {value_dim}>({operands}, first, seen, part, {parts}, score, store);"
        );
        self.launch(function, count * parts * THREADS, THREADS);

        let Some(partials) = partials else { return };
        let mut function = Function::default();
        let count = function.spread_over(&[rows, &[("value", value_dim)]].concat());
        let own =
            format!("{} + i / {value_dim} * {}", function.pointer(&partials), partials.strides[0]);
        let sum = log_sum_exp.map_or("nullptr".into(), |view| {
            format!("{} + i / {value_dim}", function.pointer(&view))
        });
        emit!(
            function,
            "put({}, merge_parts<{value_dim}>({own}, {parts}, value, {sum}));",
            result(&mut function)
        );
        self.launch(function, count, THREADS);
    }
}
