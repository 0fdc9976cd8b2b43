//! Tensors that last for one kernel, mostly copies in the form that a tuned path wants.

use hetr_graph::DType;
use hetr_graph::program::{Epilogue, View};

use super::Renderer;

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

impl Renderer<'_> {
    /// A row-major tensor that lasts until the end of the present kernel.
    pub(super) fn scratch(&mut self, dtype: DType, shape: &[usize]) -> View {
        self.room.take(dtype, shape)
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
