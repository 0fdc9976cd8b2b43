//! The settings of a transformer, as a user gives them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use hetr_comm::channel::Secret;
use hetr_io::read_text;
use hetr_launcher::{Method, Options};
use hetr_passes::auto::{Caller, Link, Machine};
use hetr_passes::{Division, PlacementFile};

use crate::cluster::{Launching, trusts_network};
use crate::config::Config;
use crate::trace::Trace;
use crate::{
    Codec, Device, Devices, Error, Launcher, PlacementError, Precision, Result, Split, Transformer,
};

/// The largest placement file or cluster file.
const MAX_PLACEMENT_BYTES: u64 = 16 << 20;

/// Settings for a [`Transformer`], from [`Transformer::builder`].
///
/// How to divide a model, and what to compute in:
///
/// ```
/// use hetr::{Codec, Device, Devices, Launcher, Precision, Split, Transformer};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let hetr = Transformer::builder()
///     .devices(Devices::cpu(0..4))
///     .split("data=2,tensor=2".parse::<Split>()?)
///     .shares([3, 1])
///     .micro_batches(2)
///     .recompute(true)
///     .compress(Codec::Bf16)
///     .overlap(true)
///     .memory(400 << 20)
///     .build()?;
///
/// let hetr = Transformer::builder()
///     .launcher(Launcher::Threads)
///     .default_device(Device::cpu(1))
///     .offload(Device::cpu(0))
///     .threads(2)
///     .precision(Precision::Bf16)
///     .tf32(true)
///     .trace(folder.join("trace.json"))
///     .build()?;
///
/// let path = folder.join("placement.toml");
/// std::fs::write(&path, "[[place]]\nops = ['head']\ndevices = 'cpu:1'")?;
/// let hetr = Transformer::builder().placement(path).build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// On other machines:
///
/// ```no_run
/// use hetr::Transformer;
///
/// // Machines that run `hetr node`.
/// let key = std::fs::read_to_string("cluster.key")?;
/// let hetr = Transformer::builder().nodes(["local", "node2:7000"]).cluster_key(key.trim()).build()?;
///
/// // Servers that mpirun starts.
/// let hetr = Transformer::builder()
///     .hostfile("hosts")
///     .mpirun("/opt/openmpi/bin/mpirun")
///     .mpirun_args(["--bind-to", "none"])
///     .server("/opt/hetr/bin/hetr")
///     .interface("eth0")
///     .trusted_network(true)
///     .build()?;
///
/// // Servers that you start, on machines whose speeds a file gives.
/// let hetr = Transformer::builder().attach("node1:7000").cluster("cluster.toml").build()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    launching: Launching,
    trusted_network: Option<bool>,
    threads: Option<usize>,
    precision: Precision,
    tf32: bool,
    compress: Option<Codec>,
    overlap: Option<bool>,
    trace: Option<PathBuf>,
    offload: Option<Device>,
    memory: Option<u64>,
    default_device: Option<Device>,
    devices: Option<Devices>,
    /// Whether to use every rank or server if no devices are given.
    pub(crate) fills_job: bool,
    /// The devices if neither that nor they are given.
    pub(crate) fallback: Option<Devices>,
    pub(crate) split: Option<Split>,
    recompute: bool,
    cluster: Option<PathBuf>,
    pub(crate) shares: Option<Vec<u32>>,
    micro_batches: Option<usize>,
    placement: Option<PathBuf>,
}

impl Builder {
    /// How child transformers run. The default is [`Launcher::Spmd`] in one of several ranks,
    /// [`Launcher::Mpi`] where a setting names hosts or servers, and otherwise threads.
    pub fn launcher(mut self, launcher: Launcher) -> Self {
        self.launching.launcher = Some(launcher);
        self
    }

    /// Runs on the machines that run `hetr node` at these addresses, each a `HOST:PORT`, or `local`
    /// for this machine. Without [`devices`](Self::devices), it uses all of theirs.
    /// [`build`](Self::build) fails if one does not answer.
    pub fn nodes(mut self, addresses: impl IntoIterator<Item = impl ToString>) -> Self {
        let addresses = Vec::from_iter(addresses.into_iter().map(|address| address.to_string()));
        self.launching.nodes = Some(addresses.join(","));
        self
    }

    /// The key of the [`nodes`](Self::nodes). The default is `HETR_CLUSTER_KEY`.
    pub fn cluster_key(mut self, key: &str) -> Self {
        self.launching.key =
            Some(Secret::new(key).map_err(|error| Error::Setting(error.to_string())));
        self
    }

    /// Sends tensors between hosts in the clear, and by MPI's or NCCL's own transports where there
    /// are any. Processes still prove that they belong to the job. The default is
    /// `HETR_TRUSTED_NETWORK`, or else false.
    pub fn trusted_network(self, is_trusted: bool) -> Self {
        Self { trusted_network: Some(is_trusted), ..self }
    }

