//! The methods for f32 times weights that are of low precision, or too many for the cache. No wide
//! copy of them is ever made: a few rows stream past them, and many rows have a block widened at a
//! time.

use super::micro::{DOTS, Micro};
use super::streams::{Routine, SHARERS, STREAMS, Streams, Weight};
use super::{Ahead, Batched, Gemm, Method, Size, strides};
use crate::cpu::kernel::{Prepared, Target};
use crate::cpu::matrix::{Matrix, clear};
use crate::problem::MatMul;

/// With more rows than this, arithmetic takes longer than reading.
const MAX_STREAMED_ROWS: usize = 2 * SHARERS;
/// Fewer f32 weights than this are likely to be in the cache.
const MIN_STREAMED_WEIGHTS: usize = 1 << 15;
/// Streams take a while to get going, so each thread gets few tasks.
const TASKS_PER_THREAD: usize = 2;
/// Where weights lie along `n`, threads share out slices of `k`, each of which is one piece of
/// memory.
const SLICES: usize = 4;
const MIN_SLICE: usize = 32;
/// The block that is widened at a time: steps of `k`, and columns.
const DEPTH: usize = 256;
const WIDTH: usize = 128;

/// Whether a matmul of f32 is one of a few rows, which waits for memory.
pub fn suits_f32(kernel @ &MatMul { m, n, k, .. }: &MatMul) -> bool {
    m <= SHARERS
        && n >= WIDTH
        && n * k >= MIN_STREAMED_WEIGHTS
        && (lies_along_k(kernel) || lies_along_n(kernel))
}

/// Whether f32 weights would be read faster from panels. A few rows stream past them as they are.
pub fn are_worth_packing(kernel @ &MatMul { m, n, .. }: &MatMul) -> bool {
    m > SHARERS && n > DOTS && strides(&kernel.out)[1] == 1
}

fn lies_along_k(kernel: &MatMul) -> bool {
    strides(&kernel.lhs)[1] == 1 && strides(&kernel.rhs)[0] == 1
}

fn lies_along_n(kernel: &MatMul) -> bool {
    strides(&kernel.out)[1] == 1 && strides(&kernel.rhs)[1] == 1
}

pub fn prepare<W: Weight>(kernel: MatMul, target: Target) -> Box<dyn Prepared> {
    let (MatMul { m, n, k, .. }, streams) =
        (&kernel, target.instructions.specialise::<Streams<W>>());
    let (m, n, k, batch) = (*m, *n, *k, kernel.batch.iter().product::<usize>());
    let (is_thin, mut slice) = (m <= MAX_STREAMED_ROWS && k > 0, k.max(1));
    let streamed = |routines, tasks: usize| {
        let columns = n.div_ceil(tasks.div_ceil(batch)).next_multiple_of(16 * STREAMS);
        Box::new(Streamed { routines, extent: (m, columns) })
    };
    let method: Box<dyn Method<f32, W>> = if is_thin && lies_along_k(&kernel) {
        streamed(streams.dots, TASKS_PER_THREAD * target.threads)
    } else if is_thin && lies_along_n(&kernel) {
        slice = k.div_ceil(SLICES).max(MIN_SLICE);
        streamed(streams.sums, target.threads.div_ceil(k.div_ceil(slice)))
    } else {
        Box::new(Widened { micro: target.instructions.specialise(), widen: streams.widen })
    };
    Box::new(Batched { kernel, method, slice, slices: k.div_ceil(slice).max(1) })
}

struct Streamed<W> {
    routines: [Routine<W>; 2],
    extent: (usize, usize),
}

impl<W: Weight> Method<f32, W> for Streamed<W> {
    fn task_extent(&self) -> (usize, usize) {
        self.extent
    }

    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<f32, W>>, _: *mut f32) {
        for Gemm { out, lhs, rhs, size } in matmuls {
            for row in (0..size.m).step_by(SHARERS) {
                let (out, lhs, m) = (out.skip(row, 0), lhs.skip(row, 0), SHARERS.min(size.m - row));
                let part = Gemm { out, lhs, rhs, size: Size { m, ..size } };
                // SAFETY: the part is within the matmul, whose strides chose the routines.
                unsafe { self.routines[usize::from(m > 1)](part) };
            }
        }
    }
}

struct Widened<W> {
    micro: Micro<f32>,
    widen: unsafe fn(Matrix<f32>, Matrix<W>, usize, usize),
}

impl<W: Weight> Method<f32, W> for Widened<W> {
    fn task_extent(&self) -> (usize, usize) {
        (2 * DEPTH, WIDTH)
    }

    fn scratch_len(&self) -> usize {
        DEPTH * WIDTH + self.micro.packed_len(DEPTH, WIDTH)
    }

    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<f32, W>>, scratch: *mut f32) {
        for Gemm { out, lhs, rhs, size: Size { m, n, k } } in matmuls {
            // SAFETY: each block is within the matmul, and the scratch holds any block twice.
            unsafe {
                if k == 0 {
                    clear(out, m, n);
                }
                for first in (0..k).step_by(DEPTH) {
                    let (block, depth) = (rhs.skip(first, 0), DEPTH.min(k - first));
                    let wide = if block.row_stride == 1 {
                        let wide = Matrix::row_major(scratch, DEPTH);
                        (self.widen)(wide, block.transposed(), n, depth);
                        wide.transposed()
                    } else {
                        let wide = Matrix::row_major(scratch, WIDTH);
                        (self.widen)(wide, block, depth, n);
                        wide
                    };
                    let panels = self.micro.pack(scratch.add(DEPTH * WIDTH), wide, depth, n);
                    let (lhs, size) = (lhs.skip(0, first), Size { m, n, k: depth });
                    self.micro.multiply(out, lhs, panels, size, first > 0, &mut Ahead::nothing());
                }
            }
        }
    }
}
