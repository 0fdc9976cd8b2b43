//! Exchanges and collectives over any transport.
//!
//! Everything goes in rounds. In round `s` each member sends to the one `s` places after it and
//! receives from the one `s` places before, so every send meets its receive even if nothing is
//! buffered, and contributions are always reduced in the same order.

pub(crate) mod all_reduce;
pub(crate) mod block;
mod by_hosts;
pub(crate) mod spans;
mod sparse;
#[cfg(test)]
pub mod tests;
mod topology;

use std::ops::Range;

use hetr_graph::program::{Collective, CollectiveKind};

use self::all_reduce::{Encoders, Owners, Reduce, shards};
pub use self::block::Memory;
use self::block::Runs;
use self::spans::span_of;
use self::topology::{Topology, rounds};
use crate::{Error, PIECE, Receive, Reducer, Transport, aligned};

/// One rank's end of a job.
pub struct Communicator<T> {
    transport: T,
    /// Room for messages, and for a tensor whose columns are laid end to end.
    stage: Vec<u64>,
    packed: Vec<u64>,
    /// The groups that it has been in.
    topologies: Vec<Topology>,
    encoders: Encoders,
    /// The bytes that `reduce_scatter` has sent.
    pub(crate) pushed: u64,
}

impl<T: Transport> Communicator<T> {
    /// Communicates over `transport`.
    pub fn new(transport: T) -> Self {
        let (packed, topologies, encoders, pushed) = Default::default();
        Self {
            transport,
            stage: vec![0; 4 * PIECE / size_of::<u64>()],
            packed,
            topologies,
            encoders,
            pushed,
        }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.transport.place().0
    }

    /// What it communicates over.
    pub fn transport(&self) -> &T {
        &self.transport
    }

    /// [`Self::exchange_in`] plain bytes.
    pub(crate) fn exchange(
        &mut self,
        mut memory: &mut [u8],
        sends: &[(usize, Range<usize>)],
        receives: &[(usize, Range<usize>)],
    ) -> Result<(), Error> {
        self.exchange_in(&mut memory, sends, receives)
    }

    /// Sends and receives ranges of `memory`, at most one to and one from each rank.
    pub fn exchange_in(
        &mut self,
        memory: &mut impl Memory,
        sends: &[(usize, Range<usize>)],
        receives: &[(usize, Range<usize>)],
    ) -> Result<(), Error> {
        let (rank, size) = self.transport.place();
        for (to, from) in rounds(rank, size) {
            let (sent, room) = memory.lend(span_of(sends, to), span_of(receives, from));
            self.round((to, from), sent, room)?;
        }
        Ok(())
    }

    /// Sends to one rank and receives from another, in pieces.
    fn round(
        &mut self,
        (to, from): (usize, usize),
        sent: &[u8],
        room: &mut [u8],
    ) -> Result<(), Error> {
        let (mut sent, mut room) = (sent.chunks(PIECE), room.chunks_mut(PIECE));
        for _ in 0..sent.len().max(room.len()) {
            let receive = room.next().and_then(|piece| Receive::fill(from, piece));
            self.transport.send_receive(sent.next().map(|piece| (to, piece)), receive)?;
        }
        Ok(())
    }

    /// Runs `collective` among `ranks`, from `input` to `output`.
    pub fn collective(
        &mut self,
        collective: &Collective,
        ranks: &[usize],
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let Collective { kind, dtype, compression, .. } = *collective;
        let how = |by| Reduce { members: ranks, reducer: Reducer::new(by, dtype), compression };
        match kind {
            CollectiveKind::AllReduce(by) => {
                self.all_reduce(how(by), Owners::Planned(collective, input), output)
            }
            CollectiveKind::ReduceScatter(by) if compression.is_some() => {
                let (spans, mut words) =
                    (shards(collective, ranks), std::mem::take(&mut self.packed));
                let packed = aligned(&mut words, input.len());
                for (member, (_, span)) in spans.iter().enumerate() {
                    if let Some(columns) = Runs::columns(collective, member).block(0, span.len()) {
                        columns.pack(input, &mut packed[span.clone()]);
                    }
                }
                self.reduce_scatter(how(by), &spans, packed)?;
                output.copy_from_slice(&packed[span_of(&spans, self.rank())]);
                self.packed = words;
                Ok(())
            }
            _ => self.by_hosts(collective, ranks, input, output),
        }
    }

    /// Whether `flag` is true on any of `ranks`. Each round doubles how far a flag has spread.
    pub fn any(&mut self, ranks: &[usize], mut flag: bool) -> Result<bool, Error> {
        let own = ranks.iter().position(|&rank| rank == self.rank());
        let (own, size) = (own.expect("a rank is in its own groups"), ranks.len());
        for shift in std::iter::successors(Some(1), |shift| Some(shift * 2))
            .take_while(|&shift| shift < size)
        {
            let (to, from, mut heard) =
                (ranks[(own + shift) % size], ranks[(own + size - shift) % size], [0]);
            self.transport
                .send_receive(Some((to, &[flag.into()])), Receive::fill(from, &mut heard))?;
            flag |= heard[0] != 0;
        }
        Ok(flag)
    }
}