    /// Starts servers on the hosts in this file. The default is `HETR_SERVER_HOSTFILE`.
    pub fn hostfile(mut self, path: impl Into<PathBuf>) -> Self {
        self.launching.hostfile = Some(path.into());
        self
    }

    /// The network interface between hosts. The default is `HETR_INTERFACE`, or else the one that
    /// leads to the other hosts.
    pub fn interface(mut self, name: impl Into<String>) -> Self {
        self.launching.cluster.interface = Some(name.into());
        self
    }

    /// Starts no servers, but waits at this `HOST:PORT` for those that you start with the same
    /// `HETR_JOB_SECRET`.
    pub fn attach(mut self, address: impl Into<String>) -> Self {
        self.launching.cluster.attach = Some(address.into());
        self
    }

    /// The `mpirun` to use. The default is `HETR_MPIRUN`, or else the one on `PATH`.
    pub fn mpirun(mut self, program: impl Into<PathBuf>) -> Self {
        self.launching.cluster.mpirun = Some(program.into());
        self
    }

    /// Adds arguments for `mpirun`.
    pub fn mpirun_args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.launching.cluster.arguments.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// The `hetr` command that MPI servers run, which must have the same path on every host. The
    /// default is `HETR_SERVER`, or else the one near this program or on `PATH`.
    pub fn server(mut self, program: impl Into<PathBuf>) -> Self {
        self.launching.cluster.server = Some(program.into());
        self
    }

    /// The threads of each CPU device. By default those in use divide the cores among them.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// What matmul, convolution and attention compute in, on every kind of device. Variables, norms,
    /// softmax, losses and the optimizer keep the dtypes of the graph.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// Lets GPUs round the operands of `f32` matmuls and convolutions to TensorFloat-32, which has 10 bits
    /// of mantissa and is several times as fast. Results then differ from the CPU's by about 1e-3.
    pub fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Whether transfers run beside kernels, with small gradients in buckets and sharded parameters
    /// fetched early, which takes some memory. By default they do if the devices span hosts or
    /// include several GPUs.
    pub fn overlap(self, overlap: bool) -> Self {
        Self { overlap: Some(overlap), ..self }
    }

    /// [Compresses](Devices::compress) gradients wherever no hint names another codec.
    pub fn compress(self, codec: Codec) -> Self {
        Self { compress: Some(codec), ..self }
    }

    /// Writes what each device does in each call to this file, as a Chrome trace. When the
    /// transformer closes, a summary that names the bottleneck goes to stderr.
    pub fn trace(self, path: impl Into<PathBuf>) -> Self {
        Self { trace: Some(path.into()), ..self }
    }

    /// Keeps the optimizer's state on `device` and computes the updates there, rather than beside
    /// each variable. Updates that have devices of their own stay on them.
    pub fn offload(self, device: Device) -> Self {
        Self { offload: Some(device), ..self }
    }

    /// Keeps the peak of each device within this many bytes. Unless a split or hints say how to
    /// place the model, it looks for a plan that fits, on one device too; any other is refused.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Where an op without a hint runs. The default is the first of the [`devices`](Self::devices),
    /// or else `cpu:0`.
    pub fn default_device(self, device: Device) -> Self {
        Self { default_device: Some(device), ..self }
    }

    /// Divides the ops that have no hint among these devices, as [`split`](Self::split) says. They
    /// must be a plain list.
    pub fn devices(self, devices: Devices) -> Self {
        Self { devices: Some(devices), ..self }
    }

    /// How to divide a model among the [`devices`](Self::devices), or without them among all ranks or
    /// servers. The default is `auto`, or `data` with [`shares`](Self::shares) or
    /// [`compress`](Self::compress).
    pub fn split(self, split: Split) -> Self {
        Self { split: Some(split), fills_job: true, ..self }
    }

    /// The relative speeds of the devices along the first way that the split names.
    pub fn shares(self, shares: impl IntoIterator<Item = u32>) -> Self {
        Self { shares: Some(shares.into_iter().collect()), ..self }
    }

    /// How many micro-batches the split makes. The default is up to two per pipeline stage, and one
    /// without a pipeline.
    pub fn micro_batches(self, count: usize) -> Self {
        Self { micro_batches: Some(count), ..self }
    }

    /// Frees most activations, and computes them again for the backward pass.
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Plans for the machines that this cluster file describes, rather than measuring those that
    /// are there. Without [`devices`](Self::devices), it uses all of theirs.
    pub fn cluster(self, path: impl Into<PathBuf>) -> Self {
        Self { cluster: Some(path.into()), ..self }
    }

