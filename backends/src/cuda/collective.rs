//! Collectives among GPUs, as exchanges and kernels, so that no sum is done by the host.
//!
//! Partials are combined in the order that `hetr-comm` uses, so the bits are the same. NCCL only
//! carries the messages: the order of its own sums depends on the links that it finds.

use std::ops::Range;

use hetr_graph::program::{
    ALIGNMENT, Collective, CollectiveKind, Fused, FusionKind, Instr, Kernel, Step, Storage, Store,
    Value, View,
};
use hetr_graph::{Device, Elementwise, Reduction};

/// The most partials that one kernel combines, which keeps its arguments within the limit.
const MAX_PARTIALS: usize = 64;

/// What each communication step comes to without the collectives that are claimed, and the size that
/// the arena then needs.
pub fn expand(steps: &[Step], device: &Device, arena_bytes: usize) -> (Vec<Vec<Step>>, usize) {
    let (mut needed, capabilities) = (arena_bytes, super::capabilities());
    let parts = |step: &Step| match step {
        Step::Collective { collective, input, output }
            if capabilities.claims_collective(collective) =>
        {
            let own = collective.group.iter().position(|member| member == device);
            let own = own.expect("a device is in its own groups");
            let mut member = Member { collective, own, top: arena_bytes, steps: Vec::new() };
            member.take_part(input.start, output.start);
            needed = needed.max(member.top);
            member.steps
        }
        Step::Kernel(_) => Vec::new(),
        other => vec![other.clone()],
    };
    (steps.iter().map(parts).collect(), needed)
}

/// The columns of one member, somewhere in the arena.
#[derive(Clone, Copy, PartialEq)]
struct Shard {
    member: usize,
    start: usize,
    /// Elements from one row to the next.
    stride: usize,
}

struct Member<'a> {
    collective: &'a Collective,
    own: usize,
    /// The end of the arena, with the buffers taken so far.
    top: usize,
    steps: Vec<Step>,
}

impl Member<'_> {
    fn take_part(&mut self, input: usize, output: usize) {
        let own = self.own;
        match self.collective.kind {
            CollectiveKind::AllGather => self.gather(self.dense(own, input), output),
            CollectiveKind::ReduceScatter(by) => self.reduce(by, input, self.dense(own, output)),
            CollectiveKind::AllReduce(by) => {
                let total = self.message_for(self.columns(own, output));
                self.reduce(by, input, total);
                self.gather(total, output);
            }
        }
    }

    fn reduce(&mut self, by: Reduction, input: usize, total: Shard) {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for peer in self.peers() {
            let columns = self.columns(peer, input);
            let message = self.message_for(columns);
            self.copy(columns, message);
            sends.push((peer, message));
            receives.push((peer, self.buffer(self.own)));
        }
        self.exchange(&sends, &receives);
        let mut sum = self.columns(self.own, input);
        for partials in receives.chunks(MAX_PARTIALS) {
            let mut instrs = vec![Instr::Load(self.view(sum))];
            for &(_, partial) in partials {
                let operands = vec![instrs.len() - 1, instrs.len()];
                instrs.push(Instr::Load(self.view(partial)));
                instrs.push(Instr::Apply(Elementwise::Binary(by.binary()), operands));
            }
            let stores = vec![Store { value: instrs.len() - 1, view: self.view(total) }];
            let dtype = self.collective.dtype;
            let values = instrs.into_iter().map(|instr| Value { dtype, instr }).collect();
            self.run(Fused {
                shape: self.shape(self.own).into(),
                kind: FusionKind::Map,
                values,
                stores,
            });
            sum = total;
        }
        self.copy(sum, total);
    }

    fn gather(&mut self, own: Shard, output: usize) {
        self.copy(own, self.columns(self.own, output));
        let sends: Vec<_> = self.peers().map(|peer| (peer, own)).collect();
        let receives =
            self.peers().map(|peer| (peer, self.message_for(self.columns(peer, output))));
        let receives: Vec<_> = receives.collect();
        self.exchange(&sends, &receives);
        for (peer, message) in receives {
            self.copy(message, self.columns(peer, output));
        }
    }

    /// From the member before this one backwards.
    fn peers(&self) -> impl Iterator<Item = usize> + use<> {
        let (own, size) = (self.own, self.collective.group.len());
        (1..size).map(move |shift| (own + size - shift) % size)
    }

    fn shape(&self, member: usize) -> [usize; 2] {
        let Collective { rows, bounds, width, .. } = self.collective;
        [*rows, (bounds[member + 1] - bounds[member]) * width]
    }

    fn dense(&self, member: usize, start: usize) -> Shard {
        Shard { member, start, stride: self.shape(member)[1] }
    }

    /// Within the whole matrix at `start`.
    fn columns(&self, member: usize, start: usize) -> Shard {
        let Collective { bounds, width, dtype, group, .. } = self.collective;
        let start = start + bounds[member] * width * dtype.size();
        Shard { member, start, stride: bounds[group.len()] * width }
    }

    fn buffer(&mut self, member: usize) -> Shard {
        let start = self.top.next_multiple_of(ALIGNMENT);
        self.top = start + self.collective.shard_bytes(member);
        self.dense(member, start)
    }

    /// `shard` if it is one run of bytes, and otherwise a buffer of its size.
    fn message_for(&mut self, shard: Shard) -> Shard {
        if self.collective.rows == 1 { shard } else { self.buffer(shard.member) }
    }

    fn view(&self, Shard { start, stride, .. }: Shard) -> View {
        let dtype = self.collective.dtype;
        View { storage: Storage::Arena, offset: start, dtype, strides: vec![stride, 1] }
    }

    fn run(&mut self, kernel: Fused) {
        self.steps.push(Step::Kernel(Kernel::Fused(kernel)));
    }

    fn copy(&mut self, from: Shard, to: Shard) {
        if from != to {
            let load = Instr::Load(self.view(from));
            self.run(Fused::writing(&self.shape(to.member), load, &self.view(to)));
        }
    }

    fn exchange(&mut self, sends: &[(usize, Shard)], receives: &[(usize, Shard)]) {
        let message = |&(peer, Shard { member, start, .. }): &(usize, Shard)| -> (_, Range<_>) {
            (
                self.collective.group[peer].clone(),
                start..start + self.collective.shard_bytes(member),
            )
        };
        let [sends, receives] = [sends, receives].map(|all| all.iter().map(message).collect());
        self.steps.push(Step::exchange(sends, receives));
    }
}
