//! Finds the description that an additive attention mask spells out: a band of positions, and a bias
//! for each key. The mask of all queries and keys is then never computed.

use std::ops::Range;

use super::indexed::{Index, Indexed};
use crate::op::Band;
use crate::{
    Binary, Compare, DType, Element, Elementwise, Kind, Matchable, Op, Unary, Val, for_each_index,
};

/// The most work that goes into the value of one part of a mask.
const WORK: u64 = 1 << 21;
/// How deep in a mask its parts are looked for.
const MAX_DEPTH: usize = 8;
/// Added to a score, this much or less leaves it no weight beside one that is not masked.
const MASKED: f64 = -1e4;
/// This much leaves nothing of the score at all.
pub const SWALLOWS: f64 = -1e30;

/// A mask `[.., query, key]`.
pub struct Description<'e> {
    pub band: Band,
    /// It has the mask's rank, and does not vary with the query.
    pub bias: Option<Val<'e>>,
    /// Whether a query that sees no key has one finite score for all keys, inside its band and out.
    /// Otherwise its band holds for it too.
    pub is_soft: bool,
}

/// What is known of an additive mask so far.
struct Parts<'e> {
    /// For each query, the keys that its position lets it see.
    ranges: Vec<Range<usize>>,
    /// The greatest number that stands for the other keys.
    floor: f64,
    bias: Option<Val<'e>>,
    /// The one number besides zero that the whole mask holds, if there is only one.
    low: Option<f64>,
}

struct Reader {
    scores: Vec<Index>,
    query: Index,
    key: Index,
}

/// `None` if the mask varies with the query in any other way.
pub fn describe(mask: Val<'_>) -> Option<Description<'_>> {
    let mask = Indexed::new(mask);
    let &[query, key] = mask.indices.last_chunk()?;
    let reader = Reader { scores: mask.indices.clone(), query, key };
    let Parts { ranges, floor, bias, low } = reader.additive(&mask, 0)?;
    let (last, keys) = (ranges.len() - 1, key.dim.len);
    let band = Band {
        before: (ranges[last].start > 0).then(|| last as i64 - ranges[last].start as i64),
        after: (ranges[0].end < keys).then(|| ranges[0].end as i64 - 1),
    };
    let fits = |(query, range): (usize, &Range<usize>)| {
        !range.is_empty() && band.keys(query, keys) == *range
    };
    // Only a bias can leave a query without keys.
    let is_soft = !band.is_full() && bias.is_some() && floor > f64::NEG_INFINITY;
    let is_known = !is_soft || low.is_some_and(|low| low <= SWALLOWS);
    (ranges.iter().enumerate().all(fits) && is_known).then_some(Description { band, bias, is_soft })
}

/// The function that computes `x`, and its operands.
fn function<'e>(x: &Indexed<'e>) -> Option<(Elementwise, Vec<Indexed<'e>>)> {
    let source = x.source();
    let Op::Elementwise(function) = source.value.with_node(|node| node.op.clone()) else {
        return None;
    };
    let operands = source.value.operands().into_iter();
    Some((function, operands.map(|value| Indexed { value, ..source.clone() }).collect()))
}

fn is_choice(x: &Indexed<'_>) -> bool {
    function(x).is_some_and(|(function, _)| function == Elementwise::Select)
}

fn varies(x: &Indexed<'_>, index: Index) -> bool {
    index.dim.len > 1 && x.source().has(index)
}

/// The value of each element of `x` with its position along `indices`, if all are known.
fn for_each_known<const N: usize>(
    x: &Indexed<'_>,
    indices: [Index; N],
    mut visit: impl FnMut([usize; N], f64),
) -> Option<()> {
    let source = x.source();
    let known = source.value.known_base(WORK).filter(|known| known.elements() as u64 <= WORK)?;
    let (axes, mut values) = (indices.map(|index| source.axis_of(index)), known.scalars());
    for_each_index(known.shape(), |at| {
        visit(
            axes.map(|axis| axis.map_or(0, |axis| at[axis])),
            values.next().map_or(f64::NAN, f64::from_scalar),
        );
    });
    Some(())
}

