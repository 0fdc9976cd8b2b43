//! One call of a program: its work is submitted a leg at a time.

use std::collections::HashMap;
use std::time::Instant;

use hetr_graph::program::BadIndex;
use wgpu::BindGroup;

use super::Room;
use super::context::{Context, Signal};
use super::loaded::{Executable, Warm};
use super::memory::{Pages, WORD};
use super::recorder::{Recorder, Recording};
use super::render::Command;
use super::route::{Leg, Staged};
use super::stopwatch::Stopwatch;
use crate::codegen::scratch;
use crate::{Error, Host};

/// What a call has asked of the device.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub dispatches: usize,
    pub submissions: usize,
    pub bytes_in: usize,
    pub bytes_out: usize,
}

pub struct Run<'a> {
    context: &'a Context,
    arena: &'a Pages,
    readable: &'a Pages,
    program: &'a Executable,
    bind_groups: &'a [BindGroup],
    recordings: &'a mut HashMap<(usize, bool), Recording>,
    /// Whether the program has run before, and so is likely to run again.
    is_warm: bool,
    host: &'a mut dyn Host,
    stopwatch: Option<Stopwatch>,
    /// The end of the last submission that was made in the middle of some commands.
    earlier: Option<Signal>,
    counts: Counts,
}

impl<'a> Run<'a> {
    /// Unless it fails, no work is left.
    pub fn carry_out(
        context: &Context,
        room: &mut Room,
        program: &Executable,
        host: &mut dyn Host,
    ) -> Result<(Option<BadIndex>, Counts), Error> {
        let Room { arena, readable, staging, generation } = room;
        let mut warm = program.warm.borrow_mut();
        let is_warm = warm.generation == *generation;
        if !is_warm {
            *warm = Warm {
                generation: *generation,
                bind_groups: program.bind_groups(context, arena),
                ..Warm::default()
            };
        }
        let stopwatch =
            host.kernel_times().map_or(Ok(None), |_| Stopwatch::new(context, program.kernels))?;
        let (Warm { bind_groups, recordings, .. }, start, counts) =
            (&mut *warm, Instant::now(), Counts::default());
        let mut run = Run {
            context,
            arena,
            readable,
            program,
            bind_groups,
            recordings,
            is_warm,
            host,
            stopwatch,
            earlier: None,
            counts,
        };
        let bad_index = run.work_through(bytemuck::cast_slice_mut(staging))?;
        let end = context.signal();
        context.wait(|| end.get().is_some(), &mut || run.host.is_aborted())?;
        if let Some(times) = run.host.kernel_times() {
            times.extend(run.stopwatch.into_iter().flat_map(Stopwatch::times));
            times.resize(program.kernels, start..start);
        }
        Ok((bad_index, run.counts))
    }

    #[allow(unsafe_code)]
    fn work_through(&mut self, memory: &mut [u8]) -> Result<Option<BadIndex>, Error> {
        let Executable { legs, inputs, results, .. } = self.program;
        for (index, input) in inputs.iter().enumerate() {
            memory[input.clone()].copy_from_slice(self.host.input(index));
        }
        let mut bad_index = None;
        for (at, pair) in legs.windows(2).enumerate() {
            let [before, leg] = pair else { unreachable!("these are pairs") };
            for Staged { arena: to, staging } in &before.uploads {
                self.arena.write(self.context, to.start, &memory[*staging..][..to.len()]);
                self.counts.bytes_in += to.len();
            }
            self.submit((at, false), leg)?;
            let arrival = self.readable.request(leg.download_bytes);
            self.submit((at, true), leg)?;
            self.record_for_next_call(at, leg);
            let downloads = &mut memory[..leg.download_bytes];
            self.readable
                .receive(self.context, arrival, downloads, &mut || self.host.is_aborted())?;
            self.counts.bytes_out +=
                leg.downloads.iter().map(|staged| staged.arena.len()).sum::<usize>();
            bad_index = leg.status.and_then(|at| scratch::bad_index(&memory[at..]));
            if at + 2 == legs.len() {
                results.iter().for_each(|result| self.host.result(&memory[result.clone()]));
            // SAFETY: the memory is borrowed for the step, since the host is given no waits.
            } else if unsafe { self.host.communicate(at, memory, bad_index.is_some()) }.is_break() {
                break;
            }
        }
        Ok(bad_index)
    }

