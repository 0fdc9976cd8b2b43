//! Tensors that last for one kernel, mostly copies in the form that a tuned path wants.

use hetr_graph::DType;
use hetr_graph::program::{Epilogue, Storage, View, dense_strides};

use super::{Renderer, SCRATCH_ALIGNMENT};

/// The widest load, in bytes. Tensor cores and the libraries want rows that start at a multiple.
pub const VECTOR_BYTES: usize = 16;

/// Whether the last axis has no gaps, and each of its runs is made of whole, aligned vectors.
pub fn has_aligned_rows(view: &View, shape: &[usize]) -> bool {
    let is_whole = |count: usize| count.is_multiple_of(VECTOR_BYTES / view.dtype.size());
    let mut axes = shape.iter().zip(&view.strides).rev();
    axes.next().is_some_and(|(&len, &stride)| stride == 1 && is_whole(len))
        && axes.all(|(&len, &stride)| len == 1 || is_whole(stride))
        && view.alignment() >= VECTOR_BYTES
}

/// `view` from `start` on along `axis`.
pub fn advanced(view: &View, axis: usize, start: usize) -> View {
    let bytes = if start == 0 { 0 } else { start * view.strides[axis] * view.dtype.size() };
    View { offset: view.offset + bytes, ..view.clone() }
}

impl Renderer<'_> {
    /// A row-major tensor that lasts until the end of the present kernel.
    pub(super) fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        let offset = self.scratch.end;
        let bytes = shape.iter().product::<usize>() * dtype.size();
        self.scratch.end += bytes.next_multiple_of(SCRATCH_ALIGNMENT);
        self.arena_bytes = self.arena_bytes.max(self.scratch.end);
        let strides = dense_strides(shape, 0..shape.len());
        View { storage: Storage::Arena, offset, dtype, strides }
    }

    /// Writes `from` to `to`, cast if their dtypes differ.
    pub(super) fn copy(&mut self, shape: &[usize], from: &View, to: &View) {
        self.finish(shape, from, &Epilogue::default(), to);
    }

    /// A row-major copy of `view` in `dtype`, which repeats along the same leading axes.
    pub(super) fn copied(&mut self, view: &View, shape: &[usize], dtype: DType) -> View {
        let repeats = |axis: usize| axis + 1 < shape.len() && view.strides[axis] == 0;
        let len = |axis: usize| if repeats(axis) { shape[axis].min(1) } else { shape[axis] };
        let distinct = Vec::from_iter((0..shape.len()).map(len));
        let mut copy = self.scratch(dtype, &distinct);
        self.copy(&distinct, view, &copy);
        (0..shape.len()).filter(|&axis| repeats(axis)).for_each(|axis| copy.strides[axis] = 0);
        copy
    }
}
