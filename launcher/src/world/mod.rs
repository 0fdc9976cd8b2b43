//! This process as one rank of a program that was started many times.
//!
//! Under `hetr launch` the launcher is the job's coordinator, and under any other starter rank 0 is.
//! A process joins once, and leaves as it exits.

pub mod environment;
mod exit;
mod folder;
#[cfg_attr(not(feature = "mpi"), path = "no_mpi.rs")]
pub(crate) mod mpi;
pub(crate) mod rendezvous;
mod slurm;

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{process, thread};

use environment::variable;
pub use environment::{place, start_timeout};
use hetr_comm::group::{Coordinator, Member};
use hetr_comm::{AbortSignal, Failure, Link, Mpi, all_gather, lock};
pub use rendezvous::{listen_at, rendezvous_address, rendezvous_at};

use crate::LaunchError;

/// How long a rank that must be ended lasts, so that it or the others can report the error.
const REPORT_GRACE: Duration = Duration::from_secs(2);

static WORLD: OnceLock<Result<World, LaunchError>> = OnceLock::new();
static IS_BY_HAND: AtomicBool = AtomicBool::new(false);

/// The job that this process is a rank of.
pub struct World {
    member: Member,
    mpi: Option<Mpi>,
    control: Mutex<Link>,
    process: u32,
    is_leaving: AtomicBool,
    _coordinator: Option<Coordinator>,
}

/// Notes that the program does its own communicating, so that a transformer that is not told
/// otherwise stays inside its rank.
pub fn keep_transformers_local() {
    IS_BY_HAND.store(true, Ordering::SeqCst);
}

/// Whether a transformer that is not told otherwise spans the ranks.
pub fn spans_ranks() -> Result<bool, LaunchError> {
    let is_worker = variable(crate::launch::servers::SERVERS).is_some();
    Ok(place()?.is_some_and(|(_, size)| size > 1)
        && !is_worker
        && !IS_BY_HAND.load(Ordering::SeqCst))
}

impl World {
    /// Joins the job, the first time, and waits for all other ranks to.
    pub fn join() -> Result<&'static Self, LaunchError> {
        let first = || {
            let world = Self::new()?;
            thread::Builder::new()
                .name("hetr watch".into())
                .spawn(watch)
                .map_err(LaunchError::start)?;
            exit::at_exit(leave);
            Ok(world)
        };
        WORLD.get_or_init(first).as_ref().map_err(Clone::clone)
    }

    fn new() -> Result<Self, LaunchError> {
        let place = place()?.ok_or_else(|| {
            LaunchError::start(
                "this program is no rank of a job; start it with `hetr launch`, mpirun or srun",
            )
        })?;
        let (member, mpi, coordinator) = rendezvous::join(place)?;
        warn_if_bound(&member);
        let control = hetr_comm::link(&member, mpi.as_ref(), member.all_trust_network());
        let control = Mutex::new(control.map_err(LaunchError::start)?);
        tracing::info!(rank = place.0, size = place.1, "joined the job");
        Ok(Self {
            member,
            mpi,
            control,
            process: process::id(),
            is_leaving: false.into(),
            _coordinator: coordinator,
        })
    }

    /// This rank, the others, and their failures.
    pub fn member(&self) -> &Member {
        &self.member
    }

    /// A new transport to all other ranks. All ranks make theirs in the same order, and agree on
    /// whether the network `is_trusted`.
    pub fn link(&self, is_trusted: bool) -> Result<Link, Failure> {
        hetr_comm::link(&self.member, self.mpi.as_ref(), is_trusted)
    }

    /// What each rank passes to this.
    pub fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>, Failure> {
        self.member.abort_signal().failure().cloned().map_or(Ok(()), Err)?;
        all_gather(&mut *lock(&self.control), own).map_err(|error| self.member.abort_on(&error))
    }
}

/// `mpirun` binds each of two ranks to one core, unless it is told not to.
pub(crate) fn warn_if_bound(member: &Member) {
    let [own, offered] = hetr_system::affinities().map(|cores| cores.len());
    let (local_rank, local_size) = member.local_place();
    if local_rank == 0 && own * local_size < offered {
        // Not a log line, which no one would see by default.
        eprintln!(
            "warning: rank {} is bound to {own} of {offered} cores; give mpirun `--bind-to none`",
            member.rank()
        );
    }
}

/// Ends a process that nothing else would: one whose launcher has gone, or that waits to leave MPI
/// together with a rank that has failed.
fn watch() {
    let Ok(world) = WORLD.wait() else { return };
    loop {
        match world.member.abort_signal().failure() {
            // The program has ended, so no call is left to return this.
            Some(failure) if world.is_leaving.load(Ordering::SeqCst) => {
                _ = writeln!(io::stderr(), "error: {failure}");
                break;
            }
            Some(Failure { origin: None, .. }) => break,
            _ => thread::sleep(4 * AbortSignal::PERIOD),
        }
    }
    // MPICH answers the first exit by killing the other ranks, and need not say why.
    thread::sleep(REPORT_GRACE);
    exit::abandon()
}

extern "C" fn leave() {
    let Some(Ok(world)) = WORLD.get() else { return };
    match (world.member.abort_signal().failure(), &world.mpi) {
        _ if world.process != process::id() => {}
        (None, None) => world.member.leave(),
        (None, Some(mpi)) => {
            world.member.leave();
            world.is_leaving.store(true, Ordering::SeqCst);
            mpi.leave();
            world.is_leaving.store(false, Ordering::SeqCst);
        }
        // As in `watch`: the other ranks must report the failure before the first exit kills them.
        (Some(_), Some(_)) => world.member.leave_together(REPORT_GRACE),
        (Some(_), None) => {}
    }
}
