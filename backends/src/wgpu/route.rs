//! Divides a program into *legs*, each of which ends where the host needs something.
//!
//! The kernels after that point that need nothing from the host are submitted before it goes to work,
//! so they run during the copies and the communication.

use std::ops::Range;

use hetr_graph::DType;
use hetr_graph::program::{ALIGNMENT, Fused, Instr, Kernel, Program, Step, Storage, View};

use super::memory::WORD;
use super::render::{Command, Renderer, Target};
use crate::codegen::footprint::Footprint;
use crate::{Error, HostStep};

/// A range of the arena, and where it starts in the host's memory.
pub struct Staged {
    pub arena: Range<usize>,
    pub staging: usize,
}

#[derive(Default)]
pub struct Leg {
    pub commands: Vec<Command>,
    /// Whole words, which are copied after the commands to the first `download_bytes` of the host.
    pub downloads: Vec<Staged>,
    pub download_bytes: usize,
    /// Where among them the status of the index checks is.
    pub status: Option<usize>,
    /// Submitted before the host works.
    pub ahead: Vec<Command>,
    /// Copied from the host afterwards.
    pub uploads: Vec<Staged>,
    staging_bytes: usize,
}

impl Leg {
    fn stage(&mut self, arena: Range<usize>) -> Staged {
        let staging = self.staging_bytes.next_multiple_of(ALIGNMENT);
        self.staging_bytes = staging + arena.len();
        Staged { arena, staging }
    }

    /// All downloads come before the uploads. Both return the host's range.
    fn download(&mut self, arena: &Range<usize>) -> Range<usize> {
        if arena.is_empty() {
            return 0..0;
        }
        let words = arena.start / WORD * WORD..arena.end.next_multiple_of(WORD);
        let twin =
            self.downloads.iter().find(|known| known.arena == words).map(|known| known.staging);
        let start = arena.start % WORD
            + twin.unwrap_or_else(|| {
                let staged = self.stage(words);
                self.download_bytes = self.staging_bytes;
                self.downloads.push(staged);
                self.downloads[self.downloads.len() - 1].staging
            });
        start..start + arena.len()
    }

    fn upload(&mut self, arena: Range<usize>) -> Range<usize> {
        let staged = self.stage(arena);
        let range = staged.staging..self.staging_bytes;
        self.uploads.extend((!range.is_empty()).then_some(staged));
        range
    }
}

/// A program as a device runs it.
pub struct Route {
    /// One for the inputs, one for each host step, and one for the results.
    pub legs: Vec<Leg>,
    pub host_steps: Vec<HostStep>,
    pub inputs: Vec<Range<usize>>,
    pub results: Vec<Range<usize>>,
    pub renderer: Renderer,
    /// How many the program has.
    pub kernels: usize,
    /// The commands of the next leg.
    pending: Vec<Command>,
    /// While the last leg can take kernels ahead: what arrives there, and whether it commits.
    open: Option<(Vec<Range<usize>>, bool)>,
}

impl Route {
    pub fn new(program: &Program, target: Target) -> Result<Self, Error> {
        let (host_steps, inputs, results, pending) = Default::default();
        let (legs, renderer) = (Vec::new(), Renderer::new(program.arena_bytes, target));
        let mut route =
            Self { legs, host_steps, inputs, results, renderer, kernels: 0, pending, open: None };
        // Nothing else is in the arena yet, so neighbours are one copy, which may end in mid-word.
        let mut first = Leg::default();
        route.inputs = program.inputs.iter().map(|input| first.upload(input.clone())).collect();
        first.uploads.dedup_by(|next, last| {
            let joins =
                next.arena.start.checked_sub(last.arena.start) == Some(next.staging - last.staging);
            last.arena.end = if joins { next.arena.end } else { last.arena.end };
            joins
        });
        route.legs.push(first);
        for (origin, step) in program.steps.iter().enumerate() {
            match step {
                Step::Kernel(kernel) => route.kernel(kernel)?,
                // The host finishes each transfer before it goes on.
                Step::Wait { .. } => {}
                _ => route.on_host(step.clone(), origin)?,
            }
        }
        let mut last = route.next_leg(true);
        route.results = program.results.iter().map(|result| last.download(result)).collect();
        route.legs.push(last);
        Ok(route)
    }

    /// The host's memory, and the part of it that downloads fill.
    pub fn staging_bytes(&self) -> [usize; 2] {
        let sizes = self.legs.iter().map(|leg| [leg.staging_bytes, leg.download_bytes]);
        sizes.fold([0; 2], |most, own| [0, 1].map(|at| most[at].max(own[at])))
    }

    fn kernel(&mut self, kernel: &Kernel) -> Result<(), Error> {
        let commands = self.renderer.kernel(kernel, Some(self.kernels))?;
        self.kernels += 1;
        self.open.take_if(|(arrivals, commits)| {
            let footprint = Footprint::of(kernel);
            *commits && footprint.writes_variables()
                || arrivals.iter().any(|bytes| footprint.conflicts(Storage::Arena, bytes, true))
                // The host might wait for its rounds, and keep the other devices waiting.
                || matches!(kernel, Kernel::Repeat(_))
        });
        let last = self.legs.last_mut().filter(|_| self.open.is_some());
        last.map_or(&mut self.pending, |leg| &mut leg.ahead).extend(commands);
        Ok(())
    }

    fn next_leg(&mut self, needs_status: bool) -> Leg {
        let mut leg = Leg { commands: std::mem::take(&mut self.pending), ..Leg::default() };
        leg.status = (needs_status && self.renderer.has_checks)
            .then(|| leg.download(&self.renderer.room.status).start);
        leg
    }

    fn on_host(&mut self, mut step: Step, origin: usize) -> Result<(), Error> {
        let commits = matches!(step, Step::Commit { .. });
        let (mut leg, mut arrivals, mut copies) = (self.next_leg(commits), Vec::new(), Vec::new());
        // It visits what is read first.
        step.visit(&mut |place, is_written| {
            let hetr_graph::program::Place::Bytes(bytes) = place else { return };
            if !is_written {
                *bytes = leg.download(bytes);
                return;
            }
            arrivals.push(bytes.clone());
            // A part of a word goes through scratch, and a kernel takes it from there.
            if bytes.start < bytes.end && !(bytes.start | bytes.end).is_multiple_of(WORD) {
                let from = self.renderer.room.take(DType::U8, &[bytes.len()]);
                let to = View { offset: bytes.start, ..from.clone() };
                *bytes = from.span(&[bytes.len()]);
                copies.push(Kernel::Fused(Fused::writing(&[bytes.len()], Instr::Load(from), &to)));
            }
            *bytes = leg.upload(bytes.clone());
        });
        for copy in copies {
            self.pending.extend(self.renderer.kernel(&copy, None)?);
        }
        self.legs.push(leg);
        self.host_steps.push(HostStep { step, origin });
        self.open = Some((arrivals, commits));
        Ok(())
    }
}
