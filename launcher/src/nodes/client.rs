//! Starting a job on nodes, and driving it.

use std::borrow::Cow;
use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use hetr_backends::Access;
use hetr_comm::channel::random;
use hetr_comm::group::Coordinator;
use hetr_graph::Device;
use hetr_graph::program::VariableSlot;

use super::address::{LOCAL, is_loopback};
use super::protocol::{Content, Hello, Order, Parcel, credentials, greet};
use super::roster::{CONNECT_TIMEOUT, in_parallel, unusable};
use super::{Nodes, cache};
use crate::child::Setup;
use crate::driver::Driver;
use crate::{Children, LaunchError, Options, Refusal, Reply, Request, files, rank_mapping};

/// Asking for less from a cache takes as long as sending it.
const MIN_CACHED_BYTES: usize = 1 << 10;
/// After this long, the user is told what the wait is for.
const LONG_UPLOAD: Duration = Duration::from_secs(5);

pub struct Client {
    driver: Driver,
    /// Whether the node of each rank may have a cache.
    may_cache: Vec<bool>,
    /// The ranks and the variables that have been written. Later values are seldom sent again.
    written: HashSet<(usize, String)>,
    /// The time spent on what the caches lacked.
    uploading: Duration,
}

impl Nodes {
    pub(crate) fn start(
        &self,
        devices: &[Device],
        options: Options,
    ) -> Result<Client, LaunchError> {
        // Until all are connected, nothing is lost.
        self.connect(devices, options).map_err(|error| match error {
            LaunchError::Start(_) => error,
            error => LaunchError::start(error),
        })
    }

    fn connect(&self, devices: &[Device], options: Options) -> Result<Client, LaunchError> {
        let places = devices.iter().map(|device| Ok((self.place(device)?, device.clone())));
        let mut places = places.collect::<Result<Vec<_>, LaunchError>>()?;
        // Higher ranks call lower ones, so those that others cannot call come last.
        places.sort_by_key(|&((at, _), _)| {
            (self.all[at].name == LOCAL, is_loopback(&self.all[at].name), at)
        });
        let (places, devices): (Vec<_>, Vec<_>) = places.into_iter().unzip();
        let nodes = Vec::from_iter(places.iter().map(|&(at, _)| &self.all[at]));
        let (job, credentials) = (random(), credentials(&self.key, options.trusts_network));
        let call = |rank: usize, hello: Hello| {
            greet(&nodes[rank].address, &credentials, &hello, CONNECT_TIMEOUT)
                .map(|(channel, ())| channel)
        };

        let (names, ranks) = (
            Vec::from_iter(nodes.iter().map(|node| node.name.clone())),
            Vec::from_iter(0..nodes.len()),
        );
        let channels = in_parallel(&ranks, |&rank| {
            call(rank, Hello::Join { job, rank, nodes: names.clone() })
        });
        let channels = channels.into_iter().zip(&names);
        let channels =
            channels.map(|(channel, name)| channel.map_err(|error| unusable(name, &error)));
        let coordinator =
            Coordinator::over(channels.collect::<Result<_, _>>()?).map_err(LaunchError::start)?;
        let infos = loop {
            match (
                coordinator.failure(),
                coordinator.rank_infos().into_iter().collect::<Option<Vec<_>>>(),
            ) {
                (Some(failure), _) => return Err(LaunchError::of(failure, &devices, None)),
                (None, Some(infos)) => break infos,
                (None, None) => thread::sleep(Duration::from_millis(1)),
            }
        };

        let setup = |rank: usize| {
            let setup = rank_mapping::setup(rank, &devices, &infos, options, false);
            // Accelerators must agree on whether they are linked across hosts.
            let trusts_network =
                setup.trusts_network && nodes.iter().all(|node| node.survey.trusts_network);
            (rank, Setup { ordinal: places[rank].1, trusts_network, ..setup })
        };
        let setups = ranks.into_iter().map(setup).collect();
        let mut driver = Driver::connect(devices, coordinator, |coordinator, rank| {
            coordinator.greet(call(rank, Hello::Call { job, rank })?)
        })?;
        driver.ask(setups)?;
        let may_cache = names.iter().map(|name| name != LOCAL).collect();
        Ok(Client { driver, may_cache, written: HashSet::new(), uploading: Duration::ZERO })
    }
}

/// An order for a rank, with the bytes of its inputs or of its contents.
type Errand<'a> = (usize, Order, Vec<Cow<'a, [u8]>>);

