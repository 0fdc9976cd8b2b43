//! Memory that processes of one host share. It has no name in any file system, so nothing is left
//! of it however they end, and the size of `/dev/shm` sets no limit.

use std::fs::{self, File};
use std::io;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

use crate::channel::Secret;

/// Where other processes of the same user find a segment, while its file is open.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    path: String,
    /// Random, because in another container the path leads to something else. A peer that names
    /// any file but such a segment is refused.
    name: String,
}

impl Address {
    pub fn map(&self, len: usize) -> io::Result<MmapRaw> {
        if fs::read_link(&self.path)?.as_os_str()
            != &*format!("/memfd:hetr-{} (deleted)", self.name)
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(&self.path)?)?;
        if map.len() == len { Ok(map) } else { Err(io::ErrorKind::InvalidData.into()) }
    }
}

/// A new segment of zeros.
#[cfg(target_os = "linux")]
pub fn create(len: usize) -> io::Result<(File, Address)> {
    use std::os::fd::AsRawFd;

    use rustix::process::{Resource, getrlimit};

    // Growing a file beyond this limit raises a signal that ends the process.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let name = Secret::random().expose().to_owned();
    let file = File::from(rustix::fs::memfd_create(
        format!("hetr-{name}"),
        rustix::fs::MemfdFlags::CLOEXEC,
    )?);
    // A page that could not be had later would be a bus error.
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, len as u64)?;
    let process = fs::read_link("/proc/self")?;
    let path = format!("/proc/{}/fd/{}", process.display(), file.as_raw_fd());
    Ok((file, Address { path, name }))
}

#[cfg(not(target_os = "linux"))]
pub fn create(_len: usize) -> io::Result<(File, Address)> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Sleeps while `word` is 1, until [`wake`] or for at most `time`.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn sleep(word: &AtomicU32, time: Duration) {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::futex;
        let _ = futex::wait(word, futex::Flags::empty(), 1, time.try_into().ok().as_ref());
    }
}

#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub fn wake(word: &AtomicU32) {
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::futex::wake(word, rustix::thread::futex::Flags::empty(), 1);
}
