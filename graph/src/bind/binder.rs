//! Emits the entries of a model in order.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::imported::Imported;
use crate::length::Length;
use crate::model::Action;
use crate::op::{Assign, Broadcast, CheckIndex, Constant, Identity, Signature, Variable};
use crate::{
    Binding, Dim, Emitter, GraphError, Mode, Model, NodeId, Op, Origin, Phase, Scalar, SourceOpId,
    Type, Val, autodiff, simplify,
};

pub(super) struct Binder<'a> {
    model: &'a Model,
    mode: Mode,
    emitter: &'a Emitter,
    binding: &'a Binding,
    lengths: Vec<usize>,
    /// Whether variables stand for their first values.
    pub first_values: bool,
    pub values: HashMap<SourceOpId, Val<'a>>,
    /// By loss and target.
    gradients: HashMap<(SourceOpId, SourceOpId), Val<'a>>,
    /// The values of each imported op that was lowered, by the op and its operands.
    emitted: HashMap<(*const (), Vec<NodeId>), Vec<Val<'a>>>,
    /// The entries whose types the builder's ops rely on.
    relied_on: HashSet<SourceOpId>,
}

impl<'a> Binder<'a> {
    pub fn new(model: &'a Model, mode: Mode, emitter: &'a Emitter, binding: &'a Binding) -> Self {
        let lengths = model.resolve(binding);
        let (first_values, values, gradients, emitted, relied_on) = Default::default();
        Self {
            model,
            mode,
            emitter,
            binding,
            lengths,
            first_values,
            values,
            gradients,
            emitted,
            relied_on,
        }
    }

    /// Binds all but the entries that wait for a value which devices must compute, and returns those.
    pub fn run(&mut self, entries: &[SourceOpId]) -> Result<HashSet<SourceOpId>, GraphError> {
        let built = entries.iter().map(|&id| self.model.entry(id));
        let built = built.filter(|entry| !entry.is_imported());
        if self.model.has_imports() {
            self.relied_on = built.flat_map(|entry| entry.operands.clone()).collect();
        }
        let mut waiting = HashSet::new();
        for &id in entries {
            let operands = self.model.entry(id).operands_in(self.mode);
            let outcome =
                (!operands.iter().any(|own| waiting.contains(own))).then(|| self.step(id, entries));
            match outcome {
                Some(Ok(())) => {}
                // Any other error shows again in the last stage.
                Some(Err(error)) if self.emitter.folder.misses() == 0 => return Err(error),
                _ => _ = waiting.insert(id),
            }
        }
        Ok(waiting)
    }

    /// Binds one of `entries`.
    pub fn step(&mut self, id: SourceOpId, entries: &[SourceOpId]) -> Result<(), GraphError> {
        let value = self.bind(id, entries).map_err(|problem| self.model.error(id, problem))?;
        self.values.extend(value.map(|value| (id, value)));
        Ok(())
    }

    /// Makes sure that every axis of an entry has a length.
    fn measure(&mut self, id: SourceOpId) -> Result<(), String> {
        let model = self.model;
        let open =
            |lengths: &[usize]| model.axes_of(id).find(|axis| lengths[axis.index()] == Dim::OPEN);
        if open(&self.lengths).is_some() {
            for (index, axis) in model.axes.iter().enumerate() {
                self.lengths[index] = match axis.length {
                    Length::Of { op, position } => {
                        let dim = self
                            .values
                            .get(&op)
                            .and_then(|value| value.ty().dims.get(position).copied());
                        dim.map_or(Dim::OPEN, |dim| dim.len)
                    }
                    _ => axis.resolve(&self.lengths, self.binding),
                };
            }
        }
        match open(&self.lengths) {
            Some(open) => Err(format!(
                "axis {:?} is open, and no fed input or given length says how long it is",
                model.axis_names[open.index()]
            )),
            None => Ok(()),
        }
    }

    fn import(
        &mut self,
        id: SourceOpId,
        imported: &'a Imported,
        operands: &[Val<'a>],
    ) -> Result<Val<'a>, String> {
        let key = (Arc::as_ptr(&imported.op).cast(), operands.iter().map(|x| x.id).collect());
        if !self.emitted.contains_key(&key) {
            let (emitter, mode) = (self.emitter, imported.mode.unwrap_or(self.mode));
            let first_new = NodeId::new(emitter.module().nodes.len());
            let lower = || {
                let values = imported.op.lower(emitter, operands, mode)?.into_iter();
                Ok(values.map(|value| simplify::recognise(value, first_new)).collect())
            };
            self.emitted.insert(key.clone(), emitter.importing(imported.unnamed, lower)?);
        }
        let value = self.emitted[&key].get(imported.position);
        let value = *value.ok_or_else(|| format!("it has no output {:?}", imported.name))?;
        if !imported.is_pinned && !self.relied_on.contains(&id) {
            return Ok(value);
        }
        self.values.insert(id, value);
        let (measured, found) = (self.measure(id), value.ty());
        let ty = self.model.entry(id).ty(&self.lengths);
        if measured.is_err() || (ty.dtype, ty.shape()) != (found.dtype, found.shape()) {
            return Err(format!(
                "{:?} was taken to be {}, but for these inputs it is {}{:?}",
                imported.name,
                self.model.describe(id),
                found.dtype,
                found.shape()
            ));
        }
        // Later ops read this node, so that a gradient with respect to it is complete.
        let axes = (0..ty.rank()).collect();
        let value = if imported.is_pinned {
            value.apply(Broadcast { axes }, &[], ty.clone())
        } else {
            value
        };
        Ok(value.apply(Identity::Copy, &[], ty))
    }