    fn recorder(&self) -> Recorder<'a> {
        Recorder::new(self.context, self.program, self.bind_groups)
    }

    fn finish(&self, mut recorder: Recorder, leg: &Leg, is_ahead: bool) -> Recording {
        for Staged { arena: from, staging } in leg.downloads.iter().filter(|_| !is_ahead) {
            self.arena.copy(recorder.encoder(), from.clone(), self.readable, *staging);
        }
        recorder.take()
    }

    /// Submits the commands of a leg with its downloads, or else those that go ahead.
    fn submit(&mut self, key @ (_, is_ahead): (usize, bool), leg: &Leg) -> Result<(), Error> {
        if let Some(recording) = self.recordings.remove(&key).filter(|_| self.stopwatch.is_none()) {
            return self.send(recording);
        }
        let mut recorder = self.recorder();
        self.issue(
            &mut recorder,
            if is_ahead { &leg.ahead } else { &leg.commands },
            &mut Vec::new(),
        )?;
        self.send(self.finish(recorder, leg, is_ahead))
    }

    /// Recording takes about as long as a step of decoding, and the host would only wait now.
    fn record_for_next_call(&mut self, at: usize, leg: &Leg) {
        for (commands, is_ahead) in [(&leg.commands, false), (&leg.ahead, true)] {
            let dispatches = commands.iter().map(|command| match command {
                Command::Dispatch(dispatch) if self.is_warm && self.stopwatch.is_none() => {
                    Some(dispatch)
                }
                _ => None,
            });
            let Some(dispatches) = dispatches.collect::<Option<Vec<_>>>() else { continue };
            let mut recorder = self.recorder();
            dispatches.into_iter().for_each(|dispatch| recorder.dispatch(dispatch, &[], None));
            self.recordings.insert((at, is_ahead), self.finish(recorder, leg, is_ahead));
        }
    }

    fn send(&mut self, Recording { buffers, dispatches }: Recording) -> Result<(), Error> {
        let now = Instant::now();
        self.counts.dispatches += dispatches;
        self.counts.submissions += buffers.len();
        buffers.into_iter().for_each(|buffer| _ = self.context.queue.submit([buffer]));
        self.stopwatch.iter_mut().try_for_each(|stopwatch| stopwatch.read(self.context, now))
    }

    /// Records `commands` inside loops that are at these `positions`, and submits as it goes.
    fn issue(
        &mut self,
        recorder: &mut Recorder,
        commands: &[Command],
        positions: &mut Vec<usize>,
    ) -> Result<(), Error> {
        for command in commands {
            match command {
                Command::Dispatch(dispatch) => {
                    if !recorder.has_room_for(dispatch) {
                        self.send(recorder.take())?;
                        // A long loop stays only one submission ahead of the device.
                        let earlier = self
                            .earlier
                            .replace(self.context.signal())
                            .filter(|_| !positions.is_empty());
                        let is_done = || earlier.iter().all(|signal| signal.get().is_some());
                        self.context.wait(is_done, &mut || self.host.is_aborted())?;
                    }
                    recorder.dispatch(dispatch, positions, self.stopwatch.as_mut());
                }
                Command::Repeat(repeat, condition, commands) => {
                    for position in repeat.positions() {
                        if let Some((storage, start)) = condition
                            && !self.read_bool(
                                recorder,
                                self.program.storage(*storage, self.arena),
                                start.at(positions),
                            )?
                        {
                            break;
                        }
                        positions.push(position);
                        self.issue(recorder, commands, positions)?;
                        positions.pop();
                    }
                }
            }
        }
        Ok(())
    }

    /// The bool at this byte, once all that has been recorded is done.
    fn read_bool(
        &mut self,
        recorder: &mut Recorder,
        from: &Pages,
        byte: usize,
    ) -> Result<bool, Error> {
        let (first, mut word) = (byte / WORD * WORD, [0; WORD]);
        from.copy(recorder.encoder(), first..first + WORD, self.readable, 0);
        self.send(recorder.take())?;
        self.readable.receive(self.context, self.readable.request(WORD), &mut word, &mut || {
            self.host.is_aborted()
        })?;
        self.counts.bytes_out += WORD;
        Ok(word[byte % WORD] != 0)
    }
}
