//! `Precision::Bf16`: what it rounds, and that no placement changes that.

use hetr::ndarray::{Array2, Axis as Along, Ix2};
use hetr::optim::{Optimizer, Sgd};
use hetr::{
    Builder, DType, Device, Devices, Graph, Launcher, Precision, Reference, Transformer, bf16,
};

use crate::common::*;
use crate::strategies::{split, train};

fn rounded(matrix: &Array2<f64>) -> Array2<f64> {
    matrix.mapv(|x| bf16::from_f32(x as f32).to_f64())
}

fn matrix(rows: usize, columns: usize, seed: u64) -> Array2<f64> {
    noise(&[rows, columns], seed)
        .mapv(|x| f64::from(x as f32))
        .into_dimensionality::<Ix2>()
        .unwrap()
}

fn in_bf16(builder: Builder) -> Transformer {
    builder.precision(Precision::Bf16).build().unwrap()
}

/// Two layers around a sine, and their gradients, spelled out in f64.
pub fn check_two_layers(hetr: &Transformer, devices: Devices) {
    let (x, up, down) = (matrix(6, 8, 1), matrix(8, 16, 2), matrix(16, 4, 3));
    let hidden = rounded(&rounded(&x).dot(&rounded(&up)));
    let active = rounded(&hidden.sin());
    let y = rounded(&active.dot(&rounded(&down)));
    let total = y.exp().sum_axis(Along(1));
    let by_y = rounded(&y.exp());
    let by_hidden = rounded(&(rounded(&by_y.dot(&rounded(&down).t())) * hidden.cos()));
    let (by_up, by_down) = (rounded(&x).t().dot(&by_hidden), active.t().dot(&by_y));
    let expected = [y.flatten(), total.flatten(), by_up.flatten(), by_down.flatten()];

    let g = Graph::new();
    let [batch, input, width, class] = [("batch", 6), ("input", 8), ("width", 16), ("class", 4)]
        .map(|(name, len)| g.axis(name, len));
    let outputs = g.on(devices, || {
        let [x, up, down] = [
            ("x", [batch, input], &x),
            ("up", [input, width], &up),
            ("down", [width, class], &down),
        ]
        .map(|(name, axes, all)| variable(&g, name, &axes, all.iter().map(|&x| x as f32)));
        let y = x.dot(up).sin().dot(down);
        let total = y.exp().sum(class);
        [y, total, total.sum(batch).gradient(up), total.sum(batch).gradient(down)]
    });
    assert!(outputs.iter().all(|output| output.dtype() == DType::F32));
    let interpreted = Reference::new().precision(Precision::Bf16).run(outputs, []).unwrap();
    for results in [hetr.computation(outputs).unwrap().run([]).unwrap(), interpreted] {
        for (&output, expected) in outputs.iter().zip(&expected) {
            assert_close(&values(&results, output), &expected.to_vec());
        }
    }
}

#[test]
fn operands_and_results_are_rounded_once_but_not_weight_gradients_or_other_ops() {
    for axis in ["batch", "input", "width", "class"] {
        check_two_layers(&in_bf16(Transformer::builder()), Devices::cpu(0..3).parallel(axis));
    }
    check_two_layers(&in_bf16(Transformer::builder()), Devices::cpu([0]));
}

#[test]
fn a_step_too_small_for_bf16_reaches_the_weight() {
    let (g, hetr) = (Graph::new(), in_bf16(Transformer::builder()));
    let n = g.axis("n", 2);
    let w = variable(&g, "w", &[n], [1.0; 2]);
    let loss = w.dot(constant(&g, &[n], [1f32; 2]));
    hetr.computation([Sgd::new(2f64.powi(-20)).minimize(loss)]).unwrap().run([]).unwrap();
    assert_eq!(evaluate(&hetr, [w, loss]), [vec![1.0 - 2f64.powi(-20); 2], vec![2.0]]);
}

#[test]
fn every_strategy_trains_as_one_device_does() {
    let expected = train(&in_bf16(Transformer::builder()));
    assert!(!is_close(&train(&Transformer::new()), &expected, 1e-3));
    let split = |devices, way| split(Launcher::Threads, devices, way);
    for builder in [
        split(3, "data"),
        split(2, "tensor"),
        split(2, "pipeline"),
        split(3, "fsdp").recompute(true),
        split(4, "zero2,pipeline=2").micro_batches(3),
    ] {
        // A sum in another order may round to the next number.
        let actual = train(&in_bf16(builder.clone()));
        assert!(is_close(&actual[..4], &expected[..4], 1e-3), "{builder:?}: {:?}", &actual[..4]);
        assert!(is_close(&actual, &expected, 1e-2), "{builder:?}");
    }
}

#[test]
fn a_model_in_bf16_gives_attention_and_its_gradient_bf16_without_the_setting() {
    let g = Graph::new();
    let axes @ [head, position, depth] =
        [("head", 4), ("position", 16), ("depth", 8)].map(|(name, len)| g.axis(name, len));
    // The heads share their keys and values.
    let (q, k) = (g.input::<bf16>("q", axes), g.input::<bf16>("k", [position, depth]));
    let loss = q.causal_attention(k, k, position, depth).sin().sum([head, position, depth]);
    let hetr = Transformer::builder().default_device(Device::gpu(0)).build().unwrap();
    let text = hetr.computation([loss, loss.gradient(q)]).unwrap().plan().unwrap().to_text();
    let is_bf16 = |name: &str| {
        text.lines().any(|line| line.starts_with(&format!("{name} =")) && line.contains(": bf16"))
    };
    let calls = Vec::from_iter(text.lines().filter(|line| line.contains("attention")));
    for call in &calls {
        let operands = call.split([' ', ',']).filter(|word| word.starts_with('%')).skip(1);
        let count = if call.contains("gradient") { 5 } else { 3 };
        assert!(operands.take(count).all(is_bf16), "{call}\n{text}");
    }
    assert!(calls.len() >= 3, "{text}");
}
