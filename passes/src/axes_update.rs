//! AxesUpdate: gives each clone the lengths of its own shard, and tells the ops that depend on
//! global positions where that shard starts.

use std::ops::Range;

use crate::distributed::Distributed;

/// Shards may be uneven or empty.
pub fn axes_update(mut distributed: Distributed) -> Distributed {
    let Distributed { placed, children } = &mut distributed;
    for clone in children.iter_mut().flat_map(|child| &mut child.clones) {
        let Some(member) = clone.member else { continue };
        let (node, assignment) =
            (&placed.module[clone.node], &placed.assignments[clone.node.index()]);
        let mesh = &assignment.placement.mesh;
        let starts: Vec<_> = assignment
            .cuts
            .iter()
            .map(|cut| cut.part(mesh.position(member, &cut.along)).start)
            .collect();
        clone.ty = node.ty.with_shape(assignment.placement.region(member).iter().map(Range::len));
        if let Some(shifted) = node.op.rules().shifted(&starts, &clone.ty) {
            clone.op = shifted;
        }
    }
    distributed
}
