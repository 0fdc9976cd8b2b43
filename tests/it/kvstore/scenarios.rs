//! What must hold with any number of workers and servers. [`crate::cluster`] runs these as processes.

use hetr::kvstore::{KvStore, RowSparse, Server};
use hetr::ndarray::{Array2, ArrayViewD, ArrayViewMutD, array, s};
use hetr::optim::Sgd;
use hetr::{Codec, f16};

use super::{Servers, pulled};
use crate::common::{assert_close, assert_fails_with, counting};

type Scenario = fn(&mut KvStore) -> hetr::Result<()>;

/// The name, the type of store, and the workers' part.
pub const SCENARIOS: [(&str, &str, Scenario); 3] = [
    ("updater", "dist_sync", updater),
    ("sync", "dist_sync", sync),
    ("async", "dist_async", unsynced),
];

pub fn prepared(server: Server, scenario: &str) -> Server {
    let add_twice =
        |_: &_, sum: ArrayViewD<f32>, mut stored: ArrayViewMutD<f32>| stored.scaled_add(2.0, &sum);
    if scenario == "updater" { server.updater(add_twice) } else { server }
}

fn updater(store: &mut KvStore) -> hetr::Result<()> {
    let (rank, n) = (store.rank() as f32, store.num_workers() as f32);
    for (key, shape) in [(3, [2, 3]), (99, [1200, 1200])] {
        let mut out = Array2::<f32>::zeros(shape);
        // Only the value of rank 0 counts.
        store.init(key, &Array2::from_elem(shape, 1.0 + 50.0 * rank))?;
        for round in [1f32, 2.] {
            store.push(key, &Array2::from_elem(shape, rank + 1.0))?;
            store.pull(key, &mut out)?;
            assert!(out == Array2::from_elem(shape, 1.0 + round * n * (n + 1.0)), "{out}");
        }
    }
    store.set_compression(Codec::TwoBit { threshold: 0.5 })?;
    for (key, shape) in [(4, [2, 3]), (100, [1200, 1200])] {
        let (mut out, before) = (Array2::<f32>::zeros(shape), store.bytes_pushed());
        store.init(key, &out)?;
        for (pushed, expected) in [(0.4f32, 0.0), (0.1, n), (0.2, n), (0.3, 2.0 * n)] {
            store.pushpull(key, &Array2::from_elem(shape, pushed), &mut out)?;
            assert!(out == Array2::from_elem(shape, expected), "after {pushed}: {out}");
        }
        let (bytes, least) = (store.bytes_pushed() - before, out.len() as u64);
        assert!((least..least + 1000).contains(&bytes), "{bytes}");
    }
    Ok(())
}

fn sync(store: &mut KvStore) -> hetr::Result<()> {
    let (rank, n) = (store.rank(), store.num_workers());
    let (own, all) = ((rank + 1) as f32, (n * (n + 1) / 2) as f32);

    // Strides, on the way in and out.
    let (mut held, mut sum) =
        (array![[0f32, 1., 2.], [3., 4., 5.]] * own, Array2::<f32>::zeros([2, 3]));
    store.init("turned", held.t())?;
    store.pushpull("turned", held.t(), sum.view_mut().reversed_axes())?;
    assert_eq!(sum, array![[0., 1., 2.], [3., 4., 5.]] * all);
    store.init("column", held.column(1))?;
    store.pull("column", held.column_mut(1))?;
    assert_eq!(held, array![[0., 1., 2. * own], [3. * own, 4., 5. * own]]);

    // Integers are exact and have no mean, and that of f16 is formed in f32.
    let (large, halves) = ((1i64 << 53) + 1, array![40000f32, 2f32.powi(-24)].mapv(f16::from_f32));
    store.init("ints", &array![0i64])?;
    assert_fails_with(store.push_mean("ints", &array![large], 1.0), &["\"ints\"", "no mean"]);
    store.push("ints", &array![large])?;
    assert_eq!(pulled::<i64>(store, "ints", 1), [large * n as i64]);
    store.init("halves", &halves.mapv(|_| f16::ZERO))?;
    store.push_mean("halves", &halves, 1.0)?;
    assert_eq!(pulled::<f16>(store, "halves", 2), halves.to_vec());

    // One key, and new buffers.
    store.init("name", &array![0f32, 0.])?;
    for scale in [1f32, 10.] {
        store.push("name", &(array![2. * own - 1., 2. * own] * scale))?;
        assert_eq!(
            pulled::<f32>(store, "name", 2),
            [(2. * all - n as f32) * scale, 2. * all * scale]
        );
    }
    assert_fails_with(
        store.push("name", &array![1f32, 2., 3.]),
        &["\"name\" is f32[2], not f32[3]"],
    );

    // A new rate reaches the server.
    store.init("w", &array![1f32])?;
    store.set_optimizer(&Sgd::new(0.1))?;
    for expected in [0.9, 0.89] {
        store.push("w", &array![1.0 / n as f32])?;
        assert_close(&[pulled::<f32>(store, "w", 1)[0].into()], &[expected]);
        store.set_learning_rate(0.01)?;
    }

    // Rows of a key that is spread over the servers, with distinct values.
    store.set_learning_rate(1.0)?;
    let mut table = counting(&[1001, 1000]).into_dimensionality::<hetr::ndarray::Ix2>().unwrap();
    store.init("table", &table)?;
    let before = store.bytes_pushed();
    store.push(
        "table",
        &RowSparse::new(1001, [1000, 500 + rank, 1000], Array2::from_elem([3, 1000], own))?,
    )?;
    assert!(store.bytes_pushed() - before < 9000);
    table.row_mut(1000).mapv_inplace(|value| value - 2.0 * all);
    (0..n).for_each(|rank| table.row_mut(500 + rank).mapv_inplace(|x| x - (rank + 1) as f32));
    let some = store.row_sparse_pull::<f32>("table", [1000, 0, 500, 1000])?;
    assert_eq!(some.values(), table.slice(s![..;500, ..]).into_dyn());
    let mut whole = Array2::<f32>::zeros([1001, 1000]);
    store.pull("table", &mut whole)?;
    assert!(whole == table);

    // Ranks with 2, 1, 0 and 0 batches.
    store.init("uneven", &array![0f32])?;
    for gradient in [&[2f32, 6.][..], &[4.], &[], &[]][rank] {
        store.push_mean("uneven", &array![*gradient], 1.0)?;
        pulled::<f32>(store, "uneven", 1);
    }
    store.finish()?;
    assert_eq!(pulled::<f32>(store, "uneven", 1), [if n > 1 { -3.0 - 6.0 } else { -2.0 - 6.0 }]);
    Ok(())
}

fn unsynced(store: &mut KvStore) -> hetr::Result<()> {
    store.init("w", &array![0f32])?;
    store.set_optimizer(&Sgd::new(0.5))?;
    (0..10).try_for_each(|_| store.push("w", &array![1f32]))?;
    store.finish()?;
    assert_eq!(pulled::<f32>(store, "w", 1), [-5.0 * store.num_workers() as f32]);
    Ok(())
}

#[test]
fn scenarios_hold_among_threads() {
    for (name, kind, scenario) in SCENARIOS {
        Servers::start(3, |server, _| prepared(server, name))
            .job(kind, 2, |store| scenario(store).unwrap());
    }
}
