//! Each kind of task, as exchanges of a [`Communicator`].
//!
//! Sums are in order of rank, so the bits do not depend on how tensors were fused or divided, which
//! timing decides.

use hetr_graph::program::Compression;
use hetr_graph::random::threefry;
use hetr_graph::{Array, DType, Reduction};

use super::table::Task;
use super::{Done, Kind};
use crate::codec::Codec;
use crate::communicator::all_reduce::{MAX_DIRECT, Owners, Reduce};
use crate::communicator::block::Separate;
use crate::communicator::spans::{Spans, divide, end_to_end, span_of};
use crate::{Communicator, Error, Link, Reducer};

pub struct Mover {
    pub rank: usize,
    pub workers: usize,

    /// The servers, or without any the workers.
    owners: Vec<usize>,
    pub communicator: Communicator<Link>,
}

impl Mover {
    pub fn new(link: Link, servers: usize) -> Self {
        let (rank, size) = link.place();
        let workers = size - servers;
        Self {
            rank,
            workers,

            owners: if servers > 0 { workers..size } else { 0..size }.collect(),
            communicator: Communicator::new(link),
        }
    }

    /// A push-pull or a broadcast of one partition. For a rank that is no member, `memory` is room.
    pub fn in_place(&mut self, task: &Task, memory: &mut [u8]) -> Result<(), Error> {
        match task.call().kind {
            _ if memory.is_empty() => Ok(()),
            Kind::PushPull { is_mean, codec } => {
                let key =
                    || task.call().name.bytes().map(u64::from).fold(task.done as u64, threefry);
                let compression = (codec != Codec::None).then(|| Compression { codec, key: key() });
                let how = Reduce { compression, ..summing(task, is_mean) };
                self.communicator.all_reduce(how, Owners::Even(&self.owners), memory)
            }
            Kind::Broadcast { root } => {
                let others =
                    Vec::from_iter(task.members.iter().copied().filter(|&rank| rank != root));
                if memory.len() * others.len() <= MAX_DIRECT {
                    let whole = vec![(root, 0..memory.len())];
                    return self.communicator.all_gather(&whole, &others, memory);
                }
                // The root sends each byte once, and the others pass them on.
                let spans = divide(memory.len(), 1, &others);
                let own = (root, span_of(&spans, self.rank));
                let sends = if self.rank == root { &spans[..] } else { &[] };
                self.communicator.exchange(memory, sends, &[own])?;
                self.communicator.all_gather(&spans, &others, memory)
            }
            _ => unreachable!("the other kinds change the shape"),
        }
    }

    /// A member's part in any other task.
    pub fn rearrange(&mut self, task: &Task, mut input: Array) -> Result<Done, Error> {
        let (members, row) = (&task.members[..], task.call().row_bytes());
        let with_rows = |input: &Array, rows: usize| {
            Array::zeros(input.dtype(), [&[rows], &input.shape()[1..]].concat())
        };
        let mut rows = vec![0; self.workers];
        let mut outgoing = Spans::new();
        for (&member, (_, call)) in members.iter().zip(&task.calls) {
            match &call.kind {
                Kind::AllGather => rows[member] = call.shape[0],
                Kind::AllToAll { rows: to } => {
                    rows[member] = to[self.rank];
                    if member == self.rank {
                        outgoing = end_to_end(to.iter().map(|count| count * row).enumerate());
                    }
                }
                _ => {}
            }
        }
        let incoming = end_to_end(rows.iter().map(|count| count * row).enumerate());
        let own = incoming[self.rank].1.clone();
        let array = match task.call().kind {
            Kind::AllGather => {
                let mut output = with_rows(&input, rows.iter().sum());
                output.bytes_mut()[own].copy_from_slice(input.bytes());
                self.communicator
                    .all_gather(&incoming, members, output.bytes_mut())
                    .map(|()| output)?
            }
            Kind::AllToAll { .. } => {
                let mut output = with_rows(&input, rows.iter().sum());
                output.bytes_mut()[own]
                    .copy_from_slice(&input.bytes()[span_of(&outgoing, self.rank)]);
                let mut memory = Separate(input.bytes(), output.bytes_mut());
                self.communicator.exchange_in(&mut memory, &outgoing, &incoming).map(|()| output)?
            }
            Kind::ReduceScatter { is_mean } => {
                let [in_rows, spans] = [1, row].map(|unit| divide(input.shape()[0], unit, members));
                self.communicator.reduce_scatter(
                    summing(task, is_mean),
                    &spans,
                    input.bytes_mut(),
                )?;
                let mut output = with_rows(&input, in_rows[self.rank].1.len());
                output.bytes_mut().copy_from_slice(&input.bytes()[spans[self.rank].1.clone()]);
                output
            }
            _ => input,
        };
        Ok(Done { array, rows })
    }
}

/// The sum or mean of `task`, in which no 16-bit float overflows on the way.
fn summing(task: &Task, is_mean: bool) -> Reduce<'_> {
    let (members, dtype) = (&task.members[..], task.call().dtype);
    let accumulator = if dtype == DType::BF16 { DType::F64 } else { dtype };
    let divisor = if is_mean { members.len() } else { 1 };
    let reducer = Reducer { reduction: Reduction::Sum, dtype, accumulator, divisor };
    Reduce { members, reducer, compression: None }
}
