//! The kernel for a group of elementwise ops and reductions.

use std::collections::HashMap;

use hetr_graph::Op;
use hetr_graph::program::{Fused, FusionKind, Instr, Kernel, Store, Value, View};

use super::fuse::{Fusion, Group, is_view};
use super::layout::{Source, memory_order, spread};
use super::steps::Lowering;

/// The order in memory of the loads that repeat along no axis, if they agree on one. A result that
/// is laid out like them costs no transpose.
fn common_order(values: &[Value], shape: &[usize]) -> Option<Vec<usize>> {
    let (long, short): (Vec<_>, Vec<_>) = (0..shape.len()).partition(|&axis| shape[axis] > 1);
    let mut orders = values.iter().filter_map(|value| match &value.instr {
        Instr::Load(view) if long.iter().all(|&axis| view.strides[axis] > 0) => {
            Some(memory_order(view, long.iter().copied()))
        }
        _ => None,
    });
    let first = orders.next().filter(|order| !order.is_sorted())?;
    orders.all(|order| order == first).then(|| [short, first].concat())
}

impl Lowering<'_> {
    pub fn fused(&mut self, group: &Group, fusion: &Fusion) {
        let (module, rank) = (self.module, group.shape.len());
        let (mut values, mut stores) = (Vec::new(), Vec::new());
        let (mut computed, mut loaded) = (HashMap::new(), HashMap::new());
        // A per-row value lacks the axes of the row.
        let widened =
            |view: View| spread(view.clone(), &(0..view.strides.len()).collect::<Vec<_>>(), rank);
        for &id in group.members.iter().rev() {
            let node = &module[id];
            let mut operands = Vec::new();
            for &input in &node.inputs {
                let mut base = input;
                while self.sources[base.index()].is_none() && is_view(&module[base].op) {
                    base = module[base].inputs[0];
                }
                operands.push(computed.get(&base).copied().unwrap_or_else(|| {
                    *loaded.entry(input).or_insert_with(|| {
                        let instr = match self.source(input) {
                            Source::Memory(view) => Instr::Load(widened(view)),
                            other => other.into(),
                        };
                        values.push(Value { dtype: module[input].ty.dtype, instr });
                        values.len() - 1
                    })
                }));
            }
            let instr = match &node.op {
                Op::Elementwise(op) => Instr::Apply(*op, operands),
                Op::Reduce(reduce) => Instr::Reduce(reduce.reduction, operands[0]),
                other => unreachable!("{other} is never fused"),
            };
            values.push(Value { dtype: node.ty.dtype, instr });
            computed.insert(id, values.len() - 1);
            if fusion.escapes[id.index()] {
                let is_free = node.ty.rank() == rank
                    && !matches!(group.kind, FusionKind::Rows { .. })
                    && !fusion.needs_row_major[id.index()];
                let view = match is_free.then(|| common_order(&values, &group.shape)).flatten() {
                    Some(order) => self.allocate_in_order(&node.ty, order),
                    None => self.allocate(&node.ty),
                };
                self.define(id, &view);
                let view = match (&node.op, &group.kind) {
                    (Op::Reduce(_), FusionKind::Reduce { axes }) => spread(
                        view,
                        &(0..rank).filter(|axis| !axes.contains(axis)).collect::<Vec<_>>(),
                        rank,
                    ),
                    _ => widened(view),
                };
                stores.push(Store { value: values.len() - 1, view });
            }
        }
        self.run(Kernel::Fused(Fused {
            shape: group.shape.clone(),
            kind: group.kind.clone(),
            values,
            stores,
        }));
    }
}
