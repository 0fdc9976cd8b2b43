//! What a user, a strategy or a placement file says about where and when an op runs.
//!
//! No hint but a codec changes what an op computes.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use crate::codec::Codec;
use crate::{Device, DeviceError, Mesh, MeshAxes, MeshAxis};

/// The most devices in one group. Plans can be made for more than one job can run.
const MAX_DEVICES: usize = 1 << 16;
/// The most micro-batches in one call.
const MAX_MICRO_BATCHES: usize = 1 << 12;

/// What data-parallel devices divide among themselves rather than each keeping whole. Each level
/// includes those before it; they are ZeRO's stages 1 to 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Shard {
    /// The optimizer's state, and the work of updating.
    State,
    /// Gradients too, even while they accumulate over micro-batches.
    Gradients,
    /// Parameters too. Each is gathered for the forward pass, freed, and gathered again for the
    /// backward pass.
    Parameters,
}

/// A device or a group of devices, and how ops are split over it. Give it to
/// [`Graph::on`](crate::Graph::on).
///
/// A mistake, such as a device listed twice, is reported when the graph is compiled.
///
/// ```
/// use hetr::{Codec, Device, Devices, Shard};
///
/// // Data parallelism on unequal devices, with sharded optimizer state and compressed gradients.
/// let unequal = Devices::cpu(0..2).shares([3, 1]).parallel("batch");
/// let unequal = unequal.shard(Shard::State).compress(Codec::Bf16);
///
/// // Data and tensor parallelism on a grid.
/// let grid = Devices::gpu(0..8).mesh([("data", 2), ("model", 4)]);
/// let grid = grid.split("batch", "data").split("head", "model");
/// let grid = grid.shares_along("data", [2, 1]).shard_along("data", Shard::Parameters);
/// assert_eq!(grid.iter().len(), 8);
///
/// let mixed = Devices::new([Device::gpu(0), Device::cpu(0).on("node2")?]);
/// assert_eq!(mixed, "gpu:0,cpu:0@node2".parse()?);
/// assert_eq!(Devices::wgpu([0, 1]), "wgpu:0,wgpu:1".parse()?);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Devices {
    mesh: Arc<Mesh>,
    /// Pairs of a tensor axis and the mesh axis that splits it, strongest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    splits: Vec<(String, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard: Option<(Shard, String)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    compress: Option<Codec>,
    #[serde(skip)]
    mistake: Option<String>,
}

impl Devices {
    /// These devices, in this order. With no further hint, each computes everything.
    pub fn new(devices: impl IntoIterator<Item = Device>) -> Self {
        let (mut members, mut mistake) = (IndexSet::new(), None);
        for device in devices.into_iter().take(MAX_DEVICES + 1) {
            if let Some(twin) = members.replace(device) {
                mistake.get_or_insert(DeviceError::Repeated(twin).to_string());
            }
        }
        Self { mistake, ..Self::of_mesh(Arc::new(Mesh::line(members))) }
    }

    /// The CPU devices with these ids: `Devices::cpu([1])`, `Devices::cpu(0..4)`.
    pub fn cpu(ids: impl IntoIterator<Item = u32>) -> Self {
        Self::new(ids.into_iter().map(Device::cpu))
    }

    /// The GPU devices with these ids.
    pub fn gpu(ids: impl IntoIterator<Item = u32>) -> Self {
        Self::new(ids.into_iter().map(Device::gpu))
    }

    /// The `wgpu` devices with these numbers.
    pub fn wgpu(ids: impl IntoIterator<Item = u32>) -> Self {
        Self::new(ids.into_iter().map(Device::wgpu))
    }

    /// Arranges the devices, in order, as a grid with these named axes and sizes. The last axis
    /// varies fastest. Call it before the methods that name a mesh axis.
    pub fn mesh<S: Into<String>>(mut self, axes: impl IntoIterator<Item = (S, usize)>) -> Self {
        let has_shares =
            self.mesh.axes.iter().flat_map(|axis| &axis.shares).any(|&share| share != 1);
        if has_shares || !self.splits.is_empty() || self.shard.is_some() {
            self.mistake
                .get_or_insert("call `mesh` before giving shares, splits or sharding".into());
        }
        let axis = |(name, size): (S, usize)| MeshAxis {
            name: name.into(),
            shares: vec![1; size.min(MAX_DEVICES + 1)],
        };
        Arc::make_mut(&mut self.mesh).axes = axes.into_iter().map(axis).collect();
        self
    }

