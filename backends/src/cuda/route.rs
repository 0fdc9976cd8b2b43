//! Divides a program at its sync points, where the host handles messages in pinned staging memory.
//!
//! The kernels after a sync point that need nothing from it are queued before the host goes to
//! work, so they run during the copies and the communication. What NCCL carries needs no sync
//! point: it goes on a stream of its own, which the kernels wait for where the program says.

use std::ops::Range;

use hetr_graph::Device;
use hetr_graph::program::{ALIGNMENT, Kernel, Program, Step, Storage};

use super::collective::expand;
use super::render::{Command, Libraries, Rendered, Renderer, Source};
use crate::HostStep;
use crate::codegen::footprint::Footprint;

/// What is queued between two sync points.
pub enum Segment {
    Kernels(Vec<Command>),
    /// The transfer of this number, which starts once the kernels so far are done.
    Transfer(usize, Vec<Stage>),
    /// Later kernels wait for that transfer, and so for all before it.
    Await(usize),
}

/// A part of a transfer through NCCL.
pub enum Stage {
    Kernels(Vec<Command>),
    /// The sends and the receives, each with its peer's rank and its range of the arena.
    Messages([Vec<(usize, Range<usize>)>; 2]),
}

/// A range of the arena, and where the host has it or its address.
pub struct Staged {
    pub arena: Range<usize>,
    pub staging: usize,
}

#[derive(Default)]
pub struct SyncPoint {
    /// Copied to the host before it works.
    pub downloads: Vec<Staged>,
    /// Copied from the host afterwards.
    pub uploads: Vec<Staged>,
    /// For another GPU of the process to copy. The message is only the address.
    pub offers: Vec<Staged>,
    /// Copied from the address that this other GPU has sent.
    pub pulls: Vec<(u32, Staged)>,
    /// Where the status of the index checks is downloaded to.
    pub status: Option<usize>,
    /// Whether no variable may change until the host has decided to go on.
    commits: bool,
    /// Queued before the host works.
    pub ahead: Vec<Command>,
    /// Whether those write over a download, and so must wait for it.
    pub overwrites: bool,
    /// Queued afterwards.
    pub after: Vec<Segment>,
    staging_bytes: usize,
}

impl SyncPoint {
    fn stage(&mut self, arena: &Range<usize>, len: usize) -> (Staged, Range<usize>) {
        let start = self.staging_bytes.next_multiple_of(ALIGNMENT);
        self.staging_bytes = start + len;
        (Staged { arena: arena.clone(), staging: start }, start..start + len)
    }

    fn download(&mut self, arena: &Range<usize>) -> Range<usize> {
        if let Some(twin) = self.downloads.iter().find(|known| known.arena == *arena) {
            return twin.staging..twin.staging + arena.len();
        }
        let (staged, range) = self.stage(arena, arena.len());
        self.downloads.extend((!arena.is_empty()).then_some(staged));
        range
    }

    fn upload(&mut self, arena: &Range<usize>) -> Range<usize> {
        let (staged, range) = self.stage(arena, arena.len());
        self.uploads.extend((!arena.is_empty()).then_some(staged));
        range
    }

    fn report_status(&mut self, renderer: &Renderer) {
        self.status = renderer.has_checks.then(|| self.download(&renderer.room.status).start);
    }

    /// Whether `kernel` may run while the host works, and if so notes what it must wait for.
    fn admits(&mut self, kernel: &Footprint) -> bool {
        let meets =
            |staged: &Staged, writes| kernel.conflicts(Storage::Arena, &staged.arena, writes);
        let mut arrivals = self.uploads.iter().chain(self.pulls.iter().map(|pull| &pull.1));
        let admits = !(arrivals.any(|staged| meets(staged, true))
            || self.offers.iter().any(|staged| meets(staged, false))
            || self.commits && kernel.writes_variables());
        self.overwrites |= admits && self.downloads.iter().any(|staged| meets(staged, false));
        admits
    }
}

/// What a route depends on besides its program.
pub struct Target<'a> {
    pub device: &'a Device,
    pub architecture: u32,
    /// Whether the other GPUs' memory can be copied from.
    pub shares_process: bool,
    /// The GPUs that NCCL reaches, by rank.
    pub linked: &'a [Device],
}

