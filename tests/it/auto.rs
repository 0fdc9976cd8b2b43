//! Predictions, the search, and cluster files. Machines are described, so nothing depends on time.

use std::fs;

use hetr::ndarray::Array2;
use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::{Builder, Device, Devices, Error, Graph, Init, Launcher, Plan, Tensor, Transformer};
use tempfile::TempDir;

use crate::classifiers::{Model, SIDE};
use crate::common::*;
use crate::gpt::{self, Size};

/// Settings for hosts of one CPU device each, with these GFLOP/s and this network.
fn hosts(speeds: &[u32], network: &str) -> Builder {
    let host = |(speed, name)| {
        format!(
            "[[hosts]]\nname = '{name}'\nnetwork = {{ bandwidth = '{network}', latency = '10us' }}\n\
             cpu = {{ compute = '{speed} GFLOP/s', bandwidth = '{speed} GB/s' }}\n"
        )
    };
    described(&speeds.iter().zip('a'..).map(host).collect::<String>())
}

fn described(text: &str) -> Builder {
    let name = format!("cluster-{:016x}.toml", fastrand::u64(..));
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, text).unwrap();
    Transformer::builder().cluster(path)
}

fn training(loss: Tensor) -> [Tensor; 2] {
    [loss, AdamW::new(1e-3).minimize(loss)]
}

/// The prediction for a step of gpt, and the plan.
fn gpt_step(builder: Builder, batch: usize) -> hetr::Result<(hetr::Prediction, Plan)> {
    let (g, hetr) = (Graph::new(), builder.build()?);
    let loss = gpt::gpt(&g, Size { layers: 2, ..gpt::SMALL }).loss();
    let plan = hetr.computation(training(loss))?.plan_for(&[("batch", batch)])?;
    Ok((plan.predict()?, plan))
}

#[test]
fn a_product_and_a_sum_take_what_a_hand_works_out() {
    let (g, hetr) =
        (Graph::new(), hosts(&[100, 25], "1 GB/s").split("data".parse().unwrap()).build().unwrap());
    let [a, b, c] = ["a", "b", "c"].map(|name| g.axis(name, 1000));
    let pair: Devices = "cpu:0@a,cpu:0@b".parse().unwrap();
    let y = g.on(pair.parallel(b), || {
        let [x, w] = [("x", [a, b]), ("w", [b, c])]
            .map(|(name, axes)| g.variable::<f32>(name, axes, Init::Zeros));
        g.variable::<f32>("y", [a, c], Init::Zeros).assign(x.dot(w))
    });
    let prediction = hetr.computation([y]).unwrap().plan().unwrap().predict().unwrap();
    let milliseconds = |time: std::time::Duration| (time.as_secs_f64() * 1e3).round();
    let times = prediction
        .devices()
        .into_iter()
        .map(|time| [time.compute, time.transfer, time.waiting].map(milliseconds));
    // Each does 1 GFLOP and moves 16 MB, and sends half of 4 MB twice.
    assert_eq!(Vec::from_iter(times), [[10.0, 4.0, 30.0], [41.0, 4.0, 0.0]]);
    assert_eq!(milliseconds(prediction.time()), 45.0);
}

#[test]
fn inputs_and_results_cross_the_network_from_the_first_host() {
    let (g, settings) = (Graph::new(), || hosts(&[1, 1], "10 Mbit/s"));
    let (row, [a, b]) = (g.axis("row", 500), ["a", "b"].map(|name| g.axis(name, 1000)));
    let y = g.input::<f32>("x", [row, a]).dot(g.variable::<f32>("w", [a, b], Init::Zeros));
    let predict = |settings: Builder| {
        settings.build().unwrap().computation([y]).unwrap().plan().unwrap().predict().unwrap()
    };
    // Half of 1 GFLOP, and 1 MB each way at 1.25 MB/s.
    let split = predict(settings().split("data".parse().unwrap()));
    assert!((split.time().as_secs_f64() - 2.1).abs() < 0.1, "{split}");
    assert_eq!(predict(settings()).strategy(), "cpu:0@a alone");
}

#[test]
fn the_choice_follows_the_machine_and_no_fixed_split_beats_it() {
    for (speeds, network, expected) in [
        (&[100, 100][..], "100 GB/s", " on 2 devices"),
        (&[150, 50], "100 GB/s", " 3:1 on 2 devices"),
        (&[100, 100], "600 Mbit/s", "pipeline on 2 devices"),
        (&[100, 100], "1 Mbit/s", "cpu:0@a alone"),
        (&[1, 100, 100], "100 GB/s", " on 2 devices"),
    ] {
        let (chosen, _) = gpt_step(hosts(speeds, network), 8).unwrap();
        assert!(chosen.strategy().contains(expected), "{speeds:?} at {network}:\n{chosen}");
        assert!(
            chosen.to_string().contains("simulated") && chosen.to_string().contains("runners-up")
        );
        for split in ["data", "tensor", "pipeline", "fsdp"] {
            let (fixed, _) =
                gpt_step(hosts(speeds, network).split(split.parse().unwrap()), 8).unwrap();
            assert!(chosen.time() <= fixed.time().mul_f64(1.03), "{chosen}\n\n{fixed}");
        }
    }
}

