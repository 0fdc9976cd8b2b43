//! `hetr plan`.

use std::path::PathBuf;

use hetr_graph::{Binding, Function};
use hetr_runtime::internal::{ComputationExt, PlanExt, TransformerExt};
use serde_json::{Value, json};

use super::model::{Model, ModelArgs};
use super::output::write_text;
use super::{Format, remark};
use crate::passes::{AxesUpdate, Communication, DeviceAssign, Distributed};
use crate::{DeviceCost, Graph, Result, TransferCost};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Pass {
    Simplify,
    #[value(alias = "DeviceAssign")]
    DeviceAssign,
    Communication,
    Distributed,
    #[value(alias = "AxesUpdate")]
    AxesUpdate,
}

#[derive(clap::Args)]
pub struct Plan {
    /// Take the lengths of open axes from these inputs, given as to `run`
    #[arg(long, value_name = "FILE", conflicts_with = "axis", value_hint = clap::ValueHint::FilePath)]
    inputs: Vec<String>,
    /// The length of an open axis; may be repeated
    #[arg(long, value_name = "NAME=LENGTH", value_parser = axis)]
    axis: Vec<(String, usize)>,
    /// Show every op as it is after this pass
    #[arg(long, value_name = "PASS", ignore_case = true)]
    after: Option<Pass>,
    /// Write the graph to this file in Graphviz's language
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
    /// Write a page with the graph after each pass, a timeline and memory to this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["after", "dot"])]
    html: Option<PathBuf>,
    /// Show this file from --trace beside the predicted timeline
    #[arg(long, value_name = "FILE", requires = "html")]
    measured: Option<PathBuf>,
    /// Write the strategy to this placement file, to pin or edit it
    #[arg(long, value_name = "FILE", conflicts_with_all = ["after", "dot", "shard"])]
    pin: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

fn axis(text: &str) -> Result<(String, usize), &'static str> {
    let pair = text
        .rsplit_once('=')
        .and_then(|(name, len)| Some((name.trim().into(), len.trim().parse().ok()?)));
    pair.ok_or("write NAME=LENGTH, such as batch=8")
}

impl Plan {
    pub fn carry_out(self, format: Format) -> Result<()> {
        let mut graph = Graph::new();
        let model = self.model.read(&mut graph)?;
        let function = Function::of(&model.results().collect::<Vec<_>>())?;
        let binding = self.binding(&model, &function)?;
        let hetr = self.model.transformer(model.outputs[0].1.graph())?;
        // The links between nodes change far more often than a host does.
        let mut session = hetr.session()?;
        session.config.measures_afresh = session.nodes() > 0;
        drop(session);

        macro_rules! shown {
            ($stage:expr) => {{
                let stage = $stage;
                if self.dot.is_some() { stage.to_dot() } else { stage.to_string() }
            }};
        }
        let bound = || hetr_runtime::internal::bound(&hetr, function.clone(), &binding);
        let connected = || bound().map(|bound| Communication.run(&DeviceAssign.run(&bound)));
        let plan = || hetr.computation(model.results())?.plan_of(binding.clone());
        let text = match self.after {
            None if self.dot.is_some() => plan()?.to_dot(),
            None => return self.report(&plan()?, format),
            Some(Pass::Simplify) => shown!(bound()?),
            Some(Pass::DeviceAssign) => shown!(DeviceAssign.run(&bound()?)),
            Some(Pass::Communication) => shown!(connected()?),
            Some(Pass::Distributed) => shown!(Distributed.run(&connected()?)),
            Some(Pass::AxesUpdate) => shown!(AxesUpdate.run(&Distributed.run(&connected()?))),
        };
        match &self.dot {
            Some(path) => write_text(path, &text).and_then(|()| format.json(json!({}))),
            None => format.show(text.trim_end(), json!({ "text": text })),
        }
    }

    /// Writes the files that are asked for, and shows the costs.
    fn report(&self, plan: &crate::Plan, format: Format) -> Result<()> {
        let prediction = match plan.predict() {
            Err(error) if self.html.is_none() && self.pin.is_none() => {
                remark(format!(
                    "warning: there are no times, because the devices cannot be measured; --cluster describes them. {error}"
                ));
                return format.show(plan.to_string().trim_end(), to_json(plan));
            }
            outcome => outcome?,
        };
        self.html.iter().try_for_each(|path| {
            write_text(path, &prediction.to_html(self.measured.as_deref())?)
        })?;
        self.pin.iter().try_for_each(|path| write_text(path, &prediction.to_placement()))?;
        // The JSON lists every link, of which 1,000 devices have a million.
        if format == Format::Text {
            return format.text(prediction.to_string().trim_end());
        }
        let mut json = to_json(plan);
        json["predicted_ms"] = (prediction.time().as_secs_f64() * 1e3).into();
        json["strategy"] = prediction.strategy().into();
        format.json(json)
    }

    fn binding(&self, model: &Model<'_>, function: &Function) -> Result<Binding> {
        if !self.inputs.is_empty() {
            let inputs = model.feed(&self.inputs)?;
            return Ok(function.binding(&Vec::from_iter(inputs.feeds()))?);
        }
        let given =
            |name: &str| self.axis.iter().rfind(|(own, _)| own == name).map(|&(_, len)| len);
        let axes: Vec<_> = model.inputs.iter().flat_map(|(_, input)| input.axes()).collect();
        let is_open =
            |name: &String| axes.iter().any(|axis| axis.len().is_none() && axis.name() == *name);
        if let Some((name, _)) = self.axis.iter().find(|(name, _)| !is_open(name)) {
            return Err(model.expecting(format!("no input has an open axis {name:?}")));
        }
        let length = |name: &String| match given(name) {
            Some(len) => Ok((name.clone(), len)),
            None => Err(model.expecting(format!(
                "axis {name:?} is open; give --axis {name}=LENGTH, or --inputs"
            ))),
        };
        function.open_axes().iter().map(length).collect()
    }
}

fn to_json(plan: &crate::Plan) -> Value {
    let device =
        |DeviceCost { device, ops, kernels, flops, variable_bytes, peak_bytes, sent, .. }| {
            json!({
                "device": device,
                "ops": ops,
                "kernels": kernels,
                "flops": flops,
                "variable_bytes": variable_bytes,
                "peak_bytes": peak_bytes,
                "sent_bytes": sent,
            })
        };
    let transfer = |TransferCost { kind, value, bytes, .. }| json!({ "kind": kind, "value": value, "bytes": bytes });
    json!({
        "devices": plan.devices().into_iter().map(device).collect::<Value>(),
        "transfers": plan.transfers().into_iter().map(transfer).collect::<Value>(),
        "barriers": plan.barriers(),
        "complete": plan.compiled().plan.placed.module.prefix.is_none(),
    })
}
