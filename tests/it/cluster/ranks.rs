//! One program as many ranks, on this host.

use super::*;

/// Makes two tests of a function of the start of a command line for some number of ranks.
macro_rules! under_both_starters {
    ($name:ident) => {
        mod $name {
            #[test]
            fn launch() {
                super::$name(|size| super::launch(&format!("-n {size}")));
            }

            #[test]
            #[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
            fn mpi() {
                super::$name(super::mpirun);
            }
        }
    };
}

type Starter = fn(usize) -> String;

under_both_starters!(four_ranks_sum_their_numbers);
fn four_ranks_sum_their_numbers(start: Starter) {
    let log = Job::new().start(&start(4), "sum --steps 1").succeeds().log();
    assert!((0..4).all(|rank| log.contains(&format!("[{rank}] sum [6, 12, 18, 24]"))), "{log}");
}

under_both_starters!(every_split_trains_as_one_device_does);
fn every_split_trains_as_one_device_does(start: Starter) {
    let alone = on_one_device("train");
    for flags in ["--split pipeline", "--split tensor", "--split fsdp", "--devices cpu:2,cpu:7"] {
        Job::new().start(&start(3), &format!("train {flags}")).succeeds().has_trained_like(&alone);
    }
}

#[test]
fn each_rank_reads_only_its_own_samples() {
    let job = Job::new().start(&launch("-n 3"), "train --steps 100").succeeds();
    job.has_trained_like(&on_one_device("train --steps 100"));
    // Two whole batches show the shapes.
    assert_eq!(
        job.log().matches(r#"read 212 rows for ["cpu0", "cpu1", "cpu2"]"#).count(),
        3,
        "{}",
        job.log()
    );
}

under_both_starters!(a_failing_rank_ends_all_and_is_named);
fn a_failing_rank_ends_all_and_is_named(start: Starter) {
    for scenario in ["panic", "error", "exit", "kill", "stop"] {
        let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", "3").start(&start(3), scenario);
        job.await_text("[1] step 1 is done", 1);
        let log = job.fails(PROMPTLY, &[]).log();
        // mpirun may kill the others before they can speak, and then it names the rank itself.
        let is_named = |rank| log.contains(&format!("[{rank}] error: cpu:1 on "));
        let is_named_by_mpirun = start(3).contains("mpirun")
            && ["rank 1 with PID", ",1]\n  Exit code", "BAD TERMINATION"]
                .iter()
                .any(|part| log.contains(part));
        assert!(
            is_named(0) && is_named(2)
                || is_named_by_mpirun
                || start(3).contains("mpirun") && (is_named(0) || is_named(2)),
            "{scenario}:\n{log}"
        );
    }
}

mod a_rank_that_exits_before_slow_others_can_speak_is_named {
    use super::*;

    #[test]
    #[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
    fn mpi() {
        let job = Job::new().start(&mpirun(3), "exit-early");
        job.await_text("[1] step 1 is done", 1);
        job.fails(PROMPTLY, &["error: rank 1 on ", "] error: cpu:1 on "]);

        let job = Job::new().start(&mpirun(3), "panic-early");
        job.fails(PROMPTLY, &["[0] error: cpu:1 on ", "[2] error: cpu:1 on "]);
    }
}

/// The processor time of a process, in hundredths of a second.
fn ticks(id: i32) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{id}/stat")).unwrap();
    stat.rsplit(") ")
        .next()
        .unwrap()
        .split(' ')
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

under_both_starters!(a_slow_rank_is_waited_for_in_sleep);
fn a_slow_rank_is_waited_for_in_sleep(start: Starter) {
    let job = Job::new().with("HETR_HEARTBEAT_TIMEOUT", "3").start(&start(3), "sum --pause 1");
    job.await_text("[1] step 1 is done", 1);
    let before = ticks(job.id(0));
    thread::sleep(Duration::from_secs(5));
    let used = ticks(job.id(0)) - before;
    fs::write(job.path("go"), "").unwrap();
    assert_eq!(job.succeeds().log().matches("sum [3, 6, 9, 12]").count(), 12);
    assert!(used < 25, "it used {used} hundredths of a second in 5");
}

#[test]
fn ranks_that_disagree_all_learn_how() {
    for (scenario, saying) in [
        ("differ", "while rank 1 is starting a plan of"),
        ("get", "while rank 1 is reading \"bias\""),
        ("set", "while rank 1 is setting \"bias\""),
    ] {
        let log = Job::new().start(&launch("-n 3"), scenario).fails(EVENTUALLY, &[]).log();
        assert_eq!(log.matches(saying).count(), 3, "{log}");
    }
}

#[test]
fn a_call_that_one_rank_cannot_make_is_refused_on_all_and_the_job_goes_on() {
    let log = Job::new().start(&launch("-n 3"), "misfeed").succeeds().log();
    assert_eq!(log.matches("the provider of input \"x\" failed").count(), 3, "{log}");
    assert_eq!(log.matches("refused: rank 1 on ").count(), 2, "{log}");
    assert_eq!(log.matches("sum [3, 6, 9, 12]").count(), 9, "{log}");

    let job = Job::new()
        .start(&launch("-n 3"), "train-on-fire --steps 50 --restarts 0")
        .fails(EVENTUALLY, &[]);
    assert_eq!(job.log().matches("the disk is on fire").count(), 3, "{}", job.log());
    assert!(job.path("saved/step-00000007.safetensors").exists(), "{}", job.log());
}

#[test]
fn no_call_leaves_a_rank_astray() {
    let log = Job::new().start(&launch("-n 3"), "astray").fails(EVENTUALLY, &[]).log();
    for (text, count) in [
        ("remapped: Ok(5.0)", 3),
        ("set: Err(rank 1 on ", 4),
        ("get: Err(rank 1 on ", 2),
        ("save: Err(rank 1 on ", 2),
        ("check: Err(rank 1 on ", 2),
        ("profile: Err(rank 1 on ", 2),
        ("cpu:1 and cpu:2 find different values of \"w\"", 3),
        ("sum: Ok(6.0)", 9),
        ("transformer number 3 while rank 0 uses number 2", 4),
    ] {
        assert_eq!(log.matches(text).count(), count, "{text}:\n{log}");
    }
}

under_both_starters!(a_rank_that_ends_without_coming_ends_all);
fn a_rank_that_ends_without_coming_ends_all(start: Starter) {
    Job::new().with("HETR_START_TIMEOUT", "2").start(&start(3), "absent").fails(EVENTUALLY, &[]);
}

#[test]
fn ranks_time_a_model_equally_often() {
    let (job, g) = (Job::new(), hetr::Graph::new());
    let row = g.axis("row", 6);
    let _ = g.variable::<f32>("w", row, hetr::Init::Constant(1.0)).sum(row);
    fs::write(job.path("model.json"), g.to_json().unwrap()).unwrap();
    let mut command = Command::new(HETR);
    command.args(["launch", "-n", "3", "--", HETR, "bench"]).arg(job.path("model.json"));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn a_lone_rank_may_have_servers() {
    let job = Job::new().with("HETR_SERVER_NUM", "2").start(&launch("-n 1"), "train").succeeds();
    assert!(job.log().contains(r#"["cpu0", "cpu1"]"#) && job.path("1").exists(), "{}", job.log());
}

#[test]
fn no_rank_outlives_the_launcher_however_that_ends() {
    for name in ["INT", "TERM", "KILL"] {
        // A shell has the processes that it starts in the background ignore SIGINT.
        let mut job = Job::new()
            .start(&format!("env --default-signal {HETR} launch -n 3 --"), "sum --pause 1");
        job.await_text("[1] step 1 is done", 1);
        let maps = fs::read_to_string(format!("/proc/{}/maps", job.id(0))).unwrap();
        assert!(job.survivors().len() == 6 && signal(job.starter(), name) && !job.ends(PROMPTLY));
        let shared = maps
            .lines()
            .filter_map(|line| line.split_whitespace().find(|word| word.starts_with("/dev/shm/")));
        assert_eq!(shared.filter(|path| Path::new(path).exists()).count(), 0);
    }
}

#[test]
fn launch_restarts_all_ranks_from_their_checkpoint() {
    let job =
        Job::new().start(&launch("-n 2 --restarts 1"), "train --steps 6 --restarts 0 --pause 3");
    job.await_text("step 3 is done", 2);
    signal(job.id(1), "KILL");
    fs::write(job.path("go"), "").unwrap();
    let job = job.succeeds();
    for text in ["rank 1 on ", "killed by signal 9", "(1 of 1)", "[rank 1] resuming after step 2"] {
        assert!(job.log().contains(text), "{}", job.log());
    }
    job.has_trained_like(&on_one_device("train --steps 6"));
}

#[test]
fn what_cannot_start_is_named() {
    let fails = |job: Job, starter: &str, arguments, saying| {
        drop(job.start(starter, arguments).fails(EVENTUALLY, &[saying]))
    };
    fails(
        Job::new(),
        &launch("-n 2"),
        "sum --devices cpu:0,cpu:1,cpu:2",
        "no process is left for cpu:2",
    );
    fails(Job::new(), "", "sum --launcher spmd", "start it with `hetr launch`");
    fails(
        Job::new(),
        "",
        "sum --launcher threads --devices cpu:0@192.0.2.1",
        "needs nodes or the mpi launcher",
    );
    fails(
        Job::new(),
        &(launch("-n 2") + " /nowhere/program"),
        "sum",
        "cannot run \"/nowhere/program\"",
    );
    fails(
        Job::new(),
        &launch("-n 2 --interface nowhere0"),
        "sum",
        "no network interface \"nowhere0\"",
    );
    fails(Job::new().with("HETR_SERVER_NUM", "many"), "", "sum", "HETR_SERVER_NUM is \"many\"");
    fails(
        Job::new().with("HETR_SERVER_PORTS", "80x"),
        &launch("-n 2"),
        "sum",
        "HETR_SERVER_PORTS is \"80x\"",
    );
    fails(Job::new().with("HETR_SERVER_HOSTFILE", "absent"), "", "sum", "absent: No such file");
}

#[test]
fn the_variables_of_a_slurm_batch_script_make_no_rank() {
    let job =
        Job::new().with("SLURM_PROCID", "0").with("SLURM_NTASKS", "8").with("SLURM_JOBID", "7");
    assert!(job.start("", "sum").succeeds().log().contains("[0] sum [3, 6, 9, 12]"));
}

#[test]
fn a_missing_or_foreign_mpi_never_makes_two_jobs_of_one() {
    // What the mpirun of another MPI gives a process that cannot talk to it.
    let [rank, size] = match cfg!(feature = "mpi") && own_mpirun().1 {
        true => ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        false => ["PMI_RANK", "PMI_SIZE"],
    };
    let job = Job::new().with(rank, "1").with(size, "2");
    let job = job
        .with("OMPI_MCA_ess_singleton_isolated", "1")
        .with("OMPI_MCA_pml", "ob1")
        .with("OMPI_MCA_btl", "self")
        .with("UCX_TLS", "self");
    let saying = if cfg!(feature = "mpi") {
        "started 2 ranks, but MPI sees 1"
    } else {
        "build it with `--features mpi`"
    };
    job.start("", "sum").fails(EVENTUALLY, &[saying]);
}

#[test]
#[cfg_attr(not(feature = "mpi"), ignore = "needs --features mpi")]
fn a_rank_that_mpirun_has_bound_to_one_core_says_so() {
    let job = Job::new()
        .start(&format!("{} --bind-to hwthread", mpirun(1)), "sum --launcher spmd --devices cpu:0")
        .succeeds();
    let has_more = thread::available_parallelism().unwrap().get() > 1;
    assert_eq!(job.log().contains("is bound to 1 of"), has_more, "{}", job.log());
}

#[test]
fn ranks_that_feed_one_input_different_values_are_told() {
    let log = Job::new().start(&launch("-n 3"), "replicas").succeeds().log();
    for line in ["sum 6\n", "\"shift\" is an input that ranks 0 and 2 both read", "sum 9\n"] {
        assert_eq!(log.matches(line).count(), 3, "{log}");
    }
}

#[test]
fn a_shell_in_a_slurm_allocation_is_not_one_of_its_tasks() {
    // As `srun -n 4 --pty bash` leaves them.
    let in_shell = || {
        let job = Job::new().with("SLURM_PROCID", "0").with("SLURM_STEP_NUM_TASKS", "4");
        job.with("SLURM_PTY_PORT", "40000")
    };
    for (starter, arguments) in [
        (String::new(), "sums"),
        (String::new(), "sums --devices cpu:0,cpu:1,cpu:2 --launcher threads"),
        (launch("-n 3"), "sums"),
    ] {
        let log = in_shell().start(&starter, arguments).succeeds().log();
        assert!(log.contains("[0] sum [3, 6, 9, 12]"), "{log}");
    }
}

#[test]
fn warnings_reach_a_program_without_a_subscriber() {
    let job = Job::new().start("", "unheard");
    job.await_text("hetr: warning: refused a caller", 1);
    fs::write(job.path("go"), "").unwrap();
    job.succeeds();
}

#[test]
fn any_placement_among_ranks_gives_the_reference_answer() {
    let mut job = Job::new().start(&launch("-n 5"), "random");
    // Each case has the time of a hang.
    let cases = crate::random_graphs::chosen_seeds(0..20).count() as u32;
    assert!(job.ends(EVENTUALLY * cases.div_ceil(100)), "{}", job.log());
    print!("{}", job.log());
}
