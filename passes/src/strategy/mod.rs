//! Strategies place a graph that has no hints, by writing hints that a user could have written.

mod division;
pub(crate) mod long;
mod offload;
mod pipeline;
mod split;
mod tensor;

use std::collections::HashSet;
use std::sync::Arc;

use hetr_graph::op::gcd;
use hetr_graph::{
    Device, Devices, Dim, MicroBatches, Module, NodeId, Op, Phase, SourceOp, apportion,
};
use indexmap::IndexMap;

pub use self::division::Division;
pub use self::split::Split;
use self::split::{HYBRID, WAYS};
use crate::Homes;

/// A strategy that cannot be read or does not fit its devices.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StrategyError(String);

/// The axes of a strategy's mesh, outermost first: the one that talks most has the nearest devices.
const AXES: [&str; 5] = ["pipeline", "data", "tensor", "long", "expert"];
const PIPELINE: usize = 0;
const DATA: usize = 1;
const TENSOR: usize = 2;
/// These lie between data and tensor, and only in a mesh that uses them.
const LONG: usize = 3;
const EXPERT: usize = 4;

/// A [`Split`] fitted to its devices.
#[derive(Clone, Debug)]
struct Strategy {
    /// The devices of each stage, as a data by tensor mesh.
    stages: Vec<Devices>,
    stage_shares: Vec<u32>,
    /// Whether the tensor axis splits the batch wherever it splits no weights.
    is_hybrid: bool,
    micro_batches: Option<usize>,
}

impl Strategy {
    /// `shares` go to the first way that `split` names. Without a number of `micro_batches`, a
    /// pipeline has two per stage, or as many as leave no device without rows.
    pub fn new(
        devices: &[Device],
        split: &Split,
        shares: Option<&[u32]>,
        micro_batches: Option<usize>,
    ) -> Result<Self, StrategyError> {
        let given = split.ways.iter().filter_map(|(_, size)| *size).fold(1, usize::saturating_mul);
        let mut sizes = [1; AXES.len()];
        split
            .ways
            .iter()
            .for_each(|&(way, size)| sizes[WAYS[way].1] = size.unwrap_or(devices.len() / given));
        if devices.is_empty() || sizes.into_iter().fold(1, usize::saturating_mul) != devices.len() {
            let count = devices.len();
            return Err(StrategyError(format!(
                "the split {split} does not fit the {count} devices given"
            )));
        }
        let mut all_shares = sizes.map(|size| vec![1; size]);
        if let Some(shares) = shares {
            let (name, axis, _) = WAYS[split.ways[0].0];
            if shares.len() != sizes[axis] || shares.iter().all(|&share| share == 0) {
                return Err(StrategyError(format!(
                    "{name} needs {} shares, not all zero; found {shares:?}",
                    sizes[axis]
                )));
            }
            all_shares[axis] = shares.into();
        }

        let shard = split.ways.iter().find_map(|&(way, _)| WAYS[way].2);
        let mut axes = vec![DATA, EXPERT, LONG, TENSOR];
        axes.retain(|&axis| axis <= TENSOR || sizes[axis] > 1);
        let stage = |devices: &[Device]| {
            let stage = Devices::new(devices.iter().cloned())
                .mesh(axes.iter().map(|&axis| (AXES[axis], sizes[axis])));
            let stage = axes.iter().fold(stage, |stage, &axis| {
                stage.shares_along(AXES[axis], all_shares[axis].clone())
            });
            shard.iter().fold(stage, |stage, &what| stage.shard_along(AXES[DATA], what))
        };
        let stages: Vec<_> = devices.chunks(devices.len() / sizes[PIPELINE]).map(stage).collect();
        if let Some(count) = micro_batches {
            MicroBatches::new(String::new(), std::iter::repeat_n(1, count))
                .check()
                .map_err(StrategyError)?;
        }
        let is_hybrid = split.ways.iter().any(|&(way, _)| way == HYBRID);
        Ok(Self { stages, is_hybrid, stage_shares: all_shares[PIPELINE].clone(), micro_batches })
    }

    /// The number of devices along one of [`AXES`] in a stage.
    fn size(&self, axis: usize) -> usize {
        let mesh = self.stages[0].grid();
        mesh.axis(AXES[axis]).map_or(1, |axis| mesh.size(axis))
    }

    /// The axes of the inputs that a stage splits, each with its axis of the mesh.
    fn input_splits(&self, module: &Module, has_cache: bool) -> Vec<(Dim, usize)> {
        let (batch, [experts, long]) =
            (batch_axis(module), [EXPERT, LONG].map(|axis| self.size(axis)));
        let has_rows = |count: usize| batch.is_some_and(|dim| dim.len >= count * self.size(DATA));
        let is_wanted = long > 1 || experts > 1 && !has_rows(experts);
        let found = is_wanted
            .then(|| long::long_axis(module, experts * long))
            .flatten()
            .map(|(dim, _)| dim);
        // A computation that has none, such as that of a metric, is still divided somehow.
        let otherwise =
            || if has_rows(experts * long) { batch } else { long::longest_axis(module) };
        let splits = [
            (batch, DATA),
            (found.filter(|_| !has_rows(experts)).or(batch), EXPERT),
            (found.or_else(|| otherwise().filter(|_| !has_cache)), LONG),
        ];
        let used = splits.into_iter().filter(|&(_, axis)| axis == DATA || self.size(axis) > 1);
        used.filter_map(|(dim, axis)| Some((dim?, axis))).collect()
    }

