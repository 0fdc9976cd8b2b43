//! Codecs as hints of compiled graphs.

use clap::Parser;
use hetr::nn::{BatchNorm, Linear};
use hetr::optim::{Optimizer, Sgd};
use hetr::{Codec, Devices, Flags, Graph, Init, Launcher, Plan, Shard, Transformer};

use crate::common::*;
use crate::gpt::SMALL;
use crate::strategies::{plan, split};

on_both_launchers!(two_bit_sums_follow_the_rule_from_one_batch_size_to_the_next);
fn two_bit_sums_follow_the_rule_from_one_batch_size_to_the_next(launcher: Launcher) {
    let devices = Devices::cpu(0..3).parallel("batch").compress(Codec::TwoBit { threshold: 0.5 });
    for is_sharded in [false, true] {
        let (g, hetr) = (Graph::new(), transformer(launcher));
        let (batch, row, column) = (g.open_axis("batch"), g.axis("row", 35), g.axis("column", 39));
        let devices =
            if is_sharded { devices.clone().shard(Shard::Gradients) } else { devices.clone() };
        let x = g.input::<f32>("x", [batch, row, column]);
        let (w, loss) = g.on(devices, || {
            let w = g.variable::<f32>("w", [row, column], Init::Zeros);
            (w, (x * w).sum([batch, row, column]))
        });
        let step = hetr.computation([Sgd::new(1.0).minimize(loss)]).unwrap();

        // Each device's gradient is the sum of its rows of `x`, in which eighths add up exactly.
        let send = |left: &mut f32, value: f32| {
            *left += value;
            let sent = if left.abs() >= 0.5 { 0.5f32.copysign(*left) } else { 0.0 };
            *left -= sent;
            sent
        };
        let (mut expected, mut left) = (vec![0f32; 35 * 39], vec![[0f32; 3]; 35 * 39]);
        for (seed, rows) in [2, 2, 1, 2, 1, 2].into_iter().enumerate() {
            let xs = noise(&[3 * rows, 35, 39], seed as u64)
                .mapv(|value| (value * 4.0).round() as f32 / 8.0);
            step.run([x.feed(&xs)]).unwrap();
            for (at, (w, left)) in expected.iter_mut().zip(&mut left).enumerate() {
                let own = |device: usize| {
                    (device * rows..(device + 1) * rows)
                        .map(|row| xs[[row, at / 39, at % 39]])
                        .sum()
                };
                *w -= (0..3).map(|device| send(&mut left[device], own(device))).sum::<f32>();
            }
        }
        assert!(expected.iter().filter(|&&value| value != 0.0).count() > 100);
        assert!(hetr.get::<f32>(w).unwrap().iter().eq(&expected), "sharded: {is_sharded}");
    }
}

#[test]
fn replicas_keep_the_same_bits_and_still_learn() {
    for codec in ["bf16", "one-bit", "topk:0.2", "randomk:0.5", "qsgd:4"] {
        let g = Graph::new();
        let (batch, from, to) = (g.axis("batch", 90), g.axis("from", 32), g.axis("to", 32));
        let all = Devices::cpu(0..3).parallel(batch).compress(codec.parse().unwrap());
        let x = g.input::<f32>("x", [batch, from]);
        let (w, loss) = g.on(all.clone(), || {
            let w = g.variable::<f32>("w", [from, to], Init::Xavier);
            (w, (x.dot(w) * x.dot(w)).mean([batch, to]))
        });
        // Each row of this comes from the replica of the device that has the row.
        let copies = g.on(all, || w.broadcast([batch, from, to]).tanh());
        let hetr = Transformer::builder().overlap(true).build().unwrap();
        let step = hetr.computation([loss, Sgd::new(3.0).minimize(loss)]).unwrap();
        let xs = noise(&[90, 32], 0).mapv(|value| value as f32);
        let losses =
            Vec::from_iter((0..40).map(|_| values(&step.run([x.feed(&xs)]).unwrap(), loss)[0]));
        assert!(losses[39] < losses[0] / 20.0, "{codec}: {losses:?}");
        assert_eq!(copies.axes()[0].name(), "batch");
        let [copies] = evaluate(&hetr, [copies]);
        assert!(copies.chunks(32 * 32).all(|copy| copy == &copies[..32 * 32]), "{codec}");
    }
}

fn sent(plan: &Plan) -> usize {
    plan.devices().iter().flat_map(|cost| cost.sent.values()).sum()
}

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    flags: Flags,
}

#[test]
fn flags_and_files_name_a_codec_and_the_plan_shows_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("placement.toml");
    let flagged = |flags: &str| {
        let words = ["test"].into_iter().chain(flags.split(' '));
        let args = Args::try_parse_from(words).map_err(hetr::Error::data)?;
        plan(args.flags.builder(), SMALL)
    };
    let filed = |codec: &str| {
        let table = "[[place]]\nops = '*'\ndevices = 'cpu:0,cpu:1'\nparallel = 'batch'";
        std::fs::write(&path, format!("{table}\ncompress = '{codec}'")).unwrap();
        plan(Transformer::builder().placement(&path).compress(Codec::Fp16), SMALL)
    };
    let whole = sent(&flagged("--devices cpu:0,cpu:1 --split data").unwrap());
    for small in [flagged("--devices cpu:0,cpu:1 --compress two-bit:1"), filed("two-bit:1")] {
        let small = small.unwrap();
        assert!((whole * 3 / 32..whole / 9).contains(&sent(&small)), "{whole} and {small}");
        assert!(small.to_string().contains("of them by two-bit:1, from"), "{small}");
    }
    assert_eq!(sent(&filed("none").unwrap()), whole);
    assert_fails_with(filed("topk:7"), &["line 5", "at most 1"]);
    assert_fails_with(flagged("--compress zip"), &["\"zip\" is not a codec"]);
    assert_fails_with(
        Transformer::builder().compress(Codec::Qsgd { bits: 0 }).build(),
        &["2 to 16"],
    );
}

#[test]
fn sums_that_the_backward_pass_goes_on_from_stay_exact() {
    let compressed = |plan: &Plan| {
        plan.transfers().iter().filter(|transfer| transfer.codec != Codec::None).count()
    };
    let count = |way| {
        compressed(&plan(split(Launcher::Threads, 2, way).compress(Codec::Bf16), SMALL).unwrap())
    };
    assert_eq!(count("tensor"), 0);
    assert!(count("data") > 6 * SMALL.layers);
    assert_eq!(count("fsdp"), count("data"));

    let g = Graph::new();
    let (batch, from, to) = (g.axis("batch", 8), g.axis("from", 2), g.axis("to", 2048));
    let h = Linear::new("in", from, to).no_bias().apply(g.input::<f32>("x", [batch, from]));
    let loss = BatchNorm::new("norm", to).apply(h).tanh().mean([batch, to]);
    loss.parameters().into_iter().skip(1).for_each(|weight| _ = weight.freeze());
    let hetr = split(Launcher::Threads, 2, "data").compress(Codec::Bf16).build().unwrap();
    let plan = hetr.computation([Sgd::new(1.0).minimize(loss)]).unwrap().plan().unwrap();
    assert!(plan.transfers().iter().filter(|transfer| !transfer.forward).count() > 1, "{plan}");
    assert_eq!(compressed(&plan), 1, "{plan}");
}
