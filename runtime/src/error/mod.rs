//! The one error type.

pub mod constructors;
mod federation;
mod store;

use std::path::{Path, PathBuf};

use bytesize::ByteSize;
pub use federation::FederationError;
use hetr_io::FileError;
pub use store::StoreError;

use crate::{
    Device, DeviceError, GraphError, InputError, LaunchError, Mismatch, PlacementError,
    StrategyError,
};

/// The result of anything in hetr that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

const SAME_MODEL: &str = "Resuming needs the same model, optimizer and frozen weights.";
const ANOTHER_FOLDER: &str =
    "To start anew, use another folder; this one can still give the first weights";

/// Anything that can go wrong. Variables keep their values through all but [`LaunchError::Failed`],
/// [`Error::Diverged`] and a file that fails in the middle of
/// [`Transformer::load`](crate::Transformer::load).
///
/// ```
/// use hetr::{Error, GraphError, InputError, LaunchError, Mismatch, PlacementError, StrategyError};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// fn advice(error: &Error) -> String {
///     match error {
///         Error::Input(InputError::Missing { name, .. }) => format!("feed {name}"),
///         Error::Graph(GraphError::Op { op, .. }) => format!("look at {op}"),
///         Error::Strategy(StrategyError { .. }) => "try another split".into(),
///         Error::Placement { error: PlacementError { line, .. }, .. } => format!("see line {line}"),
///         Error::Launch(LaunchError::NoMpirun { .. }) => "install MPI".into(),
///         Error::OtherModel { mismatches: all, .. } => all.iter().map(Mismatch::to_string).collect(),
///         other => other.to_string(),
///     }
/// }
///
/// let result: hetr::Result<_> = hetr.computation([g.input::<f32>("x", []).exp()])?.run([]);
/// assert_eq!(advice(&result.unwrap_err()), "feed x");
/// assert!(matches!("five".parse::<f32>().map_err(Error::data), Err(Error::Data(_))));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph has a mistake.
    #[error(transparent)]
    Graph(#[from] GraphError),
    /// An array does not fit the input or variable that it was given for.
    #[error(transparent)]
    Input(#[from] InputError),
    /// A text does not name devices.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A setting is missing or makes no sense.
    #[error("{0}")]
    Setting(String),
    /// A codec makes no sense, or some bytes are not its work.
    #[error(transparent)]
    Codec(#[from] crate::CodecError),
    /// A strategy does not fit its devices.
    #[error(transparent)]
    Strategy(#[from] StrategyError),
    /// A placement file or a cluster file has a mistake, or does not fit the graph.
    #[error("{}, {error}", path.display())]
    #[non_exhaustive]
    Placement {
        /// The file.
        path: PathBuf,
        /// The line, and what is wrong there.
        error: PlacementError,
    },
    /// A file cannot be read, or is damaged.
    #[error("{}: {problem}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        problem: String,
    },
    /// A file does not hold the variables that were to be loaded from it.
    #[error(
        "{} does not fit the variables:{}{}",
        path.display(), mismatches.iter().map(|mismatch| format!("\n  {mismatch}")).collect::<String>(),
        if *is_resuming { format!("\n{SAME_MODEL} {ANOTHER_FOLDER}") } else { String::new() }
    )]
    #[non_exhaustive]
    OtherModel {
        /// The file.
        path: PathBuf,
        /// Every name under which they differ.
        mismatches: Vec<Mismatch>,
        /// Whether training was to resume from it, which needs the optimizer's state too.
        is_resuming: bool,
    },
    /// Training was to resume from the checkpoint of a run with other seeds, data or first weights.
    #[error(
        "{} is the checkpoint of another run:{}\nTo resume it, give what it was trained with. {ANOTHER_FOLDER}",
        path.display(), differences.iter().map(|line| format!("\n  {line}")).collect::<String>()
    )]
    #[non_exhaustive]
    OtherRun {
        /// The checkpoint.
        path: PathBuf,
        /// Each thing that differs, as it was and as it is.
        differences: Vec<String>,
    },
    /// Ctrl-C or SIGTERM has ended training between two steps. The variables are as of that step.
    #[error(
        "training was interrupted by {} after step {step}, {}", hetr_launcher::signal::name(*signal),
        checkpoint.as_ref().map_or("with no folder of checkpoints to save it in".into(), |path| format!("which is saved in {}", path.display()))
    )]
    #[non_exhaustive]
    Interrupted {
        /// The signal's number. By custom, a program then exits with 128 more than that.
        signal: i32,
        /// The steps so far.
        step: u64,
        /// Where they are saved, if the run has checkpoints.
        checkpoint: Option<PathBuf>,
    },
    /// A data set cannot give what was asked of it.
    #[error("{0}")]
    Data(String),
    /// A step of training refused its batch, and changed nothing.
    #[error("the batch of step {step}: {cause}")]
    #[non_exhaustive]
    Batch {
        /// The step, counted from 1.
        step: u64,
        /// What is wrong with it.
        cause: InputError,
    },
    /// The loss of a training run is not finite. The variables are no longer of use.
    #[error(
        "the loss is {loss} at step {step}; try a lower rate or clipping, or look for bad data"
    )]
    #[non_exhaustive]
    Diverged {
        /// The step, counted from 1.
        step: u64,
        /// NaN or an infinity.
        loss: f64,
    },
    /// A plan needs more memory than the budget allows. Nothing was allocated.
    #[error(
        "the plan needs {} on {device}, which is {} over the budget of {}",
        ByteSize(*needed), ByteSize(needed - budget), ByteSize(*budget)
    )]
    #[non_exhaustive]
    OverBudget {
        /// The device that is furthest over.
        device: Device,
        /// Its peak, in bytes.
        needed: u64,
        /// The budget, in bytes.
        budget: u64,
    },
    /// A call needs more memory than this machine has, or than its cgroup allows. Nothing was
    /// allocated.
    #[error(
        "out of memory: the plan needs {} on {}, and this machine gives it at most {}; the largest \
         tensor is {largest}",
        ByteSize(*needed),
        if devices.is_empty() { "the host".into() } else { Vec::from_iter(devices.iter().map(Device::to_string)).join(", ") },
        ByteSize(*limit)
    )]
    #[non_exhaustive]
    TooLarge {
        /// The devices that share the machine's memory.
        devices: Vec<Device>,
        /// What they and the results take together, in bytes.
        needed: u64,
        /// What there is, in bytes.
        limit: u64,
        /// The name, type and size of the largest tensor.
        largest: String,
    },
    /// The search for a placement found none within the budgets.
    #[error(
        "no placement fits: the smallest that was found, {smallest}, needs {} on {device}, which has {}",
        ByteSize(*needed), ByteSize(*budget)
    )]
    #[non_exhaustive]
    NothingFits {
        /// The strategy that comes nearest.
        smallest: String,
        /// Its device that is furthest over.
        device: Device,
        /// That device's peak, in bytes.
        needed: u64,
        /// Its budget, in bytes.
        budget: u64,
    },
    /// A device has no back end, or its back end refused.
    #[error("{device}: {problem}")]
    #[non_exhaustive]
    Backend {
        /// The device.
        device: Device,
        /// What is wrong.
        problem: String,
    },
    /// The child transformers did not start, or one of them failed.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// Another rank of this program could not make the same call, so no rank has made it.
    #[error("rank {rank} on {host}: {cause}")]
    #[non_exhaustive]
    Rank {
        /// That rank.
        rank: usize,
        /// Its host.
        host: String,
        /// Its error.
        cause: String,
    },
    /// The ranks' calls under one name make no sense together. All have got this, and can go on.
    #[error("collective {name:?}: {problem}")]
    #[non_exhaustive]
    Collective {
        /// The name.
        name: String,
        /// What is wrong, with the calls.
        problem: String,
    },
    /// The members of a federation cannot reach or understand each other.
    #[error(transparent)]
    Federation(#[from] FederationError),
    /// A key-value store refused a call, or has lost a worker or a server.
    #[error(transparent)]
    Store(#[from] StoreError),
    /// A tensor is not what a method takes, such as a result that was not computed.
    #[error("tensor {name:?} {problem}")]
    #[non_exhaustive]
    Tensor {
        /// Its name.
        name: String,
        /// What is wrong.
        problem: String,
    },
    /// A request to a language model has a mistake.
    #[error("{field}: {problem}")]
    #[non_exhaustive]
    Request {
        /// Where, under its name in the OpenAI API.
        field: String,
        /// What is wrong.
        problem: String,
    },
    /// A request's prompt leaves no room in a language model's context.
    #[error("the prompt leaves no room in the maximum context length of {context} tokens")]
    #[non_exhaustive]
    PromptTooLong {
        /// The most tokens of a prompt and its reply.
        context: usize,
    },
    /// A language model has as many requests waiting as it allows.
    #[error("the queue of {queue} replies is full; try again soon")]
    #[non_exhaustive]
    QueueFull {
        /// How many replies may wait.
        queue: usize,
    },
    /// The transformer was closed or dropped.
    #[error("the transformer was closed or dropped")]
    Closed,
    /// The transformer belongs to the process that this one was forked from.
    #[error("the transformer belongs to the parent of this forked process")]
    Forked,
    /// A bug in hetr, caught before it could give a wrong answer or hang.
    #[error("internal error, please report it: {0}")]
    Internal(String),
}

impl Error {
    /// The failure of a `Dataset`, as in `.map_err(Error::data)`.
    pub fn data(problem: impl std::fmt::Display) -> Self {
        Self::Data(problem.to_string())
    }
}

impl From<FileError> for Error {
    fn from(FileError { path, problem }: FileError) -> Self {
        Self::File { path, problem }
    }
}

/// Runs `work` on `path`, and names the file in its error.
pub fn at<T>(path: &Path, work: impl FnOnce(&Path) -> std::io::Result<T>) -> Result<T> {
    Ok(hetr_io::at(path, work)?)
}

/// The message, because that is what `unwrap` and a `main` that returns the error print.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}
