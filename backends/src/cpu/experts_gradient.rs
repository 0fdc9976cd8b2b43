//! The gradients of a mixture of experts, one expert and one batch of its tokens at a time.
//!
//! Threads share a batch by columns: first of the hidden units, which are computed again, and then of
//! the tokens' gradients. Each sum thus has one order whatever the number of threads.
#![allow(unsafe_code)]

use std::f32::consts::FRAC_1_SQRT_2;
use std::slice::from_raw_parts;

use hetr_graph::op::Activation;
use hetr_graph::program::{BadIndex, Call, View};
use hetr_graph::{GELU_CUBIC, GELU_LINEAR, Op};

use super::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use super::matmul::{Ahead, Micro, Size};
use super::matrix::Matrix;
use super::simd::{Single, Specialised, Vector, inlined, math};
use crate::problem::{Mixture, results, views};

/// The most tokens of a batch, and the columns of a task, which are whole panels and vectors.
const BATCH: usize = 512;
const COLUMNS: usize = 192;
/// The most terms that one pass adds to a sum, so that its panels stay in cache.
const DEPTH: usize = 512;
/// The density of the standard normal distribution at zero.
const NORMAL_PEAK: f32 = 0.398_942_3;

pub fn prepare(call: &Call, target: Target) -> Box<dyn Prepared> {
    let Op::ExpertsGrad(op) = &call.op else { unreachable!("{} has no experts", call.op) };
    let sizes @ Mixture { width, hidden, .. } = Mixture::of(call);
    let (mut shared, mut own) = (Space::default(), Space::default());
    let micro: Micro<f32> = target.instructions.specialise();
    Box::new(Gradient {
        rows: [(); 2].map(|()| shared.take::<f32>(BATCH * width)),
        slopes: [(); 2].map(|()| shared.take::<f32>(BATCH * stride(hidden))),
        share_terms: shared.take::<f32>(BATCH * hidden.div_ceil(COLUMNS)),
        panels: own.take::<f32>(micro.packed_len(DEPTH, COLUMNS)),
        block: own.take::<f32>(BATCH * COLUMNS),
        scratch: Scratch { shared: shared.bytes, per_thread: own.bytes },
        operands: views(call),
        grads: results(call),
        gate: target.instructions.specialise(),
        activation: op.forward.activation,
        start: op.forward.start,
        micro,
        sizes,
    })
}

/// Between rows of hidden units, with room for a last vector.
fn stride(hidden: usize) -> usize {
    hidden.next_multiple_of(super::simd::MAX_LANES)
}

struct Gradient {
    sizes: Mixture,
    activation: Activation,
    start: usize,
    operands: [View; 7],
    /// Those of `x`, the shares, gate, up and down.
    grads: [Option<View>; 5],
    micro: Micro<f32>,
    gate: Gate,
    scratch: Scratch,
    // Shared, with a row for each token of a batch.
    /// Of `x`, and of the result's gradient.
    rows: [Part; 2],
    /// The results of gate and up, and then their gradients.
    slopes: [Part; 2],
    /// What each task adds to the gradient of the share.
    share_terms: Part,
    // Each thread's own.
    panels: Part,
    block: Part,
}

/// Its unsafe methods have the contract of [`Prepared::run`], and a `batch` holds positions among all
/// choices that name `expert`.
impl Gradient {
    /// A matrix for each of gate, up and down, as `[hidden, width]`.
    fn weights(&self, context: &Context, view: &View, which: usize, expert: usize) -> Matrix<f32> {
        let Mixture { width, hidden, .. } = self.sizes;
        let start = context.address::<f32>(view).wrapping_add(expert * hidden * width);
        if which == 2 {
            Matrix::row_major(start, hidden).transposed()
        } else {
            Matrix::row_major(start, width)
        }
    }

    fn shared(&self, context: &Context) -> [[Matrix<f32>; 2]; 2] {
        [(self.rows, self.sizes.width), (self.slopes, stride(self.sizes.hidden))].map(
            |(parts, stride)| {
                parts.map(|part| Matrix::row_major(part.within(context.shared_scratch(0)), stride))
            },
        )
    }

