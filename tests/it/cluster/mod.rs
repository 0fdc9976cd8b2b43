//! Jobs of several processes. The test binary starts itself as the user's [`program`], and knows
//! each process by the id that it records.
#![cfg(target_os = "linux")]

mod capture;
mod collective;
mod hosts;
mod kvstore;
mod nodes;
mod program;
mod ranks;
mod servers;
mod signals;
mod slurm;
mod soak;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use hetr::data::Arrays;
use tempfile::TempDir;

use crate::common::is_close;

const HETR: &str = env!("CARGO_BIN_EXE_hetr");
/// What is promised for a failure to end a job.
const PROMPTLY: Duration = Duration::from_secs(10);
/// Only a hang takes this long.
const EVENTUALLY: Duration = Duration::from_secs(120);

/// Writes an executable shell script. Another process writes it, because a file that this one has
/// had open for writing may be inherited by another test's child, and is then too busy to run.
fn script(folder: &Path, name: &str, body: &str) -> PathBuf {
    let path = folder.join(name);
    let write = r#"printf '#!/bin/sh\n%s\n' "$1" > "$0"; chmod +x "$0""#;
    assert!(
        Command::new("sh").args(["-c", write]).arg(&path).arg(body).status().unwrap().success()
    );
    path
}

/// A `hetr` that records its id and its parent's, in a file named after its rank.
fn recording_server(folder: &Path) -> PathBuf {
    let rank = "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}";
    script(
        folder,
        "server",
        &format!(
            r#"for file in {rank} all; do echo $$ $PPID >> "${{0%/*}}/$file"; done; exec '{HETR}' "$@""#
        ),
    )
}

fn ids_in(path: PathBuf) -> Vec<i32> {
    let text = fs::read_to_string(path).unwrap_or_default();
    text.split_whitespace().map(|id| id.parse().unwrap()).collect()
}

