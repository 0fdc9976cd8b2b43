//! Tensors with integer shapes and NumPy's broadcasting, on which lowerings read as formulas.
//!
//! No method fails. Each new node is checked, the first problem is kept in the [`Context`], and a
//! stand-in of the same rank takes the node's place. An `axis` must be one that the value has.

mod index;
mod math;
mod view;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use hetr_graph::op::{Concat, Constant, Iota, Signature};
use hetr_graph::{Array, AxisId, DType, Dim, Folder, Kind, Mode, Node, NodeId, Op, Scalar, Type};

use crate::{Result, ensure};
pub use math::{Number, contract};

/// The most nodes that one binding may emit, which is what bounds unrolled loops.
pub const MAX_NODES: usize = 1 << 20;
/// Values this small are worked out at once if they can be, which keeps shape arithmetic out of
/// the plan.
const SMALL: usize = 64;
/// The most elements of a table that a lowering makes.
const MAX_TABLE: usize = 1 << 24;

/// Where the nodes of one lowering go.
pub struct Context<'a> {
    pub folder: &'a Folder<'a>,
    pub trains: bool,
    unnamed: AxisId,
    problem: RefCell<Option<String>>,
    spent: Cell<usize>,
}

#[derive(Clone, Copy)]
pub struct Value<'a> {
    pub cx: &'a Context<'a>,
    pub id: NodeId,
}

impl<'a> Context<'a> {
    pub fn new(folder: &'a Folder<'a>, unnamed: AxisId, mode: Mode) -> Self {
        let trains = mode == Mode::Train;
        Self { folder, trains, unnamed, problem: RefCell::default(), spent: Cell::default() }
    }

    pub fn value(&'a self, id: NodeId) -> Value<'a> {
        Value { cx: self, id }
    }

    /// Notes a problem, and goes on with `stand_in`.
    pub fn fail<T>(&self, problem: String, stand_in: T) -> T {
        self.problem.borrow_mut().get_or_insert(problem);
        stand_in
    }

    pub fn check(&self) -> Result<()> {
        self.problem.borrow().clone().map_or(Ok(()), Err)
    }

    /// Accounts for `steps` of a loop whose length the model decides.
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.spent.set(self.spent.get().saturating_add(steps));
        let nodes = self.folder.emitter.module().nodes.len().max(self.spent.get());
        ensure!(nodes <= MAX_NODES, "it unrolls to more than {MAX_NODES} ops");
        self.check()
    }

    pub fn dim(&self, len: usize) -> Dim {
        Dim { len, label: self.unnamed }
    }

    pub fn dims(&self, shape: &[usize]) -> Vec<Dim> {
        shape.iter().map(|&len| self.dim(len)).collect()
    }

