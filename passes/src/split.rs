//! Cuts the graph into one module per child transformer. Each transfer becomes a collective, or
//! slices, messages and the ops that put the pieces together.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use hetr_graph::op::Message;
use hetr_graph::program::{Collective, Compression};
use hetr_graph::{
    Device, Emitter, Listing, Mesh, Module, NodeId, Region, Scalar, Type, Val, apportion,
};

use crate::compress::compressions;
use crate::distributed::{Child, Cloned, Distributed};
use crate::overlap::Buckets;
use crate::placed::Placed;
use crate::transfer::{Pattern, Transfer, intersection};

/// One device's work.
#[derive(Clone, Debug)]
pub struct Local {
    /// The device.
    pub device: Device,
    /// Its ops, on its own shards.
    pub module: Module,
}

impl Local {
    /// The module as text or DOT.
    pub fn listing(&self) -> Listing {
        self.module.listing(|_| String::new())
    }
}

/// `distributed` must have its local lengths.
pub fn split(distributed: &Distributed) -> Vec<Local> {
    split_with(distributed, &Buckets::default())
}

pub(crate) fn split_with(distributed: &Distributed, buckets: &Buckets) -> Vec<Local> {
    distributed.children.iter().map(|child| localise(&distributed.placed, child, buckets)).collect()
}

fn localise(placed: &Placed, Child { device, clones }: &Child, buckets: &Buckets) -> Local {
    let emitter = Emitter::new(placed.module.blank());
    let mut wiring = Wiring {
        emitter: &emitter,
        device,
        groups: HashMap::new(),
        compressions: compressions(placed),
    };
    let mut values: Vec<Option<Val<'_>>> = vec![None; placed.module.nodes.len()];
    for clone in clones {
        let node = &placed.module[clone.node];
        let inputs: Vec<_> = node.inputs.iter().filter_map(|input| values[input.index()]).collect();
        emitter.set_origin(node.origin);
        if let Some(members) = buckets.of(clone.node) {
            if members.last() == Some(&clone.node) {
                wiring.bucket(placed, clone, members, &mut values);
            }
            continue;
        }
        values[clone.node.index()] = match placed.transfer(clone.node) {
            Some(transfer) => wiring.transfer(transfer, clone, inputs.first().copied()),
            None => Some(emitter.push(clone.op.clone(), &inputs, clone.ty.clone())),
        };
    }
    let held = placed.results_on(device).map(|(position, _)| placed.module.results[position]);
    let results = held.filter_map(|result| Some(values[result.index()]?.id)).collect();
    let module = emitter.finish(results).pruned();
    debug_assert_eq!(module.check(), Ok(()));
    Local { device: device.clone(), module }
}

struct Wiring<'e> {
    emitter: &'e Emitter,
    device: &'e Device,
    groups: HashMap<MeshLine, Arc<[Device]>>,
    compressions: HashMap<NodeId, Compression>,
}

/// A mesh, and the axes along which this device forms a group with others.
type MeshLine = (Arc<Mesh>, Vec<usize>);

/// The value `held`, which is the box `whole`, cut down to the box `part`.
fn window<'e>(held: Val<'e>, whole: &[Range<usize>], part: &[Range<usize>]) -> Val<'e> {
    let axes = whole.iter().zip(part).enumerate();
    axes.fold(held, |value, (axis, (whole, part))| {
        value.slice(axis, part.start - whole.start..part.end - whole.start)
    })
}

impl<'e> Wiring<'e> {
    /// `held` is this device's shard of the source, if it has one. Returns its shard of the result.
    fn transfer(
        &mut self,
        transfer: Transfer<'_>,
        clone: &Cloned,
        held: Option<Val<'e>>,
    ) -> Option<Val<'e>> {
        let Transfer { from, to } = transfer;
        if let (Some(member), Some(held)) = (clone.member, held) {
            if transfer.is_local() {
                return Some(window(held, &from.region(member), &to.region(member)));
            } else if let Some(pattern) = transfer.collective() {
                let mut collective = self.collective(transfer, pattern, member, &clone.ty);
                collective.compression = self.compressions.get(&clone.node).copied();
                return Some(self.emitter.push(
                    Message::Collective(collective),
                    &[held],
                    clone.ty.clone(),
                ));
            }
        }

