//! An open adapter, whose failures are errors. Left to itself, wgpu panics.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use wgpu::{Adapter, Device, DeviceDescriptor, ErrorFilter, MemoryHints, Queue};

use super::adapters::{self, NEEDED, USEFUL};
use super::render::Target;
use crate::Error;

/// A wait that has lasted so long sleeps between its polls, for a small part of its time so far.
const SPIN: Duration = Duration::from_millis(20);
const SLEEPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];

/// Set once what it was asked for has happened.
pub type Signal = Arc<OnceLock<()>>;

/// Whether a wait should be given up.
pub type IsAborted<'a> = &'a mut dyn FnMut() -> bool;

pub struct Context {
    pub device: Device,
    pub queue: Queue,
    pub target: Target,
    /// All its memory, if that is known, and how much of it is in buffers.
    pub memory: Option<usize>,
    pub used: Arc<AtomicUsize>,
    /// Its threads want the core that a spinning wait would take.
    is_software: bool,
    /// Why it was lost, and the first other error. After either, nothing can be trusted.
    lost: Arc<OnceLock<String>>,
    failed: Arc<OnceLock<String>>,
}

/// What wgpu says, with its causes, on one line.
pub fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let text = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
    Vec::from_iter(text.split_whitespace().take(120)).join(" ")
}

impl Context {
    pub fn open(adapter: &Adapter) -> Result<Self, Error> {
        let descriptor = DeviceDescriptor {
            required_features: NEEDED | (adapter.features() & USEFUL),
            required_limits: adapter.limits(),
            memory_hints: MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) =
            pollster::block_on(adapter.request_device(&descriptor)).map_err(|error| {
                Error::Unavailable(format!("cannot open {}: {error}", adapter.get_info().name))
            })?;
        let [lost, failed]: [Arc<OnceLock<String>>; 2] = Default::default();
        let (own_lost, own_failed) = (lost.clone(), failed.clone());
        device.set_device_lost_callback(move |reason, why| {
            _ = own_lost.set(if why.is_empty() {
                format!("{reason:?}").to_lowercase()
            } else {
                why
            })
        });
        device.on_uncaptured_error(Arc::new(move |error| _ = own_failed.set(explain(&error))));
        let (target, memory) = (adapters::target(adapter), adapters::memory(adapter));
        let (used, is_software) = (Arc::default(), adapters::is_software(adapter));
        Ok(Self { device, queue, target, memory, used, is_software, lost, failed })
    }

    /// Lets wgpu see what the device has done, and fails if anything has gone wrong so far.
    pub fn poll(&self) -> Result<(), Error> {
        // `Device::poll` panics if the device is lost.
        let polled = self.device.as_core().map(|device| device.poll(wgpu::wgt::PollType::Poll));
        let lost =
            self.lost.get().cloned().or(polled.and_then(Result::err).map(|error| explain(&error)));
        lost.map(Error::Lost).or(self.failed.get().cloned().map(Error::Wgpu)).map_or(Ok(()), Err)
    }

    /// What `make` gives, unless wgpu refuses it. That leaves the device as it was.
    pub fn attempt<T>(&self, make: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let (scopes, made) = (filters.map(|filter| self.device.push_error_scope(filter)), make());
        let errors = Vec::from_iter(
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())),
        );
        errors.into_iter().next().map_or(Ok(made), Err)
    }

    /// That of the end of all that has been submitted.
    pub fn signal(&self) -> Signal {
        let signal = Signal::default();
        let own = signal.clone();
        self.queue.on_submitted_work_done(move || _ = own.set(()));
        signal
    }

    /// Until `is_done`. The driver's own wait could not be given up.
    pub fn wait(&self, is_done: impl Fn() -> bool, is_aborted: IsAborted) -> Result<(), Error> {
        let since = Instant::now();
        loop {
            self.poll()?;
            match since.elapsed() {
                _ if is_done() => return Ok(()),
                _ if is_aborted() => return Err(Error::Aborted),
                time if time < SPIN && !self.is_software => std::thread::yield_now(),
                time => std::thread::sleep((time / 100).clamp(SLEEPS[0], SLEEPS[1])),
            }
        }
    }

    /// Submits any writes, and waits for all work.
    pub fn drain(&self) -> Result<(), Error> {
        self.queue.submit([]);
        let signal = self.signal();
        self.wait(|| signal.get().is_some(), &mut || false)
    }

    pub fn no_room_for(&self, wanted: usize) -> Error {
        Error::OutOfGpuMemory { wanted, free: self.free(), total: self.total() }
    }

    fn total(&self) -> usize {
        self.memory.unwrap_or_else(|| hetr_system::memory::limit() as usize)
    }

    /// As far as this device's own buffers tell.
    pub fn free(&self) -> usize {
        self.total().saturating_sub(self.used.load(Ordering::Relaxed))
    }
}
