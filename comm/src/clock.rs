//! The clock of timeouts. It stands still while the process is stopped, so that a job which is
//! stopped and continued as a whole, as by Ctrl-Z and `fg`, takes none of its members for late.

use std::ops::Sub;
use std::sync::{LazyLock, Mutex};
use std::time::Duration;
use std::{thread, time};

use crate::lock;

/// How often a thread reads the clock.
const TICK: Duration = Duration::from_millis(200);
/// So a longer gap between two readings means that the process was stopped.
const LONGEST_GAP: Duration = Duration::from_millis(500);

/// The last reading, by the system's clock and by this one.
static LAST: LazyLock<Mutex<(time::Instant, Duration)>> = LazyLock::new(|| {
    let tick = || {
        loop {
            thread::sleep(TICK);
            Instant::now();
        }
    };
    // Without the thread, timeouts only last longer.
    let _ = thread::Builder::new().name("hetr clock".into()).spawn(tick);
    Mutex::new((time::Instant::now(), Duration::ZERO))
});

/// Like [`std::time::Instant`], by the time for which the process has been able to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    /// The present.
    pub fn now() -> Self {
        let mut last = lock(&LAST);
        let now = time::Instant::now();
        *last = (now, last.1 + (now - last.0).min(LONGEST_GAP));
        Self(last.1)
    }

    /// The time since then, or zero if it is yet to come.
    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }

    /// When `wait` will have passed. Ten years stand for any longer time.
    pub fn after(wait: Duration) -> Self {
        Self(Self::now().0 + wait.min(Duration::from_secs(10 * 365 * 24 * 3600)))
    }

    /// The time until then, or zero if it has passed.
    pub fn remaining(&self) -> Duration {
        *self - Self::now()
    }
}

/// Looks every millisecond whether `is_done`, for at most `timeout`. Returns whether it is.
pub fn wait_until(timeout: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::after(timeout);
    while !is_done() {
        if deadline.remaining().is_zero() {
            return false;
        }
        thread::sleep(Duration::from_millis(1));
    }
    true
}

/// Zero if the other is later.
impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}
