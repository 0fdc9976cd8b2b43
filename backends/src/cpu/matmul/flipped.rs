//! The method for a few rows times a large transposed matrix, as in a layer whose weights are
//! stored by output.
//!
//! Packing that matrix would mean transposing all of it. This computes the transposed matmul
//! instead, which reads it in place and transposes only the other operand and the result.

use super::micro::{Micro, TILE_ROWS};
use super::{Ahead, Gemm, Method, Size};
use crate::cpu::element::Number;
use crate::cpu::matrix::Matrix;

/// The columns of the result that are computed before they are turned round.
const BAND: usize = 8 * TILE_ROWS;

pub struct Flipped<T> {
    micro: Micro<T>,
    size: Size,
}

impl<T: Number> Flipped<T> {
    pub fn suits(micro: &Micro<T>, Size { m, n, k }: Size, rhs: [usize; 2]) -> bool {
        let stays_in_cache = micro.packed_len(k, m) * size_of::<T>() <= micro.cache_bytes();
        rhs[0] == 1 && m > TILE_ROWS && 2 * m <= k && n >= 4 * m && stays_in_cache
    }

    pub fn new(micro: Micro<T>, size: Size) -> Self {
        Self { micro, size }
    }

    fn staged_stride(&self) -> usize {
        self.size.m.next_multiple_of(self.micro.lanes)
    }
}

impl<T: Number> Method<T> for Flipped<T> {
    fn task_extent(&self) -> (usize, usize) {
        (self.size.m, BAND)
    }

    fn scratch_len(&self) -> usize {
        BAND * self.staged_stride() + self.micro.packed_len(self.size.k, self.size.m)
    }

    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<T>>, scratch: *mut T) {
        let (micro, staged) = (&self.micro, Matrix::row_major(scratch, self.staged_stride()));
        let (buffer, mut in_buffer) = (staged.at(BAND, 0), None);
        for Gemm { out, lhs, rhs, size: Size { m, n, k } } in matmuls {
            if in_buffer.replace((lhs.start, k)) != Some((lhs.start, k)) {
                // SAFETY: `lhs` has this size, and the buffer holds the largest.
                unsafe { micro.pack(buffer, lhs.transposed(), k, m) };
            }
            let (rows, panels) = (rhs.transposed(), micro.packed(buffer, k, m));
            for first in (0..n).step_by(TILE_ROWS) {
                let size = Size { m: TILE_ROWS.min(n - first), n: m, k };
                let (to, from) = (staged.skip(first, 0), rows.skip(first, 0));
                let mut ahead = Ahead::nothing();
                ahead.push_along(from.skip(2 * TILE_ROWS, 0), TILE_ROWS, k);
                // SAFETY: the tile is within the matmul, and the scratch holds a band.
                unsafe { micro.multiply(to, from, panels, size, false, &mut ahead) };
            }
            // SAFETY: both have this size.
            unsafe { (micro.copy)(out, staged.transposed(), m, n) };
        }
    }
}
