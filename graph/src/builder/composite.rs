//! Methods that combine elements along axes: reductions, contractions and the composites.

use super::axis::without;
use super::{Axes, Axis, Built, OpBuilder, Tensor};
use crate::length::Length;
use crate::op::{
    Attention, AttentionAt, Band, CrossEntropy, CumulativeSum, Dot, LayerNorm, Real, Reduce,
    Softmax,
};
use crate::{Binary, DType, Reduction, Scalar};

/// The keys that a query sees.
enum Sight<'g> {
    Masked { band: Band, visible: Option<Tensor<'g>>, dropout: f64 },
    UpTo(Tensor<'g>),
}

impl<'g> OpBuilder<'g> {
    fn reduce(&self, reduction: Reduction, x: Tensor<'g>, axes: &[Axis<'g>]) -> Built<'g> {
        let mut positions =
            axes.iter().map(|&axis| self.find(x, axis)).collect::<Result<Vec<_>, _>>()?;
        positions.sort_unstable();
        if positions.is_empty() {
            return Ok(x);
        }
        self.op(Reduce { reduction, axes: positions }, &[x], x.dtype(), &without(&x.axes(), axes))
    }

    fn contract(&self, a: Tensor<'g>, b: Tensor<'g>, over: &[Axis<'g>]) -> Built<'g> {
        self.match_axes(&[a, b])?;
        over.iter().try_for_each(|&axis| self.find(a, axis).and(self.find(b, axis)).map(drop))?;
        let axes = without(&[a.axes(), without(&b.axes(), &a.axes())].concat(), over);
        let names = |axes: &[Axis<'g>]| axes.iter().map(|axis| axis.name()).collect::<Vec<_>>();
        self.op(
            Dot::new(&names(&a.axes()), &names(&b.axes()), &names(&axes)),
            &[a, b],
            a.dtype(),
            &axes,
        )
    }

    fn attention(
        &self,
        [q, k, v]: [Tensor<'g>; 3],
        along: Axis<'g>,
        head_dim: Axis<'g>,
        sight: Sight<'g>,
    ) -> Built<'g> {
        let own = |x: Tensor<'g>, axis| self.find(x, axis).map(|at| x.axes()[at]);
        let batch = without(&q.axes(), &[along, head_dim]);
        let &[value] = &without(&without(&v.axes(), &batch), &[along])[..] else {
            let problem = format!("the values {v} need one axis besides \"{along}\" and {batch:?}");
            return Err(self.mistake(problem));
        };
        let unknown = || self.mistake(format!("the length of \"{head_dim}\" must be fixed"));
        let scale = Real(1.0 / (own(q, head_dim)?.len().ok_or_else(unknown)?.max(1) as f64).sqrt());
        let axes = |x, last| Ok([&batch[..], &[own(x, along)?, last]].concat());
        let mut operands = vec![
            self.expand(q, &axes(q, own(q, head_dim)?)?)?,
            self.expand(k, &axes(k, own(k, head_dim)?)?)?,
            self.expand(v, &axes(v, value)?)?,
        ];
        let queries = [&batch[..], &[own(q, along)?]].concat();
        let op: crate::Op = match sight {
            Sight::Masked { band, visible, dropout } => {
                let keys = own(k, along)?;
                if let Some(visible) = visible {
                    operands.push(self.bias(visible, q.dtype().widened(), &queries, keys)?);
                }
                if dropout != 0.0 {
                    let first =
                        self.binary(Binary::Mul, self.position(&queries)?, self.length(keys)?)?;
                    operands.extend([self.expand(self.key_of_call()?, &queries)?, first]);
                }
                Attention { dropout: Real(dropout), ..Attention::within(scale.0, band) }.into()
            }
            Sight::UpTo(positions) => {
                operands.push(self.expand(positions, &queries)?);
                AttentionAt { scale, log_sum_exp: false }.into()
            }
        };
        let mixed = self.op(op, &operands, q.dtype(), &axes(q, value)?)?;
        let order =
            q.axes().into_iter().map(|axis| if axis.same_name(head_dim) { value } else { axis });
        self.expand(mixed, &order.collect::<Vec<_>>())
    }

    /// What hides the `keys` that are not `visible` from all `queries`.
    fn bias(
        &self,
        visible: Tensor<'g>,
        dtype: DType,
        queries: &[Axis<'g>],
        keys: Axis<'g>,
    ) -> Built<'g> {
        let key = keys.renamed(&format!("{keys}_key"));
        let hidden = self.scalar(dtype, Scalar::Float(f64::NEG_INFINITY))?;
        self.expand(visible.rename(keys, key).select(0, hidden), &[queries, &[key]].concat())
    }
}

/// Reductions, matmul, normalisation and attention.
///
/// ```
/// use hetr::ndarray::array;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// let (row, column) = (g.axis("row", 2), g.axis("column", 2));
/// let x = g.constant(&array![[1f32, 4.], [3., 2.]], [row, column]);
/// assert_eq!(values(x.sum(row)), [4., 6.]);
/// assert_eq!(values(x.mean([row, column])), [2.5]);
/// assert_eq!(values(x.max(column) - x.min(column)), [3., 1.]);
/// assert_eq!(values(x.argmax(column)), [1., 0.]);
/// assert_eq!(values(x.argmin(column)), [0., 1.]);
/// assert_eq!(values(x.cumulative_sum(column)), [1., 5., 3., 5.]);
/// assert_eq!(values(x.dot(g.constant(&[10f32, 1.], column))), [14., 32.]);
/// assert_eq!(values(x.contract(x, column)), [17., 13.]);
///
/// let logits = g.constant(&[1f32, 3.], column);
/// assert_eq!(values(logits.softmax(column)), [0.119, 0.881]);
/// assert_eq!(values(logits.log_softmax(column)), [-2.127, -0.127]);
/// assert_eq!(values(logits.cross_entropy(g.scalar(1i64), column)), [0.127]);
/// assert_eq!(values(logits.layer_norm(column, 1e-5)), [-1., 1.]);
/// assert_eq!(values(logits.rms_norm(column, 1e-5)), [0.447, 1.342]);
///
/// // With equal scores, each query takes the mean of the values that it sees.
/// let (time, head_dim) = (g.axis("time", 3), g.axis("head_dim", 1));
/// let (q, k) = (g.zeros::<f32>([time, head_dim]), g.zeros::<f32>([time, head_dim]));
/// let v = g.constant(&array![[2f32], [4.], [9.]], [time, head_dim]);
/// assert_eq!(values(q.attention(k, v, time, head_dim)), [5., 5., 5.]);
/// assert_eq!(values(q.causal_attention(k, v, time, head_dim)), [2., 3., 5.]);
/// let positions = g.constant(&[1i64, 1, 0], time);
/// assert_eq!(values(q.attention_at(positions, k, v, time, head_dim)), [3., 3., 2.]);
/// ```
impl<'g> Tensor<'g> {
    /// The sum along `axes`.
    #[track_caller]
    pub fn sum(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("sum", |op| op.reduce(Reduction::Sum, self, &axes.into_vec()))
    }

    /// The greatest element along `axes`; for bools, whether any is true. Ties share the gradient.
    #[track_caller]
    pub fn max(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("max", |op| op.reduce(Reduction::Max, self, &axes.into_vec()))
    }

    /// The least element along `axes`; for bools, whether all are true. Ties share the gradient.
    #[track_caller]
    pub fn min(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("min", |op| op.reduce(Reduction::Min, self, &axes.into_vec()))
    }

    /// The mean of floats along `axes`.
    #[track_caller]
    pub fn mean(self, axes: impl Axes<'g>) -> Self {
        self.graph.build("mean", |op| {
            op.float(self)?;
            let axes = axes.into_vec();
            let own = axes.iter().map(|&axis| Ok(self.axes()[op.find(self, axis)?]));
            let own = own.collect::<Result<Vec<_>, _>>()?;
            let all = op.graph.define_axis("count", Length::Product(op.axis_ids(&own)?));
            let wide = op.cast(self, self.dtype().widened())?;
            let count = op.cast(op.length(all)?, wide.dtype())?;
            op.downcast(
                op.binary(Binary::Div, op.reduce(Reduction::Sum, wide, &axes)?, count)?,
                self.dtype(),
            )
        })
    }

    /// The sum of the elements up to and including each one along `axis`.
    #[track_caller]
    pub fn cumulative_sum(self, axis: Axis<'g>) -> Self {
        self.graph.build("cumulative_sum", |op| {
            let sum = CumulativeSum { axis: op.find(self, axis)?, reverse: false };
            op.op(sum, &[self], self.dtype(), &self.axes())
        })
    }

    /// The position, as an i64, of the first greatest element along `axis`, or of the first NaN.
    #[track_caller]
    pub fn argmax(self, axis: Axis<'g>) -> Self {
        self.graph.compose("argmax", || self.first_position_of(self.max(axis), axis))
    }

    /// The position, as an i64, of the first least element along `axis`, or of the first NaN.
    #[track_caller]
    pub fn argmin(self, axis: Axis<'g>) -> Self {
        self.graph.compose("argmin", || self.first_position_of(self.min(axis), axis))
    }

    /// Made of reductions, so that it can be split along `axis` too.
    fn first_position_of(self, extreme: Self, axis: Axis<'g>) -> Self {
        let (g, axis) = (self.graph, axis.as_in(self));
        (self.eq(extreme) | self.ne(self)).select(g.iota(axis), g.length(axis)).min(axis)
    }

    /// Multiplies and sums along all the axes that both have, which must be at least one. The result
    /// has this tensor's other axes, then `other`'s.
    #[track_caller]
    pub fn dot(self, other: Self) -> Self {
        let shared: Vec<_> =
            self.axes().into_iter().filter(|axis| axis.is_in(&other.axes())).collect();
        if shared.is_empty() {
            let problem =
                format!("{self} and {other} share no axis; `*` gives their outer product");
            return self.graph.refuse("dot", problem);
        }
        self.graph.build("dot", |op| op.contract(self, other, &shared))
    }

    /// Multiplies and sums along `axes`. Other axes that both have stay, as in a batched matmul.
    #[track_caller]
    pub fn contract(self, other: Self, axes: impl Axes<'g>) -> Self {
        self.graph.build("contract", |op| op.contract(self, other, &axes.into_vec()))
    }

    /// `exp`, scaled to sum to one along `axis`.
    #[track_caller]
    pub fn softmax(self, axis: Axis<'g>) -> Self {
        self.graph.build("softmax", |op| {
            op.op(Softmax { axis: op.find(self, axis)? }, &[self], self.dtype(), &self.axes())
        })
    }

    /// `(x - mean) / sqrt(variance + epsilon)` along `axis`. Apply a gain and a bias with `*` and
    /// `+`.
    #[track_caller]
    pub fn layer_norm(self, axis: Axis<'g>, epsilon: f64) -> Self {
        self.graph.build("layer_norm", |op| {
            let norm = LayerNorm { axis: op.find(self, axis)?, epsilon: Real(epsilon) };
            op.op(norm, &[self], self.dtype(), &self.axes())
        })
    }

    /// `x / sqrt(mean(x²) + epsilon)` along `axis`. Apply a gain with `*`.
    #[track_caller]
    pub fn rms_norm(self, axis: Axis<'g>, epsilon: f64) -> Self {
        self.graph.compose("rms_norm", || {
            self.widely(|x| x * (1.0 / ((x * x).mean(axis) + epsilon).sqrt()))
        })
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    #[track_caller]
    pub fn log_softmax(self, axis: Axis<'g>) -> Self {
        self.graph.compose("log_softmax", || {
            self.widely(|x| {
                let shifted = x - x.max(axis).detach();
                shifted - shifted.exp().sum(axis).log()
            })
        })
    }

    /// `-log softmax(self)[label]` along `classes`, for integer `labels` that have the other axes.
    /// A label out of range fails the call.
    #[track_caller]
    pub fn cross_entropy(self, labels: Self, classes: Axis<'g>) -> Self {
        self.graph.build("cross_entropy", |op| {
            op.match_axes(&[self, labels])?;
            let (axis, axes) = (op.find(self, classes)?, without(&self.axes(), &[classes]));
            let logits = op.cast(self, self.dtype().widened())?;
            op.op(
                CrossEntropy { axis },
                &[logits, op.expand(labels, &axes)?],
                logits.dtype(),
                &axes,
            )
        })
    }

    /// Scaled dot-product attention of these queries over `keys` and `values`.
    ///
    /// Each of the three has an axis named like `along`, and the queries' may have another length.
    /// Queries and keys meet along `head_dim`. The queries' other axes, such as batch and head, are
    /// independent; keys and values may lack some. The values have one more axis, often `head_dim`
    /// itself, which takes the place of `head_dim` in the result.
    #[track_caller]
    pub fn attention(self, keys: Self, values: Self, along: Axis<'g>, head_dim: Axis<'g>) -> Self {
        self.masked_attention([keys, values], [along, head_dim], Band::default(), None, 0.0)
    }

    /// [`attention`](Self::attention) in which query `i` sees only keys `0..=i`.
    #[track_caller]
    pub fn causal_attention(
        self,
        keys: Self,
        values: Self,
        along: Axis<'g>,
        head_dim: Axis<'g>,
    ) -> Self {
        self.masked_attention([keys, values], [along, head_dim], Band::CAUSAL, None, 0.0)
    }

    /// Attention on the keys in the `band` that are `visible`, with a `dropout` below one in either mode.
    #[doc(hidden)]
    #[track_caller]
    pub fn masked_attention(
        self,
        [keys, values]: [Self; 2],
        [along, head_dim]: [Axis<'g>; 2],
        band: Band,
        visible: Option<Self>,
        dropout: f64,
    ) -> Self {
        let sight = Sight::Masked { band, visible, dropout };
        self.graph
            .build("attention", |op| op.attention([self, keys, values], along, head_dim, sight))
    }

    /// [`attention`](Self::attention) in which each query sees the keys up to and including its
    /// i64 position. Later keys take no time. A position out of range fails the call.
    #[track_caller]
    pub fn attention_at(
        self,
        positions: Self,
        keys: Self,
        values: Self,
        along: Axis<'g>,
        head_dim: Axis<'g>,
    ) -> Self {
        let sight = Sight::UpTo(positions);
        self.graph
            .build("attention", |op| op.attention([self, keys, values], along, head_dim, sight))
    }
}
