//! Links the ops of a hand-written update to the variables that they work on.
//!
//! Without this, an unhinted op on a gradient would run on the default device, and all gradients
//! would travel there and back.

use std::sync::Arc;

use crate::{Module, Node, NodeId, Op, Phase};

/// Makes each update op that has neither devices nor a leader follow its largest operand.
pub(crate) fn link_updates(module: &mut Module) {
    mark_updates(module);
    let is_placed = module.depends_on(|node| matches!(node.op, Op::Variable(_)));
    let is_unlinked = |node: &Node| {
        let source_op = module.source_op(node);
        node.origin.phase == Phase::Update
            && source_op.follows.is_none()
            && source_op.hint.devices.is_none()
    };
    // A repeated value counts at the size of what it repeats, and goes where it is read.
    let repeats = |id: NodeId| matches!(module[id].op, Op::Broadcast(_));
    let size =
        |id: NodeId| module[if repeats(id) { module[id].inputs[0] } else { id }].ty.elements();
    let mut links = Vec::new();
    for node in module.nodes.iter().filter(|node| is_unlinked(node)) {
        let placed = node.inputs.iter().rev().filter(|input| {
            is_placed[input.index()] || module[**input].origin.phase != Phase::Forward
        });
        let Some(&largest) = placed.max_by_key(|&&input| size(input)) else { continue };
        let leader = module[largest].origin.source_op;
        let repeated =
            node.inputs.iter().filter(|&&input| repeats(input) && is_unlinked(&module[input]));
        let followers =
            repeated.map(|&input| module[input].origin.source_op).chain([node.origin.source_op]);
        links.extend(
            followers.filter(|&source_op| leader < source_op).map(|source_op| (source_op, leader)),
        );
    }
    for (source_op, leader) in links {
        Arc::make_mut(&mut module.source_ops)[source_op.index()].follows = Some(leader);
    }
}

/// An op on variables alone that only updates read, such as a decay, is part of the update.
fn mark_updates(module: &mut Module) {
    let reads_input = module.depends_on(|node| matches!(node.op, Op::Input(_)));
    let mut earliest_reader = vec![None; module.nodes.len()];
    module.results.iter().for_each(|result| earliest_reader[result.index()] = Some(Phase::Forward));
    for (index, node) in module.nodes.iter_mut().enumerate().rev() {
        let is_candidate =
            node.origin.phase == Phase::Forward && !node.inputs.is_empty() && !reads_input[index];
        if is_candidate && earliest_reader[index] == Some(Phase::Update) {
            node.origin.phase = Phase::Update;
        }
        for input in &node.inputs {
            let phase = earliest_reader[input.index()].get_or_insert(node.origin.phase);
            *phase = node.origin.phase.min(*phase);
        }
    }
}
