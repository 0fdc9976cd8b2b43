//! Graphs on GPUs, and across CPUs and GPUs. `scripts/test-cuda` runs these tests on emulated ones,
//! `scripts/test-wgpu` on a software driver and `scripts/gpu-check` on real ones. They set
//! `HETR_TEST_GPUS` or `HETR_TEST_WGPU` to how many there are.

use hetr::ndarray::{Array1, Array2, ArrayD};
use hetr::nn::BatchNorm;
use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::{
    Axis, Builder, DType, Device, Devices, Error, Feed, Graph, Init, Launcher, Tensor, Transformer,
};

use crate::common::*;
use crate::{convolution, gpt, onnx, random_graphs};

/// Runs some steps as `placed` says and on one CPU device, and compares `outputs`.
#[track_caller]
fn assert_same_as_cpu<'a>(
    placed: Builder,
    outputs: &[Tensor],
    updates: &[Tensor],
    tolerance: f64,
    feeds: impl Fn() -> Vec<Feed<'a>>,
) {
    let transformers = [placed.build().unwrap(), Transformer::new()];
    let steps =
        transformers.each_ref().map(|hetr| hetr.computation([outputs, updates].concat()).unwrap());
    for _ in 0..3 {
        let [actual, expected] = steps.each_ref().map(|step| step.run(feeds()).unwrap());
        for &output in outputs {
            let (actual, expected) = (values(&actual, output), values(&expected, output));
            assert!(is_close(&actual, &expected, tolerance), "{output:?} differs");
        }
    }
}

fn on_gpu() -> Builder {
    Transformer::builder().default_device(gpu(0))
}

