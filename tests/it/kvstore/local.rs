//! Stores inside one process.

use hetr::kvstore::RowSparse;
use hetr::ndarray::{Array2, ArrayD, ArrayViewD, ArrayViewMutD, arr0};
use hetr::optim::{Adam, AdamW, Optimizer, Schedule};
use hetr::{Codec, Graph, Transformer};

use super::*;
use crate::common::{assert_close, noise};

fn all(value: f32) -> Array2<f32> {
    Array2::from_elem([4, 4], value)
}

fn zeroed(kind: &str) -> KvStore {
    let mut store = KvStore::create(kind).unwrap();
    store.init(3, &all(0.)).unwrap();
    store.init([5, 7, 11], [&all(0.); 3]).unwrap();
    store
}

/// Pulls to two devices each.
#[track_caller]
fn assert_holds(store: &mut KvStore, keys: &[i32], expected: f32) {
    let mut outputs = vec![[all(-1.), all(-1.)]; keys.len()];
    store.pull(keys, Vec::from_iter(outputs.iter_mut().map(|pair| pair.each_mut()))).unwrap();
    assert_eq!(outputs, vec![[all(expected), all(expected)]; keys.len()]);
}

#[test]
fn a_sum_replaces_the_value_or_goes_to_the_updater() -> hetr::Result<()> {
    for kind in ["local", "device", "local_allreduce_cpu", "nccl"] {
        let (mut store, list) = (zeroed(kind), [5, 7, 11]);
        assert_eq!((store.kind(), store.rank(), store.num_workers()), (kind, 0, 1));
        store.init(1, &all(4.))?;
        assert_holds(&mut store, &[1], 4.);
        store.push(3, &all(1.))?;
        assert_holds(&mut store, &[3], 1.);
        store.push(list, [&all(4.); 3])?;
        assert_holds(&mut store, &list, 4.);
        store.push(3, [&all(1.); 4])?;
        assert_holds(&mut store, &[3], 4.);
        store.push(list, [[&all(2.); 4]; 3])?;
        assert_holds(&mut store, &list, 8.);

        let mut store = zeroed(kind);
        store.set_updater(|_, sum: ArrayViewD<f32>, mut stored: ArrayViewMutD<f32>| {
            stored += &sum
        })?;
        store.push(3, [&all(1.); 4])?;
        assert_holds(&mut store, &[3], 4.);
        (0..4).try_for_each(|_| store.push(list, [[&all(1.); 4]; 3]))?;
        assert_holds(&mut store, &list, 16.);
        store.barrier()?;
    }
    Ok(())
}

#[test]
fn mistakes_are_named_and_change_nothing() {
    assert_fails_with(KvStore::create("dist_synk"), &["\"dist_synk\"", "dist_sync"]);
    assert_fails_with(KvStore::create("dist_sync"), &["hetr launch"]);
    assert_fails_with(KvStore::builder("local").staleness(1).build(), &["dist_async"]);
    let (mut store, one) = (zeroed("Local"), all(1.));
    assert_fails_with(store.init([2, 3], [&one; 2]), &["key 3 is initialised already"]);
    assert_fails_with(store.pull(2, &mut all(0.)), &["key 2 is not initialised"]);
    assert_fails_with(store.init("w", &one), &["key \"w\"", "integers or strings"]);
    assert_fails_with(store.push([3, 4], [&one; 2]), &["key 4 is not initialised"]);
    assert_fails_with(store.push([3, 3], [&one; 2]), &["key 3 is twice"]);
    assert_fails_with(store.push([3, 5], [&one; 3]), &["2 keys came with 3 arrays"]);
    assert_fails_with(
        store.push(3, &Array2::<f32>::ones([2, 8])),
        &["3 is f32[4, 4], not f32[2, 8]"],
    );
    assert_fails_with(store.pull(3, &mut Array2::<i32>::ones([4, 4])), &["not i32[4, 4]"]);
    assert_fails_with(store.row_sparse_pull::<f32>(3, [4]), &["key 3", "no row 4"]);
    assert_fails_with(RowSparse::new(4, [4], array![[1f32]]), &["no row 4"]);
    assert_fails_with(store.set_compression(Codec::OneBit), &["does not compress"]);
    assert_fails_with(store.set_learning_rate(0.1), &["set_optimizer"]);
    assert_fails_with(store.set_optimizer(&Sgd::new(-1.0)), &["cannot be -1"]);
    assert_fails_with(store.set_optimizer(&Sgd::new(1.0).clip_norm(1.0)), &["clip_norm"]);
    store.set_updater(|_, _: ArrayViewD<f64>, _| {}).unwrap();
    assert_fails_with(store.push(3, &one), &["key 3", "the updater takes f64"]);
    assert_holds(&mut store, &[3, 5], 0.);

    store.set_updater(|_, _: ArrayViewD<f32>, _| panic!("as planned")).unwrap();
    assert_fails_with(store.push(3, &one), &["key 3", "the updater panicked"]);
    assert_holds(&mut store, &[5], 0.);
}

