//! Weights that a device uses where they lie in a file. They then load at once, and all processes of
//! a host share them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;

use hetr_backends::Loan;
use hetr_comm::Transport;
use memmap2::{MmapMut, MmapOptions};

use super::{Child, Reply};
use crate::files::{self, Access, Digest, Slice};

/// A whole file. Writes to it stay in this process.
pub struct Mapping(MmapMut);

impl Mapping {
    fn of(file: &File) -> io::Result<Self> {
        // SAFETY: the manual asks that a model's file is not changed in place while it runs, and
        // kernels take any bytes for weights.
        unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }.map(Self)
    }

    /// The bytes of a slice, if they are one aligned range of the file.
    fn bytes(&mut self, slice: &Slice) -> Option<&mut [u8]> {
        let mut runs = hetr_graph::runs(&slice.shape, slice.dtype.size(), &slice.region);
        let (whole, _) = runs.next().filter(|_| runs.next().is_none())?;
        let start = usize::try_from(slice.offset).ok()?.checked_add(whole.start)?;
        self.0.get(start..)?.get(..whole.len()).filter(|_| start % slice.dtype.size() == 0)?;
        hetr_system::populate(&raw const self.0[start..][..whole.len()]);
        Some(&mut self.0[start..][..whole.len()])
    }
}

impl<T: Transport + Send + 'static> Child<T> {
    /// Maps the slices that are marked so, where the device can use them. It reads the others.
    pub(super) fn use_file(&mut self, request: &files::Request) -> Reply {
        let is_mapped =
            request.access == Access::Load && request.slices.iter().any(|own| own.is_mapped);
        let mapping =
            is_mapped.then(|| Mapping::of(&File::open(&request.path)?)).and_then(Result::ok);
        let mut digests = vec![None; request.slices.len()];
        if let Some(mapping) = mapping {
            self.mappings.push(mapping);
            for (slice, digest) in request.slices.iter().zip(&mut digests) {
                *digest = self.lend(slice, request.wants_digests);
            }
        }
        request.finish(digests, &mut |slot, access, work| self.variable(slot, access, work))
    }

    /// The digest of a slice, if the device has taken it from the latest mapping.
    fn lend(&mut self, slice: &Slice, wants_digest: bool) -> Option<Digest> {
        let bytes = self.mappings.last_mut().filter(|_| slice.is_mapped)?.bytes(slice)?;
        let digest = if wants_digest { slice.digest_of(bytes) } else { Digest::default() };
        // SAFETY: the bytes are aligned, they outlive the device, and only it is given them.
        let loan = unsafe { Loan::new(bytes) };
        self.backend.as_mut().ok()?.lend(&slice.slot, Some(loan)).ok()?.then_some(digest)
    }
}
