//! Messages between GPUs by NCCL. No call blocks, so a wait can always be given up.
//!
//! cudarc does not look for `libnccl.so.2`, the only name in NVIDIA's wheel, so the functions are
//! declared here. The emulator of the tests defines them against `nccl.h`.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::CUstream;

use super::check_age;
use super::find::find;
use crate::Error;
use crate::cuda::stream::Stream;

type Raw = *mut c_void;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
const BYTES: c_int = 1;
const OLDEST: [usize; 2] = [2, 18];

/// By it the members of a communicator find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` as the oldest release has it, which later ones know by its size and version.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
    cluster_size_and_blocks: [c_int; 3],
    network: *const c_char,
    split_share: c_int,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        fn open() -> Result<Functions, String> {
            let names = ["libnccl.so.2", "libnccl.so"].map(String::from);
            let advice = "Install the wheel nvidia-nccl-cu13 or nvidia-nccl-cu12";
            let library = find("NCCL", &names, &[$(stringify!($name)),*], advice)?;
            let library = Box::leak(Box::new(library));
            // SAFETY: the signatures are those of `nccl.h`, and the library is never closed.
            Ok(unsafe {
                Functions { $($name: *library.get(stringify!($name)).expect("it was found"),)* }
            })
        }
    };
}

functions! {
    ncclCommAbort(Raw) -> c_int;
    ncclCommGetAsyncError(Raw, *mut c_int) -> c_int;
    ncclCommInitRankConfig(*mut Raw, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGroupEnd() -> c_int;
    ncclGroupStart() -> c_int;
    ncclRecv(u64, usize, c_int, c_int, Raw, CUstream) -> c_int;
    ncclSend(u64, usize, c_int, c_int, Raw, CUstream) -> c_int;
}

/// Communicators that are joined while this lives listen only on loopback, unless the user has
/// chosen an interface. NCCL would take an outer one, and only a variable can tell it otherwise.
pub struct Loopback(());

const INTERFACE: &str = "NCCL_SOCKET_IFNAME";
static LOOPBACK_USERS: Mutex<usize> = Mutex::new(0);

impl Loopback {
    pub fn new() -> Option<Self> {
        let mut users = LOOPBACK_USERS.lock().unwrap_or_else(PoisonError::into_inner);
        if *users == 0 {
            std::env::var_os(INTERFACE).is_none().then_some(())?;
            // SAFETY: Rust's readers take the lock that this takes. Those in C are NVIDIA's, which
            // the job's GPUs call only while they hold a `Loopback` or once it has been dropped.
            unsafe { std::env::set_var(INTERFACE, "=lo") };
        }
        *users += 1;
        Some(Self(()))
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        let mut users = LOOPBACK_USERS.lock().unwrap_or_else(PoisonError::into_inner);
        *users -= 1;
        if *users == 0 {
            // SAFETY: as in `new`, and removing a variable frees nothing.
            unsafe { std::env::remove_var(INTERFACE) };
        }
    }
}

/// The library, once it has been found to be new enough.
#[derive(Clone, Copy)]
pub struct Nccl {
    functions: &'static Functions,
    pub version: [usize; 2],
}

impl Nccl {
    pub fn load() -> Result<Self, Error> {
        static FOUND: OnceLock<Result<Functions, String>> = OnceLock::new();
        let found = FOUND.get_or_init(open).as_ref();
        let (functions, mut code) = (found.map_err(|why| Error::Unavailable(why.clone()))?, 0);
        // SAFETY: the pointer is to a local integer.
        unsafe { (functions.ncclGetVersion)(&mut code) };
        let major = if code < 10_000 { 1000 } else { 10_000 };
        let version = [code / major, code % major / 100].map(|part| part as usize);
        check_age("NCCL", version, OLDEST).map(|()| Self { functions, version })
    }

    /// Whether what gave this status has finished.
    fn checked(self, call: &'static str, status: c_int) -> Result<bool, Error> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: it gives a static C string for any number.
        let problem = unsafe { CStr::from_ptr((self.functions.ncclGetErrorString)(status)) };
        Err(Error::Cuda { call, problem: problem.to_string_lossy().into() })
    }

    pub fn unique_id(self) -> Result<UniqueId, Error> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: the pointer is to a local of the right size.
        self.checked("ncclGetUniqueId", unsafe { (self.functions.ncclGetUniqueId)(&mut id) })?;
        Ok(id)
    }

    /// Starts to join the others, as the GPU whose context is current.
    pub fn join(self, id: UniqueId, rank: usize, size: usize) -> Result<Communicator, Error> {
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: (OLDEST[0] * 10_000 + OLDEST[1] * 100) as u32,
            blocking: 0,
            cluster_size_and_blocks: [c_int::MIN; 3],
            network: null(),
            split_share: c_int::MIN,
        };
        let (mut raw, join) = (null_mut(), self.functions.ncclCommInitRankConfig);
        // SAFETY: the pointers are to locals, which are read or written before it returns.
        let status = unsafe { join(&mut raw, size as c_int, id, rank as c_int, &mut config) };
        let communicator = Communicator { raw, nccl: self };
        self.checked("ncclCommInitRankConfig", status).map(|_| communicator)
    }
}

/// Dropping it aborts what is under way, which ends any kernel that waits for a peer.
pub struct Communicator {
    raw: Raw,
    nccl: Nccl,
}

// SAFETY: a communicator may be used by one thread after another.
unsafe impl Send for Communicator {}

/// A peer's rank, an address and a length.
pub type Message = (usize, u64, usize);

impl Communicator {
    /// Whether the last call has finished, and so has queued its work. It fails once anything has.
    pub fn is_ready(&self) -> Result<bool, Error> {
        let mut state = SUCCESS;
        // SAFETY: the communicator is alive, and the pointer is to a local integer.
        let status = unsafe { (self.nccl.functions.ncclCommGetAsyncError)(self.raw, &mut state) };
        self.nccl.checked("ncclCommGetAsyncError", status)?;
        self.nccl.checked("NCCL", state)
    }

    /// Starts to queue sends and receives that are all in flight together.
    pub fn exchange(&self, messages: [&[Message]; 2], stream: &Stream) -> Result<(), Error> {
        let (Functions { ncclSend, ncclRecv, ncclGroupStart, ncclGroupEnd, .. }, nccl) =
            (self.nccl.functions, self.nccl);
        // SAFETY: no host memory is involved, and a group that was started is always ended.
        unsafe {
            nccl.checked("ncclGroupStart", ncclGroupStart())?;
            let calls = [("ncclSend", ncclSend), ("ncclRecv", ncclRecv)].into_iter().zip(messages);
            let queued = calls.into_iter().try_for_each(|((name, call), messages)| {
                messages.iter().try_for_each(|&(peer, address, len)| {
                    let status = call(address, len, BYTES, peer as c_int, self.raw, stream.raw());
                    nccl.checked(name, status).map(drop)
                })
            });
            queued.and(nccl.checked("ncclGroupEnd", ncclGroupEnd()).map(drop))
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: it is not used again, and NCCL ignores a null one.
        unsafe { (self.nccl.functions.ncclCommAbort)(self.raw) };
    }
}
