//! Tensors that come from nowhere: inputs, constants, variables and random draws.

use std::f64::consts::TAU;
use std::sync::Arc;

use ndarray::{AsArray, Dimension};

use super::{Axes, Axis, Built, Graph, OpBuilder, Tensor};
use crate::model::Action;
use crate::op::{Constant, Input, Iota};
use crate::{Array, Binary, DType, Element, Elementwise, Kind, Scalar, Unary, random};

/// The variable that starts from the seed, and counts the calls that have drawn random numbers. It
/// alone decides the draws to come, so a checkpoint that holds it resumes them.
pub const RANDOM_STATE: &str = "random.state";

/// The first value of a variable. Random ones depend on the graph's seed and the variable's name,
/// and on nothing else.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// All zero.
    Zeros,
    /// This value everywhere.
    Constant(f64),
    /// Normal, with mean zero and this standard deviation.
    Normal(f64),
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Glorot and Bengio's uniform. The last axis counts as the outputs, the others as the inputs.
    Xavier,
}

/// Inputs, constants, variables and random numbers.
///
/// ```
/// use hetr::{DType, Init};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let n = g.axis("n", 2);
/// let joined = g.concat([g.constant(&[7i64, 8], n), g.iota(n), g.zeros::<i64>(n)], n);
/// assert_eq!(values(joined), [7., 8., 0., 1., 0., 0.]);
/// assert_eq!(values(g.length(n) + g.scalar(1i64)), [3.]);
///
/// let w = g.variable::<f32>("w", n, Init::Constant(0.5));
/// assert_eq!(values(g.variable_from("twice", w * 2.0)), [1., 1.]);
/// assert_eq!(values(g.state("w.velocity", w)), [0., 0.]);
/// assert_eq!(g.variable_of(DType::BF16, "b", n, Init::Zeros).to_string(), "bf16[n=2]");
///
/// let many = g.axis("many", 1000);
/// assert!((values(g.uniform::<f32>(many).mean(many))[0] - 0.5).abs() < 0.05);
/// assert!(values(g.normal::<f32>(many).mean(many))[0].abs() < 0.15);
/// ```
impl Graph {
    /// A tensor that each call is fed.
    #[track_caller]
    pub fn input<'g, T: Element>(&'g self, name: &str, axes: impl Axes<'g>) -> Tensor<'g> {
        self.build(name, |op| {
            op.op(
                Input { name: op.name.clone(), start: Vec::new() },
                &[],
                T::DTYPE,
                &axes.into_vec(),
            )
        })
    }

