//! The matmuls of one head, on words. Without instructions for bf16, those are f32.

use std::ops::Range;

use hetr_graph::DType;

use crate::cpu::convert::Converter;
use crate::cpu::kernel::Target;
use crate::cpu::matmul::{Ahead, STEPS_PER_PREFETCH, Tile, row_tiles};
use crate::cpu::matrix::Matrix;
use crate::cpu::packed::{Multiplier, Started, band_stride};
use crate::cpu::simd::Word;

pub struct Products {
    pub multiplier: Multiplier,
    /// To words, from the operands and from f32.
    pub operands: Converter,
    pub floats: Converter,
    /// The terms of a panel that stay in the first-level cache.
    piece: usize,
}

/// A right operand.
#[derive(Clone, Copy)]
pub struct Panels {
    start: *mut Word,
    /// The words down a panel, and across all of them.
    rows: usize,
    columns: usize,
}

impl Products {
    pub fn new(operands: DType, target: Target) -> Self {
        let narrow = Multiplier::new(operands, target);
        let multiplier =
            if narrow.widen.is_some() { Multiplier::new(DType::F32, target) } else { narrow };
        let [operands, floats] = [operands, DType::F32]
            .map(|from| Converter::new(target.instructions, from, multiplier.dtypes[0]));
        let piece = multiplier.piece(target.caches).next_multiple_of(multiplier.lanes);
        Self { multiplier, operands, floats, piece }
    }

    /// `len` rows or columns with the padding that tiles may touch.
    pub fn padded(&self, len: usize) -> usize {
        len.next_multiple_of(self.multiplier.lanes)
    }

    /// The words of a right operand of `k` by `n`.
    pub fn right_len(&self, k: usize, n: usize) -> usize {
        self.multiplier.words(1, k) * self.padded(n)
    }

    /// The words of a left operand of `m` by `k`.
    pub fn left_len(&self, m: usize, k: usize) -> usize {
        band_stride(self.padded(m)) * band_stride(self.multiplier.words(0, k))
    }

    fn panel(&self, Panels { start, rows, columns }: Panels, first: usize) -> Matrix<Word> {
        Matrix::row_major(
            start.wrapping_add(first * rows),
            self.multiplier.width.min(columns - first),
        )
    }

    /// Packs an operand of `k` by `n`, which must exist, into a buffer that has room for it.
    pub unsafe fn right(&self, buffer: *mut Word, from: Matrix<u8>, [k, n]: [usize; 2]) -> Panels {
        let panels =
            Panels { start: buffer, rows: self.multiplier.words(1, k), columns: self.padded(n) };
        let (width, used) = (self.multiplier.width, k.div_ceil(self.operands.per_word()));
        for first in (0..n).step_by(width) {
            let panel = self.panel(panels, first);
            // SAFETY: the panel is within the operand and the buffer.
            unsafe {
                self.operands.pack(
                    panel.transposed(),
                    from.skip(0, first).transposed(),
                    width.min(n - first),
                    k,
                );
                panel.at(used, 0).write_bytes(0, (panels.rows - used) * panel.row_stride);
            }
        }
        panels
    }

    /// The same for a left operand of `m` by `k`, which stays where it is if tiles can read it there.
    pub unsafe fn left(
        &self,
        converter: &Converter,
        buffer: *mut Word,
        from: Matrix<u8>,
        [m, k]: [usize; 2],
    ) -> Matrix<Word> {
        let (words, takes_any_strides) =
            (self.multiplier.words(0, k), !self.multiplier.needs_padding());
        if let Some(words) = converter.as_words(from, k).filter(|_| takes_any_strides) {
            return words;
        }
        let to = match takes_any_strides && from.row_stride == converter.sizes[0] {
            true => Matrix::new(buffer, 1, band_stride(m)),
            false => Matrix::row_major(buffer, band_stride(words)),
        };
        // SAFETY: the buffer holds the operand either way round.
        unsafe {
            converter.pack(to, from, m, k);
            let used = k.div_ceil(converter.per_word());
            (0..m)
                .take_while(|_| used < words)
                .for_each(|row| to.at(row, used).write_bytes(0, words - used));
        }
        to
    }

    /// `out = lhs * rhs`, or `out += lhs * rhs`, for `m` rows and some terms and columns of `rhs`.
    ///
    /// # Safety
    ///
    /// Both ranges start at a [padded](Self::padded) length and end at one or with the operand. `out`
    /// has contiguous rows, and that extent with its padding.
    pub unsafe fn multiply(
        &self,
        (started, ahead): &mut (Started, Ahead<Word>),
        (out, accumulates): (Matrix<f32>, bool),
        (lhs, m): (Matrix<Word>, usize),
        (rhs, terms, columns): (Panels, Range<usize>, Range<usize>),
    ) {
        let (multiplier, mut column) = (&self.multiplier, columns.start);
        while column < columns.end {
            let first = column - column % multiplier.width;
            let end = columns.end.min(first + multiplier.width);
            let (panel, out) = (
                self.panel(rhs, first).skip(0, column - first),
                out.skip(0, column - columns.start),
            );
            for done in (0..terms.len().max(1)).step_by(self.piece) {
                let depth = multiplier.words(0, self.piece.min(terms.len() - done));
                let (lhs, rhs) = (
                    lhs.skip(0, multiplier.words(0, done)),
                    panel.skip(multiplier.words(1, terms.start + done), 0),
                );
                for rows in row_tiles(m, multiplier.rows) {
                    let (out, lhs) = (out.skip(rows.start, 0), lhs.skip(rows.start, 0));
                    let addend = (accumulates || done > 0).then_some(out);
                    let ahead = ahead.take(depth / STEPS_PER_PREFETCH).unwrap_or((lhs.start, 0));
                    // SAFETY: the tile is within the extent that the caller vouches for.
                    unsafe {
                        started.compute(
                            &Tile { out, lhs, rhs, columns: end - column, depth, addend, ahead },
                            rows.len(),
                        )
                    };
                }
            }
            column = end;
        }
    }
}
