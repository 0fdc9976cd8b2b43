//! `hetr train` on PyTorch's exports, against PyTorch on the modules. `fixtures/training/modules.py`
//! makes both.

use std::fs;
use std::path::Path;

use hetr::data::Arrays;

use super::*;
use crate::cli::Folder;

const PLACEMENTS: [&str; 3] = [
    "",
    "--devices cpu:0,cpu:1,cpu:2 --split data",
    "--devices cpu:0,cpu:1,cpu:2 --split pipeline --micro-batches 2",
];
const CLASSIFY: &str = "--loss cross-entropy --steps 5";

/// A folder with that fixture as `model.onnx` and, if it has any, its `data.npz`.
pub fn folder_with(name: &str) -> Folder {
    let folder = Folder::new();
    let fixture = Path::new("tests/it/fixtures/training").join(name);
    fs::copy(fixture.with_extension("onnx"), folder.path("model.onnx")).unwrap();
    _ = fs::copy(fixture.with_extension("npz"), folder.path("data.npz"));
    folder
}

fn train(rest: &str) -> String {
    format!("train model.onnx --data data.npz --label y --optimizer sgd --lr 0.1 -o w.npz {rest}")
}

#[track_caller]
pub fn assert_same(folder: &Folder, file: &str, name: &str, context: &str) {
    let read = |file| Vec::from_iter(folder.read(file, name).into_iter().map(f64::from));
    let (actual, expected) = (read(file), read("data.npz"));
    assert!(is_close(&actual, &expected, 2e-5), "{context}: {name}: {actual:?} != {expected:?}");
}

/// Compares the weights and buffers after training, and then the output in evaluation.
fn assert_trains_as_in_pytorch(names: &[&str], recipe: &str) {
    for name in names {
        let folder = folder_with(name);
        for placement in PLACEMENTS {
            let context = format!("{name} {placement}");
            let remarks = folder.remarks(&train(&format!("{recipe} {placement}")));
            assert!(!remarks.contains("warning"), "{context}: {remarks}");
            let [trained, expected] =
                ["w.npz", "data.npz"].map(|file| Arrays::read(folder.path(file)).unwrap());
            let shared = trained.names().filter(|name| expected.get::<f32>(name).is_ok());
            let compared = shared.map(|name| assert_same(&folder, "w.npz", name, &context));
            assert!(compared.count() > 0, "{context}: {trained:?}");

            let run = "run model.onnx --inputs data.npz --weights w.npz -o out.npz";
            folder.hetr(&format!("{run} {placement}")).unwrap();
            assert_same(&folder, "out.npz", "output", &context);
        }
    }
}

#[test]
fn running_statistics_move_as_the_module_was_exported() {
    let names = ["batch_norm_old", "batch_norm_new", "shared_batch_norm_old", "spectral_norm_new"];
    assert_trains_as_in_pytorch(&names, CLASSIFY);
    assert_trains_as_in_pytorch(&["frozen_batch_norm_old", "frozen_batch_norm_new"], CLASSIFY);
    assert_trains_as_in_pytorch(&["instance_norm_old"], "--loss mse --steps 5");
}

#[test]
fn embeddings_keep_their_padding_row_their_scaling_and_their_ties() {
    assert_trains_as_in_pytorch(&["padding_new", "frequency_new", "tied_new"], CLASSIFY);
}

#[test]
fn equal_weights_that_the_exporter_merged_train_apart() {
    assert_trains_as_in_pytorch(&["merged_new"], CLASSIFY);
}

/// Release 0.1.0 trained the fixture for two steps of AdamW, and then gave that output.
#[test]
fn a_checkpoint_of_merged_weights_loads_and_resumes() {
    let (folder, fixtures) = (folder_with("merged_v1"), Path::new("tests/it/fixtures/training"));
    fs::create_dir(folder.path("saved")).unwrap();
    let checkpoint = folder.path("saved/step-00000002.safetensors");
    fs::copy(fixtures.join("merged_v1.safetensors"), checkpoint).unwrap();
    folder.hetr("run model.onnx --inputs data.npz --weights saved -o out.npz").unwrap();
    assert_same(&folder, "out.npz", "output", "merged");

    let train = "train model.onnx --data data.npz --label y --loss cross-entropy --lr 0.1";
    let remarks = folder.remarks(&format!("{train} --steps 3 --checkpoint saved -o w.npz"));
    assert!(remarks.contains("resuming after step 2"), "{remarks}");
    assert_ne!(folder.read("w.npz", "0.weight"), folder.read("w.npz", "2.weight"));
}