    /// `out = lhs * rhs`, or with `adds` `out += lhs * rhs`, for matrices of this size.
    unsafe fn multiply(
        &self,
        [out, lhs, rhs]: [Matrix<f32>; 3],
        Size { m, n, k }: Size,
        adds: bool,
        scratch: *mut u8,
    ) {
        for column in (0..n).step_by(COLUMNS) {
            for first in (0..k).step_by(DEPTH) {
                let size @ Size { n, k, .. } =
                    Size { m, n: COLUMNS.min(n - column), k: DEPTH.min(k - first) };
                // SAFETY: the parts are cut to the size, and the panels have room for any.
                unsafe {
                    let rhs =
                        self.micro.pack(self.panels.within(scratch), rhs.skip(first, column), k, n);
                    let (out, lhs) = (out.skip(0, column), lhs.skip(0, first));
                    self.micro.multiply(
                        out,
                        lhs,
                        rhs,
                        size,
                        adds || first > 0,
                        &mut Ahead::nothing(),
                    );
                }
            }
        }
    }

    /// All that concerns the hidden units of one task.
    unsafe fn hidden(
        &self,
        context: &Context,
        (expert, batch): (usize, &[usize]),
        task: usize,
        scratch: *mut u8,
    ) {
        let (Mixture { width, hidden, .. }, first, m) = (self.sizes, task * COLUMNS, batch.len());
        let (n, [[x, grad], slopes]) = (COLUMNS.min(hidden - first), self.shared(context));
        let [gates, ups] = slopes.map(|all| all.skip(0, first));
        let block = Matrix::row_major(self.block.within::<f32>(scratch), COLUMNS);
        let own = |view: &View, which| self.weights(context, view, which, expert).skip(first, 0);
        // SAFETY: the views were checked and are dense, and only this task has these hidden units.
        unsafe {
            for (which, (out, rows)) in
                [(gates, x), (ups, x), (block, grad)].into_iter().enumerate()
            {
                let weights = own(&self.operands[3 + which], which).transposed();
                self.multiply([out, rows, weights], Size { m, n, k: width }, false, scratch);
            }
            let terms = self.share_terms.within::<f32>(context.shared_scratch(0)).add(task * BATCH);
            for (row, &choice) in batch.iter().enumerate() {
                let share = *context.address::<f32>(&self.operands[2]).add(choice);
                *terms.add(row) = self.gate.0(
                    self.activation,
                    [gates, ups, block].map(|all| all.at(row, 0)),
                    n,
                    share,
                );
            }
            for (which, (slopes, rows)) in
                [(gates, x), (ups, x), (block, grad)].into_iter().enumerate()
            {
                let Some(sums) = self.grads[2 + which].as_ref().map(|view| own(view, which)) else {
                    continue;
                };
                let (matrices, size) = match which {
                    2 => {
                        ([sums.transposed(), rows.transposed(), slopes], Size { m: width, n, k: m })
                    }
                    _ => ([sums, slopes.transposed(), rows], Size { m: n, n: width, k: m }),
                };
                self.multiply(matrices, size, true, scratch);
            }
        }
    }

    /// Adds to the columns of one task in the gradient of `x`.
    unsafe fn inputs(
        &self,
        context: &Context,
        (expert, batch): (usize, &[usize]),
        task: usize,
        scratch: *mut u8,
    ) {
        let (Mixture { width, hidden, choices, .. }, first) = (self.sizes, task * COLUMNS);
        let (Some(view), [_, slopes]) = (&self.grads[0], self.shared(context)) else { return };
        let size = Size { m: batch.len(), n: COLUMNS.min(width - first), k: hidden };
        let block = Matrix::row_major(self.block.within::<f32>(scratch), COLUMNS);
        // SAFETY: the views were checked and are dense, and only this task has these columns.
        unsafe {
            for (which, slopes) in slopes.into_iter().enumerate() {
                let weights = self.weights(context, &self.operands[3 + which], which, expert);
                self.multiply([block, slopes, weights.skip(0, first)], size, which > 0, scratch);
            }
            for (row, choice) in batch.iter().enumerate() {
                let sums = context.address::<f32>(view).add(choice / choices * width + first);
                (0..size.n).for_each(|at| *sums.add(at) += *block.at(row, at));
            }
        }
    }

    unsafe fn batch(&self, context: &Context, own @ (_, batch): (usize, &[usize])) {
        let Mixture { width, hidden, choices, .. } = self.sizes;
        let (tasks, cycles) = (hidden.div_ceil(COLUMNS), batch.len() * width * hidden / 8);
        // SAFETY: the views were checked and are dense, and each task goes to one thread.
        unsafe {
            for (to, operand) in self.shared(context)[0].into_iter().zip([0, 6]) {
                for (row, choice) in batch.iter().enumerate() {
                    let from = context.address::<f32>(&self.operands[operand]);
                    to.at(row, 0).copy_from(from.add(choice / choices * width), width);
                }
            }
            context.share(tasks, cycles, |scratch, tasks| {
                tasks.for_each(|task| self.hidden(context, own, task, scratch))
            });
            context.share(width.div_ceil(COLUMNS), cycles / 3, |scratch, tasks| {
                tasks.for_each(|task| self.inputs(context, own, task, scratch))
            });
            let (Some(view), terms) =
                (&self.grads[1], self.share_terms.within::<f32>(context.shared_scratch(0)))
            else {
                return;
            };
            for (row, &choice) in batch.iter().enumerate() {
                *context.address::<f32>(view).add(choice) =
                    (0..tasks).map(|task| *terms.add(task * BATCH + row)).sum();
            }
        }
    }
}

