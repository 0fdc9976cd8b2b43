//! Splitting an image, a sequence or the experts: what each device then does, holds and sends.

pub mod random;

use hetr::nn::{Cache, Experts};
use hetr::optim::{Optimizer, Sgd};
use hetr::{Builder, DType, DeviceCost, Devices, Error, Graph, Plan, Transformer};
use hetr_graph::op::Activation;

use crate::common::*;
use crate::decoder::{Decoder, decoder};
use crate::task::Task;
use crate::unet::unet;

fn on(count: u32, split: &str) -> Builder {
    Transformer::builder().devices(Devices::cpu(0..count)).split(split.parse().unwrap())
}

fn try_plan(settings: Builder, task: &Task) -> Result<Plan, Error> {
    settings.build()?.computation([task.loss, Sgd::new(0.1).minimize(task.loss)])?.plan()
}

/// The plan on four devices, once it is checked that each does and holds about a quarter.
fn quartered(split: &str, task: &Task) -> Plan {
    let [alone, plan] = [1, 4].map(|count| try_plan(on(count, split), task).unwrap());
    let activations = |cost: &DeviceCost| (cost.peak_bytes - cost.variable_bytes) as f64;
    let alone = &alone.devices()[0];
    for cost in plan.devices() {
        assert!(cost.flops as f64 <= 0.26 * alone.flops as f64, "{plan}\n{alone:?}");
        assert!(activations(&cost) <= 0.35 * activations(alone), "{plan}\n{alone:?}");
    }
    plan
}

/// `bytes` are those that all devices send, besides the all-reduce of the weights' gradients.
fn assert_sends(plan: &Plan, bytes: f64) {
    let devices = plan.devices();
    let sent: usize = devices.iter().flat_map(|cost| cost.sent.values()).sum();
    let ratio = sent as f64 / (bytes + 2.0 * 3.0 * devices[0].variable_bytes as f64);
    assert!((0.97..1.03).contains(&ratio), "{ratio}\n{plan}");
}

fn count(plan: &Plan, kind: &str) -> usize {
    plan.transfers().iter().filter(|transfer| transfer.kind == kind).count()
}

#[test]
fn an_image_is_split_with_only_its_halos() {
    let g = Graph::new();
    let plan = quartered("space", &unet(&g, 2048));
    // The width and the channels in and out of each convolution but the first, whose halo is tiny.
    let layers = [
        (2048, 16, 16),
        (1024, 16, 32),
        (1024, 32, 32),
        (512, 32, 64),
        (512, 64, 64),
        (1024, 96, 32),
        (1024, 32, 32),
        (2048, 48, 16),
        (2048, 16, 16),
    ];
    let row: usize = layers.iter().map(|(width, from, to)| 4 * width * (from + to)).sum();
    assert_sends(&plan, (2 * 3 * row) as f64);
    assert_eq!(count(&plan, "halo"), 2 * layers.len() + 1);
}

#[test]
fn a_sequence_goes_round_a_ring_unless_its_heads_divide() {
    let tensor = (32_768 * 128 * 4) as f64;
    // Of six pairs of devices, two divide their tile and so send half as much again.
    for (heads, kind, each_layer) in
        [(2, "ring", 6.0 * 7.0 / 4.0), (4, "all-to-all", 8.0 * 3.0 / 4.0)]
    {
        let g = Graph::new();
        let sizes = Decoder { sequences: 1, tokens: 32_768, width: 128, heads, experts: None };
        let plan = quartered("sequence", &decoder(&g, sizes));
        assert_sends(&plan, 2.0 * each_layer * tensor);
        assert!(plan.to_string().contains(kind) && count(&plan, "all-gather") == 0, "{plan}");
    }
}

const MIXTURE: Decoder =
    Decoder { sequences: 4, tokens: 16, width: 16, heads: 2, experts: Some(16) };

