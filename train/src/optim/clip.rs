//! Clipping by the global norm.

use hetr_runtime::{DType, Tensor};

use super::Optimizer;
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
        let Some(&(first, _)) = gradients.first() else { return Vec::new() };
        let (g, limit) = (first.graph(), self.limit);
        if limit.is_nan() || limit <= 0.0 {
            return vec![g.refuse("clip_norm", format!("the limit must be positive, not {limit}"))];
        }

        let clipped: Vec<_> = g.scope("clip_norm", || {
            // Each term is added where its variable is, so a sum crosses between stages only once.
            let add = |total: Option<Tensor<'g>>, &(w, gradient): &(Tensor<'g>, Tensor<'g>)| {
                g.following(w, || {
                    let gradient = converted(gradient, gradient.dtype().widened());
                    let squares = (gradient * gradient).sum(gradient.axes());
                    let dtype = total.map_or(squares.dtype(), |total| widest(total, squares));
                    Some(total.map_or(squares, |total| {
                        converted(total, dtype) + converted(squares, dtype)
                    }))
                })
            };
            let total = gradients.iter().fold(None, add).expect("there is a gradient");
            let scale = (limit / total.sqrt()).minimum(1.0);
            let scaled = |&(w, gradient): &(Tensor<'g>, Tensor<'g>)| {
                (w, g.following(w, || gradient.widely(|x| x * converted(scale, x.dtype()))))
            };
            gradients.iter().map(scaled).collect()
        });
        self.inner.updates(&clipped)
    }
}

fn widest(a: Tensor<'_>, b: Tensor<'_>) -> DType {
    std::cmp::max_by_key(a.dtype(), b.dtype(), |dtype| dtype.size())
}
