//! Distributed: clones each op once per member of its mesh.

use std::sync::Arc;

use hetr_graph::{Device, Line, Listing, NodeId, Op, Type};

use crate::placed::Placed;

/// One device's copy of a node.
#[derive(Clone, Debug)]
pub struct Cloned {
    pub node: NodeId,
    /// The device's place in the node's mesh. `None` if it only sends to a transfer.
    pub member: Option<usize>,
    pub op: Op,
    pub ty: Type,
}

/// The work of one child transformer, in the global order.
#[derive(Clone, Debug)]
pub struct Child {
    pub device: Device,
    pub clones: Vec<Cloned>,
}

/// A placed module, and each device's share of it.
#[derive(Clone, Debug)]
pub struct Distributed {
    /// What was cloned.
    pub placed: Arc<Placed>,
    pub(crate) children: Vec<Child>,
}

/// Makes the children of `devices` alone, so one rank's work does not grow with the cluster. The
/// clones keep their global lengths.
pub fn distributed(placed: Arc<Placed>, devices: impl IntoIterator<Item = Device>) -> Distributed {
    let child = |device: Device| {
        let clones = placed.module.iter().filter_map(|(id, node)| {
            let member = placed.placement(id).mesh.devices.get_index_of(&device);
            let sends = placed
                .transfer(id)
                .is_some_and(|transfer| transfer.from.mesh.devices.contains(&device));
            (member.is_some() || sends).then(|| Cloned {
                node: id,
                member,
                op: node.op.clone(),
                ty: node.ty.clone(),
            })
        });
        Child { clones: clones.collect(), device }
    };
    Distributed { children: devices.into_iter().map(child).collect(), placed }
}

impl Distributed {
    /// The clones as text or DOT, child by child.
    pub fn listing(&self) -> Listing {
        let placed = &self.placed;
        let (mut lines, mut results) = (Vec::new(), Vec::new());
        for Child { device, clones } in &self.children {
            let local = |id: &NodeId| format!("{id}@{}", device.transformer());
            let is_here = |id: &&NodeId| placed.placement(**id).mesh.devices.contains(device);
            for Cloned { node, member, op, ty } in clones {
                let (op, note) = match placed.transfer(*node) {
                    Some(transfer) => (
                        transfer.name().to_owned(),
                        format!("{} to {}", transfer.from.mesh, transfer.to.mesh),
                    ),
                    None => (op.to_string(), String::new()),
                };
                let has_value = member.is_some() && placed.module[*node].op.has_value();
                lines.push(Line {
                    id: local(node),
                    op,
                    inputs: placed.module[*node].inputs.iter().filter(is_here).map(local).collect(),
                    ty: has_value.then(|| ty.describe(&placed.module.axis_names)),
                    note,
                    group: Some(device.transformer()),
                });
            }
            results.extend(placed.module.results.iter().filter(is_here).map(local));
        }
        Listing { lines, results }
    }
}
