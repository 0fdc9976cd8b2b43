//! Ops of a model that was made elsewhere, whose shapes are worked out anew for each binding.
//!
//! The type that such an op has in the model is inferred. It is enforced only where an op of the
//! builder relies on it.

use std::fmt;
use std::sync::Arc;

use crate::length::{AxisDef, Length};
use crate::model::Action;
use crate::{AxisId, DType, Emitter, Mode, Model, SourceOpId, UNNAMED, Val};

/// An op of a front end. It is lowered once per binding, when its operands have integer shapes.
pub trait ImportedOp: fmt::Display + Send + Sync {
    /// Its results, in terms of the graph's own ops.
    fn lower<'e>(
        &'e self,
        emitter: &'e Emitter,
        operands: &[Val<'e>],
        mode: Mode,
    ) -> Result<Vec<Val<'e>>, String>;

    /// What it does to its first operand, if it can be part of a classifier's head.
    fn head(&self) -> Option<Head>;
}

/// An op between a classifier's logits and its output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Head {
    /// The output is a distribution over the classes.
    Softmax,
    /// Each element of the output is a probability of its own.
    Sigmoid,
    /// It only moves or casts elements.
    Rearrange,
    /// It picks, bounds or averages elements of its first operand, so probabilities stay so.
    Select,
    /// It adds up or scales its operands, as an ensemble does with distributions.
    Mix,
    /// It reads nothing.
    Constant,
}

/// One value of an [`ImportedOp`].
#[derive(Clone)]
pub(crate) struct Imported {
    pub op: Arc<dyn ImportedOp>,
    /// The label of the axes that it makes.
    pub unnamed: AxisId,
    /// Which of its values.
    pub position: usize,
    /// What the file calls the value.
    pub name: String,
    /// Whether a hint is meant for the value itself, so that later ops may not look through it.
    pub is_pinned: bool,
    /// The mode that it is kept in, whatever the computation's.
    pub mode: Option<Mode>,
    /// How many of the last operands only training needs.
    pub training_operands: usize,
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.op, self.name)
    }
}

impl Model {
    /// Gives an imported value another type. Each axis is called like the one beside its length,
    /// or after the value and its position if that has no name or the name is taken.
    pub fn retype(&mut self, id: SourceOpId, dtype: DType, axes: Vec<(Option<AxisId>, Length)>) {
        let Action::Imported(Imported { name: value, .. }) = self.entry(id).action.clone() else {
            return;
        };
        let (mut names, mut ids) = (vec![UNNAMED.to_owned()], Vec::new());
        for (position, (like, length)) in axes.into_iter().enumerate() {
            let mut name = like.map_or(UNNAMED, |like| &self.axis_names[like.index()]).to_owned();
            let is_free = !names.contains(&name);
            if !is_free {
                name = format!("{value}.{position}");
            }
            names.push(name.clone());
            ids.push(match like.filter(|&like| is_free && length.parts() == [like]) {
                Some(same) => same,
                None => self.add_axis(AxisDef { name, length }).expect("its parts exist"),
            });
        }
        (self.entries[id.index()].dtype, self.entries[id.index()].axes) = (dtype, ids);
    }

    /// Whether any of it was imported.
    pub fn has_imports(&self) -> bool {
        self.entries
            .iter()
            .any(|entry| matches!(entry.action, Action::Imported(_) | Action::Stored(_)))
    }
}
