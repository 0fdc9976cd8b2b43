//! What the launcher does on Ctrl-C, SIGTERM and Ctrl-Z. The terminal signals only the launcher,
//! since each program has a process group of its own.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::flag;

use super::Agent;
use super::agent::Control;
use crate::LaunchError;
use crate::signal::Catcher;

/// The signals of a launcher.
#[derive(Debug)]
pub struct Signals {
    catcher: Catcher,
    must_suspend: Arc<AtomicBool>,
    first: Option<i32>,
    remark: fn(String),
}

impl Signals {
    /// Catches them for the rest of the process's life. `remark` tells the user what they do.
    pub fn catch(remark: fn(String)) -> Result<Self, LaunchError> {
        let (catcher, must_suspend) = (Catcher::for_supervisor(), Arc::new(AtomicBool::new(false)));
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGTSTP, must_suspend.clone())
            .map_err(LaunchError::start)?;
        Ok(Self { catcher, must_suspend, first: None, remark })
    }

    /// The signal that has asked the job to end.
    pub fn first(&self) -> Option<i32> {
        self.first
    }

    /// Whether the job must end at once.
    pub(super) fn has_second(&self) -> bool {
        self.first.is_some() && self.catcher.has_second()
    }

    /// Acts on those that have come. The first interrupt goes to the `ranks` alone.
    pub(super) fn relay(&mut self, ranks: &[&Agent], servers: &[&Agent]) {
        if let (Some(signal), None) = (self.catcher.received(), self.first) {
            self.first = Some(signal);
            ranks.iter().for_each(|rank| rank.send(Control::Interrupt(signal)));
            (self.remark)("stopping the job; a second signal kills it at once".into());
        }
        if self.must_suspend.swap(false, Ordering::SeqCst) {
            ranks.iter().chain(servers).for_each(|agent| agent.send(Control::Suspend));
            #[cfg(unix)]
            let _ = signal_hook::low_level::raise(signal_hook::consts::SIGSTOP);
            servers.iter().chain(ranks).for_each(|agent| agent.send(Control::Continue));
        }
    }
}
