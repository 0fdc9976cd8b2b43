//! `hetr devices`.

mod cases;
mod test;

use std::process::Command;

use hetr_backends::Peak;
use hetr_launcher::nodes::Nodes;
use hetr_runtime::internal::errors;
use serde_json::{Value, json};

use super::Format;
use super::node::describe;
use crate::{Device, Result};

#[derive(clap::Args)]
pub struct Devices {
    /// Also measure the CPU's peak arithmetic rate and memory bandwidth, with 1 GiB of memory
    #[arg(long)]
    measure: bool,
    /// Check each kernel against the reference interpreter, or only those with this in their name
    #[arg(long, value_name = "NAME", num_args = 0..=1, default_missing_value = "")]
    test: Option<String>,
    /// The devices to test [default: all that are found]
    #[arg(long, value_name = "cpu:0,gpu:0", requires = "test")]
    devices: Option<crate::Devices>,
    /// List the devices of these nodes instead
    #[arg(long, value_name = "HOST:PORT,...", conflicts_with_all = ["measure", "test"])]
    nodes: Vec<String>,
}

impl Devices {
    pub fn carry_out(self, format: Format) -> Result<()> {
        if !self.nodes.is_empty() {
            return report_on(&Nodes::survey(&self.nodes.join(","), None)?, format);
        }
        report(format)?;
        if self.measure {
            measure(format)?;
        }
        let Some(name) = self.test else { return Ok(()) };
        let devices = self.devices.map_or_else(found, |devices| devices.iter().cloned().collect());
        test::run(&name, &devices, format)
    }
}

/// The CPU and each accelerator. If a driver is there but cannot be used, that fails the test.
fn found() -> Vec<Device> {
    let of_kind = |&(kind, _): &(_, &str)| {
        let has_driver = usize::from(!hetr_backends::libraries(kind).is_empty());
        let count = hetr_backends::probe(kind).map_or(has_driver, |found| found.len());
        let ids = 0..if kind == Device::default().kind() { 1 } else { count };
        ids.map(move |id| Device::new(kind, id as u32))
    };
    hetr_graph::DEVICE_KINDS.iter().flat_map(of_kind).collect()
}

fn measure(format: Format) -> Result<()> {
    let Peak { flops, low_precision: [bf16, int8], bandwidth } = hetr_backends::measure_peak()
        .map_err(|error| errors::backend(Device::default(), error.to_string()))?;
    format.show(
        format!(
            "peak   {:.1} GFLOP/s in f32, {:.1} in bf16, {:.1} in int8, {:.1} GB/s from memory",
            flops / 1e9,
            bf16 / 1e9,
            int8 / 1e9,
            bandwidth / 1e9
        ),
        json!({ "peak": { "f32": flops, "bf16": bf16, "int8": int8, "bandwidth": bandwidth } }),
    )
}

/// What was found, a line for each device or kind, and why not.
fn report(format: Format) -> Result<()> {
    let (mut devices, mut libraries, mut missing) = (Vec::new(), json!({}), json!({}));
    for &(kind, name) in hetr_graph::DEVICE_KINDS {
        let found = hetr_backends::probe(kind);
        for (id, own) in (0..).zip(found.iter().flatten()) {
            let (device, what) = (Device::new(kind, id), &own.description);
            format.text(match device.is_accelerator() {
                true => format!("{:<6} {what}", device.to_string()),
                false => format!("{name:<6} {what}; {name}:0, {name}:1 and so on share them"),
            })?;
            devices.push(json!({ "device": device, "description": what }));
        }
        if let Err(why) = found {
            format.text(format!("{name:<6} none: {why}"))?;
            missing[name] = why.to_string().into();
        }
        for (name, version) in hetr_backends::libraries(kind) {
            match &version {
                Ok(version) => format.text(format!("       {name} {version}"))?,
                Err(why) => format.text(format!("       no {name}: {why}"))?,
            }
            match version {
                Ok(version) => libraries[name] = version.into(),
                Err(why) => missing[name] = why.to_string().into(),
            }
        }
    }
    let mpi = mpi();
    format.text(format!("mpi    {}", mpi.clone().unwrap_or_else(|why| format!("none: {why}"))))?;
    match mpi {
        Ok(version) => libraries["mpi"] = version.into(),
        Err(why) => missing["mpi"] = why.into(),
    }
    format.json(json!({ "devices": devices, "libraries": libraries, "missing": missing }))
}

/// A line for each device of `nodes`.
fn report_on(nodes: &Nodes, format: Format) -> Result<()> {
    let cpus = (0..).zip(nodes.surveys()).map(|(id, (name, node))| {
        (Device::cpu(id), name, format!("{}; {}", describe(node), node.cpu))
    });
    let gpus =
        nodes.accelerators().map(|(device, name, own)| (device, name, own.description.clone()));
    let width = nodes.surveys().map(|(name, _)| name.len()).max().unwrap_or(0);
    let show = |(device, name, what): (Device, &str, String)| {
        format.text(format!("{:<6} {name:width$}  {what}", device.to_string()))?;
        Ok(json!({ "device": device, "node": name, "description": what }))
    };
    let devices = cpus.chain(gpus).map(show).collect::<Result<Value>>()?;
    format.json(json!({ "devices": devices }))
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
