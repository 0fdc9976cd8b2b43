//! Checks what each pass promises. A failure here is a bug in a pass, never in a user's graph.

use std::collections::{HashMap, VecDeque};

use hetr_graph::program::{CollectiveKind, InFlight, Program, Step};
use hetr_graph::{Device, MeshAxes, Placement, Type};
use petgraph::algo::toposort;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;

use crate::placed::Placed;

/// Every op obeys its shape rule, every placement covers its tensor, and partials have a cause.
pub fn placed(placed: &Placed) -> Result<(), String> {
    placed.module.check().map_err(|error| error.to_string())?;
    for ((id, node), assignment) in placed.module.iter().zip(&placed.assignments) {
        let operands = assignment
            .operands
            .iter()
            .zip(node.inputs.iter().map(|&input| &placed.module[input].ty));
        if !operands
            .chain([(&assignment.placement, &node.ty)])
            .all(|(placement, ty)| covers(placement, ty))
        {
            return Err(format!("a placement of {id} does not cover its tensor: {assignment:?}"));
        }
        // Along a mesh axis on which all members do the same work, each has the whole answer.
        let differs = |placement: &Placement| placement.split_axes().or(placement.partial);
        let unequal =
            assignment.operands.iter().map(differs).fold(MeshAxes::default(), MeshAxes::or);
        if !assignment.placement.partial.without(unequal).is_empty() {
            return Err(format!("{id} has partials where its members do the same: {assignment:?}"));
        }
    }
    Ok(())
}

fn covers(placement: &Placement, ty: &Type) -> bool {
    let mesh_axes: usize = placement.cuts.iter().map(|cut| cut.along.len()).sum();
    placement.split_axes().to_vec().len() == mesh_axes
        && placement.split_axes().and(placement.partial).is_empty()
        && placement.cuts.iter().map(|cut| cut.extent()).eq(ty.shape())
        && placement.cuts.iter().all(|cut| {
            cut.bounds[0] == 0
                && cut.bounds.is_sorted()
                && cut.bounds.len() == placement.mesh.count(&cut.along) + 1
        })
}

/// Besides, every operand is where its reader needs it, and no result is left partial.
pub fn connected(module: &Placed) -> Result<(), String> {
    placed(module)?;
    for ((id, node), assignment) in module.module.iter().zip(&module.assignments) {
        let mut operands = node.inputs.iter().zip(&assignment.operands);
        if let Some((input, _)) = operands.find(|(input, need)| module.placement(**input) != *need)
        {
            return Err(format!("{input} is not where {id} needs it"));
        }
    }
    match module.module.results.iter().find(|&&result| !module.placement(result).partial.is_empty())
    {
        Some(result) => Err(format!("the result {result} is partial")),
        None => Ok(()),
    }
}

/// Proves that every message is matched and that the programs cannot deadlock, even if no send is
/// buffered: with the steps that communicate joined into events, program order has no cycle.
pub fn programs(programs: &[(&Device, &Program)]) -> Result<(), String> {
    programs.iter().try_for_each(|(device, program)| {
        waits(program).map_err(|problem| format!("{device} {problem}"))
    })?;
    // A wait is only ever for earlier transfers, so it adds nothing to their order.
    let communicates = |step: &&Step| !matches!(step, Step::Kernel(_) | Step::Wait { .. });
    let steps: Vec<(&Device, &Step)> = programs
        .iter()
        .flat_map(|&(device, program)| {
            program.steps.iter().filter(communicates).map(move |step| (device, step))
        })
        .collect();
    let mut events = UnionFind::<usize>::new(steps.len());
    match_messages(&steps, &mut events)?;
    match_groups(&steps, &mut events)?;

    let mut waits_for = DiGraph::<(), ()>::new();
    steps.iter().for_each(|_| _ = waits_for.add_node(()));
    for later in (1..steps.len()).filter(|&later| steps[later - 1].0 == steps[later].0) {
        waits_for.add_edge(
            NodeIndex::new(events.find_mut(later - 1)),
            NodeIndex::new(events.find_mut(later)),
            (),
        );
    }
    toposort(&waits_for, None).map(drop).map_err(|cycle| {
        let (device, step) = steps[cycle.node_id().index()];
        format!("deadlock: {device} would wait for ever in {step:?}")
    })
}

/// Every transfer that runs beside kernels is waited for before a commit and before the end. That
/// kernels keep off its memory until then is proved by the back end, which knows their extents.
fn waits(program: &Program) -> Result<(), &'static str> {
    let mut in_flight = InFlight::default();
    for step in if program.overlaps() { &program.steps[..] } else { &[] } {
        if matches!(step, Step::Commit { .. }) && !in_flight.is_empty() {
            return Err("commits before a transfer has ended");
        }
        in_flight.pass(step);
    }
    if in_flight.is_empty() { Ok(()) } else { Err("ends before a transfer has") }
}

