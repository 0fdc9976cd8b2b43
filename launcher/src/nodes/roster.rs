//! The nodes that a client has been given: what they offer, and which device is on which.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, thread};

use hetr_comm::channel::{Error, Secret, retry};
use hetr_graph::{DEVICE_KINDS, Device, DeviceKind};

use super::address::{self, LOCAL};
use super::protocol::{Accelerator, Hello, Survey, credentials, greet};
use super::{KEY, Node, Settings};
use crate::LaunchError;
use crate::rank_mapping::is_same_host;

/// How long a node may be silent or, when a program starts, not yet listening.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Of a node's free memory, plans leave an eighth but at most this for kernels' scratch space,
/// inputs and results.
const MAX_SPARE_BYTES: u64 = 512 << 20;

/// Nodes that have answered.
#[derive(Clone, Debug)]
pub struct Nodes {
    /// As they were listed. One that is lost stays, so that the others keep their devices.
    pub(super) all: Vec<Entry>,
    pub(super) key: Secret,
    _local: Option<Arc<Local>>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    /// As the user has written it.
    pub name: String,
    pub address: String,
    pub survey: Survey,
    is_lost: bool,
}

/// The node in the client's own process.
struct Local(Node);

impl fmt::Debug for Local {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.address().fmt(f)
    }
}

/// `work` for each of `items`, all at once.
pub(super) fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, Error> + Sync,
) -> Vec<Result<R, Error>> {
    thread::scope(|scope| {
        let work = &work;
        let start = |item| thread::Builder::new().spawn_scoped(scope, move || work(item));
        let threads = Vec::from_iter(items.iter().map(start));
        threads.into_iter().map(|thread| thread?.join().expect("it does not panic")).collect()
    })
}

pub(super) fn unusable(name: &str, error: &Error) -> LaunchError {
    LaunchError::Start(format!("cannot use the node {name}: {error}"))
}

fn survey(address: &str, key: &Secret) -> Result<Survey, Error> {
    Ok(greet(address, &credentials(key, false), &Hello::Survey, CONNECT_TIMEOUT)?.1)
}

impl Nodes {
    /// Asks each node of a user's `list` what it offers. The key is the one `given`, or else that of
    /// the environment.
    pub fn survey(list: &str, given: Option<Secret>) -> Result<Self, LaunchError> {
        let names = address::parse_list(list).map_err(LaunchError::Start)?;
        let key = given.map_or_else(|| Secret::from_variable(KEY), |key| Ok(Some(key)));
        let key =
            key.map_err(LaunchError::start)?.or_else(|| (names == [LOCAL]).then(Secret::random));
        let key = key.ok_or_else(|| {
            LaunchError::Start(format!(
                "nodes need their key: set {KEY} as `hetr node` has printed it"
            ))
        })?;
        let start_local = || {
            let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map_err(LaunchError::start)?;
            // Whether to encrypt is for the job to say.
            let (key, trusts_network) = (key.clone(), true);
            Node::start(
                socket,
                Settings { key, threads: None, cache: None, trusts_network, remark: drop },
            )
        };
        let local = names.iter().any(|name| name == LOCAL).then(start_local).transpose()?;
        let own = local.as_ref().map(|node| node.address().to_string());
        let enter = |name: &String| {
            let address = own.as_ref().filter(|_| name == LOCAL).unwrap_or(name).clone();
            let survey = retry(CONNECT_TIMEOUT, |_| survey(&address, &key))?;
            Ok(Entry { name: name.clone(), address, survey, is_lost: false })
        };
        let mut all = Vec::<Entry>::new();
        for (name, entry) in names.iter().zip(in_parallel(&names, enter)) {
            let entry = entry.map_err(|error| unusable(name, &error))?;
            if let Some(twin) =
                all.iter().find(|twin| twin.survey.instance == entry.survey.instance)
            {
                return Err(LaunchError::Start(format!("{} and {name} are one node", twin.name)));
            }
            all.push(entry);
        }
        Ok(Self { all, key, _local: local.map(|node| Arc::new(Local(node))) })
    }

    /// The name of each node that is left, and what it offers.
    pub fn surveys(&self) -> impl Iterator<Item = (&str, &Survey)> {
        self.all.iter().filter(|node| !node.is_lost).map(|node| (&*node.name, &node.survey))
    }

    /// One CPU device on each node, and then all GPUs that are offered.
    pub fn devices(&self) -> Vec<Device> {
        let gpus = self.accelerators().filter(|(_, _, own)| own.is_offered);
        (0..self.all.len() as u32).map(Device::cpu).chain(gpus.map(|(device, ..)| device)).collect()
    }

