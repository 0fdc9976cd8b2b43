//! Branches and loops.
//!
//! A branch is chosen at compile time, unless it differs between the rounds of a loop. A loop becomes
//! the graph's own, and is unrolled only if its shapes change from round to round.

use hetr_graph::op::Rounds;
use hetr_graph::{DType, Element, Emitter, MAX_NODES, Round, Trace, Val};

use super::{Operator, Values, many};
use crate::call::{self, Call};
use crate::program::Body;
use crate::sequence::{self, is_sequence};
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("If", branch).known(&[0]),
    many("Loop", |c| repeat(c, true)).known(&[0, 1]),
    many("Scan", scan),
];

/// The most rounds of a loop that only its condition can end, so that one without end is soon refused.
const MAX_OPEN_ROUNDS: usize = 1 << 20;
/// The same if it has to be unrolled.
const MAX_UNROLLED_OPEN_ROUNDS: usize = 1 << 12;
const MAX_ROUNDS: usize = 1 << 31;

fn branch<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    let condition = c.input(0)?;
    if !condition.is_of_round() {
        return c.run(c.body(if c.known_scalar(0)? { "then_branch" } else { "else_branch" })?, &[]);
    }
    // Both branches run. The other one gets harmless numbers and indices, since a NaN in it would
    // reach the gradients.
    let condition = condition.reshape(&[]);
    let run = |name, is_taken: Val<'a>| {
        let guarded = |x: Val<'a>| match x.is_float() && !is_sequence(&x) && x.is_of_round() {
            true => is_taken.select(x, 1),
            false => x,
        };
        let trace = Trace::new(c.emitter);
        let values = c.with_captures(guarded).run(c.body(name)?, &[])?;
        trace
            .take_checks()
            .into_iter()
            .for_each(|(indices, axis)| _ = indices.masked(is_taken).checked_on(axis));
        Result::Ok(values)
    };
    let (if_true, if_false) = (run("then_branch", condition)?, run("else_branch", !condition)?);
    let choose = |(a, b): (Val<'a>, Val<'a>)| {
        ensure!(
            a.shape() == b.shape() && !is_sequence(&a) && !is_sequence(&b),
            "its branches differ"
        );
        Ok(condition.select(a, b))
    };
    if_true.into_iter().zip(if_false).map(choose).collect()
}

/// A loop of the file.
struct Looping<'a, F> {
    emitter: &'a Emitter,
    most: usize,
    /// Whether the state starts with a bool that says whether to go on, and the number of the round.
    is_conditional: bool,
    sliced: Values<'a>,
    /// From the state and the slices to the next state and the outputs.
    step: F,
}

