//! `hetr launch` and `hetr parameter-server`.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hetr_io::AtomicFile;
use hetr_launcher::MAX_DEVICES;
use hetr_launcher::launch::servers::Servers;
use hetr_launcher::launch::{self, SIGNALLED, Signals};
use hetr_runtime::internal::{at, interface, read_hostfile, trusts_network};
use serde_json::json;

use super::{Format, remark};
use crate::{LaunchError, Result};

/// The seconds between snapshots, unless a flag says otherwise.
const SNAPSHOT_EVERY: &str = "30";

#[derive(clap::Args)]
pub struct Launch {
    /// How many ranks to start [default: one for each slot of the hostfile]
    #[arg(short = 'n', long, value_name = "N", required_unless_present = "hostfile", value_parser = clap::value_parser!(u16).range(1..=MAX_DEVICES as i64))]
    ranks: Option<u16>,
    /// Start them on these hosts through ssh; hetr and the program must have the same paths there
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// The network interface between the hosts [default: the one that leads to them]
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Between hosts, authenticate but do not encrypt
    #[arg(long, value_name = "BOOL", num_args = ..=1, require_equals = true, default_missing_value = "true")]
    trusted_network: Option<bool>,
    /// When a rank fails, start all ranks again, up to this many times; with --servers, start just
    /// the rank or server that failed
    #[arg(long, value_name = "N", default_value_t = 0)]
    restarts: u32,
    /// Start this many parameter servers too, for the ranks' dist_sync or dist_async store
    #[arg(long, value_name = "M", value_parser = clap::value_parser!(u16).range(1..=MAX_DEVICES as i64))]
    servers: Option<u16>,
    /// Run PROGRAM as the servers too, which it finds out from `Server::from_environment`
    #[arg(long, requires = "servers")]
    own_servers: bool,
    /// The folder of the servers' snapshots, which they start from [default: with --restarts, a
    /// new one, which is removed if the job succeeds]
    #[arg(long, value_name = "DIR", requires = "servers")]
    snapshots: Option<PathBuf>,
    /// The time between snapshots; a log holds the pushes since the last
    #[arg(long, value_name = "SECONDS", requires = "servers", default_value = SNAPSHOT_EVERY, value_parser = seconds)]
    snapshot_every: Duration,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Launch {
    pub fn carry_out(self, format: Format) -> Result<()> {
        let hosts = self.hostfile.as_deref().map(read_hostfile).transpose()?.unwrap_or_default();
        let size = self.ranks.map_or(hosts.slots(), usize::from);
        hetr_launcher::Job::check_size(size)?;
        let (command, interface) = (self.command.clone(), interface(self.interface.clone())?);
        let trusts_network = trusts_network(self.trusted_network)?;
        let launch = launch::Launch { command, size, hosts, interface, trusts_network };
        let mut signals = Signals::catch(remark)?;
        match self.servers {
            Some(count) => self.run_with_servers(&launch, count.into(), &mut signals)?,
            None => self.run_ranks(&launch, &mut signals)?,
        }
        if let Some(signal) = signals.first() {
            std::process::exit(SIGNALLED + signal);
        }
        format.json(json!({ "ranks": size, "servers": self.servers.unwrap_or(0) }))
    }

    fn run_ranks(&self, launch: &launch::Launch, signals: &mut Signals) -> Result<()> {
        let mut attempt = 0;
        while let Err(failure) = launch.run(attempt, signals)? {
            if attempt == self.restarts {
                return Err(LaunchError::Ranks(failure.to_string()).into());
            }
            attempt += 1;
            remark(format!("{failure}\nstarting all ranks again ({attempt} of {})", self.restarts));
        }
        Ok(())
    }

    fn run_with_servers(
        &self,
        launch: &launch::Launch,
        count: usize,
        signals: &mut Signals,
    ) -> Result<()> {
        let command = match self.own_servers {
            true => launch.command.clone(),
            false => vec![
                at(Path::new("hetr"), |_| hetr_launcher::launch::command())?.into(),
                "parameter-server".into(),
            ],
        };
        // Here, because other hosts are likelier to share this folder than the system's.
        let create = |here: &Path| {
            let folder = tempfile::Builder::new().prefix("hetr-snapshots-").tempdir_in(here)?;
            Ok(PathBuf::from(folder.keep().file_name().unwrap_or_default()))
        };
        let is_needed = self.restarts > 0 && self.snapshots.is_none();
        let own = is_needed.then(|| at(Path::new("."), create)).transpose()?;
        let folder = self.snapshots.clone().or(own.clone());
        let snapshots = folder.clone().map(|folder| (folder, self.snapshot_every));
        let servers = Servers { count, command, snapshots };
        let outcome = launch.run_with(&servers, self.restarts, signals, remark);

        // What cannot be removed is in no one's way.
        for (path, _) in (0..count).filter_map(|number| servers.snapshot(number)) {
            _ = AtomicFile::sweep(&path);
        }
        let is_done = outcome.is_ok() && signals.first().is_none();
        // Other hosts may have snapshots that this one does not see.
        let is_local = launch.hosts.slots() == 0;
        match own {
            Some(own) if is_done => _ = fs::remove_dir_all(own),
            Some(own) if is_local => _ = fs::remove_dir(own),
            _ => {}
        }
        if let Some(folder) = folder.filter(|folder| !is_done && (!is_local || folder.exists())) {
            remark(format!(
                "the servers' snapshots are kept; to resume, run the same command with \
                 `--snapshots {}`",
                shlex::try_quote(&folder.to_string_lossy()).unwrap_or_default()
            ));
        }
        Ok(outcome?)
    }
}

#[derive(clap::Args)]
pub struct ParameterServer {
    /// Where to listen. The address is printed, so port 0 may choose a free one
    #[arg(long, value_name = "HOST:PORT")]
    listen: Option<String>,
    /// Do not encrypt for workers that say so too
    #[arg(long, requires = "listen")]
    #[arg(value_name = "BOOL", num_args = ..=1, require_equals = true, default_missing_value = "true")]
    trusted_network: Option<bool>,
    /// Start from this file if it exists, and keep it up to date
    #[arg(long, value_name = "FILE", requires = "listen")]
    snapshot: Option<PathBuf>,
    /// The time between snapshots; a log holds the pushes since the last
    #[arg(long, value_name = "SECONDS", requires = "snapshot", default_value = SNAPSHOT_EVERY, value_parser = seconds)]
    snapshot_every: Duration,
}

#[cfg(feature = "distributed")]
impl ParameterServer {
    pub fn carry_out(self, format: Format) -> Result<()> {
        use crate::kvstore::Server;

        let Some(address) = self.listen else {
            let unplaced =
                || crate::Error::Setting("say where to listen, as in --listen node1:7000".into());
            return Server::from_environment()?.ok_or_else(unplaced)?.run();
        };
        let is_trusted = trusts_network(self.trusted_network)?;
        let server = Server::bind(&address)?.trusted_network(is_trusted);
        let server = hetr_distributed::internal::owning_process(server);
        remark(format!("listening at {}", server.address()));
        format.json(json!({ "listen": server.address() }))?;
        self.snapshot
            .into_iter()
            .fold(server, |server, path| server.snapshot(path, self.snapshot_every))
            .run()
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    Duration::try_from_secs_f64(super::not_negative(text)?.min(1e9)).or(Err("it is too long"))
}