    fn bind(&mut self, id: SourceOpId, entries: &[SourceOpId]) -> Result<Option<Val<'a>>, String> {
        let (model, emitter) = (self.model, self.emitter);
        if !model.entry(id).is_imported() {
            self.measure(id)?;
        }
        let (entry, source_op) = (model.entry(id), &model.source_ops[id.index()]);
        let ty = entry.ty(&self.lengths);
        let read = entry.operands_in(self.mode).iter().filter(|&&id| !model.entry(id).is_update());
        let operands: Vec<_> = read.filter_map(|id| self.values.get(id).copied()).collect();
        // A variable may follow another and still serve the forward pass, as running statistics do.
        let is_late = |operand: &Val<'_>| {
            operand.with_node(|node| {
                node.origin.phase != Phase::Forward && !matches!(node.op, Op::Variable(_))
            })
        };
        let reads_gradient = !entry.is_variable() && operands.iter().any(is_late);
        let phase = if source_op.follows.is_some() || reads_gradient {
            Phase::Update
        } else {
            Phase::Forward
        };
        let origin = Origin { source_op: id, phase, micro_batch: None };
        emitter.set_origin(origin);

        Ok(Some(match &entry.action {
            Action::Group => return Ok(None),
            Action::Imported(imported) => self.import(id, imported, &operands)?,
            Action::Stored(stored) => emitter.push(
                Constant { value: Arc::new(stored.to_array(ty.dtype, ty.shape())?) },
                &[],
                ty,
            ),
            Action::Op(op @ Op::Input(_)) => {
                if let Some(fed) = self.binding.shapes.get(&id).filter(|fed| **fed != ty.shape()) {
                    let (expected, dtype) = (ty.describe(&model.axis_names), ty.dtype);
                    return Err(format!("it is {expected}, but was given {dtype}{fed:?}"));
                }
                ty.check_size()?;
                let input = emitter.push(op.clone(), &[], ty);
                if let Some(value) = self.binding.values.get(&id) {
                    emitter.folder.give(input.id, value.clone());
                }
                input
            }
            Action::Length(axis) => {
                emitter.full(&ty, Scalar::Int(self.lengths[axis.index()] as i128))
            }
            Action::Variable { .. } if self.first_values => {
                operands[0].apply(Identity::Copy, &[], ty)
            }
            Action::ByMode | Action::WithUpdate => operands[0].apply(Identity::Copy, &[], ty),
            Action::Downcast => operands[0].downcast(ty.dtype),
            Action::Variable { name, counter, .. } => {
                let variable = emitter.push(Variable { name: name.clone() }, &[], ty);
                if *counter {
                    emitter.set_origin(Origin { phase: Phase::Update, ..origin });
                    variable.apply(Assign {}, &[variable + 1.0], Type::unit());
                }
                variable
            }
            Action::Gradient => {
                let gradient = self.gradient(entry.operands[0], entry.operands[1], entries);
                emitter.set_origin(origin);
                gradient.downcast(ty.dtype).apply(Identity::Copy, &[], ty)
            }
            Action::Op(op) => {
                let types: Vec<_> = operands.iter().map(|operand| operand.ty()).collect();
                let signature = Signature { operands: types.iter().collect(), result: &ty };
                op.check(&signature, &model.axis_names)?;
                if let Some((operand, axis)) = op.rules().indices(&signature)
                    && !model.trusts_indices
                {
                    operands[operand].apply(CheckIndex { axis }, &[], Type::unit());
                }
                emitter.compute(op.clone(), &operands, ty)
            }
        }))
    }

    /// One backward pass serves every gradient of `loss` that `entries` ask for.
    fn gradient(
        &mut self,
        loss: SourceOpId,
        target: SourceOpId,
        entries: &[SourceOpId],
    ) -> Val<'a> {
        if !self.gradients.contains_key(&(loss, target)) {
            let asked = entries.iter().map(|&id| self.model.entry(id));
            let asked = asked.filter(|entry| {
                matches!(entry.action, Action::Gradient) && entry.operands[0] == loss
            });
            let widest = |value: &Val<'a>| value.unrounded().unwrap_or(*value);
            let (ids, targets): (Vec<_>, Vec<_>) = asked
                .filter_map(|entry| {
                    Some((entry.operands[1], widest(self.values.get(&entry.operands[1])?)))
                })
                .unzip();
            let output = widest(&self.values[&loss]);
            self.emitter.set_origin(Origin {
                phase: Phase::Backward,
                ..output.with_node(|node| node.origin)
            });
            let gradients = autodiff::backpropagate(output, output.fill(1.0), &targets);
            self.gradients.extend(ids.into_iter().map(|id| (loss, id)).zip(gradients));
        }
        self.gradients[&(loss, target)]
    }
}
