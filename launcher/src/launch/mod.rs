//! What `hetr launch` does: starts the ranks of a program, is their coordinator, and ends or
//! restarts them all when one fails.

mod agent;
pub mod heartbeats;
pub mod servers;
mod signals;
#[cfg(unix)]
mod supervise;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{env, io, thread};

use agent::Agent;
pub use agent::SIGNALLED;
use hetr_comm::Failure;
use hetr_comm::channel::Secret;
use hetr_comm::clock::Instant;
use hetr_comm::group::{Coordinator, DIED, LEFT_EARLY};
use hetr_comm::net;
pub use signals::Signals;
#[cfg(unix)]
pub use supervise::agent;

use crate::rank_mapping::without_user;
use crate::world::environment::{COORDINATOR, RANK, SIZE};
use crate::{Hostfile, LaunchError};

static COMMAND: Mutex<Option<PathBuf>> = Mutex::new(None);

/// Says which file is the `hetr` command, where this process is an interpreter.
pub fn set_command(path: PathBuf) {
    *COMMAND.lock().unwrap_or_else(PoisonError::into_inner) = Some(path);
}

/// This program's file, or under an interpreter the `hetr` command of its package.
pub fn command() -> io::Result<PathBuf> {
    COMMAND.lock().unwrap_or_else(PoisonError::into_inner).clone().map_or_else(env::current_exe, Ok)
}

/// The variable that names a program to use in place of `ssh`.
pub(crate) const REMOTE_SHELL: &str = "HETR_RSH";
/// No question that no one would answer, and no long wait for a host that is down.
pub(crate) const SSH_OPTIONS: [&str; 6] =
    ["-o", "BatchMode=yes", "-o", "ConnectTimeout=8", "-o", "ServerAliveInterval=5"];
/// How long ranks get to report a failure before they are killed.
const GRACE: Duration = Duration::from_secs(2);
const POLL: Duration = Duration::from_millis(10);

/// Says that this system cannot run an agent.
#[cfg(not(unix))]
pub fn agent() -> Result<u8, String> {
    Err("`hetr launch` needs Linux or macOS".into())
}

/// A program to run as the ranks of a job.
#[derive(Debug)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// How many ranks.
    pub size: usize,
    /// Where.
    pub hosts: Hostfile,
    /// The network interface between hosts.
    pub interface: Option<String>,
    /// Whether to tell the processes that they need not encrypt.
    pub trusts_network: bool,
}

impl Launch {
    /// What all its processes are told.
    fn variables(&self, secret: &Secret) -> Vec<(&'static str, String)> {
        let trusted = self.trusts_network.then(|| (net::TRUSTED, "1".into()));
        [(Secret::VARIABLE, secret.expose().into())].into_iter().chain(trusted).collect()
    }

    /// Runs all ranks to their end, once. `attempt` counts the restarts so far. How they end after a
    /// signal is no failure.
    pub fn run(
        &self,
        attempt: u32,
        signals: &mut Signals,
    ) -> Result<Result<(), Failure>, LaunchError> {
        let (hosts, secret) = (self.hosts.deal(self.size), Secret::random());
        let socket =
            net::bind_towards(hosts.iter().copied().map(without_user), self.interface.as_deref());
        let coordinator =
            socket.and_then(|socket| Coordinator::start(socket, &secret, self.size, None));
        let coordinator = coordinator.map_err(LaunchError::start)?;
        let spawn = |(rank, host): (usize, &&str)| {
            let mut variables = self.variables(&secret);
            variables.extend([
                (RANK, rank.to_string()),
                (SIZE, self.size.to_string()),
                (COORDINATOR, coordinator.address().to_string()),
                ("HETR_RESTARTS", attempt.to_string()),
            ]);
            Ok((rank, Agent::spawn(host, &self.command, &variables).map_err(LaunchError::start)?))
        };
        let mut running = hosts.iter().enumerate().map(spawn).collect::<Result<Vec<_>, _>>()?;

        let (mut failed_at, mut endings) = (None::<Instant>, vec![None; self.size]);
        while !running.is_empty() && !signals.has_second() {
            thread::sleep(POLL);
            signals.relay(&Vec::from_iter(running.iter().map(|(_, agent)| agent)), &[]);
            // After a signal, one rank may be writing a checkpoint long after another has ended.
            let is_stopping = signals.first().is_some();
            running.retain_mut(|(rank, agent)| {
                let Some(outcome) = agent.outcome() else { return true };
                match outcome {
                    Err(cause) if !is_stopping => {
                        coordinator.fail(Some(*rank), endings[*rank].insert(cause).clone());
                    }
                    _ => coordinator.note_exit(*rank),
                }
                false
            });
            failed_at = failed_at.or(coordinator.failure().map(|_| Instant::now()));
            if !is_stopping && failed_at.is_some_and(|since| since.elapsed() > GRACE) {
                break;
            }
        }
        if signals.first().is_some() {
            return Ok(Ok(()));
        }
        let Some(Failure { origin, mut cause }) = coordinator.failure() else { return Ok(Ok(())) };
        // The coordinator sees a death sooner, but not how it came.
        if let Some(ending) = origin
            .as_ref()
            .and_then(|(rank, _)| endings.get(*rank)?.as_ref())
            .filter(|_| [DIED, LEFT_EARLY].contains(&&*cause))
        {
            cause = format!("{cause} ({ending})");
        }
        let origin = origin.map(|(rank, host)| match coordinator.rank_infos().get(rank) {
            Some(None) => (rank, hosts[rank].into()),
            _ => (rank, host),
        });
        Ok(Err(Failure { origin, cause }))
    }
}
