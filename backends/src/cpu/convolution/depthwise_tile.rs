//! The loop of a depthwise convolution that is compiled for each instruction set.

use super::tiles::MAX_WIDTH;
use crate::cpu::matmul::TILE_ROWS;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Single, Specialised, Vector, inlined};

#[repr(align(64))]
pub struct Sums([[f32; MAX_WIDTH]; TILE_ROWS]);

/// What padding reads as.
static ZEROS: Sums = Sums([[0.0; MAX_WIDTH]; TILE_ROWS]);

/// A few windows. All rows are readable up to a whole number of vectors.
pub struct Tile<'a> {
    pub starts: [*mut f32; TILE_ROWS],
    /// A bit for each tap that is not to be read.
    pub padded: [u64; TILE_ROWS],
    /// Their offsets from the start of a window.
    pub taps: &'a [usize],
    /// A row for each tap, and one that the sums start from.
    pub filter: Matrix<f32>,
    pub columns: usize,
}

pub struct Routine(pub unsafe fn(&mut Sums, &Tile));

impl Specialised for Routine {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        // SAFETY: the contract is the same.
        Self(|sums, tile| unsafe {
            if tile.padded.iter().all(|&bits| bits == 0) {
                all::<S, false>(sums, tile)
            } else {
                all::<S, true>(sums, tile)
            }
        })
    }
}

unsafe fn all<S: Single, const IS_PADDED: bool>(sums: &mut Sums, tile: &Tile) {
    // SAFETY: each arm takes no more vectors than are left.
    S::enable(inlined!(move || unsafe {
        let mut at = 0;
        while at < tile.columns {
            at += match (tile.columns - at).div_ceil(S::LANES) {
                4.. if const { S::REGISTERS >= 32 } => vectors::<S, 4, IS_PADDED>(sums, tile, at),
                2.. => vectors::<S, 2, IS_PADDED>(sums, tile, at),
                _ => vectors::<S, 1, IS_PADDED>(sums, tile, at),
            };
        }
    }));
}

/// Computes `N` vectors from the column `at` on, and returns how many columns those are.
#[inline(always)]
unsafe fn vectors<S: Single, const N: usize, const IS_PADDED: bool>(
    out: &mut Sums,
    &Tile { starts, padded, taps, filter, .. }: &Tile,
    at: usize,
) -> usize {
    // SAFETY: the caller vouches for the vectors.
    unsafe {
        let load = inlined!(|row: *const f32| {
            let mut all = [S::zero(); N];
            for (number, vector) in all.iter_mut().enumerate() {
                *vector = S::load(row.add(at + number * S::LANES), S::LANES);
            }
            all
        });
        let mut sums = [load(filter.at(taps.len(), 0)); TILE_ROWS];
        for (tap, &offset) in taps.iter().enumerate() {
            let weights = load(filter.at(tap, 0));
            for row in 0..TILE_ROWS {
                let is_outside = IS_PADDED && padded[row] >> tap & 1 == 1;
                let pixels = load(if is_outside {
                    ZEROS.0[0].as_ptr()
                } else {
                    starts[row].wrapping_add(offset)
                });
                for vector in 0..N {
                    sums[row][vector] = pixels[vector].mul_add(weights[vector], sums[row][vector]);
                }
            }
        }
        for (row, to) in sums.iter().zip(&mut out.0) {
            for (vector, sum) in row.iter().enumerate() {
                sum.store(to.as_mut_ptr().add(at + vector * S::LANES), S::LANES);
            }
        }
    }
    N * S::LANES
}
