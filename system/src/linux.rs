//! On Linux.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use rustix::fs::{FallocateFlags, MemfdFlags, Mode, OFlags};
use rustix::process::{self, Resource, Signal};
use rustix::thread::{CpuSet, futex, sched_getaffinity};

fn advise(bytes: *const [u8], page: usize, advice: libc::c_int) {
    let start = bytes.cast::<u8>().map_addr(|address| address.next_multiple_of(page));
    let len = bytes.len().saturating_sub(start.addr() - bytes.addr()) / page * page;
    if len > 0 {
        // SAFETY: neither advice changes any contents. It may be refused.
        unsafe { libc::madvise(start.cast_mut().cast(), len, advice) };
    }
}

/// Asks for huge pages for those that lie within `bytes`.
pub fn use_huge_pages(bytes: *const [u8]) {
    advise(bytes, 2 << 20, libc::MADV_HUGEPAGE);
}

/// Maps a file's `bytes` in one call, which is far quicker than a fault for every few pages.
pub fn populate(bytes: *const [u8]) {
    advise(bytes, 64 << 10, libc::MADV_POPULATE_READ);
}

/// glibc would keep blocks of up to 32 MiB in the heap of each thread that has used them, so a node
/// would grow past its limit from job to job.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets numbers, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Gives back what earlier jobs have freed, and leaves the allocator's settings alone.
pub fn trim_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only touches free memory, under the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Whether this process may use AMX. Its registers are saved only for those that ask.
pub fn permit_amx() -> bool {
    #[cfg(target_arch = "x86_64")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the call touches no memory.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Since Linux 6.12, such a thread runs as soon as it wakes, and not when another's slice of some
/// milliseconds has ended. Its share of the core stays the same, so this takes no privilege.
pub fn ask_for_short_slices() {
    // SAFETY: the struct is plain numbers, and both calls keep within its size.
    unsafe {
        let (mut own, size): (libc::sched_attr, _) =
            (std::mem::zeroed(), size_of::<libc::sched_attr>());
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size, 0) == 0
            && own.sched_policy == libc::SCHED_OTHER as u32
        {
            own.sched_runtime = 200_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const own, 0);
        }
    }
}

/// The cores that this process may use, and those of its parent.
pub fn affinities() -> [Vec<u16>; 2] {
    [None, process::getppid()].map(|process| {
        let set = sched_getaffinity(process).unwrap_or_default();
        (0..CpuSet::MAX_CPU as u16).filter(|&core| set.is_set(core.into())).collect()
    })
}

/// Makes the program die with this process, and its orphans this process's children.
pub fn adopt(command: &mut Command) {
    let _ = process::set_child_subreaper(Some(process::getpid()));
    // SAFETY: between fork and exec it makes one system call, and neither allocates nor locks.
    unsafe {
        command.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?))
    };
}

/// Ends the connection if what was sent stays unacknowledged for so long.
pub fn limit_unacknowledged(socket: &TcpStream, time: Duration) -> io::Result<()> {
    let milliseconds = time.as_millis().try_into().unwrap_or(0);
    Ok(rustix::net::sockopt::set_tcp_user_timeout(socket, milliseconds)?)
}

/// A file in `folder` that has no name there, and the path by which this process can open it.
pub fn unnamed_file(folder: &Path) -> Option<(File, PathBuf)> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(0o666)).ok()?);
    let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    File::options().write(true).open(&path).ok().map(|_| (file, path))
}

/// A file of zeros in memory, and the path by which other processes can open it. That is a link to
/// `/memfd:NAME (deleted)`.
pub fn memory_file(name: &str, len: usize) -> io::Result<(File, String)> {
    // Growing a file beyond this limit raises a signal that ends the process.
    if process::getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < len as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    let file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?);
    // A page that could not be had later would be a bus error.
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64)?;
    let path = format!("/proc/{}/fd/{}", fs::read_link("/proc/self")?.display(), file.as_raw_fd());
    Ok((file, path))
}

/// Sleeps while a `word` of such a file is 1, until [`wake`] or for at most `time`.
pub fn sleep(word: &AtomicU32, time: Duration) {
    let _ = futex::wait(word, futex::Flags::empty(), 1, time.try_into().ok().as_ref());
}

/// Wakes one that [sleeps](sleep) on `word`.
pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, futex::Flags::empty(), 1);
}
