//! Vectors, so that one kernel source serves every instruction set.
//!
//! The vector types are private. Other modules meet them only as type parameters handed out by an
//! [`InstructionSet`], which exists only if the host has it. That is why their arithmetic is safe.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod bytes;
#[cfg(test)]
mod emulated;
mod instruction_set;
pub mod math;
mod matrix_unit;
#[cfg(target_arch = "aarch64")]
mod neon;
pub mod partial;
mod portable;
mod words;

pub use self::bytes::{Bitwise, ByteDot, OverBytes};
pub use self::instruction_set::{Arithmetic, InstructionSet};
pub use self::matrix_unit::{BlockUnit, MatrixUnit, UNIT_SIDE, UNIT_STEP};
pub use self::words::{OverWords, Word};
use super::element::Number;
use super::fused::low_precision;

/// The most lanes of any vector.
pub const MAX_LANES: usize = 16;

/// The bytes that one [`prefetch`] can be relied on to cover.
pub const CACHE_LINE: usize = 64;

/// A table of function pointers. Only the loops behind them are compiled for each instruction set;
/// the planning and scheduling around them are compiled once.
pub trait Specialised {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self;
}

/// Marks a closure that uses vectors: only when inlined does it get the instructions of
/// [`Vector::enable`].
macro_rules! inlined {
    ($closure:expr) => {
        std::convert::identity(
            #[inline(always)]
            $closure,
        )
    };
}
pub(super) use inlined;

/// A register of floats.
pub trait Vector: Copy + 'static {
    type Element: Number;
    const LANES: usize;
    /// The number of vector registers.
    const REGISTERS: usize;

    /// Calls `body`, compiled for this instruction set as far as it is inlined. A `FnOnce` would be
    /// called through a shim, which is not inlined if it is large.
    fn enable<R>(body: impl FnMut() -> R) -> R;

    fn splat(value: Self::Element) -> Self;

    /// Reads the first `lanes` lanes, from 1 to all, and makes the rest zero.
    ///
    /// # Safety
    ///
    /// That many elements are readable.
    unsafe fn load(from: *const Self::Element, lanes: usize) -> Self;

    /// Writes the first `lanes` lanes, from 1 to all.
    ///
    /// # Safety
    ///
    /// That many elements are writable.
    unsafe fn store(self, to: *mut Self::Element, lanes: usize);

    fn add(self, other: Self) -> Self;

    /// `self * factor + term`, rounded once where the hardware can.
    fn mul_add(self, factor: Self, term: Self) -> Self;

    /// The two halves of `self[0], other[0], self[1], other[1], ..`.
    fn interleave(self, other: Self) -> (Self, Self);

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(Self::Element::default())
    }

    /// Combines all lanes, as a balanced tree.
    #[inline(always)]
    fn fold(mut self, combine: impl Fn(Self, Self) -> Self) -> Self::Element {
        for _ in 0..Self::LANES.ilog2() {
            let (low, high) = self.interleave(self);
            self = combine(low, high);
        }
        self.lanes()[0]
    }

    /// Combines the lanes of each of the first `LANES` vectors, into one lane of the result each.
    #[inline(always)]
    fn fold_each(mut all: [Self; MAX_LANES], combine: impl Fn(Self, Self) -> Self) -> Self {
        for level in (0..Self::LANES.ilog2()).rev() {
            for at in 0..1 << level {
                let (low, high) = all[at].interleave(all[at + (1 << level)]);
                all[at] = combine(low, high);
            }
        }
        all[0]
    }

    /// Its lanes, and then zeros.
    #[inline(always)]
    fn lanes(self) -> [Self::Element; MAX_LANES] {
        let mut lanes = [Self::Element::default(); MAX_LANES];
        // SAFETY: the array holds any vector.
        unsafe { self.store(lanes.as_mut_ptr(), Self::LANES) };
        lanes
    }

    /// Applies `function` to one lane after another.
    #[inline(always)]
    fn map(self, function: impl Fn(Self::Element) -> Self::Element) -> Self {
        // SAFETY: the array holds any vector.
        unsafe { Self::load(self.lanes().map(function).as_ptr(), Self::LANES) }
    }

    /// Covers `0..count` with calls of `visit(start, lanes)`. Only the last may be partial.
    #[inline(always)]
    fn sweep(count: usize, mut visit: impl FnMut(usize, usize)) {
        for vector in 0..count / Self::LANES {
            visit(vector * Self::LANES, Self::LANES);
        }
        let rest = count % Self::LANES;
        if rest > 0 {
            visit(count - rest, rest);
        }
    }
}

/// A register of f32, which has all that [`math`] needs.
pub trait Single: Vector<Element = f32> {
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn div(self, other: Self) -> Self;
    fn sqrt(self) -> Self;
    fn neg(self) -> Self;
    fn abs(self) -> Self;

    /// `yes` in the lanes where `self < other`, and `no` elsewhere.
    fn if_less(self, other: Self, yes: Self, no: Self) -> Self;

    /// `yes` in the lanes where `self == other`, and `no` elsewhere.
    fn if_equal(self, other: Self, yes: Self, no: Self) -> Self;

