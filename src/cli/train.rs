//! `hetr train`.

mod optimizer;
mod output;

use std::path::PathBuf;

use hetr_launcher::signal::Catcher;
use hetr_runtime::internal::TransformerExt;
use hetr_train::internal::{Command, Loss, Objective, progress_json};
use serde_json::json;
use wildmatch::WildMatch;

use self::optimizer::OptimizerArgs;
use self::output::Output;
use super::model::{Model, ModelArgs, note_unused, position, some_of};
use super::output::write_text;
use super::{Format, inputs, not_negative, remark};
use crate::data::{ArrayFiles, Arrays, Dataset, Loader, hold_out};
use crate::train::{Best, Checkpoints, Fit, Progress};
use crate::{Error, Graph, Result, Tensor};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Judge {
    Loss,
    Accuracy,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("length").args(["epochs", "steps"]).required(true))]
#[command(group = clap::ArgGroup::new("validation").args(["validate", "hold_out"]))]
pub struct Train {
    /// A .npz or .safetensors file with the inputs and the labels by name, or NAME=FILE.npy; may
    /// be repeated
    #[arg(long, value_name = "FILE", required = true, value_hint = clap::ValueHint::FilePath)]
    data: Vec<String>,
    /// Evaluate on this data after each epoch; it is given as --data is
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    validate: Vec<String>,
    /// Evaluate on this part of --data instead, and do not train on it
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    hold_out: Option<f64>,
    /// Write the weights of the epoch that was best in validation, rather than the last
    #[arg(long, value_name = "METRIC", requires = "validation", num_args = 0..=1, default_missing_value = "loss")]
    keep_best: Option<Judge>,
    /// The array that the first output should match
    #[arg(long, value_name = "NAME")]
    label: String,
    /// How to compare them
    #[arg(long)]
    loss: Loss,
    /// The position of the classes among the output's axes, for cross-entropy [default: the last or
    /// the second, whichever fits the labels]
    #[arg(long, value_name = "AXIS", allow_negative_numbers = true)]
    class_axis: Option<String>,
    /// Train only the weights that match; * stands for any text; may be repeated
    #[arg(long, value_name = "PATTERN")]
    only: Vec<String>,
    /// Leave the weights that match as they are; * stands for any text; may be repeated
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    #[command(flatten)]
    optimizer: OptimizerArgs,
    /// The samples in a batch, over all devices [default: the model's, or else 32]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    batch: Option<u32>,
    /// Stop after this many passes over the data
    #[arg(long, value_name = "N")]
    epochs: Option<u64>,
    /// Stop after this many steps
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Take the samples in the file's order
    #[arg(long)]
    no_shuffle: bool,
    /// The seed of the shuffling, of --hold-out, and of dropout in an ONNX model
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Start from these weights rather than the model's
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Save in this folder after each epoch and on Ctrl-C or SIGTERM, and resume from it
    #[arg(long, value_name = "DIR")]
    checkpoint: Option<PathBuf>,
    /// If a node or an MPI server fails, go on from the last checkpoint, up to this many times
    /// [default: once for each node]
    #[arg(long, value_name = "N", requires = "checkpoint")]
    restarts: Option<u32>,
    /// Append the metrics to this file as JSON Lines
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Report after every so many steps, besides every epoch; 0 is never
    #[arg(long, value_name = "STEPS", default_value_t = 20)]
    report_every: u64,
    /// Write the strategy to this placement file, to pin or edit it
    #[arg(long, value_name = "FILE", conflicts_with = "shard")]
    pin: Option<PathBuf>,
    /// Write the weights to this .safetensors or .npz file, or the whole model to this .onnx file
    #[arg(long, short, value_name = "WEIGHTS")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let number = not_negative(text).ok().filter(|&number| number > 0.0 && number < 1.0);
    number.ok_or("write a number between 0 and 1, such as 0.1")
}

