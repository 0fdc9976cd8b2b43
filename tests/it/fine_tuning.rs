//! Schedules, accumulation, held-out samples and the best weights, against arithmetic.

use std::cell::RefCell;
use std::fs;
use std::ops::ControlFlow::Continue;
use std::path::Path;

use hetr::collective::{DistributedOptimizer, Group};
use hetr::data::{Arrays, Dataset, Loader, hold_out};
use hetr::ndarray::{Array1, array as literal};
use hetr::optim::{Optimizer, Schedule, Sgd};
use hetr::train::{Best, Checkpoints, Fit, Metric};
use hetr::{Devices, Error, Graph, Init, Tensor, Transformer};
use tempfile::tempdir;

use crate::common::*;

/// A weight that starts at 0, and the mean of `(w - y)² / 2` over the `y` that are not negative.
/// Its gradient is `w` less their mean.
struct Model<'g> {
    w: Tensor<'g>,
    counts: Tensor<'g>,
    loss: Tensor<'g>,
}

impl<'g> Model<'g> {
    fn new(g: &'g Graph) -> Self {
        let y = g.input::<f64>("y", g.open_axis("batch"));
        let (w, counts) = (g.variable::<f64>("w", [], Init::Zeros), y.ge(0));
        Self { w, counts, loss: ((w - y) * (w - y) / 2).masked_mean(counts, y.axes()) }
    }

    fn weight(&self, hetr: &Transformer) -> f64 {
        hetr.get::<f64>(self.w).unwrap().sum()
    }
}

fn targets(values: &[f64]) -> Arrays {
    Arrays::new().with("y", values)
}

