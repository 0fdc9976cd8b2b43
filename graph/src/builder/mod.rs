//! The graph that users write: tensors whose axes match by name.
//!
//! Each method resolves names into positional ops of the [`Model`]. None returns a `Result`: the
//! first mistake is kept with its file and line, later calls do nothing, and compiling reports it.

mod activation;
mod axis;
mod composite;
mod elementwise;
mod head;
mod import;
mod inspect;
mod loss;
mod scope;
mod shape;
mod source;
mod tensor;
mod upsample;
mod window;

use std::cell::RefCell;
use std::fmt;
use std::panic::Location;

pub use axis::{Axes, Axis};
pub use elementwise::Operand;
pub use source::{Init, RANDOM_STATE};
pub use tensor::Tensor;
pub use window::Window;

use crate::location::users_line;
use crate::model::{Action, Entry};
use crate::op::Identity;
use crate::{AxisId, DType, GraphError, Kind, Mode, Model, Op, SourceOp, SourceOpId};
use scope::Scope;

/// A tensor graph under construction.
///
/// Building never fails on the spot. The first mistake, such as two axes of one name and different
/// lengths, is kept with the caller's file and line and comes back when the graph is compiled.
///
/// ```
/// let g = hetr::Graph::new();
/// let (x, y) = (g.input::<f32>("x", g.axis("n", 3)), g.input::<f32>("y", g.axis("n", 4)));
/// let _ = (x + y).relu();
/// assert!(g.check().unwrap_err().to_string().contains("axis \"n\" has length 3"));
/// ```
#[derive(Default)]
pub struct Graph {
    state: RefCell<State>,
}

#[derive(Default)]
struct State {
    model: Model,
    scope: Scope,
    mistake: Option<GraphError>,
    /// See [`Graph::separated`].
    separated: Vec<[String; 2]>,
}

/// Making, saving and searching a graph.
///
/// ```
/// use hetr::{Graph, Init};
///
/// let g = Graph::with_seed(7);
/// let [a, b] = ["a", "b"].map(|name| g.variable::<f32>(name, [], Init::Zeros));
/// let swap = g.group([a.assign(b), b.assign(a)]);
/// let y = (a * g.input::<f32>("x", g.open_axis("batch"))).named("y");
/// assert!(g.to_dot().starts_with("digraph"));
///
/// let copy = Graph::from_json(&g.to_json()?)?;
/// assert_eq!((copy.seed(), copy.variables().len()), (7, 2));
/// assert_eq!(copy.inputs()[0].name(), "x");
/// assert_eq!(copy.tensor("y").unwrap().to_string(), "f32[batch=?]");
/// # Ok::<(), hetr::Error>(())
/// ```
impl Graph {
    /// An empty graph whose random ops have seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph whose random ops and initialisers have this seed.
    pub fn with_seed(seed: u64) -> Self {
        Self::of(Model { seed, ..Model::default() })
    }

    fn of(model: Model) -> Self {
        Self { state: RefCell::new(State { model, ..State::default() }) }
    }

    /// Reads what [`to_json`](Self::to_json) wrote. Find its tensors with [`tensor`](Self::tensor).
    pub fn from_json(text: &str) -> Result<Self, GraphError> {
        Model::from_json(text).map(Self::of)
    }

    /// The whole graph, with its names and hints, in a versioned format.
    pub fn to_json(&self) -> Result<String, GraphError> {
        self.check()?;
        let model = &self.state.borrow().model;
        if model.has_imports() {
            let problem = "a graph that holds an imported model has no JSON form".into();
            return Err(GraphError::Op { op: "to_json".into(), problem });
        }
        Ok(model.to_json())
    }

    /// The graph in Graphviz's language.
    pub fn to_dot(&self) -> String {
        self.state.borrow().model.listing().to_dot()
    }

    /// The first mistake made so far, if any.
    pub fn check(&self) -> Result<(), GraphError> {
        self.state.borrow().mistake.clone().map_or(Ok(()), Err)
    }