/// A program as a GPU runs it.
pub struct Route {
    /// The inputs, each host step, and the results.
    pub points: Vec<SyncPoint>,
    pub host_steps: Vec<HostStep>,
    pub inputs: Vec<Range<usize>>,
    pub results: Vec<Range<usize>>,
    pub sources: Vec<Source>,
    pub arena_bytes: usize,
    pub staging_bytes: usize,
    /// How many kernels the program has, and how many transfers through NCCL.
    pub kernels: usize,
    pub transfers: usize,
}

impl Route {
    pub fn new(program: &Program, target: Target, libraries: &mut dyn Libraries) -> Self {
        let (steps, arena_bytes) = expand(&program.steps, target.device, program.arena_bytes);
        let mut router = Router {
            renderer: Renderer::new(arena_bytes, target.architecture, libraries),
            target,
            points: vec![SyncPoint::default()],
            host_steps: Vec::new(),
            open: Some(0),
            pending: Vec::new(),
            started: 0,
            awaited: 0,
        };
        let inputs = program.inputs.iter().map(|input| router.points[0].upload(input)).collect();
        // Neighbours are one copy. Only padding lies between them.
        router.points[0].uploads.dedup_by(|next, last| {
            let gap = next.arena.start.checked_sub(last.arena.end);
            let joins = gap == Some(next.staging - last.staging - last.arena.len());
            last.arena.end = if joins { next.arena.end } else { last.arena.end };
            joins
        });
        // For each transfer of the program so far, how many NCCL had been given by its end.
        let (mut ends, mut kernels, overlaps) = (Vec::new(), 0, program.overlaps());
        for (origin, (step, parts)) in program.steps.iter().zip(steps).enumerate() {
            match step {
                Step::Kernel(kernel) => {
                    router.kernel(kernel, Some(kernels));
                    kernels += 1;
                }
                Step::Wait { pending } => {
                    router.await_transfers(ends.iter().rev().nth(*pending).copied().unwrap_or(0))
                }
                // Alone, a GPU need not ask the host whether to go on.
                Step::Commit { group }
                    if group.len() == 1 && can_guard(&program.steps[origin..]) =>
                {
                    router.renderer.guards = true
                }
                _ => router.communicate(parts, origin),
            }
            ends.extend(step.is_transfer().then_some(router.started));
            if !overlaps {
                router.await_transfers(router.started);
            }
        }
        let mut last = SyncPoint::default();
        let results = program.results.iter().map(|result| last.download(result)).collect();
        last.report_status(&router.renderer);
        router.add_point(last);
        let Router { renderer, points, host_steps, started: transfers, .. } = router;
        Self {
            staging_bytes: points.iter().map(|point| point.staging_bytes).max().unwrap_or(0),
            points,
            host_steps,
            inputs,
            results,
            sources: renderer.sources(),
            arena_bytes: renderer.room.arena_bytes,
            kernels,
            transfers,
        }
    }
}

fn can_guard(steps: &[Step]) -> bool {
    steps.iter().all(|step| !matches!(step, Step::Kernel(kernel) if !Renderer::can_guard(kernel)))
}

struct Router<'a> {
    renderer: Renderer<'a>,
    target: Target<'a>,
    points: Vec<SyncPoint>,
    host_steps: Vec<HostStep>,
    /// The sync point that can still take kernels ahead.
    open: Option<usize>,
    /// The kernels that will go there, or else after the last.
    pending: Vec<Rendered>,
    /// Counts of the transfers through NCCL.
    started: usize,
    awaited: usize,
}

