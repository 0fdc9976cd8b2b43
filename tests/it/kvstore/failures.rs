//! Workers that disagree, are slow or do not belong.

use hetr::ndarray::{ArrayD, ArrayViewD, ArrayViewMutD};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn both_ranks_see_both_types_and_can_try_again() {
    Servers::plain(2).job("dist_sync", 2, |store| {
        let (rank, zeros) = (store.rank(), |shape: &[usize]| ArrayD::<f32>::zeros(shape));
        let outcome = store.init("k", &zeros(&[4 + rank]));
        assert_fails_with(outcome, &["key \"k\" is f32[4] on rank 0, but f32[5] on rank 1"]);
        assert_fails_with(
            store.init("k", &zeros(&[2 + rank, 3 - rank])),
            &["f32[2, 3]", "f32[3, 2]"],
        );
        let outcome =
            if rank == 0 { store.init("k", &array![0f32]) } else { store.init("k", &array![0]) };
        assert_fails_with(outcome, &["f32[1] on rank 0", "i32[1] on rank 1"]);
        store.init("k", &zeros(&[1])).unwrap();
        assert_fails_with(store.init("k", &zeros(&[1])), &["\"k\" is initialised already"]);
        assert_fails_with(store.pull("j", &mut zeros(&[1])), &["\"j\" is not initialised"]);
    });
}

#[test]
fn workers_that_wait_for_each_other_see_both_calls() {
    // Keys 0 and 1 have a server each.
    for other in [None, Some(1)] {
        Servers::plain(2).job("dist_sync", 2, |store| {
            store.init([0, 1], [&array![0f32]; 2]).unwrap();
            let outcome = match [Some(0), other][store.rank()] {
                Some(key) => store.pushpull(key, &array![1f32], &mut array![0f32]),
                None => store.barrier(),
            };
            let second =
                if other.is_some() { "rank 1 in the pull of key 1" } else { "rank 1 in barrier 1" };
            assert_fails_with(
                outcome,
                &["wait for each other", "rank 0 in the pull of key 0", second],
            );
        });
    }
}

#[test]
fn slow_is_not_dead() {
    let slowly = |_: &_, sum: ArrayViewD<f32>, mut stored: ArrayViewMutD<f32>| {
        thread::sleep(3 * SECOND);
        stored += &sum;
    };
    Servers::start(1, |server, _| server.updater(slowly)).run(2, |servers, rank| {
        let mut store =
            servers.worker("dist_sync", rank, 2).heartbeat_timeout(2 * SECOND).build().unwrap();
        store.init(0, &array![0f32]).unwrap();
        thread::sleep(3 * SECOND * rank as u32);
        store.push(0, &array![1f32]).unwrap();
        assert_eq!(pulled::<f32>(&mut store, 0, 1), [2.]);
    });
}

#[test]
fn a_worker_that_never_comes_or_has_left_is_named() {
    let mut servers = Servers::plain(1);
    let mut alone = servers.worker("dist_sync", 0, 2).start_timeout(SECOND).build().unwrap();
    let parts = ["rank 1 has not come within 1s", "rank 0 waits for it in the init of key 7"];
    assert_fails_with(alone.init(7, &array![0f32]), &parts);
    drop(alone);
    assert_fails_with(servers.threads.remove(0).join().unwrap(), &parts[..1]);

    Servers::plain(1).job("dist_sync", 2, |store| {
        if store.rank() == 0 {
            assert_fails_with(store.barrier(), &["rank 1 on", "without `finish`", "barrier 1"]);
        }
    });
}

#[test]
fn a_caller_that_does_not_belong_is_refused_and_harms_no_one() {
    let servers = Servers::plain(2);
    let worker = |kind, workers| servers.worker(kind, 0, workers).heartbeat_timeout(2 * SECOND);
    let mut store = worker("dist_sync", 1).build().unwrap();
    store.init(0, &array![3f32]).unwrap();
    let stranger = worker("dist_sync", 1).secret("another long secret").build();
    assert_fails_with(stranger, &["rank 0 cannot use server 0", "different secrets"]);
    assert_fails_with(worker("dist_async", 1).build(), &["1 synchronous", "1 asynchronous"]);
    assert_fails_with(worker("dist_sync", 2).build(), &["for 1 synchronous", "for 2 synchronous"]);
    let swapped = worker("dist_sync", 1).servers(servers.addresses.iter().rev()).build();
    assert_fails_with(swapped, &["it is server 1 of 2", "not server 0 of 2"]);
    assert_fails_with(worker("dist_sync", 1).build(), &["another rank 0 is there already"]);
    assert_fails_with(worker("dist_sync", 1).servers(["127.0.0.1"]).build(), &["HOST:PORT"]);
    assert_fails_with(worker("dist_sync", 1025).build(), &["at most 1024"]);
    assert_eq!(pulled::<f32>(&mut store, 0, 1), [3.]);
}

#[test]
fn a_second_store_is_refused_and_not_taken_for_a_repeat() {
    Servers::plain(1).run(2, |servers, rank| {
        let mut store = servers.worker("dist_sync", rank, 2).build().unwrap();
        store.finish().unwrap();
        if rank == 0 {
            drop(store);
            assert_fails_with(servers.worker("dist_sync", 0, 2).build(), &["serve only one store"]);
        }
        // The server stays for as long as rank 1 does.
        static BOTH: std::sync::Barrier = std::sync::Barrier::new(2);
        BOTH.wait();
    });
}
