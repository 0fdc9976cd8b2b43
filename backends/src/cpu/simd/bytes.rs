//! Registers as words of four bytes: what it takes to decode blocks of weights and multiply them.

use std::array::from_fn;

use super::portable::{Lanes, lane_by_lane};
use super::words::Product;
use super::{BlockUnit, MAX_LANES, Single};

/// Operations on the bits of each lane.
pub trait Bitwise: Single {
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    fn xor(self, other: Self) -> Self;
    fn shift_left(self, by: u32) -> Self;
    fn shift_right(self, by: u32) -> Self;
    fn mul_int(self, other: Self) -> Self;

    /// Replaces each byte, which is below 16, with that entry of `table`.
    fn look_up(self, table: [u8; 16]) -> Self;

    /// Four words from each of as many rows as there are lanes, with a row in each lane.
    ///
    /// # Safety
    ///
    /// Sixteen bytes of each row are readable.
    unsafe fn load_transposed(from: *const u8, stride: usize) -> [Self; 4];

    #[inline(always)]
    fn splat_bits(bits: u32) -> Self {
        Self::splat(f32::from_bits(bits))
    }

    /// The f16 in the low half of each lane. No step is subnormal, since those are flushed.
    #[inline(always)]
    fn half_to_float(self) -> Self {
        let least = Self::splat(1.0 / 16384.0);
        let size = self.and(Self::splat_bits(0x7fff)).shift_left(13);
        let size = size.add_int(Self::splat_bits(112 << 23));
        let size = size.if_less(least, size.add(size).sub(least), size);
        let size = size.if_less(Self::splat(65536.0), size, size.or(Self::splat(f32::INFINITY)));
        size.or(self.and(Self::splat_bits(0x8000)).shift_left(16))
    }
}

/// A way to multiply four bytes of weights by four i8, in each lane.
pub trait ByteDot: Copy + 'static {
    type Register: Bitwise;
    /// Whether weights of eight bits are u8, and not i8.
    const IS_UNSIGNED: bool;
    /// Takes the place of [`dot`](Self::dot).
    const UNIT: Option<BlockUnit> = None;

    /// [`Vector::enable`](super::Vector::enable), with its instructions.
    fn enable<R>(body: impl FnMut() -> R) -> R;

    /// Adds the products of each pair to the i32 `sums`. Weights of fewer than eight `bits` are not
    /// negative, and no i8 of the other side is -128.
    fn dot(pairs: [[Self::Register; 2]; 4], bits: u32, sums: Self::Register) -> Self::Register;
}

/// A table of routines over a [`ByteDot`].
pub trait OverBytes {
    fn new<D: ByteDot>() -> Self;
}

/// With one instruction for each word, whose left operand may be unsigned.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(test, target_arch = "x86_64", target_arch = "aarch64")), allow(dead_code))]
pub struct Direct<P, const IS_UNSIGNED: bool>(P);

impl<P: Product<Register: Bitwise>, const IS_UNSIGNED: bool> ByteDot for Direct<P, IS_UNSIGNED> {
    type Register = P::Register;
    const IS_UNSIGNED: bool = IS_UNSIGNED;

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        P::enable(body)
    }

    #[inline(always)]
    fn dot(pairs: [[P::Register; 2]; 4], _: u32, mut sums: P::Register) -> P::Register {
        for [weights, x] in pairs {
            sums = P::dot(weights, x, sums);
        }
        sums
    }
}

/// Defines `Pairs`, the [`ByteDot`] of an x86 without VNNI. Its products are pairs in 16 bits, of
/// which the more can be added up the fewer bits the weights have.
#[cfg(target_arch = "x86_64")]
macro_rules! pairs {
    ($multiply:ident, $add:ident, $widen:ident, $splat:ident, $abs:ident, $with_sign:ident) => {
        #[derive(Clone, Copy)]
        pub struct Pairs;

        impl super::bytes::ByteDot for Pairs {
            type Register = F32;
            const IS_UNSIGNED: bool = false;

            #[inline(always)]
            fn enable<R>(body: impl FnMut() -> R) -> R {
                F32::enable(body)
            }

            intrinsics! {
                fn dot(pairs: [[F32; 2]; 4], bits: u32, sums: F32) -> F32 {
                    let together = match bits { 8 => 1, 6 => 2, _ => 4 };
                    let (mut sums, mut shorts) = (sums, $splat(0));
                    for at in 0..4 {
                        let (weights, x) = (pairs[at][0].bits(), pairs[at][1].bits());
                        shorts = $add(shorts, match bits {
                            8 => $multiply($abs(weights), $with_sign(x, weights)),
                            _ => $multiply(weights, x),
                        });
                        if (at + 1) % together == 0 {
                            sums = sums.add_int(F32::from_bits($widen(shorts, $splat(1))));
                            shorts = $splat(0);
                        }
                    }
                    sums
                }
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(super) use pairs;

impl<const N: usize> Lanes<f32, N> {
    #[inline(always)]
    fn with(self, other: Self, function: impl Fn(u32, u32) -> u32) -> Self {
        lane_by_lane([self, other, other], |[a, b, _]| function(a, b))
    }
}

impl<const N: usize> Bitwise for Lanes<f32, N> {
    fn and(self, other: Self) -> Self {
        self.with(other, |a, b| a & b)
    }

    fn or(self, other: Self) -> Self {
        self.with(other, |a, b| a | b)
    }

    fn xor(self, other: Self) -> Self {
        self.with(other, |a, b| a ^ b)
    }

    fn shift_left(self, by: u32) -> Self {
        self.with(self, |a, _| a << by)
    }

    fn shift_right(self, by: u32) -> Self {
        self.with(self, |a, _| a >> by)
    }

    fn mul_int(self, other: Self) -> Self {
        self.with(other, u32::wrapping_mul)
    }

    fn look_up(self, table: [u8; 16]) -> Self {
        self.with(self, |a, _| {
            u32::from_le_bytes(a.to_le_bytes().map(|at| table[at as usize % 16]))
        })
    }

    unsafe fn load_transposed(from: *const u8, stride: usize) -> [Self; 4] {
        const { assert!(N <= MAX_LANES) };
        // SAFETY: the caller vouches for these bytes.
        let word =
            |row, at| unsafe { from.add(row * stride).cast::<f32>().add(at).read_unaligned() };
        from_fn(|at| Self(from_fn(|row| word(row, at))))
    }
}
