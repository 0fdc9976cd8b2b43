//! Finds the axes along which weights can be split so that a pair of matmuls, and all between
//! them, needs just one all-reduce: the heads of attention, the hidden units of an MLP. The
//! last matmul of a model needs none if it is split by its outputs, such as a vocabulary.

use std::collections::{HashMap, HashSet};

use hetr_graph::{AxisId, Module, NodeId, Op, Phase};
use indexmap::IndexMap;
use petgraph::unionfind::UnionFind;

/// Axes that factors tie together across the forward pass, and so are split as one.
#[derive(Default)]
struct Class {
    /// The ops that have it, and what each calls it.
    nodes: HashMap<NodeId, AxisId>,
    /// The variables among them.
    weights: HashSet<NodeId>,
    /// The bytes of the largest matmul that sums over it, which ends the split.
    contracted: usize,
    /// The weights of those matmuls that hold it in blocks. They alone get a hint and the others
    /// follow them, so that no block is cut.
    in_blocks: HashSet<NodeId>,
    /// Whether a matmul has it on its result.
    is_produced: bool,
    /// Whether a result of the call has it, which ends the split too.
    is_returned: bool,
    /// Whether an input has it, or an op needs it whole or, like RMS norm, its sum.
    is_blocked: bool,
}

/// The name of the axis to split for each variable that has one. If `is_hybrid`, the ops that are
/// split with them have theirs too, since their operands would mislead them, and weights are left out
/// whose gradients are cheaper to send than their activations.
pub fn split_axes(module: &Module, is_hybrid: bool) -> HashMap<NodeId, String> {
    let classes = classes(module);
    let usable =
        || classes.values().filter(|class| class.contracted > 0 && !class.weights.is_empty());
    let pays = |class: &&Class| {
        let bytes: usize = class.weights.iter().map(|&id| module[id].ty.bytes()).sum();
        !is_hybrid || bytes > 2 * class.contracted
    };
    // With nothing better, a gather is still better than not splitting at all.
    let accept_blocked = usable().all(|class| class.is_blocked);
    let (mut taken, mut axes) = (HashSet::new(), HashMap::new());
    let pairs = usable().filter(pays).filter(|class| accept_blocked || !class.is_blocked);
    let is_head = |class: &&Class| {
        class.is_produced && class.is_returned && !class.is_blocked && !class.weights.is_empty()
    };
    for class in pairs.chain(classes.values().filter(is_head)) {
        if class.nodes.keys().all(|node| !taken.contains(node)) {
            taken.extend(class.nodes.keys().copied());
            let leaders =
                if class.in_blocks.is_empty() { &class.weights } else { &class.in_blocks };
            let hinted = class.nodes.iter().filter(|(id, _)| is_hybrid || leaders.contains(id));
            axes.extend(hinted.map(|(&id, label)| (id, module.axis_names[label.index()].clone())));
        }
    }
    axes
}

/// In the order in which they first appear.
fn classes(module: &Module) -> IndexMap<usize, Class> {
    let mut first_axis = vec![0];
    module
        .nodes
        .iter()
        .for_each(|node| first_axis.push(first_axis[first_axis.len() - 1] + node.ty.rank()));
    let mut ties = UnionFind::<usize>::new(first_axis[module.nodes.len()]);
    // Each axis of each tensor around each op, with whether it is blocked or contracted there.
    let mut uses = Vec::new();
    for (id, node) in module.iter().filter(|(_, node)| node.origin.phase == Phase::Forward) {
        let factors = node.op.rules().factors(&module.signature(node));
        let mut carriers = HashMap::new();
        for (&tensor, axes) in
            node.inputs.iter().zip(&factors.operands).chain([(&id, &factors.result)])
        {
            for (axis, factor) in axes.iter().enumerate() {
                let number = first_axis[tensor.index()] + axis;
                factor.iter().for_each(|factor| {
                    _ = ties.union(number, *carriers.entry(*factor).or_insert(number))
                });
                let is_summed = factor.is_some_and(|factor| factors.is_reduced(factor));
                let label = module[tensor].ty.dims[axis].label;
                uses.push((id, label, number, factor.is_none(), is_summed));
            }
        }
    }
    let mut classes: IndexMap<usize, Class> = IndexMap::new();
    for (id, label, number, is_whole, is_summed) in uses {
        let (class, op) = (classes.entry(ties.find_mut(number)).or_default(), &module[id].op);
        class.nodes.entry(id).or_insert(label);
        class.weights.extend(matches!(op, Op::Variable(_)).then_some(id));
        if is_summed && (op.is_matmul() || matches!(op, Op::Convolution(_))) {
            class
                .in_blocks
                .extend(matches!(op, Op::QuantizedMatmul(_)).then(|| module[id].inputs[1]));
            class.contracted = class.contracted.max(module[id].ty.bytes().max(1));
        }
        let is_own = (first_axis[id.index()]..first_axis[id.index() + 1]).contains(&number);
        class.is_produced |= is_own && op.is_matmul();
        class.is_returned |= is_own && module.results.contains(&id);
        class.is_blocked |=
            is_whole || matches!(op, Op::Input(_)) || is_summed && matches!(op, Op::Reduce(_));
    }
    classes
}
