//! Convolution and pooling with seeded random windows, against the reference interpreter.

use fastrand::Rng;
use hetr::{Axis, Device, Devices, Graph, Launcher, Tensor, Window};
use hetr_graph::program::{Fused, Kernel, Step};
use hetr_graph::{Binding, Function};
use hetr_passes::{Homes, Plan, device_assign, prepare};

use crate::common::*;

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// A window that fits on `space` whatever the lengths.
fn window<'g>(random: &mut Rng, space: &[Axis<'g>]) -> Window<'g> {
    let side = |&axis: &Axis<'g>| {
        let (size, dilation) = (random.usize(1..4), pick(random, &[1, 1, 2]));
        let before = random.usize(0..=(size - 1) * dilation);
        (Window::new(axis, size).stride(pick(random, &[1, 1, 2, 3])).dilation(dilation))
            .uneven_padding(before, (size - 1) * dilation - before)
    };
    space.iter().map(side).reduce(Window::and).unwrap()
}

/// Small multiples of a quarter, so that sums are exact and ties are real and frequent.
fn quarters(random: &mut Rng) -> impl Iterator<Item = f32> + use<> {
    let mut random = random.fork();
    std::iter::repeat_with(move || f32::from(random.i8(-4..=4)) / 4.0)
}

fn weights<'g>(g: &'g Graph, random: &mut Rng, name: &str, axes: &[Axis<'g>]) -> Tensor<'g> {
    variable(g, name, axes, quarters(random))
}

/// A convolution, what usually follows one, and all the gradients, on two sizes of image.
pub fn check_layer(seed: u64, devices: Devices) {
    let (g, random) = (Graph::new(), &mut Rng::with_seed(seed));
    let groups = pick(random, &[1, 1, 2, 5]);
    let [inputs, outputs] = [(); 2].map(|()| pick(random, &[1, 2, 3]));
    let (channel, feature) = (g.axis("in", groups * inputs), g.axis("out", groups * outputs));
    let names = &["y", "x", "z"][..pick(random, &[1, 2, 2, 3])];
    let space: Vec<_> = names.iter().map(|name| g.open_axis(name)).collect();
    let batch = [g.axis("batch", 2), g.axis("frame", 2)];
    let mut axes = [&batch[..random.usize(0..3)], &space].concat();
    let channel_at = pick(random, &[axes.len(), axes.len() - space.len(), 0]);
    axes.insert(channel_at, channel);

    // With three devices, the shards of a short axis are uneven or empty.
    let split = pick(random, &["batch", "in", "out", "y"]);
    let (image, outputs) = g.on(devices.parallel(split), || {
        let (image, taps) = (g.input::<f32>("image", &axes[..]), window(random, &space));
        let mut filter_axes = [taps.axes(), vec![g.axis("in", inputs), feature]].concat();
        if random.bool() {
            random.shuffle(&mut filter_axes);
        }
        let filter = weights(&g, random, "filter", &filter_axes);
        let bias = weights(&g, random, "bias", &[feature]);
        let mut y = image.convolve(filter, &taps, channel);
        let residual = (image * image).convolve(filter, &taps, channel).abs();
        let mut outputs = Vec::new();
        for step in 0..4 {
            if random.u8(..4) > [0, 1, 0, 2][step] {
                y = [y + bias, residual + y, y.relu(), y.minimum(1.5)][step];
            }
            outputs.extend((random.u8(..8) == 0).then_some(y));
        }
        let places: Vec<_> =
            y.axes().into_iter().filter(|axis| names.contains(&&*axis.name())).collect();
        let pool = window(random, &places);
        let pooled = if random.u8(..4) > 0 { y.max_pool(&pool) } else { y.average_pool(&pool) };
        let loss = (pooled * (pooled + 1.0)).sum(pooled.axes());
        outputs.extend([pooled, loss.gradient(image)]);
        outputs.extend(loss.parameters().into_iter().map(|weights| loss.gradient(weights)));
        (image, outputs)
    });

    let hetr = transformer(Launcher::Threads);
    for _ in 0..2 {
        let open = |axis: &Axis| axis.len().unwrap_or_else(|| random.usize(1..9 - 2 * names.len()));
        let pixels = array(&axes.iter().map(open).collect::<Vec<_>>(), quarters(random));
        assert_same_as_reference(&hetr, &outputs, &[], 1, || vec![image.feed(&pixels)]);
    }
}

#[test]
fn random_layers_on_one_device() {
    (0..60).for_each(|seed| check_layer(seed, Devices::cpu([0])));
}

#[test]
fn random_layers_on_three_devices() {
    (100..130).for_each(|seed| check_layer(seed, Devices::cpu(0..3)));
}

/// What one CPU runs for `outputs`.
fn steps_of(outputs: &[Tensor]) -> Vec<Step> {
    let module = Function::of(outputs).unwrap().bind(&Binding::new(), Default::default()).unwrap();
    let (hints, device) = (module.hints(), Device::cpu(0));
    let placed =
        device_assign(&prepare(&module, &hints), &hints, &device, &Homes::default(), &|_| None);
    let target = (hetr_backends::capabilities(device.kind()).unwrap(), device);
    Plan::new(&placed, vec![target], false).unwrap().parts.remove(0).program.steps
}

/// Its fused kernels that have this many positions.
fn passes_over(positions: usize, outputs: &[Tensor]) -> Vec<Fused> {
    let fused = |step| match step {
        Step::Kernel(Kernel::Fused(fused))
            if fused.shape.iter().product::<usize>() == positions =>
        {
            Some(fused)
        }
        _ => None,
    };
    steps_of(outputs).into_iter().filter_map(fused).collect()
}

#[test]
fn the_results_of_an_op_are_one_call_and_a_low_precision_weight_is_read_as_it_is() {
    let g = Graph::new();
    let (row, inner, column) = (g.axis("row", 2), g.axis("inner", 3), g.axis("column", 5));
    let weight = g.variable::<hetr::bf16>("weight", [inner, column], hetr::Init::Zeros);
    let x = g.input::<f32>("x", [row, inner]);
    let (values, positions) = x.dot(weight.cast(hetr::DType::F32)).top_k(column, 2);
    let steps = steps_of(&[values, positions]);
    let summaries = Vec::from_iter(steps.iter().map(|step| step.summary().what));
    assert_eq!(summaries, ["matmul 2×3, 3×5 → 2×5", "top-k 2×5 → 2×2, 2×2"]);
}

#[test]
fn layers_make_no_needless_pass_over_memory_in_either_layout() {
    for is_channels_first in [false, true] {
        let (g, random) = (Graph::new(), &mut Rng::with_seed(0));
        let (batch, y, x) = (g.axis("batch", 2), g.axis("y", 6), g.axis("x", 8));
        let (colour, feature) = (g.axis("colour", 3), g.axis("feature", 5));
        let axes = if is_channels_first { [batch, colour, y, x] } else { [batch, y, x, colour] };
        let (image, window) =
            (weights(&g, random, "image", &axes), Window::new([y, x], 3).padding(1));
        let filter =
            weights(&g, random, "filter", &[window.axes(), vec![colour, feature]].concat());
        let bias = weights(&g, random, "bias", &[feature]);
        let residual = image.convolve(filter * 2.0, &window, colour);
        let sums = image.convolve(filter, &window, colour) + bias;
        let size = shape(&sums.axes()).iter().product();
        let pooled = [sums.relu(), (sums + residual).clamp(0.0, 6.0), sums.tanh()]
            .map(|activations| activations.max_pool(&Window::new([y, x], 2)));

        let loss = (pooled[0] * pooled[0]).sum(pooled[0].axes());
        let gradients = [filter, bias].map(|weights| loss.gradient(weights));
        assert_eq!(passes_over(size, &gradients), []);
        assert_eq!(passes_over(size, &pooled[1..2]), []);
        assert_eq!(passes_over(size, &pooled[2..]), []);
        for outputs in [&gradients[..], &pooled[1..2], &pooled[2..]] {
            assert_same_as_reference(&transformer(Launcher::Threads), outputs, &[], 1, Vec::new);
        }
    }
}

/// The first takes Winograd's method, and the second does not. The sums are exact.
#[test]
fn a_filter_laid_out_as_in_pytorch_gives_the_same_sums() {
    for stride in [1, 2] {
        let (g, random) = (Graph::new(), &mut Rng::with_seed(0));
        let [y, x, channel, feature] = [("y", 13), ("x", 14), ("channel", 70), ("feature", 67)]
            .map(|(name, len)| g.axis(name, len));
        let window = Window::new([y, x], 3).stride(stride).padding(1);
        let image = weights(&g, random, "image", &[y, x, channel]);
        let filter =
            weights(&g, random, "filter", &[vec![feature, channel], window.axes()].concat());
        let last = g.variable_from(
            "last",
            filter.transpose([window.axes(), vec![channel, feature]].concat()),
        );
        let [first, last] = evaluate(
            &hetr::Transformer::new(),
            [filter, last].map(|filter| image.convolve(filter, &window, channel)),
        );
        assert!(first == last && first.iter().any(|&sum| sum != 0.0));
    }
}
