//! Calls in which computed values decide shapes. Such a call runs in stages: each *prefix* computes the
//! values that binding is waiting for, and hands on what later stages would otherwise compute again.
//!
//! Every stage is bound anew, so a value is known by the [`Digest`] of the ops that make it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use crate::fold::Digest;
use crate::op::Input;
use crate::{Array, Binding, Emitter, Module, Node, NodeId, Op};

/// What a module that is only the first part of a call does for the rest.
#[derive(Debug)]
pub struct Prefix {
    /// Its first results, which decide shapes.
    deciding: Vec<Digest>,
    /// Its other results, which later stages are fed.
    handed: Vec<Digest>,
    /// Its checks of indices.
    checks: Vec<Digest>,
}

fn input_name(digest: Digest) -> String {
    format!("earlier stage {digest:032x}")
}

impl Binding {
    /// Takes in the `results` of the prefix that this binding gave. Returns the further inputs that
    /// its modules now have.
    pub fn advance(&mut self, prefix: &Prefix, mut results: Vec<Array>) -> Vec<(String, Array)> {
        let handed = results.split_off(prefix.deciding.len());
        self.computed
            .extend(prefix.deciding.iter().copied().zip(results.into_iter().map(Arc::new)));
        self.done.extend(prefix.handed.iter().chain(&prefix.checks));
        self.stages += 1;
        prefix.handed.iter().copied().map(input_name).zip(handed).collect()
    }

    /// Has its modules compute everything from the call's own inputs again.
    pub fn forget_handed(&mut self) {
        self.done.clear();
    }
}

/// The whole module with these `results`, or else the prefix for the values that are wanted. What
/// binding has not come to will read the nodes that are `live`.
pub fn finish(
    emitter: Emitter,
    binding: &Binding,
    results: Vec<NodeId>,
    live: Vec<NodeId>,
) -> Module {
    let (wanted, kept) = (emitter.folder.wanted(), emitter.folder.kept());
    if wanted.is_empty() && binding.done.is_empty() {
        return emitter.finish(results);
    }
    let digests = emitter.folder.digests(&emitter.module()).to_vec();
    let mut module = emitter.finish(results);
    for (node, digest) in
        module.nodes.iter_mut().zip(&digests).filter(|(_, own)| binding.done.contains(own))
    {
        // A check that has passed becomes an input that nothing reads.
        (node.op, node.inputs) =
            (Input { name: input_name(*digest), start: Vec::new() }.into(), Vec::new());
    }
    if wanted.is_empty() {
        return module;
    }

    let checks = module.iter().filter(|(_, node)| matches!(node.op, Op::CheckIndex(_)));
    let checks = Vec::from_iter(checks.map(|(id, _)| id));
    let handed = handed_on(&module, wanted.iter().chain(&checks), live.into_iter().chain(kept));
    let of = |ids: &[NodeId]| ids.iter().map(|id| digests[id.index()]).collect();
    module.prefix =
        Some(Arc::new(Prefix { deciding: of(&wanted), handed: of(&handed), checks: of(&checks) }));
    module.results = [wanted, handed].concat();
    // It changes no variable, so the rest of the call sees the same weights and draws.
    for node in module.nodes.iter_mut().filter(|node| matches!(node.op, Op::Assign(_))) {
        (node.op, node.inputs) =
            (Input { name: String::new(), start: Vec::new() }.into(), Vec::new());
    }
    module
}

/// The last values on the way to the `live` ones that are computed for `roots` anyway. Views are left
/// out, and so is what stems from weights alone, which may be large and is already on its device.
fn handed_on<'a>(
    module: &Module,
    roots: impl Iterator<Item = &'a NodeId>,
    live: impl Iterator<Item = NodeId>,
) -> Vec<NodeId> {
    let mut is_computed = vec![false; module.nodes.len()];
    roots.for_each(|root| is_computed[root.index()] = true);
    let mut calls = HashSet::new();
    let call =
        |node: &Node| Some((node.op.rules().results().into_iter().next()?, node.inputs.clone()));
    for (id, node) in module.iter().rev() {
        if is_computed[id.index()] {
            node.inputs.iter().for_each(|input| is_computed[input.index()] = true);
            calls.extend(call(node));
        }
    }
    let is_fed = module.depends_on(|node| matches!(node.op, Op::Input(_)));
    let (mut waiting, mut handed) = (BTreeSet::from_iter(live), Vec::new());
    while let Some(id) = waiting.pop_last() {
        let node = &module[id];
        let is_free = matches!(node.op, Op::Broadcast(_) | Op::Reshape(_) | Op::Identity(_))
            || module.is_widening(node)
            || node.inputs.is_empty();
        let is_there =
            is_computed[id.index()] || call(node).is_some_and(|own| calls.contains(&own));
        if is_there && !is_free && is_fed[id.index()] {
            handed.push(id);
        } else if is_fed[id.index()] {
            waiting.extend(&node.inputs);
        }
    }
    handed
}
