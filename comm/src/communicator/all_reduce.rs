//! The all-reduce of plans and of `hetr::collective`.
//!
//! Each span of the tensor has an owner. The members send it their contributions, it reduces them,
//! and all get its total, so all have the same bits. With a codec both ways are encoded, each with
//! error feedback, and the owner too takes the total as it is decoded.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use hetr_graph::Reduction;
use hetr_graph::program::{Collective, Compression};
use hetr_graph::random::threefry;

use super::Communicator;
use super::block::Separate;
use super::spans::{Spans, divide, end_to_end, span_of};
use crate::codec::{Codec, Encoder, decode, decode_add};
use crate::{Error, Receive, Reducer, Transport, aligned};

/// Up to this size, a pair does better to swap whole tensors in one round than halves in two.
const MAX_SWAPPED: usize = 16 << 10;
/// The same for any group that works in place: the most that a member may have to send in all.
pub const MAX_DIRECT: usize = 32 << 10;

/// A reduction among some ranks.
#[derive(Clone, Copy)]
pub struct Reduce<'a> {
    /// Those that contribute, and get the result.
    pub members: &'a [usize],
    pub reducer: Reducer,
    /// Only for sums of f32.
    pub compression: Option<Compression>,
}

/// Who owns which part of a tensor.
#[derive(Clone, Copy)]
pub enum Owners<'a> {
    /// The members own the columns that a plan gives them. This one contributes these bytes.
    Planned(&'a Collective, &'a [u8]),
    /// These ranks, which are the members or servers, own even spans. The contribution is in the
    /// output, and the order of the members alone decides the bits.
    Even(&'a [usize]),
}

/// The error feedback of a communicator, by the tensor's key and the owner of the span. That of a
/// total has no owner.
#[derive(Default)]
pub(super) struct Encoders(HashMap<(u64, Option<usize>), Encoder>);

impl Encoders {
    fn get(&mut self, rank: usize, how: Compression, owner: Option<usize>) -> &mut Encoder {
        let seed = [rank as u64, owner.unwrap_or(usize::MAX) as u64];
        let fresh = || Encoder::new(how.codec, seed.into_iter().fold(how.key, threefry));
        let encoder = self.0.entry((how.key, owner)).or_insert_with(fresh);
        if encoder.codec() != how.codec {
            *encoder = fresh();
        }
        encoder
    }
}

impl<T: Transport> Communicator<T> {
    /// Leaves the total in the `output` of each member. For a server, `output` is only room.
    pub(crate) fn all_reduce(
        &mut self,
        how: Reduce<'_>,
        owners: Owners<'_>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let (Reduce { members, reducer, compression }, len) = (how, output.len());
        let spans = match (owners, compression) {
            // A sum of two has the same bits in either order.
            (Owners::Planned(_, input), None)
                if members.len() == 2
                    && reducer.reduction == Reduction::Sum
                    && (1..=MAX_SWAPPED).contains(&len) =>
            {
                let peer = members[usize::from(members[0] == self.rank())];
                let add = &mut |theirs: &[u8]| reducer.apply(&[Some(input), Some(theirs)], output);
                let room = aligned(&mut self.stage, len);
                return self
                    .transport
                    .send_receive(Some((peer, input)), Receive::read(peer, room, add));
            }
            (Owners::Planned(collective, input), None) => {
                return self.by_hosts(collective, members, input, output);
            }
            (Owners::Planned(collective, input), Some(_)) => {
                output.copy_from_slice(input);
                shards(collective, members)
            }
            // Every member owns it all, which saves the second round.
            (Owners::Even(owners), None)
                if owners.contains(&members[0]) && len * (members.len() - 1) <= MAX_DIRECT =>
            {
                let whole = Spans::from_iter(members.iter().map(|&rank| (rank, 0..len)));
                return self.reduce_scatter(how, &whole, output);
            }
            (Owners::Even(owners), _) => {
                divide(len / reducer.dtype.size(), reducer.dtype.size(), owners)
            }
        };
        self.reduce_scatter(how, &spans, output)?;
        let Some(Compression { codec, key }) = compression else {
            return self.all_gather(&spans, members, output);
        };
        let codec = codec.for_sum_of(members.len(), reducer.divisor);
        self.all_gather_encoded(Compression { codec, key }, &spans, members, output)
    }

