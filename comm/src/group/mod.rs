//! The processes of one job: who they are, and whether they are still there.
//!
//! Each [`Member`] has a channel with heartbeats to one [`Coordinator`]. When a member fails, the
//! coordinator tells the others, and they abort any blocked send or receive. A member that waits
//! long for another also probes it, which finds a link that is cut between just those two.

mod coordinator;
mod member;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

pub use coordinator::Coordinator;
pub use member::{Caller, Member, Peers};
use serde::{Deserialize, Serialize};

use crate::channel::{Credentials, Error, Secret};
use crate::{Failure, net};

/// What all processes of a job must agree on. The suffix counts changes within a release.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+13");

/// How long the coordinator and a new member may take to answer each other.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// How the coordinator introduces itself when it calls a member, in place of a transport and a rank.
const FROM_COORDINATOR: (u64, usize) = (0, 0);
const DEFAULT_HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(5);

/// For the connections of a job that serve `purpose`.
pub fn credentials(secret: &Secret, purpose: &str) -> Credentials {
    Credentials::new(secret, &format!("hetr {VERSION} {purpose}"))
}

/// The duration that this variable gives in seconds, if it is set.
pub fn seconds(variable: &str) -> Result<Option<Duration>, Error> {
    let Some(text) = std::env::var(variable).ok().filter(|text| !text.trim().is_empty()) else {
        return Ok(None);
    };
    match text.trim().parse() {
        Ok(seconds @ 1.0..=1e9) => Ok(Some(Duration::from_secs_f64(seconds))),
        _ => Err(Error::Setting(format!("{variable} is {text:?}, not 1 or more seconds"))),
    }
}

/// How long a process may be silent before it counts as dead.
pub fn heartbeat_timeout() -> Result<Duration, Error> {
    Ok(seconds("HETR_HEARTBEAT_TIMEOUT")?.unwrap_or(DEFAULT_HEARTBEAT_TIMEOUT))
}

/// Where a rank is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    /// The name of its host.
    pub host: String,
    /// Where it listens for the other members.
    pub address: SocketAddr,
    /// How many cores it may use.
    pub cores: usize,
    /// Which those are, where the system says.
    pub affinity: Vec<u16>,
    /// Whether its environment says that the network is trusted.
    pub trusts_network: bool,
}

impl RankInfo {
    /// That of this process, but for the address.
    pub fn here() -> Self {
        let [affinity, _] = hetr_system::affinities();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (address, trusts_network) =
            (([0, 0, 0, 0], 0).into(), net::is_trusted(None) == Ok(true));
        Self { host: net::host_name(), address, cores, affinity, trusts_network }
    }

    /// Whether `host`, a name or an address, leads to it.
    pub fn is_at(&self, host: &str) -> bool {
        net::resolve(host).any(|ip| ip == self.address.ip())
    }

    /// Whether the two run on the same cores.
    pub fn shares_cores(&self, other: &Self) -> bool {
        (&self.host, &self.affinity) == (&other.host, &other.affinity)
    }
}

#[derive(Serialize, Deserialize)]
struct Hello {
    rank: usize,
    size: usize,
    info: RankInfo,
}

/// The coordinator's first answer.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Settings {
    /// After this long without a heartbeat, a process counts as dead.
    heartbeat_timeout: Duration,
    /// The rank in whose process the coordinator runs, if it runs in one.
    host_rank: Option<usize>,
}

#[derive(Serialize, Deserialize)]
enum Report {
    Abort {
        rank: usize,
        cause: String,
    },
    Leave,
    /// It has waited this long for the others to come, and gives up.
    GiveUp(Duration),
}

#[derive(Clone, Serialize, Deserialize)]
enum Event {
    /// All have come.
    Ready(Vec<RankInfo>),
    Left(usize),
    Failed(Failure),
}

/// What has become of a process whose channel, with this `timeout`, has failed with `error`.
pub fn cause_of(error: &Error, timeout: Duration) -> String {
    match error {
        Error::Closed => DIED.into(),
        Error::TimedOut => {
            format!(
                "no heartbeat for {timeout:?}: its process is stopped, or its host or link is down"
            )
        }
        error => format!("its connection failed: {error}"),
    }
}

/// The cause when a connection closes without a word.
pub const DIED: &str = "its process died";
/// The cause when a process ends well, but too soon.
pub const LEFT_EARLY: &str = "it exited while others were waiting for it";
