//! A batch norm's running statistics, on workers that each have their own samples.

use hetr::collective::{DistributedOptimizer, Group};
use hetr::data::{Arrays, Loader};
use hetr::kvstore::Trainer;
use hetr::ndarray::Array2;
use hetr::nn::BatchNorm;
use hetr::optim::Sgd;
use hetr::train::{Fit, Learner};
use hetr::{Graph, Transformer};

use crate::common::assert_close;
use crate::kvstore::Servers;

/// The running mean and variance after two steps, in which rank `r` has the samples `r` and `3r`.
fn statistics<'a>(rank: usize, learner: impl Learner<'a>) -> Vec<f64> {
    let (g, hetr) = (Graph::new(), Transformer::new());
    let axes = [g.open_axis("batch"), g.axis("feature", 1)];
    let normal = BatchNorm::new("norm", axes[1]).momentum(0.5).apply(g.input::<f32>("x", axes));
    let x = Array2::from_shape_fn((2, 1), |(row, _)| (rank * (1 + 2 * row)) as f32);
    let fit = Fit::new((normal * normal).mean(axes), learner).loader(Loader::new(2)).epochs(2);
    fit.quiet().run(&hetr, &Arrays::new().with("x", &x)).unwrap();
    let read = |name| f64::from(hetr.get::<f32>(g.tensor(name).unwrap()).unwrap()[0]);
    ["norm.running_mean", "norm.running_var"].map(read).into()
}

/// The means of the ranks are 0, 2 and 4, and their variances 0, 2 and 8.
const EXPECTED: [f64; 2] = [0.75 * 2.0, 0.25 + 0.75 * 10.0 / 3.0];

#[test]
fn a_group_averages_them() {
    let work =
        |group: &Group| statistics(group.rank(), DistributedOptimizer::new(group, Sgd::new(0.1)));
    for own in Group::builder().on_threads(3, work).unwrap() {
        assert_close(&own, &EXPECTED);
    }
}

#[test]
fn a_synchronous_store_averages_them() {
    for (on_store, rejoin) in [(true, 0), (false, 0), (true, 60)] {
        Servers::plain(2).run(3, |servers, rank| {
            let builder = servers.worker("dist_sync", rank, 3);
            let mut store =
                builder.rejoin_timeout(std::time::Duration::from_secs(rejoin)).build().unwrap();
            let trainer = Trainer::new(&mut store, Sgd::new(0.1)).update_on_kvstore(on_store);
            assert_close(&statistics(rank, trainer), &EXPECTED);
        });
    }
}

#[test]
fn the_workers_of_an_asynchronous_store_end_with_the_same() {
    let all = Servers::plain(1)
        .job("dist_async", 3, |store| statistics(store.rank(), Trainer::new(store, Sgd::new(0.1))));
    assert!(all.iter().all(|own| *own == all[0]) && all[0] != [0.0, 1.0], "{all:?}");
}
