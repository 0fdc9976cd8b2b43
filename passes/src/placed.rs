//! A module whose nodes all have a placement.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use hetr_graph::op::Identity;
use hetr_graph::{
    Cut, Device, Line, Listing, Module, Node, NodeId, Op, Placement, Region, SourceOpId, Type,
};
use indexmap::{IndexMap, IndexSet};

use crate::transfer::Transfer;

/// Where one node runs.
#[derive(Clone, Debug)]
pub struct Assignment {
    /// Where its value ends up.
    pub placement: Placement,
    /// Where it needs each operand.
    pub operands: Vec<Placement>,
    /// The split of each of its factors.
    pub cuts: Vec<Cut>,
}

/// An op that exchanges parts of its operands and results itself. `shared` are the mesh axes that
/// split both of its [crossing](hetr_graph::op::Exchanged::crossing) factors.
pub(crate) enum Crossing {
    /// Attention on split queries or keys. The axes `apart` split only the keys.
    Ring { shared: Vec<usize>, apart: Vec<usize> },
    /// Tokens go to their experts, and come back.
    Dispatch { shared: Vec<usize> },
}

/// Where a variable lives between calls.
#[derive(Clone, Debug)]
pub struct Home {
    /// The op that made it.
    pub source_op: SourceOpId,
    /// Its type.
    pub ty: Type,
    /// Its shards.
    pub placement: Placement,
}

/// Homes by the variable's name.
pub type Homes = IndexMap<String, Home>;

/// A module and, beside each node, its assignment.
#[derive(Clone, Debug)]
pub struct Placed {
    /// The ops, still on whole tensors.
    pub module: Module,
    /// One per node.
    pub assignments: Vec<Assignment>,
}

impl Placed {
    pub(crate) fn blank(module: &Module) -> Self {
        Self { module: module.blank(), assignments: Vec::new() }
    }

    pub(crate) fn push(&mut self, node: Node, assignment: Assignment) -> NodeId {
        self.assignments.push(assignment);
        self.module.push(node)
    }

    /// The same nodes in another order.
    pub(crate) fn reordered(self, order: Vec<NodeId>) -> Self {
        let mut assignments: Vec<_> = self.assignments.into_iter().map(Some).collect();
        let assignments = order.iter().filter_map(|id| assignments[id.index()].take()).collect();
        Self { module: self.module.reordered(order), assignments }
    }

    /// The part that computes the results at `positions` and the effects that it `keeps`, placed as
    /// in the whole.
    pub fn part(
        mut self,
        positions: std::ops::Range<usize>,
        keeps: impl Fn(&Module, &Node) -> bool,
    ) -> Self {
        self.module.results = self.module.results[positions].to_vec();
        let mut live = vec![false; self.assignments.len()];
        self.module.results.iter().for_each(|id| live[id.index()] = true);
        for (id, node) in self.module.iter().rev() {
            live[id.index()] |= node.op.has_effect() && keeps(&self.module, node);
            if live[id.index()] {
                node.inputs.iter().for_each(|input| live[input.index()] = true);
            }
        }
        self.reordered((0..live.len()).filter(|&index| live[index]).map(NodeId::new).collect())
    }

    /// Where the value of `id` ends up.
    pub fn placement(&self, id: NodeId) -> &Placement {
        &self.assignments[id.index()].placement
    }

