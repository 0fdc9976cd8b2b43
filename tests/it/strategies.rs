//! Strategies on the unannotated GPT.

use hetr::ndarray::ArrayD;
use hetr::optim::{AdamW, Optimizer};
use hetr::{Builder, Devices, Error, Graph, Launcher, Plan, Reference, Transformer};

use crate::common::*;
use crate::gpt::{BATCH, SMALL, Size, TOKENS, gpt};

/// The bytes of AdamW's count of steps for each variable of the small model.
const STEP_COUNTS: usize = 8 * (16 * SMALL.layers + 5);
const TINY: Size = Size { layers: 2, width: 12, heads: 4, context: 5 };

pub fn split(launcher: Launcher, devices: u32, split: &str) -> Builder {
    builder(launcher).devices(Devices::cpu(0..devices)).split(split.parse().unwrap())
}

pub fn batch(rows: usize, size: Size, seed: u64) -> ArrayD<i64> {
    noise(&[rows, size.context], seed).mapv(|x| (x.abs() * TOKENS as f64) as i64)
}

/// The losses of four steps, with a short batch among them, and then the logits of another batch.
pub fn train(hetr: &Transformer) -> Vec<f64> {
    let g = Graph::new();
    let model = gpt(&g, TINY);
    let loss = model.loss();
    let step = hetr.computation([loss, AdamW::new(0.01).epsilon(1e-4).minimize(loss)]).unwrap();
    let mut seen = Vec::new();
    for rows in [7, 7, 3, 7] {
        let (x, y) = (batch(rows, TINY, 1), batch(rows, TINY, 2));
        seen.extend(values(
            &step.run([model.tokens.feed(&x), model.targets.feed(&y)]).unwrap(),
            loss,
        ));
    }
    let results = hetr
        .computation([model.logits])
        .unwrap()
        .run([model.tokens.feed(&batch(1, TINY, 3))])
        .unwrap();
    [seen, values(&results, model.logits)].concat()
}

pub fn plan(builder: Builder, size: Size) -> hetr::Result<Plan> {
    let g = Graph::new();
    let loss = gpt(&g, size).loss();
    builder
        .build()?
        .computation([loss, AdamW::new(0.01).minimize(loss)])?
        .plan_for(&[("batch", BATCH)])
}

fn small(devices: u32, way: &str) -> Plan {
    plan(split(Launcher::Threads, devices, way), SMALL).unwrap()
}

fn count(plan: &Plan, kind: &str) -> usize {
    plan.transfers().iter().filter(|transfer| transfer.kind == kind).count()
}

on_both_launchers!(every_strategy_trains_as_one_device_does);
fn every_strategy_trains_as_one_device_does(launcher: Launcher) {
    let expected = train(&Transformer::new());
    let pure = ["data", "tensor", "pipeline", "fsdp"]
        .into_iter()
        .flat_map(|way| [2, 3, 4].map(|devices| split(launcher, devices, way)));
    let mixed = [
        split(launcher, 8, "data=2,tensor=2,pipeline=2"),
        split(launcher, 6, "fsdp,tensor=2"),
        split(launcher, 4, "zero2,pipeline=2").micro_batches(3),
        split(launcher, 3, "zero1").micro_batches(2),
        split(launcher, 2, "data").shares([3, 1]),
    ];
    for builder in pure.chain(mixed) {
        let actual = train(&builder.clone().build().unwrap());
        assert!(
            is_close(&actual, &expected, 1e-5),
            "{builder:?}: {:?}, not {:?}",
            &actual[..4],
            &expected[..4]
        );
    }
}

on_both_launchers!(a_repeated_run_gives_the_same_bits_on_any_launcher_and_thread_count);
fn a_repeated_run_gives_the_same_bits_on_any_launcher_and_thread_count(launcher: Launcher) {
    let mix = "data=3,tensor=2";
    let first = train(&split(Launcher::Threads, 6, mix).build().unwrap());
    assert_eq!(train(&split(launcher, 6, mix).threads(2).build().unwrap()), first);
}

