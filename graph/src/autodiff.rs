//! Reverse-mode differentiation. It runs before placement, so a gradient is defined on whole
//! tensors like any other value. Each new node takes the source op of the op that it differentiates.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use crate::op::{Applied, Composite, Identity, Slice};
use crate::{Kind, Node, NodeId, Op, Origin, Phase, Val};

/// The gradient with respect to each of `targets`, given the gradient `seed` of `output`.
pub(crate) fn backpropagate<'e>(
    output: Val<'e>,
    seed: Val<'e>,
    targets: &[Val<'e>],
) -> Vec<Val<'e>> {
    let or_zero = |(gradient, target): (Option<Val<'e>>, &Val<'e>)| {
        gradient.unwrap_or_else(|| {
            target.emitter.set_origin(backward(target.with_node(|node| node.origin)));
            target.fill(0.0)
        })
    };
    gradients_of(&[(output, seed)], targets).into_iter().zip(targets).map(or_zero).collect()
}

fn backward(origin: Origin) -> Origin {
    Origin { phase: Phase::Backward, ..origin }
}

/// The same for several outputs, each with its seed. `None` stands for zero.
pub(crate) fn gradients_of<'e>(
    seeds: &[(Val<'e>, Val<'e>)],
    targets: &[Val<'e>],
) -> Vec<Option<Val<'e>>> {
    let Some(last) = seeds.iter().map(|(output, _)| *output).max_by_key(|output| output.id) else {
        return vec![None; targets.len()];
    };
    // Only the nodes from the first target to the last output can lie on a path between them.
    let (emitter, first) = (last.emitter, targets.iter().map(|x| x.id).fold(last.id, NodeId::min));
    let (first, span) = (first.index(), first.index()..last.id.index() + 1);
    let slot = |id: NodeId| span.contains(&id.index()).then(|| id.index() - first);

    let mut varies = vec![false; span.len()];
    targets.iter().filter_map(|target| slot(target.id)).for_each(|slot| varies[slot] = true);
    for index in span.clone() {
        varies[index - first] |= emitter.val(NodeId::new(index)).with_node(|node| {
            node.ty.dtype.kind() == Kind::Float
                && node.inputs.iter().filter_map(|&input| slot(input)).any(|slot| varies[slot])
        });
    }
    let varies = |x: &Val<'e>| slot(x.id).is_some_and(|slot| varies[slot]);

    let mut grads: Vec<Option<Val<'e>>> = vec![None; span.len()];
    let add = |grads: &mut [Option<Val<'e>>], to: Val<'e>, term: Option<Val<'e>>| {
        if let Some((slot, term)) = slot(to.id).zip(term) {
            // Terms meet where the latest is made, so those of one stage leave it as one.
            grads[slot] = Some(grads[slot].map_or(term, |sum| sum + term));
        }
    };
    seeds.iter().for_each(|&(output, seed)| add(&mut grads, output, Some(seed)));
    let (mut done, mut slices) = (span.end, HashMap::<NodeId, Vec<_>>::new());
    let cuts = exact_cuts(&emitter.module().nodes[span.clone()]);
    for index in span.clone().rev() {
        let result = emitter.val(NodeId::new(index));
        if let Some(pieces) = slices.remove(&result.id) {
            add(&mut grads, result, Some(joined(result, &cuts[&result.id], &pieces)));
        }
        let Some(grad) = grads[index - first].filter(|_| index < done) else { continue };
        let (node, operands) = (result.with_node(Clone::clone), result.operands());
        let wanted = Vec::from_iter(operands.iter().map(varies));
        if let (Op::Loop(op), true) = (&node.op, wanted.contains(&true)) {
            // The results of a loop stand together, and one backward loop serves them all.
            let mut all = Vec::new();
            for (earlier, other) in
                emitter.module().nodes[..=index].iter().enumerate().skip(first).rev()
            {
                let Op::Loop(sibling) = &other.op else { break };
                if !Arc::ptr_eq(&sibling.body, &op.body) || other.inputs != node.inputs {
                    break;
                }
                all.extend(grads[earlier - first].map(|grad| (sibling.output, grad)));
                done = earlier;
            }
            emitter.set_origin(backward(node.origin));
            for (&operand, term) in operands.iter().zip(op.gradients(&operands, &all, &wanted)) {
                add(&mut grads, operand, term);
            }
            continue;
        }
        if let (Op::Slice(slice), [true]) = (&node.op, &wanted[..])
            && cuts.contains_key(&operands[0].id)
        {
            slices.entry(operands[0].id).or_default().push((slice.start, grad, node.origin));
            continue;
        }
        for (position, &operand) in operands.iter().enumerate().filter(|(at, _)| wanted[*at]) {
            emitter.set_origin(backward(node.origin));
            let applied = Applied { operands: &operands, result, grad };
            add(&mut grads, operand, node.op.rules().gradient(&applied, position));
        }
    }
    targets.iter().map(|target| grads[slot(target.id)?]).collect()
}

/// An axis, and the ranges that divide it.
type Cut = (usize, Vec<Range<usize>>);

/// The values of which `nodes` take several slices that follow each other from the start of one axis.
fn exact_cuts(nodes: &[Node]) -> HashMap<NodeId, Cut> {
    let mut all = HashMap::<_, Vec<_>>::new();
    for node in nodes {
        if let Op::Slice(Slice { axis, start }) = node.op {
            all.entry(node.inputs[0]).or_default().push((
                start,
                start + node.ty.dims[axis].len,
                axis,
            ));
        }
    }
    let cut = |(id, mut slices): (NodeId, Vec<(usize, usize, usize)>)| {
        slices.sort();
        let follows = |pair: &[(usize, usize, usize)]| {
            pair[0].1 == pair[1].0 && pair[0].0 < pair[1].0 && pair[0].2 == pair[1].2
        };
        let is_exact = slices.len() > 1 && slices[0].0 == 0 && slices.windows(2).all(follows);
        is_exact.then(|| (id, (slices[0].2, slices.iter().map(|slice| slice.0..slice.1).collect())))
    };
    all.into_iter().filter_map(cut).collect()
}

/// The gradient of `x` from those of some slices of its cut, each with its start and origin. Padding
/// each and adding them would take a pass over all of `x` for every one.
fn joined<'e>(x: Val<'e>, (axis, ranges): &Cut, pieces: &[(usize, Val<'e>, Origin)]) -> Val<'e> {
    x.emitter.set_origin(backward(pieces[pieces.len() - 1].2));
    let by_start: HashMap<_, _> = pieces.iter().map(|&(start, grad, _)| (start, grad)).collect();
    let piece = |range: &Range<usize>| {
        let zeros = || x.emitter.full(&x.ty().with_len(*axis, range.len()), 0);
        by_start.get(&range.start).copied().unwrap_or_else(zeros)
    };
    let all = x.emitter.concat(&Vec::from_iter(ranges.iter().map(piece)), *axis);
    let padded = all.pad(*axis, [0, x.len(*axis) - all.len(*axis)], 0);
    padded.broadcast(&Vec::from_iter(0..x.rank()), &x.dims())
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
