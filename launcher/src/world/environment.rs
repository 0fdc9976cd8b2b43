//! What launchers tell a process through its environment.

use std::env;
use std::ffi::OsString;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hetr_comm::channel::Secret;
use hetr_comm::group::seconds;

use super::slurm::is_in_shell;
use crate::{LaunchError, MAX_DEVICES};

/// The variables by which `hetr launch`, or a user, makes a process a rank.
pub const RANK: &str = "HETR_RANK";
/// See [`RANK`].
pub const SIZE: &str = "HETR_SIZE";
/// Where `hetr launch` listens. The name is the same in every release, so that a program of another
/// gets as far as the handshake, which names both versions.
pub const COORDINATOR: &str = "HETR_HUB";
/// Where rank 0 is to listen, when no launcher does.
pub const ROOT: &str = "HETR_ROOT";
/// The network interface between hosts.
pub const INTERFACE: &str = "HETR_INTERFACE";

/// The variables of a rank and of the number of ranks.
type Pair = (&'static str, &'static str);

/// Those of hetr, torchrun, Open MPI, MPICH and Slurm, of which the earlier are started by the later.
/// Slurm sets the second only in a step, and so not for the batch script around one.
pub(crate) const PAIRS: [Pair; 5] =
    [(RANK, SIZE), TORCH, ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), PMI, SLURM];
const TORCH: Pair = ("RANK", "WORLD_SIZE");
const PMI: Pair = ("PMI_RANK", "PMI_SIZE");
const SLURM: Pair = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");

static IS_PYTHON: AtomicBool = AtomicBool::new(false);

/// What has started the ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Starter {
    Torchrun,
    Srun,
    Other,
}

/// Lets PyTorch's variables make this process a rank even if torchrun has not set them. Their names
/// are too plain to trust in any other program.
pub fn accept_torch_variables() {
    IS_PYTHON.store(true, Ordering::SeqCst);
}

/// Whether `srun` has set this pair, and no launcher since. With `--mpi=pmi2` it sets MPICH's too,
/// but not the count of local ranks that MPICH's own `mpirun` adds.
fn is_from_slurm(pair: Pair) -> bool {
    let values = |(rank, size)| (variable(rank), variable(size));
    pair == SLURM
        || pair == PMI && values(PMI) == values(SLURM) && variable("MPI_LOCALNRANKS").is_none()
}

/// The value of a variable, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The pair that counts, with its values.
fn told() -> Option<(Pair, String, String)> {
    let counts = |&pair: &Pair| match pair {
        TORCH => variable("TORCHELASTIC_RUN_ID").is_some(),
        _ => !(is_in_shell() && is_from_slurm(pair)),
    };
    let by_hand = IS_PYTHON.load(Ordering::SeqCst) && variable("MASTER_ADDR").is_some();
    let mut pairs = PAIRS.into_iter().filter(counts).chain(by_hand.then_some(TORCH));
    pairs.find_map(|(rank, size)| Some(((rank, size), variable(rank)?, variable(size)?)))
}

pub(crate) fn starter() -> Starter {
    match told() {
        Some((TORCH, ..)) => Starter::Torchrun,
        Some((pair, ..)) if is_from_slurm(pair) => Starter::Srun,
        _ => Starter::Other,
    }
}

/// This process's rank and the number of ranks, if a launcher has started it as one.
pub fn place() -> Result<Option<(usize, usize)>, LaunchError> {
    let Some((names, rank, size)) = told() else { return Ok(None) };
    match (rank.parse(), size.parse()) {
        (Ok(rank), Ok(size @ ..=MAX_DEVICES)) if rank < size => Ok(Some((rank, size))),
        _ => Err(LaunchError::Start(format!(
            "{}={rank:?} and {}={size:?} are no rank of a job of at most {MAX_DEVICES}",
            names.0, names.1
        ))),
    }
}

/// How long processes get to find each other.
pub fn start_timeout() -> Result<Duration, LaunchError> {
    Ok(seconds("HETR_START_TIMEOUT")
        .map_err(LaunchError::start)?
        .unwrap_or(Duration::from_secs(60)))
}

/// What no process gets by way of `mpirun`, which sends variables in the clear.
pub(crate) const SECRETS: [&str; 5] = [
    Secret::VARIABLE,
    crate::nodes::KEY,
    "HETR_FEDERATION_SECRET",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
];

/// The variables that processes on other hosts get too: hetr's own, those of its libraries, and
/// those by which programs and libraries are found.
pub(crate) fn forwarded() -> impl Iterator<Item = (OsString, OsString)> {
    const PREFIXES: [&str; 6] = ["HETR_", "NCCL_", "WGPU_", "RUST_", "UCX_", "FI_"];
    const NAMES: [&str; 8] = [
        "PATH",
        "LD_LIBRARY_PATH",
        "DYLD_LIBRARY_PATH",
        "PYTHONPATH",
        "VIRTUAL_ENV",
        "CONDA_PREFIX",
        "CUDA_HOME",
        "CUDA_PATH",
    ];
    env::vars_os().filter(|(name, _)| {
        let name = name.to_string_lossy();
        let is_listed =
            NAMES.contains(&&*name) || PREFIXES.iter().any(|start| name.starts_with(start));
        is_listed && name != Secret::VARIABLE
    })
}
