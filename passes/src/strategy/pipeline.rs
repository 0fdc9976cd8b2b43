//! Cuts the forward pass into stages.

use hetr_graph::{Devices, Elementwise, Module, Node, NodeId, Op, Phase};

use crate::Homes;

/// How far from its ideal cost a stage may end, as a part of a stage, to cut where less crosses.
const TOLERANCE: f64 = 0.1;

/// The forward ops that work on the inputs, or all forward ops if there are no inputs.
fn forward_work(module: &Module) -> Vec<(NodeId, &Node)> {
    let on_inputs = module.depends_on(|node| matches!(node.op, Op::Input(_)));
    let has_inputs = on_inputs.contains(&true);
    let is_work = |(id, node): &(NodeId, &Node)| {
        node.origin.phase == Phase::Forward
            && !node.inputs.is_empty()
            && on_inputs[id.index()] == has_inputs
    };
    module.iter().filter(is_work).collect()
}

/// The stage of each forward node. Stages are runs of the work on the inputs, with costs in
/// proportion to `shares`. A variable goes with its first use, and work on variables alone with
/// them.
pub fn stages(module: &Module, stages: &[Devices], shares: &[u32], homes: &Homes) -> Vec<usize> {
    if stages.len() == 1 {
        return vec![0; module.nodes.len()];
    }
    let work = forward_work(module);
    // The first piece of work that needs each node.
    let mut first_use = vec![module.nodes.len(); module.nodes.len()];
    work.iter().for_each(|(id, _)| first_use[id.index()] = id.index());
    for (id, node) in module.iter().rev() {
        for input in &node.inputs {
            first_use[input.index()] = first_use[input.index()].min(first_use[id.index()]);
        }
    }
    let (work, head) = work.split_at(tied_head(module, &work).unwrap_or(work.len()));
    let starts = starts_by_home(module, &first_use, stages, homes)
        .unwrap_or_else(|| balanced_starts(module, work, head, shares));
    let stage = |&at: &usize| match head.first() {
        Some((first, _)) if at >= first.index() => 0,
        _ => starts.partition_point(|&start| start <= at),
    };
    let mut stage_of: Vec<_> = first_use.iter().map(stage).collect();

    let on_variables = module.depends_on(|node| matches!(node.op, Op::Variable(_)));
    for (id, node) in module.iter().filter(|(id, _)| first_use[id.index()] != id.index()) {
        let weights = node.inputs.iter().filter(|input| on_variables[input.index()]);
        let largest = weights.max_by_key(|&&input| module[input].ty.elements());
        // What grows is better made where it is read.
        if let Some(&weight) =
            largest.filter(|&&weight| module[weight].ty.elements() >= node.ty.elements())
        {
            stage_of[id.index()] = stage_of[weight.index()];
        }
    }
    stage_of
}

/// Cuts the forward pass into segments, of which the backward pass computes all but the last again.
/// With about √n segments of n matmuls, it keeps the least.
pub fn recompute_by_segments(module: &mut Module) {
    let work = forward_work(module);
    let matmuls = work
        .iter()
        .filter(|(_, node)| matches!(node.op, Op::Dot(_) | Op::Convolution(_) | Op::Experts(_)))
        .count();
    let starts = balanced_starts(module, &work, &[], &vec![1; matmuls.isqrt().max(1)]);
    let mut source_ops = (*module.source_ops).clone();
    for (id, node) in work {
        let segment = starts.partition_point(|&start| start <= id.index());
        let hint = &mut source_ops[node.origin.source_op.index()].hint;
        // Regions of the builder and of placement files count up from 0.
        hint.recompute =
            hint.recompute.or((segment < starts.len()).then(|| u32::MAX - segment as u32));
    }
    module.source_ops = source_ops.into();
}

