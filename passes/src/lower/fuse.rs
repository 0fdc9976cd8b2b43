//! Groups elementwise ops and reductions into kernels.
//!
//! Going backwards, each op sinks into the kernel of its earliest reader if that kernel can compute
//! it on the way. Later readers then find it in memory. An op only ever moves to just before its
//! earliest reader, so no cycle can arise. A [cheap](super::cheap) value is computed by each
//! kernel that reads it.

use std::collections::HashMap;

use hetr_graph::op::Message;
use hetr_graph::program::{Capabilities, FusionKind, Layout};
use hetr_graph::{Module, Node, NodeId, Op};

use super::cheap::cheap_values;

/// The most ops in one kernel, which bounds its registers.
const MAX_MEMBERS: usize = 96;

/// The ops of one fused kernel. It runs where its last member stood.
pub struct Group {
    /// The index space. A member has this shape or, for `Rows`, the part before the row.
    pub shape: Vec<usize>,
    pub kind: FusionKind,
    /// From the last to the first.
    pub members: Vec<NodeId>,
}

pub struct Fusion {
    /// At the node where each kernel runs.
    pub groups: Vec<Option<Group>>,
    /// Whether something outside a node's kernel reads it.
    pub escapes: Vec<bool>,
    /// Whether a reader would have to copy a node that did not lie in row-major order.
    pub needs_row_major: Vec<bool>,
    /// At the first of them, the nodes that are one step: the messages of a transfer, or the
    /// results of an op.
    pub siblings: Vec<Vec<NodeId>>,
}

/// How a kernel reads a value.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    /// Each position reads the same position.
    Direct,
    /// Repeated along the axes from this one on.
    AlongRow(usize),
    Memory,
}

#[derive(Clone, Copy)]
struct Read {
    /// The position of the kernel.
    at: usize,
    access: Access,
}

pub fn is_view(op: &Op) -> bool {
    matches!(op, Op::Broadcast(_) | Op::Slice(_) | Op::Reshape(_))
}

pub fn fuse(module: &Module, capabilities: &Capabilities) -> Fusion {
    let (count, max_row) = (module.nodes.len(), capabilities.max_row);
    let (groups, escapes) = ((0..count).map(|_| None).collect(), vec![false; count]);
    let (needs_row_major, siblings) =
        (needs_row_major(module, capabilities), vec![Vec::new(); count]);
    let mut fusion = Fusion { groups, escapes, needs_row_major, siblings };
    let first = first_siblings(module);
    module.iter().for_each(|(id, _)| fusion.siblings[first[id.index()].index()].push(id));
    let is_cheap = cheap_values(module);
    let mut all_reads: Vec<Vec<Read>> = vec![Vec::new(); count];
    for result in &module.results {
        all_reads[result.index()].push(Read { at: count, access: Access::Memory });
    }
    // For an operand, the earliest kernel so far that ends with a reduction of its rows.
    let mut row_kernels = HashMap::new();
    for (id, node) in module.iter().rev() {
        let mut reads = by_kernel(std::mem::take(&mut all_reads[id.index()]));
        let direct = |at| vec![Read { at, access: Access::Direct }];
        let reads = match &node.op {
            op if is_view(op) && !reads.is_empty() => {
                reads.iter_mut().for_each(|read| read.access = fusion.through_view(node, *read));
                reads
            }
            Op::Elementwise(_) if is_cheap[id.index()] && fusion.join_all(id, &reads) => reads,
            Op::Elementwise(_) | Op::Reduce(_) => {
                let joined = reads.first().filter(|&&read| fusion.join(module, id, read, max_row));
                let mut at = joined.map(|read| read.at);
                fusion.escapes[id.index()] = joined.is_none() || reads.len() > 1;
                // Reductions of the same rows share one pass over them.
                if let (None, Some(first)) = (at, row_start(module, node, max_row)) {
                    let other = row_kernels.get(&(node.inputs[0], first));
                    let other = other.map(|&at| Read { at, access: Access::Direct });
                    let is_in_time = |other: &Read| reads.iter().all(|read| read.at > other.at);
                    at = other
                        .filter(|&other| {
                            is_in_time(&other) && fusion.join(module, id, other, max_row)
                        })
                        .map(|read| read.at);
                    row_kernels.insert((node.inputs[0], first), at.unwrap_or(id.index()));
                }
                if at.is_none() {
                    fusion.groups[id.index()] = Some(Group::of(module, id, max_row));
                }
                direct(at.unwrap_or(id.index()))
            }
            _ => vec![Read { at: first[id.index()].index(), access: Access::Memory }],
        };
        node.inputs.iter().for_each(|input| all_reads[input.index()].extend(&reads));
    }
    fusion
}

/// One read for each kernel, which satisfies all that it makes, from the earliest on.
fn by_kernel(mut reads: Vec<Read>) -> Vec<Read> {
    reads.sort_by_key(|read| read.at);
    let same_kernel = reads.chunk_by(|a, b| a.at == b.at);
    same_kernel.filter_map(|reads| reads.iter().copied().reduce(Read::and)).collect()
}

fn needs_row_major(module: &Module, capabilities: &Capabilities) -> Vec<bool> {
    let mut needs = vec![false; module.nodes.len()];
    module.results.iter().for_each(|result| needs[result.index()] = true);
    for (id, node) in module.iter().rev() {
        let of_operands = match &node.op {
            Op::Elementwise(_) | Op::Reduce(_) => false,
            // Axes can be split in any layout, but not merged.
            Op::Reshape(_) if node.ty.rank() < module[node.inputs[0]].ty.rank() => true,
            op if is_view(op) => needs[id.index()],
            op => capabilities.claim(op, &module.signature(node)).is_none_or(|claim| {
                !matches!(claim.layout, Layout::Strided | Layout::ContiguousRows)
            }),
        };
        node.inputs.iter().for_each(|input| needs[input.index()] |= of_operands);
    }
    needs
}

