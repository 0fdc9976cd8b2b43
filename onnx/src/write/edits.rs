//! How a file's nodes must change so that other runtimes compute what hetr does in evaluation.
//!
//! The importer's passes work on nodes whose functions are inlined. This finds, for each node of the
//! file, what they have made of it.

use std::collections::{BTreeMap, HashMap, HashSet};

use crate::ops::batch_norm_trains;
use crate::program::{Attribute, Body, Node};
use crate::{Result, ensure, proto};

/// What becomes of a node that was exported in training mode.
#[derive(Clone, PartialEq)]
pub enum Evaluation {
    /// It passes this value on.
    Identity(String),
    /// A dropout loses the input that switches it on.
    NoDropout,
    /// A batch norm uses its running statistics.
    RunningStatistics,
    /// RReLU's slopes are drawn between this bound and the same.
    Slope(f32),
}

/// The position of a node's function, if it is in one, and its first output.
pub type Key = (Option<usize>, String);

#[derive(Default)]
pub struct Edits {
    /// Every node that is in use, so that two of one key are seen to disagree.
    pub evaluations: HashMap<Key, Option<Evaluation>>,
    /// The weights that the exporter merged, each with the one that it kept.
    pub copies: BTreeMap<String, String>,
    /// For nodes of the main graph, by position: the inputs that read such a copy again.
    pub inputs: HashMap<usize, BTreeMap<usize, String>>,
    /// The nodes of the main graph that nothing reads any more, by position.
    pub dropped: HashSet<usize>,
    /// The values that something still reads.
    pub read: HashSet<String>,
    /// Those that only dropped nodes and inputs read.
    pub unread: HashSet<String>,
}

/// What the names of a function stand for at one call. The main graph has the default.
#[derive(Default)]
struct Frame<'m> {
    function: Option<usize>,
    prefix: String,
    /// With each, the input of the main graph's node that it stems from, if it does.
    values: HashMap<&'m str, (String, Option<usize>)>,
    /// The nodes of the function, among whose values an edit must stay.
    nodes: &'m [proto::Node],
}

impl Frame<'_> {
    fn value(&self, name: &str) -> String {
        self.values
            .get(name)
            .map_or_else(|| format!("{}{name}", self.prefix), |value| value.0.clone())
    }

    /// What the function calls `value`.
    fn name_of(&self, value: &str) -> Option<String> {
        if self.function.is_none() {
            return Some(value.into());
        }
        let made = self.nodes.iter().flat_map(|node| &node.output).map(|name| &**name);
        let names = self.values.keys().copied().chain(made);
        names.filter(|name| plain(&self.value(name)) == plain(value)).min().map(String::from)
    }
}

/// Without the number by which inlining tells calls apart.
fn plain(value: &str) -> &str {
    let numbered = value.rsplit_once('@').filter(|(_, number)| number.parse::<usize>().is_ok());
    numbered.map_or(value, |(name, _)| name)
}

struct Finder<'m> {
    functions: &'m [proto::Function],
    /// By name and first output.
    imported: HashMap<[String; 2], Vec<&'m Node>>,
    separated: &'m BTreeMap<String, String>,
    /// What the inputs of the main graph's current node are read as.
    reads: BTreeMap<usize, String>,
    edits: Edits,
}

/// `body` is `model` after the importer's passes, which have `separated` these copies.
pub fn find(
    model: &proto::Model,
    body: &Body,
    separated: &BTreeMap<String, String>,
) -> Result<Edits> {
    let (mut imported, mut bodies) = (HashMap::<_, Vec<_>>::new(), vec![body]);
    while let Some(body) = bodies.pop() {
        for node in &body.nodes {
            let first = node.outputs.first().map_or("", |name| plain(name));
            imported.entry([node.name.clone(), first.into()]).or_default().push(node);
            bodies.extend(node.bodies());
        }
    }
    let (reads, edits) = Default::default();
    let mut finder = Finder { functions: &model.functions, imported, separated, reads, edits };
    let graph = model.graph.as_ref().ok_or("it has no graph")?;
    let stored: HashSet<_> = body.initializers.iter().map(|(name, _)| name).collect();
    for (at, node) in graph.node.iter().enumerate() {
        finder.node(node, &Frame::default(), true)?;
        let mut reads = std::mem::take(&mut finder.reads);
        reads.retain(|&position, name| node.input[position] != *name);
        finder.edits.inputs.insert(at, reads);
        // The older exporter names its copies with `Identity`.
        if let ([original], [copy]) = (&node.input[..], &node.output[..])
            && stored.contains(copy)
        {
            finder.edits.copies.insert(copy.clone(), original.clone());
            finder.edits.dropped.insert(at);
        }
    }
    let mut edits = finder.edits;
    edits.drop_unread(graph);
    for (copy, original) in separated.iter().filter(|(copy, _)| stored.contains(copy)) {
        ensure!(edits.read.contains(copy), "{copy:?} cannot be parted from {original:?}; {ANEW}");
        edits.copies.insert(copy.clone(), original.clone());
    }
    Ok(edits)
}

const ANEW: &str = "export the model with optimize=False and without functions";

