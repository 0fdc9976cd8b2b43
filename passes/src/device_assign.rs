//! DeviceAssign: gives every op its devices, from its hint or the default, and its split.
//!
//! Inputs and constants *float*: they are made afresh wherever and however they are read, so they
//! are never transferred and couple nothing.

use std::borrow::Cow;
use std::collections::HashMap;

use hetr_graph::op::Composite;
use hetr_graph::program::Capabilities;
use hetr_graph::{
    DEVICE_KINDS, Device, DeviceKind, Devices, Emitter, Hint, Module, Node, NodeId, Op, Placement,
    Val,
};

use crate::choice::Choice;
use crate::placed::{Assignment, Homes, Placed};
use crate::propagate::propagate;
use crate::verify;

/// `hints` has one entry per source op. A variable that is in `homes` stays where it is. An op that
/// one of its devices cannot run, by the `capabilities` of their kinds, goes to a CPU.
pub fn device_assign(
    module: &Module,
    hints: &[Hint],
    default: &Device,
    homes: &Homes,
    capabilities: &dyn Fn(DeviceKind) -> Option<Capabilities>,
) -> Placed {
    let kinds = DEVICE_KINDS.iter().filter_map(|&(kind, _)| Some((kind, capabilities(kind)?)));
    let limited = Vec::from_iter(kinds.filter(|(_, own)| own.emulates.is_some()));
    let default = Devices::from(default.clone());
    let hint = |node: &Node| hints[node.origin.source_op.index()].devices.as_deref();
    let assign = |module: &Module| {
        let floats = |node: &Node| {
            let source =
                if let Op::Broadcast(_) = node.op { &module[node.inputs[0]] } else { node };
            match source.op {
                Op::Constant(_) | Op::Iota(_) => true,
                Op::Input(_) => hint(source).is_none() && hint(node).is_none(),
                _ => false,
            }
        };
        let devices =
            module.nodes.iter().map(|node| (!floats(node)).then(|| hint(node).unwrap_or(&default)));
        let devices = Vec::from_iter(devices);
        let stand_ins = Vec::from_iter(module.nodes.iter().zip(&devices).map(|(node, devices)| {
            let (devices, types) = (devices.as_ref()?, module.signature(node));
            let mut unable = limited.iter().filter(|(_, own)| !own.runs(&node.op, &types));
            let first =
                unable.find_map(|(kind, _)| devices.iter().find(|own| own.kind() == *kind))?;
            let cpu = devices.iter().find(|device| !device.is_accelerator());
            Some(Devices::from(cpu.cloned().unwrap_or_else(|| cpu_beside(first))))
        }));
        let devices =
            devices.into_iter().zip(&stand_ins).map(|(own, other)| other.as_ref().or(own));
        propagate(module, &Vec::from_iter(devices), homes)
    };
    let (mut module, mut assignments) = (Cow::Borrowed(module), assign(module));
    while let Some(simpler) = without_split_norms(&module, &assignments) {
        (assignments, module) = (assign(&simpler), Cow::Owned(simpler));
    }

    let module = &*module;
    let mut output =
        Output { module, placed: Placed::blank(module), moved: Vec::new(), copies: HashMap::new() };
    for (node, assignment) in module.nodes.iter().zip(assignments) {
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

/// The CPUs that would get ops of `module` if one of `devices` ran it alone.
pub fn stand_ins(
    module: &Module,
    devices: &[Device],
    capabilities: &dyn Fn(DeviceKind) -> Option<Capabilities>,
) -> Vec<Device> {
    let lacks = |kind: &DeviceKind| {
        capabilities(*kind).is_some_and(|own| {
            module.nodes.iter().any(|node| !own.runs(&node.op, &module.signature(node)))
        })
    };
    let limited = Vec::from_iter(DEVICE_KINDS.iter().map(|(kind, _)| *kind).filter(lacks));
    devices.iter().filter(|device| limited.contains(&device.kind())).map(cpu_beside).collect()
}

fn cpu_beside(device: &Device) -> Device {
    device.host().and_then(|host| Device::cpu(0).on(host).ok()).unwrap_or_default()
}

/// `module` with each layer norm whose axis is split as its decomposition, whose sums are then
/// reduced like any others. `None` if there is no such norm.
fn without_split_norms(module: &Module, assignments: &[Option<Assignment>]) -> Option<Module> {
    let split_norm = |(id, node): (NodeId, &Node)| match (&node.op, &assignments[id.index()]) {
        (Op::LayerNorm(norm), Some(own)) if !own.placement.cuts[norm.axis].is_whole() => {
            Some(norm.clone())
        }
        _ => None,
    };
    module.iter().find_map(split_norm)?;
    let (emitter, mut values) = (Emitter::new(module.blank()), Vec::<Val<'_>>::new());
    for (id, node) in module.iter() {
        let operands = Vec::from_iter(node.inputs.iter().map(|input| values[input.index()]));
        emitter.set_origin(node.origin);
        values.push(match split_norm((id, node)) {
            Some(norm) => norm.decompose(&operands, &node.ty),
            None => emitter.push(node.op.clone(), &operands, node.ty.clone()),
        });
    }
    let results = module.results.iter().map(|result| values[result.index()].id).collect();
    Some(emitter.finish(results))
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