/// For each node, the first that shares its step.
fn first_siblings(module: &Module) -> Vec<NodeId> {
    let (mut transfers, mut calls, mut dtypes) = (HashMap::new(), HashMap::new(), HashMap::new());
    let first = module.iter().map(|(id, node)| match (&node.op, node.op.rules().results()) {
        (Op::Message(Message::Send { transfer, .. } | Message::Receive { transfer, .. }), _) => {
            *transfers.entry(transfer).or_insert(id)
        }
        (_, results) if results.is_empty() => id,
        (_, results) => {
            // A call writes each result once, so one that is also wanted rounded takes two calls.
            let first = *dtypes.entry((&node.op, &node.inputs)).or_insert(node.ty.dtype);
            let other = Some(node.ty.dtype).filter(|&own| own != first);
            *calls.entry((results, &node.inputs, node.origin.micro_batch, other)).or_insert(id)
        }
    });
    first.collect()
}

impl Read {
    /// What satisfies two reads of one kernel.
    fn and(self, other: Self) -> Self {
        match (self.access, other.access) {
            (Access::Direct, _) => other,
            (a, b) if a == b || b == Access::Direct => self,
            _ => Self { access: Access::Memory, ..self },
        }
    }
}

/// If `node` reduces trailing axes that fit in a row, the first of them.
fn row_start(module: &Module, node: &Node, max_row: usize) -> Option<usize> {
    let Op::Reduce(reduce) = &node.op else { return None };
    let (first, shape) = (node.ty.rank(), module[node.inputs[0]].ty.shape());
    (reduce.axes[0] == first && fits(&shape, first, max_row)).then_some(first)
}

fn fits(shape: &[usize], first: usize, max_row: usize) -> bool {
    (1..=max_row).contains(&shape[first..].iter().product())
}

impl Group {
    fn of(module: &Module, id: NodeId, max_row: usize) -> Self {
        let node = &module[id];
        let kind = match (&node.op, row_start(module, node, max_row)) {
            (_, Some(first)) => FusionKind::Rows { first },
            (Op::Reduce(reduce), None) => FusionKind::Reduce { axes: reduce.axes.clone() },
            _ => FusionKind::Map,
        };
        Self { shape: module[node.inputs[0]].ty.shape(), kind, members: vec![id] }
    }

    fn allows_rows(&self, first: usize) -> bool {
        self.kind == FusionKind::Map || self.kind == FusionKind::Rows { first }
    }
}

impl Fusion {
    fn through_view(&self, view: &Node, read: Read) -> Access {
        let Op::Broadcast(broadcast) = &view.op else { return Access::Memory };
        let (kept, group) =
            (broadcast.axes.len(), self.groups.get(read.at).and_then(Option::as_ref));
        match group {
            _ if !broadcast.axes.iter().copied().eq(0..kept) => Access::Memory,
            _ if kept == view.ty.rank() => read.access,
            Some(group) if read.access == Access::Direct && group.shape.len() == view.ty.rank() => {
                Access::AlongRow(kept)
            }
            _ => Access::Memory,
        }
    }

    /// Adds the elementwise `id` to each kernel that reads it, if all of them can compute it.
    fn join_all(&mut self, id: NodeId, reads: &[Read]) -> bool {
        let has_room = |read: &Read| {
            let group = self.groups.get(read.at).and_then(Option::as_ref);
            read.access == Access::Direct
                && group.is_some_and(|own| own.members.len() < MAX_MEMBERS)
        };
        let joins = !reads.is_empty() && reads.iter().all(has_room);
        for read in reads.iter().filter(|_| joins) {
            self.groups[read.at].iter_mut().for_each(|group| group.members.push(id));
        }
        joins
    }

    /// Adds `id` to the kernel that makes `read`, if that kernel can compute it.
    fn join(&mut self, module: &Module, id: NodeId, read: Read, max_row: usize) -> bool {
        let Some(Some(group)) = self.groups.get_mut(read.at) else { return false };
        let (node, last) = (&module[id], &module.nodes[read.at]);
        // Sinking into a later phase or micro-batch would keep the op's operands alive until then.
        let is_near = (node.origin.phase, node.origin.micro_batch)
            == (last.origin.phase, last.origin.micro_batch);
        if !is_near || group.members.len() == MAX_MEMBERS {
            return false;
        }
        let first = match (&node.op, read.access) {
            (_, Access::Memory) => return false,
            (Op::Elementwise(_), Access::Direct) => None,
            // A lone scalar is cheaper to load than to turn a map into one long row for.
            (Op::Elementwise(_), Access::AlongRow(0)) if group.kind == FusionKind::Map => {
                return false;
            }
            (Op::Elementwise(_), Access::AlongRow(first)) => Some(first),
            _ => match row_start(module, node, max_row) {
                None => return false,
                first => first,
            },
        };
        if let Some(first) = first {
            let shape = match node.op {
                Op::Reduce(_) => module[node.inputs[0]].ty.shape(),
                _ => group.shape.clone(),
            };
            // A map over the reduction's results becomes the per-row part of a larger kernel.
            let grows = group.kind == FusionKind::Map && group.shape.len() == first;
            if !group.allows_rows(first)
                || !fits(&shape, first, max_row)
                || !(grows || shape == group.shape)
            {
                return false;
            }
            (group.shape, group.kind) = (shape, FusionKind::Rows { first });
        }
        group.members.push(id);
        true
    }
}
