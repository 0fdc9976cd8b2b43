//! Predicts when each step of a plan's programs starts and ends.
//!
//! A kernel takes the time of its arithmetic and of its memory traffic, added. A collective starts
//! when all members have come, and a message when its sender has. Where a program overlaps, its
//! transfers run in order in a lane of their own.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use hetr_graph::program::{Collective, CollectiveKind, Kernel, Sparse, Step};
use hetr_graph::{Device, Op};
use indexmap::IndexSet;

use super::bucket::{Bucket, Cost};
use super::caller::{self, Buckets};
use super::machine::Group;
use super::{Link, Machine};
use crate::{Part, Placed};

/// A plan for more devices is judged by a sample of them.
const MAX_SIMULATED: usize = 4;
/// The share of a device's rate that is reached outside matmuls.
const ELEMENTWISE_SHARE: f64 = 0.25;
/// The same for convolution, part of whose arithmetic Winograd's method saves, and for attention.
const CONVOLUTION_SHARE: f64 = 1.15;
const ATTENTION_SHARE: f64 = 0.85;
/// Sending or receiving a byte between hosts takes the cores as long as this much arithmetic.
const FLOPS_PER_BYTE: f64 = 130.0;

/// What a device's time goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A kernel.
    Compute,
    /// Messages travel.
    Transfer,
    /// Another device is late.
    Waiting,
}

/// A stretch of a device's time.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its step of the program.
    pub step: usize,
    /// What it goes to.
    pub activity: Activity,
    /// In seconds.
    pub time: Range<f64>,
    /// Whether it goes on beside the kernels.
    pub is_beside: bool,
}

/// One device's call.
#[derive(Clone, Debug, Default)]
pub struct Lane {
    /// What it does.
    pub spans: Vec<Span>,
    /// When its results are with the caller.
    pub end: f64,
}

impl Lane {
    /// How long `activity` holds up its kernels.
    pub fn time_of(&self, activity: Activity) -> f64 {
        let spans = self.spans.iter().filter(|span| span.activity == activity && !span.is_beside);
        spans.fold(0.0, |all, span| all + (span.time.end - span.time.start))
    }
}

/// One call.
#[derive(Clone, Debug)]
pub struct Prediction {
    /// All of it, in seconds.
    pub time: f64,
    /// The part of that in which it only waits for its inputs or its results.
    pub with_caller: f64,
    /// One for each part.
    pub lanes: Vec<Lane>,
}

/// The devices that stand for all: in each group the first, which has the largest shards, and the
/// first of each other speed.
pub fn representatives(placed: &Placed, machine: &Machine) -> Vec<Device> {
    let all = placed.devices();
    if all.len() <= MAX_SIMULATED {
        return all.into_iter().collect();
    }
    let (mut kinds, mut chosen) = (HashSet::new(), HashSet::new());
    let meshes: IndexSet<_> =
        placed.assignments.iter().map(|assignment| &assignment.placement.mesh).collect();
    for mesh in meshes {
        for device in &mesh.devices {
            let speed =
                machine.speeds.get(device).map(|speed| (speed.flops.log(1.1) as i32, speed.memory));
            chosen.extend(kinds.insert((&mesh.devices[0], speed)).then_some(device));
        }
    }
    all.into_iter().filter(|device| chosen.contains(device)).collect()
}

/// Who meet in a communication step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Party {
    /// A sender and its receiver.
    Pair(usize, usize),
    /// The simulated members of a collective, by their number in `groups`.
    Group(usize),
}

/// A party, and how often it has met before.
type Key = (Party, usize);

struct Runner<'a> {
    part: &'a Part,
    overlaps: bool,
    lane: Lane,
    /// The next step, and when it can start.
    at: usize,
    clock: f64,
    /// The communication steps that have started: the step, and when.
    started: Vec<(usize, f64)>,
    /// When each of them that has finished became ready, and when it ended.
    finished: Vec<(f64, f64)>,
    /// For the first unfinished communication step, once it is announced: its start, and whom it
    /// waits for.
    awaited: Option<(f64, Vec<Key>)>,
}

