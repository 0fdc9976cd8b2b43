//! The worker threads of a device.
//!
//! A job borrows from its caller's stack. A worker touches it only between joining, which it can
//! do only while the job is open, and leaving; the caller closes the job and waits for all who
//! joined. It never waits for a worker that is asleep or has lost its core before joining.
#![allow(unsafe_code)]

use std::any::Any;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{hint, io};

use super::float_mode::FlushDenormals;

/// Polls before a waiting thread starts to offer its core to others.
const SPINS: usize = 200;
/// How long it then polls before it sleeps: longer than the gaps between the kernels of a call.
const SPIN_TIME: Duration = Duration::from_micros(200);

// The fields of `Shared::state`, from the low end: the workers inside the job, whether more may
// join, and the job's number.
const INSIDE: u64 = OPEN - 1;
const OPEN: u64 = 1 << 23;
const NEXT_JOB: u64 = OPEN << 1;

/// Called once by each thread that takes part, with its number. The caller's is zero.
type Work<'a> = dyn Fn(usize, Tasks) + Sync + 'a;

pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held during a job, since there is room for one.
    busy: Mutex<()>,
}

#[derive(Default)]
struct Shared {
    state: AtomicU64,
    job: AtomicPtr<()>,
    stop: AtomicBool,
    /// One for each thread.
    queues: Vec<Queue>,
}

struct Job<'a> {
    work: &'a Work<'a>,
    caller: Thread,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

/// A range of tasks, on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    end: AtomicUsize,
}

/// The tasks that one thread claims.
///
/// It starts on a range of its own, so that one kernel after another finds the same part of a
/// tensor in the same core's cache, and then helps with the ranges of the others.
pub struct Tasks<'a> {
    /// Tasks that need no claiming.
    private: Range<usize>,
    queues: &'a [Queue],
    /// The queues that may not be empty yet, modulo their number.
    turns: Range<usize>,
}

impl Iterator for Tasks<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while !self.turns.is_empty() {
            let queue = &self.queues[self.turns.start % self.queues.len()];
            let task = queue.next.fetch_add(1, Relaxed);
            if task < queue.end.load(Relaxed) {
                return Some(task);
            }
            self.turns.start += 1;
        }
        self.private.next()
    }
}

impl Pool {
    /// Starts `threads - 1` workers.
    pub fn new(threads: usize) -> io::Result<Self> {
        if threads as u64 > INSIDE {
            return Err(io::Error::other(format!("{threads} threads are too many")));
        }
        let queues = (0..threads).map(|_| Queue::default()).collect();
        let shared = Arc::new(Shared { queues, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), busy: Mutex::new(()) };
        for number in 1..threads {
            let shared = Arc::clone(&pool.shared);
            let builder = thread::Builder::new().name(format!("hetr-worker-{number}"));
            pool.workers.push(builder.spawn(move || shared.serve(number))?);
        }
        Ok(pool)
    }

    /// Hands each of `0..tasks` to one call of `work`, and returns when all calls have. A panic in
    /// any of them continues here.
    pub fn run(&self, tasks: usize, parallel: bool, work: &Work) {
        if !parallel || tasks <= 1 || self.workers.is_empty() {
            return work(0, Tasks { private: 0..tasks, queues: &[], turns: 0..0 });
        }
        let _busy = self.busy.lock().unwrap_or_else(PoisonError::into_inner);
        let shared = &*self.shared;
        let threads = shared.queues.len().min(tasks);
        let bound = |number: usize| number.min(threads) * tasks / threads;
        for (number, queue) in shared.queues.iter().enumerate() {
            queue.next.store(bound(number), Relaxed);
            queue.end.store(bound(number + 1), Relaxed);
        }
        let job = Job { work, caller: thread::current(), panic: Mutex::new(None) };
        shared.job.store((&raw const job).cast_mut().cast(), Relaxed);
        shared.state.fetch_add(NEXT_JOB | OPEN, Release);
        self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());

        shared.take_part(&job, 0);
        shared.state.fetch_and(!OPEN, Relaxed);
        wait_until(|| shared.state.load(Acquire) & INSIDE == 0);
        if let Some(payload) = job.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            worker.join().expect("a worker catches the panics of its jobs");
        }
    }
}

impl Shared {
    fn serve(&self, number: usize) {
        let _mode = FlushDenormals::enter();
        let mut last_job = 0;
        while !self.stop.load(Relaxed) {
            let is_new = |state: u64| state & OPEN != 0 && state / NEXT_JOB != last_job;
            wait_until(|| is_new(self.state.load(Relaxed)) || self.stop.load(Relaxed));
            let join = |state| is_new(state).then_some(state + 1);
            let Ok(state) = self.state.fetch_update(Acquire, Relaxed, join) else { continue };
            last_job = state / NEXT_JOB;

            // SAFETY: this worker joined the open job, so its caller waits until it has left.
            let job = unsafe { &*self.job.load(Relaxed).cast::<Job>() };
            self.take_part(job, number);
            let caller = job.caller.clone();
            if self.state.fetch_sub(1, AcqRel) & (OPEN | INSIDE) == 1 {
                caller.unpark();
            }
        }
    }

    fn take_part(&self, job: &Job, number: usize) {
        let turns = number..number + self.queues.len();
        let tasks = Tasks { private: 0..0, queues: &self.queues, turns };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| (job.work)(number, tasks))) {
            job.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
    }
}

/// Spins, then yields, then sleeps. Whoever makes `ready` true must unpark this thread.
fn wait_until(ready: impl Fn() -> bool) {
    for _ in 0..SPINS {
        if ready() {
            return;
        }
        hint::spin_loop();
    }
    let mut since = Instant::now();
    while !ready() {
        if since.elapsed() < SPIN_TIME {
            thread::yield_now();
        } else {
            thread::park();
            // Waking can take longer than the job that it was for, and more jobs are likely.
            since = Instant::now();
        }
    }
}
