//! `hetr train`.

use std::path::PathBuf;

use hetr_graph::{Scalar, with_element};
use hetr_launcher::signal::Catcher;
use hetr_runtime::internal::{TransformerExt, checkpoint};
use hetr_train::internal::{ArraysExt, Command, Loss, Objective};
use wildmatch::WildMatch;

use super::inputs;
use super::model::{Model, ModelArgs, note_unused, position, some_of};
use super::{not_negative, print, remark};
use crate::data::{Arrays, Dataset, Loader};
use crate::optim::{AdamW, Optimizer, Sgd};
use crate::train::{Checkpoints, Fit};
use crate::{Error, Graph, Result, Tensor, Transformer};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Rule {
    Sgd,
    Adamw,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("length").args(["epochs", "steps"]).required(true))]
pub struct Train {
    /// A .npz or .safetensors file with the inputs and the labels by name, or NAME=FILE.npy; may
    /// be repeated
    #[arg(long, value_name = "FILE", required = true, value_hint = clap::ValueHint::FilePath)]
    data: Vec<String>,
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
    /// Leave the weights that match as they are; * stands for any text; may be repeated
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// How to change the weights, with PyTorch's defaults
    #[arg(long, default_value = "adamw")]
    optimizer: Rule,
    /// The learning rate
    #[arg(long, value_name = "X", value_parser = not_negative)]
    lr: f64,
    /// The samples in a step, over all devices [default: the model's, or else 32]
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
    /// The seed of the shuffling, and of dropout in an ONNX model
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
    /// Write the strategy to this placement file, to pin or edit it
    #[arg(long, value_name = "FILE", conflicts_with = "shard")]
    pin: Option<PathBuf>,
    /// Write the weights to this .safetensors or .npz file
    #[arg(long, short, value_name = "WEIGHTS")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

impl Train {
    pub fn carry_out(self) -> Result<()> {
        hetr_io::check_writable(&self.output)?;
        let suffix = self.output.extension().unwrap_or_default().to_ascii_lowercase();
        if suffix == "npy" {
            return Err(Error::Setting(
                "weights are written to a .safetensors or .npz file".into(),
            ));
        }
        let mut graph = Graph::with_seed(self.seed);
        let model = self.model.read(&mut graph)?;
        let wanted = model.inputs.iter().map(|(name, _)| &**name).chain([&*self.label]);
        let mut data = inputs::read(&self.data, &model, &Vec::from_iter(wanted))?;
        let g = model.outputs[0].1.graph();
        let weights = g.variables();
        let given = format!("{data:?}");
        let output @ (name, values) = &model.outputs[0];
        let class_axis =
            self.class_axis.as_ref().map(|axis| position(*values, name, axis)).transpose()?;
        let objective = Objective { label: &self.label, loss: self.loss, class_axis };
        let (loss, classes) = objective.loss(output, &mut data)?;
        let trained = self.choose_weights(&model, loss)?;
        self.weights.iter().try_for_each(|path| note_unused(path, g))?;

        let read: Vec<_> = g.inputs().iter().map(|input| input.name()).collect();
        let data = data.only(read.iter().map(String::as_str));
        let loader = self.loader(&model, &data);
        let hetr = self.model.transformer(g)?;
        let optimizer: Box<dyn Optimizer> = match self.optimizer {
            Rule::Sgd => Box::new(Sgd::new(self.lr)),
            Rule::Adamw => Box::new(AdamW::new(self.lr)),
        };
        let fit =
            self.restarts.into_iter().fold(Fit::new(loss, optimizer).loader(loader), Fit::restarts);
        let fit = classes
            .into_iter()
            .fold(fit, |fit, (counts, accuracy)| fit.loss_mask(counts).metric(accuracy));
        let fit = self.epochs.into_iter().fold(fit, Fit::epochs);
        let fit = self.steps.into_iter().fold(fit, Fit::steps);
        let fit = self.weights.iter().fold(fit, Fit::weights);
        let fit = self.checkpoint.iter().map(Checkpoints::new).fold(fit, Fit::checkpoints);
        let fit = hetr_train::internal::with_command(
            fit,
            Command {
                model: self.model.model.display().to_string(),
                data: format!("--data {} --label {}", self.data.join(" --data "), self.label),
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
                self.pin.iter().try_for_each(|path| super::plan::write(path, &config.pinned()))?;
            }
            Ok(std::ops::ControlFlow::Continue(()))
        });
        let epochs =
            self.log.iter().fold(fit, Fit::log).run(&hetr, &data).map_err(|error| match error {
                Error::Input(error) => model.expecting(format!("{error}\nThe data is {given}")),
                other => other,
            })?;

        // All that is left is the last write, so a first signal lets that end.
        let _catcher = Catcher::start();
        self.write(&hetr, &weights, &trained, suffix == "npz")?;
        epochs.last().map_or(Ok(()), |last| print(&last.metrics))
    }

    /// Freezes what the flags name, and says what is left to train.
    fn choose_weights(&self, model: &Model<'_>, loss: Tensor<'_>) -> Result<Vec<String>> {
        let names = |all: Vec<Tensor<'_>>| Vec::from_iter(all.into_iter().map(Tensor::name));
        let all = loss.parameters();
        for pattern in &self.freeze {
            let matching =
                all.iter().filter(|weight| WildMatch::new(pattern).matches(&weight.name()));
            let frozen = Vec::from_iter(matching.map(|weight| weight.freeze()));
            if frozen.is_empty() {
                let known = some_of(&names(all));
                return Err(Error::Setting(format!(
                    "--freeze {pattern:?} matches none of {known}"
                )));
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

    /// No loss has yet shown whether the last step left the `trained` weights finite.
    fn write(
        &self,
        hetr: &Transformer,
        weights: &[Tensor<'_>],
        trained: &[String],
        is_npz: bool,
    ) -> Result<()> {
        let approve = |overflowed: &[String]| {
            checkpoint::check_finite(trained, overflowed, "nothing was written")
        };
        if !is_npz {
            return checkpoint::save(
                &mut *hetr.session()?,
                weights,
                &self.output,
                Default::default(),
                approve,
            );
        }
        let arrays = weights.iter().try_fold(Arrays::new(), |arrays, &weight| {
            with_element!(weight.dtype(), T => hetr.get::<T>(weight).map(|value| arrays.with(&weight.name(), &value)))
        })?;
        let is_wild = |value| matches!(value, Scalar::Float(number) if !number.is_finite());
        let overflowed = arrays.iter().filter(|(_, array)| array.scalars().any(is_wild));
        approve(&Vec::from_iter(overflowed.map(|(name, _)| name.to_owned())))?;
        super::write_arrays(arrays, &self.output)
    }

    /// A model that was exported for one batch size gets only whole batches of it.
    fn loader(&self, model: &Model<'_>, data: &Arrays) -> Loader {
        let fixed = model.inputs.first().and_then(|(_, input)| input.axes().first()?.len());
        let batch = self.batch.map(|batch| batch as usize).or(fixed).unwrap_or(32);
        let loader = if self.no_shuffle {
            Loader::new(batch)
        } else {
            Loader::new(batch).shuffle(self.seed)
        };
        if fixed == Some(batch) && !data.len().is_multiple_of(batch) {
            remark(format!(
                "the model takes only batches of {batch}, so each epoch leaves out {} samples",
                data.len() % batch
            ));
            return loader.drop_last();
        }
        loader
    }
}
