//! The split of one op, and the placements that follow from it.

use std::sync::Arc;

use hetr_graph::op::Factors;
use hetr_graph::{Cut, Dim, Mesh, MeshAxes, Module, Node, Placement, Reduction, Type};

use crate::placed::Assignment;

pub struct Choice {
    pub mesh: Arc<Mesh>,
    pub factors: Factors,
    /// The split of each factor.
    pub cuts: Vec<Cut>,
    /// The mesh axes along which the op works on its operands' partials, leaving the sum for later.
    pub deferred: MeshAxes,
}

fn mesh_axes<'a>(cuts: impl Iterator<Item = &'a Cut>) -> MeshAxes {
    cuts.flat_map(|cut| cut.along.iter().copied()).collect()
}

impl Choice {
    pub fn whole(module: &Module, node: &Node, mesh: Arc<Mesh>) -> Self {
        let types = module.signature(node);
        let factors = node.op.rules().mesh_factors(&types);
        let cuts = factors.lengths(&types).into_iter().map(Cut::whole).collect();
        Self { mesh, factors, cuts, deferred: MeshAxes::default() }
    }

    /// For an op whose factors are the axes of a value placed so.
    pub fn like(module: &Module, node: &Node, placement: &Placement) -> Self {
        Self { cuts: placement.cuts.clone(), ..Self::whole(module, node, placement.mesh.clone()) }
    }

    pub fn split_axes(&self) -> MeshAxes {
        mesh_axes(self.cuts.iter())
    }

    pub fn is_free(&self, axis: usize) -> bool {
        self.mesh.size(axis) > 1 && !self.split_axes().or(self.deferred).contains(axis)
    }

    /// Whether `factor` can be split along `axis`, if need be across another factor.
    pub fn may_split(&self, factor: usize, axis: usize) -> bool {
        let allows = |(other, cut): (usize, &Cut)| {
            !cut.along.contains(&axis) || self.factors.may_cross([factor, other])
        };
        self.mesh.size(axis) > 1
            && !self.deferred.contains(axis)
            && self.cuts.iter().enumerate().all(allows)
    }

    /// Takes as much of the split of an operand as does not conflict with what is chosen.
    pub fn follow_operand(&mut self, operand: usize, cuts: &[Cut]) {
        for (axis, cut) in cuts.iter().enumerate().filter(|(_, cut)| !cut.is_whole()) {
            let Some(factor) = self.factors.operands[operand][axis] else { continue };
            let cut = match self.factors.is_window(operand, axis) {
                true => cut.resized(&self.mesh, self.cuts[factor].extent()),
                false => cut.clone(),
            };
            self.adopt(factor, &cut, |choice, axis| choice.may_split(factor, axis));
        }
    }

    /// The same for the split that its readers want, unless that would take an exchange.
    pub fn follow_readers(&mut self, cuts: &[Cut]) {
        for (axis, cut) in cuts.iter().enumerate().filter(|(_, cut)| !cut.is_whole()) {
            let is_plain = |factor: &usize| !self.factors.exchanged.added.contains(factor);
            if let Some(factor) = self.factors.result[axis].filter(is_plain) {
                self.adopt(factor, cut, Self::is_free);
            }
        }
    }

    fn adopt(&mut self, factor: usize, cut: &Cut, is_free: impl Fn(&Self, usize) -> bool) {
        let own = &self.cuts[factor];
        let Some(new) = cut.along.strip_prefix(&own.along[..]) else { return };
        let free = new.iter().take_while(|&&axis| is_free(self, axis)).count();
        let wider = cut.prefix(&self.mesh, own.along.len() + free).rescaled(own.extent());
        if let Some(wider) = wider.filter(|wider| wider.refines(&self.mesh, own)) {
            self.cuts[factor] = wider;
        }
    }

    fn place(&self, operand: Option<usize>, ty: &Type) -> Placement {
        let axes = operand.map_or(&self.factors.result, |at| &self.factors.operands[at]);
        let cut = |(axis, (factor, dim)): (usize, (&Option<usize>, &Dim))| match *factor {
            Some(factor) if operand.is_some_and(|at| self.factors.is_window(at, axis)) => {
                self.cuts[factor].resized(&self.mesh, dim.len)
            }
            Some(factor) => self.cuts[factor].rescaled(dim.len).expect("a factor divides its axes"),
            None => Cut::whole(dim.len),
        };
        Placement {
            mesh: self.mesh.clone(),
            cuts: axes.iter().zip(&ty.dims).enumerate().map(cut).collect(),
            partial: self.deferred,
            reduction: Reduction::Sum,
        }
    }

    pub fn result(&self, node: &Node) -> Placement {
        let (Self { factors, cuts, .. }, placement) = (self, self.place(None, &node.ty));
        let merged = factors.exchanged.merged;
        let reduced = (0..cuts.len()).filter(|&own| factors.is_reduced(own) && Some(own) != merged);
        // Along an axis that two factors share, the op has summed the partials itself.
        let partials =
            mesh_axes(reduced.map(|factor| &cuts[factor])).without(placement.split_axes());
        let partial =
            if node.op.has_value() { partials.or(self.deferred) } else { MeshAxes::default() };
        placement.with_partial(partial, factors.reduction)
    }

    /// Without their halos.
    pub fn operands(&self, module: &Module, node: &Node) -> Vec<Placement> {
        let inputs = node.inputs.iter().enumerate();
        inputs.map(|(at, &input)| self.place(Some(at), &module[input].ty)).collect()
    }

    pub fn into_assignment(self, module: &Module, node: &Node) -> Assignment {
        let mut operands = self.operands(module, node);
        for &(operand, axis) in &self.factors.exchanged.windows {
            let factor = self.factors.operands[operand][axis].expect("a window has a factor");
            let (own, cut) = (&self.cuts[factor], &mut operands[operand].cuts[axis]);
            if !own.is_whole() {
                let (rules, types) = (node.op.rules(), module.signature(node));
                let reach = |part: std::ops::Range<usize>| match part.is_empty() {
                    true => 0..0,
                    false => rules.reach(&types, (operand, axis), part),
                };
                let halos: Arc<[_]> = own.parts().map(reach).collect();
                cut.halos = (!cut.parts().eq(halos.iter().cloned())).then_some(halos);
            }
        }
        Assignment { placement: self.result(node), operands, cuts: self.cuts }
    }
}
