//! Appends positional ops to a module, with operators, so that gradient rules and decompositions
//! read as formulas. Nothing is checked here: the verifier does that.

use std::cell::{Cell, Ref, RefCell};
use std::collections::HashMap;
use std::ops::{Add, Div, Mul, Neg, Range, Sub};
use std::sync::Arc;

use crate::op::{Broadcast, Concat, Constant, Iota, Reduce, Reshape, Slice};
use crate::{
    Array, Binary, Compare, DType, Dim, Elementwise, Module, Node, NodeId, Op, Origin, Phase,
    Reduction, Scalar, SiteId, Type, Unary,
};

/// A module under construction.
pub struct Emitter {
    module: RefCell<Module>,
    origin: Cell<Origin>,
    /// See [`Val::unrounded`].
    pub(crate) unrounded: RefCell<HashMap<NodeId, NodeId>>,
}

/// A value of an [`Emitter`].
#[derive(Clone, Copy)]
pub struct Val<'e> {
    pub(crate) emitter: &'e Emitter,
    /// Its node.
    pub id: NodeId,
}

impl Emitter {
    /// Appends to `module`.
    pub fn new(module: Module) -> Self {
        let origin = Origin { site: SiteId(0), phase: Phase::Forward, turn: None };
        Self {
            module: RefCell::new(module),
            origin: Cell::new(origin),
            unrounded: RefCell::default(),
        }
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

    /// The value of an existing node.
    pub fn val(&self, id: NodeId) -> Val<'_> {
        Val { emitter: self, id }
    }

