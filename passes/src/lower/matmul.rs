//! Makes a batched matmul of any contraction. Unlike other canonical forms, it depends on strides.

use hetr_graph::NodeId;
use hetr_graph::op::Dot;
use hetr_graph::program::{Call, Operand, View};

use super::layout::{Source, memory_order, merged_stride};
use super::steps::Lowering;

/// A result with so many times the elements of an operand is worth copying that for.
const MIN_GROWTH: usize = 2;

/// `view` with each group of axes as one axis, if their strides allow.
fn merged(view: &View, shape: &[usize], groups: &[Vec<usize>]) -> Option<Operand> {
    let strides =
        groups.iter().map(|axes| merged_stride(view, shape, axes)).collect::<Option<_>>()?;
    let shape = groups.iter().map(|axes| axes.iter().map(|&axis| shape[axis]).product()).collect();
    Some(Operand { shape, view: View { strides, ..view.clone() } })
}

impl Lowering<'_> {
    /// Each operand's own axes become the rows or columns as far as they merge, and the rest join
    /// the batch. Only contracted axes that do not merge cost a copy, and those of a small operand
    /// that meets one matrix.
    pub fn dot(&mut self, id: NodeId, dot: &Dot) {
        let (module, node) = (self.module, &self.module[id]);
        let (factors, shape, rank) = ([&dot.lhs, &dot.rhs], node.ty.shape(), node.ty.rank());
        let views = [0, 1].map(|side| self.view(node.inputs[side]));
        let shapes = [0, 1].map(|side| module[node.inputs[side]].ty.shape());
        let axes = |side: usize, wanted: &[usize]| -> Vec<usize> {
            wanted
                .iter()
                .filter_map(|wanted| factors[side].iter().position(|factor| factor == wanted))
                .collect()
        };
        let merges = |side: usize, wanted: &[usize]| {
            // The copy of a small operand costs less than a result that is written in pieces.
            let is_small = MIN_GROWTH * module[node.inputs[side]].ty.elements()
                <= node.ty.elements()
                && views[1 - side].strides.len() == 2;
            is_small || merged_stride(&views[side], &shapes[side], &axes(side, wanted)).is_some()
        };

        // The larger operand decides the order of the sum, so that a copy falls on the smaller.
        let larger = usize::from(
            module[node.inputs[1]].ty.elements() > module[node.inputs[0]].ty.elements(),
        );
        let summed = (0..factors[larger].len()).filter(|&axis| factors[larger][axis] >= rank);
        let summed: Vec<_> = memory_order(&views[larger], summed)
            .iter()
            .map(|&axis| factors[larger][axis])
            .collect();
        let [rows, columns] = [0, 1].map(|side| {
            let own: Vec<_> =
                (0..rank).filter(|factor| !factors[1 - side].contains(factor)).collect();
            let runs =
                (0..own.len()).flat_map(|start| (start..own.len()).map(move |last| start..=last));
            let runs = runs
                .map(|run| own[run].to_vec())
                .filter(|run| run[run.len() - 1] - run[0] < run.len() && merges(side, run));
            runs.max_by_key(|run| run.iter().map(|&factor| shape[factor]).product::<usize>())
                .unwrap_or_default()
        });
        let batch: Vec<_> = (0..rank)
            .filter(|factor| !rows.contains(factor) && !columns.contains(factor))
            .collect();

        let groups = |last: [&Vec<usize>; 2]| {
            batch.iter().map(|&factor| vec![factor]).chain(last.map(Vec::clone)).collect::<Vec<_>>()
        };
        let mut operand = |side: usize, last| {
            let groups: Vec<_> = groups(last).iter().map(|group| axes(side, group)).collect();
            let Operand { shape: own, view } = self.regrouped(node.inputs[side], &groups);
            // Along a batch axis that it lacks, it repeats.
            let batch_shape = batch.iter().map(|&factor| shape[factor]);
            Operand { shape: batch_shape.chain(own[batch.len()..].iter().copied()).collect(), view }
        };
        let mut inputs = vec![operand(0, [&rows, &summed]), operand(1, [&summed, &columns])];
        let zero_points = node.inputs[2..].iter();
        inputs.extend(zero_points.map(|&id| Operand { shape: Vec::new(), view: self.view(id) }));
        let view = self.allocate(&node.ty);
        self.define(id, &view);
        let output = merged(&view, &shape, &groups([&rows, &columns]));
        let output = output.expect("consecutive axes of a dense buffer merge");
        self.run(Call::new(Dot::matmul(batch.len()), inputs, vec![Some(output)]).into());
    }

    /// The value of `id` with each group of axes as one axis, copied if its strides do not allow
    /// it.
    fn regrouped(&mut self, id: NodeId, groups: &[Vec<usize>]) -> Operand {
        let (view, ty) = (self.view(id), &self.module[id].ty);
        merged(&view, &ty.shape(), groups).unwrap_or_else(|| {
            let packed = self.allocate_in_order(ty, groups.concat());
            self.copy(id, Source::Memory(view), &packed);
            merged(&packed, &ty.shape(), groups).expect("it was packed in this order")
        })
    }
}