impl Train {
    pub fn carry_out(self, format: Format) -> Result<()> {
        output::check(&self.output, &self.model.model)?;
        let mut graph = Graph::with_seed(self.seed);
        let model = self.model.read(&mut graph)?;
        let first @ (name, values) = &model.outputs[0];
        let g = values.graph();
        let output = Output::new(&self.output, &self.model.model, g.variables())?;

        let wanted = model.inputs.iter().map(|(name, _)| &**name).chain([&*self.label]);
        let wanted = Vec::from_iter(wanted);
        let mut data = inputs::open(&self.data, &model, &wanted)?;
        let given = format!("{data:?}");
        let class_axis =
            self.class_axis.as_ref().map(|axis| position(*values, name, axis)).transpose()?;
        let objective = Objective { label: &self.label, loss: self.loss, class_axis };
        let criterion = objective.loss(first, &mut data)?;
        let trained = self.choose_weights(&model, criterion.loss)?;
        self.weights.iter().try_for_each(|path| note_unused(path, g))?;

        let read: Vec<_> = g.inputs().iter().map(|input| input.name()).collect();
        let only_read = |data: ArrayFiles| data.only(read.iter().map(String::as_str));
        let open_validation = || {
            let mut data = inputs::open(&self.validate, &model, &wanted)?;
            objective.label(&criterion, &mut data).map(|()| only_read(data))
        };
        let files = (!self.validate.is_empty()).then(open_validation).transpose();
        let files = files.map_err(|error| match error {
            Error::Data(problem) => Error::Data(format!("in validation: {problem}")),
            other => other,
        })?;
        let (data, shuffle) = (only_read(data), (!self.no_shuffle).then_some(self.seed));
        let parts = self.hold_out.map(|fraction| hold_out(&data, fraction, shuffle)).transpose()?;
        let (data, validation): (&dyn Dataset, Option<&dyn Dataset>) = match (&parts, &files) {
            (Some((rest, held)), _) => (rest, Some(held)),
            (None, files) => (&data, files.as_ref().map(|files| files as _)),
        };

        // A model that was exported for one batch size gets only whole batches of it.
        let fixed = model.inputs.first().and_then(|(_, input)| input.axes().first()?.len());
        let batch = self.batch.map(|batch| batch as usize).or(fixed).unwrap_or(32);
        let fixed = fixed.filter(|&fixed| fixed == batch);
        let loader = shuffle.into_iter().fold(Loader::new(batch), Loader::shuffle);
        let is_ragged = whole_batches(data, fixed, "each epoch") < data.len();
        let loader = if is_ragged { loader.drop_last() } else { loader };
        let validation =
            validation.map(|data| First { data, len: whole_batches(data, fixed, "validation") });
        let per_epoch = self.optimizer.steps(loader.batches(data.len()));
        let steps = self.steps.unwrap_or(per_epoch.saturating_mul(self.epochs.unwrap_or(1)));

        let hetr = self.model.transformer(g)?;
        let fit = Fit::new(criterion.loss, self.optimizer.build(steps));
        let fit = fit.loader(loader).report_every(self.report_every);
        let fit = self.restarts.into_iter().fold(fit, Fit::restarts);
        let fit = (criterion.accuracy.into_iter())
            .fold(fit, |fit, (counts, accuracy)| fit.loss_mask(counts).metric(accuracy));
        let fit = validation.iter().fold(fit, |fit, data| fit.validate(data));
        let best = self.keep_best.map(|judge| match judge {
            Judge::Loss => Best::lowest("loss"),
            Judge::Accuracy => Best::highest("accuracy"),
        });
        let fit = best.into_iter().fold(fit, Fit::keep_best);
        let fit = self.epochs.into_iter().fold(fit, Fit::epochs);
        let fit = self.steps.into_iter().fold(fit, Fit::steps);
        let fit = self.weights.iter().fold(fit, Fit::weights);
        let fit = self.checkpoint.iter().map(Checkpoints::new).fold(fit, Fit::checkpoints);
        let held = self.hold_out.map_or(String::new(), |part| format!(" --hold-out {part}"));
        let fit = hetr_train::internal::with_command(
            fit,
            Command {
                model: self.model.model.display().to_string(),
                data: format!("--data {} --label {}{held}", self.data.join(" --data "), self.label),
                spare: self.output.with_extension("interrupted"),
            },
        );
        let mut is_new = crate::rank() == 0;
        let fit = fit.on_step(|_| {
            if std::mem::take(&mut is_new) {
                let config = &hetr.session()?.config;
                if !config.trials.is_empty() {
                    remark(format!("placement: {}", config.strategy()));
                }
                self.pin.iter().try_for_each(|path| write_text(path, &config.pinned()))?;
            }
            Ok(std::ops::ControlFlow::Continue(()))
        });
        let epochs =
            self.log.iter().fold(fit, Fit::log).run(&hetr, data).map_err(|error| match error {
                Error::Input(error) => model.expecting(format!("{error}\nThe data is {given}")),
                other => other,
            })?;

        // All that is left is the last write, so a first signal lets that end.
        let _catcher = Catcher::start();
        output.write(&hetr, &trained)?;
        epochs.last().iter().try_for_each(|last| format.text(summary(last)))?;
        let epochs = Vec::from_iter(epochs.iter().map(progress_json));
        format.json(json!({ "trained": trained, "epochs": epochs }))
    }

