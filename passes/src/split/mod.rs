//! Cuts the graph into one module per child transformer. Each transfer becomes a collective, or
//! slices, messages and the ops that put the pieces together. So does each op whose factors cross.

mod dispatch;
mod group;
mod ring;

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use hetr_graph::op::{Message, Part};
use hetr_graph::program::{Collective, Compression};
use hetr_graph::{
    Device, Emitter, Listing, Mesh, Module, NodeId, Op, Placement, Region, Scalar, Type, Val,
    apportion,
};

use self::group::Group;
use crate::compress::compressions;
use crate::distributed::{Child, Cloned, Distributed};
use crate::overlap::Buckets;
use crate::placed::{Crossing, Placed};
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
    let (numbers, mut siblings) =
        (Cell::new(placed.module.nodes.len()), Siblings::of(placed, clones));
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
        let assignment = &placed.assignments[clone.node.index()];
        values[clone.node.index()] =
            match (placed.transfer(clone.node), placed.crossing(clone.node)) {
                (Some(transfer), _) => wiring.transfer(transfer, clone, inputs.first().copied()),
                (None, Some(crossing)) => Some(siblings.value(placed, clone, |wanted| {
                    let member = clone.member.expect("only a transfer has clones outside its mesh");
                    let group = |axes| Group {
                        emitter: &emitter,
                        assignment,
                        member,
                        axes,
                        numbers: &numbers,
                    };
                    match crossing {
                        Crossing::Ring { shared, apart } => {
                            ring::attend(node, &inputs, wanted, [group(shared), group(apart)])
                        }
                        Crossing::Dispatch { shared } => {
                            dispatch::dispatch(&clone.op, &inputs, wanted, &group(shared))
                        }
                    }
                })),
                (None, None) => {
                    Some(windowed(placed, clone, &inputs).unwrap_or_else(|| {
                        emitter.push(clone.op.clone(), &inputs, clone.ty.clone())
                    }))
                }
            };
    }
    let held = placed.results_on(device).map(|(position, _)| placed.module.results[position]);
    let results = held.filter_map(|result| Some(values[result.index()]?.id)).collect();
    let module = emitter.finish(results).pruned();
    debug_assert_eq!(module.check(), Ok(()));
    Local { device: device.clone(), module }
}

/// The value of `clone`, if it reads a split axis through windows.
fn windowed<'e>(placed: &Placed, clone: &Cloned, operands: &[Val<'e>]) -> Option<Val<'e>> {
    let (node, assignment) = (&placed.module[clone.node], &placed.assignments[clone.node.index()]);
    let operands_have = |test: fn(&Placement) -> bool| assignment.operands.iter().any(test);
    let member = clone.member.filter(|_| operands_have(|own| !own.split_axes().is_empty()))?;
    let (rules, whole) = (node.op.rules(), &placed.module.signature(node));
    let is_split =
        |&(operand, axis): &(usize, usize)| !assignment.operands[operand].cuts[axis].is_whole();
    // A thin slice has no factor, and is fetched as a halo.
    let is_fetched = matches!(node.op, Op::Slice(_)) && operands_have(Placement::has_halos);
    (is_fetched || rules.mesh_factors(whole).exchanged.windows.iter().any(is_split)).then(|| {
        let held = &Vec::from_iter(assignment.operands.iter().map(|own| own.region(member)));
        match clone.ty.elements() {
            0 => operands[0].emitter.full(&clone.ty, 0),
            _ => rules.part(&Part {
                whole,
                operands,
                held,
                wanted: &assignment.placement.region(member),
            }),
        }
    })
}

/// The results of the ops that [cross](Crossing), which one exchange makes together.
struct Siblings<'e>(HashMap<Family, (Vec<usize>, Vec<Val<'e>>)>);

/// The op of each result, and the operands.
type Family = (Vec<Op>, Vec<NodeId>);

impl<'e> Siblings<'e> {
    /// What it shares with its siblings, and which of the results it is.
    fn key(placed: &Placed, clone: &Cloned) -> (Family, usize) {
        let node = &placed.module[clone.node];
        let mut all = node.op.rules().results();
        let at = all.iter().position(|op| *op == node.op).unwrap_or(0);
        all.resize(all.len().max(1), node.op.clone());
        ((all, node.inputs.clone()), at)
    }

    fn of(placed: &Placed, clones: &[Cloned]) -> Self {
        let mut siblings = Self(HashMap::new());
        for clone in clones.iter().filter(|clone| placed.crossing(clone.node).is_some()) {
            let (key, at) = Self::key(placed, clone);
            let (wanted, _) = siblings.0.entry(key).or_default();
            wanted.extend((!wanted.contains(&at)).then_some(at));
        }
        siblings
    }

    /// `make` gives a value for each of the results that are wanted.
    fn value(
        &mut self,
        placed: &Placed,
        clone: &Cloned,
        make: impl FnOnce(&[usize]) -> Vec<Val<'e>>,
    ) -> Val<'e> {
        let (key, at) = Self::key(placed, clone);
        let (wanted, values) = self.0.get_mut(&key).expect("all have been listed");
        if values.is_empty() {
            *values = make(wanted);
        }
        values[wanted.iter().take_while(|&&other| other != at).count()]
    }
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
            if transfer.is_local() && clone.ty.elements() == 0 {
                return Some(self.emitter.full(&clone.ty, 0));
            } else if transfer.is_local() {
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
                let send = Message::Send {
                    transfer: number,
                    to: to.mesh.devices[receiver].clone(),
                    sparse: None,
                };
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
                let receive =
                    Message::Receive { transfer: number, from: device.clone(), sparse: None };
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