    /// What `id` moves, if it is a transfer.
    pub(crate) fn transfer(&self, id: NodeId) -> Option<Transfer<'_>> {
        let Assignment { placement, operands, .. } = &self.assignments[id.index()];
        let is_transfer = self.module[id].op == Op::Identity(Identity::Transfer);
        is_transfer.then(|| Transfer { from: &operands[0], to: placement })
    }

    /// The same, if something leaves a device in it.
    pub(crate) fn remote_transfer(&self, id: NodeId) -> Option<Transfer<'_>> {
        self.transfer(id).filter(|transfer| !transfer.is_local())
    }

    /// How `id` exchanges what its parts need, if it does that itself.
    pub(crate) fn crossing(&self, id: NodeId) -> Option<Crossing> {
        let (node, operands) = (&self.module[id], &self.assignments[id.index()].operands);
        let (is_ring, own, other) = match node.op {
            Op::Attention(_) | Op::AttentionAt(_) | Op::AttentionGrad(_) => {
                let along = |at: usize| {
                    operands[at]
                        .cuts
                        .iter()
                        .rev()
                        .nth(1)
                        .into_iter()
                        .flat_map(|cut| cut.along.clone())
                };
                (true, Vec::from_iter(along(0)), Vec::from_iter(along(1)))
            }
            Op::PagedAttention(_) => (true, Vec::new(), operands[1].cuts[1].along.clone()),
            Op::Experts(_) | Op::ExpertsGrad(_) => {
                (false, operands[0].split_axes().to_vec(), operands[3].cuts[0].along.clone())
            }
            _ => return None,
        };
        let (shared, apart): (Vec<_>, _) = other.iter().partition(|axis| own.contains(axis));
        match is_ring {
            true => (own.len() + other.len() > 0).then_some(Crossing::Ring { shared, apart }),
            false => (!shared.is_empty()).then_some(Crossing::Dispatch { shared }),
        }
    }

    /// The kind and the size of what `id` moves between devices, if anything. That is the whole of
    /// each value, but only the halos of a halo exchange.
    pub(crate) fn traffic(&self, id: NodeId) -> Option<(&'static str, usize)> {
        let node = &self.module[id];
        if let Some(transfer) = self.remote_transfer(id) {
            let elements =
                if transfer.is_halo() { transfer.halo_elements() } else { node.ty.elements() };
            return Some((transfer.name(), elements.saturating_mul(node.ty.dtype.size())));
        }
        let bytes = |operand: usize| self.module[node.inputs[operand]].ty.bytes();
        // One of the results of an op stands for all.
        let is_first = node.op.rules().results().first().is_none_or(|first| *first == node.op);
        let passes =
            if matches!(node.op, Op::AttentionGrad(_) | Op::ExpertsGrad(_)) { 2 } else { 1 };
        match self.crossing(id).filter(|_| is_first)? {
            Crossing::Ring { shared, .. } if !shared.is_empty() => {
                Some(("ring", passes * (bytes(1) + bytes(2))))
            }
            Crossing::Ring { apart, .. } if !apart.is_empty() && passes == 1 => {
                Some(("merge", node.ty.bytes()))
            }
            Crossing::Ring { .. } => None,
            Crossing::Dispatch { .. } => Some(("dispatch", bytes(0) * (passes + 1))),
        }
    }

    /// That size, or 0.
    pub fn travelling_bytes(&self, id: NodeId) -> usize {
        self.traffic(id).map_or(0, |(_, bytes)| bytes)
    }

    /// The devices in use, in order.
    pub fn devices(&self) -> BTreeSet<Device> {
        let meshes: IndexSet<_> =
            self.assignments.iter().map(|assignment| &assignment.placement.mesh).collect();
        meshes.iter().flat_map(|mesh| mesh.devices.iter().cloned()).collect()
    }

    /// A hash of the ops and their places, which is the same in every process of one program.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for (node, Assignment { placement, operands, .. }) in
            self.module.nodes.iter().zip(&self.assignments)
        {
            (&node.op, &node.inputs, &node.ty, placement, operands).hash(&mut hasher);
        }
        self.module.results.hash(&mut hasher);
        BTreeMap::from_iter(crate::compress::compressions(self)).hash(&mut hasher);
        hasher.finish()
    }

    /// The results that `device` hands in, each as its position and the box of it.
    pub fn results_on(&self, device: &Device) -> impl Iterator<Item = (usize, Region)> {
        self.module.results.iter().enumerate().filter_map(move |(position, &id)| {
            let placement = self.placement(id);
            let member = placement.mesh.devices.get_index_of(device)?;
            placement.is_first_replica(member).then(|| (position, placement.region(member)))
        })
    }

    /// The variables in use.
    pub fn homes(&self) -> Homes {
        let home = |(id, node): (NodeId, &Node)| {
            let Op::Variable(variable) = &node.op else { return None };
            let placement = self.placement(id).clone();
            Some((
                variable.name.clone(),
                Home { source_op: node.origin.source_op, ty: node.ty.clone(), placement },
            ))
        };
        self.module.iter().filter_map(home).collect()
    }

    /// The placement of the first node that computes `source_op`, if one does.
    pub fn placement_of(&self, source_op: SourceOpId) -> Option<&Placement> {
        let mut nodes = self.module.iter();
        let found = nodes
            .find(|(id, node)| node.origin.source_op == source_op && self.transfer(*id).is_none());
        found.map(|(id, _)| self.placement(id))
    }

    /// The line of `id`, noted with its placement.
    pub(crate) fn line(&self, id: NodeId) -> Line {
        let (node, mut line) = (&self.module[id], self.module.line(id));
        line.note = self.placement(id).describe(&node.ty, &self.module.axis_names);
        if let Some(transfer) = self.transfer(id) {
            line.op = transfer.name().into();
            return line;
        }
        if let Some((kind, _)) = self.traffic(id) {
            line.note += &format!(", by {kind}");
        }
        if let Some(micro_batch) = node.origin.micro_batch {
            line.note += &format!(", micro-batch {micro_batch}");
        }
        line
    }

    /// The module as text or DOT.
    pub fn listing(&self) -> Listing {
        let lines = self.module.iter().map(|(id, _)| self.line(id)).collect();
        Listing { lines, results: self.module.results.iter().map(NodeId::to_string).collect() }
    }
}
