//! Where a value lives: a mesh of devices and, along each mesh axis, whether the value is split,
//! partial or replicated.
//!
//! Splits hold explicit bounds, so uneven, weighted and empty shards are the ordinary case. One
//! device is the mesh of size one.

use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use crate::{Mesh, MeshAxes, Reduction, Region, Type};

/// Cuts `0..len` into one part per share, in proportion. Returns the bounds, from 0 to `len`.
///
/// Each part gets the floor of its quota; what is left goes to the largest remainders, earliest
/// first. The shares must not all be zero.
pub fn apportion(len: usize, shares: &[u32]) -> Vec<usize> {
    let total: u128 = shares.iter().map(|&share| u128::from(share)).sum();
    let quota = |part: usize| len as u128 * u128::from(shares[part]);
    let mut sizes: Vec<_> = (0..shares.len()).map(|part| (quota(part) / total) as usize).collect();
    let mut by_remainder: Vec<_> = (0..shares.len()).collect();
    by_remainder.sort_by_key(|&part| std::cmp::Reverse(quota(part) % total));
    for &part in &by_remainder[..len - sizes.iter().sum::<usize>()] {
        sizes[part] += 1;
    }
    let mut bounds = vec![0];
    bounds.extend(sizes.iter().scan(0, |end, size| {
        *end += size;
        Some(*end)
    }));
    bounds
}

/// How one tensor axis is split: by the first mesh axis, each part by the second, and so on.
#[derive(Clone, Debug, Eq)]
pub struct Cut {
    /// The mesh axes, outermost first.
    pub along: Vec<usize>,
    /// The member at position `p` along them holds `bounds[p]..bounds[p + 1]`.
    pub bounds: Arc<[usize]>,
    /// If it is the operand of a window, the part that each position holds instead. Parts may
    /// overlap and leave gaps, so no transfer starts from such a cut.
    pub halos: Option<Arc<[Range<usize>]>>,
}

impl PartialEq for Cut {
    fn eq(&self, other: &Self) -> bool {
        (&self.along, &self.halos) == (&other.along, &other.halos)
            && (Arc::ptr_eq(&self.bounds, &other.bounds) || self.bounds == other.bounds)
    }
}

impl Hash for Cut {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.along, self.bounds[1], self.extent()).hash(state);
    }
}

impl Cut {
    /// Parts that lie end to end.
    pub fn new(along: Vec<usize>, bounds: impl Into<Arc<[usize]>>) -> Self {
        Self { along, bounds: bounds.into(), halos: None }
    }

    /// An axis that is not split.
    pub fn whole(len: usize) -> Self {
        Self::new(Vec::new(), [0, len])
    }

    /// Whether the axis is not split.
    pub fn is_whole(&self) -> bool {
        self.along.is_empty()
    }

    /// The length of the axis.
    pub fn extent(&self) -> usize {
        self.bounds[self.bounds.len() - 1]
    }

    /// The part at `position`.
    pub fn part(&self, position: usize) -> Range<usize> {
        match &self.halos {
            Some(parts) => parts[position].clone(),
            None => self.bounds[position]..self.bounds[position + 1],
        }
    }

    /// All parts, by position.
    pub fn parts(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.bounds.len() - 1).map(|position| self.part(position))
    }

    /// The split along the same mesh axes of an axis whose length is unrelated.
    pub fn resized(&self, mesh: &Mesh, len: usize) -> Self {
        match self.extent() == len {
            true => self.clone(),
            false => self.along.iter().fold(Self::whole(len), |cut, &axis| cut.refined(mesh, axis)),
        }
    }

    /// Splits each part further along `axis`, by its shares.
    pub fn refined(&self, mesh: &Mesh, axis: usize) -> Self {
        let mut bounds = vec![0];
        for part in self.bounds.windows(2) {
            let inner = apportion(part[1] - part[0], &mesh.axes[axis].shares);
            bounds.extend(inner[1..].iter().map(|end| part[0] + end));
        }
        Self::new([&self.along[..], &[axis]].concat(), bounds)
    }

    /// The split by the first `depth` mesh axes alone.
    pub fn prefix(&self, mesh: &Mesh, depth: usize) -> Self {
        if depth == self.along.len() {
            return self.clone();
        }
        let bounds = self.bounds.iter().step_by(mesh.count(&self.along[depth..]));
        Self::new(self.along[..depth].to_vec(), Vec::from_iter(bounds.copied()))
    }

    /// Whether each part lies within the matching part of `outer`.
    pub fn refines(&self, mesh: &Mesh, outer: &Self) -> bool {
        if !self.along.starts_with(&outer.along) {
            return false;
        } else if self.halos.is_none() {
            return self.prefix(mesh, outer.along.len()) == *outer;
        }
        let inner = mesh.count(&self.along[outer.along.len()..]);
        self.parts().enumerate().all(|(position, part)| {
            let around = outer.part(position / inner);
            part.is_empty() || around.start <= part.start && part.end <= around.end
        })
    }

    /// The finest split that both refine.
    pub fn common_prefix(&self, mesh: &Mesh, other: &Self) -> Self {
        let mut prefixes = (0..=self.along.len()).rev().map(|depth| self.prefix(mesh, depth));
        prefixes
            .find(|prefix| other.refines(mesh, prefix))
            .unwrap_or_else(|| Self::whole(self.extent()))
    }

    /// The same split of an axis of another length, if its bounds fall on whole elements.
    pub fn rescaled(&self, len: usize) -> Option<Self> {
        let extent = self.extent() as u128;
        if extent == len as u128 {
            return Some(self.clone());
        }
        let scaled = self.bounds.iter().map(|&bound| {
            let product = bound as u128 * len as u128;
            (product.checked_rem(extent)? == 0).then(|| (product / extent) as usize)
        });
        Some(Self::new(self.along.clone(), scaled.collect::<Option<Vec<_>>>()?))
    }
}

