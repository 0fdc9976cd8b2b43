//! Methods that read their operands where they lie and need no scratch.

use super::micro::{DOTS, Micro};
use super::{Gemm, Method, Size};
use crate::cpu::element::Number;
use crate::cpu::matrix::clear;
use crate::problem::MatMul;

/// The multiply-adds of a task.
const TASK_WORK: usize = 1 << 15;

/// Three loops, for integers and for matmuls with nothing to sum.
pub struct Plain {
    extent: (usize, usize),
}

impl Plain {
    pub fn new(kernel: &MatMul) -> Self {
        Self { extent: (TASK_WORK.div_ceil(kernel.n * kernel.k.max(1)), kernel.n) }
    }
}

impl<T: Number> Method<T> for Plain {
    fn task_extent(&self) -> (usize, usize) {
        self.extent
    }

    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<T>>, _: *mut T) {
        for Gemm { out, lhs, rhs, size } in matmuls {
            // SAFETY: every position is within the size.
            unsafe {
                clear(out, size.m, size.n);
                for row in 0..size.m {
                    for step in 0..size.k {
                        let left = *lhs.at(row, step);
                        for column in 0..size.n {
                            let sum = out.at(row, column);
                            *sum = (*sum).plus(left.times(*rhs.at(step, column)));
                        }
                    }
                }
            }
        }
    }
}

/// Vectors along `k`, for a thin result whose operands are both contiguous that way. Packing would
/// transpose a whole operand for the sake of a few rows, or leave most lanes empty.
pub struct Dots<T> {
    micro: Micro<T>,
    extent: (usize, usize),
}

impl<T: Number> Dots<T> {
    pub fn suits(micro: &Micro<T>, size: Size, lhs: [usize; 2], rhs: [usize; 2]) -> bool {
        // Adding up the lanes takes longer than so few terms do, even in tiles that are half empty.
        let is_short = size.n == DOTS && size.m > size.k && size.k <= 16 * micro.lanes;
        !is_short
            && lhs[1] == 1
            && rhs[0] == 1
            && size.m.min(size.n) <= DOTS
            && size.k >= 2 * micro.lanes
    }

    pub fn new(micro: Micro<T>, Size { m, n, k }: Size) -> Self {
        let long = TASK_WORK.div_ceil(m.min(n) * k).next_multiple_of(DOTS);
        Self { micro, extent: if m <= n { (m, long) } else { (long, n) } }
    }
}

impl<T: Number> Method<T> for Dots<T> {
    fn task_extent(&self) -> (usize, usize) {
        self.extent
    }

    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<T>>, _: *mut T) {
        for Gemm { out, lhs, rhs, size: Size { m, n, k } } in matmuls {
            let (out, few, many, m, n) = if m <= n {
                (out, lhs, rhs.transposed(), m, n)
            } else {
                (out.transposed(), rhs.transposed(), lhs, n, m)
            };
            for first in (0..n).step_by(DOTS) {
                // The last group repeats its last member.
                let others = std::array::from_fn(|i| many.at((first + i).min(n - 1), 0) as _);
                for row in 0..m {
                    // SAFETY: every position is within the size, and `suits` saw the strides.
                    unsafe {
                        let sums = (self.micro.dots)(few.at(row, 0), others, k);
                        (first..n).zip(sums).for_each(|(column, sum)| *out.at(row, column) = sum);
                    }
                }
            }
        }
    }
}