    /// Gives devices to the ops of a freshly bound module that have none and follow nothing. Inputs
    /// stay free to follow their readers.
    pub fn write_hints(&self, module: &mut Module, homes: &Homes) {
        let batch =
            batch_axis(module).map(|dim| (module.axis_names[dim.label.index()].clone(), dim.len));
        let slots = if self.size(LONG) > 1 { long::slot_axes(module) } else { Default::default() };
        let experts =
            if self.size(EXPERT) > 1 { long::expert_axes(module) } else { Default::default() };
        let splits = self.input_splits(module, !slots.is_empty());
        let split_data = |stage: &Devices| {
            let name = |dim: &Dim| &module.axis_names[dim.label.index()];
            splits
                .iter()
                .fold(stage.clone(), |stage, (dim, axis)| stage.split(name(dim), AXES[*axis]))
        };
        let stages: Vec<_> = self.stages.iter().map(split_data).map(Arc::new).collect();
        let stage_of = pipeline::stages(module, &self.stages, &self.stage_shares, homes);
        let is_tensor_parallel = self.size(TENSOR) > 1;
        let split_axes = if is_tensor_parallel {
            tensor::split_axes(module, self.is_hybrid)
        } else {
            Default::default()
        };
        let split_all = |stage: &Arc<Devices>| {
            Arc::new(
                batch
                    .iter()
                    .fold((**stage).clone(), |stage, (batch, _)| stage.split(batch, AXES[TENSOR])),
            )
        };
        let by_rows: Vec<_> = stages.iter().map(split_all).collect();
        // Each micro-batch would copy its part of a cache, and a step that fills one is bound by the
        // weights, which each micro-batch would read.
        let is_worthwhile = self.micro_batches.is_some() || caches(module).is_empty();
        let micro_batches =
            batch.map(|(axis, rows)| MicroBatches::new(axis, self.micro_batch_sizes(rows)));
        let micro_batches = micro_batches.filter(|_| is_worthwhile);
        let micro_batches =
            micro_batches.filter(|micro_batches| micro_batches.shares.len() > 1).map(Arc::new);

        let mut source_ops = (*module.source_ops).clone();
        for (id, node) in module.iter().filter(|(_, node)| !matches!(node.op, Op::Input(_))) {
            let SourceOp { hint, follows: None, .. } =
                &mut source_ops[node.origin.source_op.index()]
            else {
                continue;
            };
            let stage = &stages[stage_of[id.index()]];
            hint.devices.get_or_insert_with(|| {
                let own = [(&experts, EXPERT), (&slots, LONG), (&split_axes, TENSOR)];
                let own = Vec::from_iter(
                    own.iter().filter_map(|(all, along)| Some((all.get(&id)?, AXES[*along]))),
                );
                match own.is_empty() {
                    true if self.is_hybrid => by_rows[stage_of[id.index()]].clone(),
                    true => stage.clone(),
                    false => Arc::new(
                        own.iter()
                            .fold((**stage).clone(), |all, (axis, along)| all.split(axis, along)),
                    ),
                }
            });
            hint.micro_batches = hint.micro_batches.take().or_else(|| micro_batches.clone());
        }
        module.source_ops = Arc::new(source_ops);
    }

    /// The sizes of the micro-batches. Each is split over the data axis on its own, and what does
    /// not divide always falls to the same devices, so all but the last are made to divide.
    fn micro_batch_sizes(&self, rows: usize) -> Vec<u32> {
        let shares = &self.stages[0].grid().axes[0].shares;
        let total: usize = shares.iter().map(|&share| share as usize).sum();
        let round = total / shares.iter().fold(0, |divisor, &share| gcd(divisor, share as usize));
        let usual = if self.stages.len() > 1 { 2 * self.stages.len() } else { 1 };
        let even = vec![1; self.micro_batches.unwrap_or(usual.min(rows / shares.len()).max(1))];
        if rows / round < even.len() || rows > u32::MAX as usize {
            return even;
        }
        let mut bounds: Vec<_> =
            apportion(rows / round, &even).iter().map(|rounds| rounds * round).collect();
        bounds[even.len()] = rows;
        bounds.windows(2).map(|micro_batch| (micro_batch[1] - micro_batch[0]) as u32).collect()
    }
}

/// The variables that the forward pass scatters into.
fn caches(module: &Module) -> HashSet<NodeId> {
    let scatters = module.nodes.iter().filter(|node| matches!(node.op, Op::Scatter(_)));
    let tables =
        scatters.filter(|node| node.origin.phase == Phase::Forward).map(|node| node.inputs[0]);
    tables.filter(|&id| matches!(module[id].op, Op::Variable(_))).collect()
}

/// The axis of an input along which most of the forward work can be split, by preference one that
/// no variable but a cache has. Of equals, it is the first.
pub(crate) fn batch_axis(module: &Module) -> Option<Dim> {
    let name = |dim: &Dim| module.axis_names[dim.label.index()].as_str();
    let caches = &caches(module);
    let dims = |is: fn(&Op) -> bool| {
        let nodes = module.iter().filter(move |(id, node)| is(&node.op) && !caches.contains(id));
        nodes.flat_map(|(_, node)| &node.ty.dims)
    };
    let on_variables: HashSet<_> = dims(|op| matches!(op, Op::Variable(_))).map(name).collect();
    let mut work: IndexMap<_, _> =
        dims(|op| matches!(op, Op::Input(_))).map(|dim| (name(dim), (*dim, 0u128))).collect();
    for node in module.nodes.iter().filter(|node| node.origin.phase == Phase::Forward) {
        let (rules, types) = (node.op.rules(), module.signature(node));
        let factors = rules.factors(&types);
        for (axis, (_, flops)) in &mut work {
            if factors.named(&types, axis, &module.axis_names).is_some() {
                *flops += u128::from(rules.flops(&types));
            }
        }
    }
    let best = work
        .into_iter()
        .rev()
        .max_by_key(|(axis, (_, flops))| (!on_variables.contains(axis), *flops));
    best.map(|(_, (dim, _))| dim)
}
