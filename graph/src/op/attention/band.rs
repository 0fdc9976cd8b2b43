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

    /// Those of some `queries` that see any of some `keys`, and those keys that any of them sees.
    /// `None` if there are none.
    pub fn trimmed(self, queries: &Range<usize>, keys: &Range<usize>) -> Option<[Range<usize>; 2]> {
        let near = |own: &Range<usize>, other: &Range<usize>, [back, on]: [Option<i64>; 2]| {
            let moved = |index: usize, by: i64| index.saturating_add_signed(by as isize);
            let start = back.map_or(0, |by| moved(other.start, -by));
            start.max(own.start)..on.map_or(own.end, |by| moved(other.end, by).min(own.end))
        };
        let queries = near(queries, keys, [self.after, self.before]);
        let keys = near(keys, &queries, [self.before, self.after]);
        (!queries.is_empty() && !keys.is_empty()).then_some([queries, keys])
    }

    /// The band of some `queries` on some `keys`, each counted from the first. It has no limit that
    /// hides nothing there.
    pub fn of_block(self, queries: &Range<usize>, keys: &Range<usize>) -> Self {
        let lead = queries.start as i64 - keys.start as i64;
        let bites = |len: usize| move |reach: &i64| *reach < len as i64 - 1;
        Self {
            before: self.before.map(|before| before - lead).filter(bites(queries.len())),
            after: self.after.map(|after| after + lead).filter(bites(keys.len())),
        }
    }

    /// How many scores of so many `queries` and `keys` it leaves.
    pub fn scores(self, queries: usize, keys: usize) -> u64 {
        let (queries, keys) = (queries as i128, keys as i128);
        // The sum of all numbers below `end`, each held within `0..=keys`.
        let ramp = |end: i128| {
            let rising = end.clamp(0, keys);
            rising * (rising - 1) / 2 + (end - keys).max(0) * keys
        };
        let ends = |offset: i64| ramp(queries + i128::from(offset)) - ramp(offset.into());
        let seen = self.after.map_or(queries * keys, |after| ends(after + 1))
            - self.before.map_or(0, |before| ends(-before));
        seen.clamp(0, u64::MAX.into()) as u64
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_and_counts_agree_with_each_score() {
        let reaches = || [None, Some(-2), Some(0), Some(1), Some(4), Some(9)].into_iter();
        let ranges = || (0..7).flat_map(|start| (start + 1..8).map(move |end| start..end));
        let bands = reaches().flat_map(|before| reaches().map(move |after| Band { before, after }));
        for (band, queries) in bands.flat_map(|band| ranges().map(move |own| (band, own))) {
            for keys in ranges() {
                let sees = |&(query, key): &(usize, usize)| {
                    let ahead = key as i64 - query as i64;
                    band.before.is_none_or(|by| -ahead <= by)
                        && band.after.is_none_or(|by| ahead <= by)
                };
                let pairs =
                    queries.clone().flat_map(|query| keys.clone().map(move |key| (query, key)));
                let seen = Vec::from_iter(pairs.filter(sees));
                let count = |[queries, keys]: [Range<usize>; 2]| {
                    band.of_block(&queries, &keys).scores(queries.len(), keys.len())
                };
                assert_eq!(count([queries.clone(), keys.clone()]), seen.len() as u64);
                let trimmed = band.trimmed(&queries, &keys);
                assert_eq!(trimmed.clone().map_or(0, count), seen.len() as u64);
                if let (Some(first), Some(last)) = (seen.first(), seen.last()) {
                    assert_eq!(trimmed, Some([first.0..last.0 + 1, first.1..last.1 + 1]));
                }
            }
        }
    }
}
