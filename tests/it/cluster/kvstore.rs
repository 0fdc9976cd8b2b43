//! `hetr::kvstore` with workers and servers in processes of their own.

use std::ops::ControlFlow;

use hetr::data::Loader;
use hetr::kvstore::{KvStore, Server, Trainer};
use hetr::ndarray::{Array1, array};
use hetr::optim::Sgd;
use hetr::train::Fit;
use hetr::{Graph, Init, Transformer};

use super::hosts::{is_among_hosts, on};
use super::*;
use crate::kvstore::scenarios::{SCENARIOS, prepared};

/// Two keys on two servers, after five steps of two workers.
const UNBROKEN: &str = "ends at [-45] and [-45]";

/// Runs a scenario of that name, or else five steps of which the third meets this `failure`.
pub fn program(failure: &str) -> hetr::Result<()> {
    if let Some(server) = Server::from_environment()? {
        let (id, agent) = (std::process::id(), std::os::unix::process::parent_id());
        fs::write("parameter-server", format!("{id} {agent}")).unwrap();
        return prepared(server, failure).run();
    }
    // A transformer that is made before the store stays inside its worker too.
    let (hetr, is_first) =
        (Transformer::new(), env::var("HETR_RESTARTS").is_ok_and(|restarts| restarts == "0"));
    let scenario = SCENARIOS.iter().find(|(name, ..)| *name == failure);
    let mut store = KvStore::create(scenario.map_or("dist_sync", |scenario| scenario.1))?;
    let (rank, id) = (store.rank(), std::process::id() as i32);
    if let Some((.., scenario)) = scenario {
        return scenario(&mut store).map(|()| println!("worker {rank} is done"));
    }
    let is_doomed = |step| step == 3 && rank == 1 && is_first;
    if failure == "fit" {
        let g = Graph::new();
        let (x, w) =
            (g.input::<f32>("x", g.open_axis("batch")), g.variable::<f32>("w", [], Init::Zeros));
        let data = Arrays::new().with("x", &(array![1f32, 2., 4., 8., 16.] * (rank + 1) as f32));
        let fit = Fit::new((x * w).mean(x.axes()), Trainer::new(&mut store, Sgd::new(1.0)));
        let fit = fit.loader(Loader::new(1)).on_step(|progress| {
            assert!(!is_doomed(progress.step), "as planned");
            Ok(ControlFlow::Continue(()))
        });
        fit.quiet().run(&hetr, &data)?;
        println!("ends at {}", hetr.get::<f32>(w)?);
        return Ok(());
    }

    let mut weights = [array![0f32], array![0f32]];
    store.init([0, 1], weights.each_ref())?;
    store.set_optimizer(&Sgd::new(1.0))?;
    store.barrier()?;
    for step in store.resume([0, 1])? + 1..=5 {
        let gradient = Array1::from_elem(1, (step * (rank as u64 + 1)) as f32);
        store.push(0, &gradient)?;
        match failure {
            "pause" if step == 3 => {
                println!("has paused");
                within(EVENTUALLY, || fs::exists("go").unwrap().then_some(()));
            }
            "KILL" | "STOP" if is_doomed(step) => {
                signal(id, failure);
                // Another thread may take the signal, and this one run on for a moment.
                thread::sleep(EVENTUALLY);
            }
            "error" if is_doomed(step) => return Err(hetr::Error::data("as planned")),
            _ => {}
        }
        store.push(1, &gradient)?;
        store.pull([0, 1], weights.each_mut())?;
        store.barrier()?;
    }
    store.finish()?;
    println!("ends at {} and {}", weights[0], weights[1]);
    Ok(())
}

#[test]
fn scenarios_hold_with_one_to_four_workers() {
    for (workers, servers) in [(1, 1), (2, 3), (3, 1), (4, 2)] {
        for (name, ..) in SCENARIOS {
            let own = if name == "updater" { "--own-servers" } else { "" };
            let starter = launch(&format!("-n {workers} --servers {servers} {own}"));
            let log = Job::new().start(&starter, &format!("kvstore:{name}")).succeeds().log();
            assert!(
                (0..workers).all(|rank| log.contains(&format!("worker {rank} is done"))),
                "{log}"
            );
        }
    }
}

#[test]
fn a_dead_worker_is_named_with_the_call_that_missed_it() {
    for (failure, how) in
        [("KILL", "is gone"), ("STOP", "no answer in time"), ("error", "without `finish`")]
    {
        let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", "2");
        let job = job.start(&launch("-n 2 --servers 2"), &format!("kvstore:{failure}"));
        job.fails(2 * PROMPTLY, &["[0] error: rank 1 on", how, "the pull of key 1 after push 3"]);
    }
}

#[test]
fn a_worker_rejoins_alone_and_its_repeated_pushes_count_once() {
    for failure in ["KILL", "STOP", "error", "fit"] {
        let ending = if failure == "fit" { "ends at -46.5" } else { UNBROKEN };
        let starter = launch("-n 2 --servers 2 --restarts 1");
        let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", "3");
        let job = job.start(&starter, &format!("kvstore:{failure}")).succeeds();
        let log = job.log();
        assert!(log.contains("rank 1 on localhost failed"), "{log}");
        assert_eq!(log.matches(ending).count(), 2, "{log}");
        assert_eq!(ids_in(job.path("all")).len() / 2, 3, "only one starts twice");
        let names = fs::read_dir(&job.folder).unwrap().map(|entry| entry.unwrap().file_name());
        assert!(
            !names.map(|name| name.into_string().unwrap()).any(|name| name.contains("snapshots"))
        );
    }
}

