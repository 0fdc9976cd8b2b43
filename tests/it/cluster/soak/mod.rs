//! Kills, stops and cut links at random moments, among three hosts that are network namespaces.
//! No job may hang, leave a process behind, or lose what it has acknowledged. `scripts/soak` makes
//! more of them through `HETR_FAULTS`.

pub mod federation;
mod nodes;
mod serving;
pub mod store;
mod training;

use fastrand::Rng;

use super::hosts::{entering, is_among_hosts, on};
use super::*;

/// In seconds, as `HETR_HEARTBEAT_TIMEOUT`.
const HEARTBEAT_TIMEOUT: &str = "2";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Kill,
    Stop,
    Cut,
}

impl Fault {
    /// Strikes a process or its host, some milliseconds from now.
    fn strike(self, process: i32, host: &str, random: &mut Rng) {
        thread::sleep(Duration::from_micros(random.u64(..30_000)));
        match self {
            Self::Kill => assert!(signal(process, "KILL")),
            Self::Stop => assert!(signal(process, "STOP")),
            Self::Cut => on(host, "ip link set eth0 down"),
        }
    }

    /// Lets a process that is still stopped go on, or brings its host back.
    fn mend(self, process: i32, host: &str) {
        match self {
            Self::Kill => {}
            Self::Stop => _ = is_running(process) && signal(process, "CONT"),
            Self::Cut => reconnect(host),
        }
    }
}

fn reconnect(host: &str) {
    let up = ["link set eth0 up", "neighbour flush dev eth0 nud all"];
    let others = ["host0", "host1", "host2"].map(|other| (other, up[1]));
    for (host, command) in [(host, up[0])].into_iter().chain(others) {
        let line = format!("{} ip {command}", entering(host));
        assert!(Command::new("sh").args(["-c", &line]).status().unwrap().success());
    }
}

fn fault_count(usual: usize) -> usize {
    env::var("HETR_FAULTS").map_or(usual, |count| count.parse().unwrap())
}

/// Each kind in turn.
fn faults() -> impl Iterator<Item = (usize, Fault)> {
    [Fault::Kill, Fault::Stop, Fault::Cut].into_iter().cycle().enumerate().take(fault_count(3))
}

/// The numbers that follow `text`, wherever the log has it.
fn numbers_after(log: &str, text: &str) -> Vec<u64> {
    let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    log.split(text).skip(1).filter_map(number).collect()
}
