//! The route of a plan's uncompressed collectives. It follows the [`Topology`], so that each byte
//! crosses between two hosts once, and reduces each contribution where it arrives. One block of each
//! member's columns goes through all rounds before the next, while it is in the cache.

use hetr_graph::Reduction;
use hetr_graph::program::{Collective, CollectiveKind};

use super::block::{Block, Runs};
use super::topology::{Topology, rounds};
use super::{Communicator, Memory};
use crate::{Error, PIECE, Receive, Reducer, Sent, Transport, aligned};

impl<T: Transport> Communicator<T> {
    pub(super) fn by_hosts(
        &mut self,
        collective: &Collective,
        ranks: &[usize],
        input: &[u8],
        output: &mut [u8],
    ) -> Result<(), Error> {
        let Self { transport, stage, topologies, .. } = self;
        let (rooms, _) = aligned(stage, 4 * PIECE).as_chunks_mut::<PIECE>();
        let [packed, arrived, partial, spare] = rooms else { unreachable!("it has four pieces") };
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

    /// Combines all contributions to this member's block into `total`: first those of its host, and
    /// then one for each other host.
    fn reduce(&mut self, by: Reduction, input: &[u8], total: &mut [u8]) -> Result<(), Error> {
        let Self { collective, topology, offset, .. } = *self;
        let Topology { ranks, neighbours, local_rank, steps, piece, .. } = topology;
        let Self { transport, packed, arrived, partial, .. } = self;
        let reducer = Reducer::new(by, collective.dtype);
        let mut add =
            |send: Sent<'_>, from: Option<usize>, sum: &mut [u8], first: Option<&[u8]>| {
                let (from, room) = (from.filter(|_| !sum.is_empty()), &mut arrived[..sum.len()]);
                let add = &mut |theirs: &[u8]| reducer.apply(&[first, Some(theirs)], sum);
                transport.send_receive(send, from.and_then(|from| Receive::read(from, room, add)))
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
            // Where it can, the first addition reads this member's contribution in place.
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
        let [send, receive] = [send, receive]
            .map(|side| side.and_then(|(peer, owner)| Some((peer, self.block(owner)?))));
        let in_place = |side: &Option<(usize, Block)>| {
            side.as_ref().map_or(Some(0..0), |message| message.1.contiguous())
        };
        let peer = |side: &Option<(usize, Block)>| side.as_ref().map(|message| message.0);
        if let (Some(source), Some(target)) = (in_place(&send), in_place(&receive)) {
            let (sent, room) = whole.lend(source, target);
            let receive = peer(&receive).and_then(|from| Receive::fill(from, room));
            return self.transport.send_receive(peer(&send).zip(Some(sent)), receive);
        }
        let send = send.map(|(to, block)| (to, block.pack(whole, self.packed)));
        let Some((from, block)) = receive else { return self.transport.send_receive(send, None) };
        let room = &mut self.arrived[..block.len()];
        let unpack = &mut |bytes: &[u8]| block.unpack(bytes, whole);
        self.transport.send_receive(send, Receive::read(from, room, unpack))
    }
}
