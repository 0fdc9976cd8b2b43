//! Ctrl-C, SIGTERM and Ctrl-Z in training.

use super::*;

const TRAIN: &str = "train --steps 6 --restarts 0 --pause 3";

fn paused(starter: &str, arguments: &str, ranks: usize) -> Job {
    let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", "2").start(starter, arguments);
    job.await_text("step 3 is done", ranks);
    job
}

/// Whether the signal has been delivered, so that the program cannot finish before it.
fn has_taken_signals(id: i32) -> bool {
    let status = fs::read_to_string(format!("/proc/{id}/status")).unwrap_or_default();
    status.contains("ShdPnd:\t0000000000000000")
}

fn assert_is_saved_and_resumes(name: &str, starter: &str, placement: &str, ranks: usize) {
    let arguments = format!("{TRAIN} {placement}");
    let job = paused(starter, &arguments, ranks);
    // Ranks get it through the launcher, which takes a moment.
    let ids = if ranks > 1 { vec![job.starter(), job.id(1)] } else { vec![job.starter()] };
    assert!(signal(ids[0], name));
    thread::sleep(Duration::from_secs(u64::from(ranks > 1)));
    within(PROMPTLY, || ids.iter().all(|&id| has_taken_signals(id)).then_some(())).unwrap();
    fs::write(job.path("go"), "").unwrap();

    let cause = format!("interrupted by SIG{name} after step 3, which is saved in saved/step-0");
    let job = job.fails(PROMPTLY, &[&cause]);
    let files = fs::read_dir(job.path("saved")).unwrap().map(|file| file.unwrap().file_name());
    assert!(files.into_iter().all(|name| !name.to_string_lossy().contains("partial")));
    let job = job.start(starter, &arguments).succeeds();
    assert!(job.log().contains("resuming after step 3"), "{}", job.log());
    job.has_trained_like(&on_one_device("train --steps 6"));
}

#[test]
fn a_signal_ends_training_with_a_checkpoint_of_its_step() {
    assert_is_saved_and_resumes("TERM", "", "--devices cpu:0,cpu:1,cpu:2", 1);
    assert_is_saved_and_resumes("TERM", &launch("-n 3"), "", 3);
    // A shell's background job, as a test run may be, ignores SIGINT.
    assert_is_saved_and_resumes("INT", "env --default-signal=INT", "--devices cpu:0", 1);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn servers_outlast_the_signal_for_the_checkpoint() {
    assert_is_saved_and_resumes("TERM", "", "--devices cpu:0,cpu:1 --launcher mpi", 1);
}

#[test]
fn a_second_signal_does_not_wait_for_the_step() {
    for (starter, ranks) in [(String::new(), 1), (launch("-n 2"), 2)] {
        let mut job = paused(&starter, TRAIN, ranks);
        assert!(signal(job.starter(), "TERM"));
        thread::sleep(Duration::from_millis(500));
        assert!(is_running(job.starter()) && signal(job.starter(), "TERM"));
        assert!(!job.ends(PROMPTLY));
    }
}

#[test]
fn a_signal_to_every_process_counts_once() {
    let job = paused(&launch("-n 2"), TRAIN, 2);
    for id in [job.id(0), job.id(1), job.starter()] {
        assert!(signal(id, "TERM"));
        thread::sleep(Duration::from_millis(100));
    }
    fs::write(job.path("go"), "").unwrap();
    job.fails(PROMPTLY, &["interrupted by SIGTERM after step 3, which is saved"]);
}

#[test]
fn ctrl_z_stops_all_ranks_and_they_go_on_after_any_time() {
    assert_is_suspended(paused(&launch("-n 2"), TRAIN, 2));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn ctrl_z_stops_servers_too() {
    assert_is_suspended(paused("", &format!("{TRAIN} --devices cpu:0,cpu:1 --launcher mpi"), 1));
}

fn assert_is_suspended(job: Job) {
    assert!(signal(job.starter(), "TSTP"));
    let is_stopped = |id| fs::read_to_string(format!("/proc/{id}/stat")).unwrap().contains(") T ");
    let all = [job.starter(), job.id(0), job.id(1)];
    within(PROMPTLY, || all.into_iter().all(is_stopped).then_some(())).unwrap();
    fs::write(job.path("go"), "").unwrap();
    // Twice the heartbeat timeout.
    thread::sleep(Duration::from_secs(4));
    assert!(!job.log().contains("step 4") && signal(job.starter(), "CONT"));
    job.succeeds();
}
