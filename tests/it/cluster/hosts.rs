//! Jobs on three hosts, which are network namespaces.

use hetr::federated::{Network, Package};
use hetr::kvstore::{KvStore, Server};

use super::*;

/// Whether this is the first of three hosts. If not, it has run the current test on one.
pub fn is_among_hosts() -> bool {
    if env::var_os("HETR_TEST_HAS_HOSTS").is_some() {
        return true;
    }
    let mut with_hosts = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-hosts"));
    crate::common::rerun(with_hosts.arg("3").env("HETR_TEST_HAS_HOSTS", "1"));
    false
}

pub fn on(host: &str, command: &str) {
    assert!(
        Command::new(env::var("HETR_RSH").unwrap())
            .args([host, command])
            .status()
            .unwrap()
            .success()
    );
}

/// The start of a command line that runs on `host`, in the current folder.
pub fn entering(host: &str) -> String {
    let holder = fs::read_to_string(format!("/run/{host}.pid")).unwrap();
    format!("nsenter -t {} -n -u -m --wd=.", holder.trim())
}

/// Makes two tests of a function of a starter and the program's flags, which use all three hosts.
macro_rules! as_ranks_and_as_servers {
    ($name:ident) => {
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs network namespaces"]
            fn launch() {
                if is_among_hosts() {
                    super::$name(&super::launch("--hostfile /run/hostfile --interface eth0"), "");
                }
            }

            #[test]
            #[ignore = "needs --features mpi, and network namespaces"]
            fn mpi() {
                if is_among_hosts() {
                    super::$name("", "--hostfile /run/hostfile --interface eth0");
                }
            }
        }
    };
}

pub fn host_of(id: i32) -> String {
    let name = Command::new("nsenter").args(["-t", &id.to_string(), "-u", "hostname"]).output();
    String::from_utf8(name.unwrap().stdout).unwrap().trim().into()
}

as_ranks_and_as_servers!(gpt_trains_to_the_loss_of_one_device);
fn gpt_trains_to_the_loss_of_one_device(starter: &str, flags: &str) {
    let alone = on_one_device("train");
    for split in ["data", "pipeline", "tensor"] {
        let job = Job::new().start(starter, &format!("train --pause 1 --split {split} {flags}"));
        job.await_text("step 1 is done", 1);
        assert_eq!([0, 1, 2].map(|rank| host_of(job.id(rank))), ["host0", "host1", "host2"]);
        fs::write(job.path("go"), "").unwrap();
        job.succeeds().has_trained_like(&alone);
    }
}

impl Job {
    fn cut_off(&mut self, host: &str) {
        on(host, "ip link set eth0 down");
        self.has_lost_a_host = true;
    }
}

fn cut_in_mid_run(starter: &str, flags: &str, cut: impl FnOnce(&mut Job), saying: &[&str]) {
    let mut job = Job::new()
        .with("HETR_HEARTBEAT_TIMEOUT", "2")
        .start(starter, &format!("train --steps 1000000 {flags}"));
    job.await_text("step 3 is done", 1);
    cut(&mut job);
    job.fails(PROMPTLY, saying);
}

as_ranks_and_as_servers!(a_host_that_is_cut_off_is_named_and_ends_its_own_processes);
fn a_host_that_is_cut_off_is_named_and_ends_its_own_processes(starter: &str, flags: &str) {
    cut_in_mid_run(
        starter,
        flags,
        |job| job.cut_off("host2"),
        &["error: cpu:2 on host2 failed", "no heartbeat"],
    );
}

as_ranks_and_as_servers!(a_link_that_is_cut_between_two_workers_is_found);
fn a_link_that_is_cut_between_two_workers_is_found(starter: &str, flags: &str) {
    // Packets to an address that no card has vanish without a word.
    let cut = |_: &mut Job| {
        on("host1", "ip neighbour replace 10.77.0.3 dev eth0 lladdr 02:00:00:00:00:01")
    };
    cut_in_mid_run(starter, flags, cut, &["cannot reach it", "on host1", "on host2"]);
}

