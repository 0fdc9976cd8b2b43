//! Multi-head attention.

use hetr_graph::MAX_ELEMENTS;
use hetr_graph::op::Band;
use hetr_runtime::{Axis, Tensor};

use super::linear::{Projection, project};
use super::{Variables, variable_options};

variable_options!(Attention);

/// Multi-head attention with its four projections, `q`, `k`, `v` and `out`. The heads form the axes
/// `head` and `head_dim`, and splitting `head` makes it tensor-parallel.
///
/// ```
/// use hetr::nn::{Attention, Weights};
/// use hetr::{DType, Init, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let (time, width) = (g.axis("time", 3), g.axis("width", 2));
/// let x = g.constant(&array![[1f32, 0.], [0., 1.], [1., 0.]], [time, width]);
///
/// // With all weights 1, every value is 1, and each output is the sum of two heads.
/// let layer = Attention::new("old.self", time, width, 2).causal().window(2).dropout(0.1);
/// let y = layer.no_bias().init(Init::Constant(1.0)).dtype(DType::F32).apply(x);
/// assert_eq!(values(y), [2.; 6]);
///
/// // Cross-attention from those weights, in which only the first position is visible.
/// hetr.save(y.parameters(), &path)?;
/// let weights = Weights::open(&path)?.without_prefix("old.");
/// let layer = Attention::new("self", time, width, 2).no_bias().weights(&weights);
/// assert_eq!(values(layer.attend(x, x * 3.0, Some(g.iota(time).eq(0)))), [6.; 6]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Attention<'g> {
    variables: Variables<'g>,
    along: Axis<'g>,
    width: Axis<'g>,
    heads: usize,
    causal: bool,
    window: Option<usize>,
    biased: bool,
    dropout: f64,
}

impl<'g> Attention<'g> {
    /// A layer that attends `along` a sequence of vectors of `width`, which `heads` must divide.
    pub fn new(name: &str, along: Axis<'g>, width: Axis<'g>, heads: usize) -> Self {
        Self {
            variables: Variables::new(name),
            along,
            width,
            heads,
            causal: false,
            window: None,
            biased: true,
            dropout: 0.0,
        }
    }

    /// Lets each position see only itself and earlier ones.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    /// Lets each position see only those that are fewer than `window` away. If it is causal too, that
    /// is the sliding window of Mistral.
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Leaves out the biases of the projections.
    pub fn no_bias(self) -> Self {
        Self { biased: false, ..self }
    }

    /// Drops attention weights at this rate in training.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Self-attention. The result has the axes of `x`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.attend(x, x, None)
    }

    /// Attention of `x` over `source`, whose sequence has the same name and any length. It sees only
    /// the positions of `source` where the bool tensor `visible` is true, which hides padding. A
    /// position that sees none mixes nothing in.
    #[track_caller]
    pub fn attend(
        &self,
        x: Tensor<'g>,
        source: Tensor<'g>,
        visible: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        let (&Self { ref variables, along, width, heads, biased, .. }, g) = (self, x.graph());
        g.layer(&variables.layer, || {
            let Some(len) = width.len().filter(|len| heads > 0 && len.is_multiple_of(heads)) else {
                return g.refuse("apply", format!("{width:?} does not divide into {heads} heads"));
            };
            let split @ [_, head_dim] = [g.axis("head", heads), g.axis("depth", len / heads)];
            let linear = |name, x, axes: [&[Axis<'g>]; 2]| {
                g.scope(name, || {
                    project(
                        &variables.part(name),
                        x,
                        axes,
                        Projection { biased, ..Projection::USUAL },
                    )
                })
            };
            let [q, k, v] = [("q", x), ("k", source), ("v", source)]
                .map(|(name, x)| linear(name, x, [&[width.as_in(x)], &split]));
            let reach = self.window.map(|window| window.min(MAX_ELEMENTS) as i64 - 1);
            let band = Band { before: reach, after: reach };
            let band = if self.causal { band.and(Band::CAUSAL) } else { band };
            let attend =
                |dropout| q.masked_attention([k, v], [along, head_dim], band, visible, dropout);
            let mixed = match self.dropout {
                0.0 => attend(0.0),
                rate @ 0.0..1.0 => g.by_mode(|| attend(rate), || attend(0.0)),
                // All is dropped, or the rate is refused.
                rate => attend(0.0).dropout(rate),
            };
            linear("out", mixed, [&split, &[width]]).transpose(x.axes())
        })
    }
}