#[test]
fn a_budget_is_kept_or_the_smallest_need_is_named() {
    let pair = || hosts(&[100, 100], "100 GB/s");
    let peak =
        |plan: &Plan| plan.devices().iter().map(|cost| cost.peak_bytes as u64).max().unwrap();
    let budget = peak(&gpt_step(pair().split("data".parse().unwrap()), 8).unwrap().1) / 2;
    let (chosen, plan) = gpt_step(pair().memory(budget), 8).unwrap();
    assert!(peak(&plan) <= budget, "{chosen}");

    let Err(Error::NothingFits { needed, .. }) = gpt_step(pair().memory(1 << 20), 8) else {
        panic!()
    };
    assert!(needed < budget);
    assert!(peak(&gpt_step(pair().memory(needed), 8).unwrap().1) <= needed);
}

#[test]
fn the_optimizer_of_a_full_gpu_goes_to_the_cpu() {
    let machine = |memory: &str| {
        described(&format!(
            "[[hosts]]\nname = 'a'\ncpu = {{ compute = '10 GFLOP/s', bandwidth = '10 GB/s', memory = '32 MiB' }}\n\
             gpu = {{ compute = '10 TFLOP/s', bandwidth = '1 TB/s', memory = '{memory}' }}"
        ))
    };
    assert_eq!(gpt_step(machine("1 GiB"), 1).unwrap().0.strategy(), "gpu:0@a alone");
    let (chosen, _) = gpt_step(machine("20 MiB"), 1).unwrap();
    assert!(chosen.strategy().ends_with("optimizer on cpu:0@a"), "{chosen}");
}

#[test]
fn a_fast_device_that_is_small_or_far_is_not_leant_on() {
    let host = |name, speed, memory, network| {
        format!(
            "[[hosts]]\nname = '{name}'\nnetwork = {{ bandwidth = '{network}', latency = '10us' }}\n\
             cpu = {{ compute = '{speed} GFLOP/s', bandwidth = '{speed} GB/s', memory = '{memory}' }}\n"
        )
    };
    let roomy = |name| host(name, 100, "1 GiB", "100 GB/s");
    let small = || described(&(host("small", 900, "1 MiB", "100 GB/s") + &roomy("a")));
    assert_eq!(gpt_step(small(), 8).unwrap().0.strategy(), "cpu:0@a alone");
    assert_fails_with(
        gpt_step(small().split("data".parse().unwrap()), 8),
        &["on cpu:0@small", "budget of 1.0 MiB"],
    );

    let (_, plan) = gpt_step(
        described(&(roomy("a") + &host("far", 100, "1 GiB", "1 Mbit/s") + &roomy("b"))),
        8,
    )
    .unwrap();
    assert_eq!(
        Vec::from_iter(plan.devices().iter().map(|cost| cost.device.to_string())),
        ["cpu:0@a", "cpu:0@b"]
    );
}

#[test]
fn a_pin_keeps_the_rules_that_were_given() {
    let (folder, pair) = (TempDir::new().unwrap(), || hosts(&[100, 100], "100 GB/s"));
    let path = folder.path().join("rules.toml");
    fs::write(&path, "[[place]]\nops = 'block1'\ndevices = 'cpu:0@b'").unwrap();
    let (chosen, plan) = gpt_step(pair().placement(&path), 8).unwrap();
    assert!(chosen.to_string().starts_with("as hinted, and any other ops by "), "{chosen}");
    fs::write(&path, chosen.to_placement()).unwrap();
    assert!(gpt_step(pair().placement(&path), 8).unwrap().1.to_text() == plan.to_text());
}

fn classifier(g: &Graph) -> Tensor<'_> {
    let batch = g.axis("batch", 6);
    let logits = Model::Cnn.logits(
        g.uniform::<f32>([batch, g.axis("y", SIDE), g.axis("x", SIDE)])
            * g.input::<f32>("gain", batch),
    );
    logits.cross_entropy(g.iota(batch), logits.axes()[1]).mean(batch)
}

#[test]
fn hybrid_and_recomputed_steps_give_the_answer_of_one_device() {
    let run = |builder: Builder| {
        let (g, hetr) = (Graph::new(), builder.build().unwrap());
        let loss = classifier(&g);
        let step = hetr.computation([loss, Sgd::new(0.1).minimize(loss)]).unwrap();
        let gain = counting(&[6]) / 6.0;
        let losses =
            [(); 3].map(|()| values(&step.run([hetr::Feed::new("gain", &gain)]).unwrap(), loss)[0]);
        let costs = step.plan().unwrap().devices().remove(0);
        (losses, costs.sent.values().sum::<usize>(), costs.flops)
    };
    let pair = |split: &str| {
        Transformer::builder().devices(Devices::cpu(0..2)).split(split.parse().unwrap())
    };
    let [alone, data, tensor, hybrid, again] = [
        Transformer::builder(),
        pair("data"),
        pair("tensor"),
        pair("hybrid"),
        pair("data").recompute(true),
    ]
    .map(run);
    [hybrid.0, again.0].iter().for_each(|losses| assert_close(losses, &alone.0));
    assert!(
        hybrid.1 < data.1.min(tensor.1) && again.2 > data.2,
        "{data:?} {tensor:?} {hybrid:?} {again:?}"
    );
}

