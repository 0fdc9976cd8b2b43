//! The `hetr` command, as a user runs it.

mod controls;
mod json;
mod refusals;
mod resuming;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use hetr::data::Arrays;
use hetr::ndarray::{ArrayD, array as literal};
use hetr::{Graph, Launcher};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::*;

/// `y = x · w + b`, as `model.json`, and three rows for it as `in.npz`.
pub struct Folder(pub TempDir);

const Y: [[f32; 2]; 3] = [[11.0, 22.0], [13.0, 24.0], [20.0, 34.0]];

fn model_json() -> String {
    let g = Graph::new();
    let (batch, feature, class) = (g.open_axis("batch"), g.axis("feature", 3), g.axis("class", 2));
    let w = variable(&g, "w", &[feature, class], [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let product = g.input::<f32>("x", [batch, feature]).dot(w).named("product");
    (product + variable(&g, "b", &[class], [10.0, 20.0])).named("y");
    g.to_json().unwrap()
}

impl Folder {
    pub fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::write(folder.path("model.json"), model_json()).unwrap();
        folder.write(
            "in.npz",
            Arrays::new().with("x", &literal![[1f64, 0., 0.], [0., 1., 0.], [2., 1., 1.]]),
        );
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, arrays: Arrays) {
        arrays.write(self.path(name)).unwrap();
    }

    pub fn read(&self, file: &str, name: &str) -> ArrayD<f32> {
        Arrays::read(self.path(file)).unwrap().get(name).unwrap().to_owned()
    }

    /// What a command that succeeds says on stderr.
    pub fn remarks(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        let remarks = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{remarks}");
        remarks
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hetr"));
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command
    }

    /// What it prints, or its exit status and its complaint.
    pub fn hetr(&self, line: &str) -> Result<String, String> {
        outcome(&mut self.command(line))
    }

    fn json(&self, line: &str) -> Value {
        self.hetr(line).unwrap().parse().unwrap()
    }
}

fn outcome(command: &mut Command) -> Result<String, String> {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    match output.status.code().unwrap() {
        0 => Ok(stdout),
        status => Err(format!("status {status}, {} bytes of results: {stderr}", stdout.len())),
    }
}

fn run_gives_the_same_outputs_under_every_placement(launcher: Launcher) {
    let (folder, launcher) = (Folder::new(), format!("--launcher {launcher:?}").to_lowercase());
    for placement in [
        "",
        "--split data",
        "--split tensor",
        "--split pipeline",
        "--shares 1,2",
        "--shard w:0",
        "--shard x:feature --shard product:-1",
    ] {
        let call =
            format!("model.json --inputs in.npz --devices cpu:0,cpu:1 {launcher} {placement}");
        assert_eq!(folder.hetr(&format!("run {call} --output out.npz")).unwrap(), "");
        assert_eq!(folder.read("out.npz", "y"), hetr::ndarray::arr2(&Y).into_dyn());
        assert!(folder.hetr(&format!("check {call}")).unwrap().starts_with("every op agrees"));
    }
}
on_both_launchers!(run_gives_the_same_outputs_under_every_placement);

#[test]
fn inputs_come_by_name_or_alone_and_results_can_be_printed() {
    let folder = Folder::new();
    folder.write("one.npy", Arrays::new().with("any", &literal![[0f32, 1., 0.]]));
    for inputs in ["one.npy", "x=one.npy"] {
        let printed =
            folder.hetr(&format!("run model.json --inputs {inputs} --result product --result y"));
        assert_eq!(printed.unwrap(), "product: f32[1, 2]\n[[3, 4]]\ny: f32[1, 2]\n[[13, 24]]\n");
    }
}

#[test]
fn a_failed_run_says_what_the_model_expects_and_leaves_the_output_alone() {
    let folder = Folder::new();
    fs::write(folder.path("out.npz"), "precious").unwrap();
    folder.write("name.npz", Arrays::new().with("pixels", &counting(&[1, 3])));
    folder.write("shape.npz", Arrays::new().with("x", &counting(&[1, 4])));
    folder.write("dtype.npz", Arrays::new().with("x", &literal![[1, 2, 3]]));
    let run = |rest: &str| folder.hetr(&format!("run model.json --output out.npz {rest}"));
    for (inputs, given) in
        [("name.npz", "\"pixels\""), ("shape.npz", "f32[1, 4]"), ("dtype.npz", "i32[1, 3]")]
    {
        assert_fails_with(
            run(&format!("--inputs {inputs}")),
            &["status 1, 0 bytes", given, "x: f32[batch=?, feature=3]"],
        );
    }
    assert_fails_with(run(""), &["status 1", "\"x\" was not fed"]);
    assert_fails_with(run("--inputs in.npz --inputs in.npz"), &["status 1", "fed twice"]);
    assert_fails_with(run("--inputs absent.npz"), &["status 1", "absent.npz"]);
    assert_fails_with(
        run("--inputs in.npz --devices cpu:0 --shard v:0"),
        &["status 1", "no tensor \"v\""],
    );
    assert_fails_with(
        run("--inputs in.npz --devices cpu:0 --shard w:2"),
        &["status 1", "no axis 2"],
    );
    for usage in ["--shard w:0", "--devices tpu:0", "--split sideways", "--frobnicate"] {
        assert_fails_with(run(usage), &["status 2"]);
    }
    assert_eq!(fs::read_to_string(folder.path("out.npz")).unwrap(), "precious");
    assert_fails_with(
        folder.hetr("run model.json --inputs in.npz -o out.txt"),
        &["must end in .npz"],
    );
}

#[test]
fn plan_shows_the_costs_and_each_pass() {
    let folder = Folder::new();
    let plan = |rest: &str| format!("plan model.json --devices cpu:0,cpu:1 {rest}");
    let costs = |rest: &str, key: &str| {
        let json = folder.json(&plan(&format!("{rest} --json")));
        json["devices"]
            .as_array()
            .unwrap()
            .iter()
            .map(|device| device[key].as_u64().unwrap())
            .collect::<Vec<_>>()
    };
    assert_eq!(costs("--inputs in.npz", "flops"), [42]);
    assert_eq!(costs("--inputs in.npz --split data", "flops"), [28, 14]);
    assert_eq!(costs("--axis batch=1 --split pipeline", "flops"), [12, 2]);
    assert_eq!(costs("--axis batch=8 --shard w:class", "variable_bytes"), [16, 16]);

    for pass in ["simplify", "device-assign", "Communication", "distributed", "AxesUpdate"] {
        assert!(
            folder
                .hetr(&plan(&format!("--axis batch=4 --after {pass}")))
                .unwrap()
                .contains("variable \"w\"")
        );
    }
    folder.hetr(&plan("--axis batch=4 --dot plan.dot")).unwrap();
    assert!(fs::read_to_string(folder.path("plan.dot")).unwrap().starts_with("digraph"));
    assert_fails_with(folder.hetr(&plan("")), &["--axis batch=LENGTH"]);
    assert_fails_with(folder.hetr(&plan("--axis bach=4")), &["no input has an open axis \"bach\""]);
}

#[test]
fn train_writes_the_weights_that_run_loads() {
    // Only the first row of `w` and `b` matter, and the errors are 2 and -4.
    let folder = Folder::new();
    folder.write(
        "data.npz",
        Arrays::new().with("x", &literal![[1f32, 0., 0.]]).with("t", &literal![[9f64, 26.]]),
    );
    let train = "train model.json --data data.npz --label t --loss mse --optimizer sgd --lr 0.25 --devices cpu:0,cpu:1 --split data";
    assert_eq!(
        folder.hetr(&format!("{train} --steps 1 --checkpoint saved -o one.npz")).unwrap(),
        "loss 10.0000\n"
    );
    assert_eq!(folder.read("one.npz", "b"), literal![9.5, 21.0].into_dyn());
    assert_eq!(
        folder.hetr(&format!("{train} --steps 2 --checkpoint saved -o two.safetensors")).unwrap(),
        "loss 2.5000\n"
    );
    folder.hetr("run model.json --inputs in.npz --weights two.safetensors -o out.npz").unwrap();
    assert_eq!(folder.read("out.npz", "y").as_slice().unwrap()[..2], [9.5, 25.0]);
    folder.hetr("run model.json --inputs data.npz --weights saved -o out.npz").unwrap();
    assert_eq!(folder.read("out.npz", "y"), literal![[9.5, 25.0]].into_dyn());

    folder.hetr(&format!("{train} --steps 1 --freeze b* -o one.npz")).unwrap();
    assert_eq!(folder.read("one.npz", "b"), literal![10.0, 20.0].into_dyn());
    assert_fails_with(
        folder.hetr(&format!("{train} --steps 1 --freeze c -o one.npz")),
        &["none of w, b"],
    );
    let diverging = format!("{} --steps 1 -o one.npz", train.replace("0.25", "3e38"));
    assert_fails_with(folder.hetr(&diverging), &["no longer finite"]);
    assert_eq!(folder.read("one.npz", "b"), literal![10.0, 20.0].into_dyn());
}

#[test]
fn train_takes_classes_as_people_save_them_and_names_labels_that_do_not_fit() {
    let folder = Folder::new();
    let train = |labels: Arrays| {
        folder.write("labels.npy", labels);
        let data = "--data in.npz --data c=labels.npy --label c --loss cross-entropy";
        let printed = folder.hetr(&format!("train model.json {data} --lr 0.1 --epochs 1 -o w.npz"));
        printed.map(|printed| (printed, Arrays::read(folder.path("w.npz")).unwrap()))
    };
    let labels = Arrays::new;
    // The two logits are 11 apart in the rows that count.
    let (printed, _) = train(labels().with("c", &literal![[1i8], [0], [-100]])).unwrap();
    assert_eq!(printed, "loss 5.5000, accuracy 0.5000\n");

    let expected = train(labels().with("c", &literal![1i64, 0, 1])).unwrap();
    for same in [
        labels().with("c", &literal![1f32, 0., 1.]),
        labels().with("c", &literal![[1f64], [0.], [1.]]),
        labels().with("c", &literal![true, false, true]),
        labels().with("c", &literal![[0f32, 1.], [1., 0.], [0., 1.]]),
        labels().with("c", &literal![[0u8, 1], [1, 0], [0, 1]]),
        labels().with("c", &literal![[false, true], [true, false], [false, true]]),
    ] {
        assert_eq!(train(same).unwrap(), expected);
    }
    for (wrong, cause) in [
        (labels().with("c", &literal![0, 1, 2]), "sample 2 of the labels \"c\" has 2, which"),
        (labels().with("c", &literal![0, -1, 1]), "has -1, which is not one of the model's 2"),
        (labels().with("c", &literal![0f32, 1.5, 1.]), "sample 1 of the labels \"c\" has 1.5"),
        (labels().with("c", &literal![0f32, f32::NAN, 1.]), "has NaN"),
        (labels().with("c", &literal![[0, 1], [1, 1], [0, 1]]), "sums to 2"),
        (labels().with("c", &literal![0, 1]), "first axes of one length"),
    ] {
        assert_fails_with(train(wrong), &["status 1", cause]);
    }
}

#[test]
fn bench_devices_and_completions_print_what_scripts_read() {
    let folder = Folder::new();
    let timed = folder.json("bench model.json --inputs in.npz --calls 3 --json");
    assert!(
        timed["calls"] == 3
            && ["load_ms", "first_ms", "step_ms"].iter().all(|key| timed[key].is_f64())
    );
    assert!(folder.hetr("devices").unwrap().starts_with("cpu"));
    assert!(folder.hetr("completions bash").unwrap().contains("--micro-batches"));
}

#[test]
fn planning_for_many_devices_takes_no_more_memory_than_for_two() {
    let folder = Folder::new();
    let peak_kib = |count: u32| {
        let devices = Vec::from_iter((0..count).map(|id| format!("cpu:{id}"))).join(",");
        let mut plan = folder
            .command(&format!("plan model.json --axis batch=128 --split data --devices {devices}"));
        #[allow(clippy::zombie_processes)]
        let child = plan
            .env("HETR_CACHE", folder.path("cache"))
            .stdout(std::process::Stdio::null())
            .spawn()
            .unwrap();
        // SAFETY: any bytes make a record of usage, and the process is this test's own.
        #[allow(unsafe_code)]
        unsafe {
            let (mut status, mut usage) = (0, std::mem::zeroed::<libc::rusage>());
            assert!(libc::wait4(child.id() as i32, &mut status, 0, &mut usage) > 0 && status == 0);
            usage.ru_maxrss
        }
    };
    let (few, many) = (peak_kib(2), peak_kib(64));
    assert!(many < few + (40 << 10), "{many} KiB, against {few}");
}
