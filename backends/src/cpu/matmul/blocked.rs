//! The general method for floats: blocks of the operands, packed where that pays.
//!
//! Each thread packs for itself, so nothing is read from another core's cache and no thread waits
//! for another. The blocks of `k` follow from the size alone.

use super::micro::{BAND_STRIDE, DEPTH, Micro, TILE_ROWS};
use super::{Ahead, Gemm, Method, Size, part};
use crate::cpu::element::Number;
use crate::cpu::matrix::Matrix;

/// The most steps of `k` in a block of an operand that is read once: each of its rows is a stream to be prefetched.
const STREAMS: usize = 16;
/// The rows of the left operand that are packed at a time.
const BAND: usize = 8 * TILE_ROWS;
/// With at most this many rows, a block of `rhs` is used so briefly that fetching it would show.
/// Its blocks are then smaller, and each is prefetched while the one before it is used.
const FEW_ROWS: usize = 6 * BAND;
const BRIEF_DEPTH: usize = 128;
/// An operand of this many bytes stays in the first-level cache, packed or not.
const SMALL_BYTES: usize = 16 << 10;

pub struct Blocked<T> {
    micro: Micro<T>,
    /// The largest block.
    block: Size,
    pack_lhs: bool,
    pack_rhs: bool,
    is_brief: bool,
}

impl<T: Number> Blocked<T> {
    /// Plans for `threads` to share one matmul whose operands have these strides.
    pub fn new(
        micro: Micro<T>,
        Size { m, n, k }: Size,
        lhs: [usize; 2],
        rhs: [usize; 2],
        threads: usize,
    ) -> Self {
        let width = micro.tile_columns;
        let is_small = |span: usize| span.saturating_mul(size_of::<T>()) <= SMALL_BYTES;
        let small_rhs = is_small(k.saturating_mul(rhs[0]));
        let streamed = m <= TILE_ROWS && rhs[1] == 1 && n > width && !small_rhs;
        let pack_rhs = m > TILE_ROWS && !small_rhs;
        let is_brief = pack_rhs && m <= FEW_ROWS;
        let most_depth = if streamed {
            STREAMS
        } else if is_brief && rhs[1] == 1 {
            BRIEF_DEPTH
        } else {
            DEPTH
        };
        let depth = part(k, k.div_ceil(most_depth), 1);

        let widest =
            micro.cache_bytes() / if is_brief { 4 } else { 1 } / size_of::<T>() / depth.max(64);
        let mut column_parts = n.div_ceil(widest);
        // Threads that share rows each read all of `lhs`; those that share columns each pack `rhs`.
        if 2 * n > m {
            column_parts = column_parts.next_multiple_of(threads);
        }
        let columns = part(n, column_parts, width);

        // While `k` is one block, a thread keeps the packed operand from task to task, so small
        // tasks cost nothing and even out the load.
        let column_parts = n.div_ceil(columns);
        let rows = if depth == k && threads > 1 && !is_brief {
            BAND
        } else {
            part(m, if column_parts.is_multiple_of(threads) { 1 } else { threads }, TILE_ROWS)
        };

        // Columns of `lhs` that are far apart would evict each other before they are used again.
        let pack_lhs = lhs[1] > 1 && n > width && !is_small(depth.saturating_mul(lhs[1]));
        Self { micro, block: Size { m: rows, n: columns, k: depth }, pack_lhs, pack_rhs, is_brief }
    }
}

impl<T: Number> Method<T> for Blocked<T> {
    fn task_extent(&self) -> (usize, usize) {
        (self.block.m, self.block.n)
    }

    fn scratch_len(&self) -> usize {
        BAND * BAND_STRIDE + self.micro.packed_len(self.block.k, self.block.n)
    }

    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<T>>, scratch: *mut T) {
        let micro = &self.micro;
        let band = Matrix::row_major(scratch, BAND_STRIDE);
        let buffer = band.at(BAND, 0);
        let mut in_buffer = None;

        let mut matmuls = matmuls.peekable();
        while let Some(Gemm { out, lhs, rhs, size: Size { m, n, k } }) = matmuls.next() {
            for first in (0..k).step_by(self.block.k) {
                let depth = self.block.k.min(k - first);
                let mut ahead = Ahead::nothing();
                if self.is_brief && first + depth < k {
                    ahead.push(rhs.skip(first + depth, 0), depth, n);
                } else if let Some(next) = self.is_brief.then(|| matmuls.peek()).flatten() {
                    ahead.push(next.rhs, self.block.k, next.size.n);
                }
                let (lhs, rhs) = (lhs.skip(0, first), rhs.skip(first, 0));
                let panels = match micro.in_place(rhs, n) {
                    Some(panels) if !self.pack_rhs => panels,
                    _ if in_buffer == Some((rhs.start, depth, n)) => micro.packed(buffer, depth, n),
                    _ => {
                        in_buffer = Some((rhs.start, depth, n));
                        // SAFETY: the block is within the matmul, and the buffer holds any block.
                        unsafe { micro.pack(buffer, rhs, depth, n) }
                    }
                };

                for row in (0..m).step_by(BAND) {
                    let size = Size { m: BAND.min(m - row), n, k: depth };
                    if !self.is_brief {
                        ahead = Ahead::nothing();
                        ahead.push(lhs.skip(row + BAND, 0), BAND, depth);
                    }
                    let mut lhs = lhs.skip(row, 0);
                    // SAFETY: the band is within the matmul, and the scratch holds any band.
                    unsafe {
                        if self.pack_lhs {
                            (micro.copy)(band, lhs, size.m, depth);
                            lhs = band;
                        }
                        micro.multiply(out.skip(row, 0), lhs, panels, size, first > 0, &mut ahead);
                    }
                }
            }
        }
    }
}