/// The one value of `x` at each position along `index`.
fn table(x: &Indexed<'_>, index: Index) -> Option<Vec<f64>> {
    let (mut table, mut is_one) =
        (vec![None; if varies(x, index) { index.dim.len } else { 1 }], true);
    for_each_known(x, [index], |[at], value| is_one &= *table[at].get_or_insert(value) == value)?;
    table.iter().cycle().take(index.dim.len).map(|value| value.filter(|_| is_one)).collect()
}

fn intersect(ranges: &mut [Range<usize>], others: &[Range<usize>]) {
    for (range, other) in ranges.iter_mut().zip(others) {
        *range = range.start.max(other.start)..range.end.min(other.end);
    }
}

/// For each query, the keys for which the sum of their terms compares so with zero.
fn holds(compare: Compare, [queries, mut keys]: [Vec<f64>; 2]) -> Option<Vec<Range<usize>>> {
    let (falls, len) = (!keys.is_sorted(), keys.len());
    if falls {
        keys.reverse();
    }
    let range = |query: &f64| {
        let below = keys.partition_point(|key| key + query < 0.0);
        let up_to = keys.partition_point(|key| key + query <= 0.0);
        let (start, end) = match compare {
            Compare::Lt => (0, below),
            Compare::Le => (0, up_to),
            _ => (below, up_to),
        };
        if falls { len - end..len - start } else { start..end }
    };
    keys.is_sorted().then(|| queries.iter().map(range).collect())
}

impl Reader {
    fn all_keys(&self) -> Vec<Range<usize>> {
        vec![0..self.key.dim.len; self.query.dim.len]
    }

    fn zeros<'e>(&self) -> Parts<'e> {
        Parts { ranges: self.all_keys(), floor: f64::NEG_INFINITY, bias: None, low: None }
    }

