//! Branches, loops and sequences, all of which are unrolled at compile time.

use std::collections::HashSet;

use hetr_graph::{DType, MAX_NODES, Val};

use super::shape::cut;
use super::{Operator, Values, many, one};
use crate::call::{self, Call};
use crate::program::Body;
use crate::sequence::{self, is_sequence};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("If", branch).known(&[0]),
    many("Loop", repeat).known(&[0, 1]),
    many("Scan", scan),
    one("SequenceEmpty", |c| sequence::new(c.emitter, &[])),
    one("SequenceConstruct", |c| sequence::new(c.emitter, &c.all()?)),
    one("SequenceLength", |c| Ok(c.emitter.scalar(DType::I64, items(c)?.len()))),
    one("SequenceAt", |c| Ok(items(c)?[position(c, 1, items(c)?.len())?])).known(&[1]),
    one("SequenceInsert", insert).known(&[2]),
    one("SequenceErase", erase).known(&[1]),
    one("SplitToSequence", split).known(&[1]),
    one("ConcatFromSequence", join),
    // An optional that holds a tensor is that tensor.
    one("OptionalHasElement", |c| {
        Ok(c.emitter.scalar(DType::Bool, i32::from(c.optional(0).is_some())))
    }),
    one("OptionalGetElement", |c| c.input(0)),
];

/// The most rounds of a loop that only its condition can end, so that one without end is soon refused.
const MAX_OPEN_ROUNDS: usize = 1 << 12;

fn branch<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    c.run(c.body(if c.known_scalar(0)? { "then_branch" } else { "else_branch" })?, &[])
}

/// For each output of a loop, its values in all the rounds, along a new axis.
fn stacked<'a>(
    c: &Call<'a>,
    rounds: &[Values<'a>],
    axes: &[i64],
    reversed: &[i64],
) -> Result<Values<'a>> {
    let first =
        rounds.first().ok_or("it has no rounds, so the types of its outputs are not known")?;
    let stack = |(output, value): (usize, &Val<'a>)| {
        let mut parts: Vec<_> = rounds.iter().map(|round| round[output]).collect();
        ensure!(!parts.iter().any(is_sequence), "it stacks sequences");
        if reversed.get(output) == Some(&1) {
            parts.reverse();
        }
        Ok(c.emitter
            .stack(&parts, call::axis(axes.get(output).map_or(0, |axis| *axis), value.rank() + 1)?))
    };
    first.iter().enumerate().map(stack).collect()
}

/// Whether a loop's condition depends on its counter or on what it carries.
fn condition_varies(body: &Body) -> bool {
    let changing = body.inputs.iter().enumerate().filter(|(position, _)| *position != 1);
    let mut changing: HashSet<_> = changing.map(|(_, name)| name).collect();
    for node in &body.nodes {
        if node.reads().any(|name| changing.contains(name)) {
            changing.extend(&node.outputs);
        }
    }
    changing.contains(&body.outputs[0])
}

fn repeat<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let most = c.optional(0).map_or(Ok(i64::MAX), |_| c.known_scalar(0))?;
    let mut goes_on = c.optional(1).map_or(Ok(true), |_| c.known_scalar(1))?;
    let mut state =
        (2..c.operands.len()).map(|position| c.input(position)).collect::<Result<Vec<_>>>()?;
    let (body, mut rounds) = (c.body("body")?, Vec::new());
    ensure!(body.outputs.len() > state.len(), "its body has too few outputs");
    let can_stop = c.optional(1).is_some() && condition_varies(body);
    let is_open = most > (MAX_NODES / (body.nodes.len() + 1)) as i64;
    while goes_on && (rounds.len() as i64) < most {
        if is_open && !can_stop && !rounds.is_empty() {
            ensure!(most < i64::MAX, "it has no end: nothing in it changes its condition");
            return Err(format!("its {most} rounds unroll to more than {MAX_NODES} ops"));
        }
        ensure!(
            !is_open || rounds.len() < MAX_OPEN_ROUNDS,
            "it has no end within {MAX_OPEN_ROUNDS} rounds, the most for a loop that its condition ends"
        );
        let counters =
            [c.emitter.scalar(DType::I64, rounds.len()), c.emitter.scalar(DType::Bool, 1)];
        let mut values = c.run(body, &[&counters[..], &state].concat())?;
        rounds.push(values.split_off(1 + state.len()));
        state = values.split_off(1);
        if c.optional(1).is_some() {
            goes_on = sequence::known(values[0])?.scalars().all(hetr_graph::Element::from_scalar);
        }
    }
    if body.outputs.len() > 1 + state.len() {
        state.extend(stacked(c, &rounds, &[], &[])?);
    }
    Ok(state)
}

