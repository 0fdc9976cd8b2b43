//! Which transfers a codec applies to: the sums of gradients that go on to nothing but updates.
//! Those that the backward pass goes on from, as in tensor parallelism and batch norm, stay exact.

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::codec::{Codec, MIN_COMPRESSED};
use hetr_graph::program::{CollectiveKind, Compression};
use hetr_graph::random::threefry;
use hetr_graph::{DType, Module, NodeId, Op, Phase, Reduction};

use crate::placed::Placed;

/// Gives `codec` to all devices of the module's hints that have none.
pub fn compress(module: &mut Module, codec: Codec) {
    // Ops that share a hint go on sharing it.
    let mut changed = HashMap::new();
    let old = module.source_ops.clone();
    for (source_op, old) in Arc::make_mut(&mut module.source_ops).iter_mut().zip(old.iter()) {
        if let Some(devices) = old.hint.devices.as_ref().filter(|devices| devices.codec().is_none())
        {
            let new = changed.entry(Arc::as_ptr(devices));
            let new = new.or_insert_with(|| Arc::new((**devices).clone().compress(codec)));
            source_op.hint.devices = Some(new.clone());
        }
    }
}

/// The transfers that are compressed, and how.
pub fn compressions(placed: &Placed) -> HashMap<NodeId, Compression> {
    let (module, mut found) = (&placed.module, HashMap::new());
    if module
        .source_ops
        .iter()
        .all(|source_op| source_op.hint.devices.iter().all(|devices| devices.codec().is_none()))
    {
        return found;
    }
    let (hints, is_final, mut counts) = (module.hints(), only_updates(module), HashMap::new());
    for (id, node) in module.iter() {
        let source_op = node.origin.source_op.index();
        let codec = hints[source_op]
            .devices
            .as_ref()
            .and_then(|devices| devices.codec())
            .unwrap_or_default();
        let is_sum = || {
            use CollectiveKind::{AllReduce, ReduceScatter};
            let pattern = placed.remote_transfer(id)?.collective()?;
            Some(matches!(pattern.kind, AllReduce(Reduction::Sum) | ReduceScatter(Reduction::Sum)))
        };
        if codec != Codec::None
            && (node.origin.phase, node.ty.dtype) == (Phase::Backward, DType::F32)
            && node.ty.elements() >= MIN_COMPRESSED
            && is_final[id.index()]
            && is_sum() == Some(true)
        {
            // The key is the same for every batch size, so a short batch takes up what is left.
            let count = counts.entry(source_op).and_modify(|count| *count += 1).or_insert(0);
            let name = module.source_ops[source_op].name.bytes().map(u64::from);
            let key = name.chain([source_op as u64, *count]).fold(0, threefry);
            found.insert(id, Compression { codec, key });
        }
    }
    found
}

/// For each node, whether it leads to a write of a variable, and is at most added to or laid out anew
/// before the update.
fn only_updates(module: &Module) -> Vec<bool> {
    let (mut is_written, mut goes_on) =
        (vec![false; module.nodes.len()], vec![false; module.nodes.len()]);
    for (index, node) in module.nodes.iter().enumerate().rev() {
        for input in &node.inputs {
            let is_alike = module[*input].ty.elements() == node.ty.elements();
            is_written[input.index()] |= is_written[index] || matches!(node.op, Op::Assign(_));
            goes_on[input.index()] |=
                node.origin.phase != Phase::Update && (goes_on[index] || !is_alike);
        }
    }
    is_written
        .into_iter()
        .zip(goes_on)
        .map(|(is_written, goes_on)| is_written && !goes_on)
        .collect()
}
