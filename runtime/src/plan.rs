//! What a compiled computation does, for people.

use std::fmt;
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use hetr_graph::{Binding, Function};
use hetr_passes::{Placed, device_assign, prepare};
use indexmap::{IndexMap, IndexSet};

use crate::compile::Compiled;
use crate::transformer::Shared;
use crate::{
    Codec, Device, DeviceCost, DeviceKind, Error, Prediction, Result, Tensor, TransferCost,
};

/// Where an op runs.
///
/// ```
/// use hetr::{Device, DeviceKind, Devices};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let row = g.axis("row", 4);
/// let y = g.on(Devices::cpu([1, 2]).parallel(row), || g.input::<f32>("x", row).exp());
/// let assignment = hetr.computation([y])?.plan()?.assignment(y).unwrap();
/// assert_eq!(assignment.devices(), [Device::cpu(1), Device::cpu(2)]);
/// assert_eq!((assignment.device(), assignment.device_id()), (DeviceKind::Cpu, vec![1, 2]));
/// assert_eq!(assignment.transformer(), ["cpu1", "cpu2"]);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    devices: Vec<Device>,
}

impl Assignment {
    /// An op that was merged with its twin is reported where its hint would put it.
    pub(crate) fn of(
        op: Tensor<'_>,
        function: &Function,
        placed: &Placed,
        default: &Device,
    ) -> Option<Self> {
        let (hints, mut devices) = (placed.module.hints(), IndexSet::new());
        for source_op in function.source_ops_of(op) {
            let hinted = hints[source_op.index()].devices.as_ref().map(|devices| devices.grid());
            match placed.placement_of(source_op).map(|placement| &placement.mesh).or(hinted) {
                Some(mesh) => devices.extend(mesh.devices.iter().cloned()),
                None => devices.extend([default.clone()]),
            }
        }
        (!devices.is_empty()).then(|| Self { devices: devices.into_iter().collect() })
    }

    /// The members of its group; one for an op on a single device.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The kind of its first device.
    pub fn device(&self) -> DeviceKind {
        self.devices[0].kind()
    }

    /// The id of each device.
    pub fn device_id(&self) -> Vec<u32> {
        self.devices.iter().map(Device::id).collect()
    }

    /// The name of each child transformer, such as `cpu1`.
    pub fn transformer(&self) -> Vec<String> {
        self.devices.iter().map(Device::transformer).collect()
    }
}

/// What one call of a [`Computation`](crate::Computation) does and costs. Printing it gives a
/// summary.
///
/// ```
/// use hetr::{DeviceCost, Devices, Graph, Transformer, TransferCost};
///
/// let g = Graph::new();
/// let row = g.open_axis("row");
/// let total = g.on(Devices::cpu(0..2).parallel(row), || g.input::<f32>("x", row).sum(row));
///
/// let hetr = Transformer::new();
/// let plan = hetr.computation([total])?.plan_for(&[("row", 1000)])?;
/// assert_eq!(plan.assignment(total).unwrap().transformer(), ["cpu0", "cpu1"]);
/// assert!(matches!(plan.transfers()[..], [TransferCost { kind: "all-reduce", bytes: 4, .. }]));
/// assert!(plan.barriers().is_empty());
/// for DeviceCost { device, peak_bytes, .. } in plan.devices() {
///     println!("{device} needs {peak_bytes} bytes");
/// }
/// println!("{plan}\n{}\n{}", plan.to_text(), plan.to_dot());
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) compiled: Arc<Compiled>,
    pub(crate) function: Arc<Function>,
    pub(crate) binding: Binding,
    pub(crate) default_device: Device,
    pub(crate) shared: Weak<Shared>,
}

