//! Vectors as 128-bit arrays, for any machine. Multiply-add rounds twice, as it may be emulated.

use std::array::from_fn;

use super::words::Product;
use super::{Single, Vector};
use crate::cpu::element::Number;

#[derive(Clone, Copy)]
pub struct Lanes<T, const N: usize>(pub [T; N]);

pub type F32 = Lanes<f32, 4>;
pub type F64 = Lanes<f64, 2>;

/// [`Vector::load`] for an array.
#[inline(always)]
pub unsafe fn read_lanes<T: Number, const N: usize>(from: *const T, lanes: usize) -> [T; N] {
    // SAFETY: the caller vouches for `lanes` elements.
    unsafe {
        if lanes == N {
            return from.cast::<[T; N]>().read();
        }
        from_fn(|lane| if lane < lanes { *from.add(lane) } else { T::default() })
    }
}

/// [`Vector::store`] for an array.
#[inline(always)]
pub unsafe fn write_lanes<T: Number, const N: usize>(values: [T; N], to: *mut T, lanes: usize) {
    for (lane, &value) in values.iter().enumerate() {
        if lane < lanes {
            // SAFETY: the caller vouches for `lanes` elements.
            unsafe { *to.add(lane) = value };
        }
    }
}

impl<T: Number, const N: usize> Vector for Lanes<T, N> {
    type Element = T;
    const LANES: usize = N;
    const REGISTERS: usize = if size_of::<Self>() < 64 { 16 } else { 32 };

    #[inline(always)]
    fn enable<R>(mut body: impl FnMut() -> R) -> R {
        body()
    }

    #[inline(always)]
    fn splat(value: T) -> Self {
        Self([value; N])
    }

    #[inline(always)]
    unsafe fn load(from: *const T, lanes: usize) -> Self {
        // SAFETY: the contract is the same.
        Self(unsafe { read_lanes(from, lanes) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T, lanes: usize) {
        // SAFETY: the contract is the same.
        unsafe { write_lanes(self.0, to, lanes) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|i| self.0[i].plus(other.0[i])))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(from_fn(|i| self.0[i].times(factor.0[i]).plus(term.0[i])))
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> (Self, Self) {
        let half = |first: usize| Self(from_fn(|i| [self, other][i % 2].0[first + i / 2]));
        (half(0), half(N / 2))
    }
}

/// Defines methods by what they give in lane `$i`.
macro_rules! lanewise {
    ($(fn $name:ident($($parameters:tt)*) = |$i:ident| $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name($($parameters)*) -> Self {
            Self(from_fn(|$i| $lane))
        }
    )*};
}

impl<const N: usize> Single for Lanes<f32, N> {
    lanewise! {
        fn sub(self, other: Self) = |i| self.0[i] - other.0[i];
        fn mul(self, other: Self) = |i| self.0[i] * other.0[i];
        fn div(self, other: Self) = |i| self.0[i] / other.0[i];
        fn sqrt(self) = |i| self.0[i].sqrt();
        fn neg(self) = |i| -self.0[i];
        fn abs(self) = |i| self.0[i].abs();
        fn if_less(self, other: Self, yes: Self, no: Self) =
            |i| if self.0[i] < other.0[i] { yes.0[i] } else { no.0[i] };
        fn if_equal(self, other: Self, yes: Self, no: Self) =
            |i| if self.0[i] == other.0[i] { yes.0[i] } else { no.0[i] };
        fn add_int(self, other: Self) =
            |i| f32::from_bits(self.0[i].to_bits().wrapping_add(other.0[i].to_bits()));
        fn sub_int(self, other: Self) =
            |i| f32::from_bits(self.0[i].to_bits().wrapping_sub(other.0[i].to_bits()));
        fn scale(self, exponent: Self) = |i| {
            // Two factors, since one could leave the range of f32.
            let biased = (exponent.0[i] as i32 + 254) as u32;
            let half = biased / 2;
            self.0[i] * f32::from_bits(half << 23) * f32::from_bits((biased - half) << 23)
        };
    }

    #[inline(always)]
    fn split(self) -> (Self, Self) {
        let bits = self.0.map(f32::to_bits);
        let mantissa = bits.map(|bits| f32::from_bits(bits & 0x007f_ffff | 1f32.to_bits()));
        (Self(mantissa), Self(bits.map(|bits| (bits >> 23) as f32 - 127.0)))
    }
}

/// Applies `function` to the bits in each lane of the registers.
#[inline(always)]
pub fn lane_by_lane<const N: usize>(
    registers: [Lanes<f32, N>; 3],
    function: impl Fn([u32; 3]) -> u32,
) -> Lanes<f32, N> {
    Lanes(from_fn(|i| f32::from_bits(function(registers.map(|lanes| lanes.0[i].to_bits())))))
}

/// Adds the products of two pairs of i16.
#[inline(always)]
pub fn shorts([left, right, sum]: [u32; 3]) -> u32 {
    let product =
        |shift: u32| i32::from((left >> shift) as i16) * i32::from((right >> shift) as i16);
    sum.wrapping_add_signed(product(0)).wrapping_add_signed(product(16))
}

/// Adds the products of two times four bytes, each side of which may be signed.
#[inline(always)]
pub fn bytes([left, right, sum]: [u32; 3], are_signed: [bool; 2]) -> u32 {
    let value = |byte: u8, is_signed| if is_signed { (byte as i8).into() } else { i32::from(byte) };
    let pairs = left.to_le_bytes().into_iter().zip(right.to_le_bytes());
    let products = pairs.map(|(a, b)| value(a, are_signed[0]) * value(b, are_signed[1]));
    sum.wrapping_add_signed(products.sum())
}

#[derive(Clone, Copy)]
pub struct SignedBytes;

impl Product for SignedBytes {
    type Register = F32;
    const IS_INTEGER: bool = true;

    fn dot(left: F32, right: F32, sums: F32) -> F32 {
        lane_by_lane([left, right, sums], |words| bytes(words, [true; 2]))
    }
}

#[derive(Clone, Copy)]
pub struct Shorts;

impl Product for Shorts {
    type Register = F32;
    const IS_INTEGER: bool = true;

    #[inline(always)]
    fn dot(left: F32, right: F32, sums: F32) -> F32 {
        lane_by_lane([left, right, sums], shorts)
    }
}