fn random<'g>(g: &'g Graph, name: &str, axes: &[Axis<'g>]) -> Tensor<'g> {
    g.variable::<f32>(name, axes, Init::Uniform(1.0))
}

on_both_launchers!(
    any_mix_of_cpus_and_gpus_gives_the_reference_answer,
    ignore = "needs a GPU, or an emulated one"
);
fn any_mix_of_cpus_and_gpus_gives_the_reference_answer(launcher: Launcher) {
    let seeds = if launcher == Launcher::Threads { 0..60 } else { 60..70 };
    random_graphs::run_cases(seeds, builder(launcher), gpus());
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn long_axes_split_over_cpus_and_gpus_give_the_reference_answer() {
    crate::long_axes::random::run_cases(0..6, Launcher::Threads, gpus());
}

on_both_launchers!(
    a_gpu_and_a_cpu_share_a_batch_and_hold_identical_weights,
    ignore = "needs a GPU, or an emulated one"
);
fn a_gpu_and_a_cpu_share_a_batch_and_hold_identical_weights(launcher: Launcher) {
    let both = [gpu(0), Device::cpu(0)];
    let g = Graph::new();
    let (batch, feature, out) = (g.axis("batch", 8), g.axis("feature", 4), g.axis("out", 30));
    let x = g.input::<f32>("x", [batch, feature]);
    let (w, bias, loss) = g.on(Devices::new(both.clone()).parallel(batch).shares([6, 2]), || {
        // A CPU and a GPU round normal draws differently.
        let w = g.variable::<f32>("w", [feature, out], Init::Normal(0.5));
        let bias = random(&g, "bias", &[]);
        let y = x.dot(w) + bias;
        (w, bias, (y * y).mean([batch, out]))
    });
    let (data, hetr) = (noise(&[8, 4], 1).mapv(|x| x as f32), transformer(launcher));
    let update = Sgd::new(0.3).minimize(loss);
    let assert_copies_are_identical = || {
        // Each device reads the copy that it holds.
        let [there, here] = both.clone().map(|devices| g.on(devices, || [-w, -bias]));
        assert_eq!(evaluate(&hetr, there), evaluate(&hetr, here));
    };
    hetr.computation([loss]).unwrap().run([x.feed(&data)]).unwrap();
    assert_copies_are_identical();
    assert_same_as_reference(&hetr, &[loss, w, bias], &[update], 3, || vec![x.feed(&data)]);

    let step = hetr.computation([update]).unwrap();
    for _ in 0..20 {
        step.run([x.feed(&data)]).unwrap();
        assert_copies_are_identical();
    }
}

on_both_launchers!(
    a_transformer_trains_as_on_the_cpu_under_every_strategy,
    ignore = "needs a GPU, or an emulated one"
);
fn a_transformer_trains_as_on_the_cpu_under_every_strategy(launcher: Launcher) {
    let g = Graph::new();
    let model = gpt::gpt(&g, gpt::Size { layers: 2, width: 16, heads: 2, context: 8 });
    let (loss, mut random) = (model.loss(), fastrand::Rng::with_seed(0));
    let [x, y] =
        [(); 2].map(|()| Array2::from_shape_simple_fn((gpt::BATCH, 8), || random.i64(0..99)));
    let update = AdamW::new(0.01).epsilon(0.01).minimize(loss);
    let feeds = || vec![model.tokens.feed(&x), model.targets.feed(&y)];
    let second = if gpus() > 1 { gpu(1) } else { Device::cpu(0) };
    let pair = || builder(launcher).devices(Devices::new([gpu(0), second.clone()]));
    let placements = [
        builder(launcher).default_device(gpu(0)),
        builder(launcher).default_device(gpu(0)).offload(Device::cpu(0)),
        pair().split("data".parse().unwrap()),
        pair().split("fsdp".parse().unwrap()),
        pair().split("tensor".parse().unwrap()),
        builder(launcher)
            .devices(Devices::new([gpu(0), Device::cpu(0)]))
            .split("pipeline".parse().unwrap()),
    ];
    for placed in placements {
        assert_same_as_cpu(placed, &[loss], &[update], 1e-5, feeds);
    }
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn bf16_rounds_on_a_gpu_where_it_does_on_a_cpu() {
    let hetr = Transformer::builder().precision(hetr::Precision::Bf16).build().unwrap();
    let both = Devices::new([gpu(0), Device::cpu(0)]).parallel("width");
    [gpu(0).into(), both].into_iter().for_each(|on| crate::autocast::check_two_layers(&hetr, on));
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn tensors_of_many_blocks_give_what_the_cpu_gives() {
    let g = Graph::new();
    let (few, many, long) = (g.axis("few", 5), g.axis("many", 260), g.axis("long", 8192));
    let (longer, depth) = (g.axis("longer", 9001), g.axis("depth", 8));
    let (wide, wider) = (random(&g, "wide", &[few, long]), random(&g, "wider", &[few, longer]));
    let [q, k, v] = ["q", "k", "v"].map(|name| random(&g, name, &[many, few, depth]));
    let picks = (g.uniform::<f32>([few, longer]) * 260).cast(DType::I64);
    let results = [
        wide.softmax(long) * 8192,
        wide.layer_norm(long, 1e-5) * random(&g, "gain", &[long]) + random(&g, "shift", &[few]),
        wider.softmax(longer) * 9001,
        wider.max(few) * wider.mean([few, longer]),
        wide.transpose([long, few]).reshape([few, long]).gelu(),
        q.causal_attention(k, v, many, depth) + q.attention(v, k, many, depth),
        q.gather(many, picks).sum(depth).sin() * 0.1,
    ];
    for result in results {
        let loss = (result * result.cos()).sum(result.axes());
        let gradients = loss.parameters().into_iter().map(|parameter| loss.gradient(parameter));
        let outputs: Vec<_> = gradients.chain([result]).collect();
        assert_same_as_cpu(on_gpu(), &outputs, &[], 1e-4, Vec::new);
    }
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn convolution_and_pooling_give_the_reference_answer() {
    (0..8).for_each(|seed| convolution::check_layer(seed, gpu(0).into()));
    (8..12).for_each(|seed| convolution::check_layer(seed, Devices::new([gpu(0), Device::cpu(0)])));
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn loops_box_filters_trees_and_four_bit_weights_run_on_a_gpu() {
    onnx::loops::assert_loops_are_right(on_gpu, 2);
    onnx::detectors::assert_boxes_are_filtered(on_gpu());
    onnx::trees::assert_trees_add_up(on_gpu());
    onnx::tools::assert_saved_blocks_equal_the_plain_one(on_gpu);
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn uniform_draws_are_the_cpus_bit_for_bit_and_normal_ones_to_rounding() {
    let g = Graph::with_seed(7);
    let n = g.axis("n", 2000);
    let draws = [g.uniform::<f32>([n]), g.uniform::<f64>([n]), random(&g, "first", &[n])];
    assert_same_as_cpu(on_gpu(), &draws, &[], 0.0, Vec::new);
    assert_same_as_cpu(on_gpu(), &[g.normal::<f32>([n])], &[], 1e-6, Vec::new);
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn products_are_exact_in_f32_unless_tf32_is_asked_for_and_take_16_bit_floats() {
    let g = Graph::new();
    let (m, k, n) = (g.axis("m", 128), g.axis("k", 256), g.axis("n", 128));
    let (a, b) = (random(&g, "a", &[m, k]), random(&g, "b", &[k, n]));
    let [exact, plain, fast] = [Transformer::builder(), on_gpu(), on_gpu().tf32(true)]
        .map(|settings| evaluate(&settings.build().unwrap(), [a.dot(b)])[0].clone());
    assert!(is_close(&plain, &exact, 2e-6));
    let has_tf32 = gpu(0) == Device::gpu(0);
    assert!(is_close(&fast, &exact, 2e-3) && is_close(&fast, &exact, 2e-5) != has_tf32);
    for (dtype, tolerance) in [(DType::F16, 1e-3), (DType::BF16, 8e-3)] {
        let product = a.cast(dtype).dot(b.cast(dtype));
        assert_same_as_cpu(on_gpu(), &[product], &[], tolerance, Vec::new);
    }
}

on_both_launchers!(
    collectives_among_gpus_have_the_bits_of_those_among_cpus,
    ignore = "needs two GPUs or scripts/test-cuda"
);
fn collectives_among_gpus_have_the_bits_of_those_among_cpus(launcher: Launcher) {
    assert!(gpus() >= 2, "needs two GPUs");
    let results = [Devices::cpu(0..gpus()), Devices::new((0..gpus()).map(gpu))].map(|all| {
        let g = Graph::new();
        let (term, a, b) = (g.axis("term", gpus() as usize), g.axis("a", 3), g.axis("b", 7));
        let terms = g.on(all.clone().parallel(term), || random(&g, "x", &[term, a, b]));
        let [sum, most] = g.on(all.clone().parallel(term), || [terms.sum(term), terms.max(term)]);
        let [rows, columns] =
            [(a, sum), (b, sum * 2)].map(|(axis, x)| g.on(all.clone().parallel(axis), || -x));
        let whole = g.on(all, || [rows.abs(), columns.abs(), -most]);
        evaluate(&transformer(launcher), whole)
    });
    assert_eq!(results[0], results[1]);
}

on_both_launchers!(
    a_bad_index_on_a_gpu_changes_no_variable,
    ignore = "needs a GPU, or an emulated one"
);
fn a_bad_index_on_a_gpu_changes_no_variable(launcher: Launcher) {
    let g = Graph::new();
    let (entry, pick) = (g.axis("entry", 3), g.axis("pick", 2));
    let (table, picks) =
        (variable(&g, "table", &[entry], [1., 2., 3.]), g.input::<i64>("picks", [pick]));
    let update = Sgd::new(1.0).minimize(table.gather(entry, picks).sum(pick));
    let hetr = builder(launcher).default_device(gpu(0)).build().unwrap();
    let step = hetr.computation([update]).unwrap();
    // The later rounds are replayed from graphs.
    for _ in 0..3 {
        assert_fails_with(
            step.run([picks.feed(&Array1::from(vec![1i64, 3]))]),
            &["index 3 is out"],
        );
        step.run([picks.feed(&Array1::from(vec![0i64, 2]))]).unwrap();
    }
    assert_eq!(hetr.get::<f32>(table).unwrap(), array(&[3], [-2., 2., 0.]));
}

on_both_launchers!(
    a_missing_gpu_and_a_full_one_are_errors_that_lose_nothing,
    ignore = "needs a GPU, or an emulated one"
);
fn a_missing_gpu_and_a_full_one_are_errors_that_lose_nothing(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), builder(launcher).default_device(gpu(0)).build().unwrap());
    let kept = variable(&g, "kept", &[], [1.0]);
    hetr.set(kept, &ArrayD::from_elem(vec![], 5.0f32)).unwrap();
    assert_eq!(evaluate(&hetr, [-kept]), [[-5.0]]);
    let run = |output| hetr.computation([output]).and_then(|computation| computation.run([]));

    let missing = run(g.on(gpu(900), || -kept));
    assert!(matches!(missing, Err(Error::Backend { .. })));
    assert_fails_with(missing, &["gpu:900: there is no such GPU", "find"]);
    let huge = g.axis("huge", 1 << 40);
    let full = run(g.variable::<f32>("huge", [huge], Init::Zeros).sum(huge));
    assert_fails_with(full, &["gpu:0: out of GPU memory", "4.0 TiB", "free"]);
    assert_eq!(evaluate(&hetr, [kept + 1]), [[6.0]]);
}

on_both_launchers!(a_gpu_saves_and_loads_its_shard, ignore = "needs a GPU, or an emulated one");
fn a_gpu_saves_and_loads_its_shard(launcher: Launcher) {
    let (g, hetr, folder) = (Graph::new(), transformer(launcher), tempfile::tempdir().unwrap());
    let (a, b, path) = (g.axis("a", 2), g.axis("b", 3), folder.path().join("w.safetensors"));
    let both = Devices::new([gpu(0), Device::cpu(0)]).parallel(b);
    let w = g.on(both, || variable(&g, "w", &[a, b], [1., 2., 3., 4., 5., 6.]));
    let double = hetr.computation([w.assign(w * 2)]).unwrap();
    double.run([]).unwrap();
    hetr.save([w], &path).unwrap();
    double.run([]).unwrap();
    hetr.load([w], &path).unwrap();
    assert_eq!(evaluate(&hetr, [w]), [[2., 4., 6., 8., 10., 12.]]);
}

/// Needs no GPU: the plan says where everything is.
#[test]
fn offloading_leaves_running_statistics_with_their_layer() {
    let (g, hetr) = (Graph::new(), on_gpu().offload(Device::cpu(0)).build().unwrap());
    let (batch, channel) = (g.axis("batch", 4), g.axis("channel", 100));
    let y = BatchNorm::new("norm", channel).apply(g.input::<f32>("x", [batch, channel]));
    let update = Sgd::new(0.1).momentum(0.9).minimize(y.sin().sum([batch, channel]));
    let costs = hetr.computation([update]).unwrap().plan().unwrap().devices();
    // Two velocities, against the weight, the bias, the mean and the variance.
    assert_eq!([0, 1].map(|device| costs[device].variable_bytes / 400), [2, 4]);
}

/// Needs no GPU: the plan says where everything is.
#[test]
fn offloading_leaves_only_the_weights_on_the_gpu() {
    let g = Graph::new();
    let n = g.axis("n", 1000);
    let loss = random(&g, "w", &[n]).sin().sum(n);
    let update = AdamW::new(0.1).minimize(loss);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "[[place]]\nops = 'adamw'\ndevices = 'cpu:0'").unwrap();
    let variable_bytes = |settings: Builder| -> Vec<_> {
        let hetr = settings.build().unwrap();
        let plan = hetr.computation([update]).unwrap().plan().unwrap();
        plan.devices().iter().map(|cost| (cost.device.transformer(), cost.variable_bytes)).collect()
    };
    assert_eq!(variable_bytes(on_gpu()), [(gpu(0).transformer(), 12_008)]);
    for offloaded in [on_gpu().offload(Device::cpu(0)), on_gpu().placement(file.path())] {
        assert_eq!(
            variable_bytes(offloaded),
            [("cpu0".into(), 8008), (gpu(0).transformer(), 4000)]
        );
    }
}

/// Needs no GPU: the plan says where everything is.
#[test]
fn logits_over_an_odd_vocabulary_get_aligned_rows_on_a_gpu_alone() {
    let peak = |device: Device, words| {
        let g = Graph::new();
        let [row, width, word] =
            [("row", 512), ("width", 8), ("word", words)].map(|(name, len)| g.axis(name, len));
        let logits =
            g.input::<hetr::bf16>("x", [row, width]).dot(g.input::<hetr::bf16>("w", [width, word]));
        let hetr = Transformer::builder().default_device(device).build().unwrap();
        hetr.computation([logits.max(word)]).unwrap().plan().unwrap().devices()[0].peak_bytes
    };
    // 63 more columns of 512 rows, and not only of the 8 that `w` has.
    let growth = |device: Device| peak(device.clone(), 1088) - peak(device, 1025);
    assert!(growth(Device::gpu(0)) < 2000 && growth(Device::cpu(0)) > 60_000);
}

#[test]
#[ignore = "needs a GPU, or an emulated one"]
fn logits_with_aligned_rows_give_what_the_cpu_gives() {
    let g = Graph::new();
    let (row, width, word) = (g.axis("row", 260), g.axis("width", 16), g.axis("word", 1025));
    let (x, w) = (random(&g, "x", &[row, width]), random(&g, "w", &[word, width]));
    let loss = x.dot(w).cross_entropy(g.iota(row) * 3, word).mean(row);
    let outputs = [loss, loss.gradient(x) * 260, loss.gradient(w) * 260];
    let [actual, expected] = [on_gpu(), Transformer::builder()].map(|settings| {
        evaluate(&settings.precision(hetr::Precision::Bf16).build().unwrap(), outputs)
    });
    assert!(
        actual.iter().zip(&expected).all(|(actual, expected)| is_close(actual, expected, 2e-2))
    );
}
