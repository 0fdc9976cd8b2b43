//! Offloading: hints that move the optimizer away from the variables that it trains.

use std::sync::Arc;

use hetr_graph::{Device, Devices, Module, Phase};

/// Puts on `device` the updates that use gradients, and the state and other work that they read.
/// Ops with devices of their own stay, and so do followers such as running statistics.
pub fn offload(module: &mut Module, device: &Device) {
    let devices = Arc::new(Devices::from(device.clone()));
    let mut is_wanted = module.depends_on(|node| node.origin.phase == Phase::Backward);
    let source_ops = Arc::make_mut(&mut module.source_ops);
    for (index, node) in module.nodes.iter().enumerate().rev() {
        let source_op = &mut source_ops[node.origin.source_op.index()];
        if is_wanted[index] && source_op.follows.is_some() {
            source_op.hint.devices.get_or_insert_with(|| devices.clone());
            node.inputs.iter().for_each(|input| is_wanted[input.index()] = true);
        }
    }
}