    /// The input or variable of this name, or else the last op or imported value that has it.
    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        self.external(name).or_else(|| {
            let model = &self.state.borrow().model;
            let is_value = |id: &SourceOpId| match &model.entry(*id).action {
                Action::Imported(imported) => imported.name == name,
                _ => false,
            };
            let is_op = |id: &SourceOpId| model.source_ops[id.index()].name == name;
            let id = model.ids().rfind(is_value).or_else(|| model.ids().rfind(is_op))?;
            Some(Tensor { graph: self, id: Some(id) })
        })
    }

    /// The input or variable of this name.
    fn external(&self, name: &str) -> Option<Tensor<'_>> {
        let id = *self.state.borrow().model.externals.get(name)?;
        Some(Tensor { graph: self, id: Some(id) })
    }

    /// All its variables, in the order in which they were made: parameters, running statistics,
    /// optimizer state and the count of random draws.
    pub fn variables(&self) -> Vec<Tensor<'_>> {
        self.externals().filter(|x| x.is_variable()).collect()
    }

    fn externals(&self) -> impl Iterator<Item = Tensor<'_>> {
        let ids: Vec<_> = self.state.borrow().model.externals.values().copied().collect();
        ids.into_iter().map(|id| Tensor { graph: self, id: Some(id) })
    }

    /// The seed of its random ops and initialisers.
    pub fn seed(&self) -> u64 {
        self.state.borrow().model.seed
    }

    /// Leaves out the checks of indices, for a caller who makes them itself. A call then needs no
    /// commit, at which all devices would wait for each other.
    #[doc(hidden)]
    pub fn trust_indices(&self) {
        self.state.borrow_mut().model.trusts_indices = true;
    }

    /// Several updates as one.
    #[track_caller]
    pub fn group<'g>(&'g self, updates: impl IntoIterator<Item = Tensor<'g>>) -> Tensor<'g> {
        let updates: Vec<_> = updates.into_iter().collect();
        self.build("group", |op| op.push(Action::Group, &updates, DType::Bool, &[]))
    }

    /// Runs `body`, which makes the entries of the op called `name`, unless a mistake was made.
    #[track_caller]
    pub(crate) fn build<'g>(
        &'g self,
        name: &str,
        body: impl FnOnce(&OpBuilder<'g>) -> Built<'g>,
    ) -> Tensor<'g> {
        self.build_at(users_line(), name, body)
    }

    fn build_at<'g>(
        &'g self,
        location: Option<&'static Location<'static>>,
        name: &str,
        body: impl FnOnce(&OpBuilder<'g>) -> Built<'g>,
    ) -> Tensor<'g> {
        let name = self.state.borrow().scope.qualify(name);
        let location = self.state.borrow().scope.location.or(location);
        let call = OpBuilder { graph: self, name, location };
        // A call that has nothing to do still makes an op, which can be named on its own.
        let first = self.state.borrow().model.entries.len();
        let distinct = |x: Tensor<'g>| match x.id.is_some_and(|id| id.index() >= first)
            && std::ptr::eq(x.graph, self)
        {
            true => Ok(x),
            false => call.op(Identity::Copy, &[x], x.dtype(), &x.axes()),
        };
        match self.check().and_then(|()| body(&call)).and_then(distinct) {
            Ok(tensor) => tensor,
            Err(mistake) => {
                self.fail(mistake);
                Tensor { graph: self, id: None }
            }
        }
    }

    /// Builds the op called `name` from other methods. Their mistakes name the caller's line.
    #[track_caller]
    fn compose<'g>(&'g self, name: &str, body: impl FnOnce() -> Tensor<'g>) -> Tensor<'g> {
        self.layer(name, body).named(name)
    }

    /// Keeps `problem` as the mistake of the op called `name`.
    #[doc(hidden)]
    #[track_caller]
    pub fn refuse(&self, name: &str, problem: String) -> Tensor<'_> {
        self.build(name, |op| Err(op.mistake(problem)))
    }

    fn fail(&self, mistake: GraphError) {
        self.state.borrow_mut().mistake.get_or_insert(mistake);
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.state.borrow().model.listing().fmt(f)
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

type Built<'g> = Result<Tensor<'g>, GraphError>;

/// One call of a builder method. All entries that it makes bear its name and line.
pub(crate) struct OpBuilder<'g> {
    graph: &'g Graph,
    name: String,
    location: Option<&'static Location<'static>>,
}

