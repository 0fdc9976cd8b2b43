//! A mixture of experts. Choices are sorted by expert, so that each expert's weights are read once
//! and meet only the tokens that chose it.

use std::f32::consts::FRAC_1_SQRT_2;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hetr_graph::Op;
use hetr_graph::op::Activation;
use hetr_graph::program::{BadIndex, Call, View};

use super::multiplier::{Band, Multiplier, SLACK};
use crate::cpu::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{MAX_LANES, Single, Specialised, Vector, inlined, math};
use crate::problem::{Mixture, views};

type Sums<'a> = &'a [[f32; MAX_LANES]];

pub fn experts(call: &Call, target: Target) -> Box<dyn Prepared> {
    let Op::Experts(op) = &call.op else { unreachable!("{} has no experts", call.op) };
    let (sizes @ Mixture { tokens, choices, experts, width, hidden }, mut own) =
        (Mixture::of(call), Space::default());
    let multipliers = [0, 1, 2].map(|at| {
        let sides = if at < 2 { [hidden, width] } else { [width, hidden] };
        Multiplier::new(op.formats[at], &call.inputs[3 + at], sides, target, &mut own)
    });
    let (rows, mut shared) = (tokens * choices, Space::default());
    let mut room = |at: usize| shared.take::<u8>(rows * multipliers[at].row_bytes() + SLACK);
    let (gated, last) = (room(0), room(2));
    let shares_rows = op.formats[0] == op.formats[1];
    let prepared = [gated, if shares_rows { gated } else { room(1) }, last];
    Box::new(Experts {
        prepared,
        shares_rows,
        ends: shared.take::<usize>(experts + 1),
        routes: shared.take::<Route>(rows),
        bands: shared.take::<(usize, Band)>(rows),
        hidden: shared.take::<f32>(rows * hidden),
        scratch: Scratch { shared: shared.bytes, per_thread: own.bytes },
        operands: views(call),
        out: call.output().view.clone(),
        loops: target.instructions.specialise(),
        threads: target.threads,
        activation: op.activation,
        start: op.start,
        multipliers,
        sizes,
    })
}

/// One choice of one token.
#[derive(Clone, Copy)]
struct Route {
    token: usize,
    share: f32,
}

struct Experts {
    sizes: Mixture,
    activation: Activation,
    start: usize,
    operands: [View; 6],
    out: View,
    /// Gate, up and down.
    multipliers: [Multiplier; 3],
    loops: Loops,
    threads: usize,
    scratch: Scratch,
    /// Whether the first two take their rows in the same form.
    shares_rows: bool,
    // All of these are shared, and have a row for each route.
    prepared: [Part; 3],
    hidden: Part,
    routes: Part,
    bands: Part,
    ends: Part,
}

