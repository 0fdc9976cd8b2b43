//! Makes a model that was exported in training mode serve both modes, as its module did.
//!
//! The file then has dropout switched on and batch norm on the batch's statistics, with nothing that
//! stores the running ones. What a file switches off, or leaves to an input, stays as it says.

use std::collections::{HashMap, HashSet};

use crate::ops::{RUNNING_STATISTICS, batch_norm_trains};
use crate::program::{Attribute, Body, Node};
use crate::pytorch::Exporter;
use crate::roles::{Role, Roles};

const EXPORT_AGAIN: &str = "export the model with optimize=False";

/// How a node differs between training and evaluation.
#[derive(Clone, Default)]
pub struct Modes {
    /// Whether it does what the file says only in training.
    pub follows_mode: bool,
    /// The value that it equals in evaluation.
    pub in_evaluation: Option<String>,
    /// The initializers that training assigns to, each with its new value.
    pub updates: Vec<(String, String)>,
    /// Whether it makes the new value of a buffer, through which no gradient flows.
    pub is_detached: bool,
    /// Why it cannot be trained as its module would be.
    pub refusal: Option<String>,
}

struct Marker<'o> {
    exporter: &'o Exporter,
    /// The values that depend on an input.
    fed: HashSet<String>,
    /// For each value that is a buffer or a copy of one, that buffer.
    buffers: HashMap<String, String>,
    /// For each running statistic that is updated, its latest value.
    latest: HashMap<String, String>,
}

pub fn mark(body: &mut Body, exporter: &Exporter) {
    let roles = Roles::of(body, exporter);
    let stored =
        body.initializers.iter().filter(|(name, data)| !roles.is_surely_weight(name, data));
    let buffers = stored.map(|(name, _)| (name.clone(), name.clone())).collect();
    let frozen =
        body.initializers.iter().filter(|(name, data)| roles.role(name, data) == Role::Frozen);
    let frozen: HashSet<_> = frozen.map(|(name, _)| name.clone()).collect();
    let mut marker = Marker { exporter, fed: HashSet::new(), buffers, latest: HashMap::new() };
    marker.body(body, false);
    for (buffer, value) in &exporter.mutations {
        let producers =
            body.nodes.iter_mut().filter(|node| node.outputs == std::slice::from_ref(value));
        producers.for_each(|node| node.modes.is_detached = true);
        if frozen.contains(buffer) && !marker.latest.contains_key(buffer) {
            store_buffer(body, buffer, value);
        }
    }
}

/// A buffer such as spectral norm's gets its new value where that is first read.
fn store_buffer(body: &mut Body, buffer: &String, value: &String) {
    let reader = |name| body.nodes.iter().position(|node| node.reads().any(|read| read == name));
    match (reader(value), reader(buffer)) {
        (Some(at), _) => body.nodes[at].modes.updates.push((buffer.clone(), value.clone())),
        (None, Some(at)) => {
            let problem = format!("the exporter left out how training changes {buffer:?}");
            body.nodes[at].modes.refusal.get_or_insert(problem);
        }
        (None, None) => {}
    }
}

impl Marker<'_> {
    fn body(&mut self, body: &mut Body, is_subgraph: bool) {
        self.fed.extend(body.inputs.iter().cloned());
        let slopes = body.nodes.iter().filter(|node| node.operator.name == "PRelu");
        let slopes: HashSet<_> = slopes.filter_map(|node| node.inputs.get(1).cloned()).collect();
        for mut node in std::mem::take(&mut body.nodes) {
            for attribute in node.attributes.values_mut() {
                if let Attribute::Graph(inner) = attribute {
                    self.body(inner, true);
                }
            }
            if node.reads().any(|name| self.fed.contains(name)) {
                self.fed.extend(node.outputs.iter().filter(|name| !name.is_empty()).cloned());
            }
            match node.operator.name {
                "Dropout" => {
                    let switch = node.inputs.get(2);
                    node.modes.follows_mode = switch.is_none_or(|name| !self.fed.contains(name));
                }
                // The slopes of RReLU.
                "RandomUniformLike" => {
                    node.modes.follows_mode = node.outputs.iter().any(|name| slopes.contains(name));
                }
                "BatchNormalization"
                    if batch_norm_trains(&node) || node.aten.tracks_statistics() =>
                {
                    body.nodes.extend(self.batch_norm(&mut node, is_subgraph));
                }
                "Conv" | "ConvTranspose" | "Gemm" if node.aten.tracks_statistics() => {
                    let problem = "the exporter folded a batch norm in training mode into it";
                    node.modes.refusal = Some(format!("{problem}; {EXPORT_AGAIN}"));
                }
                "InstanceNormalization" if node.aten.tracks_statistics() => {
                    let problem = "the exporter left out its running statistics";
                    node.modes.refusal = Some(format!("{problem}; export with dynamo=False"));
                }
                "Identity" | "Cast" | "Expand" | "Tile" => self.copy(&node, 0, 0),
                _ => {}
            }
            body.nodes.push(node);
        }
    }

    /// Notes that an output stands for the same buffer as an input does, if any.
    fn copy(&mut self, node: &Node, input: usize, output: usize) {
        let buffer = node.inputs.get(input).and_then(|name| self.buffers.get(name)).cloned();
        let output = node.outputs.get(output).filter(|name| !name.is_empty());
        self.buffers.extend(output.cloned().zip(buffer));
    }

    /// The nodes that work out its running statistics, if those are stored.
    fn batch_norm(&mut self, node: &mut Node, is_subgraph: bool) -> Vec<Node> {
        let buffer = |position: usize| self.buffers.get(node.inputs.get(position)?).cloned();
        let (Some(mean), Some(variance), Some(y)) = (buffer(3), buffer(4), node.outputs.first())
        else {
            return Vec::new();
        };
        let is_merged = |position, name| {
            self.exporter.target(node.aten.argument(position)).is_some_and(|own| own != name)
        };
        node.modes.follows_mode = true;
        if is_subgraph {
            node.modes.refusal = Some("a subgraph cannot update running statistics".into());
            return Vec::new();
        } else if mean == variance || is_merged(3, &mean) || is_merged(4, &variance) {
            let problem = "its running statistics were merged with equal tensors";
            node.modes.refusal = Some(format!("{problem}; {EXPORT_AGAIN}"));
            return Vec::new();
        }
        let buffers = [mean, variance];
        let values = ["mean", "variance"].map(|name| format!("{y} (running {name})"));
        let mut statistics = Vec::new();
        for ((operator, buffer), value) in RUNNING_STATISTICS.iter().zip(&buffers).zip(&values) {
            let old = self.latest.insert(buffer.clone(), value.clone());
            let inputs = vec![node.inputs[0].clone(), old.unwrap_or_else(|| buffer.clone())];
            let (outputs, modes) = (vec![value.clone()], Modes::default());
            statistics.push(Node { operator, inputs, outputs, modes, ..node.clone() });
        }
        node.modes.updates = buffers.into_iter().zip(values).collect();
        self.copy(node, 3, 1);
        self.copy(node, 4, 2);
        statistics
    }
}
