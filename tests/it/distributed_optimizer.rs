//! Training through a group, against one transformer that sees all the samples.

use std::ops::ControlFlow;
use std::path::Path;

use hetr::collective::{DistributedOptimizer, Group};
use hetr::data::{Arrays, Dataset, Loader};
use hetr::ndarray::{Array1, array};
use hetr::nn::Linear;
use hetr::optim::{AdamW, Optimizer, Schedule, Sgd};
use hetr::train::{Checkpoints, Fit, Metric, Progress, share_of};
use hetr::{DType, Devices, Error, Graph, Init, Tensor, Transformer};

use crate::common::{array, assert_close, assert_fails_with, noise};

/// Ranks have 2, 1, 0 and 0 batches, with the gradients 2 and 6, and 4.
pub fn uneven_batches(group: &Group) {
    let gradients = Array1::from([vec![2f32, 6.], vec![4.], vec![], vec![]][group.rank()].clone());
    let expected = if group.size() > 1 { [-3.0 - 6.0] } else { [-2.0 - 6.0] };
    let g = Graph::new();
    let x = g.input::<f32>("x", g.open_axis("batch"));
    let w = g.variable::<f32>("w", g.axis("one", 1), Init::Constant(group.rank() as f64));
    let loss = (x * w).mean([x.axes(), w.axes()].concat());
    let optimizer = || DistributedOptimizer::new(group, Sgd::new(1.0));

    let (hetr, data) = (Transformer::new(), Arrays::new().with("x", &gradients));
    let epochs = Fit::new(loss, optimizer()).loader(Loader::new(1)).quiet().run(&hetr, &data);
    assert_eq!(epochs.unwrap()[0].step, 2);
    assert!(hetr.get::<f32>(w).unwrap().iter().eq(&expected));

    let hetr = Transformer::new();
    let mut step = optimizer().compile(&hetr, loss, []).unwrap();
    gradients.iter().for_each(|&gradient| drop(step.run([x.feed(&array![gradient])]).unwrap()));
    step.join().unwrap();
    assert!(hetr.get::<f32>(w).unwrap().iter().eq(&expected));
}

fn samples(len: usize) -> Arrays {
    Arrays::new()
        .with("x", &noise(&[len, 4], 1).mapv(|value| value as f32))
        .with("y", &array(&[len], (0..).map(|at: i64| at * at % 3)))
        .with("counts", &array(&[len], (0..).map(|at| at % 3 != 1 || at > 8)))
}

/// The loss, its mask, and the accuracy.
fn model(g: &Graph, dropout: f64) -> (Tensor<'_>, Tensor<'_>, Metric<'_>) {
    let (batch, feature, class) = (g.open_axis("batch"), g.axis("feature", 4), g.axis("class", 3));
    let (x, y) = (g.input::<f32>("x", [batch, feature]), g.input::<i64>("y", batch));
    let (counts, logits) = (g.input::<bool>("counts", batch), Linear::new("out", feature, class));
    let logits = logits.apply(x.dropout(dropout));
    let total = counts.select(logits.cross_entropy(y, class), 0).sum(batch);
    (total / counts.cast(DType::F32).sum(batch), counts, Metric::accuracy(logits, y, class))
}

fn optimizer() -> impl Optimizer {
    AdamW::new(Schedule::cosine(0.1, 0.01, 10)).clip_norm(0.3)
}

fn weights(hetr: &Transformer, loss: Tensor) -> Vec<f64> {
    loss.parameters().into_iter().flat_map(|w| hetr.get::<f32>(w).unwrap()).map(f64::from).collect()
}

fn figures(epochs: &[Progress]) -> Vec<f64> {
    let metrics = epochs
        .iter()
        .flat_map(|epoch| epoch.metrics.iter().chain(epoch.validation.as_ref().unwrap().iter()));
    metrics.map(|(_, value)| value).chain(epochs.iter().map(|epoch| epoch.step as f64)).collect()
}

/// Trains in steps of 6 samples, alone or as a worker, and returns the weights and the figures.
fn train(
    worker: Option<(&Group, usize)>,
    steps: u64,
    folder: Option<&Path>,
) -> (Vec<f64>, Vec<f64>) {
    let (rank, size) = worker.map_or((0, 1), |(group, _)| (group.rank(), group.size()));
    let (g, data) = (Graph::with_seed(rank as u64), samples(19));
    let ((loss, mask, accuracy), own) = (model(&g, 0.0), share_of(&data, rank, size));
    let fit = match worker {
        None => Fit::new(loss, optimizer()).loader(Loader::new(6)),
        Some((group, batches)) => {
            Fit::new(loss, DistributedOptimizer::new(group, optimizer()).accumulate(batches))
                .loader(Loader::new(6 / size / batches))
        }
    };
    let fit = fit.loss_mask(mask).metric(accuracy).validate(&own).steps(steps).quiet();
    let fit = folder.map(Checkpoints::new).into_iter().fold(fit, Fit::checkpoints);
    let devices = Devices::cpu(0..1 + u32::from(rank == 1));
    let hetr = Transformer::builder()
        .devices(devices.clone())
        .split("data".parse().unwrap())
        .build()
        .unwrap();
    let epochs = fit.run(&hetr, &own).unwrap();
    (weights(&hetr, loss), figures(&epochs))
}