impl Experts {
    /// The routes by expert, and bands of them with their experts. The contract is that of
    /// [`Prepared::run`].
    unsafe fn route<'a>(&self, context: &Context) -> (&'a [Route], &'a [(usize, Band)]) {
        let (Mixture { tokens, choices, experts, .. }, shared) =
            (self.sizes, context.shared_scratch(0));
        let (rows, max_rows) =
            (tokens * choices, self.multipliers.each_ref().map(|own| own.max_rows));
        // SAFETY: the views were checked and are dense, and the scratch has these sizes.
        unsafe {
            let expert_of = |at: usize| {
                let number = usize::try_from(*context.address::<i64>(&self.operands[1]).add(at));
                number.ok()?.checked_sub(self.start).filter(|&expert| expert < experts)
            };
            let ends = from_raw_parts_mut(self.ends.within::<usize>(shared), experts + 1);
            let routes = from_raw_parts_mut(self.routes.within::<Route>(shared), rows);
            let bands = from_raw_parts_mut(self.bands.within::<(usize, Band)>(shared), rows);
            ends.fill(0);
            (0..rows).filter_map(expert_of).for_each(|expert| ends[expert + 1] += 1);
            let mut count = 0;
            for expert in 0..experts {
                ends[expert + 1] += ends[expert];
                let most = max_rows.into_iter().fold(usize::MAX, usize::min);
                for first in (ends[expert]..ends[expert + 1]).step_by(most) {
                    bands[count] =
                        (expert, Band { first, rows: most.min(ends[expert + 1] - first) });
                    count += 1;
                }
            }
            for at in 0..rows {
                let Some(expert) = expert_of(at) else { continue };
                let share = *context.address::<f32>(&self.operands[2]).add(at);
                routes[ends[expert]] = Route { token: at / choices, share };
                ends[expert] += 1;
            }
            (&routes[..ends[experts]], from_raw_parts(bands.as_ptr(), count))
        }
    }

    /// Prepares `row` of each route for one of the weights. The caller vouches for those rows.
    unsafe fn prepare(
        &self,
        context: &Context,
        bands: &[(usize, Band)],
        which: usize,
        row: impl Fn(usize) -> *const f32 + Sync,
    ) {
        let multiplier = &self.multipliers[which];
        let cycles = self.sizes.tokens * self.sizes.choices * multiplier.inputs / 2;
        context.share(bands.len(), cycles, |_, tasks| {
            let prepared = self.prepared[which].within(context.shared_scratch(0));
            for (_, band) in tasks.map(|task| bands[task]) {
                for at in 0..band.rows {
                    // SAFETY: the scratch has a row for each route, and only this task has this one.
                    unsafe { multiplier.prepare(row(band.first + at), prepared, band, at) };
                }
            }
        });
    }

    /// Where a panel of one of the weights starts.
    fn weights(&self, context: &Context, which: usize, expert: usize, output: usize) -> *const u8 {
        let Multiplier { outputs, stride, .. } = self.multipliers[which];
        let start = context.address::<u8>(&self.operands[3 + which]);
        start.wrapping_add((expert * outputs + output) * stride)
    }

    /// [`Multiplier::multiply`], for one of the weights.
    unsafe fn multiply<'a>(
        &self,
        context: &Context,
        (which, output): (usize, usize),
        (expert, band): (usize, Band),
        ahead: *const u8,
        scratch: *mut u8,
    ) -> Sums<'a> {
        let prepared = self.prepared[which].within::<u8>(context.shared_scratch(0));
        let matrix = (self.weights(context, which, expert, 0), output);
        // SAFETY: the contract is the same.
        unsafe { self.multipliers[which].multiply(matrix, (prepared, band), ahead, scratch) }
    }
}

impl Prepared for Experts {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let (Mixture { tokens, width, hidden, .. }, [gate, _, down]) =
            (self.sizes, &self.multipliers);
        // SAFETY: the contract is the same.
        let (routes, bands) = unsafe { self.route(context) };
        let middle =
            || Matrix::row_major(self.hidden.within::<f32>(context.shared_scratch(0)), hidden);
        for which in 0..2 - usize::from(self.shares_rows) {
            let x = || Matrix::row_major(context.address::<f32>(&self.operands[0]), width);
            // SAFETY: `x` was checked, and is dense.
            unsafe { self.prepare(context, bands, which, |row| x().at(routes[row].token, 0)) };
        }

        let each = gate.task_outputs(routes.len() / bands.len().max(1), self.threads);
        let parts = hidden.div_ceil(each);
        context.share(bands.len() * parts, 2 * gate.cycles(routes.len()), |scratch, tasks| {
            let mut ahead = std::ptr::null();
            for task in tasks {
                let (own @ (expert, band), first) = (bands[task / parts], task % parts * each);
                for output in gate.panels(first..first + each) {
                    let [gates, ups] =
                        [0, 1].map(|which| self.weights(context, which, expert, output));
                    if ahead != gates {
                        gate.fetch(gates);
                    }
                    ahead =
                        match bands.get(task / parts + 1).filter(|_| output + gate.lanes >= hidden)
                        {
                            Some(&(next, _)) => self.weights(context, 0, next, 0),
                            None => self.weights(context, 0, expert, output + gate.lanes),
                        };
                    // SAFETY: the band has been prepared, and only this task writes these outputs.
                    unsafe {
                        let gates = self.multiply(context, (0, output), own, ups, scratch);
                        let ups = self.multiply(context, (1, output), own, ahead, scratch);
                        let (to, count) = (middle().skip(band.first, output), hidden - output);
                        (self.loops.gate)(self.activation, [gates, ups], to, count.min(gate.lanes));
                    }
                }
            }
        });
        // SAFETY: every route now has its hidden row.
        unsafe { self.prepare(context, bands, 2, |row| middle().at(row, 0)) };