as_ranks_and_as_servers!(an_unreachable_host_is_named);
fn an_unreachable_host_is_named(starter: &str, flags: &str) {
    on("host1", "ip link set eth0 down");
    let job = Job::new().with("HETR_START_TIMEOUT", "4").start(starter, &format!("sum {flags}"));
    job.fails(PROMPTLY, &["host1: No route to host"]);
}

#[test]
#[ignore = "needs --features mpi, and network namespaces"]
fn fit_goes_on_without_a_host_that_is_gone_mpi() {
    if is_among_hosts() {
        let job = Job::new()
            .with("HETR_SERVER_HOSTFILE", "/run/hostfile")
            .with("HETR_HEARTBEAT_TIMEOUT", "2");
        let mut job =
            job.with("HETR_START_TIMEOUT", "8").start("", "train --steps 6 --restarts 1 --pause 3");
        job.await_text("step 3 is done", 1);
        job.cut_off("host1");
        fs::write(job.path("go"), "").unwrap();
        let job = job.succeeds();
        for text in [
            "cpu:1 on host1 failed",
            "going on without host1",
            "resuming after step 2",
            r#"["cpu0", "cpu2"]"#,
        ] {
            assert!(job.log().contains(text), "{}", job.log());
        }
        job.has_trained_like(&on_one_device("train --steps 6"));
    }
}

