//! PyTorch's exporters store equal weights once, such as the gains of new norms. They must train
//! apart, so each gets its own initializer again.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::program::{Body, Node};
use crate::pytorch::Exporter;
use crate::roles::{Role, Roles};

/// Returns the copies that the graph of the file does not name, each with its original. It also
/// removes the nodes and initializers that no output needs.
pub fn separate(body: &mut Body, exporter: &Exporter) -> BTreeMap<String, String> {
    let unnamed = from_calls(body, exporter);
    from_identities(body, exporter);
    unnamed
}

/// The newer exporter has a node read the one that it kept, but its ATen call names the right one.
fn from_calls(body: &mut Body, exporter: &Exporter) -> BTreeMap<String, String> {
    let stored: HashMap<_, _> = body.initializers.iter().cloned().collect();
    let mut readers = HashMap::new();
    for name in body.nodes.iter().flat_map(Node::reads) {
        *readers.entry(name.clone()).or_insert(0) += 1;
    }
    let mut restored = BTreeMap::new();
    for node in &mut body.nodes {
        let mut targets = Vec::from_iter(exporter.targets(&node.aten));
        // A linear layer may end in a node that adds just its bias.
        if node.operator.name == "Add" && node.aten.is("linear") {
            targets.drain(..targets.len().min(1));
        }
        let is_declared = |name: &&mut String| exporter.is_parameter(name).is_some();
        let inputs = Vec::from_iter(node.inputs.iter_mut().filter(is_declared));
        if inputs.len() != targets.len() {
            continue;
        }
        for (input, target) in inputs.into_iter().zip(targets) {
            let is_merged = readers[input] > 1 && !stored.contains_key(target);
            if let Some(data) = stored.get(input).filter(|_| is_merged) {
                if restored.insert(target.clone(), input.clone()).is_none() {
                    body.initializers.push((target.clone(), data.clone()));
                }
                input.clone_from(target);
            }
        }
    }
    restored
}

/// The older exporter names the copies with `Identity`.
fn from_identities(body: &mut Body, exporter: &Exporter) {
    let (roles, stored) = (Roles::of(body, exporter), body.initializers.iter());
    let stored: HashMap<_, _> = stored.map(|(name, data)| (name, data)).collect();
    let copy = |node: &Node| match (node.operator.name, &node.inputs[..], &node.outputs[..]) {
        ("Identity", [from], [to]) if node.name.starts_with("Identity_") => {
            let data = stored.get(from).filter(|data| roles.role(to, data) != Role::Constant)?;
            Some((to.clone(), (*data).clone()))
        }
        _ => None,
    };
    let mut copies: Vec<_> = body.nodes.iter().map(copy).collect();
    let mut needed: HashSet<_> = body.outputs.iter().cloned().collect();
    let mut nodes = Vec::new();
    for (node, copy) in body.nodes.drain(..).zip(&copies).rev() {
        if copy.is_none() && node.outputs.iter().any(|name| needed.contains(name)) {
            needed.extend(node.reads().cloned());
            nodes.push(node);
        }
    }
    body.nodes.extend(nodes.into_iter().rev());
    body.initializers.extend(copies.drain(..).flatten());
    body.initializers.retain(|(name, _)| needed.contains(name));
}
