//! One device's part of attention on a split sequence, or of its gradient.
//!
//! In each round of a [`Ring`] it computes one tile of the scores. The operands of the next round
//! and the results of the last are on their way meanwhile. Results of the forward pass merge by their
//! log-sum-exp, and gradients add up.

use std::ops::Range;

use hetr_graph::op::{Attention, AttentionAt, AttentionGrad, PagedAttention, within};
use hetr_graph::{DType, Node, Op, Type, Val};

use super::group::{Group, stored};
use crate::sequence::{Ring, Tile, Turn, attention_of};

const QUERIES: usize = 0;
const KEYS: usize = 1;

/// The `wanted` results of `node` from its own `operands`. The first group splits both queries and
/// keys, and the second the keys alone.
pub fn attend<'e>(
    node: &Node,
    operands: &[Val<'e>],
    wanted: &[usize],
    [group, apart]: [Group<'_, 'e>; 2],
) -> Vec<Val<'e>> {
    if let Op::PagedAttention(op) = node.op {
        let (op, ty) = (
            PagedAttention { start: op.start + apart.region(1, apart.own())[1].start, ..op },
            operands[0].ty(),
        );
        let own = [4, 3].map(|rank| {
            let op = PagedAttention { log_sum_exp: rank == 3, ..op };
            apart.emitter.push(op, operands, Type { dims: ty.dims[..rank].into(), ..ty })
        });
        return merged_among(&apart, &own, wanted);
    }
    let ((forward, bias), axis) =
        (attention_of(node).expect("it is attention"), operands[0].rank() - 2);
    let owned = |place| [0, 1].map(|operand| group.region(operand, place)[axis].clone());
    let ring = Ring::new(forward.visible(), (0..group.size()).map(owned).collect());
    let is_gradient = matches!(node.op, Op::AttentionGrad(_));
    let results = if is_gradient { wanted } else { &[0, 1] };
    let owned = owned(group.own());
    let work =
        Work { node, forward, bias, axis, operands, results, is_gradient, owned, ring, group };

    let (mut next, mut arriving, mut totals) = (work.fetch(0), Vec::new(), Vec::new());
    totals.resize(results.len(), None);
    for round in 0..work.ring.size() {
        let fetched = std::mem::replace(&mut next, work.fetch(round + 1));
        let computed = work.compute(round, fetched);
        let [kept, sent] = work.hand_back(round, computed);
        for partials in [std::mem::replace(&mut arriving, sent), kept] {
            work.merge(&mut totals, partials);
        }
    }
    work.merge(&mut totals, arriving);
    let total = |(&result, total): (&usize, Option<Val<'e>>)| {
        let len = work.owned[work.side_of(result)].len();
        total
            .unwrap_or_else(|| work.group.emitter.full(&work.ty(result, len), work.nothing(result)))
    };
    let totals = Vec::from_iter(results.iter().zip(totals).map(total));
    if is_gradient { totals } else { merged_among(&apart, &totals, wanted) }
}

/// The `wanted` results on the keys of all of a group, from the two on its own. All merge in one
/// order, and so get the same bits.
fn merged_among<'e>(apart: &Group<'_, 'e>, totals: &[Val<'e>], wanted: &[usize]) -> Vec<Val<'e>> {
    let [outs, sums] = [0, 1].map(|result| {
        let places = || (0..apart.size()).map(|place| (place, totals[result]));
        apart.exchange(
            places().collect(),
            places().map(|(place, x)| (place, x.ty())).collect(),
            None,
        )
    });
    let all =
        outs.into_iter().zip(sums).map(<[_; 2]>::from).reduce(merged).expect("it has a place");
    wanted.iter().map(|&result| all[result]).collect()
}