    /// Freezes what the flags leave out, and says what is left to train.
    fn choose_weights(&self, model: &Model<'_>, loss: Tensor<'_>) -> Result<Vec<String>> {
        let names = |all: Vec<Tensor<'_>>| Vec::from_iter(all.into_iter().map(Tensor::name));
        let all = names(loss.parameters());
        let patterns = |flag: &str, texts: &[String]| {
            let compile = |text: &String| {
                let pattern = WildMatch::new(text);
                let idle =
                    || Error::Setting(format!("{flag} {text:?} matches none of {}", some_of(&all)));
                all.iter().any(|name| pattern.matches(name)).then_some(pattern).ok_or_else(idle)
            };
            texts.iter().map(compile).collect::<Result<Vec<_>>>()
        };
        let (only, frozen) = (patterns("--only", &self.only)?, patterns("--freeze", &self.freeze)?);
        for (weight, name) in loss.parameters().into_iter().zip(&all) {
            let is_in =
                |patterns: &[WildMatch]| patterns.iter().any(|pattern| pattern.matches(name));
            if is_in(&frozen) || !(only.is_empty() || is_in(&only)) {
                _ = weight.freeze();
            }
        }
        let trained = names(loss.parameters());
        if trained.is_empty() {
            let cause = match self.freeze.is_empty() {
                true => "its first output depends on no weight",
                false => "--freeze leaves no weight",
            };
            let model = self.model.model.display();
            return Err(Error::Setting(format!("there is nothing to train in {model}: {cause}")));
        }
        remark(format!("training {}", some_of(&trained)));
        if !model.rewritten.is_empty() {
            remark(format!(
                "warning: the exporter seems to have folded or merged weights ({}), so training may \
                 differ from PyTorch's. Export with optimize=False, or with \
                 do_constant_folding=False in the older exporter",
                some_of(&model.rewritten)
            ));
        }
        Ok(trained)
    }
}

/// The last epoch's metrics, and the validation of the weights that were written.
fn summary(last: &Progress) -> String {
    match (&last.best, &last.validation) {
        (Some(best), _) => {
            format!("{}\nvalidation {} (epoch {})", last.metrics, best.validation, best.epoch)
        }
        (None, Some(validation)) => format!("{}\nvalidation {validation}", last.metrics),
        (None, None) => last.metrics.to_string(),
    }
}

/// How many samples of `data` fill batches of a `fixed` size. It says so if `who` leaves out some.
/// With less than one batch they all stay, for the error to count.
fn whole_batches(data: &dyn Dataset, fixed: Option<usize>, who: &str) -> usize {
    let (len, batch) = (data.len(), fixed.unwrap_or(1).max(1));
    let rest = if len < batch { 0 } else { len % batch };
    if rest > 0 {
        remark(format!(
            "the model takes only batches of {batch}, so {who} leaves out {rest} samples"
        ));
    }
    len - rest
}

/// The first samples of a data set.
struct First<'a> {
    data: &'a dyn Dataset,
    len: usize,
}

impl Dataset for First<'_> {
    fn len(&self) -> usize {
        self.len
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        self.data.batch(rows)
    }

    fn check(&self) -> Result<()> {
        self.data.check()
    }

    fn checksum(&self, name: &str) -> Option<u64> {
        self.data.checksum(name)
    }
}
