//! Modes, frozen and shared parameters, and the low-precision dtypes.

use hetr::ndarray::arr0;
use hetr::nn::{Attention, BatchNorm, Convolution, Embedding, LayerNorm, Linear};
use hetr::optim::{AdamW, Optimizer, Schedule, Sgd};
use hetr::{
    DType, Device, Devices, Graph, Init, Launcher, Mode, Tensor, Transformer, Window, bf16, f16,
};

use crate::common::*;

fn names(tensors: Vec<Tensor>) -> String {
    tensors.iter().map(|tensor| tensor.name()).collect::<Vec<_>>().join(" ")
}

/// Three devices hold [1, 2, 3], [10] and nothing. The same again as three micro-batches.
fn batch_norm_takes_its_statistics_from_the_whole_batch(launcher: Launcher) {
    for in_turns in [false, true] {
        let (g, hetr) = (Graph::new(), transformer(launcher));
        let (batch, channel) = (g.axis("batch", 4), g.axis("channel", 1));
        let x = constant(&g, &[batch, channel], [1f32, 2.0, 3.0, 10.0]);
        let norm = || BatchNorm::new("norm", channel).epsilon(0.0).apply(x);
        let y = match in_turns {
            false => g.on(Devices::cpu(0..3).shares([3, 1, 0]).parallel(batch), norm),
            true => g.micro_batches(batch, [3, 1, 0], norm),
        };
        let results = hetr.computation_in(Mode::Train, [y]).unwrap().run([]).unwrap();
        assert_close(
            &values(&results, y),
            &[1.0, 2.0, 3.0, 10.0].map(|x| (x - 4.0) / 12.5f64.sqrt()),
        );
        let running = ["norm.running_mean", "norm.running_var"].map(|name| g.tensor(name).unwrap());
        assert_close(&evaluate(&hetr, running).concat(), &[0.4, 0.9 + 5.0 / 3.0]);
    }
}
on_both_launchers!(batch_norm_takes_its_statistics_from_the_whole_batch);

#[test]
fn a_convolutional_network_with_batch_norm_trains_alike_under_every_strategy() {
    let g = Graph::new();
    let (batch, y, x) = (g.open_axis("batch"), g.open_axis("y"), g.axis("x", 5));
    let (colour, inner, class) = (g.axis("colour", 2), g.axis("inner", 4), g.axis("class", 3));
    let (images, window) =
        (g.input::<f64>("images", [batch, colour, y, x]), Window::new([y, x], 3).padding(1));
    let mut h = images;
    for block in ["first", "second"] {
        h = g.scope(block, || {
            let up = Convolution::new("up", &window, colour, inner).apply(h);
            let up = BatchNorm::new("norm", inner).apply(up).silu().dropout(0.2);
            h + Convolution::new("down", &window, inner, colour).apply(up)
        });
    }
    let pooled = h.max_pool(&Window::new([y, x], 2)).mean([y, x]);
    let logits = Linear::new("out", colour, class).apply(pooled);
    let loss = logits.cross_entropy(g.iota(batch) % 3, class).mean(batch);
    let (update, fed) =
        (Sgd::new(0.3).momentum(0.5).clip_norm(0.2).minimize(loss), noise(&[5, 2, 4, 5], 1));

    let mut reference = hetr::Reference::new();
    let mut run = |outputs: &[_]| {
        values(&reference.run(outputs.to_vec(), [images.feed(&fed)]).unwrap(), outputs[0])
    };
    let expected = [run(&[loss, update]), run(&[loss, update]), run(&[logits])];
    for split in ["data", "tensor", "pipeline", "fsdp"] {
        let hetr = Transformer::builder()
            .devices(Devices::cpu(0..3))
            .split(split.parse().unwrap())
            .build()
            .unwrap();
        for (outputs, expected) in
            [&[loss, update][..], &[loss, update], &[logits]].iter().zip(&expected)
        {
            let results =
                hetr.computation(outputs.to_vec()).unwrap().run([images.feed(&fed)]).unwrap();
            assert_close(&values(&results, outputs[0]), expected);
        }
    }
}

#[test]
fn dropout_acts_in_training_alone() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let w = g.variable::<f32>("w", g.axis("n", 4000), Init::Constant(3.0));
    let (dropped, pinned) = (w.dropout(0.25), g.in_mode(Mode::Eval, || w.dropout(0.25)));
    assert_eq!(evaluate(&hetr, [dropped]), [[3.0; 4000]]);

    let [y, slope, pinned, none] =
        evaluate(&hetr, [dropped, dropped.sum(w.axes()).gradient(w), pinned, w.dropout(1.0)]);
    assert!((900..1100).contains(&y.iter().filter(|&&y| y == 0.0).count()));
    assert!(y.iter().all(|&y| y == 0.0 || y == 4.0));
    assert_close(&slope, &y.iter().map(|y| y / 3.0).collect::<Vec<_>>());
    assert_eq!((pinned, none), (vec![3.0; 4000], vec![0.0; 4000]));
}

