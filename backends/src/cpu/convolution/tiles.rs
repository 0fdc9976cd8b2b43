//! The loops of a convolution that are compiled for each instruction set.
//!
//! They are those of a matmul whose left operand has element `[row, step]` at the sum of
//! two offsets from tables: one for the window and one for the tap. So no window is ever unfolded.

use std::array::from_fn;

use crate::cpu::matmul::{MAX_TILE_VECTORS, TILE_ROWS};
use crate::cpu::matrix::{self, Matrix};
use crate::cpu::simd::{CACHE_LINE, MAX_LANES, Single, Specialised, Vector, inlined, prefetch};

/// The most columns of any tile.
pub const MAX_WIDTH: usize = MAX_TILE_VECTORS * MAX_LANES;
/// The steps for which a tile prefetches a pair of lines.
pub const STEPS_PER_PREFETCH: usize = 2;

/// Rows that start at these offsets.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub start: *mut f32,
    pub offsets: &'a [usize],
}

impl Rows<'_> {
    #[inline(always)]
    pub fn at(self, row: usize) -> *mut f32 {
        self.start.wrapping_add(self.offsets[row])
    }
}

/// `out = lhs * rhs`, or `out += lhs * rhs`, for a few rows.
pub struct Tile<'a> {
    /// Its rows are contiguous.
    pub out: Rows<'a>,
    pub lhs: Rows<'a>,
    /// Where the columns of `lhs` lie in each row.
    pub steps: &'a [usize],
    /// Has contiguous rows that are readable up to a whole number of vectors.
    pub rhs: Matrix<f32>,
    pub columns: usize,
    pub accumulate: bool,
    /// Memory to prefetch meanwhile: the first line, and the elements from one to the next.
    pub ahead: (*const f32, usize),
    /// The elements from `out` to the rows that are prefetched for writing.
    pub lead: usize,
}

/// Its operands must have the extent that it was looked up for.
pub type Routine = unsafe fn(&Tile);
/// By the number of rows, less one.
pub type Routines = [Routine; TILE_ROWS];

/// The routines of one instruction set.
pub struct Tiles {
    pub lanes: usize,
    /// The most columns that `broadcast` takes.
    pub width: usize,
    /// By the number of vectors across, less one.
    pub broadcast: [Routines; MAX_TILE_VECTORS],
    /// For an `lhs` that has an element for each column, readable like a row of `rhs`.
    pub lanewise: Routines,
    pub copy: unsafe fn(Matrix<f32>, Matrix<f32>, usize, usize),
}

macro_rules! by_rows {
    ($routine:ident $(, $vectors:literal)?) => {
        [
            $routine::<S, 1 $(, $vectors)?>,
            $routine::<S, 2 $(, $vectors)?>,
            $routine::<S, 3 $(, $vectors)?>,
            $routine::<S, 4 $(, $vectors)?>,
            $routine::<S, 5 $(, $vectors)?>,
            $routine::<S, 6 $(, $vectors)?>,
        ]
    };
}

impl Specialised for Tiles {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        let (one, two): (Routines, Routines) = (by_rows!(broadcast, 1), by_rows!(broadcast, 2));
        // Three quarters of the registers hold sums.
        let (vectors, broadcast) = if const { S::REGISTERS >= 32 } {
            (4, [one, two, by_rows!(broadcast, 3), by_rows!(broadcast, 4)])
        } else {
            (2, [one, two, two, two])
        };
        let (lanes, lanewise) = (S::LANES, by_rows!(lanewise));
        Self { lanes, width: vectors * lanes, broadcast, lanewise, copy: matrix::copy::<S> }
    }
}

/// Computes a tile of `M` rows whose columns need `N` vectors.
unsafe fn broadcast<S: Single, const M: usize, const N: usize>(tile: &Tile) {
    // SAFETY: every position is within the extent that the caller vouches for.
    S::enable(inlined!(move || unsafe {
        let &Tile { out, lhs, steps, mut rhs, columns, accumulate, ahead, lead } = tile;
        for row in 0..M {
            for vector in 0..N {
                prefetch(out.at(row).wrapping_add(lead).wrapping_add(vector * S::LANES));
            }
        }

        let (lhs, mut sums): ([_; M], _) = (from_fn(|row| lhs.at(row)), [[S::zero(); N]; M]);
        // Steps take turns to move to the second line of a pair, and on to the next pair.
        let (mut line, mut advance) = (ahead.0, CACHE_LINE / size_of::<f32>());
        let turn = advance ^ ahead.1.wrapping_sub(advance);
        // Unrolled, the loop would have its loads hoisted until the sums spill.
        for &offset in steps {
            prefetch(line);
            (line, advance) = (line.wrapping_add(advance), advance ^ turn);
            let mut right = [S::zero(); N];
            for (vector, right) in right.iter_mut().enumerate() {
                *right = S::load(rhs.start.add(vector * S::LANES), S::LANES);
            }
            for (sums, lhs) in sums.iter_mut().zip(lhs) {
                let left = S::splat(*lhs.add(offset));
                for vector in 0..N {
                    sums[vector] = left.mul_add(right[vector], sums[vector]);
                }
            }
            rhs = rhs.skip(1, 0);
        }

        for (row, sums) in sums.iter().enumerate() {
            let to = out.at(row);
            for (vector, &sum) in sums.iter().enumerate() {
                let lanes = if vector + 1 < N { S::LANES } else { columns - vector * S::LANES };
                write(sum, to.add(vector * S::LANES), lanes, accumulate);
            }
        }
    }));
}

/// Computes a tile of `M` rows, one vector across at a time.
unsafe fn lanewise<S: Single, const M: usize>(tile: &Tile) {
    // SAFETY: every position is within the extent that the caller vouches for.
    S::enable(inlined!(move || unsafe {
        let &Tile { out, lhs, steps, rhs, columns, accumulate, .. } = tile;
        for column in (0..columns).step_by(S::LANES) {
            let lhs: [_; M] = from_fn(|row| lhs.at(row).wrapping_add(column));
            let mut sums = [S::zero(); M];
            for (step, &offset) in steps.iter().enumerate() {
                let right = S::load(rhs.at(step, 0).add(column), S::LANES);
                for (sum, lhs) in sums.iter_mut().zip(lhs) {
                    *sum = S::load(lhs.add(offset), S::LANES).mul_add(right, *sum);
                }
            }
            for (row, &sum) in sums.iter().enumerate() {
                write(sum, out.at(row).add(column), S::LANES.min(columns - column), accumulate);
            }
        }
    }));
}

/// Stores `lanes` of `sum`, or adds them to what is there. That many elements must exist.
#[inline(always)]
unsafe fn write<S: Single>(sum: S, to: *mut f32, lanes: usize, accumulate: bool) {
    // SAFETY: the caller vouches for the elements.
    unsafe { (if accumulate { S::load(to, lanes).add(sum) } else { sum }).store(to, lanes) }
}
