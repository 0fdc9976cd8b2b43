//! Running `mpirun`, be it Open MPI's or MPICH's.

use std::env;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::Duration;

use hetr_comm::channel::Secret;
use hetr_comm::channel::sealed::Recipient;
use hetr_comm::clock::{Instant, wait_until};
use hetr_comm::net::is_this_host;
#[cfg(unix)]
use rustix::process::{Pid, Signal, kill_process};

use tempfile::NamedTempFile;

use super::Cluster;
use super::command_line::Request;
use super::server::SEALED;
use crate::LaunchError;
use crate::rank_mapping::without_user;
use crate::world::environment::{PAIRS, SECRETS};

/// How long `mpirun` gets to end by itself.
const GRACE: Duration = Duration::from_secs(1);
/// How many lines of what `mpirun` and the servers print go into an error.
const MAX_LINES: usize = 12;

/// The `hetr` command: as given or as `HETR_SERVER` says. A bare name is looked for near this
/// program and on `PATH`.
fn find_server(given: Option<PathBuf>) -> Result<PathBuf, LaunchError> {
    let given = given.or_else(|| env::var_os("HETR_SERVER").map(PathBuf::from));
    let name = given.unwrap_or(format!("hetr{}", env::consts::EXE_SUFFIX).into());
    let (candidates, tried) = if name.components().count() > 1 {
        (vec![name.clone()], name.display().to_string())
    } else {
        // Cargo puts examples, tests and benchmarks one folder below the binaries.
        let program = crate::launch::command().unwrap_or_default();
        let mut folders: Vec<_> = program.ancestors().skip(1).take(2).map(Path::to_owned).collect();
        let near: String = folders.iter().map(|folder| format!("{}, ", folder.display())).collect();
        folders.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
        (
            folders.iter().map(|folder| folder.join(&name)).collect(),
            format!("{name:?} in {near}PATH"),
        )
    };
    let found = candidates
        .into_iter()
        .find(|path| path.is_file())
        .and_then(|path| std::path::absolute(path).ok());
    found.ok_or(LaunchError::NoServer { tried })
}

