//! Streams, events and graphs. All work here is queued, and has happened only after a wait.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::time::Duration;

use cudarc::driver::sys::CUevent_flags::{CU_EVENT_DEFAULT, CU_EVENT_DISABLE_TIMING};
use cudarc::driver::sys::CUstream_flags::CU_STREAM_NON_BLOCKING;
use cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
use cudarc::driver::sys::{CUevent, CUgraphExec, CUresult, CUstream};

use super::driver::{Context, Function, Memory, Owned, call, checked, exclusive};
use super::library::driver::*;
use crate::Error;

/// A queue of work, with a mark in it that others can wait for.
pub struct Stream {
    queue: Owned<CUstream>,
    pub mark: Event,
    context: Context,
}

/// Work that was captured, and can be queued again in one call.
pub struct Graph(Owned<CUgraphExec>);

/// A place in a stream.
pub struct Event(Owned<CUevent>);

impl Event {
    pub fn new(context: Context, is_timed: bool) -> Result<Self, Error> {
        let (mut raw, flags) =
            (null_mut(), if is_timed { CU_EVENT_DEFAULT } else { CU_EVENT_DISABLE_TIMING });
        // SAFETY: the pointer is to a local handle, which is destroyed once.
        unsafe {
            call!(cuEventCreate(&mut raw, flags as u32))?;
            Ok(Self(context.own(raw, |raw| _ = cuEventDestroy_v2(raw))))
        }
    }

    pub fn wait(&self) -> Result<(), Error> {
        // SAFETY: the handle is alive.
        unsafe { call!(cuEventSynchronize(self.0.raw)) }
    }

    pub fn is_reached(&self) -> Result<bool, Error> {
        // SAFETY: the handle is alive.
        is_done("cuEventQuery", unsafe { cuEventQuery(self.0.raw) })
    }

    /// Both are timed, and have been reached.
    pub fn since(&self, earlier: &Self) -> Result<Duration, Error> {
        // cudarc declares only a later version, which drivers before CUDA 12.8 lack.
        const NAME: &str = "cuEventElapsedTime";
        type Elapsed = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;
        let mut milliseconds = 0.0;
        // SAFETY: that is its signature, the handles are alive, and the pointer is to a local.
        unsafe {
            let elapsed = load()?.get::<Elapsed>(NAME);
            let elapsed = elapsed.map_err(|error| Error::Unavailable(error.to_string()))?;
            checked(NAME, elapsed(&mut milliseconds, earlier.0.raw, self.0.raw))?;
        }
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }
}

