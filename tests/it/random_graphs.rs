//! Random graphs with gradients and updates, under random placements, against the reference.
//!
//! A case is a function of its seed alone. `HETR_SEEDS=FIRST..END` chooses other cases, and
//! `scripts/check-random` runs 200,000.

use std::cell::Cell;
use std::ops::Range;
use std::panic::AssertUnwindSafe;

use fastrand::Rng;
use hetr::ndarray::ArrayD;
use hetr::nn::Experts;
use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::{
    Axis, Builder, DType, Device, Devices, Graph, Init, Launcher, Reference, Shard, Tensor, Window,
};

use crate::common::*;

const SPLITS: [(&str, u32); 9] = [
    ("data", 3),
    ("tensor", 2),
    ("pipeline", 3),
    ("fsdp", 5),
    ("zero1,tensor=2", 4),
    ("zero2,pipeline=2", 4),
    ("tensor,pipeline=2", 4),
    ("sequence", 3),
    ("expert,space=2", 4),
];
/// Lengths that reach the blocks and the edges of the tuned kernels, yet leave the reference quick.
const LARGE: [[usize; 4]; 6] = [
    [67, 33, 1, 2],
    [270, 7, 2, 1],
    [130, 17, 1, 1],
    [33, 16, 5, 1],
    [24, 29, 3, 1],
    [47, 8, 6, 1],
];
/// With the tolerance of each, the size below which a result is taken for cancellation, and the
/// unit of its last place.
const PRECISIONS: [(DType, f64, f64, f64); 4] = [
    (DType::F64, 1e-10, 1e-3, f64::EPSILON),
    (DType::F32, 2e-4, 1e-2, f32::EPSILON as f64),
    (DType::F16, 4e-3, 1e-2, 1.0 / 1024.0),
    (DType::BF16, 3e-2, 1e-2, 1.0 / 128.0),
];
/// How often the reference is rounded otherwise. Fewer draws can understate a scalar's spread.
const ROUNDINGS: u64 = 32;
const NAMES: [&str; 4] = ["a", "b", "c", "d"];

struct Case<'g> {
    g: &'g Graph,
    random: Rng,
    /// The five devices that placements choose from.
    devices: Vec<Device>,
    dtype: DType,
    axes: Vec<Axis<'g>>,
    /// Float tensors whose axes are among `axes`, and whose values are of modest size.
    pool: Vec<Tensor<'g>>,
    /// Integer and bool results, which have no tolerance.
    exact: Vec<Tensor<'g>>,
    inputs: Vec<(Tensor<'g>, ArrayD<f64>)>,
    names: usize,
    /// Draws the errors that each step is given, in a case that is to show their effect.
    rounding: Option<(Rng, f64)>,
}

pub fn subset<T: Clone>(random: &mut Rng, all: &[T], sizes: Range<usize>) -> Vec<T> {
    let mut chosen = all.to_vec();
    random.shuffle(&mut chosen);
    chosen.truncate(random.usize(sizes));
    chosen
}

pub fn shares(random: &mut Rng, count: usize) -> Vec<u32> {
    let mut shares: Vec<_> = (0..count).map(|_| random.u32(0..4)).collect();
    shares[random.usize(..count)] += 1;
    shares
}

fn devices(random: &mut Rng, all: &[Device]) -> Devices {
    let mut ids = subset(random, &[0, 1, 2, 3, 4], 1..6);
    if random.bool() {
        ids = (0..ids.len().max(2) as u32).collect();
    }
    let sizes = match ids.len() {
        4 if random.u8(..4) > 0 => vec![("x", 2), ("y", 2)],
        count if random.u8(..8) == 0 => vec![("y", 1), ("x", count)],
        count => vec![("x", count)],
    };
    let mut devices =
        Devices::new(ids.into_iter().map(|id| all[id as usize].clone())).mesh(sizes.clone());
    for (along, size) in subset(random, &sizes, 2..3) {
        if random.u8(..3) == 0 {
            devices = devices.shares_along(along, shares(random, size));
        }
        devices = subset(random, &NAMES, 0..4)
            .iter()
            .fold(devices, |devices, axis| devices.split(axis, along));
        if random.u8(..3) == 0 {
            devices = devices.shard_along(
                along,
                random.choice([Shard::State, Shard::Gradients, Shard::Parameters]).unwrap(),
            );
        }
    }
    devices
}

