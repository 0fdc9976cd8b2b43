//! The graph as the user wrote it: axes may be open, and gradients are asked for but not derived.
//!
//! Everything enters through [`Model::add_axis`] and [`Model::push`], from the builder and from
//! JSON alike, so a model is always well formed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use indexmap::{IndexMap, IndexSet};
use serde::{Deserialize, Serialize};

use crate::imported::Imported;
use crate::length::{AxisDef, Length};
use crate::op::{Signature, Variable};
use crate::{
    AxisId, Binding, DType, Dim, GraphError, Kind, Line, Listing, Module, Op, SourceOp, SourceOpId,
    Stored, Type, ensure,
};

/// Whether a computation trains a model or uses it, which matters to dropout and batch norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Dropout drops. Batch norm uses the batch's statistics, and updates its running ones.
    Train,
    /// Dropout does nothing. Batch norm uses its running statistics.
    Eval,
}

/// What an [`Entry`] is: an op, or something that binding turns into ops.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Action {
    Op(Op),
    /// The operand is its first value.
    Variable {
        name: String,
        /// Whether every call that reads it also adds one to it.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        counter: bool,
        /// Whether optimizers leave it alone.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        frozen: bool,
    },
    /// The length of an axis, as an i64.
    Length(AxisId),
    /// The gradient of the first operand with respect to the second.
    Gradient,
    /// Several updates as one.
    Group,
    /// The first operand in [`Mode::Train`], and the second in [`Mode::Eval`].
    ByMode,
    /// The first operand. Whatever computes it also applies the second, an update.
    WithUpdate,
    /// The f32 result of a formula on f16, as f16. See [`Val::downcast`](crate::Val::downcast).
    Downcast,
    #[serde(skip)]
    Imported(Imported),
    #[serde(skip)]
    Stored(Stored),
}

/// One call of the builder.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub action: Action,
    pub operands: Vec<SourceOpId>,
    pub dtype: DType,
    pub axes: Vec<AxisId>,
}

impl Entry {
    pub fn is_input(&self) -> bool {
        matches!(self.action, Action::Op(Op::Input(_)))
    }

    pub fn is_variable(&self) -> bool {
        matches!(self.action, Action::Variable { .. })
    }

    pub fn is_imported(&self) -> bool {
        matches!(self.action, Action::Imported(_))
    }

    /// Whether it changes variables rather than having a value.
    pub fn is_update(&self) -> bool {
        matches!(self.action, Action::Group | Action::Op(Op::Assign(_)))
    }

    /// The operands that it needs in `mode`.
    pub fn operands_in(&self, mode: Mode) -> &[SourceOpId] {
        match (&self.action, mode) {
            (Action::ByMode, Mode::Train) => &self.operands[..1],
            (Action::ByMode, Mode::Eval) => &self.operands[1..],
            (Action::Imported(imported), Mode::Eval) => {
                &self.operands[..self.operands.len() - imported.training_operands]
            }
            _ => &self.operands,
        }
    }

    /// The name under which it is fed or stored.
    pub fn external_name(&self) -> Option<&str> {
        match &self.action {
            Action::Op(Op::Input(input)) => Some(&input.name),
            Action::Variable { name, .. } => Some(name),
            _ => None,
        }
    }

    /// Its type, given the length of every axis.
    pub fn ty(&self, lengths: &[usize]) -> Type {
        let dims = self.axes.iter().map(|&label| Dim { len: lengths[label.index()], label });
        Type { dtype: self.dtype, dims: dims.collect() }
    }
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Op(op) => write!(f, "{op}"),
            Self::Variable { name, .. } => write!(f, "variable {name:?}"),
            Self::Length(_) => f.write_str("length"),
            Self::Gradient => f.write_str("gradient"),
            Self::Group => f.write_str("group"),
            Self::ByMode => f.write_str("by_mode"),
            Self::WithUpdate => f.write_str("with_update"),
            Self::Downcast => f.write_str("downcast"),
            Self::Imported(imported) => write!(f, "{imported:?}"),
            Self::Stored(stored) => write!(f, "{stored:?}"),
        }
    }
}

/// Tells the graphs of a process apart. The default is a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GraphId(u64);

