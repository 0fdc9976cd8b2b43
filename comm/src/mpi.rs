//! The transport between processes that `mpirun` started.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;
use mpi::{Threading, ffi};

use crate::{AbortSignal, Error, Receive, Sent, Transport, poll};

/// MPI sees a message in parts of at most this size, so its 32-bit counts set no limit.
const PART: usize = 1 << 20;
/// A part is many MPI messages that are under way together, each so small that Open MPI sends it
/// over TCP without a handshake. A handshake would wait for a sleeper at each end.
const PACKET: usize = 60 << 10;
const HEADER: usize = size_of::<u64>();
/// Every MPI has this many.
const TAGS: u16 = 1 << 15;
/// The shortest and the longest sleep between two looks at a request.
const NAPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(4));

/// This process's membership of an MPI job.
///
/// Dropping it does nothing: finalising waits for all ranks, which would hang one that is
/// unwinding.
pub struct Mpi {
    transports: AtomicU16,
}

impl Mpi {
    /// Joins the job.
    pub fn join() -> Result<Self, String> {
        let joined = mpi::initialize_with_threading(Threading::Multiple);
        let (universe, threading) = joined.ok_or("MPI was initialised before")?;
        std::mem::forget(universe);
        // SAFETY: MPI is initialised. By default it would end the process without naming a cause.
        unsafe { ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN) };
        match threading {
            Threading::Multiple => Ok(Self { transports: AtomicU16::new(0) }),
            _ => Err(format!("{} does not grant MPI_THREAD_MULTIPLE", Self::version())),
        }
    }

    /// The name and version of the library.
    pub fn version() -> String {
        let text = mpi::environment::library_version().unwrap_or_default();
        text.split(['\n', ','])
            .next()
            .unwrap_or_default()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// This rank, and the number of ranks.
    pub fn place(&self) -> (usize, usize) {
        let world = SimpleCommunicator::world();
        (world.rank() as usize, world.size() as usize)
    }

    /// A new transport. All ranks make theirs in the same order, and none waits for another.
    pub fn transport(&self, abort_signal: Arc<AbortSignal>) -> MpiTransport {
        let tag = (self.transports.fetch_add(1, Ordering::Relaxed) % TAGS).into();
        let (outgoing, incoming) = (Lane::new(), Lane::new());
        MpiTransport { place: self.place(), tag, outgoing, incoming, abort_signal, health: Ok(()) }
    }

    /// Leaves the job, together with all other ranks. No transport may be used afterwards.
    pub fn leave(&self) {
        // SAFETY: `join` has initialised MPI, and nothing else finalises it.
        unsafe { ffi::MPI_Finalize() };
    }
}

/// One direction of a transport. MPI cannot take back a message, so it sees only this buffer and
/// never the caller's.
struct Lane {
    /// The length of the whole message, and then a part of it.
    words: Vec<u64>,
    peer: usize,
    /// The packets that MPI still has, in order.
    pending: VecDeque<ffi::MPI_Request>,
    /// The length of message that the next packet must announce, if it is the first to arrive.
    expected: Option<usize>,
}

impl Lane {
    fn new() -> Self {
        let words = vec![0; (HEADER + PART) / size_of::<u64>()];
        Self { words, peer: 0, pending: VecDeque::new(), expected: None }
    }

    fn body(&mut self) -> &mut [u8] {
        assert!(self.pending.is_empty(), "MPI has the buffer");
        bytemuck::cast_slice_mut(&mut self.words[1..])
    }

