//! The loops of a float matmul that are compiled for each instruction set.
//!
//! An element of a tile is one chain of multiply-adds in order of `k`, whichever tile it falls in,
//! so cutting a result into tiles and tasks never changes its bits.

use crate::cpu::element::Number;
use crate::cpu::matrix::{self, Matrix};
use crate::cpu::simd::{
    CACHE_LINE, MAX_LANES, OverWords, Single, Specialised, Vector, Word, inlined, opaque, prefetch,
};

/// The most rows of a tile.
pub const TILE_ROWS: usize = 6;
/// The most vectors across a tile.
pub const MAX_TILE_VECTORS: usize = 4;
/// The most steps of `k` in a block.
pub const DEPTH: usize = 256;
/// The stride of packed rows of a left operand: whole cache lines, and not a power of two of them.
pub const BAND_STRIDE: usize = DEPTH + MAX_LANES;
/// The steps of `k` for which a tile prefetches a pair of lines.
pub const STEPS_PER_PREFETCH: usize = 4;
/// The dot products that are worked on together.
pub const DOTS: usize = 4;

/// `out = lhs * rhs + addend`, for a result that fits in registers.
pub struct Tile<T> {
    /// Has contiguous rows.
    pub out: Matrix<T>,
    pub lhs: Matrix<T>,
    /// Has contiguous rows that are readable up to a whole number of vectors.
    pub rhs: Matrix<T>,
    pub columns: usize,
    pub depth: usize,
    /// Has contiguous rows, unless it is `out` itself.
    pub addend: Option<Matrix<T>>,
    /// Memory to prefetch meanwhile: the first line, and the elements from one to the next.
    pub ahead: (*const T, usize),
}

type TileRoutine<T> = unsafe fn(&Tile<T>);

/// The routines for one element type and instruction set.
pub struct Micro<T> {
    pub lanes: usize,
    /// The most columns of a tile.
    pub tile_columns: usize,
    /// By the number of vectors across and then of rows, less one.
    pub tiles: [[TileRoutine<T>; TILE_ROWS]; MAX_TILE_VECTORS],
    /// For one row and for two, if those tiles would have too few sums to hide their latency.
    thin: Option<[TileRoutine<T>; 2]>,
    pub dots: unsafe fn(*const T, [*const T; DOTS], usize) -> [T; DOTS],
    pub copy: unsafe fn(Matrix<T>, Matrix<T>, usize, usize),
}

impl Specialised for Micro<f32> {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self::of::<S>()
    }
}

impl Specialised for Micro<f64> {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self::of::<D>()
    }
}

impl OverWords for Micro<Word> {
    fn new<V: Vector<Element = Word>>() -> Self {
        Self::of::<V>()
    }
}

impl<T: Number> Micro<T> {
    fn of<V: Vector<Element = T>>() -> Self {
        // Three quarters of the registers hold sums.
        let (one, two) = (tiles::<V, 1>(), tiles::<V, 2>());
        let (vectors, tiles) = if const { V::REGISTERS >= 32 } {
            (4, [one, two, tiles::<V, 3>(), tiles::<V, 4>()])
        } else {
            (2, [one, two, two, two])
        };
        let (lanes, tile_columns) = (V::LANES, vectors * V::LANES);
        let thin: Option<[TileRoutine<T>; 2]> = match const { V::REGISTERS < 32 && V::LANES <= 8 } {
            true => Some([tile::<V, 1, 8>, tile::<V, 2, 4>]),
            false => None,
        };
        Self { lanes, tile_columns, tiles, thin, dots: dots::<V>, copy: matrix::copy::<V> }
    }

    /// The columns and the routine of a wider tile for so few rows, if there is one.
    pub fn thin(&self, rows: usize) -> Option<(usize, TileRoutine<T>)> {
        Some((8 * self.lanes / rows, *self.thin?.get(rows - 1)?))
    }
}

fn tiles<V: Vector, const N: usize>() -> [TileRoutine<V::Element>; TILE_ROWS] {
    [
        tile::<V, 1, N>,
        tile::<V, 2, N>,
        tile::<V, 3, N>,
        tile::<V, 4, N>,
        tile::<V, 5, N>,
        tile::<V, 6, N>,
    ]
}

