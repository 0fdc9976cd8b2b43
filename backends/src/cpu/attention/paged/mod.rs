//! Attention over a paged cache.
//!
//! A task has one head of keys, and some queries of one sequence. It widens their keys and values a
//! chunk at a time, and keeps a running softmax, so its memory does not grow with the context.
// Loops over indices unroll where those over iterators would not be inlined.
#![allow(clippy::needless_range_loop)]

mod few;
mod many;

use std::ops::Range;

use hetr_graph::DType;
use hetr_graph::program::{BadIndex, Call};

use super::softmax::Row;
use crate::cpu::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{
    CACHE_LINE, MAX_LANES, Single, Specialised, Vector, math, partial, prefetch,
};
use crate::problem::Paged;

/// The keys of a chunk.
const CHUNK: usize = 64;

pub fn paged(call: &Call, target: Target) -> Box<dyn Prepared> {
    let (problem, mut space) = (Paged::of(call), Space::default());
    let padded_dim = problem.head_dim.next_multiple_of(MAX_LANES);
    Box::new(Attention {
        queries: space.take::<f32>(many::MAX_QUERIES * padded_dim),
        sums: space.take::<f32>(many::MAX_QUERIES * padded_dim),
        scores: space.take::<f32>(many::MAX_QUERIES * CHUNK),
        chunk: space.take::<f32>(CHUNK * padded_dim),
        per_thread: space.bytes,
        routines: target.instructions.specialise(),
        padded_dim,
        problem,
    })
}

struct Attention {
    problem: Paged,
    routines: Routines,
    /// The head dimension, filled up to whole vectors.
    padded_dim: usize,
    queries: Part,
    sums: Part,
    scores: Part,
    chunk: Part,
    per_thread: usize,
}

struct Routines {
    few: unsafe fn(&Task),
    many: unsafe fn(&Task),
    /// How many queries the latter takes.
    width: usize,
}

impl Specialised for Routines {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self { few: few::attend::<S>, many: many::attend::<S>, width: many::VECTORS * S::LANES }
    }
}

/// Its `unsafe` methods have the contract of [`Prepared::run`], and take what the task has.
struct Task<'a> {
    kernel: &'a Attention,
    context: &'a Context<'a>,
    head: usize,
    /// They count each member of each token's group.
    queries: Range<usize>,
    scratch: *mut u8,
}

impl Task<'_> {
    /// One of the positions, sequences or pages.
    unsafe fn index(&self, operand: usize, at: usize) -> i64 {
        // SAFETY: the view was checked, and is dense.
        unsafe {
            (*self.context.address::<i32>(&self.kernel.problem.operands[operand]).add(at)).into()
        }
    }

    /// Where one of its queries is, and where its result goes.
    fn rows(&self, query: usize) -> [*mut f32; 2] {
        let Paged { heads, group, head_dim, ref operands, ref out, .. } = self.kernel.problem;
        let query = self.queries.start + query;
        let offset = ((query / group * heads + self.head) * group + query % group) * head_dim;
        [&operands[0], out].map(|view| self.context.address::<f32>(view).wrapping_add(offset))
    }

    /// Stores the log-sum-exp of one of its queries if that is wanted, and gives the factor that
    /// makes its weights sum to one.
    unsafe fn finish(&self, query: usize, row: Row) -> f32 {
        let Paged { heads, group, ref log_sum_exp, .. } = self.kernel.problem;
        let query = self.queries.start + query;
        if let Some(view) = log_sum_exp {
            let offset = (query / group * heads + self.head) * group + query % group;
            // SAFETY: the view was checked, is dense, and only this task has this query.
            unsafe { *self.context.address::<f32>(view).add(offset) = row.log_sum_exp() };
        }
        if row.sum == 0.0 { 0.0 } else { row.sum.recip() }
    }

    /// What hides those of some `keys` whose slots are not in the cache, unless that is all of them.
    #[inline(always)]
    unsafe fn bias(&self, keys: &Range<usize>) -> Option<[f32; CHUNK]> {
        let (mut bias, mut at, mut has_any) = ([f32::NEG_INFINITY; CHUNK], 0, false);
        while at < keys.len() {
            // SAFETY: the contract is the same.
            let (slot, left) = unsafe { self.slot(keys.start + at) };
            let run = left.min(keys.len() - at);
            let ends = [0, self.kernel.problem.slots as i64];
            let [first, end] = ends.map(|end| (end - slot).clamp(0, run as i64) as usize);
            bias[at + first..at + end].fill(0.0);
            (at, has_any) = (at + run, has_any || first < end);
        }
        has_any.then_some(bias)
    }

    /// The keys that one of its queries sees.
    unsafe fn seen(&self, query: usize) -> Range<usize> {
        let Paged { op, group, pages, .. } = self.kernel.problem;
        // SAFETY: the token exists.
        let end = unsafe { self.index(3, (self.queries.start + query) / group) } + 1;
        let within = |key: i64| key.clamp(0, (pages * op.page) as i64) as usize;
        within(op.window.map_or(0, |window| end - window as i64))..within(end)
    }

    /// The chunks that cover all of these.
    fn chunks(seen: &[Range<usize>]) -> impl Iterator<Item = Range<usize>> + use<> {
        let seen = seen.iter().filter(|seen| !seen.is_empty()).cloned();
        let all = seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default();
        all.clone().step_by(CHUNK).map(move |first| first..all.end.min(first + CHUNK))
    }

    /// Where in the cache a key of its sequence is, and how many follow it there, with itself.
    #[inline(always)]
    unsafe fn slot(&self, key: usize) -> (i64, usize) {
        let Paged { op, group, sequences, pages, .. } = self.kernel.problem;
        // SAFETY: the token exists, and the others are inside the table.
        let page = unsafe {
            match usize::try_from(self.index(4, self.queries.start / group)) {
                Ok(own) if own < sequences && key / op.page < pages => {
                    self.index(5, own * pages + key / op.page)
                }
                _ => 0,
            }
        };
        (page * op.page as i64 + (key % op.page) as i64 - op.start as i64, op.page - key % op.page)
    }

    /// Some of the keys or of the values, which are the operands 1 and 2, as padded rows of f32.
    /// Meanwhile it fetches the same rows of the other, or the keys that follow.
    #[inline(always)]
    unsafe fn widen<S: Single>(&self, operand: usize, keys: Range<usize>) -> Matrix<f32> {
        let Attention {
            problem: Paged { head_dim, slots, ref operands, .. },
            padded_dim,
            chunk,
            ..
        } = *self.kernel;
        let (to, dtype) =
            (Matrix::row_major(chunk.within(self.scratch), padded_dim), operands[1].dtype);
        let bytes = head_dim * dtype.size();
        let [from, other] = [operand, 3 - operand].map(|at| {
            self.context.address::<u8>(&operands[at]).wrapping_add(self.head * slots * bytes)
        });
        let (mut slot, mut next, mut left) = (0, 0, 0);
        for (row, key) in keys.enumerate() {
            // SAFETY: a slot is used only if the cache has it, and the chunk has room for the row.
            unsafe {
                if left == 0 {
                    (slot, left) = self.slot(key);
                    next = if operand == 1 { slot } else { self.slot(key + CHUNK).0 };
                }
                for line in (0..bytes).step_by(CACHE_LINE) {
                    prefetch(
                        other.wrapping_add((next as usize).wrapping_mul(bytes).wrapping_add(line)),
                    );
                }
                let len = if (0..slots as i64).contains(&slot) { head_dim } else { 0 };
                let from = from.wrapping_add((slot as usize).wrapping_mul(bytes));
                for at in (0..padded_dim).step_by(S::LANES) {
                    let halves = from.cast::<u16>().wrapping_add(at);
                    let elements = match (len.saturating_sub(at).min(S::LANES), dtype) {
                        (0, _) => S::zero(),
                        (lanes, DType::F16) => partial::load(halves, lanes, S::load_f16),
                        (lanes, DType::BF16) => partial::load(halves, lanes, S::load_bf16),
                        (lanes, _) => S::load(from.cast::<f32>().add(at), lanes),
                    };
                    elements.store(to.at(row, at), S::LANES);
                }
            }
            (slot, next, left) = (slot + 1, next + 1, left - 1);
        }
        to
    }

    /// The scores that these products give.
    #[inline(always)]
    fn scores<S: Single>(&self, products: S) -> S {
        let op = &self.kernel.problem.op;
        match op.cap {
            Some(cap) => math::tanh(products.mul(S::splat((op.scale.0 / cap.0) as f32)))
                .mul(S::splat(cap.0 as f32)),
            None => products.mul(S::splat(op.scale.0 as f32)),
        }
    }
}