/// Where in `work` the last matmul is, if it reads the table of the first lookup and nothing is
/// trained. It and all after it then go back to the first stage, so that the table need not travel.
fn tied_head(module: &Module, work: &[(NodeId, &Node)]) -> Option<usize> {
    let viewed = |&id: &NodeId| match module[id].op {
        Op::Broadcast(_) | Op::Elementwise(Elementwise::Cast) => module[id].inputs[0],
        _ => id,
    };
    let is_matmul = |(_, node): &(NodeId, &Node)| node.op.is_matmul();
    let (first, last) = (work.iter().position(is_matmul)?, work.iter().rposition(is_matmul)?);
    let mut lookups = work[..first].iter().filter(|(_, node)| matches!(node.op, Op::Gather(_)));
    let largest = work[last].1.inputs.iter().map(viewed).max_by_key(|&id| module[id].ty.bytes())?;
    let is_tied = matches!(module[largest].op, Op::Variable(_))
        && lookups.any(|(_, node)| node.inputs[0] == largest);
    let is_inference = module.nodes.iter().all(|node| node.origin.phase != Phase::Backward);
    (is_tied && is_inference && first < last).then_some(last)
}

/// If another computation has placed the variables, each stage starts where its own are first used.
fn starts_by_home(
    module: &Module,
    first_use: &[usize],
    stages: &[Devices],
    homes: &Homes,
) -> Option<Vec<usize>> {
    let mut uses = Vec::new();
    for (node, &at) in module.nodes.iter().zip(first_use) {
        if let (Op::Variable(variable), Phase::Forward) = (&node.op, node.origin.phase)
            && module.source_op(node).hint.devices.is_none()
        {
            let mesh = &homes.get(&variable.name)?.placement.mesh;
            uses.push((at, stages.iter().position(|stage| stage.grid() == mesh)?));
        }
    }
    let start = |stage| uses.iter().filter(|(_, home)| *home >= stage).map(|(at, _)| *at).min();
    (!uses.is_empty()).then(|| (1..stages.len()).map_while(start).collect())
}

/// The first node of each stage after the first, which has the `head` to do too.
fn balanced_starts(
    module: &Module,
    work: &[(NodeId, &Node)],
    head: &[(NodeId, &Node)],
    shares: &[u32],
) -> Vec<usize> {
    // Each value is alive from its making, or a source from its first read, to its last read.
    let mut spans: Vec<Option<(usize, usize)>> = vec![None; module.nodes.len()];
    for (at, (id, node)) in work.iter().enumerate() {
        spans[id.index()] = Some((at, at));
        for input in node.inputs.iter().filter(|&&input| !matches!(module[input].op, Op::Input(_)))
        {
            spans[input.index()].get_or_insert((at, at)).1 = at;
        }
    }
    let mut change = vec![0i128; work.len() + 1];
    for (span, node) in spans.iter().zip(&module.nodes) {
        if let Some((first, last)) = span {
            change[first + 1] += node.ty.bytes() as i128;
            change[last + 1] -= node.ty.bytes() as i128;
        }
    }
    // Before each node: the cost so far, and the bytes that would cross a cut there.
    let flops = |node: &Node| node.op.rules().flops(&module.signature(node)) as f64;
    let mut cost: f64 = head.iter().map(|(_, node)| flops(node)).sum();
    let (mut cuts, mut crossing) = (Vec::new(), 0);
    for (at, (id, node)) in work.iter().enumerate() {
        crossing += change[at];
        cuts.push((id.index(), cost, crossing));
        cost += flops(node);
    }

    // The first stage keeps the lookup whose table the head reads.
    let first_matmul = work.iter().position(|(_, node)| node.op.is_matmul());
    let earliest = first_matmul.filter(|_| !head.is_empty()).unwrap_or(1);
    let per_share = cost / shares.iter().map(|&share| f64::from(share)).sum::<f64>();
    let (mut starts, mut ideal, mut left) =
        (Vec::new(), 0.0, cuts.get(earliest..).unwrap_or_default());
    for &share in &shares[..shares.len() - 1] {
        ideal += per_share * f64::from(share);
        let miss = |at: usize| (left[at].1 - ideal).abs();
        let allowed = (0..left.len()).map(miss).fold(f64::INFINITY, f64::min)
            + TOLERANCE * cost / shares.len() as f64;
        let near = (0..left.len()).filter(|&at| miss(at) <= allowed);
        let Some(best) =
            near.min_by(|&a, &b| left[a].2.cmp(&left[b].2).then(miss(a).total_cmp(&miss(b))))
        else {
            break;
        };
        starts.push(left[best].0);
        left = &left[best + 1..];
    }
    starts
}
