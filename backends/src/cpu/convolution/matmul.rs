//! The matmul of a block of windows and one panel, on one thread.
//!
//! The sum is cut into blocks by its length and the panel's width alone.

use super::Finish;
use super::tiles::{MAX_WIDTH, Routine, Rows, STEPS_PER_PREFETCH, Tile, Tiles};
use crate::cpu::grid::{Grid, Scattered, parts};
use crate::cpu::matmul::{Ahead, TILE_ROWS, row_tiles};
use crate::cpu::matrix::{Matrix, copy_elements};

/// The most rows that are worked on at a time.
pub const MAX_ROWS: usize = 1024;
const MAX_DEPTH: usize = 512;
/// The most elements of a block of the right operand.
const PANEL: usize = 8192;
/// The steps of a tile that take about as long as a read from memory.
const LEAD_STEPS: usize = 100;

/// `out = lhs * rhs`, or `out += lhs * rhs`.
pub struct Gemm<'a, 'b> {
    pub out: Scattered,
    /// The first element, and the offsets from it of the rows and of the columns.
    pub lhs: (*mut f32, Grid, Grid),
    pub rhs: Scattered,
    /// At most the width of a tile.
    pub columns: usize,
    pub is_lanewise: bool,
    pub accumulate: bool,
    pub finish: Option<&'a mut Finish<'b>>,
    /// Where `rhs` is likely to start in the thread's next matmul.
    pub next_rhs: *mut f32,
    /// What else that matmul will read.
    pub next_lhs: Ahead<f32>,
}

/// A thread's working memory. Any bytes make one.
#[repr(C, align(64))]
pub struct Workspace {
    panel: [f32; PANEL],
    steps: [usize; MAX_DEPTH],
    lhs_rows: [usize; MAX_ROWS],
    out_rows: [usize; MAX_ROWS],
}

impl Gemm<'_, '_> {
    /// # Safety
    ///
    /// The operands have the extents that their grids and `columns` give, and no other thread uses
    /// `out`. A lanewise `lhs` is readable up to a whole number of vectors.
    pub unsafe fn compute(mut self, tiles: &Tiles, workspace: &mut Workspace) {
        let Self { out, lhs: (lhs, lhs_rows, lhs_steps), rhs, columns, .. } = self;
        let (vectors, depth) = (columns.div_ceil(tiles.lanes), lhs_steps.count());
        let width = vectors * tiles.lanes;
        let routines =
            if self.is_lanewise { &tiles.lanewise } else { &tiles.broadcast[vectors - 1] };
        let packed = Matrix::row_major(workspace.panel.as_mut_ptr(), width);

        for rows in parts(lhs_rows.count(), MAX_ROWS) {
            let lhs_rows = lhs_rows.offsets(rows.clone(), &mut workspace.lhs_rows);
            let out_rows = out.rows.offsets(rows.clone(), &mut workspace.out_rows);
            let is_usable = rhs.rows.is_one_run() && rhs.column_stride == 1 && columns == width;
            // Packing pays only for rows that lie apart and are read several times.
            let in_place = is_usable && (rhs.rows.step() == width || rows.len() <= 2 * TILE_ROWS);
            for block in parts(depth, MAX_DEPTH.min(PANEL / width)) {
                let panel = if in_place {
                    rhs.run(0).skip(block.start, 0)
                } else {
                    // SAFETY: the run is within the operand, and the panel holds any block.
                    rhs.runs(block.clone(), |from, run| unsafe {
                        (tiles.copy)(packed.skip(run.start, 0), from, run.len(), columns);
                    });
                    packed
                };
                let next = match block.end < depth {
                    true => rhs.run(rhs.rows.offset(block.end)),
                    false => Matrix { start: self.next_rhs, ..rhs.run(0) },
                };
                let mut ahead = Ahead::nothing();
                ahead.push(next, block.len(), columns);

                let accumulate = self.accumulate || block.start > 0;
                let mut finish = self.finish.as_mut().filter(|_| block.end == depth);
                // A short tile ends before memory has answered, so an earlier one has to ask.
                let lead = (LEAD_STEPS / block.len().max(1)).min(8) * TILE_ROWS;
                let lead = lead.wrapping_mul(out.rows.step());
                let steps = lhs_steps.offsets(block, &mut workspace.steps);
                for rows in row_tiles(rows.len(), TILE_ROWS) {
                    let lines = steps.len() / STEPS_PER_PREFETCH;
                    let ahead = ahead.take(lines).or_else(|| self.next_lhs.take(lines));
                    let out_rows = Rows { start: out.start, offsets: &out_rows[rows.clone()] };
                    if let Some(finish) = &finish {
                        finish.prefetch(
                            Rows { start: out.start.wrapping_add(lead), ..out_rows },
                            columns,
                        );
                    }
                    let tile = Tile {
                        out: out_rows,
                        lhs: Rows { start: lhs, offsets: &lhs_rows[rows.clone()] },
                        steps,
                        rhs: panel,
                        columns,
                        accumulate,
                        ahead: ahead.unwrap_or((lhs, 0)),
                        lead,
                    };
                    // SAFETY: the tile is within the operands, and the routine has its extent.
                    unsafe {
                        if out.column_stride == 1 || columns == 1 {
                            routines[rows.len() - 1](&tile);
                        } else {
                            staged(routines[rows.len() - 1], tile, out.column_stride);
                        }
                        if let Some(finish) = &mut finish {
                            finish.apply(out_rows, columns);
                        }
                    }
                }
            }
        }
    }
}

/// Runs a tile whose result lacks contiguous rows. The other demands of `routine` stand.
#[inline(never)]
unsafe fn staged(routine: Routine, tile: Tile, column_stride: usize) {
    let mut buffer = [0.0; TILE_ROWS * MAX_WIDTH];
    let offsets: [_; TILE_ROWS] = std::array::from_fn(|row| row * MAX_WIDTH);
    let buffer = Rows { start: buffer.as_mut_ptr(), offsets: &offsets };
    let rows = (0..tile.out.offsets.len()).map(|row| {
        (Matrix::new(tile.out.at(row), 0, column_stride), Matrix::row_major(buffer.at(row), 0))
    });
    // SAFETY: the buffer holds any tile, and the caller vouches for `out`.
    unsafe {
        if tile.accumulate {
            rows.clone().for_each(|(out, staged)| copy_elements(staged, out, 1, tile.columns));
        }
        routine(&Tile { out: buffer, ..tile });
        rows.for_each(|(out, staged)| copy_elements(out, staged, 1, tile.columns));
    }
}
