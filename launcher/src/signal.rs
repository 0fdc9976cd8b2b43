//! Catching Ctrl-C and SIGTERM, so that training, a launcher or a server can end in good order.
//!
//! A handler of `signal-hook` cannot be taken back, so without a catcher it does what the signal did
//! before.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};

use hetr_comm::lock;
use hetr_io::AtomicFile;
pub use signal_hook::consts::SIGINT;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;
use signal_hook::{flag, low_level};

/// Tools such as `timeout` send one signal twice: to the process, and to its group.
const ECHO: Duration = Duration::from_millis(50);
/// Slurm signals all processes of a job, and `hetr launch` then passes its own signal on. A second
/// signal to the launcher kills the ranks, so they lose nothing by waiting.
const LAUNCHERS_ECHO: Duration = Duration::from_secs(2);

/// Whether the handlers themselves do what the signals did before.
static IS_IDLE: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(true.into()));
/// The signal that has come since catching began, or 0.
static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);
static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct State {
    /// Once the handlers are in place, the signals that ended the process before that.
    fatal: Option<Vec<i32>>,
    catchers: usize,
    /// When the watching thread saw the first signal.
    first: Option<Instant>,
    has_second: bool,
    /// Whether that thread has yet to see a signal that has already been dealt with.
    is_due: bool,
    is_command: bool,
    /// Whether the process decides by itself when to end.
    is_supervisor: bool,
}

/// While one exists, a first signal is only noted.
#[derive(Debug)]
pub struct Catcher(());

impl Catcher {
    /// A second signal ends the process. One that is ignored, as in a shell's background job, stays
    /// so.
    pub fn start() -> Self {
        let mut state = lock(&STATE);
        if state.catchers == 0 {
            RECEIVED.store(0, SeqCst);
            (state.first, state.has_second) = (None, false);
        }
        state.catchers += 1;
        state.install();
        Self(())
    }

    /// For a process that watches over others. For the rest of its life, no signal ends it or is
    /// ignored.
    pub fn for_supervisor() -> Self {
        lock(&STATE).is_supervisor = true;
        Self::start()
    }

    /// The latest signal, if one has come.
    pub fn received(&self) -> Option<i32> {
        Some(RECEIVED.load(SeqCst) as i32).filter(|&signal| signal != 0)
    }

    /// Whether another has followed the first.
    pub fn has_second(&self) -> bool {
        lock(&STATE).has_second
    }
}

impl Drop for Catcher {
    fn drop(&mut self) {
        let mut state = lock(&STATE);
        state.catchers -= 1;
        if state.catchers == 0 && !state.is_supervisor {
            IS_IDLE.store(!state.is_command, SeqCst);
            state.is_due = self.received().is_some() && state.first.is_none();
        }
    }
}

/// From now on, a signal that ends the process first removes the files that are half written.
pub fn clean_up_before_ending() {
    let mut state = lock(&STATE);
    state.is_command = true;
    state.install();
}

/// Whether the program has a handler of its own for `signal`.
pub fn is_handled(signal: i32) -> bool {
    lock(&STATE).fatal.as_ref().is_some_and(|fatal| !fatal.contains(&signal))
}

/// Such as `SIGINT`.
pub fn name(signal: i32) -> &'static str {
    low_level::signal_name(signal).unwrap_or("a signal")
}

/// What a shell reports for a process that `signal` has ended.
pub fn exit_status(signal: i32) -> u8 {
    128 + signal as u8
}

impl State {
    fn install(&mut self) {
        IS_IDLE.store(false, SeqCst);
        if self.fatal.is_some() {
            return;
        }
        let is_heeded = |&signal: &i32| self.is_supervisor || handler(signal) != libc::SIG_IGN;
        let heeded = Vec::from_iter([SIGINT, SIGTERM].into_iter().filter(is_heeded));
        let fatal = heeded.iter().copied().filter(|&signal| handler(signal) == libc::SIG_DFL);
        let fatal = self.fatal.insert(fatal.collect());
        let install = || {
            let mut signals = Signals::new([0; 0])?;
            let handle = signals.handle();
            let watch = move || signals.forever().for_each(|signal| lock(&STATE).answer(signal));
            std::thread::Builder::new().name("hetr-signals".into()).spawn(watch)?;
            for signal in heeded {
                if fatal.contains(&signal) {
                    flag::register_conditional_default(signal, IS_IDLE.clone())?;
                }
                flag::register_usize(signal, RECEIVED.clone(), signal as usize)?;
                handle.add_signal(signal)?;
            }
            io::Result::Ok(())
        };
        if let Err(error) = install() {
            hetr_comm::warn!(
                "Ctrl-C and SIGTERM cannot be caught, and will end this process without saving: {error}"
            );
        }
    }

    fn answer(&mut self, signal: i32) {
        let is_launched = std::env::var_os(crate::world::environment::RANK).is_some();
        let echo = if is_launched && !self.is_supervisor { LAUNCHERS_ECHO } else { ECHO };
        if std::mem::take(&mut self.is_due) || self.first.is_some_and(|at| at.elapsed() < echo) {
            return;
        }
        if self.is_supervisor {
            self.has_second = self.first.is_some();
            self.first.get_or_insert_with(Instant::now);
        } else if self.catchers > 0 && self.first.is_none() {
            self.first = Some(Instant::now());
            if io::stderr().is_terminal() {
                let _ = writeln!(
                    io::stderr(),
                    "\nfinishing what has begun; Ctrl-C again exits at once"
                );
            }
        } else if self.catchers > 0 {
            AtomicFile::abandon_all(|| low_level::exit(exit_status(signal).into()));
        } else if self.fatal.iter().flatten().any(|&fatal| fatal == signal) {
            AtomicFile::abandon_all(|| _ = low_level::emulate_default_handler(signal));
        }
    }
}

/// What `signal` does now. Neither `signal-hook` nor the standard library can ask.
#[allow(unsafe_code)]
fn handler(signal: i32) -> libc::sighandler_t {
    // SAFETY: all zeros are a valid `sigaction`, and without a new action the call only fills it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}
