//! Which of a program's constants and variables are worth keeping packed, and has them so before it
//! runs. A kernel gives the same bits either way.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::sync::Weak;

use hetr_graph::program::{Call, Kernel, Program, Step, Storage};

use super::buffer::Buffer;
use super::memory::Block;
use super::packed::Packing;
use super::pool::Pool;
use crate::Error;
use crate::backend::Buffers;

/// How a program uses one buffer.
#[derive(Default)]
struct Use {
    reads: usize,
    /// Those of them that are the second operand of a matmul or a convolution.
    multiplications: usize,
    is_written: bool,
}

/// How a program uses each.
pub struct Uses(HashMap<Storage, Use>);

impl Uses {
    pub fn of(program: &Program) -> Self {
        let mut all: HashMap<Storage, Use> = HashMap::new();
        for step in &program.steps {
            let Step::Kernel(kernel) = step else { continue };
            kernel.clone().visit(&mut |view, _, writes| {
                let own = all.entry(view.storage).or_default();
                own.reads += usize::from(!writes);
                own.is_written |= writes;
            });
            if let Kernel::Call(call) = kernel
                && let Some(storage) = weights_of(call)
            {
                all.entry(storage).or_default().multiplications += 1;
            }
        }
        all.remove(&Storage::Arena);
        Self(all)
    }

    /// Whether the second operand of `call` can stay packed, for all that is known so far.
    pub fn has_weights(&self, call: &Call, buffers: &Buffers<Buffer>) -> bool {
        let is_own =
            |storage: &Storage| buffers.get(*storage).is_some_and(|buffer| !buffer.is_lent());
        let own = weights_of(call).filter(is_own).and_then(|storage| self.0.get(&storage));
        own.is_some_and(|own| {
            !own.is_written && (call.rounds_weights || own.reads == own.multiplications)
        })
    }
}

fn weights_of(call: &Call) -> Option<Storage> {
    call.weights().map(|weights| weights.view.storage)
}

/// What a loaded program needs of its buffers.
pub struct Weights {
    /// Those that it uses plain, and whether it writes them.
    plain: Vec<(Storage, bool)>,
    /// Those that kernels ask to have packed, with the number of each kernel.
    packings: Vec<(usize, Storage, Packing)>,
    /// One for each kernel. The buffers alone decide how long a packing lives.
    packed: Vec<Weak<Block>>,
    /// A program that runs once would gain nothing from packing ahead.
    has_run: bool,
}

impl Weights {
    /// `packings` has an entry for each kernel.
    pub fn new(Uses(mut uses): Uses, packings: Vec<Option<Packing>>) -> Self {
        let packed = packings.iter().map(|_| Weak::new()).collect();
        let numbered = packings.into_iter().enumerate();
        let packings: Vec<_> =
            numbered.filter_map(|(at, it)| Some((at, it.as_ref()?.storage(), it?))).collect();
        let mut first: HashMap<Storage, &Packing> = HashMap::new();
        for (_, storage, packing) in &packings {
            let is_alike = *first.entry(*storage).or_insert(packing) == packing;
            uses.entry(*storage).and_modify(|uses| uses.reads -= usize::from(is_alike));
        }
        let plain = uses.into_iter().filter(|(_, uses)| uses.reads > 0 || uses.is_written);
        let plain = plain.map(|(storage, uses)| (storage, uses.is_written)).collect();
        Self { plain, packings, packed, has_run: false }
    }

    /// Gets the buffers ready for a run, and returns the packed weights of each kernel.
    ///
    /// # Safety
    ///
    /// They are the ones that the program was checked against.
    pub unsafe fn provide(
        &mut self,
        pool: &Pool,
        buffers: &Buffers<Buffer>,
    ) -> Result<&[Weak<Block>], Error> {
        let buffer = |storage| buffers.get(storage).expect("the arena is left out");
        for &(storage, is_written) in &self.plain {
            buffer(storage).keep_plain(pool, is_written)?;
        }
        for (kernel, storage, packing) in &self.packings {
            // SAFETY: the contract is the same.
            self.packed[*kernel] = unsafe { buffer(*storage).packed(pool, packing, self.has_run) }?;
        }
        self.has_run = true;
        Ok(&self.packed)
    }
}
