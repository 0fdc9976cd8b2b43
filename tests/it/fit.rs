//! The training loop: metrics, callbacks, reports, and runs that are interrupted.

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::ops::ControlFlow::{Break, Continue};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use hetr::data::{Arrays, Dataset, Loader};
use hetr::ndarray::{ArrayD, array as literal};
use hetr::optim::{Adam, Schedule, Sgd};
use hetr::train::{self, Checkpoints, Fit, Metric};
use hetr::{Devices, Error, Graph, Init, Launcher, Tensor, Transformer};
use serde_json::Value;
use tempfile::tempdir;

use crate::common::*;

/// A weight of 5 by `classes`, split by rows, after dropout.
struct Model<'g> {
    weight: Tensor<'g>,
    logits: Tensor<'g>,
    labels: Tensor<'g>,
    loss: Tensor<'g>,
}

fn model(g: &Graph, devices: u32, classes: usize) -> Model<'_> {
    let (batch, feature, class) =
        (g.open_axis("batch"), g.axis("feature", 5), g.axis("class", classes));
    let (x, labels) = (g.input::<f64>("x", [batch, feature]), g.input::<i64>("labels", batch));
    g.on(Devices::cpu(0..devices).parallel(feature), || {
        let weight = g.variable::<f64>("weight", [feature, class], Init::Xavier);
        let logits = x.dropout(0.3).dot(weight);
        Model { weight, logits, labels, loss: logits.cross_entropy(labels, class).mean(batch) }
    })
}

impl<'g> Model<'g> {
    fn fit<'a>(&self) -> Fit<'g, 'a> {
        Fit::new(self.loss, Adam::new(Schedule::cosine(0.1, 0.01, 50))).batch(4).quiet()
    }

    fn weights(&self, hetr: &Transformer) -> Vec<f64> {
        hetr.get::<f64>(self.weight).unwrap().into_iter().collect()
    }
}

fn samples(count: usize) -> Arrays {
    let labels = array(&[count], (0..3i64).cycle());
    Arrays::new().with("x", &noise(&[count, 5], 1)).with("labels", &labels).with("unread", &labels)
}

/// Keeps the rows of each batch of four that is fetched.
struct Watched(Arrays, Mutex<Vec<Vec<usize>>>);

impl Dataset for Watched {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn batch(&self, rows: &[usize]) -> hetr::Result<Arrays> {
        self.1.lock().unwrap().push(rows.to_vec());
        self.0.batch(rows)
    }
}

fn saved(folder: &Path) -> Vec<String> {
    let names =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> = names.filter(|name| !name.contains("lock")).collect();
    names.sort();
    names
}

fn five_samples_on_two_devices_count_once_each(launcher: Launcher) {
    let (g, hetr) = (Graph::new(), data_parallel(launcher).build().unwrap());
    let (batch, class) = (g.open_axis("batch"), g.axis("class", 3));
    let (logits, labels) = (g.input::<f32>("x", [batch, class]) * 2, g.input::<i32>("y", batch));
    let x = literal![[3f32, 2., 1.], [1., 3., 2.], [0., 0., 0.], [0., 1., f32::NAN], [2., 0., 1.]];
    let data = Arrays::new().with("x", &x).with("y", &literal![0, 2, 1, 2, -100]);
    let metrics = [
        Metric::accuracy(logits, labels, class),
        Metric::top_k(2, logits, labels, class),
        Metric::top_k(3, logits, labels, class).masked(labels.ge(0)).named("known"),
        Metric::mean("label", labels.cast(hetr::DType::F32).mean(batch)),
    ];
    for batch in [2, 5] {
        let measured = train::evaluate(&hetr, &metrics, &data, batch).unwrap();
        assert_eq!(
            measured.to_string(),
            "accuracy 0.2000, top_2 0.6000, known 0.7500, label -19.0000"
        );
        let guesses = train::predict::<i64>(&hetr, logits.argmax(class), &data, batch).unwrap();
        assert_eq!(guesses, literal![0, 1, 0, 2, 0].into_dyn());
    }
}
on_both_launchers!(five_samples_on_two_devices_count_once_each);

