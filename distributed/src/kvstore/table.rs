//! All that one server holds, and what each op does to it. There is no I/O here, and no waiting.

use std::collections::BTreeMap;
use std::sync::Arc;

use hetr_graph::Array;

use super::Key;
use super::Outcome;
use super::contribution::Contribution;
use super::key::KeyExt;
use super::part::{Action, Part, Updaters, check_fit, whole};
use super::protocol::{Answer, Op, Push, Restore, Rows, Welcome, WorkerState};
use super::tensor_type::TensorType;

/// How many rounds of a key may wait for their last worker, which bounds their memory.
const MAX_ROUNDS: u64 = 16;

pub enum Progress {
    Done(Answer),
    /// The op must be tried again when one of these ranks has done something.
    Awaits(Vec<usize>),
}

#[derive(Default)]
pub struct Worker {
    pub state: WorkerState,
    /// The keys that it has declared and others have not, or why they could not agree.
    declared: BTreeMap<Key, Result<TensorType, String>>,
    /// To the last two gatherings, since it may be one ahead of another worker.
    offers: BTreeMap<u64, Arc<Array>>,
}

#[derive(Default)]
pub struct Table {
    pub is_async: bool,
    pub workers: Vec<Worker>,
    /// The whole keys that all workers have declared.
    pub types: BTreeMap<Key, TensorType>,
    pub parts: BTreeMap<Key, Part>,
    pub updaters: Updaters,
    /// Counts what a snapshot would want.
    pub changes: u64,
}

impl Op {
    /// As in "rank 1 waits in ...".
    pub fn describe(&self) -> String {
        match self {
            Self::Agree(key) | Self::Count(key) => format!("the init of key {key}"),
            Self::Push(key, push) => format!("push {} of key {key}", push.number),
            Self::Pull { key, pushes, .. } => format!("the pull of key {key} after push {pushes}"),
            Self::Barrier(number) => format!("barrier {number}"),
            Self::Finish => "finish".into(),
            _ => "a step of its trainer".into(),
        }
    }
}

impl Table {
    /// Makes room for a new job, which goes on from the values that are there.
    pub fn begin(&mut self, workers: usize, is_async: bool) {
        (self.is_async, self.workers) =
            (is_async, (0..workers).map(|_| Worker::default()).collect());
        for part in self.parts.values_mut() {
            // Workers that keep no step with each other go on from their own counts.
            if is_async && part.pushes.len() == workers && part.rounds.is_empty() {
                continue;
            }
            let most = part.pushes.iter().max().copied().unwrap_or(0);
            let applied = part.rounds.keys().next().map_or(most, |first| first - 1);
            (part.pushes, part.rounds) = (vec![applied; workers], BTreeMap::new());
        }
    }

    pub fn welcome(&self) -> Welcome {
        let worker_states = || self.workers.iter().map(|worker| &worker.state);
        let barriers =
            worker_states().filter(|state| !state.has_finished).map(|state| state.barriers).min();
        let revision =
            worker_states().filter_map(|state| Some(state.rule.as_ref()?.revision)).max();
        Welcome { barriers: barriers.unwrap_or(0), revision: revision.unwrap_or(0) }
    }

    /// Nothing moves back when a worker that has rejoined repeats itself.
    pub fn set_worker_state(&mut self, rank: usize, new: &WorkerState) {
        let old = &mut self.workers[rank].state;
        let revision = |state: &WorkerState| state.rule.as_ref().map(|rule| rule.revision);
        if revision(new) >= revision(old) {
            old.rule = new.rule.clone();
        }
        old.barriers = old.barriers.max(new.barriers);
        if new.has_finished && !std::mem::replace(&mut old.has_finished, true) {
            self.changes += 1;
            Vec::from_iter(self.parts.keys().cloned())
                .iter()
                .for_each(|key| self.apply_rounds(key));
        }
    }

