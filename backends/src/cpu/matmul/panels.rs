//! The matmul of blocks that fit in cache, on one thread.
//!
//! The right operand is cut into panels as wide as a tile. A few rows of the left operand stay in
//! the first-level cache, while the panels stream past from the second.

use std::ops::Range;

use super::micro::{MAX_TILE_VECTORS, Micro, STEPS_PER_PREFETCH, TILE_ROWS, Tile};
use crate::cpu::caches::Caches;
use crate::cpu::element::Number;
use crate::cpu::matrix::{Matrix, copy_elements};
use crate::cpu::simd::{CACHE_LINE, MAX_LANES, Word};

/// The lengths of a matmul: `[m, k]` times `[k, n]`.
#[derive(Clone, Copy)]
pub struct Size {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// A right operand whose rows are contiguous, and readable up to a whole vector, in each panel.
#[derive(Clone, Copy)]
pub struct Panels<T> {
    first: Matrix<T>,
    /// Elements from one panel to the next.
    stride: usize,
}

/// Blocks that will be needed next. Tiles prefetch them, which hides the wait for memory.
pub struct Ahead<T> {
    blocks: [Lines<T>; 2],
}

/// The pairs of cache lines of a block, as a matrix that is walked down one column after another.
/// Memory serves that order faster than row by row, since many of its banks work at once.
#[derive(Clone, Copy)]
struct Lines<T> {
    matrix: Matrix<T>,
    rows: usize,
    columns: usize,
    next_row: usize,
}

impl<T: Copy> Ahead<T> {
    pub fn nothing() -> Self {
        let matrix = Matrix::new(std::ptr::null_mut(), 0, 0);
        Self { blocks: [Lines { matrix, rows: 0, columns: 0, next_row: 0 }; 2] }
    }

    /// Adds a block. Only the last two count, and only those with a contiguous axis.
    pub fn push(&mut self, block: Matrix<T>, rows: usize, columns: usize) {
        let (block, rows, columns) = match (block.row_stride, block.column_stride) {
            (_, 1) => (block, rows, columns),
            (1, _) => (block.transposed(), columns, rows),
            _ => return,
        };
        let line = 2 * CACHE_LINE / size_of::<T>();
        let matrix = Matrix { column_stride: line, ..block };
        let lines = Lines { matrix, rows, columns: columns.div_ceil(line), next_row: 0 };
        self.blocks = [self.blocks[1], lines];
    }

    /// Adds a few long rows, to be walked as one stream if each follows the last.
    pub fn push_along(&mut self, block: Matrix<T>, rows: usize, columns: usize) {
        let line = 2 * CACHE_LINE / size_of::<T>();
        let len = if block.row_stride == columns { rows * columns } else { columns };
        self.push(Matrix::row_major(block.start, line), len.div_ceil(line), line);
    }

    /// The start and stride of the next `count` pairs of lines.
    #[inline]
    pub fn take(&mut self, count: usize) -> Option<(*const T, usize)> {
        let lines = self.blocks.iter_mut().find(|lines| lines.columns > 0)?;
        let start = lines.matrix.at(lines.next_row, 0);
        lines.next_row += count;
        if lines.next_row >= lines.rows {
            (lines.matrix, lines.next_row) = (lines.matrix.skip(0, 1), 0);
            lines.columns -= 1;
        }
        Some((start, lines.matrix.row_stride))
    }
}

impl Ahead<Word> {
    /// [`push`](Self::push) for elements of any `size`, with strides that count bytes.
    pub fn push_bytes(&mut self, block: Matrix<u8>, [rows, columns]: [usize; 2], size: usize) {
        let (block, rows, columns) = if block.column_stride == size {
            (block, rows, columns)
        } else {
            (block.transposed(), columns, rows)
        };
        if block.column_stride == size {
            let words = (columns * size).div_ceil(size_of::<Word>());
            self.push(Matrix { column_stride: 1, ..block.words() }, rows, words);
        }
    }
}

impl<T: Number> Micro<T> {
    /// How much of the second-level cache panels may fill.
    pub fn cache_bytes(&self) -> usize {
        // The rest is for the other operand and the result.
        Caches::of_host().l2 / 2 - (64 << 10)
    }

    /// The width of the panels that `n` columns are packed into.
    fn panel_width(&self, n: usize) -> usize {
        n.next_multiple_of(self.lanes).clamp(self.lanes, self.tile_columns)
    }

    /// The elements that [`pack`](Self::pack) needs.
    pub fn packed_len(&self, k: usize, n: usize) -> usize {
        k * n.next_multiple_of(self.panel_width(n))
    }

