//! Children as threads of the caller. The first child runs on the calling thread, which would
//! otherwise only wait, until a call is sent that the caller does not wait for.

use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};

use hetr_comm::group::RankInfo;
use hetr_comm::threads::{Fabric, ThreadTransport};
use hetr_comm::{net, poll};
use hetr_graph::Device;

use crate::child::{Cause, Child, Fault, Outcome};
use crate::{Children, LaunchError, Options, Reply, Request, rank_mapping};

/// A child that wakes its peers if it fails.
struct Member {
    child: Child<ThreadTransport>,
    rank: usize,
    fabric: Arc<Fabric>,
    first_fault: FirstFault,
}

/// With its rank. It may be in a later call than one that it cuts short.
type FirstFault = Arc<OnceLock<(usize, Fault)>>;

impl Member {
    fn handle(&mut self, request: Request) -> Outcome {
        self.child.handle(request).inspect_err(|fault| {
            self.first_fault.get_or_init(|| (self.rank, fault.clone()));
            self.fabric.abort()
        })
    }
}

/// The next message, unless its sender is gone. In a loop of calls it comes before a sleeping thread
/// could wake.
fn receive<T>(receiver: &Receiver<T>) -> Option<T> {
    let polled = poll(|| match receiver.try_recv() {
        Err(TryRecvError::Empty) => None,
        received => Some(received.ok()),
    });
    polled.unwrap_or_else(|| receiver.recv().ok())
}

struct Worker {
    requests: Sender<Request<'static>>,
    outcomes: Receiver<Outcome>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn start(mut member: Member, device: &Device) -> std::io::Result<Self> {
        let ((requests, inbox), (outbox, outcomes)) = (channel(), channel());
        let serve = move || {
            _ = std::iter::from_fn(|| receive(&inbox))
                .try_for_each(|request| outbox.send(member.handle(request)))
        };
        Ok(Self {
            requests,
            outcomes,
            thread: thread::Builder::new().name(device.transformer()).spawn(serve)?,
        })
    }
}

pub struct Threads {
    devices: Vec<Device>,
    /// Rank 0, while it runs on the calling thread.
    first: Option<Member>,
    /// The other ranks.
    workers: Vec<Worker>,
    first_fault: FirstFault,
}

impl Threads {
    pub fn start(devices: Vec<Device>, options: Options) -> Result<Self, LaunchError> {
        rank_mapping::check_all_here(&devices).map_err(LaunchError::Start)?;
        let (infos, (fabric, ends)) =
            (vec![RankInfo::here(); devices.len()], Fabric::with_ends(devices.len()));
        let failed = |rank: usize, cause| LaunchError::Start(format!("{}: {cause}", devices[rank]));
        let first_fault = FirstFault::default();
        let open = |rank, end| {
            let setup = rank_mapping::setup(rank, &devices, &infos, options, true);
            let child = Child::open(setup, end).map_err(|cause| failed(rank, cause))?;
            Ok(Member { child, rank, fabric: fabric.clone(), first_fault: first_fault.clone() })
        };
        let members = thread::scope(|scope| {
            let start = |(rank, end)| {
                let thread = thread::Builder::new().spawn_scoped(scope, move || open(rank, end));
                thread
                    .inspect_err(|_| fabric.abort())
                    .map_err(|error| failed(rank, error.to_string()))
            };
            let threads = Vec::from_iter(ends.into_iter().enumerate().map(start));
            let join =
                |thread: thread::ScopedJoinHandle<_>| thread.join().expect("it does not panic");
            Vec::from_iter(threads.into_iter().map(|thread| thread.and_then(join)))
        });
        let mut members = members.into_iter();
        let first = Some(members.next().expect("a job has a device")?);
        let mut threads =
            Self { devices: devices.clone(), first, workers: Vec::new(), first_fault };
        for (member, rank) in members.zip(1..) {
            threads.workers.push(
                Worker::start(member?, &devices[rank])
                    .map_err(|error| failed(rank, error.to_string()))?,
            );
        }
        Ok(threads)
    }

    fn worker(&self, rank: usize) -> Option<&Worker> {
        Some(&self.workers[rank.checked_sub(self.first.iter().len())?])
    }

    /// The next reply of each of these ranks, of which one on this thread has given its `own`.
    fn replies(
        &self,
        ranks: &[usize],
        mut own: Option<Outcome>,
    ) -> Result<Vec<Reply>, LaunchError> {
        let outcome = |&rank: &usize| {
            let outcome =
                self.worker(rank).map_or_else(|| own.take(), |worker| receive(&worker.outcomes));
            let outcome = outcome.unwrap_or_else(|| Err(Fault::own("its thread ended")));
            outcome.map_err(|fault| (rank, fault))
        };
        let outcomes = Vec::from_iter(ranks.iter().map(outcome));
        let faults = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
        let is_secondary = |(_, fault): &&(usize, Fault)| matches!(fault.cause, Cause::Peer(_));
        let first = self.first_fault.get().filter(|_| outcomes.iter().any(Result::is_err));
        let Some((rank, Fault { cause, op })) = faults.chain(first).min_by_key(is_secondary) else {
            return Ok(outcomes.into_iter().flatten().collect());
        };
        let cause = match cause {
            Cause::Own(cause) => cause.clone(),
            Cause::Peer(error) => error.to_string(),
        };
        let (device, host) = (self.devices[*rank].clone(), net::host_name());
        Err(LaunchError::Failed { device, host, op: op.clone(), cause })
    }
}

