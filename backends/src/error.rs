//! Why a back end refuses or fails.

use bytesize::ByteSize;
use hetr_graph::DeviceKind;

/// Why a back end cannot do what was asked. Unless it was running a program, it is left as it was.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing drives this kind of device.
    #[error(
        "this build of hetr has no back end for {0} devices, which need the cargo feature `{feature}`",
        feature = if *.0 == DeviceKind::Gpu { "cuda" } else { "wgpu" }
    )]
    Unsupported(DeviceKind),
    /// A program needs what the device lacks.
    #[error("the device has no {0}")]
    Lacks(String),
    /// The device is not there, or a library that drives it is missing or does not fit.
    #[error("{0}")]
    Unavailable(String),
    /// An environment variable makes no sense.
    #[error("{0}")]
    Setting(String),
    /// An allocation was refused.
    #[error("out of memory: {0} bytes could not be allocated")]
    OutOfMemory(usize),
    /// An allocation would pass the limit of a node.
    #[error(
        "out of memory: it needs {} more, and {} of the node's {} are in use",
        ByteSize(*wanted as u64), ByteSize(*used as u64), ByteSize(*limit as u64)
    )]
    OverLimit {
        /// The bytes asked for.
        wanted: usize,
        /// The bytes that all jobs hold.
        used: usize,
        /// The bytes that they may.
        limit: usize,
    },
    /// An allocation on a GPU was refused.
    #[error(
        "out of GPU memory: {} could not be allocated, with {} of {} free",
        ByteSize(*wanted as u64), ByteSize(*free as u64), ByteSize(*total as u64)
    )]
    OutOfGpuMemory {
        /// The bytes asked for.
        wanted: usize,
        /// The bytes that no one was using.
        free: usize,
        /// The bytes of the GPU.
        total: usize,
    },
    /// One of NVIDIA's libraries reported a failure.
    #[error("{call} failed: {problem}")]
    Cuda {
        /// The function that was called.
        call: &'static str,
        /// What it said.
        problem: String,
    },
    /// The driver has reset the device, or it is gone.
    #[error("the device was lost: {0}")]
    Lost(String),
    /// wgpu refused something.
    #[error("wgpu failed: {0}")]
    Wgpu(String),
    /// It gave up a wait for other devices.
    #[error("another device has failed")]
    Aborted,
    /// The worker threads could not be started.
    #[error("cannot start a worker thread: {0}")]
    Thread(#[source] std::io::Error),
    /// A program breaks an invariant that memory safety rests on.
    #[error("invalid program: {0}")]
    InvalidProgram(String),
}