    /// The nearest within the bounds. A NaN stays.
    #[inline(always)]
    fn clamp(self, low: f32, high: f32) -> Self {
        let (low, high) = (Self::splat(low), Self::splat(high));
        self.if_less(low, low, high.if_less(self, high, self))
    }

    /// `self * 2^exponent`, for a whole `exponent` within ±250.
    fn scale(self, exponent: Self) -> Self;

    /// The same for an `exponent` from -127 to 127. A result that is not normal may be zero.
    #[inline(always)]
    fn scale_down(self, exponent: Self) -> Self {
        // As an integer, this is the biased exponent in its place.
        self.mul(
            exponent
                .mul_add(Self::splat((1 << 23) as f32), Self::splat((127 << 23) as f32))
                .float_to_int(),
        )
    }

    /// The mantissa in `[1, 2)` and the exponent of a positive normal number.
    fn split(self) -> (Self, Self);

    /// Reads a whole vector of bf16, which the caller vouches for.
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the contract is the same.
        unsafe { load_converted(from, low_precision::from_bf16) }
    }

    /// The same for f16.
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the contract is the same.
        unsafe { load_converted(from, low_precision::from_f16) }
    }

    /// The same for i8.
    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        // SAFETY: the contract is the same.
        unsafe { load_converted(from, f32::from) }
    }

    /// The same for u8.
    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self {
        // SAFETY: the contract is the same.
        unsafe { load_converted(from, f32::from) }
    }

    /// Rounds to bf16 and writes a whole vector, which the caller vouches for.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        // SAFETY: the contract is the same.
        unsafe { store_converted(self, to, low_precision::to_bf16) }
    }

    /// The same for the low byte of each lane's bits.
    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        // SAFETY: the contract is the same.
        unsafe { store_converted(self, to, |x| x.to_bits() as u8) }
    }

    /// The nearest bf16s.
    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        self.map(|x| low_precision::from_bf16(low_precision::to_bf16(x)))
    }

    /// The nearest whole numbers. A tie goes to the even one.
    #[inline(always)]
    fn round(self) -> Self {
        self.map(f32::round_ties_even)
    }

    /// The values of lanes that hold the bits of an i32.
    #[inline(always)]
    fn int_to_float(self) -> Self {
        self.map(|x| x.to_bits() as i32 as f32)
    }

    /// The reverse, towards zero, for numbers that an i32 holds.
    #[inline(always)]
    fn float_to_int(self) -> Self {
        self.map(|x| f32::from_bits(x as i32 as u32))
    }

    /// The wrapping sum of lanes that hold the bits of an i32.
    fn add_int(self, other: Self) -> Self;

    /// Their difference.
    fn sub_int(self, other: Self) -> Self;

    /// `yes` in the lanes where `self` is NaN, and `no` elsewhere.
    #[inline(always)]
    fn if_nan(self, yes: Self, no: Self) -> Self {
        self.if_equal(self, no, yes)
    }

    /// `self` in the lanes where it is NaN, and `other` elsewhere.
    #[inline(always)]
    fn nan_or(self, other: Self) -> Self {
        self.if_nan(self, other)
    }

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        self.nan_or(other.if_less(self, self, other))
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        self.nan_or(self.if_less(other, self, other))
    }

    /// `self` in the first `lanes` lanes, and `rest` in the others.
    #[inline(always)]
    fn first(self, lanes: usize, rest: Self) -> Self {
        const NUMBERS: [f32; MAX_LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        if lanes == Self::LANES {
            return self;
        }
        // SAFETY: the array holds any vector.
        let numbers = unsafe { Self::load(NUMBERS.as_ptr(), Self::LANES) };
        numbers.if_less(Self::splat(lanes as f32), self, rest)
    }
}

/// Reads as many elements as a vector has lanes, which the caller vouches for.
#[inline(always)]
unsafe fn load_converted<S: Single, T: Copy>(from: *const T, convert: impl Fn(T) -> f32) -> S {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the caller vouches for the elements, and the array holds any vector.
    unsafe {
        for (at, lane) in lanes[..S::LANES].iter_mut().enumerate() {
            *lane = convert(*from.add(at));
        }
        S::load(lanes.as_ptr(), S::LANES)
    }
}

/// Writes as many elements as a vector has lanes, which the caller vouches for.
#[inline(always)]
unsafe fn store_converted<S: Single, T>(vector: S, to: *mut T, convert: impl Fn(f32) -> T) {
    let mut lanes = [0.0; MAX_LANES];
    // SAFETY: the caller vouches for the elements, and the array holds any vector.
    unsafe {
        vector.store(lanes.as_mut_ptr(), S::LANES);
        for (at, &lane) in lanes[..S::LANES].iter().enumerate() {
            to.add(at).write(convert(lane));
        }
    }
}

/// Asks for the cache line of `address`, which need not be valid, to be brought near the core.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has the instruction, and it never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: the instruction has no visible effect, and never faults.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// `value`, of which the compiler knows nothing afterwards. Nor does it move a load past this.
#[inline(always)]
pub fn opaque(mut value: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) value, options(nostack, preserves_flags));
    }
    value
}

/// Defines methods whose bodies are intrinsics that touch no memory.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: the type is handed out only if the host has its instructions.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
