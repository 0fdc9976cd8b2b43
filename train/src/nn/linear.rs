//! The layers that are linear in their input.

use hetr_runtime::{Axes, Axis, DType, Init, Tensor, Window};

use super::{Matrix, Sides, Variables, converted, variable_options};

variable_options!(Linear, Convolution, Embedding);

/// Uniform within one over the root of the number of inputs, as in PyTorch.
pub(super) fn scaled_to(inputs: &[Axis<'_>]) -> Init {
    let count: f64 = inputs.iter().map(|axis| axis.len().unwrap_or(1) as f64).product();
    Init::Uniform(1.0 / count.max(1.0).sqrt())
}

/// `x` and its axis `from`, which gets the suffix `_in` if one of `to` has its name.
fn set_apart<'g>(x: Tensor<'g>, from: Axis<'g>, to: &[Axis<'g>]) -> (Tensor<'g>, Axis<'g>) {
    if to.iter().all(|axis| axis.name() != from.name()) {
        return (x, from);
    }
    let renamed = from.renamed(&format!("{from}_in"));
    (x.rename(from, renamed), renamed)
}

/// `x` times the factors of a quantised weight, if there are any.
fn scaled<'g>(x: Tensor<'g>, factors: Option<Tensor<'g>>) -> Tensor<'g> {
    factors.map_or(x, |factors| x * converted(factors, x.dtype()))
}

impl<'g> Matrix<'g> {
    fn times(self, x: Tensor<'g>, inputs: &[Axis<'g>]) -> Tensor<'g> {
        if let Some(format) = self.format {
            let product = converted(x, DType::F32).quantized_matmul(self.weight, format, inputs);
            return converted(product, x.dtype());
        }
        let (x, weight) = (scaled(x, self.input_factors), converted(self.weight, x.dtype()));
        scaled(x.contract(weight, inputs), self.output_factors)
    }
}

/// Which variables a matmul has.
#[derive(Clone, Copy, Debug)]
pub(super) struct Projection {
    pub biased: bool,
    pub outputs_first: bool,
}

impl Projection {
    pub const USUAL: Self = Self { biased: true, outputs_first: false };
}

/// `x` times a `weight`, plus any `bias`.
pub(super) fn project<'g>(
    variables: &Variables<'g>,
    mut x: Tensor<'g>,
    [from, to]: [&[Axis<'g>]; 2],
    Projection { biased, outputs_first }: Projection,
) -> Tensor<'g> {
    let has = |x: Tensor<'g>, axis: &Axis<'g>| x.axes().iter().any(|own| own.name() == axis.name());
    if let Some(absent) = from.iter().find(|axis| !has(x, axis)) {
        return x.graph().refuse("apply", format!("{x} has no axis \"{absent}\""));
    }
    let mut inputs = from.to_vec();
    inputs.iter_mut().for_each(|axis| (x, *axis) = set_apart(x, *axis, to));
    if let Some(twin) = to.iter().find(|axis| has(x, axis)) {
        return x.graph().refuse("apply", format!("{x} already has an axis \"{twin}\""));
    }
    let sides = Sides { inputs: &inputs, outputs: to, outputs_first, is_table: false };
    let matmul = variables.matrix(x.graph(), sides, scaled_to(from), x.dtype()).times(x, &inputs);
    if biased { matmul + variables.read("bias", to, Init::Zeros, x) } else { matmul }
}

/// `x · weight + bias`, with a `weight` of the axes `from` and then `to`.
///
/// ```
/// use hetr::nn::{Linear, Weights};
/// use hetr::{DType, Init, data::Arrays, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let (width, class) = (g.axis("width", 2), g.axis("class", 3));
/// let x = g.constant(&[1f32, 2.], width);
/// let layer = Linear::new("fresh", width, class).init(Init::Constant(0.5)).dtype(DType::BF16);
/// assert_eq!(values(layer.no_bias().apply(x)), [1.5; 3]);
///
/// // A weight as PyTorch stores it.
/// Arrays::new().with("out.weight", &array![[1f32, 0.], [0., 1.], [1., 1.]]).write(&path)?;
/// let layer = Linear::new("out", width, class).outputs_first().weights(&Weights::open(&path)?);
/// assert_eq!(values(layer.no_bias().apply(x)), [1., 2., 3.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Linear<'g> {
    variables: Variables<'g>,
    from: Vec<Axis<'g>>,
    to: Vec<Axis<'g>>,
    projection: Projection,
}

impl<'g> Linear<'g> {
    /// A layer that turns the axes `from` into the axes `to`, which may be the same. Only the names
    /// of `from` count: the weight takes their lengths from the input.
    pub fn new(name: &str, from: impl Axes<'g>, to: impl Axes<'g>) -> Self {
        Self {
            variables: Variables::new(name),
            from: from.into_vec(),
            to: to.into_vec(),
            projection: Projection::USUAL,
        }
    }

    /// Leaves out the bias.
    pub fn no_bias(self) -> Self {
        Self { projection: Projection { biased: false, ..self.projection }, ..self }
    }

    /// Gives the weight the axes `to` and then `from`, as PyTorch does.
    pub fn outputs_first(self) -> Self {
        Self { projection: Projection { outputs_first: true, ..self.projection }, ..self }
    }

    /// The result has the other axes of `x`, and then `to`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        let Self { variables, from, to, projection } = self;
        x.graph().layer(&variables.layer, || {
            let from: Vec<_> = from.iter().map(|axis| axis.as_in(x)).collect();
            project(variables, x, [&from, to], *projection)
        })
    }
}