fn with_a_dead_server(flags: &str, before: impl FnOnce(&Job)) -> Job {
    let job = Job::new()
        .start(&launch(&format!("-n 2 --servers 2 --own-servers {flags}")), "kvstore:pause");
    job.await_text("has paused", 2);
    before(&job);
    assert!(signal(ids_in(job.path("parameter-server"))[0], "KILL"));
    fs::write(job.path("go"), "").unwrap();
    job
}

#[test]
fn a_server_restarts_with_every_push_or_the_job_fails() {
    for every in [0, 600] {
        let flags = format!("--restarts 1 --snapshot-every {every}");
        let log = with_a_dead_server(&flags, |_| {}).succeeds().log();
        assert!(log.contains("starting it again (1 of 1)"), "{log}");
        assert_eq!(log.matches(UNBROKEN).count(), 2, "{log}");
    }
    with_a_dead_server("", |_| {}).fails(PROMPTLY, &["cannot use server", "killed by signal 9"]);
    let lose_files = |job: &Job| fs::remove_dir_all(job.path("kept")).unwrap();
    let job = with_a_dead_server("--restarts 1 --snapshots kept", lose_files);
    job.fails(2 * PROMPTLY, &["has lost acknowledged pushes"]);
}

#[test]
fn a_dead_server_is_named_though_its_workers_end_first() {
    let job = Job::new().start(&launch("-n 2 --servers 1 --own-servers"), "kvstore:pause");
    job.await_text("has paused", 2);
    let [server, agent] = ids_in(job.path("parameter-server"))[..] else { panic!("no server") };
    // Its agent reports the death only once the launcher has reaped those of the workers.
    assert!(signal(agent, "STOP") && signal(server, "KILL"));
    fs::write(job.path("go"), "").unwrap();
    let is_reaped = |id| !fs::exists(format!("/proc/{id}")).unwrap();
    let reaped =
        within(PROMPTLY, || ids_in(job.path("all")).into_iter().all(is_reaped).then_some(()));
    signal(agent, "CONT");
    assert!(reaped.is_some(), "{}", job.log());
    job.fails(PROMPTLY, &["rank 0 cannot use server 0", "killed by signal 9"]);
}

#[test]
fn a_failed_job_keeps_its_snapshots_and_says_how_to_resume() {
    let job = Job::new().start(&launch("-n 2 --servers 2 --restarts 1"), "kvstore:pause");
    job.await_text("has paused", 2);
    for pauses in [3, 0] {
        assert!(signal(job.id(1), "KILL"));
        if pauses > 0 {
            job.await_text("has paused", pauses);
        }
    }
    let job = job.fails(2 * PROMPTLY, &["to resume, run the same command with `--snapshots"]);
    let flag = job.log().split('`').find(|part| part.starts_with("--snap")).unwrap().to_owned();
    fs::write(job.path("go"), "").unwrap();
    let starter = launch(&format!("-n 2 --servers 2 --restarts 1 {flag}"));
    let log = job.start(&starter, "kvstore:pause").succeeds().log();
    assert_eq!(log.matches("ends at").count(), 2, "{log}");
    assert_eq!(log.matches(UNBROKEN).count(), 2, "{log}");
}

#[test]
fn a_server_is_started_by_hand_and_ends_with_its_workers() {
    let (secret, folder) = ("not a secret at all", tempfile::tempdir().unwrap());
    let (log, snapshot) = (folder.path().join("log"), folder.path().join("snapshot"));
    let mut command = Command::new(HETR);
    command.args(["parameter-server", "--listen", "127.0.0.1:0", "--snapshot"]).arg(&snapshot);
    command.env("HETR_JOB_SECRET", secret).stderr(File::create(&log).unwrap());
    let mut server = Job::new();
    server.process = Some(command.spawn().unwrap());
    let said =
        within(EVENTUALLY, || fs::read_to_string(&log).ok().filter(|text| text.ends_with('\n')))
            .unwrap();
    let worker = |rank, secret| {
        let job = Job::new()
            .with("HETR_RANK", rank)
            .with("HETR_SIZE", "2")
            .with("HETR_JOB_SECRET", secret);
        job.with("HETR_KVSTORE_SERVERS", said.split_whitespace().last().unwrap())
            .start("", "kvstore:none")
    };
    worker("1", "another long secret").fails(PROMPTLY, &["rank 1 cannot use server 0", "secrets"]);
    for job in [worker("0", secret), worker("1", secret)] {
        assert!(job.succeeds().log().contains(UNBROKEN));
    }
    let status = within(PROMPTLY, || server.process.as_mut().unwrap().try_wait().unwrap());
    assert!(status.unwrap().success() && snapshot.exists());
}

#[test]
#[ignore = "needs network namespaces"]
fn a_job_spans_hosts_and_notices_one_that_is_cut_off() {
    if !is_among_hosts() {
        return;
    }
    let starter = launch("-n 2 --servers 2 --hostfile /run/hostfile");
    assert_eq!(
        Job::new().start(&starter, "kvstore:none").succeeds().log().matches(UNBROKEN).count(),
        2
    );
    let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", "2").start(&starter, "kvstore:pause");
    job.await_text("has paused", 2);
    on("host2", "ip link set eth0 down");
    fs::write(job.path("go"), "").unwrap();
    job.fails(2 * PROMPTLY, &["cannot use server 0 at 10.77.0.3"]);
}
