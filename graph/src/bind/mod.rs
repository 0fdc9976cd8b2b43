//! From a model and the lengths of its open axes to a module.

mod binder;
mod feeds;
mod infer;
mod spread;
mod stages;

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::autocast::autocast;
use crate::fold::Folder;
use crate::follow::link_updates;
use crate::length::Length;
use crate::model::Action;
use crate::op::{Assign, Variable};
use crate::{
    Binding, Emitter, GraphError, Mode, Model, Module, NodeId, Op, Origin, Phase, Precision,
    SourceOpId, Stored, Tensor, Type,
};
use binder::Binder;
pub(crate) use infer::infer_shapes;
pub use stages::Prefix;

/// Some outputs of a graph, as a function from a binding to a module. It holds a copy of the graph,
/// which the user may go on changing.
#[derive(Clone, Debug)]
pub struct Function {
    model: Model,
    blank: Module,
    /// The outputs that have a value, in the order of the module's results.
    results: Vec<SourceOpId>,
    /// The entries that the outputs depend on.
    live: Vec<SourceOpId>,
    inputs: Vec<SourceOpId>,
    open_axes: Vec<String>,
    mode: Mode,
}

impl Function {
    /// Without a `mode`, it trains if it computes a gradient.
    pub(crate) fn new(
        model: Model,
        outputs: &[SourceOpId],
        mode: Option<Mode>,
    ) -> Result<Self, GraphError> {
        let mode = mode.unwrap_or_else(|| {
            let is_gradient = |id: SourceOpId| matches!(model.entry(id).action, Action::Gradient);
            if model.reachable(outputs, Mode::Eval, false).into_iter().any(is_gradient) {
                Mode::Train
            } else {
                Mode::Eval
            }
        });
        let live = without_superseded(&model, model.reachable(outputs, mode, false));
        let is_input = |id: &SourceOpId| model.entry(*id).is_input();
        let mut function = Self {
            open_axes: Vec::new(),
            mode,
            blank: model.blank(),
            results: outputs.iter().copied().filter(|&id| !model.entry(id).is_update()).collect(),
            inputs: live.iter().copied().filter(is_input).collect(),
            live,
            model,
        };
        function.check_assignments()?;
        function.open_axes = function.find_open_axes();
        Ok(function)
    }

    fn check_assignments(&self) -> Result<(), GraphError> {
        let mut assigned = HashSet::new();
        for &id in &self.live {
            let entry = self.model.entry(id);
            if matches!(entry.action, Action::Op(Op::Assign(_)))
                && !assigned.insert(entry.operands[0])
            {
                let name = self.model.entry(entry.operands[0]).external_name().unwrap_or_default();
                return Err(self
                    .model
                    .error(id, format!("one computation assigns to {name:?} twice")));
            }
        }
        Ok(())
    }

    /// Where the value of `output` is among the module's results, if it is one.
    pub fn result_position(&self, output: Tensor<'_>) -> Option<usize> {
        let source_op = output.source_op_in(self.model.id)?;
        self.results.iter().position(|&result| result == source_op)
    }

    /// The source op of `op`, or of each member if it is a group. Empty unless the outputs need `op`.
    pub fn source_ops_of(&self, op: Tensor<'_>) -> Vec<SourceOpId> {
        let live = op
            .source_op_in(self.model.id)
            .filter(|source_op| self.live.binary_search(source_op).is_ok());
        let (mut source_ops, mut waiting) = (BTreeSet::new(), Vec::from_iter(live));
        while let Some(source_op) = waiting.pop() {
            let entry = self.model.entry(source_op);
            if source_ops.insert(source_op) && matches!(entry.action, Action::Group) {
                waiting.extend(&entry.operands);
            }
        }
        source_ops
            .into_iter()
            .filter(|&source_op| !matches!(self.model.entry(source_op).action, Action::Group))
            .collect()
    }

    /// The variables that it assigns to.
    pub(crate) fn assigned(&self) -> impl Iterator<Item = SourceOpId> {
        let entries = self.live.iter().map(|&id| self.model.entry(id));
        entries
            .filter(|entry| matches!(entry.action, Action::Op(Op::Assign(_))))
            .map(|entry| entry.operands[0])
    }

    /// The names of the inputs that it reads.
    pub fn inputs(&self) -> impl Iterator<Item = &str> {
        self.inputs.iter().filter_map(|&id| self.model.entry(id).external_name())
    }

    /// The names of the open axes whose lengths a binding must give.
    pub fn open_axes(&self) -> &[String] {
        &self.open_axes
    }

    /// Whether it has one module, whatever it is fed.
    pub fn is_closed(&self) -> bool {
        self.open_axes.is_empty() && !self.inputs.iter().any(|id| self.model.deciding.contains(id))
    }

