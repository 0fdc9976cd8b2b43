//! What is particular to `wgpu` devices. The tests in `gpus.rs` run on them too.

use std::process::Command;

use hetr::ndarray::Array1;
use hetr::optim::{AdamW, Optimizer, Schedule, Sgd};
use hetr::{Builder, DType, Device, Devices, Graph, Init, Precision, Tensor, Transformer};

use crate::common::*;
use crate::gpt;

fn on_wgpu() -> Builder {
    Transformer::builder().default_device(Device::wgpu(0))
}

#[test]
fn a_step_of_gpt_2_leaves_no_op_on_the_cpu() {
    let g = Graph::new();
    let size = gpt::Size { layers: 12, width: 768, heads: 12, context: 1024 };
    let loss = gpt::with_vocabulary(&g, size, 50_257, true).loss();
    let update =
        AdamW::new(Schedule::cosine(1e-3, 0.0, 100).warm_up(10)).clip_norm(1.0).minimize(loss);
    for precision in [Precision::F32, Precision::Bf16] {
        let hetr = on_wgpu().precision(precision).build().unwrap();
        let plan = hetr.computation([loss, update]).unwrap().plan_for(&[("batch", 8)]).unwrap();
        assert_eq!(
            Vec::from_iter(plan.devices().into_iter().map(|cost| cost.device)),
            [Device::wgpu(0)]
        );
    }
}

/// A product, a function that a `wgpu` device lacks in f64, and the sum of the two.
fn in_f64(g: &Graph) -> [Tensor<'_>; 3] {
    let (m, k) = (g.axis("m", 5), g.axis("k", 7));
    let [a, b] = [("a", &[m, k][..]), ("b", &[k])]
        .map(|(name, axes)| g.variable::<f64>(name, axes, Init::Uniform(1.0)));
    let (product, curve) = (a.dot(b), (a * 2).sum(k).tanh());
    [product, curve, product + curve]
}

#[test]
fn what_it_lacks_goes_to_a_cpu_and_the_plan_shows_that() {
    for (group, cpu) in
        [("wgpu:0", "cpu:0"), ("wgpu:0,cpu:3", "cpu:3"), ("wgpu:1@box", "cpu:0@box")]
    {
        let (g, devices) = (Graph::new(), group.parse::<Devices>().unwrap());
        let all = g.on(devices, || in_f64(&g));
        let plan = Transformer::new().computation(all).unwrap().plan().unwrap();
        let places = all.map(|op| {
            Vec::from_iter(plan.assignment(op).unwrap().devices().iter().map(Device::to_string))
                .join(",")
        });
        assert_eq!(places, [cpu, cpu, group]);
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn automatic_placement_counts_on_the_cpu_that_stands_in() {
    let g = Graph::new();
    let [.., sum] = in_f64(&g);
    let hetr = Transformer::builder()
        .devices(Devices::wgpu([0]))
        .split("auto".parse().unwrap())
        .build()
        .unwrap();
    assert!(is_close(&evaluate(&hetr, [sum])[0], &evaluate(&Transformer::new(), [sum])[0], 1e-13));
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn a_graph_in_f64_trains_on_a_wgpu_device_and_the_cpu_that_stands_in() {
    let g = Graph::new();
    let [.., sum] = in_f64(&g);
    let loss = (sum * sum).mean(sum.axes());
    let update = AdamW::new(Schedule::cosine(0.1, 0.0, 4)).minimize(loss);
    let transformers = [on_wgpu().build().unwrap(), Transformer::new()];
    for _ in 0..4 {
        let [actual, expected] = transformers
            .each_ref()
            .map(|hetr| values(&hetr.computation([loss, update]).unwrap().run([]).unwrap(), loss));
        assert!(
            loss.dtype() == DType::F64 && is_close(&actual, &expected, 1e-13),
            "{actual:?}, not {expected:?}"
        );
    }
}

#[test]
#[ignore = "needs a GPU or scripts/test-wgpu"]
fn the_readme_finds_its_slope_on_a_cpu_and_a_wgpu_device() {
    let slopes = ["cpu:0", "cpu:0,wgpu:0"].map(|devices| {
        let g = Graph::new();
        let batch = g.open_axis("batch");
        let (x, y) = (g.input::<f32>("x", batch), g.input::<f32>("y", batch));
        let (slope, loss) = g.on(devices.parse::<Devices>().unwrap().parallel(batch), || {
            let slope = g.variable::<f32>("slope", [], Init::Zeros);
            let error = slope * x - y;
            (slope, (error * error).mean(batch))
        });
        let (hetr, xs) = (Transformer::new(), Array1::linspace(-1f32, 1.0, 101));
        let step = hetr.computation([slope, Sgd::new(0.5).minimize(loss)]).unwrap();
        Vec::from_iter(
            (0..50)
                .map(|_| values(&step.run([x.feed(&xs), y.feed(&(3.0 * &xs))]).unwrap(), slope)[0]),
        )
    });
    assert!(
        is_close(&slopes[1], &slopes[0], 1e-6) && (slopes[1][49] - 3.0).abs() < 1e-5,
        "{slopes:?}"
    );
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Vulkan's drivers can be hidden")]
fn without_a_driver_the_error_says_what_to_install() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hetr"));
    command.args(["devices", "--devices", "wgpu:0", "--test", "elementwise"]);
    let output = command
        .env("VK_ICD_FILENAMES", "none.json")
        .env("VK_DRIVER_FILES", "none.json")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(
        said.contains("wgpu   none: no driver") && said.contains("wgpu:0: no driver"),
        "{said}"
    );
    assert!(output.status.code() == Some(1) && said.contains("libvulkan1"), "{said}");
}
