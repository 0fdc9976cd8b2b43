//! Ranges of bytes, each with its rank.

use std::ops::Range;

pub type Spans = Vec<(usize, Range<usize>)>;

/// Lays these lengths end to end.
pub fn end_to_end(lengths: impl Iterator<Item = (usize, usize)>) -> Spans {
    let place = |end: &mut usize, (rank, len)| {
        *end += len;
        Some((rank, *end - len..*end))
    };
    lengths.scan(0, place).collect()
}

/// `count` units of `unit` bytes, evenly, with the first ranks taking one more.
pub fn divide(count: usize, unit: usize, ranks: &[usize]) -> Spans {
    let len = |at: usize| (count / ranks.len() + usize::from(at < count % ranks.len())) * unit;
    end_to_end(ranks.iter().enumerate().map(|(at, &rank)| (rank, len(at))))
}

/// The span of `rank`, which is empty if it has none.
pub fn span_of(spans: &[(usize, Range<usize>)], rank: usize) -> Range<usize> {
    spans.iter().find(|(owner, _)| *owner == rank).map_or(0..0, |(_, span)| span.clone())
}
