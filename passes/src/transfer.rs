//! Moving a value from one placement to another.
//!
//! The general transfer intersects each destination's box of indices with each source's, copies the
//! overlaps and combines partials. It covers every case. Where all members of a group would do the
//! same, a collective stands in for it.

use std::ops::Range;

use hetr_graph::program::CollectiveKind;
use hetr_graph::{MeshAxes, Placement, Region};

/// The placements that a value passes through on the cheapest way from `from` to `to`, with `to`
/// last. Partials are combined first, and scattered as they are where `to` allows.
pub fn route(from: &Placement, to: &Placement) -> Vec<Placement> {
    let (mut stops, mut at) = (Vec::new(), from.clone());
    let partials = |at: &Placement| at.partial.without(to.partial);
    if to.has_halos() && !partials(from).is_empty() {
        let mut plain = to.clone();
        plain.cuts.iter_mut().for_each(|cut| cut.halos = None);
        return [route(from, &plain), vec![to.clone()]].concat();
    }
    if from.mesh == to.mesh {
        for (axis, wanted) in to.cuts.iter().enumerate() {
            let depth = at.cuts[axis].along.len();
            if partials(&at).is_empty() || !wanted.refines(&to.mesh, &at.cuts[axis]) {
                continue;
            }
            let scattered = wanted.along[depth..]
                .iter()
                .take_while(|&&axis| partials(&at).contains(axis))
                .count();
            if scattered > 0 {
                at.cuts[axis] = wanted.prefix(&to.mesh, depth + scattered);
                let left = at.partial.without(at.split_axes());
                at = at.with_partial(left, from.reduction);
                stops.push(at.clone());
            }
        }
    }
    // A destination on another mesh that no one replicates is better served by the partials
    // themselves.
    if !partials(&at).is_empty() && (from.mesh == to.mesh || !to.replicated_axes().is_empty()) {
        at = at.with_partial(to.partial, from.reduction);
        stops.push(at.clone());
    }
    if at != *to {
        stops.push(to.clone());
    }
    stops
}

/// One step of a route. If `to` has partials, it is on the mesh of `from`, which has those partials
/// too.
#[derive(Clone, Copy)]
pub struct Transfer<'a> {
    pub from: &'a Placement,
    pub to: &'a Placement,
}

/// A transfer as a collective.
pub struct Pattern {
    pub kind: CollectiveKind,
    /// The mesh axes along which members form a group.
    pub along: Vec<usize>,
    /// The tensor axis that is gathered or scattered.
    pub axis: Option<usize>,
}

impl Transfer<'_> {
    /// The mesh axes of `from` whose partials are combined.
    pub fn partials(self) -> MeshAxes {
        self.from.partial.without(self.to.partial)
    }

    pub fn crosses_meshes(self) -> bool {
        self.from.mesh != self.to.mesh
    }

    /// Whether each member already holds what it is to have.
    pub fn is_local(self) -> bool {
        let mut cuts = self.to.cuts.iter().zip(&self.from.cuts);
        !self.crosses_meshes()
            && self.partials().is_empty()
            && cuts.all(|(to, from)| to.refines(&self.to.mesh, from))
    }

    /// Whether members only exchange the edges of their shards.
    pub fn is_halo(self) -> bool {
        let mut cuts = self.to.cuts.iter().zip(&self.from.cuts);
        self.to.has_halos()
            && !self.crosses_meshes()
            && cuts.all(|(to, from)| to.along == from.along)
    }

    /// Of a halo exchange, the elements that members get from others.
    pub fn halo_elements(self) -> usize {
        let elements = |region: &Region| region.iter().map(Range::len).product::<usize>();
        let fetched = |member| {
            let wanted = self.to.region(member);
            elements(&wanted) - elements(&intersection(&wanted, &self.from.region(member)))
        };
        (0..self.to.mesh.devices.len()).map(fetched).sum()
    }

    /// The collective that does it, if one does.
    pub fn collective(self) -> Option<Pattern> {
        let Self { from, to } = self;
        if self.crosses_meshes() || to.has_halos() {
            return None;
        }
        let changed: Vec<_> =
            (0..to.cuts.len()).filter(|&axis| from.cuts[axis] != to.cuts[axis]).collect();
        let axis = match changed[..] {
            [] => {
                let kind = CollectiveKind::AllReduce(from.reduction);
                return Some(Pattern { kind, along: self.partials().to_vec(), axis: None });
            }
            [axis] => axis,
            _ => return None,
        };
        let (kind, coarse, fine) = match self.partials().is_empty() {
            true => (CollectiveKind::AllGather, &to.cuts[axis], &from.cuts[axis]),
            false => {
                (CollectiveKind::ReduceScatter(from.reduction), &from.cuts[axis], &to.cuts[axis])
            }
        };
        let along =
            fine.refines(&to.mesh, coarse).then(|| fine.along[coarse.along.len()..].to_vec())?;
        let fits = self.partials().is_empty() || self.partials() == along.iter().copied().collect();
        fits.then_some(Pattern { kind, along, axis: Some(axis) })
    }

    /// What people call it.
    pub fn name(self) -> &'static str {
        let Self { from, to } = self;
        let (is_split, will_be_split) =
            (!from.split_axes().is_empty(), !to.split_axes().is_empty());
        match self.collective().map(|pattern| pattern.kind) {
            Some(kind) => kind.name(),
            None if self.is_local() => "keep-slice",
            None if self.is_halo() => "halo",
            None if !self.partials().is_empty() => "reduce",
            None if !self.crosses_meshes() && from.split_axes() == to.split_axes() => "all-to-all",
            None if is_split && will_be_split => "reshard",
            None if is_split => "gather",
            None if will_be_split => "scatter",
            None if to.mesh.devices.len() > 1 => "broadcast",
            None => "send",
        }
    }

    /// The source member whose replicas `receiver` reads: itself if it is one, and otherwise one
    /// that spreads the load.
    pub fn nearest_source(self, receiver: usize) -> usize {
        let sources = &self.from.mesh.devices;
        sources.get_index_of(&self.to.mesh.devices[receiver]).unwrap_or(receiver % sources.len())
    }

    /// The parts of the source's split of `axis` that overlap `range`, by position.
    pub fn overlapping(self, axis: usize, range: &Range<usize>) -> impl Iterator<Item = usize> {
        let bounds = &self.from.cuts[axis].bounds;
        let first = bounds.partition_point(|&bound| bound <= range.start) - 1;
        let end = bounds.partition_point(|&bound| bound < range.end);
        (first..end).filter(move |&position| bounds[position] < bounds[position + 1])
    }

    /// What `sender` gives to each destination member, itself included.
    pub fn deliveries(self, sender: usize) -> impl Iterator<Item = (usize, Region)> {
        let Self { from, to } = self;
        let (held, copies) = (from.region(sender), from.replicated_axes().or(to.partial).to_vec());
        (0..to.mesh.devices.len()).filter_map(move |receiver| {
            let replica = |member| from.mesh.position(member, &copies);
            if replica(self.nearest_source(receiver)) != replica(sender) {
                return None;
            }
            let part = intersection(&held, &to.region(receiver));
            part.iter().all(|range| !range.is_empty()).then_some((receiver, part))
        })
    }
}

pub fn intersection(a: &[Range<usize>], b: &[Range<usize>]) -> Region {
    a.iter().zip(b).map(|(a, b)| a.start.max(b.start)..a.end.min(b.end)).collect()
}
