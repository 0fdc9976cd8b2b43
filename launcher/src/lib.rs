//! Child transformers, and the ways to start them: as threads, as servers under `mpirun`, on nodes,
//! or one in each rank of a program that was started many times.
//!
//! All run the same executor on the same requests. A failure of any child ends the whole job with
//! one error, which names the device and the first cause.
//!
//! This crate is internal to `hetr` and has no stable API.

mod child;
mod driver;
mod error;
pub mod files;
mod hostfile;
pub mod launch;
pub mod nodes;
mod rank_mapping;
mod ranks;
mod servers;
pub mod signal;
mod threads;
mod wire;
pub mod world;

use std::collections::VecDeque;
use std::sync::Arc;

pub use child::{CommStep, Interrupt, MAX_CALLS, Refusal, Reply, Request, Timings};
pub use error::LaunchError;
pub use hetr_backends::Loan;
use hetr_graph::Device;
pub use hostfile::Hostfile;
use nodes::Nodes;
pub use ranks::Ranks;
pub use servers::{Cluster, serve};

/// The most devices that one job may have.
pub const MAX_DEVICES: usize = 1024;

/// How to start children.
#[derive(Clone, Debug)]
pub enum Method {
    /// As threads of this process.
    Threads,
    /// As `hetr server` processes.
    Servers(Box<Cluster>),
    /// One in each rank of this program.
    Ranks(Arc<Ranks>),
    /// On machines that run `hetr node`.
    Nodes(Nodes),
}

impl Method {
    /// As `--launcher` calls it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Threads => "threads",
            Self::Servers(_) => "mpi",
            Self::Ranks(_) => "spmd",
            Self::Nodes(_) => "nodes",
        }
    }

    /// The host of each of `devices`. Servers that a user starts are taken to have one each.
    pub fn hosts(&self, devices: &[Device]) -> Result<Vec<String>, LaunchError> {
        let placed: Vec<(String, Device)> = match self {
            Self::Threads => return Ok(vec![String::new(); devices.len()]),
            Self::Servers(cluster) if cluster.attach.is_some() => {
                return Ok(devices.iter().map(Device::to_string).collect());
            }
            Self::Servers(cluster) => cluster.layout(devices),
            Self::Nodes(nodes) => {
                return devices.iter().map(|device| Ok(nodes.host_of(device)?.into())).collect();
            }
            Self::Ranks(ranks) => {
                let hosts = world::World::join()?
                    .member()
                    .rank_infos()
                    .iter()
                    .map(|info| info.host.clone());
                hosts.zip(ranks.assign(devices)?).collect()
            }
        };
        Ok(devices
            .iter()
            .filter_map(|device| Some(placed.iter().find(|(_, own)| own == device)?.0.clone()))
            .collect())
    }

    /// Whether the children are in other processes, which this one drives.
    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Servers(_) | Self::Nodes(_))
    }

    /// Whether this process does the children's work on files, which no other then has to see.
    pub fn keeps_files(&self) -> bool {
        matches!(self, Self::Threads | Self::Nodes(_))
    }

    /// Whether a device that is not used gets no share of the cores.
    pub fn frees_cores(&self) -> bool {
        match self {
            Self::Threads | Self::Nodes(_) => true,
            Self::Servers(cluster) => cluster.attach.is_none() && cluster.least == 0,
            Self::Ranks(_) => false,
        }
    }
}

/// How the children work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The threads of each CPU device, if not its share of the cores.
    pub threads: Option<usize>,
    /// Whether GPUs may round the operands of f32 matmuls to TensorFloat-32.
    pub tf32: bool,
    /// Whether tensors may travel between hosts in the clear.
    pub trusts_network: bool,
}

/// Children of some kind. Dropping them stops them.
trait Children: Send {
    /// The device of each rank.
    fn devices(&self) -> &[Device];

    /// See [`Job::call`].
    fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError>;

    /// See [`Job::call_alone`].
    fn call_alone(&mut self, rank: usize, request: Request) -> Result<Reply, LaunchError> {
        Ok(self.call(vec![(rank, request)])?.remove(0))
    }

