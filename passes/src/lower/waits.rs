//! Lets a device's transfers run beside its kernels: each is waited for as late as the data and a
//! bound on the bytes in flight allow. Their order stays, so no deadlock can arise.

use hetr_graph::program::{CollectiveKind, Kernel, Step};

use super::steps::ProgramBuilder;

/// How many of the program's largest transfer may be in flight.
const WINDOW: usize = 3;
/// All-reduces may have this much in flight, so that a burst of gradients never stalls the kernels.
/// Sharded state, which is there to save memory, gets no such room.
const ALL_REDUCE_BYTES: usize = 64 << 20;

/// A kernel that uses no more than this can be put off without a thought for memory.
const TINY_BYTES: u64 = 1 << 10;

/// For each buffer, how many transfers must have finished before it is read, and written.
struct Needs(Vec<[usize; 2]>);

impl Needs {
    /// The buffers that `step` uses, and whether it writes them.
    fn uses(builder: &ProgramBuilder, step: &mut Step) -> Vec<(usize, bool)> {
        let mut uses = Vec::new();
        step.visit(&mut |place, writes| {
            uses.extend(place.address().map(|address| (builder.buffer_at(address), writes)))
        });
        uses
    }

    /// How many transfers must have finished before `step` has, given how many have `started`.
    fn pass(&mut self, builder: &ProgramBuilder, step: &mut Step, started: usize) -> usize {
        let uses = Self::uses(builder, step);
        let before = uses.iter().map(|&(buffer, writes)| self.0[buffer][usize::from(writes)]);
        let need = if step.is_transfer() { started + 1 } else { before.fold(0, usize::max) };
        for (buffer, writes) in uses {
            let [to_read, to_write] = &mut self.0[buffer];
            (*to_read, *to_write) = (if writes { need } else { *to_read }, need.max(*to_write));
        }
        need
    }
}

/// Runs the kernels after the last communication step in the order in which their operands arrive,
/// so that variables are updated while later gradients travel. Tiny kernels that only the end
/// needs, like that of a mean loss, join them and hold up nothing. No variable may be written yet.
pub fn follow_arrivals(builder: &mut ProgramBuilder) {
    let (mut needs, mut started) = (Needs(vec![[0; 2]; builder.buffers.len()]), 0);
    let mut steps = Vec::new();
    for mut step in std::mem::take(&mut builder.program.steps) {
        let need = needs.pass(builder, &mut step, started);
        started += usize::from(step.is_transfer());
        steps.push((need, step));
    }
    let last = steps.iter().rposition(|(_, step)| !matches!(step, Step::Kernel(_)));
    let mut end = steps.split_off(last.map_or(0, |last| last + 1));
    // Whether a later step that stays reads each buffer, and whether one writes it.
    let mut later = vec![[false; 2]; builder.buffers.len()];
    let (mut kept, mut put_off) = (Vec::new(), Vec::new());
    for (need, mut step) in steps.into_iter().rev() {
        let uses = Needs::uses(builder, &mut step);
        let is_free =
            uses.iter().all(|&(buffer, writes)| !(later[buffer][1] || writes && later[buffer][0]));
        if need > 0
            && is_free
            && matches!(step, Step::Kernel(Kernel::Fused(_)))
            && step.summary().bytes <= TINY_BYTES
        {
            put_off.push((need, step));
        } else {
            uses.into_iter().for_each(|(buffer, writes)| later[buffer][usize::from(writes)] = true);
            kept.push((need, step));
        }
    }
    end.splice(0..0, put_off.into_iter().rev());
    end.sort_by_key(|(need, _)| *need);
    let steps = kept.into_iter().rev().chain(end);
    builder.program.steps = steps.map(|(_, step)| step).collect();
}

/// Adds the waits.
pub fn insert(builder: &mut ProgramBuilder) {
    let steps = std::mem::take(&mut builder.program.steps);
    let bytes = |step: &Step| step.messages().iter().map(|(range, _)| range.len()).sum::<usize>();
    let is_all_reduce = |step: &&Step| matches!(step, Step::Collective { collective, .. } if matches!(collective.kind, CollectiveKind::AllReduce(_)));
    let reduced: usize = steps.iter().filter(is_all_reduce).map(bytes).sum();
    let limit = steps
        .iter()
        .map(|step| WINDOW * bytes(step))
        .fold(reduced.min(ALL_REDUCE_BYTES), usize::max);

    let mut needs = Needs(vec![[0; 2]; builder.buffers.len()]);
    // The bytes of all transfers before each.
    let (mut totals, mut finished) = (vec![0], 0);
    for mut step in steps {
        let started = totals.len() - 1;
        let mut need = needs.pass(builder, &mut step, started);
        if step.is_transfer() {
            let total = totals[started] + bytes(&step);
            need = totals.partition_point(|&before| total - before > limit);
            totals.push(total);
        } else if matches!(step, Step::Commit { .. }) {
            need = started;
        }
        if need > finished {
            finished = need;
            builder.program.steps.push(Step::Wait { pending: started - need });
        }
        builder.program.steps.push(step);
    }
    builder
        .program
        .steps
        .extend((finished + 1 < totals.len()).then_some(Step::Wait { pending: 0 }));
}
