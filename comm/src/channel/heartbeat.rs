//! The thread that sends the heartbeats of all channels of a process. It does nothing else and
//! never waits for a peer, so a process that is busy is not taken for dead.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use std::{process, thread};

use super::Error;
use super::sender::{Outgoing, Sender};
use crate::lock;

/// How many heartbeats fit into a peer's timeout, if they are no closer than [`TICK`].
const BEATS: u32 = 20;
const TICK: Duration = Duration::from_millis(25);

struct Heartbeat {
    channel: Weak<Outgoing>,
    interval: Duration,
    last: Instant,
}

/// The process whose thread is running, if any, and what it sends.
static HEARTBEATS: Mutex<(Option<u32>, Vec<Heartbeat>)> = Mutex::new((None, Vec::new()));

pub fn start(sender: &Sender, peer_timeout: Duration) -> Result<(), Error> {
    let (owner, all) = &mut *lock(&HEARTBEATS);
    // A forked copy has no thread, and must not write to its parent's channels.
    if *owner != Some(process::id()) {
        thread::Builder::new().name("hetr heartbeat".into()).spawn(run)?;
        (*owner, *all) = (Some(process::id()), Vec::new());
    }
    let (channel, interval) = (Arc::downgrade(&sender.0), peer_timeout / BEATS);
    all.push(Heartbeat { channel, interval, last: Instant::now() });
    Ok(())
}

fn run() {
    loop {
        thread::sleep(TICK);
        let ((owner, all), now) = (&mut *lock(&HEARTBEATS), Instant::now());
        all.retain(|heartbeat| heartbeat.channel.strong_count() > 0);
        if all.is_empty() {
            return *owner = None;
        }
        for heartbeat in all.iter_mut().filter(|next| now - next.last >= next.interval) {
            heartbeat.last = now;
            heartbeat.channel.upgrade().inspect(|channel| channel.beat());
        }
    }
}
