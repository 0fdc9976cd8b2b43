//! Recurrent layers. The input's terms of all gates are one matmul, and a loop does the rest.

use std::ops::Range;

use hetr_graph::op::Rounds;
use hetr_graph::{DType, Element, Round, Val};

use super::{Operator, Values, many};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("RNN", |c| plain(c, &SIMPLE)).formula().weights(&[1, 2, 3]).settings(&[5]),
    many("GRU", |c| plain(c, &GATED)).formula().weights(&[1, 2, 3]).settings(&[5]),
    many("LSTM", |c| plain(c, &LONG_SHORT)).formula().weights(&[1, 2, 3, 7]).settings(&[5, 6]),
];

/// A kind of layer.
pub struct Kind {
    gates: usize,
    /// The usual ones.
    activations: &'static [&'static str],
    /// How many parts its state has. The first is its output.
    parts: usize,
    /// From the input's terms of the gates and the state to the next state.
    step: for<'a> fn(&Cell<'a, '_>, Val<'a>, &[Val<'a>]) -> Values<'a>,
}

const SIMPLE: Kind = Kind { gates: 1, activations: &["Tanh"], parts: 1, step: simple };
const GATED: Kind = Kind { gates: 3, activations: &["Sigmoid", "Tanh"], parts: 1, step: gated };
pub const LONG_SHORT: Kind =
    Kind { gates: 4, activations: &["Sigmoid", "Tanh", "Tanh"], parts: 2, step: long_short };

/// Multiplies by the weights at an input: those of one direction, and some of its units.
pub type Multiply<'a, 'c> = &'c dyn Fn(Val<'a>, [usize; 2], Range<usize>) -> Val<'a>;

/// One direction of a layer.
struct Cell<'a, 'c> {
    call: &'c Call<'a>,
    direction: usize,
    size: usize,
    multiply: Multiply<'a, 'c>,
    /// That of the recurrent terms, where it cannot join the input's.
    bias: Option<Val<'a>>,
    activations: &'c [Activation<'a>],
}

/// A name, with its alpha and beta.
type Activation<'a> = (&'a str, f64, f64);

impl<'a> Cell<'a, '_> {
    /// The recurrent terms of some gates.
    fn recur(&self, hidden: Val<'a>, gates: Range<usize>) -> Val<'a> {
        (self.multiply)(hidden, [2, self.direction], gates.start * self.size..gates.end * self.size)
    }

    fn gate(&self, gates: Val<'a>, number: usize) -> Val<'a> {
        gates.slice(1, number * self.size..(number + 1) * self.size)
    }

    fn activate(&self, number: usize, x: Val<'a>) -> Val<'a> {
        let (limit, (name, alpha, beta)) =
            (self.call.float("clip", f32::INFINITY), self.activations[number]);
        // The third function of an LSTM takes its memory, which is not clipped.
        let x = if limit.is_finite() && number < 2 { x.clamp(-limit, limit) } else { x };
        activated(x, name, alpha, beta)
    }
}

/// The activation that an attribute names.
pub fn activated<'a>(x: Val<'a>, name: &str, alpha: f64, beta: f64) -> Val<'a> {
    match &*name.to_lowercase() {
        "sigmoid" => x.sigmoid(),
        "tanh" => x.tanh(),
        "relu" => x.max(0),
        "affine" => x * alpha + beta,
        "leakyrelu" => x.gt(0).select(x, x * alpha),
        "thresholdedrelu" => x.gt(alpha).select(x, 0),
        "scaledtanh" => (x * beta).tanh() * alpha,
        "hardsigmoid" => (x * alpha + beta).clamp(0, 1),
        "elu" => x.elu(alpha),
        "softsign" => x / (1.0 + x.abs()),
        "softplus" => x.softplus(),
        _ => x.emitter.fail(format!("there is no activation {name:?}"), x),
    }
}

fn simple<'a>(cell: &Cell<'a, '_>, x: Val<'a>, state: &[Val<'a>]) -> Values<'a> {
    vec![cell.activate(0, x + cell.recur(state[0], 0..1))]
}

fn gated<'a>(cell: &Cell<'a, '_>, x: Val<'a>, state: &[Val<'a>]) -> Values<'a> {
    let hidden = state[0];
    let terms =
        cell.bias.map_or_else(|| cell.recur(hidden, 0..2), |bias| cell.recur(hidden, 0..3) + bias);
    let [kept, reset] =
        [0, 1].map(|gate| cell.activate(0, cell.gate(x, gate) + cell.gate(terms, gate)));
    let recalled = match cell.bias {
        Some(_) => reset * cell.gate(terms, 2),
        None => cell.recur(reset * hidden, 2..3),
    };
    vec![(1.0 - kept) * cell.activate(1, cell.gate(x, 2) + recalled) + kept * hidden]
}

fn long_short<'a>(cell: &Cell<'a, '_>, x: Val<'a>, state: &[Val<'a>]) -> Values<'a> {
    let (gates, memory) = (x + cell.recur(state[0], 0..4), state[1]);
    let open = |number: usize, memory: Val<'a>| {
        let peephole = |all: Val<'a>| {
            cell.gate(all.slice(0, cell.direction..cell.direction + 1), number) * memory
        };
        let gate = cell.gate(gates, number);
        cell.activate(0, cell.call.optional(7).map_or(gate, |all| gate + peephole(all)))
    };
    let input = open(0, memory);
    let forget = if cell.call.flag("input_forget", false) { 1.0 - input } else { open(2, memory) };
    let memory = forget * memory + input * cell.activate(1, cell.gate(gates, 3));
    vec![open(1, memory) * cell.activate(2, memory), memory]
}

/// Those that take an alpha or a beta take the next of each list.
fn activations<'a>(c: &Call<'a>, names: Vec<&'a str>) -> Vec<Activation<'a>> {
    let [mut alphas, mut betas] = ["activation_alpha", "activation_beta"]
        .map(|name| c.floats(name).unwrap_or_default().iter());
    let activation = |name: &'a str| {
        let defaults: &[f32] = match &*name.to_lowercase() {
            "affine" => &[1.0, 0.0],
            "scaledtanh" => &[1.0, 1.0],
            "hardsigmoid" => &[0.2, 0.5],
            "leakyrelu" => &[0.01],
            "thresholdedrelu" | "elu" => &[1.0],
            _ => &[],
        };
        let alpha = defaults.first().map_or(0.0, |default| *alphas.next().unwrap_or(default));
        let beta = defaults.get(1).map_or(0.0, |default| *betas.next().unwrap_or(default));
        (name, alpha.into(), beta.into())
    };
    names.into_iter().map(activation).collect()
}

