//! Multi-head attention.

use hetr_runtime::{Axis, Tensor};

use super::linear::{Projection, project};
use super::{Variables, variable_options};

/// The score of a hidden key. It is finite, so that a query that sees no key gives no NaN.
const HIDDEN: f64 = -1e30;

variable_options!(Attention);

/// Multi-head attention with its four projections, `q`, `k`, `v` and `out`. The heads form the axes
/// `head` and `head_dim`, and splitting `head` makes it tensor-parallel.
#[derive(Debug)]
#[must_use]
pub struct Attention<'g> {
    variables: Variables<'g>,
    along: Axis<'g>,
    width: Axis<'g>,
    heads: usize,
    causal: bool,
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
            biased: true,
            dropout: 0.0,
        }
    }

    /// Lets each position see only itself and earlier ones.
    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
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
    ///
    /// With `visible` or dropout, the whole matrix of scores is held in memory.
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
            let mixed = match (visible, self.causal) {
                _ if visible.is_some() || self.dropout != 0.0 => {
                    self.spelled_out([q, k, v], head_dim, visible)
                }
                (_, true) => q.causal_attention(k, v, along, head_dim),
                (_, false) => q.attention(k, v, along, head_dim),
            };
            linear("out", mixed, [&split, &[width]]).transpose(x.axes())
        })
    }

    fn spelled_out(
        &self,
        [q, k, v]: [Tensor<'g>; 3],
        head_dim: Axis<'g>,
        visible: Option<Tensor<'g>>,
    ) -> Tensor<'g> {
        let (g, along) = (q.graph(), self.along.as_in(k));
        let key = along.renamed(&format!("{along}_key"));
        let causal = self.causal.then(|| g.iota(key).le(g.iota(along.as_in(q))));
        let mask = visible
            .map(|visible| visible.rename(along, key))
            .into_iter()
            .chain(causal)
            .reduce(|a, b| a & b);
        q.widely(|q| {
            let [k, v] = [k, v].map(|x| super::converted(x, q.dtype()).rename(along, key));
            let scores = q.contract(k, head_dim) / (head_dim.len().unwrap_or(1) as f64).sqrt();
            let masked = |x, otherwise: f64| mask.map_or(x, |mask| mask.select(x, otherwise));
            masked(masked(scores, HIDDEN).softmax(key), 0.0).dropout(self.dropout).contract(v, key)
        })
    }
}
