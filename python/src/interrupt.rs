//! Ctrl-C while a plan runs without the GIL.
//!
//! Python's handlers must not run inside a plan, since they may read weights. So the calling
//! thread only asks whether the signal has come, and hands it back once the devices have stopped.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hetr_launcher::Interrupt;
use pyo3::{Python, ffi};

use crate::error::Result;

/// Asking takes the GIL, for which another thread may make it wait.
const PERIOD: Duration = Duration::from_millis(100);

thread_local! {
    /// When to ask next, on a thread that is inside a call.
    static DUE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether Ctrl-C has come during one transformer's present call.
#[derive(Clone, Default)]
pub struct Watch(Arc<AtomicBool>);

impl Watch {
    pub fn interrupt(&self) -> Interrupt {
        let has_come = self.0.clone();
        Interrupt(Arc::new(move || {
            if DUE.get().is_some_and(|due| Instant::now() >= due) {
                DUE.set(Some(Instant::now() + PERIOD));
                // SAFETY: the thread is attached.
                let found = Python::try_attach(|_| unsafe { ffi::PyOS_InterruptOccurred() });
                has_come.fetch_or(found.is_some_and(|found| found != 0), Relaxed);
            }
            has_come.load(Relaxed)
        }))
    }

    /// Runs `call` without the GIL. `None` means that it was given up, and that Python's handler
    /// for the signal has raised nothing.
    pub fn run<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce() -> hetr::Result<T> + Send,
    ) -> Result<Option<T>> {
        DUE.set(Some(Instant::now() + PERIOD));
        let outcome = py.detach(call);
        DUE.set(None);
        if self.0.swap(false, Relaxed) {
            // SAFETY: it only sets a flag.
            unsafe { ffi::PyErr_SetInterrupt() };
        }
        match outcome {
            Err(hetr::Error::Interrupted { .. }) => Ok(py.check_signals().map(|()| None)?),
            outcome => Ok(Some(outcome?)),
        }
    }
}
