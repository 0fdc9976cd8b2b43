//! What stands for joining MPI in a build without it.

use hetr_comm::Mpi;
use hetr_comm::group::{Coordinator, Member};

use super::environment::{Starter, starter};
use crate::LaunchError;

const WITHOUT_MPI: &str = "was built without MPI; build it with `--features mpi`, which needs Open \
    MPI or MPICH, and libclang (on Debian: apt install libopenmpi-dev libclang-dev)";

/// Whether the job depends on MPI.
pub fn is_needed() -> bool {
    starter() == Starter::Other
}

pub fn join() -> Result<Mpi, LaunchError> {
    Err(LaunchError::Start(format!("this hetr command {WITHOUT_MPI}")))
}

pub fn rendezvous(
    (_, size): (usize, usize),
) -> Result<(Member, Option<Mpi>, Option<Coordinator>), LaunchError> {
    Err(LaunchError::Start(format!(
        "this program is one of {size} ranks, but its hetr {WITHOUT_MPI}. `hetr launch` needs no MPI"
    )))
}
