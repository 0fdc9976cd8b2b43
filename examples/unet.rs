//! Trains a U-Net on one image that is too large for a device, by splitting its height.

#[path = "models/unet.rs"]
mod model;
#[path = "models/run.rs"]
mod run;
#[path = "models/task.rs"]
mod task;

use clap::Parser;

/// Trains a U-Net on one image that is too large for a device, by splitting its height.
#[derive(Parser)]
#[command(mut_arg("split", |flag| flag.default_value("space")))]
#[command(mut_arg("memory", |flag| flag.default_value("160MiB")))]
struct Args {
    /// The image's height and width, a multiple of 4
    #[arg(long, default_value_t = 512)]
    size: usize,
    #[command(flatten)]
    training: run::Training,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, g) = (Args::parse(), hetr::Graph::new());
    args.training.run(model::unet(&g, args.size))
}