    /// `body` is taken only when the op is done.
    pub fn apply(
        &mut self,
        rank: usize,
        op: &Op,
        body: &mut Option<Arc<Array>>,
    ) -> Outcome<Progress> {
        let mut answer = Answer::number(0);
        let mut awaited = Vec::new();
        let missing = |key: &Key| key.error("came without its tensor");
        match op {
            Op::SetWorkerState(worker_state) => self.set_worker_state(rank, worker_state),
            Op::Declare(key, ty) => self.declare(rank, key, ty)?,
            Op::Agree(key) => match self.workers[rank].declared.get(key) {
                Some(Err(dispute)) => return Err(key.error(dispute)),
                Some(Ok(_)) => awaited = self.undeclared(key),
                None => {}
            },
            Op::Create(key, ty, rows) if !self.parts.contains_key(key) => {
                let values = Arc::unwrap_or_clone(body.take().ok_or_else(|| missing(key))?);
                let value = check_fit(ty, rows.as_deref(), &values)
                    .and_then(|()| whole(ty, rows.as_deref(), values));
                let value = Arc::new(value.map_err(|problem| key.error(problem))?);
                self.parts.insert(key.clone(), Part::new(value, self.workers.len()));
                self.changes += 1;
            }
            Op::Count(key) => match self.parts.get(key) {
                Some(part) => answer.number = part.pushes[rank],
                None => awaited.push(0),
            },
            Op::Push(key, push) => {
                awaited = self.behind(key, push.number.saturating_sub(MAX_ROUNDS), rank)?;
                if self.is_async || awaited.is_empty() {
                    awaited.clear();
                    self.push(rank, key, push, body.take().ok_or_else(|| missing(key))?)?;
                }
            }
            Op::Pull { key, pushes, floor, rows } => {
                return self.pull(rank, key, [*pushes, *floor], rows);
            }
            Op::States(key, value_as) => {
                let part = self.part(key)?;
                answer.arrays.extend(part.states.clone());
                answer.arrays.extend(value_as.clone().map(|name| (name, part.value.clone())));
                answer.number = self.applied(key).unwrap_or(0);
            }
            Op::Restore(key, restore) => {
                let body = body.take().ok_or_else(|| missing(key))?;
                self.restore(rank, key, restore, body.bytes())?;
            }
            Op::SetState(key, name) => {
                let states = &mut self.part(key)?.states;
                match name.clone().zip(body.take()) {
                    Some((name, state)) => _ = states.insert(name, state),
                    None => states.clear(),
                }
                self.changes += 1;
            }
            Op::Barrier(number) => {
                awaited = self.active(|_, worker| worker.state.barriers < *number)
            }
            Op::Offer(number) => {
                let offers = &mut self.workers[rank].offers;
                offers.retain(|earlier, _| earlier.saturating_add(1) >= *number);
                offers.extend(body.take().map(|offer| (*number, offer)));
            }
            Op::Gather(number) => {
                awaited = self.active(|_, worker| !worker.offers.contains_key(number));
                let offers =
                    self.workers.iter().filter_map(|worker| worker.offers.get(number).cloned());
                answer.arrays.extend(offers.map(|offer| (String::new(), offer)));
            }
            Op::Finish => awaited = self.active(|_, _| true),
            Op::Create(..) | Op::Leave => {}
        }
        Ok(if awaited.is_empty() { Progress::Done(answer) } else { Progress::Awaits(awaited) })
    }

    /// The ranks that have not finished, and of which `holds` is true.
    pub fn active(&self, holds: impl Fn(usize, &Worker) -> bool) -> Vec<usize> {
        let workers = self.workers.iter().enumerate();
        let found =
            workers.filter(|&(rank, worker)| !worker.state.has_finished && holds(rank, worker));
        found.map(|(rank, _)| rank).collect()
    }

    fn part(&mut self, key: &Key) -> Outcome<&mut Part> {
        let lost = || key.error("is not on its server, which has started again without it");
        let part = self.parts.get_mut(key).ok_or_else(lost)?;
        match &part.damage {
            Some(cause) => Err(key.error(format!("could not be updated: {cause}"))),
            None => Ok(part),
        }
    }

    fn undeclared(&self, key: &Key) -> Vec<usize> {
        self.active(|_, worker| !matches!(worker.declared.get(key), Some(Ok(_))))
    }

    fn declare(&mut self, rank: usize, key: &Key, ty: &TensorType) -> Outcome<()> {
        match self.types.get(key) {
            Some(known) if known != ty => {
                return Err(key.error(format!("is {known}, and rank {rank} makes it {ty}")));
            }
            Some(_) => return Ok(()),
            None => self.workers[rank].declared.insert(key.clone(), Ok(ty.clone())),
        };
        if !self.undeclared(key).is_empty() {
            return Ok(());
        }
        let declared = self.workers.iter_mut().enumerate();
        let declared =
            declared.filter_map(|(rank, worker)| Some((rank, worker.declared.remove(key)?.ok()?)));
        let declared = Vec::from_iter(declared);
        let (first, expected) = &declared[0];
        if let Some((other, given)) = declared.iter().find(|(_, given)| given != expected) {
            let dispute = format!("is {expected} on rank {first}, but {given} on rank {other}");
            for (rank, _) in &declared {
                self.workers[*rank].declared.insert(key.clone(), Err(dispute.clone()));
            }
        } else {
            self.types.insert(key.clone(), ty.clone());
            self.changes += 1;
        }
        Ok(())
    }

    /// The others that have yet to make `floor` pushes of `key`.
    fn behind(&mut self, key: &Key, floor: u64, own: usize) -> Outcome<Vec<usize>> {
        self.part(key)?;
        let pushes = &self.parts[key].pushes;
        Ok(self.active(|rank, _| rank != own && pushes[rank] < floor))
    }

    /// Refuses to go on without some of the `pushes` that `rank` has made, as a server would that
    /// has started again without its log.
    pub fn check_count(&self, rank: usize, key: &Key, pushes: u64) -> Outcome<()> {
        match self.parts.get(key).map_or(0, |part| part.pushes[rank]) {
            held if held < pushes => Err(key.error(format!(
                "has lost acknowledged pushes: rank {rank} has made {pushes}, and the server has \
                 started again with {held}"
            ))),
            _ => Ok(()),
        }
    }

