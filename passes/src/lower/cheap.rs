//! Finds the values that are cheaper to compute again in each kernel than to store.
//!
//! They are a few plain operations away from 16-bit floats, like an activation less its mean. To
//! store one would double the traffic that the low precision is there to halve.

use hetr_graph::{Binary, DType, Elementwise, Kind, Module, Node, NodeId, Op, Unary};

use super::fuse::is_view;

/// The most operations that are repeated for one value.
const MAX_OPS: usize = 24;

/// What it takes to compute a value from those that are stored.
#[derive(Clone, Default)]
struct Recipe {
    /// Those that have an element for each of its own.
    loads: Vec<NodeId>,
    ops: usize,
    widens: bool,
}

pub fn cheap_values(module: &Module) -> Vec<bool> {
    let mut recipes: Vec<Option<Recipe>> = Vec::with_capacity(module.nodes.len());
    for node in &module.nodes {
        recipes.push(is_plain(node).then(|| recipe(module, node, &recipes)).flatten());
    }
    recipes.iter().map(Option::is_some).collect()
}

fn is_plain(node: &Node) -> bool {
    let Op::Elementwise(function) = node.op else { return false };
    match function {
        Elementwise::Binary(function) => !matches!(function, Binary::Pow | Binary::Rem),
        Elementwise::Unary(function) => matches!(function, Unary::Neg | Unary::Not | Unary::Abs),
        Elementwise::Compare(_) | Elementwise::Select => true,
        Elementwise::Cast => node.ty.dtype == DType::F32,
        Elementwise::Random => false,
    }
}

fn recipe(module: &Module, node: &Node, recipes: &[Option<Recipe>]) -> Option<Recipe> {
    let widens = module.is_widening(node) && node.ty.dtype.kind() == Kind::Float;
    let mut own = Recipe { loads: Vec::new(), ops: 1, widens };
    for &input in &node.inputs {
        match &recipes[input.index()] {
            Some(Recipe { loads, ops, .. }) => {
                (own.ops, own.widens) = (own.ops + ops, true);
                own.loads.extend(loads);
            }
            None if repeats(module, input) => {}
            None => own.loads.push(input),
        }
    }
    own.loads.sort_unstable();
    own.loads.dedup();
    let bytes: usize = own.loads.iter().map(|&load| module[load].ty.dtype.size()).sum();
    (own.widens && own.ops <= MAX_OPS && bytes <= DType::F32.size()).then_some(own)
}

/// Whether `id` is a broadcast of something smaller.
fn repeats(module: &Module, id: NodeId) -> bool {
    let below = |&at: &NodeId| is_view(&module[at].op).then(|| module[at].inputs[0]);
    let elements = module[id].ty.elements();
    std::iter::successors(Some(id), below).any(|at| module[at].ty.elements() < elements)
}
