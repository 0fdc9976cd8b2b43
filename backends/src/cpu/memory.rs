//! Blocks of device memory: aligned, zeroed, and not backed by pages until they are touched.
#![allow(unsafe_code)]

use std::alloc::{self, Layout};
use std::ptr::NonNull;

use hetr_graph::program::ALIGNMENT;

use crate::Error;
use crate::quota::Reservation;

const HUGE_PAGE: usize = 2 << 20;

/// Owned bytes that start at a multiple of [`ALIGNMENT`].
pub struct Block {
    allocation: NonNull<u8>,
    layout: Layout,
    start: *mut u8,
    len: usize,
    _reservation: Reservation,
}

// SAFETY: a block owns its allocation, which is plain bytes.
unsafe impl Send for Block {}
// SAFETY: a shared block gives out only a raw pointer.
unsafe impl Sync for Block {}

impl Block {
    pub fn zeroed(len: usize) -> Result<Self, Error> {
        Self::replacing(len, 0)
    }

    /// The same, in place of a block of `replaced` bytes that is about to be freed.
    pub fn replacing(len: usize, replaced: usize) -> Result<Self, Error> {
        Self::aligned(len, replaced, ALIGNMENT)
    }

    fn aligned(len: usize, replaced: usize, alignment: usize) -> Result<Self, Error> {
        let _reservation = Reservation::new(len, replaced)?;
        // Aligned by hand: asked for an alignment, the allocator clears every page itself rather
        // than calling `calloc`.
        let layout = len.checked_add(alignment).and_then(|size| Layout::array::<u8>(size).ok());
        let layout = layout.ok_or(Error::OutOfMemory(len))?;
        // SAFETY: the size includes the alignment, so it is not zero.
        let allocation = unsafe { alloc::alloc_zeroed(layout) };
        let start = allocation.map_addr(|address| address.next_multiple_of(alignment));
        let allocation = NonNull::new(allocation).ok_or(Error::OutOfMemory(len))?;
        if alignment == HUGE_PAGE {
            hetr_system::use_huge_pages(std::ptr::slice_from_raw_parts(start, len));
        }
        Ok(Self { allocation, layout, start, len, _reservation })
    }

    /// A zeroed replacement, if this block has fewer than `len` bytes. A large one asks for huge
    /// pages. Variables do not: they are streamed, and load slower on them in a virtual machine.
    pub fn grown(&self, len: usize) -> Result<Option<Self>, Error> {
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
        (len > self.len).then(|| Self::aligned(len, self.len, alignment)).transpose()
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: these bytes are allocated, initialised and borrowed with `self`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: `aligned` allocated it with this layout.
        unsafe { alloc::dealloc(self.allocation.as_ptr(), self.layout) }
    }
}
