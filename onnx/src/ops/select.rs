//! Ops whose results have as many elements as the data says. Only that count decides a shape: the
//! elements stay on their devices, and a plan serves all data with the same count.

use hetr_graph::op::Rounds;
use hetr_graph::{Combine, DType, Element, Reduction, Round, Val};

use super::{Operator, Values, many, one};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] =
    &[one("Compress", compress), one("NonZero", non_zero), many("Unique", unique)];

/// The most work that goes into finding the positions at compile time.
const CONSTANT_WORK: u64 = 1 << 20;

/// Where the vector `mask` is true. The op goes on to read the `others` too.
pub fn positions_of<'a>(mask: Val<'a>, others: &[Val<'a>]) -> Result<Val<'a>> {
    let emitter = mask.emitter;
    if let Some(known) = mask.known_within(CONSTANT_WORK) {
        let all = known.scalars().enumerate().filter(|(_, own)| bool::from_scalar(*own));
        return Ok(emitter.vector(DType::I64, &Vec::from_iter(all.map(|(at, _)| at))));
    }
    let count = mask.cast(DType::I64).sum(&[0]).known_beside(&[&[mask], others].concat())?;
    Ok(match count.scalars().map(i64::from_scalar).sum::<i64>() as usize {
        0 => emitter.vector(DType::I64, &[0; 0]),
        count => mask.cast(DType::I32).top_k(0, count, true)[1],
    })
}

fn compress<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let (x, is_kept) = (c.input(0)?, c.ranked(1, 1..=1)?.cast(DType::Bool));
    let x = if c.ints("axis").is_some() { x } else { x.merge(0..x.rank()) };
    let axis = c.axis(0, x.rank())?;
    Ok(x.take(axis, positions_of(is_kept.slice(0, 0..is_kept.len(0).min(x.len(axis))), &[])?))
}

fn non_zero<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let (found, shape) = (positions_of(x.cast(DType::Bool).flat(), &[])?, x.shape());
    let table = |value: &dyn Fn(usize) -> usize| {
        c.emitter.table(DType::I64, &[shape.len(), 1], |at| value(at[0]).max(1))
    };
    Ok(match shape.len() {
        1 => found.unsqueeze(0),
        _ => (found / table(&|axis| shape[axis + 1..].iter().product()))
            .remainder(table(&|axis| shape[axis])),
    })
}

fn unique<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let (x, emitter) = (c.input(0)?, c.emitter);
    let x = if c.ints("axis").is_some() { x } else { x.merge(0..x.rank()) };
    let axis = c.axis(0, x.rank())?;
    let (count, rows) = (x.len(axis), x.move_axis(axis, 0).merge(1..x.rank()).detach());
    let places = emitter.iota(rows.dims()[0]);
    if count == 0 {
        return Ok(vec![x, places, places, places]);
    }
    ensure!(rows.len(1) > 0, "its slices are empty");
    let rows =
        rows.cast(if rows.dtype() == DType::Bool { DType::I32 } else { rows.dtype().widened() });
    let sorted = |keys: Val<'a>| keys.top_k(0, keys.len(0), false)[1];

    // A stable sort by each column, from the last to the first.
    let by_column = |order: &[Val<'a>], column: &[Val<'a>]| {
        Ok(Round {
            state: vec![order[0].take(0, sorted(column[0].take(0, order[0])))],
            outputs: Vec::new(),
        })
    };
    let order = emitter
        .repeat(Rounds::along(rows.dims()[1], true), &[places], &[rows.move_axis(1, 0)], by_column)?
        .state[0];
    let rows = rows.take(0, order);
    let differs = rows
        .slice(0, 1..count)
        .ne(rows.slice(0, 0..count - 1))
        .reduce_keepdims(Reduction::Max, &[1]);
    let is_first = differs.squeeze(&[1]).pad(0, [1, 0], 1);
    let starts = positions_of(is_first, &[order])?;

    let (firsts, sizes) =
        (order.take(0, starts), starts.slice(0, 1..starts.len(0)).pad(0, [0, 1], count) - starts);
    let groups = is_first.cast(DType::I64).cumulative_sum(0, false) - 1;
    let inverse = places.scatter(order, groups, Combine::Replace, false);
    let [firsts, inverse, sizes] = match c.flag("sorted", true) {
        true => [firsts, inverse, sizes],
        false => [
            firsts.take(0, sorted(firsts)),
            sorted(sorted(firsts)).take(0, inverse),
            sizes.take(0, sorted(firsts)),
        ],
    };
    Ok(vec![x.take(axis, firsts), firsts, inverse, sizes])
}
