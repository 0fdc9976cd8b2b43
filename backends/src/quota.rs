//! A limit on the memory that the CPU devices of this process hold together.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::Error;

static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static USED: AtomicUsize = AtomicUsize::new(0);

/// From now on, what would take more than `bytes` in all is refused.
pub fn set_limit(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// The bytes that are left under the limit.
pub fn left() -> usize {
    LIMIT.load(Relaxed).saturating_sub(USED.load(Relaxed))
}

/// Bytes that count towards the limit until this is dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

impl Reservation {
    /// Reserves `bytes`, which are about to take the place of `replaced` others.
    pub fn new(bytes: usize, replaced: usize) -> Result<Self, Error> {
        let limit = LIMIT.load(Relaxed);
        let fits = |all: &usize| bytes <= replaced || all.saturating_sub(replaced) <= limit;
        match USED.fetch_update(Relaxed, Relaxed, |used| used.checked_add(bytes).filter(fits)) {
            Ok(_) => Ok(Self(bytes)),
            Err(_) if limit == usize::MAX => Err(Error::OutOfMemory(bytes)),
            Err(used) => Err(Error::OverLimit { wanted: bytes - replaced, used, limit }),
        }
    }

    /// How many.
    pub fn bytes(&self) -> usize {
        self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        USED.fetch_sub(self.0, Relaxed);
    }
}
