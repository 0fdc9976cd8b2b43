//! Why a job could not start or did not last.

use std::path::PathBuf;

use hetr_comm::Failure;
use hetr_graph::Device;

/// A job that could not start or did not last.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LaunchError {
    /// There is no `mpirun` to run.
    #[error(
        "cannot run {program:?}: {cause}. Install Open MPI (on Debian: apt install openmpi-bin), \
         or name its mpirun in HETR_MPIRUN"
    )]
    #[non_exhaustive]
    NoMpirun {
        /// What was tried.
        program: PathBuf,
        /// What the system said.
        cause: String,
    },
    /// There is no `hetr` command for `mpirun` to start.
    #[error(
        "cannot find the hetr command, which MPI servers run; tried {tried}. Build it with \
         `cargo build --release --features mpi`, or name it in HETR_SERVER"
    )]
    #[non_exhaustive]
    NoServer {
        /// Where it was looked for.
        tried: String,
    },
    /// The children did not all become ready.
    #[error("the job did not start: {0}")]
    Start(String),
    /// A child failed, which ended the job and lost its variables.
    #[error("{device} on {host} failed{}: {cause}", op.iter().map(|op| format!(" during {op}")).collect::<String>())]
    #[non_exhaustive]
    Failed {
        /// The device that failed first.
        device: Device,
        /// Where it ran.
        host: String,
        /// The op that failed, or one that another device could then not finish.
        op: Option<String>,
        /// Why.
        cause: String,
    },
    /// The ranks of a program cannot go on, for a cause that is no device's.
    #[error("{0}")]
    Ranks(String),
}

impl LaunchError {
    pub(crate) fn start(cause: impl std::fmt::Display) -> Self {
        Self::Start(cause.to_string())
    }

    /// `devices` go by rank.
    pub(crate) fn of(failure: Failure, devices: &[Device], op: Option<String>) -> Self {
        match failure {
            Failure { origin: Some((rank, host)), cause } if rank < devices.len() => {
                Self::Failed { device: devices[rank].clone(), host, op, cause }
            }
            failure => Self::Ranks(failure.to_string()),
        }
    }
}