    /// Leaves each owner with the total in its span of `memory`.
    pub(crate) fn reduce_scatter(
        &mut self,
        Reduce { members, reducer, compression }: Reduce<'_>,
        spans: &Spans,
        memory: &mut [u8],
    ) -> Result<(), Error> {
        let (rank, mut stage) = (self.rank(), std::mem::take(&mut self.stage));
        let (own, offered) =
            (span_of(spans, rank), if members.contains(&rank) { &spans[..] } else { &[] });
        let outgoing = offered.iter().filter(|(owner, _)| *owner != rank).cloned();
        if let Some(how) = compression {
            let incoming = members.iter().map(|&member| (member, own.clone()));
            let (slots, stage) = encoded_slots(how.codec, incoming.chain(outgoing), &mut stage);
            let (receives, sends) = slots.split_at(members.len());
            for (owner, span) in offered {
                let slot =
                    &mut stage[span_of(if *owner == rank { receives } else { sends }, *owner)];
                let encoder = self.encoders.get(rank, how, Some(*owner));
                encoder.encode_into(cast_slice(&memory[span.clone()]), slot);
            }
            self.exchange(stage, sends, receives)?;
            self.pushed += sends.iter().map(|(_, slot)| slot.len() as u64).sum::<u64>();
            let total = &mut memory[own];
            total.fill(0);
            for (from, slot) in receives {
                let added = decode_add(how.codec, &stage[slot.clone()], cast_slice_mut(total));
                added.map_err(|_| Error::Garbled { from: *from })?;
            }
            if reducer.divisor > 1 {
                reducer.apply(&[None], total);
            }
        } else {
            let len = |member| if member == rank { 0 } else { own.len() };
            let receives = end_to_end(members.iter().map(|&member| (member, len(member))));
            let stage = aligned(&mut stage, receives.last().map_or(0, |(_, slot)| slot.end));
            self.exchange_in(&mut Separate(memory, stage), offered, &receives)?;
            self.pushed += outgoing.map(|(_, span)| span.len() as u64).sum::<u64>();
            let inputs =
                receives.into_iter().map(|(from, slot)| (from != rank).then_some(&stage[slot]));
            reducer.apply(&Vec::from_iter(inputs), &mut memory[own]);
        }
        self.stage = stage;
        Ok(())
    }

    /// Gives `members` the span of `memory` that each owner has.
    pub(crate) fn all_gather(
        &mut self,
        spans: &Spans,
        members: &[usize],
        memory: &mut [u8],
    ) -> Result<(), Error> {
        let own = span_of(spans, self.rank());
        let sends = Spans::from_iter(members.iter().map(|&rank| (rank, own.clone())));
        let receives = if members.contains(&self.rank()) { &spans[..] } else { &[] };
        self.exchange(memory, &sends, receives)
    }

    fn all_gather_encoded(
        &mut self,
        how: Compression,
        spans: &Spans,
        members: &[usize],
        memory: &mut [u8],
    ) -> Result<(), Error> {
        let (rank, mut words) = (self.rank(), std::mem::take(&mut self.stage));
        let (slots, stage) = encoded_slots(how.codec, spans.iter().cloned(), &mut words);
        let own = cast_slice(&memory[span_of(spans, rank)]);
        self.encoders.get(rank, how, None).encode_into(own, &mut stage[span_of(&slots, rank)]);
        self.all_gather(&slots, members, stage)?;
        for ((from, slot), (_, span)) in
            slots.into_iter().zip(spans).filter(|_| members.contains(&rank))
        {
            let decoded =
                decode(how.codec, &stage[slot], cast_slice_mut(&mut memory[span.clone()]));
            decoded.map_err(|_| Error::Garbled { from })?;
        }
        self.stage = words;
        Ok(())
    }
}

/// The shard of each of `members`, laid end to end.
pub(super) fn shards(collective: &Collective, members: &[usize]) -> Spans {
    end_to_end(members.iter().enumerate().map(|(at, &rank)| (rank, collective.shard_bytes(at))))
}

/// Where the encodings of `spans` go in `stage`, and its bytes.
fn encoded_slots(
    codec: Codec,
    spans: impl Iterator<Item = (usize, Range<usize>)>,
    stage: &mut Vec<u64>,
) -> (Spans, &mut [u8]) {
    let slots = end_to_end(spans.map(|(rank, span)| (rank, codec.encoded_len(span.len() / 4))));
    let end = slots.last().map_or(0, |(_, slot)| slot.end);
    (slots, aligned(stage, end))
}
