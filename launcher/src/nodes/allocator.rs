//! Making the memory that a job frees go back to the system.
#![allow(unsafe_code)]

/// glibc would keep blocks of up to 32 MiB in the heap of each thread that has used them, so a node
/// would grow past its limit from job to job.
pub fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only sets numbers, under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

/// Gives back what earlier jobs have freed, and leaves the allocator's settings alone.
pub fn trim_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it only touches free memory, under the allocator's locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
