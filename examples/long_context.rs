//! Trains a transformer on one sequence that is too long for a device, by splitting it.

#[path = "models/decoder.rs"]
mod model;
#[path = "models/run.rs"]
mod run;
#[path = "models/task.rs"]
mod task;

use clap::Parser;

/// Trains a transformer on one sequence that is too long for a device, by splitting it.
#[derive(Parser)]
#[command(mut_arg("split", |flag| flag.default_value("sequence")))]
#[command(mut_arg("memory", |flag| flag.default_value("40MiB")))]
struct Args {
    /// The length of the sequence
    #[arg(long, default_value_t = 4096)]
    tokens: usize,
    /// Heads that the devices divide go by all-to-all, and others by a ring
    #[arg(long, default_value_t = 2)]
    heads: usize,
    #[command(flatten)]
    training: run::Training,
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (args, g) = (Args::parse(), hetr::Graph::new());
    let Args { tokens, heads, training } = args;
    let sizes = model::Decoder { sequences: 1, tokens, width: 128, heads, experts: None };
    training.run(model::decoder(&g, sizes))
}
