//! Back ends turn the kernels of a [`Program`] into work on a device.
//!
//! This crate is internal to `hetr` and has no stable API.

mod check;
mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
mod problem;

use std::ops::Range;
use std::time::Instant;

use bytesize::ByteSize;
pub use cpu::peak::{Peak, measure as measure_peak};
use hetr_graph::program::{BadIndex, Call, Capabilities, Claim, Program, Step, VariableSlot};
use hetr_graph::{DType, Device, DeviceKind};

/// Why a back end cannot do what was asked. Unless it was running a program, it is left as it was.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing drives this kind of device.
    #[error(
        "this build of hetr has no back end for {0} devices; GPUs need the cargo feature `cuda`"
    )]
    Unsupported(DeviceKind),
    /// The device is not there, or a library that drives it is missing or does not fit.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation was refused.
    #[error("out of memory: {0} bytes could not be allocated")]
    OutOfMemory(usize),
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
    /// The worker threads could not be started.
    #[error("cannot start a worker thread: {0}")]
    Thread(#[source] std::io::Error),
    /// A program breaks an invariant that memory safety rests on.
    #[error("invalid program: {0}")]
    InvalidProgram(String),
}

impl Error {
    fn variable_size(name: &str, held: usize, used: usize) -> Self {
        Self::InvalidProgram(format!("variable {name} has {held} bytes, not {used}"))
    }
}

/// The host's part in a loaded program. It has one *stop* to write the inputs, one for each
/// meeting, and one to read the results. All ranges are bytes of the [`Pause::memory`] at their
/// stop.
#[derive(Debug)]
pub struct Itinerary {
    /// Where each input goes.
    pub inputs: Vec<Range<usize>>,
    /// The steps that are not kernels.
    pub meetings: Vec<Step>,
    /// For each of those, which of the program's labels is its own, or for a wait the next.
    pub labels: Vec<usize>,
    /// Where each result is.
    pub results: Vec<Range<usize>>,
}

/// A program that has reached a stop.
pub struct Pause<'a> {
    /// Host memory that holds what leaves the device there, and takes what arrives.
    pub memory: &'a mut [u8],
    /// The first index that this call has refused. It is sure to be known at a commit and at the
    /// results.
    pub bad_index: Option<BadIndex>,
}

/// What is done with a variable's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// They are only read.
    Read,
    /// All are written, and none is read first.
    Replace,
}

/// One device's memory and kernels.
pub trait Backend: Send {
    /// Prepares every kernel of `program` under the name `id`, grows the arena to fit it and
    /// creates, zeroed, the variables that do not exist yet. An arena that grows loses its
    /// contents.
    fn load(&mut self, id: u64, program: &Program) -> Result<Itinerary, Error>;

    /// Frees what [`load`](Self::load) prepared. Variables stay.
    fn unload(&mut self, id: u64);

    /// Runs a loaded program from the previous stop to this one, without allocating once it is
    /// warm. A call starts at stop zero and visits each in turn, but may end early at a commit.
    ///
    /// # Panics
    ///
    /// If there is no such stop.
    fn advance(&mut self, id: u64, stop: usize) -> Result<Pause<'_>, Error>;

    /// The same, while transfers use the memory, of which it returns only the address. That holds
    /// for the whole call. A back end that claims [`Capabilities::overlaps`] must not borrow it.
    fn advance_beside(&mut self, id: u64, stop: usize) -> Result<*mut [u8], Error> {
        self.advance(id, stop).map(|pause| std::ptr::from_mut(pause.memory))
    }

    /// Turns the timing of single kernels on or off, and returns the times of those that have run
    /// since it was last turned on. A device whose kernels run in the background has none.
    fn time_kernels(&mut self, _on: bool) -> Vec<Range<Instant>> {
        Vec::new()
    }

    /// Calls `work` once with the bytes of a variable, which is created zeroed if it is new.
    fn variable(
        &mut self,
        slot: &VariableSlot,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error>;
}

/// The dtypes that kernels do arithmetic in.
const NUMBERS: &[DType] = &[DType::I32, DType::I64, DType::U64, DType::F32, DType::F64];
const INDICES: &[DType] = &[DType::I32, DType::I64];

/// The kernel for a call that has been checked, from a back end's table.
fn kernel_for<K: Copy>(kernels: &[(Claim, K)], call: &Call) -> K {
    kernels.iter().find(|(claim, _)| call.fits(claim)).expect("the check found a claim").1
}

/// What the back end for a kind of device can do.
pub fn capabilities(kind: DeviceKind) -> Result<Capabilities, Error> {
    match kind {
        DeviceKind::Cpu => Ok(cpu::capabilities()),
        #[cfg(feature = "cuda")]
        DeviceKind::Gpu => Ok(cuda::capabilities()),
        other => Err(Error::Unsupported(other)),
    }
}

/// How a device is to work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The threads of a CPU device, with the calling one.
    pub threads: usize,
    /// Which of its host's GPUs to open, if not the one that the device names.
    pub gpu: Option<u32>,
    /// Whether a GPU may round the operands of f32 products to TensorFloat-32.
    pub tf32: bool,
    /// Whether all devices of the job are in this process. They must agree on it.
    pub shares_process: bool,
}

/// Where hetr keeps what it could make again.
pub fn cache_folder() -> Option<std::path::PathBuf> {
    let path =
        |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(std::path::PathBuf::from);
    let caches = path("XDG_CACHE_HOME").or(path("LOCALAPPDATA"));
    let caches = caches.or(path("HOME").map(|home| home.join(".cache")));
    path("HETR_CACHE").or(caches.map(|caches| caches.join("hetr")))
}

/// Opens a device.
pub fn open(device: &Device, settings: Settings) -> Result<Box<dyn Backend>, Error> {
    Ok(match device.kind() {
        DeviceKind::Cpu => Box::new(cpu::Cpu::new(cpu::InstructionSet::best(), settings.threads)?),
        #[cfg(feature = "cuda")]
        DeviceKind::Gpu => Box::new(cuda::Gpu::open(device, settings)?),
        other => return Err(Error::Unsupported(other)),
    })
}

/// What this host has.
#[derive(Debug)]
pub struct Probe {
    /// The cores that this process may use.
    pub cores: usize,
    /// The vector instructions that the CPU's kernels use.
    pub simd: &'static str,
    /// `gpu:0` and the rest, or why none can be used.
    pub gpus: Result<Vec<GpuInfo>, Error>,
}

/// One GPU.
#[derive(Clone, Debug)]
pub struct GpuInfo {
    /// What its maker calls it.
    pub name: String,
    /// All its memory, in bytes.
    pub memory: usize,
    /// Its compute capability, such as 90 for `sm_90`.
    pub architecture: u32,
}

/// Looks for devices, without taking any of their memory.
pub fn probe() -> Probe {
    Probe {
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        simd: cpu::InstructionSet::best().name(),
        #[cfg(feature = "cuda")]
        gpus: cuda::probe(),
        #[cfg(not(feature = "cuda"))]
        gpus: Err(Error::Unsupported(DeviceKind::Gpu)),
    }
}