impl Prepared for Gradient {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let Mixture { tokens, choices, experts, width, hidden } = self.sizes;
        let (count, weights) = (tokens * choices, experts * hidden * width);
        for (view, len) in self.grads.iter().zip([tokens * width, count, weights, weights, weights])
        {
            // SAFETY: each was checked, is dense and has the shape of its operand.
            view.iter()
                .for_each(|view| unsafe { context.address::<f32>(view).write_bytes(0, len) });
        }
        if count * weights.min(1) == 0 {
            return Ok(());
        }
        // SAFETY: the choices were checked, and are dense.
        let chosen = unsafe { from_raw_parts(context.address::<i64>(&self.operands[1]), count) };
        let expert_of = |&at: &usize| usize::try_from(chosen[at]).ok()?.checked_sub(self.start);
        let is_here = |at: &usize| expert_of(at).is_some_and(|expert| expert < experts);
        let mut routes = Vec::from_iter((0..count).filter(is_here));
        routes.sort_by_key(expert_of);
        for all in routes.chunk_by(|a, b| expert_of(a) == expert_of(b)) {
            for batch in all.chunks(all.len().div_ceil(all.len().div_ceil(BATCH))) {
                // SAFETY: the contract is the same, and the batch's choices name this expert.
                expert_of(&batch[0])
                    .into_iter()
                    .for_each(|expert| unsafe { self.batch(context, (expert, batch)) });
            }
        }
        Ok(())
    }
}

/// For one token with some share, turns rows of gate, up and the gradient of their product into the
/// gradients of the first two and that product times the share. It gives the gradient of the share.
/// The rows have so many elements.
struct Gate(unsafe fn(Activation, [*mut f32; 3], usize, f32) -> f32);

impl Specialised for Gate {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self(gate::<S>)
    }
}

unsafe fn gate<S: Single>(
    activation: Activation,
    rows: [*mut f32; 3],
    len: usize,
    share: f32,
) -> f32 {
    // SAFETY: the sweep stays within the rows.
    S::enable(inlined!(move || unsafe {
        let (mut sum, share) = (S::zero(), S::splat(share));
        S::sweep(
            len,
            inlined!(|at, lanes| {
                let load = inlined!(|row: usize| S::load(rows[row].add(at), lanes));
                let ((value, slope), up, grad) = (activated(activation, load(0)), load(1), load(2));
                let (product, scaled) = (value.mul(up), grad.mul(share));
                sum = product.mul_add(grad, sum);
                scaled.mul(up).mul(slope).store(rows[0].add(at), lanes);
                scaled.mul(value).store(rows[1].add(at), lanes);
                product.mul(share).store(rows[2].add(at), lanes);
            }),
        );
        sum.fold(S::add)
    }))
}

/// The activation's value and its slope. Each is `x` times a gate.
#[inline(always)]
fn activated<S: Single>(activation: Activation, x: S) -> (S, S) {
    let (one, square) = (S::splat(1.0), x.mul(x));
    let (gate, slope) = match activation {
        Activation::Relu => (S::zero().if_less(x, one, S::zero()), S::zero()),
        Activation::Gelu => {
            let half = S::splat(0.5);
            let density = math::exp(square.mul(S::splat(-0.5))).mul(S::splat(NORMAL_PEAK));
            (math::erf(x.mul(S::splat(FRAC_1_SQRT_2))).mul_add(half, half), density)
        }
        Activation::Silu => {
            let gate = math::sigmoid(x);
            (gate, gate.mul(one.sub(gate)))
        }
        Activation::GeluNew => {
            let (linear, cubic) = (S::splat(GELU_LINEAR as f32), GELU_CUBIC as f32);
            let gate = math::sigmoid(x.mul(square.mul_add(S::splat(cubic), linear)));
            (gate, gate.mul(one.sub(gate)).mul(square.mul_add(S::splat(3.0 * cubic), linear)))
        }
    };
    (x.mul(gate), x.mul_add(slope, gate))
}
