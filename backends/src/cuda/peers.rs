//! What the GPUs of a job settle when it starts: which of its host's each one is, and whether they
//! all reach each other through NCCL. Each takes every step, also if it could not be opened.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use hetr_graph::Device;

use super::driver::{Driver, Uuid};
use super::library::nccl::{Communicator, Nccl, UniqueId};
use crate::{Error, Peers};

/// After this long, the GPUs do without NCCL.
const JOIN_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(2);

/// The communicator of all GPUs of the job.
pub struct Link {
    pub communicator: Communicator,
    /// By rank.
    pub devices: Vec<Device>,
}

/// Which GPU to open, if the processes of this host see different ones. `srun --gpus-per-task=1`
/// shows each its own as number 0, so those that see the same ones take them in turn.
pub fn ordinal(driver: Option<Driver>, peers: &mut dyn Peers) -> Result<Option<u32>, Error> {
    let mut hasher = DefaultHasher::new();
    for (driver, id) in
        driver.into_iter().flat_map(|driver| (0..driver.gpus).map(move |id| (driver, id)))
    {
        driver.describe(id).map(|gpu| gpu.uuid).unwrap_or_default().hash(&mut hasher);
    }
    let (all, own) = (peers.all_gather(&hasher.finish().to_le_bytes())?, peers.position());
    let mut neighbours = (0..all.len()).filter(|&peer| peers.shares_host(peer));
    let before = neighbours.clone().filter(|&peer| peer < own && all[peer] == all[own]).count();
    Ok(neighbours.any(|peer| all[peer] != all[own]).then_some(before as u32))
}

/// Joins the other GPUs, as the one with this `uuid` whose context is current. The inner error says
/// why they all do without, if this one knows.
pub fn link(
    uuid: Option<Uuid>,
    peers: &mut dyn Peers,
) -> Result<Result<Link, Option<Error>>, Error> {
    let (rank, devices) = (peers.position(), peers.devices());
    let offer = uuid.ok_or(None).and_then(|uuid| {
        let nccl = Nccl::load()?;
        let id = if rank == 0 { nccl.unique_id()? } else { UniqueId([0; 128]) };
        Ok((nccl, [&[1], &uuid[..], &id.0].concat()))
    });
    let absent = [0; 1 + size_of::<Uuid>() + size_of::<UniqueId>()];
    let all = peers.all_gather(offer.as_ref().map_or(&absent, |(_, bytes)| bytes))?;
    let nccl = match offer {
        Ok((nccl, _)) if all.iter().all(|bytes| bytes[0] == 1) => nccl,
        other => return Ok(Err(other.err().flatten())),
    };
    let uuid_of = |peer: usize| &all[peer][1..][..size_of::<Uuid>()];
    if let Some(twin) = (0..all.len()).find(|&a| (0..a).any(|b| uuid_of(a) == uuid_of(b))) {
        let problem =
            format!("{} is the same GPU as another device, which NCCL refuses", devices[twin]);
        return Ok(Err(Some(Error::Unavailable(problem))));
    }

    let id = UniqueId(*all[0].last_chunk().expect("each has sent as much as this one"));
    let (since, mut joined) = (Instant::now(), nccl.join(id, rank, all.len()));
    loop {
        let is_ready = joined.as_ref().map_or(Ok(false), Communicator::is_ready);
        let is_ready = is_ready.unwrap_or_else(|error| {
            joined = Err(error);
            false
        });
        if joined.is_ok() && !is_ready && since.elapsed() > JOIN_TIMEOUT {
            joined = Err(Error::Unavailable(format!("NCCL did not connect in {JOIN_TIMEOUT:?}")));
        }
        let states = peers.all_gather(&[joined.is_err().into(), is_ready.into()])?;
        if states.iter().any(|state| state[0] == 1) {
            return Ok(Err(joined.err()));
        } else if states.iter().all(|state| state[1] == 1) {
            return Ok(joined.map(|communicator| Link { communicator, devices }).map_err(Some));
        }
        std::thread::sleep(POLL_PERIOD);
    }
}
