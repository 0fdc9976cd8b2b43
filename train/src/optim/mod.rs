//! Optimizers, as updates in the graph. Each update and its state go wherever their variable does.
//!
//! ```
//! use hetr::optim::{AdamW, Optimizer, Schedule};
//!
//! let optimizer = AdamW::new(Schedule::cosine(3e-4, 3e-5, 10_000).warm_up(500))
//!     .weight_decay(0.1)
//!     .scale_decay("*.bias", 0.0)
//!     .clip_norm(1.0);
//! ```
//!
//! The rules are PyTorch's. For an f16 or bf16 variable, the state and the arithmetic are f32,
//! and steps add up in an f32 master weight.

mod adam;
pub(crate) mod clip;
#[allow(missing_docs)]
pub(crate) mod portable;
mod schedule;
mod settings;
mod sgd;

pub use crate::train::accumulate::Accumulated;
pub use adam::{Adam, AdamW};
pub use clip::Clipped;
pub use schedule::Schedule;
pub use sgd::Sgd;

use hetr_runtime::Tensor;
use portable::Portable;

/// A rule that moves variables against their gradients.
///
/// ```
/// use hetr::Tensor;
/// use hetr::optim::{Accumulated, Clipped, Optimizer};
///
/// struct Descent;
///
/// impl Optimizer for Descent {
///     fn updates<'g>(&self, gradients: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>> {
///         let update = |&(w, gradient): &(Tensor<'g>, _)| {
///             w.graph().following(w, || w.assign(w - gradient))
///         };
///         gradients.iter().map(update).collect()
///     }
/// }
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
/// hetr.computation(Descent.updates(&[(w, g.scalar(2f32))]))?.run([])?;
/// assert_eq!(hetr.get::<f32>(w)?[[]], -2.0);
///
/// // A gradient of 8 is clipped to 1.
/// let clipped: Clipped<_> = Descent.clip_norm(1.0);
/// hetr.computation([clipped.minimize(w * 8.0)])?.run([])?;
/// assert!((hetr.get::<f32>(w)?[[]] + 3.0).abs() < 1e-5);
///
/// let for_fit: Accumulated<_> = clipped.accumulate(4);
/// # Ok::<(), hetr::Error>(())
/// ```
pub trait Optimizer {
    /// The update of each variable from the gradient paired with it.
    #[track_caller]
    fn updates<'g>(&self, gradients: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>>;

    /// One step on all the [parameters](Tensor::parameters) of `loss`, as one update.
    #[track_caller]
    fn minimize<'g>(&self, loss: Tensor<'g>) -> Tensor<'g> {
        let mut gradients = Vec::new();
        for variable in loss.parameters() {
            gradients.push((variable, loss.gradient(variable)));
        }
        if gradients.is_empty() {
            let problem = "there is no variable to update: no gradient of the loss reaches one";
            return loss.graph().refuse("minimize", problem.into());
        }
        loss.graph().group(self.updates(&gradients))
    }

    /// First scales all gradients alike, so that their joint Euclidean norm is at most `limit`.
    fn clip_norm(self, limit: f64) -> Clipped<Self>
    where
        Self: Sized,
    {
        Clipped { inner: self, limit }
    }

    /// Has a [`Fit`](crate::train::Fit) take each step on this many batches, which must be at least
    /// 1, with the gradient that one batch of all their samples would have. The last step of an epoch
    /// may have fewer. Schedules count steps, and clipping sees the whole gradient.
    fn accumulate(self, batches: usize) -> Accumulated<Self>
    where
        Self: Sized,
    {
        Accumulated { inner: self, batches }
    }

    /// Its learning rate, for reports.
    #[doc(hidden)]
    fn schedule(&self) -> Option<Schedule> {
        None
    }

    /// If it clips: the optimizer inside, and the limit.
    #[doc(hidden)]
    fn clipping(&self) -> Option<(&dyn Optimizer, f64)> {
        None
    }

    /// The optimizer as data, if it treats each element by itself and reads nothing from a graph.
    #[doc(hidden)]
    fn portable(&self) -> Option<Portable> {
        None
    }
}

impl<O: Optimizer + ?Sized> Optimizer for Box<O> {
    fn updates<'g>(&self, gradients: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>> {
        (**self).updates(gradients)
    }

    fn schedule(&self) -> Option<Schedule> {
        (**self).schedule()
    }

    fn clipping(&self) -> Option<(&dyn Optimizer, f64)> {
        (**self).clipping()
    }

    fn portable(&self) -> Option<Portable> {
        (**self).portable()
    }
}