#[test]
fn workers_train_as_one_transformer_does_on_all_their_samples() {
    let alone = train(None, 10, None);
    for (workers, batches) in [(1, 1), (2, 1), (3, 1), (3, 2), (1, 3), (6, 1)] {
        let all =
            Group::builder().on_threads(workers, |group| train(Some((group, batches)), 10, None));
        let all = all.unwrap();
        // Rank 1 has two devices, and so rounds the clipping norm in its own way.
        assert!(all.iter().skip(2).all(|own| *own == all[0]));
        all.iter().for_each(|(weights, _)| assert_close(weights, &alone.0));
        assert_close(&all[0].1, &alone.1);
    }
}

#[test]
fn a_run_resumes_on_the_same_or_another_number_of_workers() {
    let alone = train(None, 10, None).0;
    // An epoch has 4 steps, and in its last only rank 0 has a batch.
    for (stop, workers) in [(3, 2), (5, 2), (4, 3), (8, 1)] {
        let folder = tempfile::tempdir().unwrap();
        let run = |workers, steps| {
            let work = |group: &Group| train(Some((group, 1)), steps, Some(folder.path())).0;
            Group::builder().on_threads(workers, work).unwrap()
        };
        run(2, stop);
        run(workers, 10).iter().for_each(|weights| assert_close(weights, &alone));
    }
}

/// Runs a fit that `change` has made on each of three workers.
fn fit_on_three(
    data: impl Fn(usize) -> Box<dyn Dataset> + Sync,
    change: impl for<'g, 'a> Fn(Fit<'g, 'a>, usize) -> Fit<'g, 'a> + Sync,
) -> Vec<hetr::Result<Vec<Progress>>> {
    let work = |group: &Group| {
        let (g, rank) = (Graph::new(), group.rank());
        let fit = Fit::new(model(&g, 0.0).0, DistributedOptimizer::new(group, optimizer()));
        let outcome =
            change(fit.batch(4).epochs(3).quiet(), rank).run(&Transformer::new(), &*data(rank));
        group.barrier().unwrap();
        outcome
    };
    Group::builder().on_threads(3, work).unwrap()
}

#[test]
fn what_ends_the_run_of_one_worker_ends_all() {
    let all = |_| Box::new(samples(12)) as Box<dyn Dataset>;
    let stops = |progress: &Progress| {
        Ok(if progress.step == 4 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    };
    for outcome in fit_on_three(all, |fit, rank| if rank == 1 { fit.on_step(stops) } else { fit }) {
        assert_eq!(outcome.unwrap().last().unwrap().step, 4);
    }
    let fails = |progress: &Progress| match progress.epoch {
        3 => Err(Error::data("the disk is full")),
        _ => Ok(ControlFlow::Continue(())),
    };
    let outcomes = fit_on_three(all, |fit, rank| if rank == 2 { fit.on_epoch(fails) } else { fit });
    for (outcome, who) in outcomes.into_iter().zip(["rank 2", "rank 2", ""]) {
        assert_fails_with(outcome, &[who, "the disk is full"]);
    }

    let spoilt = |rank| match rank {
        1 => Box::new(samples(12).with("x", &array(&[12, 4], [f32::NAN; 48]))),
        _ => all(rank),
    };
    for outcome in fit_on_three(spoilt, |fit, _| fit) {
        assert!(matches!(outcome, Err(Error::Diverged { step: 1, .. })), "{outcome:?}");
    }
    for outcome in fit_on_three(|_| Box::new(samples(0)), |fit, _| fit) {
        assert_fails_with(outcome, &["no samples"]);
    }
    for outcome in
        fit_on_three(all, |fit, rank| if rank == 0 { fit.weights("absent") } else { fit })
    {
        assert_fails_with(outcome, &["absent"]);
    }
}

#[test]
fn workers_need_the_same_model_and_draw_their_own_masks() {
    let work = |group: &Group| {
        let (g, hetr) = (Graph::new(), Transformer::new());
        let optimizer = || DistributedOptimizer::new(group, Sgd::new(0.1));
        let loss = |name: &str, len: usize| {
            let kept = g.variable::<f32>(name, g.axis(name, len), Init::Constant(1.0)).dropout(0.5);
            (kept.sum(kept.axes()), kept)
        };
        let misfit = optimizer().compile(&hetr, loss("v", 2 + group.rank()).0, []);
        assert_fails_with(misfit, &["rank 0 has \"v\" as f32[v=2]", "rank 1 \"v\" as f32[v=3]"]);
        let (loss, kept) = loss("w", 64);
        assert_fails_with(optimizer().accumulate(0).compile(&hetr, loss, []), &["at least 1"]);
        let results = optimizer().compile(&hetr, loss, [kept]).unwrap().run([]).unwrap();
        results.get::<f32>(kept).unwrap().to_owned()
    };
    let masks = Group::builder().on_threads(2, work).unwrap();
    assert_ne!(masks[0], masks[1]);
}
