//! Collectives that are matched by name, in whatever order the ranks ask for them.
//!
//! Work goes in *cycles*. In each, the ranks tell one another their new calls, and every rank puts
//! them into its copy of one `Table`. So all agree, with no coordinator, on what is
//! ready, what is mistaken and what goes first, and they then move one partition's worth of it.
//!
//! A caller that waits runs the cycles itself, which saves two thread switches and lets it lend its
//! memory. A thread runs them while calls are open and no one waits. A worker with no open call
//! stays out, since nothing can be ready without it.

mod call;
mod cycle;
mod moves;

mod table;

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

pub use call::{Call, Kind};
pub use cycle::Layout;
use cycle::{Core, Lent};
use hetr_graph::Array;
use table::State;

use crate::{Error, Link, lock};

/// The shortest and the longest pause after a cycle in which nothing happened.
const NAPS: (Duration, Duration) = (Duration::from_micros(50), Duration::from_millis(5));

/// Why a call has no result.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    /// All ranks have refused it alike, and can go on.
    Refused(String),
    /// The group is at its end.
    Ended(String),
}

/// The result of a call.
pub struct Done {
    /// It is empty if the call has lent its memory.
    pub array: Array,
    /// For a gather or an all-to-all, the rows that came from each worker.
    pub rows: Vec<usize>,
}

/// Ends all waits on all ranks of a group because of an error, and returns the first cause.
pub type Abort = Arc<dyn Fn(&Error) -> String + Send + Sync>;

/// A worker's end of a group. It is not `Sync`: a rank whose one caller waits can start nothing more,
/// which is how a deadlock is known for certain.
///
/// Dropping it finishes its open calls, and waits for each other worker's next call or drop.
pub struct Engine {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    abort: Abort,
    tickets: Cell<u64>,
}

struct Shared {
    core: Mutex<Core>,
    queues: Mutex<Queues>,
    wake: Condvar,
}

/// What the caller can reach while a cycle is under way.
#[derive(Default)]
struct Queues {
    submitted: Vec<(u64, Call, Option<Array>)>,
    /// The calls that have not finished, and whether anyone wants their results.
    open: HashMap<u64, bool>,
    finished: HashMap<u64, Result<Done, Fault>>,
    ended: Option<String>,
    /// Whether the caller runs the cycles, or is about to.
    is_driven: bool,
    pushed: u64,
}

/// Sums for the workers until they leave. `links` carry the calls and the tensors.
pub fn serve(links: [Link; 2], layout: Layout, abort: Abort) -> Result<(), String> {
    let mut core = Core::new(links, layout, abort)?;
    loop {
        match core.cycle(Vec::new(), State::Joined, &mut None) {
            Err(cause) => return if core.has_closed { Ok(()) } else { Err(cause) },
            Ok(_) => core.finished.clear(),
        }
    }
}

impl Engine {
    /// Meets the other ranks. `links` carry the calls and the tensors.
    pub fn start(links: [Link; 2], layout: Layout, abort: Abort) -> Result<Self, String> {
        let core = Mutex::new(Core::new(links, layout, abort.clone())?);
        let shared = Arc::new(Shared { core, queues: Mutex::default(), wake: Condvar::new() });
        let own = shared.clone();
        let thread = thread::Builder::new().name("hetr collective".into()).spawn(move || own.run());
        let thread = thread.map_err(|error| abort(&Error::Own(error.to_string())))?;
        Ok(Self { shared, thread: Some(thread), abort, tickets: Cell::new(0) })
    }

    /// Opens a call, and returns its ticket. It moves after [`wake`](Self::wake) or during a wait.
    pub fn submit(&self, call: Call, array: Array) -> u64 {
        self.open(call, Some(array))
    }

    /// Has the open calls move while the caller does other things.
    pub fn wake(&self) {
        self.shared.wake.notify_one();
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self, ticket: u64) -> bool {
        let queues = lock(&self.shared.queues);
        queues.ended.is_some() || !queues.open.contains_key(&ticket)
    }

    /// The result of a call, once.
    pub fn wait(&self, ticket: u64) -> Result<Done, Fault> {
        if !self.is_done(ticket) {
            self.driving(|core| self.finish(core, ticket, None));
        }
        self.result(ticket)
    }

    /// Lets a call finish with no one to take its result.
    pub fn forget(&self, ticket: u64) {
        let mut queues = lock(&self.shared.queues);
        queues.finished.remove(&ticket);
        queues.open.entry(ticket).and_modify(|is_wanted| *is_wanted = false);
    }

