//! Attention in f32 or f64, by tiles of heads and queries. Only one tile's scores are ever held, and
//! under a causal mask a tile ends at the last key that it sees. The matmuls are cuBLAS's.

use hetr_graph::program::{Call, Epilogue, View};

use crate::cuda::render::function::{Function, emit};
use crate::cuda::render::matmul::Stack;
use crate::cuda::render::{Renderer, THREADS};
use crate::problem::{Heads, results};

/// The queries of a tile, and the scores that its heads may have together. Unit tests use small
/// tiles, so that small cases have several.
const TILE_QUERIES: usize = if cfg!(test) { 32 } else { 256 };
const TILE_SCORES: usize = if cfg!(test) { 4096 } else { 1 << 25 };

/// The first position and the length of a tile's heads and queries, and the number of its keys.
#[derive(Clone, Copy)]
struct Tile {
    heads: [usize; 2],
    queries: [usize; 2],
    keys: usize,
}

impl Tile {
    fn all(heads: &Heads) -> Vec<Self> {
        let Heads { queries, keys, causal, .. } = *heads;
        let cut = |len: usize, step: usize| {
            (0..len).step_by(step).map(move |at| [at, step.min(len - at)])
        };
        let together = (TILE_SCORES / (queries.min(TILE_QUERIES) * keys)).max(1);
        let tiles = cut(heads.count(), together).flat_map(|heads| {
            cut(queries, TILE_QUERIES).map(move |queries @ [first, count]| Self {
                heads,
                queries,
                keys: if causal { keys.min(first + count) } else { keys },
            })
        });
        tiles.collect()
    }

    fn rows(self) -> usize {
        self.heads[1] * self.queries[1]
    }

    /// Its part of matrices that have a row per query.
    fn by_query(self, stack: &Stack) -> Stack {
        stack.part(0, self.heads[0], self.heads[1]).part(1, self.queries[0], self.queries[1])
    }

    /// Its part of matrices that have a row per key.
    fn by_key(self, stack: &Stack) -> Stack {
        stack.part(0, self.heads[0], self.heads[1]).part(1, 0, self.keys)
    }

    fn scores(self, scratch: &View) -> Stack {
        let strides = vec![self.queries[1] * self.keys, self.keys, 1];
        let shape = [self.heads[1], self.queries[1], self.keys];
        Stack { view: View { strides, ..scratch.clone() }, shape }
    }

    /// A function whose warps each have one `query` of one `head`, and its row of each of `scores`,
    /// called `row0` and so on. They are as long as the number that is returned.
    fn by_warps(self, heads: &Heads, scores: &[&Stack]) -> (Function, String) {
        let mut function = Function::default();
        let Self { heads: [first_head, _], queries: [first_query, count], keys } = self;
        let [rows, first_head, first_query, count, keys] =
            [self.rows(), first_head, first_query, count, keys].map(|size| function.number(size));
        emit!(function, "const u64 row = THREAD / 32;");
        emit!(function, "if (row >= {rows}) return;");
        emit!(
            function,
            "const Index head = {first_head} + row / {count}, query = {first_query} + row % {count};"
        );
        for (at, Stack { view, .. }) in scores.iter().enumerate() {
            emit!(function, "{}* row{at} = {} + row * {keys};", view.dtype, function.pointer(view));
        }
        heads.define_masks(&mut function);
        (function, keys)
    }
}

