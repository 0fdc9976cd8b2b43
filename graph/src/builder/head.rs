//! Finds the logits of a classifier that ends in probabilities. A loss takes those, because the
//! logarithm of a probability that has underflowed has no gradient.

use super::Tensor;
use crate::length::Length;
use crate::model::{Action, Entry};
use crate::op::Identity;
use crate::{Elementwise, Head, Kind, Model, Op, SiteId, Unary};

fn head(entry: &Entry) -> Option<Head> {
    match &entry.action {
        _ if entry.dtype.kind() != Kind::Float => None,
        Action::Imported(imported) => imported.recipe.head(),
        Action::Op(Op::Softmax(_)) => Some(Head::Softmax),
        Action::Op(Op::Elementwise(Elementwise::Unary(Unary::Sigmoid))) => Some(Head::Sigmoid),
        Action::Op(Op::Identity(Identity::Copy) | Op::Broadcast(_) | Op::Reshape(_))
        | Action::Op(Op::Elementwise(Elementwise::Cast))
        | Action::Narrow => Some(Head::Rearrange),
        _ => None,
    }
}

/// Adds the op `id` again, with another first operand of the same type.
fn repeat(model: &mut Model, id: SiteId, first: SiteId) -> Option<SiteId> {
    let (mut entry, site) = (model.entry(id).clone(), model.sites[id.index()].clone());
    entry.operands[0] = first;
    if let Action::Imported(imported) = &mut entry.action {
        imported.name += " (logits)";
    }
    let (dtype, axes) = (entry.dtype, entry.axes.clone());
    let copy = model.push(entry, site).ok()?;
    let axes =
        axes.iter().enumerate().map(|(position, &axis)| match model.axes[axis.index()].length {
            Length::Of { .. } => (Some(axis), Length::Of { op: copy, position }),
            _ => (Some(axis), Length::Product(vec![axis])),
        });
    model.retype(copy, dtype, axes.collect());
    Some(copy)
}

impl Tensor<'_> {
    /// If it is a softmax or a sigmoid, perhaps rearranged: which, and its operand rearranged alike.
    #[doc(hidden)]
    pub fn logits(self) -> Option<(Head, Self)> {
        let model = &mut self.graph.state.borrow_mut().model;
        let (mut id, mut later) = (self.id?, Vec::new());
        while head(model.entry(id))? == Head::Rearrange {
            later.push(id);
            id = *model.entry(id).operands.first()?;
        }
        let (activation, logits) = (head(model.entry(id))?, *model.entry(id).operands.first()?);
        let logits = later.iter().try_rfold(logits, |x, &id| repeat(model, id, x))?;
        Some((activation, Self { id: Some(logits), ..self }))
    }
}