impl Default for GraphId {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// A graph whose axes may be open.
#[derive(Clone, Debug, Default)]
pub(crate) struct Model {
    pub id: GraphId,
    pub axes: IndexSet<AxisDef>,
    pub axis_names: Vec<String>,
    /// The length of each axis before binding.
    pub lengths: Vec<usize>,
    pub entries: Vec<Entry>,
    /// One per entry.
    pub source_ops: Vec<SourceOp>,
    /// The inputs and variables.
    pub externals: IndexMap<String, SourceOpId>,
    /// The inputs whose values decide shapes.
    pub deciding: BTreeSet<SourceOpId>,
    pub seed: u64,
    /// See [`Graph::trust_indices`](crate::Graph::trust_indices).
    pub trusts_indices: bool,
    /// How many random ops have taken a stream of their own.
    pub streams: u64,
}

impl Model {
    /// Adds an axis, or finds its equal.
    pub fn add_axis(&mut self, axis: AxisDef) -> Result<AxisId, String> {
        self.check_axes(axis.length.parts())?;
        let (name, len) = (axis.name.clone(), axis.resolve(&self.lengths, &Binding::new()));
        let (index, is_new) = self.axes.insert_full(axis);
        if is_new {
            self.axis_names.push(name);
            self.lengths.push(len);
        }
        Ok(AxisId(index as u32))
    }

    /// A module with its source ops and axes, and no nodes.
    pub fn blank(&self) -> Module {
        let (source_ops, axis_names) =
            (Arc::new(self.source_ops.clone()), Arc::new(self.axis_names.clone()));
        Module { nodes: Vec::new(), results: Vec::new(), source_ops, axis_names, prefix: None }
    }

    /// Checks that a hint names an axis that exists.
    pub fn check_axis_name(&self, name: &str) -> Result<(), String> {
        ensure!(
            self.axis_names.iter().any(|known| known == name),
            "the graph has no axis {name:?}"
        );
        Ok(())
    }

    fn check_axes(&self, axes: &[AxisId]) -> Result<(), String> {
        match axes.iter().find(|axis| axis.index() >= self.axes.len()) {
            Some(axis) => Err(format!("there is no axis number {}", axis.index())),
            None => Ok(()),
        }
    }

    /// The name of the open axis that `axis` is, perhaps under another name.
    pub fn open_name(&self, mut axis: AxisId) -> Option<&String> {
        loop {
            match &self.axes[axis.index()] {
                AxisDef { name, length: Length::Open } => return Some(name),
                AxisDef { length: Length::Product(parts), .. } if parts.len() == 1 => {
                    axis = parts[0]
                }
                _ => return None,
            }
        }
    }

    /// The length of each axis under `binding`.
    pub fn resolve(&self, binding: &Binding) -> Vec<usize> {
        let mut lengths = Vec::with_capacity(self.axes.len());
        for axis in &self.axes {
            lengths.push(axis.resolve(&lengths, binding));
        }
        lengths
    }

    pub fn entry(&self, id: SourceOpId) -> &Entry {
        &self.entries[id.index()]
    }

    pub fn ids(&self) -> impl DoubleEndedIterator<Item = SourceOpId> + use<> {
        (0..self.entries.len() as u32).map(SourceOpId)
    }

    /// The axes whose lengths an entry needs.
    pub fn axes_of(&self, id: SourceOpId) -> impl Iterator<Item = AxisId> {
        let entry = self.entry(id);
        let measured = if let Action::Length(axis) = entry.action { Some(axis) } else { None };
        entry.axes.iter().copied().chain(measured)
    }

    pub fn error(&self, id: SourceOpId, problem: String) -> GraphError {
        GraphError::Op { op: self.source_ops[id.index()].to_string(), problem }
    }

    /// Such as `f32[batch=?, width=256]`.
    pub fn describe(&self, id: SourceOpId) -> String {
        self.entry(id).ty(&self.lengths).describe(&self.axis_names)
    }

    /// Checks and appends an entry.
    pub fn push(&mut self, entry: Entry, source_op: SourceOp) -> Result<SourceOpId, GraphError> {
        if let Err(problem) = self.check(&entry, &source_op) {
            return Err(GraphError::Op { op: source_op.to_string(), problem });
        }
        let id = SourceOpId(self.entries.len() as u32);
        if let Some(name) = entry.external_name() {
            self.externals.insert(name.to_owned(), id);
        }
        self.entries.push(entry);
        self.source_ops.push(source_op);
        Ok(id)
    }