impl Router<'_> {
    fn kernel(&mut self, kernel: &Kernel, number: Option<usize>) {
        let rendered = self.renderer.kernel(kernel, number);
        if self.open.is_some_and(|at| !self.points[at].admits(&rendered.footprint)) {
            self.flush();
        }
        self.pending.push(rendered);
    }

    /// Places the pending kernels. No more go ahead of a sync point.
    fn flush(&mut self) {
        let commands = self.renderer.commands(std::mem::take(&mut self.pending));
        match self.open.take() {
            Some(at) => self.points[at].ahead = commands,
            None if commands.is_empty() => {}
            None => self.after().push(Segment::Kernels(commands)),
        }
    }

    fn after(&mut self) -> &mut Vec<Segment> {
        &mut self.points.last_mut().expect("the inputs have one").after
    }

    /// Has later kernels wait for the first `count` transfers.
    fn await_transfers(&mut self, count: usize) {
        if count > self.awaited {
            self.flush();
            self.after().push(Segment::Await(count - 1));
            self.awaited = count;
        }
    }

    /// Transfers finish in order, so the host's come after all of NCCL's.
    fn add_point(&mut self, point: SyncPoint) {
        self.await_transfers(self.started);
        self.flush();
        self.points.push(point);
    }

    /// `parts` carry out one step of the program.
    fn communicate(&mut self, mut parts: Vec<Step>, origin: usize) {
        let linked = self.target.linked;
        let rank = |peer: &Device| linked.iter().position(|other| other == peer);
        let is_linked = |step: &Step| match step {
            Step::Exchange { sends, receives, .. } => {
                sends.iter().chain(receives).any(|(peer, _)| rank(peer).is_some())
            }
            _ => false,
        };
        if parts.iter().any(is_linked) {
            self.flush();
            let mut stages = Vec::new();
            for part in &mut parts {
                let Step::Exchange { sends, receives, .. } = part else {
                    let Step::Kernel(kernel) = part else {
                        unreachable!("collectives expand to these")
                    };
                    let rendered = self.renderer.kernel(kernel, None);
                    self.pending.push(rendered);
                    continue;
                };
                let kernels = self.renderer.commands(std::mem::take(&mut self.pending));
                let messages = [sends, receives].map(|all| {
                    let own = all.extract_if(.., |(peer, _)| rank(peer).is_some());
                    let own = own.filter(|(_, bytes)| !bytes.is_empty());
                    Vec::from_iter(own.filter_map(|(peer, bytes)| Some((rank(&peer)?, bytes))))
                });
                stages.extend([Stage::Kernels(kernels), Stage::Messages(messages)]);
            }
            stages.push(Stage::Kernels(self.renderer.commands(std::mem::take(&mut self.pending))));
            let transfer = Segment::Transfer(self.started, stages);
            self.after().push(transfer);
            self.started += 1;
            // What is left are the messages to and from CPUs.
            parts.retain(|part| !part.messages().is_empty());
        }
        for part in parts {
            match part {
                Step::Kernel(kernel) => {
                    // It may be of a collective, and those share their buffers.
                    self.await_transfers(self.started);
                    self.kernel(&kernel, None)
                }
                step => self.on_host(step, origin),
            }
        }
    }

    fn on_host(&mut self, step: Step, origin: usize) {
        let Target { device, shares_process, .. } = self.target;
        let is_near = |peer: &Device| shares_process && peer.kind() == device.kind();
        let mut point = SyncPoint::default();
        let step = match step {
            Step::Exchange { mut sends, mut receives, .. } => {
                for (peer, range) in &mut sends {
                    *range = if is_near(peer) {
                        let (staged, address) = point.stage(range, size_of::<u64>());
                        point.offers.push(staged);
                        address
                    } else {
                        point.download(range)
                    };
                }
                for (peer, range) in &mut receives {
                    *range = if is_near(peer) {
                        let (staged, address) = point.stage(range, size_of::<u64>());
                        point.pulls.push((peer.id(), staged));
                        address
                    } else {
                        point.upload(range)
                    };
                }
                Step::exchange(sends, receives)
            }
            Step::Collective { collective, input, output } => {
                let (input, output) = (point.download(&input), point.upload(&output));
                Step::Collective { collective, input, output }
            }
            commit => {
                point.commits = true;
                point.report_status(&self.renderer);
                commit
            }
        };
        let receipts = receipts(&step, is_near);
        self.add_point(point);
        self.open = Some(self.points.len() - 1);
        self.host_steps.push(HostStep { step, origin });
        if let Some(receipts) = receipts {
            self.points.push(SyncPoint { staging_bytes: 2, ..SyncPoint::default() });
            self.host_steps.push(HostStep { step: receipts, origin });
        }
    }
}

/// The exchange of one byte by which GPUs tell each other that they have taken what was offered.
fn receipts(step: &Step, is_near: impl Fn(&Device) -> bool) -> Option<Step> {
    let Step::Exchange { sends, receives, .. } = step else { return None };
    let [sends, receives]: [Vec<_>; 2] = [(receives, 0), (sends, 1)].map(|(messages, byte)| {
        let peers = messages.iter().map(|(peer, _)| peer).filter(|peer| is_near(peer));
        peers.map(|peer| (peer.clone(), byte..byte + 1)).collect()
    });
    (sends.len() + receives.len() > 0).then_some(Step::exchange(sends, receives))
}
