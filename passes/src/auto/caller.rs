//! The time of a call's inputs and results, on their way from and to the caller.

use std::ops::Range;

use super::bucket::{Bucket, Cost};
use super::{Caller, Machine};
use crate::Part;

/// The links that one call uses.
#[derive(Clone)]
pub struct Buckets {
    /// Out of and into each part's device.
    pub devices: Vec<[Bucket; 2]>,
    /// The same for a caller that has no device beside it.
    pub caller: [Bucket; 2],
}

fn bytes(buffers: &[Range<usize>]) -> f64 {
    buffers.iter().map(Range::len).sum::<usize>() as f64
}

impl Buckets {
    /// The caller's, in one direction.
    fn of_caller(&mut self, parts: &[Part], machine: &Machine, side: usize) -> &mut Bucket {
        let host = machine.caller.as_ref().and_then(|caller| caller.host);
        match parts.iter().position(|part| Some(machine.speeds[&part.device].host) == host) {
            Some(beside) => &mut self.devices[beside][side],
            None => &mut self.caller[side],
        }
    }
}

/// The hosts of the devices that `parts` only stand for, and the mean of `buffers` over the parts.
fn unsampled<'a>(
    parts: &'a [Part],
    machine: &'a Machine,
    buffers: fn(&Part) -> &[Range<usize>],
) -> (impl Iterator<Item = usize> + 'a, f64) {
    let others = machine
        .speeds
        .iter()
        .filter(|(device, _)| parts.iter().all(|part| part.device != **device));
    let total: f64 = parts.iter().map(|part| bytes(buffers(part))).sum();
    (others.map(|(_, speed)| speed.host), total / parts.len() as f64)
}

/// When each part has its inputs.
pub fn feed(parts: &[Part], machine: &Machine, buckets: &mut Buckets) -> Vec<f64> {
    let mut clock = 0.0;
    let mut send = |caller: &Caller, host: usize, bytes: f64| {
        let (link, start) = (caller.feeds[host], if machine.are_ranks { 0.0 } else { clock });
        let cost = Cost::of(link, bytes);
        clock = match machine.are_ranks || caller.host == Some(host) {
            true => start + cost.steady,
            false => start + buckets.of_caller(parts, machine, 0).spend(start, cost),
        };
        clock + link.latency
    };
    let (others, each) = unsampled(parts, machine, |part| &part.program.inputs);
    // A part that stands for others is as late as they are.
    if let Some(caller) = &machine.caller {
        others.for_each(|host| _ = send(caller, host, each));
    }
    let arrival = |part: &Part| {
        let (speed, bytes) = (machine.speeds[&part.device], bytes(&part.program.inputs));
        let sent = machine.caller.as_ref().map_or(0.0, |caller| send(caller, speed.host, bytes));
        sent + 2.0 * bytes / speed.bandwidth
    };
    parts.iter().map(arrival).collect()
}

/// When the results of each part are with the caller, given the `ends` of their programs.
pub fn fetch(parts: &[Part], machine: &Machine, buckets: &mut Buckets, ends: &[f64]) -> Vec<f64> {
    let (mut arrivals, mut order) = (ends.to_vec(), Vec::from_iter(0..parts.len()));
    order.sort_by(|&a, &b| ends[a].total_cmp(&ends[b]));
    let (others, each) = unsampled(parts, machine, |part| &part.program.results);
    let is_far = |host| machine.caller.as_ref().is_some_and(|caller| caller.host != Some(host));
    let unseen = each * others.filter(|&host| is_far(host)).count() as f64 / parts.len() as f64;
    let mut clock = 0.0f64;
    for at in order {
        let (speed, bytes) = (machine.speeds[&parts[at].device], bytes(&parts[at].program.results));
        arrivals[at] += 2.0 * bytes / speed.bandwidth;
        let Some(caller) = &machine.caller else { continue };
        let (link, start) = (caller.fetches[speed.host], arrivals[at]);
        let (alone, incoming) = match is_far(speed.host) {
            true => (buckets.devices[at][0].spend(start, Cost::of(link, bytes)), bytes + unseen),
            false => (bytes / link.bandwidth, unseen),
        };
        clock = clock.max(start);
        clock +=
            buckets.of_caller(parts, machine, 1).spend(clock, Cost::of(caller.intake, incoming));
        arrivals[at] = link.latency + clock.max(start + alone);
    }
    arrivals
}