    /// Splits `axis`, an [`Axis`](crate::Axis) or its name, over all the devices, wherever an op
    /// has it.
    pub fn parallel(mut self, axis: impl fmt::Display) -> Self {
        let axis = axis.to_string();
        self.splits.extend(self.mesh.axes.iter().map(|along| (axis.clone(), along.name.clone())));
        self
    }

    /// Splits `axis` along one axis of the mesh. If an op has two axes that ask for the same mesh
    /// axis, the one named first gets it.
    pub fn split(mut self, axis: impl fmt::Display, mesh_axis: &str) -> Self {
        self.splits.push((axis.to_string(), mesh_axis.to_owned()));
        self
    }

    /// Makes shards along the first mesh axis proportional to `shares`, for unequal devices.
    pub fn shares(self, shares: impl IntoIterator<Item = u32>) -> Self {
        let first = self.first_axis();
        self.shares_along(&first, shares)
    }

    /// Makes shards along `mesh_axis` proportional to `shares`.
    pub fn shares_along(mut self, mesh_axis: &str, shares: impl IntoIterator<Item = u32>) -> Self {
        let shares: Vec<_> = shares.into_iter().take(MAX_DEVICES + 1).collect();
        let mistake = match self.mesh.axis(mesh_axis) {
            None => self.unknown_axis(mesh_axis),
            Some(axis) if self.mesh.size(axis) == shares.len() => {
                Arc::make_mut(&mut self.mesh).axes[axis].shares = shares;
                return self;
            }
            Some(axis) => format!("{} shares for {} devices", shares.len(), self.mesh.size(axis)),
        };
        self.mistake.get_or_insert(mistake);
        self
    }

    /// Shards the training state of the variables made here along the first mesh axis.
    pub fn shard(self, what: Shard) -> Self {
        let first = self.first_axis();
        self.shard_along(&first, what)
    }

    /// Shards the training state of the variables made here along `mesh_axis`.
    pub fn shard_along(mut self, mesh_axis: &str, what: Shard) -> Self {
        self.shard = Some((what, mesh_axis.to_owned()));
        self
    }

    /// Compresses the f32 gradients of 1,024 elements or more that these devices sum, on their way to
    /// an update. Replicas keep the same bits, but the answer is no longer that of one device.
    pub fn compress(self, codec: Codec) -> Self {
        Self { compress: Some(codec), ..self }
    }

    /// The devices, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Device> {
        self.mesh.devices.iter()
    }

    fn first_axis(&self) -> String {
        self.mesh.axes.first().map(|axis| axis.name.clone()).unwrap_or_default()
    }

    fn unknown_axis(&self, name: &str) -> String {
        let known: Vec<_> = self.mesh.axes.iter().map(|axis| &axis.name).collect();
        format!("the mesh has no axis {name:?}; it has {known:?}")
    }

    #[doc(hidden)]
    pub fn of_mesh(mesh: Arc<Mesh>) -> Self {
        Self { mesh, splits: Vec::new(), shard: None, compress: None, mistake: None }
    }

    #[doc(hidden)]
    pub fn grid(&self) -> &Arc<Mesh> {
        &self.mesh
    }

    /// The names of the tensor axes to split, each with its mesh axis.
    #[doc(hidden)]
    pub fn splits(&self) -> impl Iterator<Item = (&str, usize)> {
        self.splits.iter().filter_map(|(axis, along)| Some((&**axis, self.mesh.axis(along)?)))
    }

    #[doc(hidden)]
    pub fn sharding(&self) -> Option<(Shard, usize)> {
        self.shard.as_ref().and_then(|(what, along)| Some((*what, self.mesh.axis(along)?)))
    }

    #[doc(hidden)]
    pub fn codec(&self) -> Option<Codec> {
        self.compress
    }

    /// Says why the hint contradicts itself, if it does.
    #[doc(hidden)]
    pub fn check(&self) -> Result<(), String> {
        let Mesh { devices, axes } = &*self.mesh;
        self.compress.unwrap_or_default().check().map_err(|error| error.to_string())?;
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        } else if devices.is_empty() {
            return Err(DeviceError::Empty.to_string());
        } else if devices.len() > MAX_DEVICES || axes.len() > MeshAxes::MAX {
            let most = MeshAxes::MAX;
            return Err(format!("a mesh may have at most {MAX_DEVICES} devices and {most} axes"));
        }
        let sizes: Vec<_> = axes.iter().map(|axis| axis.shares.len()).collect();
        if sizes.iter().fold(1, |all: usize, &size| all.saturating_mul(size)) != devices.len() {
            return Err(format!(
                "a mesh of sizes {sizes:?} does not fit {} devices",
                devices.len()
            ));
        }
        for (position, axis) in axes.iter().enumerate() {
            if self.mesh.axis(&axis.name) != Some(position) {
                return Err(format!("the mesh has two axes named {:?}", axis.name));
            } else if axis.shares.iter().all(|&share| share == 0) {
                return Err("the shares are all zero".into());
            }
        }
        let splits = self.splits.iter().map(|(_, along)| along);
        let mut named = splits.chain(self.shard.iter().map(|(_, along)| along));
        match named.find(|along| self.mesh.axis(along).is_none()) {
            Some(along) => Err(self.unknown_axis(along)),
            None => Ok(()),
        }
    }
}