#[test]
fn one_device_trains_as_the_reference_does() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let model = gpt(&g, Size { layers: 1, width: 4, ..TINY });
    let (loss, x, y) = (model.loss(), batch(2, TINY, 1), batch(2, TINY, 2));
    let feeds = || vec![model.tokens.feed(&x), model.targets.feed(&y)];
    assert_same_as_reference(
        &hetr,
        &[loss],
        &[AdamW::new(0.01).epsilon(1e-4).minimize(loss)],
        3,
        feeds,
    );
    let untrained = values(&Reference::new().run([loss], feeds()).unwrap(), loss)[0];
    assert!((untrained - (TOKENS as f64).ln()).abs() < 0.1);
}

#[test]
fn tensor_parallelism_costs_a_block_two_all_reduces_each_way() {
    let transfers = small(4, "tensor").transfers();
    let lines: Vec<_> = transfers
        .iter()
        .map(|transfer| {
            format!(
                "{} {} of {}",
                if transfer.forward { "forward " } else { "backward" },
                transfer.kind,
                transfer.value
            )
        })
        .collect();
    assert_eq!(lines.len(), 4 * SMALL.layers);
    insta::assert_snapshot!(lines.join("\n"));
}

#[test]
fn plans_report_work_memory_and_traffic_per_device() {
    let (one, data) = (small(1, "data").devices().remove(0), small(2, "data").devices());
    let parameters = 4 * (12 * 256 * 256 + 13 * 256) + (2 * 256 + 128 + 2) * 256;
    assert_eq!(one.variable_bytes, 3 * 4 * parameters + STEP_COUNTS);
    assert!((20e9..23e9).contains(&(one.flops as f64)) && one.sent.is_empty());
    assert_eq!(data[0].sent[&data[1].device], 4 * parameters + 4);

    let weighted =
        plan(split(Launcher::Threads, 2, "data").shares([3, 1]), SMALL).unwrap().devices();
    assert!((2.9..3.0).contains(&(weighted[0].flops as f64 / weighted[1].flops as f64)));
}

#[test]
fn pipeline_stages_are_balanced_and_hold_few_micro_batches() {
    for stages in [2, 3, 4] {
        let plan = small(stages, "pipeline");
        let flops: Vec<_> = plan.devices().iter().map(|cost| cost.flops as f64).collect();
        let mean = flops.iter().sum::<f64>() / f64::from(stages);
        assert!(flops.iter().all(|flops| (flops / mean - 1.0).abs() < 0.25), "{flops:?}");
        assert!(plan.barriers().is_empty());
    }
    // One-forward-one-backward: the first of two stages holds two micro-batches, however many there
    // are.
    let working = |micro_batches| {
        let cost = plan(
            split(Launcher::Threads, 2, "pipeline").micro_batches(micro_batches),
            Size { context: 1024, ..SMALL },
        )
        .unwrap()
        .devices()
        .remove(0);
        (cost.peak_bytes - cost.variable_bytes) as f64
    };
    assert!(working(8) < 0.35 * working(2), "{} against {}", working(8), working(2));
}

#[test]
fn each_stage_of_zero_shards_more() {
    let plans = ["data", "zero1", "zero2", "fsdp"].map(|way| {
        plan(split(Launcher::Threads, 4, way).micro_batches(2), Size { context: 8, ..SMALL })
            .unwrap()
    });
    let [data, zero1, zero2, fsdp] = plans.each_ref().map(|plan| plan.devices().remove(0));
    let weights = (data.variable_bytes - STEP_COUNTS) / 3;
    assert_eq!(
        [&zero1, &zero2, &fsdp].map(|cost| cost.variable_bytes - STEP_COUNTS),
        [weights * 3 / 2, weights * 3 / 2, weights * 3 / 4]
    );
    assert!(zero2.peak_bytes + weights / 2 < zero1.peak_bytes, "{zero1:?} {zero2:?}");
    assert!(fsdp.peak_bytes < weights * 3 / 2, "{fsdp:?}");
    // Only the loss is all-reduced.
    assert_eq!(plans[1..].iter().map(|plan| count(plan, "all-reduce")).collect::<Vec<_>>(), [1; 3]);
}

