//! Memory for a body that is about to arrive.
#![allow(unsafe_code)]

/// Zeros that take no memory until they are written. A large buffer asks for huge pages, since
/// faulting small ones in takes longer than receiving them.
pub fn zeroed(len: usize) -> Option<Vec<u8>> {
    let bytes = bytemuck::allocation::try_zeroed_vec::<u8>(len).ok()?;
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let start = bytes.as_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE));
        let pages = len.saturating_sub(start.addr() - bytes.as_ptr().addr()) / HUGE_PAGE;
        if pages > 0 {
            // SAFETY: the range is ours and the advice changes no contents. It may be refused.
            unsafe {
                libc::madvise(start.cast_mut().cast(), pages * HUGE_PAGE, libc::MADV_HUGEPAGE)
            };
        }
    }
    Some(bytes)
}
