//! Finds the axes that make one example large: an image's, a sequence's, and that of the experts.

use std::collections::{HashMap, HashSet};

use hetr_graph::op::Role;
use hetr_graph::{Dim, Module, Node, NodeId, Op, Phase};

use crate::resample::find_resampling;

/// A shard of this many rows is not mostly halo.
const THICK_SHARD: usize = 8;

/// The axes of the inputs that can be split at all, in order.
fn input_axes(module: &Module) -> impl DoubleEndedIterator<Item = Dim> {
    let inputs = module.nodes.iter().filter(|node| matches!(node.op, Op::Input(_)));
    inputs.flat_map(|node| node.ty.dims.iter().copied()).filter(|dim| dim.len > 1)
}

/// The axis of an input along which the most work goes into windows or attention, and whether it is
/// windows. Of equals it is the first, so that shards are contiguous, unless that is too short for
/// so many `parts`.
pub fn long_axis(module: &Module, parts: usize) -> Option<(Dim, bool)> {
    let module = &find_resampling(module.clone());
    let name = |dim: &Dim| module.axis_names[dim.label.index()].as_str();
    let mut work: HashMap<_, _> = input_axes(module).map(|dim| (name(&dim), [0u128; 2])).collect();
    // For each axis of each value, that of an input which it stems from. An import may lose its name.
    let mut stems: Vec<Vec<Option<&str>>> = Vec::with_capacity(module.nodes.len());
    for node in &module.nodes {
        let (rules, types) = (node.op.rules(), module.signature(node));
        let factors = rules.mesh_factors(&types);
        let stem = |(factor, dim): (&Option<usize>, &Dim)| {
            let operands = node.inputs.iter().zip(&factors.operands);
            let mut axes = operands.flat_map(|(input, own)| own.iter().zip(&stems[input.index()]));
            let inherited =
                axes.find_map(|(own, stem)| stem.filter(|_| own.is_some() && own == factor));
            Some(name(dim)).filter(|name| work.contains_key(name)).or(inherited)
        };
        let own = Vec::from_iter(factors.result.iter().zip(&node.ty.dims).map(stem));
        let rank = node.ty.rank();
        let (is_space, spanned) = match (&node.op, node.origin.phase) {
            (Op::Attention(_) | Op::AttentionAt(_), Phase::Forward) => {
                (false, vec![own[rank - 2].or(stems[node.inputs[1].index()][rank - 2])])
            }
            (Op::Convolution(op), Phase::Forward) if op.result != Role::Filter => {
                (true, own[rank - 2 - op.window_axes.len()..rank - 2].to_vec())
            }
            (Op::Pool(op), Phase::Forward) => {
                (true, own[rank - 1 - op.windows.len()..rank - 1].to_vec())
            }
            // The scores of an attention that is spelled out have the sequence twice.
            (Op::Dot(_), Phase::Forward) => (
                false,
                (0..rank).filter(|&at| own[..at].contains(&own[at])).map(|at| own[at]).collect(),
            ),
            _ => (false, Vec::new()),
        };
        for stem in spanned.into_iter().flatten() {
            work.entry(stem).or_default()[usize::from(is_space)] += u128::from(rules.flops(&types));
        }
        stems.push(own);
    }
    let axes =
        input_axes(module).map(|dim| (dim, work[name(&dim)])).filter(|(_, work)| *work != [0; 2]);
    let best = axes.rev().max_by_key(|(dim, [attention, windows])| {
        ((dim.len / parts).min(THICK_SHARD), attention + windows)
    });
    best.map(|(dim, [attention, windows])| (dim, windows > attention))
}

/// The first of the longest axes of the inputs.
pub fn longest_axis(module: &Module) -> Option<Dim> {
    input_axes(module).rev().max_by_key(|dim| dim.len)
}

/// The name of the experts' axis in each variable that a mixture takes as a weight.
pub fn expert_axes(module: &Module) -> HashMap<NodeId, String> {
    let mixtures = module.nodes.iter().filter(|node| matches!(node.op, Op::Experts(_)));
    in_variables(module, mixtures.flat_map(|node| &node.inputs[3..]).map(|&id| (id, 0)).collect())
}

/// The name of the keys' axis in each variable that attention takes as a cache.
pub fn slot_axes(module: &Module) -> HashMap<NodeId, String> {
    let is_reader = |node: &&Node| matches!(node.op, Op::AttentionAt(_) | Op::PagedAttention(_));
    let readers = module.nodes.iter().filter(is_reader);
    let caches = readers.flat_map(|node| &node.inputs[1..3]);
    in_variables(module, caches.map(|&id| (id, module[id].ty.rank() - 2)).collect())
}

/// The variables from which these axes of these values stem, each with its name for the axis.
fn in_variables(module: &Module, mut waiting: Vec<(NodeId, usize)>) -> HashMap<NodeId, String> {
    let (mut seen, mut axes) = (HashSet::new(), HashMap::new());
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
