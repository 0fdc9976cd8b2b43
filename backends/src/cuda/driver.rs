//! The driver's devices, contexts and memory, as values that free themselves.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUcontext, CUdevice, CUfunction, CUmodule, CUresult};

use super::library::driver::*;
use crate::Error;

/// Calls the driver. The caller says why that is sound.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::cuda::driver::checked(stringify!($function), $function($($argument),*))
    };
}
pub(super) use call;

pub fn checked(call: &'static str, result: CUresult) -> Result<(), Error> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let [name, meaning] = [cuGetErrorName, cuGetErrorString].map(|describe| {
        let mut text: *const c_char = null();
        // SAFETY: the driver gives a static C string, or null for a code that it does not know.
        unsafe {
            describe(result, &mut text);
            if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    });
    Err(Error::Cuda { call, problem: format!("{meaning} ({name})") })
}

/// Held while a stream is captured, and during calls that may synchronise a whole context, which
/// would break a capture on any thread.
pub fn exclusive() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A driver that has been initialised.
#[derive(Clone, Copy)]
pub struct Driver {
    /// The newest major version of CUDA that it supports.
    pub major: i32,
    pub gpus: u32,
}

/// What tells a GPU from all others, whatever its number.
pub type Uuid = [u8; 16];

/// One GPU.
pub struct GpuInfo {
    /// What its maker calls it.
    pub name: String,
    /// All its memory, in bytes.
    pub memory: usize,
    /// Its compute capability, such as 90 for `sm_90`.
    pub architecture: u32,
    pub uuid: Uuid,
}

impl Driver {
    pub fn load() -> Result<Self, Error> {
        load()?;
        let (mut version, mut count) = (0, 0);
        // SAFETY: the pointers are to local integers.
        unsafe {
            call!(cuDriverGetVersion(&mut version))?;
            match cuInit(0) {
                CUresult::CUDA_ERROR_NO_DEVICE => {}
                result => checked("cuInit", result).and(call!(cuDeviceGetCount(&mut count)))?,
            }
        }
        Ok(Self { major: version / 1000, gpus: count as u32 })
    }

    fn device(self, id: u32) -> Result<CUdevice, Error> {
        if id >= self.gpus {
            let found = match self.gpus {
                0 => "none".into(),
                1 => "only gpu:0".into(),
                gpus => format!("gpu:0 to gpu:{}", gpus - 1),
            };
            let hidden = std::env::var("CUDA_VISIBLE_DEVICES")
                .map_or(String::new(), |list| format!(" with CUDA_VISIBLE_DEVICES={list:?}"));
            let problem = format!("there is no such GPU: the driver finds {found}{hidden}");
            return Err(Error::Unavailable(problem));
        }
        let mut device = 0;
        // SAFETY: the pointer is to a local integer.
        unsafe { call!(cuDeviceGet(&mut device, id as i32)) }.map(|()| device)
    }

    pub fn describe(self, id: u32) -> Result<GpuInfo, Error> {
        let device = self.device(id)?;
        let (mut name, mut memory, mut major, mut minor) = ([0u8; 256], 0, 0, 0);
        let mut uuid = Uuid::default();
        let attributes = [
            (&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
            (&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
        ];
        // SAFETY: the pointers are to locals, and the name's last byte is not offered.
        unsafe {
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(cuDeviceTotalMem_v2(&mut memory, device))?;
            call!(cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast(), device))?;
            for (value, attribute) in attributes {
                call!(cuDeviceGetAttribute(value, attribute, device))?;
            }
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        Ok(GpuInfo { name, memory, architecture: (10 * major + minor) as u32, uuid })
    }

    /// The GPU's primary context, which other libraries in the process share. It is never released:
    /// making one takes a large part of a second.
    pub fn context(self, id: u32) -> Result<Context, Error> {
        static RETAINED: Mutex<BTreeMap<u32, Context>> = Mutex::new(BTreeMap::new());
        let mut retained = RETAINED.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&context) = retained.get(&id) {
            return Ok(context);
        }
        let (device, mut raw) = (self.device(id)?, null_mut());
        // SAFETY: the pointer is to a local handle.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut raw, device)) }?;
        retained.insert(id, Context { raw, device });
        Ok(Context { raw, device })
    }
}

/// One GPU. Whatever belongs to it is used only while it has been [entered](Self::enter).
#[derive(Clone, Copy)]
pub struct Context {
    pub raw: CUcontext,
    device: CUdevice,
}

// SAFETY: a context may be current on any number of threads.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// While this lives its context is current. Afterwards the thread has the one that it had before.
pub struct Entered(());

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: `enter` pushed a context, and the pointer is to a temporary handle.
        unsafe { cuCtxPopCurrent_v2(&mut null_mut()) };
    }
}

