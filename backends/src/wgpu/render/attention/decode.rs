//! Attention with workgroups for each query, as in decoding. Only the keys that it sees are read.

use hetr_graph::op::Real;
use hetr_graph::program::{Call, Epilogue, View};
use hetr_graph::{DType, Reduction};

use super::number;
use crate::codegen::THREADS;
use crate::problem::{Heads, Paged};
use crate::wgpu::render::Renderer;
use crate::wgpu::render::shader::{Shader, emit, groups};

const MAX_QUERIES: usize = 4;
/// A workgroup has about so many of the keys that there is room for, until there are enough of them.
const KEYS: [usize; 2] = if cfg!(test) { [32, 256] } else { [128, 4096] };
const ENOUGH_GROUPS: usize = 256;
/// A thread has four elements.
const MAX_DIM: usize = 4 * THREADS;

pub fn suits(heads: &Heads) -> bool {
    heads.queries <= MAX_QUERIES
        && heads.dropout.is_none()
        && [heads.head_dim, heads.value_dim].iter().all(|len| (1..=MAX_DIM).contains(len))
}

/// What each of the `queries` of each of `batch` meets, and where its results go.
struct Rows<'a> {
    batch: &'a [usize],
    queries: usize,
    keys: usize,
    head_dim: usize,
    value_dim: usize,
    results: [Option<View>; 2],
}

impl Rows<'_> {
    fn define_results(&self, shader: &mut Shader) {
        let Self { batch, queries, value_dim, results: [out, log_sum_exp], .. } = self;
        out.iter().for_each(|out| {
            shader.writer(out, batch, [*queries, *value_dim], &Epilogue::default(), 4)
        });
        emit!(
            shader,
            "fn finish(query: u32, column: u32, sums: vec4<f32>, most: f32, total: f32) {{"
        );
        out.iter()
            .for_each(|_| emit!(shader, "put(batch, query, column, sums * share_of(total));"));
        if let Some(view) = log_sum_exp {
            emit!(shader, "if column > 0u {{ return; }}");
            shader.store(
                view,
                &[("batch", batch.to_vec()), ("query", vec![*queries])],
                "most + log_f32(total)",
            );
        }
        emit!(shader, "}}");
    }
}

impl Renderer {
    pub(super) fn decode(&mut self, heads: &Heads, results: [Option<View>; 2]) {
        let (&Heads { ref batch, queries, keys, head_dim, value_dim, .. }, mut shader) =
            (heads, self.shader());
        heads.declare_masks(&mut shader);
        shader.function("slot_of(query: u32, key: u32) -> u32", "key");
        shader.function("cache_of(head: u32) -> u32", "head");
        shader.reader("queries", &heads.q, batch, [queries, head_dim]);
        shader.reader("keys", &heads.k, batch, [keys, head_dim]);
        shader.reader("values", &heads.v, batch, [keys, value_dim]);
        self.attend_by_rows(shader, &Rows { batch, queries, keys, head_dim, value_dim, results });
    }

