//! One call of a program: its work is queued from one sync point to the next.
#![allow(unsafe_code)]

use std::sync::Mutex;
use std::thread::Builder;
use std::time::{Duration, Instant};

use hetr_graph::program::BadIndex;

use super::Gpu;
use super::library::nccl::Communicator;
use super::loaded::{Executable, Queue};
use super::render::{Action, Command};
use super::route::{Route, Segment, Stage, Staged, SyncPoint};
use super::stopwatch::Stopwatch;
use super::stream::Stream;
use crate::codegen::scratch;
use crate::{Error, Host};

/// NCCL often notices that a peer is gone before the job does, which knows why.
const BLAME_DELAY: Duration = Duration::from_secs(2);
const MAX_PENDING_TRANSFERS: usize = 8;

/// One core copies a batch of images at a fraction of the speed of the bus.
const BYTES_PER_THREAD: usize = 2 << 20;
const MAX_COPYING_THREADS: usize = 8;

fn copy_large(to: &mut [u8], from: &[u8]) {
    let part = to.len().div_ceil(MAX_COPYING_THREADS).max(BYTES_PER_THREAD);
    let parts = Mutex::new(to.chunks_mut(part).zip(from.chunks(part)));
    let next = || parts.lock().ok()?.next();
    let work = || std::iter::from_fn(next).for_each(|(to, from)| to.copy_from_slice(from));
    std::thread::scope(|scope| {
        // The work of a thread that cannot start falls to the others.
        (1..from.len() / part).for_each(|_| drop(Builder::new().spawn_scoped(scope, work)));
        work();
    });
}

pub struct Run<'a> {
    gpu: &'a Gpu,
    program: &'a Executable,
    host: &'a mut dyn Host,
    queue: Queue<'a>,
    /// How many runs of commands have been queued.
    runs: usize,
    /// Whether each of them is a graph already.
    is_replay: bool,
    stopwatch: Option<Stopwatch<'a>>,
}

impl<'a> Run<'a> {
    /// Unless it fails, no work is left on any stream.
    pub fn carry_out(
        gpu: &'a Gpu,
        program: &'a Executable,
        host: &'a mut dyn Host,
    ) -> Result<Option<BadIndex>, Error> {
        let arena = gpu.arena.as_ref().expect("it was reserved").address();
        let queue = Queue { stream: &gpu.compute, libraries: &gpu.libraries, arena, cursors: &[] };
        let stopwatch = host.kernel_times().map(|_| Stopwatch::start(gpu.context, &gpu.compute));
        let is_replay = stopwatch.is_none() && program.is_captured(arena);
        let mut run = Self {
            gpu,
            program,
            host,
            queue,
            runs: 0,
            is_replay,
            stopwatch: stopwatch.transpose()?,
        };
        let bad_index = run.work_through()?;
        // A run that ends early leaves work queued.
        run.drain(&gpu.compute)?;
        gpu.wait()?;
        if let Some((stopwatch, times)) = run.stopwatch.zip(run.host.kernel_times()) {
            times.extend(stopwatch.read(program.route.kernels)?);
        }
        Ok(bad_index)
    }

    /// Queues the work up to each sync point, and lends the host its staging memory there.
    fn work_through(&mut self) -> Result<Option<BadIndex>, Error> {
        let (gpu, Route { points, inputs, results, .. }) = (self.gpu, &self.program.route);
        let (last, mut bad_index) = (points.len() - 1, None);
        for (at, point) in points.iter().enumerate() {
            self.arrive(point)?;
            self.kernels(&point.ahead)?;
            if at == last {
                self.drain(&gpu.compute)?;
            }
            self.wait_for_mark(&gpu.copies)?;

            // SAFETY: the mark comes after every copy that uses the staging memory, and no more
            // are queued until the host is done.
            let memory =
                unsafe { std::slice::from_raw_parts_mut(gpu.staging.start(), gpu.staging.len) };
            for Staged { arena: range, staging } in &point.offers {
                let address = (self.queue.arena + range.start as u64).to_ne_bytes();
                memory[*staging..][..address.len()].copy_from_slice(&address);
            }
            bad_index = point.status.and_then(|at| scratch::bad_index(&memory[at..]));
            if at == 0 {
                for (index, input) in inputs.iter().enumerate() {
                    copy_large(&mut memory[input.clone()], self.host.input(index));
                }
            } else if at == last {
                results.iter().for_each(|result| self.host.result(&memory[result.clone()]));
                break;
            } else {
                // SAFETY: the memory is borrowed for the step, since the host is given no waits.
                let flow = unsafe { self.host.communicate(at - 1, memory, bad_index.is_some()) };
                if flow.is_break() {
                    break;
                }
            }
            self.leave(point)?;
            point.after.iter().try_for_each(|segment| self.segment(segment))?;
        }
        Ok(bad_index)
    }

    /// Queues the copies that take to the host what it needs at `point`.
    fn arrive(&self, point: &SyncPoint) -> Result<(), Error> {
        let is_sending = !point.downloads.is_empty() || !point.offers.is_empty();
        if is_sending || !point.uploads.is_empty() || !point.pulls.is_empty() {
            self.gpu.compute.mark()?;
            self.gpu.copies.follow(&self.gpu.compute.mark)?;
        }
        for Staged { arena: from, staging } in &point.downloads {
            let to = self.gpu.staging.start().wrapping_add(*staging);
            // SAFETY: `load` sized the staging memory, and it is lent only after a wait.
            unsafe {
                self.gpu.copies.download(to, self.queue.arena + from.start as u64, from.len())
            }?;
        }
        if is_sending {
            self.gpu.copies.mark()?;
        }
        if point.overwrites { self.gpu.compute.follow(&self.gpu.copies.mark) } else { Ok(()) }
    }

