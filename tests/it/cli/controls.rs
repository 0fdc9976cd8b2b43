//! The flags of a fine-tuning run. `scripts/check_training.py` compares them with PyTorch.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use hetr::ndarray::Array2;
use rustix::process::{Pid, Signal, kill_process};

use super::*;

const TRAIN: &str = "train model.json --label t --optimizer sgd -o w.npz";
/// With inputs of zero the output is `b`. Each step halves its distance from the targets.
const HALVE: &str = "--data data.npz --loss mse --lr 0.5";

/// `b` starts at [10, 20], and these targets lie so far from that.
fn at_distances(distances: &[f32]) -> Arrays {
    let targets =
        Array2::from_shape_fn((distances.len(), 2), |(row, at)| [10.0, 20.0][at] + distances[row]);
    Arrays::new().with("x", &Array2::<f32>::zeros((distances.len(), 3))).with("t", &targets)
}

fn distance(folder: &Folder) -> f32 {
    folder.read("w.npz", "b")[0] - 10.0
}

fn log(folder: &Folder) -> Vec<Value> {
    let lines = fs::read_to_string(folder.path("log.jsonl")).unwrap();
    lines.lines().map(|line| line.parse().unwrap()).collect()
}

#[test]
fn the_output_is_the_best_epoch_and_the_log_says_which() {
    let folder = Folder::new();
    folder.write("data.npz", at_distances(&[16.0]));
    folder.write("held.npz", at_distances(&[13.0, 12.0]));
    let train = |rest: &str| folder.hetr(&format!("{TRAIN} {HALVE} --validate held.npz {rest}"));
    assert_eq!(train("--epochs 4").unwrap(), "loss 4.0000\nvalidation loss 6.5000\n");
    assert_eq!(distance(&folder), 15.0);

    let best = "--keep-best --checkpoint saved --log log.jsonl";
    train(&format!("{best} --epochs 3")).unwrap();
    let printed = train(&format!("{best} --epochs 4 --devices cpu:0,cpu:1 --split fsdp")).unwrap();
    assert_eq!(printed, "loss 4.0000\nvalidation loss 0.5000 (epoch 2)\n");
    assert_eq!(distance(&folder), 12.0);
    let figures = |line: &Value| {
        ["/validation/loss", "/best/epoch", "/learning_rate"].map(|key| line.pointer(key)?.as_f64())
    };
    let expected = [[20.5, 1.0, 0.5], [0.5, 2.0, 0.5], [2.5, 2.0, 0.5], [6.5, 2.0, 0.5]];
    assert_eq!(
        Vec::from_iter(log(&folder).iter().map(figures)),
        expected.map(|line| line.map(Some))
    );

    // A run may write its best weights over those that it started from.
    let again = "--weights w.npz --keep-best --checkpoint again";
    for epochs in [2, 3] {
        train(&format!("{again} --epochs {epochs}")).unwrap();
        assert_eq!(distance(&folder), 14.0);
    }
}

#[test]
fn an_interrupted_run_saves_its_best_weights_too() {
    let folder = Folder::new();
    folder.write("data.npz", at_distances(&[16.0, 12.5]));
    let train = format!("{TRAIN} {HALVE} --hold-out 0.5 --no-shuffle --keep-best");
    let mut endless = folder.command(&format!("{train} --epochs 1000000000"));
    let mut child = endless.stderr(Stdio::piped()).spawn().unwrap();
    for line in BufReader::new(child.stderr.take().unwrap()).lines() {
        if line.unwrap().contains("end of epoch 4,") {
            kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
        }
    }
    assert_eq!(child.wait().unwrap().code(), Some(143));
    folder.hetr(&format!("{train} --epochs 4 --checkpoint w.interrupted")).unwrap();
    assert_eq!(distance(&folder), 12.0);
    let last = folder.hetr("run model.json --inputs data.npz --weights w.interrupted -o out.npz");
    assert!(last.is_ok() && folder.read("out.npz", "y")[[0, 0]] >= 25.0);
}