impl Children for Threads {
    fn devices(&self) -> &[Device] {
        &self.devices
    }

    #[allow(unsafe_code)]
    fn call(&mut self, requests: Vec<(usize, Request)>) -> Result<Vec<Reply>, LaunchError> {
        let (ranks, mut own): (Vec<_>, _) =
            (requests.iter().map(|(rank, _)| *rank).collect(), None);
        assert!(ranks.iter().all(|&rank| rank < self.devices.len()));
        for (rank, request) in requests {
            let Some(worker) = self.worker(rank) else {
                own = Some(request);
                continue;
            };
            // SAFETY: a worker drops a request before it answers or ends, and a job makes this call
            // only when earlier ones are answered. Every worker's answer is awaited below, and
            // nothing before that can unwind: a child catches its panics.
            let request = unsafe { std::mem::transmute::<Request<'_>, Request<'static>>(request) };
            // A worker that is gone shows when its outcome is awaited.
            _ = worker.requests.send(request);
        }
        let own = own.zip(self.first.as_mut()).map(|(request, first)| first.handle(request));
        self.replies(&ranks, own)
    }

    fn send(
        &mut self,
        requests: Vec<(usize, Request<'static>)>,
    ) -> Result<Option<Vec<Reply>>, LaunchError> {
        if let Some(first) = self.first.take() {
            let worker = Worker::start(first, &self.devices[0]).map_err(LaunchError::start)?;
            self.workers.insert(0, worker);
        }
        for (rank, request) in requests {
            _ = self.workers[rank].requests.send(request);
        }
        Ok(None)
    }

    fn receive(&mut self, ranks: &[usize]) -> Result<Vec<Reply>, LaunchError> {
        self.replies(ranks, None)
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        for Worker { requests, thread, .. } in self.workers.drain(..) {
            drop(requests);
            let _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use hetr_graph::program::{Program, Step};

    use crate::{Device, Job, LaunchError, Method, Request};

    fn run(rank: usize) -> (usize, Request<'static>) {
        (
            rank,
            Request::Run {
                ids: vec![1],
                inputs: vec![],
                is_timed: false,
                buffer: vec![],
                interrupt: None,
            },
        )
    }

    #[test]
    fn a_child_that_panics_ends_the_call_of_a_peer_that_waits_for_it() {
        let mut job =
            Job::start(&Method::Threads, vec![Device::cpu(0), Device::cpu(7)], Default::default())
                .unwrap();
        let steps = vec![Step::exchange(vec![], vec![(Device::cpu(7), 0..4)])];
        let program = Program { steps, arena_bytes: 64, ..Program::default() };
        job.call(vec![(0, Request::Load { id: 1, program, stale: vec![] })]).unwrap()[0]
            .as_ref()
            .unwrap();

        // Rank 1 never loaded the program.
        let Err(LaunchError::Failed { device, cause, .. }) = job.call(vec![run(0), run(1)]) else {
            panic!()
        };
        assert_eq!(device, Device::cpu(7));
        assert!(cause.starts_with("it panicked"), "{cause}");
    }

    #[test]
    fn submitted_calls_are_answered_in_order_and_a_failure_in_one_is_named() {
        let devices = vec![Device::cpu(0), Device::cpu(7)];
        let mut job = Job::start(&Method::Threads, devices, Default::default()).unwrap();
        let load = || Request::Load { id: 1, program: Program::default(), stale: vec![] };
        job.submit(vec![(0, load())]).unwrap();
        job.submit(vec![run(0), (1, Request::Memory)]).unwrap();
        assert_eq!(job.call(vec![run(0)]).unwrap().len(), 1);
        job.submit(vec![run(1)]).unwrap();
        assert_eq!([(); 2].map(|()| job.collect().unwrap().len()), [1, 2]);
        let Err(LaunchError::Failed { device, .. }) = job.collect() else { panic!() };
        assert_eq!(device, Device::cpu(7));
    }

    #[test]
    fn a_failure_names_the_transfer_that_it_happened_in() {
        let devices = vec![Device::cpu(0), Device::cpu(7)];
        let mut job = Job::start(&Method::Threads, devices, Default::default()).unwrap();
        let load = |rank, sends, receives| {
            let (steps, labels) =
                (vec![Step::exchange(sends, receives)], vec!["the transfer of x".into()]);
            let program = Program { steps, labels, arena_bytes: 64, ..Program::default() };
            (rank, Request::Load { id: 1, program, stale: vec![] })
        };
        let (sent, awaited) = (vec![(Device::cpu(7), 0..4)], vec![(Device::cpu(0), 0..8)]);
        job.call(vec![load(0, sent, vec![]), load(1, vec![], awaited)]).unwrap();
        let error = job.call(vec![run(0), run(1)]).unwrap_err().to_string();
        assert!(error.contains("failed during the transfer of x: rank 0 sent 4 bytes"), "{error}");
    }
}
