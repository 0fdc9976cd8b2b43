//! `hetr run`, `check` and `bench`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hetr_graph::{Array, Scalar, with_element};
use hetr_runtime::internal::{ComputationExt, PlanExt, ResultsExt, Task, TransformerExt};
use hetr_train::internal::ArraysExt;
use serde_json::{Value, json};

use super::model::{Model, ModelArgs, note_unused};
use super::output::write_arrays;
use super::{Format, not_negative, remark};
use crate::data::Arrays;
use crate::{Computation, Error, Graph, KernelTime, Result, Transformer};

/// A model with its inputs.
#[derive(clap::Args)]
struct Call {
    /// A .npz or .safetensors file of inputs by name, or NAME=FILE.npy; may be repeated
    #[arg(long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    inputs: Vec<String>,
    /// Use the weights in this file, or in the newest checkpoint of this folder
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    /// Keep dropout on, and normalise by the batch's statistics, as in training
    #[arg(long)]
    train_mode: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// A call that is ready to be made.
struct Ready<'g> {
    model: Model<'g>,
    inputs: Arrays,
    computation: Computation,
    hetr: Transformer,
}

impl Call {
    fn prepare<'g>(&self, graph: &'g mut Graph) -> Result<Ready<'g>> {
        let model = self.model.read(graph)?;
        let (g, inputs) = (model.outputs[0].1.graph(), model.feed(&self.inputs)?);
        let hetr = self.model.transformer(g)?;
        let computation = match self.train_mode {
            true => hetr.computation_in(crate::Mode::Train, model.results())?,
            false => hetr.computation(model.results())?,
        };
        let binding = computation.function().binding(&Vec::from_iter(inputs.feeds()))?;
        let plan = computation.plan_of(binding)?;
        hetr.session()?.check_room(plan.compiled())?;
        if let Some(path) = &self.weights {
            hetr.load(computation.function().read_among(g.variables()), path)?;
            note_unused(path, g)?;
        }
        Ok(Ready { model, inputs, computation, hetr })
    }
}

#[derive(clap::Args)]
pub struct Run {
    /// Write the outputs to this .npz, .safetensors or .npy file [default: print them]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    call: Call,
}

impl Run {
    pub fn carry_out(self, format: Format) -> Result<()> {
        self.output.iter().try_for_each(|path| hetr_io::check_writable(path))?;
        let mut graph = Graph::new();
        let ready = self.call.prepare(&mut graph)?;
        let task = Task::start("running");
        let (results, mut outputs) = (ready.computation.run(ready.inputs.feeds())?, Arrays::new());
        drop(task);
        for (name, output) in &ready.model.outputs {
            outputs.insert(name, results.array(*output)?.clone());
        }
        let has_values = self.output.is_none() && format == Format::Json;
        let described = outputs.iter().map(|(name, array)| (name, to_json(array, has_values)));
        let json = json!({ "outputs": Value::from_iter(described) });
        match self.output {
            Some(path) => write_arrays(outputs, &path)?,
            None if format == Format::Json => {}
            None => outputs.iter().try_for_each(|(name, array)| {
                let elements = with_element!(array.dtype(), T => array.view::<T>().map(|view| view.to_string()));
                format.text(format!("{name}: {}{:?}\n{}", array.dtype(), array.shape(), elements.unwrap_or_default()))
            })?,
        }
        format.json(json)
    }
}

fn to_json(array: &Array, has_values: bool) -> Value {
    let mut json = json!({ "dtype": array.dtype().to_string(), "shape": array.shape() });
    if has_values {
        json["values"] = array.scalars().map(scalar_to_json).collect();
    }
    json
}

/// JSON has no number for "NaN", "inf" and "-inf".
fn scalar_to_json(scalar: Scalar) -> Value {
    match scalar {
        Scalar::Bool(value) => value.into(),
        Scalar::Int(value) => json!(value),
        Scalar::Float(value) if value.is_finite() => value.into(),
        Scalar::Float(value) => value.to_string().into(),
    }
}

