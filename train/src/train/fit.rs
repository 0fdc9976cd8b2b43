//! The settings of a training run.

use std::ops::ControlFlow;
use std::path::PathBuf;

use hetr_runtime::{Plan, Result, Tensor, Transformer};

use super::exchange::Method;
use super::metric::Measure;
use super::run::Run;
use super::{Best, Checkpoints, Learner, Metric, Progress};

use crate::data::{Dataset, Loader};

type Callback<'a> = Box<dyn FnMut(&Progress) -> Result<ControlFlow<()>> + 'a>;

/// A training run. The arrays of the data set go to the inputs of the same names.
///
/// ```
/// use std::ops::ControlFlow::{Break, Continue};
///
/// use hetr::data::{Arrays, Loader};
/// use hetr::optim::Sgd;
/// use hetr::train::{Best, Checkpoints, Fit, Metric, Progress};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// // `w` learns the mean of the labels that are not negative, and each step halves its error.
/// let batch = g.open_axis("batch");
/// let (w, y) = (g.variable::<f32>("w", [], hetr::Init::Zeros), g.input::<f32>("y", batch));
/// let loss = w.squared_error(y).masked_mean(y.ge(0), batch);
/// let data = Arrays::new().with("y", &[8f32, 8., -1.]);
/// let fit = || Fit::new(loss, Sgd::new(0.25)).loss_mask(y.ge(0));
///
/// let epochs = fit()
///     .batch(3)
///     .epochs(10)
///     .metric(Metric::mean("error", (w - y).abs()).masked(y.ge(0)))
///     .validate(&data)
///     .keep_best(Best::lowest("error"))
///     .checkpoints(Checkpoints::new(folder.join("saved")))
///     .restarts(1)
///     .log(folder.join("log.jsonl"))
///     .report_every(100)
///     .on_epoch(|done| Ok(if done.metrics["error"] < 3.0 { Break(()) } else { Continue(()) }))
///     .run(&hetr, &data)?;
/// assert_eq!((epochs.len(), hetr.get::<f32>(w)?[[]]), (3, 7.0));
///
/// // Another run, from those weights.
/// let mut losses = Vec::new();
/// let record = |step: &Progress| {
///     losses.push(step.metrics["loss"]);
///     Ok(Continue(()))
/// };
/// let tuning = fit().weights(folder.join("saved")).loader(Loader::new(3)).steps(2).quiet();
/// tuning.on_step(record).run(&hetr::Transformer::new(), &data)?;
/// assert_eq!(losses, [1.0, 0.25]);
///
/// // What a step costs, and how fast the input alone is.
/// println!("{}", fit().plan(&hetr, &data)?);
/// println!("{}", fit().input_only().run(&hetr, &data)?[0].samples_per_second);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct Fit<'g, 'a> {
    pub(super) loss: Tensor<'g>,
    pub(super) method: Method<'g, 'a>,
    /// The loss is the first.
    pub(super) measures: Vec<Measure<'g>>,
    pub(super) loader: Loader,
    pub(super) epochs: Option<u64>,
    pub(super) steps: Option<u64>,
    pub(super) validation: Option<&'a dyn Dataset>,
    pub(super) keep_best: Option<Best>,
    pub(super) weights: Option<PathBuf>,
    pub(super) checkpoints: Option<Checkpoints>,
    pub(super) restarts: Option<u32>,
    pub(super) on_step: Vec<Callback<'a>>,
    pub(super) on_epoch: Vec<Callback<'a>>,
    pub(super) log: Option<PathBuf>,
    pub(super) report_every: u64,
    pub(super) quiet: bool,
    pub(super) input_only: bool,
    pub(crate) command: Option<Command>,
}

/// What `hetr train` tells a run, so that errors can name its flags and files.
pub struct Command {
    pub model: String,
    pub data: String,
    /// The folder to save in if a run without checkpoints is interrupted.
    pub spare: PathBuf,
}

impl<'g, 'a> Fit<'g, 'a> {
    /// Minimises `loss`, the mean over a batch, for one epoch of shuffled batches of 32.
    #[track_caller]
    pub fn new(loss: Tensor<'g>, optimizer: impl Learner<'a>) -> Self {
        Self {
            loss,
            method: optimizer.method(loss),
            measures: vec![Metric::mean("loss", loss).measure()],
            loader: Loader::new(32).shuffle(loss.graph().seed()),
            epochs: None,
            steps: None,
            validation: None,
            keep_best: None,
            weights: None,
            checkpoints: None,
            restarts: None,
            on_step: Vec::new(),
            on_epoch: Vec::new(),
            log: None,
            report_every: 20,
            quiet: false,
            input_only: false,
            command: None,
        }
    }

    /// Takes batches of this many samples over all devices of the transformer, shuffled by the graph's
    /// seed.
    pub fn batch(self, samples: usize) -> Self {
        let seed = self.loss.graph().seed();
        self.loader(Loader::new(samples).shuffle(seed))
    }

    /// Takes batches as `loader` says, in place of [`batch`](Self::batch).
    pub fn loader(self, loader: Loader) -> Self {
        Self { loader, ..self }
    }

