//! Layers, optimizers and whole models against PyTorch, whose answers `fixtures/pytorch.py` wrote.

use std::collections::HashMap;
use std::ops::ControlFlow;

use hetr::data::{Arrays, Loader};
use hetr::ndarray::{ArrayD, Axis as Along};
use hetr::nn::{Attention, BatchNorm, Convolution, RmsNorm};
use hetr::optim::{Adam, AdamW, Optimizer, Schedule, Sgd};
use hetr::train::Fit;
use hetr::{
    Axis, DType, Device, Devices, Graph, Mode, Precision, Reference, Tensor, Transformer, Window,
};

use crate::classifiers::{CLASSES, Model, SIDE};
use crate::common::*;
use crate::gpt::{SMALL, gpt};

fn expected(name: &str) -> Vec<f64> {
    let all: HashMap<String, Vec<f64>> =
        serde_json::from_str(include_str!("fixtures/pytorch.json")).unwrap();
    all[name].clone()
}

/// Values in -1..1, from SplitMix64.
fn draw(name: &str, shape: &[usize]) -> ArrayD<f32> {
    let seed =
        name.bytes().rev().fold(0u32, |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    let value = |at: u64| {
        let x = (at + (u64::from(seed) << 32)).wrapping_mul(0x9E3779B97F4A7C15);
        let x = (x ^ x >> 30).wrapping_mul(0xBF58476D1CE4E5B9);
        let x = (x ^ x >> 27).wrapping_mul(0x94D049BB133111EB);
        (x >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    array(shape, (0..).map(value))
}

fn drawn<'g>(name: &str, axes: &[Axis<'g>]) -> Tensor<'g> {
    axes[0].graph().constant(&draw(name, &shape(axes)), axes)
}

fn classes(name: &str, count: usize, shape: &[usize]) -> ArrayD<i64> {
    draw(name, shape).mapv(|x| ((x + 1.0) / 2.0 * count as f32) as i64)
}

fn first_value(weight: Tensor) -> ArrayD<f32> {
    let value = draw(&weight.name(), &shape(&weight.axes()));
    let scale = if value.len() > 1000 { 0.05 } else { 0.3 };
    value * scale + f32::from(weight.name().contains("norm.weight"))
}

fn set_weights(hetr: &Transformer, loss: Tensor) {
    loss.parameters()
        .into_iter()
        .for_each(|weight| hetr.set(weight, &first_value(weight)).unwrap());
}

type Layer = for<'g> fn(Tensor<'g>, &[Axis<'g>]) -> Tensor<'g>;

/// The result and the gradients, on one device, with each axis split over three, and by the
/// reference interpreter, which runs each composite as its decomposition.
#[track_caller]
fn check(name: &str, lengths: &[usize], layer: Layer) {
    let names = ["batch", "a", "b", "c"];
    for split in [None].into_iter().chain(names[..lengths.len()].iter().map(Some)) {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let first = if gpus() > 0 { gpu(0) } else { Device::cpu(0) };
        let axes: Vec<_> =
            names.iter().zip(lengths).map(|(name, &len)| g.axis(name, len)).collect();
        let x = g.input::<f32>("x", &axes[..]);
        let devices = split.map_or(first.into(), |axis| Devices::cpu(0..3).parallel(axis));
        let y = g.on(devices, || layer(x, &axes));
        let weights = g.constant(&draw("y", &shape(&y.axes())), y.axes());
        let loss = (y * weights).sum(y.axes());
        set_weights(&hetr, loss);

        let mut targets = loss.parameters();
        targets.sort_by_key(|weight| weight.name());
        let gradients = [x]
            .into_iter()
            .chain(targets)
            .map(|target| loss.gradient(target).named(&format!("{}.gradient", target.name())));
        let outputs: Vec<_> = [y].into_iter().chain(gradients).collect();
        let fed = draw("x", lengths) * 3.0;
        let results = hetr.computation(outputs.clone()).unwrap().run([x.feed(&fed)]).unwrap();
        let interpreted = split.is_none().then(|| {
            let mut reference = Reference::new();
            for weight in loss.parameters() {
                let value = g.constant(&first_value(weight), weight.axes());
                reference.run([weight.assign(value)], []).unwrap();
            }
            reference.run(outputs.clone(), [x.feed(&fed)]).unwrap()
        });
        for results in [results].into_iter().chain(interpreted) {
            let mut expected = expected(name);
            for &output in &outputs {
                let actual = values(&results, output);
                let expected = Vec::from_iter(expected.drain(..actual.len()));
                // A bias on all keys changes no softmax, so its gradient is only rounding.
                let floor = if output.name().starts_with("mix.k.bias") { 0.1 } else { 0.0 };
                assert!(
                    is_close_above(&actual, &expected, 1e-5, floor),
                    "{actual:?} is not {expected:?}"
                );
            }
            assert!(expected.is_empty());
        }
    }
}

macro_rules! checks {
    ($($name:ident, $lengths:expr, $layer:expr;)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), &$lengths, $layer);
        }
    )*};
}

