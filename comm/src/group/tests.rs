use std::net::TcpListener;
use std::thread;

use super::*;
use crate::channel::connect;
use crate::{Receive, Transport};

const LONG: Duration = Duration::from_secs(20);

fn coordinator(size: usize, heartbeat_timeout: Duration) -> (Coordinator, Secret) {
    let (socket, secret) = (TcpListener::bind("127.0.0.1:0").unwrap(), Secret::random());
    (
        Coordinator::with_settings(
            socket,
            &secret,
            size,
            Settings { heartbeat_timeout, host_rank: None },
        )
        .unwrap(),
        secret,
    )
}

fn join(
    (coordinator, secret): &(Coordinator, Secret),
    rank: usize,
    size: usize,
) -> Result<Member, Failure> {
    Member::join(&coordinator.address().to_string(), secret, (rank, size), LONG, LONG)
}

fn on_each<R: Send>(size: usize, work: impl Fn(Member) -> R + Sync) -> Vec<R> {
    let (coordinator, work) = (&coordinator(size, LONG), &work);
    thread::scope(|scope| {
        let start = |rank| scope.spawn(move || work(join(coordinator, rank, size).unwrap()));
        let threads: Vec<_> = (0..size).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn messages_larger_than_the_sockets_hold_pass_round_a_ring() {
    let message =
        |rank: usize, len: usize| (0..len).map(|at| (at / 7 + rank) as u8).collect::<Vec<_>>();
    on_each(3, |member| {
        assert_eq!(member.local_place(), (member.rank(), 3));
        let (to, from) = ((member.rank() + 1) % 3, (member.rank() + 2) % 3);
        for len in [0, 5, 20 << 20] {
            let (mut transport, mut received) = (member.transport(false).unwrap(), vec![0; len]);
            let sent = message(member.rank(), len);
            transport.send_receive(Some((to, &sent)), Receive::fill(from, &mut received)).unwrap();
            assert!(received == message(from, len));
        }
    });
}

#[test]
fn all_agree_on_the_first_failure() {
    for (leaves, cause) in [(false, "out of cheese"), (true, LEFT_EARLY)] {
        let failures = on_each(3, |member| {
            let mut transport = member.transport(false).unwrap();
            if member.rank() == 1 {
                return (!leaves).then(|| member.abort(1, cause.into()));
            }
            // Rank 0 waits for 2, which waits for 1.
            let error =
                transport.send_receive(None, Receive::fill((member.rank() + 2) % 3, &mut [0]));
            Some(member.abort_on(&error.unwrap_err()))
        });
        let first = Failure { origin: Some((1, net::host_name())), cause: cause.into() };
        assert!(failures.iter().flatten().all(|failure| *failure == first), "{failures:?}");
    }
}

#[test]
fn a_member_without_heartbeats_is_named() {
    let job = coordinator(3, Duration::from_secs(1));
    let mute = connect(job.0.address(), &credentials(&job.1, "coordinator"), LONG).unwrap();
    let info = RankInfo { host: "far".into(), ..RankInfo::here() };
    mute.send(&Hello { rank: 2, size: 3, info }, &[]).unwrap();
    let failure = join(&job, 0, 3).err().unwrap().to_string();
    assert!(failure.starts_with("rank 2 on far failed: no heartbeat for 1s"), "{failure}");
}

#[test]
fn the_ranks_that_do_not_come_are_named() {
    let (coordinator, secret) = coordinator(3, LONG);
    let failure = Member::join(
        &coordinator.address().to_string(),
        &secret,
        (1, 3),
        LONG,
        Duration::from_millis(250),
    )
    .err();
    assert_eq!(failure.unwrap().to_string(), "of 3 ranks, [0, 2] did not come within 250ms");
}

#[test]
fn a_job_of_another_size_or_version_is_named() {
    let failure = join(&coordinator(2, LONG), 0, 1).err().unwrap();
    assert!(failure.cause.contains("sees a job of 1 ranks, not 2"), "{failure}");

    let job = coordinator(2, LONG);
    let old = Credentials::new(&job.1, "hetr 0.0.1+1 coordinator");
    assert!(connect(job.0.address(), &old, LONG).is_err());
    let failure = join(&job, 0, 2).err().unwrap();
    assert!(failure.cause.contains("speaks \"hetr 0.0.1+1 coordinator\""), "{failure}");
}
