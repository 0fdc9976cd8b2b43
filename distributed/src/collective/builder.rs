//! The ways in which a group comes together.

use std::sync::{Arc, OnceLock};
use std::{io, panic, thread};

use hetr_comm::channel::Secret;
use hetr_comm::engine::{Abort, Engine, Layout, serve};
use hetr_comm::group::Member;
use hetr_comm::threads::Fabric;
use hetr_comm::{Failure, Link};
use hetr_launcher::MAX_DEVICES;
use hetr_launcher::world::{World, keep_transformers_local, place, rendezvous_at};
use hetr_runtime::internal::trusts_network;
use hetr_runtime::{Error, LaunchError, Result};

use super::{Declared, Group};
use crate::{secret, setting};

/// The settings of a group, from [`Group::builder`]. They must be the same on all its ranks.
///
/// ```
/// use hetr::collective::{Group, Reduce};
///
/// // Three workers and a summation server, as threads.
/// let settings = Group::builder().servers(1).partition_bytes(64 << 10);
/// for sum in settings.on_threads(3, |group| group.push_pull("x", &[2f32], Reduce::Sum))? {
///     assert_eq!(sum?[0], 6.0);
/// }
///
/// // The ranks of this program, which then form a new group without a launcher.
/// let settings = Group::builder().secret("at least 16 characters").trusted_network(false);
/// if let Some(group) = settings.init()? {
///     let (rank, size) = (group.rank(), group.size());
///     let address = "node1:7001";
/// #   let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
/// #   let address = &free.to_string();
///     let group = group.suspend().resume(address, rank, size)?;
///     assert_eq!(group.unwrap().size(), size);
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupBuilder {
    layout: Layout,
    secret: Option<Result<Secret>>,
    trusted_network: Option<bool>,
    /// Where the group that was suspended had met.
    address: Option<String>,
    pub(super) declared: Declared,
}

impl Group {
    /// The settings with which to form a group in other ways than [`init`](Self::init). By default
    /// the workers sum among themselves, in partitions of 1 MiB.
    pub fn builder() -> GroupBuilder {
        let layout = Layout { servers: 0, partition: 1 << 20 };
        GroupBuilder {
            layout,
            secret: None,
            trusted_network: None,
            address: None,
            declared: Declared::new(),
        }
    }
}

impl GroupBuilder {
    /// Makes the last `count` ranks summation servers. A worker then sends and receives each tensor
    /// once, rather than nearly twice.
    pub fn servers(mut self, count: usize) -> Self {
        self.layout.servers = count;
        self
    }

    /// Divides larger tensors into partitions of this many bytes, and fuses smaller ones up to it. A
    /// call of higher priority waits for at most two partitions.
    pub fn partition_bytes(mut self, bytes: usize) -> Self {
        self.layout.partition = bytes.max(1);
        self
    }

    /// The secret for [`resume`](Self::resume), of at least 16 characters. The default is the one in
    /// `HETR_JOB_SECRET`, which `hetr launch` sets.
    pub fn secret(self, secret: &str) -> Self {
        Self { secret: Some(Secret::new(secret).map_err(setting)), ..self }
    }

    /// Sends tensors between hosts in the clear, and by MPI's own transports where there are any. The
    /// default is `HETR_TRUSTED_NETWORK`, or else false. All ranks must say so, or all is encrypted.
    pub fn trusted_network(self, is_trusted: bool) -> Self {
        Self { trusted_network: Some(is_trusted), ..self }
    }

    /// Like [`Group::init`]. A server sums until the workers leave, and then gets `None`.
    pub fn init(self) -> Result<Option<Group>> {
        keep_transformers_local();
        if place()?.is_none() {
            let (links, abort) = thread_ranks(1).remove(0);
            return self.start(links, abort, &[""]);
        }
        let world = World::join()?;
        let votes = world.all_gather(vec![trusts_network(self.trusted_network)?.into()]);
        let is_trusted = votes.map_err(failed)?.iter().all(|vote| *vote == [1]);
        let links =
            [world.link(is_trusted).map_err(failed)?, world.link(is_trusted).map_err(failed)?];
        let abort = Arc::new(|error: &_| world.member().abort_on(error).to_string());
        self.start(links, abort, &hosts(world.member()))
    }