/// Computes a tile of `M` rows whose columns need `N` vectors. Its matrices must have that extent.
unsafe fn tile<V: Vector, const M: usize, const N: usize>(tile: &Tile<V::Element>) {
    // SAFETY: the demands are the same.
    V::enable(inlined!(move || unsafe {
        // If the compiler sees how the rows are related, it reaches each from the one before it, and
        // that chain of additions is as slow as the multiply-adds.
        let hidden = |start: *mut V::Element| start.with_addr(opaque(start.addr()));
        compute::<V, M, N>(tile, std::array::from_fn(|row| hidden(tile.lhs.at(row, 0))))
    }));
}

/// [`tile`], given the start of each row of `lhs`.
#[inline(always)]
unsafe fn compute<V: Vector, const M: usize, const N: usize>(
    &Tile { out, lhs, rhs, columns, depth, addend, ahead }: &Tile<V::Element>,
    rows: [*mut V::Element; M],
) {
    // Dense rows are in scratch.
    for row in (0..M).take_while(|_| out.row_stride > N * V::LANES) {
        for vector in 0..N {
            prefetch(out.at(row, 0).wrapping_add(vector * V::LANES));
        }
    }

    let (mut sums, mut column, mut panel) = ([[V::zero(); N]; M], 0, rhs.start);
    // Adds the outer product of the next column of `lhs` and the next row of `rhs`.
    let mut step = inlined!(|| {
        let mut right = [V::zero(); N];
        for (vector, right) in right.iter_mut().enumerate() {
            // SAFETY: the row is readable up to `N` whole vectors.
            *right = unsafe { V::load(panel.add(vector * V::LANES), V::LANES) };
        }
        for (row, sums) in rows.iter().zip(&mut sums) {
            // SAFETY: the row has `depth` elements.
            let left = V::splat(unsafe { *row.add(column) });
            for vector in 0..N {
                sums[vector] = left.mul_add(right[vector], sums[vector]);
            }
        }
        (column, panel) = (column + lhs.column_stride, panel.wrapping_add(rhs.row_stride));
        // Otherwise the loads and the addresses of all unrolled steps come first, and spill.
        (column, panel) = (opaque(column), panel.with_addr(opaque(panel.addr())));
    });
    let (mut line, line_stride) = ahead;
    for _ in 0..depth / STEPS_PER_PREFETCH {
        prefetch(line);
        prefetch(line.wrapping_byte_add(CACHE_LINE));
        line = line.wrapping_add(line_stride);
        for _ in 0..STEPS_PER_PREFETCH {
            step();
        }
    }
    for _ in 0..depth % STEPS_PER_PREFETCH {
        step();
    }

    for (row, sums) in sums.iter().enumerate() {
        for (vector, &sum) in sums.iter().enumerate() {
            let lanes = if vector + 1 < N { V::LANES } else { columns - vector * V::LANES };
            // SAFETY: the lanes are within the tile.
            unsafe {
                let sum = match addend {
                    Some(terms) => V::load(terms.at(row, 0).add(vector * V::LANES), lanes).add(sum),
                    None => sum,
                };
                sum.store(out.at(row, 0).add(vector * V::LANES), lanes);
            }
        }
    }
}

/// The dot products of `one` with each of `others`. All must have `depth` contiguous elements.
unsafe fn dots<V: Vector>(
    one: *const V::Element,
    others: [*const V::Element; DOTS],
    depth: usize,
) -> [V::Element; DOTS] {
    V::enable(inlined!(move || {
        let mut sums = [V::zero(); DOTS];
        // SAFETY: the sweep stays within `depth`.
        V::sweep(
            depth,
            inlined!(|at, lanes| unsafe {
                let left = V::load(one.add(at), lanes);
                for i in 0..DOTS {
                    sums[i] = left.mul_add(V::load(others[i].add(at), lanes), sums[i]);
                }
            }),
        );
        let mut totals = [V::Element::default(); DOTS];
        for i in 0..DOTS {
            totals[i] = sums[i].fold(V::add);
        }
        totals
    }))
}
