//! Attention by tiles of heads and queries. Only one tile's scores are ever held, and under a
//! causal mask a tile ends at the last key that it sees. The matmuls are cuBLAS's.

use hetr_graph::Scalar;
use hetr_graph::program::{Call, Instr, View};

use super::function::{Function, emit};
use super::matmul::Stack;
use super::scalar::literal;
use super::{Renderer, THREADS};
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
        let tiles = cut(heads.batch.iter().product(), together).flat_map(|heads| {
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
}

impl Renderer {
    pub(super) fn attention(&mut self, call: &Call) {
        let (heads, out) = (&Heads::of(call), &call.output().view);
        let [_, _, v_shape, out_shape] = heads.shapes();
        if v_shape.contains(&0) || out_shape.contains(&0) {
            return self.clear(&out_shape, out);
        }
        let (tiles, operands) = (Tile::all(heads), self.queries_and_keys(heads));
        let (v, scratch) = (self.stack(&heads.v, &v_shape), self.room_for_scores(heads, &tiles));
        let (out, copy) = self.target(out, &out_shape);
        for tile in tiles {
            let weights = self.weights(heads, &operands, tile, &scratch);
            self.gemm([&weights, &tile.by_key(&v)], &tile.by_query(&out), 1.0, false);
        }
        copy.iter().for_each(|copy| self.fused(copy));
    }

    pub(super) fn attention_grad(&mut self, call: &Call) {
        let (heads, out_grad, grads) = (&Heads::of(call), &call.inputs[3].view, results::<3>(call));
        let shapes = heads.shapes();
        let wanted = (0..3).filter(|&which| !shapes[which].contains(&0));
        let wanted: Vec<_> = wanted.filter_map(|at| Some((at, grads[at].as_ref()?))).collect();
        if shapes[2].contains(&0) || shapes[3].contains(&0) {
            return wanted.iter().for_each(|&(which, view)| self.clear(&shapes[which], view));
        }
        let (tiles, operands) = (Tile::all(heads), self.queries_and_keys(heads));
        let (v, out_grad) = (self.stack(&heads.v, &shapes[2]), self.stack(out_grad, &shapes[3]));
        let scratch = [(); 2].map(|()| self.room_for_scores(heads, &tiles));
        let mut stacks = [None, None, None];
        let mut copies = Vec::new();
        for (which, view) in wanted {
            let (stack, copy) = self.target(view, &shapes[which]);
            copies.extend(copy);
            stacks[which] = Some(stack);
        }
        // A key's gradient is a sum over tiles, unless one tile has all the queries and keys.
        let sums = tiles[0].queries[1] < heads.queries || tiles[0].keys < heads.keys;
        for stack in stacks[1..].iter().flatten().filter(|_| sums) {
            self.clear(&stack.shape, &stack.view);
        }

        let [q_grad, k_grad, v_grad] = &stacks;
        for tile in tiles {
            let weights = self.weights(heads, &operands, tile, &scratch[0]);
            let (out_grad, slopes) = (tile.by_query(&out_grad), tile.scores(&scratch[1]));
            if let Some(grad) = v_grad {
                self.gemm([&weights.transposed(), &out_grad], &tile.by_key(grad), 1.0, sums);
            }
            let Some([q, k]) = operands.as_ref().filter(|_| q_grad.is_some() || k_grad.is_some())
            else {
                continue;
            };
            self.gemm([&out_grad, &tile.by_key(&v).transposed()], &slopes, 1.0, false);
            let mut function = Function::default();
            let pointers =
                [&weights, &slopes].map(|stack| function.pointer(&stack.view)).join(", ");
            let sizes = [tile.rows(), tile.keys].map(|size| function.number(size)).join(", ");
            emit!(function, "attention_slopes({pointers}, {sizes});");
            self.launch(function, 32 * tile.rows(), THREADS);
            if let Some(grad) = q_grad {
                self.gemm([&slopes, &tile.by_key(k)], &tile.by_query(grad), heads.scale, false);
            }
            if let Some(grad) = k_grad {
                let (slopes, q) = (slopes.transposed(), tile.by_query(q));
                self.gemm([&slopes, &q], &tile.by_key(grad), heads.scale, sums);
            }
        }
        copies.iter().for_each(|copy| self.fused(copy));
    }

    fn clear(&mut self, shape: &[usize], view: &View) {
        self.write(shape, Instr::Constant(Scalar::Int(0)), view);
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

    fn weights(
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
                self.gemm([&q, &k], &scores, heads.scale, false);
            }
            None => self.clear(&scores.shape, &scores.view),
        }
        let mut function = Function::default();
        let seen = if heads.causal { tile.queries[0] + 1 } else { tile.keys };
        let pointer = function.pointer(scratch);
        let sizes =
            [tile.rows(), tile.queries[1], tile.keys, seen].map(|size| function.number(size));
        let lowest = literal(scratch.dtype, Scalar::Float(f64::NEG_INFINITY));
        emit!(function, "attention_weights({pointer}, {}, {lowest});", sizes.join(", "));
        self.launch(function, 32 * tile.rows(), THREADS);
        scores
    }
}
