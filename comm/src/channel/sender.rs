//! The sending half of a channel.

use std::io::{IoSlice, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::event::PollFlags;
use serde::Serialize;

use super::stream::{Stream, Timer, nonblocking};
use super::{Error, HEARTBEAT, encode};
use crate::lock;

/// The most parts of a message in one system call.
const MAX_PARTS: usize = 64;

/// Sends on a [`Channel`](super::Channel), from any thread.
#[derive(Clone)]
pub struct Sender(pub(super) Arc<Outgoing>);

pub(super) struct Outgoing {
    stream: Stream,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    timer: Timer,
    /// Whether a message is under way, which no heartbeat may interrupt.
    is_in_message: bool,
    /// Whether a heartbeat is waiting for room in the socket.
    is_in_heartbeat: bool,
}

impl Sender {
    pub(super) fn new(stream: Stream) -> Self {
        Self(Arc::new(Outgoing { stream, state: Mutex::default() }))
    }

    pub(super) fn set_timeout(&self, timeout: Option<Duration>) {
        lock(&self.0.state).timer = Timer::new(timeout);
    }

    /// As [`Channel::socket`](super::Channel::socket).
    pub fn socket(&self) -> &TcpStream {
        self.0.stream.socket()
    }

    /// Sends a message, and returns its length in bytes.
    pub fn send(&self, header: &impl Serialize, bodies: &[&[u8]]) -> Result<u64, Error> {
        let head = encode(header, bodies.iter().map(|body| body.len() as u64).sum())?;
        let (mut state, mut sent) = (lock(&self.0.state), 0);
        loop {
            let (before, parts) = (sent, [&head[..]].into_iter().chain(bodies.iter().copied()));
            if self.0.write(&mut state, parts, &mut sent)? {
                return Ok(sent as u64);
            }
            // Half a message spoils the rest.
            state.timer.note(sent - before).inspect_err(|_| self.close())?;
            if sent == before {
                state.timer.wait(self.socket(), PollFlags::OUT);
            }
        }
    }

    /// Sends more of a message of which `sent` bytes have gone, and returns whether it has all gone.
    /// `parts` are what [`encode`] gives, and the bodies. No other message may be sent meanwhile.
    pub fn try_send<'a>(
        &self,
        parts: impl IntoIterator<Item = &'a [u8]>,
        sent: &mut usize,
    ) -> Result<bool, Error> {
        self.0.write(&mut lock(&self.0.state), parts.into_iter(), sent)
    }

    /// Ends any send, now or later. The peer gets what was sent before, and can still answer.
    pub fn finish(&self) {
        _ = self.socket().shutdown(Shutdown::Write);
    }

    /// Ends any receive too.
    pub fn close(&self) {
        _ = self.socket().shutdown(Shutdown::Both);
    }
}

impl Outgoing {
    fn write<'a>(
        &self,
        state: &mut State,
        parts: impl Iterator<Item = &'a [u8]>,
        sent: &mut usize,
    ) -> Result<bool, Error> {
        if state.is_in_heartbeat && !self.write_heartbeat(state)? {
            return Ok(false);
        }
        let mut skipped = *sent;
        let mut rest = parts.filter_map(|part| {
            let rest = part.get(skipped..).filter(|rest| !rest.is_empty());
            skipped = skipped.saturating_sub(part.len());
            rest
        });
        let (mut slices, mut count, mut offered) = ([IoSlice::new(&[]); MAX_PARTS], 0, 0);
        for (slice, part) in slices.iter_mut().zip(&mut rest) {
            (*slice, count, offered) = (IoSlice::new(part), count + 1, offered + part.len());
        }
        let written = nonblocking((&self.stream).write_vectored(&slices[..count]))?;
        *sent += written;
        state.is_in_message = written < offered || rest.next().is_some();
        Ok(!state.is_in_message)
    }

    /// Sends a heartbeat, unless a message is under way. It never waits.
    pub(super) fn beat(&self) {
        if let Some(mut state) = self.state.try_lock().ok().filter(|state| !state.is_in_message) {
            // A broken connection shows to whoever uses it.
            _ = self.write_heartbeat(&mut state);
        }
    }

    fn write_heartbeat(&self, state: &mut State) -> Result<bool, Error> {
        state.is_in_heartbeat = nonblocking((&self.stream).write(&[HEARTBEAT]))? == 0;
        Ok(!state.is_in_heartbeat)
    }
}