    pub fn push(&'a self, op: impl Into<Op>, operands: &[Value<'a>], ty: Type) -> Value<'a> {
        let (op, emitter) = (op.into(), self.folder.emitter);
        let checked = {
            let module = emitter.module();
            let operands = operands.iter().map(|operand| &module[operand.id].ty).collect();
            Type::check_shape(ty.shape().into_iter())
                .and_then(|()| op.check(&Signature { operands, result: &ty }, &module.axis_names))
        };
        if let Err(problem) =
            checked.map_err(|it| format!("{op}: {it}")).and_then(|()| self.spend(0))
        {
            let ones = ty.with_shape(std::iter::repeat(1));
            return self.fail(problem, self.value(emitter.full(&ones, Scalar::Int(0)).id));
        }
        let is_small = !matches!(op, Op::Broadcast(_) | Op::CheckIndex(_))
            && !operands.is_empty()
            && ty.elements() <= SMALL;
        let operands: Vec<_> = operands.iter().map(|operand| emitter.val(operand.id)).collect();
        let computed = emitter.compute(op, &operands, ty.clone());
        let (id, is_small) = (computed.id, is_small && computed.unrounded().is_none());
        match is_small.then(|| self.folder.value(id, (SMALL * SMALL) as u64)).flatten() {
            Some(value) => self.value(emitter.push(Constant { value }, &[], ty).id),
            None => self.value(id),
        }
    }

    pub fn constant(&'a self, value: Arc<Array>) -> Value<'a> {
        let ty = Type { dtype: value.dtype(), dims: self.dims(value.shape()) };
        self.push(Constant { value }, &[], ty)
    }

    pub fn scalar(&'a self, dtype: DType, value: impl Number) -> Value<'a> {
        self.constant(Arc::new(Array::scalar(dtype, value.scalar())))
    }

    /// A constant whose elements are a function of their index.
    pub fn table<T: Number>(
        &'a self,
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(&[usize]) -> T,
    ) -> Value<'a> {
        if shape.iter().fold(1, |all: usize, &len| all.saturating_mul(len.max(1))) > MAX_TABLE {
            let problem = format!("it needs a table of more than {MAX_TABLE} elements");
            return self.fail(problem, self.scalar(dtype, 0).expand(&self.dims(shape)));
        }
        self.constant(Arc::new(Array::from_fn(dtype, shape.into(), |at| element(at).scalar())))
    }

    pub fn list<T: Number>(&'a self, dtype: DType, values: &[T]) -> Value<'a> {
        self.table(dtype, &[values.len()], |at| values[at[0]])
    }

    /// `0, 1, ..` as i64.
    pub fn iota(&'a self, dim: Dim) -> Value<'a> {
        self.push(Iota { start: 0 }, &[], Type { dtype: DType::I64, dims: vec![dim] })
    }

    /// A sequence of tensors. Its node is a `Concat` without axes, which no tensor is. Only
    /// lowerings read it, so it is dropped with the other dead nodes.
    pub fn sequence(&'a self, items: &[Value<'a>]) -> Result<Value<'a>> {
        self.spend(items.len())?;
        ensure!(items.iter().all(|item| item.items().is_none()), "sequences cannot nest");
        let emitter = self.folder.emitter;
        let items: Vec<_> = items.iter().map(|item| emitter.val(item.id)).collect();
        // The search for a loss's parameters follows floats alone.
        let has_floats = items.iter().any(|item| item.dtype().kind() == Kind::Float);
        let ty = if has_floats { Type::unit().with_dtype(DType::F32) } else { Type::unit() };
        Ok(self.value(emitter.push(Concat { axis: 0 }, &items, ty).id))
    }
}

impl<'a> Value<'a> {
    fn read<R>(self, read: impl FnOnce(&Node) -> R) -> R {
        read(&self.cx.folder.emitter.module()[self.id])
    }

    /// The op that made it, and that op's operands.
    pub fn source(self) -> (Op, Vec<Self>) {
        self.read(|node| {
            (node.op.clone(), node.inputs.iter().map(|&id| self.cx.value(id)).collect())
        })
    }

    /// Its tensors, if it is a sequence.
    pub fn items(self) -> Option<Vec<Self>> {
        let is_sequence = self.read(|it| matches!(it.op, Op::Concat(_)) && it.ty.rank() == 0);
        is_sequence.then(|| self.source().1)
    }

    pub fn ty(self) -> Type {
        self.read(|node| node.ty.clone())
    }

    pub fn dtype(self) -> DType {
        self.read(|node| node.ty.dtype)
    }

    pub fn dims(self) -> Vec<Dim> {
        self.ty().dims
    }

    pub fn shape(self) -> Vec<usize> {
        self.read(|node| node.ty.shape())
    }

    pub fn rank(self) -> usize {
        self.read(|node| node.ty.rank())
    }

    pub fn len(self, axis: usize) -> usize {
        self.read(|node| node.ty.dims[axis].len)
    }

    pub fn elements(self) -> usize {
        self.read(|node| node.ty.elements())
    }

    /// Its elements, on which a shape depends.
    pub fn known(self) -> Result<Arc<Array>> {
        self.cx.check()?;
        ensure!(self.items().is_none(), "a sequence cannot decide a shape");
        self.cx.folder.demand(self.id)
    }

    /// Its elements, if they are the same in every call and take no more than this much work.
    pub fn known_within(self, work: u64) -> Option<Arc<Array>> {
        self.cx.check().ok()?;
        self.cx.folder.value(self.id, work)
    }

    /// Its one element, if that is a constant.
    pub fn number(self) -> Option<f64> {
        let value = (self.elements() == 1).then(|| self.known_within(SMALL as u64))??;
        value.scalars().next().map(hetr_graph::Element::from_scalar)
    }

    /// Appends an op that reads this value and then `others`, and keeps its dtype.
    pub fn apply(self, op: impl Into<Op>, others: &[Self], dims: &[Dim]) -> Self {
        let ty = Type { dtype: self.dtype(), dims: dims.into() };
        self.cx.push(op, &[&[self], others].concat(), ty)
    }
}
