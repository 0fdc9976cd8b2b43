//! What outlasts a server.

use std::fs;
use std::path::Path;

use hetr::data::Arrays;
use hetr::ndarray::Array2;
use hetr::optim::Adam;

use super::*;

/// Never to be rewritten: every release must open it.
const FIXTURE: &[u8] = include_bytes!("../fixtures/kvstore-v1.safetensors");

fn saving_to(path: &Path) -> Servers {
    Servers::start(1, |server, _| server.snapshot(path, Duration::ZERO))
}

/// Taken after one round, when only rank 0 has pushed to the second.
fn snapshot_in_mid_round(folder: &Path) -> Vec<u8> {
    let path = folder.join("new folder/live");
    let mut copies = saving_to(&path).job("dist_sync", 2, |store| {
        store.init("w", &array![1f32, 2.]).unwrap();
        store.set_optimizer(&Sgd::new(1.0).momentum(0.5)).unwrap();
        (store.rank()..2).for_each(|_| store.push("w", &array![1f32, 1.]).unwrap());
        store.barrier().unwrap();
        (fs::read(&path).unwrap(), store.barrier().unwrap()).0
    });
    copies.remove(0)
}

#[test]
fn a_server_goes_on_from_a_snapshot_of_this_or_the_first_version() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("snapshot");
    let released = include_bytes!("../fixtures/release/kvstore.safetensors");
    for snapshot in [snapshot_in_mid_round(folder.path()), FIXTURE.into(), released.into()] {
        fs::write(&path, snapshot).unwrap();
        saving_to(&path).job("dist_sync", 2, |store| {
            store.init("w", &array![7f32, 7.]).unwrap();
            assert_eq!(store.resume("w").unwrap(), 2 - store.rank() as u64);
            store.rewind("w", 0).unwrap();
            (0..2).for_each(|_| store.push("w", &array![1f32, 1.]).unwrap());
            assert_eq!(pulled::<f32>(store, "w", 2), [1. - 2. - 3., 2. - 2. - 3.]);
            store.finish().unwrap();
        });
        // Another job takes the value and the velocity.
        saving_to(&path).job("dist_async", 1, |store| {
            assert_fails_with(
                store.init("w", &array![0f32]),
                &["\"w\" is f32[2], and rank 0 makes it f32[1]"],
            );
            store.init("w", &array![7f32, 7.]).unwrap();
            assert_eq!(store.resume("w").unwrap(), 0);
            store.set_optimizer(&Sgd::new(2.0).momentum(0.5)).unwrap();
            store.push("w", &array![0f32, 0.]).unwrap();
            assert_eq!(pulled::<f32>(store, "w", 2), [-7., -6.]);
        });
    }
}

#[test]
fn a_newer_or_damaged_snapshot_is_refused_and_kept() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("snapshot");
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        let outcome = saving_to(&path).threads.remove(0).join().unwrap();
        assert_eq!(fs::read(&path).unwrap(), bytes);
        outcome
    };
    let mut newer = FIXTURE.to_vec();
    newer[FIXTURE.windows(11).position(|window| window == br#""version":""#).unwrap() + 11] = b'2';
    assert_fails_with(refusal(&newer), &["snapshot", "version 2", "only version 1"]);
    assert_fails_with(refusal(&FIXTURE[..FIXTURE.len() - 1]), &["cut short"]);
    let checkpoint = include_bytes!("../fixtures/checkpoint-v1.safetensors");
    assert_fails_with(refusal(checkpoint), &["not the snapshot of a parameter server"]);
    for at in (0..FIXTURE.len()).step_by(7) {
        let mut damaged = FIXTURE.to_vec();
        damaged[at] ^= 0x11;
        assert_fails_with(refusal(&damaged), &["snapshot"]);
    }
}

#[test]
fn optimizer_state_moves_to_another_number_of_servers() {
    let folder = tempfile::tempdir().unwrap();
    let (path, shape) = (folder.path().join("state.safetensors"), [1000, 1000]);
    let gradient = |step: f32| Array2::from_shape_fn(shape, |(row, _)| row as f32 - 400.0 * step);
    let step = |store: &mut KvStore, number| {
        let mut weights = Array2::<f32>::zeros(shape);
        store.set_optimizer(&Adam::new(0.1)).unwrap();
        store.pushpull("w", &gradient(number), &mut weights).unwrap();
        weights
    };
    let runs = Servers::plain(2).job("dist_sync", 1, |store| {
        store.init("w", &Array2::<f32>::zeros(shape)).unwrap();
        let first = step(store, 1.0);
        store.save_optimizer_states(&path).unwrap();
        [first, step(store, 2.0)]
    });
    let ([first, second], saved) = (&runs[0], Arrays::read(&path).unwrap());
    assert!((saved.get::<f32>("w/adam.m").unwrap()[[999, 0]] - 59.9).abs() < 1e-4);
    Servers::plain(3).job("dist_sync", 1, |store| {
        assert_fails_with(store.load_optimizer_states(&path), &["is the state of no key"]);
        store.init("w", first).unwrap();
        store.load_optimizer_states(&path).unwrap();
        assert!(step(store, 2.0) == *second);
    });
}

#[test]
fn a_job_brings_its_own_optimizer_to_the_snapshot_of_a_crash() {
    let folder = tempfile::tempdir().unwrap();
    let (path, mut snapshot) = (folder.path().join("snapshot"), None);
    for (rates, expected) in [(&[1.0, 100.0][..], -100.0), (&[0.5], -100.5)] {
        snapshot.iter().for_each(|bytes| fs::write(&path, bytes).unwrap());
        let mut copies = saving_to(&path).job("dist_sync", 1, |store| {
            store.init("w", &array![0f32]).unwrap();
            rates.iter().for_each(|&rate| store.set_optimizer(&Sgd::new(rate)).unwrap());
            store.push("w", &array![1f32]).unwrap();
            assert_eq!(pulled::<f32>(store, "w", 1), [expected]);
            fs::read(&path).unwrap()
        });
        snapshot = copies.pop();
    }
}

#[test]
fn the_log_has_every_push_that_has_returned_and_a_torn_end_does_no_harm() {
    let (live, crashed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let rarely = |folder: &Path| {
        let path = folder.join("snapshot");
        Servers::start(1, |server, _| server.snapshot(&path, Duration::from_secs(600)))
    };
    let sgd = Sgd::new(1.0).momentum(0.5);
    rarely(live.path()).job("dist_sync", 1, |store| {
        store.init("w", &array![0f32]).unwrap();
        store.set_optimizer(&sgd).unwrap();
        [1f32, 2.].iter().for_each(|&gradient| store.push("w", &array![gradient]).unwrap());
        // What a server that is killed now leaves, in the middle of its next record.
        for file in fs::read_dir(&live).unwrap().map(Result::unwrap) {
            let mut bytes = fs::read(file.path()).unwrap();
            bytes.extend(file.path().extension().map_or(&[][..], |_log| &[9, 0]));
            fs::write(crashed.path().join(file.file_name()), bytes).unwrap();
        }
    });
    rarely(crashed.path()).job("dist_sync", 1, |store| {
        store.init("w", &array![7f32]).unwrap();
        assert_eq!((store.resume("w").unwrap(), pulled::<f32>(store, "w", 1)), (2, vec![-3.5]));
        store.set_optimizer(&sgd).unwrap();
        store.push("w", &array![0f32]).unwrap();
        assert_eq!(pulled::<f32>(store, "w", 1), [-3.5 - 1.25]);
    });
    assert_eq!(fs::read_dir(&crashed).unwrap().count(), 1, "a job that is over leaves no log");
}
