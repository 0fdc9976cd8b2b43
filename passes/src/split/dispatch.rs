//! One device's part of a mixture whose tokens and experts are split along the same mesh axes, or of
//! its gradient.
//!
//! One all-to-all takes tokens to their experts, and another brings the results back. Each message
//! has a row for every token of its owner, so none is ever dropped. The rows of tokens that chose no
//! expert of the other device are zero, and do not travel.

use std::ops::Range;

use hetr_graph::op::{Experts, ExpertsGrad};
use hetr_graph::program::Sparse;
use hetr_graph::{Op, Reduction, Val};

use super::group::Group;

const CHOICES: usize = 1;
const SHARES: usize = 2;

/// The `wanted` results of `op` from its own `operands`.
pub fn dispatch<'e>(
    op: &Op,
    operands: &[Val<'e>],
    wanted: &[usize],
    group: &Group<'_, 'e>,
) -> Vec<Val<'e>> {
    let (emitter, last, places) = (group.emitter, operands[0].rank() - 1, 0..group.size());
    let tokens = |place| group.region(0, place)[..last].iter().map(Range::len).product::<usize>();
    let rows = |x: Val<'e>| x.reshape_to(&[emitter.dim(tokens(group.own())), x.dims()[last]]);
    let (Op::Experts(own) | Op::ExpertsGrad(ExpertsGrad { forward: own, .. })) = op else {
        unreachable!("{op} has no experts")
    };
    // A micro-batch may have only some of the experts, so the weights need not start with the first.
    let choices = rows(operands[CHOICES]) - (own.start - group.region(3, group.own())[0].start);
    let goes_to = |place| {
        let experts = group.region(3, place).swap_remove(0);
        (choices.ge(experts.start) & choices.lt(experts.end)).reduce(Reduction::Max, &[1])
    };
    let goes_to = Vec::from_iter(places.clone().map(goes_to));
    // Only the rows as wide as `x` are worth a flag each.
    let is_wide = |operand: usize| !matches!(operand, CHOICES | SHARES);
    let sparse =
        |operand: usize| sparse(operands[0], choices.len(1), group).filter(|_| is_wide(operand));

    let gather = |(at, &x): (usize, &Val<'e>)| {
        if Experts::is_weight(at) {
            return x;
        }
        let x = rows(x);
        let message = |place: usize| match sparse(at) {
            Some(_) if place != group.own() => (place, x.masked(goes_to[place].spread(&[1], x))),
            _ => (place, x),
        };
        let receives = places.clone().map(|place| (place, x.ty().with_len(0, tokens(place))));
        emitter.concat(
            &group.exchange(places.clone().map(message).collect(), receives.collect(), sparse(at)),
            0,
        )
    };
    let all = Vec::from_iter(operands.iter().enumerate().map(gather));

    let compute = |&result: &usize| {
        let (op, like) = match *op {
            Op::ExpertsGrad(op) => {
                let operand = ExpertsGrad::OPERANDS[result];
                (ExpertsGrad { operand, ..op }.into(), operand)
            }
            _ => (op.clone(), 0),
        };
        (like, emitter.push(op, &all, all[like].ty()))
    };
    let combine = |(like, y): (usize, Val<'e>)| {
        if Experts::is_weight(like) {
            return y;
        }
        let sends = places.clone().scan(0, |end, place| {
            *end += tokens(place);
            Some((place, y.slice(0, *end - tokens(place)..*end)))
        });
        let receives = places.clone().map(|place| (place, y.ty().with_len(0, tokens(group.own()))));
        let terms = group.exchange(sends.collect(), receives.collect(), sparse(like));
        terms
            .into_iter()
            .reduce(|sum, term| sum + term)
            .expect("it has a place")
            .reshape_to(&operands[like].dims())
    };
    Vec::from_iter(wanted.iter().map(compute)).into_iter().map(combine).collect()
}

/// For rows like those of `x`, whose tokens each make so many `choices`, taken to be at random.
fn sparse(x: Val<'_>, choices: usize, group: &Group<'_, '_>) -> Option<Sparse> {
    let experts = group.assignment.operands[3].cuts[0].extent() as f64;
    let there = (0..group.size()).map(|place| group.region(3, place)[0].len()).sum::<usize>()
        as f64
        / group.size() as f64;
    let misses = |earlier: usize| (1.0 - there / (experts - earlier as f64).max(1.0)).max(0.0);
    let per_mille = (1000.0 * (1.0 - (0..choices).map(misses).product::<f64>())).round() as usize;
    let row_bytes = x.len(x.rank() - 1) * x.dtype().size();
    let are_cpus = (0..group.size()).all(|place| !group.device(place).is_accelerator());
    (are_cpus && row_bytes > 0).then_some(Sparse { row_bytes, per_mille })
}
