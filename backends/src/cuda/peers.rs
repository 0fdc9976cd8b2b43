//! What the GPUs of a job settle when it starts: which of its host's each one is, and whether they
//! all reach each other through NCCL. Each takes every step, also if it could not be opened.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use hetr_graph::Device;

use super::driver::{Context, Driver, Memory, Uuid};
use super::library::nccl::{Communicator, Nccl, UniqueId};
use super::stream::Stream;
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

/// Joins the other GPUs, as the one whose context is current. The inner error says why they all do
/// without, if this one knows.
pub fn link(
    own: Option<(Uuid, Context)>,
    peers: &mut dyn Peers,
) -> Result<Result<Link, Option<Error>>, Error> {
    let (rank, devices, (uuid, context)) = (peers.position(), peers.devices(), own.unzip());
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
    let joined = match agree(nccl.join(id, rank, all.len()), peers, Communicator::is_ready)? {
        Ok(communicator) => communicator,
        Err(why) => return Ok(Err(why)),
    };
    // NCCL connects two ranks at their first message, which fails where a GPU is hidden from its
    // neighbour. Now they can still do without it.
    let near = Vec::from_iter((0..all.len()).filter(|&at| at != rank && peers.shares_host(at)));
    let greeting = Greeting::start(joined, &near, context.expect("all have made an offer"));
    let greeted = agree(greeting, peers, Greeting::has_ended)?;
    Ok(greeted.map(|Greeting { communicator, .. }| Link { communicator, devices }))
}

/// Waits until the `work` of every GPU `is_done`, or that of one has failed.
fn agree<T>(
    mut work: Result<T, Error>,
    peers: &mut dyn Peers,
    is_done: impl Fn(&T) -> Result<bool, Error>,
) -> Result<Result<T, Option<Error>>, Error> {
    let since = Instant::now();
    loop {
        let is_done = work.as_ref().map_or(Ok(false), &is_done).unwrap_or_else(|error| {
            work = Err(error);
            false
        });
        if work.is_ok() && !is_done && since.elapsed() > JOIN_TIMEOUT {
            work = Err(Error::Unavailable(format!("NCCL did not connect in {JOIN_TIMEOUT:?}")));
        }
        let states = peers.all_gather(&[work.is_err().into(), is_done.into()])?;
        if states.iter().any(|state| state[0] == 1) {
            return Ok(Err(work.err()));
        } else if states.iter().all(|state| state[1] == 1) {
            return Ok(work.map_err(Some));
        }
        std::thread::sleep(POLL_PERIOD);
    }
}

/// A message to and from each of some peers.
struct Greeting {
    /// It is dropped first, which ends the messages.
    communicator: Communicator,
    stream: Stream,
    _memory: Memory,
}

impl Greeting {
    const BYTES: usize = 256;

    fn start(communicator: Communicator, peers: &[usize], gpu: Context) -> Result<Self, Error> {
        let (stream, memory) =
            (Stream::new(gpu, true)?, gpu.allocate(2 * Self::BYTES * peers.len().max(1))?);
        let [sends, receives] = [0, peers.len()].map(|first| {
            let address = |at: usize| memory.address() + (at * Self::BYTES) as u64;
            Vec::from_iter(
                peers.iter().zip(first..).map(|(&peer, at)| (peer, address(at), Self::BYTES)),
            )
        });
        let own = Self { communicator, stream, _memory: memory };
        own.communicator.exchange([&sends, &receives], &own.stream).map(|()| own)
    }

    fn has_ended(&self) -> Result<bool, Error> {
        Ok(self.communicator.is_ready()? && self.stream.is_idle()?)
    }
}