#[test]
fn layers_name_share_and_freeze_their_parameters() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (batch, token, width) = (g.axis("batch", 3), g.axis("token", 5), g.axis("width", 2));
    let (table, square) =
        (Embedding::new("table", token, width), Linear::new("square", width, width));
    let x = g.scope("body", || square.apply(square.apply(table.apply(g.iota(batch)))));
    let logits = BatchNorm::new("norm", width).apply(x).dot(table.weight());
    let loss = logits.cross_entropy(g.iota(batch), token).mean(batch);
    assert_eq!(
        names(loss.parameters()),
        "body.table.weight body.square.weight body.square.bias norm.weight norm.bias"
    );

    let (frozen, free) = (table.weight().freeze(), g.tensor("body.square.weight").unwrap());
    assert_eq!(free.to_string(), "f32[width_in=2, width=2]");
    let before = evaluate(&hetr, [frozen, free]);
    hetr.computation([AdamW::new(0.1).minimize(loss)]).unwrap().run([]).unwrap();
    let after = evaluate(&hetr, [frozen, free]);
    assert!(before[0] == after[0] && before[1] != after[1]);
    assert!(!names(g.variables()).contains("adamw.body.table"));
    frozen.unfreeze();
    assert_eq!(loss.parameters().len(), 5);
}

#[test]
fn a_rate_follows_a_variable_that_is_set_between_steps() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (w, factor) = (variable(&g, "w", &[], [0.0]), variable(&g, "factor", &[], [1.0]));
    let step = hetr
        .computation([Sgd::new(Schedule::from(2.0).scaled_by(factor)).minimize(w * 1)])
        .unwrap();
    step.run([]).unwrap();
    hetr.set(factor, &arr0(0.25f32)).unwrap();
    step.run([]).unwrap();
    assert_eq!(evaluate(&hetr, [w]), [[-2.5]]);
}