/// How a value is spread over a mesh. No mesh axis appears twice; the others replicate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placement {
    /// The devices.
    pub mesh: Arc<Mesh>,
    /// The split of each tensor axis.
    pub cuts: Vec<Cut>,
    /// The mesh axes along which members hold partials that have yet to be combined.
    pub partial: MeshAxes,
    /// How partials combine. It is `Sum` when there are none, so that equal placements compare equal.
    pub reduction: Reduction,
}

impl Placement {
    /// Each member holds all of a value of type `ty`.
    pub fn replicated(mesh: Arc<Mesh>, ty: &Type) -> Self {
        let cuts = ty.dims.iter().map(|dim| Cut::whole(dim.len)).collect();
        Self { mesh, cuts, partial: MeshAxes::default(), reduction: Reduction::Sum }
    }

    /// The same split, with partials along `partial`.
    pub fn with_partial(mut self, partial: MeshAxes, reduction: Reduction) -> Self {
        self.partial = partial;
        self.reduction = if partial.is_empty() { Reduction::Sum } else { reduction };
        self
    }

    /// The same split, with all partials combined.
    pub fn complete(self) -> Self {
        self.with_partial(MeshAxes::default(), Reduction::Sum)
    }

    /// Whether members hold other parts than their bounds say.
    pub fn has_halos(&self) -> bool {
        self.cuts.iter().any(|cut| cut.halos.is_some())
    }

    /// The mesh axes that split some tensor axis.
    pub fn split_axes(&self) -> MeshAxes {
        self.cuts.iter().flat_map(|cut| cut.along.iter().copied()).collect()
    }

    /// The mesh axes along which several members hold the same thing.
    pub fn replicated_axes(&self) -> MeshAxes {
        let all = (0..self.mesh.axes.len()).filter(|&axis| self.mesh.size(axis) > 1);
        all.collect::<MeshAxes>().without(self.split_axes()).without(self.partial)
    }

    /// The indices that `member` holds.
    pub fn region(&self, member: usize) -> Region {
        self.cuts.iter().map(|cut| cut.part(self.mesh.position(member, &cut.along))).collect()
    }

    /// Whether `member` is the first of those that hold what it holds.
    pub fn is_first_replica(&self, member: usize) -> bool {
        self.mesh.position(member, &self.replicated_axes().to_vec()) == 0
    }

    /// Such as `[cpu0, cpu1] split batch 3+2`, for a value of type `ty`.
    pub fn describe(&self, ty: &Type, axis_names: &[String]) -> String {
        let along = |axes: &[usize]| match self.mesh.axes.len() {
            1 => String::new(),
            _ => axes.iter().map(|&axis| format!("/{}", self.mesh.axes[axis].name)).collect(),
        };
        let mut text = self.mesh.to_string();
        for (cut, dim) in self.cuts.iter().zip(&ty.dims).filter(|(cut, _)| !cut.is_whole()) {
            let sizes = cut.parts().map(|part| part.len().to_string());
            let sizes = match cut.bounds.len() - 1 {
                ..=8 => sizes.collect::<Vec<_>>().join("+"),
                count => format!("in {count}"),
            };
            let name = &axis_names[dim.label.index()];
            text += &format!(" split {name}{} {sizes}", along(&cut.along));
            text += if cut.halos.is_some() { " with halos" } else { "" };
        }
        if !self.partial.is_empty() {
            text += &format!(" partial {}{}", self.reduction, along(&self.partial.to_vec()));
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, MeshAxis};

    #[test]
    fn lengths_are_apportioned_by_largest_remainder() {
        assert_eq!(apportion(64, &[1; 4]), [0, 16, 32, 48, 64]);
        assert_eq!(apportion(7, &[1; 3]), [0, 3, 5, 7]);
        assert_eq!(apportion(2, &[1; 4]), [0, 1, 2, 2, 2]);
        assert_eq!(apportion(8, &[3, 1]), [0, 6, 8]);
        assert_eq!(apportion(5, &[0, 1, 2]), [0, 0, 2, 5]);
    }

    #[test]
    fn an_axis_split_by_two_mesh_axes_keeps_their_order() {
        let axis = |name: &str, size| MeshAxis { name: name.into(), shares: vec![1; size] };
        let devices = (0..6).map(Device::cpu).collect();
        let mesh = Mesh { devices, axes: vec![axis("rows", 2), axis("columns", 3)] };
        let cut = Cut::whole(7).refined(&mesh, 1).refined(&mesh, 0);
        let parts: Vec<_> = (0..6).map(|m| cut.part(mesh.position(m, &cut.along))).collect();
        assert_eq!(parts, [0..2, 3..4, 5..6, 2..3, 4..5, 6..7]);
        assert_eq!(*cut.prefix(&mesh, 1).bounds, [0, 3, 5, 7]);
        assert!(cut.rescaled(3).is_none());
        assert_eq!(*cut.rescaled(14).unwrap().bounds, [0, 4, 6, 8, 10, 12, 14]);
    }
}
