//! Chooses how to split each op, from the hints and the factor rules, in a few sweeps.
//!
//! Any choice gives the right answer, because each op is valid under any split of its factors and
//! Communication mends every edge. The sweeps only try to make that mending cheap.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use hetr_graph::{
    Cut, Devices, Dim, Mesh, MeshAxes, Module, NodeId, Op, Phase, Placement, Reduction, Shard,
};

use crate::choice::Choice;
use crate::placed::{Assignment, Homes};
use crate::sequence;

/// Splits that keep their meaning from one mesh to the other, as between the stages of a pipeline.
fn are_alike(a: &Arc<Mesh>, b: &Arc<Mesh>) -> bool {
    Arc::ptr_eq(a, b) || a.axes == b.axes
}

/// The assignment of each node that has `devices`. The others follow their readers.
pub fn propagate(
    module: &Module,
    devices: &[Option<&Devices>],
    homes: &Homes,
) -> Vec<Option<Assignment>> {
    let mut sweeps =
        Sweeps { module, devices, homes, choices: Vec::new(), refined: HashMap::new() };
    sweeps.follow_operands();
    sweeps.follow_readers();
    // Many ops share one hint, and a mesh may be large.
    let mut known = HashMap::new();
    let mut once = |devices: &Devices| {
        *known.entry(std::ptr::from_ref(devices)).or_insert_with(|| sharding(devices))
    };
    let shardings: Vec<_> = devices.iter().map(|devices| devices.and_then(&mut once)).collect();
    if shardings.iter().any(Option::is_some) {
        sweeps.shard_training_state(&shardings);
        // What is added to a gradient, such as that of a penalty on the weights, is sharded too.
        sweeps.follow_readers();
    }
    // Last, so that the ops around attention keep their split of the sequence.
    sequence::choose_methods(module, &mut sweeps.choices);
    sweeps.finish()
}

struct Sweeps<'a> {
    module: &'a Module,
    devices: &'a [Option<&'a Devices>],
    homes: &'a Homes,
    choices: Vec<Option<Choice>>,
    /// Equal splits share their bounds, which on a large mesh are long.
    refined: HashMap<(Arc<Mesh>, Cut, usize), Cut>,
}

