//! Jobs of workers and parameter servers, in which a process that dies starts again alone.
//!
//! There is no coordinator, since the servers know which workers are there.

use std::ffi::OsString;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use hetr_comm::clock::Instant;

use hetr_comm::channel::Secret;
use hetr_comm::net;

use super::heartbeats::{ANYWHERE, Event, LISTEN, Monitor, Phase};
use super::{Agent, GRACE, Launch, POLL, Signals};
use crate::LaunchError;
use crate::rank_mapping::without_user;
use crate::world::environment::{RANK, SIZE, start_timeout, variable};

/// The variable that lists a worker's servers.
pub const SERVERS: &str = "HETR_KVSTORE_SERVERS";
/// The seconds for which a dead worker or server is waited for.
pub const REJOIN: &str = "HETR_REJOIN_TIMEOUT";
/// A server's snapshot.
pub const SNAPSHOT: &str = "HETR_KVSTORE_SNAPSHOT";
/// The milliseconds between a server's snapshots.
pub const SNAPSHOT_EVERY: &str = "HETR_KVSTORE_SNAPSHOT_MS";
/// How long servers get for their last snapshots. One that is killed sooner leaves its log.
const LAST_SNAPSHOT: Duration = Duration::from_secs(5);
/// How long after its workers' failures a server's death, their cause, may be reported.
const LATE_DEATH: Duration = Duration::from_secs(1);

/// The parameter servers of a [`Launch`].
#[derive(Debug)]
pub struct Servers {
    /// How many.
    pub count: usize,
    /// The program that each runs, and its arguments.
    pub command: Vec<OsString>,
    /// The folder of their snapshots, and the time between two.
    pub snapshots: Option<(PathBuf, Duration)>,
}

impl Servers {
    /// The snapshot of the server of this `number`, and the time between two.
    pub fn snapshot(&self, number: usize) -> Option<(PathBuf, Duration)> {
        let (folder, every) = self.snapshots.as_ref()?;
        Some((folder.join(format!("server-{number}.safetensors")), *every))
    }
}

struct Process<'a> {
    name: String,
    host: &'a str,
    command: &'a [OsString],
    variables: Vec<(&'static str, String)>,
    /// Until it has ended.
    agent: Option<Agent>,
    restarts: u32,
    /// Where a server listens, as it will again after a restart.
    address: Option<String>,
}

impl Process<'_> {
    /// What it calls itself in its heartbeats.
    fn id(&self) -> String {
        format!("{}, start {}", self.name, self.restarts)
    }
}

/// The servers and then the workers.
struct Job<'a> {
    processes: Vec<Process<'a>>,
    servers: usize,
    monitor: Monitor,
    signals: &'a mut Signals,
}

