//! Finds the gathers that resample an axis, and their gradients, so that they get windows.

use std::ops::Range;

use hetr_graph::op::{Broadcast, Constant, Gather, Resample, ScatterAdd};
use hetr_graph::{Array, Element, Folder, Module, Node, NodeId, Op, for_each_index};

/// The most work that goes into the indices of one op.
const WORK: u64 = 1 << 21;

/// Their indices become constants, of which each device makes its own part.
pub fn find_resampling(module: Module) -> Module {
    let (folder, mut found) = (Folder::default(), module.blank());
    let mut moved: Vec<NodeId> = Vec::with_capacity(module.nodes.len());
    for node in &module.nodes {
        let mut new = Node {
            inputs: node.inputs.iter().map(|id| moved[id.index()]).collect(),
            ..node.clone()
        };
        if let Some((op, base, axes)) = resampling(&module, node, &folder) {
            let (value, origin) =
                (folder.value(&module, base, WORK).expect("it is known"), node.origin);
            let ty = module[base].ty.clone();
            let known =
                found.push(Node { op: Constant { value }.into(), inputs: Vec::new(), ty, origin });
            let ty = module[node.inputs[1]].ty.clone();
            new.inputs[1] =
                found.push(Node { op: Broadcast { axes }.into(), inputs: vec![known], ty, origin });
            new.op = op.into();
        }
        moved.push(found.push(new));
    }
    found.results = module.results.iter().map(|result| moved[result.index()]).collect();
    found.pruned()
}

/// The op for `node`, the known value that its indices are a broadcast of, and that broadcast's axes.
fn resampling(
    module: &Module,
    node: &Node,
    folder: &Folder,
) -> Option<(Resample, NodeId, Vec<usize>)> {
    let (batch, adds, table) = match node.op {
        Op::Gather(Gather { batch, start: 0 }) => (batch, false, &module[node.inputs[0]].ty),
        Op::ScatterAdd(ScatterAdd { batch, start: 0 }) => (batch, true, &node.ty),
        _ => return None,
    };
    let (base, axes) = module.broadcast_base(node.inputs[1]);
    let axis =
        axes.iter().position(|&axis| axis == batch).filter(|_| module[base].ty.elements() > 0)?;
    let entries = table.dims[batch].len;
    let spans = spans(&*folder.value(module, base, WORK)?, axis, entries)?;
    // Picks that jump about would have each device fetch all entries.
    let travel: usize = spans.windows(2).map(|pair| pair[0].start.abs_diff(pair[1].start)).sum();
    let is_near =
        travel <= 2 * entries && spans.iter().all(|span| span.len() <= entries.div_ceil(2));
    is_near.then(|| (Resample { batch, adds, spans: spans.into() }, base, axes))
}

/// From the least to the greatest of the `indices` at each position on `axis`, if all name `entries`.
fn spans(indices: &Array, axis: usize, entries: usize) -> Option<Vec<Range<usize>>> {
    let mut spans = vec![Range { start: usize::MAX, end: 0 }; indices.shape()[axis]];
    for_each_index(indices.shape(), |at| {
        let index = usize::try_from(i64::from_scalar(indices.get(at))).unwrap_or(entries);
        let span = &mut spans[at[axis]];
        *span = span.start.min(index)..span.end.max(index + 1);
    });
    spans.iter().all(|span| span.end <= entries).then_some(spans)
}
