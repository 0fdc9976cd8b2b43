//! One thread's work on a packed matmul.
//!
//! Integers are multiplied as they are stored. With zero points `a` and `b` and `k` terms, the sum
//! then lacks `k a b - a (the sum of its column) - b (the sum of its row)`.

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use hetr_graph::DType;

use super::multiplier::Started;
use super::{Packed, Padding, band_stride};
use crate::cpu::convert::shift;
use crate::cpu::epilogue::{Bound, ROWS_AT_ONCE, Rows};
use crate::cpu::grid::unravel;
use crate::cpu::kernel::Context;
use crate::cpu::matmul::{Ahead, STEPS_PER_PREFETCH, Tile, row_tiles};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Word;

/// Its unsafe methods have the contract of `Prepared::run`, for tasks that no other thread has.
pub struct Worker<'a> {
    kernel: &'a Packed,
    context: &'a Context<'a>,
    scratch: *mut u8,
    /// The right operand, if all of it is packed.
    panels: Option<*mut Word>,
    started: Started<'a>,
    epilogue: Bound<'a>,
    padding: Padding,
    /// Those of the numbers that tiles read.
    zero_points: [i32; 2],
    /// The set, the first row and the first term of the band, and where it is.
    band: Option<([usize; 3], Matrix<Word>)>,
}

/// A band's part of one panel.
struct Strip<'a> {
    set: usize,
    panel: usize,
    sums: Matrix<Word>,
    /// Of the rows in the result.
    offsets: &'a [usize],
}

impl<'a> Worker<'a> {
    pub unsafe fn new(
        kernel: &'a Packed,
        context: &'a Context,
        scratch: *mut u8,
        panels: Option<*mut Word>,
    ) -> Self {
        let Packed { left, right, multiplier, parts, .. } = kernel;
        // SAFETY: the contract is the same, and the scratch has this part.
        let (stored, epilogue) = unsafe {
            (
                kernel.zero_points(context),
                kernel.epilogue.bind(context, parts.epilogue.within(scratch)),
            )
        };
        let dtypes = [left.dtype(), right.source.view.dtype];
        let zero_points = [0, 1]
            .map(|side| stored[side].wrapping_add(shift(dtypes[side], multiplier.dtypes[side])));
        let (padding, started) = (Padding([stored[0] as u8; _]), multiplier.start());
        Self {
            kernel,
            context,
            scratch,
            panels,
            started,
            epilogue,
            padding,
            zero_points,
            band: None,
        }
    }

    pub unsafe fn run(&mut self, task: usize) {
        let kernel @ Packed { right, result, multiplier, blocks, parts, .. } = self.kernel;
        let ([set, band, group], k) = (unravel(task, kernel.counts()), right.source.rows.count());
        let part =
            |number: usize, len: usize, all: usize| number * len..all.min((number + 1) * len);
        let rows = part(band, blocks.rows, result.rows.count());
        let panels = part(group, blocks.panels, right.panels());
        // SAFETY: the scratch has these parts, and all ranges are cut to the operands.
        unsafe {
            let table = from_raw_parts_mut(parts.offsets.within(self.scratch), rows.len());
            let offsets = result.rows.offsets(rows.clone(), table);
            for chunk in (0..k.div_ceil(blocks.chunk).max(1)).map(|at| part(at, blocks.chunk, k)) {
                let lhs = self.band(set, rows.clone(), chunk.start);
                for panel in panels.clone() {
                    // With one chunk, a strip is finished before the next starts.
                    let place = if blocks.chunk < k { panel - panels.start } else { 0 };
                    let sums = Matrix::row_major(parts.sums.within(self.scratch), multiplier.width);
                    let sums = sums.skip(place * blocks.rows, 0);
                    let strip = Strip { set, panel, sums, offsets };
                    for first in (chunk.start..chunk.end.max(1)).step_by(blocks.piece) {
                        let terms = first..k.min(first + blocks.piece);
                        let next = match (terms.end < chunk.end, panel + 1 < panels.end) {
                            (true, _) => (panel, terms.end),
                            (_, true) => (panel + 1, chunk.start),
                            _ if chunk.end < k => (panels.start, chunk.end),
                            _ => (panels.end % right.panels(), 0),
                        };
                        let lhs = lhs.skip(0, multiplier.words(0, first - chunk.start));
                        self.multiply(&strip, lhs, terms, self.ahead(set, next));
                    }
                }
            }
        }
    }