const IMAGES: [usize; 4] = [2, 4, 5, 6];
const VECTORS: [usize; 3] = [2, 3, 4];

fn channels<'g>(x: Tensor<'g>, count: usize) -> Axis<'g> {
    x.graph().axis("feature", count)
}

fn halving<'g>(axes: &[Axis<'g>]) -> Window<'g> {
    Window::new(&axes[2..], 3).stride(2).padding(1)
}

checks! {
    convolution, IMAGES, |x, n| Convolution::new("conv", &halving(n), n[1], channels(x, 2)).apply(x);
    grouped, IMAGES, |x, n| {
        let window = Window::new(n[2], 2).dilation(2).and(Window::new(n[3], 3).stride(3));
        Convolution::new("conv", &window, n[1], channels(x, 6)).groups(2).apply(x)
    };
    depthwise, IMAGES, |x, n| {
        Convolution::new("conv", &Window::new(&n[2..], 4), n[1], n[1]).groups(4).apply(x)
    };
    max_pool, IMAGES, |x, n| x.max_pool(&halving(n));
    tied_max_pool, IMAGES, |x, n| (x - x.detach() + x.floor()).max_pool(&Window::new(&n[2..], 2));
    average_pool, IMAGES, |x, n| x.average_pool(&halving(n));
    batch_norm, [3, 4, 2, 2], |x, n| BatchNorm::new("norm", n[1]).apply(x);
    rms_norm, VECTORS, |x, n| RmsNorm::new("norm", n[2]).apply(x);
    cumulative_sum, VECTORS, |x, n| x.cumulative_sum(n[1]);
    argmax, VECTORS, |x, n| {
        x * x.floor().argmax(n[2]).cast(DType::F32) + x.floor().argmin(n[1]).cast(DType::F32)
    };
    log_softmax, VECTORS, |x, n| (x * 30).log_softmax(n[1]);
    leaky_relu, VECTORS, |x, _| x.leaky_relu(0.1);
    elu, VECTORS, |x, _| (x * 40).elu(0.7);
    silu, VECTORS, |x, _| x.silu();
    exact_gelu, VECTORS, |x, _| x.exact_gelu();
    softplus, VECTORS, |x, _| (x * 40).softplus() + x.softplus();
    squared_error, VECTORS, |x, n| x.squared_error(drawn("target", n));
    huber_error, VECTORS, |x, n| x.huber_error(drawn("target", n), 1.5);
    binary_cross_entropy, VECTORS, |x, n| (x * 9).binary_cross_entropy(drawn("target", n).abs());
    masked_cross_entropy, VECTORS, |x, n| {
        let labels = constant(x.graph(), &n[..2], [3, -100, 0, 1, -100, 2]);
        x.masked_cross_entropy(labels, n[2], labels.ge(0))
    };
    attention, VECTORS, |x, n| Attention::new("mix", n[1], n[2], 2).causal().apply(x);
    cross_attention, VECTORS, |x, n| {
        let axes = [n[0], x.graph().axis("a", 5), n[2]];
        let visible = constant(x.graph(), &axes[..2], [1, 1, 0, 1, 0, 1, 0, 1, 1, 1]).gt(0);
        Attention::new("mix", n[1], n[2], 2).attend(x, drawn("source", &axes), Some(visible))
    };
}

