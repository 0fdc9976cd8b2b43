//! Completes a placement file's hints for an imported model. One of PyTorch's exporters names ops
//! after their layers and makes up names for most weights, and the other does the reverse, so a
//! pattern for a layer matches only half of it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use crate::model::Action;
use crate::{Function, Kind, Module, Op, SourceOpId};

/// What a value that is not a constant is computed from.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Weights,
    Inputs,
}

impl Function {
    /// A weight without devices goes to its first imported reader that has some. Then an imported
    /// op without devices goes with its weights, or if it has none with its latest operand.
    pub fn spread_hints(&self, module: &mut Module) {
        let (model, source_ops) = (&self.model, Arc::make_mut(&mut module.source_ops));
        let is_imported = |id: &SourceOpId| model.entry(*id).is_imported();
        let imported: Vec<_> = self.live.iter().copied().filter(is_imported).collect();
        let mut share = |from: SourceOpId, to: SourceOpId| {
            let (hint, to) =
                (source_ops[from.index()].hint.clone(), &mut source_ops[to.index()].hint);
            if to.devices.is_none() && hint.devices.is_some() {
                to.micro_batches = to.micro_batches.take().or(hint.micro_batches);
                to.devices = hint.devices;
            }
        };
        let is_variable = |id: &SourceOpId| model.entry(*id).is_variable();
        for &id in &imported {
            let weights = model.entry(id).operands.iter().copied().filter(is_variable);
            weights.for_each(|weight| share(id, weight));
        }

        let mut sources = HashMap::new();
        for &id in &self.live {
            let entry = model.entry(id);
            let operands = entry
                .operands
                .iter()
                .filter_map(|operand| Some((*sources.get(operand)?, *operand)));
            let operands: Vec<(Source, SourceOpId)> = operands.collect();
            // Shapes and masks are no guide: every layer reads the same ones.
            let floats = operands
                .iter()
                .filter(|(_, operand)| model.entry(*operand).dtype.kind() == Kind::Float);
            let leader = floats.min_by_key(|(source, operand)| (*source, Reverse(*operand)));
            if let Some(&(_, leader)) = leader.filter(|_| is_imported(&id)) {
                share(leader, id);
            }
            let source = match entry.action {
                Action::Variable { .. } => Some(Source::Weights),
                Action::Op(Op::Input(_)) => Some(Source::Inputs),
                _ => operands.iter().map(|(source, _)| *source).max(),
            };
            sources.extend(source.map(|source| (id, source)));
        }
    }
}
