//! Reverse-mode differentiation. It runs before placement, so a gradient is defined on whole
//! tensors like any other value. Each new node takes the source op of the op that it differentiates.

use crate::op::{Applied, Composite, Identity};
use crate::{Kind, NodeId, Origin, Phase, Val};

/// The gradient with respect to each of `targets`, given the gradient `seed` of `output`.
pub(crate) fn backpropagate<'e>(
    output: Val<'e>,
    seed: Val<'e>,
    targets: &[Val<'e>],
) -> Vec<Val<'e>> {
    let emitter = output.emitter;
    // Only the nodes from the first target to the output can lie on a path between them.
    let first = targets.iter().map(|target| target.id).fold(output.id, NodeId::min).index();
    let span = first..output.id.index() + 1;
    let slot = |id: NodeId| span.contains(&id.index()).then(|| id.index() - first);

    let mut varies = vec![false; span.len()];
    targets.iter().filter_map(|target| slot(target.id)).for_each(|slot| varies[slot] = true);
    for index in span.clone() {
        varies[index - first] |= emitter.val(NodeId::new(index)).with_node(|node| {
            node.ty.dtype.kind() == Kind::Float
                && node.inputs.iter().filter_map(|&input| slot(input)).any(|slot| varies[slot])
        });
    }

    let backward = |origin| Origin { phase: Phase::Backward, ..origin };
    let mut grads: Vec<Option<Val<'e>>> = vec![None; span.len()];
    grads[span.len() - 1] = Some(seed);
    for index in span.clone().rev() {
        let Some(grad) = grads[index - first] else { continue };
        let result = emitter.val(NodeId::new(index));
        let node = result.with_node(Clone::clone);
        let operands: Vec<_> = node.inputs.iter().map(|&input| emitter.val(input)).collect();
        for (position, operand) in operands.iter().enumerate() {
            let Some(slot) = slot(operand.id).filter(|&slot| varies[slot]) else { continue };
            emitter.set_origin(backward(node.origin));

            let applied = Applied { operands: &operands, result, grad };
            let Some(term) = node.op.rules().gradient(&applied, position) else { continue };
            // Terms meet where the latest is made, so those of one stage leave it as one.
            grads[slot] = Some(grads[slot].map_or(term, |sum| sum + term));
        }
    }

    let gradient = |target: &Val<'e>| {
        slot(target.id).and_then(|slot| grads[slot]).unwrap_or_else(|| {
            emitter.set_origin(backward(target.with_node(|node| node.origin)));
            target.fill(0.0)
        })
    };
    targets.iter().map(gradient).collect()
}

/// The gradient of a composite that has no rule of its own: that of its decomposition.
pub(crate) fn through_decomposition<'e>(
    applied: &Applied<'_, 'e>,
    operand: usize,
    composite: &dyn Composite,
) -> Val<'e> {
    let mut operands = applied.operands.to_vec();
    // A node of its own, in case the same value is another operand too.
    let target = operands[operand].apply(Identity::Copy, &[], operands[operand].ty());
    operands[operand] = target;
    backpropagate(composite.decompose(&operands, &applied.result.ty()), applied.grad, &[target])[0]
}
