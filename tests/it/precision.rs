//! f16 and bf16 store values. They do not limit the sums and the steps that lead to them.

use hetr::kvstore::{KvStore, Trainer};
use hetr::ndarray::{Array1, Array2, array as literal};
use hetr::onnx::Import;
use hetr::optim::{AdamW, Optimizer, Sgd};
use hetr::train::{Checkpoints, Fit};
use hetr::{DType, Devices, Element, Feed, Graph, Init, Tensor, Transformer, bf16, f16};

use crate::common::*;
use crate::onnx::writer::{F16, F32, Onnx, header, int, list};

/// One device, and three that divide `axis`.
fn placements(axis: &str) -> [Devices; 2] {
    [Devices::cpu(0..1), Devices::cpu(0..3).parallel(axis)]
}

/// A weight of 1 whose gradient is the mean of the input `x`.
fn slope<T: Element>(g: &Graph) -> [Tensor<'_>; 2] {
    let (w, batch) = (g.variable::<T>("w", [], Init::Constant(1.0)), g.open_axis("batch"));
    [w, (g.input::<f32>("x", batch).cast(w.dtype()) * w).mean(batch)]
}

fn steps_too_small_for<T: Element + Into<f64>>() {
    // Each step is under half the distance to the next number below 1.
    let (rate, steps) = (1.0 / 8192.0, 512);
    let data = hetr::data::Arrays::new().with("x", &Array1::<f32>::ones(3));
    for way in ["sgd", "adamw", "store", "resumed"] {
        for devices in placements("batch") {
            let (g, folder) = (Graph::new(), tempfile::tempdir().unwrap());
            let ([w, loss], mut hetr) = (g.on(devices, || slope::<T>(&g)), Transformer::new());
            let mut store = KvStore::create("local").unwrap();
            let saving =
                || Fit::new(loss, Sgd::new(rate)).checkpoints(Checkpoints::new(folder.path()));
            let fit = match way {
                "sgd" => Fit::new(loss, Sgd::new(rate)),
                "adamw" => Fit::new(loss, AdamW::new(rate).weight_decay(0.0)),
                "store" => Fit::new(loss, Trainer::new(&mut store, Sgd::new(rate))),
                _ => {
                    saving().steps(1).quiet().run(&hetr, &data).unwrap();
                    hetr = Transformer::new();
                    saving()
                }
            };
            fit.steps(steps).quiet().run(&hetr, &data).unwrap();
            assert_eq!(hetr.get::<T>(w).unwrap()[[]].into(), 1.0 - 1.0 / 16.0, "{way}");
        }
    }
}

#[test]
fn steps_too_small_for_f16_add_up() {
    steps_too_small_for::<f16>();
}

#[test]
fn steps_too_small_for_bf16_add_up() {
    steps_too_small_for::<bf16>();
}

#[test]
fn a_weight_that_is_set_replaces_its_master_weight() {
    let (g, hetr, ones) = (Graph::new(), Transformer::new(), Array1::<f32>::ones(1));
    let [w, loss] = slope::<bf16>(&g);
    let step = hetr.computation([Sgd::new(0.001).minimize(loss)]).unwrap();
    step.run([Feed::new("x", &ones)]).unwrap();
    hetr.set(w, &hetr::ndarray::arr0(bf16::ZERO)).unwrap();
    step.run([Feed::new("x", &ones)]).unwrap();
    assert_eq!(hetr.get::<bf16>(w).unwrap()[[]], bf16::from_f32(-0.001));
}

#[test]
fn a_gradient_below_the_range_of_f16_is_not_lost_on_its_way() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let w = g.variable::<f16>("w", [], Init::Zeros);
    let loss = (w * 1024).tanh().cast(DType::F32) / 2f32.powi(30);
    hetr.computation([Sgd::new(2f64.powi(20)).minimize(loss)]).unwrap().run([]).unwrap();
    assert_eq!(hetr.get::<f16>(w).unwrap()[[]], -f16::ONE);
}

