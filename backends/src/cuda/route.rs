//! Divides a program at its sync points, where the host handles messages in pinned staging memory.
//!
//! The kernels after a sync point that need nothing from it are queued before the host goes to
//! work, so they run during the copies and the communication.

use std::ops::Range;

use hetr_graph::Device;
use hetr_graph::program::{ALIGNMENT, Kernel, Program, Step, Storage};

use super::collective::expand;
use super::render::{Command, Renderer, Source};
use crate::HostStep;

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
    pub after: Vec<Command>,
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
        self.status = renderer.has_checks.then(|| self.download(&renderer.status).start);
    }

    /// Whether `kernel` may run while the host works, and if so notes what it must wait for.
    fn admits(&mut self, kernel: &mut Kernel) -> bool {
        let (mut admits, mut overwrites) = (true, false);
        kernel.visit(&mut |view, shape, writes| {
            // A reduction of nothing still stores its identity, with a stride of zero.
            let axes = shape.iter().zip(&view.strides).filter(|(_, by)| !writes || **by > 0);
            let Some(last) = axes
                .map(|(len, by)| Some(len.checked_sub(1)?.saturating_mul(*by)))
                .sum::<Option<usize>>()
            else {
                return;
            };
            let end = view.offset.saturating_add((last + 1) * view.dtype.size());
            let meets = |Staged { arena, .. }: &Staged| {
                view.storage == Storage::Arena && view.offset < arena.end && arena.start < end
            };
            let arrives =
                self.uploads.iter().chain(self.pulls.iter().map(|pull| &pull.1)).any(meets);
            let is_held = self.offers.iter().any(meets)
                || self.commits && matches!(view.storage, Storage::Variable(_));
            admits &= !(arrives || writes && is_held);
            overwrites |= writes && self.downloads.iter().any(meets);
        });
        self.overwrites |= admits && overwrites;
        admits
    }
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
}

impl Route {
    /// With `shares_process`, the other GPUs' memory can be copied from.
    pub fn new(program: &Program, device: &Device, shares_process: bool) -> Self {
        let (steps, arena_bytes) = expand(&program.steps, device, program.arena_bytes);
        let is_near = |peer: &Device| shares_process && peer.kind() == device.kind();
        let (mut renderer, mut host_steps) = (Renderer::new(arena_bytes), Vec::new());
        let mut points = vec![SyncPoint::default()];
        let inputs = program.inputs.iter().map(|input| points[0].upload(input)).collect();
        // The sync point that can still take kernels ahead.
        let mut open = Some(0);
        for (step, origin) in steps {
            let mut point = SyncPoint::default();
            let step = match step {
                Step::Kernel(mut kernel) => {
                    renderer.kernel(&kernel);
                    open = open.filter(|&at| points[at].admits(&mut kernel));
                    let last = points.len() - 1;
                    match open {
                        Some(at) => points[at].ahead.append(&mut renderer.commands),
                        None => points[last].after.append(&mut renderer.commands),
                    }
                    continue;
                }
                Step::Exchange { mut sends, mut receives } => {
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
                    Step::Exchange { sends, receives }
                }
                Step::Collective { collective, input, output } => {
                    let (input, output) = (point.download(&input), point.upload(&output));
                    Step::Collective { collective, input, output }
                }
                Step::Wait { .. } => unreachable!("overlap is not claimed"),
                commit @ Step::Commit { .. } => {
                    point.commits = true;
                    point.report_status(&renderer);
                    commit
                }
            };
            let receipts = receipts(&step, is_near);
            open = Some(points.len());
            points.push(point);
            host_steps.push(HostStep { step, origin });
            if let Some(receipts) = receipts {
                points.push(SyncPoint { staging_bytes: 2, ..SyncPoint::default() });
                host_steps.push(HostStep { step: receipts, origin });
            }
        }
        let mut last = SyncPoint::default();
        let results = program.results.iter().map(|result| last.download(result)).collect();
        last.report_status(&renderer);
        points.push(last);
        Self {
            staging_bytes: points.iter().map(|point| point.staging_bytes).max().unwrap_or(0),
            points,
            host_steps,
            inputs,
            results,
            sources: renderer.sources(),
            arena_bytes: renderer.arena_bytes,
        }
    }
}

/// The exchange of one byte by which GPUs tell each other that they have taken what was offered.
fn receipts(step: &Step, is_near: impl Fn(&Device) -> bool) -> Option<Step> {
    let Step::Exchange { sends, receives } = step else { return None };
    let [sends, receives]: [Vec<_>; 2] = [(receives, 0), (sends, 1)].map(|(messages, byte)| {
        let peers = messages.iter().map(|(peer, _)| peer).filter(|peer| is_near(peer));
        peers.map(|peer| (peer.clone(), byte..byte + 1)).collect()
    });
    (sends.len() + receives.len() > 0).then_some(Step::Exchange { sends, receives })
}