impl<'g> Case<'g> {
    fn name(&mut self) -> String {
        self.names += 1;
        format!("t{}", self.names)
    }

    fn noise(&mut self, axes: &[Axis<'g>]) -> Tensor<'g> {
        self.g.constant(&noise(&shape(axes), self.random.u64(..)), axes).cast(self.dtype)
    }

    fn source(&mut self, axes: &[Axis<'g>]) -> Tensor<'g> {
        let (g, name) = (self.g, self.name());
        match self.random.u8(..8) {
            0 => self.noise(axes),
            1 => g.uniform::<f64>(axes).cast(self.dtype),
            2 | 3 => {
                let input = g.input::<f64>(&name, axes);
                self.inputs.push((input, noise(&shape(axes), self.random.u64(..))));
                input.cast(self.dtype)
            }
            4 => g.variable_from(&name, self.noise(axes)),
            _ if self.dtype == DType::F64 => g.variable::<f64>(&name, axes, Init::Normal(0.5)),
            _ => g.variable_of(self.dtype, &name, axes, Init::Uniform(1.0)),
        }
    }

    /// An earlier tensor, mostly a recent one, or sometimes a new source.
    fn operand(&mut self) -> Tensor<'g> {
        match self.pool.len() {
            len if len > 0 && self.random.u8(..4) > 0 => {
                self.pool[self.random.usize(..len).max(self.random.usize(..len))]
            }
            _ => {
                let axes = subset(&mut self.random, &self.axes, 0..4);
                self.source(&axes)
            }
        }
    }

    /// Integers on `axis`, with some axes from `among`.
    fn indices(&mut self, axis: Axis<'g>, among: &[Axis<'g>]) -> Tensor<'g> {
        let axes = subset(&mut self.random, among, 0..3);
        let picks = std::iter::repeat_with(|| self.random.i64(0..axis.len().unwrap() as i64));
        constant(self.g, &axes, picks).cast(if self.random.bool() {
            DType::I32
        } else {
            DType::I64
        })
    }

    /// A function with a jump or a kink. Noise keeps f64 clear of it, and f32 is too coarse to try.
    fn discontinuous(&mut self, x: Tensor<'g>, some: Vec<Axis<'g>>) -> Tensor<'g> {
        let (x, other) = (x + self.noise(&x.axes()), self.operand());
        let is_empty = shape(&some).contains(&0);
        match self.random.u8(..6) {
            0 => x.relu(),
            1 => x.abs().minimum(other),
            2 if !is_empty => x.max(some),
            3 if !is_empty => x.min(some),
            4 => {
                self.exact.extend([
                    x.gt(0).max(some.clone()),
                    (x * 9).cast(DType::I32).sum(some.clone()),
                    x.lt(0).cast(DType::I64).min(some),
                ]);
                x
            }
            _ => x.lt(other).select(x, other * 0.5),
        }
    }

    /// Convolutions and pools along `space`, after which the axes have their lengths again.
    fn windowed(&mut self, x: Tensor<'g>, space: &[Axis<'g>], channel: Axis<'g>) -> Tensor<'g> {
        let (size, stride) = (self.random.choice([1, 2, 3, 3]).unwrap(), self.random.usize(1..3));
        let reach = if self.random.u8(..4) == 0 { 2 } else { 1 };
        let window = Window::new(space, size).stride(stride).dilation(reach);
        let window =
            window.uneven_padding((size - 1) * reach / 2, ((size - 1) * reach).div_ceil(2));
        let (feature, each) =
            (channel.renamed("feature"), self.random.choice([1, channel.len().unwrap()]).unwrap());
        let filter = self
            .source(&[window.axes(), vec![self.g.axis(&channel.name(), each), feature]].concat());
        let (filter, bias) = (filter * (0.5 / (each as f64).sqrt()), self.source(&[feature]));
        let y = match self.random.u8(..5) {
            0 => x.average_pool(&window).upsample_linear(space, stride),
            1 if reach == 1 => {
                (x + self.noise(&x.axes())).max_pool(&window).upsample(space, stride)
            }
            2 => x.convolve_transposed(filter, &window, channel).rename(feature, channel),
            _ => (x.convolve(filter, &window, channel) + bias)
                .rename(feature, channel)
                .upsample(space, stride),
        };
        self.tanh(space.iter().fold(y, |y, &axis| y.slice(axis, 0..axis.len().unwrap())))
    }