#[test]
fn an_outlier_does_not_overflow_an_imported_norm() {
    let scalar = |name, value| header(name, F16, &[]).bytes(9, f16::from_f32(value).to_le_bytes());
    let model = Onnx::new(17).input("x", F16, "batch 64");
    let model = model.initializer(scalar("two", 2.0)).initializer(scalar("epsilon", 1e-5));
    let model = model.nodes("squares = Pow x two");
    let model = model.node("mean = ReduceMean squares", &[list("axes", &[-1])]);
    let model = model.nodes("sum = Add mean epsilon; root = Sqrt sum; y = Div x root");
    let folder = tempfile::tempdir().unwrap();
    let path = model.output("y", F16, "batch 64").save(&folder);
    let x = Array2::from_shape_fn((3, 64), |(_, at)| f16::from_f32([800.0, 0.1][at.min(1)]));
    for devices in placements("batch").into_iter().chain([Devices::cpu(0..3).parallel("x.1")]) {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let y = g.on(devices, || Import::new(&path).into_graph(&g).unwrap().outputs()[0].1);
        let y = values(&hetr.computation([y]).unwrap().run([Feed::new("x", &x)]).unwrap(), y);
        assert!(y[64] == 8.0 && (y[65] - 0.001).abs() < 1e-6, "{:?}", &y[64..66]);
    }
}

#[test]
fn casts_to_f16_round_the_digits_but_do_not_overflow() {
    // As PyTorch's newer exporter writes `x.exp().sum().log()`, and then `.half().float()`.
    let cast = |model: Onnx, node, to| model.node(node, &[int("to", to)]);
    let model = Onnx::new(18).input("x", F16, "batch 2").nodes("powers = Exp x");
    let model = cast(model, "wide = Cast powers", 1).nodes("sum = ReduceSum wide");
    let model = cast(model, "narrow = Cast sum", 10).nodes("log = Log narrow");
    let model = cast(cast(model, "half = Cast wide", 10), "rounded = Cast half", 1);
    let folder = tempfile::tempdir().unwrap();
    let path = model.output("log", F16, "1 1").output("rounded", F32, "batch 2").save(&folder);
    let x = Array2::from_shape_fn((3, 2), |(_, at)| f16::from_f32([1.0, 40.0][at]));
    for devices in placements("batch") {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let model = g.on(devices, || Import::new(&path).into_graph(&g).unwrap());
        let [log, rounded] = [0, 1].map(|at| model.outputs()[at].1);
        let results = hetr.computation([log, rounded]).unwrap().run([Feed::new("x", &x)]).unwrap();
        assert_eq!(values(&results, log), [f16::from_f64(40.0 + 3f64.ln()).to_f64()]);
        assert_eq!(values(&results, rounded)[0], 2.71875);
    }
}

#[test]
fn a_softmax_and_a_loss_of_small_ops_do_not_overflow() {
    for devices in placements("class") {
        let g = Graph::new();
        let class = g.axis("class", 3);
        let outputs = g.on(devices, || {
            let x = variable(&g, "x", &[class], [20.0, 20.0, -400.0]).cast(DType::F16);
            [x.exp() / x.exp().sum(class), (x * x).mean(class), x.exp().sum(class).log()]
        });
        let [softmax, squares, log_sum] = evaluate(&Transformer::new(), outputs);
        let rounded = |exact: f64| vec![f16::from_f64(exact).to_f64()];
        assert_eq!(softmax, [0.5, 0.5, 0.0]);
        assert_eq!([squares, log_sum], [rounded(160_800.0 / 3.0), rounded(20.0 + 2f64.ln())]);
    }
}

#[test]
fn sums_across_devices_are_rounded_once() {
    // In the narrow type, the first two parts overflow or swallow each other.
    for (dtype, parts, sum) in [
        (DType::F16, [60000.0, 60000.0, -60000.0], 60000.0),
        (DType::BF16, [256.0, 1.0, 1.0], 258.0),
    ] {
        for devices in placements("part") {
            let g = Graph::new();
            let part = g.axis("part", 3);
            let totals = g.on(devices, || {
                let x = variable(&g, "x", &[part], parts).cast(dtype);
                [x.sum(part), x.dot(variable(&g, "ones", &[part], [1.0; 3]).cast(dtype))]
            });
            assert_eq!(evaluate(&Transformer::new(), totals), [[sum], [sum]]);
        }
    }
    let parts = [256.0, 1.0, 1.0].map(|part| literal![bf16::from_f32(part)]);
    let summed = hetr::collective::Group::builder().on_threads(3, |group| {
        let mut own = parts[group.rank()].clone();
        group.push_pull_in_place("parts", &mut own, hetr::collective::Reduce::Sum).unwrap();
        own[0].to_f32()
    });
    assert_eq!(summed.unwrap(), [258.0; 3]);
}