/// Whether a variable is a secret, or tells of this process's own rank, which its servers must not
/// take for theirs.
pub(super) fn is_withheld(name: &OsStr) -> bool {
    // How a task of `srun --mpi` reaches Slurm.
    let prefixes = ["PMI_FD", "PMI_JOBID", "PMIX_RANK", "PMIX_NAMESPACE", "PMIX_SERVER_"];
    PAIRS.iter().any(|&(rank, size)| name == rank || name == size)
        || SECRETS.iter().any(|&secret| name == secret)
        || prefixes.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// The `mpirun` process. Dropping it waits for it to end.
pub struct Mpirun {
    process: Child,
    /// The first lines that it and the servers print.
    complaints: Receiver<String>,
    _hostfile: Option<NamedTempFile>,
    #[cfg(unix)]
    _follower: super::suspend::Follower,
}

impl Mpirun {
    /// Starts a server on each of `hosts`, in which those of one name are neighbours. Returns
    /// the secret that they have, which may take `timeout`.
    pub fn spawn(
        cluster: &Cluster,
        hosts: &[&str],
        driver: SocketAddr,
        timeout: Duration,
    ) -> Result<(Self, Secret), LaunchError> {
        let program =
            cluster.mpirun.clone().or_else(|| env::var_os("HETR_MPIRUN").map(PathBuf::from));
        let program = program.unwrap_or("mpirun".into());
        let hosts: Vec<_> =
            hosts.chunk_by(|a, b| a == b).map(|same| (same[0], same.len())).collect();
        let is_local = hosts.iter().all(|(host, _)| is_this_host(without_user(host)));
        let server = find_server(cluster.server.clone())?;
        let recipient = (!is_local).then(Recipient::default);
        let (driver, key) = (driver.to_string(), recipient.as_ref().map(Recipient::public_key));
        let request = Request { cluster, hosts, is_local, server, driver, key };

        let absent = |error: io::Error| LaunchError::NoMpirun {
            program: program.clone(),
            cause: error.to_string(),
        };
        let version = Command::new(&program)
            .arg("--version")
            .stdin(Stdio::null())
            .output()
            .map_err(absent)?;
        let mut command = Command::new(&program);
        let mut hostfile = None;
        let version = String::from_utf8_lossy(&version.stdout);
        if version.contains("HYDRA") {
            request.for_mpich(&mut command);
        } else {
            let major =
                version.split_once(") ").and_then(|(_, rest)| rest.split('.').next()?.parse().ok());
            hostfile =
                request.for_open_mpi(&mut command, major >= Some(5)).map_err(LaunchError::start)?;
        }
        // These would have mpirun ask Slurm for hosts, which only helps where there is a Slurm.
        let has_srun = env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join("srun").is_file());
        for (name, _) in env::vars_os() {
            let is_slurms = name.as_encoded_bytes().starts_with(b"SLURM_");
            if is_slurms && (is_local || !has_srun) || is_withheld(&name) {
                command.env_remove(name);
            }
        }
        tracing::debug!(?program, arguments = ?command.get_args().collect::<Vec<_>>(), "starting servers");
        let secret = Secret::random();
        command.envs(is_local.then_some((Secret::VARIABLE, secret.expose())));
        // Ctrl-C is for the driver, which needs its servers to write a checkpoint. They end when it
        // has gone, and mpirun is then still there to remove their files.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut command, 0);
        let (printed, pipe) = io::pipe().map_err(LaunchError::start)?;
        command
            .stdin(Stdio::null())
            .stdout(pipe.try_clone().map_err(LaunchError::start)?)
            .stderr(pipe);
        let (process, (sender, complaints)) = (command.spawn().map_err(absent)?, channel());
        drop(command);
        let (post, sealed) = channel();
        let mut mpirun = Self {
            #[cfg(unix)]
            _follower: super::suspend::Follower::new(Pid::from_child(&process)),
            process,
            complaints,
            _hostfile: hostfile,
        };
        let collect = move || {
            let lines = BufReader::new(printed).split(b'\n').map_while(Result::ok);
            let lines = lines.map(|line| String::from_utf8_lossy(&line).trim().to_owned());
            let lines = lines.filter(|line| {
                line.split_once(SEALED).map(|(_, sealed)| post.send(sealed.to_owned())).is_none()
            });
            // The rest is read too, so that no one blocks on a full pipe.
            for (line, number) in lines.filter(|line| line.contains(char::is_alphanumeric)).zip(0..)
            {
                tracing::info!(target: "hetr::mpirun", "{line}");
                let _ = (number < MAX_LINES).then(|| sender.send(line));
            }
        };
        thread::Builder::new().spawn(collect).map_err(LaunchError::start)?;
        let Some(recipient) = recipient else { return Ok((mpirun, secret)) };
        match mpirun.await_secret(&sealed, recipient, timeout) {
            Ok(secret) => Ok((mpirun, secret)),
            Err(cause) => {
                let hosts = Vec::from_iter(request.hosts.iter().map(|(host, _)| host));
                Err(LaunchError::Start(mpirun.explain(format!("on {hosts:?}, {cause}"))))
            }
        }
    }

    fn await_secret(
        &mut self,
        sealed: &Receiver<String>,
        recipient: Recipient,
        timeout: Duration,
    ) -> Result<Secret, String> {
        let since = Instant::now();
        while since.elapsed() < timeout {
            if let Ok(sealed) = sealed.try_recv() {
                let secret = recipient.open(&sealed).and_then(|secret| Secret::new(&secret).ok());
                return secret.ok_or("mpirun has changed what the first server printed".into());
            }
            self.check_alive()?;
            thread::sleep(Duration::from_millis(2));
        }
        Err(format!("the servers did not connect to each other within {timeout:?}"))
    }

    pub fn check_alive(&mut self) -> Result<(), String> {
        let status = self.process.try_wait().map_err(|error| error.to_string())?;
        status.map_or(Ok(()), |status| Err(format!("mpirun ended with {status}")))
    }

    fn ends_within(&mut self, limit: Duration) -> bool {
        wait_until(limit, || self.check_alive().is_err())
    }

    /// Asked to end, mpirun ends its ranks and removes their shared memory. Killed, it does
    /// neither.
    fn end(&mut self) {
        if self.check_alive().is_ok() {
            #[cfg(unix)]
            let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
            self.ends_within(2 * GRACE);
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Returns `cause`, with what is printed until `mpirun` ends by itself or should have.
    pub fn explain(&mut self, cause: String) -> String {
        self.ends_within(GRACE);
        let mut lines: Vec<_> =
            std::iter::from_fn(|| self.complaints.recv_timeout(GRACE / 10).ok()).collect();
        lines.dedup();
        self.end();
        if lines.is_empty() {
            cause
        } else {
            format!("{cause}; mpirun printed:\n  {}", lines.join("\n  "))
        }
    }
}

impl Drop for Mpirun {
    fn drop(&mut self) {
        self.ends_within(GRACE);
        self.end();
    }
}

/// The rank and the host that Open MPI blames in what it has `printed`.
pub fn first_to_die(printed: &str) -> Option<(usize, &str)> {
    let word_after = |text| printed.split_once(text)?.1.split_whitespace().next();
    Some((word_after("noticed that process rank ")?.parse().ok()?, word_after(" on node ")?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_rank_that_open_mpi_blames_is_found() {
        let printed = "mpirun noticed that process rank 12 with PID 0 on node b exited on signal 9";
        assert_eq!(super::first_to_die(printed), Some((12, "b")));
        assert_eq!(super::first_to_die("BAD TERMINATION OF ONE OF YOUR APPLICATION"), None);
    }
}
