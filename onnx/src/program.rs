//! A model's nodes, in the form that the importer works on.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use crate::data::Data;
use crate::modes::Modes;
use crate::ops::Operator;
use crate::pytorch::AtenCall;
use crate::{Result, ensure};

#[derive(Clone)]
pub enum Attribute {
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Data),
    Graph(Body),
}

#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub operator: &'static Operator,
    pub opset: i64,
    /// An empty name stands for one that is left out.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: BTreeMap<String, Attribute>,
    /// The values of enclosing graphs that its subgraphs read.
    pub captures: Vec<String>,
    pub aten: AtenCall,
    pub modes: Modes,
    /// What it is the softmax of, if it ends one that is spelled out.
    pub logits: Option<String>,
}

#[derive(Clone, Default)]
pub struct Body {
    pub inputs: Vec<String>,
    pub initializers: Vec<(String, Data)>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<String>,
}

impl Node {
    /// The names of all the values that it reads.
    pub fn reads(&self) -> impl Iterator<Item = &String> {
        let inputs = self.inputs.iter().filter(|name| !name.is_empty());
        self.modes.in_evaluation.iter().chain(&self.logits).chain(inputs).chain(&self.captures)
    }

    /// The first integer of an attribute.
    pub fn int(&self, name: &str) -> Option<i64> {
        match self.attributes.get(name)? {
            Attribute::Ints(ints) => ints.first().copied(),
            _ => None,
        }
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.attributes.values().filter_map(|attribute| match attribute {
            Attribute::Graph(body) => Some(body),
            _ => None,
        })
    }
}

impl Body {
    /// The values that it reads and does not make.
    pub fn free(&self) -> BTreeSet<&String> {
        let made = self.nodes.iter().flat_map(|node| &node.outputs);
        let given = self.inputs.iter().chain(self.initializers.iter().map(|(name, _)| name));
        let own: HashSet<_> = given.chain(made).collect();
        let read = self.nodes.iter().flat_map(Node::reads).chain(&self.outputs);
        read.filter(|name| !own.contains(name)).collect()
    }

    /// The position of the node that makes each value.
    pub fn producers(&self) -> HashMap<&str, usize> {
        let nodes = self.nodes.iter().enumerate();
        nodes.flat_map(|(at, node)| node.outputs.iter().map(move |name| (&**name, at))).collect()
    }

    /// Keeps the order of the file wherever that is valid.
    pub fn sort(&mut self) -> Result<()> {
        let mut names = HashSet::new();
        let given = self.inputs.iter().chain(self.initializers.iter().map(|(name, _)| name));
        for name in given.chain(self.nodes.iter().flat_map(|node| &node.outputs)) {
            ensure!(name.is_empty() || names.insert(name), "the value {name:?} is made twice");
        }
        let (producers, count) = (self.producers(), self.nodes.len());
        let (mut waits_for, mut readers) = (vec![0; count], vec![Vec::new(); count]);
        for (at, node) in self.nodes.iter().enumerate() {
            for &producer in node.reads().filter_map(|name| producers.get(&**name)) {
                waits_for[at] += 1;
                readers[producer].push(at);
            }
        }
        let mut ready: BTreeSet<_> = (0..count).filter(|&at| waits_for[at] == 0).collect();
        let mut order = Vec::with_capacity(count);
        while let Some(at) = ready.pop_first() {
            order.push(at);
            for &reader in &readers[at] {
                waits_for[reader] -= 1;
                ready.extend((waits_for[reader] == 0).then_some(reader));
            }
        }
        if let Some(stuck) = waits_for.iter().position(|&count| count > 0) {
            return Err(format!(
                "the graph has a cycle, at or before {:?}",
                self.nodes[stuck].name
            ));
        }
        let mut nodes: Vec<_> = self.nodes.drain(..).map(Some).collect();
        self.nodes = order.into_iter().filter_map(|at| nodes[at].take()).collect();
        Ok(())
    }
}