    /// The words of `rows` from the term `first` to the end of its chunk.
    unsafe fn band(&mut self, set: usize, rows: Range<usize>, first: usize) -> Matrix<Word> {
        let Packed { left, right, multiplier, to_words, blocks, parts, .. } = self.kernel;
        let (start, k) = (first - first % blocks.band, right.source.rows.count());
        let (key, terms) = ([set, rows.start, start], start..k.min(start + blocks.band));
        let held = self.band.filter(|(held, _)| *held == key).map(|(_, band)| band);
        // SAFETY: the rows and terms exist, and the scratch holds any band.
        let band = held.unwrap_or_else(|| unsafe {
            let words = multiplier.words(0, terms.len());
            let is_usable = !multiplier.needs_padding() && k.is_multiple_of(multiplier.step);
            let matrix = left.matrix(self.context, set).filter(|_| is_usable);
            let in_place = matrix.and_then(|all| to_words.as_words(all.skip(rows.start, start), k));
            // The lines of a column would be evicted before the next rows come to them.
            let in_place = in_place.filter(|band| band.column_stride == 1);
            let band = in_place.unwrap_or_else(|| {
                let band =
                    Matrix::row_major(parts.band.within::<Word>(self.scratch), band_stride(words));
                let part = (set, rows.clone(), terms.clone());
                left.pack(self.context, part, (to_words, &self.padding), band);
                let used = terms.len().div_ceil(to_words.per_word());
                for row in (0..rows.len()).take_while(|_| used < words) {
                    band.at(row, used).write_bytes(0, words - used);
                }
                band
            });
            if self.zero_points[1] != 0 {
                self.sum_rows(band, [rows.len(), words], start > 0);
            }
            band
        });
        self.band = Some((key, band));
        band.skip(0, multiplier.words(0, first - start))
    }

    /// Works out what each row adds to its sums.
    unsafe fn sum_rows(&self, band: Matrix<Word>, [rows, words]: [usize; 2], continues: bool) {
        fn sum<T: Copy + Into<i32> + bytemuck::Pod>(words: &[Word]) -> i32 {
            let numbers: &[T] = bytemuck::cast_slice(words);
            numbers.iter().fold(0, |sum: i32, &number| sum.wrapping_add(number.into()))
        }
        let sum = match self.kernel.multiplier.dtypes[0] {
            DType::U8 => sum::<u8>,
            DType::I8 => sum::<i8>,
            _ => sum::<i16>,
        };
        let terms = self.kernel.parts.row_terms.within::<i32>(self.scratch);
        for row in 0..rows {
            // SAFETY: the band has this extent, and the scratch a term for each row.
            unsafe {
                let own =
                    sum(from_raw_parts(band.at(row, 0), words)).wrapping_mul(self.zero_points[1]);
                *terms.add(row) = if continues { *terms.add(row) } else { 0 }.wrapping_sub(own);
            }
        }
    }

    /// The piece of a panel that starts at a term, to be prefetched.
    fn ahead(&self, set: usize, (panel, first): (usize, usize)) -> Ahead<Word> {
        let Packed { right, multiplier, blocks, .. } = self.kernel;
        let (mut ahead, terms) =
            (Ahead::nothing(), blocks.piece.min(right.source.rows.count() - first));
        if let Some(panels) = self.panels {
            let piece = right.panel(panels, set, panel).skip(multiplier.words(1, first), 0);
            ahead.push_along(piece, multiplier.words(1, terms), piece.row_stride);
        } else {
            let all = right.source.matrix(right.source.storage(self.context), set);
            let extent = [terms, right.columns(panel)];
            ahead.push_bytes(
                all.skip(first, panel * right.width),
                extent,
                right.source.view.dtype.size(),
            );
        }
        ahead
    }

    /// Those `terms` of a strip's panel, as tiles read them.
    unsafe fn piece(&self, &Strip { set, panel, .. }: &Strip, terms: Range<usize>) -> Matrix<Word> {
        let Packed { right, multiplier, parts, .. } = self.kernel;
        let rows = multiplier.words(1, terms.len());
        // SAFETY: the terms exist, and the scratch holds any piece in both forms.
        unsafe {
            let piece = match self.panels {
                Some(panels) => {
                    right.panel(panels, set, panel).skip(multiplier.words(1, terms.start), 0)
                }
                None => {
                    let piece = right.rows_at(parts.piece.within(self.scratch), panel);
                    right.pack_piece(
                        piece,
                        right.source.storage(self.context),
                        [set, panel],
                        terms,
                        rows,
                    );
                    piece
                }
            };
            let Some(widen) = multiplier.widen else { return piece };
            let widened = Matrix { start: parts.widened.within(self.scratch), ..piece };
            widen(widened.start, piece.start, rows, piece.row_stride);
            widened
        }
    }