    fn step(&mut self) -> Tensor<'g> {
        let (g, x) = (self.g, self.operand());
        let (own, some) = (x.axes(), subset(&mut self.random, &x.axes(), 1..3));
        let Some(&axis) = some.first() else { return x + self.operand() };
        let (len, rest): (_, Vec<_>) =
            (axis.len().unwrap(), own.iter().copied().filter(|&other| other != axis).collect());
        let others: Vec<_> = self.axes.iter().copied().filter(|&other| other != axis).collect();
        match self.random.u8(..28) {
            0 => x + self.operand(),
            1 => -x - self.operand(),
            2 => {
                let y = self.operand();
                self.tanh(x * y)
            }
            3 => x.gelu() / (self.operand().sigmoid() + 1),
            4 => (x * x + 1).log().sin(),
            5 => x.sum(some) * 0.3,
            6 => (x.sum(some.clone()) - x.cos().sum(some)) * 0.2,
            7 | 8 => {
                let y = self.operand();
                let is_shared =
                    y.axes().iter().any(|other| own.iter().any(|own| own.name() == other.name()));
                self.tanh(if is_shared { x.dot(y) } else { x.contract(y, []) })
            }
            9 => {
                let axes = [vec![axis], subset(&mut self.random, &others, 0..3)].concat();
                let y = self.source(&axes);
                self.tanh(x.contract(y, axis))
            }
            10 => x.transpose(subset(&mut self.random, &own, 4..5)),
            11 => x.softmax(axis),
            12 => x.layer_norm(axis, 0.1),
            13 => {
                let (flat, back) =
                    (x.flatten(some.clone(), "flat"), subset(&mut self.random, &some, 4..5));
                let merged = *flat.axes().iter().find(|axis| axis.name() == "flat").unwrap();
                (flat * self.noise(&[merged])).unflatten(merged, back)
            }
            14 => x.reshape(subset(&mut self.random, &own, 4..5)),
            15 => {
                let cut = self.random.usize(..=len);
                let (head, tail) = (x.slice(axis, 0..cut), x.slice(axis, cut..len));
                if self.random.bool() {
                    g.concat([tail, head.sin()], axis)
                } else {
                    head.pad(axis, len - cut, 0)
                }
            }
            16 if len > 0 => x.gather(axis, self.indices(axis, &others)),
            17 if len > 0 => {
                let indices = self.indices(axis, &others);
                let axes = subset(&mut self.random, &rest, 0..3);
                let scatter =
                    if self.random.bool() { Tensor::scatter } else { Tensor::scatter_add };
                let updates = self.source(&axes);
                self.tanh(scatter(x, axis, indices, updates))
            }
            18 if len > 0 => x.cross_entropy(self.indices(axis, &rest), axis).cast(self.dtype),
            19 | 20 if some.len() == 2 && len < 70 => {
                let [keys, values] =
                    [(); 2].map(|()| if self.random.bool() { x.cos() } else { self.source(&own) });
                match self.random.u8(..3) {
                    0 => x.attention(keys, values, axis, some[1]),
                    1 => x.causal_attention(keys, values, axis, some[1]),
                    _ => x.attention_at(
                        g.iota(axis) * 2 % len.max(1) as i64,
                        keys,
                        values,
                        axis,
                        some[1],
                    ),
                }
            }
            21 | 22 if !rest.is_empty() && !shape(&own).contains(&0) => {
                let space = subset(&mut self.random, &rest, 1..3);
                if len < 70 {
                    self.windowed(x, &space, axis)
                } else {
                    self.windowed(x, &[axis], rest[0])
                }
            }
            23 => self.tanh(x.cumulative_sum(axis)),
            24 if len < 70 => {
                let (k, x) = (self.random.usize(..=len), x + self.noise(&own));
                let (values, positions) =
                    if self.random.bool() { x.top_k(axis, k) } else { x.sort(axis) };
                self.exact.extend(Some(positions).filter(|_| self.random.bool()));
                values.pad(axis, len, 0).slice(axis, shape(&[axis.as_in(values)])[0]..).reshape(own)
            }
            25 if self.dtype == DType::F64 && len > 0 && !shape(&others).contains(&0) => {
                let [expert, hidden] = subset(&mut self.random, &others, 2..3)[..] else {
                    unreachable!()
                };
                let top_k = self.random.usize(1..=expert.len().unwrap());
                let layer = Experts::new(&self.name(), expert, axis, hidden, top_k);
                let x = if rest.contains(&expert) { x.sum(expert) } else { x };
                layer.apply(x + self.noise(&x.axes()))
            }
            _ if self.dtype == DType::F64 => self.discontinuous(x, some),
            _ => x * g.iota(axis).cast(self.dtype).cos(),
        }
    }

    /// `x`, with each element at most one unit of its last place off if the case asks for that.
    fn rounded_otherwise(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let Some((random, unit)) = &mut self.rounding else { return x };
        let factors = std::iter::repeat_with(|| 1.0 + *unit * (2.0 * random.f64() - 1.0));
        (x.cast(DType::F64) * constant(self.g, &x.axes(), factors)).cast(x.dtype())
    }

    /// The slope of tanh comes from its rounded result, as 1 - y², and near ±1 that is all error.
    /// So a case that is to show the effect of rounding gets the slope of a `y` rounded otherwise.
    fn tanh(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        let y = x.tanh();
        if self.rounding.is_none() {
            return y;
        }
        let (exact, other) = (y.detach(), self.rounded_otherwise(y.detach()));
        y + (exact - other) * (exact + other) * (x - x.detach())
    }

    /// A few steps, each of which may move to another of `places`.
    fn segment(&mut self, places: &[Devices], place: &mut Option<Devices>) {
        for _ in 0..self.random.usize(1..5) {
            if self.random.u8(..4) == 0 {
                *place = self.random.choice(places).cloned().filter(|_| self.random.u8(..8) > 0);
            }
            let tensor = match place.clone() {
                Some(devices) => self.g.on(devices, || self.step()),
                None => self.step(),
            };
            let tensor = self.rounded_otherwise(tensor);
            self.pool.push(tensor);
        }
    }

    /// Builds the graph and returns its values and its update. It leaves a strategy most ops to
    /// place.
    fn build(&mut self, has_strategy: bool) -> (Vec<Tensor<'g>>, Tensor<'g>) {
        let g = self.g;
        let count = if has_strategy { self.random.usize(..2) } else { self.random.usize(1..4) };
        let places: Vec<_> = (0..count).map(|_| devices(&mut self.random, &self.devices)).collect();
        let mut place = places.first().cloned().filter(|_| !has_strategy);
        let micro_batches = [(); 2].map(|()| {
            (
                self.random.choice(NAMES).unwrap(),
                shares(&mut self.random.fork(), self.random.usize(1..5)),
            )
        });
        let uses_micro_batches = self.random.bool();
        for _ in 0..self.random.usize(1..5) {
            let (recomputes, (axis, shares)) = (
                self.random.u8(..4) == 0,
                micro_batches[usize::from(self.random.u8(..6) == 0)].clone(),
            );
            let mut segment = || {
                if recomputes {
                    g.recompute(|| self.segment(&places, &mut place))
                } else {
                    self.segment(&places, &mut place)
                }
            };
            if uses_micro_batches { g.micro_batches(axis, shares, segment) } else { segment() }
        }
        let ends =
            [subset(&mut self.random, &self.pool, 0..3), vec![*self.pool.last().unwrap()]].concat();
        let loss = g.on(place.unwrap_or(self.devices[1].clone().into()), || {
            ends.iter()
                .map(|&x| (x * self.noise(&x.axes())).sum(x.axes()) * 0.2)
                .reduce(|a, b| a + b)
                .unwrap()
        });
        let update = match self.random.u8(..4) {
            _ if loss.parameters().is_empty() => loss,
            3 => g.group(
                loss.parameters()
                    .into_iter()
                    .map(|w| w.assign(w * 0.9 - loss.cos() * loss.gradient(w) * 0.1)),
            ),
            0 => Sgd::new(0.1).minimize(loss),
            1 => Sgd::new(0.1).momentum(0.5).minimize(loss),
            _ => AdamW::new(0.1).epsilon(0.1).minimize(loss),
        };
        let targets = [
            subset(&mut self.random, &loss.parameters(), 0..3),
            subset(&mut self.random, &self.pool, 0..2),
        ]
        .concat();
        let gradients: Vec<_> = targets.iter().map(|&target| loss.gradient(target)).collect();
        (
            [vec![loss], gradients, self.exact.clone(), subset(&mut self.random, &self.pool, 0..3)]
                .concat(),
            update,
        )
    }
}