#[test]
fn experts_stay_where_they_are() {
    let g = Graph::new();
    let task = decoder(&g, MIXTURE);
    let [whole, plan] = ["data", "expert"].map(|split| try_plan(on(4, split), &task).unwrap());
    let experts = 2 * 16 * 3 * 16 * 64 * 4;
    assert_eq!(
        whole.devices()[0].variable_bytes - plan.devices()[0].variable_bytes,
        experts / 4 * 3
    );
    assert_eq!((count(&plan, "dispatch"), count(&plan, "all-gather")), (4, 0), "{plan}");
    assert!(plan.transfers().iter().all(|transfer| transfer.bytes < experts / 6), "{plan}");
}

#[test]
fn the_layer_of_experts_is_the_weighted_sum_of_the_best() {
    let g = Graph::new();
    let [token, expert, width, hidden] = [("token", 9), ("expert", 5), ("width", 4), ("hidden", 6)]
        .map(|(name, len)| g.axis(name, len));
    let x = g.constant(&noise(&[9, 4], 1), [token, width]);
    let (y, balance) = Experts::new("moe", expert, width, hidden, 2).apply_with_balance(x);
    let weight = |name: &str| {
        y.parameters().into_iter().find(|own| own.name() == format!("moe.{name}.weight")).unwrap()
    };

    let score = weight("router").axes()[1];
    let odds = x.dot(weight("router")).rename(score, expert).softmax(expert);
    let second = odds.lt(odds.max(expert)).select(odds, 0).max(expert);
    let (kept, load) =
        (odds.ge(second).select(odds, 0), odds.ge(second).cast(DType::F64).mean(token) / 2);
    let inner = x.dot(weight("gate")).silu() * x.dot(weight("up"));
    let dense = (inner.contract(weight("down"), hidden) * kept).sum(expert) / kept.sum(expert);
    let dense_balance = (load * odds.mean(token)).sum(expert) * 5;

    let [actual, expected] = [(y, balance), (dense, dense_balance)]
        .map(|(y, balance)| (y * x.sin()).sum([token, width]) + balance);
    for target in y.parameters() {
        let [a, b, c, d] = evaluate(
            &one_device(),
            [actual, expected, actual.gradient(target), expected.gradient(target)],
        );
        assert_close(&[a, c].concat(), &[b, d].concat());
    }
}

#[test]
fn the_gradient_of_experts_is_right_beyond_one_block_of_its_kernel() {
    for sizes in [[600, 2, 9, 200], [5, 3, 520, 7], [5, 3, 7, 520]] {
        let g = Graph::new();
        let names = ["token", "expert", "width", "hidden"];
        let [token, expert, width, hidden] = [0, 1, 2, 3].map(|at| g.axis(names[at], sizes[at]));
        let choice = g.axis("choice", 2);
        let choices = (g.iota(token) + g.iota(choice)) % sizes[1] as i64;
        let axes = [
            &[token, width][..],
            &[token, choice],
            &[expert, hidden, width],
            &[expert, hidden, width],
            &[expert, width, hidden],
        ];
        let operands =
            [0, 1, 2, 3, 4].map(|at| g.constant(&noise(&shape(axes[at]), at as u64), axes[at]));
        // Doubles have no kernel, and so take the definition.
        let [kernel, definition] = [DType::F32, DType::F64].map(|dtype| {
            let all @ [x, shares, gate, up, down] = operands.map(|own| (own * 0.3).cast(dtype));
            let y = x.experts(
                [choices, shares],
                [gate, up, down].map(|own| (own, None)),
                Activation::Silu,
            );
            evaluate(&one_device(), all.map(|own| y.sin().sum([token, width]).gradient(own)))
        });
        assert!(kernel.iter().zip(&definition).all(|(a, b)| is_close(a, b, 1e-4)), "{sizes:?}");
    }
}

