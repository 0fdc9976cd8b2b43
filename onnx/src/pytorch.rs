//! What PyTorch's exporters say in a file beyond ONNX itself.
//!
//! The newer one lists the module's parameters and buffers, and notes on each node the ATen call that
//! it stems from. That has what only training needs, such as `padding_idx`.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::proto;

fn metadata(pairs: &[proto::Pair], suffix: &str) -> Option<String> {
    let pair = pairs.iter().find(|pair| pair.key.ends_with(suffix))?;
    Some(String::from_utf8_lossy(&pair.value).into_owned())
}

/// The call that a node stems from.
#[derive(Clone, Default)]
pub struct AtenCall {
    /// Such as `max.dim`. It is empty if the file does not say.
    pub op: String,
    /// Split at every comma, so a list counts as several.
    arguments: Vec<String>,
}

impl AtenCall {
    /// Reads the likes of `… [target=torch.ops.aten.relu.default](args = (%x,), kwargs = {})`.
    pub fn of(node: &proto::Node) -> Option<Self> {
        let text = metadata(&node.metadata_props, ".fx_node")?;
        let (op, rest) = text.split_once("target=torch.ops.aten.")?.1.split_once("](args = (")?;
        let arguments = rest.rsplit_once("), kwargs")?.0.split(',');
        Some(Self { op: op.into(), arguments: arguments.map(|word| word.trim().into()).collect() })
    }

    /// Whether it is an overload of `op`.
    pub fn is(&self, op: &str) -> bool {
        self.op.split('.').next() == Some(op)
    }

    pub fn argument(&self, position: usize) -> &str {
        self.arguments.get(position).map_or("", |argument| argument)
    }

    /// Whether it is a normalisation that updates running statistics.
    pub fn tracks_statistics(&self) -> bool {
        (self.op.contains("batch_norm") || self.is("instance_norm"))
            && self.argument(3).starts_with('%')
            && self.argument(5) == "True"
    }
}

/// What a file says of its exporter.
pub struct Exporter {
    pub is_pytorch: bool,
    /// The module's parameters and buffers, each with whether it is a parameter.
    declared: HashMap<String, bool>,
    /// Their names, by what ATen calls call them.
    placeholders: BTreeMap<String, String>,
    /// The buffers that a forward pass changes, each with the name of its new value.
    pub mutations: Vec<(String, String)>,
    /// The arguments of all ATen calls.
    arguments: HashSet<String>,
}

impl Exporter {
    /// Reads lines such as `p_fc_weight: PARAMETER target='fc.weight'`.
    pub fn of(model: &proto::Model) -> Self {
        let graph = model.graph.as_ref();
        let signature = graph.and_then(|graph| metadata(&graph.metadata_props, ".graph_signature"));
        let (mut declared, mut placeholders) = (HashMap::new(), BTreeMap::new());
        let mut mutations = Vec::new();
        for line in signature.unwrap_or_default().lines() {
            let Some((name, rest)) = line.split_once(": ") else { continue };
            let Some((kind, rest)) = rest.split_once(" target='") else { continue };
            let target = rest.split('\'').next().unwrap_or_default().to_owned();
            if kind == "BUFFER_MUTATION" {
                mutations.push((target, name.to_owned()));
            } else {
                declared.entry(target.clone()).or_insert(kind == "PARAMETER");
                placeholders.insert(format!("%{name}"), target);
            }
        }
        let calls = graph.iter().flat_map(|graph| &graph.node).filter_map(AtenCall::of);
        let arguments = calls.flat_map(|call| call.arguments).collect();
        let is_pytorch = model.producer_name == b"pytorch";
        Self { is_pytorch, declared, placeholders, mutations, arguments }
    }

    /// Whether the file lists the module's parameters and buffers.
    pub fn has_list(&self) -> bool {
        !self.declared.is_empty()
    }

    /// Whether `name` is a parameter or a buffer, if it is listed.
    pub fn is_parameter(&self, name: &str) -> Option<bool> {
        self.declared.get(name).copied()
    }

    /// The parameter or buffer that an argument of an ATen call stands for.
    pub fn target(&self, argument: &str) -> Option<&String> {
        self.placeholders.get(argument)
    }

    /// The parameters and buffers among the arguments of a call, in order.
    pub fn targets<'o>(&'o self, call: &'o AtenCall) -> impl Iterator<Item = &'o String> {
        call.arguments.iter().filter_map(|argument| self.target(argument))
    }

    /// Signs that the exporter folded or merged parameters: those that the model reads and that are
    /// not among `weights`, and weights whose names it made up. Of tied parameters it reads one.
    pub fn rewritten(&self, weights: &[&str]) -> Vec<String> {
        let present: HashSet<_> = weights.iter().collect();
        let read = self.placeholders.iter().filter(|&(placeholder, name)| {
            self.declared[name] && self.arguments.contains(placeholder)
        });
        let lost = read.map(|(_, name)| &**name).filter(|name| !present.contains(name));
        let invented = weights.iter().copied().filter(|name| self.is_pytorch && is_generated(name));
        lost.chain(invented).map(String::from).collect()
    }
}

/// Whether an exporter made the name up, as it does for a constant that it has worked out.
pub fn is_generated(name: &str) -> bool {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    stem.contains("::") || stem.ends_with("_output_") || ["", "val_", "_v_"].contains(&stem)
}