fn is_running(id: i32) -> bool {
    fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

/// Whether the process was still there.
fn signal(id: i32, name: &str) -> bool {
    Command::new("sh")
        .args(["-c", &format!("kill -{name} {id}")])
        .output()
        .unwrap()
        .status
        .success()
}

fn within<T>(limit: Duration, mut found: impl FnMut() -> Option<T>) -> Option<T> {
    let since = Instant::now();
    let pauses = std::iter::repeat_with(|| thread::sleep(Duration::from_millis(5)));
    pauses.take_while(|()| since.elapsed() < limit).find_map(|()| found())
}

/// The `mpirun` that this build goes with, and whether it is MPICH's.
fn own_mpirun() -> (String, bool) {
    let program = env::var("HETR_MPIRUN").unwrap_or("mpirun".into());
    let version = Command::new(&program).arg("--version").output().unwrap().stdout;
    (program, String::from_utf8_lossy(&version).contains("HYDRA"))
}

fn is_open_mpi_5() -> bool {
    let version = Command::new(own_mpirun().0).arg("--version").output().unwrap().stdout;
    String::from_utf8_lossy(&version).contains("(Open MPI) 5.")
}

/// The start of a command line for `size` ranks on this host.
fn mpirun(size: usize) -> String {
    match own_mpirun() {
        (program, true) => {
            format!("{program} -launcher fork -localhost 127.0.0.1 -genv UCX_TLS self,sm -n {size}")
        }
        (program, false) if is_open_mpi_5() => format!(
            "{program} --allow-run-as-root --oversubscribe --prtemca plm_ssh_agent /bin/sh --mca pml ob1 \
             --mca btl sm,self -n {size}"
        ),
        (program, false) => format!(
            "{program} --allow-run-as-root --oversubscribe --mca plm isolated --mca pml ob1 --mca btl vader,self \
             --mca oob_tcp_if_include lo --mca odls_base_sigkill_timeout 0 -n {size}"
        ),
    }
}

fn launch(flags: &str) -> String {
    format!("hetr launch {flags} --")
}

fn command(line: &str) -> Command {
    let mut words = line.split_whitespace().map(|word| if word == "hetr" { HETR } else { word });
    let mut command = Command::new(words.next().unwrap_or("env"));
    command.args(words);
    command
}

/// Records the ids of this process and its parent, under `name` and among all of its job.
fn note_process(name: &str) {
    let ids = format!("{} {}\n", std::process::id(), std::os::unix::process::parent_id());
    let mut all = File::options().append(true).create(true).open("all").unwrap();
    std::io::Write::write_all(&mut all, ids.as_bytes()).unwrap();
    fs::write(name, ids).unwrap();
}

/// One run of the program. Its folder has a name that a shell would trip over.
struct Job {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
    process: Option<Child>,
    has_lost_a_host: bool,
}

impl Job {
    fn new() -> Self {
        let folder = tempfile::Builder::new().prefix("hetr $(false) 'test ").tempdir().unwrap();
        Self { folder, variables: Vec::new(), process: None, has_lost_a_host: false }
    }

    fn with(mut self, name: &'static str, value: &str) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Starts `starter`, which may be empty, on the program with these arguments.
    fn start(self, starter: &str, arguments: &str) -> Self {
        let mut command = command(starter);
        command.arg(env::current_exe().unwrap()).env(program::ARGUMENTS, arguments);
        command.args(["--exact", "cluster::program::main", "--ignored", "--nocapture"]);
        self.spawn(command)
    }

    /// Starts a command line in place of the program.
    fn run(self, line: &str) -> Self {
        self.spawn(command(line))
    }

    fn spawn(mut self, mut command: Command) -> Self {
        if !self.path("server").exists() {
            recording_server(self.folder.path());
        }
        command.env("HETR_SERVER", self.path("server"));
        let log = File::options().append(true).create(true).open(self.path("log")).unwrap();
        command.envs(self.variables.clone()).current_dir(&self.folder).stdin(Stdio::null());
        self.process = Some(command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap());
        self
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    /// Waits until the log has `text` this often.
    #[track_caller]
    fn await_text(&self, text: &str, count: usize) {
        let is_there = || self.log().matches(text).count() >= count;
        within(EVENTUALLY, || (is_there() || !is_running(self.starter())).then_some(()));
        assert!(is_there(), "no {text:?} in:\n{}", self.log());
    }

    /// The process of a rank or a server.
    fn id(&self, rank: usize) -> i32 {
        *ids_in(self.path(&rank.to_string())).iter().nth_back(1).unwrap()
    }

    fn starter(&self) -> i32 {
        self.process.as_ref().unwrap().id() as i32
    }

    /// Whether it succeeds. It must end within `limit`, and leave none of its processes.
    #[track_caller]
    fn ends(&mut self, limit: Duration) -> bool {
        let status = within(limit, || self.process.as_mut().unwrap().try_wait().unwrap());
        // Now and then Open MPI 4's mpirun hangs in its own clean-up, when all ranks have ended.
        let name = fs::read_to_string(format!("/proc/{}/comm", self.starter()));
        let is_mpirun = name.is_ok_and(|name| name.starts_with("mpirun"));
        if status.is_none() && is_mpirun && self.survivors().iter().all(|&id| id == self.starter())
        {
            return false;
        }
        assert!(status.is_some(), "it still runs after {limit:?}:\n{}", self.log());
        let has_ended = within(PROMPTLY / 2, || self.survivors().is_empty().then_some(()));
        assert!(has_ended.is_some(), "{:?} are left:\n{}", self.survivors(), self.log());
        status.unwrap().success()
    }

    fn survivors(&self) -> Vec<i32> {
        let is_daemon = |id| {
            fs::read_to_string(format!("/proc/{id}/comm"))
                .is_ok_and(|name| ["orted", "prted", "hydra_pmi_proxy"].contains(&name.trim()))
        };
        // MPI's daemon on a host that is cut off waits for TCP to give up.
        let is_excused =
            |id| id == std::process::id() as i32 || self.has_lost_a_host && is_daemon(id);
        ids_in(self.path("all"))
            .into_iter()
            .filter(|&id| is_running(id) && !is_excused(id))
            .collect()
    }

    #[track_caller]
    fn succeeds(mut self) -> Self {
        assert!(self.ends(EVENTUALLY), "{}", self.log());
        self
    }

    #[track_caller]
    fn fails(mut self, limit: Duration, saying: &[&str]) -> Self {
        let (is_done, log) = (self.ends(limit), self.log());
        assert!(
            !is_done && saying.iter().all(|part| log.contains(part)),
            "expected {saying:?} in:\n{log}"
        );
        self
    }

    /// The loss, and then all variables, that a run of `train` ended with.
    fn trained(&self) -> Vec<f64> {
        let arrays = Arrays::read(self.path("weights")).unwrap();
        let floats = arrays.names().filter_map(|name| arrays.get::<f32>(name).ok());
        let loss = fs::read_to_string(self.path("loss")).unwrap().parse().unwrap();
        [loss].into_iter().chain(floats.flatten().map(|&value| f64::from(value))).collect()
    }

    #[track_caller]
    fn has_trained_like(&self, other: &Self) {
        let (own, other) = (self.trained(), other.trained());
        assert!(
            own.len() > 1000 && is_close(&own, &other, 1e-4),
            "{} against {}",
            own[0],
            other[0]
        );
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.process.iter_mut().for_each(|process| _ = (process.kill(), process.wait()));
        self.survivors()
            .into_iter()
            .filter(|_| thread::panicking())
            .for_each(|id| _ = signal(id, "KILL"));
    }
}

fn on_one_device(arguments: &str) -> Job {
    Job::new().start("", &format!("{arguments} --devices cpu:0 --launcher threads")).succeeds()
}
