//! Loops. Weights that all rounds multiply by are packed once, before the first. Each of several lanes
//! runs all its rounds on one thread, so that threads never wait for each other in between.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use hetr_graph::program::{BadIndex, Kernel, Repeat, Storage};

use super::kernel::{Context, Prepared, Scratch, Target, Weighted};
use super::memory::Block;
use super::packed::Packing;
use super::pool::Pool;
use crate::Error;

/// With fewer rounds, packing costs more than it saves.
const MIN_PACKED_ROUNDS: usize = 8;

struct Looped {
    lanes: Vec<Lane>,
    weights: Vec<(Packing, Block)>,
    /// For the kernels of several lanes, it has no workers.
    alone: Pool,
}

struct Lane {
    /// Without its kernels.
    repeat: Repeat,
    /// Each with the position of its packed weights.
    kernels: Vec<(Box<dyn Prepared>, Option<usize>)>,
    scratch: Scratch,
}

pub fn prepare(lanes: &[Repeat], target: Target) -> Result<Box<dyn Prepared>, Error> {
    let target = Target { threads: if lanes.len() > 1 { 1 } else { target.threads }, ..target };
    let mut weights = Vec::new();
    let lanes =
        lanes.iter().map(|lane| Lane::new(lane, target, &mut weights)).collect::<Result<_, _>>()?;
    Ok(Box::new(Looped { lanes, weights, alone: Pool::new(1).map_err(Error::Thread)? }))
}

impl Lane {
    fn new(
        repeat: &Repeat,
        target: Target,
        packed: &mut Vec<(Packing, Block)>,
    ) -> Result<Self, Error> {
        let mut written: Vec<(Storage, Range<usize>)> = Vec::new();
        for kernel in &mut repeat.kernels.clone() {
            kernel.visit(&mut |view, shape, writes| {
                written.extend(writes.then(|| (view.storage, view.span(shape))))
            });
        }
        let has_fixed_weights = |kernel: &Kernel| {
            let Kernel::Call(call) = kernel else { return false };
            call.weights().is_some_and(|weights| {
                let (storage, own) = (weights.view.storage, weights.view.span(&weights.shape));
                let mut beside = written.iter().filter(|other| other.0 == storage);
                repeat.cursor(storage).is_none()
                    && beside.all(|(_, bytes)| own.end <= bytes.start || bytes.end <= own.start)
            })
        };
        let mut kernels = Vec::new();
        for kernel in &repeat.kernels {
            let packs = repeat.rounds >= MIN_PACKED_ROUNDS && has_fixed_weights(kernel);
            let weights = if packs { Weighted::InLoop } else { Weighted::No };
            let kernel = super::prepare(kernel, Target { weights, ..target })?;
            let mut position = None;
            if let Some(own) = kernel.packing() {
                let is_same =
                    |(other, _): &(Packing, _)| other == own && other.storage() == own.storage();
                if !packed.iter().any(is_same) {
                    packed.push((own.clone(), Block::zeroed(own.bytes())?));
                }
                position = packed.iter().position(is_same);
            }
            kernels.push((kernel, position));
        }
        let scratch = kernels
            .iter()
            .map(|(kernel, _)| kernel.scratch())
            .fold(Scratch::default(), Scratch::or);
        Ok(Self { repeat: Repeat { kernels: Vec::new(), ..repeat.clone() }, kernels, scratch })
    }

    /// Under the contract of [`Prepared::run`], once `weights` are packed.
    unsafe fn run(&self, context: &Context, weights: &[(Packing, Block)]) {
        let Repeat { condition, first_cursor, cursors, .. } = &self.repeat;
        for position in self.repeat.positions() {
            // SAFETY: the view was checked to be one byte.
            if condition.as_ref().is_some_and(|view| unsafe { *context.address::<u8>(view) } == 0) {
                break;
            }
            for (cursor, address) in cursors.iter().zip(&context.cursors[*first_cursor..]) {
                let start = context.address::<u8>(&cursor.slices.view);
                address.store(start.wrapping_add(position.wrapping_mul(cursor.step())), Relaxed);
            }
            for (kernel, packed) in &self.kernels {
                let context = Context { packed: packed.map(|at| &weights[at].1), ..*context };
                // SAFETY: the kernel was checked against one slice of each cursor. It checks no index.
                let _ = unsafe { kernel.run(&context) };
            }
        }
    }
}

impl Prepared for Looped {
    fn scratch(&self) -> Scratch {
        match &self.lanes[..] {
            [only] => only.scratch,
            all => Scratch {
                shared: 0,
                per_thread: all.iter().map(|lane| lane.scratch.total(1)).max().unwrap_or(0),
            },
        }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        // SAFETY: the views were checked, and each block has the size of its packing. Lanes write
        // apart, have cursors of their own, and fit the scratch of one thread.
        unsafe {
            for (packing, packed) in &self.weights {
                packing.pack(context.pool, packing.source.storage(context), packed.start().cast());
            }
            match &self.lanes[..] {
                [only] => only.run(context, &self.weights),
                all => context.share(all.len(), usize::MAX, |scratch, lanes| {
                    for lane in lanes.map(|at| &all[at]) {
                        let (pool, scratch) = (&self.alone, AtomicPtr::new(scratch));
                        lane.run(
                            &Context { pool, scratch: &scratch, layout: lane.scratch, ..*context },
                            &self.weights,
                        );
                    }
                }),
            }
        }
        Ok(())
    }
}