/// Release 0.1.0 wrote these after two steps of AdamW. It trained the buffers of the first model, and
/// not the first layer of the second.
#[test]
fn a_checkpoint_that_trained_other_variables_resumes() {
    for (name, variable, moves) in [("buffers_old", "mean", false), ("split_new", "0.bias", true)] {
        let folder = folder_with(name);
        let checkpoint = "saved/step-00000002.safetensors";
        fs::create_dir(folder.path("saved")).unwrap();
        let fixture = format!("tests/it/fixtures/training/{name}_v1.safetensors");
        fs::copy(fixture, folder.path(checkpoint)).unwrap();
        let before = folder.read(checkpoint, variable);
        let train = "train model.onnx --data data.npz --label y --loss cross-entropy --lr 0.1";
        let remarks = folder.remarks(&format!("{train} --steps 3 --checkpoint saved -o w.npz"));
        assert!(
            remarks.contains("resuming after step 2") && remarks.contains(variable),
            "{remarks}"
        );
        assert_eq!(folder.read("w.npz", variable) != before, moves, "{name}");
    }
}

#[test]
fn a_last_softmax_or_sigmoid_is_not_taken_twice() {
    let names = ["softmax_old", "spelled_out_softmax_old", "sigmoid_old", "soft_labels_old"];
    assert_trains_as_in_pytorch(&names, CLASSIFY);
    let names = ["last_softmax_old", "mean_softmax_new", "positive_class_old", "exp_of_logs_old"];
    assert_trains_as_in_pytorch(&names, CLASSIFY);
}

#[test]
fn weights_before_a_sequence_are_trained() {
    assert_trains_as_in_pytorch(&["split_new"], CLASSIFY);
}

#[test]
fn buffers_of_the_usual_names_are_not_trained_although_the_file_lists_none() {
    assert_trains_as_in_pytorch(&["buffers_old"], CLASSIFY);
}

#[test]
fn gradients_at_ties_bounds_and_zeros_are_pytorchs() {
    assert_trains_as_in_pytorch(&["kinks_old", "kinks_new"], "--loss mse --steps 1");
}

#[test]
fn dropout_of_every_kind_draws_in_training_alone() {
    for name in ["dropout_old", "dropout_new"] {
        let folder = folder_with(name);
        let mut trained = Vec::new();
        for placement in PLACEMENTS {
            folder
                .hetr(&format!("run model.onnx --inputs data.npz -o out.npz {placement}"))
                .unwrap();
            assert_same(&folder, "out.npz", "output", name);
            for seed in [0, 1] {
                let recipe = format!("--loss mse --steps 2 --no-shuffle --seed {seed} {placement}");
                folder.hetr(&train(&recipe)).unwrap();
                trained.push(Vec::from_iter(folder.read("w.npz", "0.weight").mapv(f64::from)));
            }
        }
        folder.hetr("run model.onnx --inputs data.npz -o drawn.npz --train-mode").unwrap();
        assert_ne!(folder.read("drawn.npz", "output"), folder.read("out.npz", "output"));
        assert!(!is_close(&trained[0], &trained[1], 1e-3), "{name}: the seed changes nothing");
        (2..trained.len()).for_each(|at| assert_close(&trained[at], &trained[at % 2]));
    }
}

#[test]
fn an_export_that_has_lost_its_statistics_runs_but_does_not_train() {
    for (name, cause) in [("folded_new", "optimize=False"), ("instance_norm_new", "dynamo=False")] {
        let (folder, x) = (folder_with(name), pixels(&[6, 3, 4]));
        folder.write("data.npz", Arrays::new().with("x", &x).with("y", &x));
        folder.hetr("run model.onnx --inputs data.npz").unwrap();
        assert_fails_with(folder.hetr(&train("--loss mse --steps 1")), &["status 1", cause]);
    }
}

#[test]
fn a_confident_softmax_still_has_a_loss() {
    let (folder, model) = (Folder::new(), Onnx::new(21).input("x", F32, "batch 2"));
    let model = model.initializer(floats("weight", &[2, 2], &[200.0, 0.0, 0.0, 0.0]));
    let model = model.nodes("logits = MatMul x weight; p = Softmax logits; q = Identity p");
    model.output("q", F32, "batch 2").save(&folder.0);
    folder.write("data.npz", Arrays::new().with("x", &literal![[1f32, 0.]]).with("y", &arr1(&[1])));
    let printed = folder.hetr(&train("--loss cross-entropy --steps 1")).unwrap();
    assert_eq!(printed, "loss 200.0000, accuracy 0.0000\n");
    assert_eq!(folder.read("w.npz", "weight"), literal![[199.9, 0.1], [0.0, 0.0]].into_dyn());
}