impl<'a, F: Fn(&[Val<'a>], &[Val<'a>]) -> Result<Round<'a>>> Looping<'a, F> {
    /// The last state and the stacked outputs. The first round may widen the state, as from a scalar,
    /// so the graph's own loop is tried again after it.
    fn run(&self, mut state: Values<'a>) -> Result<Round<'a>> {
        let mut parts: Vec<Values<'a>> = Vec::new();
        for round in 0.. {
            let goes_on = !self.is_conditional || is_true(state[0])?;
            let left = if goes_on { self.most - round } else { 0 };
            if round < 2
                && (left > 0 || round == 0)
                && let Some(rest) = self.rest(&state, round, left)?
            {
                state = rest.state;
                parts.push(rest.outputs);
                break;
            } else if left == 0 {
                break;
            }
            ensure!(
                round < MAX_UNROLLED_OPEN_ROUNDS || !self.is_conditional || self.most <= MAX_NODES,
                "it has no end within {MAX_UNROLLED_OPEN_ROUNDS} rounds, the most if its shapes change"
            );
            let next =
                (self.step)(&state, &Vec::from_iter(self.sliced.iter().map(|x| x.at(0, round))))?;
            state = next.state;
            parts.push(next.outputs.into_iter().map(|x| x.unsqueeze(0)).collect());
        }
        let joined =
            |at: usize| self.emitter.concat(&Vec::from_iter(parts.iter().map(|part| part[at])), 0);
        Ok(Round { state, outputs: (0..parts.first().map_or(0, Vec::len)).map(joined).collect() })
    }

    /// At most `left` rounds from the `first` on as one op, if their shapes are the same.
    fn rest(&self, state: &[Val<'a>], first: usize, mut left: usize) -> Result<Option<Round<'a>>> {
        if state.iter().any(is_sequence) {
            return Ok(None);
        }
        let step = |state: &[Val<'a>], slices: &[Val<'a>]| {
            let next = (self.step)(state, slices)?;
            ensure!(!next.state.iter().any(is_sequence), "it carries a sequence");
            Ok(next)
        };
        if self.is_conditional && left > 0 {
            let Some(count) = self.emitter.attempt(|| self.count(state, first, left, step))? else {
                return Ok(None);
            };
            left = count?;
        }
        ensure!(
            self.most < i64::MAX as usize || left <= MAX_ROUNDS,
            "it has no end: nothing in it changes its condition"
        );
        ensure!(left <= MAX_ROUNDS, "it has {left} rounds, and a loop may have {MAX_ROUNDS}");
        let sliced = Vec::from_iter(self.sliced.iter().map(|x| x.slice(0, first..self.most)));
        let axis = sliced.first().map_or(self.emitter.dim(left), |x| x.dims()[0]);
        self.emitter
            .attempt(|| self.emitter.repeat(Rounds::along(axis, false), state, &sliced, step))
    }

    /// How many more rounds run. If the data decides that, what the condition needs runs first to count
    /// them. The inner error is one that unrolling would not mend.
    fn count(
        &self,
        state: &[Val<'a>],
        first: usize,
        left: usize,
        step: impl Fn(&[Val<'a>], &[Val<'a>]) -> Result<Round<'a>>,
    ) -> Result<Result<usize>> {
        let mut trace = Trace::new(self.emitter);
        let next = trace.round(state, &[], step)?;
        trace.take_checks();
        if !trace.varies(next.state[0]) {
            return Ok(Ok(if is_true(next.state[0])? { left } else { 1 }));
        } else if self.emitter.is_probe() && next.outputs.is_empty() {
            return Ok(Ok(1));
        }
        let most = if left > MAX_ROUNDS { MAX_OPEN_ROUNDS + 1 } else { left };
        let end =
            trace.count(most, &next.state).known()?.scalars().map(i64::from_scalar).sum::<i64>();
        Ok(Some(end as usize - first)
            .filter(|&count| count < most || most == left)
            .ok_or(format!("it has no end within {MAX_OPEN_ROUNDS} rounds, the most for a loop that only its condition ends")))
    }
}

/// A loop of at least one round and at most `most`. `step` also says whether to go on.
pub fn repeat_while<'a>(
    emitter: &'a Emitter,
    most: usize,
    first: &[Val<'a>],
    step: impl Fn(&[Val<'a>]) -> Result<(Val<'a>, Round<'a>)>,
) -> Result<Round<'a>> {
    let step = |state: &[Val<'a>], _: &[Val<'a>]| {
        let (goes_on, next) = step(&state[2..])?;
        Ok(Round { state: [&[goes_on, state[1] + 1], &next.state[..]].concat(), ..next })
    };
    let first = [&[emitter.scalar(DType::Bool, 1), emitter.scalar(DType::I64, 0)], first].concat();
    let mut last =
        Looping { emitter, most, is_conditional: true, sliced: Vec::new(), step }.run(first)?;
    Ok(Round { state: last.state.split_off(2), ..last })
}

fn is_true(condition: Val<'_>) -> Result<bool> {
    Ok(sequence::known(condition)?.scalars().all(Element::from_scalar))
}

/// Whether all that `body` does with the sequence that it carries as this `part` is to append one item.
fn only_appends(body: &Body, part: usize) -> bool {
    let uses = |name: &String| {
        body.nodes
            .iter()
            .flat_map(|node| node.reads())
            .chain(&body.outputs)
            .filter(|own| *own == name)
            .count()
    };
    let (before, after) = (&body.inputs[2 + part], &body.outputs[1 + part]);
    let appends = body.nodes.iter().any(|node| {
        let has_position = node.inputs.iter().skip(2).any(|name| !name.is_empty());
        node.operator.name == "SequenceInsert"
            && (node.inputs.first(), node.outputs.first(), has_position)
                == (Some(before), Some(after), false)
    });
    appends && uses(before) == 1 && uses(after) == 1
}

/// A list that only grows, as PyTorch writes them, is one more stacked output if it `may_stack`.
fn repeat<'a>(c: &Call<'a>, may_stack: bool) -> Result<Values<'a>> {
    let (body, e) = (c.body("body")?, c.emitter);
    let most = c.optional(0).map_or(Ok(i64::MAX), |_| c.known_scalar(0))?.max(0) as usize;
    let first = (2..c.operands.len()).map(|at| c.input(at)).collect::<Result<Vec<_>>>()?;
    ensure!(body.outputs.len() > first.len(), "its body has too few outputs");
    ensure!(
        body.inputs.len() == 2 + first.len(),
        "its body takes {} inputs, not {}",
        body.inputs.len(),
        2 + first.len()
    );
    let (lists, carried): (Vec<_>, Vec<_>) = (0..first.len())
        .partition(|&part| may_stack && is_sequence(&first[part]) && only_appends(body, part));

    let step = |state: &[Val<'a>], _: &[Val<'a>]| {
        let mut inputs = vec![sequence::new(e, &[])?; first.len()];
        carried.iter().zip(&state[2..]).for_each(|(&part, &value)| inputs[part] = value);
        let values = c.run(body, &[&[state[1], e.scalar(DType::Bool, 1)], &inputs[..]].concat())?;
        let goes_on = if c.optional(1).is_some() { values[0] } else { state[0] };
        ensure!(!is_sequence(&goes_on), "its condition is a sequence");
        let goes_on = goes_on.cast(DType::Bool).reshape(&[]);
        let items = lists.iter().map(|part| values[1 + part].operands()[0]);
        let outputs = Vec::from_iter(items.chain(values[1 + first.len()..].iter().copied()));
        ensure!(!outputs.iter().any(is_sequence), "it stacks sequences");
        let next = carried.iter().map(|part| values[1 + part]);
        Ok(Round { state: [goes_on, state[1] + 1].into_iter().chain(next).collect(), outputs })
    };
    let goes_on = c.optional(1).map_or(Ok(true), |_| c.known_scalar(1))?;
    let counters = [e.scalar(DType::Bool, i32::from(goes_on)), e.scalar(DType::I64, 0)];
    let state = Vec::from_iter(counters.into_iter().chain(carried.iter().map(|&part| first[part])));
    let is_conditional = c.optional(1).is_some();
    let looping = Looping { emitter: e, most, is_conditional, sliced: Vec::new(), step };
    // The items of a list may differ in shape, and must then be carried as they are.
    let ran = match lists.is_empty() {
        true => Some(looping.run(state)?),
        false => looping.rest(&state, 0, if goes_on { most } else { 0 })?,
    };
    let Some(Round { state, mut outputs }) = ran else { return repeat(c, false) };

    let mut values = first.clone();
    carried.iter().zip(&state[2..]).for_each(|(&part, &last)| values[part] = last);
    for (&part, stack) in lists.iter().zip(outputs.drain(..lists.len())) {
        let (earlier, added) = (sequence::items(first[part])?, sequence::of_slices(stack));
        values[part] = if earlier.is_empty() {
            added
        } else {
            sequence::new(e, &[earlier, sequence::items(added)?].concat())?
        };
    }
    ensure!(
        1 + values.len() + outputs.len() == body.outputs.len(),
        "it has no rounds, so the types of its outputs are not known"
    );
    Ok([values, outputs].concat())
}

fn scan<'a>(c: &Call<'a>) -> Result<Values<'a>> {
    if c.opset() > 8 {
        return scan_of(c, c.all()?, "scan_input_directions");
    }
    // All tensors of this form start with a batch axis, and an input of lengths comes first.
    ensure!(c.optional(0).is_none(), "sequences of unequal lengths are not supported");
    let batches =
        (1..c.operands.len().max(2)).map(|at| c.ranked(at, 1..)).collect::<Result<Vec<_>>>()?;
    ensure!(batches.iter().all(|x| x.len(0) == batches[0].len(0)), "its batches differ in size");
    let one = |_: &[Val<'a>], inputs: &[Val<'a>]| {
        Ok(Round { state: Vec::new(), outputs: scan_of(c, inputs.into(), "directions")? })
    };
    Ok(c.emitter.repeat(Rounds::along(batches[0].dims()[0], false), &[], &batches, one)?.outputs)
}

fn scan_of<'a>(c: &Call<'a>, mut state: Values<'a>, directions: &str) -> Result<Values<'a>> {
    let (count, body) = (c.count("num_scan_inputs")?, c.body("body")?);
    let setting = |name, at: usize| c.ints(name).and_then(|all| all.get(at).copied()).unwrap_or(0);
    let in_order = |x: Val<'a>, direction| if direction == 1 { x.flip(0) } else { x };
    let carried = state.len().checked_sub(count).ok_or("it has too few inputs")?;
    ensure!(body.outputs.len() >= carried, "its body has too few outputs");
    let mut sliced = Vec::new();
    for (at, x) in state.split_off(carried).into_iter().enumerate() {
        let axis = call::axis(setting("scan_input_axes", at), x.rank())?;
        sliced.push(in_order(x.move_axis(axis, 0), setting(directions, at)));
    }
    let most = sliced[0].len(0);
    ensure!(sliced.iter().all(|x| x.len(0) == most), "its inputs differ in length");
    let step = |state: &[Val<'a>], slices: &[Val<'a>]| {
        let mut state = c.run(body, &[state, slices].concat())?;
        ensure!(!state.iter().any(is_sequence), "it stacks sequences");
        Ok(Round { outputs: state.split_off(carried), state })
    };
    let Round { mut state, outputs } =
        Looping { emitter: c.emitter, most, is_conditional: false, sliced, step }.run(state)?;
    for (at, x) in outputs.into_iter().enumerate() {
        let axis = call::axis(setting("scan_output_axes", at), x.rank())?;
        state.push(in_order(x, setting("scan_output_directions", at)).move_axis(0, axis));
    }
    Ok(state)
}
