//! Removes identities, duplicates, dead ops and needless casts.

use std::collections::HashMap;

use hetr_graph::{Elementwise, Module, Node, NodeId, Op, SourceOpId};

/// Two nodes are duplicates only if their source ops are of one `class` and they share a phase and
/// a micro-batch: otherwise merging would undo a hint, or keep a value alive that is meant to be
/// recomputed.
pub fn simplify(module: &Module, class: impl Fn(SourceOpId) -> usize) -> Module {
    let mut simple = module.blank();
    let mut moved: Vec<NodeId> = Vec::with_capacity(module.nodes.len());
    let mut seen = HashMap::with_capacity(module.nodes.len());
    for Node { op, inputs, ty, origin } in &module.nodes {
        let inputs: Vec<_> = inputs.iter().map(|input| moved[input.index()]).collect();
        let mut push =
            |inputs| simple.push(Node { op: op.clone(), inputs, ty: ty.clone(), origin: *origin });
        moved.push(match op {
            Op::Identity(_) => inputs[0],
            // What is left of a choice between a value and its detached self.
            Op::Elementwise(Elementwise::Select) if inputs[1] == inputs[2] => inputs[1],
            Op::Message(_) => push(inputs),
            _ => {
                let key = (
                    op,
                    inputs.clone(),
                    ty,
                    class(origin.source_op),
                    origin.phase,
                    origin.micro_batch,
                );
                *seen.entry(key).or_insert_with(|| push(inputs))
            }
        });
    }
    simple.results = module.results.iter().map(|result| moved[result.index()]).collect();
    simple.pruned()
}

/// Has matmul, attention and convolution read a low-precision value itself rather than its cast.
/// It then travels and waits for the backward pass at its own size, and a kernel may take it so.
pub fn absorb_casts(mut module: Module) -> Module {
    let mut has_changed = false;
    for index in 0..module.nodes.len() {
        let (earlier, [node, ..]) = module.nodes.split_at_mut(index) else { break };
        for input in &mut node.inputs[..node.op.rules().multiplicands()] {
            if let Node { op: Op::Elementwise(Elementwise::Cast), inputs, ty, .. } =
                &earlier[input.index()]
                && ty.dtype == node.ty.dtype
                && node.op.widens(earlier[inputs[0].index()].ty.dtype, ty.dtype)
            {
                (*input, has_changed) = (inputs[0], true);
            }
        }
    }
    if has_changed { module.pruned() } else { module }
}