    /// Where [`pack`](Self::pack) leaves `k` by `n` elements in `buffer`.
    pub fn packed(&self, buffer: *mut T, k: usize, n: usize) -> Panels<T> {
        let width = self.panel_width(n);
        Panels { first: Matrix::row_major(buffer, width), stride: k * width }
    }

    /// Copies `k` by `n` elements into panels. The padding keeps what it held: its lanes are
    /// computed but never stored.
    ///
    /// # Safety
    ///
    /// `rhs` has that extent, and `buffer` has room for [`packed_len`](Self::packed_len) elements.
    pub unsafe fn pack(&self, buffer: *mut T, rhs: Matrix<T>, k: usize, n: usize) -> Panels<T> {
        let panels = self.packed(buffer, k, n);
        // A few rows at a time go to all panels, so that contiguous rows are read as streams.
        let band = if rhs.column_stride == 1 { 16 } else { k.max(1) };
        for row in (0..k).step_by(band) {
            for (panel, column) in (0..n).step_by(self.tile_columns).enumerate() {
                let to = panels.panel(panel).skip(row, 0);
                let (rows, columns) = (band.min(k - row), self.tile_columns.min(n - column));
                // SAFETY: the part is cut to the extent, and lies in its panel.
                unsafe { (self.copy)(to, rhs.skip(row, column), rows, columns) };
            }
        }
        panels
    }

    /// The first `n` columns of `rhs` as panels, if they need no packing for that.
    pub fn in_place(&self, rhs: Matrix<T>, n: usize) -> Option<Panels<T>> {
        let whole_vectors = rhs.column_stride == 1 && n.is_multiple_of(self.lanes);
        whole_vectors.then_some(Panels { first: rhs, stride: self.tile_columns })
    }

    /// `out = lhs * rhs`, or `out += lhs * rhs`.
    ///
    /// # Safety
    ///
    /// The operands have at least this size, and no other thread uses `out`.
    pub unsafe fn multiply(
        &self,
        out: Matrix<T>,
        lhs: Matrix<T>,
        rhs: Panels<T>,
        Size { m, n, k }: Size,
        accumulate: bool,
        ahead: &mut Ahead<T>,
    ) {
        for (row, rows) in row_tiles(m, TILE_ROWS).map(|rows| (rows.start, rows.len())) {
            for (panel, column) in (0..n).step_by(self.tile_columns).enumerate() {
                let columns = self.tile_columns.min(n - column);
                let (out, lhs, rhs) = (out.skip(row, column), lhs.skip(row, 0), rhs.panel(panel));
                let ahead = ahead.take(k / STEPS_PER_PREFETCH).unwrap_or((lhs.start, 0));
                let addend = accumulate.then_some(out);
                let tile = Tile { out, lhs, rhs, columns, depth: k, addend, ahead };
                // SAFETY: the tile is cut to the size.
                unsafe { self.compute(&tile, rows) };
            }
        }
    }

    /// Runs the routine for a tile, whose matrices must have its extent.
    #[inline(always)]
    pub unsafe fn compute(&self, tile @ &Tile { out, columns, .. }: &Tile<T>, rows: usize) {
        let routine = self.tiles[(columns - 1) >> self.lanes.ilog2()][rows - 1];
        // SAFETY: the routine is the one for this extent.
        unsafe {
            if out.column_stride == 1 || columns == 1 {
                routine(tile);
            } else {
                scattered(routine, tile, rows);
            }
        }
    }
}

/// The rows of each tile. Two middling tiles of registers are faster than a full one and a sliver.
pub fn row_tiles(m: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        end += match m - start {
            left if left <= most || most > TILE_ROWS => left.min(most),
            left => left.div_ceil(2).min(most),
        };
        (start < m).then_some(start..end)
    })
}

impl<T> Panels<T> {
    fn panel(&self, number: usize) -> Matrix<T> {
        Matrix { start: self.first.start.wrapping_add(number * self.stride), ..self.first }
    }
}

/// Runs a tile whose result lacks contiguous rows. The other demands of `routine` stand.
#[inline(never)]
unsafe fn scattered<T: Number>(routine: unsafe fn(&Tile<T>), tile: &Tile<T>, rows: usize) {
    let mut buffer = [T::default(); TILE_ROWS * MAX_TILE_VECTORS * MAX_LANES];
    let (out, staged) = (tile.out, Matrix::row_major(buffer.as_mut_ptr(), tile.columns));
    // SAFETY: the buffer holds any tile, and the caller vouches for `out`.
    unsafe {
        if let Some(addend) = tile.addend {
            copy_elements(staged, addend, rows, tile.columns);
        }
        routine(&Tile { out: staged, addend: tile.addend.and(Some(staged)), ..*tile });
        copy_elements(out, staged, rows, tile.columns);
    }
}