#[test]
fn each_split_trains_like_one_device() {
    let long = Decoder { sequences: 1, tokens: 50, experts: None, ..MIXTURE };
    for (split, sizes) in [
        ("space", None),
        ("sequence", Some(long)),
        ("expert", Some(MIXTURE)),
        ("sequence,expert=2", Some(MIXTURE)),
    ] {
        let g = Graph::new();
        let Task { loss, batch } = sizes.map_or_else(|| unet(&g, 20), |sizes| decoder(&g, sizes));
        let update = Sgd::new(0.05).minimize(loss);
        let [alone, placed] = [on(1, "data"), on(4, split)].map(|settings| {
            let hetr = settings.build().unwrap();
            let step = hetr.computation([loss, update]).unwrap();
            Vec::from_iter((0..3).flat_map(|_| values(&step.run(batch.feeds()).unwrap(), loss)))
        });
        assert!(
            is_close(&placed, &alone, 1e-4) && alone[2] < alone[0],
            "{split}: {placed:?}, {alone:?}"
        );
    }
}

#[test]
fn a_cache_is_split_along_its_slots() {
    let run = |(devices, settings): (Option<Devices>, Builder)| {
        let g = Graph::new();
        let [head, position, depth] =
            [("head", 2), ("position", 1), ("depth", 4)].map(|(name, len)| g.axis(name, len));
        let at = g.input::<i64>("at", position);
        let attend = || {
            let new = [1, 2, 3].map(|seed| {
                (g.constant(&noise(&[2, 1, 4], seed), [head, position, depth])
                    * (at + 1).cast(DType::F64))
                .sin()
                .cast(DType::F32)
            });
            Cache::new("cache", position, depth, 9).attend(new, at)
        };
        let y = devices.map_or_else(attend, |devices| g.on(devices, attend));
        let hetr = settings.build().unwrap();
        let step = hetr.computation([y]).unwrap();
        let all = (0..9)
            .flat_map(|next| values(&step.run([at.feed(&array(&[1], [next as i64]))]).unwrap(), y));
        (Vec::from_iter(all), step.plan().unwrap())
    };
    let (expected, alone) = run((None, Transformer::builder()));
    let by_hint = (Some(Devices::cpu(0..3).parallel("slot")), Transformer::builder());
    for (actual, plan) in [by_hint, (None, on(3, "sequence"))].map(run) {
        assert_close(&actual, &expected);
        assert_eq!(3 * plan.devices()[0].variable_bytes, alone.devices()[0].variable_bytes);
        assert_eq!((count(&plan, "merge"), plan.transfers().len()), (1, 1), "{plan}");
    }
}

#[test]
fn a_plan_over_its_budget_is_recomputed_before_it_is_refused() {
    let g = Graph::new();
    let task = unet(&g, 128);
    let peak = |plan: Plan| plan.devices().iter().map(|cost| cost.peak_bytes as u64).max().unwrap();
    let [plain, lean] = [false, true]
        .map(|recomputes| peak(try_plan(on(2, "space").recompute(recomputes), &task).unwrap()));
    assert!(lean < plain * 4 / 5, "{lean} of {plain}");
    let within = |budget| try_plan(on(2, "space").memory(budget), &task);
    assert_eq!([plain, plain - 1].map(|budget| peak(within(budget).unwrap())), [plain, lean]);
    assert!(matches!(within(lean - 1), Err(Error::OverBudget { needed, .. }) if needed == lean));
}

#[test]
fn auto_splits_the_long_axis_of_one_example() {
    let folder = tempfile::tempdir().unwrap();
    let cluster = folder.path().join("cluster.toml");
    let hosts = r#"[[hosts]]
        name = "host"
        count = 4
        cpu = { compute = "200 GFLOP/s", bandwidth = "20 GB/s" }
        network = { bandwidth = "10 Gbit/s", latency = "50 us" }"#;
    std::fs::write(&cluster, hosts).unwrap();
    let long = Decoder { sequences: 1, tokens: 16_384, width: 128, heads: 2, experts: None };
    let mixture = Decoder { sequences: 8, tokens: 256, width: 256, heads: 2, experts: Some(64) };
    for (kind, sizes) in [("halo", None), ("ring", Some(long)), ("dispatch", Some(mixture))] {
        let g = Graph::new();
        let task = sizes.map_or_else(|| unet(&g, 512), |sizes| decoder(&g, sizes));
        let plan = try_plan(Transformer::builder().cluster(&cluster), &task).unwrap();
        assert!(count(&plan, kind) > 0, "{kind}: {plan}");
    }
}
