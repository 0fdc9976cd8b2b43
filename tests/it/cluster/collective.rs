//! `hetr::collective` in processes of their own.

use hetr::collective::{Group, Reduce};
use hetr::ndarray::array;

use super::*;
use crate::collective::{SCENARIOS, free_address};

/// The scenario is `collective:SERVERS`, or `collective:FATE` for what rank 1 does at its second sum.
/// In `collective:resume` all meet again at host0.
pub fn program(scenario: &str) -> hetr::Result<()> {
    let servers = scenario.parse();
    let Some(mut group) = Group::builder().servers(servers.clone().unwrap_or(0)).init()? else {
        println!("a server is done");
        return Ok(());
    };
    if servers.is_ok() {
        SCENARIOS.iter().for_each(|scenario| scenario(&group));
        println!("worker {} of {} is done", group.local_rank(), group.local_size());
        return Ok(());
    } else if scenario == "resume" {
        let (rank, size) = (group.rank(), group.size());
        return group.suspend().resume("host0:7001", rank, size)?.unwrap().barrier();
    }
    for step in 0..3 {
        match scenario {
            _ if step != 1 || group.rank() != 1 => {}
            "panic" => panic!("as planned"),
            "error" => return Err(hetr::Error::data("as planned")),
            "exit" => std::process::exit(0),
            _ => _ = signal(std::process::id() as i32, "KILL"),
        }
        match (group.push_pull("x", &array![1], Reduce::Sum), env::var("NEXT_ADDRESS")) {
            (Err(_), Ok(address)) => {
                let rank = group.rank() / 2;
                group = group.suspend().resume(&address, rank, 2)?.unwrap();
            }
            (sum, _) => println!("step {step} gives {}", sum?),
        }
    }
    Ok(())
}

fn scenarios_hold(start: fn(usize) -> String) {
    for (workers, servers) in [(1, 0), (2, 0), (3, 0), (4, 0), (2, 2)] {
        let job = Job::new().start(&start(workers + servers), &format!("collective:{servers}"));
        let log = job.succeeds().log();
        assert!(
            (0..workers).all(|rank| log.contains(&format!("worker {rank} of {workers} is done")))
        );
        assert_eq!(log.matches("a server is done").count(), servers, "{log}");
    }
}

#[test]
fn scenarios_hold_alone_and_under_launch() {
    assert!(Job::new().start("", "collective:0").succeeds().log().contains("0 of 1 is done"));
    scenarios_hold(|size| launch(&format!("-n {size}")));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn scenarios_hold_under_mpirun() {
    scenarios_hold(mpirun);
}

#[test]
fn a_dead_worker_is_named_with_the_call_that_missed_it() {
    for failure in ["panic", "error", "exit", "kill"] {
        let job = Job::new().start(&launch("-n 3"), &format!("collective:{failure}"));
        job.await_text("step 0 gives [3]", 1);
        let log = job.fails(PROMPTLY, &[]).log();
        assert_eq!(log.matches("error: collective \"x\": rank 1 ").count(), 2, "{failure}:\n{log}");
    }
}

#[test]
fn the_workers_that_are_left_resume_without_a_dead_one() {
    let [root, next] = [(); 2].map(|()| free_address());
    let start = |rank: &str| {
        let job =
            Job::new().with("HETR_RANK", rank).with("HETR_SIZE", "3").with("HETR_ROOT", &root);
        let job = job.with("HETR_JOB_SECRET", "not a secret at all").with("NEXT_ADDRESS", &next);
        job.start("", "collective:kill")
    };
    let [first, _second, third] = ["0", "1", "2"].map(start);
    for log in [first, third].map(|job| job.succeeds().log()) {
        assert!(log.contains("step 0 gives [3]") && log.contains("step 2 gives [2]"), "{log}");
    }
}
