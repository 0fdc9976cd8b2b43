//! Large matmuls with narrow tiles, in the loop order of Goto and van de Geijn.
//!
//! A narrow tile reads more of the right operand for each multiply-add than the second-level cache
//! delivers. So one panel stays in the first level while a band of the left operand streams past
//! it. The threads pack a block of the right operand together, and then share out the bands.

use hetr_graph::program::BadIndex;

use super::micro::{BAND_STRIDE, DEPTH, Micro, TILE_ROWS};
use super::{Ahead, Size, part, strides};
use crate::cpu::element::Number;
use crate::cpu::kernel::{Context, Prepared, Scratch};
use crate::cpu::matrix::Matrix;
use crate::problem::MatMul;

/// Half of the smallest first-level cache.
const PANEL_BYTES: usize = 16 << 10;
/// The rows of a band, which stays in the second-level cache.
const BAND: usize = 16 * TILE_ROWS;
/// The panels of a task, and of a block. A block takes 4 MiB of the last-level cache.
const TASK_PANELS: usize = 12;
const BLOCK_PANELS: usize = 256;

pub struct Large<T> {
    kernel: MatMul,
    micro: Micro<T>,
    block: Size,
}

impl<T: Number> Large<T> {
    /// With less in any direction, packing both operands would not pay.
    pub fn suits(micro: &Micro<T>, MatMul { m, n, k, out, .. }: &MatMul) -> bool {
        micro.tile_columns * DEPTH * size_of::<T>() <= PANEL_BYTES
            && *m > 2 * BAND
            && *n > TASK_PANELS * micro.tile_columns
            && *k >= DEPTH / 2
            && strides(out)[1] == 1
    }

    pub fn new(micro: Micro<T>, kernel @ MatMul { m, n, k, .. }: MatMul) -> Self {
        let width = micro.tile_columns;
        let block = Size {
            m: part(m, m.div_ceil(BAND), TILE_ROWS),
            n: part(n, n.div_ceil(BLOCK_PANELS * width), width),
            k: part(k, k.div_ceil(DEPTH), 1),
        };
        Self { kernel, micro, block }
    }

    /// Computes the block of matmul `index` that starts at a column and a step of `k`, under the
    /// contract of [`Prepared::run`].
    unsafe fn block(&self, context: &Context, index: usize, [left, first]: [usize; 2]) {
        let (micro, MatMul { batch, m, n, k, lhs, rhs, out }) = (&self.micro, &self.kernel);
        let (m, n, k) = (*m, self.block.n.min(n - left), self.block.k.min(k - first));
        let matrix = |view| context.matrix(view, batch, index);
        let (rows, columns) = (self.block.m, TASK_PANELS * micro.tile_columns);
        let parts = n.div_ceil(columns);
        let packed = |part: usize| {
            let column = part * columns;
            (context.shared_scratch::<T>(column * k), left + column, columns.min(n - column))
        };

        context.share(parts, n * k, |_, tasks| {
            for (buffer, column, n) in tasks.map(packed) {
                // SAFETY: the part is within the block, and has its own piece of the scratch.
                unsafe { micro.pack(buffer, matrix(rhs).skip(first, column), k, n) };
            }
        });
        context.share(m.div_ceil(rows) * parts, m * n * k / 16, |scratch, tasks| {
            let (out, lhs) = (matrix(out), matrix(lhs).skip(0, first));
            let (band, mut in_band) = (Matrix::row_major(scratch.cast(), BAND_STRIDE), None);
            for task in tasks {
                let (row, (buffer, column, n)) = (task / parts * rows, packed(task % parts));
                let size = Size { m: rows.min(m - row), n, k };
                let mut ahead = Ahead::nothing();
                if task % parts + 1 == parts {
                    ahead.push(lhs.skip(row + rows, 0), rows, k);
                }
                // SAFETY: the task is within the block, and no other has its part of the result.
                unsafe {
                    if in_band.replace(row) != Some(row) {
                        (micro.copy)(band, lhs.skip(row, 0), size.m, k);
                    }
                    let (out, panels) = (out.skip(row, column), micro.packed(buffer, k, n));
                    micro.multiply_by_panels(out, band, panels, size, first > 0, &mut ahead);
                }
            }
        });
    }
}

impl<T: Number> Prepared for Large<T> {
    fn scratch(&self) -> Scratch {
        let shared = self.micro.packed_len(self.block.k, self.block.n) * size_of::<T>();
        Scratch { shared, per_thread: BAND * BAND_STRIDE * size_of::<T>() }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let MatMul { batch, n, k, .. } = &self.kernel;
        for index in 0..batch.iter().product() {
            for column in (0..*n).step_by(self.block.n) {
                for first in (0..*k).step_by(self.block.k) {
                    // SAFETY: the contract is the same.
                    unsafe { self.block(context, index, [column, first]) };
                }
            }
        }
        Ok(())
    }
}
