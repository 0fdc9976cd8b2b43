//! Has a value computed where a slightly larger buffer wants it, instead of being copied there. A
//! shard and the same shard with its halos then share their memory.

use hetr_graph::program::{ALIGNMENT, FusionKind, Instr, Kernel, Place, Step, Storage};

use super::layout::is_dense;
use super::steps::ProgramBuilder;

pub fn nest(builder: &mut ProgramBuilder) {
    // The new address of each buffer that moves. One that takes in another stays.
    let mut moves: Vec<Option<usize>> = vec![None; builder.buffers.len()];
    let mut stays = vec![false; builder.buffers.len()];
    let written =
        Vec::from_iter(builder.writes.iter().map(|(_, value)| builder.buffer_at(value.offset)));
    written.iter().for_each(|&buffer| stays[buffer] = true);
    let is_written = stays.clone();

    let mut steps = std::mem::take(&mut builder.program.steps);
    steps.retain(|step| {
        let Some((from, to, bytes)) = plain_copy(step) else { return true };
        let [inner, outer] = [from, to].map(|address| builder.buffer_at(address));
        let room = &builder.buffers[outer];
        // Only a concatenation writes a part of a buffer, and nothing changes that buffer later.
        let nests = builder.buffers[inner] == (from..from + bytes)
            && (bytes + 1..=bytes + bytes / 2).contains(&room.len())
            && (to - room.start).is_multiple_of(ALIGNMENT)
            && !stays[inner]
            && !is_written[outer]
            && moves[inner].is_none();
        if nests {
            (moves[inner], stays[outer]) = (Some(to), true);
        }
        !nests
    });

    let (mut inputs, mut results) =
        (builder.program.inputs.clone(), builder.program.results.clone());
    let moved = |address: usize| {
        let buffer = builder.buffer_at(address);
        moves[buffer].map_or(address, |start| start + (address - builder.buffers[buffer].start))
    };
    let mut relocate = |place: Place<'_>, _| match place {
        Place::View(view) if view.storage == Storage::Arena => view.offset = moved(view.offset),
        Place::View(_) => {}
        Place::Bytes(range) => *range = moved(range.start)..moved(range.start) + range.len(),
    };
    steps.iter_mut().for_each(|step| step.visit(&mut relocate));
    inputs.iter_mut().chain(&mut results).for_each(|range| relocate(Place::Bytes(range), false));
    (builder.program.steps, builder.program.inputs, builder.program.results) =
        (steps, inputs, results);
}

/// From where to where `step` copies how many bytes of the arena, if that is all it does.
fn plain_copy(step: &Step) -> Option<(usize, usize, usize)> {
    let Step::Kernel(Kernel::Fused(kernel)) = step else { return None };
    let (FusionKind::Map, [value], [store]) =
        (&kernel.kind, &kernel.values[..], &kernel.stores[..])
    else {
        return None;
    };
    let Instr::Load(from) = &value.instr else { return None };
    let are_plain = [from, &store.view]
        .iter()
        .all(|view| view.storage == Storage::Arena && is_dense(&kernel.shape, &view.strides));
    let bytes = kernel.shape.iter().product::<usize>() * from.dtype.size();
    are_plain.then_some((from.offset, store.view.offset, bytes))
}
