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

    /// The size of the value of `id` if that is a transfer between devices, and otherwise 0.
    pub fn travelling_bytes(&self, id: NodeId) -> usize {
        self.remote_transfer(id).map_or(0, |_| self.module[id].ty.bytes())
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
        } else if let Some(micro_batch) = node.origin.micro_batch {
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
