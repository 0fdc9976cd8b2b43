//! Training through a store, against one transformer that sees all the samples.

use hetr::data::{Arrays, Loader};
use hetr::kvstore::Trainer;
use hetr::nn::{Embedding, Linear};
use hetr::optim::{AdamW, Optimizer};
use hetr::train::{Fit, share_of};
use hetr::{Graph, Init, Tensor, Transformer};

use super::*;
use crate::common::{array, assert_close};

const WORDS: usize = 1000;

fn samples() -> Arrays {
    let words = array(&[17], (0..).map(|at: i64| at * at * 37 % 11 * 90));
    Arrays::new().with("x", &words).with("y", &array(&[17], (0..).map(|at: i64| at % 3)))
}

/// The loss, and the table of an embedding.
fn model(g: &Graph) -> (Tensor<'_>, Tensor<'_>) {
    let (batch, feature, class) = (g.open_axis("batch"), g.axis("feature", 8), g.axis("class", 3));
    let features =
        Embedding::new("words", g.axis("word", WORDS), feature).apply(g.input::<i64>("x", batch));
    let logits = Linear::new("out", feature, class).apply(features);
    let loss = logits.cross_entropy(g.input::<i64>("y", batch), class).mean(batch);
    (
        loss,
        loss.parameters()
            .into_iter()
            .find(|parameter| parameter.name().starts_with("words"))
            .unwrap(),
    )
}

fn weights(hetr: &Transformer, loss: Tensor) -> Vec<f64> {
    loss.parameters().into_iter().flat_map(|w| hetr.get::<f32>(w).unwrap()).map(f64::from).collect()
}

/// In steps of 6 samples in all, of which the last is uneven.
fn trained<'a, L: hetr::train::Learner<'a>>(
    (rank, workers): (usize, usize),
    learner: impl FnOnce(Tensor) -> L,
) -> Vec<f64> {
    let (g, hetr, data) = (Graph::new(), Transformer::new(), samples());
    let (loss, table) = model(&g);
    let fit = Fit::new(loss, learner(table)).loader(Loader::new(6 / workers)).epochs(2).quiet();
    fit.run(&hetr, &share_of(&data, rank, workers)).unwrap();
    weights(&hetr, loss)
}

#[test]
fn workers_train_like_one_device_wherever_the_optimizer_runs() {
    let expected = trained((0, 1), |_| AdamW::new(0.05));
    for (on_store, rejoin) in [(true, 0), (false, 0), (true, 60)] {
        Servers::plain(2).run(3, |servers, rank| {
            let store =
                servers.worker("dist_sync", rank, 3).rejoin_timeout(Duration::from_secs(rejoin));
            let store = &mut store.build().unwrap();
            let trainer = Trainer::new(store, AdamW::new(0.05)).update_on_kvstore(on_store);
            assert_close(&trained((rank, 3), |_| trainer), &expected);
        });
    }
    let mut local = KvStore::create("local").unwrap();
    assert_close(&trained((0, 1), |_| Trainer::new(&mut local, AdamW::new(0.05))), &expected);
    Servers::plain(1).job("dist_async", 1, |store| {
        assert_close(&trained((0, 1), |_| Trainer::new(store, AdamW::new(0.05))), &expected);
    });
}

#[test]
fn a_sparse_table_trains_alike_for_the_price_of_its_rows() {
    let expected = trained((0, 1), |_| Sgd::new(0.5));
    for is_weight in [false, true] {
        Servers::plain(2).job("dist_sync", 2, |store| {
            let (place, trainer) = ((store.rank(), 2), Trainer::new(store, Sgd::new(0.5)));
            let marked = |table: Tensor| {
                if is_weight {
                    trainer.sparse_weight(table)
                } else {
                    trainer.sparse_gradient(table)
                }
            };
            assert_close(&trained(place, marked), &expected);
            assert!(store.bytes_pushed() < (WORDS * 8) as u64, "{}", store.bytes_pushed());
        });
    }
}

#[test]
fn a_loop_of_ones_own_may_have_uneven_batches() {
    Servers::plain(1).job("dist_sync", 3, |store| {
        let (g, hetr, rank) = (Graph::new(), Transformer::new(), store.rank());
        let (x, w) =
            (g.input::<f32>("x", []), g.variable::<f32>("w", [], Init::Constant(rank as f64)));
        let mut steps = Trainer::new(store, Sgd::new(1.0)).start(&hetr, x * w).unwrap();
        let gradients = hetr.computation(steps.gradients()).unwrap();
        for &value in [&[2f32, 6.][..], &[4.], &[]][rank] {
            steps.step(&gradients.run([x.feed(&hetr::ndarray::arr0(value))]).unwrap(), 1).unwrap();
        }
        steps.finish().unwrap();
        assert_eq!(hetr.get::<f32>(w).unwrap().sum(), -3.0 - 6.0);
    });
}

