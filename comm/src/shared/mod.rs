//! The transport between processes of one host, through shared memory.

mod ring;
mod segment;

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::Instant;

use self::ring::{Ring, Shape};
use crate::gather::all_gather_values;
use crate::{AbortSignal, Error, Receive, Sent, Transport, poll};

struct Neighbour {
    outgoing: Ring,
    incoming: Ring,
}

/// One rank's way to those that it shares memory with.
pub struct Shared {
    /// By rank.
    neighbours: Vec<Option<Neighbour>>,
    slot: usize,
    abort_signal: Arc<AbortSignal>,
    rank: usize,
}

impl Shared {
    /// Shares memory with the ranks of the same host in `hosts`, as far as all are `willing` and
    /// able. All ranks of `transport` call it together.
    pub fn negotiate(
        transport: &mut impl Transport,
        hosts: &[usize],
        willing: bool,
        abort_signal: Arc<AbortSignal>,
    ) -> Result<Self, Error> {
        let (rank, size) = transport.place();
        let here = Vec::from_iter((0..size).filter(|&peer| hosts[peer] == hosts[rank]));
        let shape = Shape::new(here.len() - 1);
        let note = |error: &std::io::Error| tracing::info!(%error, "memory cannot be shared");
        let created = (willing && here.len() > 1).then(|| segment::create(shape.bytes()));
        let (_open_until_all_have_mapped, address) =
            created.and_then(|segment| segment.inspect_err(note).ok()).unzip();
        let addresses = all_gather_values(transport, &address)?;
        let map = |&peer: &usize| {
            let segment =
                addresses[peer].as_ref().filter(|_| address.is_some())?.map(shape.bytes());
            Some((peer, Arc::new(segment.inspect_err(note).ok()?)))
        };
        let segments: Vec<_> = here.iter().filter_map(map).collect();
        // Ranks pair up if they reach the same set, so the neighbour of a neighbour is one too.
        let reached =
            all_gather_values(transport, &Vec::from_iter(segments.iter().map(|mapped| mapped.0)))?;
        let mut neighbours = Vec::from_iter((0..size).map(|_| None));
        if let Some((_, own)) = segments.iter().find(|mapped| mapped.0 == rank) {
            let ring = |sender, owner| {
                here.iter().filter(|&&other| other < sender && other != owner).count()
            };
            for (peer, segment) in segments
                .iter()
                .filter(|mapped| mapped.0 != rank && reached[mapped.0] == reached[rank])
            {
                neighbours[*peer] = Some(Neighbour {
                    outgoing: Ring::new(segment.clone(), shape, ring(rank, *peer)),
                    incoming: Ring::new(own.clone(), shape, ring(*peer, rank)),
                });
            }
        }
        Ok(Self { neighbours, slot: shape.slot, abort_signal, rank })
    }

    pub fn reaches(&self, rank: usize) -> bool {
        self.neighbours[rank].is_some()
    }

    fn neighbour(&mut self, rank: usize) -> &mut Neighbour {
        self.neighbours[rank].as_mut().expect("only neighbours are asked for")
    }

    /// Polls, and then sleeps, until `advance` gets somewhere.
    fn wait(
        &mut self,
        peer: usize,
        mut advance: impl FnMut(&mut Self) -> Option<Result<(), Error>>,
    ) -> Result<(), Error> {
        if let Some(outcome) = poll(|| advance(self)) {
            return outcome;
        }
        let since = Instant::now();
        loop {
            // With the fence in `wake`, either this sees the change, or the peer sees the sleeper.
            self.neighbour(peer).incoming.waker().store(1, Ordering::Relaxed);
            fence(Ordering::SeqCst);
            let outcome =
                advance(self).or_else(|| self.abort_signal.check(peer, since).err().map(Err));
            let waker = self.neighbour(peer).incoming.waker();
            if let Some(outcome) = outcome {
                waker.store(0, Ordering::Relaxed);
                return outcome;
            }
            hetr_system::sleep(waker, AbortSignal::PERIOD);
        }
    }
}

impl Neighbour {
    fn wake(&self) {
        fence(Ordering::SeqCst);
        let waker = self.outgoing.waker();
        if waker.load(Ordering::Relaxed) == 1 && waker.swap(0, Ordering::Relaxed) == 1 {
            hetr_system::wake(waker);
        }
    }
}

impl Transport for Shared {
    fn is_aborted(&self) -> bool {
        self.abort_signal.failure().is_some()
    }

    fn place(&self) -> (usize, usize) {
        (self.rank, self.neighbours.len())
    }

    fn piece(&self, _rank: usize) -> usize {
        self.slot
    }

    fn send_receive(
        &mut self,
        mut send: Sent<'_>,
        mut receive: Option<Receive<'_>>,
    ) -> Result<(), Error> {
        let (mut sent, mut received) = (0, 0);
        while let Some(awaited) = receive.as_ref().map(|open| open.from).or(send.map(|(to, _)| to))
        {
            self.wait(awaited, |this| {
                let mut moved = None;
                if let Some((to, bytes)) = send
                    && let Some(count) =
                        this.neighbour(to).outgoing.write(bytes.len(), &bytes[sent..])
                {
                    sent += count;
                    (send, moved) = (send.filter(|_| sent < bytes.len()), Some(Ok(())));
                    this.neighbour(to).wake();
                }
                let Some(open) = &mut receive else { return moved };
                let neighbour = this.neighbour(open.from);
                let taken = neighbour.incoming.read(received, |len, part| {
                    open.check(len).map(|()| open.put(received, part))?;
                    received += part.len();
                    Ok(())
                });
                let Some(taken) = taken else { return moved };
                neighbour.wake();
                receive.take_if(|open| received == open.room.len());
                Some(taken)
            })?;
        }
        Ok(())
    }
}
