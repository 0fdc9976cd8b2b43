//! Finds the axes that make one example large: an image's, a sequence's, and that of the experts.

use std::collections::HashMap;

use hetr_graph::op::Experts;
use hetr_graph::{Dim, Module, NodeId, Op, Phase};

use super::batch_axis;

/// The axes of the inputs that can be split at all, in order.
fn input_axes(module: &Module) -> impl DoubleEndedIterator<Item = Dim> {
    let inputs = module.nodes.iter().filter(|node| matches!(node.op, Op::Input(_)));
    inputs.flat_map(|node| node.ty.dims.iter().copied()).filter(|dim| dim.len > 1)
}

/// The axis of an input along which the most work goes into windows or attention, and whether it is
/// windows. Of equals it is the first, so that shards are contiguous.
pub fn long_axis(module: &Module) -> Option<(Dim, bool)> {
    let mut work: HashMap<&str, [u128; 2]> = HashMap::new();
    for node in module.nodes.iter().filter(|node| node.origin.phase == Phase::Forward) {
        let (is_space, spanned) = match &node.op {
            Op::Attention(_) => (false, 1),
            Op::Convolution(op) => (true, op.window_axes.len()),
            _ => continue,
        };
        let flops = u128::from(node.op.rules().flops(&module.signature(node)));
        for dim in node.ty.dims.iter().rev().skip(1 + usize::from(is_space)).take(spanned) {
            work.entry(&module.axis_names[dim.label.index()]).or_default()
                [usize::from(is_space)] += flops;
        }
    }
    let axes = input_axes(module)
        .filter_map(|dim| Some((dim, work.get(&*module.axis_names[dim.label.index()])?)));
    let best = axes.rev().max_by_key(|(_, [attention, windows])| attention + windows);
    best.map(|(dim, [attention, windows])| (dim, windows > attention))
}

/// For a model that has no such axis, the first of an input that is not its batch.
pub fn second_axis(module: &Module) -> Option<Dim> {
    let batch = batch_axis(module).map(|dim| dim.label);
    input_axes(module).find(|dim| Some(dim.label) != batch)
}

/// The name of the experts' axis in each variable that a mixture takes as a weight, or a view of.
pub fn expert_axes(module: &Module) -> HashMap<NodeId, String> {
    let mixtures = module.nodes.iter().filter(|node| matches!(node.op, Op::Experts(_)));
    let inputs = mixtures.flat_map(|node| node.inputs.iter().enumerate());
    let mut waiting =
        Vec::from_iter(inputs.filter(|(at, _)| Experts::is_weight(*at)).map(|(_, &id)| (id, 0)));
    let (mut seen, mut axes) = (std::collections::HashSet::new(), HashMap::new());
    while let Some((id, axis)) = waiting.pop() {
        let node = &module[id];
        if !seen.insert(id) {
            continue;
        } else if matches!(node.op, Op::Variable(_)) {
            axes.insert(id, module.axis_names[node.ty.dims[axis].label.index()].clone());
        }
        let factors = node.op.rules().factors(&module.signature(node));
        for (&input, own) in node.inputs.iter().zip(&factors.operands) {
            let at =
                own.iter().position(|factor| factor.is_some() && *factor == factors.result[axis]);
            waiting.extend(at.map(|at| (input, at)));
        }
    }
    axes
}
