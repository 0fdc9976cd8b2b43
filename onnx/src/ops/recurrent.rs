//! Recurrent layers, unrolled over time.

use hetr_graph::Val;

use super::indexed::reversed;
use super::{Operator, Values, many};
use crate::call::Call;
use crate::{Result, ensure};

pub const TABLE: &[Operator] = &[
    many("RNN", |c| layer(c, 1, &["Tanh"], simple)).formula().weights(&[1, 2, 3]).settings(&[5]),
    many("GRU", |c| layer(c, 3, &["Sigmoid", "Tanh"], gated))
        .formula()
        .weights(&[1, 2, 3])
        .settings(&[5]),
    many("LSTM", |c| layer(c, 4, &["Sigmoid", "Tanh", "Tanh"], long_short))
        .formula()
        .weights(&[1, 2, 3, 7])
        .settings(&[5, 6]),
];

/// One direction of a layer.
struct Cell<'a, 'c> {
    call: &'c Call<'a>,
    direction: usize,
    size: usize,
    /// The recurrent weights `[gate * size, size]` and their bias.
    weights: Val<'a>,
    bias: Val<'a>,
    activations: &'c [Activation<'a>],
}

/// A name, with its alpha and beta.
type Activation<'a> = (&'a str, f64, f64);
/// From the input's terms of the gates, and the output and the memory, to the next two.
type Step<'a> = fn(&Cell<'a, '_>, Val<'a>, [Val<'a>; 2]) -> [Val<'a>; 2];

impl<'a> Cell<'a, '_> {
    /// The recurrent terms of some gates.
    fn recur(&self, hidden: Val<'a>, first: usize, gates: usize) -> Val<'a> {
        let rows = first * self.size..(first + gates) * self.size;
        hidden.matmul(self.weights.slice(0, rows.clone()).move_axis(0, 1))
            + self.bias.slice(0, rows)
    }

    fn gate(&self, gates: Val<'a>, number: usize) -> Val<'a> {
        gates.slice(1, number * self.size..(number + 1) * self.size)
    }

    fn activate(&self, number: usize, x: Val<'a>) -> Val<'a> {
        let (limit, (name, alpha, beta)) =
            (self.call.float("clip", f32::INFINITY), self.activations[number]);
        // The third function of an LSTM takes its memory, which is not clipped.
        let x = if limit.is_finite() && number < 2 { x.clamp(-limit, limit) } else { x };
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
}

fn simple<'a>(cell: &Cell<'a, '_>, x: Val<'a>, [hidden, memory]: [Val<'a>; 2]) -> [Val<'a>; 2] {
    [cell.activate(0, x + cell.recur(hidden, 0, 1)), memory]
}

fn gated<'a>(cell: &Cell<'a, '_>, x: Val<'a>, [hidden, memory]: [Val<'a>; 2]) -> [Val<'a>; 2] {
    let gates = cell.activate(0, x.slice(1, 0..2 * cell.size) + cell.recur(hidden, 0, 2));
    let (kept, reset) = (cell.gate(gates, 0), cell.gate(gates, 1));
    let recalled = match cell.call.flag("linear_before_reset", false) {
        true => reset * cell.recur(hidden, 2, 1),
        false => cell.recur(reset * hidden, 2, 1),
    };
    [(1.0 - kept) * cell.activate(1, cell.gate(x, 2) + recalled) + kept * hidden, memory]
}

fn long_short<'a>(cell: &Cell<'a, '_>, x: Val<'a>, [hidden, memory]: [Val<'a>; 2]) -> [Val<'a>; 2] {
    let gates = x + cell.recur(hidden, 0, 4);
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
    [open(1, memory) * cell.activate(2, memory), memory]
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

fn layer<'a>(
    c: &Call<'a>,
    gates: usize,
    usual: &[&'static str],
    step: Step<'a>,
) -> Result<Values<'a>> {
    let (x, input_weights, weights) =
        (c.ranked(0, 3..=3)?, c.ranked(1, 3..=3)?, c.ranked(2, 3..=3)?);
    let way = c.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let (directions, size) = (if way == "bidirectional" { 2 } else { 1 }, weights.len(2));
    let fits = weights.shape()[..2] == [directions, gates * size]
        && c.optional(7).is_none_or(|peepholes| peepholes.rank() == 2);
    ensure!(fits, "its weights {:?} do not fit", weights.shape());
    let names = c
        .texts("activations")
        .map_or(usual.repeat(directions), |all| all.iter().map(|name| &**name).collect());
    ensure!(names.len() >= usual.len() * directions, "it has too few activations");
    let (activations, batch_axis) = (activations(c, names), usize::from(!c.flag("layout", false)));
    let (x, lengths) = (x.move_axis(batch_axis, 0), c.optional(4));
    ensure!(x.len(1) > 0, "its sequence is empty");
    let biases =
        c.optional(3).unwrap_or(x.like(0)).expand(&c.emitter.dims(&[directions, 2 * gates * size]));
    let state_dims = [x.dims()[0], c.emitter.dim(directions), weights.dims()[2]];

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for direction in 0..directions {
        let in_order = |x: Val<'a>| match lengths {
            _ if way != "reverse" && direction == 0 => x,
            Some(lengths) => reversed(x, lengths),
            None => x.flip(1),
        };
        let bias = |half| biases.at(0, direction).split(0, 2).at(0, half);
        let terms = in_order(x).matmul(input_weights.at(0, direction).move_axis(0, 1)) + bias(0);
        let activations = &activations[direction * usual.len()..];
        let cell = Cell {
            call: c,
            direction,
            size,
            weights: weights.at(0, direction),
            bias: bias(1),
            activations,
        };
        let first = |position| -> Result<Val<'a>> {
            let given = c.optional(position).map(|_| c.ranked(position, 3..=3)).transpose()?;
            Ok(given
                .map_or(x.like(0), |state| state.move_axis(batch_axis, 0))
                .expand(&state_dims)
                .at(1, direction))
        };
        let (mut state, mut outputs) = ([first(5)?, first(6)?], Vec::new());
        for time in 0..x.len(1) {
            c.emitter.count_unrolled(1)?;
            let next = step(&cell, terms.at(1, time), state);
            let is_on = lengths.map(|lengths| lengths.along(0, 2).gt(time));
            state = [0, 1].map(|part| {
                is_on.map_or(next[part], |is_on| is_on.select(next[part], state[part]))
            });
            outputs.push(is_on.map_or(next[0], |is_on| is_on.select(next[0], 0)));
        }
        let values = [in_order(c.emitter.stack(&outputs, 1)), state[0], state[1]];
        results.iter_mut().zip(values).for_each(|(result, value)| result.push(value));
    }
    let [outputs, hidden, memory] = results;
    let last = |parts: &[Val<'a>]| c.emitter.stack(parts, 1).move_axis(0, batch_axis);
    Ok(vec![
        c.emitter.stack(&outputs, 2).move_axis(0, 2 * batch_axis),
        last(&hidden),
        last(&memory),
    ])
}