#[test]
fn steps_have_and_report_the_rates_of_their_schedule() {
    let half_root = 0.5f64.sqrt() / 2.0;
    for (schedule, expected) in [
        (Schedule::linear(1.0, 0.2, 6).warm_up(2), [0.5, 1.0, 1.0, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (Schedule::linear(1.0, 0.0, 2).warm_up(4), [0.25, 0.5, 0.75, 1.0, 1.0, 0.0, 0.0, 0.0]),
        (
            Schedule::cosine(1.0, 0.0, 4),
            [1.0, 0.5 + half_root, 0.5, 0.5 - half_root, 0., 0., 0., 0.],
        ),
        (Schedule::steps(1.0, 0.5, [2, 5]), [1.0, 1.0, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25]),
    ] {
        let (g, hetr, seen) = (Graph::new(), Transformer::new(), RefCell::new(Vec::new()));
        let Model { w, loss, .. } = Model::new(&g);
        // Far from the target, the clipped gradient is -1, so each step moves by its rate.
        let fit = Fit::new(loss, Sgd::new(schedule).clip_norm(1.0)).steps(8).quiet();
        let fit = fit.on_step(|step| {
            let weight = hetr.get::<f64>(w)?.sum();
            seen.borrow_mut().push([step.learning_rate, step.gradient_norm, Some(weight)]);
            Ok(Continue(()))
        });
        fit.run(&hetr, &targets(&[100.0])).unwrap();
        let mut weight = 0.0;
        assert_eq!(seen.borrow().len(), 8);
        for (step, rate) in seen.into_inner().into_iter().zip(expected) {
            assert_close(&step.map(Option::unwrap), &[rate, 100.0 - weight, weight + rate]);
            weight += rate;
        }
    }
}

#[test]
fn accumulated_batches_count_by_their_samples_or_their_unmasked_elements() {
    let plain = [1.0, 2.0, 3.0, 4.0, 5.0, 9.0, 7.0, 8.0, 12.0];
    let masked = [-1.0, -1.0, 3.0, -1.0, 5.0, 10.0, -1.0, -1.0, -1.0];
    // Batches of 2 make a step of 6 samples, and one of 3. In the second data set that has no label.
    for (data, is_masked, expected) in
        [(plain, false, 2.0 + (9.0 - 2.0) / 2.0), (masked, true, 3.0)]
    {
        for split in ["data", "zero2", "pipeline"] {
            let (g, builder) = (Graph::new(), Transformer::builder().devices(Devices::cpu(0..2)));
            let (model, hetr) =
                (Model::new(&g), builder.split(split.parse().unwrap()).build().unwrap());
            let fit = Fit::new(model.loss, Sgd::new(0.5).accumulate(3)).loader(Loader::new(2));
            let fit = if is_masked { fit.loss_mask(model.counts) } else { fit };
            let epochs = fit.quiet().run(&hetr, &targets(&data)).unwrap();
            assert_eq!(epochs[0].step, 2);
            assert_close(&[model.weight(&hetr)], &[expected]);
        }
    }
    let g = Graph::new();
    let never = Fit::new(Model::new(&g).loss, Sgd::new(0.5).accumulate(0));
    assert_fails_with(never.run(&Transformer::new(), &targets(&plain)), &["at least 1 batch"]);
}

#[test]
fn a_failed_step_leaves_no_gradients_to_the_next_run() {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let model = Model::new(&g);
    let fit = || Fit::new(model.loss, Sgd::new(0.5).accumulate(3)).loader(Loader::new(1)).quiet();
    let failed = fit().run(&hetr, &targets(&[100.0, f64::INFINITY, 1.0]));
    assert!(matches!(failed, Err(Error::Diverged { step: 1, .. })), "{failed:?}");
    fit().run(&hetr, &targets(&[1.0, 2.0, 9.0])).unwrap();
    assert_eq!(model.weight(&hetr), 2.0);
}

#[test]
fn held_out_samples_are_the_rest_of_the_data_and_repeat_with_the_seed() {
    let data = targets(&Vec::from_iter((0..20).map(f64::from)));
    let rows = |part: &dyn Dataset| {
        let all = part.batch(&Vec::from_iter(0..part.len())).unwrap();
        Vec::from_iter(all.get::<f64>("y").unwrap().iter().map(|&y| y as usize))
    };
    let held = |seed| {
        let (rest, held) = hold_out(&data, 0.25, seed).unwrap();
        let (rest, held) = (rows(&rest), rows(&held));
        assert!(held.len() == 5 && held.is_sorted(), "{held:?}");
        assert_eq!(rest, Vec::from_iter((0..20).filter(|row| !held.contains(row))));
        held
    };
    assert_eq!(held(None), [15, 16, 17, 18, 19]);
    // Checkpoints depend on this choice.
    assert_eq!(held(Some(0)), [0, 4, 12, 16, 19]);
    let mut times = [0; 20];
    (0..400).flat_map(|seed| held(Some(seed))).for_each(|row| times[row] += 1);
    assert!(times.iter().all(|count| (70..130).contains(count)), "{times:?}");

    for (fraction, cause) in [(0.0, "between 0 and 1"), (f64::NAN, "NaN"), (0.99, "leaves none")] {
        assert_fails_with(hold_out(&data, fraction, None).map(drop), &[cause]);
    }
    let (_, held) = hold_out(&data, 0.001, None).unwrap();
    assert_fails_with(held.batch(&[1]), &["out of range for 1 samples"]);
}

/// Epochs end at the weights 8, 12, 14, 15 and so on, and validation wants `wanted`.
fn towards_16(
    wanted: f64,
    best: Option<Best>,
    epochs: u64,
    folder: Option<&Path>,
) -> hetr::Result<f64> {
    let (g, hetr, validation) = (Graph::new(), Transformer::new(), targets(&[wanted]));
    let model = Model::new(&g);
    let fit = Fit::new(model.loss, Sgd::new(0.5)).metric(Metric::mean("weight", model.w));
    let fit = best.into_iter().fold(fit.validate(&validation), Fit::keep_best);
    let fit =
        folder.into_iter().fold(fit, |fit, path| fit.checkpoints(Checkpoints::new(path).keep(2)));
    fit.epochs(epochs).quiet().run(&hetr, &targets(&[16.0]))?;
    Ok(model.weight(&hetr))
}

#[test]
fn a_run_ends_with_its_best_weights_wherever_it_was_resumed() {
    let loss = || Some(Best::lowest("loss"));
    assert_eq!(towards_16(12.5, loss(), 5, None), Ok(12.0));
    assert_eq!(towards_16(13.0, loss(), 5, None), Ok(12.0), "the first of two equals");
    assert_eq!(towards_16(12.5, Some(Best::highest("weight")), 5, None), Ok(15.5));
    assert_fails_with(
        towards_16(0.0, Some(Best::highest("f1")), 1, None),
        &["\"f1\"", "\"weight\""],
    );

    let folder = tempdir().unwrap();
    let run = |wanted, best, epochs| towards_16(wanted, best, epochs, Some(folder.path()));
    let files = || {
        let names = fs::read_dir(&folder).unwrap().map(|file| file.unwrap().file_name());
        let names = names.map(|name| name.to_str().unwrap().replace("0000000", ""));
        let mut names = Vec::from_iter(
            names.filter_map(|name| Some(name.strip_suffix(".safetensors")?.to_owned())),
        );
        names.sort();
        names
    };
    assert_eq!(run(12.5, loss(), 2), Ok(12.0));
    assert_eq!(files(), ["best-1", "best-2", "step-1", "step-2"]);
    for epochs in [3, 5, 5] {
        assert_eq!(run(12.5, loss(), epochs), Ok(12.0));
    }
    assert_eq!(files(), ["best-2", "step-4", "step-5"]);
    // Training went on from the last weights, and a run that wants those leaves the best alone.
    assert_eq!(run(12.5, None, 8), Ok(16.0 - 16.0 / 256.0));
    assert_eq!(run(12.5, loss(), 8), Ok(12.0));

    assert_fails_with(run(15.0, loss(), 9), &["step-00000008", "other validation data"]);
    let other = run(12.5, Some(Best::highest("weight")), 9);
    assert_fails_with(other, &["with the lowest loss, not the highest weight"]);
    fs::remove_file(folder.path().join("best-00000002.safetensors")).unwrap();
    assert_fails_with(run(12.5, loss(), 9), &["best-00000002", "missing"]);
}

#[test]
fn an_epoch_that_was_saved_without_its_validation_can_still_be_the_best() {
    let folder = tempdir().unwrap();
    assert_eq!(towards_16(12.5, None, 2, Some(folder.path())), Ok(12.0));
    assert_eq!(towards_16(12.5, Some(Best::lowest("loss")), 4, Some(folder.path())), Ok(12.0));

    let (g, data) = (Graph::new(), targets(&[1.0]));
    let blind = Fit::new(Model::new(&g).loss, Sgd::new(0.5)).keep_best(Best::lowest("loss"));
    assert_fails_with(blind.run(&Transformer::new(), &data), &["needs a validation set"]);
}

#[test]
fn all_workers_end_with_the_best_weights_of_the_first() {
    let folder = tempdir().unwrap();
    for (epochs, folder) in [(4, None), (3, Some(folder.path())), (5, Some(folder.path()))] {
        let work = |group: &Group| {
            let (g, hetr) = (Graph::new(), Transformer::new());
            let (model, validation) = (Model::new(&g), Arrays::new().with("y", &literal![12.5]));
            let data = Arrays::new().with("y", &Array1::from_elem(1, [10.0, 22.0][group.rank()]));
            let fit = Fit::new(model.loss, DistributedOptimizer::new(group, Sgd::new(0.5)));
            let fit = folder.map(Checkpoints::new).into_iter().fold(fit, Fit::checkpoints);
            let fit = fit.validate(&validation).keep_best(Best::lowest("loss"));
            let last = fit.epochs(epochs).quiet().run(&hetr, &data).unwrap().pop().unwrap();
            (model.weight(&hetr), last.best.unwrap().epoch)
        };
        assert_eq!(Group::builder().on_threads(2, work).unwrap(), [(12.0, 2); 2]);
    }
}
