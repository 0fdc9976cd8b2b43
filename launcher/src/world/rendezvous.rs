//! How ranks find their coordinator, and come to share a secret that never travels in the clear.

use std::net::TcpListener;
use std::time::Duration;

use hetr_comm::channel::Secret;
use hetr_comm::channel::sealed::{Recipient, seal};
use hetr_comm::group::{Coordinator, Member};
use hetr_comm::{Mpi, all_gather, net};

use super::environment::{self, COORDINATOR, ROOT, Starter, start_timeout, starter, variable};
use super::{folder, mpi};
use crate::LaunchError;

/// Joins the job in the way that its starter allows, and waits for all other ranks.
pub fn join(
    place: (usize, usize),
) -> Result<(Member, Option<Mpi>, Option<Coordinator>), LaunchError> {
    let secret = || Secret::from_environment().map_err(LaunchError::start);
    let without_mpi = |(member, coordinator)| (member, None, coordinator);
    if let Some(address) = variable(COORDINATOR) {
        // The launcher knows whether a late rank is still alive.
        let member = Member::join(&address, &secret()?, place, Duration::ZERO, Duration::MAX);
        return Ok((member.map_err(LaunchError::start)?, None, None));
    } else if let Some(address) = variable(ROOT).map(Ok).or_else(beside_torch).transpose()? {
        return rendezvous_at(&address, &secret()?, place).map(without_mpi);
    }
    match mpi::is_needed() {
        true => mpi::rendezvous(place),
        false => folder::rendezvous(place).map(without_mpi),
    }
}

/// With a secret, the ranks of torchrun need no folder. PyTorch has its own port, so they take the
/// next.
fn beside_torch() -> Option<Result<String, LaunchError>> {
    if starter() != Starter::Torchrun || matches!(Secret::from_variable(Secret::VARIABLE), Ok(None))
    {
        return None;
    }
    let (host, port) = (variable("MASTER_ADDR")?, variable("MASTER_PORT")?);
    let host =
        if host.contains(':') && !host.starts_with('[') { format!("[{host}]") } else { host };
    let next = port.parse::<u16>().ok().and_then(|port| port.checked_add(1));
    let problem = || LaunchError::Start(format!("MASTER_PORT is {port:?}, not a port below 65535"));
    Some(next.map(|port| format!("{host}:{port}")).ok_or_else(problem))
}

/// A rank that waits to be told where the coordinator is, by a way that others can read.
#[derive(Default)]
pub struct Applicant(Recipient);

impl Applicant {
    /// What rank 0 must hear of it: a key and a host.
    pub fn request(&self) -> String {
        format!("{} {}", self.0.public_key(), net::host_name())
    }

    /// Joins the job, given rank 0's `answer` to its request.
    pub fn join(self, answer: &str, place: (usize, usize)) -> Result<Member, LaunchError> {
        let opened = self.0.open(answer).unwrap_or_default();
        let (address, secret) = opened.split_once(' ').ok_or_else(|| LaunchError::start(answer))?;
        let secret = Secret::new(secret).map_err(LaunchError::start)?;
        Member::join(address, &secret, place, Duration::ZERO, start_timeout()?)
            .map_err(LaunchError::start)
    }
}

/// Opens the coordinator in rank 0, and answers the `requests` of all ranks. If it cannot, the
/// answers say why.
pub fn invite(requests: &[String]) -> (Option<Coordinator>, Vec<String>) {
    let requests = requests.iter().map(|request| request.split_once(' ').unwrap_or_default());
    let ((keys, hosts), secret): ((Vec<_>, Vec<_>), _) = (requests.unzip(), Secret::random());
    let opened = net::bind_towards(hosts, variable(environment::INTERFACE).as_deref())
        .and_then(|socket| Coordinator::start(socket, &secret, keys.len(), Some(0)));
    let answer = |key: &&str| match &opened {
        Ok(coordinator) => seal(key, &format!("{} {}", coordinator.address(), secret.expose()))
            .unwrap_or("rank 0 has not understood this rank's request".into()),
        Err(error) => format!("rank 0 cannot listen: {error}"),
    };
    let answers = keys.iter().map(answer).collect();
    (opened.ok(), answers)
}

/// What rank 0 answers to this rank's `request`. It makes one line for the request of each rank.
pub fn ask_first(
    mpi: &Mpi,
    request: String,
    answer: impl FnOnce(&[String]) -> Vec<String>,
) -> Result<String, LaunchError> {
    let (rank, mut transport) = (mpi.place().0, mpi.transport(Default::default()));
    let mut share = |text: String| {
        let all = all_gather(&mut transport, text.into_bytes()).map_err(LaunchError::start)?;
        Ok(all.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()).collect::<Vec<_>>())
    };
    let requests = share(request)?;
    let answers = share(if rank == 0 { answer(&requests).join("\n") } else { String::new() })?;
    Ok(answers[0].lines().nth(rank).unwrap_or_default().into())
}

/// Forms a job without a launcher. Rank 0 listens at `address`, and gets the coordinator.
pub fn rendezvous_at(
    address: &str,
    secret: &Secret,
    (rank, size): (usize, usize),
) -> Result<(Member, Option<Coordinator>), LaunchError> {
    if address.ends_with(":0") {
        return Err(LaunchError::start(format!("ranks cannot meet at {address}; name a port")));
    }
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
