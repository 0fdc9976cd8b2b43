//! Trains an MLP on Fashion-MNIST through parameter servers:
//! `hetr launch -n 2 --servers 1 -- target/release/examples/kvstore --store dist_async`.

#[path = "models/classifiers.rs"]
mod classifiers;
#[path = "models/mnist_files.rs"]
mod mnist_files;

use std::path::PathBuf;

use clap::Parser;
use classifiers::{Model, SIDE};
use hetr::kvstore::{KvStore, Trainer};
use hetr::optim::{Schedule, Sgd};
use hetr::train::{Fit, Metric, evaluate, share_of};
use hetr::{Codec, DType, Graph, Transformer};
use mnist_files::load;

/// Trains an MLP on Fashion-MNIST. Start it with `hetr launch -n N --servers M`.
#[derive(Parser)]
struct Args {
    /// The type of the store, such as dist_sync, dist_async or local
    #[arg(long, default_value = "dist_sync")]
    store: String,
    /// How gradients are compressed, such as two-bit:0.01
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compress: Codec,
    /// The folder of train-images-idx3-ubyte and its three companions, gzipped or not
    #[arg(long, value_name = "DIR", default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    /// Passes over the training set
    #[arg(long, default_value_t = 5)]
    epochs: u64,
}

fn main() -> hetr::Result<()> {
    hetr::init_logging();
    let Args { store, compress, data, epochs } = Args::parse();
    let mut store = KvStore::create(&store)?;
    store.set_compression(compress)?;
    let (rank, workers) = (store.rank(), store.num_workers());
    let (train, test) = (load(&data, "train")?, load(&data, "t10k")?);

    let g = Graph::new();
    let batch = g.open_axis("batch");
    let images = g.input::<u8>("images", [batch, g.axis("y", SIDE), g.axis("x", SIDE)]);
    let labels = g.input::<u8>("labels", batch);
    let logits = Model::Mlp.logits(images.cast(DType::F32) / 255.0);
    let class = logits.axes()[1];
    let loss = logits.cross_entropy(labels, class).mean(batch);

    // The schedule counts the servers' updates: one for each round, or else for each push.
    let (size, is_async) = (Model::Mlp.batch().div_ceil(workers), store.kind().contains("async"));
    let updates = epochs * (60_000 / size / if is_async { 1 } else { workers }) as u64;
    let rate = Schedule::cosine(if is_async { 0.2 / workers as f64 } else { 0.2 }, 0.0, updates);
    let trainer = Trainer::new(&mut store, Sgd::new(rate).momentum(0.5));
    let fit = Fit::new(loss, trainer).batch(size).epochs(epochs);
    let fit = if rank == 0 { fit.report_every(0) } else { fit.quiet() };
    let hetr = Transformer::new();
    fit.run(&hetr, &share_of(&train, rank, workers))?;

    if rank == 0 {
        let tested = evaluate(&hetr, &[Metric::accuracy(logits, labels, class)], &test, 500)?;
        println!("pushed {} bytes\naccuracy {}", store.bytes_pushed(), tested["accuracy"]);
    }
    Ok(())
}