struct Simulation<'a> {
    machine: &'a Machine,
    /// Each host's network: as it is, at its peak, and with no time for bytes.
    shares: [Vec<Link>; 3],
    buckets: Buckets,
    /// The position of each simulated device.
    simulated: HashMap<&'a Device, usize>,
    groups: IndexSet<Vec<usize>>,
    /// How often each device has come to each of its parties.
    counts: HashMap<(usize, Party), usize>,
    /// How many have yet to come to each communication step, and when the last did.
    arrivals: HashMap<Key, (usize, f64)>,
}

/// `parts` may be those of the [`representatives`] alone; the others are then never late. `machine`
/// has just the plan's devices.
pub fn simulate(parts: &[Part], machine: &Machine) -> Prediction {
    let full = Buckets { devices: vec![[Bucket::FULL; 2]; parts.len()], caller: [Bucket::FULL; 2] };
    let (first, mut buckets) = call(parts, machine, full);
    let ways = machine.caller.iter().flat_map(|caller| caller.feeds.iter().chain(&caller.fetches));
    if machine.hosts.iter().map(|host| &host.network).chain(ways).all(|link| link.burst == 0.0) {
        return first;
    }
    // A call finds the links as the one before has left them.
    let all = buckets.devices.iter_mut().chain([&mut buckets.caller]).flatten();
    all.for_each(|bucket| *bucket = bucket.after(first.time));
    let (second, Buckets { devices, caller }) = call(parts, machine, buckets);
    let busy = devices.iter().chain([&caller]).flatten().map(|bucket| bucket.busy);
    Prediction { time: busy.fold(second.time, f64::max), ..second }
}

fn call<'a>(parts: &'a [Part], machine: &Machine, mut buckets: Buckets) -> (Prediction, Buckets) {
    let start = |(part, clock): (&'a Part, f64)| {
        let (lane, started, finished, awaited) = Default::default();
        let overlaps = part.program.overlaps();
        Runner { part, overlaps, lane, at: 0, clock, started, finished, awaited }
    };
    let fed = caller::feed(parts, machine, &mut buckets);
    let last_fed = fed.iter().copied().fold(0.0, f64::max);
    let mut runners: Vec<_> = parts.iter().zip(fed).map(start).collect();
    let simulated = parts.iter().map(|part| &part.device).zip(0..).collect();
    let (steady, counts, arrivals) = (machine.network_shares(), HashMap::new(), HashMap::new());
    let with = |bandwidth: fn(&Link) -> f64| {
        steady.iter().map(|link| Link::steady(link.latency, bandwidth(link))).collect()
    };
    let shares = [steady.clone(), with(|link| link.peak), with(|_| f64::INFINITY)];
    let groups = IndexSet::new();
    let mut simulation =
        Simulation { machine, shares, buckets, simulated, groups, counts, arrivals };
    while runners
        .iter_mut()
        .enumerate()
        .fold(false, |moved, (own, runner)| simulation.advance(own, runner) | moved)
    {}
    debug_assert!(runners.iter().all(|runner| runner.at == runner.part.program.steps.len()));
    let ends = Vec::from_iter(runners.iter().map(|runner| runner.clock));
    let last_end = ends.iter().copied().fold(0.0, f64::max);
    let ends = caller::fetch(parts, machine, &mut simulation.buckets, &ends);
    let lanes = Vec::from_iter(
        runners.into_iter().zip(ends).map(|(runner, end)| Lane { end, ..runner.lane }),
    );
    let time = lanes.iter().fold(0.0, |all, lane| lane.end.max(all));
    (Prediction { time, with_caller: last_fed + time - last_end, lanes }, simulation.buckets)
}