/// The k-th send from one device to another meets the k-th receive, and has its size.
fn match_messages(steps: &[(&Device, &Step)], events: &mut UnionFind<usize>) -> Result<(), String> {
    let exchanges = steps.iter().enumerate().filter_map(|(at, (device, step))| match step {
        Step::Exchange { sends, receives, .. } => Some((at, *device, sends, receives)),
        _ => None,
    });
    let mut sent: HashMap<_, VecDeque<_>> = HashMap::new();
    for (at, device, sends, _) in exchanges.clone() {
        sends.iter().for_each(|(to, bytes)| {
            sent.entry((device, to)).or_default().push_back((at, bytes.len()))
        });
    }
    for (at, device, _, receives) in exchanges {
        for (from, bytes) in receives {
            match sent.get_mut(&(from, device)).and_then(VecDeque::pop_front) {
                Some((send, len)) if len == bytes.len() => _ = events.union(send, at),
                _ => {
                    return Err(format!(
                        "{from} does not send the {} bytes that {device} awaits",
                        bytes.len()
                    ));
                }
            }
        }
    }
    match sent.iter().find(|(_, unmatched)| !unmatched.is_empty()) {
        Some(((from, to), _)) => Err(format!("{to} does not receive all that {from} sends")),
        None => Ok(()),
    }
}

/// The k-th step of each member on a group is the same, and its buffers have the right sizes.
fn match_groups(steps: &[(&Device, &Step)], events: &mut UnionFind<usize>) -> Result<(), String> {
    let mut calls: HashMap<&[Device], HashMap<&Device, Vec<_>>> = HashMap::new();
    for (at, &(device, step)) in steps.iter().enumerate() {
        let (group, collective) = match step {
            Step::Commit { group } => (group, None),
            Step::Collective { collective, .. } => (&collective.group, Some(collective)),
            _ => continue,
        };
        let member = group
            .iter()
            .position(|member| member == device)
            .ok_or(format!("{device} is not in {group:?}"))?;
        if let Step::Collective { collective, input, output } = step {
            let (shard, total) = (collective.shard_bytes(member), collective.total_bytes());
            let sizes = match collective.kind {
                CollectiveKind::AllGather => (shard, total),
                CollectiveKind::ReduceScatter(_) => (total, shard),
                CollectiveKind::AllReduce(_) => (total, total),
            };
            if sizes != (input.len(), output.len()) {
                return Err(format!("the buffers of {device} do not fit its {collective}"));
            }
        }
        calls.entry(group).or_default().entry(device).or_default().push((at, collective));
    }
    for (group, by_device) in &calls {
        let of = |device| by_device.get(device).map_or(&[][..], Vec::as_slice);
        let first = of(&group[0]);
        for device in &group[1..] {
            if !of(device).iter().map(|call| call.1).eq(first.iter().map(|call| call.1)) {
                return Err(format!("{} and {device} disagree on their collectives", group[0]));
            }
            of(device).iter().zip(first).for_each(|(own, other)| _ = events.union(own.0, other.0));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn send(to: u32, bytes: usize) -> Step {
        Step::exchange(vec![(Device::cpu(to), 0..bytes)], vec![])
    }

    fn receive(from: u32, bytes: usize) -> Step {
        Step::exchange(vec![], vec![(Device::cpu(from), 0..bytes)])
    }

    fn commit() -> Step {
        Step::Commit { group: [Device::cpu(0), Device::cpu(1)].into() }
    }

    fn verdict(steps: [Vec<Step>; 2]) -> String {
        let [a, b] = steps.map(|steps| Program { steps, ..Program::default() });
        programs(&[(&Device::cpu(0), &a), (&Device::cpu(1), &b)]).err().unwrap_or("fine".into())
    }

    #[test]
    fn unmatched_and_deadlocking_programs_are_refused() {
        assert_eq!(verdict([vec![send(1, 4), commit()], vec![receive(0, 4), commit()]]), "fine");
        let both_send_first = [vec![send(1, 4), receive(1, 4)], vec![send(0, 4), receive(0, 4)]];
        assert!(verdict(both_send_first).starts_with("deadlock"));
        assert!(
            verdict([vec![send(1, 4), commit()], vec![commit(), receive(0, 4)]])
                .starts_with("deadlock")
        );
        assert_eq!(
            verdict([vec![send(1, 4)], vec![receive(0, 8)]]),
            "cpu:0 does not send the 8 bytes that cpu:1 awaits"
        );
        assert_eq!(
            verdict([vec![send(1, 4)], vec![]]),
            "cpu:1 does not receive all that cpu:0 sends"
        );
        assert_eq!(
            verdict([vec![commit()], vec![]]),
            "cpu:0 and cpu:1 disagree on their collectives"
        );
        let waiting = |pending| [vec![send(1, 4), Step::Wait { pending }], vec![receive(0, 4)]];
        assert_eq!(verdict(waiting(0)), "fine");
        assert_eq!(verdict(waiting(1)), "cpu:0 ends before a transfer has");
    }
}