    /// Stops after this many epochs, counting those before a checkpoint.
    pub fn epochs(self, epochs: u64) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    /// Stops after this many steps, counting those before a checkpoint. Without
    /// [`epochs`](Self::epochs), it takes as many epochs as they need.
    pub fn steps(self, steps: u64) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// Says that the loss is a mean over the true elements of `mask`, such as the tokens that are
    /// not padding. Batches then count by those rather than by their samples, in the reported loss
    /// and in a step of several.
    #[track_caller]
    pub fn loss_mask(mut self, mask: Tensor<'g>) -> Self {
        self.measures[0] = Metric::mean("loss", self.loss).masked(mask).measure();
        if let Some(count) = self.measures[0].count {
            self.method.weigh_by(count);
        }
        self
    }

    /// Reports `metric` beside the loss, in training and in validation.
    #[track_caller]
    pub fn metric(mut self, metric: Metric<'g>) -> Self {
        self.measures.push(metric.measure());
        self
    }

    /// Evaluates the loss and the metrics on `data` after each epoch.
    pub fn validate(self, data: &'a dyn Dataset) -> Self {
        Self { validation: Some(data), ..self }
    }

    /// Ends with the weights of the epoch that was `best` in [validation](Self::validate), rather than
    /// the last. Until then they are kept beside the [`checkpoints`](Self::checkpoints), and so outlast
    /// a resumption, or without those in this process's memory.
    pub fn keep_best(self, best: Best) -> Self {
        Self { keep_best: Some(best), ..self }
    }

    /// Starts from the weights in a checkpoint, the newest in a folder, a safetensors file or a
    /// `.npz`. A checkpoint that is resumed must be of a run that started from the same.
    ///
    /// The file must have every variable that the loss reads. For only some,
    /// call [`Transformer::load`] beforehand.
    pub fn weights(self, path: impl Into<PathBuf>) -> Self {
        Self { weights: Some(path.into()), ..self }
    }

    /// Resumes from the newest of `checkpoints`, if there is one, and adds to them. One of a run with
    /// other seeds, data or first weights is refused with [`Error::OtherRun`](hetr_runtime::Error::OtherRun).
    pub fn checkpoints(self, checkpoints: Checkpoints) -> Self {
        Self { checkpoints: Some(checkpoints), ..self }
    }

    /// When a node fails, or an MPI server that the transformer has started, starts the devices again
    /// and goes on from the last checkpoint, up to this many times. If that host is gone, it goes on
    /// without it. It needs [`checkpoints`](Self::checkpoints), and callbacks see repeated steps again.
    /// With checkpoints, the default is once for each node.
    pub fn restarts(self, restarts: u32) -> Self {
        Self { restarts: Some(restarts), ..self }
    }

    /// Calls `callback` after each step, with that step's metrics. It may end the run.
    pub fn on_step(
        mut self,
        callback: impl FnMut(&Progress) -> Result<ControlFlow<()>> + 'a,
    ) -> Self {
        self.on_step.push(Box::new(callback));
        self
    }

    /// Calls `callback` after each epoch and its validation, and before its checkpoint. It may end
    /// the run.
    pub fn on_epoch(
        mut self,
        callback: impl FnMut(&Progress) -> Result<ControlFlow<()>> + 'a,
    ) -> Self {
        self.on_epoch.push(Box::new(callback));
        self
    }

    /// Appends each report to this file as a line of JSON.
    pub fn log(self, path: impl Into<PathBuf>) -> Self {
        Self { log: Some(path.into()), ..self }
    }

    /// Reports every so many steps, besides every epoch. The default is 20, and 0 is never.
    pub fn report_every(self, steps: u64) -> Self {
        Self { report_every: steps, ..self }
    }

    /// Prints nothing.
    pub fn quiet(self) -> Self {
        Self { quiet: true, ..self }
    }

    /// Fetches the batches and does nothing with them, to show how fast the input alone is. No
    /// variable or checkpoint is read or written.
    pub fn input_only(self) -> Self {
        Self { input_only: true, ..self }
    }

    pub(super) fn may_save(&self) -> bool {
        self.checkpoints.is_some() || self.command.is_some()
    }

    /// What a step on a batch of `data` does and costs.
    pub fn plan(&self, hetr: &Transformer, data: &dyn Dataset) -> Result<Plan> {
        self.compile(hetr, data).map(|(_, plan)| plan)
    }

    /// Trains on `data`, and returns what each epoch reported. An epoch that the run ends in is
    /// validated, reported and saved like a whole one. A run that is resumed at its end has none.
    ///
    /// Unless it resumes, it starts from the values that `hetr` holds, and the optimizer afresh.
    ///
    /// A loss that is not finite ends the run with [`Error::Diverged`](hetr_runtime::Error::Diverged), and
    /// is not saved. Before it returns an error of the data or of a callback, it saves the steps
    /// so far.
    ///
    /// Ctrl-C or SIGTERM ends the run after the step that is under way, which it saves, with
    /// [`Error::Interrupted`](hetr_runtime::Error::Interrupted). A second signal ends the process.
    pub fn run(self, hetr: &Transformer, data: &dyn Dataset) -> Result<Vec<Progress>> {
        let read = data.read_by(&self.reads()?)?;
        Run::start(self, hetr, read.as_deref().unwrap_or(data))?.finish()
    }
}

impl std::fmt::Debug for Fit<'_, '_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { loss, loader, epochs, steps, .. } = self;
        let mut fields = f.debug_struct("Fit");
        fields
            .field("loss", loss)
            .field("loader", loader)
            .field("epochs", epochs)
            .field("steps", steps)
            .finish_non_exhaustive()
    }
}
