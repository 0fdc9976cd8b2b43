//! Clipping by the global norm.

use hetr_runtime::{DType, Tensor};

use super::{Optimizer, Schedule};
use crate::nn::converted;

/// An optimizer that clips its gradients, from [`Optimizer::clip_norm`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Clipped<O> {
    pub(super) inner: O,
    pub(super) limit: f64,
}

impl<O: Optimizer> Optimizer for Clipped<O> {
    fn updates<'g>(&self, gradients: &[(Tensor<'g>, Tensor<'g>)]) -> Vec<Tensor<'g>> {
        updates_and_norm(self, gradients).0
    }

    fn schedule(&self) -> Option<Schedule> {
        self.inner.schedule()
    }

    fn clipping(&self) -> Option<(&dyn Optimizer, f64)> {
        Some((&self.inner, self.limit))
    }
}

/// The updates of `optimizer`, and if it clips, the joint norm of the gradients before that.
#[track_caller]
pub fn updates_and_norm<'g>(
    optimizer: &dyn Optimizer,
    gradients: &[(Tensor<'g>, Tensor<'g>)],
) -> (Vec<Tensor<'g>>, Option<Tensor<'g>>) {
    let (Some((inner, limit)), Some(&(first, _))) = (optimizer.clipping(), gradients.first())
    else {
        return (optimizer.updates(gradients), None);
    };
    let g = first.graph();
    if limit.is_nan() || limit <= 0.0 {
        let problem = format!("the limit must be positive, not {limit}");
        return (vec![g.refuse("clip_norm", problem)], None);
    }

    let (clipped, norm) = g.scope("clip_norm", || {
        // Each term is added where its variable is, so a sum crosses between stages only once.
        let add =
            |total: Option<Tensor<'g>>, &(w, gradient): &(Tensor<'g>, Tensor<'g>)| {
                g.following(w, || {
                    let gradient = converted(gradient, gradient.dtype().widened());
                    let squares = (gradient * gradient).sum(gradient.axes());
                    let dtype = total.map_or(squares.dtype(), |total| widest(total, squares));
                    Some(total.map_or(squares, |total| {
                        converted(total, dtype) + converted(squares, dtype)
                    }))
                })
            };
        let norm = gradients.iter().fold(None, add).expect("there is a gradient").sqrt();
        let scale = (limit / norm).minimum(1.0);
        let scaled = |&(w, gradient): &(Tensor<'g>, Tensor<'g>)| {
            (w, g.following(w, || gradient.widely(|x| x * converted(scale, x.dtype()))))
        };
        (Vec::from_iter(gradients.iter().map(scaled)), norm)
    });
    (inner.updates(&clipped), Some(norm))
}

fn widest(a: Tensor<'_>, b: Tensor<'_>) -> DType {
    std::cmp::max_by_key(a.dtype(), b.dtype(), |dtype| dtype.size())
}
