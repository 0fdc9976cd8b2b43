//! What a plan costs.

use std::collections::{BTreeMap, HashMap};

use hetr_graph::codec::Codec;
use hetr_graph::program::{Sparse, Step};
use hetr_graph::{Device, NodeId, Phase, SourceOpId};
use indexmap::IndexSet;

use crate::compress::compressions;
use crate::schedule::barriers;
use crate::transfer::Transfer;
use crate::{Part, Plan};

/// What one call costs one device.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceCost {
    /// The device.
    pub device: Device,
    /// Its ops, before fusion.
    pub ops: usize,
    /// The kernels that they become.
    pub kernels: usize,
    /// Roughly how many arithmetic operations they take.
    pub flops: u64,
    /// The size of its shards of the variables.
    pub variable_bytes: usize,
    /// The most that it holds at once: variables, constants and working memory.
    pub peak_bytes: usize,
    /// The bytes that it sends to each other device.
    pub sent: BTreeMap<Device, usize>,
}

/// One transfer of a plan.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TransferCost {
    /// Its kind, such as `send`, `all-reduce`, `halo`, `ring` or `dispatch`.
    pub kind: &'static str,
    /// The name of the op whose value, or gradient, it moves.
    pub value: String,
    /// Whether it belongs to the forward pass.
    pub forward: bool,
    /// The size of the whole value, or of the halos alone. [`DeviceCost::sent`] has what crosses each link.
    pub bytes: usize,
    /// What it is compressed with.
    pub codec: Codec,
    /// If the value is gathered because an op has no rule for its split: that op and the axis.
    #[doc(hidden)]
    pub no_rule: Option<(String, String)>,
}

impl Part {
    /// Its variables, constants and arena, and the rounded copies of its weights.
    pub fn peak_bytes(&self) -> usize {
        let variables = self.program.variables.iter().map(|slot| slot.bytes);
        variables.chain(self.program.constants.iter().map(|bytes| bytes.len())).sum::<usize>()
            + self.program.arena_bytes
            + self.program.rounded_bytes()
    }

    /// What it costs.
    pub fn cost(&self) -> DeviceCost {
        let (program, mut sent) = (&self.program, BTreeMap::new());
        let mut send = |to: &Device, bytes| *sent.entry(to.clone()).or_default() += bytes;
        for step in &program.steps {
            match step {
                Step::Exchange { sends, sparse, .. } => sends
                    .iter()
                    .for_each(|(to, bytes)| send(to, Sparse::bytes_sent(*sparse, bytes.len()))),
                Step::Collective { collective, .. } => {
                    let own = collective
                        .group
                        .iter()
                        .position(|member| *member == self.device)
                        .unwrap_or(0);
                    let others =
                        collective.group.iter().enumerate().filter(|(member, _)| *member != own);
                    others.for_each(|(member, to)| send(to, collective.bytes_sent(own, member)));
                }
                Step::Kernel(_) | Step::Commit { .. } | Step::Wait { .. } => {}
            }
        }
        sent.retain(|_, bytes| *bytes > 0);
        let variable_bytes = program.variables.iter().map(|slot| slot.bytes).sum();

        DeviceCost {
            device: self.device.clone(),
            ops: self.ops,
            kernels: program.steps.iter().filter(|step| matches!(step, Step::Kernel(_))).count(),
            flops: self.flops,
            variable_bytes,
            peak_bytes: self.peak_bytes(),
            sent,
        }
    }
}

impl Plan {
    /// The transfers in which something leaves a device, in order.
    pub fn transfers(&self) -> Vec<TransferCost> {
        let (placed, module) = (&self.placed, &self.placed.module);
        let mut no_rule: HashMap<NodeId, (String, String)> = HashMap::new();
        for reader in &module.nodes {
            let factors = || reader.op.rules().mesh_factors(&module.signature(reader));
            for (operand, &input) in reader.inputs.iter().enumerate() {
                let gathers = |own: &Transfer<'_>| {
                    own.crosses_meshes() || own.from.split_axes() != own.to.split_axes()
                };
                let Some(transfer) = placed.transfer(input).filter(gathers) else { continue };
                let lost = |&axis: &usize| {
                    !transfer.from.cuts[axis].is_whole() && transfer.to.cuts[axis].is_whole()
                };
                let has_no_rule = |&axis: &usize| match factors().operands[operand][axis] {
                    Some(factor) if factors().exchanged.added.contains(&factor) => true,
                    Some(factor) => transfer.from.cuts[axis]
                        .rescaled(factors().lengths(&module.signature(reader))[factor])
                        .is_none(),
                    None => true,
                };
                if let Some(axis) = (0..transfer.to.cuts.len()).filter(lost).find(has_no_rule) {
                    let name = module.axis_names[module[input].ty.dims[axis].label.index()].clone();
                    no_rule
                        .entry(input)
                        .or_insert_with(|| (module.source_op(reader).to_string(), name));
                }
            }
        }
        let compressed = compressions(placed);
        let cost = |(id, node): (NodeId, &hetr_graph::Node)| {
            let (kind, bytes) = placed.traffic(id)?;
            Some(TransferCost {
                kind,
                value: module.source_op(node).name.clone(),
                forward: node.origin.phase == Phase::Forward,
                bytes,
                codec: compressed.get(&id).map_or(Codec::None, |how| how.codec),
                no_rule: no_rule.remove(&id),
            })
        };
        module.iter().filter_map(cost).collect()
    }

    /// The ops for which all micro-batches wait.
    pub fn barriers(&self) -> Vec<String> {
        let describe =
            |source_op: &SourceOpId| self.placed.module.source_ops[source_op.index()].to_string();
        barriers(&self.placed).iter().map(describe).collect::<IndexSet<_>>().into_iter().collect()
    }
}
