//! Joining the MPI job that has started this process.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;

use hetr_comm::Mpi;
use hetr_comm::group::{Coordinator, Member};

use super::environment::{Starter, place, start_timeout, starter, variable};
use super::exit;
use super::rendezvous::{Applicant, ask_first, invite};
use crate::LaunchError;

/// Whether the job depends on MPI. Under a `srun` that does not speak its protocol, MPI would end
/// the process.
pub fn is_needed() -> bool {
    match starter() {
        Starter::Torchrun => false,
        Starter::Srun if Mpi::version().starts_with("Open MPI") => variable("PMIX_RANK").is_some(),
        Starter::Srun => variable("PMI_RANK").is_some(),
        Starter::Other => true,
    }
}

/// Initialises MPI. Under a launcher of another MPI, each process would make a job of its own.
pub fn join() -> Result<Mpi, LaunchError> {
    let told = place()?;
    let mpi = Mpi::join().map_err(LaunchError::Start)?;
    match told.filter(|(_, size)| *size != mpi.place().1) {
        None => Ok(mpi),
        Some((_, size)) => Err(LaunchError::Start(format!(
            "the launcher started {size} ranks, but MPI sees {}: hetr was built for another MPI than \
             the launcher's. It has {}",
            mpi.place().1,
            Mpi::version()
        ))),
    }
}

pub fn rendezvous(
    (rank, size): (usize, usize),
) -> Result<(Member, Option<Mpi>, Option<Coordinator>), LaunchError> {
    // MPI waits for ever for a rank that has ended without coming, and cannot be interrupted.
    let (timeout, (is_joining, has_joined)) = (start_timeout()?, channel::<()>());
    let give_up = move || {
        if has_joined.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
            eprintln!(
                "error: not all {size} ranks joined MPI within {timeout:?}; one has ended without \
                 using hetr, or needs a longer HETR_START_TIMEOUT"
            );
            exit::abandon()
        }
    };
    thread::Builder::new().spawn(give_up).map_err(LaunchError::start)?;

    let (mpi, applicant, mut coordinator) = (join()?, Applicant::default(), None);
    let answer = ask_first(&mpi, applicant.request(), |requests| {
        let answers;
        (coordinator, answers) = invite(requests);
        answers
    })?;
    drop(is_joining);
    Ok((applicant.join(&answer, (rank, size))?, Some(mpi), coordinator))
}
