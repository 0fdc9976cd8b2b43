//! Finds the logits of a classifier that ends in probabilities. A loss takes those, because the
//! logarithm of a probability that has underflowed has no gradient.

use std::collections::HashSet;

use super::Tensor;
use crate::length::Length;
use crate::model::{Action, Entry};
use crate::op::Identity;
use crate::{Elementwise, Head, Kind, Model, Op, SourceOpId, Unary};

fn head(entry: &Entry) -> Option<Head> {
    let head = match &entry.action {
        Action::Imported(imported) => imported.op.head(),
        Action::Op(Op::Softmax(_)) => Some(Head::Softmax),
        Action::Op(Op::Elementwise(Elementwise::Unary(Unary::Sigmoid))) => Some(Head::Sigmoid),
        Action::Op(Op::Identity(Identity::Copy) | Op::Broadcast(_) | Op::Reshape(_))
        | Action::Op(Op::Elementwise(Elementwise::Cast))
        | Action::Downcast => Some(Head::Rearrange),
        Action::Op(Op::Constant(_)) => Some(Head::Constant),
        _ => None,
    };
    head.filter(|&head| head == Head::Constant || entry.dtype.kind() == Kind::Float)
}

/// The softmax or sigmoid that all of the value `id` stems from.
fn source(model: &Model, id: SourceOpId) -> Option<Head> {
    let (mut open, mut seen) = (vec![id], HashSet::new());
    let (mut found, mut is_mixed) = (None, false);
    while let Some(id) = open.pop() {
        let entry = model.entry(id);
        match head(entry)? {
            _ if !seen.insert(id) => {}
            Head::Rearrange | Head::Select => open.push(*entry.operands.first()?),
            Head::Mix => {
                is_mixed = true;
                open.extend(&entry.operands);
            }
            Head::Constant => {}
            own if *found.get_or_insert(own) == own => {}
            _ => return None,
        }
    }
    // A scaled sigmoid is a common way to cap logits.
    found.filter(|&head| head == Head::Softmax || !is_mixed)
}

/// Adds the op `id` again, with another first operand of the same type.
fn repeat(model: &mut Model, id: SourceOpId, first: SourceOpId) -> Option<SourceOpId> {
    let (mut entry, source_op) = (model.entry(id).clone(), model.source_ops[id.index()].clone());
    entry.operands[0] = first;
    if let Action::Imported(imported) = &mut entry.action {
        imported.name += " (logits)";
    }
    let (dtype, axes) = (entry.dtype, entry.axes.clone());
    let copy = model.push(entry, source_op).ok()?;
    let axes =
        axes.iter().enumerate().map(|(position, &axis)| match model.axes[axis.index()].length {
            Length::Of { .. } => (Some(axis), Length::Of { op: copy, position }),
            _ => (Some(axis), Length::Product(vec![axis])),
        });
    model.retype(copy, dtype, axes.collect());
    Some(copy)
}

impl Tensor<'_> {
    /// If it holds the probabilities of a softmax or of a sigmoid: which.
    #[doc(hidden)]
    pub fn probabilities(self) -> Option<Head> {
        source(&self.graph.state.borrow().model, self.id?)
    }

    /// If it is a softmax or a sigmoid, perhaps rearranged: its operand, rearranged alike.
    #[doc(hidden)]
    pub fn logits(self) -> Option<Self> {
        let model = &mut self.graph.state.borrow_mut().model;
        let (mut id, mut later) = (self.id?, Vec::new());
        while head(model.entry(id))? == Head::Rearrange {
            later.push(id);
            id = *model.entry(id).operands.first()?;
        }
        head(model.entry(id)).filter(|head| matches!(head, Head::Softmax | Head::Sigmoid))?;
        let logits = *model.entry(id).operands.first()?;
        let logits = later.iter().try_rfold(logits, |x, &id| repeat(model, id, x))?;
        Some(Self { id: Some(logits), ..self })
    }
}
