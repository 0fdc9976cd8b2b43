//! The call of an op that the back end claims.

use hetr_graph::NodeId;
use hetr_graph::program::{Call, Layout, Operand, View};

use super::layout::{Source, memory_order};
use super::steps::Lowering;

impl Lowering<'_> {
    /// `results` are nodes of one op on the same operands.
    pub fn call(&mut self, results: &[NodeId]) {
        let (module, node) = (self.module, &self.module[results[0]]);
        // If nothing claims it, loading says so.
        let claim = self.capabilities.claim(&node.op, &module.signature(node));
        let layout = claim.map_or(Layout::RowMajor, |claim| claim.layout);
        let inputs = node.inputs.iter().enumerate().map(|(at, &input)| {
            let view = match layout {
                Layout::InPlace if at == 0 => self.allocate(&node.ty),
                Layout::ContiguousRows => self.with_contiguous_rows(input),
                Layout::Dense => self.dense(input),
                _ => self.view(input),
            };
            Operand { shape: module[input].ty.shape(), view }
        });
        let inputs: Vec<_> = inputs.collect();

        let ops = node.op.rules().results();
        let mut outputs = vec![None; ops.len().max(usize::from(node.op.has_value()))];
        for &id in results.iter().filter(|_| node.op.has_value()) {
            let (at, ty) =
                (ops.iter().position(|op| *op == module[id].op).unwrap_or(0), &module[id].ty);
            let output = outputs[at].get_or_insert_with(|| {
                let view = match layout {
                    Layout::InPlace => inputs[0].view.clone(),
                    // Heads are usually a transposed view. This makes the transpose back free.
                    Layout::LikeOperands => {
                        self.allocate_in_order(ty, memory_order(&inputs[at].view, 0..ty.rank()))
                    }
                    _ => self.allocate(ty),
                };
                Operand { shape: ty.shape(), view }
            });
            self.define(id, &output.view);
        }
        if layout == Layout::InPlace {
            // This goes away if it turns out to be from a variable to itself.
            let from = self.source(node.inputs[0]);
            self.copy(results[0], from, &inputs[0].view);
        }
        let call = Call::new(node.op.clone(), inputs, outputs);
        self.run(Call { source: node.origin.source_op.index(), ..call }.into());
    }

    pub fn with_contiguous_rows(&mut self, id: NodeId) -> View {
        let (view, ty) = (self.view(id), &self.module[id].ty);
        if ty
            .dims
            .iter()
            .zip(&view.strides)
            .next_back()
            .is_none_or(|(dim, &by)| dim.len < 2 || by < 2)
        {
            return view;
        }
        self.packed(id, view)
    }

    fn dense(&mut self, id: NodeId) -> View {
        let operand = Operand { shape: self.module[id].ty.shape(), view: self.view(id) };
        if operand.is_dense() { operand.view } else { self.packed(id, operand.view) }
    }

    /// A row-major copy, which later readers get too.
    fn packed(&mut self, id: NodeId, view: View) -> View {
        let packed = self.copied(id, Source::Memory(view));
        self.define(id, &packed);
        packed
    }
}
