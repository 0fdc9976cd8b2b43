//! The host's part in one run of a program: its inputs, its communication and its results.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::ops::{ControlFlow, Range};
use std::time::Instant;

use hetr_backends::Host;
use hetr_comm::Transport;

use super::action::Kind;
use super::comm_thread::CommThread;
use super::timings::Record;
use super::{Fault, Interrupt, Loaded, Position};

pub(super) struct Run<'a, T> {
    pub program: &'a Loaded,
    pub comm: &'a CommThread<T>,
    pub position: &'a mut Position,
    pub inputs: &'a [Cow<'a, [u8]>],
    pub reply: &'a mut Vec<u8>,
    pub record: Option<Record>,
    /// False once the devices have agreed at a commit to stop.
    pub goes_on: Result<bool, Fault>,
    pub interrupt: Option<Interrupt>,
    pub was_interrupted: bool,
}

impl<T: Transport + Send + 'static> Host for Run<'_, T> {
    fn input(&self, index: usize) -> &[u8] {
        &self.inputs[index]
    }

    fn result(&mut self, bytes: &[u8]) {
        self.reply.extend_from_slice(bytes);
    }

    /// Kernels tolerate a bad index, so a child that meets one keeps in step until the commit. So
    /// does one that is interrupted.
    unsafe fn communicate(
        &mut self,
        step: usize,
        memory: *mut [u8],
        has_bad_index: bool,
    ) -> ControlFlow<()> {
        let (Loaded { actions, overlaps, .. }, comm) = (self.program, self.comm);
        let (action, since) = (&actions[step], self.record.is_some().then(Instant::now));
        self.position.computes = false;
        self.goes_on = match action.kind {
            Kind::Commit => {
                self.interrupt = None;
                let objects = has_bad_index || self.was_interrupted;
                comm.communicator().any(&action.ranks, objects).map(|any| !any).map_err(Fault::from)
            }
            Kind::Wait(count) => comm.wait(count).map(|()| true),
            _ if *overlaps => {
                // SAFETY: the caller's promise. Every transfer is waited for before a commit and
                // the end, and after a fault the back end is left alone until the thread is gone.
                unsafe { comm.start(actions, step, memory) };
                Ok(true)
            }
            _ => {
                // SAFETY: the caller's promise, and no other transfer is under way.
                let mut memory = unsafe { &mut *memory };
                action
                    .transfer(&mut comm.communicator(), &mut memory)
                    .map(|()| true)
                    .map_err(Fault::from)
            }
        };
        if !matches!(self.goes_on, Ok(true)) {
            return ControlFlow::Break(());
        }
        if let Some((record, since)) = self.record.as_mut().zip(since) {
            record.comm_steps.push(since..Instant::now());
        }
        (self.position.action, self.position.computes) = (step + 1, true);
        ControlFlow::Continue(())
    }

    fn is_aborted(&mut self) -> bool {
        if self.goes_on.is_ok() && self.comm.communicator().transport().is_aborted() {
            self.goes_on = Err(hetr_comm::Error::Aborted.into());
        }
        self.goes_on.is_err()
    }

    fn is_interrupted(&mut self) -> bool {
        self.was_interrupted =
            self.was_interrupted || self.interrupt.as_ref().is_some_and(|interrupt| interrupt.0());
        self.was_interrupted
    }

    fn kernel_times(&mut self) -> Option<&mut Vec<Range<Instant>>> {
        self.record.as_mut().map(|record| &mut record.kernels)
    }
}
