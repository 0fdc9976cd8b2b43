//! Waiting for another thread without going to sleep.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Polls before the core is offered to others.
const SPINS: usize = 100;
/// Peers that are in step arrive within this time, and waking a thread costs more than waiting.
const MAX_POLLING: Duration = Duration::from_micros(300);

thread_local! {
    static MAY_POLL: Cell<bool> = const { Cell::new(true) };
}

/// Makes this thread sleep at once in every wait, because kernels need its core.
pub fn never_poll() {
    MAY_POLL.set(false);
    hetr_system::ask_for_short_slices();
}

/// What `ready` finds, if it does so soon. Otherwise the caller should sleep.
pub fn poll<R>(mut ready: impl FnMut() -> Option<R>) -> Option<R> {
    if !MAY_POLL.get() {
        return ready();
    }
    let spun = (0..SPINS).find_map(|_| {
        ready().or_else(|| {
            hint::spin_loop();
            None
        })
    });
    spun.or_else(|| {
        let since = Instant::now();
        let yields = std::iter::repeat_with(thread::yield_now);
        yields.take_while(|()| since.elapsed() < MAX_POLLING).find_map(|()| ready())
    })
}