#[test]
fn update_on_kvstore_follows_the_table() {
    // The type, what is special, and the outcome when it is unset, true and false.
    for (kind, special, expected) in [
        ("local", "sparse weight", "true true error"),
        ("dist_sync", "sparse weight", "true true error"),
        ("dist_sync", "sparse gradient", "true true error"),
        ("device", "sparse gradient", "false true false"),
        ("dist_async", "", "true true error"),
        ("dist_sync", "clipped", "false error false"),
        ("dist_async", "clipped", "error error error"),
        ("dist_sync", "", "true true false"),
        ("local", "", "true true false"),
        ("local", "large", "false true false"),
        ("device", "large", "true true false"),
    ] {
        let outcomes = |store: &mut KvStore| {
            let g = Graph::new();
            let axis = g.axis("i", (1 << 24) + usize::from(special == "large"));
            let w = g.variable::<f32>("w", axis, Init::Zeros);
            let outcome = |wish: Option<bool>| {
                let trainer = match special {
                    "clipped" => Trainer::new(store, Sgd::new(1.0).clip_norm(1.0)),
                    "sparse weight" => Trainer::new(store, Sgd::new(1.0)).sparse_weight(w),
                    "sparse gradient" => Trainer::new(store, Sgd::new(1.0)).sparse_gradient(w),
                    _ => Trainer::new(store, Sgd::new(1.0)),
                };
                let trainer = wish.into_iter().fold(trainer, Trainer::update_on_kvstore);
                trainer
                    .store_updates(w.sum(axis))
                    .map_or("error".into(), |on_store| on_store.to_string())
            };
            [None, Some(true), Some(false)].map(outcome).join(" ")
        };
        let found = match kind.starts_with("dist") {
            true => Servers::plain(1).job(kind, 1, outcomes).remove(0),
            false => outcomes(&mut KvStore::create(kind).unwrap()),
        };
        assert_eq!(found, expected, "{kind} {special}");
    }
}

#[test]
fn a_checkpoint_has_the_state_that_its_store_held() {
    let run = |folder: &tempfile::TempDir, epochs, on_store, optimizer: Sgd| {
        let (g, hetr, mut store) = (Graph::new(), Transformer::new(), KvStore::create("local")?);
        let (loss, _) = model(&g);
        let fit = Fit::new(loss, Trainer::new(&mut store, optimizer).update_on_kvstore(on_store));
        let fit = fit.checkpoints(hetr::train::Checkpoints::new(folder.path())).epochs(epochs);
        fit.loader(Loader::new(6)).quiet().run(&hetr, &samples()).map(|_| weights(&hetr, loss))
    };
    for (on_store, momentum) in [(false, 0.9), (true, 0.0), (true, 0.9)] {
        let ([broken, whole], sgd) =
            ([(); 2].map(|()| tempfile::tempdir().unwrap()), || Sgd::new(0.1).momentum(momentum));
        run(&broken, 1, on_store, sgd()).unwrap();
        let resumed = run(&broken, 2, on_store, sgd()).unwrap();
        assert_close(&resumed, &run(&whole, 2, on_store, sgd()).unwrap());
    }
}

/// Both fixtures are of one epoch of this run, by a release whose checkpoints lack that state.
#[test]
fn a_checkpoint_without_that_state_resumes_beside_the_snapshot_and_only_so() {
    let resume = |snapshot: Option<&[u8]>| {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = include_bytes!("../fixtures/checkpoint-trainer-v1.safetensors");
        std::fs::write(folder.path().join("step-00000002.safetensors"), checkpoint).unwrap();
        let path = folder.path().join("snapshot");
        snapshot.iter().for_each(|bytes| std::fs::write(&path, bytes).unwrap());
        let servers = Servers::start(1, |server, _| server.snapshot(&path, Duration::ZERO));
        let mut store = servers.worker("dist_sync", 0, 1).build().unwrap();
        let (g, hetr) = (Graph::new(), Transformer::new());
        let (batch, w) = (g.open_axis("batch"), g.variable::<f32>("w", [], Init::Zeros));
        let trainer = Trainer::new(&mut store, Sgd::new(1.0).momentum(0.5));
        let fit = Fit::new((g.input::<f32>("x", batch) * w).mean(batch), trainer);
        let fit = fit.checkpoints(hetr::train::Checkpoints::new(folder.path())).epochs(2).quiet();
        let data = Arrays::new().with("x", &array![1f32, 2.]);
        let outcome = fit.loader(Loader::new(1)).run(&hetr, &data);
        drop(store);
        servers.threads.into_iter().for_each(|server| _ = server.join().unwrap());
        outcome.map(|_| hetr.get::<f32>(w).unwrap().sum())
    };
    let snapshot = include_bytes!("../fixtures/kvstore-trainer-v1.safetensors");
    assert_eq!(resume(Some(snapshot)), Ok(-1.0 - 2.5 - 2.25 - 3.125));
    assert_fails_with(resume(None), &["lacks the optimizer's state"]);
}