    /// Starts to send the header and `len` bytes of the body, or to receive them if a whole message
    /// of some length is `expected`.
    fn start(
        &mut self,
        peer: usize,
        tag: c_int,
        len: usize,
        expected: Option<usize>,
    ) -> Result<(), Error> {
        (self.peer, self.expected) = (peer, expected);
        // The header arrives intact even if the sender has more to say.
        let end = (HEADER + len).max(if expected.is_some() { PACKET } else { 0 });
        assert!(self.pending.is_empty() && end <= HEADER + PART);
        for at in (0..end).step_by(PACKET) {
            let (count, rank) = (PACKET.min(end - at) as c_int, peer as c_int);
            // SAFETY: the buffer has these bytes, and is neither used nor freed while any are
            // pending.
            let status = unsafe {
                let (packet, mut request) =
                    (self.words.as_mut_ptr().byte_add(at).cast(), ffi::RSMPI_REQUEST_NULL);
                let (bytes, world) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_COMM_WORLD);
                let status = match expected {
                    None => ffi::MPI_Isend(packet, count, bytes, rank, tag, world, &mut request),
                    Some(_) => ffi::MPI_Irecv(packet, count, bytes, rank, tag, world, &mut request),
                };
                self.pending.push_back(request);
                status
            };
            succeeded(status, peer)?;
        }
        Ok(())
    }

    /// Lets MPI make progress, and returns the peer if it is still awaited.
    fn test(&mut self) -> Result<Option<usize>, Error> {
        while let Some(request) = self.pending.front_mut() {
            let mut is_done = 0;
            // SAFETY: `start` made the request, and it has not completed.
            let status = unsafe { ffi::MPI_Test(request, &mut is_done, ffi::RSMPI_STATUS_IGNORE) };
            succeeded(status, self.peer)?;
            if is_done == 0 {
                return Ok(Some(self.peer));
            }
            self.pending.pop_front();
            if let Some(expected) = self.expected.take() {
                // SAFETY: MPI is done with the first packet, which has this word.
                let sent = unsafe { self.words.as_ptr().read() } as usize;
                if sent != expected {
                    return Err(Error::Size { from: self.peer, sent, expected });
                }
            }
        }
        Ok(None)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if !self.pending.is_empty() {
            std::mem::forget(std::mem::take(&mut self.words));
        }
    }
}

fn succeeded(status: c_int, peer: usize) -> Result<(), Error> {
    if status == ffi::MPI_SUCCESS as c_int { Ok(()) } else { Err(Error::Gone { rank: peer }) }
}

/// Messages under a tag of their own.
pub struct MpiTransport {
    place: (usize, usize),
    tag: c_int,
    outgoing: Lane,
    incoming: Lane,
    abort_signal: Arc<AbortSignal>,
    /// After an error MPI may keep the lanes for good.
    health: Result<(), Error>,
}

// SAFETY: `join` has made sure that any thread may call MPI.
unsafe impl Send for MpiTransport {}

impl MpiTransport {
    fn pass(&mut self, send: Sent<'_>, mut expected: Option<Receive<'_>>) -> Result<(), Error> {
        let receive = expected.as_ref().map(|receive| (receive.from, receive.room.len()));
        for offset in (0..).step_by(PART) {
            let part = |len: usize| (offset < len.max(1)).then(|| PART.min(len - offset));
            let send = send.and_then(|(to, bytes)| Some((to, bytes, part(bytes.len())?)));
            let receive = receive.and_then(|(from, all)| Some((from, all, part(all)?)));
            if send.is_none() && receive.is_none() {
                break;
            }
            if let Some((from, all, len)) = receive {
                self.incoming.start(from, self.tag, len, Some(all))?;
            }
            if let Some((to, bytes, len)) = send {
                self.outgoing.body()[..len].copy_from_slice(&bytes[offset..][..len]);
                self.outgoing.words[0] = bytes.len() as u64;
                self.outgoing.start(to, self.tag, len, None)?;
            }
            self.wait()?;
            if let Some(((.., len), expected)) = receive.zip(expected.as_mut()) {
                expected.put(offset, &self.incoming.body()[..len]);
            }
        }
        Ok(())
    }

    /// MPI's own waits spin and are deaf to the abort signal. Nothing can wake this one, so it naps
    /// for a small share of the time that it has waited.
    fn wait(&mut self) -> Result<(), Error> {
        let mut awaited = || Ok([self.incoming.test()?, self.outgoing.test()?]);
        if let Some(outcome) = poll(|| {
            Some(awaited()).filter(|outcome| !matches!(outcome, Ok([Some(_), _] | [_, Some(_)])))
        }) {
            return outcome.map(drop);
        }
        let since = Instant::now();
        loop {
            match awaited()? {
                [None, None] => return Ok(()),
                peers => peers
                    .into_iter()
                    .flatten()
                    .try_for_each(|peer| self.abort_signal.check(peer, since))?,
            }
            thread::sleep((since.elapsed() / 16).clamp(NAPS.0, NAPS.1));
        }
    }
}

impl Transport for MpiTransport {
    fn is_aborted(&self) -> bool {
        self.abort_signal.failure().is_some()
    }

    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn send_receive(&mut self, send: Sent<'_>, receive: Option<Receive<'_>>) -> Result<(), Error> {
        self.health.clone()?;
        self.health = self.pass(send, receive);
        self.health.clone()
    }
}
