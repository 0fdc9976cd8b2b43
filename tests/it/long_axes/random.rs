//! Windows, attention and experts with random settings, on random splits of their long axes, against
//! the reference. `HETR_SEEDS=FIRST..END` chooses other cases.

use std::ops::Range;

use fastrand::Rng;
use hetr::{Axis, DType, Devices, Graph, Launcher, Reference, Tensor, Window};
use hetr_graph::op::{Activation, Band};

use crate::common::*;
use crate::random_graphs::{for_each_seed, mix, shares, subset};

struct Case<'g> {
    g: &'g Graph,
    random: Rng,
    dtype: DType,
    variables: Vec<Tensor<'g>>,
}

/// Builds a value, of a case that splits some of these axes.
type Model = (for<'g> fn(&mut Case<'g>) -> Tensor<'g>, &'static [&'static str]);

impl<'g> Case<'g> {
    fn noise(&mut self, axes: &[Axis<'g>]) -> Tensor<'g> {
        self.g.constant(&noise(&shape(axes), self.random.u64(..)), axes).cast(self.dtype)
    }

    fn variable(&mut self, axes: &[Axis<'g>]) -> Tensor<'g> {
        let variable =
            self.g.variable_from(&format!("v{}", self.variables.len()), self.noise(axes));
        self.variables.push(variable);
        variable
    }

    fn axis(&mut self, name: &str, lengths: Range<usize>) -> Axis<'g> {
        self.g.axis(name, self.random.usize(lengths))
    }

    /// Any that fits, with padding that may be wider than it.
    fn window(&mut self, space: &[Axis<'g>], may_overhang: bool) -> Window<'g> {
        let along = |&axis: &Axis<'g>| {
            let (len, longest) = (axis.len().unwrap(), if space.len() > 2 { 2 } else { 4 });
            let size = self.random.usize(1..=if may_overhang { longest } else { longest.min(len) });
            let dilation = if may_overhang { self.random.usize(1..4) } else { 1 };
            let span = (size - 1) * dilation + 1;
            let [before, after] =
                [(); 2].map(|()| self.random.usize(..if may_overhang { span + 2 } else { size }));
            let window = Window::new(axis, size).stride(self.random.usize(1..5)).dilation(dilation);
            window.uneven_padding(before, after.max(span.saturating_sub(len + before)))
        };
        space.iter().map(along).reduce(Window::and).unwrap()
    }
}

const WINDOWS: Model = (windows, &["x", "y", "z", "x", "y", "batch", "channel"]);
fn windows<'g>(case: &mut Case<'g>) -> Tensor<'g> {
    let count = case.random.usize(1..4);
    let space = Vec::from_iter(
        ["x", "y", "z"][..count].iter().map(|name| case.axis(name, 1..[24, 10, 6][count - 1])),
    );
    let (batch, channel) = (
        case.axis("batch", 1..3),
        case.g.axis("channel", *case.random.choice(&[1, 3, 16]).unwrap()),
    );
    let x = case.variable(&[&[batch], &space[..], &[channel]].concat());
    (0..case.random.usize(1..4)).fold(x, |x, _| {
        let own = |name: String| x.axes().into_iter().find(|axis| axis.name() == name).unwrap();
        let (space, channel) =
            (Vec::from_iter(space.iter().map(|axis| own(axis.name()))), own(channel.name()));
        let (axis, feature) =
            (case.random.choice(space.clone()).unwrap(), case.axis("feature", 1..4));
        let (len, is_small) = (axis.len().unwrap(), shape(&space).iter().product::<usize>() < 60);
        let filter = |case: &mut Case<'g>, window: &Window<'g>| {
            case.variable(&[window.axes(), vec![channel, feature]].concat()) * 0.3
        };
        match case.random.u8(..10) {
            0 if is_small => {
                let step = |axis| {
                    Window::new(axis, case.random.usize(2..4))
                        .stride(case.random.usize(1..4))
                        .dilation(case.random.usize(1..3))
                        .uneven_padding(case.random.usize(..2), 0)
                };
                let window = space.iter().copied().map(step).reduce(Window::and).unwrap();
                x.convolve_transposed(filter(case, &window), &window, channel)
                    .rename(feature, feature.renamed("channel"))
            }
            1 if case.dtype != DType::BF16 => {
                (x + case.noise(&x.axes())).max_pool(&case.window(&space, false))
            }
            2 => x.average_pool(&case.window(&space, false)),
            3 => x.upsample_linear(axis, case.random.usize(1..4)),
            4 => x.upsample(axis, 2).pad(axis, case.random.usize(..3), case.random.usize(..3)),
            5 => x.slice(axis, case.random.usize(..=len / 3)..len - case.random.usize(..=len / 4)),
            7 => case.g.concat([x.slice(axis, len - 1..len), x, x.slice(axis, 0..len / 4)], axis),
            6 => x.layer_norm(axis, 0.1),
            _ => {
                let window = case.window(&space, true);
                x.convolve(filter(case, &window), &window, channel)
                    .rename(feature, feature.renamed("channel"))
                    .tanh()
            }
        }
    })
}

const ATTENTION: Model = (attention, &["position", "position", "position", "head", "key"]);
fn attention<'g>(case: &mut Case<'g>) -> Tensor<'g> {
    let longest = if case.random.u8(..6) == 0 { 150 } else { 20 };
    let [head, group] = [("head", 5), ("group", 3)]
        .map(|(name, most)| case.axis(name, 1..if longest > 20 { 2 } else { most }));
    let (queries, depth) = (
        case.axis("position", 1..longest),
        case.g.axis("depth", case.random.choice([3, 8]).unwrap()),
    );
    let keys = if case.random.bool() { queries } else { case.axis("position", 1..longest) };
    let q = case.variable(&[head, group, queries, depth]);
    // A name of their own lets the keys be split alone, or along other mesh axes.
    let stored = if case.random.u8(..3) == 0 { keys.renamed("key") } else { keys };
    let [k, v] = [(); 2].map(|()| case.variable(&[head, stored, depth]).rename(stored, keys));
    let mut reach = || Some(case.random.i64(-2..9));
    let bands = [
        Band::default(),
        Band::CAUSAL,
        Band::CAUSAL,
        Band { before: reach(), after: reach() },
        Band { before: None, after: reach() },
    ];
    let visible = case.random.bool().then(|| case.noise(&[keys]).gt(-0.3));
    let (band, dropout) =
        (case.random.choice(bands).unwrap(), case.random.choice([0.0, 0.3]).unwrap());
    match case.random.u8(..5) {
        0 => q.attention_at(
            case.g.iota(queries) * 5 % keys.len().unwrap() as i64,
            k,
            v,
            queries,
            depth,
        ),
        _ => q.masked_attention([k, v], [queries, depth], band, visible, dropout),
    }
}

const EXPERTS: Model = (experts, &["batch", "position", "expert", "expert"]);
fn experts<'g>(case: &mut Case<'g>) -> Tensor<'g> {
    let (batch, position) = (case.axis("batch", 1..4), case.axis("position", 1..9));
    let (expert, choice) = (case.axis("expert", 1..7), case.axis("choice", 1..4));
    let (width, hidden) = (case.axis("width", 1..20), case.axis("hidden", 1..20));
    let (x, shares) =
        (case.variable(&[batch, position, width]), case.variable(&[batch, position, choice]));
    // Sometimes all choose one expert, which no capacity would allow.
    let among = case.random.choice([1, expert.len().unwrap(), expert.len().unwrap()]).unwrap();
    let choices = constant(
        case.g,
        &shares.axes(),
        std::iter::repeat_with(|| case.random.i64(0..among as i64)),
    );
    let weights = [[hidden, width], [hidden, width], [width, hidden]]
        .map(|[to, from]| (case.variable(&[expert, to, from]), None));
    let activations = [Activation::Silu, Activation::Gelu, Activation::GeluNew, Activation::Relu];
    let wide = |x: Tensor<'g>| x.cast(case.dtype.widened());
    wide(x).experts([choices, wide(shares)], weights, case.random.choice(activations).unwrap())
}