impl Plan {
    /// How long a call should take. Unless a cluster file describes the devices, they are measured
    /// first, or were in the last day. The transformer must still be open.
    ///
    /// ```
    /// # let temporary = tempfile::tempdir()?;
    /// # let folder = temporary.path();
    /// # let cluster = folder.join("cluster.toml");
    /// # let cpu = "cpu = { compute = '1 GFLOP/s', bandwidth = '1 GB/s', memory = '1 GiB' }";
    /// # std::fs::write(&cluster, format!("version = 1\n[[hosts]]\nname = 'localhost'\n{cpu}"))?;
    /// let g = hetr::Graph::new();
    /// let [m, k, n] = ["m", "k", "n"].map(|name| g.axis(name, 1000));
    /// let y = g.input::<f32>("a", [m, k]).dot(g.input::<f32>("b", [k, n]));
    ///
    /// // 2 GFLOP, on a machine that the file gives 1 GFLOP/s.
    /// let hetr = hetr::Transformer::builder().cluster(cluster).build()?;
    /// assert_eq!(hetr.computation([y])?.plan()?.predict()?.time().as_secs(), 2);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn predict(&self) -> Result<Prediction> {
        let shared = self.shared.upgrade().ok_or(Error::Closed)?;
        let mut session = shared.session()?;
        let devices = session.devices.clone();
        let (machine, config) = (session.machine(devices)?, &session.config);
        Ok(Prediction::new(self.clone(), &machine, config))
    }

    /// The graph after DeviceAssign, which a plan does not keep.
    pub(crate) fn assigned(&self) -> Result<Placed> {
        let shared = self.shared.upgrade().ok_or(Error::Closed)?;
        let mut session = shared.session()?;
        let module = session.bind(&self.function, &self.binding)?;
        let hints = module.hints();
        Ok(device_assign(
            &prepare(&module, &hints),
            &hints,
            &self.default_device,
            &session.homes,
            &crate::compile::of_kind,
        ))
    }

    /// Where `op` runs, if the computation needs it. An input or a constant goes wherever it is
    /// read, and this is the first such place; a group of updates runs wherever its members do.
    pub fn assignment(&self, op: Tensor<'_>) -> Option<Assignment> {
        Assignment::of(op, &self.function, &self.compiled.plan.placed, &self.default_device)
    }

    /// The work, memory and traffic of each device in use. Of many that a cluster file describes, it
    /// has one for each group.
    pub fn devices(&self) -> Vec<DeviceCost> {
        self.compiled.shown_parts().iter().map(|part| part.cost()).collect()
    }

    /// The transfers between devices, in the order in which they happen.
    pub fn transfers(&self) -> Vec<TransferCost> {
        self.compiled.plan.transfers()
    }

    /// The ops in mid-graph that need the whole batch, so that all micro-batches wait for each
    /// other.
    pub fn barriers(&self) -> Vec<String> {
        self.compiled.plan.barriers()
    }

    /// Every op and transfer with its placement, in the order in which they run.
    pub fn to_text(&self) -> String {
        self.compiled.plan.placed.listing().to_string()
    }

    /// The same in Graphviz's language.
    pub fn to_dot(&self) -> String {
        self.compiled.plan.placed.listing().to_dot()
    }
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "device     ops  kernels     GFLOP   variables  peak memory  sends")?;
        for DeviceCost { device, ops, kernels, flops, variable_bytes, peak_bytes, sent, .. } in
            self.devices()
        {
            let links: Vec<_> =
                sent.iter().map(|(to, &bytes)| format!("{} to {to}", size(bytes))).collect();
            let links = if links.is_empty() { "nothing".into() } else { links.join(", ") };
            let (device, flops, variables, peak) =
                (device.to_string(), flops as f64 / 1e9, size(variable_bytes), size(peak_bytes));
            write!(
                f,
                "\n{device:<7} {ops:>6} {kernels:>8} {flops:>9.3} \
                 {variables:>11} {peak:>12}  {links}"
            )?;
        }

        self.write_notes(f)
    }
}

impl Plan {
    /// The lines below a table of its devices.
    pub(crate) fn write_notes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let others @ 1.. = self.compiled.devices.len() - self.compiled.shown_parts().len() {
            write!(f, "\nand {others} more devices like these")?;
        }
        let (mut by_kind, mut without_rule): (IndexMap<_, (usize, usize)>, IndexMap<_, usize>) =
            Default::default();
        let mut by_codec = IndexMap::<_, [usize; 3]>::new();
        for TransferCost { kind, bytes, codec, no_rule, .. } in self.transfers() {
            if codec != Codec::None {
                let [count, whole, encoded] = by_codec.entry(codec).or_default();
                (*count, *whole) = (*count + 1, *whole + bytes);
                *encoded += codec.encoded_len(bytes / size_of::<f32>());
            }
            let (count, total) = by_kind.entry(kind).or_default();
            (*count, *total) = (*count + 1, *total + bytes);
            no_rule.into_iter().for_each(|cause| *without_rule.entry(cause).or_default() += bytes);
        }
        if !by_kind.is_empty() {
            let kinds = by_kind
                .iter()
                .map(|(kind, (count, total))| format!("{count} {kind} ({})", size(*total)));
            write!(f, "\ntransfers: {}", kinds.collect::<Vec<_>>().join(", "))?;
        }
        for (codec, [count, whole, encoded]) in by_codec {
            write!(
                f,
                "\ncompressed: {count} of them by {codec}, from {} to {}",
                size(whole),
                size(encoded)
            )?;
        }
        for ((op, axis), bytes) in without_rule {
            write!(
                f,
                "\ngathered: {} for {op}, which cannot take {axis:?} as it is split",
                size(bytes)
            )?;
        }
        if self.compiled.plan.placed.module.prefix.is_some() {
            write!(f, "\nincomplete: the rest of the call depends on a value that this computes")?;
        }
        self.barriers()
            .iter()
            .try_for_each(|op| write!(f, "\nbarrier: all micro-batches wait for {op}"))
    }
}
