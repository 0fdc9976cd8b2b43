//! Starting, losing and stopping MPI servers on this host.

use std::io::Write;
use std::net::{TcpListener, TcpStream};

use hetr::{
    Builder, Computation, DType, Devices, Error, Graph, LaunchError, Launcher, Transformer,
};

use super::*;
use crate::common::{assert_fails_with, builder};

const SERVERS: &str = "--launcher mpi --devices cpu:0,cpu:1,cpu:2";

fn recorded() -> (Builder, TempDir) {
    let folder = tempfile::Builder::new().prefix("hetr test ").tempdir().unwrap();
    (builder(Launcher::Mpi).server(recording_server(folder.path())), folder)
}

fn ids(folder: &TempDir, rank: u32) -> Vec<i32> {
    ids_in(folder.path().join(rank.to_string()))
}

fn running(folder: &TempDir, size: u32) -> usize {
    (0..size).flat_map(|rank| ids(folder, rank)).filter(|&id| is_running(id)).count()
}

/// A process that was killed closes its files a moment before it ends.
fn all_end(folder: &TempDir, size: u32) -> bool {
    within(PROMPTLY / 2, || (running(folder, size) == 0).then_some(())).is_some()
}

/// Each of `size` ranks contributes its number, and returns its own copy of the sum.
fn sum_of_ranks(
    hetr: &Transformer,
    size: u32,
) -> (Computation, impl Fn(&Computation) -> hetr::Result<Vec<i32>> + use<>) {
    let g = Box::leak(Box::new(Graph::new()));
    let rank = g.axis("rank", size as usize);
    let sums = g.on(Devices::cpu(0..size).parallel(rank), || {
        g.iota(rank).cast(DType::I32).sum(rank).broadcast(rank)
    });
    let run = move |computation: &Computation| {
        Ok(computation.run([])?.get::<i32>(sums)?.iter().copied().collect())
    };
    (hetr.computation([sums]).unwrap(), run)
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn four_ranks_start_without_ssh_on_any_number_of_cores_and_leave_nothing_behind() {
    let (builder, folder) = recorded();
    let mpirun = script(
        folder.path(),
        "mpirun",
        r#"mpirun=$(command -v "${HETR_MPIRUN:-mpirun}"); PATH=/nowhere exec "$mpirun" "$@""#,
    );
    let hetr = builder.mpirun(mpirun).build().unwrap();
    let (computation, run) = sum_of_ranks(&hetr, 4);
    assert_eq!(run(&computation).unwrap(), [6; 4]);
    assert_eq!(running(&folder, 4), 8);

    let server = ids(&folder, 0)[0];
    let allowed = |id: &str| {
        fs::read_to_string(format!("/proc/{id}/status"))
            .unwrap()
            .lines()
            .find(|line| line.starts_with("Cpus_allowed:"))
            .map(str::to_owned)
    };
    assert_eq!(allowed(&server.to_string()), allowed("self"));
    let environment = fs::read_to_string(format!("/proc/{server}/environ")).unwrap();
    let secret =
        environment.split('\0').find_map(|entry| entry.strip_prefix("HETR_JOB_SECRET=")).unwrap();
    for id in ids(&folder, 0) {
        let command = fs::read_to_string(format!("/proc/{id}/cmdline")).unwrap();
        assert!(command.contains("127.0.0.1") && !command.contains(secret), "{command}");
    }

    drop(hetr);
    assert_eq!(running(&folder, 4), 0);
    assert_eq!(run(&computation), Err(Error::Closed));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn a_server_that_dies_is_named_and_the_rest_are_ended() {
    for while_others_wait in [false, true] {
        let (builder, folder) = recorded();
        let hetr = builder.build().unwrap();
        let (computation, run) = sum_of_ranks(&hetr, 3);
        run(&computation).unwrap();
        let victim = ids(&folder, 1)[0];
        signal(victim, if while_others_wait { "STOP" } else { "KILL" });
        let error = std::thread::scope(|scope| {
            if while_others_wait {
                scope.spawn(|| {
                    (std::thread::sleep(Duration::from_millis(200)), signal(victim, "KILL"))
                });
            }
            run(&computation).unwrap_err()
        });
        assert_fails_with::<(), _>(
            Err(&error),
            &["cpu:1 on ", "failed during", "its process died", "signal 9"],
        );

        assert_eq!(run(&computation), Err(error));
        assert!(all_end(&folder, 3));
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
#[allow(unsafe_code)]
fn a_forked_copy_never_closes_its_parents_servers() {
    let (builder, folder) = recorded();
    let hetr = builder.build().unwrap();
    let (computation, run) = sum_of_ranks(&hetr, 2);
    run(&computation).unwrap();
    // SAFETY: the child takes no lock but the allocator's, which glibc resets, and ends with
    // `_exit`.
    let status = unsafe {
        let child = libc::fork();
        if child == 0 {
            let is_refused = matches!(run(&computation), Err(Error::Forked));
            hetr.close();
            drop((hetr, computation));
            libc::_exit(i32::from(!is_refused));
        }
        let mut status = -1;
        libc::waitpid(child, &mut status, 0);
        status
    };
    assert_eq!(status, 0);
    assert_eq!(run(&computation).unwrap(), [1; 2]);
    assert_eq!(running(&folder, 2), 4);
}

fn start(builder: Builder) -> hetr::Result<Vec<i32>> {
    let hetr = builder.build().unwrap();
    let (computation, run) = sum_of_ranks(&hetr, 2);
    run(&computation)
}

#[test]
fn a_missing_mpirun_or_server_says_what_to_install() {
    let missing = start(builder(Launcher::Mpi).mpirun("/nowhere/mpirun"));
    assert!(matches!(missing, Err(Error::Launch(LaunchError::NoMpirun { .. }))));
    assert_fails_with(missing, &["/nowhere/mpirun", "Install Open MPI"]);
    assert_fails_with(
        start(builder(Launcher::Mpi).server("/nowhere/hetr")),
        &["/nowhere/hetr", "--features mpi"],
    );
}

#[test]
fn an_mpirun_that_fails_is_quoted() {
    let folder = tempfile::tempdir().unwrap();
    let mpirun = script(folder.path(), "mpirun", "echo no slots today >&2; exit 3");
    assert_fails_with(
        start(builder(Launcher::Mpi).mpirun(mpirun)),
        &["did not start", "exit status: 3", "no slots today"],
    );
}

#[test]
fn a_server_started_by_hand_says_what_it_lacks() {
    let output = Command::new(env!("CARGO_BIN_EXE_hetr"))
        .args(["server", "--driver", "127.0.0.1:0"])
        .env_remove("HETR_JOB_SECRET")
        .output()
        .unwrap();
    let expected =
        if cfg!(feature = "mpi") { "HETR_JOB_SECRET is not set" } else { "--features mpi" };
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains(expected));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn closing_ends_even_a_server_that_does_not_answer() {
    let (builder, folder) = recorded();
    let hetr = builder.build().unwrap();
    let (computation, run) = sum_of_ranks(&hetr, 2);
    run(&computation).unwrap();
    signal(ids(&folder, 1)[0], "STOP");
    hetr.close();
    assert!(all_end(&folder, 2));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn a_stopped_server_is_named_but_a_stopped_driver_is_waited_for() {
    let job = Job::new()
        .with("HETR_HEARTBEAT_TIMEOUT", "2")
        .start("", &format!("sum --pause 1 {SERVERS}"));
    job.await_text("step 1 is done", 1);
    signal(job.starter(), "STOP");
    thread::sleep(Duration::from_secs(3));
    signal(job.starter(), "CONT");
    thread::sleep(Duration::from_secs(1));
    assert!(signal(job.id(1), "STOP"));
    fs::write(job.path("go"), "").unwrap();
    job.fails(PROMPTLY, &["error: cpu:1 on ", "failed during", "no heartbeat for 2s"]);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn no_server_outlives_its_driver_however_that_ends() {
    for name in ["INT", "TERM", "KILL"] {
        let mut job =
            Job::new().start("env --default-signal", &format!("sum --steps 1000000000 {SERVERS}"));
        job.await_text("step 2 is done", 1);
        let maps = fs::read_to_string(format!("/proc/{}/maps", job.id(0))).unwrap();
        assert!(job.survivors().len() == 6 && signal(job.starter(), name) && !job.ends(PROMPTLY));
        let shared = maps
            .lines()
            .filter_map(|line| line.split_whitespace().find(|word| word.starts_with("/dev/shm/")));
        assert_eq!(Vec::from_iter(shared.filter(|path| Path::new(path).exists())), [""; 0]);
    }
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn two_jobs_run_at_once_among_stray_proxy_and_slurm_variables() {
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let start = |count| {
        let address = format!("http://{}", proxy.local_addr().unwrap());
        let job = ["http_proxy", "HTTPS_PROXY", "ALL_PROXY"]
            .into_iter()
            .fold(Job::new(), |job, name| job.with(name, &address));
        let job = job
            .with("SLURM_JOBID", "7")
            .with("SLURM_NODELIST", "localhost")
            .with("SLURM_NTASKS", "64");
        job.with("HETR_SERVER_NUM", count).start("", "train --pause 1")
    };
    let jobs = ["2", "3"].map(start);
    jobs.iter().for_each(|job| job.await_text("step 1 is done", 1));
    assert_eq!(jobs.each_ref().map(|job| job.survivors().len()), [4, 6]);
    jobs.iter().for_each(|job| fs::write(job.path("go"), "").unwrap());
    let alone = on_one_device("train");
    jobs.into_iter().for_each(|job| job.succeeds().has_trained_like(&alone));
    proxy.set_nonblocking(true).unwrap();
    assert!(proxy.accept().is_err());
}

const SECRET: &str = "sixteen or more letters";

/// A driver that waits for three servers, and where.
fn waiting_driver() -> (Job, String) {
    let job = Job::new().with("HETR_JOB_SECRET", SECRET).with("HETR_LOG", "info");
    let job = job.start("", "sum --attach 127.0.0.1:0 --devices cpu:0,cpu:1,cpu:2");
    job.await_text("waiting for servers", 1);
    let address =
        job.log().split("address=").nth(1).unwrap().split_whitespace().next().unwrap().into();
    (job, address)
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn servers_that_are_started_by_hand_get_past_strangers() {
    let (job, address) = waiting_driver();
    let garbage: [&[u8]; 4] = [b"", b"GET / HTTP/1.1\r\n\r\n", &[0xff; 4096], b"hetr\0\0\0\0"];
    let _strangers = garbage.map(|bytes| {
        TcpStream::connect(&address).and_then(|mut stream| stream.write_all(bytes).map(|()| stream))
    });
    let serve = |secret: &str| {
        let line = mpirun(3);
        let (program, flags) = line.split_once(' ').unwrap();
        let mut command = Command::new(program);
        command.args(flags.split_whitespace()).args([HETR, "server", "--driver", &address]);
        command.env("HETR_JOB_SECRET", secret).output().unwrap()
    };
    assert!(
        String::from_utf8_lossy(&serve("sixteen other letters").stderr)
            .contains("different secrets")
    );
    assert!(serve(SECRET).status.success());
    let log = job.succeeds().log();
    assert!(log.contains("sum [3, 6, 9, 12]") && !log.contains(SECRET), "{log}");
}

#[test]
fn a_server_of_another_version_is_named() {
    use hetr_comm::channel::{Credentials, Secret, connect};
    let (job, address) = waiting_driver();
    let old = Credentials::new(&Secret::new(SECRET).unwrap(), "hetr 0.0.9+1 coordinator");
    assert_fails_with(connect(address, &old, EVENTUALLY).map(drop), &["use one version of hetr"]);
    job.fails(PROMPTLY, &["did not start", "speaks \"hetr 0.0.9+1 coordinator\""]);
}

#[test]
fn further_arguments_reach_mpirun_whole() {
    let folder = tempfile::tempdir().unwrap();
    let mpirun = script(folder.path(), "mpirun", r#"printf '<%s>' "$@" >&2; exit 3"#);
    let builder = builder(Launcher::Mpi).mpirun(mpirun).mpirun_args(["-x", "A=b c"]);
    assert_fails_with(start(builder), &["<-x><A=b c><-n><2>"]);
}
