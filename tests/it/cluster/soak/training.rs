//! Training as three ranks, and on three MPI servers.

use super::*;

/// Kills one of three processes again and again, and compares the end with an unbroken run's.
fn soak(starter: impl Fn(usize) -> String, flags: impl Fn(usize) -> String) {
    let kills = fault_count(3);
    let steps = 20 * kills + 20;
    let arguments = |restarts| format!("train --steps {steps} --pause {steps} {}", flags(restarts));
    let unbroken = Job::new();
    fs::write(unbroken.path("go"), "").unwrap();
    let unbroken = unbroken.start(&starter(0), &arguments(0)).succeeds();

    let (job, mut random) =
        (Job::new().start(&starter(kills), &arguments(kills)), Rng::with_seed(8));
    let (mut victim, last) = (0, format!("step {steps} is done\n"));
    for kill in 0..kills {
        let is_new = || (ids_in(job.path("all")).len() >= 6 * (kill + 1)).then_some(());
        assert!(within(EVENTUALLY, is_new).is_some(), "{}", job.log());
        let done = job.log().matches(" is done").count();
        // Ranks are killed while they start, too. Servers that fail then are an error of `Fit`'s.
        if starter(0).is_empty() || random.bool() {
            let is_stepping =
                |log: String| log.matches(" is done").count() > done || log.ends_with(&last);
            assert!(
                within(EVENTUALLY, || is_stepping(job.log()).then_some(())).is_some(),
                "{}",
                job.log()
            );
        }
        thread::sleep(Duration::from_micros(random.u64(..60_000)));
        let all = ids_in(job.path("all"));
        victim = all[6 * kill + 2 * random.usize(..3)];
        assert!(signal(victim, "KILL"), "{}", job.log());
    }
    fs::write(job.path("go"), "").unwrap();
    let job = job.succeeds();
    assert!(!is_running(victim) && job.log().matches(" again").count() == kills, "{}", job.log());
    assert!(job.trained() == unbroken.trained());
}

#[test]
fn ranks_that_are_killed_and_restarted_end_with_the_same_bits() {
    soak(|restarts| launch(&format!("-n 3 --restarts {restarts}")), |_| "--restarts 0".into());
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn servers_that_are_killed_and_restarted_end_with_the_same_bits_mpi() {
    soak(
        |_| String::new(),
        |restarts| format!("--launcher mpi --devices cpu:0,cpu:1,cpu:2 --restarts {restarts}"),
    );
}

/// A job that a fault ends is started again when that has been mended, as a user would.
fn across_hosts(starter: &str, flags: &str) {
    let (alone, mut random) = (on_one_device("train --steps 20"), Rng::with_seed(4));
    for (number, fault) in faults() {
        let split = random.choice(["data", "tensor", "pipeline", "fsdp"]).unwrap();
        let line = format!("train --steps 20 --pause 18 --split {split} {flags}");
        let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT);
        let mut job = job.with("HETR_START_TIMEOUT", "8").start(starter, &line);
        let (victim, step) = (random.usize(1..3), random.u64(3..16));
        job.await_text(&format!("[0] step {step} is done"), 1);
        let (process, host) = (job.id(victim), format!("host{victim}"));
        job.has_lost_a_host = fault == Fault::Cut;
        fault.strike(process, &host, &mut random);
        fs::write(job.path("go"), "").unwrap();
        let is_done = job.ends(EVENTUALLY);
        assert!(is_done || fault == Fault::Cut, "fault {number}:\n{}", job.log());
        fault.mend(process, &host);
        let job = if is_done { job } else { job.start(starter, &line).succeeds() };
        let resumed = numbers_after(&job.log(), "resuming after step ").first().copied();
        assert!(resumed >= Some((step - 1) / 2 * 2), "fault {number}:\n{}", job.log());
        job.has_trained_like(&alone);
    }
}

#[test]
#[ignore = "needs network namespaces"]
fn ranks_lose_no_checkpoint() {
    if is_among_hosts() {
        across_hosts(&launch("--hostfile /run/hostfile --restarts 1"), "--restarts 0");
    }
}

#[test]
#[ignore = "needs --features mpi, and network namespaces"]
fn servers_lose_no_checkpoint_mpi() {
    if is_among_hosts() {
        across_hosts("", "--hostfile /run/hostfile --restarts 1");
    }
}
