//! Communication: puts transfers on each edge whose two ends disagree, once per value and
//! destination. Afterwards every operand is placed as its reader needs it.

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::op::Identity;
use hetr_graph::{Kind, Mesh, Node, NodeId, Op, Origin, Placement, Shard};

use crate::placed::{Assignment, Placed};
use crate::transfer::{Transfer, route};
use crate::verify;

/// A result is fetched from wherever it lies, so it needs a transfer only to combine its partials.
pub fn communication(placed: &Placed) -> Placed {
    let mut output = Output { placed: Placed::blank(&placed.module), arrived: HashMap::new() };
    let mut moved: Vec<NodeId> = Vec::with_capacity(placed.assignments.len());
    for (node, assignment) in placed.module.nodes.iter().zip(&placed.assignments) {
        let operands = node.inputs.iter().zip(&assignment.operands);
        let operand = |(input, need): (&NodeId, &Placement)| {
            let mut value = moved[input.index()];
            if matches!(node.op, Op::Assign(_)) && *input != node.inputs[0] {
                value = output.agreed(value, need, node.origin);
            }
            output.bring(value, need, node.origin)
        };
        let inputs = operands.map(operand).collect();
        moved.push(output.placed.push(Node { inputs, ..node.clone() }, assignment.clone()));
    }
    for &result in &placed.module.results {
        let need = placed.placement(result).clone().complete();
        let id = output.bring(moved[result.index()], &need, placed.module[result].origin);
        output.placed.module.results.push(id);
    }
    debug_assert_eq!(verify::connected(&output.placed), Ok(()));
    // A broadcast that was made again may have no reader left.
    output.placed.part(0..placed.module.results.len(), |_, _| true)
}

struct Output {
    placed: Placed,
    arrived: HashMap<(NodeId, Placement, Option<Origin>), NodeId>,
}

impl Output {
    /// Kinds of device round differently. So that the replicas of a variable at `home` stay
    /// identical, a new value that several kinds have computed is taken from one device.
    fn agreed(&mut self, value: NodeId, home: &Placement, reader: Origin) -> NodeId {
        let (from, ty) = (self.placed.placement(value), &self.placed.module[value].ty);
        let may_differ = ty.dtype.kind() == Kind::Float
            && !home.replicated_axes().is_empty()
            && from.replicated_axes().to_vec().into_iter().any(|axis| from.mesh.mixes_kinds(axis));
        if !may_differ {
            return value;
        }
        let first = Arc::new(Mesh::line([from.mesh.devices[0].clone()].into()));
        self.bring(value, &Placement::replicated(first, ty), reader)
    }

    /// The broadcast `value` made again as `need`, so that only its operand travels.
    fn repeat(
        &mut self,
        value: NodeId,
        axes: &[usize],
        need: &Placement,
        reader: Origin,
    ) -> NodeId {
        let key = (value, need.clone(), None);
        if let Some(&made) = self.arrived.get(&key) {
            return made;
        }
        let cuts = axes.iter().map(|&axis| need.cuts[axis].clone()).collect();
        let (operand, node) =
            (Placement { cuts, ..need.clone() }, self.placed.module[value].clone());
        let inputs = vec![self.bring(node.inputs[0], &operand, reader)];
        let assignment = Assignment {
            cuts: need.cuts.clone(),
            placement: need.clone(),
            operands: vec![operand],
        };
        let made = self.placed.push(Node { inputs, ..node }, assignment);
        self.arrived.insert(key, made);
        made
    }

    /// A node that has the value of `value`, placed as `need`.
    fn bring(&mut self, value: NodeId, need: &Placement, reader: Origin) -> NodeId {
        let from = self.placed.placement(value);
        if from == need {
            return value;
        }
        let node = &self.placed.module[value];
        if let Op::Broadcast(broadcast) = &node.op
            && node.ty.elements() > self.placed.module[node.inputs[0]].ty.elements()
            && from.mesh == need.mesh
            && from.partial.or(need.partial).is_empty()
            && !(Transfer { from, to: need }).is_local()
        {
            return self.repeat(value, &broadcast.axes.clone(), need, reader);
        }
        // A parameter is sharded to save memory, so a gathered copy must not outlive its one use.
        let sharding = self
            .placed
            .module
            .source_op(node)
            .hint
            .devices
            .as_ref()
            .and_then(|devices| devices.sharding());
        let is_sharded = matches!(sharding, Some((Shard::Parameters, _)))
            && self.placed.module.is_parameter(node);
        // Nor must a shard with halos, unless lowering can make the shard itself a part of it.
        let mut inner = need
            .region(0)
            .into_iter()
            .zip(&need.cuts)
            .skip_while(|(part, cut)| part.len() == 1 && cut.halos.is_none())
            .skip(1);
        let is_copy = inner.any(|(_, cut)| cut.halos.is_some());
        let user = (is_sharded || is_copy).then_some(reader);

        route(from, need).into_iter().fold(value, |at, stop| {
            *self.arrived.entry((value, stop.clone(), user)).or_insert_with(|| {
                let Node { ty, origin, .. } = &self.placed.module[at];
                let node = Node {
                    op: Identity::Transfer.into(),
                    inputs: vec![at],
                    ty: ty.clone(),
                    origin: *origin,
                };
                let operands = vec![self.placed.placement(at).clone()];
                self.placed
                    .push(node, Assignment { cuts: stop.cuts.clone(), placement: stop, operands })
            })
        })
    }
}
