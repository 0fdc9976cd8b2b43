//! Recomputation: the backward pass reads fresh copies of hinted values, so the forward pass can
//! free the originals.

use hetr_graph::{Hint, Module, Node, NodeId, Origin, Phase};

/// Each copy stands just before the first node that needs it.
pub fn recompute(module: &Module, hints: &[Hint]) -> Module {
    let dropped = dropped_values(module, hints);
    let mut rewritten = module.blank();
    let mut moved: Vec<NodeId> = Vec::with_capacity(module.nodes.len());
    let mut copies: Vec<Option<NodeId>> = vec![None; module.nodes.len()];
    for node in &module.nodes {
        let is_backward = node.origin.phase == Phase::Backward;
        let mut waiting = if is_backward { node.inputs.clone() } else { Vec::new() };
        while let Some(&id) = waiting.last() {
            let lacks_copy = |id: &NodeId| dropped[id.index()] && copies[id.index()].is_none();
            if !lacks_copy(&id) {
                waiting.pop();
            } else if let Some(&operand) = module[id].inputs.iter().find(|id| lacks_copy(id)) {
                waiting.push(operand);
            } else {
                let inputs = module[id]
                    .inputs
                    .iter()
                    .map(|id| copies[id.index()].unwrap_or(moved[id.index()]));
                let origin = Origin { phase: Phase::Backward, ..module[id].origin };
                let copy = Node { inputs: inputs.collect(), origin, ..module[id].clone() };
                copies[id.index()] = Some(rewritten.push(copy));
            }
        }
        let source =
            |id: &NodeId| copies[id.index()].filter(|_| is_backward).unwrap_or(moved[id.index()]);
        let inputs = node.inputs.iter().map(source).collect();
        moved.push(rewritten.push(Node { inputs, ..node.clone() }));
    }
    rewritten.results = module.results.iter().map(|result| moved[result.index()]).collect();
    rewritten.pruned()
}

/// The values of each region that only the region itself and the backward pass read.
fn dropped_values(module: &Module, hints: &[Hint]) -> Vec<bool> {
    let region = |node: &Node| {
        hints[node.origin.source_op.index()]
            .recompute
            .filter(|_| node.origin.phase == Phase::Forward)
    };
    let mut dropped: Vec<_> =
        module.nodes.iter().map(|node| region(node).is_some() && !node.inputs.is_empty()).collect();
    for reader in module.nodes.iter().filter(|node| node.origin.phase != Phase::Backward) {
        for &input in &reader.inputs {
            dropped[input.index()] &= region(&module[input]) == region(reader);
        }
    }
    // Widening again costs little, and lets the forward pass keep only the low-precision value.
    for (id, node) in module.iter().filter(|(_, node)| node.origin.phase == Phase::Forward) {
        dropped[id.index()] |= module.is_widening(node);
    }
    dropped
}