    fn check(&self, entry: &Entry, source_op: &SourceOp) -> Result<(), String> {
        let mut earlier = entry.operands.iter().chain(&source_op.follows);
        if let Some(later) = earlier.find(|id| id.index() >= self.entries.len()) {
            return Err(format!("op number {} does not come before it", later.index()));
        }
        self.check_axes(&entry.axes)?;
        let result = entry.ty(&self.lengths);
        result.check_size()?;
        let names: Vec<_> = entry.axes.iter().map(|axis| &self.axis_names[axis.index()]).collect();
        if let Some(twin) = (0..names.len()).find(|&axis| names[..axis].contains(&names[axis])) {
            return Err(format!("axis {:?} appears twice; rename one", names[twin]));
        }
        if let Some(name) = entry.external_name() {
            ensure!(!self.externals.contains_key(name), "the name {name:?} is taken");
        }

        let mut operands: Vec<_> = entry.operands.iter().map(|&id| self.entry(id)).collect();
        if let Action::WithUpdate = entry.action {
            ensure!(operands.pop().is_some_and(Entry::is_update), "it needs an update");
        }
        if entry.is_imported() {
            return Ok(());
        } else if let Action::Group = entry.action {
            ensure!(!operands.is_empty(), "there is no variable to update");
            ensure!(
                operands.iter().all(|operand| operand.is_update()),
                "only updates can be grouped"
            );
            return Ok(());
        }
        ensure!(!operands.iter().any(|operand| operand.is_update()), "an update has no value");
        let types: Vec<_> = operands.iter().map(|operand| operand.ty(&self.lengths)).collect();
        let signature = Signature { operands: types.iter().collect(), result: &result };
        match (&entry.action, &types[..]) {
            (Action::Op(op), _) => {
                if let (Op::Assign(_), Some(target)) = (op, operands.first()) {
                    let assignable =
                        matches!(target.action, Action::Variable { counter: false, .. });
                    ensure!(assignable, "only a variable can be assigned to");
                }
                op.check(&signature, &self.axis_names)
            }
            (Action::Variable { name, counter, .. }, [first]) if *first == result => {
                ensure!(!counter || result == Type::scalar(DType::I64), "a counter is one i64");
                let signature = Signature { operands: Vec::new(), ..signature };
                Op::from(Variable { name: name.clone() }).check(&signature, &self.axis_names)
            }
            (Action::Length(axis), []) if result == Type::scalar(DType::I64) => {
                self.check_axes(&[*axis])
            }
            (Action::Gradient, [loss, target]) if *target == result => {
                let is_float = |ty: &Type| ty.dtype.kind() == Kind::Float;
                let (of, by) = (loss.describe(&self.axis_names), target.describe(&self.axis_names));
                ensure!(is_float(loss) && loss.rank() == 0, "the loss must be one float, not {of}");
                ensure!(is_float(target), "only floats have gradients, not {by}");
                Ok(())
            }
            (Action::Stored(_), []) => Ok(()),
            (Action::Downcast, [wide])
                if result.dtype == DType::F16 && *wide == result.with_dtype(DType::F32) =>
            {
                Ok(())
            }
            (Action::WithUpdate, [value]) if *value == result => Ok(()),
            (Action::ByMode, [train, eval]) if *train == result && *eval == result => Ok(()),
            _ => Err("its operands and its type do not fit".into()),
        }
    }

    /// The entries that `roots` depend on in `mode`, in order. A variable depends on its first
    /// value only if `first_values`.
    pub fn reachable(
        &self,
        roots: &[SourceOpId],
        mode: Mode,
        first_values: bool,
    ) -> Vec<SourceOpId> {
        let (mut needed, mut waiting) = (BTreeSet::new(), roots.to_vec());
        while let Some(id) = waiting.pop() {
            let entry = self.entry(id);
            if needed.insert(id) && (first_values || !entry.is_variable()) {
                waiting.extend(entry.operands_in(mode));
            }
        }
        needed.into_iter().collect()
    }

    /// The model as text or DOT, with names and hints.
    pub fn listing(&self) -> Listing {
        let id = |id: &SourceOpId| format!("%{}", id.index());
        let line = |at: SourceOpId| {
            let (entry, source_op) = (self.entry(at), &self.source_ops[at.index()]);
            let op = match entry.action {
                Action::Length(axis) => format!("length of {}", self.axis_names[axis.index()]),
                _ => entry.action.to_string(),
            };
            let follows = source_op.follows.map(|leader| format!("follows {}", id(&leader)));
            let notes =
                [source_op.name.clone(), source_op.hint.to_string(), follows.unwrap_or_default()];
            let notes: Vec<_> = notes.into_iter().filter(|note| !note.is_empty()).collect();
            let inputs = entry.operands.iter().map(id).collect();
            let ty = (!entry.is_update()).then(|| self.describe(at));
            Line { id: id(&at), op, inputs, ty, note: notes.join(", "), group: None }
        };
        Listing { lines: self.ids().map(line).collect(), results: Vec::new() }
    }
}
