//! Attention over what earlier calls have seen.

use hetr_runtime::{Axis, Init, Tensor};

use super::Variables;

/// Causal attention that keeps its `keys` and `values` in variables, so that a call needs only the
/// new positions of a sequence. They are written in place, and split like the heads that they
/// belong to.
#[derive(Debug)]
#[must_use]
pub struct Cache<'g> {
    variables: Variables<'g>,
    along: Axis<'g>,
    head_dim: Axis<'g>,
    capacity: usize,
}

impl<'g> Cache<'g> {
    /// Room for `capacity` positions `along` a sequence, of vectors of `head_dim`.
    pub fn new(name: &str, along: Axis<'g>, head_dim: Axis<'g>, capacity: usize) -> Self {
        Self { variables: Variables::new(name), along, head_dim, capacity }
    }

    /// Stores `keys` and `values` at the i64 `positions`, and has each query attend to all up to its
    /// own. Their other axes must have fixed lengths, and the queries may have more, as they do in
    /// groups. Starting again at position 0 starts a new sequence.
    #[track_caller]
    pub fn attend(
        &self,
        [queries, keys, values]: [Tensor<'g>; 3],
        positions: Tensor<'g>,
    ) -> Tensor<'g> {
        let (&Self { ref variables, along, head_dim, capacity }, g) = (self, queries.graph());
        g.layer(&variables.layer, || {
            let slot = g.axis("slot", capacity);
            let [keys, values] = [("keys", keys), ("values", values)].map(|(name, new)| {
                let is_outer = |axis: &Axis<'g>| {
                    ![along, head_dim].iter().any(|own| own.name() == axis.name())
                };
                let outer: Vec<_> = new.axes().into_iter().filter(is_outer).collect();
                let axes = [&outer[..], &[slot, head_dim]].concat();
                let held = variables
                    .once(name, || g.variable_of(new.dtype(), name, axes, Init::Zeros).freeze());
                let slots = positions.broadcast([outer, vec![along.as_in(new)]].concat());
                let all = held.scatter(slot, slots, new);
                all.with_update(held.assign(all)).rename(slot, slot.renamed(&along.name()))
            });
            queries.attention_at(positions, keys, values, along, head_dim)
        })
    }
}
