use std::collections::BTreeSet;

use super::*;

const ALL: [Partition; 6] = [
    Partition::Iid,
    Partition::Shards(200),
    Partition::Dirichlet(0.3),
    Partition::BalancedDirichlet(0.3),
    Partition::Labels(3),
    Partition::Unbalanced(1.0),
];

/// Of `len` samples whose label is their number modulo 5. It checks that each is in one part.
fn split(partition: Partition, len: usize, clients: usize, seed: u64) -> Vec<Vec<usize>> {
    let parts = partition.split((0..len).map(|row| row % 5), clients, seed).unwrap();
    let mut all = parts.concat();
    all.sort();
    assert_eq!(all, Vec::from_iter(0..len), "{partition:?}");
    assert!(parts.len() == clients && parts.iter().all(|part| !part.is_empty()), "{partition:?}");
    parts
}

fn labels(part: &[usize]) -> usize {
    BTreeSet::from_iter(part.iter().map(|row| row % 5)).len()
}

#[test]
fn a_thousand_samples_among_twenty_clients() {
    let [iid, shards, _, balanced, three, _] = ALL.map(|partition| split(partition, 1000, 20, 0));
    assert!(iid.iter().chain(&shards).all(|part| part.len() == 50));
    // The last class that a client got found it under the average size.
    let before_last = |part: &Vec<usize>| {
        let last = part.iter().map(|row| row % 5).max();
        part.iter().filter(|&row| Some(row % 5) < last).count()
    };
    assert!(balanced.iter().all(|part| before_last(part) < 50));
    assert!(three.iter().all(|part| labels(part) == 3));
    assert!(iid.iter().all(|part| labels(part) == 5));
    assert!(split(Partition::Shards(40), 1000, 20, 0).iter().all(|part| labels(part) <= 2));
}

#[test]
fn no_sample_is_lost_and_the_seed_decides() {
    let extremes =
        [Partition::Dirichlet(1e-9), Partition::Dirichlet(1e9), Partition::Unbalanced(1e9)];
    for partition in ALL.into_iter().chain(extremes) {
        for (len, clients) in [(1003, 7), (200, 200), (211, 2)] {
            assert_eq!(split(partition, len, clients, 1), split(partition, len, clients, 1));
            assert_ne!(split(partition, len, clients, 1), split(partition, len, clients, 2));
        }
    }
}

#[test]
fn the_draws_have_the_spread_that_was_asked_for() {
    let variance = |values: Vec<f64>| arr1(&values).var(0.0);
    let parts = split(Partition::Unbalanced(0.5), 100_000, 1000, 0);
    let spread = variance(parts.iter().map(|part| (part.len() as f64).ln()).collect()).sqrt();
    assert!((spread - 0.5).abs() < 0.04, "{spread}");
    // Of n Dirichlet shares, n times one has the variance (n - 1) / (n a + 1).
    for concentration in [0.5, 4.0] {
        let parts = Partition::Dirichlet(concentration).split(vec![0; 200_000], 2000, 0).unwrap();
        let found = variance(parts.iter().map(|part| part.len() as f64 / 100.0).collect());
        assert!((found * concentration - 1.0).abs() < 0.2, "{found}");
    }
}

#[test]
fn impossible_partitions_are_refused() {
    for (partition, clients, needs) in [
        (Partition::Iid, 0, "a client"),
        (Partition::Iid, 11, "a sample for each"),
        (Partition::Shards(2), 3, "a shard for each client"),
        (Partition::Dirichlet(f64::NAN), 2, "concentration"),
        (Partition::Labels(2), 2, "a client for every class"),
        (Partition::Labels(6), 2, "no more labels"),
        (Partition::Unbalanced(-1.0), 2, "deviation"),
    ] {
        let outcome = partition.split((0..10).map(|row| row % 5), clients, 0);
        assert_fails_with(outcome, &["10 samples of 5 classes", needs]);
    }
}