impl Context {
    pub fn enter(self) -> Result<Entered, Error> {
        // SAFETY: the context is never released.
        unsafe { call!(cuCtxPushCurrent_v2(self.raw)) }.map(|()| Entered(()))
    }

    /// Lets copies from `peer` go directly. Where that is refused, the driver takes them through
    /// the host.
    pub fn reach(self, peer: Self) {
        let mut possible = 0;
        // SAFETY: the pointer is to a local integer, and the context is never released.
        unsafe {
            cuDeviceCanAccessPeer(&mut possible, self.device, peer.device);
            if possible != 0 {
                cuCtxEnablePeerAccess(peer.raw, 0);
            }
        }
    }

    /// Device memory, with any contents.
    pub fn allocate(self, len: usize) -> Result<Memory, Error> {
        let (mut address, mut free, mut total) = (0, 0, 0);
        // SAFETY: the pointers are to local integers. A size of zero would be refused.
        unsafe {
            call!(cuMemGetInfo_v2(&mut free, &mut total))?;
            let result = (len <= total).then(|| cuMemAlloc_v2(&mut address, len.max(1)));
            match result {
                None | Some(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                    return Err(Error::OutOfGpuMemory { wanted: len, free, total });
                }
                Some(result) => checked("cuMemAlloc", result)?,
            }
            Ok(Memory { block: self.own(address, |address| _ = cuMemFree_v2(address)), len })
        }
    }

    /// Zeroed host memory that the GPU's copy engines can reach.
    pub fn pinned(self, len: usize) -> Result<Pinned, Error> {
        let mut start = null_mut();
        // SAFETY: the pointer is to a local, and what is cleared has just been allocated.
        unsafe {
            match cuMemHostAlloc(&mut start, len.max(1), 0) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(Error::OutOfMemory(len)),
                result => checked("cuMemHostAlloc", result)?,
            }
            start.cast::<u8>().write_bytes(0, len);
            Ok(Pinned {
                block: self.own(start.cast(), |block| _ = cuMemFreeHost(block.cast())),
                len,
            })
        }
    }

    /// Loads what NVRTC made.
    pub fn module(self, image: &[u8]) -> Result<Module, Error> {
        let mut raw = null_mut();
        // SAFETY: NVRTC's images carry their own length or end in a zero.
        unsafe {
            call!(cuModuleLoadData(&mut raw, image.as_ptr().cast()))?;
            Ok(Module(self.own(raw, |raw| _ = cuModuleUnload(raw))))
        }
    }

    /// Takes charge of a handle of this context.
    pub fn own<T: Copy>(self, raw: T, release: fn(T)) -> Owned<T> {
        Owned { raw, context: self, release }
    }
}

/// A handle that is released when it is dropped. Work that uses it must have finished by then.
pub struct Owned<T: Copy> {
    pub raw: T,
    context: Context,
    release: fn(T),
}

// SAFETY: handles of the driver and of the libraries are tied to a context, not to a thread.
unsafe impl<T: Copy> Send for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            let _no_capture = exclusive();
            (self.release)(self.raw);
        }
    }
}

/// A library's description of something, which is on the host and needs no context.
pub struct Handle<T: Copy> {
    pub raw: T,
    release: fn(T),
}

// SAFETY: a descriptor is plain data, tied to no thread.
unsafe impl<T: Copy> Send for Handle<T> {}

impl<T: Copy> Handle<T> {
    pub fn new(raw: T, release: fn(T)) -> Self {
        Self { raw, release }
    }
}

impl<T: Copy> Drop for Handle<T> {
    fn drop(&mut self) {
        (self.release)(self.raw);
    }
}

pub struct Memory {
    block: Owned<u64>,
    pub len: usize,
}

impl Memory {
    pub fn address(&self) -> u64 {
        self.block.raw
    }
}

pub struct Pinned {
    block: Owned<*mut u8>,
    pub len: usize,
}

impl Pinned {
    pub fn start(&self) -> *mut u8 {
        self.block.raw
    }
}

pub struct Module(Owned<CUmodule>);

/// A kernel of a module, for as long as that lives.
#[derive(Clone, Copy)]
pub struct Function(pub CUfunction);

// SAFETY: as for `Owned`.
unsafe impl Send for Function {}

impl Module {
    pub fn function(&self, name: &str) -> Result<Function, Error> {
        let (mut raw, name) = (null_mut(), format!("{name}\0"));
        // SAFETY: the module is loaded, and the name ends in a zero.
        unsafe { call!(cuModuleGetFunction(&mut raw, self.0.raw, name.as_ptr().cast())) }?;
        Ok(Function(raw))
    }
}