/// Five devices in a random order, of which 1 to `gpus` are GPUs if there are any.
pub fn mix(seed: u64, gpus: u32) -> Vec<Device> {
    let (mut random, mut devices) =
        (Rng::with_seed(!seed), Vec::from_iter((0..5).map(Device::cpu)));
    if gpus > 0 {
        let count = random.u32(1..=gpus.min(4));
        let places = subset(&mut random, &[0, 1, 2, 3], 4..5);
        places.into_iter().zip(0..count).for_each(|(at, id)| devices[at] = gpu(id));
    }
    devices
}

/// The values that a case's three calls give, each with how near it must be.
type Answer = Vec<(Vec<f64>, Near)>;

#[derive(Clone, Copy)]
struct Near {
    tolerance: f64,
    floor: f64,
}

/// Who computes a case.
enum Runner<'a> {
    Placed(&'a Builder),
    /// With a seed for errors of the size of rounding, or exactly.
    Reference(Option<u64>),
}

fn answer(seed: u64, gpus: u32, runner: Runner) -> hetr::Result<Answer> {
    let (g, mut random) = (Graph::with_seed(seed), Rng::with_seed(seed));
    let mut lengths = [(); 4].map(|()| if random.u8(..40) == 0 { 0 } else { random.usize(1..7) });
    let mut precision = random.choice([0, 0, 0, 0, 1, 1, 2, 3]).unwrap();
    if seed % 12 == 11 {
        (lengths, precision) =
            (random.choice(LARGE).unwrap(), random.choice([0, 1, 1, 1, 2, 3]).unwrap());
        random.shuffle(&mut lengths);
    }
    let axes = NAMES.iter().zip(lengths).map(|(name, len)| g.axis(name, len)).collect();
    let (dtype, ..) = PRECISIONS[precision];
    let is_mixed = dtype == DType::F32 && seed % 5 == 3;
    let (_, tolerance, floor, unit) = PRECISIONS[if is_mixed { 3 } else { precision }];
    let products = if is_mixed { hetr::Precision::Bf16 } else { hetr::Precision::F32 };
    let rounding = match runner {
        Runner::Reference(Some(seed)) => Some((Rng::with_seed(seed), unit)),
        _ => None,
    };
    let mut case = Case {
        g: &g,
        random,
        devices: mix(seed, gpus),
        dtype,
        axes,
        pool: vec![],
        exact: vec![],
        inputs: vec![],
        names: 0,
        rounding,
    };
    let strategy = case.random.choice(SPLITS).filter(|_| case.random.u8(..4) == 0);
    let (outputs, update) = case.build(strategy.is_some());
    let feeds = || case.inputs.iter().map(|(input, array)| input.feed(array));

    // The second step reads what the first wrote, and the last call reads every variable.
    let (step, last) =
        ([&outputs[..], &[update]].concat(), [outputs[0].parameters(), vec![outputs[0]]].concat());
    let results = if let Runner::Placed(settings) = runner {
        let settings = match strategy {
            Some((split, count)) => (settings.clone().split(split.parse()?))
                .devices(Devices::new(case.devices[..count as usize].to_vec())),
            None => settings.clone().default_device(case.devices[0].clone()),
        };
        let hetr = settings.overlap(case.random.clone().bool()).precision(products).build()?;
        let (step, last) = (hetr.computation(step)?, hetr.computation(last.clone())?);
        [step.run(feeds())?, step.run(feeds())?, last.run(feeds())?]
    } else {
        let mut reference = Reference::new().precision(products);
        let mut run = |outputs: &[_]| reference.run(outputs.to_vec(), feeds());
        [run(&step)?, run(&step)?, run(&last)?]
    };
    let calls = results.iter().zip([&outputs, &outputs, &last]);
    let all = calls.flat_map(|(results, outputs)| outputs.iter().map(move |&own| (results, own)));
    let value = |(results, output): (_, Tensor)| {
        let tolerance = if output.dtype() == dtype { tolerance } else { 0.0 };
        (values(results, output), Near { tolerance, floor })
    };
    Ok(all.map(value).collect())
}

