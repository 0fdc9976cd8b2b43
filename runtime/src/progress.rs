//! Progress on a terminal, for work that turns out to be long.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use hetr_io::screen::SCREEN;
use indicatif::{ProgressBar, ProgressStyle};

/// Shorter work shows nothing.
const DELAY: Duration = Duration::from_secs(1);
const TICK: Duration = Duration::from_millis(100);

/// A line on stderr, until it is dropped. It has the time so far, or a bar once it has a total.
pub struct Task {
    bar: ProgressBar,
    /// Dropping the sender ends the thread that draws.
    drawer: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Task {
    pub fn start(doing: &'static str) -> Self {
        let bar = ProgressBar::hidden().with_message(doing);
        bar.set_style(style("{spinner} {msg}, {elapsed}"));
        let spawn = || {
            let (bar, (sender, ended)) = (bar.clone(), mpsc::channel());
            let goes_on = move |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            let draw = move || {
                if goes_on(DELAY) {
                    SCREEN.add(bar.clone());
                    while goes_on(TICK) {
                        bar.tick();
                    }
                    bar.finish_and_clear();
                    SCREEN.remove(&bar);
                }
            };
            Some((sender, thread::Builder::new().name("hetr progress".into()).spawn(draw).ok()?))
        };
        let is_shown = !SCREEN.is_hidden() && crate::rank() == 0;
        Self { drawer: is_shown.then(spawn).flatten(), bar }
    }

    /// One that [advances](Self::advance) to `total`.
    pub fn of(doing: &'static str, total: usize) -> Self {
        let task = Self::start(doing);
        task.bar.set_length(total as u64);
        task.bar.set_style(style("{msg} {bar:20} {percent}% {eta} left"));
        task
    }

    pub fn advance(&self, amount: usize) {
        self.bar.inc(amount as u64);
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

/// The line is gone before anything else is printed.
impl Drop for Task {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.drawer.take() {
            drop(sender);
            _ = thread.join();
        }
    }
}
