//! A plan as one page of HTML. All that comes from the model goes in as JSON, which the page's
//! script only ever shows as text.

use std::collections::HashMap;
use std::path::Path;

use hetr_graph::program::Step;
use hetr_graph::{Listing, Module, NodeId, Op, Phase};
use hetr_passes::auto::Span;
use hetr_passes::{Placed, axes_update, distributed};
use indexmap::IndexSet;
use serde::Deserialize;
use serde_json::{Value, json};

use super::report::Prediction;
use crate::error::at;
use crate::{Device, Result};

/// The passes after Distributed show this many devices.
const MAX_CHILDREN: usize = 4;
/// A pass with more ops is shown only so far.
const MAX_OPS: usize = 100_000;
const MAX_TRACE_BYTES: u64 = 256 << 20;

/// Texts that many ops share, by number.
#[derive(Default)]
struct Texts(IndexSet<String>);

impl Texts {
    fn of(&mut self, text: &str) -> usize {
        self.0.get_index_of(text).unwrap_or_else(|| self.0.insert_full(text.into()).0)
    }
}

/// The layers around each op. An op whose name has none goes with the last weight that it stems from.
fn layers(module: &Module) -> Vec<String> {
    let mut layers: Vec<String> = Vec::new();
    for node in &module.nodes {
        let name = module.source_op(node).name.replace('/', ".");
        let own = name.trim_start_matches('.').rsplit_once('.').map(|(layer, _)| layer.to_owned());
        let weight = node.inputs.iter().find(|&&input| matches!(module[input].op, Op::Variable(_)));
        let source = weight.or(node.inputs.iter().max()).map(|input| layers[input.index()].clone());
        layers.push(own.or(source).unwrap_or_default());
    }
    layers
}

/// Each op as `[layer, name, op, type, note, devices, bytes moved, operands]`.
fn ops(placed: &Placed, listing: Listing, is_assigned: bool, texts: &mut Texts) -> Value {
    let (module, layers) = (&placed.module, layers(&placed.module));
    let is_training = module.nodes.iter().any(|node| node.origin.phase == Phase::Backward);
    let on_gradients = module.depends_on(|node| node.origin.phase == Phase::Backward);
    let ids: HashMap<_, NodeId> = module.iter().map(|(id, _)| (id.to_string(), id)).collect();
    let lines = &listing.lines[..listing.lines.len().min(MAX_OPS)];
    let positions: HashMap<_, _> = lines.iter().map(|line| &line.id).zip(0usize..).collect();
    let op = |line: &hetr_graph::Line| {
        let id = ids[line.id.split('@').next().unwrap_or_default()];
        let (node, source_op) = (&module[id], module.source_op(&module[id]));
        let phase = match node.origin.phase {
            Phase::Backward => "backward",
            _ if source_op.follows.is_some() || on_gradients[id.index()] => "update",
            _ => "forward",
        };
        let child = line.group.as_ref().map(|child| child.replace('.', "·"));
        let path = [child.as_deref(), is_training.then_some(phase), Some(&*layers[id.index()])];
        let path =
            Vec::from_iter(path.into_iter().flatten().filter(|part| !part.is_empty())).join(".");
        let mesh = placed.placement(id).mesh.devices.iter().filter(|_| is_assigned).take(64);
        let devices = line
            .group
            .clone()
            .unwrap_or_else(|| Vec::from_iter(mesh.map(Device::transformer)).join(" "));
        let inputs = Vec::from_iter(line.inputs.iter().filter_map(|input| positions.get(input)));
        let (ty, note) =
            (line.ty.as_deref().unwrap_or_default(), if is_assigned { &*line.note } else { "" });
        let [path, name, op, ty, note, devices] =
            [&*path, &source_op.name, &line.op, ty, note, &devices].map(|text| texts.of(text));
        json!([path, name, op, ty, note, devices, placed.travelling_bytes(id), inputs])
    };
    lines.iter().map(op).collect()
}

#[derive(Deserialize)]
struct Trace {
    #[serde(rename = "traceEvents")]
    events: Vec<Event>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: String,
    cat: String,
    pid: u64,
    tid: u64,
    ts: f64,
    dur: f64,
    args: HashMap<String, Value>,
}