fn run_case((model, names): Model, seed: u64, launcher: Launcher, gpus: u32) -> Result<(), String> {
    let (g, mut random) = (Graph::with_seed(seed), Rng::with_seed(seed));
    let sizes = random.choice([&[2][..], &[3], &[4], &[5], &[2, 2]]).unwrap();
    let mesh = Vec::from_iter(["a", "b"].into_iter().zip(sizes.iter().copied()));
    let mut devices =
        Devices::new(mix(seed, gpus).into_iter().take(sizes.iter().product())).mesh(mesh.clone());
    for (along, size) in mesh {
        if random.u8(..3) == 0 {
            devices = devices.shares_along(along, shares(&mut random, size));
        }
        devices = subset(&mut random, names, 1..5)
            .iter()
            .fold(devices, |all, name| all.split(name, along));
    }
    // A hint may name only axes that the graph has.
    names.iter().for_each(|name| _ = g.axis(name, 1));
    let precisions =
        [(DType::F64, 1e-10), (DType::F32, 2e-4), (DType::F32, 2e-4), (DType::BF16, 5e-2)];
    let ((dtype, tolerance), overlaps) = (random.choice(precisions).unwrap(), random.bool());
    let turns = (random.choice(names).unwrap(), vec![1; random.choice([1, 1, 1, 2]).unwrap()]);
    let mut case = Case { g: &g, random, dtype, variables: Vec::new() };
    let (y, loss) = g.on(devices, || {
        let y = g.micro_batches(turns.0, turns.1, || model(&mut case));
        (y, (y * case.noise(&y.axes()).cast(y.dtype())).sum(y.axes()))
    });
    let outputs =
        Vec::from_iter(case.variables.iter().map(|&variable| loss.gradient(variable)).chain([y]));

    let hetr = builder(launcher).overlap(overlaps).build().unwrap();
    let computation = hetr.computation(outputs.clone()).map_err(|error| error.to_string())?;
    let actual = computation.run([]).map_err(|error| error.to_string())?;
    let expected = Reference::new().run(outputs.clone(), []).map_err(|error| error.to_string())?;
    for output in outputs {
        let (actual, expected) = (values(&actual, output), values(&expected, output));
        if !is_close_above(&actual, &expected, tolerance, 0.5) {
            return Err(format!(
                "{output:?} is {actual:?}, not {expected:?}\n{}",
                computation.plan().unwrap().to_text()
            ));
        }
    }
    Ok(())
}

pub fn run_cases(seeds: Range<u64>, launcher: Launcher, gpus: u32) {
    for model in [WINDOWS, ATTENTION, EXPERTS] {
        for_each_seed(seeds.clone(), |seed| run_case(model, seed, launcher, gpus));
    }
}

#[test]
fn windows_on_any_split_give_the_reference_answer() {
    for_each_seed(0..150, |seed| run_case(WINDOWS, seed, Launcher::Threads, 0));
}

#[test]
fn attention_on_any_split_gives_the_reference_answer() {
    for_each_seed(0..100, |seed| run_case(ATTENTION, seed, Launcher::Threads, 0));
}

#[test]
fn experts_on_any_split_give_the_reference_answer() {
    for_each_seed(0..60, |seed| run_case(EXPERTS, seed, Launcher::Threads, 0));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn servers_give_it_too() {
    run_cases(200..204, Launcher::Mpi, 0);
}