impl<'g> OpBuilder<'g> {
    fn source_op(&self) -> SourceOp {
        let Scope { hint, follows, .. } = self.graph.state.borrow().scope.clone();
        SourceOp { name: self.name.clone(), location: self.location, hint, follows }
    }

    pub(crate) fn mistake(&self, problem: String) -> GraphError {
        GraphError::Op { op: self.source_op().to_string(), problem }
    }

    fn own<T>(&self, graph: &Graph, id: Option<T>) -> Result<T, GraphError> {
        let id = id.filter(|_| std::ptr::eq(graph, self.graph));
        id.ok_or_else(|| self.mistake("it was given a tensor or an axis of another graph".into()))
    }

    fn push(
        &self,
        action: Action,
        operands: &[Tensor<'g>],
        dtype: DType,
        axes: &[Axis<'g>],
    ) -> Built<'g> {
        let operands =
            operands.iter().map(|x| self.own(x.graph, x.id)).collect::<Result<_, _>>()?;
        let axes = self.axis_ids(axes)?;
        let source_op = self.source_op();
        let id = self
            .graph
            .state
            .borrow_mut()
            .model
            .push(Entry { action, operands, dtype, axes }, source_op)?;
        Ok(Tensor { graph: self.graph, id: Some(id) })
    }

    fn axis_ids(&self, axes: &[Axis<'g>]) -> Result<Vec<AxisId>, GraphError> {
        axes.iter().map(|axis| self.own(axis.graph, Some(axis.id))).collect()
    }

    pub(crate) fn op(
        &self,
        op: impl Into<Op>,
        operands: &[Tensor<'g>],
        dtype: DType,
        axes: &[Axis<'g>],
    ) -> Built<'g> {
        self.push(Action::Op(op.into()), operands, dtype, axes)
    }

    /// Where `x` has the axis called like `axis`.
    fn find(&self, x: Tensor<'g>, axis: Axis<'g>) -> Result<usize, GraphError> {
        self.axis_ids(&[axis])?;
        axis.position_in(&x.axes())
            .ok_or_else(|| self.mistake(format!("{x} has no axis \"{axis}\"")))
    }

    /// `x`, if it holds floats.
    fn float(&self, x: Tensor<'g>) -> Built<'g> {
        match x.dtype().kind() {
            Kind::Float => Ok(x),
            _ => Err(self.mistake(format!("it is not defined on {}; cast first", x.dtype()))),
        }
    }

    /// Checks that axes of one name have one length in all of `tensors`.
    fn match_axes(&self, tensors: &[Tensor<'g>]) -> Result<(), GraphError> {
        let axes: Vec<_> =
            tensors.iter().flat_map(|x| x.axes().into_iter().map(move |axis| (x, axis))).collect();
        for (later, (x, a)) in axes.iter().enumerate() {
            for (y, b) in axes[..later].iter().filter(|(_, b)| a.same_name(*b)) {
                if let (Some(m), Some(n)) = (b.len(), a.len())
                    && m != n
                {
                    return Err(
                        self.mistake(format!("axis \"{a}\" has length {m} in {y} but {n} in {x}"))
                    );
                }
            }
        }
        Ok(())
    }
}

impl crate::Function {
    /// The function that computes `outputs`, which are values and updates of one graph.
    #[track_caller]
    pub fn of(outputs: &[Tensor<'_>]) -> Result<Self, GraphError> {
        Self::in_mode(outputs, None)
    }

    /// The same in a `mode`, if one is given.
    #[track_caller]
    pub fn in_mode(outputs: &[Tensor<'_>], mode: Option<Mode>) -> Result<Self, GraphError> {
        let name = "computation".to_owned();
        let Some(&Tensor { graph, .. }) = outputs.first() else {
            return Err(GraphError::Op { op: name, problem: "it has no outputs".into() });
        };
        graph.check()?;
        let call = OpBuilder { graph, name, location: users_line() };
        let ids: Vec<SourceOpId> =
            outputs.iter().map(|x| call.own(x.graph, x.id)).collect::<Result<_, _>>()?;
        Self::new(graph.state.borrow().model.clone(), &ids, mode)
    }
}
