//! Where the ops of an imported model go, and what travels.

use std::path::Path;

use super::*;

/// The plan of a model's first output on three devices.
fn plan(model: &Onnx, split: &str, lengths: &[(&str, usize)]) -> hetr::Plan {
    let g = Graph::new();
    let (model, _folder) = import(&g, model);
    let settings = Transformer::builder().devices(Devices::cpu(0..3)).split(split.parse().unwrap());
    settings
        .build()
        .unwrap()
        .computation([model.outputs()[0].1])
        .unwrap()
        .plan_for(lengths)
        .unwrap()
}

#[test]
fn what_is_spelled_out_becomes_composites_and_uneven_shards_need_no_transfer() {
    let lengths = [("batch", 5), ("position", 7)];
    for (model, attention) in
        [(block(padding_mask), "attention scale"), (block(causal_mask), "attention causal")]
    {
        let data = plan(&model, "data", &lengths);
        let text = data.to_text();
        assert!([attention, "layer_norm", "gelu"].iter().all(|op| text.contains(op)), "{text}");
        assert!(
            !text.contains("softmax") && !text.contains("tanh") && data.transfers().is_empty(),
            "{text}"
        );
        let kinds: Vec<_> = plan(&model, "tensor", &lengths)
            .transfers()
            .iter()
            .map(|transfer| transfer.kind.to_string())
            .collect();
        assert_eq!(kinds, ["all-reduce"; 2]);
    }
}

#[test]
fn one_word_splits_an_image_or_a_sequence() {
    let image = plan(&cnn(), "space", &[("batch", 1), ("height", 48), ("x.3", 6)]);
    let sequence = plan(&block(causal_mask), "sequence", &[("batch", 1), ("position", 48)]);
    for (plan, kind) in [(image, "halo"), (sequence, "ring")] {
        let flops = Vec::from_iter(plan.devices().iter().map(|cost| cost.flops as f64));
        let are_even = flops.iter().all(|own| own / flops.iter().sum::<f64>() < 0.37);
        let text = plan.to_string();
        assert!(are_even && text.contains(kind) && !text.contains("gather"), "{text}");
    }
}

#[test]
fn channels_stay_last_between_the_layers_of_a_cnn() {
    let plan = plan(&cnn(), "data", &[("batch", 5), ("height", 8), ("x.3", 6)]);
    let text = plan.to_text();
    let moves_images = |line: &&str| line.contains("broadcast[0, ") && line.contains("height=");
    assert_eq!(text.lines().filter(moves_images).count(), 1, "{text}");
    assert!(plan.transfers().is_empty(), "{text}");
}

#[test]
fn a_tied_head_stays_with_its_table_in_a_pipeline() {
    let model = Onnx::new(21).input("ids", I64, "1 2").weight("table", &[40, 8]);
    let layer = |model: Onnx, n: usize| {
        model.weight(&format!("w{n}"), &[8, 8]).nodes(&format!("x{} = MatMul x{n} w{n}", n + 1))
    };
    let model = (0..10).fold(model.nodes("x0 = Gather table ids"), layer);
    let model =
        model.nodes("head = Transpose table; y = MatMul x10 head").output("y", F32, "1 2 40");
    let plan = plan(&model, "pipeline", &[]);
    assert!(plan.transfers().iter().all(|transfer| transfer.bytes == 64), "{plan}");
    assert!(plan.devices().iter().all(|device| device.flops.abs_diff(5 * 256) < 99), "{plan}");
}

#[test]
fn a_pattern_for_weights_or_for_nodes_places_both() {
    let (g, lengths) = (Graph::new(), [("batch", 2), ("height", 4), ("x.3", 4)]);
    let (model, folder) = import(&g, &cnn());
    let file = folder.path().join("placement.toml");
    for pattern in ["mix", "node_m"] {
        std::fs::write(&file, format!("[[place]]\nops = '{pattern}'\ndevices = 'cpu:1'")).unwrap();
        let hetr = Transformer::builder().placement(&file).build().unwrap();
        let plan = hetr.computation([model.outputs()[0].1]).unwrap().plan_for(&lengths).unwrap();
        let device = |name| plan.assignment(g.tensor(name).unwrap()).unwrap().device_id()[0];
        assert_eq!(["p", "mix.weight", "m", "pooled", "logits"].map(device), [0, 1, 1, 1, 0]);
    }
}

fn hetr(folder: &Path, line: &str) -> Result<String, String> {
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_hetr"));
    let done = command.args(line.split(' ')).current_dir(folder).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if done.status.success() { Ok(text(done.stdout)) } else { Err(text(done.stderr)) }
}

#[test]
fn the_command_shards_any_tensor_and_says_what_the_model_expects() {
    let folder = tempdir().unwrap();
    let (path, x) = (|name| folder.path().join(name), noise(&[3, 2, 6, 6], 1));
    cnn().save(&folder);
    let run = |name: &str, x: &ArrayD<f64>, flags: &str| {
        hetr::data::Arrays::new().with(name, x).write(path("in.npz")).unwrap();
        let done =
            hetr(folder.path(), &format!("run model.onnx --inputs in.npz --output out.npz{flags}"));
        let logits = hetr::data::Arrays::read(path("out.npz")).unwrap();
        (done, Vec::from_iter(logits.get::<f32>("logits").unwrap().iter().map(|&x| f64::from(x))))
    };
    let expected = run("x", &x, "").1;
    for shard in ["x:0", "conv.weight:0", "r:1", "p:height", "features:1"] {
        let flags = format!(" --devices cpu:0,cpu:1 --shard {shard}");
        let (done, logits) = run("x", &x, &flags);
        assert_close(&done.map(|_| logits).unwrap(), &expected);
        let plan = hetr(folder.path(), &format!("plan model.onnx --inputs in.npz{flags}")).unwrap();
        assert_eq!(plan.contains("transfers"), shard != "x:0", "{shard}: {plan}");
    }
    let before = run("x", &x, "").1;
    let (done, logits) = run("x", &noise(&[3, 5, 6, 6], 1), "");
    assert_fails_with(done, &["f32[batch=3, x.1=2, height=6, x.3=6]", "[3, 5, 6, 6]"]);
    assert_eq!(logits, before);
}
