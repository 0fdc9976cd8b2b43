//! `hetr devices --test`: runs each [case](super::cases) on each device and compares it with the
//! reference interpreter.

use std::time::Instant;

use hetr_graph::{Array, Kind};
use hetr_runtime::internal::{ResultsExt, errors};
use serde_json::json;

use super::cases::{CASES, Case, Inputs, Variation};
use crate::cli::Format;
use crate::{
    Builder, Device, Devices, Element, Error, Graph, Launcher, Precision, Reference, Result,
    Results, Tensor, Transformer,
};

/// A GPU launches its kernels in the first call, captures them in the second, and then replays them.
const CALLS: usize = 3;
const WIDTH: usize = 14;

/// Prints the table a row at a time, so that a crash loses little.
pub fn run(wanted: &str, devices: &[Device], format: Format) -> Result<()> {
    let cases = Vec::from_iter(CASES.iter().filter(|case| case.name.contains(wanted)));
    if cases.is_empty() {
        let names = Vec::from_iter(CASES.iter().map(|case| case.name)).join("; ");
        let problem = format!("no kernel has {wanted:?} in its name. There are: {names}");
        return Err(Error::Setting(problem));
    }
    let (since, version) = (Instant::now(), env!("CARGO_PKG_VERSION"));
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    format.text(format!(
        "\nhetr {version} on {os} {arch}. Errors are parts of the largest result.\n"
    ))?;
    let row = |name: &str, limit: &str, cells: &[String]| {
        let cells = String::from_iter(cells.iter().map(|cell| format!("  {cell:<WIDTH$}")));
        format.text(format!("{name:<46} {limit:>6}{cells}").trim_end())
    };
    row("kernel", "limit", &Vec::from_iter(devices.iter().map(Device::to_string)))?;

    let (mut failures, mut count) = (Vec::new(), 0);
    for (case, precision) in
        cases.iter().flat_map(|case| case.precisions().map(move |own| (case, own)))
    {
        let g = Graph::new();
        let inputs = Inputs::new(&g);
        let outputs = (case.build)(&inputs);
        let trial = Trial::new(case, precision, &inputs, outputs)?;
        let name =
            format!("{}{}", case.name, if precision == Precision::Bf16 { ", bf16" } else { "" });
        let mut cells = Vec::new();
        for device in devices {
            let outcome = trial.on(settings(case, device, devices).precision(precision));
            cells.push(match &outcome {
                Ok(error) if *error <= trial.limit => format!("ok {error:.0e}"),
                Ok(error) => format!("WRONG {error:.0e}"),
                Err(_) => "FAILED".into(),
            });
            count += 1;
            let passed = outcome.as_ref().is_ok_and(|error| *error <= trial.limit);
            format.json(json!({
                "kernel": name,
                "device": device,
                "passed": passed,
                "difference": outcome.as_ref().ok(),
                "limit": trial.limit,
                "failure": outcome.as_ref().err(),
            }))?;
            if !passed {
                failures.push((device, outcome.err().map(|why| (name.clone(), why))));
            }
        }
        row(&name, &format!("{:.0e}", trial.limit), &cells)?;
    }

    // A fault of a GPU fails all that follows in the same way.
    let mut causes = Vec::from_iter(
        failures.iter().filter_map(|(device, cause)| Some((device, cause.as_ref()?))),
    );
    causes.dedup_by_key(|(device, (_, why))| (*device, why));
    for (device, (name, why)) in causes {
        format.text(format!("\n{name} on {device}: {why}"))?;
    }
    let seconds = since.elapsed().as_secs_f64();
    format.text(format!("\n{} of {count} passed in {seconds:.0} s", count - failures.len()))?;
    match failures.first() {
        None => Ok(()),
        Some((device, _)) => {
            Err(errors::backend((*device).clone(), "not all kernels passed".into()))
        }
    }
}

fn settings(case: &Case, device: &Device, all: &[Device]) -> Builder {
    let builder = Transformer::builder().launcher(Launcher::Threads);
    if case.variation != Variation::Shared {
        return builder.default_device(device.clone());
    }
    // With the others of its kind, or else with a CPU.
    let mut group =
        Vec::from_iter(all.iter().filter(|other| other.kind() == device.kind()).cloned());
    group.extend(
        (group.len() == 1).then(|| Device::cpu(device.id() + u32::from(!device.is_accelerator()))),
    );
    builder.devices(Devices::new(group)).split("zero2".parse().expect("it is a split"))
}

/// A case, and what it must give.
struct Trial<'a, 'g> {
    inputs: &'a Inputs<'g>,
    outputs: Vec<Tensor<'g>>,
    /// The results of each call, or of all if they are the same.
    expected: Vec<Results>,
    limit: f64,
}

impl<'a, 'g> Trial<'a, 'g> {
    fn new(
        case: &Case,
        precision: Precision,
        inputs: &'a Inputs<'g>,
        outputs: Vec<Tensor<'g>>,
    ) -> Result<Self> {
        let mut reference = Reference::new().precision(precision);
        let calls = if case.variation == Variation::None { 1 } else { CALLS };
        let expected =
            (0..calls).map(|_| inputs.with_feeds(|feeds| reference.run(outputs.clone(), feeds)));
        let expected = expected.collect::<Result<_>>()?;
        // A sum that lies near a tie may be rounded the other way, which is one part in 256.
        let limit = if precision == Precision::Bf16 { 2e-2 } else { case.limit };
        Ok(Self { inputs, outputs, expected, limit })
    }

    /// The largest error.
    fn on(&self, settings: Builder) -> Result<f64, String> {
        let calls = settings.build().and_then(|hetr| {
            let computation = hetr.computation(self.outputs.clone())?;
            (0..CALLS).map(|_| self.inputs.with_feeds(|feeds| computation.run(feeds))).collect()
        });
        let calls: Vec<Results> = calls.map_err(|error| error.to_string())?;
        let bytes = |results| Vec::from_iter(Results::arrays(results).iter().map(Array::bytes));
        if self.expected.len() == 1 && calls.iter().any(|call| bytes(call) != bytes(&calls[0])) {
            return Err("the bits differ from call to call".into());
        }
        let pairs = calls.iter().zip(&self.expected);
        let pairs =
            pairs.flat_map(|(actual, expected)| actual.arrays().iter().zip(expected.arrays()));
        Ok(pairs.map(|(actual, expected)| error(actual, expected)).fold(0.0, f64::max))
    }
}

/// Infinite for a NaN, and for integers that differ at all.
fn error(actual: &Array, expected: &Array) -> f64 {
    if expected.dtype().kind() != Kind::Float {
        return if actual.bytes() == expected.bytes() { 0.0 } else { f64::INFINITY };
    }
    let [actual, expected] =
        [actual, expected].map(|all| Vec::from_iter(all.scalars().map(f64::from_scalar)));
    let scale = expected.iter().fold(f64::MIN_POSITIVE, |most, x| most.max(x.abs()));
    let errors = actual.iter().zip(&expected).map(|(a, e)| (a - e).abs() / scale);
    errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
}