impl Sweeps<'_> {
    fn refine(&mut self, choice: &mut Choice, factor: usize, axis: usize) {
        let cut = &mut choice.cuts[factor];
        let key = (choice.mesh.clone(), cut.clone(), axis);
        *cut = self.refined.entry(key).or_insert_with(|| cut.refined(&choice.mesh, axis)).clone();
    }

    fn placement(&self, id: NodeId) -> Option<Placement> {
        Some(self.choices[id.index()].as_ref()?.result(&self.module[id]))
    }

    fn home(&self, id: NodeId) -> Option<&Placement> {
        let Op::Variable(variable) = &self.module[id].op else { return None };
        Some(&self.homes.get(&variable.name)?.placement)
    }

    /// Each op takes the splits that its hint names, then those of its operands, largest first.
    fn follow_operands(&mut self) {
        let module = self.module;
        let (mut readers, taps) = (vec![0; module.nodes.len()], filter_taps(module));
        module
            .nodes
            .iter()
            .flat_map(|node| &node.inputs)
            .for_each(|input| readers[input.index()] += 1);
        for (node, devices) in module.nodes.iter().zip(self.devices) {
            let Some(devices) = devices else {
                self.choices.push(None);
                continue;
            };
            let mut choice = Choice::whole(module, node, devices.grid().clone());
            for (name, axis) in devices.splits() {
                let types = module.signature(node);
                let is_named = |(_, dim): &(usize, Dim)| {
                    module.axis_names[dim.label.index()] == name && !taps.contains(dim)
                };
                let windows =
                    choice.factors.exchanged.windows.iter().filter_map(|&(operand, axis)| {
                        Some((
                            choice.factors.operands[operand][axis]?,
                            types.operands[operand].dims[axis],
                        ))
                    });
                let named = choice.factors.carriers(&types).chain(windows).filter(is_named);
                for (factor, _) in Vec::from_iter(named) {
                    if choice.may_split(factor, axis) {
                        self.refine(&mut choice, factor, axis);
                    }
                }
            }

            let operands: Vec<_> = node.inputs.iter().map(|&input| self.placement(input)).collect();
            // Deferring pays only if nothing else needs the operand's sum, and nothing grows.
            let can_wait = |&input: &NodeId| {
                readers[input.index()] == 1 && module[input].ty.elements() >= node.ty.elements()
            };
            if node.op.rules().is_additive() && node.inputs.iter().all(can_wait) {
                let partials =
                    operands.iter().map(|operand| summed_axes(operand.as_ref(), &choice.mesh));
                choice.deferred =
                    partials.reduce(MeshAxes::and).unwrap_or_default().without(choice.split_axes());
            }

            let mut by_size: Vec<_> = (0..operands.len()).collect();
            by_size
                .sort_by_key(|&operand| std::cmp::Reverse(module[node.inputs[operand]].ty.bytes()));
            for operand in by_size {
                if let Some(placement) = operands[operand]
                    .as_ref()
                    .filter(|placement| are_alike(&placement.mesh, &choice.mesh))
                {
                    choice.follow_operand(operand, &placement.cuts);
                }
            }
            self.choices.push(Some(choice));
        }
    }

    /// Each op takes the splits that all its readers want, and so computes only what is read.
    fn follow_readers(&mut self) {
        let module = self.module;
        let mut wanted: Vec<Option<Vec<Cut>>> = vec![None; module.nodes.len()];
        for (id, node) in module.iter().rev() {
            let Some(choice) = &mut self.choices[id.index()] else { continue };
            if let Some(cuts) = wanted[id.index()].take().filter(|_| choice.deferred.is_empty()) {
                choice.follow_readers(&cuts);
            }
            let needs: Vec<_> = match node.op {
                // Until the variable has a home, what is assigned to it may be split in any way.
                Op::Assign(_) => self
                    .home(node.inputs[0])
                    .map(|home| (node.inputs[1], home.clone()))
                    .into_iter()
                    .collect(),
                _ => node.inputs.iter().copied().zip(choice.operands(module, node)).collect(),
            };
            for (input, need) in needs {
                let Some(Choice { mesh, .. }) = &self.choices[input.index()] else { continue };
                let need = if are_alike(mesh, &need.mesh) {
                    need
                } else {
                    Placement::replicated(mesh.clone(), &module[input].ty)
                };
                let cuts = match wanted[input.index()].take() {
                    Some(cuts) => {
                        cuts.iter().zip(&need.cuts).map(|(a, b)| a.common_prefix(mesh, b)).collect()
                    }
                    None => need.cuts,
                };
                wanted[input.index()] = Some(cuts);
            }
        }
    }

    /// ZeRO. A variable, its state and its update have one shape and, by now, one split, so each
    /// picks the same axis to split further.
    fn shard_training_state(&mut self, shardings: &[Option<(Shard, usize)>]) {
        for (id, node) in self.module.iter() {
            let Some((level, axis)) = shardings[id.index()] else {
                continue;
            };
            let Some(mut choice) = self.choices[id.index()].take() else { continue };
            let is_sharded = match (&node.op, node.origin.phase) {
                (_, Phase::Update) => true,
                _ if self.module.is_parameter(node) => level >= Shard::Parameters,
                (_, Phase::Backward) => level >= Shard::Gradients && choice.deferred.contains(axis),
                (_, Phase::Forward) => false,
            };
            if is_sharded && let Some(factor) = evenest_factor(&choice, axis) {
                choice.deferred = choice.deferred.without([axis].into_iter().collect());
                if choice.is_free(axis) {
                    self.refine(&mut choice, factor, axis);
                }
            }
            self.choices[id.index()] = Some(choice);
        }
    }

    fn finish(mut self) -> Vec<Option<Assignment>> {
        let module = self.module;
        let mut assignments: Vec<Option<Assignment>> = Vec::with_capacity(module.nodes.len());
        for (id, node) in module.iter() {
            let placement = |id: &NodeId| {
                assignments[id.index()].as_ref().map(|assignment| &assignment.placement)
            };
            let fixed = match node.op {
                Op::Assign(_) => placement(&node.inputs[0]),
                _ => self.home(id),
            };
            let choice = fixed.map(|fixed| Choice::like(module, node, fixed));
            let choice = choice.or_else(|| self.choices[id.index()].take()).map(|mut choice| {
                // Sharding may have summed an operand after all.
                let partials =
                    node.inputs.iter().map(|input| summed_axes(placement(input), &choice.mesh));
                choice.deferred = partials.fold(choice.deferred, MeshAxes::and);
                choice
            });
            let mut assignment = choice.map(|choice| choice.into_assignment(module, node));
            if let (Op::Slice(slice), Some(assignment)) = (&node.op, &mut assignment)
                && let Some(from) = placement(&node.inputs[0])
            {
                let rows = slice.start..slice.start + node.ty.dims[slice.axis].len;
                fetch_only(rows, slice.axis, from, &mut assignment.operands[0]);
            }
            assignments.push(assignment);
        }
        assignments
    }
}