    /// Each GPU with its name in a job, and the name of its node.
    pub fn accelerators(&self) -> impl Iterator<Item = (Device, &str, &Accelerator)> {
        DEVICE_KINDS.iter().flat_map(move |&(kind, _)| {
            let all = (0..).zip(self.of_kind(kind, 0..self.all.len()));
            all.map(move |(id, (at, own))| (Device::new(kind, id), &*self.all[at].name, own))
        })
    }

    /// The GPUs of a kind on some `nodes`. Those that are offered come first.
    fn of_kind(
        &self,
        kind: DeviceKind,
        nodes: impl Iterator<Item = usize>,
    ) -> Vec<(usize, &Accelerator)> {
        let all = nodes.flat_map(|at| self.all[at].survey.gpus.iter().map(move |own| (at, own)));
        let mut all = Vec::from_iter(all.filter(|(_, own)| own.device.kind() == kind));
        all.sort_by_key(|(_, own)| !own.is_offered);
        all
    }

    /// The node of `device` while none is lost, and its number among that node's GPUs. Of the nodes
    /// on the host that it is pinned to, if any, `cpu:N` is on the Nth, and `gpu:N` is the Nth GPU.
    fn home(&self, device: &Device) -> Result<(usize, Option<u32>), LaunchError> {
        let is_on = |host: &str, node: &Entry| {
            is_same_host(host, address::host(&node.name)) || is_same_host(host, &node.survey.host)
        };
        let is_allowed = |&at: &usize| device.host().is_none_or(|host| is_on(host, &self.all[at]));
        let (mut nodes, number) = ((0..self.all.len()).filter(is_allowed), device.id() as usize);
        let found = if device.is_accelerator() {
            self.of_kind(device.kind(), nodes)
                .get(number)
                .map(|(at, own)| (*at, Some(own.device.id())))
        } else {
            number
                .checked_rem(nodes.clone().count())
                .and_then(|number| Some((nodes.nth(number)?, None)))
        };
        found.ok_or_else(|| {
            let offered = Vec::from_iter(self.devices().iter().map(Device::to_string)).join(",");
            LaunchError::Start(format!("no node has {device}; they offer {offered}"))
        })
    }

    /// The same, but a CPU device whose node is lost moves to the next.
    pub(super) fn place(&self, device: &Device) -> Result<(usize, Option<u32>), LaunchError> {
        let ((home, gpu), count) = (self.home(device)?, self.all.len());
        let may_move = gpu.is_none() && device.host().is_none();
        let mut nodes = (home..home + if may_move { count } else { 1 }).map(|at| at % count);
        let found = nodes.find(|&at| !self.all[at].is_lost).map(|at| (at, gpu));
        found.ok_or_else(|| LaunchError::Start(format!("{device} was on {}", self.all[home].name)))
    }

    /// The name of the node that runs `device`.
    pub fn host_of(&self, device: &Device) -> Result<&str, LaunchError> {
        Ok(&self.all[self.place(device)?.0].name)
    }

    /// Whether the node that `device` was given is lost.
    pub fn has_lost(&self, device: &Device) -> bool {
        self.home(device).is_ok_and(|(at, _)| self.all[at].is_lost)
    }

    /// The bytes that a plan may give `device`, if it is one of the CPU devices among `devices`.
    pub fn budget(&self, device: &Device, devices: &[Device]) -> Option<u64> {
        let node_of = |device: &Device| self.place(device).ok().filter(|(_, gpu)| gpu.is_none());
        let own = node_of(device)?;
        let sharers = devices.iter().filter(|other| node_of(other) == Some(own)).count().max(1);
        let free = self.all[own.0].survey.memory;
        Some((free - (free / 8).min(MAX_SPARE_BYTES)) / sharers as u64)
    }

    /// Goes on without the nodes that no longer answer or, if all do, without the `suspect`. Returns
    /// their names, unless those are none or all.
    pub fn give_up(&mut self, suspect: Option<&str>) -> Option<Vec<String>> {
        let mut left = Vec::from_iter(self.all.iter_mut().filter(|node| !node.is_lost));
        let surveys = in_parallel(&left, |node| survey(&node.address, &self.key));
        let all_answer = surveys.iter().all(Result::is_ok);
        for (node, survey) in left.iter_mut().zip(surveys) {
            node.is_lost = survey.is_err() || all_answer && suspect == Some(&node.name);
            survey.into_iter().for_each(|survey| node.survey = survey);
        }
        let lost =
            Vec::from_iter(left.iter().filter(|node| node.is_lost).map(|node| node.name.clone()));
        (1..left.len()).contains(&lost.len()).then_some(lost)
    }
}