fn distance(a: &[f64], b: &[f64]) -> f64 {
    let differences = a.iter().zip(b).filter(|(a, b)| a != b).map(|(a, b)| (a - b).abs());
    differences.fold(0.0, |most, own| if own.is_nan() { f64::INFINITY } else { most.max(own) })
}

/// A few graphs magnify rounding past any fixed tolerance. So a float that misses it may still be
/// off by as much as the reference itself moves when it is rounded otherwise. Rounding also
/// decides how near ties are sorted, so an integer may be one that the reference then gives in that
/// place. Returns whether the case needs either.
fn run_case(seed: u64, settings: &Builder, gpus: u32) -> Result<bool, String> {
    let answer = |runner| answer(seed, gpus, runner).map_err(|error| error.to_string());
    let (actual, expected) = (answer(Runner::Placed(settings))?, answer(Runner::Reference(None))?);
    let is_near = |&at: &usize| {
        let (expected, Near { tolerance, floor }) = &expected[at];
        is_close_above(&actual[at].0, expected, *tolerance, *floor)
    };
    let missed = Vec::from_iter((0..expected.len()).filter(|at| !is_near(at)));
    if missed.is_empty() {
        return Ok(false);
    }
    let others = (0..ROUNDINGS).map(|seed| answer(Runner::Reference(Some(seed))));
    let others = others.collect::<Result<Vec<_>, _>>()?;
    for at in missed {
        let (actual, (expected, near)) = (&actual[at].0, &expected[at]);
        let spread =
            others.iter().map(|other| distance(&other[at].0, expected)).fold(0.0, f64::max);
        let off = distance(actual, expected);
        let is_given = |(place, own)| {
            let mut all = others.iter().map(|other| &other[at].0).chain([expected]);
            all.any(|values| values.get(place) == Some(own))
        };
        let is_rounding = if near.tolerance > 0.0 {
            spread.is_finite() && off <= 2.0 * spread
        } else {
            actual.iter().enumerate().all(is_given)
        };
        if actual.len() != expected.len() || !is_rounding {
            return Err(format!(
                "value {at} is off by {off:e}, and rounding moves it by {spread:e}: {actual:.300}, not {expected:.300}",
                actual = format!("{actual:?}"),
                expected = format!("{expected:?}"),
            ));
        }
    }
    if hetr::rank() == 0 {
        println!("case {seed} magnifies rounding");
    }
    Ok(true)
}