impl Client {
    fn errand<'a>(&mut self, rank: usize, request: Request<'a>) -> Errand<'a> {
        let may_cache = self.may_cache[rank];
        let content = |bytes: &[u8], is_lasting: bool| {
            let is_cached = may_cache && is_lasting && bytes.len() >= MIN_CACHED_BYTES;
            Content {
                bytes: bytes.len(),
                hash: is_cached.then(|| cache::hash(bytes)),
                is_sent: !is_cached,
            }
        };
        let (order, bodies) = match request {
            Request::Load { id, mut program, stale } => {
                let bodies = Vec::from_iter(
                    program.constants.drain(..).map(|bytes| Cow::from(bytes.into_vec())),
                );
                let constants = bodies.iter().map(|bytes| content(bytes, true)).collect();
                (Order::Load { id, program, stale, constants }, bodies)
            }
            Request::Run { ids, inputs, is_timed, .. } => (Order::Run { ids, is_timed }, inputs),
            Request::Read(slot) => (Order::Read(slot), Vec::new()),
            Request::Write(slot, value) => {
                let content = content(&value, self.written.insert((rank, slot.name.clone())));
                (Order::Write(slot, content), vec![value.into_vec().into()])
            }
            Request::Memory => (Order::Memory, Vec::new()),
            Request::File(_) | Request::Lend(..) => unreachable!("it stays in this process"),
        };
        (rank, order, bodies)
    }

    /// Sends only the hashes of what a node may have cached, and then what it has not.
    fn ask(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        fn parcel<'a>((rank, order, bodies): &'a Errand<'_>) -> (usize, Parcel<'a>) {
            let mut order = order.clone();
            let mut is_sent = order.contents().iter().map(|content| content.is_sent);
            let bodies = bodies.iter().filter(|_| is_sent.next().unwrap_or(true));
            let bodies = bodies.map(|body| Cow::from(&**body)).collect();
            (*rank, Parcel(Some(order), bodies))
        }
        let mut errands =
            Vec::from_iter(requests.into_iter().map(|(rank, request)| self.errand(rank, request)));
        let mut replies = self.driver.ask(errands.iter().map(parcel).collect())?;
        let (mut again, mut missed) = (Vec::new(), Vec::new());
        for (errand, reply) in errands.iter_mut().zip(&mut replies) {
            if matches!(reply, Err(Refusal::NotCached)) {
                errand.1.contents().iter_mut().for_each(|content| content.is_sent = true);
                again.push(parcel(errand));
                missed.push(reply);
            }
        }
        if !again.is_empty() {
            let since = Instant::now();
            missed.into_iter().zip(self.driver.ask(again)?).for_each(|(old, new)| *old = new);
            self.note_upload(since.elapsed());
        }
        Ok(replies)
    }

    fn note_upload(&mut self, time: Duration) {
        if self.uploading < LONG_UPLOAD && self.uploading + time >= LONG_UPLOAD {
            hetr_comm::warn!(
                "sending the weights takes a while; nodes keep them for the next start"
            );
        }
        self.uploading += time;
    }

    /// A node touches no file, so its shards pass through this process, one at a time.
    fn use_file(&mut self, rank: usize, request: &files::Request) -> Result<Reply, LaunchError> {
        let mut failure = None;
        let mut ask = |request| match self.ask(vec![(rank, request)]) {
            Ok(mut replies) => replies.remove(0),
            Err(error) => Err(Refusal::Backend(failure.insert(error).to_string())),
        };
        let reply = request.carry_out(&mut |slot: &VariableSlot, access, work| {
            if access == Access::Read {
                return ask(Request::Read(slot.clone())).map(|mut shard| work(&mut shard));
            }
            let mut shard = vec![0; slot.bytes];
            work(&mut shard);
            ask(Request::Write(slot.clone(), shard.into())).map(drop)
        });
        failure.map_or(Ok(reply), Err)
    }
}

impl Children for Client {
    fn devices(&self) -> &[Device] {
        &self.driver.devices
    }

    fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        if !requests.iter().any(|(_, request)| matches!(request, Request::File(_))) {
            return self.ask(requests);
        }
        let in_turn = |(rank, request)| match request {
            Request::File(request) => self.use_file(rank, &request),
            request => Ok(self.ask(vec![(rank, request)])?.remove(0)),
        };
        requests.into_iter().map(in_turn).collect()
    }

    fn send(
        &mut self,
        requests: Vec<(usize, Request<'static>)>,
    ) -> Result<Option<Vec<Reply>>, LaunchError> {
        // Others may take a second round, for what a cache lacks.
        if !requests.iter().all(|(_, request)| matches!(request, Request::Run { .. })) {
            return self.call(requests).map(Some);
        }
        let errands = requests.into_iter().map(|(rank, request)| self.errand(rank, request));
        let parcels = errands.map(|(rank, order, bodies)| (rank, Parcel(Some(order), bodies)));
        let parcels = parcels.collect();
        self.driver.send(parcels).map(|()| None)
    }

    fn receive(&mut self, ranks: &[usize]) -> Result<Vec<Reply>, LaunchError> {
        self.driver.receive(ranks)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.driver.dismiss(|| Parcel(None, Vec::new()));
    }
}
