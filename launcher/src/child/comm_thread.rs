//! A thread that carries out a child's transfers, in order, while the child runs kernels.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use hetr_comm::{Communicator, Memory, Transport, lock};

use super::action::Action;
use super::{Fault, guarded};

/// An arena in which kernels are running.
#[derive(Clone, Copy)]
struct Arena(*mut [u8]);

// SAFETY: it is only an address.
unsafe impl Send for Arena {}

impl Memory for Arena {
    fn lend(&mut self, read: Range<usize>, write: Range<usize>) -> (&[u8], &mut [u8]) {
        assert!(read.start.max(write.start) >= read.end.min(write.end), "messages lie apart");
        assert!(
            [&read, &write]
                .iter()
                .all(|range| range.start <= range.end && range.end <= self.0.len())
        );
        // SAFETY: both lie in the arena and apart, and `CommThread::start` was promised the rest.
        unsafe {
            let at = |range: &Range<usize>| self.0.cast::<u8>().add(range.start);
            (
                std::slice::from_raw_parts(at(&read), read.len()),
                std::slice::from_raw_parts_mut(at(&write), write.len()),
            )
        }
    }
}

/// The present call.
#[derive(Default)]
struct State {
    work: Option<(Arc<[Action]>, Arena)>,
    /// How many of the actions may be carried out, and how many have been.
    started: usize,
    finished: usize,
    /// Whether a thread is at the next one.
    is_busy: bool,
    fault: Option<Fault>,
    /// When each transfer ran, if that is asked for.
    times: Option<Vec<Range<Instant>>>,
    is_closed: bool,
}

struct Shared<T> {
    communicator: Mutex<Communicator<T>>,
    state: Mutex<State>,
    changed: Condvar,
}

impl<T: Transport> Shared<T> {
    /// Carries out the next action if there is one and no one else is at it, and otherwise sleeps.
    fn step<'a>(&'a self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let is_due = state.finished < state.started && !state.is_busy && state.fault.is_none();
        let Some((actions, mut arena)) = state.work.clone().filter(|_| is_due) else {
            return self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
        };
        let action = &actions[state.finished];
        if action.is_transfer() {
            state.is_busy = true;
            drop(state);
            let since = Instant::now();
            let outcome =
                guarded(|| Ok(action.transfer(&mut lock(&self.communicator), &mut arena)?));
            state = lock(&self.state);
            state.is_busy = false;
            state.fault =
                outcome.err().map(|fault| Fault { op: Some(action.label.clone()), ..fault });
            state.times.iter_mut().for_each(|times| times.push(since..Instant::now()));
        }
        state.finished += 1;
        state
    }
}

/// A child's end of the job. Dropping it waits for a transfer that is under way.
pub struct CommThread<T> {
    shared: Arc<Shared<T>>,
    /// Started for the first transfer that overlaps.
    thread: Option<JoinHandle<()>>,
}

impl<T: Transport + Send + 'static> CommThread<T> {
    pub fn new(communicator: Communicator<T>) -> Self {
        let (communicator, state, changed) =
            (communicator.into(), Mutex::default(), Condvar::new());
        Self { shared: Arc::new(Shared { communicator, state, changed }), thread: None }
    }

    /// For the child's own use, while no transfer is under way.
    pub fn communicator(&self) -> MutexGuard<'_, Communicator<T>> {
        lock(&self.shared.communicator)
    }

    /// Begins a call whose transfers overlap.
    pub fn begin(&mut self, is_timed: bool) -> Result<(), Fault> {
        *lock(&self.shared.state) = State { times: is_timed.then(Vec::new), ..State::default() };
        if self.thread.is_none() {
            let shared = self.shared.clone();
            let serve = move || {
                hetr_comm::never_poll();
                let mut state = lock(&shared.state);
                while !state.is_closed {
                    state = shared.step(state);
                    shared.changed.notify_all();
                }
            };
            let thread = thread::Builder::new().name("hetr comm".into()).spawn(serve);
            self.thread = Some(thread.map_err(Fault::own)?);
        }
        Ok(())
    }

    /// Starts the transfer `actions[at]`. One that is urgent is left for the child to carry out as
    /// it waits, which saves waking a thread.
    ///
    /// # Safety
    ///
    /// Until it has been waited for or this is dropped, `arena` must stay allocated, and
    /// nothing may write what the transfer reads or use what it writes.
    pub unsafe fn start(&self, actions: &Arc<[Action]>, at: usize, arena: *mut [u8]) {
        let mut state = lock(&self.shared.state);
        state.work.get_or_insert_with(|| (actions.clone(), Arena(arena)));
        state.started = at + 1;
        drop(state);
        if !actions[at].is_urgent {
            self.shared.changed.notify_all();
        }
    }

    /// Waits for the transfers among the first `count` actions.
    pub fn wait(&self, count: usize) -> Result<(), Fault> {
        let mut state = lock(&self.shared.state);
        while state.finished < count && state.fault.is_none() {
            state = self.shared.step(state);
        }
        if state.finished < state.started {
            self.shared.changed.notify_all();
        }
        state.fault.clone().map_or(Ok(()), Err)
    }

    /// When each transfer of the call ran.
    pub fn times(&self) -> Vec<Range<Instant>> {
        lock(&self.shared.state).times.take().unwrap_or_default()
    }
}

impl<T> Drop for CommThread<T> {
    fn drop(&mut self) {
        lock(&self.shared.state).is_closed = true;
        self.shared.changed.notify_all();
        self.thread.take().map(JoinHandle::join);
    }
}
