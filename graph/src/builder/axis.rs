//! Named axes.

use std::fmt;

use super::{Graph, Tensor};
use crate::length::{AxisDef, Length};
use crate::{AxisId, Binding, Dim};

/// A name and a length. Axes match by name, and a tensor has each name once.
///
/// ```
/// let g = hetr::Graph::new();
/// let (batch, query) = (g.open_axis("batch"), g.axis("query", 16));
/// let key = query.renamed("key");
/// assert_eq!((key.name(), key.len(), batch.len()), ("key".into(), Some(16), None));
///
/// let scores = key.graph().input::<f32>("scores", [batch, query, key]);
/// assert_eq!(scores.to_string(), "f32[batch=?, query=16, key=16]");
/// ```
#[derive(Clone, Copy)]
pub struct Axis<'g> {
    pub(super) graph: &'g Graph,
    pub(super) id: AxisId,
}

impl Graph {
    /// An axis of fixed length.
    pub fn axis(&self, name: &str, len: usize) -> Axis<'_> {
        self.define_axis(name, Length::Fixed(len))
    }

    /// An axis whose length comes from the inputs of each call. Each new length compiles once.
    pub fn open_axis(&self, name: &str) -> Axis<'_> {
        self.define_axis(name, Length::Open)
    }

    /// The parts of `length` must be axes of this graph. A length that is known is kept as a
    /// number, so that equal axes are one axis however they came about.
    pub(super) fn define_axis(&self, name: &str, length: Length) -> Axis<'_> {
        let (model, mut axis) =
            (&mut self.state.borrow_mut().model, AxisDef { name: name.into(), length });
        match axis.resolve(&model.lengths, &Binding::new()) {
            Dim::OPEN => {}
            len => axis.length = Length::Fixed(len),
        }
        Axis { graph: self, id: model.add_axis(axis).expect("the parts are axes of this graph") }
    }
}

#[allow(clippy::len_without_is_empty)]
impl<'g> Axis<'g> {
    /// The graph that it belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    /// Its name.
    pub fn name(self) -> String {
        self.graph.state.borrow().model.axis_names[self.id.index()].clone()
    }

    /// Its length, unless that depends on the inputs.
    pub fn len(self) -> Option<usize> {
        Some(self.graph.state.borrow().model.lengths[self.id.index()])
            .filter(|&len| len != Dim::OPEN)
    }

    /// An axis of the same length, open or not, under another name.
    pub fn renamed(self, name: &str) -> Self {
        self.graph.define_axis(name, Length::Product(vec![self.id]))
    }

    pub(super) fn same_name(self, other: Self) -> bool {
        let (own, others) = (self.graph.state.borrow(), other.graph.state.borrow());
        own.model.axis_names[self.id.index()] == others.model.axis_names[other.id.index()]
    }

    pub(super) fn position_in(self, axes: &[Self]) -> Option<usize> {
        axes.iter().position(|&axis| self.same_name(axis))
    }

    /// The axis of this name that `x` has, whose length may differ; itself if `x` has none.
    #[doc(hidden)]
    pub fn as_in(self, x: Tensor<'g>) -> Self {
        self.position_in(&x.axes()).map_or(self, |at| x.axes()[at])
    }

    pub(super) fn is_in(self, axes: &[Self]) -> bool {
        self.position_in(axes).is_some()
    }
}

/// The axes of `all` whose names are not in `excluded`.
pub(super) fn without<'g>(all: &[Axis<'g>], excluded: &[Axis<'g>]) -> Vec<Axis<'g>> {
    all.iter().copied().filter(|axis| !axis.is_in(excluded)).collect()
}

impl PartialEq for Axis<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.graph, other.graph) && self.id == other.id
    }
}

impl fmt::Display for Axis<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}

impl fmt::Debug for Axis<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.len() {
            Some(len) => write!(f, "{self}={len}"),
            None => write!(f, "{self}=?"),
        }
    }
}

/// One axis, or an array, slice or vector of them.
///
/// ```
/// use hetr::{Axes, Tensor};
///
/// fn norm<'g>(x: Tensor<'g>, axes: impl Axes<'g>) -> Tensor<'g> {
///     (x * x).sum(axes).sqrt()
/// }
///
/// let g = hetr::Graph::new();
/// let (row, column) = (g.axis("row", 2), g.axis("column", 3));
/// let x = g.input::<f32>("x", [row, column]);
/// assert_eq!(norm(x, column).axes(), [row]);
/// assert_eq!(norm(x, x.axes()).axes(), []);
/// ```
pub trait Axes<'g> {
    #[doc(hidden)]
    fn into_vec(self) -> Vec<Axis<'g>>;
}

impl<'g> Axes<'g> for Axis<'g> {
    fn into_vec(self) -> Vec<Self> {
        vec![self]
    }
}

impl<'g, const N: usize> Axes<'g> for [Axis<'g>; N] {
    fn into_vec(self) -> Vec<Axis<'g>> {
        self.into()
    }
}

impl<'g> Axes<'g> for &[Axis<'g>] {
    fn into_vec(self) -> Vec<Axis<'g>> {
        self.into()
    }
}

impl<'g> Axes<'g> for &Vec<Axis<'g>> {
    fn into_vec(self) -> Vec<Axis<'g>> {
        self.clone()
    }
}

impl<'g> Axes<'g> for Vec<Axis<'g>> {
    fn into_vec(self) -> Self {
        self
    }
}
