//! Passing Ctrl-Z on to `mpirun`, which the terminal does not signal since it has a process group
//! of its own.

use std::sync::{Mutex, Once};
use std::{io, thread};

use hetr_comm::lock;
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::SIGTSTP;
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;

static FOLLOWERS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// While it exists, its process is stopped and continued with this one.
pub struct Follower(Pid);

impl Follower {
    pub fn new(process: Pid) -> Self {
        static WATCH: Once = Once::new();
        WATCH.call_once(|| {
            _ = watch().inspect_err(|error| hetr_comm::warn!("Ctrl-Z will not stop MPI: {error}"));
        });
        lock(&FOLLOWERS).push(process);
        Self(process)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        lock(&FOLLOWERS).retain(|&process| process != self.0);
    }
}

fn watch() -> io::Result<()> {
    let mut signals = Signals::new([SIGTSTP])?;
    let suspend = |_| {
        let followers = lock(&FOLLOWERS);
        let send = |signal| followers.iter().for_each(|&id| _ = kill_process(id, signal));
        send(Signal::TSTP);
        _ = emulate_default_handler(SIGTSTP);
        send(Signal::CONT);
    };
    let watch = move || signals.forever().for_each(suspend);
    thread::Builder::new().name("hetr-suspend".into()).spawn(watch).map(drop)
}
