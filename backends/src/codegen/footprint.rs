//! Which kernels may change places.

use std::ops::Range;

use hetr_graph::program::{Kernel, Storage};

/// The bytes that kernels use, and whether they write them.
#[derive(Default)]
pub struct Footprint(Vec<(Storage, Range<usize>, bool)>);

impl Footprint {
    pub fn of(kernel: &Kernel) -> Self {
        let mut footprint = Self::default();
        kernel.clone().visit(&mut |view, shape, writes| {
            // A reduction of nothing still stores its identity, with a stride of zero.
            let axes = shape.iter().zip(&view.strides).filter(|(_, by)| !writes || **by > 0);
            let last = axes.map(|(len, by)| Some(len.checked_sub(1)?.saturating_mul(*by)));
            if let Some(last) = last.sum::<Option<usize>>() {
                let end = view.offset.saturating_add((last + 1) * view.dtype.size());
                footprint.add(view.storage, view.offset..end, writes);
            }
        });
        footprint
    }

    pub fn add(&mut self, storage: Storage, bytes: Range<usize>, writes: bool) {
        self.0.push((storage, bytes, writes));
    }

    pub fn writes_variables(&self) -> bool {
        self.0.iter().any(|(storage, _, writes)| *writes && matches!(storage, Storage::Variable(_)))
    }

    /// Whether it matters if someone else reads these bytes before or after, or `writes` them.
    pub fn conflicts(&self, storage: Storage, bytes: &Range<usize>, writes: bool) -> bool {
        self.0.iter().any(|(own_storage, own, own_writes)| {
            (writes || *own_writes)
                && *own_storage == storage
                && own.start < bytes.end
                && bytes.start < own.end
        })
    }

    #[cfg(feature = "cuda")]
    pub fn merge(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    #[cfg(feature = "cuda")]
    pub fn depends_on(&self, other: &Self) -> bool {
        self.0.iter().any(|(storage, bytes, writes)| other.conflicts(*storage, bytes, *writes))
    }
}
