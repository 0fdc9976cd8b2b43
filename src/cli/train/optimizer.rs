//! The flags that make the optimizer of `hetr train`.

use crate::cli::not_negative;
use crate::optim::{Accumulated, AdamW, Optimizer, Schedule, Sgd};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Rule {
    Sgd,
    Adamw,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Decay {
    Constant,
    Linear,
    Cosine,
}

#[derive(Clone, Copy)]
enum WarmUp {
    Steps(u64),
    Fraction(f64),
}

#[derive(clap::Args)]
pub struct OptimizerArgs {
    /// How to change the weights, with PyTorch's defaults
    #[arg(long, default_value = "adamw")]
    optimizer: Rule,
    /// The learning rate
    #[arg(long, value_name = "X", value_parser = not_negative)]
    lr: f64,
    /// How the learning rate falls after the warm-up, to reach 0 at the end of the run
    #[arg(long, default_value = "constant")]
    schedule: Decay,
    /// Raise the learning rate linearly over this many steps, or over this fraction of them if it is
    /// below 1
    #[arg(long, alias = "warmup", value_name = "N", default_value = "0", value_parser = warm_up)]
    warm_up: WarmUp,
    /// Scale the gradients of a step down to this joint norm
    #[arg(long, value_name = "X", value_parser = positive)]
    clip_norm: Option<f64>,
    /// Take each step on the gradients of this many batches
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    accumulate: u32,
}

fn warm_up(text: &str) -> Result<WarmUp, &'static str> {
    let fraction = not_negative(text).ok().filter(|&number| number < 1.0).map(WarmUp::Fraction);
    let steps = text.trim().parse().ok().map(WarmUp::Steps);
    steps.or(fraction).ok_or("write a number of steps, such as 100, or a fraction, such as 0.1")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text)
        .ok()
        .filter(|&number| number > 0.0)
        .ok_or("write a positive number, such as 1.0")
}

impl OptimizerArgs {
    /// The steps that so many batches make.
    pub fn steps(&self, batches: usize) -> u64 {
        batches.div_ceil(self.accumulate as usize) as u64
    }

    /// For a run of so many `steps`.
    pub fn build(&self, steps: u64) -> Accumulated<Box<dyn Optimizer>> {
        let rate = match self.schedule {
            Decay::Constant => Schedule::from(self.lr),
            Decay::Linear => Schedule::linear(self.lr, 0.0, steps),
            Decay::Cosine => Schedule::cosine(self.lr, 0.0, steps),
        };
        let rate = rate.warm_up(match self.warm_up {
            WarmUp::Steps(count) => count,
            WarmUp::Fraction(fraction) => (steps as f64 * fraction).ceil() as u64,
        });
        let plain: Box<dyn Optimizer> = match self.optimizer {
            Rule::Sgd => Box::new(Sgd::new(rate)),
            Rule::Adamw => Box::new(AdamW::new(rate)),
        };
        let optimizer: Box<dyn Optimizer> = match self.clip_norm {
            Some(limit) => Box::new(plain.clip_norm(limit)),
            None => plain,
        };
        optimizer.accumulate(self.accumulate as usize)
    }
}