impl From<Device> for Devices {
    fn from(device: Device) -> Self {
        Self::new([device])
    }
}

impl From<&Self> for Devices {
    fn from(devices: &Self) -> Self {
        devices.clone()
    }
}

impl FromStr for Devices {
    type Err = DeviceError;

    /// Reads a list such as `cpu:0,cpu:1`.
    fn from_str(text: &str) -> Result<Self, DeviceError> {
        let mut devices = IndexSet::new();
        for name in text.split(',').filter(|name| !name.trim().is_empty()) {
            if let Some(twin) = devices.replace(name.parse::<Device>()?) {
                return Err(DeviceError::Repeated(twin));
            }
        }
        if devices.is_empty() { Err(DeviceError::Empty) } else { Ok(Self::new(devices)) }
    }
}

impl fmt::Display for Devices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.mesh)?;
        for (axis, along) in &self.splits {
            match self.mesh.axes.len() {
                1 => write!(f, " parallel {axis}")?,
                _ => write!(f, " split {axis}/{along}")?,
            }
        }
        self.compress.iter().try_for_each(|codec| write!(f, " compress {codec}"))?;
        match &self.shard {
            Some((what, _)) => write!(f, " shard {}", format!("{what:?}").to_lowercase()),
            None => Ok(()),
        }
    }
}

/// A split of one axis in time: its parts are computed in turn.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MicroBatches {
    /// The name of the axis.
    pub axis: String,
    /// The relative size of each micro-batch.
    pub shares: Vec<u32>,
}

impl MicroBatches {
    /// Parts of `axis` with these relative sizes.
    pub fn new(axis: String, shares: impl IntoIterator<Item = u32>) -> Self {
        Self { axis, shares: shares.into_iter().take(MAX_MICRO_BATCHES + 1).collect() }
    }

    /// Says why the hint cannot be followed, if it cannot.
    pub fn check(&self) -> Result<(), String> {
        if self.shares.iter().all(|&share| share == 0) || self.shares.len() > MAX_MICRO_BATCHES {
            return Err(format!("there must be 1 to {MAX_MICRO_BATCHES} micro-batches"));
        }
        Ok(())
    }
}

/// All that is said about one op. Each field is inherited and overridden on its own.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Hint {
    /// Where it runs and how it is split.
    pub devices: Option<Arc<Devices>>,
    /// How it is split in time.
    pub micro_batches: Option<Arc<MicroBatches>>,
    /// The region with which it is computed again for the backward pass.
    pub recompute: Option<u32>,
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.devices.as_ref().map(|devices| format!("on {devices}")),
            self.micro_batches.as_ref().map(|micro_batches| {
                format!("{} in {} micro-batches", micro_batches.axis, micro_batches.shares.len())
            }),
            self.recompute.map(|region| format!("recompute {region}")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}
