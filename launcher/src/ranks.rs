//! Children of which each rank of a program runs one. All ranks make the same requests; each
//! carries out its own, and all get all replies.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};

use hetr_comm::{Failure, Link, lock};
use hetr_graph::Device;

use crate::child::Child;
use crate::world::World;
use crate::{Children, LaunchError, Options, Reply, Request, rank_mapping};

/// Which rank is which device. Once made, an assignment never changes, because a rank compiles only
/// its own part of each plan.
#[derive(Debug)]
pub struct Ranks {
    /// Which of this process's transformers it belongs to, from 1.
    number: u32,
    taken: Mutex<Vec<Option<Device>>>,
}

impl Default for Ranks {
    fn default() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self { number: NEXT.fetch_add(1, Ordering::Relaxed), taken: Mutex::default() }
    }
}

/// What each rank passes to this for the transformer `number`. All transformers share one control
/// link, but each has its own for tensors, on which ranks that are in different ones would hang.
fn all_gather(world: &World, number: u32, mut own: Vec<u8>) -> Result<Vec<Vec<u8>>, Failure> {
    own.extend(number.to_le_bytes());
    let mut all = world.all_gather(own)?;
    let take_number = |said: &mut Vec<u8>| {
        let number = said.last_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes));
        said.truncate(said.len().saturating_sub(size_of::<u32>()));
        number
    };
    let numbers = Vec::from_iter(all.iter_mut().map(take_number));
    let Some(rank) = numbers.iter().position(|theirs| *theirs != numbers[0]) else {
        return Ok(all);
    };
    let cause = format!(
        "it uses transformer number {} while rank 0 uses number {}; all ranks must make and use \
         their transformers in the same order",
        numbers[rank], numbers[0]
    );
    Err(world.member().abort(rank, cause))
}

impl Ranks {
    /// Assigns ranks to `devices` too, and returns the device of each rank. It joins the job if
    /// need be.
    pub fn assign(&self, devices: &[Device]) -> Result<Vec<Device>, LaunchError> {
        let (infos, mut taken) = (World::join()?.member().rank_infos(), lock(&self.taken));
        let mut more = taken.clone();
        more.resize(infos.len(), None);
        rank_mapping::assign(devices, infos, &mut more).map_err(LaunchError::Start)?;
        *taken = more;
        Ok(rank_mapping::padded(&taken))
    }

    /// What each rank passes to this.
    pub fn all_gather(&self, own: Vec<u8>) -> Result<Vec<Vec<u8>>, LaunchError> {
        let devices = || rank_mapping::padded(&lock(&self.taken));
        all_gather(World::join()?, self.number, own)
            .map_err(|failure| LaunchError::of(failure, &devices(), None))
    }

    pub(crate) fn start(&self, devices: &[Device], options: Options) -> Result<Rank, LaunchError> {
        let (devices, world) = (self.assign(devices)?, World::join()?);
        let member = world.member();
        let setup =
            rank_mapping::setup(member.rank(), &devices, member.rank_infos(), options, false);
        let open =
            |link| Child::open(setup, link).map_err(|cause| member.abort(member.rank(), cause));
        let child = world
            .link(options.trusts_network)
            .and_then(open)
            .map_err(|failure| LaunchError::of(failure, &devices, None))?;
        Ok(Rank { world, number: self.number, devices, child })
    }
}

pub struct Rank {
    world: &'static World,
    number: u32,
    devices: Vec<Device>,
    child: Child<Link>,
}

impl Children for Rank {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        let (member, ranks) =
            (self.world.member(), Vec::from_iter(requests.iter().map(|request| request.0)));
        let own = requests.into_iter().find(|(rank, _)| *rank == member.rank());
        let reply = own.map(|(rank, request)| self.call_alone(rank, request)).transpose()?;
        let failed = |failure| LaunchError::of(failure, &self.devices, None);
        let said = reply.map(|reply| postcard::to_stdvec(&reply).expect("a reply is plain data"));
        let all = all_gather(self.world, self.number, said.unwrap_or_default()).map_err(failed)?;
        let reply = |rank: usize| {
            let garbled = |error| member.abort(rank, format!("its reply is malformed: {error}"));
            postcard::from_bytes(&all[rank]).map_err(|error| failed(garbled(error)))
        };
        ranks.into_iter().map(reply).collect()
    }

    fn call_alone(&mut self, rank: usize, request: Request) -> Result<Reply, LaunchError> {
        let member = self.world.member();
        assert_eq!(rank, member.rank());
        let outcome = self.child.handle(request);
        outcome.map_err(|fault| LaunchError::of(fault.report(member), &self.devices, fault.op))
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.member().abort(self.world.member().rank(), "it panicked".into());
        }
    }
}
