//! What the command takes although it looks odd, and how it refuses the rest.

use hetr::nn::Linear;
use hetr::{Init, f16};

use super::*;

#[test]
fn arrays_of_text_and_objects_matter_only_to_a_model_that_reads_them() {
    // `x` and `t`, with `names` of text, a pickled `meta`, `when` of dates and a scalar `version`.
    let folder = Folder::new();
    fs::write(folder.path("mixed.npz"), include_bytes!("../fixtures/mixed.npz")).unwrap();
    for placement in ["", "--devices cpu:0,cpu:1,cpu:2 --split data"] {
        folder.hetr(&format!("run model.json --inputs mixed.npz -o out.npz {placement}")).unwrap();
        assert_eq!(folder.read("out.npz", "y"), hetr::ndarray::arr2(&Y).into_dyn());
    }
    let train = "train model.json --data mixed.npz --loss cross-entropy --lr 1 --steps 1 -o w.npz";
    folder.hetr(&format!("{train} --label t")).unwrap();
    for (label, cause) in [("names", "strings"), ("meta", "objects")] {
        let refused = folder.hetr(&format!("{train} --label {label}"));
        assert_fails_with(refused, &["mixed.npz", label, cause]);
    }
    let arrays = Arrays::read(folder.path("mixed.npz")).unwrap();
    assert!(arrays.names().eq(["x", "t", "version"]));
}

#[test]
fn weights_in_bf16_go_to_numpy_as_f32_and_come_back() {
    let (folder, g) = (Folder::new(), Graph::new());
    let (batch, row) = (g.open_axis("batch"), g.axis("row", 2));
    let w = g.variable::<hetr::bf16>("w", row, Init::Zeros);
    (g.input::<hetr::bf16>("x", [batch, row]) * w).named("y");
    fs::write(folder.path("narrow.json"), g.to_json().unwrap()).unwrap();
    let x = literal![[1f32, 2.0]];
    folder.write("data.npz", Arrays::new().with("x", &x).with("t", &x));
    let recipe = "--label t --loss mse --optimizer sgd --lr 0.5 --steps 1";
    folder.hetr(&format!("train narrow.json --data data.npz {recipe} -o w.npz")).unwrap();
    folder.hetr("run narrow.json --inputs data.npz --weights w.npz -o out.npz").unwrap();
    assert_eq!(folder.read("out.npz", "y"), literal![[0.5, 4.0]].into_dyn());
}

#[test]
fn a_value_that_its_dtype_cannot_hold_is_refused() {
    let (folder, g) = (Folder::new(), Graph::new());
    let row = g.axis("row", 2);
    (g.input::<f16>("x", row) * g.variable::<f16>("w", row, Init::Zeros)).named("y");
    fs::write(folder.path("half.json"), g.to_json().unwrap()).unwrap();
    for (file, value) in [("fits", 65504f32), ("large", 70000.0)] {
        let values = literal![1.0, value];
        for suffix in ["npz", "safetensors"] {
            let arrays = Arrays::new().with("x", &values).with("w", &values);
            folder.write(&format!("{file}.{suffix}"), arrays);
        }
    }
    for placement in ["", "--devices cpu:0,cpu:1,cpu:2 --shard w:0"] {
        let run = |inputs: &str, weights: &str| {
            folder.hetr(&format!("run half.json --inputs {inputs} --weights {weights} {placement}"))
        };
        run("fits.npz", "fits.safetensors").unwrap();
        for large in ["large.npz", "large.safetensors"] {
            assert_fails_with(run("fits.npz", large), &[large, "\"w\"", "70000", "f16"]);
            assert_fails_with(run(large, "fits.npz"), &[large, "\"x\"", "70000", "f16"]);
        }
    }
}

#[test]
fn a_model_that_cannot_fit_the_machine_is_refused_by_its_largest_tensor() {
    let (folder, g) = (Folder::new(), Graph::new());
    let axes = [g.axis("row", 10_000_000), g.axis("column", 1_000_000)];
    g.variable::<f32>("table", axes, Init::Xavier).exp().sum(axes).named("total");
    fs::write(folder.path("huge.json"), g.to_json().unwrap()).unwrap();
    let three = "--devices cpu:0,cpu:1,cpu:2";
    for placement in [String::new(), format!("{three} --shard table:row")] {
        let refused = folder.hetr(&format!("run huge.json {placement}"));
        assert_fails_with(refused, &["status 1", "out of memory", "\"table\"", "f32[10000000"]);
    }
    assert_fails_with(folder.hetr(&format!("run huge.json {three}")), &["status 1", "TiB"]);
}

#[test]
fn a_budget_is_met_by_a_search_on_one_device_as_on_several() {
    let (folder, g) = (Folder::new(), Graph::new());
    let (batch, width) = (g.open_axis("batch"), g.axis("width", 4));
    let hidden = g.axis("hidden", 1024);
    let up = Linear::new("up", width, hidden).apply(g.input::<f32>("x", [batch, width]));
    Linear::new("down", hidden, width).apply(up.tanh()).named("y");
    fs::write(folder.path("wide.json"), g.to_json().unwrap()).unwrap();
    let rows = noise(&[1024, 4], 0);
    folder.write("data.npz", Arrays::new().with("x", &rows).with("t", &rows));

    // The hidden layer of a whole batch takes 4 MiB.
    let train = "train wide.json --data data.npz --label t --loss mse --optimizer sgd --lr 0.1 \
                 --batch 1024 --steps 2 -o w.npz";
    let expected = folder.hetr(train).unwrap();
    for devices in ["", "--devices cpu:0", "--devices cpu:0,cpu:1"] {
        assert_eq!(folder.hetr(&format!("{train} {devices} --memory 3MiB")).unwrap(), expected);
        assert_fails_with(folder.hetr(&format!("{train} {devices} --memory 1KiB")), &["1.0 KiB"]);
    }
}

#[test]
fn errors_name_no_line_of_hetrs_source() {
    let (folder, g) = (Folder::new(), Graph::new());
    let (batch, word) = (g.open_axis("batch"), g.axis("word", 3));
    g.variable::<f32>("table", word, Init::Zeros).gather(word, g.input::<i64>("ids", batch));
    fs::write(folder.path("lookup.json"), g.to_json().unwrap()).unwrap();
    folder.write("ids.npz", Arrays::new().with("ids", &literal![7]).with("t", &literal![1f32]));
    for line in [
        "run lookup.json --inputs ids.npz",
        "train lookup.json --data ids.npz --label t --loss mse --lr 1 --steps 1 -o w.npz",
        "train lookup.json --data ids.npz --label t --loss mse --lr 1 --steps 1 -o w.npz --freeze *",
    ] {
        let message = folder.hetr(line).unwrap_err();
        assert!(message.starts_with("status 1") && !message.contains(".rs"), "{message}");
    }
}
