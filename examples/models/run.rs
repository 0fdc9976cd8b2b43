//! Trains one of the large models on its one batch.

use std::error::Error;
use std::io::{self, Write};
use std::time::Instant;

use hetr::optim::{AdamW, Optimizer};
use hetr::{Devices, Flags};

use crate::task::Task;

#[derive(clap::Args)]
pub struct Training {
    /// Training steps; with none, it only prints the plan
    #[arg(long, default_value_t = 10)]
    steps: usize,
    #[command(flatten)]
    placement: Flags,
}

impl Training {
    pub fn run(self, Task { loss, batch }: Task<'_>) -> Result<(), Box<dyn Error>> {
        hetr::init_logging();
        let hetr = self.placement.or_devices(Devices::cpu(0..4)).builder().build()?;
        let step = hetr.computation([loss, AdamW::new(3e-3).minimize(loss)])?;
        let mut out: Box<dyn Write> =
            if hetr::rank() == 0 { Box::new(io::stdout()) } else { Box::new(io::sink()) };
        writeln!(out, "{}\n", step.plan()?)?;
        for number in 1..=self.steps {
            let start = Instant::now();
            let value = step.run(batch.feeds())?.scalar::<f32>(loss)?;
            writeln!(out, "step {number} loss {value} in {:.3} s", start.elapsed().as_secs_f64())?;
        }
        Ok(())
    }
}
