//! The handle of a value or an update, and what it can be asked.

use std::fmt;

use ndarray::{AsArray, Dimension};

use super::{Axis, Graph};
use crate::model::{Action, Entry, GraphId};
use crate::op::{Assign, Identity};
use crate::{DType, Element, Feed, Kind, SourceOpId};

/// A value of a [`Graph`], or an update of its variables. It is `Copy`.
///
/// Operators and methods match axes by name and broadcast over those that an operand lacks.
///
/// ```
/// let g = hetr::Graph::new();
/// let (batch, pixel, class) = (g.open_axis("batch"), g.axis("pixel", 784), g.axis("class", 10));
/// let x = g.input::<f32>("x", [batch, pixel]);
/// let w = g.variable::<f32>("w", [pixel, class], hetr::Init::Xavier);
/// let b = g.variable::<f32>("b", class, hetr::Init::Zeros);
///
/// // `dot` sums over the axes that both have, and `b` is repeated along `batch`.
/// let scores = (x / 255.0).dot(w) + b;
/// assert_eq!(scores.axes(), [batch, class]);
/// ```
///
/// A tensor holds no data. The examples in this reference compute one with this function:
///
/// ```
/// use hetr::{DType, Graph, Tensor, Transformer};
///
/// let (g, hetr) = (Graph::new(), Transformer::new());
/// // The elements in row-major order, rounded to three decimals.
/// let values = |x: Tensor| -> Vec<f32> {
///     let x = x.cast(DType::F32);
///     let results = hetr.computation([x]).unwrap().run([]).unwrap();
///     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// };
/// assert_eq!(values(g.constant(&[1f32, 2.], g.axis("n", 2)) / 3.0), [0.333, 0.667]);
/// ```
#[derive(Clone, Copy)]
pub struct Tensor<'g> {
    pub(super) graph: &'g Graph,
    /// `None` once the graph has a mistake.
    pub(super) id: Option<SourceOpId>,
}

/// Names, gradients and updates.
///
/// ```
/// use hetr::{DType, Init};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let x = g.input::<f32>("x", g.axis("n", 2));
/// let w = x.graph().variable::<f32>("w", [], Init::Constant(3.0));
/// let loss = (w * x).sum(x.axes()).named("loss");
/// assert_eq!((loss.name(), loss.dtype()), ("loss".into(), DType::F32));
///
/// assert!(w.is_variable() && w.detach().parameters().is_empty());
/// w.freeze();
/// assert!(loss.parameters().is_empty());
/// w.unfreeze();
///
/// // The gradient is 1 + 2, so `w` goes from 3 to 1.5 after the loss has read it.
/// let loss = loss.with_update(w.assign(w - loss.gradient(w) * 0.5));
/// let results = hetr.computation([loss])?.run([x.feed(&[1f32, 2.])])?;
/// assert_eq!((results.scalar::<f32>(loss)?, hetr.get::<f32>(w)?[[]]), (9.0, 1.5));
/// # Ok::<(), hetr::Error>(())
/// ```
impl<'g> Tensor<'g> {
    pub(super) fn read<R>(self, read: impl FnOnce(&Entry) -> R) -> Option<R> {
        Some(read(self.graph.state.borrow().model.entry(self.id?)))
    }