    /// What each column of a strip adds to its sums, as a row that repeats.
    unsafe fn column_terms(&self, &Strip { set, panel, .. }: &Strip) -> Option<Matrix<Word>> {
        let (Packed { right, parts, .. }, [a, b]) = (self.kernel, self.zero_points);
        let panels = self.panels.filter(|_| self.kernel.is_integer() && a != 0)?;
        let (own, columns) = (right.panel(panels, set, panel), right.columns(panel));
        let (terms, all) = (
            parts.column_terms.within::<i32>(self.scratch),
            b.wrapping_mul(right.source.rows.count() as i32),
        );
        // SAFETY: the panel has a sum for each column, and the scratch a term.
        let (sums, row) = unsafe {
            (from_raw_parts(right.sums(own), columns), from_raw_parts_mut(terms, columns))
        };
        row.iter_mut()
            .zip(sums)
            .for_each(|(term, &sum)| *term = all.wrapping_sub(sum).wrapping_mul(a));
        Some(Matrix::row_major(terms.cast(), 0))
    }

    /// Adds `terms` to the sums of a strip, and finishes it if they are the last.
    unsafe fn multiply(
        &mut self,
        strip: &Strip,
        lhs: Matrix<Word>,
        terms: Range<usize>,
        mut ahead: Ahead<Word>,
    ) {
        let Packed { right, result, multiplier, .. } = self.kernel;
        let (columns, depth) = (right.columns(strip.panel), multiplier.words(0, terms.len()));
        let (is_first, is_last) = (terms.start == 0, terms.end == right.source.rows.count());
        let first = (strip.panel * right.width).wrapping_mul(result.column_stride);
        let first = first.wrapping_add(result.offset(strip.set));
        // SAFETY: the band, the piece and the sums have each tile's extent, with any padding.
        unsafe {
            let rhs = self.piece(strip, terms);
            let initial = if is_first { self.column_terms(strip) } else { Some(strip.sums) };
            let (count, at_once) = (strip.offsets.len(), ROWS_AT_ONCE.max(multiplier.rows));
            // The first row that is not finished yet.
            let mut top = 0;
            for rows in row_tiles(count, multiplier.rows) {
                let (lhs, addend) =
                    (lhs.skip(rows.start, 0), initial.map(|all| all.skip(rows.start, 0)));
                // Sums that are finished at once all pass through the same few lines of the cache.
                let sums = strip.sums.skip(if is_first && is_last { 0 } else { top }, 0);
                let result =
                    |rows: Range<usize>| Rows { first, offsets: &strip.offsets[rows], columns };
                if is_last {
                    self.epilogue.prefetch(result(rows.clone()));
                }
                let (out, ahead) =
                    (sums.skip(rows.start - top, 0), ahead.take(depth / STEPS_PER_PREFETCH));
                let ahead = ahead.unwrap_or((lhs.start, 0));
                self.started
                    .compute(&Tile { out, lhs, rhs, columns, depth, addend, ahead }, rows.len());
                if is_last && (rows.end == count || rows.end - top >= at_once) {
                    self.finish(sums, top, result(top..rows.end));
                    top = rows.end;
                }
            }
        }
    }

    /// Writes the results of the band's rows from `first` on.
    #[inline(always)]
    unsafe fn finish(&mut self, sums: Matrix<Word>, first: usize, rows: Rows) {
        let Packed { result, to_result, parts, .. } = self.kernel;
        // SAFETY: the sums have the extent of the rows, which are within the result.
        unsafe {
            for row in (0..rows.offsets.len()).take_while(|_| self.zero_points[1] != 0) {
                let term = *parts.row_terms.within::<i32>(self.scratch).add(first + row);
                let sums = from_raw_parts_mut(sums.at(row, 0).cast::<i32>(), rows.columns);
                sums.iter_mut().for_each(|sum| *sum = sum.wrapping_add(term));
            }
            let Some(converter) = to_result else {
                return self.epilogue.apply(rows, Some(sums));
            };
            let (start, size) =
                (self.context.address::<u8>(&result.view), result.view.dtype.size());
            for (row, offset) in rows.offsets.iter().enumerate() {
                let to = start.wrapping_add(rows.first.wrapping_add(*offset).wrapping_mul(size));
                let to = Matrix::new(to, 0, result.column_stride.wrapping_mul(size));
                (converter.copy)(to, sums.skip(row, 0).bytes(), 1, rows.columns);
            }
        }
    }
}