#[test]
fn a_plan_over_its_budget_is_refused_with_the_device_and_the_shortfall() {
    let uneven = || split(Launcher::Threads, 2, "data").shares([1, 3]).recompute(true);
    let peak = plan(uneven(), SMALL).unwrap().devices()[1].peak_bytes as u64;
    assert!(plan(uneven().memory(peak), SMALL).is_ok());
    // With no server to start, only a refusal before any start can name the budget.
    let error = plan(uneven().launcher(Launcher::Mpi).server("absent").memory(peak - 2048), SMALL)
        .unwrap_err();
    let Error::OverBudget { device, needed, budget, .. } = &error else { panic!("{error}") };
    assert_eq!((device, *needed, *budget), (&hetr::Device::cpu(1), peak, peak - 2048));
    assert!(error.to_string().contains("on cpu:1, which is 2.0 KiB over"), "{error}");
}

#[test]
fn the_budget_counts_what_other_computations_hold() {
    let (g, hetr) = (Graph::new(), Transformer::builder().memory(6000).build().unwrap());
    let n = g.axis("n", 1000);
    hetr.computation([g.input::<f32>("x", n).sum(n)]).unwrap();
    let refused = hetr.computation([g.variable::<f32>("w", n, hetr::Init::Zeros).sum(n)]);
    assert!(matches!(refused, Err(Error::OverBudget { needed: 8000..8200, .. })), "{refused:?}");

    // While it is initialised, this variable's constant is on the device too.
    let hetr = Transformer::builder().memory(6000).build().unwrap();
    let refused = hetr.computation([variable(&g, "copied", &[n], (0..).map(|i| i as f32)).sum(n)]);
    assert!(matches!(refused, Err(Error::OverBudget { needed: 8000, .. })), "{refused:?}");
}

#[test]
fn check_passes_a_sound_placement_and_names_the_first_op_that_differs() {
    let (g, hetr) =
        (Graph::new(), split(Launcher::Threads, 4, "tensor=2,pipeline=2").build().unwrap());
    let model = gpt(&g, TINY);
    let (loss, x, y) = (model.loss(), batch(4, TINY, 1), batch(4, TINY, 2));
    let step = hetr.computation([loss, AdamW::new(0.1).minimize(loss)]).unwrap();
    let feeds = || [model.tokens.feed(&x), model.targets.feed(&y)];
    assert_eq!(step.check(feeds(), 1e-4).unwrap(), None);
    assert_close(
        &values(&step.run(feeds()).unwrap(), loss),
        &values(&Reference::new().run([loss], feeds()).unwrap(), loss),
    );

    // With no tolerance, the order of a long sum shows.
    let (row, column, hetr) = (g.axis("row", 100), g.axis("column", 50), Transformer::new());
    let terms = g.constant(&noise(&[100, 50], 0), [row, column]);
    let total =
        g.on(Devices::cpu(0..3).parallel(row), || terms.abs().sum(row).named("total").sqrt());
    let difference = hetr.computation([total]).unwrap().check([], 0.0).unwrap().unwrap();
    assert!(difference.op.starts_with("total at tests/it/strategies.rs"), "{difference}");
    assert!(
        (1e-16..1e-12).contains(&(difference.placed - difference.expected).abs()),
        "{difference}"
    );
}

