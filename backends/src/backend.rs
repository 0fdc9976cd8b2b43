//! What a back end implements, and what it may ask of the host.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::Instant;

use hetr_graph::program::{BadIndex, Call, Capabilities, Claim, Program, Step, Storage};
use hetr_graph::{DType, Device, DeviceKind};

use crate::{Client, Error};

/// The dtypes that kernels do arithmetic in.
pub const NUMBERS: &[DType] = &[DType::I32, DType::I64, DType::U64, DType::F32, DType::F64];
pub const INDICES: &[DType] = &[DType::I32, DType::I64];

type Open = fn(&Device, Settings, Option<&mut dyn Peers>) -> Result<Box<dyn Client>, Error>;

/// A back end, before any of its devices is open.
pub struct Driver {
    pub kind: DeviceKind,
    pub capabilities: fn() -> Capabilities,
    /// Each device, or why none can be used.
    pub probe: fn() -> Result<Vec<Found>, Error>,
    /// The name of each library that it loads, with its version or why it is not used.
    pub libraries: fn() -> Vec<Library>,
    pub open: Open,
}

/// A device of the host.
#[derive(Clone, Debug)]
pub struct Found {
    /// A line about it.
    pub description: String,
    /// Whether it is used where a user asks for all devices. Any other has to be named.
    pub is_offered: bool,
}

impl Found {
    pub(crate) fn offered(description: String) -> Self {
        Self { description, is_offered: true }
    }
}

/// How a device is to work.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// The threads of a CPU device, with the calling one.
    pub threads: usize,
    /// Which of its host's devices to open, if not the one that the name says.
    pub ordinal: Option<u32>,
    /// Whether a GPU may round the operands of f32 products to TensorFloat-32.
    pub tf32: bool,
    /// Whether all devices of the job are in this process. They must agree on it.
    pub shares_process: bool,
    /// Tells the user of something that costs speed.
    pub warn: Option<fn(&str)>,
}

/// A library's name, and its version or why it is not used.
pub type Library = (&'static str, Result<String, Error>);

/// The accelerators of one kind in a job, which all open at the same time.
pub trait Peers {
    /// All of them, in order.
    fn devices(&self) -> Vec<Device>;

    /// That of the one that opens.
    fn position(&self) -> usize;

    /// Whether the one at this position is on the same host.
    fn shares_host(&self, peer: usize) -> bool;

    /// What each passes as `own`. All pass as many bytes.
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>, Error>;
}

/// Memory of the host that a device may use as a variable's own.
#[derive(Clone, Copy, Debug)]
pub struct Loan(*mut [u8]);

#[allow(unsafe_code)]
impl Loan {
    /// # Safety
    ///
    /// `bytes` are aligned for the variable's dtype. They stay allocated until the loan has ended or
    /// the device is closed, and nothing else writes them while the device works.
    pub unsafe fn new(bytes: *mut [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn bytes(self) -> *mut [u8] {
        self.0
    }
}

// SAFETY: the promise of `new` holds on any thread.
#[allow(unsafe_code)]
unsafe impl Send for Loan {}

/// One device's memory and kernels. No work is under way between calls of these methods.
pub trait Backend: Send + 'static {
    /// Memory of the device, which only the back end looks into.
    type Buffer: Send + Sync;
    /// A program that is ready to run.
    type Executable: Send;

    /// The bytes that plans may use, if it has memory of its own.
    fn memory(&self) -> Option<usize> {
        None
    }

    /// A buffer of zeros.
    fn allocate(&mut self, bytes: usize) -> Result<Self::Buffer, Error>;

    /// Calls `work` once with the bytes of `buffer`, or with a copy on the host.
    fn map(
        &mut self,
        buffer: &Self::Buffer,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error>;

    /// Has `buffer` be the `loan` from now on, or without one its own memory again, with any contents.
    /// Returns whether it has taken a loan.
    fn lend(&mut self, _buffer: &Self::Buffer, _loan: Option<Loan>) -> Result<bool, Error> {
        Ok(false)
    }

    /// Prepares each kernel of a program that has passed [`crate::check`], and grows the arena to
    /// fit it. Also returns the steps that are left to the host.
    fn load(
        &mut self,
        program: &Program,
        buffers: Buffers<Self::Buffer>,
    ) -> Result<(Self::Executable, Vec<HostStep>), Error>;

    /// Runs a program, without allocating once it is warm, and returns the first index that it
    /// refused. It gives up as soon as the host does.
    fn run(
        &mut self,
        program: &Self::Executable,
        host: &mut dyn Host,
    ) -> Result<Option<BadIndex>, Error>;
}

/// What is done with the bytes of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// They are only read.
    Read,
    /// All are written, and none is read first.
    Replace,
}

/// The constants and the variables of one program.
pub struct Buffers<B> {
    pub constants: Vec<B>,
    pub variables: Vec<Arc<B>>,
}

impl<B> Buffers<B> {
    /// `None` for the arena and for cursors, which are the back end's own.
    pub fn get(&self, storage: Storage) -> Option<&B> {
        match storage {
            Storage::Arena | Storage::Cursor(_) => None,
            Storage::Constant(index) => Some(&self.constants[index]),
            Storage::Variable(index) => Some(&self.variables[index]),
        }
    }
}

/// A communication step that a back end leaves to the host. For a collective that it runs itself,
/// it leaves none, or only the messages that it needs.
#[derive(Debug)]
pub struct HostStep {
    /// Its ranges are bytes of the memory that [`Host::communicate`] is given.
    pub step: Step,
    /// The position of the program's step that it serves.
    pub origin: usize,
}

/// The caller's part in one run.
#[allow(unsafe_code)]
pub trait Host {
    /// The bytes of an input.
    fn input(&self, index: usize) -> &[u8];

    /// Takes the next result.
    fn result(&mut self, bytes: &[u8]);

    /// Carries out a [`HostStep`], or only starts it if some of them are waits. At a commit,
    /// `has_bad_index` must cover all kernels so far.
    ///
    /// # Safety
    ///
    /// `memory` is allocated, and nothing else uses the bytes that the step does until it has
    /// finished. With waits, `memory` is the same at each step.
    unsafe fn communicate(
        &mut self,
        step: usize,
        memory: *mut [u8],
        has_bad_index: bool,
    ) -> ControlFlow<()>;

    /// Whether the job has failed, so that a transfer of the back end's own may never finish.
    fn is_aborted(&mut self) -> bool;

    /// Whether the call's results are no longer wanted, so that a kernel may be left out.
    fn is_interrupted(&mut self) -> bool {
        false
    }

    /// Where to note when each kernel ran, if that is wanted.
    fn kernel_times(&mut self) -> Option<&mut Vec<Range<Instant>>>;
}

/// The claims of a back end's table of kernels.
pub fn claims<K>(kernels: &[(Claim, K)]) -> Vec<Claim> {
    kernels.iter().map(|(claim, _)| *claim).collect()
}

/// The kernel in that table for a call that has been checked.
pub fn kernel_for<K: Copy>(kernels: &[(Claim, K)], call: &Call) -> K {
    kernels.iter().find(|(claim, _)| call.fits(claim)).expect("the check found a claim").1
}
