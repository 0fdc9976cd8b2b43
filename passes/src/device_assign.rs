//! DeviceAssign: gives every op its devices, from its hint or the default, and its split.
//!
//! Inputs and constants *float*: they are made afresh wherever and however they are read, so they
//! are never transferred and couple nothing.

use std::collections::HashMap;

use hetr_graph::{Device, Devices, Hint, Module, Node, NodeId, Op, Placement};

use crate::placed::{Homes, Placed};
use crate::propagate::{Choice, propagate};
use crate::verify;

/// `hints` has one entry per source op. A variable that is in `homes` stays where it is.
pub fn device_assign(module: &Module, hints: &[Hint], default: &Device, homes: &Homes) -> Placed {
    let default = Devices::from(default.clone());
    let hint = |node: &Node| hints[node.origin.source_op.index()].devices.as_deref();
    let floats = |node: &Node| {
        let source = if let Op::Broadcast(_) = node.op { &module[node.inputs[0]] } else { node };
        match source.op {
            Op::Constant(_) | Op::Iota(_) => true,
            Op::Input(_) => hint(source).is_none() && hint(node).is_none(),
            _ => false,
        }
    };
    let devices: Vec<_> = module
        .nodes
        .iter()
        .map(|node| (!floats(node)).then(|| hint(node).unwrap_or(&default)))
        .collect();

    let mut output =
        Output { module, placed: Placed::blank(module), moved: Vec::new(), copies: HashMap::new() };
    for (node, assignment) in module.nodes.iter().zip(propagate(module, &devices, homes)) {
        let moved = assignment.map(|assignment| {
            let inputs = output.operands(node, &assignment.operands);
            output.placed.push(Node { inputs, ..node.clone() }, assignment)
        });
        output.moved.push(moved);
    }
    for &result in &module.results {
        let mesh = hint(&module[result]).unwrap_or(&default).grid().clone();
        let id = output.read(result, &Placement::replicated(mesh, &module[result].ty));
        output.placed.module.results.push(id);
    }
    debug_assert_eq!(verify::placed(&output.placed), Ok(()));
    output.placed
}

struct Output<'a> {
    module: &'a Module,
    placed: Placed,
    /// `None` for a node that floats.
    moved: Vec<Option<NodeId>>,
    copies: HashMap<(NodeId, Placement), NodeId>,
}

impl Output<'_> {
    fn operands(&mut self, node: &Node, needs: &[Placement]) -> Vec<NodeId> {
        node.inputs.iter().zip(needs).map(|(&input, need)| self.read(input, need)).collect()
    }

    /// The node that a reader of `id` reads: `id` itself, or a copy placed as `need`.
    fn read(&mut self, id: NodeId, need: &Placement) -> NodeId {
        if let Some(moved) = self.moved[id.index()] {
            return moved;
        }
        let key = (id, need.clone());
        if let Some(&copy) = self.copies.get(&key) {
            return copy;
        }
        let node = &self.module[id];
        let assignment = Choice::like(self.module, node, need).into_assignment(self.module, node);
        let inputs = self.operands(node, &assignment.operands);
        let copy = self.placed.push(Node { inputs, ..node.clone() }, assignment);
        self.copies.insert(key, copy);
        copy
    }
}
