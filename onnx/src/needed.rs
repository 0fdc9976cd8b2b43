//! Cuts a model down to what some of its values need.

use std::collections::{HashMap, HashSet};

use crate::proto::{Graph, Node, ValueInfo};

/// Its inputs, and all that its subgraphs name.
fn reads(node: &Node) -> Vec<&String> {
    let graphs = node.attribute.iter().filter_map(|attribute| attribute.g.as_deref());
    let inner = graphs.flat_map(|graph| {
        graph.node.iter().flat_map(reads).chain(graph.output.iter().map(|own| &own.name))
    });
    node.input.iter().chain(inner).collect()
}

/// Makes those of `results` that nodes make the outputs of `graph`, and removes what they do not need.
/// Inputs stay unless they cannot be read.
pub fn keep_for(graph: &mut Graph, results: &[String], is_readable: impl Fn(&ValueInfo) -> bool) {
    let made = graph.node.iter().flat_map(|node| node.output.iter().map(move |name| (name, node)));
    let producers: HashMap<_, _> = made.filter(|(name, _)| !name.is_empty()).collect();
    let output = |name: &String| {
        let declared = graph.output.iter().find(|own| own.name == *name).cloned();
        declared.or_else(|| {
            producers.contains_key(name).then(|| ValueInfo { name: name.clone(), ty: None })
        })
    };
    let outputs = Vec::from_iter(results.iter().filter_map(output));
    let (mut needed, mut waiting) = (HashSet::new(), Vec::from_iter(results));
    while let Some(name) = waiting.pop() {
        if needed.insert(name.clone()) {
            waiting.extend(producers.get(name).into_iter().flat_map(|node| reads(node)));
        }
    }
    if !outputs.is_empty() {
        graph.output = outputs;
        graph.node.retain(|node| {
            node.output.iter().any(|name| !name.is_empty() && needed.contains(name))
        });
        let stored: HashSet<_> =
            graph.initializer.iter().map(|tensor| tensor.name.clone()).collect();
        graph.input.retain(|input| {
            needed.contains(&input.name) || !stored.contains(&input.name) && is_readable(input)
        });
        graph.initializer.retain(|tensor| needed.contains(&tensor.name));
    }
}
