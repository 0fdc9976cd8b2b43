//! `hetr train --checkpoint` goes on only from a checkpoint of the same run.

use super::*;

const TRAIN: &str = "train model.json --label t --loss mse --lr 0.1 --batch 2 -o w.npz";

fn folder() -> Folder {
    let folder = Folder::new();
    for (name, rows, shift) in [("a.npz", 5, 0.0), ("b.npz", 5, 1.0), ("short.npz", 4, 0.0)] {
        let targets = counting(&[rows, 2]) + shift;
        folder.write(name, Arrays::new().with("x", &counting(&[rows, 3])).with("t", &targets));
    }
    for (name, shift) in [("first.npz", 0.0), ("second.npz", 1.0)] {
        let bias = counting(&[2]) + shift;
        folder.write(name, Arrays::new().with("w", &counting(&[3, 2])).with("b", &bias));
    }
    folder
}

#[test]
fn a_flag_that_disagrees_with_the_checkpoint_is_named_with_both_values() {
    let folder = folder();
    let train = |rest: &str| folder.hetr(&format!("{TRAIN} --checkpoint saved {rest}"));
    train("--data a.npz --seed 1 --weights first.npz --epochs 1").unwrap();
    for (flags, difference) in [
        ("--data a.npz --seed 2", "with --seed 1, not --seed 2"),
        ("--data a.npz --seed 1 --no-shuffle", "with --seed 1, not --no-shuffle"),
        ("--data b.npz --seed 1", "in --data a.npz --label t than those in --data b.npz"),
        (
            "--data short.npz --seed 1",
            "5 samples in --data a.npz --label t, not 4 in --data short.npz",
        ),
        (
            "--data a.npz --seed 1 --weights second.npz",
            "in --weights first.npz, not those in --weights second.npz",
        ),
    ] {
        let refused = train(&format!("{flags} --epochs 2"));
        assert_fails_with(refused, &["status 1", "saved/step-00000003.safetensors", difference]);
    }

    // Only the contents count, and neither the files' names nor the devices.
    fs::rename(folder.path("a.npz"), folder.path("moved.npz")).unwrap();
    let same = "--data moved.npz --seed 1 --weights first.npz --epochs 2";
    train(&format!("{same} --devices cpu:0,cpu:1,cpu:2 --split data")).unwrap();
    let resumed = folder.read("w.npz", "w");
    folder.hetr(&format!("{TRAIN} {same}")).unwrap();
    assert!((resumed - folder.read("w.npz", "w")).iter().all(|error| error.abs() < 1e-5));

    fs::copy(folder.path("b.npz"), folder.path("moved.npz")).unwrap();
    assert_fails_with(train(same), &["--data moved.npz --label t has changed"]);
}

#[test]
fn weights_are_not_passed_over_for_a_checkpoint_that_started_without_them() {
    let folder = folder();
    let train = |rest| folder.hetr(&format!("{TRAIN} --data a.npz --checkpoint saved {rest}"));
    train("--epochs 1").unwrap();
    let refused = train("--epochs 2 --weights first.npz");
    assert_fails_with(refused, &["the weights in model.json, not those in --weights first.npz"]);
    // These are the checkpoint's own.
    train("--epochs 2 --weights w.npz").unwrap();
}