/// A [convolution](Tensor::convolve) plus a `bias`. Its `weight` has the window's axes, then the
/// input channels of one group, then the output channels.
///
/// ```
/// use hetr::nn::{Convolution, Weights};
/// use hetr::{DType, Init, Window, data::Arrays, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let (time, channel) = (g.axis("time", 2), g.axis("channel", 2));
/// let x = g.constant(&array![[1f32, 10.], [2., 20.]], [time, channel]);
/// let window = Window::new(time, 2).stride(2);
///
/// let depthwise = Convolution::new("down", &window, channel, channel).groups(2).no_bias();
/// assert_eq!(values(depthwise.init(Init::Constant(1.0)).dtype(DType::F32).apply(x)), [3., 30.]);
///
/// Arrays::new().with("up.weight", &array![[[1f32], [0.]], [[0.], [1.]]]).write(&path)?;
/// let up = Convolution::new("up", &window, channel, g.axis("out", 1)).transposed().no_bias();
/// assert_eq!(values(up.weights(&Weights::open(&path)?).apply(x)), [1., 10., 2., 20.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Convolution<'g> {
    variables: Variables<'g>,
    window: Window<'g>,
    from: Axis<'g>,
    to: Axis<'g>,
    groups: usize,
    biased: bool,
    is_transposed: bool,
}

impl<'g> Convolution<'g> {
    /// A layer that turns the channels `from` into the channels `to`, which may be the same.
    pub fn new(name: &str, window: &Window<'g>, from: Axis<'g>, to: Axis<'g>) -> Self {
        Self {
            variables: Variables::new(name),
            window: window.clone(),
            from,
            to,
            groups: 1,
            is_transposed: false,
            biased: true,
        }
    }

    /// Makes it a [transposed convolution](Tensor::convolve_transposed), whose stride enlarges.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// Divides the channels into independent groups. One group per channel is a depthwise layer.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// Leaves out the bias.
    pub fn no_bias(self) -> Self {
        Self { biased: false, ..self }
    }

    /// The result has the axes of `x`, with `to` in the place of `from`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        let (&Self { ref variables, ref window, from, to, groups, biased, .. }, g) =
            (self, x.graph());
        g.layer(&variables.layer, || {
            let (x, from) = set_apart(x, from.as_in(x), &[to]);
            let Some(channels) = from.len().filter(|len| groups > 0 && len.is_multiple_of(groups))
            else {
                return g.refuse("apply", format!("{from:?} does not divide into {groups} groups"));
            };
            let inputs = [window.axes(), vec![g.axis(&from.name(), channels / groups)]].concat();
            let weight =
                variables.read("weight", &[&inputs[..], &[to]].concat(), scaled_to(&inputs), x);
            let y = match self.is_transposed {
                true => x.convolve_transposed(weight, window, from),
                false => x.convolve(weight, window, from),
            };
            if biased { y + variables.read("bias", &[to], Init::Zeros, x) } else { y }
        })
    }
}

/// A table of vectors to look up by index. Its `weight` starts standard normal, and is f32.
///
/// ```
/// use hetr::nn::{Embedding, Weights};
/// use hetr::{DType, Init, data::Arrays, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let (token, width) = (g.axis("token", 3), g.axis("width", 2));
/// let fresh = Embedding::new("fresh", token, width).init(Init::Normal(0.02)).dtype(DType::BF16);
/// assert_eq!(fresh.weight().to_string(), "bf16[token=3, width=2]");
///
/// Arrays::new().with("embed.weight", &array![[1f32, 0.], [0., 1.], [3., 4.]]).write(&path)?;
/// let table = Embedding::new("embed", token, width).weights(&Weights::open(&path)?);
/// let vector = table.apply(g.scalar(2i64));
/// assert_eq!(values(vector), [3., 4.]);
/// assert_eq!(values(table.scores(vector)), [3., 4., 25.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Embedding<'g> {
    variables: Variables<'g>,
    entry: Axis<'g>,
    to: Vec<Axis<'g>>,
}

impl<'g> Embedding<'g> {
    /// A table with a vector of the axes `to` for each position along `entry`.
    pub fn new(name: &str, entry: Axis<'g>, to: impl Axes<'g>) -> Self {
        Self { variables: Variables::new(name), entry, to: to.into_vec() }
    }

    #[track_caller]
    fn table(&self) -> Matrix<'g> {
        let sides =
            Sides { inputs: &self.to, outputs: &[self.entry], outputs_first: true, is_table: true };
        let g = self.entry.graph();
        g.layer(&self.variables.layer, || {
            self.variables.matrix(g, sides, Init::Normal(1.0), DType::F32)
        })
    }

    /// The vectors that `pick` takes from the table. Pretrained ones that are of low precision
    /// become f32.
    #[track_caller]
    fn vectors(&self, pick: impl Fn(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
        let Matrix { weight, format, output_factors, input_factors } = self.table();
        let is_widened = self.variables.weights.is_some() && weight.dtype().is_low_precision();
        weight.graph().layer(&self.variables.layer, || {
            let vectors = match format {
                Some(format) => pick(weight).dequantize(format, &self.to),
                None if is_widened => pick(weight).cast(DType::F32),
                None => pick(weight),
            };
            scaled(scaled(vectors, output_factors.map(&pick)), input_factors)
        })
    }

    /// The table.
    #[track_caller]
    pub fn weight(&self) -> Tensor<'g> {
        self.vectors(|table| table)
    }

    /// The result has the axes of `indices`, and then `to`. An index out of range fails the call.
    #[track_caller]
    pub fn apply(&self, indices: Tensor<'g>) -> Tensor<'g> {
        self.vectors(|table| table.gather(self.entry, indices))
    }

    /// The matmul of `x` with each entry: an output layer that is tied to the table.
    #[track_caller]
    pub fn scores(&self, x: Tensor<'g>) -> Tensor<'g> {
        let table = self.table();
        x.graph().layer(&self.variables.layer, || table.times(x, &self.to))
    }
}