        let number = clone.node.index();
        let sender = from.mesh.devices.get_index_of(self.device).zip(held);
        let own =
            |part: &Region| sender.map(|(sender, held)| window(held, &from.region(sender), part));
        for (receiver, part) in
            sender.into_iter().flat_map(|(sender, _)| transfer.deliveries(sender))
        {
            if Some(receiver) != clone.member {
                let send =
                    Message::Send { transfer: number, to: to.mesh.devices[receiver].clone() };
                self.emitter.push(send, own(&part).as_slice(), Type::unit());
            }
        }

        let receiver = clone.member?;
        if clone.ty.elements() == 0 {
            return Some(self.emitter.full(&clone.ty, Scalar::Int(0)));
        }
        let wanted = to.region(receiver);
        let piece = |source: usize| {
            let (device, part) =
                (&from.mesh.devices[source], intersection(&from.region(source), &wanted));
            (device == self.device).then(|| own(&part)).flatten().unwrap_or_else(|| {
                let receive = Message::Receive { transfer: number, from: device.clone() };
                self.emitter.push(receive, &[], clone.ty.with_shape(part.iter().map(Range::len)))
            })
        };
        Some(self.assemble(transfer, &wanted, 0, transfer.nearest_source(receiver), &piece))
    }

    /// Lays the partials of `members` end to end for one all-reduce, and takes their totals from it.
    fn bucket(
        &mut self,
        placed: &Placed,
        last: &Cloned,
        members: &[NodeId],
        values: &mut [Option<Val<'e>>],
    ) {
        let partial = |&id: &NodeId| values[placed.module[id].inputs[0].index()];
        let partials: Vec<_> =
            members.iter().map(partial).collect::<Option<_>>().expect("they share a mesh");

        let joined = self
            .emitter
            .concat(&partials.iter().map(|partial| partial.flat()).collect::<Vec<_>>(), 0);
        let transfer = placed.transfer(last.node).expect("a bucket holds transfers");
        let all = Cloned { ty: joined.ty(), ..last.clone() };
        let (total, mut start) = (self.transfer(transfer, &all, Some(joined)), 0);
        for (id, partial) in members.iter().zip(partials) {
            let end = start + partial.ty().elements();
            values[id.index()] =
                total.map(|total| total.slice(0, start..end).reshape_to(&partial.ty().dims));
            start = end;
        }
    }

    /// The box `wanted`, from the sources that differ from `source` in the axes from `axis` on and
    /// in their partials. Every receiver combines partials in the same order, so replicas get the
    /// same bits.
    fn assemble(
        &self,
        transfer: Transfer<'_>,
        wanted: &[Range<usize>],
        axis: usize,
        source: usize,
        piece: &dyn Fn(usize) -> Val<'e>,
    ) -> Val<'e> {
        let from = transfer.from;
        if axis == wanted.len() {
            let along = transfer.partials().to_vec();
            let partial = |position| piece(from.mesh.moved(source, &along, position));
            return (1..from.mesh.count(&along))
                .fold(partial(0), |sum, at| sum.binary(from.reduction.binary(), partial(at)));
        }
        let part = |position| {
            let source = from.mesh.moved(source, &from.cuts[axis].along, position);
            self.assemble(transfer, wanted, axis + 1, source, piece)
        };
        self.emitter
            .concat(&transfer.overlapping(axis, &wanted[axis]).map(part).collect::<Vec<_>>(), axis)
    }

    fn collective(
        &mut self,
        transfer: Transfer<'_>,
        pattern: Pattern,
        member: usize,
        ty: &Type,
    ) -> Collective {
        let (mesh, Pattern { kind, along, axis }) = (&transfer.to.mesh, pattern);
        let (count, shape) = (mesh.count(&along), ty.shape());
        let (rows, bounds, width) = match axis {
            None => (1, apportion(ty.elements(), &vec![1; count]).into(), 1),
            Some(axis) => {
                let (a, b) = (&transfer.from.cuts[axis], &transfer.to.cuts[axis]);
                let fine = if a.along.len() > b.along.len() { a } else { b };
                let first = mesh.position(mesh.moved(member, &along, 0), &fine.along);
                let bounds = fine.bounds[first..=first + count]
                    .iter()
                    .map(|bound| bound - fine.bounds[first]);
                (
                    shape[..axis].iter().product(),
                    bounds.collect(),
                    shape[axis + 1..].iter().product(),
                )
            }
        };
        let members =
            || (0..count).map(|at| mesh.devices[mesh.moved(member, &along, at)].clone()).collect();
        let group =
            self.groups.entry((mesh.clone(), along.clone())).or_insert_with(members).clone();
        Collective { kind, group, dtype: ty.dtype, rows, bounds, width, compression: None }
    }
}
