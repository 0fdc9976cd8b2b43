//! This process as one rank of a program that was started many times.
//!
//! Under `hetr launch` the launcher is the job's coordinator, and tensors travel by TCP. Under
//! `mpirun` or `srun` rank 0 is the coordinator, and they travel by MPI. A process joins once, and
//! leaves as it exits.

pub mod environment;
mod exit;
mod slurm;

use std::io::{self, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{process, thread};

use environment::{COORDINATOR, ROOT, variable};
pub use environment::{place, start_timeout};
use hetr_comm::channel::Secret;
use hetr_comm::group::{Coordinator, Member};
use hetr_comm::{AbortSignal, Failure, Link, Mpi, all_gather, lock};

use crate::LaunchError;

#[cfg(not(feature = "mpi"))]
pub(crate) const WITHOUT_MPI: &str = "was built without MPI; build it with `--features mpi`, which \
    needs Open MPI or MPICH, and libclang (on Debian: apt install libopenmpi-dev libclang-dev)";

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
        let secret = || Secret::from_environment().map_err(LaunchError::start);
        let join = |address: &str, secret: &Secret, timeout| {
            Member::join(address, secret, place, Duration::ZERO, timeout)
                .map_err(LaunchError::start)
        };
        let (member, mpi, coordinator) = match (variable(COORDINATOR), variable(ROOT)) {
            // The launcher knows whether a late rank is still alive.
            (Some(address), _) => (join(&address, &secret()?, Duration::MAX)?, None, None),
            (None, Some(address)) => {
                let (member, coordinator) = rendezvous_at(&address, &secret()?, place)?;
                (member, None, coordinator)
            }
            (None, None) => {
                let (mpi, coordinator, address, secret) = rendezvous_by_mpi(place.1)?;
                (join(&address, &secret, start_timeout()?)?, Some(mpi), coordinator)
            }
        };
        warn_if_bound(&member);
        let control =
            Mutex::new(hetr_comm::link(&member, mpi.as_ref()).map_err(LaunchError::start)?);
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

    /// A new transport to all other ranks. All ranks make theirs in the same order.
    pub fn link(&self) -> Result<Link, Failure> {
        hetr_comm::link(&self.member, self.mpi.as_ref())
    }

    /// What each rank passes to this.
    pub fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>, Failure> {
        self.member.abort_signal().failure().cloned().map_or(Ok(()), Err)?;
        all_gather(&mut *lock(&self.control), own).map_err(|error| self.member.abort_on(&error))
    }
}

/// Forms a job without a launcher. Rank 0 listens at `address`, and gets the coordinator.
pub fn rendezvous_at(
    address: &str,
    secret: &Secret,
    (rank, size): (usize, usize),
) -> Result<(Member, Option<Coordinator>), LaunchError> {
    let start = |socket| Coordinator::start(socket, secret, size, Some(0));
    let socket = (rank == 0).then(|| listen_at(address, None)).transpose()?;
    let coordinator = socket.map(start).transpose().map_err(LaunchError::start)?;
    let (timeout, address) = (start_timeout()?, rendezvous_address(address, None)?);
    let member = Member::join(&address, secret, (rank, size), timeout, timeout);
    Ok((member.map_err(LaunchError::start)?, coordinator))
}

/// Listens at an `address` that a user has named.
pub fn listen_at(address: &str, interface: Option<String>) -> Result<TcpListener, LaunchError> {
    let address = rendezvous_address(address, interface)?;
    TcpListener::bind(&address)
        .map_err(|error| LaunchError::Start(format!("cannot listen at {address}: {error}")))
}

/// Where to listen or to call when a user names `address` as the place to meet.
pub fn rendezvous_address(address: &str, interface: Option<String>) -> Result<String, LaunchError> {
    let interface = interface.or_else(|| variable(environment::INTERFACE));
    hetr_comm::net::as_others_see(address, interface.as_deref()).map_err(LaunchError::start)
}

#[cfg(not(feature = "mpi"))]
fn rendezvous_by_mpi(
    size: usize,
) -> Result<(Mpi, Option<Coordinator>, String, Secret), LaunchError> {
    Err(LaunchError::Start(format!(
        "this program is one of {size} ranks, but its hetr {WITHOUT_MPI}. `hetr launch` needs no MPI"
    )))
}

/// Has rank 0 open a coordinator, and tell the others its address and secret.
#[cfg(feature = "mpi")]
fn rendezvous_by_mpi(
    size: usize,
) -> Result<(Mpi, Option<Coordinator>, String, Secret), LaunchError> {
    use std::sync::mpsc::{RecvTimeoutError, channel};

    use hetr_comm::net;

    // MPI waits for ever for a rank that has ended without coming, and cannot be interrupted.
    let (timeout, (_is_joining, has_joined)) = (start_timeout()?, channel::<()>());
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

    let mpi = join_mpi()?;
    let mut transport = mpi.transport(Default::default());
    let mut share = |text: String| {
        let all = all_gather(&mut transport, text.into_bytes()).map_err(LaunchError::start)?;
        Ok(all.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect::<Vec<_>>())
    };
    let (hosts, secret) = (share(net::host_name())?, Secret::random());
    let open = || {
        let interface = variable(environment::INTERFACE);
        let socket = net::bind_towards(hosts.iter().map(String::as_str), interface.as_deref())?;
        Coordinator::start(socket, &secret, size, Some(0))
    };
    let coordinator = (mpi.place().0 == 0).then(open).transpose();
    let said = share(match &coordinator {
        Ok(coordinator) => coordinator
            .iter()
            .map(|coordinator| format!("{}\n{}", coordinator.address(), secret.expose()))
            .collect(),
        Err(error) => format!("rank 0 cannot listen: {error}"),
    })?;
    let (address, secret) = said[0].split_once('\n').ok_or_else(|| LaunchError::start(&said[0]))?;
    Ok((
        mpi,
        coordinator.ok().flatten(),
        address.into(),
        Secret::new(secret).map_err(LaunchError::start)?,
    ))
}

/// Initialises MPI. Under a launcher of another MPI, each process would make a job of its own.
#[cfg(feature = "mpi")]
pub(crate) fn join_mpi() -> Result<Mpi, LaunchError> {
    let told = place()?;
    let mpi = Mpi::join().map_err(LaunchError::Start)?;
    match told.filter(|(_, size)| *size != mpi.place().1) {
        None => Ok(mpi),
        Some((_, size)) => Err(LaunchError::Start(format!(
            "the launcher started {size} ranks, but MPI sees {}: hetr was built for another MPI than \
             the launcher's, or srun needs --mpi=pmix. It has {}",
            mpi.place().1,
            Mpi::version()
        ))),
    }
}

/// `mpirun` binds each of two ranks to one core, unless it is told not to.
pub(crate) fn warn_if_bound(member: &Member) {
    #[cfg(target_os = "linux")]
    {
        let count =
            |pid| rustix::thread::sched_getaffinity(pid).map_or(0, |cores| cores.count() as usize);
        let (own, offered) = (count(None), count(rustix::process::getppid()));
        let (local_rank, local_size) = member.local_place();
        if local_rank == 0 && own * local_size < offered {
            // Not a log line, which no one would see by default.
            eprintln!(
                "warning: rank {} is bound to {own} of {offered} cores; give mpirun `--bind-to none`",
                member.rank()
            );
        }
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