    fn find_open_axes(&self) -> Vec<String> {
        let mut used = vec![false; self.model.axes.len()];
        for &id in &self.live {
            self.model.axes_of(id).for_each(|axis| used[axis.index()] = true);
        }
        let mut open = Vec::new();
        for (index, axis) in self.model.axes.iter().enumerate().rev() {
            match &axis.length {
                _ if !used[index] => {}
                Length::Open => open.push(axis.name.clone()),
                length => length.parts().iter().for_each(|part| used[part.index()] = true),
            }
        }
        open
    }

    /// The module for this binding, which may be only a [prefix](Module::prefix).
    pub fn bind(&self, binding: &Binding, precision: Precision) -> Result<Module, GraphError> {
        let emitter = Emitter::with_folder(self.blank.clone(), Folder::new(binding, false));
        let mut binder = Binder::new(&self.model, self.mode, &emitter, binding);
        let waiting = binder.run(&self.live)?;
        let node = |id: &SourceOpId| Some(binder.values.get(id)?.id);
        let results = Vec::from_iter(self.results.iter().filter_map(node));
        let read = waiting.iter().flat_map(|&id| self.model.entry(id).operands_in(self.mode));
        let read = read.chain(&self.results).filter_map(|id| binder.values.get(id));
        let live = read.map(|value| value.unrounded().unwrap_or(*value).id).collect();
        let f16_forms = emitter.unrounded.borrow().values().copied().collect();
        let mut module =
            autocast(stages::finish(emitter, binding, results, live), precision, &f16_forms);
        if self.model.has_imports() {
            // Imported ops leave much behind that they looked through or worked out.
            module = module.pruned();
            module.check()?;
        }
        link_updates(&mut module);
        Ok(module)
    }

    /// A module that gives each of these variables its first value. The nodes for a variable all
    /// stem from its source op, so they can be placed where it lives.
    pub fn initialiser(&self, variables: &[SourceOpId]) -> Result<Module, GraphError> {
        let emitter = Emitter::new(self.blank.clone());
        let mut ends = Vec::new();
        for &id in variables {
            let first = emitter.val(self.bind_first_value(&emitter, id)?);
            let name = self.model.entry(id).external_name().unwrap_or_default().to_owned();
            let variable = emitter.push(Variable { name }, &[], first.ty());
            ends.push(variable.apply(Assign {}, &[first], Type::unit()).id.index());
        }
        let mut module = emitter.finish(Vec::new());
        for (index, node) in module.nodes.iter_mut().enumerate() {
            let source_op = variables[ends.partition_point(|&end| end < index)];
            node.origin = Origin { source_op, phase: Phase::Forward, micro_batch: None };
        }
        Ok(module)
    }

    /// A module whose result is the first value of a variable.
    pub fn first_value(&self, variable: SourceOpId) -> Result<Module, GraphError> {
        let emitter = Emitter::new(self.blank.clone());
        let result = self.bind_first_value(&emitter, variable)?;
        Ok(emitter.finish(vec![result]))
    }

    /// Where in a file the first value of a variable is, if it is in one.
    pub fn stored(&self, variable: SourceOpId) -> Option<&Stored> {
        match &self.model.entry(*self.model.entry(variable).operands.first()?).action {
            Action::Stored(stored) => Some(stored),
            _ => None,
        }
    }

    fn bind_first_value(&self, emitter: &Emitter, id: SourceOpId) -> Result<NodeId, GraphError> {
        let needed = self.model.reachable(&[id], self.mode, true);
        if needed.iter().any(|&id| self.model.entry(id).is_input()) {
            return Err(self
                .model
                .error(id, "a variable's first value cannot depend on an input".into()));
        }
        let binding = Binding::new();
        let mut binder = Binder::new(&self.model, self.mode, emitter, &binding);
        binder.first_values = true;
        if !binder.run(&needed)?.is_empty() {
            return Err(self
                .model
                .error(id, "a computed value decides the shape of its first value".into()));
        }
        Ok(binder.values[&id].id)
    }
}

/// An imported layer that is applied twice updates its statistics twice. The later value is computed
/// from the earlier one, so only the later is assigned.
fn without_superseded(model: &Model, mut live: Vec<SourceOpId>) -> Vec<SourceOpId> {
    let imported = live.iter().map(|&id| model.entry(id)).filter(|entry| entry.is_imported());
    let operands = imported.flat_map(|entry| entry.operands.iter().copied());
    let updates: BTreeSet<_> = operands.filter(|&id| model.entry(id).is_update()).collect();
    let variable = |update: SourceOpId| model.entry(update).operands[0];
    let is_live = |update: &&SourceOpId| live.binary_search(update).is_ok();
    let last: HashMap<_, _> =
        updates.iter().filter(is_live).map(|&update| (variable(update), update)).collect();
    live.retain(|id| !updates.contains(id) || last[&variable(*id)] == *id);
    live
}
