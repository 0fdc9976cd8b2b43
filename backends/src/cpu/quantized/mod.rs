//! Matmuls by weights that are read where they lie, in blocks of bytes or as the floats of experts.
#![allow(unsafe_code)]
// Loops over indices unroll where those over iterators would not be inlined.
#![allow(clippy::needless_range_loop)]

mod block;
mod dequantize;
mod experts;
mod multiplier;
mod panel;

use hetr_graph::Op;
use hetr_graph::program::{BadIndex, Call, View};

pub use self::dequantize::dequantize;
pub use self::experts::experts;
use self::multiplier::{Band, Multiplier, SLACK};
use super::kernel::{Context, Prepared, Scratch, Space, Target};
use super::simd::MAX_LANES;
use crate::problem::{CANONICAL, views};

/// The rows that a task prepares. Fewer would share cache lines between threads.
const PREPARED_ROWS: usize = 16;

pub fn matmul(call: &Call, target: Target) -> Box<dyn Prepared> {
    let (Op::QuantizedMatmul(op), &[rows, 1, inputs], &[outputs, 1, _]) =
        (&call.op, &call.inputs[0].shape[..], &call.inputs[1].shape[..])
    else {
        unreachable!("{CANONICAL}")
    };
    let mut space = Space::default();
    let multiplier =
        Multiplier::new(Some(op.format), &call.inputs[1], [outputs, inputs], target, &mut space);
    let bands = rows.div_ceil(multiplier.max_rows).max(1);
    let band_rows = rows.div_ceil(bands).next_multiple_of(PREPARED_ROWS).max(1);
    Box::new(Matmul {
        operands: views(call),
        out: call.output().view.clone(),
        scratch: Scratch { shared: rows * multiplier.row_bytes() + SLACK, per_thread: space.bytes },
        task_outputs: multiplier.task_outputs(rows, target.threads),
        multiplier,
        rows,
        band_rows,
    })
}

struct Matmul {
    operands: [View; 2],
    out: View,
    multiplier: Multiplier,
    scratch: Scratch,
    rows: usize,
    band_rows: usize,
    task_outputs: usize,
}

impl Matmul {
    /// The band that has this row.
    fn band(&self, row: usize) -> Band {
        let first = row / self.band_rows * self.band_rows;
        Band { first, rows: self.band_rows.min(self.rows - first) }
    }
}

impl Prepared for Matmul {
    fn scratch(&self) -> Scratch {
        self.scratch
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let &Self { ref multiplier, rows, task_outputs, .. } = self;
        let &Multiplier { inputs, outputs, lanes, stride, .. } = multiplier;
        context.share(rows.div_ceil(PREPARED_ROWS), rows * inputs / 2, |_, tasks| {
            let x = context.address::<f32>(&self.operands[0]);
            let own = |task| task * PREPARED_ROWS..rows.min((task + 1) * PREPARED_ROWS);
            for row in tasks.flat_map(own) {
                let (band, prepared) = (self.band(row), context.shared_scratch(0));
                // SAFETY: `x` was checked and is dense, and only this task writes this row.
                unsafe {
                    multiplier.prepare(x.add(row * inputs), prepared, band, row - band.first)
                };
            }
        });
        let parts = outputs.div_ceil(task_outputs);
        let tasks = rows.div_ceil(self.band_rows) * parts;
        context.share(tasks, multiplier.cycles(rows), |scratch, tasks| {
            let weights = context.address::<u8>(&self.operands[1]).cast_const();
            let (out, mut ahead) = (context.address::<f32>(&self.out), std::ptr::null());
            for task in tasks {
                let (band, first) =
                    (self.band(task / parts * self.band_rows), task % parts * task_outputs);
                for output in multiplier.panels(first..first + task_outputs) {
                    let own = weights.wrapping_add(output * stride);
                    if ahead != own {
                        multiplier.fetch(own);
                    }
                    ahead = own.wrapping_add(lanes * stride);
                    let prepared = (context.shared_scratch::<u8>(0).cast_const(), band);
                    // SAFETY: the views were checked and are dense, all rows have been prepared, and
                    // only this task writes these outputs.
                    unsafe {
                        let sums = multiplier.multiply((weights, output), prepared, ahead, scratch);
                        for (row, sums) in (band.first..).zip(sums) {
                            store(
                                sums,
                                out.add(row * outputs + output),
                                lanes.min(outputs - output),
                            );
                        }
                    }
                }
            }
        });
        Ok(())
    }
}

/// Writes the first `count` of `sums`, which the caller vouches for. Fixed sizes need no call.
#[inline(always)]
unsafe fn store(sums: &[f32; MAX_LANES], to: *mut f32, count: usize) {
    // SAFETY: the contract is the same.
    unsafe {
        match count {
            16 => to.copy_from_nonoverlapping(sums.as_ptr(), 16),
            8 => to.copy_from_nonoverlapping(sums.as_ptr(), 8),
            4 => to.copy_from_nonoverlapping(sums.as_ptr(), 4),
            _ => to.copy_from_nonoverlapping(sums.as_ptr(), count),
        }
    }
}