impl Simulation<'_> {
    /// Runs as far as the other devices allow, and returns whether it got anywhere.
    fn advance(&mut self, own: usize, runner: &mut Runner<'_>) -> bool {
        let (steps, speed) = (&runner.part.program.steps, self.machine.speeds[&runner.part.device]);
        let (before, overlaps) =
            ((runner.at, runner.finished.len(), runner.awaited.is_some()), runner.overlaps);
        loop {
            while self.finish_comm_step(own, runner) {}
            let Some(step) = steps.get(runner.at) else { break };
            let needed = match step {
                Step::Kernel(kernel) => {
                    let (work, start) = (step.summary(), runner.clock);
                    let op = if let Kernel::Call(call) = kernel { Some(&call.op) } else { None };
                    let share = match op {
                        Some(op) if op.is_matmul() => 1.0,
                        Some(Op::PagedAttention(_)) => ATTENTION_SHARE,
                        Some(Op::Convolution(_)) => CONVOLUTION_SHARE,
                        Some(op) if op.rules().multiplicands() > 0 => ATTENTION_SHARE,
                        _ => ELEMENTWISE_SHARE,
                    };
                    runner.clock += speed.overhead * kernel.launches() as f64
                        + work.flops as f64 / (share * speed.flops)
                        + work.bytes as f64 / speed.bandwidth;
                    runner.note(Activity::Compute, start..runner.clock, runner.at, false);
                    0
                }
                Step::Wait { pending } => runner.started.len() - pending,
                _ if runner.started.last().is_none_or(|started| started.0 != runner.at) => {
                    let start = runner.clock;
                    runner.started.push((runner.at, start));
                    let is_awaited = steps.get(runner.at + 1) == Some(&Step::Wait { pending: 0 });
                    if overlaps && step.is_transfer() && !is_awaited {
                        runner.clock += self.work(step, &runner.part.device);
                        runner.note(Activity::Transfer, start..runner.clock, runner.at, false);
                    }
                    continue;
                }
                _ if overlaps && step.is_transfer() => 0,
                _ => runner.started.len(),
            };
            if let Some(last) = needed.checked_sub(1) {
                let Some(&(ready, end)) = runner.finished.get(last) else { break };
                let (now, step) = (runner.clock, runner.started[last].0);
                runner.note(Activity::Waiting, now..ready, step, false);
                runner.note(Activity::Transfer, ready.max(now)..end, step, false);
                runner.clock = now.max(end);
            }
            runner.at += 1;
        }
        before != (runner.at, runner.finished.len(), runner.awaited.is_some())
    }

    /// Ends the first unfinished communication step, if all whom it waits for have come.
    fn finish_comm_step(&mut self, own: usize, runner: &mut Runner<'_>) -> bool {
        let Some(&(at, issued)) = runner.started.get(runner.finished.len()) else { return false };
        let (step, device) = (&runner.part.program.steps[at], &runner.part.device);
        let (start, awaited) = runner.awaited.get_or_insert_with(|| {
            let start = runner.finished.last().map_or(issued, |last| issued.max(last.1));
            (start, self.announce(own, step, start))
        });
        let last = |key| self.arrivals.get(key).filter(|(missing, _)| *missing == 0);
        let Some(ready) = awaited.iter().try_fold(*start, |all, key| Some(last(key)?.1.max(all)))
        else {
            return false;
        };
        let costs = self.costs(step, device);
        let times = [0, 1].map(|side| self.buckets.devices[own][side].spend(ready, costs[side]));
        let end = ready + times[0].max(times[1]);
        if runner.overlaps && step.is_transfer() {
            runner.note(Activity::Transfer, ready..end, at, true);
        }
        runner.awaited = None;
        runner.finished.push((ready, end));
        true
    }

    /// Tells the others that `own` has come to a communication step, and returns whose coming it
    /// waits for.
    fn announce(&mut self, own: usize, step: &Step, time: f64) -> Vec<Key> {
        let known = |device: &Device| self.simulated.get(device).copied();
        // Those whom it tells, each with how many must tell them, and those whom it waits for.
        let (told, awaited): (Vec<_>, Vec<_>) = match step {
            Step::Exchange { sends, receives, .. } => (
                sends
                    .iter()
                    .filter_map(|(to, _)| Some((Party::Pair(own, known(to)?), 1)))
                    .collect(),
                receives
                    .iter()
                    .filter_map(|(from, _)| Some(Party::Pair(known(from)?, own)))
                    .collect(),
            ),
            Step::Collective { collective: Collective { group, .. }, .. }
            | Step::Commit { group } => {
                let members = Vec::from_iter(group.iter().filter_map(known));
                let count = members.len();
                (vec![(Party::Group(self.groups.insert_full(members).0), count)], Vec::new())
            }
            _ => Default::default(),
        };
        let mut next = |party| {
            let count = self.counts.entry((own, party)).or_default();
            *count += 1;
            (party, *count)
        };
        let mut awaited = Vec::from_iter(awaited.into_iter().map(&mut next));
        for (party, expected) in told {
            let key = next(party);
            let (missing, last) = self.arrivals.entry(key).or_insert((expected, time));
            (*missing, *last) = (*missing - 1, time.max(*last));
            awaited.extend(matches!(party, Party::Group(_)).then_some(key));
        }
        awaited
    }

    /// The way to the other hosts that take part in a communication step.
    fn network(&self, step: &Step, own: &Device) -> Link {
        let peers = match step {
            Step::Exchange { sends, receives, .. } => {
                sends.iter().chain(receives).map(|(peer, _)| peer).collect()
            }
            Step::Collective { collective, .. } => collective.group.iter().collect(),
            _ => Vec::new(),
        };
        Group::of(peers.into_iter(), own, self.machine, &self.shares[0]).network
    }

    /// The time that a transfer takes from the kernels beside it, to copy and to encrypt.
    fn work(&self, step: &Step, own: &Device) -> f64 {
        if own.is_accelerator() {
            return 0.0;
        }
        let [out, into] = self.costs(step, own);
        let bytes = (out.wire + into.wire) * self.network(step, own).bandwidth;
        (bytes * FLOPS_PER_BYTE / self.machine.speeds[own].flops).min(out.at_peak.max(into.at_peak))
    }

    /// Of what a communication step sends, and of what it receives.
    fn costs(&self, step: &Step, own: &Device) -> [Cost; 2] {
        let [steady, at_peak, empty] =
            self.shares.each_ref().map(|shares| self.durations(step, own, shares));
        let burst = self.network(step, own).burst;
        [0, 1].map(|side| {
            let (steady, at_peak) = (steady[side], at_peak[side]);
            Cost { steady, at_peak, wire: steady - empty[side], burst }
        })
    }

    fn durations(&self, step: &Step, own: &Device, shares: &[Link]) -> [f64; 2] {
        let group = |members: &[Device]| Group::of(members.iter(), own, self.machine, shares);
        match step {
            Step::Exchange { sends, receives, sparse } => {
                let time = |(peer, bytes): &(Device, Range<usize>)| {
                    group(&[own.clone(), peer.clone()])
                        .direct(2.0 * Sparse::bytes_sent(*sparse, bytes.len()) as f64)
                };
                [sends, receives].map(|messages| messages.iter().map(time).sum())
            }
            Step::Collective { collective, .. } => {
                // The member with the largest shard sets the pace.
                let members = collective.group.len();
                let largest =
                    (0..members).map(|member| collective.shard_bytes(member)).max().unwrap_or(0);
                let (group, bytes) = (group(&collective.group), (largest * members) as f64);
                let is_twofold = matches!(collective.kind, CollectiveKind::AllReduce(_));
                [group.collective(bytes) * if is_twofold { 2.0 } else { 1.0 }; 2]
            }
            Step::Commit { group: members } => {
                let count = members.len() as f64;
                [group(members).direct(0.0) / (count - 1.0).max(1.0) * count.log2().ceil(); 2]
            }
            _ => [0.0; 2],
        }
    }
}

impl Runner<'_> {
    fn note(&mut self, activity: Activity, time: Range<f64>, step: usize, is_beside: bool) {
        self.lane.spans.extend((time.start < time.end).then_some(Span {
            step,
            activity,
            time,
            is_beside,
        }));
    }
}
