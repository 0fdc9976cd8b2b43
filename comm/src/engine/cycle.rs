//! One cycle: exchanging the new calls, and then carrying out the most urgent tasks.

use std::collections::HashMap;

use hetr_graph::{Array, DType};
use serde::{Deserialize, Serialize};

use super::moves::Mover;
use super::table::{State, Submission, Table, Task};
use super::{Abort, Call, Done, Fault, Kind};
use crate::codec::Codec;
use crate::gather::all_gather_values;
use crate::{Error, Link, aligned};

/// What all ranks of a group must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    /// How many of the last ranks only sum.
    pub servers: usize,
    /// The most bytes that are summed or broadcast at once.
    pub partition: usize,
}

/// The memory of the call with this ticket, which its caller lends while it waits.
pub type Lent<'a> = Option<(u64, &'a mut [u8])>;

pub struct Core {
    pub table: Table,
    pub finished: Vec<(u64, Result<Done, Fault>)>,
    pub pushed: u64,
    /// Whether the group has ended because a worker left it.
    pub has_closed: bool,
    control: Link,
    mover: Mover,
    abort: Abort,
    partition: usize,
    /// The tensors of this rank's open calls.
    held: HashMap<u64, Array>,
    /// Small tensors end to end, or room for a rank that has no tensor of its own.
    fused: Vec<u64>,
}

impl Core {
    pub fn new(
        [mut control, data]: [Link; 2],
        layout: Layout,
        abort: Abort,
    ) -> Result<Self, String> {
        let all = all_gather_values(&mut control, &layout).map_err(|error| abort(&error))?;
        let Layout { servers, partition } = layout;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            let show = |layout: Layout| {
                format!("{} servers and partitions of {}", layout.servers, layout.partition)
            };
            return Err(format!(
                "rank 0 wants {}, and rank {rank} {}",
                show(all[0]),
                show(all[rank])
            ));
        } else if servers >= all.len() {
            return Err(format!("{servers} servers leave no worker among {} ranks", all.len()));
        }
        Ok(Self {
            table: Table::default(),
            finished: Vec::new(),
            pushed: 0,
            has_closed: false,
            control,
            mover: Mover::new(data, servers),
            abort,
            partition,
            held: HashMap::new(),
            fused: Vec::new(),
        })
    }

    /// Returns whether anything happened. After an error there are no more cycles.
    pub fn cycle(
        &mut self,
        submitted: Vec<(u64, Call, Option<Array>)>,
        state: State,
        lent: &mut Lent<'_>,
    ) -> Result<bool, String> {
        let mut own: Submission = (state, Vec::new());
        for (ticket, call, array) in submitted {
            self.held.extend(array.map(|array| (ticket, array)));
            own.1.push((ticket, call));
        }
        let mut submissions = match all_gather_values(&mut self.control, &own) {
            // That the others have gone first is no failure of the job.
            Err(error) if state == State::Leaving => return Err(error.to_string()),
            outcome => outcome.map_err(|error| (self.abort)(&error))?,
        };
        submissions.truncate(self.mover.workers);
        if let Some(rank) = submissions.iter().position(|(state, _)| *state == State::Leaving) {
            self.has_closed = true;
            return Err(format!("rank {rank} has left the group"));
        }
        let has_calls = submissions.iter().any(|(_, calls)| !calls.is_empty());
        for (rank, ticket, problem) in self.table.update(submissions) {
            if rank == self.mover.rank {
                self.held.remove(&ticket);
                self.finished.push((ticket, Err(Fault::Refused(problem))));
            }
        }

        let (has_work, mut moved) = (!self.table.ready.is_empty(), 0);
        while moved < self.partition
            && let Some(task) = self.table.ready.pop_front()
        {
            moved += self.advance(task, lent).map_err(|error| (self.abort)(&error))?;
        }
        self.pushed = self.mover.communicator.pushed;
        Ok(has_calls || has_work)
    }

    /// Carries out one partition of `task`, or all of it with others. Returns the bytes dealt with.
    fn advance(&mut self, mut task: Task, lent: &mut Lent<'_>) -> Result<usize, Error> {
        let (ticket, call) = (task.ticket_of(self.mover.rank), task.call());
        let (size, len) = (call.dtype.size(), call.elements());
        let part = task.done..len.min(task.done + (self.partition / size).max(1));
        let bytes = part.start * size..part.end * size;
        tracing::trace!(name = call.name, %call, ?part, "moving");
        match call.kind {
            Kind::PushPull { codec: Codec::None, .. } if part.len() == len => {
                let companions = self.companions(&task);
                if !companions.is_empty() {
                    return self.sum_fused([task].into_iter().chain(companions).collect(), lent);
                }
            }
            Kind::PushPull { .. } | Kind::Broadcast { .. } => {}
            _ => {
                if let Some((ticket, input)) = ticket.and_then(|own| self.held.remove_entry(&own)) {
                    self.finished.push((ticket, Ok(self.mover.rearrange(&task, input)?)));
                }
                return Ok(len * size);
            }
        }
        let memory = match ticket {
            Some(ticket) => &mut memory_of(&mut self.held, lent, ticket)[bytes.clone()],
            None => aligned(&mut self.fused, bytes.len()),
        };
        self.mover.in_place(&task, memory)?;
        task.done = part.end;
        if part.end < len {
            self.table.ready.push_front(task);
        } else {
            self.complete(&task);
        }
        Ok(bytes.len())
    }

    /// Takes the next tasks for as long as they fit into one partition with the small sum `first`.
    fn companions(&mut self, first: &Task) -> Vec<Task> {
        let (ready, mut bytes) = (&mut self.table.ready, first.call().bytes());
        let fits = |task: &&Task| {
            let (own, call) = (first.call(), task.call());
            bytes += call.bytes();
            bytes <= self.partition
                && (&call.kind, call.dtype, &task.members) == (&own.kind, own.dtype, &first.members)
        };
        let count = ready.iter().take_while(fits).count();
        ready.drain(..count).collect()
    }

    fn sum_fused(&mut self, tasks: Vec<Task>, lent: &mut Lent<'_>) -> Result<usize, Error> {
        let (rank, bytes) = (self.mover.rank, tasks.iter().map(|task| task.call().bytes()).sum());
        let fused = aligned(&mut self.fused, bytes);
        let mut each = |fused: &mut [u8], copy: fn(&mut [u8], &mut [u8])| {
            tasks.iter().flat_map(|task| task.ticket_of(rank)).fold(0, |start, ticket| {
                let own = memory_of(&mut self.held, lent, ticket);
                copy(&mut fused[start..][..own.len()], own);
                start + own.len()
            })
        };
        each(fused, |slot, own| slot.copy_from_slice(own));
        self.mover.in_place(&tasks[0], fused)?;
        each(fused, |slot, own| own.copy_from_slice(slot));
        tasks.iter().for_each(|task| self.complete(task));
        Ok(bytes)
    }

    fn complete(&mut self, task: &Task) {
        if let Some(ticket) = task.ticket_of(self.mover.rank) {
            let array =
                self.held.remove(&ticket).unwrap_or_else(|| Array::zeros(DType::U8, vec![0]));
            self.finished.push((ticket, Ok(Done { array, rows: Vec::new() })));
        }
    }
}

fn memory_of<'a>(
    held: &'a mut HashMap<u64, Array>,
    lent: &'a mut Lent<'_>,
    ticket: u64,
) -> &'a mut [u8] {
    match lent {
        Some((own, memory)) if *own == ticket => memory,
        _ => held.get_mut(&ticket).expect("an open call has a tensor").bytes_mut(),
    }
}