    /// A copy of `array`, as part of the graph.
    #[track_caller]
    pub fn constant<'g, 'a, T: Element, D: Dimension>(
        &'g self,
        array: impl AsArray<'a, T, D>,
        axes: impl Axes<'g>,
    ) -> Tensor<'g> {
        let value = Arc::new(Array::from_view(array));
        self.build("constant", |op| op.op(Constant { value }, &[], T::DTYPE, &axes.into_vec()))
    }

    /// A constant without axes.
    #[track_caller]
    pub fn scalar<T: Element>(&self, value: T) -> Tensor<'_> {
        self.build("scalar", |op| op.scalar(T::DTYPE, value.to_scalar()))
    }

    /// A constant that is zero everywhere.
    #[track_caller]
    pub fn zeros<'g, T: Element>(&'g self, axes: impl Axes<'g>) -> Tensor<'g> {
        self.build("zeros", |op| op.expand(op.scalar(T::DTYPE, Scalar::Int(0))?, &axes.into_vec()))
    }

    /// The positions `0, 1, ..` along `axis`, as i64.
    #[track_caller]
    pub fn iota<'g>(&'g self, axis: Axis<'g>) -> Tensor<'g> {
        self.build("iota", |op| op.op(Iota { start: 0 }, &[], DType::I64, &[axis]))
    }

    /// The length of `axis`, open or not, as an i64 scalar.
    #[track_caller]
    pub fn length<'g>(&'g self, axis: Axis<'g>) -> Tensor<'g> {
        self.build("length", |op| op.length(axis))
    }

    /// A tensor that keeps its value between calls. A transformer holds one value per name, which
    /// all its computations share.
    #[track_caller]
    pub fn variable<'g, T: Element>(
        &'g self,
        name: &str,
        axes: impl Axes<'g>,
        init: Init,
    ) -> Tensor<'g> {
        self.variable_of(T::DTYPE, name, axes, init)
    }

    /// A [`variable`](Self::variable) whose dtype is known only at run time.
    #[track_caller]
    pub fn variable_of<'g>(
        &'g self,
        dtype: DType,
        name: &str,
        axes: impl Axes<'g>,
        init: Init,
    ) -> Tensor<'g> {
        self.build(name, |op| op.variable(op.first_value(init, dtype, &axes.into_vec())?, false))
    }

    /// A variable whose first value is `first`, which may not depend on an input. A variable that
    /// it reads stands for that variable's first value.
    #[track_caller]
    pub fn variable_from<'g>(&'g self, name: &str, first: Tensor<'g>) -> Tensor<'g> {
        self.build(name, |op| op.variable(first, false))
    }

    /// A variable of the type of `like` that starts at zero, for an optimizer. Asking again by the
    /// same name gives the same variable, so that two updates can share their state.
    #[track_caller]
    pub fn state<'g>(&'g self, name: &str, like: Tensor<'g>) -> Tensor<'g> {
        let (dtype, axes, qualified) =
            (like.dtype(), like.axes(), self.state.borrow().scope.qualify(name));
        match self.external(&qualified) {
            Some(state)
                if state.is_variable() && state.dtype() == dtype && state.axes() == axes =>
            {
                state
            }
            _ => self
                .build(name, |op| op.variable(op.first_value(Init::Zeros, dtype, &axes)?, false)),
        }
    }

    /// f32s or f64s drawn uniformly from `[0, 1)`, anew in each call. The draws depend on the seed,
    /// the op and the number of earlier calls that drew, and never on the placement.
    #[track_caller]
    pub fn uniform<'g, T: Element>(&'g self, axes: impl Axes<'g>) -> Tensor<'g> {
        self.build("uniform", |op| op.uniform(op.key_of_call()?, T::DTYPE, &axes.into_vec()))
    }

    /// Floats drawn from the standard normal distribution, as [`uniform`](Self::uniform) draws.
    #[track_caller]
    pub fn normal<'g, T: Element>(&'g self, axes: impl Axes<'g>) -> Tensor<'g> {
        self.build("normal", |op| {
            op.normal([op.key_of_call()?, op.key_of_call()?], T::DTYPE, &axes.into_vec())
        })
    }
}

impl Tensor<'_> {
    /// In training, zeroes each element with probability `rate` and scales the others to keep the
    /// mean. The mask is drawn as [`Graph::uniform`] draws. In evaluation it does nothing.
    ///
    /// ```
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// # let values = |x: hetr::Tensor| -> Vec<f32> {
    /// #     let x = x.cast(hetr::DType::F32);
    /// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
    /// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
    /// # };
    /// let ones = g.zeros::<f32>(g.axis("n", 100)) + 1.0;
    /// assert_eq!(values(ones.dropout(0.5)), [1.; 100]);
    /// let dropped = values(g.in_mode(hetr::Mode::Train, || ones.dropout(0.5)));
    /// assert!(dropped.contains(&0.) && dropped.contains(&2.) && !dropped.contains(&1.));
    /// ```
    #[track_caller]
    pub fn dropout(self, rate: f64) -> Self {
        let g = self.graph;
        if !(0.0..=1.0).contains(&rate) || self.dtype().kind() != Kind::Float {
            return g.refuse(
                "dropout",
                format!("it takes floats and a rate from 0 to 1, not {self} and {rate}"),
            );
        }
        let scale = if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 };
        let dropped =
            || g.uniform::<f32>(self.axes()).ge(rate).select(self.widely(|x| x * scale), 0);
        g.compose("dropout", || {
            if rate == 0.0 {
                self.broadcast(self.axes())
            } else {
                g.by_mode(dropped, || self.broadcast(self.axes()))
            }
        })
    }
}