fn a_run_saved_on_four_devices_goes_on_alike_on_any_number(launcher: Launcher) {
    // The batches of the steps that it took, and the weights in the end.
    let run = |seed, devices, steps, folder: &Path| {
        let (g, hetr) = (Graph::with_seed(seed), transformer(launcher));
        let (model, data) = (model(&g, devices, 3), Watched(samples(20), Mutex::default()));
        let fit = model.fit().loader(Loader::new(4).shuffle(seed).prefetch(0)).steps(steps);
        fit.checkpoints(Checkpoints::new(folder)).run(&hetr, &data).unwrap();
        (data.1.into_inner().unwrap().split_off(1), model.weights(&hetr))
    };
    let (batches, weights) = run(7, 1, 6, tempdir().unwrap().path());
    let first = tempdir().unwrap();
    assert_eq!(run(7, 4, 3, first.path()).0, batches[..3]);
    for devices in [1, 3, 5] {
        let (copy, name) = (tempdir().unwrap(), "step-00000003.safetensors");
        std::fs::copy(first.path().join(name), copy.path().join(name)).unwrap();
        let resumed = run(7, devices, 6, copy.path());
        assert_eq!(resumed.0, batches[3..]);
        assert_close(&resumed.1, &weights);
    }
}
on_both_launchers!(a_run_saved_on_four_devices_goes_on_alike_on_any_number);

#[test]
fn epochs_are_validated_reported_and_saved_until_a_callback_ends_the_run() {
    let (g, hetr, folder) = (Graph::new(), Transformer::new(), tempdir().unwrap());
    let (model, data, held_out) = (model(&g, 2, 3), samples(10), samples(7));
    let (accuracy, steps) = (
        Metric::accuracy(model.logits, model.labels, g.axis("class", 3)),
        RefCell::new(Vec::new()),
    );
    let log = folder.path().join("log.jsonl");
    let fit = model
        .fit()
        .epochs(9)
        .metric(accuracy.clone())
        .validate(&held_out)
        .log(&log)
        .report_every(4);
    let fit = fit.checkpoints(Checkpoints::new(folder.path().join("saved")).every(4).keep(2));
    let fit = fit.on_step(|step| {
        steps.borrow_mut().push(step.metrics["loss"]);
        Ok(Continue(()))
    });
    let epochs = fit
        .on_epoch(|epoch| Ok(if epoch.epoch == 3 { Break(()) } else { Continue(()) }))
        .run(&hetr, &data)
        .unwrap();

    assert_eq!(
        epochs.iter().map(|progress| (progress.epoch, progress.step)).collect::<Vec<_>>(),
        [(1, 3), (2, 6), (3, 9)]
    );
    let last = &steps.borrow()[6..];
    assert_close(
        &[epochs[2].metrics["loss"]],
        &[(4.0 * last[0] + 4.0 * last[1] + 2.0 * last[2]) / 10.0],
    );
    let (measured, validated) = (
        train::evaluate(&hetr, &[Metric::mean("loss", model.loss), accuracy], &held_out, 7)
            .unwrap(),
        epochs[2].validation.clone().unwrap(),
    );
    assert_close(
        &[validated["loss"], validated["accuracy"]],
        &[measured["loss"], measured["accuracy"]],
    );
    assert_eq!(
        saved(&folder.path().join("saved")),
        ["step-00000008.safetensors", "step-00000009.safetensors"]
    );

    let lines: Vec<Value> =
        std::fs::read_to_string(log).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    let kinds: Vec<_> = lines
        .iter()
        .map(|line| format!("{} {}", line["kind"].as_str().unwrap(), line["step"]))
        .collect();
    assert_eq!(kinds, ["epoch 3", "steps 4", "epoch 6", "steps 8", "epoch 9"]);
    assert_eq!(lines[4]["validation"]["accuracy"], validated["accuracy"]);
}

#[test]
fn a_run_starts_from_supplied_weights_and_timing_the_input_changes_none() {
    let (g, hetr, folder) = (Graph::new(), Transformer::new(), tempdir().unwrap());
    let (model, path, supplied) =
        (model(&g, 2, 3), folder.path().join("weights.npz"), noise(&[5, 3], 4));
    Arrays::new().with("weight", &supplied).write(&path).unwrap();
    Fit::new(model.loss, Sgd::new(0.0).momentum(0.9))
        .weights(&path)
        .quiet()
        .run(&hetr, &samples(8))
        .unwrap();
    let epochs = model.fit().input_only().epochs(2).run(&hetr, &samples(9)).unwrap();
    assert_eq!((epochs[1].step, epochs[1].metrics.get("loss")), (6, None));
    assert_eq!(model.weights(&hetr), supplied.as_slice().unwrap());
}

/// The rate is 1 at step 0 and nothing from step 2 on.
#[test]
fn each_run_that_does_not_resume_starts_its_optimizer_afresh() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let (x, w) =
        (g.input::<f64>("x", g.open_axis("batch")), g.variable::<f64>("w", [], Init::Zeros));
    let run = |fed: f64| {
        let fit = Fit::new(
            (x * w).mean(x.axes()),
            Sgd::new(Schedule::steps(1.0, 0.0, [2])).momentum(0.5),
        );
        fit.epochs(3).quiet().run(&hetr, &Arrays::new().with("x", &literal![fed]))
    };
    assert!(run(f64::NAN).is_err());
    hetr.set(w, &hetr::ndarray::arr0(0.0)).unwrap();
    for expected in [-2.5, -5.0] {
        run(1.0).unwrap();
        assert_eq!(evaluate(&hetr, [w]), [[expected]]);
    }
}

