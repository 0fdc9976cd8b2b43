//! The element types as kernels see them. Arithmetic agrees with `Elementwise::eval`.
#![allow(unsafe_code)]

use std::ops::{Add, Mul, Sub};

use hetr_graph::Element;
use hetr_graph::half::{bf16, f16};

/// An element that can be read from whatever bytes memory holds.
pub trait Stored: Element + Default {
    /// # Safety
    ///
    /// `from` is aligned and readable.
    #[inline(always)]
    unsafe fn read(from: *const Self) -> Self {
        // SAFETY: the caller vouches for the pointer, and any bytes make a number.
        unsafe { from.read() }
    }

    /// The greater, or NaN if either is.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if self > other || self.is_nan() { self } else { other }
    }

    /// The lesser, or NaN if either is.
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if self < other || self.is_nan() { self } else { other }
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

impl Stored for i8 {}
impl Stored for i16 {}
impl Stored for u8 {}
impl Stored for u16 {}
impl Stored for u32 {}
impl Stored for f16 {}
impl Stored for bf16 {}

impl Stored for bool {
    #[inline(always)]
    unsafe fn read(from: *const Self) -> Self {
        // SAFETY: the caller vouches for the pointer. The byte need not be 0 or 1.
        unsafe { from.cast::<u8>().read() != 0 }
    }
}

/// An element with arithmetic, which wraps for integers. Its default is zero.
pub trait Number: Stored {
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

macro_rules! numbers {
    ($($ty:ty),* => $plus:ident, $minus:ident, $times:ident) => {$(
        impl Stored for $ty {}

        impl Number for $ty {
            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.$plus(other)
            }

            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.$minus(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.$times(other)
            }
        }
    )*};
}

numbers!(i32, i64, u64 => wrapping_add, wrapping_sub, wrapping_mul);
numbers!(f32, f64 => add, sub, mul);

/// Evaluates `$body` with `$T` naming the Rust type of `$dtype`, which is neither bool nor of low
/// precision.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            hetr_graph::DType::I32 => hetr_graph::with_element!(@as i32, $T, $body),
            hetr_graph::DType::I64 => hetr_graph::with_element!(@as i64, $T, $body),
            hetr_graph::DType::F32 => hetr_graph::with_element!(@as f32, $T, $body),
            hetr_graph::DType::F64 => hetr_graph::with_element!(@as f64, $T, $body),
            hetr_graph::DType::U64 => hetr_graph::with_element!(@as u64, $T, $body),
            other => unreachable!("arithmetic on {other} does not pass the check"),
        }
    };
}
pub(super) use with_number;

/// The same for a `$dtype` that may be bool too.
macro_rules! with_wide {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            hetr_graph::DType::Bool => hetr_graph::with_element!(@as bool, $T, $body),
            number => $crate::cpu::element::with_number!(number, $T => $body),
        }
    };
}
pub(super) use with_wide;