    /// How many pushes of `key` all have made, unless all have finished.
    fn applied(&self, key: &Key) -> Option<u64> {
        let pushes = &self.parts[key].pushes;
        self.active(|_, _| true).into_iter().map(|rank| pushes[rank]).min()
    }

    /// Goes on from a worker's checkpoint, if that is newer than the part. Asynchronous workers'
    /// counts cannot be compared, so there it replaces only a first value.
    fn restore(&mut self, rank: usize, key: &Key, restore: &Restore, bytes: &[u8]) -> Outcome<()> {
        let (is_async, &Restore { pushes, ref states }) = (self.is_async, restore);
        self.part(key)?;
        let is_behind = self.applied(key).is_some_and(|applied| applied < pushes);
        let part = self.part(key)?;
        if if is_async { part.is_new } else { is_behind } {
            part.replace(states.as_deref(), bytes).map_err(|problem| key.error(problem))?;
            part.rounds.retain(|&number, _| number > pushes);
        }
        for (other, count) in part.pushes.iter_mut().enumerate() {
            if other == rank || !is_async {
                *count = pushes.max(*count);
            }
        }
        self.changes += 1;
        Ok(())
    }

    /// The optimizer that prevails among the workers of which `counts` is true.
    fn action(&self, counts: impl Fn(usize, &WorkerState) -> bool) -> Action {
        let worker_states = self.workers.iter().map(|worker| &worker.state).enumerate().rev();
        let rules = worker_states
            .filter(|&(rank, state)| counts(rank, state))
            .flat_map(|(_, state)| &state.rule);
        rules.max_by_key(|rule| rule.revision).cloned().map_or(Action::Default, Action::Optimize)
    }

    fn push(&mut self, rank: usize, key: &Key, push: &Push, values: Arc<Array>) -> Outcome<()> {
        // It was sent again after a broken connection, or by a worker that has started again.
        if push.number <= self.part(key)?.pushes[rank] {
            return Ok(());
        } else if self.workers[rank].state.has_finished {
            return Err(key.error(format!("cannot be pushed: rank {rank} has finished")));
        }
        self.check_count(rank, key, push.number - 1)?;
        // A round keeps each worker's optimizer as it was at the push, so that timing cannot matter.
        let action = match push.replaces {
            true => Action::Replace,
            false => self.action(|other, _| self.is_async || other == rank),
        };
        let contribution = Contribution { rows: push.rows.clone(), values, weight: push.weight };
        let part = self.parts.get_mut(key).expect("it was found above");
        part.check(&contribution, &action, &self.updaters).map_err(|problem| key.error(problem))?;
        if self.is_async {
            if matches!(action, Action::Default) && self.updaters.updater.is_none() {
                return Err(
                    key.error("cannot be pushed asynchronously without an optimizer or updater")
                );
            }
            part.update(key, vec![contribution], &action, &mut self.updaters);
        } else {
            let round = part.rounds.entry(push.number).or_default();
            let differs = |(_, (theirs, _)): &(_, &(Contribution, _))| {
                theirs.weight.is_some() != push.weight.is_some()
            };
            if let Some((other, _)) = round.iter().find(differs) {
                return Err(
                    key.error(format!("gets a sum and a mean from ranks {other} and {rank}"))
                );
            }
            round.insert(rank, (contribution, action));
        }
        part.pushes[rank] = push.number;
        self.changes += 1;
        self.apply_rounds(key);
        self.part(key).map(drop)
    }

    /// Applies the rounds that no one will add to. Each is summed in the order of its ranks.
    fn apply_rounds(&mut self, key: &Key) {
        let complete = self.applied(key);
        while let Some(round) = self.parts.get_mut(key).and_then(|part| {
            let first = part.rounds.first_entry()?;
            complete.is_none_or(|last| *first.key() <= last).then(|| first.remove())
        }) {
            let of_finished =
                self.action(|rank, state| state.has_finished && !round.contains_key(&rank));
            let (contributions, actions): (_, Vec<_>) = round.into_values().unzip();
            let actions = actions.into_iter().chain([of_finished]).rev();
            let action = actions.max_by_key(Action::precedence).expect("there is one");
            let part = self.parts.get_mut(key).expect("it has a round");
            part.update(key, contributions, &action, &mut self.updaters);
        }
    }

    fn pull(
        &mut self,
        rank: usize,
        key: &Key,
        [pushes, floor]: [u64; 2],
        rows: &Rows,
    ) -> Outcome<Progress> {
        self.check_count(rank, key, pushes)?;
        match self.behind(key, floor, rank)? {
            awaited if !awaited.is_empty() => Ok(Progress::Awaits(awaited)),
            _ => {
                self.part(key)?.read(rows).map(Progress::Done).map_err(|problem| key.error(problem))
            }
        }
    }
}
