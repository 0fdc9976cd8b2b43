//! `hetr::kvstore`, with workers and servers as threads that meet on loopback.

mod failures;
mod local;
pub mod scenarios;
mod snapshots;
mod trainer;

use std::thread::{self, JoinHandle};
use std::time::Duration;

use hetr::Number;
use hetr::kvstore::{Key, KvStore, KvStoreBuilder, Server};
use hetr::ndarray::{Array1, array};
use hetr::optim::Sgd;

use crate::common::assert_fails_with;

const SECRET: &str = "not a secret at all";

pub struct Servers {
    addresses: Vec<String>,
    threads: Vec<JoinHandle<hetr::Result<()>>>,
}

impl Servers {
    fn start(count: usize, prepare: impl Fn(Server, usize) -> Server) -> Self {
        let server = |at| prepare(Server::bind("127.0.0.1:0").unwrap().secret(SECRET), at);
        let servers = Vec::from_iter((0..count).map(server));
        Self {
            addresses: servers.iter().map(|server| server.address().to_string()).collect(),
            threads: servers.into_iter().map(|server| thread::spawn(|| server.run())).collect(),
        }
    }

    pub fn plain(count: usize) -> Self {
        Self::start(count, |server, _| server)
    }

    pub fn worker(&self, kind: &str, rank: usize, workers: usize) -> KvStoreBuilder {
        KvStore::builder(kind).servers(&self.addresses).rank(rank, workers).secret(SECRET)
    }

    /// What `work` returns on each rank. The servers must end well.
    pub fn run<R: Send>(self, workers: usize, work: impl Fn(&Self, usize) -> R + Sync) -> Vec<R> {
        let results = thread::scope(|scope| {
            let (servers, work) = (&self, &work);
            let all =
                Vec::from_iter((0..workers).map(|rank| scope.spawn(move || work(servers, rank))));
            all.into_iter().map(|worker| worker.join().unwrap()).collect()
        });
        self.threads.into_iter().for_each(|server| server.join().unwrap().unwrap());
        results
    }

    pub fn job<R: Send>(
        self,
        kind: &str,
        workers: usize,
        work: impl Fn(&mut KvStore) -> R + Sync,
    ) -> Vec<R> {
        self.run(workers, |servers, rank| {
            work(&mut servers.worker(kind, rank, workers).build().unwrap())
        })
    }
}

fn pulled<T: Number>(store: &mut KvStore, key: impl Into<Key>, len: usize) -> Vec<T> {
    let mut out = Array1::from_elem(len, T::zeroed());
    store.pull(key, &mut out).unwrap();
    out.to_vec()
}

#[test]
fn sums_go_by_rank_whatever_the_order_of_arrival() {
    for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1]] {
        let sums = Servers::plain(1).job("dist_sync", 3, |store| {
            store.init(0, &array![0f32]).unwrap();
            for rank in order {
                if rank == store.rank() {
                    store.push(0, &array![[1e8f32, 1.0, -1e8][rank]]).unwrap();
                }
                store.barrier().unwrap();
            }
            pulled::<f32>(store, 0, 1)
        });
        assert_eq!(sums, [[(1e8f32 + 1.0) - 1e8]; 3]);
    }
}

#[test]
fn a_round_counts_workers_and_keeps_the_rate_of_its_pushes() {
    Servers::plain(1).job("dist_sync", 2, |store| {
        store.init("w", &array![0f32]).unwrap();
        if store.rank() == 0 {
            store.set_optimizer(&Sgd::new(1.0)).unwrap();
            store.push("w", &array![1f32]).unwrap();
            store.set_learning_rate(100.0).unwrap();
            store.push("w", &array![2f32]).unwrap();
        }
        store.barrier().unwrap();
        if store.rank() == 1 {
            for (gradient, before) in [(4f32, 0f32), (8., -5.)] {
                assert_eq!(pulled::<f32>(store, "w", 1), [before]);
                store.push("w", &array![gradient]).unwrap();
            }
        }
        assert_eq!(pulled::<f32>(store, "w", 1), [-1005.]);
    });
}

#[test]
fn a_staleness_bound_holds_a_fast_worker_back() {
    Servers::plain(1).run(2, |servers, rank| {
        let mut store = servers.worker("dist_async", rank, 2).staleness(2).build().unwrap();
        store.init("counts", &array![0f32, 0.]).unwrap();
        store.set_optimizer(&Sgd::new(1.0)).unwrap();
        for step in 1..=10 {
            thread::sleep(Duration::from_millis(20 * rank as u64));
            store.push("counts", &Array1::from_shape_fn(2, |at| -f32::from(at == rank))).unwrap();
            let counts = pulled::<f32>(&mut store, "counts", 2);
            assert!(
                counts[rank] == step as f32 && counts[1 - rank] >= step as f32 - 2.0,
                "{counts:?}"
            );
        }
        store.finish().unwrap();
    });
}

#[test]
fn without_a_bound_no_one_waits() {
    Servers::plain(1).job("dist_async", 2, |store| {
        store.init("w", &array![0f32]).unwrap();
        assert_fails_with(store.push("w", &array![1f32]), &["key \"w\"", "without an optimizer"]);
        store.barrier().unwrap();
        if store.rank() == 0 {
            store.set_optimizer(&Sgd::new(1.0)).unwrap();
            (0..40).for_each(|_| store.push("w", &array![1f32]).unwrap());
            assert_eq!(pulled::<f32>(store, "w", 1), [-40.]);
        }
        store.barrier().unwrap();
    });
}
