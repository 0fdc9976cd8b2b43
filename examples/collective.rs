//! Trains an MLP on Fashion-MNIST, with one process per worker:
//! `hetr launch -n 2 -- target/release/examples/collective`.

#[path = "models/classifiers.rs"]
mod classifiers;
#[path = "models/mnist_files.rs"]
mod mnist_files;

use std::path::PathBuf;

use clap::Parser;
use classifiers::{Model, SIDE};
use hetr::collective::{DistributedOptimizer, Group};
use hetr::optim::{Schedule, Sgd};
use hetr::train::{Fit, Metric, evaluate, share_of};
use hetr::{Codec, DType, Graph, Transformer};
use mnist_files::load;

/// Trains an MLP on Fashion-MNIST. Start it with `hetr launch`, mpirun or srun.
#[derive(Parser)]
struct Args {
    /// The folder of train-images-idx3-ubyte and its three companions, gzipped or not
    #[arg(long, value_name = "DIR", default_value = "/usr/share/datasets/fashion-mnist")]
    data: PathBuf,
    /// Passes over the training set
    #[arg(long, default_value_t = 5)]
    epochs: u64,
    /// How gradients are compressed, such as two-bit:0.01
    #[arg(long, value_name = "CODEC", default_value = "none")]
    compress: Codec,
    /// How many of the ranks only sum
    #[arg(long, default_value_t = 0)]
    servers: usize,
}

fn main() -> hetr::Result<()> {
    let Args { data, epochs, compress, servers } = Args::parse();
    let Some(group) = Group::builder().servers(servers).init()? else { return Ok(()) };
    let (train, test) = (load(&data, "train")?, load(&data, "t10k")?);

    let g = Graph::new();
    let batch = g.open_axis("batch");
    let images = g.input::<u8>("images", [batch, g.axis("y", SIDE), g.axis("x", SIDE)]);
    let labels = g.input::<u8>("labels", batch);
    let logits = Model::Mlp.logits(images.cast(DType::F32) / 255.0);
    let class = logits.axes()[1];
    let loss = logits.cross_entropy(labels, class).mean(batch);

    // A step is 128 samples in all, whatever the number of workers.
    let rate = Schedule::cosine(0.2, 0.0, epochs * 60_000 / 128);
    let optimizer =
        DistributedOptimizer::new(&group, Sgd::new(rate).momentum(0.5)).compress(compress);
    let fit = Fit::new(loss, optimizer).batch(Model::Mlp.batch().div_ceil(group.size()));
    let fit = if group.rank() == 0 { fit.report_every(0) } else { fit.quiet() };
    let hetr = Transformer::new();
    fit.epochs(epochs).run(&hetr, &share_of(&train, group.rank(), group.size()))?;

    if group.rank() == 0 {
        let tested = evaluate(&hetr, &[Metric::accuracy(logits, labels, class)], &test, 500)?;
        println!("pushed {} bytes\naccuracy {}", group.bytes_pushed(), tested["accuracy"]);
    }
    Ok(())
}