on_both_launchers!(any_placement_gives_the_reference_answer);
fn any_placement_gives_the_reference_answer(launcher: Launcher) {
    run_cases(if launcher == Launcher::Threads { 0..500 } else { 500..540 }, builder(launcher), 0);
}

pub fn run_cases(seeds: Range<u64>, settings: Builder, gpus: u32) {
    let (magnifying, most) = (Cell::new(0), 1 + chosen_seeds(seeds.clone()).count() / 1000);
    let count = |magnifies| magnifying.set(magnifying.get() + usize::from(magnifies));
    for_each_seed(seeds, |seed| run_case(seed, &settings, gpus).map(count));
    assert!(magnifying.get() <= most, "{magnifying:?} cases miss their tolerance");
}

pub fn chosen_seeds(usual: Range<u64>) -> Range<u64> {
    std::env::var("HETR_SEEDS").map_or(usual, |range| {
        let (first, end) = range.split_once("..").expect("HETR_SEEDS is FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    })
}

/// It goes on after a failure, so that a long run shows them all.
pub fn for_each_seed(seeds: Range<u64>, case: impl Fn(u64) -> Result<(), String>) {
    let fails = |&seed: &u64| {
        let outcome = std::panic::catch_unwind(AssertUnwindSafe(|| case(seed)));
        let outcome = outcome.unwrap_or(Err("it panicked".into()));
        outcome.inspect_err(|problem| println!("case {seed} fails: {problem}")).is_err()
    };
    let failed = Vec::from_iter(chosen_seeds(seeds).filter(fails).take(50));
    assert!(failed.is_empty(), "cases {failed:?} fail");
}
