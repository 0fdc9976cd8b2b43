//! Tensors that last for one kernel. They lie in the arena, after all that the program uses.

use std::ops::Range;

use hetr_graph::DType;
use hetr_graph::program::{BadIndex, Storage, View, dense_strides};

/// What NVIDIA's libraries want of their workspaces.
pub const ALIGNMENT: usize = 256;

pub struct Scratch {
    /// What the present kernel has taken.
    pub taken: Range<usize>,
    /// The size of the arena, with the scratch of any kernel so far.
    pub arena_bytes: usize,
    /// Two i64 that last: the first check that failed, or -1, and the index that it refused.
    pub status: Range<usize>,
}

impl Scratch {
    /// For a program that uses this much of the arena itself.
    pub fn after(arena_bytes: usize) -> Self {
        let start = arena_bytes.next_multiple_of(ALIGNMENT);
        let end = start + ALIGNMENT;
        Self { taken: end..end, arena_bytes: end, status: start..start + 2 * size_of::<i64>() }
    }

    /// Frees all, for the next kernel.
    pub fn reset(&mut self) {
        self.taken.end = self.taken.start;
    }

    /// A row-major tensor.
    pub fn take(&mut self, dtype: DType, shape: &[usize]) -> View {
        let (offset, bytes) = (self.taken.end, shape.iter().product::<usize>() * dtype.size());
        self.taken.end += bytes.next_multiple_of(ALIGNMENT);
        self.arena_bytes = self.arena_bytes.max(self.taken.end);
        let strides = dense_strides(shape, 0..shape.len());
        View { storage: Storage::Arena, offset, dtype, strides }
    }

    /// The status, as a vector.
    pub fn status_view(&self) -> View {
        let (offset, dtype) = (self.status.start, DType::I64);
        View { storage: Storage::Arena, offset, dtype, strides: vec![1] }
    }
}

/// What the bytes of a status say.
pub fn bad_index(status: &[u8]) -> Option<BadIndex> {
    let [check, index]: [i64; 2] = bytemuck::pod_read_unaligned(&status[..16]);
    Some(BadIndex { check: usize::try_from(check).ok()?, index })
}

/// `view` from `start` on along `axis`.
pub fn advanced(view: &View, axis: usize, start: usize) -> View {
    let bytes = if start == 0 { 0 } else { start * view.strides[axis] * view.dtype.size() };
    View { offset: view.offset + bytes, ..view.clone() }
}
