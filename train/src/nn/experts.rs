//! A mixture of experts.

use hetr_graph::op::Activation;
use hetr_runtime::{Axis, Tensor};

use super::linear::{Projection, project, scaled_to};
use super::{Variables, converted, variable_options};

variable_options!(Experts);

/// A sparse mixture of gated MLPs, as in Mixtral. A `router` scores the experts, and each token goes
/// to its best ones, whose probabilities are scaled to sum to one. No token is dropped.
///
/// An expert computes `down(silu(gate(x)) * up(x))`. Splitting `expert` divides the weights of those
/// three. If the same devices split the tokens too, those travel by all-to-all.
///
/// ```
/// use hetr::nn::{Experts, Weights};
/// use hetr::{DType, Init};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let (expert, width, hidden) = (g.axis("expert", 4), g.axis("width", 2), g.axis("hidden", 1));
/// let x = g.constant(&[0.5f32, 0.5], width).broadcast([g.axis("token", 1), width]);
///
/// // With all weights 1, every expert gives silu(1).
/// let layer = Experts::new("old.moe", expert, width, hidden, 2);
/// let (y, balance) = layer.init(Init::Constant(1.0)).dtype(DType::F32).apply_with_balance(x);
/// assert_eq!((values(y), values(balance)), (vec![0.731; 2], vec![1.]));
///
/// hetr.save(y.parameters(), &path)?;
/// let weights = Weights::open(&path)?.without_prefix("old.");
/// let layer = Experts::new("moe", expert, width, hidden, 2).weights(&weights);
/// assert_eq!(values(layer.apply(x)), [0.731; 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Experts<'g> {
    variables: Variables<'g>,
    expert: Axis<'g>,
    width: Axis<'g>,
    hidden: Axis<'g>,
    top_k: usize,
}

impl<'g> Experts<'g> {
    /// A layer on vectors of `width`, each of which goes to `top_k` MLPs with `hidden` units.
    pub fn new(
        name: &str,
        expert: Axis<'g>,
        width: Axis<'g>,
        hidden: Axis<'g>,
        top_k: usize,
    ) -> Self {
        Self { variables: Variables::new(name), expert, width, hidden, top_k }
    }

    /// The result has the axes of `x`.
    #[track_caller]
    pub fn apply(&self, x: Tensor<'g>) -> Tensor<'g> {
        self.apply_with_balance(x).0
    }

    /// The result, and the load-balancing loss of Switch Transformers: 1 if tokens spread evenly over
    /// the experts, and more if not. Add about a hundredth of it to the loss.
    #[track_caller]
    pub fn apply_with_balance(&self, x: Tensor<'g>) -> (Tensor<'g>, Tensor<'g>) {
        let (&Self { ref variables, expert, width, hidden, top_k }, g) = (self, x.graph());
        let mut balance = None;
        let mixed = g.layer(&variables.layer, || {
            let Some(count) = expert.len().filter(|&count| (1..=count).contains(&top_k)) else {
                return g.refuse("apply", format!("cannot choose {top_k} of {expert:?}"));
            };
            // Every device needs all scores of its tokens, so their axis has a name of its own.
            let score = expert.renamed(&format!("{expert}_score"));
            let projection = Projection { biased: false, ..Projection::USUAL };
            let logits = g.scope("router", || {
                project(&variables.part("router"), x, [&[width], &[score]], projection)
            });
            let tokens =
                Vec::from_iter(x.axes().into_iter().filter(|axis| axis.name() != width.name()));
            let rows = |x: Tensor<'g>, last| {
                converted(x, x.dtype().widened()).transpose([&tokens[..], &[last]].concat())
            };
            let odds = rows(logits, score).softmax(score);
            let (best, choices) = odds.top_k(score, top_k);
            let choice = score.as_in(best);

            let picked = choices.rename(choice, choice.renamed("choice"));
            let load = converted(picked.eq(g.iota(score)), odds.dtype()).mean(picked.axes());
            balance = Some((load * odds.mean(&tokens[..])).sum(score) * count as f64);

            let sides = [("gate", hidden, width), ("up", hidden, width), ("down", width, hidden)];
            let weights = sides.map(|(name, to, from)| {
                let own = || {
                    variables.part(name).variable(
                        g,
                        "weight",
                        &[expert, to, from],
                        scaled_to(&[from]),
                        x.dtype(),
                    )
                };
                (g.scope(name, own), None)
            });
            let mixed = rows(x, width).experts(
                [choices, best / best.sum(choice)],
                weights,
                Activation::Silu,
            );
            converted(mixed, x.dtype()).transpose(x.axes())
        });
        (mixed, balance.unwrap_or(mixed))
    }
}
