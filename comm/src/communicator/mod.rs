//! Exchanges and collectives over any transport.
//!
//! Everything goes in rounds. In round `s` each member sends to the one `s` places after it and
//! receives from the one `s` places before, so every send meets its receive even if nothing is
//! buffered, and terms are always combined in the same order. A collective takes one block of each
//! member's columns through all its rounds before the next, while that is in the cache.

mod block;
pub(crate) mod compressed;
#[cfg(test)]
pub mod tests;
mod topology;

use std::ops::Range;

use hetr_graph::Reduction;
use hetr_graph::program::{Collective, CollectiveKind};

pub use self::block::Memory;
use self::block::{Block, Runs};
use self::topology::{Topology, rounds};
use crate::combine::combine_from;
use crate::{Error, PIECE, Transport};

/// Up to this size, a pair does better to swap whole terms in one round than halves in two.
const MAX_SWAPPED: usize = 16 << 10;

/// One rank's end of a job.
pub struct Communicator<T> {
    transport: T,
    /// Room for four pieces, aligned for every dtype.
    scratch: Vec<u64>,
    /// The groups that it has been in.
    topologies: Vec<Topology>,
    encoders: compressed::Encoders,
}

impl<T: Transport> Communicator<T> {
    /// Communicates over `transport`.
    pub fn new(transport: T) -> Self {
        Self {
            transport,
            scratch: vec![0; 4 * PIECE / size_of::<u64>()],
            topologies: Vec::new(),
            encoders: Default::default(),
        }
    }

    /// This rank.
    pub fn rank(&self) -> usize {
        self.transport.place().0
    }

    /// Sends and receives ranges of `memory`, at most one to and one from each rank.
    pub fn exchange(
        &mut self,
        mut memory: &mut [u8],
        sends: &[(usize, Range<usize>)],
        receives: &[(usize, Range<usize>)],
    ) -> Result<(), Error> {
        self.exchange_in(&mut memory, sends, receives)
    }

    /// The same, in memory of any kind.
    pub fn exchange_in(
        &mut self,
        memory: &mut impl Memory,
        sends: &[(usize, Range<usize>)],
        receives: &[(usize, Range<usize>)],
    ) -> Result<(), Error> {
        let (rank, size) = self.transport.place();
        let find = |messages: &[(usize, Range<usize>)], peer| {
            messages.iter().find(|it| it.0 == peer).map(|it| it.1.clone()).unwrap_or_default()
        };
        for (to, from) in rounds(rank, size) {
            let (sent, room) = memory.lend(find(sends, to), find(receives, from));
            let (mut sent, mut room) = (sent.chunks(PIECE), room.chunks_mut(PIECE));
            for _ in 0..sent.len().max(room.len()) {
                let (send, receive) =
                    (sent.next().map(|it| (to, it)), room.next().map(|it| (from, it)));
                self.transport.send_receive(send, receive)?;
            }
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
        if let Some(how) = collective.compression {
            return self.compressed(collective, how, ranks, input, output);
        }
        let Self { transport, scratch, topologies, .. } = self;
        let (rooms, _) = bytemuck::cast_slice_mut::<_, u8>(scratch).as_chunks_mut::<PIECE>();
        let [packed, arrived, partial, spare] = rooms else { unreachable!("it has four pieces") };
        // A sum of two terms has the same bits in either order.
        if let (CollectiveKind::AllReduce(by @ Reduction::Sum), &[a, b], 1..=MAX_SWAPPED) =
            (collective.kind, ranks, input.len())
        {
            let peer = if a == transport.place().0 { b } else { a };
            let add =
                &mut |term: &[u8]| combine_from(by, collective.dtype, output, Some(input), term);
            return transport.send_read(
                Some((peer, input)),
                (peer, &mut arrived[..input.len()]),
                add,
            );
        }
        let known =
            topologies.iter().position(|topology| topology.ranks == ranks).unwrap_or_else(|| {
                topologies.push(Topology::new(ranks, transport));
                topologies.len() - 1
            });
        let topology = &topologies[known];
        let largest =
            (0..ranks.len()).map(|member| collective.shard_bytes(member)).fold(0, usize::max);
        let mut pass =
            Pass { transport, collective, topology, offset: 0, packed, arrived, partial };
        for offset in (0..largest).step_by(topology.piece) {
            pass.offset = offset;
            let own = pass.block(topology.own);
            let dense = own.as_ref().map_or(0..0, |own| own.dense.clone());
            match collective.kind {
                CollectiveKind::AllGather => {
                    own.iter().for_each(|own| own.unpack(&input[dense.clone()], output))
                }
                CollectiveKind::ReduceScatter(by) => {
                    pass.reduce(by, input, &mut output[dense])?;
                    continue;
                }
                CollectiveKind::AllReduce(by) => match own.as_ref().and_then(Block::contiguous) {
                    Some(range) => pass.reduce(by, input, &mut output[range])?,
                    None => {
                        pass.reduce(by, input, &mut spare[..dense.len()])?;
                        own.iter().for_each(|own| own.unpack(spare, output));
                    }
                },
            }
            pass.gather(output)?;
        }
        Ok(())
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
            self.transport.send_receive(Some((to, &[flag.into()])), Some((from, &mut heard)))?;
            flag |= heard[0] != 0;
        }
        Ok(flag)
    }
}