/// `scores` where the key is from `first` on and before `end`, and elsewhere minus infinity.
#[inline(always)]
fn masked<S: Single>(scores: S, key: S, [first, end]: [S; 2]) -> S {
    let hidden = S::splat(f32::NEG_INFINITY);
    key.if_less(first, hidden, key.if_less(end, scores, hidden))
}

/// The bounds of `seen`, counted from the start of `chunk`.
#[inline(always)]
fn bounds(seen: &Range<usize>, chunk: &Range<usize>) -> [f32; 2] {
    [seen.start, seen.end].map(|key| (key.clamp(chunk.start, chunk.end) - chunk.start) as f32)
}

impl Prepared for Attention {
    fn scratch(&self) -> Scratch {
        let blocks = self.problem.tokens * self.problem.group;
        Scratch { shared: blocks * size_of::<[usize; 2]>(), per_thread: self.per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let Paged { tokens, heads, group, head_dim, ref operands, .. } = self.problem;
        if tokens * heads * group * head_dim == 0 {
            return Ok(());
        }
        // SAFETY: the views were checked and are dense, and the scratch has a block for each query.
        let (positions, sequences, blocks) = unsafe {
            let [positions, sequences] = [3, 4].map(|at| {
                std::slice::from_raw_parts(context.address::<i32>(&operands[at]), tokens)
            });
            let blocks = context.shared_scratch::<[usize; 2]>(0);
            (positions, sequences, std::slice::from_raw_parts_mut(blocks, tokens * group))
        };
        let (mut count, mut start) = (0, 0);
        for run in sequences.chunk_by(i32::eq) {
            let end = start + run.len() * group;
            let is_long = end - start > self.routines.width / 4;
            let each = if is_long { self.routines.width } else { few::MAX_QUERIES };
            for first in (start..end).step_by(each) {
                blocks[count] = [first, end.min(first + each)];
                count += 1;
            }
            start = end;
        }
        let keys: usize = positions.iter().map(|&position| position.max(0) as usize + 8).sum();
        let cycles = keys.saturating_mul(heads * group * head_dim / 2);
        context.share(heads * count, cycles, |scratch, tasks| {
            for task in tasks {
                let ([first, end], head) = (blocks[task % count], task / count);
                let is_few = end - first <= few::MAX_QUERIES;
                let attend = if is_few { self.routines.few } else { self.routines.many };
                // SAFETY: the contract is the same, and only this task writes these results.
                unsafe {
                    attend(&Task { kernel: self, context, head, queries: first..end, scratch })
                };
            }
        });
        Ok(())
    }
}