    /// Appends `op`, whose value has type `ty`.
    pub fn push(&self, op: impl Into<Op>, inputs: &[Val<'_>], ty: Type) -> Val<'_> {
        let inputs = inputs.iter().map(|input| input.id).collect();
        let node = Node { op: op.into(), inputs, ty, origin: self.origin.get() };
        self.val(self.module.borrow_mut().push(node))
    }

    /// A tensor of type `ty` that is `value` everywhere.
    pub fn full(&self, ty: &Type, value: Scalar) -> Val<'_> {
        let constant = Constant { value: Arc::new(Array::scalar(ty.dtype, value)) };
        self.push(constant, &[], Type::scalar(ty.dtype)).broadcast(Vec::new(), &ty.dims)
    }

    /// Joins `parts` along `axis`.
    pub fn concat<'e>(&'e self, parts: &[Val<'e>], axis: usize) -> Val<'e> {
        if let &[only] = parts {
            return only;
        }
        let len = parts.iter().map(|part| part.ty().dims[axis].len).sum();
        let ty = parts[0].ty().with_len(axis, len);
        self.compute(Concat { axis }, parts, ty)
    }
}

impl<'e> Val<'e> {
    pub(crate) fn with_node<R>(self, read: impl FnOnce(&Node) -> R) -> R {
        read(&self.emitter.module.borrow()[self.id])
    }

    /// Its type.
    pub fn ty(self) -> Type {
        self.with_node(|node| node.ty.clone())
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.with_node(|node| node.ty.dtype)
    }

    /// Appends an op that reads this value and then `others`.
    pub(crate) fn apply(self, op: impl Into<Op>, others: &[Self], ty: Type) -> Self {
        self.emitter.compute(op, &[&[self], others].concat(), ty)
    }

    /// A tensor of this type that is `value` everywhere.
    pub(crate) fn fill(self, value: f64) -> Self {
        self.emitter.full(&self.ty(), Scalar::Float(value))
    }

    pub(crate) fn unary(self, op: Unary) -> Self {
        self.apply(Elementwise::Unary(op), &[], self.ty())
    }

    /// Applies `op` to this value and `other`.
    pub fn binary(self, op: Binary, other: Self) -> Self {
        self.apply(Elementwise::Binary(op), &[other], self.ty())
    }

    pub(crate) fn compare(self, op: Compare, other: Self) -> Self {
        self.apply(Elementwise::Compare(op), &[other], self.ty().with_dtype(DType::Bool))
    }

    pub(crate) fn select(self, if_true: Self, if_false: Self) -> Self {
        self.apply(Elementwise::Select, &[if_true, if_false], if_true.ty())
    }

    /// This value where `mask` is true, and zero elsewhere.
    pub(crate) fn masked(self, mask: Self) -> Self {
        mask.select(self, self.fill(0.0))
    }

    /// The same values in another dtype.
    pub fn cast(self, dtype: DType) -> Self {
        if self.dtype() == dtype {
            self
        } else {
            self.apply(Elementwise::Cast, &[], self.ty().with_dtype(dtype))
        }
    }

    /// Axis `i` becomes axis `axes[i]` of `dims`.
    pub(crate) fn broadcast(self, axes: Vec<usize>, dims: &[Dim]) -> Self {
        let ty = self.ty();
        if ty.dims == dims && axes.is_sorted() {
            return self;
        }
        self.apply(Broadcast { axes }, &[], Type { dtype: ty.dtype, dims: dims.to_vec() })
    }

    /// Its elements along one axis, whose label means nothing.
    pub fn flat(self) -> Self {
        self.reshape(&[Dim { len: self.ty().elements(), label: crate::AxisId(0) }])
    }

    /// The same elements in the same order, under other axes.
    pub fn reshape(self, dims: &[Dim]) -> Self {
        let ty = Type { dtype: self.dtype(), dims: dims.to_vec() };
        if ty == self.ty() { self } else { self.apply(Reshape {}, &[], ty) }
    }

    /// With `value` added `before` and `after` times along `axis`.
    pub(crate) fn pad(self, axis: usize, [before, after]: [usize; 2], value: Scalar) -> Self {
        let margin =
            |len| (len > 0).then(|| self.emitter.full(&self.ty().with_len(axis, len), value));
        let parts: Vec<_> =
            [margin(before), Some(self), margin(after)].into_iter().flatten().collect();
        self.emitter.concat(&parts, axis)
    }

    /// Combines the elements along `axes`, which ascend.
    pub(crate) fn reduce(self, reduction: Reduction, axes: &[usize]) -> Self {
        if axes.is_empty() {
            return self;
        }
        let Type { dtype, dims } = self.ty();
        let dims = other_axes(dims.len(), axes).map(|axis| dims[axis]).collect();
        self.apply(Reduce { reduction, axes: axes.to_vec() }, &[], Type { dtype, dims })
    }

    /// Undoes the shape of a reduction of `like` along `axes`.
    pub(crate) fn spread(self, axes: &[usize], like: Self) -> Self {
        let dims = like.ty().dims;
        self.broadcast(other_axes(dims.len(), axes).collect(), &dims)
    }

    /// The mean along `axis`.
    pub(crate) fn mean(self, axis: usize) -> Self {
        self.reduce(Reduction::Sum, &[axis]) / self.ty().dims[axis].len as f64
    }

    /// Each element's position along `axis`, as i64.
    pub(crate) fn positions(self, axis: usize) -> Self {
        let dims = self.ty().dims;
        let ty = Type { dtype: DType::I64, dims: vec![dims[axis]] };
        self.emitter.push(Iota { start: 0 }, &[], ty).broadcast(vec![axis], &dims)
    }

    /// The elements whose index along `axis` is in `range`.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        match self.ty() {
            ty if ty.dims[axis].len == range.len() => self,
            ty => {
                self.apply(Slice { axis, start: range.start }, &[], ty.with_len(axis, range.len()))
            }
        }
    }
}

/// The axes below `rank` that are not among `axes`.
pub(crate) fn other_axes(rank: usize, axes: &[usize]) -> impl Iterator<Item = usize> {
    (0..rank).filter(|axis| !axes.contains(axis))
}

macro_rules! operators {
    ($($op:ident $method:ident),*) => {$(
        impl<'e> $op for Val<'e> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.binary(Binary::$op, other)
            }
        }

        impl<'e> $op<f64> for Val<'e> {
            type Output = Self;

            fn $method(self, other: f64) -> Self {
                self.binary(Binary::$op, self.fill(other))
            }
        }

        impl<'e> $op<Val<'e>> for f64 {
            type Output = Val<'e>;

            fn $method(self, other: Val<'e>) -> Val<'e> {
                other.fill(self).binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Val<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}