/// Attention on the keys of both, each as a result and its log-sum-exp.
fn merged<'e>([a, a_sum]: [Val<'e>; 2], [b, b_sum]: [Val<'e>; 2]) -> [Val<'e>; 2] {
    let sees = |sum: Val<'e>| sum.ne(f64::NEG_INFINITY);
    let most = a_sum.max(b_sum);
    let shift = most.masked(sees(most));
    let [a_power, b_power] = [a_sum, b_sum].map(|sum| (sum - shift).exp());
    let total = a_power + b_power;
    let spread = |x: Val<'e>| x.spread(&[a.rank() - 1], a);
    let term =
        |x: Val<'e>, power: Val<'e>, sum| (x * spread(power / total)).masked(spread(sees(sum)));
    [term(a, a_power, a_sum) + term(b, b_power, b_sum), shift + total.log()].map(stored)
}

/// For each of the results, what a tile adds to which of this device's rows, if anything.
type Partials<'e> = Vec<Option<(Range<usize>, Val<'e>)>>;

struct Work<'a, 'e> {
    node: &'a Node,
    forward: Attention,
    /// Which operand it is. It has all keys, and varies with the query only if no rows travel.
    bias: Option<usize>,
    /// That of the queries, and of the keys.
    axis: usize,
    operands: &'a [Val<'e>],
    results: &'a [usize],
    is_gradient: bool,
    owned: Tile,
    ring: Ring,
    group: Group<'a, 'e>,
}