#[test]
fn each_device_has_a_residual_of_its_own() -> hetr::Result<()> {
    let mut store = KvStore::create("device")?;
    store.set_compression(Codec::TwoBit { threshold: 0.5 })?;
    store.init(0, &array![0.1f32, 0.2, 0.3, 0.4])?;
    assert_eq!(pulled::<f32>(&mut store, 0, 4), [0.1, 0.2, 0.3, 0.4]);
    store.push(0, [&array![0.7f32, -0.6, 0.2, 2.], &array![0f32, 0., 0.4, 0.]])?;
    assert_eq!(pulled::<f32>(&mut store, 0, 4), [0.5, -0.5, 0., 0.5]);
    store.push(0, [&array![0.35f32, 0., 0.2, 0.], &array![0f32, 0., 0.2, 0.]])?;
    assert_eq!(pulled::<f32>(&mut store, 0, 4), [0.5, 0., 0.5, 0.5]);
    Ok(())
}

#[test]
fn rows_are_pushed_and_pulled_by_themselves() -> hetr::Result<()> {
    let mut store = KvStore::create("local")?;
    store.init("t", &RowSparse::new(4, [3, 1], array![[3f32, 30.], [1., 10.]])?)?;
    let some = store.row_sparse_pull::<f32>("t", [3, 0, 3])?;
    assert_eq!(some.rows(), [0, 3]);
    assert_eq!(some.to_dense(), array![[0., 0.], [0., 0.], [0., 0.], [3., 30.]].into_dyn());
    assert_eq!(store.row_sparse_pull::<f32>("t", [])?.to_dense(), ArrayD::<f32>::zeros(vec![4, 2]));

    // Momentum moves no row that a push lacks.
    store.set_optimizer(&Sgd::new(1.0).momentum(0.5))?;
    for rows in [vec![1, 2], vec![], vec![1]] {
        let gradient = RowSparse::new(4, rows.clone(), Array2::<f32>::ones([rows.len(), 2]))?;
        store.push("t", [&gradient; 2])?;
    }
    let expected = array![[0., 0.], [1. - 2. - 3., 10. - 2. - 3.], [-2., -2.], [3., 30.]];
    assert_eq!(store.row_sparse_pull::<f32>("t", 0..4)?.to_dense(), expected.into_dyn());

    // A table of 4 GB takes memory for the rows in use.
    store.init("huge", &RowSparse::new(1 << 26, [], Array2::<f32>::zeros([0, 16]))?)?;
    store.push("huge", &RowSparse::new(1 << 26, [1 << 25], Array2::<f32>::ones([1, 16]))?)?;
    assert_eq!(store.row_sparse_pull::<f32>("huge", [7, 1 << 25])?.values().sum(), -16.0);

    store.init("scalar", &arr0(1f64))?;
    store.init("empty", &Array1::<f32>::zeros(0))?;
    let mut scalar = arr0(0f64);
    store.pushpull("scalar", &arr0(3f64), &mut scalar)?;
    store.push("empty", &Array1::<f32>::zeros(0))?;
    assert_eq!(scalar, arr0(-2.0));
    Ok(())
}

/// The graph's optimizers are compared with PyTorch's elsewhere.
#[test]
fn optimizers_step_as_they_do_in_a_graph() -> hetr::Result<()> {
    let optimizers: [Box<dyn Optimizer>; 3] = [
        Box::new(Sgd::new(Schedule::steps(0.1, 0.5, [2])).nesterov(0.9).weight_decay(0.1)),
        Box::new(Adam::new(0.01).scale_rate("layer", 3.0)),
        Box::new(AdamW::new(Schedule::cosine(0.1, 0.0, 4).warm_up(2)).scale_decay("*.w", 0.0)),
    ];
    // More than one call of the store's kernel.
    let len = 70_001;
    for optimizer in optimizers {
        let (g, hetr, mut store) = (Graph::new(), Transformer::new(), KvStore::create("local")?);
        let (axis, first) = (g.axis("i", len), noise(&[len], 0));
        let x = g.input::<f64>("x", axis);
        let both =
            ["layer.w", "b"].map(|name| (g.variable_from(name, g.constant(&first, axis)), x * 0.5));
        let step = hetr.computation(optimizer.updates(&both))?;
        store.init(["layer.w", "b"], [&first; 2])?;
        store.set_optimizer(&optimizer)?;
        store.set_gradient_scale(0.5)?;
        for gradient in (1..4).map(|seed| noise(&[len], seed)) {
            step.run([x.feed(&gradient)])?;
            store.push(["layer.w", "b"], [&gradient; 2])?;
        }
        for (w, _) in both {
            assert_close(
                &pulled(&mut store, w.name(), len),
                hetr.get::<f64>(w)?.as_slice().unwrap(),
            );
        }
    }
    Ok(())
}