#[test]
#[ignore = "needs --features mpi, and network namespaces"]
fn pinned_devices_run_on_their_hosts_and_listen_on_the_allowed_ports_mpi() {
    if is_among_hosts() {
        let job = Job::new().with("HETR_SERVER_PORTS", "7001,7005-7006");
        let job =
            job.start("", "train --pause 1 --devices cpu:0@host2,cpu:1@host2,cpu:0@10.77.0.2");
        job.await_text("step 1 is done", 1);
        assert_eq!([0, 1, 2].map(|rank| host_of(job.id(rank))), ["host1", "host2", "host2"]);
        on("host0", "ss -ltn | grep -q 10.77.0.1:7001");
        on("host2", "ss -ltn | grep -q 10.77.0.3:7001 && ss -ltn | grep -q 10.77.0.3:7005");
        fs::write(job.path("go"), "").unwrap();
        job.succeeds().has_trained_like(&on_one_device("train"));
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn ranks_that_are_started_by_hand_meet_at_the_first() {
    if is_among_hosts() {
        let start = |rank: &str, secret| {
            let job = Job::new()
                .with("HETR_RANK", rank)
                .with("HETR_SIZE", "3")
                .with("HETR_ROOT", "host0:7000");
            job.with("HETR_JOB_SECRET", secret).start("", "sum")
        };
        let jobs = ["2", "0"].map(|rank| start(rank, "sixteen or more letters"));
        start("1", "sixteen other letters")
            .fails(EVENTUALLY, &["rank 1 on host0", "different secrets"]);
        for job in jobs.into_iter().chain([start("1", "sixteen or more letters")]) {
            assert!(job.succeeds().log().contains("sum [3, 6, 9, 12]"));
        }
    }
}

as_ranks_and_as_servers!(other_hosts_get_the_paths_to_libraries);
fn other_hosts_get_the_paths_to_libraries(starter: &str, flags: &str) {
    let paths = format!("{}:/our/libraries", env::var("LD_LIBRARY_PATH").unwrap_or_default());
    let job = Job::new().with("LD_LIBRARY_PATH", &paths).with("PYTHONPATH", "/our/modules");
    let job = job.start(starter, &format!("train --pause 1 {flags}"));
    job.await_text("step 1 is done", 1);
    let variables = fs::read_to_string(format!("/proc/{}/environ", job.id(2))).unwrap();
    assert!(variables.contains(":/our/libraries") && variables.contains("=/our/modules"));
    fs::write(job.path("go"), "").unwrap();
    job.succeeds();
}

#[test]
#[ignore = "needs network namespaces"]
fn hosts_that_a_cluster_file_only_describes_are_not_contacted() {
    if is_among_hosts() {
        let folder = tempfile::tempdir().unwrap();
        let shell = script(folder.path(), "shell", r#"touch "${0%/*}/contacted"; exit 255"#);
        let job = Job::new().with("HETR_RSH", shell.to_str().unwrap());
        let hosts = r#"[[hosts]]
            name = "host"
            count = 3
            cpu = { compute = "1 GFLOP/s", bandwidth = "1 GB/s" }"#;
        fs::write(job.path("cluster.toml"), hosts).unwrap();
        job.start("", "train --cluster cluster.toml").fails(PROMPTLY, &["only describes host1"]);
        assert!(!folder.path().join("contacted").exists());
    }
}

as_ranks_and_as_servers!(a_hostfile_may_name_users);
fn a_hostfile_may_name_users(starter: &str, flags: &str) {
    fs::write("/run/hostfile", "you@host2:2\nme@host0\nhost1").unwrap();
    let job = Job::new();
    let noting = r#"echo "$*" >> "${0%/*}/logins"; exec /run/rsh "$@""#;
    // Open MPI splits the name of its remote shell at spaces.
    let folder = tempfile::tempdir().unwrap();
    let shell = script(folder.path(), "shell", noting);
    let job = job.with("HETR_RSH", shell.to_str().unwrap());
    let job = job.start(starter, &format!("train --pause 1 {flags}"));
    job.await_text("step 1 is done", 1);
    // Servers on this host get the first ranks, whichever devices they are.
    let first =
        if starter.is_empty() { ["host0", "host2", "host2"] } else { ["host2", "host2", "host0"] };
    assert_eq!([0, 1, 2].map(|rank| host_of(job.id(rank))), first);
    let logins = fs::read_to_string(folder.path().join("logins")).unwrap();
    assert!(logins.contains("you@host2"), "{logins}");
    fs::write(job.path("go"), "").unwrap();
    job.succeeds();
}

/// Rank 0 serves a store and a federation under its host's name, and both ranks reach them by it.
pub fn meet_by_name() -> hetr::Result<()> {
    let (rank, secret) = (hetr::rank(), env::var("HETR_JOB_SECRET").unwrap());
    let server = (rank == 0).then(|| thread::spawn(|| Server::bind("host0:7001")?.run()));
    let network = Network::builder("host0:7002", 2, rank, &secret).connect()?;
    match rank {
        0 => assert_eq!(network.receive(Some(1), PROMPTLY)?.unwrap().1.code, 7),
        _ => network.send(0, &Package::new(7, Arrays::new()))?,
    }
    let mut store = KvStore::builder("dist_sync").servers(["host0:7001"]).build()?;
    store.barrier()?;
    store.finish()?;
    drop(store);
    server.map_or(Ok(()), |server| server.join().unwrap())
}

#[test]
#[ignore = "needs network namespaces"]
fn ranks_meet_at_a_host_that_knows_its_own_name_as_loopback() {
    if is_among_hosts() {
        let debian = "127.0.1.1 host0";
        on("host0", &format!("echo {debian} >/run/own && mount --bind /run/own /etc/hosts"));
        let start = |rank: usize, scenario: &str| {
            let variables = format!(
                "HETR_RANK={rank} HETR_SIZE=2 HETR_ROOT=host0:7000 HETR_JOB_SECRET=0123456789abcdef"
            );
            Job::new()
                .start(&format!("{} env {variables}", entering(&format!("host{rank}"))), scenario)
        };
        for scenario in ["train", "collective:resume", "by-name"] {
            drop([0, 1].map(|rank| start(rank, scenario)).map(Job::succeeds));
        }
    }
}
