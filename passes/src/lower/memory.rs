//! Plans memory at compile time: a variable's new value is computed in place where that is safe,
//! and buffers whose lives do not overlap share addresses.

use std::ops::Range;

use hetr_graph::program::{
    ALIGNMENT, FusionKind, InFlight, Instr, Kernel, Place, Program, Step, Storage, View,
};

use super::arena::Arena;
use super::layout::Source;
use super::steps::{ProgramBuilder, copy};
use super::waits;

/// For a back end that batches, a buffer of up to this size is not reused for this many steps.
/// Kernels that only follow each other then stay independent.
const SMALL_BYTES: usize = 64 << 10;
const RESTING_STEPS: usize = 128;

/// Also returns how much of the arena is in use at each step.
pub fn plan(mut builder: ProgramBuilder, overlaps: bool, batches: bool) -> (Program, Vec<usize>) {
    if overlaps {
        waits::follow_arrivals(&mut builder);
    }
    write_variables(&mut builder);
    if overlaps {
        waits::insert(&mut builder);
    }
    fold_arena(builder, if batches { RESTING_STEPS } else { 0 })
}

/// When the steps use one buffer.
#[derive(Clone, Default)]
struct Life {
    /// From its first use to its last.
    steps: Option<Range<usize>>,
    last_write: usize,
    /// Whether something other than a kernel uses it, and so it must be in the arena.
    is_pinned: bool,
}

fn lives(builder: &mut ProgramBuilder) -> Vec<Life> {
    let mut lives = vec![Life::default(); builder.buffers.len()];
    let mut in_flight = builder.program.overlaps().then(InFlight::default);
    let mut steps = std::mem::take(&mut builder.program.steps);
    let mut touch = |address: usize, at: usize, writes: bool, pins: bool| {
        let life = &mut lives[builder.buffer_at(address)];
        life.steps = Some(life.steps.as_ref().map_or(at, |steps| steps.start)..at + 1);
        life.last_write = if writes { at } else { life.last_write };
        life.is_pinned |= pins;
    };
    builder.program.inputs.iter().for_each(|input| touch(input.start, 0, true, true));
    for (at, step) in steps.iter_mut().enumerate() {
        step.visit(&mut |place, writes| {
            if let Some(address) = place.address() {
                touch(address, at, writes, matches!(place, Place::Bytes(_)));
            }
        });
        for (range, writes) in in_flight.iter_mut().flat_map(|transfers| transfers.pass(step)) {
            touch(range.start, at, writes, true);
        }
    }
    builder.program.results.iter().for_each(|result| touch(result.start, steps.len(), false, true));
    builder.program.steps = steps;
    lives
}

/// Makes the kernel that computes a new value write straight to its variable, or else adds a copy.
/// Either way the write comes after the commit and after the last read of the old value.
fn write_variables(builder: &mut ProgramBuilder) {
    let lives = lives(builder);
    let mut last_read = vec![None; builder.program.variables.len()];
    for (at, step) in builder.program.steps.iter_mut().enumerate() {
        step.visit(&mut |place, _| {
            if let Place::View(View { storage: Storage::Variable(slot), .. }) = place {
                last_read[*slot] = Some(at);
            }
        });
    }
    let commit = builder.program.steps.iter().position(|step| matches!(step, Step::Commit { .. }));

    let mut aliases = vec![None; builder.buffers.len()];
    let mut copies: Vec<(usize, Step)> = Vec::new();
    for (slot, value) in &builder.writes {
        let buffer = builder.buffer_at(value.offset);
        let Life { steps, last_write, is_pinned } = &lives[buffer];
        let first = steps.as_ref().map(|steps| steps.start);
        let is_free = || {
            let in_place = |at: usize| updates_in_place(&builder.program.steps[at], *slot, value);
            last_read[*slot] < first || last_read[*slot] == first && first.is_some_and(in_place)
        };
        let is_direct = !is_pinned && commit < first && is_free();
        if is_direct && aliases[buffer].is_none() {
            aliases[buffer] = Some(*slot);
        } else if !(is_direct
            && first == Some(*last_write)
            && store_again(&mut builder.program.steps[*last_write], value, *slot))
        {
            let after =
                [last_read[*slot], commit].into_iter().flatten().fold(*last_write, usize::max);
            let from = View { strides: vec![1], ..value.clone() };
            let to = View { storage: Storage::Variable(*slot), offset: 0, ..from.clone() };
            let len = builder.buffers[buffer].len() / to.dtype.size();
            copies.push((after, copy(&[len], Source::Memory(from), &to)));
        }
    }

    let mut steps: Vec<_> =
        std::mem::take(&mut builder.program.steps).into_iter().enumerate().chain(copies).collect();
    steps.sort_by_key(|(at, _)| *at);
    for (_, step) in &mut steps {
        step.visit(&mut |place, _| {
            if let Place::View(view @ View { storage: Storage::Arena, .. }) = place {
                let buffer = builder.buffer_at(view.offset);
                if let Some(slot) = aliases[buffer] {
                    (view.storage, view.offset) =
                        (Storage::Variable(slot), view.offset - builder.buffers[buffer].start);
                }
            }
        });
    }
    let steps = steps.into_iter().map(|(_, step)| step);
    builder.program.steps = steps.filter(|step| !copies_to_itself(step)).collect();
}

