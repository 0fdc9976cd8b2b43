//! One round of a loop, and the axes along which all rounds can be split.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use petgraph::unionfind::UnionFind;

use super::Output;
use crate::op::gcd;
use crate::{Module, Node, NodeId, Op, Type};

/// One round of a [`Loop`](super::Loop).
#[derive(Debug)]
pub struct Body {
    /// It starts with a [`Parameter`](super::Parameter) for each operand, and its results are the
    /// next state.
    pub(crate) module: Module,
    pub(super) parameters: usize,
    /// How many operands after the state are sliced.
    sliced: usize,
    /// The nodes that it was made to stack.
    pub(super) outputs: Vec<NodeId>,
    /// The loop's factor on each axis of each node.
    factors: Vec<Vec<Option<usize>>>,
    /// Passes hash an op many times.
    digest: u64,
}

fn identity(node: &Node) -> impl Hash + Eq {
    (&node.op, &node.inputs, &node.ty)
}

impl Body {
    pub(crate) fn new(
        module: Module,
        parameters: usize,
        sliced: usize,
        outputs: Vec<NodeId>,
    ) -> Self {
        let mut hasher = DefaultHasher::new();
        module.nodes.iter().for_each(|node| identity(node).hash(&mut hasher));
        let factors = find_factors(&module, parameters);
        Self { module, parameters, sliced, outputs, factors, digest: hasher.finish() }
    }

    /// How many parts the state has.
    pub fn carried(&self) -> usize {
        self.module.results.len()
    }

    /// Whether each round reads one slice of this operand.
    pub fn is_sliced(&self, operand: usize) -> bool {
        (self.carried()..self.carried() + self.sliced).contains(&operand)
    }

    /// Those of a node, or of its values in all rounds.
    pub fn factors(&self, id: NodeId, is_stacked: bool) -> Vec<Option<usize>> {
        is_stacked.then_some(None).into_iter().chain(self.factors[id.index()].clone()).collect()
    }

    /// The length of a factor of a loop with these `operands`.
    pub fn length(&self, factor: usize, operands: &[&Type]) -> usize {
        let axes = operands.iter().enumerate().flat_map(|(at, ty)| {
            ty.dims.iter().zip(self.factors(NodeId::new(at), self.is_sliced(at)))
        });
        axes.filter(|(_, own)| *own == Some(factor)).fold(0, |len, (dim, _)| gcd(len, dim.len))
    }

    /// Whether there are loops inside.
    pub fn has_loops(&self) -> bool {
        self.module.nodes.iter().any(|node| matches!(node.op, Op::Loop(_)))
    }

    /// The round of a loop whose `operands` are parts of those that it was made for.
    pub fn resized(&self, operands: &[&Type]) -> Module {
        let mut shares = HashMap::new();
        for (at, ty) in operands.iter().enumerate() {
            let parts = ty.dims.iter().skip(usize::from(self.is_sliced(at)));
            for ((part, whole), factor) in
                parts.zip(&self.module.nodes[at].ty.dims).zip(&self.factors[at])
            {
                shares.extend(factor.map(|factor| (factor, [part.len, whole.len])));
            }
        }
        let mut module = self.module.clone();
        for (node, factors) in module.nodes.iter_mut().zip(&self.factors) {
            for (dim, factor) in node.ty.dims.iter_mut().zip(factors) {
                if let Some([part, whole]) = factor.map(|factor| shares[&factor]) {
                    dim.len = (dim.len as u128 * part as u128 / whole as u128) as usize;
                }
            }
        }
        module
    }

    /// For each node, whether any of `outputs` depends on it.
    pub fn needed(&self, outputs: impl IntoIterator<Item = Output>) -> Vec<bool> {
        let root = |output| match output {
            Output::Last(part) => NodeId::new(part),
            Output::Stacked(id) => id,
        };
        let mut waiting = Vec::from_iter(outputs.into_iter().map(root));
        let mut needed = vec![false; self.module.nodes.len()];
        while let Some(id) = waiting.pop() {
            if !std::mem::replace(&mut needed[id.index()], true) {
                waiting.extend(
                    self.module[id].inputs.iter().chain(self.module.results.get(id.index())),
                );
            }
        }
        needed
    }
}

/// Joins the axes that the factors of the ops and the state tie together. Such a class is a factor of
/// the loop if an operand has it, and no op needs it whole or sums over it.
fn find_factors(module: &Module, parameters: usize) -> Vec<Vec<Option<usize>>> {
    let mut starts = vec![0];
    module.nodes.iter().for_each(|node| starts.push(starts[starts.len() - 1] + node.ty.rank()));
    let axes = |id: NodeId| starts[id.index()]..starts[id.index() + 1];
    let (mut classes, mut whole) = (UnionFind::new(starts[module.nodes.len()]), Vec::new());
    for (part, &next) in module.results.iter().enumerate() {
        axes(NodeId::new(part)).zip(axes(next)).for_each(|(a, b)| _ = classes.union(a, b));
    }
    for (id, node) in module.iter().skip(parameters) {
        let (rules, types) = (node.op.rules(), module.signature(node));
        let factors = rules.factors(&types);
        let count = factors.lengths(&types).len();
        let depends_on_position = |factor: usize| {
            let starts = Vec::from_iter((0..count).map(|other| usize::from(other == factor)));
            rules.shifted(&starts, &node.ty).is_some_and(|op| op != node.op)
        };
        let tensors = node.inputs.iter().zip(&factors.operands).chain([(&id, &factors.result)]);
        let mut first = HashMap::new();
        for (axis, &factor) in tensors.flat_map(|(&id, factors)| axes(id).zip(factors)) {
            match factor.filter(|&own| !factors.is_reduced(own) && !depends_on_position(own)) {
                Some(factor) => _ = classes.union(*first.entry(factor).or_insert(axis), axis),
                None => whole.push(axis),
            }
        }
    }

    let class = classes.into_labeling();
    let mut whole: HashSet<_> = whole.into_iter().map(|axis| class[axis]).collect();
    // The length that each class is cut by: as the operands show it, and as all nodes allow it.
    let mut lengths: HashMap<usize, [usize; 2]> = HashMap::new();
    for (id, node) in module.iter() {
        let own = &class[axes(id)];
        for (axis, dim) in node.ty.dims.iter().enumerate() {
            whole.extend((dim.len == 0 || own[..axis].contains(&own[axis])).then_some(own[axis]));
            let [outside, inside] = lengths.entry(own[axis]).or_default();
            *inside = gcd(*inside, dim.len);
            if id.index() < parameters {
                *outside = gcd(*outside, dim.len);
            }
        }
    }
    let mut numbers = HashMap::new();
    let mut factor = |class: &usize| {
        let ([outside, inside], next) = (lengths[class], numbers.len());
        (outside == inside && !whole.contains(class))
            .then(|| *numbers.entry(*class).or_insert(next))
    };
    module.iter().map(|(id, _)| class[axes(id)].iter().map(&mut factor).collect()).collect()
}

impl PartialEq for Body {
    fn eq(&self, other: &Self) -> bool {
        let form = |body: &Self| {
            (body.digest, body.sliced, body.module.results.clone(), body.outputs.clone())
        };
        std::ptr::eq(self, other)
            || form(self) == form(other)
                && self.module.nodes.iter().map(identity).eq(other
                    .module
                    .nodes
                    .iter()
                    .map(identity))
    }
}

impl Eq for Body {}

impl Hash for Body {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}
