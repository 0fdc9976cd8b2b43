//! One step from the gradients of several batches, which add up on the devices.

use hetr_runtime::{Result, Tensor, Transformer};

use super::exchange::{Learner, Method};
use crate::nn::converted;
use crate::optim::{Optimizer, clip};

/// The scope of its variables.
const SCOPE: &str = "accumulated_gradients";

/// An optimizer for [`Fit`](super::Fit) that steps on several batches, from
/// [`Optimizer::accumulate`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Accumulated<O> {
    pub(crate) inner: O,
    pub(crate) batches: usize,
}

impl<'a, O: Optimizer + 'a> Learner<'a> for Accumulated<O> {
    fn method<'g>(self, loss: Tensor<'g>) -> Method<'g, 'a> {
        let (Self { inner, batches }, g) = (self, loss.graph());
        if batches == 0 {
            let refusal = g.refuse("accumulate", "a step must accumulate at least 1 batch".into());
            return Method::of(vec![refusal]);
        } else if batches == 1 || loss.parameters().is_empty() {
            return inner.method(loss);
        }
        let mut gradients = Vec::new();
        for w in loss.parameters() {
            gradients.push((w, loss.gradient(w)));
        }
        let rows = g.scope(SCOPE, || g.state("rows", g.scalar(0i64)));
        let (schedule, optimizer) = (inner.schedule(), Box::new(inner));
        let accumulation =
            Accumulation { batches, optimizer, gradients, rows: Some(rows), add: rows };
        let mut method =
            Method { schedule, accumulation: Some(accumulation), ..Method::of(Vec::new()) };
        method.weigh_by(rows);
        method
    }
}

pub(super) struct Accumulation<'g, 'a> {
    pub batches: usize,
    optimizer: Box<dyn Optimizer + 'a>,
    gradients: Vec<(Tensor<'g>, Tensor<'g>)>,
    /// The variable that holds the samples of a batch, if that is what the batch counts for.
    rows: Option<Tensor<'g>>,
    /// The update for each batch of a step but the last.
    pub add: Tensor<'g>,
}

impl Accumulation<'_, '_> {
    /// Comes before each batch.
    pub fn announce(&self, hetr: &Transformer, rows: usize) -> Result<()> {
        self.rows.map_or(Ok(()), |variable| hetr.set(variable, &ndarray::arr0(rows as i64)))
    }
}

/// Whether `variable` only carries gradients from batch to batch. Between steps there are none, so
/// checkpoints leave it out, and resume with any number of batches a step.
pub(super) fn is_accumulator(variable: Tensor<'_>) -> bool {
    variable.is_variable() && variable.name().split('.').any(|scope| scope == SCOPE)
}

impl<'g> Method<'g, '_> {
    /// If it accumulates, has each batch count by `weight`: the i64 count that its loss is the mean
    /// of. A step then has the gradient of one large batch.
    #[track_caller]
    pub(super) fn weigh_by(&mut self, weight: Tensor<'g>) {
        let Some(accumulation) = &mut self.accumulation else { return };
        let g = weight.graph();
        let (mut adds, mut clears, mut means) = (Vec::new(), Vec::new(), Vec::new());
        g.scope(SCOPE, || {
            let before = g.state("weight", weight);
            let total = before + weight;
            adds.push(before.assign(total));
            clears.push(before.assign(g.scalar(0i64)));
            for &(w, gradient) in &accumulation.gradients {
                let dtype = w.dtype().widened();
                g.following(w, || {
                    let gradient = converted(gradient, dtype);
                    let sum = g.state(&format!("{}.sum", w.name()), gradient);
                    // The mean over no elements may be NaN, and so may its gradient.
                    let next = sum + weight.gt(0).select(gradient * weight.cast(dtype), 0);
                    adds.push(sum.assign(next));
                    clears.push(sum.assign(g.scalar(0.0).cast(dtype).broadcast(w.axes())));
                    means.push((w, next / total.maximum(1).cast(dtype)));
                });
            }
        });
        let (updates, norm) = clip::updates_and_norm(&*accumulation.optimizer, &means);
        (accumulation.rows, accumulation.add) =
            (is_accumulator(weight).then_some(weight), g.group(adds));
        (self.outputs, self.norm) = (vec![g.group(updates.into_iter().chain(clears))], norm);
    }
}
