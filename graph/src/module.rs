//! The graph that passes read and write: positional ops on integer shapes.
//!
//! Nodes stand in the order in which they run, so every operand precedes its readers and no pass
//! needs to recurse.

use std::fmt;
use std::ops::Index;
use std::panic::Location;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::op::Signature;
use crate::{DType, Elementwise, GraphError, Hint, Line, Listing, Op, Prefix, Type};

/// A node of a [`Module`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    /// The node at this position.
    pub fn new(index: usize) -> Self {
        Self(u32::try_from(index).expect("memory runs out before ids do"))
    }

    /// The position in the module.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

/// An op as the user wrote it. Many nodes may stem from one: its gradient, its micro-batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SourceOpId(pub(crate) u32);

impl SourceOpId {
    /// The position in the list of source ops.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The name and hints of an op as the user wrote it.
#[derive(Clone, Debug)]
pub struct SourceOp {
    /// The enclosing scopes and the op's own name, joined by dots.
    pub name: String,
    /// The line of the user's program that made it, if one did.
    pub location: Option<&'static Location<'static>>,
    /// What was said about it.
    pub hint: Hint,
    /// An earlier source op whose devices it shares unless it has its own.
    pub follows: Option<SourceOpId>,
}

impl fmt::Display for SourceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.location {
            Some(at) => write!(f, "{} at {}:{}", self.name, at.file(), at.line()),
            None => f.write_str(&self.name),
        }
    }
}

/// The part of a training step that a node belongs to. It guides placement and order, and never
/// changes a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Phase {
    /// It does not depend on a gradient.
    Forward,
    /// Autodiff made it.
    Backward,
    /// It uses gradients, or follows a variable.
    Update,
}

/// Why a node exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The op whose hints it takes.
    pub source_op: SourceOpId,
    /// The part of the step.
    pub phase: Phase,
    /// The micro-batch, if it works on one.
    pub micro_batch: Option<u32>,
}

/// An op applied to earlier nodes.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// Its operands.
    pub inputs: Vec<NodeId>,
    /// The type of its value.
    pub ty: Type,
    /// Why it exists.
    pub origin: Origin,
}

/// One call's work. Its roots are its results and the nodes that have an effect.
#[derive(Clone, Debug)]
pub struct Module {
    /// The nodes, in order.
    pub nodes: Vec<Node>,
    /// The values that the call returns.
    pub results: Vec<NodeId>,
    /// Indexed by [`SourceOpId`].
    pub source_ops: Arc<Vec<SourceOp>>,
    /// Indexed by [`AxisId`](crate::AxisId).
    pub axis_names: Arc<Vec<String>>,
    /// Set if it is only the first part of a call, whose results [decide shapes](crate::Binding::advance).
    pub prefix: Option<Arc<Prefix>>,
}

impl Index<NodeId> for Module {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Module {
    /// A module with the same source ops and axes and no nodes, for a pass to fill.
    pub fn blank(&self) -> Self {
        let (source_ops, axis_names) = (self.source_ops.clone(), self.axis_names.clone());
        Self {
            nodes: Vec::new(),
            results: Vec::new(),
            source_ops,
            axis_names,
            prefix: self.prefix.clone(),
        }
    }

    /// Appends a node.
    pub fn push(&mut self, node: Node) -> NodeId {
        self.nodes.push(node);
        NodeId::new(self.nodes.len() - 1)
    }

    /// The nodes with their ids, in order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId::new(index), node))
    }

    /// The source op that `node` stems from.
    pub fn source_op(&self, node: &Node) -> &SourceOp {
        &self.source_ops[node.origin.source_op.index()]
    }

    /// The types around `node`.
    pub fn signature<'a>(&'a self, node: &'a Node) -> Signature<'a> {
        Signature {
            operands: node.inputs.iter().map(|&id| &self[id].ty).collect(),
            result: &node.ty,
        }
    }

    /// Whether `node` casts a low-precision value to the dtype that ops on it compute in.
    pub fn is_widening(&self, node: &Node) -> bool {
        let widens = |from: DType| from.is_low_precision() && from.widened() == node.ty.dtype;
        node.op == Op::Elementwise(Elementwise::Cast) && widens(self[node.inputs[0]].ty.dtype)
    }