impl<'g> OpBuilder<'g> {
    pub(super) fn scalar(&self, dtype: DType, value: Scalar) -> Built<'g> {
        self.op(Constant { value: Arc::new(Array::scalar(dtype, value)) }, &[], dtype, &[])
    }

    pub(super) fn length(&self, axis: Axis<'g>) -> Built<'g> {
        self.push(Action::Length(self.axis_ids(&[axis])?[0]), &[], DType::I64, &[])
    }

    fn variable(&self, first: Tensor<'g>, counter: bool) -> Built<'g> {
        let action = Action::Variable { name: self.name.clone(), counter, frozen: false };
        self.push(action, &[first], first.dtype(), &first.axes())
    }

    fn first_value(&self, init: Init, dtype: DType, axes: &[Axis<'g>]) -> Built<'g> {
        let key = |part: u64| {
            let stream =
                self.name.bytes().fold(!part, |hash, byte| random::threefry(hash, byte.into()));
            self.key(self.graph.seed(), stream)
        };
        let uniform = |bound: f64| {
            let centred = self.binary(Binary::Sub, self.uniform(key(0)?, dtype, axes)?, 0.5)?;
            self.binary(Binary::Mul, centred, 2.0 * bound)
        };
        match init {
            Init::Normal(_) | Init::Uniform(_) | Init::Xavier
                if dtype.kind() == Kind::Float && dtype.is_low_precision() =>
            {
                self.cast(self.first_value(init, DType::F32, axes)?, dtype)
            }
            Init::Zeros => self.expand(self.scalar(dtype, Scalar::Int(0))?, axes),
            Init::Constant(value) => self.expand(self.literal(dtype, Scalar::Float(value))?, axes),
            Init::Normal(deviation) => {
                self.binary(Binary::Mul, self.normal([key(0)?, key(1)?], dtype, axes)?, deviation)
            }
            Init::Uniform(bound) => uniform(bound),
            Init::Xavier => {
                let mut lengths = axes.iter().map(|axis| axis.len().unwrap_or(1) as f64);
                let (outputs, inputs) =
                    (lengths.next_back().unwrap_or(1.0), lengths.product::<f64>());
                uniform((6.0 / (inputs + outputs).max(1.0)).sqrt())
            }
        }
    }

    fn key(&self, seed: u64, stream: u64) -> Built<'g> {
        self.scalar(DType::I64, Scalar::Int(random::threefry(seed, stream).into()))
    }

    /// A key that no other op and no other call has.
    pub(super) fn key_of_call(&self) -> Built<'g> {
        let step = match self.graph.external(RANDOM_STATE).filter(|x| x.is_counter()) {
            Some(step) => step,
            None => {
                let counter = OpBuilder { name: RANDOM_STATE.into(), ..*self };
                counter.variable(counter.key(self.graph.seed(), 0)?, true)?
            }
        };
        let stream = self.graph.state.borrow().model.streams;
        self.graph.state.borrow_mut().model.streams = stream.wrapping_add(1);
        self.binary(Binary::Add, self.key(0, stream)?, step)
    }

    /// Each element is drawn from its row-major position in the whole tensor.
    fn uniform(&self, key: Tensor<'g>, dtype: DType, axes: &[Axis<'g>]) -> Built<'g> {
        if dtype.kind() != Kind::Float || dtype.is_low_precision() {
            return Err(self.mistake(format!("random values are f32 or f64, not {dtype}")));
        }
        self.op(Elementwise::Random, &[self.expand(key, axes)?, self.position(axes)?], dtype, axes)
    }

    /// The row-major position of each element.
    pub(super) fn position(&self, axes: &[Axis<'g>]) -> Built<'g> {
        let mut position = self.scalar(DType::I64, Scalar::Int(0))?;
        for &axis in axes {
            let row = self.binary(Binary::Mul, position, self.length(axis)?)?;
            position = self.binary(
                Binary::Add,
                row,
                self.op(Iota { start: 0 }, &[], DType::I64, &[axis])?,
            )?;
        }
        Ok(position)
    }

    /// The Box-Muller transform.
    fn normal(&self, keys: [Tensor<'g>; 2], dtype: DType, axes: &[Axis<'g>]) -> Built<'g> {
        let positive = self.binary(Binary::Sub, 1.0, self.uniform(keys[0], dtype, axes)?)?;
        let squared = self.binary(Binary::Mul, self.unary(Unary::Log, positive)?, -2.0)?;
        let angle = self.binary(Binary::Mul, self.uniform(keys[1], dtype, axes)?, TAU)?;
        self.binary(Binary::Mul, self.unary(Unary::Sqrt, squared)?, self.unary(Unary::Cos, angle)?)
    }
}