    /// Reads hints from this placement file. They override those in the graph.
    pub fn placement(self, path: impl Into<PathBuf>) -> Self {
        Self { placement: Some(path.into()), ..self }
    }

    /// Checks the settings. The children start with the first call.
    pub fn build(self) -> Result<Transformer> {
        self.into_config().map(Transformer::with)
    }

    pub(crate) fn into_config(self) -> Result<Config> {
        let list = |given: Option<Devices>| {
            let Some(given) = given else { return Ok(Vec::new()) };
            given.check().map_err(Error::Setting)?;
            hetr_launcher::Job::check_size(given.iter().count())?;
            match Vec::from_iter(given.iter().cloned()) {
                list if given == Devices::new(list.clone()) => Ok(list),
                _ => Err(Error::Setting("a strategy takes a plain list of devices".into())),
            }
        };
        self.compress.unwrap_or_default().check()?;
        let placement = self
            .placement
            .map(|path| {
                read_toml::<PlacementFile>(&path, "a placement file").map(|file| (path, file))
            })
            .transpose()?;
        let mut machine =
            self.cluster.map(|path| read_toml::<Machine>(&path, "a cluster file")).transpose()?;
        let mut division = Division {
            devices: list(self.devices)?,
            split: self.split.clone().unwrap_or_else(Split::data),
            shares: self.shares,
            micro_batches: self.micro_batches,
            recompute: self.recompute,
            offload: self.offload,
        };
        // Shares and compression presuppose a split, and mean the simplest.
        let mut is_open =
            self.split.is_none() && division.shares.is_none() && self.compress.is_none();
        if let Some((path, Some(strategy))) =
            placement.as_ref().map(|(path, file)| (path, &file.strategy))
        {
            if division != Division::default() {
                return Err(Error::Setting(format!(
                    "{} has a strategy, so give no devices, split or the like beside it",
                    path.display()
                )));
            }
            (division, is_open) = (strategy.clone(), false);
        }
        if division.devices.is_empty() {
            division
                .devices
                .extend(machine.iter().flat_map(|machine| machine.speeds.keys().cloned()));
        }
        let (mut method, room) = self.launching.resolve(&division.devices, machine.is_some())?;
        let trusts_network = trusts_network(self.trusted_network)?;
        if let Method::Nodes(nodes) = &method {
            if division.devices.is_empty() && placement.is_none() {
                division.devices = nodes.devices();
            }
            division.devices.iter().try_for_each(|device| nodes.host_of(device).map(drop))?;
            for (name, _) in
                nodes.surveys().filter(|(_, node)| trusts_network && !node.trusts_network)
            {
                hetr_comm::warn!(
                    "the node {name} still encrypts; start it with --trusted-network too"
                );
            }
        } else if let (Method::Ranks(_), Some(machine)) = (&method, &mut machine) {
            machine.caller = Some(Caller::in_each_rank(&machine.hosts, Link::FREE));
            machine.are_ranks = true;
        }
        if division.devices.is_empty() {
            let all = room.filter(|_| self.fills_job).map(|count| Devices::cpu(0..count as u32));
            division.devices = list(all.or(self.fallback))?;
        }
        let default_device =
            self.default_device.or(division.devices.first().cloned()).unwrap_or_default();
        let may_search = is_open && division.devices.len() <= 1;
        if division.devices.len() > 1 && is_open {
            division.split = Split::AUTO;
        }
        if division.devices.is_empty()
            && (division.split != Split::data() || division.shares.is_some())
        {
            return Err(Error::Setting(
                "a split or shares need devices to divide the model among, such as \
                 --devices cpu:0,cpu:1"
                    .into(),
            ));
        } else if self.threads == Some(0) {
            return Err(Error::Setting("a device needs at least one thread".into()));
        } else if division.devices.is_empty() && division.micro_batches.is_some() {
            division.devices.push(default_device.clone());
        }
        division.check()?;
        if let Method::Servers(cluster) = &mut method {
            cluster.listed.clone_from(&division.devices);
        }
        Ok(Config {
            method,
            options: Options { threads: self.threads, tf32: self.tf32, trusts_network },
            precision: self.precision,
            compress: self.compress,
            overlap: self.overlap,
            trace: self.trace.map(Trace::new),
            memory: self.memory,
            default_device,
            asked: division.clone(),
            division,
            placement,
            measures_afresh: false,
            machine: machine.map(Arc::new),
            may_search,
            has_hints: false,
            trials: Arc::default(),
            interrupt: None,
        })
    }
}

fn read_toml<T: FromStr<Err = PlacementError>>(path: &Path, what: &str) -> Result<T> {
    let text = read_text(path, what, MAX_PLACEMENT_BYTES)?;
    text.parse().map_err(|error| Error::Placement { path: path.into(), error })
}
