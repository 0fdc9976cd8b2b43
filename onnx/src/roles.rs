//! What ONNX does not say: which initializers are weights, and which inputs decide shapes.

use std::collections::HashSet;

use hetr_graph::Kind;

use crate::data::Data;
use crate::program::{Body, Node};
use crate::pytorch::{Exporter, is_generated};

/// A tensor that is not trained becomes a variable if it is larger, so that plans do not hold it.
const MAX_CONSTANT_ELEMENTS: usize = 1 << 16;

/// What modules usually call their buffers, which PyTorch's older exporter does not list.
const BUFFERS: [&str; 8] =
    ["mean", "std", "running_mean", "running_var", "pe", "inv_freq", "weight_u", "weight_v"];

/// What an initializer becomes.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Weight,
    Frozen,
    Constant,
}

pub struct Roles<'b> {
    /// The initializers that some op reads in the place of a weight.
    layer_weights: HashSet<&'b str>,
    /// Those that some op reads in any place but that of a statistic or a scale.
    computed_with: HashSet<&'b str>,
    statistics: HashSet<&'b str>,
    /// The values that must be known to compile.
    deciding: HashSet<&'b str>,
    exporter: &'b Exporter,
}

/// The nodes of `body` and of its subgraphs, in order.
fn all_nodes(body: &Body) -> Vec<&Node> {
    let with_inner = |node| Node::bodies(node).flat_map(all_nodes).chain([node]);
    body.nodes.iter().flat_map(with_inner).collect()
}

fn inputs_at<'b>(node: &'b Node, positions: &'static [usize]) -> impl Iterator<Item = &'b str> {
    positions.iter().filter_map(|&position| node.inputs.get(position)).map(|name| &**name)
}

impl<'b> Roles<'b> {
    pub fn of(body: &'b Body, exporter: &'b Exporter) -> Self {
        let (layer_weights, computed_with, statistics, deciding) = Default::default();

        let mut roles = Self { layer_weights, computed_with, statistics, deciding, exporter };
        let nodes = all_nodes(body);
        for node in nodes.iter().rev() {
            let operator = node.operator;
            roles.layer_weights.extend(inputs_at(node, operator.weights));
            roles.statistics.extend(inputs_at(node, operator.statistics));
            let is_plain =
                |at: &usize| ![operator.statistics, operator.settings].concat().contains(at);
            let plain = (0..node.inputs.len()).filter(is_plain);
            roles.computed_with.extend(plain.map(|at| &*node.inputs[at]));
            if matches!(operator.name, "Identity" | "Transpose" | "Cast")
                && node.outputs.iter().any(|name| roles.layer_weights.contains(&**name))
            {
                roles.layer_weights.extend(inputs_at(node, &[0]));
            }
        }

        // Devices compute what a weight has touched, so that makes no input decide.
        let stored =
            body.initializers.iter().filter(|(name, data)| roles.is_surely_weight(name, data));
        let mut learnt: HashSet<_> = stored.map(|(name, _)| &**name).collect();
        for node in nodes.iter().filter(|node| node.operator.reads_values()) {
            if node.reads().any(|name| learnt.contains(&**name)) {
                learnt.extend(node.outputs.iter().map(|name| &**name));
            }
        }
        roles.find_deciding(body, &learnt, false);
        roles
    }

    fn find_deciding(&mut self, body: &'b Body, learnt: &HashSet<&str>, in_loop: bool) {
        let names = |names: &'b [String]| names.iter().map(|name| &**name);
        for node in body.nodes.iter().rev() {
            let decides = |name: &str| self.deciding.contains(name) && !learnt.contains(name);
            let mut needs_all = node.operator.reads_values() && names(&node.outputs).any(decides);
            for inner in node.bodies() {
                // A loop's first inputs are its counter and its condition.
                let is_loop = usize::from(node.operator.name == "Loop");
                let mut before = usize::MAX;
                while before != self.deciding.len() {
                    before = self.deciding.len();
                    self.deciding.extend(names(&inner.outputs).filter(|_| needs_all));
                    self.find_deciding(inner, learnt, in_loop || node.operator.name != "If");
                    let mut carried = names(&inner.inputs).skip(2 * is_loop);
                    if needs_all || !carried.any(|name| self.deciding.contains(name)) {
                        break;
                    }
                    needs_all = true;
                }
            }
            // The devices choose a branch that may differ from round to round.
            if !in_loop || node.operator.name != "If" {
                self.deciding.extend(inputs_at(node, node.operator.known));
            }
            self.deciding.extend(names(&node.inputs).filter(|_| needs_all));
        }
    }

    pub fn decides(&self, name: &str) -> bool {
        self.deciding.contains(name)
    }

    fn may_be_weight(&self, name: &str, data: &Data) -> bool {
        data.dtype.kind() == Kind::Float && self.computed_with.contains(name)
    }

    pub fn is_surely_weight(&self, name: &str, data: &Data) -> bool {
        let is_called_so = ["weight", "bias"].iter().any(|end| name.ends_with(end));
        let seems_so =
            !data.shape.is_empty() && (is_called_so || self.layer_weights.contains(name));
        self.may_be_weight(name, data) && self.is_parameter(name).unwrap_or(seems_so)
    }

    /// Whether `name` is a parameter or a buffer, if the file or the name tells.
    fn is_parameter(&self, name: &str) -> Option<bool> {
        let is_buffer = name.rsplit('.').next().is_some_and(|last| BUFFERS.contains(&last));
        self.exporter
            .is_parameter(name)
            .or((self.exporter.is_pytorch && is_buffer).then_some(false))
    }

    pub fn role(&self, name: &str, data: &Data) -> Role {
        let (exporter, is_statistic) = (self.exporter, self.statistics.contains(name));
        let may_vary = self.may_be_weight(name, data) && !self.decides(name);
        // PyTorch names only a module's own tensors. Other exporters name epsilons too.
        let is_named = !is_generated(name) && (exporter.is_pytorch || data.elements() > 1);
        let seems_weight = !exporter.has_list() && is_named && may_vary && !is_statistic;
        let is_listed = self.is_parameter(name).is_some();
        if self.is_surely_weight(name, data) || seems_weight && !is_listed {
            Role::Weight
        } else if data.elements() > MAX_CONSTANT_ELEMENTS || is_statistic || is_listed && may_vary {
            Role::Frozen
        } else {
            Role::Constant
        }
    }
}
