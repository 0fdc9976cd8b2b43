//! Trains a mixture whose experts are too many for a device, by dividing them.

#[path = "models/decoder.rs"]
mod model;
#[path = "models/run.rs"]
mod run;
#[path = "models/task.rs"]
mod task;

use clap::Parser;

/// Trains a mixture whose experts are too many for a device, by dividing them.
#[derive(Parser)]
#[command(mut_arg("split", |flag| flag.default_value("expert")))]
#[command(mut_arg("memory", |flag| flag.default_value("100MiB")))]
struct Args {
    /// The experts of each layer
    #[arg(long, default_value_t = 32)]
    experts: usize,
    #[command(flatten)]
    training: run::Training,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, g) = (Args::parse(), hetr::Graph::new());
    let sizes = model::Decoder {
        sequences: 8,
        tokens: 128,
        width: 128,
        heads: 2,
        experts: Some(args.experts),
    };
    args.training.run(model::decoder(&g, sizes))
}