    /// Queues the copies of what the host has received at `point`.
    fn leave(&self, point: &SyncPoint) -> Result<(), Error> {
        for Staged { arena: to, staging } in &point.uploads {
            let from = self.gpu.staging.start().wrapping_add(*staging);
            // SAFETY: as in `arrive`.
            unsafe { self.gpu.copies.upload(self.queue.arena + to.start as u64, from, to.len()) }?;
        }
        for (peer, Staged { arena: to, staging }) in
            point.pulls.iter().filter(|pull| !pull.1.arena.is_empty())
        {
            // SAFETY: the address lies in the staging memory, and no copy is writing there.
            let from = unsafe { self.gpu.staging.start().add(*staging).cast::<u64>().read() };
            self.gpu.copies.pull(
                self.queue.arena + to.start as u64,
                self.gpu.driver.context(*peer)?,
                from,
                to.len(),
            )?;
        }
        if !point.uploads.is_empty() || !point.pulls.is_empty() {
            self.gpu.copies.mark()?;
            self.gpu.compute.follow(&self.gpu.copies.mark)?;
        }
        Ok(())
    }

    fn kernels(&mut self, commands: &'a [Command]) -> Result<(), Error> {
        self.runs += 1;
        // A loop blocks in the driver, where it could not abort a transfer that it is behind.
        if commands.iter().any(|command| matches!(command.action, Action::Repeat(..))) {
            self.drain(self.queue.stream)?;
        }
        let Some(stopwatch) = &mut self.stopwatch else {
            return self.program.run(self.runs, commands, self.queue);
        };
        stopwatch.lap(self.queue.stream, None)?;
        commands.iter().try_for_each(|command| {
            self.program.issue(command, self.queue)?;
            stopwatch.lap(self.queue.stream, Some(command))
        })
    }

    fn segment(&mut self, segment: &'a Segment) -> Result<(), Error> {
        let (Gpu { compute, transfers, .. }, arrivals) = (self.gpu, &self.program.arrivals);
        match segment {
            Segment::Kernels(commands) => self.kernels(commands),
            Segment::Await(number) => compute.follow(&arrivals[*number]),
            Segment::Transfer(number, stages) => {
                compute.mark()?;
                transfers.follow(&compute.mark)?;
                stages.iter().try_for_each(|stage| self.stage(stage))?;
                transfers.record(&arrivals[*number])?;
                // A thread that is blocked in the driver behind a transfer could not abort it. That
                // happens when kernels are loaded or captured, or when too many launches wait.
                let lag = if self.is_replay { MAX_PENDING_TRANSFERS } else { 0 };
                let communicator = self.communicator().expect("the route was made for it");
                number.checked_sub(lag).map_or(Ok(()), |earlier| {
                    self.poll(communicator, |_| arrivals[earlier].is_reached())
                })
            }
        }
    }

    fn stage(&mut self, stage: &Stage) -> Result<(), Error> {
        let queue = Queue { stream: &self.gpu.transfers, ..self.queue };
        match stage {
            Stage::Kernels(commands) => {
                commands.iter().try_for_each(|command| self.program.issue(command, queue))
            }
            Stage::Messages(messages) => {
                let [sends, receives] = messages.each_ref().map(|all| {
                    Vec::from_iter(all.iter().map(|(peer, bytes)| {
                        (*peer, queue.arena + bytes.start as u64, bytes.len())
                    }))
                });
                let communicator = self.communicator().expect("the route was made for it");
                communicator.exchange([&sends, &receives], queue.stream)?;
                self.poll(communicator, Ok)
            }
        }
    }

    /// If the program uses it.
    fn communicator(&self) -> Option<&'a Communicator> {
        let link = self.gpu.link.as_ref().filter(|_| self.program.route.transfers > 0);
        link.map(|link| &link.communicator)
    }

    fn drain(&mut self, stream: &Stream) -> Result<(), Error> {
        stream.mark()?;
        self.wait_for_mark(stream)
    }

    /// The driver's own wait would never end if a peer had failed.
    fn wait_for_mark(&mut self, Stream { mark, .. }: &Stream) -> Result<(), Error> {
        match self.communicator() {
            Some(communicator) => self.poll(communicator, |_| mark.is_reached()),
            None => mark.wait(),
        }
    }

    /// Until `is_done`, which is told whether NCCL is ready, or until NCCL or the job has failed.
    fn poll(
        &mut self,
        communicator: &Communicator,
        is_done: impl Fn(bool) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        let mut failed = None;
        while !self.host.is_aborted() {
            match communicator.is_ready() {
                Ok(is_ready) if is_done(is_ready)? => return Ok(()),
                Err(error) if failed.get_or_insert_with(Instant::now).elapsed() > BLAME_DELAY => {
                    return Err(error);
                }
                _ => std::thread::yield_now(),
            }
        }
        Err(Error::Aborted)
    }
}