/// Each of `functions` of `x`, joined along its last axis.
fn stacked<'g>(x: Tensor<'g>, functions: &[fn(Tensor<'g>) -> Tensor<'g>]) -> Tensor<'g> {
    x.graph().concat(functions.iter().map(|function| function(x)), x.axes()[2])
}

/// Whole numbers, and so many ties, with a slope of one.
fn tied(x: Tensor) -> Tensor {
    x - x.detach() + x.floor()
}

fn ranked<'g>((values, positions): (Tensor<'g>, Tensor<'g>)) -> Tensor<'g> {
    values * (positions + 1).cast(DType::F32)
}

fn picks<'g>(x: Tensor<'g>, picks: &[i64]) -> Tensor<'g> {
    constant(x.graph(), &[x.graph().axis("pick", picks.len())], picks.iter().copied())
}

/// The sines of the first two elements along `axis`, as rows for two picks.
fn rows<'g>(x: Tensor<'g>, axis: Axis<'g>) -> Tensor<'g> {
    x.slice(axis, 0..2).sin().rename(axis, x.graph().axis("pick", 2))
}

mod core_ops {
    use super::*;

    checks! {
        smooth, VECTORS, |x, _| stacked(x, &[Tensor::exp, Tensor::exp_m1, Tensor::erf, Tensor::atan, Tensor::sin]);
        bounded, VECTORS, |x, _| stacked(x, &[Tensor::cos, Tensor::tanh, Tensor::sigmoid]);
        gelu, VECTORS, |x, _| x.gelu();
        positive, VECTORS, |x, _| stacked(x.abs(), &[Tensor::sqrt, Tensor::log, Tensor::log_1p]);
        steps_and_signs, VECTORS, |x, _| -x * (x.floor() + x.round() + x.sign());
        quotients, VECTORS, |x, _| x / (x.cos() + 2) + x % (x.sin() + 2);
        powers, VECTORS, |x, _| (x.abs() + 0.5).pow(x.sin());
        choices, VECTORS, |x, n| x.maximum(x.sin()) * x.lt(1).select(x.minimum(drawn("other", n)), x * x);
        reductions, VECTORS, |x, n| x.sum(n[1]) * x.max(n[1]) + x.floor().min(n[1]) * x.mean(n[1]);
        tied_maximum, VECTORS, |x, n| tied(x).max(n[2]);
        contraction, VECTORS, |x, n| x.contract(x.sin().rename(n[1], n[1].renamed("c")), n[2]);
        rearranged, VECTORS, |x, n| {
            let flat = x.flatten([n[2], n[1]], "flat");
            flat.slice(flat.axes()[1], 2..9).pad(flat.axes()[1], 1, 2)
        };
        softmax, VECTORS, |x, n| x.softmax(n[1]);
        layer_norm, VECTORS, |x, n| x.layer_norm(n[2], 0.01);
        cross_entropy, VECTORS, |x, n| x.cross_entropy(constant(x.graph(), &n[..2], [3, 0, 3, 1, 2, 0]), n[2]);
        gather, VECTORS, |x, n| x.gather(n[2], picks(x, &[3, 0, 3]));
        scatter, VECTORS, |x, n| x.scatter(n[2], picks(x, &[3, 0]), rows(x, n[2]));
        scatter_add, VECTORS, |x, n| x.scatter_add(n[2], picks(x, &[1, 1]), rows(x, n[2]));
        full_attention, VECTORS, |x, n| x.attention(x.sin(), x.cos(), n[1], n[2]);
        causal_attention, VECTORS, |x, n| x.causal_attention(x.sin(), x.cos(), n[1], n[2]);
        attention_at, VECTORS, |x, n| {
            x.attention_at(constant(x.graph(), &[n[1]], [1i64, 0, 2]), x.sin(), x.cos(), n[1], n[2])
        };
        sort, [2, 21, 3], |x, n| ranked(tied(x).sort(n[1]));
        sort_descending, [2, 3, 16], |x, n| ranked(tied(x).sort_descending(n[2]));
        top_k, [2, 11, 3], |x, n| ranked(tied(x).top_k(n[1], 3));
        upsample, [2, 2, 3, 2], |x, n| x.upsample(&n[2..], 2);
        upsample_linear, [2, 2, 3, 2], |x, n| x.upsample_linear(&n[2..], 3);
        transposed, [2, 4, 2, 3], |x, n| {
            let window = Window::new(&n[2..], 3).stride(2).uneven_padding(1, 0);
            Convolution::new("up", &window, n[1], channels(x, 2)).transposed().apply(x)
        };
        grouped_transposed, [2, 4, 2, 3], |x, n| {
            let window = Window::new(&n[2..], 3).stride(3).dilation(2);
            Convolution::new("up", &window, n[1], channels(x, 2)).groups(2).transposed().apply(x)
        };
        convolution_in_two_batch_axes, IMAGES, |x, n| {
            Convolution::new("conv", &Window::new(n[3], 3), n[1], channels(x, 2)).apply(x)
        };
    }
}

