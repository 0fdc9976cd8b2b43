//! What a kernel is given: a [`Target`] when it is prepared and a [`Context`] when it runs.
//!
//! A prepared kernel holds views, never addresses, because the arena and the scratch may move.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use hetr_graph::program::{ALIGNMENT, BadIndex, Storage, View};

use super::buffer::Buffer;
use super::caches::Caches;
use super::matrix::Matrix;
use super::memory::Block;
use super::packed::Packing;
use super::pool::{Pool, Tasks};
use super::simd::InstructionSet;
use crate::backend::Buffers;

/// Work of fewer cycles than this is done sooner than it is shared out.
const MIN_SHARED_CYCLES: usize = 16_000;

/// What a kernel is prepared for.
#[derive(Clone, Copy)]
pub struct Target {
    pub instructions: InstructionSet,
    pub caches: Caches,
    pub threads: usize,
    pub weights: Weighted,
}

/// Whether a kernel's second operand can stay packed from one run of it to the next.
#[derive(Clone, Copy, PartialEq)]
pub enum Weighted {
    No,
    /// Between calls, in its buffer.
    Stored,
    /// Between the rounds of a loop, which come so soon that it stays in cache.
    InLoop,
}

impl Target {
    /// On this host, and without weights.
    pub fn new(instructions: InstructionSet, threads: usize) -> Self {
        Self { instructions, caches: Caches::of_host(), threads, weights: Weighted::No }
    }

    pub fn has_weights(self) -> bool {
        self.weights != Weighted::No
    }
}

/// A kernel that is ready to run.
pub trait Prepared: Send + Sync {
    fn scratch(&self) -> Scratch {
        Scratch::default()
    }

    /// How it would have its weights packed ahead of time. See [`Context::packed`].
    fn packing(&self) -> Option<&Packing> {
        None
    }

    /// # Safety
    ///
    /// The kernel passed [`crate::check`] for the storages of `context`, whose scratch has the size
    /// and layout that the kernel asked for. Nothing else uses that memory meanwhile.
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex>;
}

/// A kernel whose results have no elements.
pub struct Nothing;

impl Prepared for Nothing {
    unsafe fn run(&self, _: &Context) -> Result<(), BadIndex> {
        Ok(())
    }
}

/// Kernels that run one after another. Only the first may ask for a packing.
pub struct Sequence(pub Vec<Box<dyn Prepared>>);

impl Prepared for Sequence {
    fn scratch(&self) -> Scratch {
        self.0.iter().map(|kernel| kernel.scratch()).fold(Scratch::default(), Scratch::or)
    }

    fn packing(&self) -> Option<&Packing> {
        self.0.first()?.packing()
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        // SAFETY: the contract is the same.
        self.0.iter().try_for_each(|kernel| unsafe { kernel.run(context) })
    }
}

/// Hands out the parts of a thread's scratch.
#[derive(Default)]
pub struct Space {
    pub bytes: usize,
}

/// One of those parts, which starts aligned.
#[derive(Clone, Copy, Default)]
pub struct Part(usize);

impl Space {
    /// Room for `len` elements of `T`.
    pub fn take<T>(&mut self, len: usize) -> Part {
        let start = self.bytes;
        let bytes = len.saturating_mul(size_of::<T>()).min(isize::MAX as usize);
        self.bytes =
            start.saturating_add(bytes.next_multiple_of(ALIGNMENT)).min(isize::MAX as usize);
        Part(start)
    }
}

impl Part {
    pub fn within<T>(self, scratch: *mut u8) -> *mut T {
        scratch.wrapping_add(self.0).cast()
    }
}

/// Bytes of working memory. They start aligned, with whatever the last kernel left in them.
#[derive(Clone, Copy, Default)]
pub struct Scratch {
    pub shared: usize,
    pub per_thread: usize,
}

impl Scratch {
    /// Enough for either.
    pub fn or(self, other: Self) -> Self {
        Self {
            shared: self.shared.max(other.shared),
            per_thread: self.per_thread.max(other.per_thread),
        }
    }

    /// The bytes for `threads` threads, which is also where those of the next thread start.
    pub fn total(self, threads: usize) -> usize {
        let per_thread = self.per_thread.next_multiple_of(ALIGNMENT);
        per_thread.saturating_mul(threads).saturating_add(self.shared.next_multiple_of(ALIGNMENT))
    }
}

/// The memory and threads of one run of one kernel.
pub struct Context<'a> {
    pub pool: &'a Pool,
    pub arena: &'a Block,
    pub buffers: &'a Buffers<Buffer>,
    /// Where each cursor's slice starts in this round.
    pub cursors: &'a [AtomicPtr<u8>],
    /// Where it starts.
    pub scratch: &'a AtomicPtr<u8>,
    pub layout: Scratch,
    /// The kernel's weights in its [packing](Prepared::packing), if the device keeps them so. Their
    /// view may then have no memory.
    pub packed: Option<&'a Block>,
}

impl Context<'_> {
    /// The address of the first element, which means nothing if the view has none.
    pub fn address<T>(&self, view: &View) -> *mut T {
        self.storage(view.storage).wrapping_add(view.offset).cast()
    }

    /// Where `storage` starts.
    pub fn storage(&self, storage: Storage) -> *mut u8 {
        match storage {
            Storage::Cursor(number) => self.cursors[number].load(Relaxed),
            _ => self.buffers.get(storage).map_or(self.arena.start(), Buffer::start),
        }
    }

    /// The first element of `view` at the row-major position `index` of its leading axes `batch`.
    pub fn start<T>(&self, view: &View, batch: &[usize], mut index: usize) -> *mut T {
        let mut start = self.address::<T>(view);
        for (length, stride) in batch.iter().zip(&view.strides).rev() {
            start = start.wrapping_add(stride.wrapping_mul(index % length));
            index /= length;
        }
        start
    }

    /// The last two axes of `view`, from there.
    pub fn matrix<T>(&self, view: &View, batch: &[usize], index: usize) -> Matrix<T> {
        let start = self.start(view, batch, index);
        Matrix::new(start, view.strides[batch.len()], view.strides[batch.len() + 1])
    }

    /// The same for any dtype, with strides that count bytes.
    pub fn bytes(&self, view: &View, batch: &[usize], index: usize) -> Matrix<u8> {
        let (Matrix { start, row_stride, column_stride }, first) =
            (self.matrix::<u8>(view, batch, index), self.address::<u8>(view));
        let [offset, row_stride, column_stride] =
            [start.addr().wrapping_sub(first.addr()), row_stride, column_stride]
                .map(|stride| stride.wrapping_mul(view.dtype.size()));
        Matrix::new(first.wrapping_add(offset), row_stride, column_stride)
    }

    /// The address `offset` elements into the scratch that threads share.
    pub fn shared_scratch<T>(&self, offset: usize) -> *mut T {
        self.scratch.load(Relaxed).cast::<T>().wrapping_add(offset)
    }

    /// Shares out `0..tasks`, which take roughly `cycles` in all. Each thread that takes part calls
    /// `work` once, with its own scratch.
    pub fn share(&self, tasks: usize, cycles: usize, work: impl Fn(*mut u8, Tasks) + Sync) {
        let (scratch, layout) = (self.scratch, self.layout);
        let work = |thread, tasks: Tasks| {
            work(scratch.load(Relaxed).wrapping_add(layout.total(thread)), tasks);
        };
        self.pool.run(tasks, cycles >= MIN_SHARED_CYCLES, &work);
    }
}
