//! Micro-batches: a split in time, by the same factor rules that split over devices.
//!
//! Each hinted op becomes one op per micro-batch. Partials accumulate as their micro-batches go by,
//! and an op that needs a whole value waits for all micro-batches, so the answer never changes.

use std::collections::HashMap;

use hetr_graph::op::Factors;
use hetr_graph::{Cut, Emitter, Hint, Module, Node, NodeId, Op, Origin, Val, apportion};

pub fn unroll(module: &Module, hints: &[Hint]) -> Module {
    let emitter = Emitter::new(module.blank());
    let mut unroller =
        Unroller { module, emitter: &emitter, unrolled: Vec::new(), slices: HashMap::new() };
    for node in &module.nodes {
        let factors = node.op.rules().factors(&module.signature(node));
        let value = match unroller.choose(node, &factors, &hints[node.origin.source_op.index()]) {
            Some((factor, split)) => unroller.in_parts(node, &factors, factor, &split),
            None => unroller.at_once(node),
        };
        unroller.unrolled.push(value);
    }
    let results = module.results.iter().map(|&result| unroller.whole(result).id).collect();
    emitter.finish(results).pruned()
}

/// What has been made of one node. It has at least one of the two.
struct Unrolled<'e> {
    whole: Option<Val<'e>>,
    /// An axis, its split, and the value of each micro-batch.
    parts: Option<(usize, Cut, Vec<Val<'e>>)>,
}

struct Unroller<'e> {
    module: &'e Module,
    emitter: &'e Emitter,
    unrolled: Vec<Unrolled<'e>>,
    slices: HashMap<(NodeId, usize, Cut), Vec<Val<'e>>>,
}

impl<'e> Unroller<'e> {
    /// The factor to split: the one that the hint names, or else one on which an operand is split.
    fn choose(&self, node: &Node, factors: &Factors, hint: &Hint) -> Option<(usize, Cut)> {
        let wanted = hint.micro_batches.as_ref()?;
        // A variable has no micro-batches, and other sources are cut by their readers.
        if node.inputs.is_empty() || matches!(node.op, Op::Assign(_)) {
            return None;
        }
        let types = self.module.signature(node);
        let lengths = factors.lengths(&types);
        let by_name = factors.named(&types, &wanted.axis, &self.module.axis_names).map(|factor| {
            let mut bounds = apportion(lengths[factor], &wanted.shares);
            bounds.dedup();
            (factor, Cut::new(Vec::new(), bounds))
        });
        let inherited = || {
            node.inputs.iter().zip(&factors.operands).find_map(|(input, factors)| {
                let (axis, split, _) = self.unrolled[input.index()].parts.as_ref()?;
                let factor = factors[*axis]?;
                Some((factor, split.rescaled(lengths[factor])?))
            })
        };
        by_name.or_else(inherited).filter(|(_, split)| split.bounds.len() > 2)
    }

    fn at_once(&mut self, node: &Node) -> Unrolled<'e> {
        let inputs: Vec<_> = node.inputs.iter().map(|&input| self.whole(input)).collect();
        self.emitter.set_origin(node.origin);
        Unrolled {
            whole: Some(self.emitter.push(node.op.clone(), &inputs, node.ty.clone())),
            parts: None,
        }
    }

    fn in_parts(
        &mut self,
        node: &Node,
        factors: &Factors,
        factor: usize,
        split: &Cut,
    ) -> Unrolled<'e> {
        let count = split.bounds.len() - 1;
        let axis_of = |axes: &[Option<usize>]| axes.iter().position(|&axis| axis == Some(factor));
        let scaled = |len| split.rescaled(len).expect("a factor divides the axes that carry it");
        let mut operands = Vec::new();
        for (&input, axes) in node.inputs.iter().zip(&factors.operands) {
            operands.push(match axis_of(axes) {
                Some(axis) => {
                    self.parts(input, axis, scaled(self.module[input].ty.dims[axis].len), node)
                }
                None => vec![self.whole(input); count],
            });
        }
        let of_result = axis_of(&factors.result).map(|axis| (axis, scaled(node.ty.dims[axis].len)));
        let mut starts = vec![0; factors.lengths(&self.module.signature(node)).len()];
        let mut values: Vec<Val<'e>> = Vec::new();
        for micro_batch in 0..count {
            self.emitter
                .set_origin(Origin { micro_batch: Some(micro_batch as u32), ..node.origin });
            let ty = match &of_result {
                Some((axis, cut)) => node.ty.with_len(*axis, cut.part(micro_batch).len()),
                None => node.ty.clone(),
            };
            starts[factor] = split.bounds[micro_batch];
            let op = node.op.rules().shifted(&starts, &ty).unwrap_or_else(|| node.op.clone());
            let inputs: Vec<_> = operands.iter().map(|parts| parts[micro_batch]).collect();
            let value = self.emitter.push(op, &inputs, ty);
            values.push(match values.last() {
                Some(sum) if of_result.is_none() && node.op.has_value() => {
                    sum.binary(factors.reduction.binary(), value)
                }
                _ => value,
            });
        }
        match of_result {
            Some((axis, cut)) => Unrolled { whole: None, parts: Some((axis, cut, values)) },
            None => Unrolled { whole: values.pop(), parts: None },
        }
    }

    fn whole(&mut self, id: NodeId) -> Val<'e> {
        let Unrolled { whole, parts } = &mut self.unrolled[id.index()];
        *whole.get_or_insert_with(|| {
            let (axis, _, values) = parts.as_ref().expect("a value is whole or in parts");
            self.emitter.set_origin(self.module[id].origin);
            self.emitter.concat(values, *axis)
        })
    }

    /// The value of `id` in each micro-batch of `reader`.
    fn parts(&mut self, id: NodeId, axis: usize, split: Cut, reader: &Node) -> Vec<Val<'e>> {
        if let Some((own_axis, own_cut, values)) = &self.unrolled[id.index()].parts
            && (*own_axis, own_cut) == (axis, &split)
        {
            return values.clone();
        }
        let (whole, node, emitter) = (self.whole(id), &self.module[id], self.emitter);
        let part = |micro_batch: usize| {
            let range = split.part(micro_batch);
            let (mut starts, ty) = (vec![0; node.ty.rank()], node.ty.with_len(axis, range.len()));
            starts[axis] = range.start;
            let micro_batch = Some(micro_batch as u32);
            // An input is fed in parts rather than fed whole and sliced.
            match node.inputs.is_empty().then(|| node.op.rules().shifted(&starts, &ty)).flatten() {
                Some(source) => {
                    emitter.set_origin(Origin { micro_batch, ..node.origin });
                    emitter.push(source, &[], ty)
                }
                None => {
                    emitter.set_origin(Origin { micro_batch, ..reader.origin });
                    whole.slice(axis, range)
                }
            }
        };
        let make = || (0..split.bounds.len() - 1).map(part).collect();
        self.slices.entry((id, axis, split.clone())).or_insert_with(make).clone()
    }
}