/// The losses are 4, and three times 1, as in batches of one and of three tokens.
#[test]
fn a_masked_loss_is_reported_per_token_and_a_sampler_does_not_hinder_resuming() {
    let (folder, data) =
        (tempdir().unwrap(), Arrays::new().with("x", &literal![[4.0, 0., 0.], [1., 1., 1.]]));
    for epochs in 1..=3 {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let x = g.input::<f64>("x", [g.open_axis("batch"), g.axis("position", 3)]);
        let loss = (x + g.variable::<f64>("w", [], Init::Zeros)).masked_mean(x.gt(0), x.axes());
        if epochs == 2 {
            g.uniform::<f32>([]);
        }
        let fit = Fit::new(loss, Sgd::new(0.0))
            .loss_mask(x.gt(0))
            .batch(1)
            .epochs(epochs)
            .validate(&data);
        let done =
            fit.checkpoints(Checkpoints::new(folder.path())).quiet().run(&hetr, &data).unwrap();
        assert_eq!(
            (done.len(), done[0].metrics["loss"], done[0].validation.as_ref().unwrap()["loss"]),
            (1, 1.75, 1.75)
        );
    }
}

/// Runs on 20 samples in order, after `spoil` has changed them, and returns the error and the files.
fn spoilt(spoil: impl FnOnce(&mut ArrayD<f64>, &mut ArrayD<i64>)) -> (Error, Vec<String>) {
    let (g, folder, data) = (Graph::new(), tempdir().unwrap(), samples(20));
    let (mut x, mut labels) =
        (data.get("x").unwrap().to_owned(), data.get("labels").unwrap().to_owned());
    spoil(&mut x, &mut labels);
    let fit = model(&g, 2, 3)
        .fit()
        .loader(Loader::new(4))
        .checkpoints(Checkpoints::new(folder.path()).every(2));
    let error =
        fit.run(&Transformer::new(), &data.with("x", &x).with("labels", &labels)).unwrap_err();
    (error, saved(folder.path()))
}

#[test]
fn a_loss_that_turns_nan_names_its_step_and_is_not_saved() {
    let (error, saved) = spoilt(|x, _| x.index_axis_mut(hetr::ndarray::Axis(0), 13).fill(f64::NAN));
    assert!(matches!(error, Error::Diverged { step: 4, .. }));
    assert_fails_with(Err::<(), _>(error), &["the loss is NaN at step 4"]);
    assert_eq!(saved, ["step-00000002.safetensors"]);
}

#[test]
fn a_label_out_of_range_names_its_step_and_the_steps_before_are_saved() {
    let (error, saved) = spoilt(|_, labels| labels[13] = 3);
    assert_fails_with(
        Err::<(), _>(error),
        &["step 4", "index 3 is out of range for axis \"class\""],
    );
    assert_eq!(saved, ["step-00000002.safetensors", "step-00000003.safetensors"]);
}

#[test]
fn what_cannot_work_is_refused_before_the_first_step() {
    let (g, hetr, folder) = (Graph::new(), Transformer::new(), tempdir().unwrap());
    let (small, data, none) = (model(&g, 1, 3), samples(10), samples(0));
    let before = small.weights(&hetr);
    assert_fails_with(small.fit().run(&hetr, &none), &["no samples"]);
    assert_fails_with(
        small.fit().validate(&none).run(&hetr, &data),
        &["in validation", "no samples"],
    );
    assert_fails_with(small.fit().batch(0).run(&hetr, &data), &["no batch of 0"]);
    assert_fails_with(
        small.fit().metric(Metric::mean("loss", small.logits)).run(&hetr, &data),
        &["two metrics are named"],
    );
    assert_fails_with(
        small.fit().log(folder.path()).run(&hetr, &data),
        &[folder.path().to_str().unwrap()],
    );
    assert_fails_with(
        small.fit().run(&hetr, &Arrays::new().with("x", &noise(&[4, 5], 1))),
        &["\"labels\" was not fed"],
    );
    assert_eq!(small.weights(&hetr), before);

    let checkpoints = || Checkpoints::new(folder.path());
    small.fit().steps(1).checkpoints(checkpoints()).run(&hetr, &data).unwrap();
    assert_fails_with(
        small.fit().checkpoints(checkpoints()).run(&hetr, &samples(11)),
        &["trained on 10 samples, not 11"],
    );
    let other = Graph::new();
    let refused =
        model(&other, 1, 4).fit().checkpoints(checkpoints()).run(&Transformer::new(), &data);
    assert_fails_with(refused, &["weight", "[5, 3]", "[5, 4]"]);

    let spoilt = samples(4).with("x", &(noise(&[4, 5], 1) * f64::NAN));
    assert_fails_with(small.fit().validate(&spoilt).run(&hetr, &data), &["NaN at step 3"]);
    assert_fails_with(
        train::predict::<f64>(
            &hetr,
            small.logits.transpose([g.axis("class", 3), g.open_axis("batch")]),
            &samples(3),
            3,
        ),
        &["per sample"],
    );
    let _ = Metric::accuracy(small.logits, small.logits.gt(0), g.axis("class", 3));
    assert_fails_with(g.check(), &["not one class number per sample"]);

    let fixed = Graph::new();
    let x = fixed.input::<f64>("x", [fixed.axis("batch", 4), fixed.axis("feature", 5)]);
    let loss = (x * fixed.variable::<f64>("w", [], Init::Zeros)).mean(x.axes());
    assert_fails_with(
        Fit::new(loss, Sgd::new(0.1)).batch(4).run(&hetr, &data),
        &["last batch of 2", "drop_last"],
    );
}