/// The call of median length in a trace, as the spans of each device.
fn measured(path: &Path, texts: &mut Texts) -> Result<Value> {
    let text = hetr_io::read_text(path, "a trace", MAX_TRACE_BYTES)?;
    let Trace { events } = at(path, |_| Ok(serde_json::from_str(&text)?))?;
    let mut calls: Vec<_> = events.iter().filter(|event| event.cat == "call").collect();
    calls.sort_by(|a, b| a.dur.total_cmp(&b.dur));
    let call =
        at(path, |_| calls.get(calls.len() / 2).ok_or(std::io::Error::other("it holds no call")))?;
    let lane = |process: &Event| {
        let is_in_call = |event: &&Event| {
            event.pid == process.pid
                && !event.cat.is_empty()
                && (call.ts..call.ts + call.dur).contains(&(event.ts + event.dur / 2.0))
        };
        let span = |event: &Event| {
            json!([
                event.cat,
                (event.ts - call.ts) / 1e6,
                (event.ts + event.dur - call.ts) / 1e6,
                event.tid > 0,
                texts.of(&event.name)
            ])
        };
        json!({"device": process.args.get("name"), "spans": events.iter().filter(is_in_call).map(span).collect::<Value>()})
    };
    let processes =
        events.iter().filter(|event| event.name == "process_name" && event.pid != call.pid);
    Ok(json!({"time": call.dur / 1e6, "lanes": processes.map(lane).collect::<Value>()}))
}

impl Prediction {
    /// One page that needs nothing else: the graph after each pass, a timeline and memory. With a
    /// `trace` of the same plan, from [`Builder::trace`](crate::Builder::trace), the timeline shows a
    /// measured call too. The transformer must still be open.
    pub fn to_html(&self, trace: Option<&Path>) -> Result<String> {
        let (compiled, mut texts) = (&self.plan.compiled, Texts::default());
        let (parts, placed, assigned) =
            (compiled.shown_parts(), &compiled.plan.placed, self.plan.assigned()?);
        let cloned = distributed(
            placed.clone(),
            parts.iter().take(MAX_CHILDREN).map(|part| part.device.clone()),
        );
        let passes = [
            ("Simplify", ops(&assigned, assigned.listing(), false, &mut texts)),
            ("DeviceAssign", ops(&assigned, assigned.listing(), true, &mut texts)),
            ("Communication", ops(placed, placed.listing(), true, &mut texts)),
            ("Distributed", ops(placed, cloned.listing(), true, &mut texts)),
            ("AxesUpdate", ops(placed, axes_update(cloned).listing(), true, &mut texts)),
        ];
        let lane = |(part, lane): (&hetr_passes::Part, &hetr_passes::auto::Lane)| {
            let (program, held) = (&part.program, part.peak_bytes() - part.program.arena_bytes);
            let mut labels = program.labels.iter();
            let name = |step: &Step| {
                if matches!(step, Step::Kernel(_)) { None } else { labels.next().cloned() }
                    .unwrap_or_else(|| step.summary().what)
            };
            let names: Vec<_> = program.steps.iter().map(name).collect();
            let span = |span: &Span| {
                json!([
                    format!("{:?}", span.activity).to_lowercase(),
                    span.time.start,
                    span.time.end,
                    span.is_beside,
                    texts.of(&names[span.step])
                ])
            };
            let spans: Value = lane.spans.iter().map(span).collect();
            let kernels = lane
                .spans
                .iter()
                .filter(|span| span.activity == hetr_passes::auto::Activity::Compute);
            let memory: Value = kernels
                .map(|span| json!([span.time.start, held + part.live_bytes[span.step]]))
                .collect();
            json!({"device": part.device, "spans": spans, "memory": memory, "peak": part.peak_bytes()})
        };
        let lanes: Value = parts.iter().zip(&self.simulated.lanes).map(lane).collect();
        let measured = trace.map(|path| measured(path, &mut texts)).transpose()?;
        let data = json!({
            "summary": self.to_string(),
            "devices": compiled.devices.iter().map(Device::transformer).collect::<Value>(),
            "passes": passes,
            "predicted": {"time": self.simulated.time, "lanes": lanes},
            "measured": measured,
            "texts": texts.0,
        });
        // Only `<` could end the element that holds the data.
        let (before, after) =
            include_str!("page.html").split_once("DATA").expect("the page has the mark");
        Ok([
            before,
            &data.to_string().replace('<', "\\u003c"),
            &after.replace("SCRIPT", include_str!("page.js")),
        ]
        .concat())
    }
}