fn scan<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    ensure!(c.opset() > 8, "opset 8's form, with a batch axis, is not supported");
    let (mut state, count, body) = (c.all()?, c.count("num_scan_inputs")?, c.body("body")?);
    let list = |name| c.ints(name).unwrap_or_default();
    let carried = state.len().checked_sub(count).ok_or("it has too few inputs")?;
    ensure!(body.outputs.len() >= carried, "its body has too few outputs");
    let mut scanned = Vec::new();
    for (number, x) in state.split_off(carried).into_iter().enumerate() {
        let axis =
            call::axis(list("scan_input_axes").get(number).map_or(0, |axis| *axis), x.rank())?;
        scanned.push((x, axis, list("scan_input_directions").get(number) == Some(&1)));
    }
    let (len, mut rounds) = (scanned[0].0.len(scanned[0].1), Vec::new());
    ensure!(scanned.iter().all(|(x, axis, _)| x.len(*axis) == len), "its inputs differ in length");
    for round in 0..len {
        let at = |is_reversed| if is_reversed { len - 1 - round } else { round };
        state.extend(scanned.iter().map(|&(x, axis, is_reversed)| x.at(axis, at(is_reversed))));
        state = c.run(body, &state)?;
        rounds.push(state.split_off(carried));
    }
    if body.outputs.len() > carried {
        state.extend(stacked(
            c,
            &rounds,
            list("scan_output_axes"),
            list("scan_output_directions"),
        )?);
    }
    Ok(state)
}

fn items<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    ensure!(is_sequence(&c.input(0)?), "its input is not a sequence");
    Ok(c.input(0)?.operands())
}

/// A place among `count`. The default is the last.
fn position(c: &Call<'_>, input: usize, count: usize) -> Result<usize> {
    call::axis(c.optional(input).map_or(Ok(-1), |_| c.known_scalar(input))?, count)
        .map_err(|_| format!("its position is not among {count}"))
}

fn insert<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let mut items = items(c)?;
    let from_end = c.optional(2).is_some() && c.known_scalar::<i64>(2)? < 0;
    items.insert(position(c, 2, items.len() + usize::from(!from_end))?, c.input(1)?);
    sequence::new(c.emitter, &items)
}

fn erase<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let mut items = items(c)?;
    items.remove(position(c, 1, items.len())?);
    sequence::new(c.emitter, &items)
}

fn split<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let x = c.input(0)?;
    let axis = c.axis(0, x.rank())?;
    let size = match c.optional(1) {
        Some(sizes) if sizes.rank() > 0 => {
            return sequence::new(c.emitter, &cut(x, axis, &c.known_as(1)?)?);
        }
        Some(_) => call::length(c.known_scalar(1)?)?.max(1),
        None => 1,
    };
    c.emitter.count_unrolled(x.len(axis) / size)?;
    let part = |start: usize| match c.optional(1).is_some() || c.flag("keepdims", true) {
        true => x.slice(axis, start..x.len(axis).min(start + size)),
        false => x.at(axis, start),
    };
    sequence::new(c.emitter, &(0..x.len(axis)).step_by(size).map(part).collect::<Vec<_>>())
}

fn join<'a>(c: &Call<'a>) -> Result<Val<'a>> {
    let items = items(c)?;
    let rank = items.first().ok_or("its sequence is empty")?.rank();
    Ok(match c.flag("new_axis", false) {
        true => c.emitter.stack(&items, c.axis(0, rank + 1)?),
        false => c.emitter.concat(&items, c.axis(0, rank)?),
    })
}