impl Stream {
    /// The blocks of an urgent stream start before those of others that wait.
    pub fn new(context: Context, is_urgent: bool) -> Result<Self, Error> {
        let (mut raw, flags) = (null_mut(), CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: the pointer is to a local handle, which is destroyed once.
        let queue = unsafe {
            call!(cuStreamCreateWithPriority(&mut raw, flags, -i32::from(is_urgent)))?;
            context.own(raw, |raw| _ = cuStreamDestroy_v2(raw))
        };
        Ok(Self { queue, mark: Event::new(context, false)?, context })
    }

    pub fn raw(&self) -> CUstream {
        self.queue.raw
    }

    /// Moves `event` to the end of what has been queued.
    pub fn record(&self, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuEventRecord(event.0.raw, self.raw())) }
    }

    pub fn mark(&self) -> Result<(), Error> {
        self.record(&self.mark)
    }

    /// Later work waits until the place where `event` now is has been reached.
    pub fn follow(&self, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.0.raw, 0)) }
    }

    pub fn wait(&self) -> Result<(), Error> {
        // SAFETY: the handle is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    pub fn is_idle(&self) -> Result<bool, Error> {
        // SAFETY: the handle is alive.
        is_done("cuStreamQuery", unsafe { cuStreamQuery(self.raw()) })
    }

    pub fn clear(&self, memory: &Memory) -> Result<(), Error> {
        // SAFETY: the range is one allocation, which has at least one byte.
        unsafe { call!(cuMemsetD8Async(memory.address(), 0, memory.len.max(1), self.raw())) }
    }

    /// # Safety
    ///
    /// `len` bytes at `from` stay allocated and unchanged until the copy has happened.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.cast(), len, self.raw())) }
    }

    /// # Safety
    ///
    /// `len` bytes at `to` stay allocated and unused until the copy has happened.
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: usize) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.cast(), from, len, self.raw())) }
    }

    /// Copies to the start of `memory`, and waits.
    pub fn write(&self, memory: &Memory, bytes: &[u8]) -> Result<(), Error> {
        assert!(bytes.len() <= memory.len);
        if !bytes.is_empty() {
            // SAFETY: the borrow lasts until after the wait.
            unsafe { self.upload(memory.address(), bytes.as_ptr(), bytes.len()) }?;
        }
        self.wait()
    }

    /// All of `memory`, once earlier work is done.
    pub fn read(&self, memory: &Memory) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; memory.len];
        if !bytes.is_empty() {
            // SAFETY: the vector is left alone until after the wait.
            unsafe { self.download(bytes.as_mut_ptr(), memory.address(), bytes.len()) }?;
        }
        self.wait().map(|()| bytes)
    }

    /// The bool at `address`, once earlier work is done.
    pub fn read_bool(&self, address: u64) -> Result<bool, Error> {
        let mut byte = 0;
        // SAFETY: the local is left alone until after the wait.
        unsafe { self.download(&raw mut byte, address, 1) }?;
        self.wait().map(|()| byte != 0)
    }

    /// Copies from the memory of another GPU.
    pub fn pull(&self, to: u64, peer: Context, from: u64, len: usize) -> Result<(), Error> {
        // SAFETY: no host memory is involved, and the driver checks both ranges.
        unsafe { call!(cuMemcpyPeerAsync(to, self.context.raw, from, peer.raw, len, self.raw())) }
    }

    /// # Safety
    ///
    /// The function's module is loaded, and it takes exactly these arguments, of 8 bytes each.
    pub unsafe fn launch(
        &self,
        Function(function): Function,
        [blocks, threads]: [usize; 2],
        arguments: &[u64],
    ) -> Result<(), Error> {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|argument| from_ref(argument).cast_mut().cast()).collect();
        // The driver refuses the largest number too.
        let [x, size] = [blocks, threads].map(|count| u32::try_from(count).unwrap_or(u32::MAX));
        let (stream, list) = (self.raw(), pointers.as_mut_ptr());
        // SAFETY: the caller's promise. The driver copies the arguments before it returns.
        unsafe { call!(cuLaunchKernel(function, x, 1, 1, size, 1, 1, 0, stream, list, null_mut())) }
    }

    /// What `queue` puts on this stream, as a graph. Nothing runs, even if this fails.
    pub fn capture(&self, queue: impl FnOnce() -> Result<(), Error>) -> Result<Graph, Error> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the pointers are to local handles, and each is destroyed once.
        unsafe {
            let undisturbed = exclusive();
            call!(cuStreamBeginCapture_v2(self.raw(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let queued = queue();
            let ended = call!(cuStreamEndCapture(self.raw(), &mut graph));
            drop(undisturbed);
            let _graph = (!graph.is_null())
                .then(|| self.context.own(graph, |graph| _ = cuGraphDestroy(graph)));
            queued.and(ended)?;
            call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0))?;
            Ok(Graph(self.context.own(executable, |graph| _ = cuGraphExecDestroy(graph))))
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<(), Error> {
        // SAFETY: both handles are alive.
        unsafe { call!(cuGraphLaunch(graph.0.raw, self.raw())) }
    }
}

fn is_done(query: &'static str, result: CUresult) -> Result<bool, Error> {
    match result {
        CUresult::CUDA_ERROR_NOT_READY => Ok(false),
        _ => checked(query, result).map(|()| true),
    }
}