    /// Sends the requests of a call. Children that can only answer at once return their replies.
    fn send(
        &mut self,
        requests: Vec<(usize, Request<'static>)>,
    ) -> Result<Option<Vec<Reply>>, LaunchError> {
        self.call(requests).map(Some)
    }

    /// The replies of these ranks to the oldest call that [`send`](Self::send) left unanswered.
    fn receive(&mut self, _ranks: &[usize]) -> Result<Vec<Reply>, LaunchError> {
        unreachable!("every call was answered at once")
    }
}

const HAS_CHILDREN: &str = "only dropping takes the children";

/// One child per device, for as long as this lives.
pub struct Job {
    children: Option<Box<dyn Children>>,
    /// The calls that were submitted and not yet collected: their ranks, and any replies.
    submitted: VecDeque<(Vec<usize>, Option<Vec<Reply>>)>,
    /// The process that started the children, and the only one that may stop them.
    owner: u32,
}

impl Job {
    /// Refuses more devices than one job may have.
    pub fn check_size(devices: usize) -> Result<(), LaunchError> {
        match devices {
            ..=MAX_DEVICES => Ok(()),
            _ => Err(LaunchError::Start(format!("a job may have at most {MAX_DEVICES} devices"))),
        }
    }

    /// Starts one child per device. Any further server or rank becomes a spare CPU device.
    pub fn start(
        method: &Method,
        devices: Vec<Device>,
        options: Options,
    ) -> Result<Self, LaunchError> {
        Self::check_size(devices.len())?;
        let children: Box<dyn Children> = match method {
            Method::Threads => Box::new(threads::Threads::start(devices, options)?),
            Method::Servers(cluster) => {
                Box::new(servers::Servers::start(cluster, &devices, options)?)
            }
            Method::Ranks(ranks) => Box::new(ranks.start(&devices, options)?),
            Method::Nodes(nodes) => Box::new(nodes.start(&devices, options)?),
        };
        Ok(Self { children: Some(children), submitted: VecDeque::new(), owner: std::process::id() })
    }

    /// The rank of `device`, if it is in the job.
    pub fn rank(&self, device: &Device) -> Option<usize> {
        self.children.as_ref()?.devices().iter().position(|member| member == device)
    }

    /// Gives each request to the child of that rank, at most one each, and returns their replies in
    /// the same order. After an error the job is of no more use.
    pub fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        self.idle()?.call(requests)
    }

    /// One request that involves no other child. A rank asks only its own, and tells no one.
    pub fn call_alone(&mut self, rank: usize, request: Request) -> Result<Reply, LaunchError> {
        self.idle()?.call_alone(rank, request)
    }

    /// Starts a [`call`](Self::call) without waiting for it. Each child takes its requests in the
    /// order of the calls, so several at once cannot deadlock.
    pub fn submit(&mut self, requests: Vec<(usize, Request<'static>)>) -> Result<(), LaunchError> {
        let ranks = requests.iter().map(|(rank, _)| *rank).collect();
        let replies = self.children.as_mut().expect(HAS_CHILDREN).send(requests)?;
        self.submitted.push_back((ranks, replies));
        Ok(())
    }

    /// The replies to the oldest call that was submitted.
    pub fn collect(&mut self) -> Result<Vec<Reply>, LaunchError> {
        let (ranks, replies) = self.submitted.pop_front().expect("a call was submitted");
        replies.map_or_else(|| self.children.as_mut().expect(HAS_CHILDREN).receive(&ranks), Ok)
    }

    /// The children, once they have answered all calls.
    fn idle(&mut self) -> Result<&mut dyn Children, LaunchError> {
        let children = self.children.as_mut().expect(HAS_CHILDREN);
        for (ranks, replies) in self.submitted.iter_mut().filter(|(_, replies)| replies.is_none()) {
            *replies = Some(children.receive(ranks)?);
        }
        Ok(&mut **children)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // A forked copy has none of the threads, and shares its parent's sockets.
        if std::process::id() != self.owner {
            std::mem::forget(self.children.take());
        }
    }
}
