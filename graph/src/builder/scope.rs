//! Scopes: what is said about all the ops made inside a closure. Inner scopes override outer ones.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::{Graph, Tensor};
use crate::location::users_line;
use crate::model::Action;
use crate::{Devices, GraphError, Hint, MicroBatches, Mode, SourceOpId};

#[derive(Clone, Default)]
pub(super) struct Scope {
    /// The names of the enclosing scopes, each followed by a dot.
    pub prefix: String,
    pub hint: Hint,
    pub follows: Option<SourceOpId>,
    pub mode: Option<Mode>,
    /// The user's line, inside a layer that the library builds.
    pub location: Option<&'static Location<'static>>,
}

impl Scope {
    pub fn qualify(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

/// Scopes, which apply to all that a closure makes. Inner ones override outer ones.
///
/// ```
/// use hetr::{Devices, Init, Mode};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let batch = g.axis("batch", 4);
/// let x = g.constant(&[1f32, 2., 3., 6.], batch);
/// let w = g.on(Devices::cpu([1]), || {
///     g.scope("layer", || g.variable::<f32>("w", [], Init::Constant(2.0)))
/// });
/// let loss = g.micro_batches(batch, [1, 1], || g.recompute(|| (w * x).mean(batch)));
/// assert_eq!((w.name(), values(loss.gradient(w))), ("layer.w".into(), vec![3.]));
///
/// let decayed = g.following(w, || w * 0.9);
/// let plan = hetr.computation([decayed])?.plan()?;
/// assert_eq!(plan.assignment(decayed).unwrap().device_id(), [1]);
///
/// let noise = || g.by_mode(|| g.scalar(0.1f32), || g.scalar(0f32));
/// assert_eq!(values(noise()), [0.]);
/// assert_eq!(values(g.in_mode(Mode::Train, noise)), [0.1]);
/// # Ok::<(), hetr::Error>(())
/// ```
impl Graph {
    fn within<R>(&self, change: impl FnOnce(&mut Scope), body: impl FnOnce() -> R) -> R {
        let outer = self.state.borrow().scope.clone();
        change(&mut self.state.borrow_mut().scope);
        let result = body();
        self.state.borrow_mut().scope = outer;
        result
    }

    #[track_caller]
    fn check_hint(&self, checked: Result<(), String>) {
        if let Err(problem) = checked {
            let at = users_line().map(|at| format!("{}:{}", at.file(), at.line()));
            self.fail(GraphError::Hint { at: at.unwrap_or("the placement".into()), problem });
        }
    }

    /// Puts `name` and a dot before the names of the ops, inputs and variables that `body` makes.
    pub fn scope<R>(&self, name: &str, body: impl FnOnce() -> R) -> R {
        self.within(|scope| scope.prefix += &format!("{name}."), body)
    }

    /// What an op or variable called `name` would be called here.
    #[doc(hidden)]
    pub fn qualified(&self, name: &str) -> String {
        self.state.borrow().scope.qualify(name)
    }

    /// A [`scope`](Self::scope) whose ops all bear the caller's line.
    #[doc(hidden)]
    #[track_caller]
    pub fn layer<R>(&self, name: &str, body: impl FnOnce() -> R) -> R {
        let caller = users_line();
        self.within(|scope| scope.location = scope.location.or(caller), || self.scope(name, body))
    }

    /// What `train` makes in a computation that trains, and what `eval` makes in one that does not.
    /// The two need the same axes. A computation trains if it computes a gradient, unless it is
    /// given a [`Mode`].
    #[track_caller]
    pub fn by_mode<'g>(
        &'g self,
        train: impl FnOnce() -> Tensor<'g>,
        eval: impl FnOnce() -> Tensor<'g>,
    ) -> Tensor<'g> {
        let mode = self.state.borrow().scope.mode;
        let (train, eval) = match mode {
            Some(Mode::Train) => return train(),
            Some(Mode::Eval) => return eval(),
            None => (train(), eval()),
        };
        self.build("by_mode", |op| {
            op.match_axes(&[train, eval])?;
            let axes = train.axes();
            op.push(Action::ByMode, &[train, op.expand(eval, &axes)?], train.dtype(), &axes)
        })
    }

    /// Keeps what `body` makes in one mode in every computation, such as a pretrained part whose
    /// batch norms should not learn.
    pub fn in_mode<R>(&self, mode: Mode, body: impl FnOnce() -> R) -> R {
        self.within(|scope| scope.mode = Some(mode), body)
    }

    /// Places the ops and variables that `body` makes on `devices`. Their gradients, updates and
    /// optimizer state follow them there.
    #[track_caller]
    pub fn on<R>(&self, devices: impl Into<Devices>, body: impl FnOnce() -> R) -> R {
        let devices = devices.into();
        self.check_hint(devices.check());
        let result =
            self.within(|scope| scope.hint.devices = Some(Arc::new(devices.clone())), body);
        self.check_hint(devices.splits().try_for_each(|(axis, _)| self.check_axis_name(axis)));
        result
    }

    fn check_axis_name(&self, name: &str) -> Result<(), String> {
        self.state.borrow().model.check_axis_name(name)
    }

    /// Places the ops and variables that `body` makes wherever `variable` is, now and under any
    /// later hint. Write an optimizer's update and state inside it.
    pub fn following<R>(&self, variable: Tensor<'_>, body: impl FnOnce() -> R) -> R {
        let leader = variable.id.filter(|_| std::ptr::eq(self, variable.graph));
        self.within(|scope| (scope.hint, scope.follows) = (Hint::default(), leader), body)
    }

    /// Computes the ops that `body` makes, and their gradients, for one part of `axis` at a time.
    /// The parts' sizes are proportional to `shares`: `[1; 4]` gives four even micro-batches.
    ///
    /// On one group of devices this is gradient accumulation. Across several it is a pipeline, run
    /// one-forward-one-backward.
    #[track_caller]
    pub fn micro_batches<R>(
        &self,
        axis: impl fmt::Display,
        shares: impl IntoIterator<Item = u32>,
        body: impl FnOnce() -> R,
    ) -> R {
        let micro_batches = Arc::new(MicroBatches::new(axis.to_string(), shares));
        self.check_hint(micro_batches.check());
        let result =
            self.within(|scope| scope.hint.micro_batches = Some(micro_batches.clone()), body);
        self.check_hint(self.check_axis_name(&micro_batches.axis));
        result
    }

    /// Frees the values that `body` makes once the forward pass is done with them, and computes
    /// them again for the backward pass. Those that later ops read are kept.
    pub fn recompute<R>(&self, body: impl FnOnce() -> R) -> R {
        // No two regions that hold an op start at the same op, unless one is inside the other.
        let region = self.state.borrow().model.entries.len() as u32;
        self.within(|scope| scope.hint.recompute = Some(region), body)
    }
}