#[test]
fn twenty_steps_in_bf16_round_where_pytorch_does() {
    for devices in [
        Devices::cpu([0]),
        Devices::cpu(0..3).parallel("batch"),
        Devices::cpu(0..2).parallel("hidden"),
    ] {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let [batch, input, hidden, class] =
            [("batch", 32), ("input", 24), ("hidden", 40), ("class", 10)]
                .map(|(name, len)| g.axis(name, len));
        let loss = g.on(devices, || {
            let [up, bias, down] =
                [("up", &[input, hidden][..]), ("bias", &[hidden]), ("down", &[hidden, class])]
                    .map(|(name, axes)| {
                        g.variable_from(name, (drawn(name, axes) * 0.3).cast(DType::BF16))
                    });
            let x = drawn("x", &[batch, input]).cast(DType::BF16);
            let labels = g.constant(&classes("labels", 10, &[32]), batch);
            (x.dot(up) + bias).relu().dot(down).cross_entropy(labels, class).mean(batch)
        });
        let step =
            hetr.computation([loss, AdamW::new(1e-2).weight_decay(0.01).minimize(loss)]).unwrap();
        let losses = Vec::from_iter((0..20).flat_map(|_| values(&step.run([]).unwrap(), loss)));
        assert!(is_close(&losses, &expected("bf16_steps"), 2e-5), "{losses:?}");
        assert!(!is_close(&losses, &expected("f32_steps"), 2e-4), "{losses:?}");
    }
}

#[test]
fn causal_attention_with_a_mask_that_hides_nothing_is_the_same() {
    check("attention", &VECTORS, |x, n| {
        Attention::new("mix", n[1], n[2], 2).causal().attend(x, x, Some(x.graph().iota(n[1]).ge(0)))
    });
}

#[test]
fn batch_norm_evaluates_with_what_it_learnt() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let axes = [g.axis("batch", 3), g.axis("channel", 4), g.axis("y", 2), g.axis("x", 2)];
    let x = g.input::<f32>("x", axes);
    let y = g.on(Devices::cpu(0..2).parallel("batch"), || {
        BatchNorm::new("norm", axes[1]).momentum(0.3).apply(x)
    });
    set_weights(&hetr, y);
    let (train, fed) =
        (hetr.computation_in(Mode::Train, [y]).unwrap(), draw("x", &shape(&axes)) * 3.0);
    [&fed, &(&fed * 2.0 + 1.0)].into_iter().for_each(|fed| drop(train.run([x.feed(fed)]).unwrap()));
    let eval = hetr.computation([y]).unwrap();
    for _ in 0..2 {
        assert_close(&values(&eval.run([x.feed(&fed)]).unwrap(), y), &expected("batch_norm_eval"));
    }
}

