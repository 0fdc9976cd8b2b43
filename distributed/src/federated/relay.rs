//! The tier that is a client to the server above it, and the server of its group.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::channel;
use std::thread;

use hetr_runtime::internal::errors;
use hetr_runtime::{Error, Result};
use hetr_train::data::Arrays;

use super::protocol::{Feedback, Task, Upload};
use super::remote::{Command, Remote, Upstream};
use super::round_tracker::RoundTracker;
use super::{Aggregator, Network};

/// The part of a round's deadline that a relay gives its group. The rest is for its own upload.
const GROUP_SHARE: f64 = 0.8;

/// Runs a middle tier until training is over. To the server of `upstream` it is one process with
/// these `clients`, and to the processes that have them it is the server of `group`.
///
/// It passes each task on, merges what comes back within four fifths of the deadline, and uploads
/// one update.
///
/// ```
/// use std::thread;
///
/// use hetr::federated::{Clients, FedAvg, Network, Server, Trainer, relay};
///
/// let connect = |at: &str, rank| Network::builder(at, 2, rank, "at least 16 characters").connect();
/// let (top, group) = (connect("127.0.0.1:0", 0)?, connect("127.0.0.1:0", 0)?);
/// let upstream = connect(&top.address().to_string(), 1)?;
/// let member = connect(&group.address().to_string(), 1)?;
///
/// // Each of the three would be a process of its own.
/// let model = |w: f32| hetr::data::Arrays::new().with("w", &[w]);
/// let trainer = Trainer::new(move |client, _, _| Ok((model(client as f32), 1)));
/// let clients = thread::spawn(move || Clients::new(0..3, [trainer]).join(&member));
/// let middle = thread::spawn(move || relay(&upstream, &group, 0..3, FedAvg::new()));
/// assert_eq!(Server::new(model(0.), 3).serve(&top)?, model(1.));
/// middle.join().unwrap().and(clients.join().unwrap())?;
/// # Ok::<(), hetr::Error>(())
/// ```
pub fn relay(
    upstream: &Network,
    group: &Network,
    clients: Range<usize>,
    mut aggregator: impl Aggregator,
) -> Result<()> {
    let mut remote = Remote::new(group, clients.clone())?;
    let (mut tracker, mut feedback) = (RoundTracker::new(&mut remote), Feedback::new());
    if tracker.wait_for_clients(clients.len(), group.timeout())? == 0 {
        return Err(errors::federation_too_few(0, 1).into());
    }
    let server = Upstream::join(upstream, clients.clone())?;
    let mut pass_on = |mut task: Task, model: Arc<Arrays>| {
        if tracker.wait_for_clients(1, group.timeout())? == 0 {
            return Err(errors::federation_too_few(0, 1).into());
        }
        let (round, encoding, idle) =
            (task.round, task.encoding.clone(), tracker.idle(clients.end));
        let mut missing = task.clients.clone();
        task.clients.retain(|&client| idle[client]);
        task.deadline = task.deadline.mul_f64(GROUP_SHARE);
        aggregator.begin(&model)?;
        tracker.assign(task, &model)?;
        let report = tracker.collect((round, &model), &mut aggregator, None)?.unwrap_or_default();
        let merged = if report.accepted.is_empty() { None } else { aggregator.finish()? };
        let accepted = if merged.is_some() { report.accepted } else { Vec::new() };
        missing.retain(|client| accepted.binary_search(client).is_err());
        let content =
            merged.map(|merged| encoding.pack(&model, merged, !clients.start, &mut feedback));
        let upload = Upload { round, clients: accepted, missing, samples: report.samples };
        server.upload(&upload, content.unwrap_or_default())
    };
    // A server that starts again must be joined at once, and not only after the group's round.
    let ((sender, commands), is_over) = (channel(), AtomicBool::new(false));
    let listen = || {
        let mut goes_on = true;
        while goes_on && !is_over.load(SeqCst) {
            let command = server.next();
            goes_on = !matches!(command, Err(_) | Ok(Command::Exit));
            _ = sender.send(command);
        }
    };
    thread::scope(|scope| {
        let listener = thread::Builder::new().name("hetr relay".into()).spawn_scoped(scope, listen);
        listener.map_err(|error| Error::Setting(format!("no thread to listen: {error}")))?;
        let _ending = Ending(&is_over);
        loop {
            match commands.recv().expect("the sender lives on")? {
                Command::Train(task, model) => pass_on(task, model)?,
                Command::Exit => return Ok::<_, Error>(()),
                Command::Forget | Command::Wait => {}
            }
        }
    })?;
    remote.end_training()
}

/// Sets a flag when it is dropped, also by a panic.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}