#[test]
fn hints_stay_and_a_pinned_choice_gives_the_same_plan() {
    let (g, hetr) = (Graph::new(), hosts(&[100, 1], "1 Mbit/s").build().unwrap());
    let far: Device = "cpu:0@b".parse().unwrap();
    let x = g.input::<f32>("x", g.axis("batch", 8)).exp();
    let y = g.on(far.clone(), || x.tanh());
    let plan = hetr.computation([y]).unwrap().plan().unwrap();
    assert_eq!(plan.assignment(y).unwrap().devices(), [far]);

    let (folder, unequal) = (TempDir::new().unwrap(), || hosts(&[150, 50], "1 Gbit/s"));
    let (chosen, plan) = gpt_step(unequal(), 8).unwrap();
    let path = folder.path().join("pinned.toml");
    fs::write(&path, chosen.to_placement()).unwrap();
    assert!(gpt_step(unequal().placement(&path), 8).unwrap().1.to_text() == plan.to_text());
    assert_fails_with(
        gpt_step(unequal().placement(&path).micro_batches(2), 8),
        &["has a strategy"],
    );
}

on_both_launchers!(measured_devices_train_as_one_does);
fn measured_devices_train_as_one_does(launcher: Launcher) {
    let losses = |builder: Builder| {
        let (g, hetr) = (Graph::new(), builder.build().unwrap());
        let model = gpt::gpt(&g, Size { layers: 1, width: 32, heads: 2, context: 8 });
        let (loss, tokens) =
            (model.loss(), Array2::from_shape_fn((4, 8), |(row, at)| (row * at) as i64));
        let step = hetr.computation(training(loss)).unwrap();
        let losses = [(); 3].map(|()| {
            values(
                &step.run([model.tokens.feed(&tokens), model.targets.feed(&tokens)]).unwrap(),
                loss,
            )[0]
        });
        (losses, step.plan_for(&[("batch", 4)]).unwrap().predict().unwrap().to_string())
    };
    let auto =
        || builder(launcher).devices(Devices::cpu(0..3)).threads(1).split("auto".parse().unwrap());
    let (first, again) = (losses(auto()), losses(auto()));
    assert_close(&first.0, &losses(builder(launcher)).0);
    assert!(first == again && first.1.contains("from a calibration"), "{}\n{}", first.1, again.1);
}

/// Every release must read this file.
#[test]
fn a_plan_for_512_gpus_needs_none_of_them() {
    let (g, file) =
        (Graph::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/fixtures/cluster-v1.toml"));
    let hetr = Transformer::builder()
        .cluster(file)
        .split("data=64,tensor=8".parse().unwrap())
        .build()
        .unwrap();
    let loss = gpt::gpt(&g, Size { layers: 1, width: 4096, heads: 32, context: 2048 }).loss();
    let plan = hetr.computation(training(loss)).unwrap().plan_for(&[("batch", 512)]).unwrap();
    let text = plan.predict().unwrap().to_string();
    assert!(
        text.contains("simulated")
            && text.contains("gpu:0@node0")
            && text.contains("and 511 more devices"),
        "{text}"
    );
}

#[test]
fn a_mistake_in_a_cluster_file_is_named_with_its_line() {
    let good = "[[hosts]]\r\nname = 'a'\r\ncount = 2\r\ncpu = { compute = '1e2 GFLOPS', bandwidth = '9GiB/s' }\r\n";
    described(&format!("\u{feff}{good}")).build().unwrap();
    for (from, to, saying) in [
        ("9GiB/s", "9 GiB", "line 4: \"9 GiB\" is no positive quantity such as \"1.5 GB/s\""),
        ("9GiB/s", "9 mB/s", "line 4"),
        ("1e2", "-1", "line 4"),
        ("count = 2", "count = 0", "line 3: a count must be"),
        ("count", "cuont", "unknown field `cuont`"),
        ("'a'", "'a b'", "line 2: \"a b0\" is no host name"),
        ("[[hosts]]", "version = 2\n[[hosts]]", "only version 1, not 2"),
    ] {
        assert_fails_with(described(&good.replace(from, to)).build(), &[saying]);
    }
    assert_fails_with(
        described(&good.repeat(2)).build(),
        &["line 6: there are two hosts called a0"],
    );
    assert_fails_with(
        gpt_step(described(good).devices(Devices::cpu(0..2)), 8),
        &["has no cpu:0", "cpu:0@a0"],
    );

    let (sample, mut random) =
        (include_str!("fixtures/cluster-v1.toml"), fastrand::Rng::with_seed(0));
    let reads = |_: &_| {
        let text = mutated(sample.as_bytes(), b"019e-.\"={}", &mut random);
        String::from_utf8_lossy(&text).parse::<hetr_passes::auto::Machine>().is_ok()
    };
    assert!((1..mutations()).contains(&(0..mutations()).filter(reads).count()));
}
