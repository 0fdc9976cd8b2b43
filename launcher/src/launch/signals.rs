//! What the launcher does on Ctrl-C, SIGTERM and Ctrl-Z. The terminal signals only the launcher,
//! since each program has a process group of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use super::Agent;
use super::agent::Control;
use crate::LaunchError;

/// Signals this close together are one: `timeout` sends to the command and then to its group.
const ECHO: Duration = Duration::from_millis(50);

/// Catches SIGINT and SIGTERM for the rest of the process's life.
#[derive(Debug)]
pub struct Interrupts(Arc<AtomicUsize>);

impl Interrupts {
    /// From now on, neither ends the process.
    pub fn catch() -> Result<Self, LaunchError> {
        let latest = Arc::new(AtomicUsize::new(0));
        for signal in [SIGINT, SIGTERM] {
            flag::register_usize(signal, latest.clone(), signal as usize)
                .map_err(LaunchError::start)?;
        }
        Ok(Self(latest))
    }

    /// The signal that has come since the last call, if any.
    pub fn take(&self) -> Option<i32> {
        Some(self.0.swap(0, Ordering::SeqCst) as i32).filter(|&signal| signal != 0)
    }
}

/// The signals of a launcher.
#[derive(Debug)]
pub struct Signals {
    interrupts: Interrupts,
    must_suspend: Arc<AtomicBool>,
    first: Option<(i32, Instant)>,
    has_second: bool,
    remark: fn(String),
}

impl Signals {
    /// Catches them for the rest of the process's life. `remark` tells the user what they do.
    pub fn catch(remark: fn(String)) -> Result<Self, LaunchError> {
        let (interrupts, must_suspend) = (Interrupts::catch()?, Arc::new(AtomicBool::new(false)));
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGTSTP, must_suspend.clone())
            .map_err(LaunchError::start)?;
        Ok(Self { interrupts, must_suspend, first: None, has_second: false, remark })
    }

    /// The signal that has asked the job to end.
    pub fn first(&self) -> Option<i32> {
        self.first.map(|(signal, _)| signal)
    }

    /// Whether the job must end at once.
    pub(super) fn has_second(&self) -> bool {
        self.has_second
    }

    /// Acts on those that have come. The first interrupt goes to the `ranks` alone.
    pub(super) fn relay(&mut self, ranks: &[&Agent], servers: &[&Agent]) {
        match (self.interrupts.take(), self.first) {
            (Some(signal), None) => {
                self.first = Some((signal, Instant::now()));
                ranks.iter().for_each(|rank| rank.send(Control::Interrupt(signal)));
                (self.remark)("stopping the job; a second signal kills it at once".into());
            }
            (Some(_), Some((_, since))) => self.has_second |= since.elapsed() > ECHO,
            (None, _) => {}
        }
        if self.must_suspend.swap(false, Ordering::SeqCst) {
            ranks.iter().chain(servers).for_each(|agent| agent.send(Control::Suspend));
            #[cfg(unix)]
            let _ = signal_hook::low_level::raise(signal_hook::consts::SIGSTOP);
            servers.iter().chain(ranks).for_each(|agent| agent.send(Control::Continue));
        }
    }
}