#[derive(clap::Args)]
pub struct Check {
    /// How far a float may be off, as a part of the largest value of its op [default: 0.0001, or
    /// 0.02 with 16-bit floats or --tf32]
    #[arg(long, value_parser = not_negative)]
    tolerance: Option<f64>,
    #[command(flatten)]
    call: Call,
}

impl Check {
    pub fn carry_out(self, format: Format) -> Result<()> {
        let mut graph = Graph::new();
        let ready = self.call.prepare(&mut graph)?;
        if let [only] = &ready.hetr.transformers()[..] {
            remark(format!(
                "warning: this placement uses only {only}; name --devices and a --split to check more"
            ));
        }
        let rounds = self.call.model.placement.allows_tf32()
            || ready.computation.has_16_bit_floats(&Vec::from_iter(ready.inputs.feeds()))?;
        let tolerance = self.tolerance.unwrap_or(if rounds { 2e-2 } else { 1e-4 });
        match ready.computation.check(ready.inputs.feeds(), tolerance)? {
            None => format.show(
                format!("every op agrees with one device, to {tolerance:e}"),
                json!({ "tolerance": tolerance }),
            ),
            Some(difference) => Err(Error::Data(difference.to_string())),
        }
    }
}

#[derive(clap::Args)]
pub struct Bench {
    /// Time this many calls [default: at least 5, and as many as take 2 seconds]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    calls: Option<u32>,
    /// Also show the time, GFLOP/s and GB/s of each kind of kernel
    #[arg(long)]
    profile: bool,
    #[command(flatten)]
    call: Call,
}

impl Bench {
    const LEAST_CALLS: usize = 5;
    const MOST_PROFILED: usize = 100;
    const LEAST_TIME: Duration = Duration::from_secs(2);

    pub fn carry_out(self, format: Format) -> Result<()> {
        let (mut graph, since) = (Graph::new(), Instant::now());
        let milliseconds = |since: Instant| since.elapsed().as_secs_f64() * 1e3;
        let ready = self.call.prepare(&mut graph)?;
        let load_ms = milliseconds(since);
        let time = || {
            let since = Instant::now();
            ready.computation.run(ready.inputs.feeds()).map(|_| milliseconds(since))
        };
        let task = Task::start("timing calls");
        let (first_ms, since, mut times) = (time()?, Instant::now(), Vec::new());
        while match self.calls {
            Some(calls) => times.len() < calls as usize,
            // Each rank has its own clock.
            None => ready.computation.session()?.on_first_rank("timing calls", || {
                Ok(times.len() < Self::LEAST_CALLS || since.elapsed() < Self::LEAST_TIME)
            })?,
        } {
            times.push(time()?);
        }
        times.sort_by(f64::total_cmp);
        let (calls, best_ms, step_ms) = (times.len(), times[0], times[times.len() / 2]);
        let profile = self
            .profile
            .then(|| {
                ready.computation.profile(ready.inputs.feeds(), calls.min(Self::MOST_PROFILED))
            })
            .transpose()?;
        drop(task);
        let kernel = |KernelTime { device, kernel, count, time, flops, bytes, .. }: &KernelTime| {
            json!({
                "device": device,
                "kernel": kernel,
                "count": count,
                "ms": time.as_secs_f64() * 1e3,
                "flops": flops,
                "bytes": bytes,
            })
        };
        profile.iter().try_for_each(|profile| format.text(format!("{profile}\n")))?;
        format.show(
            format!(
                "load and compile {load_ms:>10.3} ms\nfirst call       {first_ms:>10.3} ms\n\
                 later calls      {step_ms:>10.3} ms (the median of {calls}; the best is {best_ms:.3})"
            ),
            json!({
                "load_ms": load_ms,
                "first_ms": first_ms,
                "step_ms": step_ms,
                "best_ms": best_ms,
                "calls": calls,
                "kernels": profile.map(|profile| Value::from_iter(profile.kernels.iter().map(kernel))),
            }),
        )
    }
}