#[test]
fn eight_steps_of_each_optimizer_and_schedule() {
    let optimizers: [(&str, Box<dyn Optimizer>); 6] = [
        ("nesterov", Box::new(Sgd::new(0.02).nesterov(0.9).weight_decay(0.1))),
        ("adam", Box::new(Adam::new(0.1).weight_decay(0.3))),
        (
            "multipliers",
            Box::new(
                AdamW::new(0.1)
                    .weight_decay(0.5)
                    .scale_rate("body", 0.1)
                    .scale_decay("*.bias", 0.0),
            ),
        ),
        ("steps", Box::new(Sgd::new(Schedule::steps(0.05, 0.5, [2, 5])))),
        (
            "cosine",
            Box::new(AdamW::new(Schedule::cosine(0.1, 0.01, 6).warm_up(2)).weight_decay(0.2)),
        ),
        ("clipped", Box::new(Sgd::new(0.05).momentum(0.5).clip_norm(3.0))),
    ];
    for (name, optimizer) in optimizers {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let n = g.axis("n", 3);
        let make = |name| g.variable_from(name, drawn(name, &[n]));
        let a = g.on(Devices::cpu(0..2).parallel(n), || make("body.weight"));
        let b = g.on(Devices::cpu([2]), || make("head.bias"));
        let step =
            hetr.computation([optimizer.minimize(((a * 3).sin() * (b + 2)).sum(n))]).unwrap();
        (0..8).for_each(|_| drop(step.run([]).unwrap()));
        assert_close(&evaluate(&hetr, [a, b]).concat(), &expected(name));
    }
}

/// Ten steps of AdamW on two devices, in f32 and as under autocast.
fn check_losses(name: &str, loss: Tensor, batch: usize, data: &Arrays) {
    check_losses_in(Precision::F32, 1e-4, name, loss, batch, data);
    // PyTorch's own losses for the CNN move by 0.7% under autocast.
    check_losses_in(Precision::Bf16, 1e-2, &format!("{name}_autocast"), loss, batch, data);
}

fn check_losses_in(
    precision: Precision,
    tolerance: f64,
    name: &str,
    loss: Tensor,
    batch: usize,
    data: &Arrays,
) {
    let hetr = data_parallel(hetr::Launcher::Threads).precision(precision).build().unwrap();
    set_weights(&hetr, loss);
    let mut losses = Vec::new();
    let fit = Fit::new(loss, AdamW::new(1e-3)).loader(Loader::new(batch)).quiet().on_step(|step| {
        losses.push(step.metrics["loss"]);
        Ok(ControlFlow::Continue(()))
    });
    fit.run(&hetr, data).unwrap();
    let expected = expected(name);
    let worst = losses.iter().zip(&expected).map(|(a, e)| (a / e - 1.0).abs()).fold(0.0, f64::max);
    println!("{name}: the losses are within {worst:.1e} of PyTorch's");
    assert!(losses.len() == 10 && worst < tolerance, "{losses:?} is not {expected:?}");
}

#[test]
fn ten_steps_of_mlp_and_cnn() {
    for (name, model) in [("mlp", Model::Mlp), ("cnn", Model::Cnn)] {
        let (g, rows) = (Graph::new(), 10 * model.batch());
        let batch = g.open_axis("batch");
        let logits =
            model.logits(g.input::<f32>("images", [batch, g.axis("y", SIDE), g.axis("x", SIDE)]));
        let loss =
            logits.cross_entropy(g.input::<i64>("labels", batch), logits.axes()[1]).mean(batch);
        let labels = classes("labels", CLASSES, &[rows]);
        let picks: Vec<_> = labels.iter().map(|&label| label as usize).collect();
        let images =
            draw("images", &[rows, 28, 28]) + draw("means", &[10, 28, 28]).select(Along(0), &picks);
        check_losses(
            name,
            loss,
            model.batch(),
            &Arrays::new().with("images", &images).with("labels", &labels),
        );
    }
}

#[test]
fn ten_steps_of_gpt() {
    let (g, tokens) = (Graph::new(), classes("tokens", 256, &[80, 128]));
    let data = Arrays::new().with("tokens", &tokens).with("targets", &((&tokens * 7 + 1) % 256));
    check_losses("gpt", gpt(&g, SMALL).loss(), 8, &data);
}
