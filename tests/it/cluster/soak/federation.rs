//! A server and two clients, each on its own host.

use std::ops::ControlFlow;

use hetr::federated::{Clients, Network, Server, Trainer};

use super::*;

/// Each round that succeeds adds one to the model, so that it counts those rounds.
pub fn program() -> hetr::Result<()> {
    let rank: usize = env::var("HETR_TEST_RANK").unwrap().parse().unwrap();
    let network = Network::builder("host0:7000", 3, rank, "the secret of this federation");
    let network = network.timeout(Duration::from_secs(3)).connect()?;
    if rank > 0 {
        let trainer = Trainer::new(|_, _, model| {
            thread::sleep(Duration::from_millis(5));
            Ok((Arrays::new().with("w", &(&model.get::<f32>("w")? + 1.0)), 1))
        });
        return Clients::new(rank - 1..rank, [trainer]).join(&network);
    }
    println!("the server starts");
    let server = Server::new(Arrays::new().with("w", &[0f32]), 2).rounds(u64::MAX);
    let server = server.deadline(Duration::from_secs(1)).checkpoint("server.safetensors");
    let server = server.on_round(|round, model| {
        if round.failure.is_none() {
            println!("{} clients made {}", round.accepted.len(), model.get::<f32>("w")?[0]);
        }
        Ok(if fs::exists("go").unwrap() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    });
    server.serve(&network).map(drop)
}

#[test]
#[ignore = "needs network namespaces"]
fn a_federation_loses_no_round() {
    if !is_among_hosts() {
        return;
    }
    let hosts = ["host0", "host1", "host2"];
    let start = |job: Job, rank: usize| job.start(&entering(hosts[rank]), "soak:federation");
    let new = |rank: usize| start(Job::new().with("HETR_TEST_RANK", &rank.to_string()), rank);
    let (mut jobs, mut random) = (Vec::from_iter((0..3).map(new)), Rng::with_seed(2));
    // As a service manager would, it starts again whoever has ended.
    let recover = |jobs: &mut Vec<Job>| {
        let whole = |jobs: &[Job]| jobs[0].log().matches("2 clients made").count();
        let before = whole(jobs);
        let has_recovered = within(EVENTUALLY, || {
            for rank in 0..3 {
                if jobs[rank].process.as_mut().unwrap().try_wait().unwrap().is_some() {
                    let job = jobs.remove(rank);
                    jobs.insert(rank, start(job, rank));
                }
            }
            (whole(jobs) > before + 3).then_some(())
        });
        let logs = Vec::from_iter(jobs.iter().map(Job::log)).join("\n");
        assert!(has_recovered.is_some() && !logs.contains("panicked"), "{logs}");
    };
    recover(&mut jobs);
    for (_, fault) in faults() {
        let victim = random.usize(..3);
        let process = jobs[victim].starter();
        fault.strike(process, hosts[victim], &mut random);
        // Within the timeout, or beyond it.
        thread::sleep(Duration::from_millis(
            random.u64(..if fault == Fault::Kill { 50 } else { 5000 }),
        ));
        fault.mend(process, hosts[victim]);
        recover(&mut jobs);
    }
    fs::write(jobs[0].path("go"), "").unwrap();
    let jobs = Vec::from_iter(jobs.into_iter().map(Job::succeeds));
    // A round that was lost would be made again. Only a kill can keep one from being printed.
    let (log, mut made) = (jobs[0].log(), 0);
    for life in log.split("the server starts").map(|life| numbers_after(life, "clients made ")) {
        let (Some(&first), Some(&last)) = (life.first(), life.last()) else { continue };
        assert!((1..=2).contains(&(first - made)) && life == Vec::from_iter(first..=last), "{log}");
        made = last;
    }
    let saved = Arrays::read(jobs[0].path("server.safetensors")).unwrap();
    assert_eq!(saved.get::<f32>("w").unwrap()[0], made as f32);
}