/// Makes a map that stores `value` store it in a variable too, if `step` is one.
fn store_again(step: &mut Step, value: &View, slot: usize) -> bool {
    let Step::Kernel(Kernel::Fused(kernel)) = step else { return false };
    let is_value = |view: &View| (view.storage, view.offset) == (Storage::Arena, value.offset);
    let store = kernel.stores.iter().find(|store| is_value(&store.view));
    let Some(mut store) = store.filter(|_| kernel.kind == FusionKind::Map).cloned() else {
        return false;
    };
    (store.view.storage, store.view.offset) = (Storage::Variable(slot), 0);
    kernel.stores.push(store);
    true
}

/// The stride of an axis of length one says nothing.
fn steps_alike(shape: &[usize], a: &View, b: &View) -> bool {
    (0..shape.len()).all(|axis| shape[axis] == 1 || a.strides[axis] == b.strides[axis])
}

fn copies_to_itself(step: &Step) -> bool {
    let Step::Kernel(Kernel::Fused(kernel)) = step else { return false };
    match (&kernel.values[..], &kernel.stores[..]) {
        ([only], [store]) => matches!(&only.instr, Instr::Load(view)
            if (view.storage, view.offset) == (store.view.storage, store.view.offset)
                && steps_alike(&kernel.shape, view, &store.view)),
        _ => false,
    }
}

/// Whether `step` reads each element of a variable only where it writes that element of `value`.
fn updates_in_place(step: &Step, slot: usize, value: &View) -> bool {
    let Step::Kernel(Kernel::Fused(kernel)) = step else { return false };
    let is_value = |view: &&View| (view.storage, view.offset) == (Storage::Arena, value.offset);
    let Some(store) = kernel.stores.iter().map(|store| &store.view).find(is_value) else {
        return false;
    };
    kernel.kind == FusionKind::Map
        && kernel.values.iter().all(|value| match &value.instr {
            Instr::Load(load) if load.storage == Storage::Variable(slot) => {
                load.offset == 0 && steps_alike(&kernel.shape, load, store)
            }
            _ => true,
        })
}

fn fold_arena(mut builder: ProgramBuilder, rest: usize) -> (Program, Vec<usize>) {
    // At one step, buffers are taken before any is given back.
    let mut events = Vec::new();
    for (buffer, life) in lives(&mut builder).iter().enumerate() {
        if let Some(steps) = &life.steps {
            let rest = if builder.buffers[buffer].len() <= SMALL_BYTES { rest } else { 0 };
            events.extend([(steps.start, false, buffer), (steps.end - 1 + rest, true, buffer)]);
        }
    }
    events.sort_unstable();
    let (mut arena, mut starts) = (Arena::default(), vec![0; builder.buffers.len()]);
    let (mut live, mut now) = (Vec::new(), 0);
    for (step, ends, buffer) in events {
        live.resize(live.len().max(step + usize::from(ends)), now);
        let len = builder.buffers[buffer].len();
        now = if ends { now - len } else { now + len };
        match builder.buffers[buffer].len().next_multiple_of(ALIGNMENT) {
            0 => {}
            size if ends => arena.give_back(starts[buffer], size),
            size => starts[buffer] = arena.take(size),
        }
    }

    let mut program = std::mem::take(&mut builder.program);
    let folded = |address: usize| {
        let buffer = builder.buffer_at(address);
        starts[buffer] + (address - builder.buffers[buffer].start)
    };
    let fold =
        |range: &mut Range<usize>| *range = folded(range.start)..folded(range.start) + range.len();
    program.inputs.iter_mut().chain(&mut program.results).for_each(fold);
    for step in &mut program.steps {
        step.visit(&mut |place, _| match place {
            Place::View(view) if view.storage == Storage::Arena => {
                view.offset = folded(view.offset)
            }
            Place::View(_) => {}
            Place::Bytes(range) => fold(range),
        });
    }
    live.resize(program.steps.len(), now);
    (Program { arena_bytes: arena.top, ..program }, live)
}
