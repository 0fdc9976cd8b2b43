//! The calls of all workers. Every rank feeds its copy the same submissions, so all decide alike.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};

use hetr_graph::DType;
use serde::{Deserialize, Serialize};

use super::{Call, Kind};

/// What a worker's caller is doing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum State {
    /// It may make more calls.
    Busy,
    /// It waits for this ticket.
    Waiting(u64),
    Joined,
    Leaving,
}

/// What a rank tells the others in a cycle: its new calls, with their tickets.
pub type Submission = (State, Vec<(u64, Call)>);

/// A call that all workers have made, but for those that have joined.
pub struct Task {
    pub members: Vec<usize>,
    /// The ticket and call of each member.
    pub calls: Vec<(u64, Call)>,
    /// The elements that have been dealt with.
    pub done: usize,
}

impl Task {
    pub fn call(&self) -> &Call {
        &self.calls[0].1
    }

    pub fn ticket_of(&self, rank: usize) -> Option<u64> {
        self.members.iter().position(|&member| member == rank).map(|at| self.calls[at].0)
    }
}

#[derive(Default)]
pub struct Table {
    /// By name and worker, the oldest first.
    unmatched: BTreeMap<String, Vec<VecDeque<(u64, Call)>>>,
    /// What the first push-pull of each name had.
    types: HashMap<String, (DType, Vec<usize>)>,
    joined: Vec<usize>,
    /// The most urgent first.
    pub ready: VecDeque<Task>,
    /// Set when all workers have joined.
    pub last_to_join: Option<usize>,
}

/// A worker, its ticket, and what is wrong with that call.
type Refusal = (usize, u64, String);

impl Table {
    /// Takes in the `submissions` of each worker, and returns the calls that cannot be carried out.
    pub fn update(&mut self, submissions: Vec<Submission>) -> Vec<Refusal> {
        let (workers, mut states) = (submissions.len(), Vec::new());
        for (rank, (state, calls)) in submissions.into_iter().enumerate() {
            states.push(state);
            if state == State::Joined && !self.joined.contains(&rank) {
                self.joined.push(rank);
            }
            for call in calls {
                let queues = self.unmatched.entry(call.1.name.clone());
                queues.or_insert_with(|| vec![VecDeque::new(); workers])[rank].push_back(call);
            }
        }
        let members = Vec::from_iter((0..workers).filter(|&rank| states[rank] != State::Joined));
        if members.is_empty() {
            self.last_to_join = std::mem::take(&mut self.joined).pop();
            return Vec::new();
        }

        let (mut matched, mut refusals) = (Vec::new(), Vec::new());
        self.unmatched.retain(|_, queues| {
            while members.iter().all(|&rank| !queues[rank].is_empty()) {
                let calls = members.iter().flat_map(|&rank| queues[rank].pop_front()).collect();
                matched.push(Task { members: members.clone(), calls, done: 0 });
            }
            queues.iter().any(|queue| !queue.is_empty())
        });
        for task in matched {
            match self.check(&task, workers) {
                Ok(()) => self.enqueue(task),
                Err(problem) => refusals.extend(
                    members
                        .iter()
                        .zip(task.calls)
                        .map(|(&rank, call)| (rank, call.0, problem.clone())),
                ),
            }
        }
        let is_stuck =
            self.ready.is_empty() && refusals.is_empty() && !states.contains(&State::Busy);
        if is_stuck { self.break_deadlock(&states) } else { refusals }
    }

    fn enqueue(&mut self, task: Task) {
        let order = |task: &Task| {
            (Reverse(task.calls.iter().map(|(_, call)| call.priority).max()), task.calls[0].0)
        };
        let own = order(&task);
        self.ready.insert(self.ready.partition_point(|queued| order(queued) <= own), task);
    }

    fn check(&mut self, task: &Task, workers: usize) -> Result<(), String> {
        let (first, members) = (task.call(), &task.members);
        for (rank, (_, call)) in members.iter().zip(&task.calls) {
            if !call.meets(first) {
                return Err(format!("rank {} calls {first}, but rank {rank} {call}", members[0]));
            }
            call.check(members, workers)
                .map_err(|problem| format!("rank {rank} calls {call}, but {problem}"))?;
        }
        if let Kind::PushPull { .. } = first.kind {
            let ty = (first.dtype, first.shape.clone());
            let known @ (dtype, shape) =
                &*self.types.entry(first.name.clone()).or_insert(ty.clone());
            if *known != ty {
                return Err(format!("the ranks call {first}, but it was {dtype}{shape:?} before"));
            }
        }
        Ok(())
    }

    /// Withdraws the calls that the workers wait for.
    fn break_deadlock(&mut self, states: &[State]) -> Vec<Refusal> {
        let (mut awaited, mut waits) = (Vec::new(), Vec::<(usize, String)>::new());
        for (rank, state) in states.iter().enumerate() {
            let &State::Waiting(ticket) = state else { continue };
            let withdrawn = self.unmatched.values_mut().find_map(|queues| {
                let at = queues[rank].iter().position(|(own, _)| *own == ticket)?;
                queues[rank].remove(at)
            });
            let wait = withdrawn.map(|(_, call)| format!("{:?}, a {call}", call.name));
            waits.extend(
                wait.filter(|awaited| waits.iter().all(|(_, seen)| seen != awaited))
                    .map(|awaited| (rank, awaited)),
            );
            awaited.push((rank, ticket));
        }
        let waits = waits.iter().map(|(rank, wait)| format!("rank {rank} for {wait}"));
        let problem =
            format!("the ranks wait for different things: {}", Vec::from_iter(waits).join("; "));
        awaited.into_iter().map(|(rank, ticket)| (rank, ticket, problem.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_call_of_higher_priority_overtakes_one_that_is_under_way() {
        let call = |ticket: u64, name: &str, priority: i32| {
            let (name, kind, shape) = (name.into(), Kind::AllGather, vec![1]);
            (ticket, Call { name, kind, dtype: DType::F32, shape, priority })
        };
        let mut table = Table::default();
        let mut tell = |calls: [Vec<_>; 2]| {
            assert!(table.update(calls.map(|new| (State::Busy, new)).into()).is_empty());
            String::from_iter(table.ready.iter().map(|task| &*task.call().name))
        };
        assert_eq!(tell([vec![call(0, "z", 0), call(1, "a", 0)], vec![call(0, "u", 5)]]), "");
        assert_eq!(tell([vec![], vec![call(1, "a", 0), call(2, "z", 0)]]), "za");
        assert_eq!(tell([vec![call(2, "u", 0), call(3, "l", -1)], vec![call(3, "l", -1)]]), "uzal");
    }
}