    /// The queries of a prompt share keys only through the cache.
    pub(in crate::wgpu::render) fn paged_attention(&mut self, call: &Call) {
        let paged @ Paged { op, tokens, heads, group, head_dim, slots, sequences, pages, .. } =
            Paged::of(call);
        if [tokens, heads, group, head_dim, slots, pages].contains(&0) {
            paged
                .log_sum_exp
                .iter()
                .for_each(|view| self.fill(&[tokens, heads, group], f64::NEG_INFINITY, view));
            return self.fill(&call.output().shape, 0.0, &paged.out);
        } else if head_dim > MAX_DIM {
            self.lack = Some(format!("attention over pages for heads longer than {MAX_DIM}"));
            return;
        }
        let [q, keys, values, positions, numbers, table] = &paged.operands;
        let (mut shader, batch, context) = (self.shader(), [tokens, heads], pages * op.page);
        let token = [("token", vec![tokens])];
        shader.constants([("QUERIES", group), ("KEYS", context), ("PAGE", op.page)]);
        emit!(shader, "fn seen(query: u32) -> vec2<u32> {{");
        emit!(shader, "let token = batch / {heads}u;");
        emit!(shader, "let end = i32_to_i64({}) + 1li;", shader.load(positions, &token));
        emit!(
            shader,
            "return vec2<u32>(clamp(vec2(end - {}li, end), vec2(0li), vec2(i64(KEYS))));",
            op.window.unwrap_or(1 << 32)
        );
        emit!(shader, "}}");
        emit!(shader, "fn slot_of(query: u32, key: u32) -> u32 {{");
        emit!(shader, "let token = batch / {heads}u;");
        emit!(shader, "let wanted = bitcast<u32>({});", shader.load(numbers, &token));
        if sequences > 0 {
            emit!(shader, "let sequence = min(wanted, {}u);", sequences - 1);
            emit!(shader, "let page = key / PAGE;");
            let page = shader.load(table, &groups(&[("sequence", sequences), ("page", pages)]));
            emit!(shader, "let own = select(0, {page}, wanted == sequence);");
        } else {
            emit!(shader, "let own = 0;");
        }
        emit!(
            shader,
            "let slot = bitcast<u64>(i64(own) * i64(PAGE) + i64(key % PAGE) - {}li);",
            op.start
        );
        emit!(shader, "return select(NO_SLOT, halved(slot).x, slot < {slots}lu);");
        emit!(shader, "}}");
        let score = format!("product * {}", number(op.scale.0));
        let capped = |score, Real(cap)| format!("{0} * tanh_f32({score} / {0})", number(cap));
        shader.function(
            "score(query: u32, key: u32, product: f32) -> f32",
            format!("exact({})", op.cap.into_iter().fold(score, capped)),
        );
        shader.function("cache_of(own: u32) -> u32", format!("own % {heads}u"));
        shader.reader("queries", q, &batch, [group, head_dim]);
        shader.reader("keys", keys, &[heads], [slots, head_dim]);
        shader.reader("values", values, &[heads], [slots, head_dim]);
        let results = [Some(paged.out), paged.log_sum_exp];
        self.attend_by_rows(
            shader,
            &Rows {
                batch: &batch,
                queries: group,
                keys: context,
                head_dim,
                value_dim: head_dim,
                results,
            },
        );
    }

    fn attend_by_rows(&mut self, mut shader: Shader, rows: &Rows) {
        let count = rows.batch.iter().product::<usize>() * rows.queries;
        let parts =
            (rows.keys / KEYS[0]).min(ENOUGH_GROUPS / count).max(rows.keys.div_ceil(KEYS[1]));
        let lanes = rows.head_dim.max(rows.value_dim).div_ceil(4).next_power_of_two();
        let teams = [THREADS / lanes, lanes];
        shader.constants([("LANES", lanes), ("PARTS", parts)]);
        shader.combiner("sum_of_lanes", Reduction::Sum, None, [lanes, 1]);
        shader.combiner("sum_of_teams", Reduction::Sum, None, teams);
        shader.combiner("max_of_teams", Reduction::Max, Some(DType::F32), teams);
        shader.combiner("total_of_teams", Reduction::Sum, Some(DType::F32), teams);
        if parts == 1 {
            rows.define_results(&mut shader);
            return self.dispatch(shader, "attend_once", count);
        }

        let sides = [parts, 4 * lanes + 4];
        let partials = self.room.take(DType::F32, &[count, sides[0], sides[1]]);
        shader.writer(&partials, &[count], sides, &Epilogue::default(), 4);
        emit!(
            shader,
            "fn finish(query: u32, column: u32, sums: vec4<f32>, most: f32, total: f32) {{"
        );
        emit!(shader, "put(group / PARTS, part, column, sums);");
        emit!(
            shader,
            "if column == 0u {{ put(group / PARTS, part, 4u * LANES, vec4(most, total, 0.0, 0.0)); }}"
        );
        emit!(shader, "}}");
        self.dispatch(shader, "attend_once", count * parts);

        let mut shader = self.shader();
        shader.constants([
            ("LANES", lanes),
            ("PARTS", parts),
            ("COUNT", count),
            ("QUERIES", rows.queries),
        ]);
        shader.reader("partials", &partials, &[count], sides);
        rows.define_results(&mut shader);
        self.dispatch(shader, "merge_parts", (count * lanes).div_ceil(THREADS));
    }
}
