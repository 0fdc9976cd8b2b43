//! Trains the gpt workload from given weights on given batches, and prints each loss.
//! `loss_curve.py` makes the files, and compares the losses with PyTorch's.

#[path = "../examples/models/gpt.rs"]
mod gpt;

use std::path::PathBuf;

use clap::Parser;
use hetr::data::Arrays;
use hetr::ndarray::s;
use hetr::optim::{AdamW, Optimizer};
use hetr::{Flags, Graph};

#[derive(Parser)]
struct Args {
    weights: PathBuf,
    /// Has `text`, which is `i64[step, batch, context + 1]`.
    batches: PathBuf,
    /// What `cargo bench` adds.
    #[arg(long, hide = true)]
    bench: bool,
    #[command(flatten)]
    placement: Flags,
}

fn main() -> hetr::Result<()> {
    let (args, g) = (Args::parse(), Graph::new());
    let (hetr, model) = (args.placement.builder().build()?, gpt::gpt(&g, gpt::SMALL));
    let loss = model.loss();
    hetr.load(loss.parameters(), &args.weights)?;
    let step = hetr.computation([loss, AdamW::new(5e-4).minimize(loss)])?;
    for text in Arrays::read(&args.batches)?.get::<i64>("text")?.outer_iter() {
        let (tokens, targets) =
            (text.slice(s![..gpt::BATCH, ..-1]), text.slice(s![..gpt::BATCH, 1..]));
        let results = step.run([model.tokens.feed(tokens), model.targets.feed(targets)])?;
        println!("{}", results.scalar::<f32>(loss)?);
    }
    Ok(())
}