fn plain<'a>(c: &Call<'a>, kind: &Kind) -> Result<Values<'a>> {
    let weights = [c.ranked(1, 3..=3)?, c.ranked(2, 3..=3)?];
    let multiply = |x: Val<'a>, [input, direction]: [usize; 2], units| {
        x.matmul(weights[input - 1].at(0, direction).slice(0, units).move_axis(0, 1))
    };
    layer(c, kind, weights.map(Val::shape), &multiply)
}

/// The `shapes` of the weights are `[direction, unit, input]`.
pub fn layer<'a>(
    c: &Call<'a>,
    kind: &Kind,
    shapes: [Vec<usize>; 2],
    multiply: Multiply<'a, '_>,
) -> Result<Values<'a>> {
    let way = c.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let (directions, size) = (if way == "bidirectional" { 2 } else { 1 }, shapes[1][2]);
    let (units, usual) = (kind.gates * size, kind.activations);
    let fits = shapes.iter().all(|shape| shape[..2] == [directions, units])
        && c.optional(7).is_none_or(|peepholes| peepholes.rank() == 2);
    ensure!(fits, "its weights {shapes:?} do not fit");
    let names = c
        .texts("activations")
        .map_or(usual.repeat(directions), |all| all.iter().map(|name| &**name).collect());
    ensure!(names.len() >= usual.len() * directions, "it has too few activations");
    let (activations, batch_axis) = (activations(c, names), usize::from(!c.flag("layout", false)));
    let x = c.ranked(0, 3..=3)?.move_axis(batch_axis, 1);
    let (time, batch) = (x.dims()[0], x.dims()[1]);
    ensure!(time.len > 0, "its sequence is empty");
    let biases =
        c.optional(3).unwrap_or(x.like(0)).expand(&c.emitter.dims(&[directions, 2 * units]));
    let state_dims = [batch, c.emitter.dim(directions), c.emitter.dim(size)];
    // Exporters often give lengths that are all the whole.
    let is_whole = |lengths: &Val<'a>| {
        lengths
            .known_base(1 << 16)
            .is_some_and(|all| all.scalars().all(|len| i64::from_scalar(len) == time.len as i64))
    };
    let is_on = c.optional(4).filter(|lengths| !is_whole(lengths)).map(|lengths| {
        let lengths = lengths.cast(DType::I64).checked_on(c.emitter.dim(time.len + 1));
        c.emitter.iota(time).trailing(2).lt(lengths).expand(&[time, batch])
    });

    let mut results = vec![Vec::new(); 1 + kind.parts];
    for direction in 0..directions {
        let [own, recurrent] = [0, 1].map(|half| biases.at(0, direction).split(0, 2).at(0, half));
        let bias =
            c.flag("linear_before_reset", false).then_some(recurrent).filter(|_| kind.gates == 3);
        let terms = multiply(x, [1, direction], 0..units) + bias.map_or(own + recurrent, |_| own);
        let activations = &activations[direction * usual.len()..];
        let cell = Cell { call: c, direction, size, multiply, bias, activations };
        let first = |part: usize| {
            let given = c.optional(5 + part).map(|_| c.ranked(5 + part, 3..=3)).transpose()?;
            let all = given.map_or(x.like(0), |state| state.move_axis(batch_axis, 0));
            Ok(all.expand(&state_dims).at(1, direction))
        };
        let first = (0..kind.parts).map(first).collect::<Result<Vec<_>>>()?;
        let step = |state: &[Val<'a>], slices: &[Val<'a>]| {
            let next = (kind.step)(&cell, slices[0], state);
            let Some(is_on) = slices.get(1).map(|is_on| is_on.trailing(2)) else {
                return Ok(Round { outputs: vec![next[0]], state: next });
            };
            let state = next.iter().zip(state).map(|(&next, &old)| is_on.select(next, old));
            Ok(Round { state: state.collect(), outputs: vec![next[0].masked(is_on)] })
        };
        let rounds = Rounds::along(time, way == "reverse" || direction == 1);
        let sliced = Vec::from_iter([terms].into_iter().chain(is_on));
        let Round { state, outputs } = c.emitter.repeat(rounds, &first, &sliced, step)?;
        results.iter_mut().zip([outputs, state].concat()).for_each(|(all, own)| all.push(own));
    }
    let outputs = c.emitter.stack(&results[0], 2).move_axis(1, 2 * batch_axis);
    let last = |parts: &Values<'a>| c.emitter.stack(parts, 1).move_axis(0, batch_axis);
    Ok([outputs].into_iter().chain(results[1..].iter().map(last)).collect())
}