impl<'e> Work<'_, 'e> {
    /// Whether an operand has a row for each query or for each key.
    fn side(operand: usize) -> usize {
        if matches!(operand, 1 | 2) { KEYS } else { QUERIES }
    }

    fn side_of(&self, result: usize) -> usize {
        if self.is_gradient { Self::side(result) } else { QUERIES }
    }

    /// The type of `len` rows of a result.
    fn ty(&self, result: usize, len: usize) -> Type {
        let mut ty = self.operands[if self.is_gradient { result } else { 2 }].ty();
        ty.dims.truncate(self.axis + if !self.is_gradient && result == 1 { 1 } else { 2 });
        ty.with_len(self.axis, len).with_dtype(self.node.ty.dtype)
    }

    /// A result of no scores.
    fn nothing(&self, result: usize) -> f64 {
        if !self.is_gradient && result == 1 { f64::NEG_INFINITY } else { 0.0 }
    }

    /// This device's partner in a round and the device whose partner it is, each with the rows on
    /// one `side` that the exchange with it is about, if any.
    fn links(&self, round: usize, side: usize) -> [Option<(usize, Range<usize>)>; 2] {
        let (own, size) = (self.group.own(), self.ring.size());
        let rows = |place: usize| {
            let is_lent = |turn: &Turn| turn.has_own_keys == (side == QUERIES);
            let turn = self.ring.turn(place, round % size).filter(|_| (1..size).contains(&round));
            turn.filter(is_lent).map(|turn| turn.tile[side].clone())
        };
        let next = (own + round) % size;
        [
            rows(own).map(|rows| (self.ring.partner(own, round), rows)),
            rows(next).map(|rows| (next, rows)),
        ]
    }

    fn own_rows(&self, operand: usize, rows: &Range<usize>) -> Val<'e> {
        self.operands[operand].slice(self.axis, within(rows, &self.owned[Self::side(operand)]))
    }

    /// The operands that the partner sends for a round.
    fn fetch(&self, round: usize) -> Vec<Option<Val<'e>>> {
        let fetch = |(operand, x): (usize, &Val<'e>)| {
            let [from, to] = Some(self.links(round, Self::side(operand)))
                .filter(|_| Some(operand) != self.bias)?;
            let send = to.map(|(place, rows)| (place, self.own_rows(operand, &rows)));
            let receive = from.map(|(place, rows)| (place, x.ty().with_len(self.axis, rows.len())));
            self.group.exchange(Vec::from_iter(send), Vec::from_iter(receive), None).pop()
        };
        self.operands.iter().enumerate().map(fetch).collect()
    }

    /// The results of a round's tile, with their rows.
    fn compute(&self, round: usize, fetched: Vec<Option<Val<'e>>>) -> Partials<'e> {
        let Some(Turn { tile: ref tile @ [ref queries, ref keys], has_own_keys }) =
            self.ring.turn(self.group.own(), round)
        else {
            return vec![None; self.results.len()];
        };
        let operand = |(at, fetched): (usize, Option<Val<'e>>)| match fetched {
            Some(fetched) => fetched,
            None if Some(at) == self.bias => {
                let rows = if has_own_keys {
                    self.operands[at].slice(self.axis, 0..1)
                } else {
                    self.own_rows(at, queries)
                };
                let rows = rows.slice(self.axis + 1, keys.clone());
                rows.expand(&rows.ty().with_len(self.axis, queries.len()).dims)
            }
            None => self.own_rows(at, &tile[Self::side(at)]),
        };
        let mut operands = Vec::from_iter(fetched.into_iter().enumerate().map(operand));
        // The last operand then counts from the first key: the last to be seen, or the first draw.
        let last = operands.last_mut().expect("it has operands");
        match self.node.op {
            Op::AttentionAt(_) => *last = last.cast(DType::I64) - keys.start,
            _ if self.forward.dropout.0 != 0.0 => *last = *last + keys.start,
            _ => {}
        }

        let forward = self.forward.with_band(self.forward.visible().of_block(queries, keys));
        let has_all_keys = self.group.assignment.operands[1].cuts[self.axis].is_whole();
        let compute = |&result: &usize| {
            let op: Op = match self.node.op {
                Op::AttentionGrad(_) => {
                    AttentionGrad { forward, operand: result, is_block: !has_all_keys }.into()
                }
                Op::AttentionAt(op) => AttentionAt { log_sum_exp: result == 1, ..op }.into(),
                _ => Attention { log_sum_exp: result == 1, ..forward }.into(),
            };
            let rows = tile[self.side_of(result)].clone();
            Some((
                rows.clone(),
                self.group.emitter.push(op, &operands, self.ty(result, rows.len())),
            ))
        };
        self.results.iter().map(compute).collect()
    }

    /// Sends the partner what a round has `computed` for it. Returns the rest, and what comes back.
    fn hand_back(&self, round: usize, mut computed: Partials<'e>) -> [Partials<'e>; 2] {
        let exchange = |(&result, own): (&usize, &mut Option<(Range<usize>, Val<'e>)>)| {
            let [to, from] = self.links(round, self.side_of(result));
            let send = to.and_then(|(place, _)| Some((place, own.take()?.1)));
            let receive = from.as_ref().map(|(place, rows)| (*place, self.ty(result, rows.len())));
            let received =
                self.group.exchange(Vec::from_iter(send), Vec::from_iter(receive), None).pop();
            from.map(|(_, rows)| rows).zip(received)
        };
        let received = self.results.iter().zip(&mut computed).map(exchange).collect();
        [computed, received]
    }

    fn merge(&self, totals: &mut [Option<Val<'e>>], partials: Partials<'e>) {
        let padded = |(&result, partial): (&usize, Option<(Range<usize>, Val<'e>)>)| {
            let ((rows, x), owned) = (partial?, &self.owned[self.side_of(result)]);
            Some(x.pad(
                self.axis,
                [rows.start - owned.start, owned.end - rows.end],
                self.nothing(result),
            ))
        };
        let partials = Vec::from_iter(self.results.iter().zip(partials).map(padded));
        if let (false, &[Some(a), Some(a_sum)], &[Some(b), Some(b_sum)]) =
            (self.is_gradient, &*totals, &partials[..])
        {
            return totals.copy_from_slice(&merged([a, a_sum], [b, b_sum]).map(Some));
        }
        for (total, partial) in totals.iter_mut().zip(partials) {
            *total = total.iter().copied().chain(partial).reduce(|sum, term| stored(sum + term));
        }
    }
}
