//! Two workers and two parameter servers.

use hetr::kvstore::{KvStore, Server};
use hetr::ndarray::array;
use hetr::optim::Sgd;

use super::*;

const STEPS: u64 = 60;

/// Each step adds the sum of both workers' pushes, which is 3, to a key on each server.
pub fn program() -> hetr::Result<()> {
    if let Some(server) = Server::from_environment()? {
        note_process("parameter-server");
        return server.run();
    }
    let (mut store, mut values) = (KvStore::create("dist_sync")?, [array![0f32], array![0f32]]);
    let (rank, gradient) = (store.rank(), array![-1.0 - store.rank() as f32]);
    store.init([0, 1], values.each_ref())?;
    store.set_optimizer(&Sgd::new(1.0))?;
    let done = store.resume([0, 1])?;
    println!("[{rank}] goes on after {done}");
    for step in done + 1..=STEPS {
        store.pushpull([0, 1], [&gradient, &gradient], values.each_mut())?;
        assert_eq!(values, [array![3.0 * step as f32], array![3.0 * step as f32]]);
        println!("[{rank}] has pulled {step}");
        thread::sleep(Duration::from_millis(2));
        if step == STEPS - 1 {
            within(EVENTUALLY, || fs::exists("go").unwrap().then_some(()));
        }
    }
    store.finish()
}

#[test]
#[ignore = "needs network namespaces"]
fn a_store_loses_no_step() {
    if !is_among_hosts() {
        return;
    }
    let flags = "-n 2 --servers 2 --own-servers --hostfile /run/hostfile --snapshots kept";
    let (starter, mut random) = (launch(&format!("{flags} --restarts 1")), Rng::with_seed(1));
    for (number, fault) in faults() {
        let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT);
        let mut job = job.with("HETR_START_TIMEOUT", "6").start(&starter, "soak:store");
        job.await_text(&format!("has pulled {}\n", random.u64(1..STEPS / 2)), 1);
        let is_server = random.bool();
        let victim = if is_server { ids_in(job.path("parameter-server"))[0] } else { job.id(1) };
        let host = super::super::hosts::host_of(victim);
        fault.strike(victim, &host, &mut random);
        fs::write(job.path("go"), "").unwrap();
        // A host that is cut off cannot be reached to start its processes again.
        if !job.ends(EVENTUALLY) {
            assert_eq!(fault, Fault::Cut, "fault {number}:\n{}", job.log());
            fault.mend(victim, &host);
            job = job.start(&starter, "soak:store").succeeds();
        }
        fault.mend(victim, &host);
        assert!(!job.log().contains("panicked"), "fault {number}:\n{}", job.log());
        for rank in 0..2 {
            let (log, mut pulled) = (job.log(), 0);
            for life in log.split(&format!("[{rank}] goes on")).skip(1) {
                assert!(numbers_after(life, " after ")[0] >= pulled, "fault {number}:\n{log}");
                pulled =
                    numbers_after(life, &format!("[{rank}] has pulled ")).pop().unwrap_or(pulled);
            }
            assert_eq!(pulled, STEPS, "fault {number}:\n{log}");
        }
    }
}