impl<'m> Finder<'m> {
    /// The importer has refused functions that are cyclic or nest too deep.
    fn node(&mut self, node: &'m proto::Node, frame: &Frame<'m>, is_main: bool) -> Result<()> {
        let own = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
        let name = format!("{}{}", frame.prefix, own.unwrap_or(&node.op_type));
        for inner in subgraphs(node).flat_map(|graph| &graph.node) {
            self.node(inner, frame, false)?;
        }
        let source = |position: usize| match is_main {
            true => Some(position),
            false => frame.values.get(&*node.input[position])?.1,
        };
        let is_called = |function: &proto::Function| {
            [&function.domain, &function.name, &function.overload]
                == [&node.domain, &node.op_type, &node.overload]
        };
        if let Some(at) = self.functions.iter().rposition(is_called) {
            let function = &self.functions[at];
            let inputs =
                node.input.iter().enumerate().map(|(at, name)| (frame.value(name), source(at)));
            let outputs =
                function.output.iter().zip(&node.output).filter(|pair| !pair.1.is_empty());
            let outputs = outputs.map(|(name, actual)| (name, (frame.value(actual), None)));
            let values = function.input.iter().zip(inputs).chain(outputs);
            let values = values.map(|(name, value)| (&**name, value)).collect();
            let inner = Frame {
                function: Some(at),
                prefix: format!("{name}."),
                values,
                nodes: &function.node,
            };
            return function.node.iter().try_for_each(|node| self.node(node, &inner, false));
        }

        let Some(first) = node.output.first().filter(|name| !name.is_empty()) else {
            return Ok(());
        };
        let value = frame.value(first);
        let found = self.imported.get(&[name.clone(), plain(&value).into()]);
        for imported in found.into_iter().flatten() {
            let evaluation = evaluation(imported, frame)?;
            let known = self.edits.evaluations.entry((frame.function, first.clone()));
            ensure!(
                *known.or_insert(evaluation.clone()) == evaluation,
                "{name:?} is in training mode in only some of its uses; {ANEW}"
            );
            for (position, (given, read)) in node.input.iter().zip(&imported.inputs).enumerate() {
                let given = frame.value(given);
                let is_copy = self.separated.get(read) == Some(&given);
                let Some(source) = source(position).filter(|_| is_copy || *read == given) else {
                    continue;
                };
                let other = self.reads.insert(source, read.clone());
                ensure!(
                    other.is_none_or(|other| other == *read),
                    "{name:?} has merged weights; {ANEW}"
                );
            }
        }
        Ok(())
    }
}

fn subgraphs(node: &proto::Node) -> impl Iterator<Item = &proto::Graph> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_deref())
}

fn evaluation(node: &Node, frame: &Frame<'_>) -> Result<Option<Evaluation>> {
    if let Some(value) = &node.modes.in_evaluation {
        let name = frame.name_of(value);
        let name = name.ok_or(format!("the dropout at {:?} spans functions; {ANEW}", node.name))?;
        return Ok(Some(Evaluation::Identity(name)));
    }
    let bound = |name, default| match node.attributes.get(name) {
        Some(Attribute::Floats(one)) => one.first().copied().unwrap_or(default),
        _ => default,
    };
    Ok(match node.operator.name {
        _ if !node.modes.follows_mode => None,
        "Dropout" => (node.inputs.len() > 2).then_some(Evaluation::NoDropout),
        "BatchNormalization" => batch_norm_trains(node).then_some(Evaluation::RunningStatistics),
        "RandomUniformLike" => {
            Some(Evaluation::Slope((bound("low", 0.0) + bound("high", 1.0)) / 2.0))
        }
        other => {
            return Err(format!("{other} at {:?} cannot be put in evaluation mode", node.name));
        }
    })
}

impl Edits {
    /// Drops what only served training, such as the draws of a mask. What the file itself never read
    /// stays, with all that it reads.
    fn drop_unread(&mut self, graph: &proto::Graph) {
        let outputs = graph.output.iter().map(|output| &*output.name);
        let before: HashSet<_> = graph.node.iter().flat_map(reads).chain(outputs.clone()).collect();
        let mut readers = HashMap::<String, usize>::new();
        let after =
            Vec::from_iter(graph.node.iter().enumerate().map(|(at, node)| self.reads(at, node)));
        for name in after.iter().flatten().cloned().chain(outputs.map(String::from)) {
            *readers.entry(name).or_default() += 1;
        }
        for (at, node) in graph.node.iter().enumerate().rev() {
            let is_read = |name: &String| readers.get(name).is_some_and(|&count| count > 0);
            let mut outputs = node.output.iter().filter(|name| !name.is_empty());
            if outputs.clone().any(|name| before.contains(&**name)) && !outputs.any(is_read) {
                self.dropped.insert(at);
                after[at].iter().for_each(|name| *readers.entry(name.clone()).or_default() -= 1);
            }
        }
        self.read =
            readers.into_iter().filter(|&(_, count)| count > 0).map(|(name, _)| name).collect();
        self.unread = before
            .into_iter()
            .filter(|name| !self.read.contains(*name))
            .map(String::from)
            .collect();
    }

    /// What a node of the main graph reads once it is edited.
    fn reads(&self, at: usize, node: &proto::Node) -> Vec<String> {
        let mut all = Vec::from_iter(reads(node).into_iter().map(String::from));
        self.inputs[&at].iter().for_each(|(&position, copy)| all[position].clone_from(copy));
        match node.output.first().and_then(|first| self.evaluations.get(&(None, first.clone()))) {
            _ if self.dropped.contains(&at) => all.clear(),
            Some(Some(Evaluation::Identity(value))) => all = vec![value.clone()],
            Some(Some(Evaluation::NoDropout)) => all.truncate(2),
            _ => {}
        }
        all
    }
}

/// Its inputs, and then all that its subgraphs read.
fn reads(node: &proto::Node) -> Vec<&str> {
    let mut all = Vec::from_iter(node.input.iter().map(|name| &**name));
    for graph in subgraphs(node) {
        all.extend(graph.node.iter().flat_map(reads));
        all.extend(graph.output.iter().map(|output| &*output.name));
    }
    all
}
