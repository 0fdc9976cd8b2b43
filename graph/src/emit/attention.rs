//! Attention with an additive mask, which is kept as a description where it has one.

use super::Val;
use crate::op::{Attention, Band, Real};
use crate::simplify::mask::{Description, SWALLOWS, describe};
use crate::{DType, Dim, Reduction};

/// Whether each of the `queries` has a key in its band that is `visible`: `[.., query, 1]`.
fn sees_any<'e>(visible: Val<'e>, band: Band, queries: Dim) -> Val<'e> {
    let (emitter, key) = (visible.emitter, visible.rank() - 1);
    let visible = visible.slice(key - 1, 0..1).squeeze(&[key - 1]);
    let counts = visible.cast(DType::I32).cumulative_sum(key - 1, false).pad(key - 1, [1, 0], 0);
    let [before, through] = [0, 1].map(|end| {
        let keys = |at: &[usize]| band.keys(at[0], visible.len(key - 1));
        let ends =
            emitter.table(DType::I64, &[queries.len], |at| [keys(at).start, keys(at).end][end]);
        counts.take(key - 1, ends)
    });
    through.gt(before).unsqueeze(key)
}

impl Val<'_> {
    /// Attention of these queries `[.., query, head_dim]` on `k[.., key, head_dim]` and
    /// `v[.., key, value]` as one op, if the shapes allow it. A query that sees no key gets
    /// `if_all_masked`, which is zero or NaN. A `dropout` is a rate below one, and the key of its draws.
    pub fn fused_attention(
        self,
        [k, v]: [Self; 2],
        mask: Option<Self>,
        scale: f64,
        causal: bool,
        if_all_masked: f64,
        dropout: Option<(f64, Self)>,
    ) -> Option<Self> {
        let (q, batch) = (self, self.rank().checked_sub(2)?);
        let fits = |x: Self| {
            x.rank() == q.rank() && x.shape()[..batch] == q.shape()[..batch] && x.elements() > 0
        };
        if ![q, k, v].into_iter().all(fits) || !scale.is_finite() {
            return None;
        }
        let (mut operands, mut unseeing) = (vec![k, v], None);
        let mut band = if causal { Band::CAUSAL } else { Band::default() };
        if let Some(mask) = mask {
            let scores = [&q.dims()[..=batch], &[k.dims()[batch]]].concat();
            let grows = |(own, dim): (&usize, &Dim)| ![1, dim.len].contains(own);
            if mask.rank() > scores.len()
                || mask.shape().iter().rev().zip(scores.iter().rev()).any(grows)
            {
                return None;
            }
            let mask = mask.expand(&scores);
            // A soft band would reach beyond a causal mask that is given apart.
            let described = describe(mask).filter(|described| !(causal && described.is_soft));
            let Description { band: own, bias, is_soft } = described.unwrap_or(Description {
                band: Band::default(),
                bias: Some(mask),
                is_soft: false,
            });
            band = band.and(own);
            if let Some(bias) = bias {
                let mut bias = bias.cast(q.dtype().widened()).expand(&scores);
                let sees = |lowest: f64| sees_any(!bias.le(lowest), band, scores[batch]);
                if is_soft {
                    unseeing = Some((sees(SWALLOWS), v.mean(&[batch])));
                } else if if_all_masked != 0.0 && !own.is_full() {
                    unseeing = Some((sees(f64::NEG_INFINITY), q.like(if_all_masked)));
                } else if if_all_masked != 0.0 {
                    // In the bias, it reaches the result without a pass over that.
                    let most = bias.reduce_keepdims(Reduction::Max, &[batch + 1]);
                    bias = most.ne(f64::NEG_INFINITY).select(bias, if_all_masked);
                }
                operands.push(bias.expand(&scores));
            }
        }
        let mut dims = q.dims();
        dims[batch + 1] = v.dims()[batch + 1];
        let mut op = Attention::within(scale, band);
        if let Some((rate, key)) = dropout {
            let keys = key.expand(&dims[..=batch]);
            operands.extend([keys, keys.flat_positions() * k.len(batch)]);
            op.dropout = Real(rate);
        }
        let y = q.apply(op, &operands, q.ty_with(&dims));
        Some(unseeing.map_or(y, |(sees, otherwise)| sees.select(y, otherwise)))
    }
}
