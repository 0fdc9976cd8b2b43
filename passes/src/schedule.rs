//! The one global order of ops and transfers.
//!
//! Each device runs its subsequence of it, and a transfer is one event for all who take part. The
//! earliest unfinished event thus always has all its participants, which is why no plan deadlocks.
//! Nothing may reorder communication after the split.

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::op::Message;
use hetr_graph::{Mesh, Node, NodeId, Op, Phase, Placement, SourceOpId, Type};
use indexmap::IndexSet;

use crate::placed::{Assignment, Placed};
use crate::verify;

/// The slot of index checks, before all other work.
const FIRST: u64 = 0;
/// The slot of a node that runs only when a reader needs it, or else at the end.
const LAST: u64 = u64::MAX;

/// Ops keep their order, except that checks come first, partials are combined as soon as they exist,
/// and micro-batches run one-forward-one-backward.
pub fn schedule(mut placed: Placed) -> Placed {
    let module = &placed.module;
    let mut slots = own_slots(&placed);
    for (id, node) in module.iter().rev() {
        for input in &node.inputs {
            slots[input.index()] = slots[input.index()].min(slots[id.index()]);
        }
    }
    let mut keys: Vec<(u64, bool, NodeId)> = Vec::with_capacity(slots.len());
    for (id, node) in module.iter() {
        let slot = slots[id.index()];
        keys.push(
            match placed.transfer(id).map(|transfer| (transfer, keys[node.inputs[0].index()])) {
                // Between stages it goes ahead of the slot's work, so that neither stage waits for
                // that.
                Some((transfer, source)) if transfer.crosses_meshes() => {
                    (slot, source.0 == slot, id)
                }
                Some((transfer, source)) if !transfer.partials().is_empty() => source,
                _ => (slot, true, id),
            },
        );
    }
    let mut order: Vec<_> = module.iter().map(|(id, _)| id).collect();
    order.sort_by_key(|id| keys[id.index()]);

    let last_check = order.iter().rposition(|&id| matches!(module[id].op, Op::CheckIndex(_)));
    let writes = module.nodes.iter().any(|node| matches!(node.op, Op::Assign(_)));
    if let Some(position) = last_check.filter(|_| writes) {
        order.insert(position + 1, push_commit(&mut placed, order[position]));
    }
    let scheduled = placed.reordered(order);
    debug_assert_eq!(verify::connected(&scheduled), Ok(()));
    scheduled
}

/// Moves the commit of a scheduled graph that writes variables to the end of the backward pass, or
/// adds one there, so that a call can be given up until then.
pub fn commit_late(mut placed: Placed) -> Placed {
    let nodes = &placed.module.nodes;
    let Some(first_write) = nodes.iter().position(|node| matches!(node.op, Op::Assign(_))) else {
        return placed;
    };
    let is_commit = |node: &Node| matches!(node.op, Op::Message(Message::Commit { .. }));
    let comes_before = |node: &Node| node.origin.phase != Phase::Update && !node.inputs.is_empty();
    let last = nodes[..first_write].iter().rposition(comes_before).unwrap_or(0);
    if nodes[last..].iter().any(is_commit) {
        return placed;
    }
    let kept = placed.module.iter().filter(|(_, node)| !is_commit(node));
    let mut order = Vec::from_iter(kept.map(|(id, _)| id));
    let position = order.partition_point(|id| id.index() <= last);
    order.insert(position, push_commit(&mut placed, NodeId::new(last)));
    placed.reordered(order)
}

fn push_commit(placed: &mut Placed, check: NodeId) -> NodeId {
    let mesh = Arc::new(Mesh::line(placed.devices().into_iter().collect()));
    let op = Message::Commit { group: mesh.devices.iter().cloned().collect() }.into();
    let node =
        Node { op, inputs: Vec::new(), ty: Type::unit(), origin: placed.module[check].origin };
    let placement = Placement::replicated(mesh, &node.ty);
    placed.push(node, Assignment { placement, operands: Vec::new(), cuts: Vec::new() })
}

/// The time slot that each node asks for. Of `S` stages, stage `s` runs micro-batch `t` forward in
/// slot `s + 2t` and backward in slot `2S - 1 - s + 2t`, so it never holds more than `S - s`
/// micro-batches.
fn own_slots(placed: &Placed) -> Vec<u64> {
    let is_work = |id: NodeId, node: &Node| {
        let computes =
            !node.inputs.is_empty() && node.op.has_value() && placed.transfer(id).is_none();
        computes && node.origin.micro_batch.is_some()
    };
    // A stage ends wherever the model moves to other devices. Work on inputs alone ends none.
    let is_model = placed.module.depends_on(|node| matches!(node.op, Op::Variable(_)));
    let (mut stage_of, mut stage, mut current) = (HashMap::new(), 0, None);
    for (id, node) in placed.module.iter() {
        if is_work(id, node) && node.origin.phase == Phase::Forward {
            if is_model[id.index()] {
                let devices = placed.placement(id).mesh.devices.as_slice();
                stage += u64::from(current.replace(devices).is_some_and(|last| last != devices));
            }
            stage_of.insert(node.origin.source_op, stage);
        }
    }
    let stages = stage + 1;
    let slot = |(id, node): (NodeId, &Node)| {
        let stage = stage_of.get(&node.origin.source_op).filter(|_| is_work(id, node));
        let micro_batch = u64::from(node.origin.micro_batch.unwrap_or(0));
        match (&node.op, stage, node.origin.phase) {
            (Op::CheckIndex(_), ..) => FIRST,
            (_, Some(stage), Phase::Forward) => 1 + stage + 2 * micro_batch,
            (_, Some(stage), Phase::Backward) => 2 * stages - stage + 2 * micro_batch,
            _ => LAST,
        }
    };
    placed.module.iter().map(slot).collect()
}

/// The ops that need all micro-batches of a model's work before an earlier one can go on.
pub(crate) fn barriers(placed: &Placed) -> IndexSet<SourceOpId> {
    let mut barriers = IndexSet::new();
    let is_model = placed.module.depends_on(|node| matches!(node.op, Op::Variable(_)));
    // The last micro-batch that each value waits for, and the op of that micro-batch.
    let mut waits: Vec<Option<(u32, SourceOpId)>> = Vec::new();
    for (node, is_model) in placed.module.nodes.iter().zip(is_model) {
        let latest = node.inputs.iter().filter_map(|input| waits[input.index()]).max();
        let own = node.origin.micro_batch.map(|micro_batch| (micro_batch, node.origin.source_op));
        if let (Some((needed, source_op)), Some((micro_batch, _))) = (latest, own)
            && needed > micro_batch
        {
            barriers.insert(source_op);
        }
        waits.push(own.or(latest).filter(|_| is_model));
    }
    barriers
}