/// Has a slice that would `need` a split `axis` whole fetch just its `rows`, if they are few, as an
/// edge for circular padding is. For more, an all-gather is faster and can serve other slices too.
fn fetch_only(rows: Range<usize>, axis: usize, from: &Placement, need: &mut Placement) {
    let (cut, taken) = (&from.cuts[axis], need.split_axes().or(need.partial));
    let is_free = from.mesh == need.mesh && !cut.along.iter().any(|&along| taken.contains(along));
    if is_free && !cut.is_whole() && need.cuts[axis].is_whole() && rows.len() <= cut.extent() / 4 {
        let halos = Some(cut.parts().map(|_| rows.clone()).collect());
        need.cuts[axis] = Cut { halos, ..cut.clone() };
    }
}

/// The axes of space in filters. They have the names of the images' axes, which are what a hint means.
fn filter_taps(module: &Module) -> HashSet<Dim> {
    let (mut taps, mut images) = (HashSet::new(), HashSet::new());
    for node in &module.nodes {
        if let Op::Convolution(op) = &node.op {
            let operands = [0, 1].map(|at| &module[node.inputs[at]].ty);
            let [input, filter, _] = op.by_role(operands, &node.ty);
            taps.extend(&filter.dims[..op.window_axes.len()]);
            images.extend(&input.dims);
        }
    }
    &taps - &images
}

/// Devices of different kinds divide the update among them unasked: each new weight must be
/// computed on only one of them anyway, and this sends no more than an all-reduce would.
fn sharding(devices: &Devices) -> Option<(Shard, usize)> {
    let mesh = devices.grid();
    let mixed = || (0..mesh.axes.len()).find(|&axis| mesh.mixes_kinds(axis));
    devices.sharding().or_else(|| Some((Shard::State, mixed()?)))
}

/// The axes of `mesh` along which a value is the partials of a sum.
fn summed_axes(placement: Option<&Placement>, mesh: &Arc<Mesh>) -> MeshAxes {
    let sum = placement
        .filter(|placement| placement.reduction == Reduction::Sum && placement.mesh == *mesh);
    sum.map(|placement| placement.partial).unwrap_or_default()
}

/// The outermost factor that `axis` splits evenly, or else the one with the most left to split.
fn evenest_factor(choice: &Choice, axis: usize) -> Option<usize> {
    let Choice { mesh, cuts, factors, .. } = choice;
    let carried = || {
        (0..cuts.len()).filter(|factor| {
            factors.is_carried(*factor) && !factors.exchanged.added.contains(factor)
        })
    };
    let parts = |factor: usize| mesh.count(&cuts[factor].along) * mesh.size(axis);
    let even = carried().find(|&factor| cuts[factor].extent().is_multiple_of(parts(factor)));
    let left = |&factor: &usize| cuts[factor].extent() * mesh.size(axis) / parts(factor);
    even.or_else(|| carried().rev().max_by_key(left))
}