        // A task has some outputs of all tokens, and adds to them in the order of the experts.
        let each = down.task_outputs(routes.len() / bands.len().max(1), self.threads);
        context.share(width.div_ceil(each), down.cycles(routes.len()), |scratch, tasks| {
            let out = Matrix::row_major(context.address::<f32>(&self.out), width);
            let mut ahead = std::ptr::null();
            for first in tasks.map(|task| task * each) {
                let end = width.min(first + each);
                // SAFETY: the bands have been prepared, and only this task writes these outputs.
                unsafe {
                    (0..tokens).for_each(|token| out.at(token, first).write_bytes(0, end - first));
                    for (at, &own @ (expert, band)) in bands.iter().enumerate() {
                        for output in down.panels(first..end) {
                            if ahead != self.weights(context, 2, expert, output) {
                                down.fetch(self.weights(context, 2, expert, output));
                            }
                            ahead = match (output + down.lanes < end, bands.get(at + 1)) {
                                (true, _) => self.weights(context, 2, expert, output + down.lanes),
                                (false, Some(&(next, _))) => self.weights(context, 2, next, first),
                                (false, None) => self.weights(context, 2, bands[0].0, end),
                            };
                            let sums = self.multiply(context, (2, output), own, ahead, scratch);
                            let count = down.lanes.min(end - output);
                            (self.loops.add)(
                                sums,
                                &routes[band.first..],
                                out.skip(0, output),
                                count,
                            );
                        }
                    }
                }
            }
        });
        Ok(())
    }
}

/// Each writes this many columns of a matrix, whose rows the caller vouches for.
struct Loops {
    gate: unsafe fn(Activation, [Sums; 2], Matrix<f32>, usize),
    add: unsafe fn(Sums, &[Route], Matrix<f32>, usize),
}

impl Specialised for Loops {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self { gate: gate::<S>, add: add::<S> }
    }
}

unsafe fn gate<S: Single>(
    activation: Activation,
    sums: [Sums; 2],
    to: Matrix<f32>,
    columns: usize,
) {
    // SAFETY: the arrays hold any vector, and the caller vouches for the matrix.
    S::enable(inlined!(move || unsafe {
        for row in 0..sums[0].len() {
            let x = S::load(sums[0][row].as_ptr(), S::LANES);
            let gate = match activation {
                Activation::GeluNew => math::gelu(x),
                Activation::Gelu => {
                    let half = x.mul(S::splat(0.5));
                    math::erf(x.mul(S::splat(FRAC_1_SQRT_2))).mul_add(half, half)
                }
                Activation::Relu => x.greater(S::zero()),
                Activation::Silu => x.mul(math::sigmoid(x)),
            };
            gate.mul(S::load(sums[1][row].as_ptr(), S::LANES)).store(to.at(row, 0), columns);
        }
    }));
}

unsafe fn add<S: Single>(sums: Sums, routes: &[Route], out: Matrix<f32>, columns: usize) {
    // SAFETY: the arrays hold any vector, and the caller vouches for the matrix.
    S::enable(inlined!(move || unsafe {
        for (sums, &Route { token, share }) in sums.iter().zip(routes) {
            let (term, total) = (S::load(sums.as_ptr(), S::LANES), out.at(token, 0));
            term.mul_add(S::splat(share), S::load(total, columns)).store(total, columns);
        }
    }));
}