/// Wide enough that saving takes most of a step.
const CLASSES: usize = 3000;

/// Trains to `steps`, saving each.
fn train_and_save(launcher: Launcher, devices: u32, steps: u64, folder: &Path) -> Vec<f64> {
    let (g, hetr) = (Graph::new(), transformer(launcher));
    let model = model(&g, devices, CLASSES);
    let fit = Fit::new(model.loss, Adam::new(0.01)).batch(4).steps(steps).report_every(1);
    fit.checkpoints(Checkpoints::new(folder).every(1).keep(1)).run(&hetr, &samples(20)).unwrap();
    model.weights(&hetr)
}

/// Each job is this very test, in a process of its own that says when it is about to save.
fn killing_a_job_as_it_saves_loses_no_checkpoint(launcher: Launcher) {
    const FOLDER: &str = "HETR_TEST_JOB_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        return drop(train_and_save(launcher, 2, 2000, folder.as_ref()));
    }
    let (folder, mut random) = (tempdir().unwrap(), fastrand::Rng::with_seed(1));
    let newest = || {
        let name =
            Checkpoints::new(folder.path()).latest().unwrap()?.file_stem()?.to_str()?.to_owned();
        name.strip_prefix("step-")?.parse::<u64>().ok()
    };
    let (kills, mut cut_short) = (if launcher == Launcher::Threads { 50 } else { 8 }, 0);
    for _ in 0..kills {
        let mut job = Command::new(std::env::current_exe().unwrap());
        job.args([
            "--exact",
            std::thread::current().name().unwrap(),
            "--nocapture",
            "--include-ignored",
        ]);
        let mut job = job
            .env(FOLDER, folder.path())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let before = newest().unwrap_or(0);
        let mut lines = BufReader::new(job.stderr.take().unwrap()).lines().map(Result::unwrap);
        let mut await_step = |step: u64| {
            let line =
                lines.find(|line| !line.contains("resuming") && !line.contains("end of")).unwrap();
            assert!(
                line.starts_with("[rank 0] epoch ")
                    && line.contains(&format!(" step {step}: loss ")),
                "{line}"
            );
            Instant::now()
        };
        let (first, second) = (await_step(before + 1), await_step(before + 2));
        std::thread::sleep((second - first).min(Duration::from_millis(50)).mul_f64(random.f64()));
        job.kill().unwrap();
        job.wait().unwrap();
        assert!(newest() > Some(before));
        cut_short += saved(folder.path())
            .iter()
            .filter(|name| !name.starts_with("step-") || !name.ends_with(".safetensors"))
            .count();
    }
    println!("{cut_short} of {kills} kills left a save unfinished");
    // Only a file that other processes write too has a name before it is whole.
    assert_eq!(cut_short > 0, launcher != Launcher::Threads);

    let steps = newest().unwrap() + 2;
    let resumed = train_and_save(launcher, 3, steps, folder.path());
    assert_eq!(saved(folder.path()), [format!("step-{steps:08}.safetensors")]);
    let (g, hetr) = (Graph::new(), Transformer::new());
    let unbroken = model(&g, 1, CLASSES);
    Fit::new(unbroken.loss, Adam::new(0.01))
        .batch(4)
        .steps(steps)
        .quiet()
        .run(&hetr, &samples(20))
        .unwrap();
    assert_close(&resumed, &unbroken.weights(&hetr));
}
on_both_launchers!(killing_a_job_as_it_saves_loses_no_checkpoint);