#[test]
fn mistakes_in_layers_name_the_layer_and_the_callers_line() {
    type Mistake = for<'g> fn(Tensor<'g>, [hetr::Axis<'g>; 3]) -> Tensor<'g>;
    let mistakes: &[(Mistake, &str)] = &[
        (|x, [a, b, _]| Linear::new("it", b, a).apply(x), "already has an axis \"a\""),
        (|x, [a, _, c]| Linear::new("it", c, a.renamed("d")).apply(x), "has no axis \"c\""),
        (|x, [_, b, c]| Linear::new("it", c, b).apply(x), "has no axis \"c\""),
        (|x, [_, _, c]| LayerNorm::new("it", c).apply(x), "has no axis \"c\""),
        (|x, [_, b, _]| BatchNorm::new("it", b).apply(x.cast(DType::I32)), "not defined on i32"),
        (|x, [_, _, c]| BatchNorm::new("it", c).apply(x), "has no axis \"c\""),
        (|x, [a, b, _]| Attention::new("it", a, b, 2).apply(x), "b=3 does not divide into 2 heads"),
        (
            |x, [a, b, c]| Convolution::new("it", &Window::new(a, 1), b, c).groups(0).apply(x),
            "0 groups",
        ),
        (|x, [a, b, c]| Convolution::new("it", &Window::new(a, 1), b, c).groups(3).apply(x), "c=4"),
        (|x, [_, b, _]| [(); 2].map(|()| LayerNorm::new("it", b).apply(x))[1], "is taken"),
    ];
    for (mistake, problem) in mistakes {
        let g = Graph::new();
        let axes = [g.axis("a", 2), g.axis("b", 3), g.axis("c", 4)];
        mistake(g.input::<f32>("x", &axes[..2]), axes);
        assert_fails_with(g.check(), &["it.", "tests/it/layers.rs:", problem]);
    }
    let g = Graph::new();
    AdamW::new(0.1).scale_rate("haed", 0.5).minimize(variable(&g, "head.weight", &[], [1.0]) * 2);
    assert_fails_with(g.check(), &["\"haed\" matches no parameter", "head.weight"]);
    for (optimizer, problem) in
        [(AdamW::new(-1.0), "cannot be -1"), (AdamW::new(0.1).betas(0.9, 1.0), "betas [0.9, 1.0]")]
    {
        let g = Graph::new();
        optimizer.minimize(variable(&g, "w", &[], [1.0]) * 2);
        assert_fails_with(g.check(), &[problem]);
    }
}

#[test]
fn a_position_that_sees_only_padding_learns_nothing_of_later_ones() {
    let g = Graph::new();
    let (position, width) = (g.axis("position", 3), g.axis("width", 2));
    let x = constant(&g, &[position, width], (1..).map(|x| x as f32));
    let attention = Attention::new("it", position, width, 1).causal().no_bias();
    let [y] = evaluate(&Transformer::new(), [attention.attend(x, x, Some(g.iota(position).gt(0)))]);
    assert!(y[..2] == [0.0; 2] && y[2..].iter().all(|&y| y != 0.0));
}

#[test]
fn attention_drops_the_same_weights_forward_and_backward_and_on_any_devices() {
    let (rate, len) = (0.25, 24);
    let runs = [None, Some("head"), Some("position")].map(|split| {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let axes @ [head, position, depth] =
            [g.axis("head", 3), g.axis("position", len), g.axis("depth", len)];
        let [q, k] = [("q", 1), ("k", 2)].map(|(name, seed)| {
            variable(&g, name, &axes, noise(&[3, len, len], seed).mapv(|x| x as f32))
        });
        // With these values the result is the matrix of weights.
        let ones = (0..).map(|at| f32::from(at % len == at / len % len));
        let (v, visible) = (variable(&g, "v", &axes, ones), g.iota(position).lt(20));
        let with_gradients = |y: Tensor<'_>| {
            let loss = y.sin().sum(axes);
            evaluate(&hetr, [y, loss.gradient(q), loss.gradient(k), loss.gradient(v)])
        };
        let devices = split.map_or(Devices::cpu([0]), |axis| Devices::cpu(0..2).parallel(axis));
        let actual = with_gradients(g.on(devices, || {
            q.masked_attention([k, v], [position, depth], Default::default(), Some(visible), rate)
        }));

        let key = position.renamed("key");
        let kept = actual[0].iter().map(|&weight| f32::from(weight != 0.0));
        let kept = constant(&g, &[head, position, key], kept) / (1.0 - rate);
        let scores = q.contract(k.rename(position, key), depth) / (len as f64).sqrt();
        let weights = g.iota(key).lt(20).select(scores, scores - 1e9).softmax(key) * kept;
        let expected =
            with_gradients(weights.contract(v.rename(position, key), key).transpose(axes));
        actual.iter().zip(&expected).for_each(|(actual, expected)| assert_close(actual, expected));
        Vec::from_iter(actual[0].iter().map(|&weight| weight != 0.0))
    });
    let share = runs[0].iter().filter(|&&is_kept| is_kept).count() as f64 / (3 * len * 20) as f64;
    assert!((share - (1.0 - rate)).abs() < 0.04, "{share}");
    assert!(runs[0] == runs[1] && runs[0] == runs[2]);
}

#[test]
fn a_window_is_what_each_query_would_see_if_all_else_were_padding() {
    let (g, len) = (Graph::new(), 40);
    let (position, width) = (g.axis("position", len), g.axis("width", 8));
    let x = constant(&g, &[position, width], noise(&[len, 8], 1).mapv(|x| x as f32));
    let devices = [Device::cpu(0)].into_iter().chain((0..gpus().min(1)).map(gpu));
    for (device, is_causal) in devices.flat_map(|device| [(device.clone(), false), (device, true)])
    {
        let hetr = Transformer::builder().default_device(device).build().unwrap();
        let layer = Attention::new(&format!("layer{}", u8::from(is_causal)), position, width, 2);
        let layer = if is_causal { layer.causal() } else { layer };
        let queries = [0, 7, 39];
        let alone = queries.map(|query: usize| {
            let near = constant(&g, &[position], (0..len).map(|key| key.abs_diff(query) < 5));
            layer.attend(x, x, Some(near))
        });
        let [windowed, expected @ ..] =
            evaluate(&hetr, [layer.window(5).apply(x), alone[0], alone[1], alone[2]]);
        for (query, expected) in queries.iter().zip(&expected) {
            assert_close(&windowed[8 * query..][..8], &expected[8 * query..][..8]);
        }
    }
}

