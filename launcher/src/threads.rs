//! Children as threads of the caller. The first child runs on the calling thread, which would
//! otherwise only wait.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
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
    fabric: Arc<Fabric>,
}

impl Member {
    fn handle(&mut self, request: Request) -> Outcome {
        self.child.handle(request).inspect_err(|_| self.fabric.abort())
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
    requests: SyncSender<Request<'static>>,
    outcomes: Receiver<Outcome>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn start(mut member: Member, device: &Device) -> std::io::Result<Self> {
        let ((requests, inbox), (outbox, outcomes)) = (sync_channel(1), sync_channel(1));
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
    first: Member,
    /// Ranks 1 and up.
    workers: Vec<Worker>,
}

impl Threads {
    pub fn start(devices: Vec<Device>, options: Options) -> Result<Self, LaunchError> {
        rank_mapping::check_all_here(&devices).map_err(LaunchError::Start)?;
        let (infos, (fabric, ends)) =
            (vec![RankInfo::here(); devices.len()], Fabric::with_ends(devices.len()));
        let failed = |rank: usize, cause| LaunchError::Start(format!("{}: {cause}", devices[rank]));
        let open = |rank, end| {
            let setup = rank_mapping::setup(rank, &devices, &infos, options, true);
            let child = Child::open(setup, end).map_err(|cause| failed(rank, cause))?;
            Ok(Member { child, fabric: fabric.clone() })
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
        let first = members.next().expect("a job has a device")?;
        let mut threads = Self { devices: devices.clone(), first, workers: Vec::new() };
        for (member, rank) in members.zip(1..) {
            threads.workers.push(
                Worker::start(member?, &devices[rank])
                    .map_err(|error| failed(rank, error.to_string()))?,
            );
        }
        Ok(threads)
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
        assert!(ranks.iter().all(|&rank| rank <= self.workers.len()));
        for (rank, request) in requests {
            let Some(worker) = rank.checked_sub(1) else {
                own = Some(request);
                continue;
            };
            // SAFETY: a worker drops a request before it answers or ends. Every worker's answer is
            // awaited below, and nothing before that can unwind: a child catches its panics.
            let request = unsafe { std::mem::transmute::<Request<'_>, Request<'static>>(request) };
            // A worker that is gone shows when its outcome is awaited.
            _ = self.workers[worker].requests.send(request);
        }
        let mut own = own.map(|request| self.first.handle(request));
        let outcome = |&rank: &usize| {
            if rank == 0 { own.take() } else { receive(&self.workers[rank - 1].outcomes) }
        };
        let outcomes: Vec<_> = ranks.iter().map(outcome).collect();
        let (mut replies, mut failure) = (Vec::with_capacity(ranks.len()), None);
        for (rank, outcome) in ranks.into_iter().zip(outcomes) {
            match outcome.unwrap_or_else(|| Err(Fault::own("its thread ended"))) {
                Ok(reply) => replies.push(reply),
                Err(Fault { cause: Cause::Own(cause), op }) => {
                    let (device, host) = (self.devices[rank].clone(), net::host_name());
                    failure = failure.or(Some(LaunchError::Failed { device, host, op, cause }))
                }
                Err(Fault { cause: Cause::Peer(_), .. }) => {}
            }
        }
        failure.map_or(Ok(replies), Err)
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
        let steps = vec![Step::Exchange { sends: vec![], receives: vec![(Device::cpu(7), 0..4)] }];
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
    fn a_failure_names_the_transfer_that_it_happened_in() {
        let devices = vec![Device::cpu(0), Device::cpu(7)];
        let mut job = Job::start(&Method::Threads, devices, Default::default()).unwrap();
        let load = |rank, sends, receives| {
            let (steps, labels) =
                (vec![Step::Exchange { sends, receives }], vec!["the transfer of x".into()]);
            let program = Program { steps, labels, arena_bytes: 64, ..Program::default() };
            (rank, Request::Load { id: 1, program, stale: vec![] })
        };
        let (sent, awaited) = (vec![(Device::cpu(7), 0..4)], vec![(Device::cpu(0), 0..8)]);
        job.call(vec![load(0, sent, vec![]), load(1, vec![], awaited)]).unwrap();
        let error = job.call(vec![run(0), run(1)]).unwrap_err().to_string();
        assert!(error.contains("failed during the transfer of x: rank 0 sent 4 bytes"), "{error}");
    }
}
