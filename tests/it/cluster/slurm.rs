//! Jobs under a real Slurm, and with torchrun's variables.

use super::*;

/// Whether Slurm is there. If not, it has run the current test beside one.
fn is_beside_slurm() -> bool {
    if env::var_os("INSIDE_SLURM_TEST").is_none() {
        crate::common::rerun(&mut Command::new(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/scripts/with-slurm"
        )));
    }
    env::var_os("INSIDE_SLURM_TEST").is_some()
}

fn job() -> Job {
    let job = Job::new().with("UCX_TLS", "self,sm").with("OMPI_MCA_pml", "ob1");
    let cache = job.path("cache");
    job.with("HETR_CACHE", cache.to_str().unwrap())
}

#[test]
#[ignore = "needs Slurm and root"]
fn ranks_train_under_srun_with_each_of_its_mpi_plugins_and_in_a_batch_script() {
    if !is_beside_slurm() {
        return;
    }
    let (alone, folder) = (on_one_device("train"), tempfile::tempdir().unwrap());
    let batch = |name, body| {
        let path = script(folder.path(), name, body);
        format!("sbatch --wait -n 3 --output batch.log {}", path.display())
    };
    let steps = ["none", "pmi2", "pmix"].map(|plugin| format!("srun -n 3 --mpi={plugin}"));
    let launch = format!(r#"'{HETR}' launch -n "$SLURM_NTASKS" -- "$@""#);
    for starter in
        steps.into_iter().chain([batch("step", r#"srun "$@""#), batch("launch", &launch)])
    {
        let job = job().start(&starter, "train").succeeds();
        let log = job.log() + &fs::read_to_string(job.path("batch.log")).unwrap_or_default();
        assert_eq!(log.matches(r#"["cpu0", "cpu1", "cpu2"]"#).count(), 3, "{starter}: {log}");
        job.has_trained_like(&alone);
        assert_eq!(fs::read_dir(job.path("cache/rendezvous")).into_iter().flatten().count(), 0);
    }
    job()
        .start("srun -n 3 --mpi=none", "kill")
        .fails(PROMPTLY, &["error: cpu:1 on localhost failed"]);
}

#[test]
#[ignore = "needs Slurm and root"]
fn srun_starts_servers_without_mpi() {
    if is_beside_slurm() {
        let secret = tempfile::NamedTempFile::new().unwrap();
        fs::write(&secret, "sixteen or more letters\r\n").unwrap();
        let driver = job().with("HETR_JOB_SECRET_FILE", secret.path().to_str().unwrap());
        let driver = driver.start("", "sum --attach 127.0.0.1:7000 --devices cpu:0,cpu:1,cpu:2");
        let mut srun = Command::new("srun");
        srun.args(["-n", "3", "--mpi=none", HETR, "server", "--driver", "127.0.0.1:7000"]);
        assert!(srun.env("HETR_JOB_SECRET_FILE", secret.path()).status().unwrap().success());
        assert!(driver.succeeds().log().contains("sum [3, 6, 9, 12]"));
    }
}

#[test]
fn ranks_of_torchrun_meet_in_a_folder_or_say_that_they_share_none() {
    let shared = tempfile::tempdir().unwrap();
    let start = |rank: &str, cache: &str| {
        let job = Job::new().with("TORCHELASTIC_RUN_ID", "../job").with("MASTER_ADDR", "localhost");
        let job = job.with("RANK", rank).with("WORLD_SIZE", "3").with("MASTER_PORT", "29500");
        let job = job.with("HETR_CACHE", shared.path().join(cache).to_str().unwrap());
        job.with("HETR_START_TIMEOUT", if cache == "all" { "60" } else { "1" }).start("", "sum")
    };
    // What these leave behind must not mislead the next job of the same name.
    start("1", "own").fails(PROMPTLY, &["the 3 ranks cannot meet in", "HETR_ROOT"]);
    fs::rename(shared.path().join("own"), shared.path().join("all")).unwrap();
    for job in ["2", "0", "1"].map(|rank| start(rank, "all")) {
        assert!(job.succeeds().log().contains("sum [3, 6, 9, 12]"));
    }
}