    /// Forms a group of `size` ranks, servers included, by TCP and without a launcher. Rank 0 listens
    /// at `address`, a `HOST:PORT` other than that of the group before. Workers that have
    /// [suspended](Group::suspend) and new ones call it alike, each with its new `rank`.
    pub fn resume(mut self, address: &str, rank: usize, size: usize) -> Result<Option<Group>> {
        keep_transformers_local();
        if rank >= size || size > MAX_DEVICES {
            return Err(setting(format!("{rank} of {size} is no rank of at most {MAX_DEVICES}")));
        } else if self.address.replace(address.into()).is_some_and(|last| last == address) {
            return Err(setting(format!(
                "the last group may still be at {address}; use another port"
            )));
        }
        let (secret, is_trusted) =
            (secret(self.secret.clone())?, trusts_network(self.trusted_network)?);
        // The coordinator, if this rank has it, lasts as long as the member.
        let job = Arc::new(rendezvous_at(address, &secret, (rank, size))?);
        let (link, own) =
            (|| hetr_comm::link(&job.0, None, is_trusted).map_err(failed), job.clone());
        let abort = Arc::new(move |error: &_| own.0.abort_on(error).to_string());
        self.start([link()?, link()?], abort, &hosts(&job.0))
    }

    /// Runs `work` on as many threads as there are `workers`, with further threads for the servers,
    /// and returns what each returned. A panic ends the others' calls, and goes on in the caller.
    pub fn on_threads<R: Send>(
        self,
        workers: usize,
        work: impl Fn(&Group) -> R + Sync,
    ) -> Result<Vec<R>> {
        let size = workers.saturating_add(self.layout.servers);
        if workers == 0 || size > MAX_DEVICES {
            return Err(setting(format!("a group has a worker, and at most {MAX_DEVICES} ranks")));
        }
        let (builder, work, hosts) = (&self, &work, &vec![""; size]);
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (links, abort) in thread_ranks(size) {
                let own = abort.clone();
                let run = move || Ok(builder.clone().start(links, own, hosts)?.as_ref().map(work));
                let thread = thread::Builder::new().spawn_scoped(scope, run);
                let cause = |error: io::Error| abort(&hetr_comm::Error::Own(error.to_string()));
                threads.push(thread.map_err(cause).map_err(setting)?);
            }
            let outcomes =
                threads.into_iter().map(|thread| thread.join()).collect::<thread::Result<Vec<_>>>();
            let outcomes = outcomes.unwrap_or_else(|payload| panic::resume_unwind(payload));
            outcomes.into_iter().filter_map(Result::transpose).collect()
        })
    }

    fn start(self, links: [Link; 2], abort: Abort, hosts: &[&str]) -> Result<Option<Group>> {
        let (rank, workers) = (links[0].place().0, hosts.len().saturating_sub(self.layout.servers));
        if rank >= workers {
            return Ok(serve(links, self.layout, abort)
                .map(|()| None)
                .map_err(LaunchError::Ranks)?);
        }
        let engine = Engine::start(links, self.layout, abort).map_err(LaunchError::Ranks)?;
        let here = |end: usize| hosts[..end].iter().filter(|&&host| host == hosts[rank]).count();
        let local_place = (here(rank), here(workers));
        Ok(Some(Group { engine, place: (rank, workers), local_place, settings: self.into() }))
    }
}

fn failed(failure: Failure) -> Error {
    LaunchError::Start(failure.to_string()).into()
}

fn hosts(member: &Member) -> Vec<&str> {
    member.rank_infos().iter().map(|info| info.host.as_str()).collect()
}

/// The links of each of `size` threads, and how it aborts the others.
fn thread_ranks(size: usize) -> Vec<([Link; 2], Abort)> {
    let [(first, controls), (second, data)] = [(); 2].map(|()| Fabric::with_ends(size));
    let shared = Arc::new(([first, second], OnceLock::new()));
    let rank = |(rank, (control, data))| -> ([Link; 2], Abort) {
        let shared = shared.clone();
        let abort = move |error: &hetr_comm::Error| {
            let (fabrics, failure) = &*shared;
            let first = failure.get_or_init(|| format!("rank {rank} failed: {error}"));
            fabrics.iter().for_each(|fabric| fabric.abort());
            String::clone(first)
        };
        ([Box::new(control), Box::new(data)], Arc::new(abort))
    };
    controls.into_iter().zip(data).enumerate().map(rank).collect()
}