    /// A whole push-pull or broadcast in the caller's `memory`, which is aligned for its dtype.
    pub fn in_place(&self, call: Call, memory: &mut [u8]) -> Result<(), Fault> {
        let ticket = self.driving(|core| {
            let ticket = self.open(call, None);
            self.finish(core, ticket, Some((ticket, memory)));
            ticket
        });
        self.result(ticket).map(drop)
    }

    /// Lets the other workers go on without this one until all have joined. Returns the last to.
    pub fn join(&self) -> Result<usize, Fault> {
        self.driving(|core| {
            self.flush(core);
            loop {
                self.shared.cycle(core, State::Joined, &mut None).map_err(Fault::Ended)?;
                if let Some(last) = core.table.last_to_join.take() {
                    return Ok(last);
                }
            }
        })
    }

    /// The bytes that it has sent to other ranks to be summed.
    pub fn bytes_pushed(&self) -> u64 {
        lock(&self.shared.queues).pushed
    }

    fn open(&self, call: Call, array: Option<Array>) -> u64 {
        let (ticket, mut queues) = (self.tickets.get(), lock(&self.shared.queues));
        self.tickets.set(ticket + 1);
        if queues.ended.is_none() {
            queues.submitted.push((ticket, call, array));
            queues.open.insert(ticket, true);
        }
        ticket
    }

    fn result(&self, ticket: u64) -> Result<Done, Fault> {
        let mut queues = lock(&self.shared.queues);
        let ended = Fault::Ended(queues.ended.clone().unwrap_or_default());
        queues.finished.remove(&ticket).unwrap_or(Err(ended))
    }

    fn driving<R>(&self, work: impl FnOnce(&mut Core) -> R) -> R {
        lock(&self.shared.queues).is_driven = true;
        let result = work(&mut lock(&self.shared.core));
        let mut queues = lock(&self.shared.queues);
        queues.is_driven = false;
        if !queues.open.is_empty() {
            self.wake();
        }
        result
    }

    fn finish(&self, core: &mut Core, ticket: u64, mut lent: Lent<'_>) {
        while !self.is_done(ticket) {
            let _ = self.shared.cycle(core, State::Waiting(ticket), &mut lent);
        }
    }

    fn flush(&self, core: &mut Core) {
        let mut open = Vec::from_iter(lock(&self.shared.queues).open.keys().copied());
        open.sort_unstable();
        open.into_iter().for_each(|ticket| self.finish(core, ticket, None));
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if thread::panicking() {
            (self.abort)(&Error::Own("it panicked".into()));
        } else {
            self.driving(|core| {
                self.flush(core);
                let _ = self.shared.cycle(core, State::Leaving, &mut None);
            });
        }
        lock(&self.shared.queues).ended.get_or_insert_default();
        self.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    /// Returns whether anything happened.
    fn cycle(&self, core: &mut Core, state: State, lent: &mut Lent<'_>) -> Result<bool, String> {
        let submitted = {
            let mut queues = lock(&self.queues);
            queues.ended.clone().map_or(Ok(()), Err)?;
            std::mem::take(&mut queues.submitted)
        };
        let outcome = core.cycle(submitted, state, lent);
        let mut queues = lock(&self.queues);
        for (ticket, result) in core.finished.drain(..) {
            if queues.open.remove(&ticket) == Some(true) {
                queues.finished.insert(ticket, result);
            }
        }
        queues.pushed = core.pushed;
        outcome.inspect_err(|cause| queues.ended = Some(cause.clone()))
    }

    /// The engine's thread.
    fn run(&self) {
        let has_work = |queues: &Queues| !queues.is_driven && !queues.open.is_empty();
        let mut last_event = Instant::now();
        loop {
            let idle = self.wake.wait_while(lock(&self.queues), |queues| {
                queues.ended.is_none() && !has_work(queues)
            });
            if idle.unwrap_or_else(PoisonError::into_inner).ended.is_some() {
                return;
            }
            let mut core = lock(&self.core);
            // The caller may have finished everything meanwhile.
            let is_needed = has_work(&lock(&self.queues));
            if !is_needed || self.cycle(&mut core, State::Busy, &mut None) != Ok(false) {
                last_event = Instant::now();
                continue;
            }
            drop(core);
            let nap = (last_event.elapsed() / 16).clamp(NAPS.0, NAPS.1);
            drop(
                self.wake.wait_timeout_while(lock(&self.queues), nap, |queues| {
                    queues.submitted.is_empty()
                }),
            );
        }
    }
}