#[test]
fn schedules_span_the_steps_of_the_run_and_clipping_limits_each() {
    let folder = Folder::new();
    folder.write("data.npz", at_distances(&[1000.0; 5]));
    // Three batches make two steps an epoch.
    let recipe = "--data data.npz --loss mse --lr 1 --batch 2 --accumulate 2 --clip-norm 2";
    let half_root = 0.5f64.sqrt() / 2.0;
    for (flags, rates) in [
        ("--epochs 3 --warm-up 0.3 --schedule linear", [0.5, 1.0, 1.0, 0.75, 0.5, 0.25]),
        (
            "--steps 6 --warm-up 2 --schedule cosine",
            [0.5, 1., 1., 0.5 + half_root, 0.5, 0.5 - half_root],
        ),
        ("--epochs 3 --warm-up 4", [0.25, 0.5, 0.75, 1.0, 1.0, 1.0]),
    ] {
        _ = fs::remove_file(folder.path("log.jsonl"));
        folder.hetr(&format!("{TRAIN} {recipe} {flags} --log log.jsonl --report-every 1")).unwrap();
        let steps = Vec::from_iter(log(&folder).into_iter().filter(|line| line["kind"] == "steps"));
        let logged =
            |key: &str| Vec::from_iter(steps.iter().map(|line| line[key].as_f64().unwrap()));
        assert_close(&logged("learning_rate"), &rates);
        assert_close(&logged("gradient_norm")[..1], &[1000.0 * 2f64.sqrt()]);
        assert_close(&[distance(&folder).into()], &[rates.iter().sum::<f64>() * 2f64.sqrt()]);
    }
}

#[test]
fn accumulation_gives_the_weights_of_one_large_batch_under_every_launcher() {
    let folder = Folder::new();
    let labels = literal![0i64, -100, -100, -100, 1, 0, 1, 0, -100, 1, 0];
    folder
        .write("data.npz", Arrays::new().with("x", &(noise(&[11, 3], 3) * 9.0)).with("t", &labels));
    let train = "train model.json --data data.npz --label t --loss cross-entropy --lr 0.1 \
                 --no-shuffle --clip-norm 1 -o w.npz";
    let weights = |line: String| {
        folder.hetr(&line).unwrap();
        Vec::from_iter(folder.read("w.npz", "w").mapv(f64::from))
    };
    let expected = weights(format!("{train} --epochs 3 --batch 6"));
    let ranks = format!("launch -n 2 -- {}", env!("CARGO_BIN_EXE_hetr"));
    let servers =
        cfg!(feature = "mpi").then_some(("", "--devices cpu:0,cpu:1 --launcher mpi --split fsdp"));
    for (starter, placement) in [("", ""), (&*ranks, "--split data")].into_iter().chain(servers) {
        let line = format!("{starter} {train} --epochs 3 --batch 2 --accumulate 3 {placement}");
        assert_close(&weights(line), &expected);
    }
    // A checkpoint holds no gradients, so a run may go on with batches of another size.
    weights(format!("{train} --steps 3 --batch 2 --accumulate 3 --checkpoint saved"));
    assert_close(&weights(format!("{train} --epochs 3 --batch 6 --checkpoint saved")), &expected);
}

#[test]
fn only_trains_what_matches_and_is_not_frozen() {
    let folder = Folder::new();
    folder.write("data.npz", at_distances(&[16.0]).with("x", &literal![[1f32, 0., 0.]]));
    let train = |rest: &str| folder.hetr(&format!("{TRAIN} {HALVE} --steps 1 {rest}"));
    for (flags, moved) in [
        ("--only b", [1.0, 17.5]),
        ("--only w* --only b", [8.5, 17.5]),
        ("--only * --freeze b", [8.5, 10.0]),
    ] {
        train(flags).unwrap();
        assert_eq!([folder.read("w.npz", "w")[[0, 0]], folder.read("w.npz", "b")[0]], moved);
    }
    assert_fails_with(train("--only c"), &["--only \"c\" matches none of w, b"]);
    assert_fails_with(train("--only b --freeze b"), &["nothing to train"]);
}

