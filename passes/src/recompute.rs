//! Recomputation: the backward pass reads fresh copies of hinted values, so the forward pass can
//! free the originals.

use hetr_graph::{
    Binary, Compare, Elementwise, Hint, Module, Node, NodeId, Op, Origin, Phase, Reduction,
};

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
    keep_compared(module, &mut dropped);
    // Widening again costs little, and lets the forward pass keep only the low-precision value.
    for (id, node) in module.iter().filter(|(_, node)| node.origin.phase == Phase::Forward) {
        dropped[id.index()] |= module.is_widening(node);
    }
    dropped
}

/// A copy may be summed in another order, and so differ from its original in the last bits. But the
/// gradient and the position of a maximum find it among its operands by equality. So a maximum that
/// is kept for such a test keeps its operands too.
fn keep_compared(module: &Module, dropped: &mut [bool]) {
    let is_test = |node: &&Node| {
        matches!(node.op, Op::Elementwise(Elementwise::Compare(Compare::Eq | Compare::Ne)))
    };
    let source = |side| aliases(module, side).last().unwrap_or(side);
    let tests = module.nodes.iter().filter(is_test);
    let mut sides = Vec::from_iter(tests.flat_map(|test| &test.inputs).map(|&id| (source(id), id)));
    // The last comes first, since an operand that it keeps may be a maximum too.
    sides.sort_unstable();
    for (source, side) in sides.into_iter().rev() {
        let is_kept = |id: NodeId| {
            let node = &module[id];
            node.origin.phase == Phase::Forward && !dropped[id.index()] && !module.is_widening(node)
        };
        let source = &module[source];
        if is_extreme(&source.op) && aliases(module, side).any(is_kept) {
            for id in source.inputs.iter().flat_map(|&operand| aliases(module, operand)) {
                dropped[id.index()] = false;
            }
        }
    }
}

/// `id`, and in turn each value of which the last is a view or a cast.
fn aliases(module: &Module, id: NodeId) -> impl Iterator<Item = NodeId> {
    std::iter::successors(Some(id), |&id| match module[id].op {
        Op::Identity(_)
        | Op::Broadcast(_)
        | Op::Reshape(_)
        | Op::Elementwise(Elementwise::Cast) => Some(module[id].inputs[0]),
        _ => None,
    })
}

fn is_extreme(op: &Op) -> bool {
    match op {
        Op::Elementwise(Elementwise::Binary(op)) => matches!(op, Binary::Max | Binary::Min),
        Op::Reduce(op) => op.reduction != Reduction::Sum,
        Op::Pool(op) => op.reduction != Reduction::Sum,
        _ => false,
    }
}