    /// The graph that it belongs to.
    pub fn graph(self) -> &'g Graph {
        self.graph
    }

    #[doc(hidden)]
    pub fn source_op(self) -> Option<SourceOpId> {
        self.id
    }

    /// Its source op, if it belongs to that graph.
    pub(crate) fn source_op_in(self, graph: GraphId) -> Option<SourceOpId> {
        self.id.filter(|_| self.graph.state.borrow().model.id == graph)
    }

    /// The type of its elements.
    pub fn dtype(self) -> DType {
        self.read(|entry| entry.dtype).unwrap_or(DType::F32)
    }

    /// Its axes, in the order in which arrays hold them.
    pub fn axes(self) -> Vec<Axis<'g>> {
        let axis = |&id: &_| Axis { graph: self.graph, id };
        self.read(|entry| entry.axes.iter().map(axis).collect()).unwrap_or_default()
    }

    /// Its name, with those of its scopes. An op that was not named is called after its method.
    pub fn name(self) -> String {
        let model = &self.graph.state.borrow().model;
        let name = |id: SourceOpId| {
            model.entry(id).external_name().unwrap_or(&model.source_ops[id.index()].name)
        };
        self.id.map(name).unwrap_or_default().to_owned()
    }

    /// Whether it is a variable.
    pub fn is_variable(self) -> bool {
        self.read(Entry::is_variable).unwrap_or(false)
    }

    /// Whether it is the variable that counts random draws.
    #[doc(hidden)]
    pub fn is_counter(self) -> bool {
        self.read(|entry| matches!(entry.action, Action::Variable { counter: true, .. }))
            == Some(true)
    }

    /// Leaves this variable out of [`parameters`](Self::parameters) from now on, so that optimizers
    /// made afterwards do not change it.
    #[track_caller]
    pub fn freeze(self) -> Self {
        self.set_frozen(true)
    }

    /// Undoes [`freeze`](Self::freeze).
    #[track_caller]
    pub fn unfreeze(self) -> Self {
        self.set_frozen(false)
    }

    #[track_caller]
    fn set_frozen(self, value: bool) -> Self {
        if let Some(id) = self.id
            && let Action::Variable { frozen, .. } =
                &mut self.graph.state.borrow_mut().model.entries[id.index()].action
        {
            *frozen = value;
            return self;
        }
        self.graph.refuse("freeze", format!("{:?} is not a variable", self.name()))
    }

    /// The same value. Any computation that needs it also applies `update`, as batch norm does to
    /// keep its running statistics.
    #[track_caller]
    pub fn with_update(self, update: Self) -> Self {
        self.graph.build("with_update", |op| {
            op.push(Action::WithUpdate, &[self, update], self.dtype(), &self.axes())
        })
    }

    /// Names the op, for errors, placement files and [`Graph::tensor`].
    pub fn named(self, name: &str) -> Self {
        let state = &mut *self.graph.state.borrow_mut();
        if let Some(id) = self.id {
            state.model.source_ops[id.index()].name = state.scope.qualify(name);
        }
        self
    }

    /// Gives this input an ndarray array or view, of any strides, for one call.
    pub fn feed<'a, T: Element, D: Dimension>(self, array: impl AsArray<'a, T, D>) -> Feed<'a> {
        Feed::new(&self.name(), array)
    }

    /// The update that gives this variable `value` when the call ends. Within the call, every op
    /// reads the old value.
    #[track_caller]
    pub fn assign(self, value: Self) -> Self {
        self.graph.build("assign", |op| {
            op.match_axes(&[self, value])?;
            let value = op.expand(value, &self.axes())?;
            op.op(Assign {}, &[self, value], DType::Bool, &[])
        })
    }

    /// The gradient of this scalar with respect to `target`, by reverse-mode autodiff. All the
    /// gradients of one loss in one computation share one backward pass.
    #[track_caller]
    pub fn gradient(self, target: Self) -> Self {
        let (dtype, axes) = (target.dtype(), target.axes());
        let (graph, at) = (self.graph, crate::location::users_line());
        graph.following(target, || {
            graph.build_at(at, "gradient", |op| {
                op.push(Action::Gradient, &[self, target], dtype, &axes)
            })
        })
    }

    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Self {
        self.graph
            .build("detach", |op| op.op(Identity::Detach, &[self], self.dtype(), &self.axes()))
    }

    /// The float variables that this value varies with, in the order in which they were made. Those
    /// that are frozen, or that it reads only through [`detach`](Self::detach) or through integers,
    /// are left out.
    pub fn parameters(self) -> Vec<Self> {
        let model = &self.graph.state.borrow().model;
        let mut varies = vec![false; model.entries.len()];
        self.id.iter().for_each(|id| varies[id.index()] = true);
        let mut found = Vec::new();
        for id in model.ids().rev() {
            let entry = model.entry(id);
            match entry.action {
                _ if !varies[id.index()] || entry.dtype.kind() != Kind::Float => {}
                Action::Variable { frozen: true, .. } => {}
                Action::Variable { .. } => found.push(Self { id: Some(id), ..self }),
                Action::Op(crate::Op::Identity(Identity::Detach)) => {}
                _ => entry.operands.iter().for_each(|operand| varies[operand.index()] = true),
            }
        }
        found.reverse();
        found
    }
}

/// Its dtype and axes, such as `f32[batch=?, width=256]`.
impl fmt::Display for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.id {
            Some(id) => f.write_str(&self.graph.state.borrow().model.describe(id)),
            None => f.write_str("a tensor of a graph that has a mistake"),
        }
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.name())
    }
}
