//! Which keys a query sees by its position alone.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::op::pick;
use crate::{Compare, MAX_ELEMENTS, Op, Type, Val};

/// Query `i` sees no key before `i - before`, and none after `i + after`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Band {
    pub before: Option<i64>,
    pub after: Option<i64>,
}

impl Band {
    /// The band of a query that sees no later key.
    pub const CAUSAL: Self = Self { before: None, after: Some(0) };

    /// Whether it hides nothing.
    pub fn is_full(self) -> bool {
        self == Self::default()
    }

    pub(super) fn is_valid(self) -> bool {
        self.before
            .iter()
            .chain(&self.after)
            .all(|reach| reach.unsigned_abs() <= MAX_ELEMENTS as u64)
    }

    /// What is in both.
    pub fn and(self, other: Self) -> Self {
        let least = |a: Option<i64>, b: Option<i64>| a.into_iter().chain(b).min();
        Self { before: least(self.before, other.before), after: least(self.after, other.after) }
    }

    /// Those that `query` sees of so many `keys`. Neither end falls as the query rises.
    #[inline]
    pub fn keys(self, query: usize, keys: usize) -> Range<usize> {
        let key = |offset: i64| query.saturating_add_signed(offset as isize).min(keys);
        let start = self.before.map_or(0, |before| key(-before));
        start..self.after.map_or(keys, |after| key(after + 1)).max(start)
    }

    /// `scores` of `[.., query, key]`, with minus infinity outside the band.
    pub(super) fn hide(self, scores: Val<'_>) -> Val<'_> {
        if self.is_full() {
            return scores;
        }
        let [query, key] = [2, 1].map(|back| scores.positions(scores.rank() - back));
        let limits = [
            self.before.map(|before| (query - before, key)),
            self.after.map(|after| (key, query + after)),
        ];
        limits.into_iter().flatten().fold(scores, |scores, (low, high)| {
            low.compare(Compare::Le, high).select(scores, scores.fill(f64::NEG_INFINITY))
        })
    }

    /// A bias of the type `scores` that does the same, with any other bias. It is computed once for
    /// all batch axes that the other repeats along.
    pub(super) fn as_bias<'e>(
        self,
        like: Val<'e>,
        bias: Option<Val<'e>>,
        scores: &Type,
    ) -> Val<'e> {
        let bias = bias.unwrap_or_else(|| like.emitter.full(scores, 0));
        let repeated = bias.with_node(|node| match &node.op {
            Op::Broadcast(view) => Some((like.emitter.val(node.inputs[0]), view.axes.clone())),
            _ => None,
        });
        let Some((base, axes)) = repeated else { return self.hide(bias) };
        let is_kept = |axis: &usize| axes.contains(axis) || axis + 2 >= scores.rank();
        let kept: Vec<_> = (0..scores.rank()).filter(is_kept).collect();
        let within: Vec<_> =
            axes.iter().map(|axis| kept.partition_point(|other| other < axis)).collect();
        self.hide(base.broadcast(&within, &pick(&scores.dims, &kept)))
            .broadcast(&kept, &scores.dims)
    }
}

impl fmt::Display for Band {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.before.iter().try_for_each(|before| write!(f, " {before} before"))?;
        self.after.iter().try_for_each(|after| write!(f, " {after} after"))
    }
}
