//! The positional API. It appends ops to a module, with operators and NumPy's broadcasting, so that
//! gradient rules, decompositions and a front end's table of ops read as formulas.
//!
//! Rules and passes get exactly the ops that they ask for, and the verifier checks those. For an
//! imported op the same methods also [check](checked) each node, fold small constants and keep
//! [views](view) lazy. A method without a comment does what its namesake in PyTorch does.

#![allow(missing_docs)]

mod attention;
mod checked;
mod formulas;
mod index;
mod math;
mod scatter;
mod trace;
mod view;
mod window;

use std::cell::{Cell, Ref, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use crate::fold::Folder;
use crate::op::{Constant, Iota};
use crate::{Array, DType, Dim, Kind, Module, Node, NodeId, Op, Origin, Phase, SourceOpId, Type};
use checked::Import;
pub use checked::MAX_NODES;
use math::Number;
pub use math::contract;
pub use scatter::Combine;
pub(crate) use trace::Looped;
pub use trace::{Round, Trace};
pub use window::Windows;

/// The most elements of a [table](Emitter::table).
const MAX_TABLE: usize = 1 << 24;

/// A module under construction.
pub struct Emitter {
    module: RefCell<Module>,
    origin: Cell<Origin>,
    /// See [`Val::unrounded`].
    pub(crate) unrounded: RefCell<HashMap<NodeId, NodeId>>,
    pub(crate) folder: Folder,
    /// Set while an imported op is lowered.
    import: RefCell<Option<Import>>,
}

/// A value of an [`Emitter`]. An `axis` that a method takes must be one that the value has.
#[derive(Clone, Copy)]
pub struct Val<'e> {
    pub emitter: &'e Emitter,
    /// Its node.
    pub id: NodeId,
}

impl Emitter {
    /// Appends to `module`.
    pub fn new(module: Module) -> Self {
        Self::with_folder(module, Folder::default())
    }

    pub(crate) fn with_folder(module: Module, folder: Folder) -> Self {
        let origin = Cell::new(Origin {
            source_op: SourceOpId(0),
            phase: Phase::Forward,
            micro_batch: None,
        });
        let (unrounded, import) = Default::default();
        Self { module: RefCell::new(module), origin, unrounded, folder, import }
    }

    /// The module, with these results.
    pub fn finish(self, results: Vec<NodeId>) -> Module {
        Module { results, ..self.module.into_inner() }
    }

    /// The module so far. Nothing can be appended while this is held.
    pub fn module(&self) -> Ref<'_, Module> {
        self.module.borrow()
    }

    /// Sets the origin of the nodes that follow.
    pub fn set_origin(&self, origin: Origin) {
        self.origin.set(origin);
    }

    pub(crate) fn origin(&self) -> Origin {
        self.origin.get()
    }

    /// The value of an existing node.
    pub fn val(&self, id: NodeId) -> Val<'_> {
        Val { emitter: self, id }
    }

    /// Appends `op`, whose value has type `ty`, just as it is.
    pub fn push(&self, op: impl Into<Op>, inputs: &[Val<'_>], ty: Type) -> Val<'_> {
        let inputs = inputs.iter().map(|input| input.id).collect();
        let node = Node { op: op.into(), inputs, ty, origin: self.origin.get() };
        self.val(self.module.borrow_mut().push(node))
    }

    pub fn constant(&self, value: Arc<Array>) -> Val<'_> {
        let ty = Type { dtype: value.dtype(), dims: self.dims(value.shape()) };
        self.apply(Constant { value }, &[], ty)
    }

    pub fn scalar(&self, dtype: DType, value: impl Number) -> Val<'_> {
        self.constant(Arc::new(Array::scalar(dtype, value.scalar())))
    }

    pub fn full(&self, ty: &Type, value: impl Number) -> Val<'_> {
        self.scalar(ty.dtype, value).broadcast(&[], &ty.dims)
    }

    /// A constant whose elements are a function of their index.
    pub fn table<T: Number>(
        &self,
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(&[usize]) -> T,
    ) -> Val<'_> {
        if shape.iter().fold(1, |all: usize, &len| all.saturating_mul(len.max(1))) > MAX_TABLE {
            let problem = format!("it needs a table of more than {MAX_TABLE} elements");
            return self.fail(problem, self.scalar(dtype, 0).expand(&self.dims(shape)));
        }
        self.constant(Arc::new(Array::from_fn(dtype, shape.into(), |at| element(at).scalar())))
    }

    pub fn vector<T: Number>(&self, dtype: DType, values: &[T]) -> Val<'_> {
        self.table(dtype, &[values.len()], |at| values[at[0]])
    }

    /// `0, 1, ..` as i64.
    pub fn iota(&self, dim: Dim) -> Val<'_> {
        self.apply(Iota { start: 0 }, &[], Type { dtype: DType::I64, dims: vec![dim] })
    }
}

impl Val<'_> {
    /// Nothing can be appended while `read` runs.
    pub fn with_node<R>(self, read: impl FnOnce(&Node) -> R) -> R {
        read(&self.emitter.module()[self.id])
    }

    /// The operands of its node.
    pub fn operands(self) -> Vec<Self> {
        self.with_node(|node| node.inputs.iter().map(|&id| self.emitter.val(id)).collect())
    }

    pub fn ty(self) -> Type {
        self.with_node(|node| node.ty.clone())
    }

    pub fn dtype(self) -> DType {
        self.with_node(|node| node.ty.dtype)
    }

    pub fn is_float(self) -> bool {
        self.dtype().kind() == Kind::Float
    }

    pub fn dims(self) -> Vec<Dim> {
        self.ty().dims
    }

    pub fn shape(self) -> Vec<usize> {
        self.with_node(|node| node.ty.shape())
    }

    pub fn rank(self) -> usize {
        self.with_node(|node| node.ty.rank())
    }

    pub fn len(self, axis: usize) -> usize {
        self.with_node(|node| node.ty.dims[axis].len)
    }

    pub fn elements(self) -> usize {
        self.with_node(|node| node.ty.elements())
    }

    /// Its dtype with other axes.
    pub fn ty_with(self, dims: &[Dim]) -> Type {
        Type { dtype: self.dtype(), dims: dims.into() }
    }

    /// Appends an op that reads this value and then `others`.
    pub fn apply(self, op: impl Into<Op>, others: &[Self], ty: Type) -> Self {
        self.emitter.apply(op, &[&[self], others].concat(), ty)
    }

    /// A scalar of its dtype.
    pub fn like(self, value: impl Number) -> Self {
        self.emitter.scalar(self.dtype(), value)
    }

    /// A tensor of its type that is `value` everywhere.
    pub fn fill(self, value: impl Number) -> Self {
        self.emitter.full(&self.ty(), value)
    }
}

/// The axes below `rank` that are not among `axes`.
pub(crate) fn other_axes(rank: usize, axes: &[usize]) -> impl Iterator<Item = usize> {
    (0..rank).filter(|axis| !axes.contains(axis))
}
