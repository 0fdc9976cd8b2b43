//! The placement flags that programs share.

use std::path::PathBuf;

use bytesize::ByteSize;

use crate::{Builder, Codec, Device, Devices, Launcher, Precision, Split};

/// Command-line flags for placement. Add them to a clap parser with `#[command(flatten)]`.
/// Your own flags need other names than these, and must not start with `--hetr-`.
///
/// ```
/// use clap::Parser;
///
/// #[derive(Parser)]
/// struct Arguments {
///     #[command(flatten)]
///     placement: hetr::Flags,
/// }
///
/// let arguments = Arguments::parse_from(["train", "--devices", "cpu:0,cpu:1", "--split", "fsdp"]);
/// let hetr = arguments.placement.or_devices(hetr::Devices::cpu(0..4)).builder().build()?;
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Placement", about = None, long_about = None)]
pub struct Flags {
    /// The devices to divide the model among [default: all of the nodes, or one for each rank, server
    /// or slot]
    #[arg(long, value_name = "cpu:0,cpu:1")]
    devices: Option<Devices>,
    /// How to divide it: auto, data, tensor, pipeline, hybrid, fsdp, zero1, zero2, sequence, space,
    /// expert, or a mix such as data=2,tensor=2 [default: auto; data with --shares or --compress, but
    /// pipeline for a language model]
    #[arg(long)]
    split: Option<Split>,
    /// The relative speeds of unequal devices
    #[arg(long, value_name = "3,1", value_parser = shares)]
    shares: Option<Box<[u32]>>,
    /// Work through each batch in this many parts [default: up to 2 per pipeline stage]
    #[arg(long, value_name = "N")]
    micro_batches: Option<usize>,
    /// Compress gradients: fp16, bf16, one-bit, two-bit:THRESHOLD, topk:RATIO, randomk:RATIO,
    /// qsgd:BITS or dither:BITS
    #[arg(long, value_name = "CODEC")]
    compress: Option<Codec>,
    /// Free most activations, and compute them again for the backward pass
    #[arg(long)]
    recompute: bool,
    /// A TOML file that describes the machines, which need not be there
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// A TOML file that places ops by name
    #[arg(long, value_name = "FILE")]
    placement: Option<PathBuf>,
    /// Keep the optimizer's state, and compute its updates, on this device
    #[arg(long, value_name = "cpu:0")]
    offload: Option<Device>,
    /// What matmul, convolution and attention compute in: f32 or bf16
    #[arg(long, value_name = "f32|bf16", default_value_t)]
    precision: Precision,
    /// Let GPUs round the operands of f32 matmuls and convolutions to TensorFloat-32
    #[arg(long)]
    tf32: bool,
    /// The most that each device may use; without a --split, look for a plan that fits
    #[arg(long, value_name = "400MiB")]
    memory: Option<ByteSize>,
    /// Run on the machines that run `hetr node` there; `local` is this one. The key is in
    /// HETR_CLUSTER_KEY
    #[arg(long, value_name = "HOST:PORT,...", conflicts_with_all = ["launcher", "hostfile", "attach"])]
    nodes: Vec<String>,
    /// Between hosts, authenticate but do not encrypt, and allow MPI's own transports
    #[arg(long, value_name = "BOOL", num_args = ..=1, require_equals = true, default_missing_value = "true")]
    trusted_network: Option<bool>,
    /// How the devices run [default: spmd in one of several ranks, mpi with other hosts, else
    /// threads]
    #[arg(long, value_enum)]
    launcher: Option<Launcher>,
    /// Start MPI servers on the hosts in this file
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// The network interface between hosts
    #[arg(long, value_name = "NAME")]
    interface: Option<String>,
    /// Wait here for servers that you start with mpirun
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "hostfile")]
    attach: Option<String>,
    /// One more argument for mpirun; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    mpirun_arg: Vec<String>,
    /// Threads per CPU device [default: the cores, divided among the devices]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Whether transfers run beside kernels [default: true across hosts and between GPUs]
    #[arg(long, value_name = "BOOL")]
    overlap: Option<bool>,
    /// Write a Chrome trace of all devices, and name the bottleneck on stderr
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[arg(skip)]
    fallback: Option<Devices>,
}

fn shares(text: &str) -> Result<Box<[u32]>, &'static str> {
    let shares = text.split([',', ':']).map(|share| share.trim().parse());
    shares
        .collect::<Result<_, _>>()
        .map_err(|_| "shares are whole numbers, such as 3,2 for 1.5 to 1")
}

impl Flags {
    pub(crate) fn devices(&self) -> Option<&Devices> {
        self.devices.as_ref()
    }

    pub(crate) fn has_file(&self) -> bool {
        self.placement.is_some()
    }

    pub(crate) fn allows_tf32(&self) -> bool {
        self.tf32
    }

    pub(crate) fn has_split(&self) -> bool {
        self.split.is_some()
    }

    /// Uses `devices` if the flags name none, and there are no ranks or servers to fill.
    pub fn or_devices(self, devices: Devices) -> Self {
        Self { fallback: Some(devices), ..self }
    }

    /// The settings that the flags ask for.
    pub fn builder(&self) -> Builder {
        let builder =
            hetr_runtime::internal::builder(self.placement.is_none(), self.fallback.clone())
                .precision(self.precision)
                .mpirun_args(&self.mpirun_arg);
        let builder = self.cluster.iter().fold(builder.recompute(self.recompute), Builder::cluster);
        let builder = self.launcher.into_iter().fold(builder, Builder::launcher);
        let builder = if self.nodes.is_empty() { builder } else { builder.nodes(&self.nodes) };
        let builder = self.trusted_network.into_iter().fold(builder, Builder::trusted_network);
        let builder = self.hostfile.iter().fold(builder, Builder::hostfile);
        let builder = self.interface.iter().fold(builder, Builder::interface);
        let builder = self.attach.iter().fold(builder, Builder::attach);
        let builder = self.split.clone().into_iter().fold(builder, Builder::split);
        let builder = self.devices.iter().cloned().fold(builder, Builder::devices);
        let builder = self.shares.clone().into_iter().fold(builder, Builder::shares);
        let builder = self.micro_batches.into_iter().fold(builder, Builder::micro_batches);
        let builder =
            self.offload.clone().into_iter().fold(builder.tf32(self.tf32), Builder::offload);
        let builder = self.placement.iter().fold(builder, Builder::placement);
        let builder =
            self.memory.into_iter().map(|size| size.as_u64()).fold(builder, Builder::memory);
        let builder = self.compress.into_iter().fold(builder, Builder::compress);
        let builder = self.overlap.into_iter().fold(builder, Builder::overlap);
        let builder = self.trace.iter().fold(builder, Builder::trace);
        self.threads.into_iter().fold(builder, Builder::threads)
    }
}
