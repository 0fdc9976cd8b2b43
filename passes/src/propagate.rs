//! Chooses how to split each op, from the hints and the factor rules, in a few sweeps.
//!
//! Any choice gives the right answer, because each op is valid under any split of its factors and
//! Communication mends every edge. The sweeps only try to make that mending cheap.

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::op::Factors;
use hetr_graph::{
    Cut, Devices, Mesh, MeshAxes, Module, Node, NodeId, Op, Phase, Placement, Reduction, Shard,
    Type,
};

use crate::placed::{Assignment, Homes};

/// The split of one op.
pub struct Choice {
    mesh: Arc<Mesh>,
    factors: Factors,
    /// The split of each factor.
    cuts: Vec<Cut>,
    /// The mesh axes along which the op works on its operands' partials, leaving the sum for later.
    deferred: MeshAxes,
}

impl Choice {
    fn whole(module: &Module, node: &Node, mesh: Arc<Mesh>) -> Self {
        let types = module.signature(node);
        let factors = node.op.rules().factors(&types);
        let cuts = factors.lengths(&types).into_iter().map(Cut::whole).collect();
        Self { mesh, factors, cuts, deferred: MeshAxes::default() }
    }

    /// For an op whose factors are the axes of a value placed so.
    pub fn like(module: &Module, node: &Node, placement: &Placement) -> Self {
        Self { cuts: placement.cuts.clone(), ..Self::whole(module, node, placement.mesh.clone()) }
    }

    fn split_axes(&self) -> MeshAxes {
        self.cuts.iter().flat_map(|cut| cut.along.iter().copied()).collect()
    }

    fn is_free(&self, axis: usize) -> bool {
        self.mesh.size(axis) > 1 && !self.split_axes().or(self.deferred).contains(axis)
    }

    /// Takes as much of the split of a tensor's axes as does not conflict with what is chosen.
    fn adopt(&mut self, axes: &[Option<usize>], cuts: &[Cut]) {
        for (factor, cut) in axes.iter().zip(cuts).filter(|(_, cut)| !cut.is_whole()) {
            let Some(factor) = *factor else { continue };
            let own = &self.cuts[factor];
            let Some(new) = cut.along.strip_prefix(&own.along[..]) else { continue };
            let free = new.iter().take_while(|&&axis| self.is_free(axis)).count();
            let wider = cut.prefix(&self.mesh, own.along.len() + free).rescaled(own.extent());
            if let Some(wider) = wider.filter(|wider| wider.refines(&self.mesh, own)) {
                self.cuts[factor] = wider;
            }
        }
    }

    fn place(&self, axes: &[Option<usize>], ty: &Type) -> Placement {
        let cut = |(factor, dim): (&Option<usize>, &hetr_graph::Dim)| match factor {
            Some(factor) => {
                self.cuts[*factor].rescaled(dim.len).expect("a factor divides its axes")
            }
            None => Cut::whole(dim.len),
        };
        let cuts = axes.iter().zip(&ty.dims).map(cut).collect();
        Placement {
            mesh: self.mesh.clone(),
            cuts,
            partial: self.deferred,
            reduction: Reduction::Sum,
        }
    }

    pub fn result(&self, node: &Node) -> Placement {
        let reduced = (0..self.cuts.len()).filter(|&factor| self.factors.is_reduced(factor));
        let partials: MeshAxes =
            reduced.flat_map(|factor| self.cuts[factor].along.iter().copied()).collect();
        let partial =
            if node.op.has_value() { partials.or(self.deferred) } else { MeshAxes::default() };
        self.place(&self.factors.result, &node.ty).with_partial(partial, self.factors.reduction)
    }

    fn operands(&self, module: &Module, node: &Node) -> Vec<Placement> {
        let operands = self.factors.operands.iter().zip(&node.inputs);
        operands.map(|(axes, &input)| self.place(axes, &module[input].ty)).collect()
    }

    pub fn into_assignment(self, module: &Module, node: &Node) -> Assignment {
        Assignment {
            placement: self.result(node),
            operands: self.operands(module, node),
            cuts: self.cuts,
        }
    }
}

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
        let mut readers = vec![0; module.nodes.len()];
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
                let factor =
                    choice.factors.named(&module.signature(node), name, &module.axis_names);
                if let Some(factor) = factor.filter(|_| choice.is_free(axis)) {
                    self.refine(&mut choice, factor, axis);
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
                    choice.adopt(&choice.factors.operands[operand].clone(), &placement.cuts);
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
                choice.adopt(&choice.factors.result.clone(), &cuts);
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
            assignments.push(choice.map(|choice| choice.into_assignment(module, node)));
        }
        assignments
    }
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
    let carried = || (0..cuts.len()).filter(|&factor| factors.is_carried(factor));
    let parts = |factor: usize| mesh.count(&cuts[factor].along) * mesh.size(axis);
    let even = carried().find(|&factor| cuts[factor].extent().is_multiple_of(parts(factor)));
    let left = |&factor: &usize| cuts[factor].extent() * mesh.size(axis) / parts(factor);
    even.or_else(|| carried().rev().max_by_key(left))
}