impl Job<'_> {
    fn start(&mut self, at: usize) -> Result<(), LaunchError> {
        let process = &mut self.processes[at];
        let mut variables = process.variables.clone();
        variables.push(("HETR_RESTARTS", process.restarts.to_string()));
        variables.push(self.monitor.variable(&process.id()));
        if at < self.servers {
            variables.push((LISTEN, process.address.clone().unwrap_or(ANYWHERE.into())));
        }
        let agent = Agent::spawn(process.host, process.command, &variables);
        process.agent = Some(agent.map_err(LaunchError::start)?);
        Ok(())
    }

    /// Waits a moment, and returns the processes that have just failed, with how. A silent one is
    /// killed.
    fn poll(&mut self) -> Vec<(usize, String)> {
        thread::sleep(POLL);
        let (servers, workers) = self.processes.split_at(self.servers);
        let [servers, workers] = [servers, workers]
            .map(|some| Vec::from_iter(some.iter().filter_map(|process| process.agent.as_ref())));
        self.signals.relay(&workers, &servers);

        let (events, mut failures) = (self.monitor.events(), Vec::new());
        for (at, process) in self.processes.iter_mut().enumerate() {
            let Some(agent) = &mut process.agent else { continue };
            let mut outcome = agent.outcome();
            for (id, event) in &events {
                match event {
                    _ if *id != process.id() => {}
                    Event::Listens(address) => process.address = Some(address.to_string()),
                    Event::Silent(cause) => _ = outcome.get_or_insert(Err(cause.clone())),
                }
            }
            if let Some(outcome) = outcome {
                process.agent = None;
                let Process { name, host, .. } = process;
                failures.extend(
                    outcome.err().map(|how| (at, format!("{name} on {host} failed: {how}"))),
                );
            }
        }
        failures
    }

    /// Where each server listens, unless a signal comes first.
    fn wait_for_servers(&mut self) -> Result<Option<Vec<String>>, LaunchError> {
        let (since, timeout) = (Instant::now(), start_timeout()?);
        loop {
            let failure = self.poll().into_iter().next();
            let late = self.processes.iter().find(|server| server.address.is_none());
            match (failure, late) {
                _ if self.signals.first().is_some() => return Ok(None),
                (Some((_, failure)), _) => return Err(LaunchError::Start(failure)),
                (None, None) => {
                    return Ok(self
                        .processes
                        .iter()
                        .map(|server| server.address.clone())
                        .collect());
                }
                (None, Some(Process { name, host, agent, .. })) => {
                    if agent.is_none() || since.elapsed() > timeout {
                        return Err(LaunchError::Start(format!(
                            "{name} on {host} has not begun to serve; a program of your own must \
                             run `Server::from_environment`"
                        )));
                    }
                }
            }
        }
    }

    /// Waits until the workers have ended, or should have.
    fn supervise(&mut self, restarts: u32, remark: impl Fn(String)) -> Result<(), LaunchError> {
        let (mut used, mut failures, mut failed) = (0, Vec::new(), None::<Instant>);
        while (are_running(&self.processes[self.servers..])
            || failed.is_some_and(|since| since.elapsed() < LATE_DEATH))
            && !self.signals.has_second()
        {
            let ended = self.poll();
            if self.signals.first().is_some() {
                self.monitor.announce(Phase::Ending);
                continue;
            }
            for (at, failure) in ended {
                if used == restarts || failed.is_some() {
                    // Workers that end later only follow the first failure.
                    failures.extend((failed.is_none() || at < self.servers).then_some(failure));
                    continue;
                }
                used += 1;
                self.processes[at].restarts += 1;
                remark(format!("{failure}\nstarting it again ({used} of {restarts})"));
                self.start(at)?;
            }
            // Of those that end together, it is not known which was the cause.
            failed = failed.or((!failures.is_empty()).then(Instant::now));
            if let Some(since) = failed {
                self.monitor.announce(Phase::Ending);
                if since.elapsed() > GRACE {
                    break;
                }
            }
        }
        failed.map_or(Ok(()), |_| Err(LaunchError::Ranks(failures.join("; "))))
    }

    /// Kills the workers that are left, and lets the servers write their last snapshots.
    fn shut_down(&mut self) {
        self.processes.truncate(self.servers);
        self.monitor.announce(Phase::Over);
        let since = Instant::now();
        while are_running(&self.processes)
            && !self.signals.has_second()
            && since.elapsed() < LAST_SNAPSHOT
        {
            self.poll();
        }
    }
}

fn are_running(processes: &[Process<'_>]) -> bool {
    processes.iter().any(|process| process.agent.is_some())
}

impl Launch {
    /// Runs `servers`, and the ranks as their workers, until those have ended. In all, `restarts`
    /// processes may fail and start again, which is told to `remark`. How they end after a signal is
    /// no failure.
    pub fn run_with(
        &self,
        servers: &Servers,
        restarts: u32,
        signals: &mut Signals,
        remark: impl Fn(String),
    ) -> Result<(), LaunchError> {
        let secret = Secret::random();
        // Servers share hosts with workers, but as few as can be with each other.
        let all =
            self.hosts.hosts().chain(["localhost"].into_iter().filter(|_| self.hosts.slots() == 0));
        let all = Vec::from_iter(all);
        let mut common = self.variables(&secret);
        if restarts > 0 && variable(REJOIN).is_none() {
            common.push((REJOIN, start_timeout()?.as_secs_f64().to_string()));
        }
        let process = |name, host, command, own: Vec<_>| {
            let variables = [own, common.clone()].concat();
            Process { name, host, command, variables, agent: None, restarts: 0, address: None }
        };
        let monitor =
            net::bind_towards(all.iter().copied().map(without_user), self.interface.as_deref())
                .and_then(|socket| Monitor::open(socket, &secret))
                .map_err(LaunchError::start)?;
        let mut job = Job { processes: Vec::new(), servers: servers.count, monitor, signals };

        for (number, host) in (0..servers.count).zip(all.iter().rev().cycle()) {
            let mut own = Vec::new();
            if let Some((path, every)) = servers.snapshot(number) {
                let path = path
                    .to_str()
                    .ok_or_else(|| LaunchError::start("the snapshots' folder is not UTF-8"))?;
                own.extend([
                    (SNAPSHOT, path.into()),
                    (SNAPSHOT_EVERY, every.as_millis().to_string()),
                ]);
            }
            job.processes.push(process(
                format!("server {number}"),
                *host,
                &servers.command[..],
                own,
            ));
            job.start(number)?;
        }
        let Some(addresses) = job.wait_for_servers()? else { return Ok(()) };
        for (rank, host) in self.hosts.deal(self.size).into_iter().enumerate() {
            let own = vec![
                (RANK, rank.to_string()),
                (SIZE, self.size.to_string()),
                (SERVERS, addresses.join(",")),
            ];
            job.processes.push(process(format!("rank {rank}"), host, &self.command, own));
            job.start(servers.count + rank)?;
        }
        let outcome = job.supervise(restarts, remark);
        if servers.snapshots.is_some() {
            job.shut_down();
        }
        outcome
    }
}
