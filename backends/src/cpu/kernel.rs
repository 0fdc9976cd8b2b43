//! What a kernel is given: a [`Target`] when it is prepared and a [`Context`] when it runs.
//!
//! A prepared kernel holds views, never addresses, because the arena and the scratch may move.
#![allow(unsafe_code)]

use hetr_graph::program::{ALIGNMENT, BadIndex, View};

use super::matrix::Matrix;
use super::memory::Block;
use super::pool::{Pool, Tasks};
use super::simd::InstructionSet;
use crate::backend::Buffers;

/// Work of fewer cycles than this is done sooner than it is shared out.
const MIN_SHARED_CYCLES: usize = 16_000;

/// The machine that a kernel is prepared for.
#[derive(Clone, Copy)]
pub struct Target {
    pub instructions: InstructionSet,
    pub threads: usize,
}

/// A kernel that is ready to run.
pub trait Prepared: Send {
    fn scratch(&self) -> Scratch {
        Scratch::default()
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

/// Bytes of working memory. They start aligned, with whatever the last kernel left in them.
#[derive(Clone, Copy, Default)]
pub struct Scratch {
    pub shared: usize,
    pub per_thread: usize,
}

impl Scratch {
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
    pub buffers: &'a Buffers<Block>,
    pub scratch: &'a Block,
    pub layout: Scratch,
}

impl Context<'_> {
    /// The address of the first element, which means nothing if the view has none.
    pub fn address<T>(&self, view: &View) -> *mut T {
        let block = self.buffers.get(view.storage).unwrap_or(self.arena);
        block.start().wrapping_add(view.offset).cast()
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

    /// The address `offset` elements into the scratch that threads share.
    pub fn shared_scratch<T>(&self, offset: usize) -> *mut T {
        self.scratch.start().cast::<T>().wrapping_add(offset)
    }

    /// Shares out `0..tasks`, which take roughly `cycles` in all. Each thread that takes part calls
    /// `work` once, with its own scratch.
    pub fn share(&self, tasks: usize, cycles: usize, work: impl Fn(*mut u8, Tasks) + Sync) {
        let (scratch, layout) = (self.scratch, self.layout);
        let work = |thread, tasks: Tasks| {
            work(scratch.start().wrapping_add(layout.total(thread)), tasks);
        };
        self.pool.run(tasks, cycles >= MIN_SHARED_CYCLES, &work);
    }
}
