//! Grids of devices with named axes.

use std::fmt;
use std::hash::{Hash, Hasher};

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use crate::Device;

/// One axis of a [`Mesh`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MeshAxis {
    /// What hints call it.
    pub name: String,
    /// The relative size of the shard at each position.
    pub shares: Vec<u32>,
}

/// A grid of distinct devices. A *member* is a position in it, counted in row-major order.
#[derive(Clone, Debug, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mesh {
    /// The members.
    pub devices: IndexSet<Device>,
    /// The axes, outermost first.
    pub axes: Vec<MeshAxis>,
}

impl PartialEq for Mesh {
    fn eq(&self, other: &Self) -> bool {
        self.devices.as_slice() == other.devices.as_slice() && self.axes == other.axes
    }
}

impl Hash for Mesh {
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Meshes are hashed once per op, so the cost must not grow with the cluster.
        (self.devices.first(), self.devices.last(), self.devices.len()).hash(state);
    }
}

impl Mesh {
    /// The name of the axis of a mesh that was given as a plain list.
    const DEFAULT_AXIS: &str = "devices";

    /// A mesh of one axis with equal shares.
    pub fn line(devices: IndexSet<Device>) -> Self {
        let axis = MeshAxis { name: Self::DEFAULT_AXIS.into(), shares: vec![1; devices.len()] };
        Self { devices, axes: vec![axis] }
    }

    /// The number of members along `axis`.
    pub fn size(&self, axis: usize) -> usize {
        self.axes[axis].shares.len()
    }

    /// The axis of this name.
    pub fn axis(&self, name: &str) -> Option<usize> {
        self.axes.iter().position(|axis| axis.name == name)
    }

    fn stride(&self, axis: usize) -> usize {
        (axis + 1..self.axes.len()).map(|inner| self.size(inner)).product()
    }

    /// The number of members that differ only along `axes`.
    pub fn count(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.size(axis)).product()
    }

    /// Whether devices that round differently stand in one line along `axis`.
    pub fn mixes_kinds(&self, axis: usize) -> bool {
        let first = |member: usize| &self.devices[self.moved(member, &[axis], 0)];
        (0..self.devices.len()).any(|member| !self.devices[member].rounds_like(first(member)))
    }

    /// The place of `member` among those that differ from it only along `axes`.
    pub fn position(&self, member: usize, axes: &[usize]) -> usize {
        axes.iter().fold(0, |position, &axis| {
            position * self.size(axis) + member / self.stride(axis) % self.size(axis)
        })
    }

    /// The member at `position` among those that differ from `member` only along `axes`.
    pub fn moved(&self, mut member: usize, axes: &[usize], mut position: usize) -> usize {
        for &axis in axes.iter().rev() {
            let (size, stride) = (self.size(axis), self.stride(axis));
            member = member - member / stride % size * stride + position % size * stride;
            position /= size;
        }
        member
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |member: usize| self.devices[member].transformer();
        match self.devices.len() {
            1 => f.write_str(&name(0)),
            count @ ..=8 => write!(f, "[{}]", (0..count).map(name).collect::<Vec<_>>().join(", ")),
            count => write!(f, "[{}, {}, ..., {}]", name(0), name(1), name(count - 1)),
        }
    }
}

/// A set of axes of one mesh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MeshAxes(u32);

impl MeshAxes {
    /// The most axes that a mesh may have.
    pub const MAX: usize = u32::BITS as usize;

    /// Whether `axis` is in the set.
    pub fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    /// Whether the set has no axis.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The axes of either set.
    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    /// The axes of both sets.
    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    /// The axes of this set alone.
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// The axes in ascending order.
    pub fn to_vec(self) -> Vec<usize> {
        (0..Self::MAX).filter(|&axis| self.contains(axis)).collect()
    }
}

impl FromIterator<usize> for MeshAxes {
    fn from_iter<I: IntoIterator<Item = usize>>(axes: I) -> Self {
        Self(axes.into_iter().fold(0, |bits, axis| bits | 1 << axis))
    }
}
