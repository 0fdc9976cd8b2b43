//! Attention over what earlier calls have seen.

use hetr_runtime::{Axis, Init, Tensor};

use super::Variables;

/// Causal attention that keeps its `keys` and `values` in variables, so that a call needs only the
/// new positions of a sequence. They are written in place, and split like the heads that they
/// belong to.
///
/// ```
/// use hetr::ndarray::array;
/// use hetr::nn::Cache;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let (time, head_dim) = (g.axis("time", 1), g.axis("head_dim", 1));
/// let (v, position) = (g.input::<f32>("v", [time, head_dim]), g.input::<i64>("position", time));
/// let zeros = g.zeros::<f32>([time, head_dim]);
/// let y = Cache::new("cache", time, head_dim, 8).attend([zeros, zeros, v], position);
///
/// // One position in each call. With equal scores, each gets the mean of the values so far.
/// let decode = hetr.computation([y])?;
/// for (at, value, mean) in [(0i64, 2f32, 2.), (1, 4., 3.)] {
///     let results = decode.run([v.feed(&array![[value]]), position.feed(&[at])])?;
///     assert_eq!(results.get::<f32>(y)?[[0, 0]], mean);
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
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

    /// Takes `[queries, keys, values]`. It stores the keys and values at the i64 `positions`, and has
    /// each query attend to all up to its own. Their other axes must have fixed lengths, and the
    /// queries may have more axes, as in grouped-query attention. Position 0 starts a new sequence.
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