    /// Whether `node` is a variable, or one that has been rounded to a low precision.
    pub fn is_parameter(&self, node: &Node) -> bool {
        let rounds = node.op == Elementwise::Cast.into() && node.ty.dtype.is_low_precision();
        let source = if rounds { &self[node.inputs[0]] } else { node };
        matches!(source.op, Op::Variable(_)) && source.origin.source_op == node.origin.source_op
    }

    /// What `id` is a broadcast of, and the axis that each axis of that has become.
    pub fn broadcast_base(&self, mut id: NodeId) -> (NodeId, Vec<usize>) {
        let mut axes = Vec::from_iter(0..self[id].ty.rank());
        while let Op::Broadcast(broadcast) = &self[id].op {
            (id, axes) = (self[id].inputs[0], crate::op::pick(&axes, &broadcast.axes));
        }
        (id, axes)
    }

    /// The hint of each source op, with the devices of followers filled in.
    pub fn hints(&self) -> Vec<Hint> {
        let mut hints: Vec<Hint> = Vec::with_capacity(self.source_ops.len());
        for source_op in self.source_ops.iter() {
            let mut hint = source_op.hint.clone();
            if let (None, Some(leader)) = (&hint.devices, source_op.follows) {
                hint.devices = hints[leader.index()].devices.clone();
            }
            hints.push(hint);
        }
        hints
    }

    /// For each node, whether it or something that it is computed from is a `source`.
    pub fn depends_on(&self, source: impl Fn(&Node) -> bool) -> Vec<bool> {
        let mut depends: Vec<bool> = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            depends.push(source(node) || node.inputs.iter().any(|input| depends[input.index()]));
        }
        depends
    }

    /// The nodes at `order`, renumbered in that order. It must list operands before their readers,
    /// and all results.
    pub fn reordered(mut self, order: impl IntoIterator<Item = NodeId>) -> Self {
        let mut nodes: Vec<_> = std::mem::take(&mut self.nodes).into_iter().map(Some).collect();
        let mut moved = vec![None; nodes.len()];
        let renumber = |moved: &[Option<NodeId>], ids: &mut [NodeId]| {
            ids.iter_mut().for_each(|id| *id = moved[id.index()].expect("operands come first"));
        };
        for id in order {
            let mut node = nodes[id.index()].take().expect("each node is listed once");
            renumber(&moved, &mut node.inputs);
            moved[id.index()] = Some(self.push(node));
        }
        renumber(&moved, &mut self.results);
        self
    }

    /// Without the nodes that no root depends on.
    pub fn pruned(self) -> Self {
        let mut live = vec![false; self.nodes.len()];
        self.results.iter().for_each(|id| live[id.index()] = true);
        for (id, node) in self.iter().rev() {
            live[id.index()] |= node.op.has_effect();
            if live[id.index()] {
                node.inputs.iter().for_each(|input| live[input.index()] = true);
            }
        }
        self.reordered((0..live.len()).filter(|&index| live[index]).map(NodeId::new))
    }

    /// Checks the order of the nodes and each op's shape rule.
    pub fn check(&self) -> Result<(), GraphError> {
        self.iter().try_for_each(|(id, node)| {
            let checked = match node.inputs.iter().find(|&&input| input >= id) {
                Some(input) => Err(format!("{id} reads {input}, which comes later")),
                None => node
                    .op
                    .as_read(&self.signature(node), |types| node.op.check(types, &self.axis_names)),
            };
            checked
                .map_err(|problem| GraphError::Op { op: self.source_op(node).to_string(), problem })
        })
    }

    /// One line for `id`, with no note.
    pub fn line(&self, id: NodeId) -> Line {
        let node = &self[id];
        Line {
            id: id.to_string(),
            op: node.op.to_string(),
            inputs: node.inputs.iter().map(NodeId::to_string).collect(),
            ty: node.op.has_value().then(|| node.ty.describe(&self.axis_names)),
            note: String::new(),
            group: None,
        }
    }

    /// The module as text or DOT, with a note on each node.
    pub fn listing(&self, note: impl Fn(NodeId) -> String) -> Listing {
        let lines = self.iter().map(|(id, _)| Line { note: note(id), ..self.line(id) }).collect();
        Listing { lines, results: self.results.iter().map(NodeId::to_string).collect() }
    }
}
