//! Attention with an additive mask, which may turn out to be causal or to hide nothing.

use super::Val;
use crate::op::{Attention, Real};
use crate::{Dim, Element, Reduction, for_each_index};

/// The most work that goes into finding out whether a mask is causal.
const MASK_WORK: u64 = 1 << 21;
/// Added to a score, this much or less leaves it no weight beside one that is not masked.
const MASKED: f64 = -1e4;

/// What an additive mask `[.., query, key]` amounts to.
#[derive(PartialEq)]
enum Mask {
    Nothing,
    Causal,
    Other,
}

fn classify(mask: Val<'_>) -> Mask {
    let (axes, rank) = (mask.base().1, mask.rank());
    let known = mask.known_base(MASK_WORK);
    let Some(known) = known.filter(|known| known.elements() as u64 <= MASK_WORK) else {
        return Mask::Other;
    };
    let mut elements = known.scalars().map(f64::from_scalar);
    if known.scalars().all(|element| f64::from_scalar(element) == 0.0) {
        return Mask::Nothing;
    }
    let [Some(query), Some(key)] =
        [2, 1].map(|back| axes.iter().position(|&axis| axis + back == rank))
    else {
        return Mask::Other;
    };
    let mut is_causal = true;
    for_each_index(known.shape(), |at| {
        is_causal &= elements
            .next()
            .is_some_and(|bias| if at[key] <= at[query] { bias == 0.0 } else { bias <= MASKED });
    });
    if is_causal { Mask::Causal } else { Mask::Other }
}

impl Val<'_> {
    /// Attention of these queries `[.., query, head_dim]` on `k[.., key, head_dim]` and
    /// `v[.., key, value]` as one op, if the shapes allow it. A query that sees no key gets
    /// `if_all_masked`. A `dropout` is a rate below one, and the key of its draws.
    pub fn fused_attention(
        self,
        [k, v]: [Self; 2],
        mask: Option<Self>,
        scale: f64,
        mut causal: bool,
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
        let (mut operands, mut sees) = (vec![k, v], None);
        if let Some(mask) = mask {
            let scores = [&q.dims()[..=batch], &[k.dims()[batch]]].concat();
            let grows = |(own, dim): (&usize, &Dim)| ![1, dim.len].contains(own);
            if mask.rank() > scores.len()
                || mask.shape().iter().rev().zip(scores.iter().rev()).any(grows)
            {
                return None;
            }
            match classify(mask.expand(&scores)) {
                Mask::Nothing => {}
                Mask::Causal => causal = true,
                Mask::Other => {
                    let bias = mask.cast(q.dtype().widened());
                    let most = bias
                        .rank()
                        .checked_sub(1)
                        .map_or(bias, |key| bias.reduce_keepdims(Reduction::Max, &[key]));
                    sees = (if_all_masked != 0.0).then(|| most.ne(f64::NEG_INFINITY));
                    operands.push(bias.expand(&scores));
                }
            }
        }
        let mut dims = q.dims();
        dims[batch + 1] = v.dims()[batch + 1];
        let mut op = Attention::new(scale, causal);
        if let Some((rate, key)) = dropout {
            let keys = key.expand(&dims[..=batch]);
            operands.extend([keys, keys.flat_positions() * k.len(batch)]);
            op.dropout = Real(rate);
        }
        let y = q.apply(op, &operands, q.ty_with(&dims));
        Some(sees.map_or(y, |sees| sees.select(y, if_all_masked)))
    }
}
