//! Dividing a module's ops into batches whose values fit a budget. An op that is too large for one
//! is cut into pieces along one of its factors.

use std::ops::Range;

use hetr_graph::{Module, Node, NodeId, Op, Region, Type};
use indexmap::IndexSet;

/// The value of a node, or a range of it along one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub node: NodeId,
    pub part: Option<(usize, Range<usize>)>,
}

impl Piece {
    pub fn whole(node: NodeId) -> Self {
        Self { node, part: None }
    }

    pub fn ty(&self, module: &Module) -> Type {
        let whole = &module[self.node].ty;
        self.part.as_ref().map_or(whole.clone(), |(axis, range)| whole.with_len(*axis, range.len()))
    }

    pub fn region(&self, module: &Module) -> Region {
        let mut region: Region = module[self.node].ty.dims.iter().map(|dim| 0..dim.len).collect();
        self.part.iter().for_each(|(axis, range)| region[*axis] = range.clone());
        region
    }

    /// Whether no other piece of its node follows.
    pub fn is_last(&self, module: &Module) -> bool {
        self.part
            .as_ref()
            .is_none_or(|(axis, range)| range.end == module[self.node].ty.dims[*axis].len)
    }

    /// The op that computes it, and the pieces that it does that from.
    pub fn recipe(&self, module: &Module) -> (Op, Vec<Self>) {
        let node = &module[self.node];
        let Some((axis, range)) = &self.part else {
            return (node.op.clone(), node.inputs.iter().copied().map(Self::whole).collect());
        };
        let signature = module.signature(node);
        let factors = node.op.rules().factors(&signature);
        let factor = factors.result[*axis].expect("only an axis with a factor is cut");
        let lengths = factors.lengths(&signature);
        let unit = node.ty.dims[*axis].len / lengths[factor];
        let operand = |(&input, axes): (&NodeId, &Vec<Option<usize>>)| {
            let part = axes.iter().position(|&own| own == Some(factor)).map(|axis| {
                let scale = module[input].ty.dims[axis].len / lengths[factor];
                (axis, range.start / unit * scale..range.end / unit * scale)
            });
            Self { node: input, part }
        };
        let mut starts = vec![0; lengths.len()];
        starts[factor] = range.start / unit;
        let op = node.op.rules().shifted(&starts, &self.ty(module)).unwrap_or(node.op.clone());
        (op, node.inputs.iter().zip(&factors.operands).map(operand).collect())
    }

    /// The pieces of the placed run that checking this one takes.
    fn needs(&self, module: &Module) -> Vec<Self> {
        let mut needs = Vec::from_iter(module[self.node].op.has_value().then(|| self.clone()));
        let mut waiting = self.recipe(module).1;
        while let Some(piece) = waiting.pop() {
            match is_free(&module[piece.node]) {
                true => waiting.extend(piece.recipe(module).1),
                false => needs.push(piece),
            }
        }
        needs
    }

    fn bytes(pieces: &[Self], module: &Module) -> usize {
        pieces.iter().map(|piece| piece.ty(module).bytes()).sum()
    }
}

/// Whether the node computes nothing, so that its readers are checked through it.
pub fn is_free(node: &Node) -> bool {
    matches!(node.op, Op::Constant(_) | Op::Iota(_) | Op::Broadcast(_) | Op::Identity(_))
}

/// What one placed run checks.
#[derive(Default)]
pub struct Batch {
    /// Pieces of ops, and whole assignments.
    pub checked: Vec<Piece>,
    /// Those pieces and their operands.
    pub fetched: IndexSet<Piece>,
}

/// All ops of `module` in order. `is_split` says whether devices divide an axis of a node.
pub fn batches(
    module: &Module,
    budget: usize,
    is_split: impl Fn(NodeId, usize) -> bool,
) -> Vec<Batch> {
    let is_checked = |node: &Node| match node.op {
        Op::Variable(_) => false,
        Op::Assign(_) => true,
        _ => node.op.has_value() && !is_free(node),
    };
    let (mut batches, mut bytes) = (vec![Batch::default()], 0);
    for (id, _) in module.iter().filter(|(_, node)| is_checked(node)) {
        for piece in pieces(module, id, budget, |axis| is_split(id, axis)) {
            let needs = piece.needs(module);
            let last = batches.last().expect("there is a first");
            let new =
                Vec::from_iter(needs.iter().filter(|&need| !last.fetched.contains(need)).cloned());
            bytes += Piece::bytes(&new, module);
            if bytes > budget && !last.checked.is_empty() {
                bytes = Piece::bytes(&needs, module);
                batches.push(Batch::default());
            }
            let last = batches.last_mut().expect("there is a first");
            last.checked.push(piece);
            last.fetched.extend(needs);
        }
    }
    batches
}

/// The way of cutting `id` that takes the least memory at a time, if it needs cutting.
fn pieces(
    module: &Module,
    id: NodeId,
    budget: usize,
    is_split: impl Fn(usize) -> bool,
) -> Vec<Piece> {
    let (node, whole) = (&module[id], Piece::whole(id));
    let bytes = |piece: &Piece| Piece::bytes(&piece.needs(module), module);
    let total = bytes(&whole);
    if total <= budget || node.ty.elements() == 0 {
        return vec![whole];
    }
    let signature = module.signature(node);
    let factors = node.op.rules().factors(&signature);
    let lengths = factors.lengths(&signature);
    let along = |(axis, factor): (usize, &Option<usize>)| {
        let len = lengths[(*factor)?];
        let unit = node.ty.dims[axis].len / len;
        let piece =
            |from: usize, to: usize| Piece { node: id, part: Some((axis, from * unit..to * unit)) };
        let divided = total - bytes(&piece(0, 0));
        let count = divided.div_ceil(budget).clamp(1, len);
        let all =
            Vec::from_iter((0..count).map(|at| piece(at * len / count, (at + 1) * len / count)));
        // A piece of an axis that is split is cut from a gathered copy.
        let gathered = if is_split(axis) { divided } else { 0 };
        Some((bytes(&all[count - 1]) + gathered, all))
    };
    let ways = factors.result.iter().enumerate().filter_map(along);
    std::iter::once((total, vec![whole]))
        .chain(ways)
        .min_by_key(|(bytes, _)| *bytes)
        .expect("whole is a way")
        .1
}
