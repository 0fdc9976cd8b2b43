//! Low-precision products as vectors of 32-bit words.
//!
//! Every such instruction multiplies the two or four numbers in a word with those in another, and
//! adds all products to a sum of 32 bits. With words for elements, it is a multiply-add like that of
//! floats, and the same tiles serve.

use super::{Single, Vector};

/// Any 32 bits. They are only moved, which keeps even those of a NaN.
pub type Word = f32;

/// A table of routines that needs no more of a vector than its multiply-add.
pub trait OverWords {
    fn new<V: Vector<Element = Word>>() -> Self;
}

impl OverWords for () {
    fn new<V: Vector<Element = Word>>() {}
}

/// One of those instructions.
pub trait Product: Copy + 'static {
    type Register: Single;
    /// Whether the sums are i32, and not f32.
    const IS_INTEGER: bool;

    /// [`Vector::enable`], with this instruction.
    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        Self::Register::enable(body)
    }

    fn dot(left: Self::Register, right: Self::Register, sums: Self::Register) -> Self::Register;
}

/// The vector whose multiply-add is `P`.
#[derive(Clone, Copy)]
pub struct Words<P: Product>(P::Register);

impl<P: Product> Vector for Words<P> {
    type Element = Word;
    const LANES: usize = P::Register::LANES;
    const REGISTERS: usize = P::Register::REGISTERS;

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        P::enable(body)
    }

    #[inline(always)]
    fn splat(value: Word) -> Self {
        Self(Vector::splat(value))
    }

    #[inline(always)]
    unsafe fn load(from: *const Word, lanes: usize) -> Self {
        // SAFETY: the contract is the same.
        Self(unsafe { Vector::load(from, lanes) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Word, lanes: usize) {
        // SAFETY: the contract is the same.
        unsafe { self.0.store(to, lanes) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(if P::IS_INTEGER { self.0.add_int(other.0) } else { self.0.add(other.0) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(P::dot(self.0, factor.0, term.0))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        let (low, high) = self.0.interleave(other.0);
        (Self(low), Self(high))
    }
}

/// Defines a [`Product`] by an expression over integer registers, for some target features.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! product {
    ($(#[$doc:meta])* $name:ident, $features:literal, $is_integer:literal, |$($operand:ident),*| $dot:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name;

        impl super::words::Product for $name {
            type Register = F32;
            const IS_INTEGER: bool = $is_integer;

            #[inline(always)]
            fn enable<R>(body: impl FnMut() -> R) -> R {
                #[target_feature(enable = $features)]
                fn enabled<R>(mut body: impl FnMut() -> R) -> R {
                    body()
                }
                // SAFETY: the type is handed out only if the host has its instructions.
                unsafe { enabled(body) }
            }

            #[inline(always)]
            #[allow(clippy::missing_transmute_annotations)]
            fn dot($($operand: F32),*) -> F32 {
                // SAFETY: the same holds, and any bits make a register of any type.
                unsafe {
                    $(let $operand = std::mem::transmute($operand);)*
                    std::mem::transmute($dot)
                }
            }
        }
    };
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use product;