#[test]
fn attention_with_padding_and_dropout_stores_no_matrix_of_scores() {
    let (g, len) = (Graph::new(), 4096);
    let (position, width) = (g.axis("position", len), g.axis("width", 8));
    let (x, visible) = (g.input::<f32>("x", [position, width]), g.input::<bool>("seen", position));
    let y = Attention::new("it", position, width, 2).causal().dropout(0.1);
    let loss = y.attend(x, x, Some(visible)).sum([position, width]);
    for device in [Device::cpu(0), Device::gpu(0)] {
        let hetr = Transformer::builder().default_device(device).build().unwrap();
        let plan = hetr.computation([Sgd::new(0.1).minimize(loss)]).unwrap().plan().unwrap();
        assert!(plan.devices()[0].peak_bytes < len * len / 4, "{plan}");
    }
}

/// In 16 bits, 2048 + 1 is 2048 and 40000 + 40000 is infinite.
fn sixteen_bit_floats_accumulate_in_f32(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let (n, four) = (g.axis("n", 6000), g.axis("four", 4));
    let outputs = g.on(Devices::cpu(0..2).parallel(n).parallel(four), || {
        let (ones, bias) = (
            g.variable::<f16>("ones", n, Init::Constant(1.0)),
            g.variable::<bf16>("bias", [], Init::Zeros),
        );
        let large =
            variable(&g, "large", &[four], [40000.0, 40000.0, -40000.0, -39008.0]).cast(DType::F16);
        let slope = (bias + ones.cast(DType::BF16)).sum(n).gradient(bias);
        [
            ones.sum(n),
            ones.dot(ones),
            large.sum(four),
            large.abs().mean(four),
            slope,
            large.layer_norm(four, 0.0).abs().max(four).round(),
            ones.cumulative_sum(n).max(n),
        ]
    });
    assert!(outputs.iter().all(|output| output.dtype().size() == 2));
    assert_eq!(
        evaluate(&hetr, outputs).concat(),
        [6000.0, 6000.0, 992.0, 39744.0, 6016.0, 1.0, 6000.0]
    );
}
on_both_launchers!(sixteen_bit_floats_accumulate_in_f32);

#[test]
fn narrow_integers_wrap_and_u64_is_unsigned() {
    let g = Graph::new();
    let n = g.axis("n", 3);
    let (bytes, signed) =
        (constant(&g, &[n], [200u8, 100, 2]), constant(&g, &[n], [-128i8, 127, 1]));
    let huge = constant(&g, &[n], [u64::MAX, 1 << 63, 5]);
    let outputs = [
        bytes + bytes,
        bytes.sum(n),
        -signed,
        bytes.gather(n, bytes % 3),
        bytes ^ (bytes & (bytes - 1)),
        huge.gt(4).select(huge / 3 % 10, 0),
        huge.argmin(n),
    ];
    let expected = [
        &[144., 200., 4.][..],
        &[46.],
        &[-128., -127., -1.],
        &[2., 100., 2.],
        &[8., 4., 2.],
        &[5., 2., 1.],
        &[2.],
    ];
    assert_eq!(evaluate(&Transformer::new(), outputs), expected);
    assert_same_as_reference(&Transformer::new(), &outputs, &[], 1, Vec::new);
}

#[test]
fn a_model_in_bf16_learns_like_one_in_f32_and_keeps_less() {
    let trained = |compute: DType, stored: DType| {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let (batch, width) = (g.axis("batch", 512), g.axis("width", 16));
        let x = g.constant(&noise(&[512, 16], 1), [batch, width]).cast(compute);
        let layer =
            |h, n: usize| Linear::new(&n.to_string(), width, width).dtype(stored).apply(h).tanh();
        let loss =
            (0..8).fold(x, |h, n| h + layer(h, n)).squared_error(x.sin()).mean([batch, width]);
        let step = hetr.computation([loss, AdamW::new(0.01).minimize(loss)]).unwrap();
        assert_eq!(
            ["0.weight", "adamw.0.weight.v"].map(|name| g.tensor(name).unwrap().dtype()),
            [stored, DType::F32]
        );
        let losses: Vec<_> = (0..20).map(|_| values(&step.run([]).unwrap(), loss)[0]).collect();
        (losses[19] / losses[0], step.plan().unwrap().devices()[0].peak_bytes)
    };
    let (gain, peak) = trained(DType::F32, DType::F32);
    for stored in [DType::F32, DType::BF16] {
        let (narrow_gain, narrow_peak) = trained(DType::BF16, stored);
        assert!(
            gain < 0.1 && (narrow_gain / gain - 1.0).abs() < 0.2,
            "{narrow_gain} against {gain}"
        );
        assert!(narrow_peak < peak * 9 / 10, "{narrow_peak} against {peak}");
    }
}