#[test]
fn validation_labels_take_the_form_of_the_training_labels_or_are_refused() {
    let folder = Folder::new();
    let inputs = || Arrays::new().with("x", &literal![[1f32, 0., 0.], [0., 1., 0.]]);
    folder.write("classes.npz", inputs().with("t", &literal![1, 0]));
    folder.write("hot.npz", inputs().with("t", &literal![[0u8, 1], [1, 0]]));
    folder.write("soft.npz", inputs().with("t", &literal![[0.5, 0.5], [0.25, 0.75]]));
    folder.write("wrong.npz", inputs().with("t", &literal![1, 2]));
    folder.write("narrow.npz", inputs().with("t", &literal![1, 0]).with("x", &counting(&[2, 2])));
    let train = |data: &str, rest: &str| {
        folder.hetr(&format!(
            "{TRAIN} --loss cross-entropy --lr 0 --steps 1 --data {data}.npz {rest}"
        ))
    };
    // The two logits are 11 apart.
    for (data, validation) in [("classes", "hot"), ("hot", "classes"), ("soft", "hot")] {
        let printed = train(data, &format!("--validate {validation}.npz --keep-best accuracy"));
        assert!(printed.unwrap().ends_with("validation loss 5.5000, accuracy 0.5000 (epoch 1)\n"));
    }
    for (flags, parts) in [
        ("--validate soft.npz", ["in validation", "must be classes"]),
        ("--validate wrong.npz", ["in validation", "sample 1 of the labels"]),
        ("--validate narrow.npz", ["in validation", "\"x\""]),
        ("--validate in.npz", ["in validation", "no array \"t\""]),
        ("--hold-out 0.9", ["status 1", "leaves none to train on"]),
        ("--hold-out 1", ["status 2", "between 0 and 1"]),
        ("--hold-out 0.5 --validate hot.npz", ["status 2", "cannot be used with"]),
        ("--keep-best", ["status 2", "--validate"]),
        ("--warm-up 1.5", ["status 2", "a number of steps"]),
        ("--clip-norm 0", ["status 2", "positive"]),
        ("--accumulate 0", ["status 2", "--accumulate"]),
    ] {
        assert_fails_with(train("classes", flags), &parts);
    }
}

#[test]
fn data_may_be_larger_than_memory() {
    let (folder, g) = (Folder::new(), Graph::new());
    let (batch, feature) = (g.open_axis("batch"), g.axis("feature", 1 << 14));
    let w = g.variable::<f32>("w", [feature, g.axis("class", 2)], hetr::Init::Zeros);
    g.input::<f32>("x", [batch, feature]).dot(w).named("y");
    fs::write(folder.path("model.json"), g.to_json().unwrap()).unwrap();
    // 1 GiB of zeros, which are a hole in the file and take no time to write.
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (16384, 16384)}";
    let start = [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    let mut file = fs::File::create(folder.path("x.npy")).unwrap();
    file.write_all(&start).unwrap();
    file.set_len(start.len() as u64 + (1 << 30)).unwrap();
    folder.write("t.npy", Arrays::new().with("t", &array(&[1 << 14], (0..2u8).cycle())));

    let line = format!(
        "ulimit -d 300000 && exec {} {TRAIN} --data x=x.npy --data t=t.npy --hold-out 0.001 \
         --loss cross-entropy --lr 1 --batch 4 --steps 9 --threads 1",
        env!("CARGO_BIN_EXE_hetr")
    );
    let printed = outcome(Command::new("sh").args(["-c", &line]).current_dir(&folder.0)).unwrap();
    assert!(printed.contains("validation loss 0.6931"), "{printed}");
}

#[test]
fn a_wrong_label_far_into_a_large_file_is_named_before_any_step() {
    let (folder, rows) = (Folder::new(), 530_000);
    let mut labels = hetr::ndarray::Array1::<i64>::zeros(rows);
    labels[rows - 2] = 7;
    let inputs = Array2::<f32>::zeros((rows, 3));
    folder.write("data.safetensors", Arrays::new().with("x", &inputs).with("t", &labels));
    let recipe = "--data data.safetensors --loss cross-entropy --lr 1 --steps 1";
    assert_fails_with(folder.hetr(&format!("{TRAIN} {recipe}")), &["sample 529998 of", "has 7"]);
}
