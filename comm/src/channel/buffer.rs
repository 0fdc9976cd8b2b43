//! Memory for a body that is about to arrive.

/// Zeros that take no memory until they are written. A large buffer asks for huge pages, since
/// faulting small ones in takes longer than receiving them.
pub fn zeroed(len: usize) -> Option<Vec<u8>> {
    let bytes = bytemuck::allocation::try_zeroed_vec::<u8>(len).ok()?;
    hetr_system::use_huge_pages(&raw const bytes[..]);
    Some(bytes)
}