impl Renderer<'_> {
    pub(super) fn by_tiles(&mut self, call: &Call) {
        let (heads, [out, log_sum_exp]) = (&Heads::of(call), results(call));
        let [_, _, v_shape, out_shape] = heads.shapes();
        let (tiles, operands) = (Tile::all(heads), self.queries_and_keys(heads));
        let scratch = self.room_for_scores(heads, &tiles);
        let out = out.filter(|_| heads.value_dim > 0);
        let mixed =
            out.as_ref().map(|out| (self.stack(&heads.v, &v_shape), self.target(out, &out_shape)));
        for tile in tiles {
            let scores = self.scores(heads, &operands, tile, &scratch);
            let (mut function, keys) = tile.by_warps(heads, &[&scores]);
            emit!(
                function,
                "const auto total = attention_weights<true>(masks, row0, query, {keys});"
            );
            if let Some(view) = &log_sum_exp {
                let rows = heads.rows(&mut function, Some(view), heads.queries, view.dtype);
                emit!(function, "if (threadIdx.x % 32 == 0) *{rows}[query] = total;");
            }
            self.launch(function, 32 * tile.rows(), THREADS);
            if let Some((v, (out, _))) = &mixed {
                self.gemm(
                    [&scores, &tile.by_key(v)],
                    &tile.by_query(out),
                    1.0,
                    &Epilogue::default(),
                );
            }
        }
        if let (Some((_, (_, Some(twin)))), Some(out)) = (mixed, out) {
            self.copy(&out_shape, &twin, &out);
        }
    }

    pub(super) fn gradient_by_tiles(&mut self, call: &Call) {
        let (heads, out_grad, grads) = (&Heads::of(call), &call.inputs[3].view, results::<3>(call));
        let (shapes, plain) = (heads.shapes(), Epilogue::default());
        let (tiles, operands) = (Tile::all(heads), self.queries_and_keys(heads));
        let (v, out_grad) = (self.stack(&heads.v, &shapes[2]), self.stack(out_grad, &shapes[3]));
        let scratch = [(); 2].map(|()| self.room_for_scores(heads, &tiles));
        let mut copies = Vec::new();
        let stacks = [0, 1, 2].map(|which| {
            let view = grads[which].as_ref().filter(|_| !shapes[which].contains(&0))?;
            let (stack, twin) = self.target(view, &shapes[which]);
            copies.extend(twin.map(|twin| (&shapes[which], twin, view)));
            Some(stack)
        });
        // A key's gradient is a sum over tiles, unless one tile has all the queries and keys.
        let sums = tiles[0].queries[1] < heads.queries || tiles[0].keys < heads.keys;
        for stack in stacks[1..].iter().flatten().filter(|_| sums) {
            self.clear(&stack.shape, &stack.view);
        }

        let [q_grad, k_grad, v_grad] = &stacks;
        for tile in tiles {
            let weights = self.scores(heads, &operands, tile, &scratch[0]);
            let (out_grad, slopes) = (tile.by_query(&out_grad), tile.scores(&scratch[1]));
            self.gemm([&out_grad, &tile.by_key(&v).transposed()], &slopes, 1.0, &plain);
            let (mut function, keys) = tile.by_warps(heads, &[&weights, &slopes]);
            let own = format!("attention_weights<false>(masks, row0, query, {keys})");
            if let Some([out, all]) = &heads.totals {
                let views = [out, &call.inputs[3].view];
                let mut row = |view: &View| {
                    heads.rows(&mut function, Some(view), heads.queries, view.dtype) + "[query]"
                };
                let [out, grad] = views
                    .map(|view| format!("{}, {}", row(view), view.strides[heads.batch.len() + 1]));
                let mean = format!(
                    "attention_block(row0, {keys}, {own}, *{}, {out}, {grad}, {})",
                    row(all),
                    heads.value_dim
                );
                emit!(function, "attention_slopes(masks, row0, row1, query, {keys}, {mean});");
            } else {
                emit!(function, "{own};");
                emit!(function, "attention_slopes(masks, row0, row1, query, {keys});");
            }
            self.launch(function, 32 * tile.rows(), THREADS);

            let mut add = |factors: &Stack, rows: &Stack, grad: &Stack, scale| {
                let grad = tile.by_key(grad);
                let epilogue = if sums { grad.as_residual() } else { Epilogue::default() };
                self.gemm([&factors.transposed(), rows], &grad, scale, &epilogue);
            };
            v_grad.iter().for_each(|grad| add(&weights, &out_grad, grad, 1.0));
            let Some([q, k]) = &operands else { continue };
            k_grad.iter().for_each(|grad| add(&slopes, &tile.by_query(q), grad, heads.scale));
            if let Some(grad) = q_grad {
                self.gemm([&slopes, &tile.by_key(k)], &tile.by_query(grad), heads.scale, &plain);
            }
        }
        copies.iter().for_each(|(shape, twin, view)| self.copy(shape, twin, view));
    }

    /// `None` if they have no head dimension, and so all scores are zero.
    fn queries_and_keys(&mut self, heads: &Heads) -> Option<[Stack; 2]> {
        let [q_shape, k_shape, ..] = heads.shapes();
        (heads.head_dim > 0)
            .then(|| [self.stack(&heads.q, &q_shape), self.stack(&heads.k, &k_shape)])
    }

    fn room_for_scores(&mut self, heads: &Heads, tiles: &[Tile]) -> View {
        let most = tiles.iter().map(|tile| tile.rows() * tile.keys).max();
        self.scratch(heads.q.dtype, &[most.unwrap_or(0)])
    }

    fn scores(
        &mut self,
        heads: &Heads,
        operands: &Option<[Stack; 2]>,
        tile: Tile,
        scratch: &View,
    ) -> Stack {
        let scores = tile.scores(scratch);
        match operands {
            Some([q, k]) => {
                let (q, k) = (tile.by_query(q), tile.by_key(k).transposed());
                self.gemm([&q, &k], &scores, heads.scale, &Epilogue::default());
            }
            None => self.clear(&scores.shape, &scores.view),
        }
        scores
    }
}