/// A collective's work on one block of each member's columns.
struct Pass<'a, T> {
    transport: &'a mut T,
    collective: &'a Collective,
    topology: &'a Topology,
    offset: usize,
    packed: &'a mut [u8],
    arrived: &'a mut [u8],
    /// What this host contributes to a member on another.
    partial: &'a mut [u8],
}

impl<T: Transport> Pass<'_, T> {
    fn block(&self, member: usize) -> Option<Block> {
        Runs::columns(self.collective, member).block(self.offset, self.topology.piece)
    }

    /// Combines everyone's terms of this member's block into `total`: first those of its host, and
    /// then one for each other host.
    fn reduce(&mut self, by: Reduction, input: &[u8], total: &mut [u8]) -> Result<(), Error> {
        let Self { collective, topology, offset, .. } = *self;
        let Topology { ranks, neighbours, local_rank, steps, piece, .. } = topology;
        let Self { transport, packed, arrived, partial, .. } = self;
        let mut add = |send: Option<(usize, &[u8])>,
                       from: Option<usize>,
                       sum: &mut [u8],
                       first: Option<&[u8]>| {
            match from.filter(|_| !sum.is_empty()) {
                Some(from) => {
                    transport.send_read(send, (from, &mut arrived[..sum.len()]), &mut |term| {
                        combine_from(by, collective.dtype, sum, first, term)
                    })
                }
                None => transport.send_receive(send, None),
            }
        };
        for (step, is_home) in steps.iter().zip((0..).map(|at| at == 0)) {
            let block = |local_rank: usize| {
                Runs::columns(collective, *step.owners.get(local_rank)?).block(offset, *piece)
            };
            let served = block(*local_rank);
            let sum = if is_home {
                &mut *total
            } else {
                &mut partial[..served.as_ref().map_or(0, Block::len)]
            };
            // Where it can, the first addition reads this member's term in place.
            let in_place =
                served.as_ref().and_then(Block::contiguous).filter(|_| neighbours.len() > 1);
            let mut first = in_place.map(|range| &input[range]);
            if let (Some(served), None) = (&served, first) {
                served.pack(input, sum);
            }
            for (to, from) in rounds(*local_rank, neighbours.len()) {
                let send = block(to).map(|block| (neighbours[to], block.read(input, packed)));
                add(send, Some(neighbours[from]), sum, first.take())?;
            }
            if !is_home {
                let send =
                    served.map(|block| (ranks[step.owners[*local_rank]], &partial[..block.len()]));
                add(send, step.leader, total, None)?;
            }
        }
        Ok(())
    }

    /// Spreads each member's block of `whole` to all.
    fn gather(&mut self, whole: &mut [u8]) -> Result<(), Error> {
        let Topology { ranks, own, neighbours, local_rank, steps, .. } = self.topology;
        for step in steps {
            let owner = |local_rank: usize| step.owners.get(local_rank).copied();
            let abroad = owner(*local_rank).filter(|owner| owner != own);
            self.swap(
                whole,
                step.leader.zip(Some(*own)),
                abroad.map(|owner| (ranks[owner], owner)),
            )?;
            for (to, from) in rounds(*local_rank, neighbours.len()) {
                let [send, receive] = [(to, *local_rank), (from, from)]
                    .map(|(peer, of)| Some((neighbours[peer], owner(of)?)));
                self.swap(whole, send, receive)?;
            }
        }
        Ok(())
    }

    /// Sends one block of `whole` while receiving another. Each is given as a rank and its owner.
    fn swap(
        &mut self,
        mut whole: &mut [u8],
        send: Option<(usize, usize)>,
        receive: Option<(usize, usize)>,
    ) -> Result<(), Error> {
        let [send, receive] =
            [send, receive].map(|it| it.and_then(|(peer, owner)| Some((peer, self.block(owner)?))));
        let in_place = |side: &Option<(usize, Block)>| {
            side.as_ref().map_or(Some(0..0), |it| it.1.contiguous())
        };
        let peer = |side: &Option<(usize, Block)>| side.as_ref().map(|it| it.0);
        if let (Some(source), Some(target)) = (in_place(&send), in_place(&receive)) {
            let (sent, room) = whole.lend(source, target);
            return self
                .transport
                .send_receive(peer(&send).zip(Some(sent)), peer(&receive).zip(Some(room)));
        }
        let send = send.map(|(to, block)| (to, block.pack(whole, self.packed)));
        let Some((from, block)) = receive else { return self.transport.send_receive(send, None) };
        let room = &mut self.arrived[..block.len()];
        self.transport.send_read(send, (from, room), &mut |bytes| block.unpack(bytes, whole))
    }
}