#[test]
fn a_split_that_does_not_fit_says_why() {
    let build = |devices, way: &str| {
        Ok::<_, Error>(
            builder(Launcher::Threads).devices(Devices::cpu(0..devices)).split(way.parse()?),
        )
    };
    let error = |devices, way| build(devices, way).and_then(Builder::build);
    assert_fails_with(error(4, "tensro"), &["unknown split \"tensro\"", "tensor"]);
    assert_fails_with(error(4, "data=3,tensor=2"), &["does not fit the 4 devices"]);
    assert_fails_with(error(3, "data,tensor=2"), &["does not fit the 3 devices"]);
    assert_fails_with(error(4, "data,tensor"), &["all but one a size"]);
    assert_fails_with(error(4, "data=2,fsdp=2"), &["cannot be mixed"]);
    assert_fails_with(error(4, "data=0"), &["not a number of devices"]);
    assert_fails_with(build(2, "data").unwrap().shares([1, 2, 3]).build(), &["needs 2 shares"]);
    assert_fails_with(
        build(2, "data").unwrap().micro_batches(0).build(),
        &["1 to 4096 micro-batches"],
    );
    assert_fails_with(
        Transformer::builder().split("fsdp".parse().unwrap()).build(),
        &["need devices"],
    );
    assert_fails_with(Transformer::builder().threads(0).build(), &["at least one thread"]);
    assert!(error(4, " Data = 2, TENSOR:2,").is_ok());
}

#[test]
fn micro_batches_leave_no_data_parallel_device_idle() {
    let builders = [
        (split(Launcher::Threads, 8, "data=2,pipeline=4"), 1.0),
        (split(Launcher::Threads, 2, "data").micro_batches(3), 1.0),
        (split(Launcher::Threads, 2, "data").shares([3, 1]).micro_batches(2), 3.0),
    ];
    for (builder, ratio) in builders {
        let costs = plan(builder, SMALL).unwrap().devices();
        assert!(
            (costs[0].flops as f64 / costs[1].flops as f64 / ratio - 1.0).abs() < 0.02,
            "{costs:?}"
        );
    }
}

#[test]
fn the_batch_is_the_axis_that_carries_the_work_wherever_it_stands() {
    let g = Graph::new();
    let (kind, time, batch, depth) =
        (g.axis("kind", 2), g.axis("time", 6), g.axis("batch", 4), g.axis("depth", 8));
    let (scale, x) = (g.input::<f32>("scale", kind), g.input::<f32>("x", [time, batch, depth]));
    let y = x.causal_attention(x, x, time, depth) * scale.sum(kind);
    let plan = split(Launcher::Threads, 2, "data")
        .build()
        .unwrap()
        .computation([y])
        .unwrap()
        .plan()
        .unwrap();
    assert!(
        plan.transfers().is_empty() && plan.to_text().contains("split batch/data 2+2"),
        "{plan}"
    );
}

/// The plan of a training step with a penalty on the weights, clipping and a hand-written update.
fn elaborate(builder: Builder) -> Plan {
    let g = Graph::new();
    let loss = gpt(&g, Size { context: 8, ..SMALL }).loss();
    let weights = loss.parameters();
    let loss = weights.iter().fold(loss, |loss, &w| loss + (w * w).sum(w.axes()) * 1e-4);
    let gradients: Vec<_> = weights.iter().map(|&w| loss.gradient(w)).collect();
    let squares = gradients.iter().map(|&gradient| (gradient * gradient).sum(gradient.axes()));
    let scale = (1 / squares.reduce(|a, b| a + b).unwrap().sqrt()).minimum(1);
    let updates =
        weights.iter().zip(gradients).map(|(&w, gradient)| w.assign(w * 0.99 - scale * gradient));
    let hetr = builder.build().unwrap();
    let step = hetr.computation([loss, g.group(updates)]).unwrap();
    step.plan_for(&[("batch", BATCH)]).unwrap()
}

#[test]
fn penalties_clipping_and_hand_written_updates_stay_with_their_weights() {
    let weights = small(1, "data").devices()[0].variable_bytes / 3;
    let sharded = elaborate(split(Launcher::Threads, 4, "fsdp"));
    assert!(sharded.devices().iter().all(|cost| cost.peak_bytes < weights * 3 / 4), "{sharded}");
    assert!(
        sharded
            .transfers()
            .iter()
            .all(|transfer| transfer.kind != "all-reduce" || transfer.bytes == 4),
        "{sharded}"
    );

    let staged = elaborate(split(Launcher::Threads, 2, "pipeline"));
    assert!(
        staged
            .devices()
            .iter()
            .flat_map(|cost| cost.sent.values())
            .all(|&bytes| bytes < weights / 100),
        "{staged}"
    );
}
