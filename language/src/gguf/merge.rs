//! Byte-pair encoding: neighbouring pieces of a text are joined, the best pair first.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// The pieces of `text` once no more can be joined. It starts from single characters. `rank` is given
/// the text of a pair and where its second piece starts; the lowest wins, and then the earliest.
pub fn merge(text: &str, mut rank: impl FnMut(&str, usize) -> Option<i64>) -> Vec<Range<usize>> {
    // A piece that has joined its neighbour is left empty.
    let mut pieces = Vec::from_iter(text.char_indices().map(|(at, c)| at..at + c.len_utf8()));
    let count = pieces.len();
    let (mut before, mut after) =
        (Vec::from_iter((0..count).map(|at| at.checked_sub(1))), Vec::from_iter(1..=count));
    let mut pair = |pieces: &[Range<usize>], left: usize, right: usize| {
        let (first, second) = (&pieces[left], pieces.get(right)?);
        Some(Reverse((rank(&text[first.start..second.end], first.len())?, left, right, second.end)))
    };
    let mut pairs = BinaryHeap::from_iter((0..count).filter_map(|at| pair(&pieces, at, at + 1)));
    while let Some(Reverse((_, left, right, end))) = pairs.pop() {
        if pieces[left].is_empty() || pieces[right].is_empty() || pieces[right].end != end {
            continue;
        }
        (pieces[left].end, pieces[right], after[left]) = (end, 0..0, after[right]);
        before.get_mut(after[left]).into_iter().for_each(|own| *own = Some(left));
        pairs.extend(before[left].and_then(|before| pair(&pieces, before, left)));
        pairs.extend(pair(&pieces, left, after[left]));
    }
    pieces.retain(|piece| !piece.is_empty());
    pieces
}
