//! Loads and stores of fewer narrow elements than a vector has lanes.

use super::{MAX_LANES, Single};

/// Reads `lanes` elements, which must exist, by a function that reads whole vectors.
#[inline(always)]
pub unsafe fn load<S: Single, T: Copy + Default>(
    from: *mut T,
    lanes: usize,
    whole: unsafe fn(*const T) -> S,
) -> S {
    let mut padded = [T::default(); MAX_LANES];
    // SAFETY: the array holds any vector.
    unsafe {
        if lanes == S::LANES {
            return whole(from);
        }
        copy_few(padded.as_mut_ptr(), from, lanes);
        whole(padded.as_ptr())
    }
}

/// The reverse of [`load`]. It returns `x`.
#[inline(always)]
pub unsafe fn store<S: Single, T: Copy + Default>(
    x: S,
    to: *mut T,
    lanes: usize,
    whole: unsafe fn(S, *mut T),
) -> S {
    let mut padded = [T::default(); MAX_LANES];
    // SAFETY: the array holds any vector.
    unsafe {
        if lanes == S::LANES {
            whole(x, to);
        } else {
            whole(x, padded.as_mut_ptr());
            copy_few(to, padded.as_ptr(), lanes);
        }
    }
    x
}

/// Copies fewer than 16 elements, which must exist. A call of `memcpy` would spill all registers.
#[inline(always)]
unsafe fn copy_few<T>(to: *mut T, from: *const T, count: usize) {
    let mut at = 0;
    for len in [8, 4, 2, 1] {
        if count & len != 0 {
            // SAFETY: the lengths add up to the count.
            unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), len) };
            at += len;
        }
    }
}