    fn additive<'e>(&self, x: &Indexed<'e>, depth: usize) -> Option<Parts<'e>> {
        if !varies(x, self.query) {
            let is_zero = table(x, self.key).is_some_and(|all| all.iter().all(|&term| term == 0.0));
            let bias = if is_zero { None } else { Some(x.source().view(&self.scores)?) };
            let low =
                function(x).and_then(|(function, operands)| match (function, &operands[..]) {
                    (Elementwise::Select, [_, a, b]) => a.number().zip(b.number()),
                    _ => None,
                });
            let low = low.filter(|(a, b)| a.max(*b) == 0.0).map(|(a, b)| a.min(b));
            return Some(Parts { bias, low, ..self.zeros() });
        }
        let by_parts = (depth < MAX_DEPTH).then(|| self.combined(x, depth + 1)).flatten();
        by_parts.or_else(|| {
            let mut floor = f64::NEG_INFINITY;
            let ranges = self.known_ranges(x, |term| {
                floor = if term == 0.0 { floor } else { floor.max(term) };
                (term == 0.0 || term <= MASKED).then_some(term == 0.0)
            })?;
            Some(Parts { ranges, floor, ..self.zeros() })
        })
    }

    /// The parts of `x` from those of its operands.
    fn combined<'e>(&self, x: &Indexed<'e>, depth: usize) -> Option<Parts<'e>> {
        let low = |x: &Indexed<'e>| x.number().filter(|low| *low <= MASKED);
        let (function, operands) = function(x)?;
        match (function, &operands[..]) {
            (Elementwise::Select, [condition, yes, no]) => {
                let choice = low(no).map(|low| (true, yes, low));
                let (shows, rest, low) = choice.or_else(|| low(yes).map(|low| (false, no, low)))?;
                self.hidden(self.additive(rest, depth)?, (condition, shows), low, x.value)
            }
            (Elementwise::Binary(Binary::Mul), [a, b]) => {
                let (flag, low) =
                    low(b).map(|low| (a, low)).or_else(|| low(a).map(|low| (b, low)))?;
                low.is_finite().then(|| self.hidden(self.zeros(), (flag, false), low, x.value))?
            }
            (Elementwise::Binary(Binary::Add), [a, b]) => {
                let (mut a, b) = (self.additive(a, depth)?, self.additive(b, depth)?);
                intersect(&mut a.ranges, &b.ranges);
                let bias = a.bias.into_iter().chain(b.bias).reduce(|a, b| a + b);
                Some(Parts { ranges: a.ranges, floor: a.floor.max(b.floor), bias, low: None })
            }
            _ => None,
        }
    }

    /// `rest` where a condition has some value, and `low` elsewhere.
    fn hidden<'e>(
        &self,
        rest: Parts<'e>,
        condition: (&Indexed<'e>, bool),
        low: f64,
        like: Val<'e>,
    ) -> Option<Parts<'e>> {
        let is_first = rest.bias.is_none() && rest.ranges == self.all_keys();
        let (mut ranges, mut paddings) = (rest.ranges, Vec::new());
        self.visible(condition, &mut ranges, &mut paddings, 0)?;
        let hide = |bias: Option<Val<'e>>, visible: Val<'e>| {
            Some(visible.select(bias.unwrap_or(like.widened().like(0)), low))
        };
        let bias = paddings.into_iter().fold(rest.bias, hide);
        Some(Parts {
            ranges,
            floor: rest.floor.max(low),
            bias,
            low: (is_first || rest.low == Some(low)).then_some(low),
        })
    }

    /// Takes the condition that `x`, of ones and zeros, is `value` apart. What depends on positions
    /// narrows the `ranges`, and the rest goes to the `paddings`.
    fn visible<'e>(
        &self,
        (x, value): (&Indexed<'e>, bool),
        ranges: &mut [Range<usize>],
        paddings: &mut Vec<Val<'e>>,
        depth: usize,
    ) -> Option<()> {
        let is_bool = |x: &Indexed<'_>| x.value.dtype() == DType::Bool;
        if is_bool(x) && !varies(x, self.query) {
            if table(x, self.key).is_none_or(|all| all.contains(&f64::from(!value))) {
                let flags = x.source().view(&self.scores)?;
                paddings.push(if value { flags } else { !flags });
            }
            return Some(());
        } else if x.number() == Some(f64::from(value)) {
            return Some(());
        }
        let (function, operands) = function(x).filter(|_| depth < MAX_DEPTH).unzip();
        let mut part = |x, value| self.visible((x, value), ranges, paddings, depth + 1);
        let own = match (function, operands.as_deref().unwrap_or_default(), value) {
            (Some(Elementwise::Unary(Unary::Not)), [a], _) => return part(a, !value),
            (Some(Elementwise::Cast), [a], _) => return part(a, value),
            (Some(Elementwise::Binary(Binary::Sub)), [one, a], _) if one.number() == Some(1.0) => {
                return part(a, !value);
            }
            (Some(Elementwise::Binary(Binary::Min)), [a, b], true)
            | (Some(Elementwise::Binary(Binary::Max)), [a, b], false) => {
                return part(a, value).and_then(|()| part(b, value));
            }
            // A triangle of ones.
            (Some(Elementwise::Select), [c, a, b], _) if b.number() == Some(f64::from(!value)) => {
                return part(c, true).and_then(|()| part(a, value));
            }
            (Some(Elementwise::Select), [c, a, b], _) if a.number() == Some(f64::from(!value)) => {
                return part(c, false).and_then(|()| part(b, value));
            }
            (Some(Elementwise::Compare(compare @ (Compare::Eq | Compare::Ne))), [a, b], _)
                if is_choice(a) && [Some(0.0), Some(1.0)].contains(&b.number()) =>
            {
                return part(a, (b.number() == Some(1.0)) == (value == (compare == Compare::Eq)));
            }
            (Some(Elementwise::Compare(compare)), [a, b], _) => match (compare, value) {
                (Compare::Lt, false) => self.compared(Compare::Le, [b, a]),
                (Compare::Le, false) => self.compared(Compare::Lt, [b, a]),
                (Compare::Ne, false) => self.compared(Compare::Eq, [a, b]),
                (Compare::Ne, true) | (Compare::Eq, false) => None,
                _ => self.compared(compare, [a, b]),
            },
            _ => None,
        };
        let flag = |number: f64| [0.0, 1.0].contains(&number).then_some(number == f64::from(value));
        intersect(ranges, &own.or_else(|| self.known_ranges(x, flag))?);
        Some(())
    }

    /// For each query, the keys for which a comparison of positions holds.
    fn compared(&self, compare: Compare, [a, b]: [&Indexed<'_>; 2]) -> Option<Vec<Range<usize>>> {
        let Some((Elementwise::Unary(Unary::Abs), inner)) =
            function(a).filter(|_| compare != Compare::Eq)
        else {
            return holds(compare, self.sum([(1.0, a), (-1.0, b)], 0)?);
        };
        let [ranges, others] =
            [1.0, -1.0].map(|sign| holds(compare, self.sum([(sign, &inner[0]), (-1.0, b)], 0)?));
        let mut ranges = ranges?;
        intersect(&mut ranges, &others?);
        Some(ranges)
    }

    /// Integers as the sum of a known term for each query and one for each key.
    fn terms(&self, x: &Indexed<'_>, depth: usize) -> Option<[Vec<f64>; 2]> {
        let zeros = |index: Index| vec![0.0; index.dim.len];
        // Sums of such numbers are exact, and do not wrap.
        let small = |index| table(x, index).filter(|all| all.iter().all(|term| term.abs() < 1e7));
        if x.value.dtype().kind() != Kind::Int || x.value.dtype().is_low_precision() {
            return None;
        } else if !varies(x, self.key) {
            return Some([small(self.query)?, zeros(self.key)]);
        } else if !varies(x, self.query) {
            return Some([zeros(self.query), small(self.key)?]);
        }
        match function(x).filter(|_| depth < MAX_DEPTH / 2 && x.value.dtype() != DType::U64)? {
            (Elementwise::Binary(Binary::Add), all) => {
                self.sum([(1.0, &all[0]), (1.0, &all[1])], depth + 1)
            }
            (Elementwise::Binary(Binary::Sub), all) => {
                self.sum([(1.0, &all[0]), (-1.0, &all[1])], depth + 1)
            }
            _ => None,
        }
    }

    /// The [terms](Self::terms) of the sum of two, each with a sign.
    fn sum(
        &self,
        [(own, a), (other, b)]: [(f64, &Indexed<'_>); 2],
        depth: usize,
    ) -> Option<[Vec<f64>; 2]> {
        let (mut a, b) = (self.terms(a, depth)?, self.terms(b, depth)?);
        a.iter_mut().flatten().zip(b.iter().flatten()).for_each(|(a, b)| *a = own * *a + other * b);
        Some(a)
    }

    /// For each query the keys that `shows` says it sees, if all of `x` is known and they are a range.
    fn known_ranges(
        &self,
        x: &Indexed<'_>,
        mut shows: impl FnMut(f64) -> Option<bool>,
    ) -> Option<Vec<Range<usize>>> {
        let (mut ranges, mut counts) =
            (vec![Range { start: usize::MAX, end: 0 }; self.query.dim.len], [0, 0]);
        let mut is_clear = varies(x, self.query) && varies(x, self.key);
        for_each_known(x, [self.query, self.key], |[query, key], value| {
            let (shown, range) = (shows(value), &mut ranges[query]);
            (is_clear, counts[1]) = (is_clear && shown.is_some(), counts[1] + 1);
            if shown == Some(true) {
                (*range, counts[0]) = (range.start.min(key)..range.end.max(key + 1), counts[0] + 1);
            }
        })?;
        // With a gap, or with a batch that disagrees, fewer are shown than the ranges hold.
        let repeats = counts[1] / (self.query.dim.len * self.key.dim.len);
        (is_clear && counts[0] == repeats * ranges.iter().map(Range::len).sum::<usize>())
            .then_some(ranges)
    }
}
