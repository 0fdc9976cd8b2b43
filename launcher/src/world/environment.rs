//! What launchers tell a process through its environment.

use std::env;
use std::time::Duration;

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

/// Those of hetr, Open MPI, MPICH and Slurm. Slurm sets the second only in a step, and so not for
/// the batch script around one.
pub(crate) const PAIRS: [(&str, &str); 4] =
    [(RANK, SIZE), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), PMI, SLURM];
const PMI: (&str, &str) = ("PMI_RANK", "PMI_SIZE");
const SLURM: (&str, &str) = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS");

/// Whether `srun` has set this pair, and no launcher since. With `--mpi=pmi2` it sets MPICH's too,
/// but not the count of local ranks that MPICH's own `mpirun` adds.
fn is_from_slurm(pair: (&str, &str)) -> bool {
    let values = |(rank, size)| (variable(rank), variable(size));
    pair == SLURM
        || pair == PMI && values(PMI) == values(SLURM) && variable("MPI_LOCALNRANKS").is_none()
}

/// The value of a variable, unless it is empty.
pub fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// This process's rank and the number of ranks, if a launcher has started it as one.
pub fn place() -> Result<Option<(usize, usize)>, LaunchError> {
    let set = PAIRS
        .iter()
        .filter(|&&pair| !(is_in_shell() && is_from_slurm(pair)))
        .find_map(|&(rank, size)| Some(((rank, size), variable(rank)?, variable(size)?)));
    let Some((names, rank, size)) = set else { return Ok(None) };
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
