//! `hetr devices`.

use std::process::Command;

use hetr_backends::Peak;
use hetr_runtime::internal::errors;

use super::print;
use crate::{Device, Result};

#[derive(clap::Args)]
pub struct Devices {
    /// Also measure the CPU's peak arithmetic rate and memory bandwidth, with 1 GiB of memory
    #[arg(long)]
    measure: bool,
}

impl Devices {
    pub fn carry_out(self) -> Result<()> {
        print(report())?;
        if !self.measure {
            return Ok(());
        }
        let Peak { flops, bandwidth } = hetr_backends::measure_peak()
            .map_err(|error| errors::backend(Device::default(), error.to_string()))?;
        print(format!(
            "peak   {:.1} GFLOP/s in f32, {:.1} GB/s from memory",
            flops / 1e9,
            bandwidth / 1e9
        ))
    }
}

/// What was found, a line for each kind, and why not.
fn report() -> String {
    let lines =
        hetr_graph::DEVICE_KINDS.iter().flat_map(|&(kind, name)| {
            match hetr_backends::probe(kind) {
                Ok(found) if kind == Device::default().kind() => {
                    vec![format!(
                        "{name:<6} {}, which {name}:0, {name}:1 and so on share",
                        found.concat()
                    )]
                }
                Ok(found) => (0..)
                    .zip(found)
                    .map(|(id, line)| format!("{:<6} {line}", format!("{name}:{id}")))
                    .collect(),
                Err(why) => vec![format!("{name:<6} none: {why}")],
            }
        });
    let mpi = mpi().unwrap_or_else(|why| format!("none: {why}"));
    Vec::from_iter(lines.chain([format!("mpi    {mpi}")])).join("\n")
}

fn mpi() -> Result<String, String> {
    if !cfg!(feature = "mpi") {
        return Err("this hetr was built without `--features mpi`".into());
    }
    let program = std::env::var_os("HETR_MPIRUN").unwrap_or("mpirun".into());
    let output = Command::new(&program).arg("--version").output();
    let output = output.map_err(|error| format!("cannot run {program:?}: {error}"))?;
    let version = String::from_utf8_lossy(&output.stdout).lines().next().map(String::from);
    version
        .filter(|_| output.status.success())
        .ok_or(format!("{program:?} ended with {}", output.status))
}
