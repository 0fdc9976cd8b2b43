//! `hetr devices`.

use std::process::Command;

use bytesize::ByteSize;
use hetr_backends::{GpuInfo, Peak, Probe};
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
        let Peak { flops, bandwidth } =
            hetr_backends::measure_peak(hetr_backends::probe().cores)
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
    let Probe { cores, simd, gpus } = hetr_backends::probe();
    let gpu = |(id, GpuInfo { name, memory, architecture })| {
        format!("gpu:{id:<2} {name}, {}, sm_{architecture}", ByteSize(memory as u64))
    };
    let gpus = match gpus {
        Ok(gpus) => gpus.into_iter().enumerate().map(gpu).collect::<Vec<_>>().join("\n"),
        Err(why) => format!("gpu    none: {why}"),
    };
    let mpi = mpi().unwrap_or_else(|why| format!("none: {why}"));
    format!(
        "cpu    {cores} cores with {simd}, which cpu:0, cpu:1 and so on share\n{gpus}\nmpi    {mpi}"
    )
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
