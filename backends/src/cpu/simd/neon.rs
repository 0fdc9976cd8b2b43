//! NEON: 32 registers of 128 bits, on every AArch64. Partial vectors pass through an array.

use std::arch::aarch64::*;
use std::mem::transmute;

use super::bytes::Bitwise;
use super::portable::{read_lanes, write_lanes};
use super::words::product;
use super::{Single, Vector, intrinsics};

pub fn has_dot_product() -> bool {
    std::arch::is_aarch64_feature_detected!("dotprod")
}

#[derive(Clone, Copy)]
pub struct F32(float32x4_t);

impl Vector for F32 {
    type Element = f32;
    const LANES: usize = 4;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        Self(unsafe { transmute::<[f32; 4], float32x4_t>(read_lanes(from, lanes)) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        unsafe { write_lanes(transmute::<float32x4_t, [f32; 4]>(self.0), to, lanes) }
    }

    #[inline(always)]
    fn enable<R>(mut body: impl FnMut() -> R) -> R {
        body()
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(vdupq_n_f32(value)) }
        fn add(self, other: Self) -> Self { Self(vaddq_f32(self.0, other.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(vfmaq_f32(term.0, self.0, factor.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0)))
        }
    }
}

#[derive(Clone, Copy)]
pub struct F64(float64x2_t);

impl Vector for F64 {
    type Element = f64;
    const LANES: usize = 2;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn load(from: *const f64, lanes: usize) -> Self {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        Self(unsafe { transmute::<[f64; 2], float64x2_t>(read_lanes(from, lanes)) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f64, lanes: usize) {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        unsafe { write_lanes(transmute::<float64x2_t, [f64; 2]>(self.0), to, lanes) }
    }

    #[inline(always)]
    fn enable<R>(mut body: impl FnMut() -> R) -> R {
        body()
    }

    intrinsics! {
        fn splat(value: f64) -> Self { Self(vdupq_n_f64(value)) }
        fn add(self, other: Self) -> Self { Self(vaddq_f64(self.0, other.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(vfmaq_f64(term.0, self.0, factor.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            (Self(vzip1q_f64(self.0, other.0)), Self(vzip2q_f64(self.0, other.0)))
        }
    }
}

impl Single for F32 {
    intrinsics! {
        fn round(self) -> Self { Self(vrndnq_f32(self.0)) }
        fn int_to_float(self) -> Self { Self(vcvtq_f32_s32(self.bits())) }
        fn float_to_int(self) -> Self { Self::from_bits(vcvtq_s32_f32(self.0)) }
        fn add_int(self, other: Self) -> Self { Self::from_bits(vaddq_s32(self.bits(), other.bits())) }
        fn sub_int(self, other: Self) -> Self { Self::from_bits(vsubq_s32(self.bits(), other.bits())) }
        fn sub(self, other: Self) -> Self { Self(vsubq_f32(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(vmulq_f32(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(vdivq_f32(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(vsqrtq_f32(self.0)) }
        fn neg(self) -> Self { Self(vnegq_f32(self.0)) }
        fn abs(self) -> Self { Self(vabsq_f32(self.0)) }
        fn if_less(self, other: Self, yes: Self, no: Self) -> Self {
            Self(vbslq_f32(vcltq_f32(self.0, other.0), yes.0, no.0))
        }
        fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
            Self(vbslq_f32(vceqq_f32(self.0, other.0), yes.0, no.0))
        }
        fn scale(self, exponent: Self) -> Self {
            // Two factors, since one could leave the range of f32.
            let biased = vaddq_s32(vcvtq_s32_f32(exponent.0), vdupq_n_s32(254));
            let half = vshrq_n_s32::<1>(biased);
            let first = vreinterpretq_f32_s32(vshlq_n_s32::<23>(half));
            let rest = vreinterpretq_f32_s32(vshlq_n_s32::<23>(vsubq_s32(biased, half)));
            self.mul(Self(first)).mul(Self(rest))
        }
        fn split(self) -> (Self, Self) {
            let mantissa = vbslq_f32(vdupq_n_u32(0x007f_ffff), self.0, vdupq_n_f32(1.0));
            let biased = vcvtq_f32_u32(vshrq_n_u32::<23>(vreinterpretq_u32_f32(self.0)));
            (Self(mantissa), Self(biased).sub(Self::splat(127.0)))
        }
    }
}

impl F32 {
    intrinsics! {
        fn bits(self) -> int32x4_t { vreinterpretq_s32_f32(self.0) }
        fn from_bits(bits: int32x4_t) -> Self { Self(vreinterpretq_f32_s32(bits)) }
    }
}

/// Its intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sums: int32x4_t, left: int8x16_t, right: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction only computes, and the function asks for its feature.
    unsafe {
        std::arch::asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) left, in(vreg) right,
            options(pure, nomem, nostack),
        );
    }
    sums
}

product! {
    /// Four i8 times four i8.
    Bytes, "neon,dotprod", true, |left, right, sums| sdot(sums, left, right)
}

product! {
    /// Pairs of i16.
    Shorts, "neon", true, |left, right, sums| {
        let low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
        vaddq_s32(sums, vpaddq_s32(low, vmull_high_s16(left, right)))
    }
}

product! {
    /// Four i8 times four i8, without the instruction for it.
    WidenedBytes, "neon", true, |left, right, sums| {
        let low = vmull_s8(vget_low_s8(left), vget_low_s8(right));
        vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(left, right)))
    }
}

impl Bitwise for F32 {
    #[inline(always)]
    unsafe fn load_transposed(from: *const u8, stride: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for sixteen bytes of each row.
        let row =
            |row: usize| Self(unsafe { vreinterpretq_f32_u8(vld1q_u8(from.add(row * stride))) });
        let (even, odd) = (row(0).interleave(row(2)), row(1).interleave(row(3)));
        let (early, late) = (even.0.interleave(odd.0), even.1.interleave(odd.1));
        [early.0, early.1, late.0, late.1]
    }

    intrinsics! {
        fn and(self, other: Self) -> Self { Self::from_bits(vandq_s32(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::from_bits(vorrq_s32(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::from_bits(veorq_s32(self.bits(), other.bits())) }
        fn shift_left(self, by: u32) -> Self {
            Self::from_bits(vshlq_s32(self.bits(), vdupq_n_s32(by as i32)))
        }
        fn shift_right(self, by: u32) -> Self {
            let shifted = vshlq_u32(vreinterpretq_u32_f32(self.0), vdupq_n_s32(-(by as i32)));
            Self(vreinterpretq_f32_u32(shifted))
        }
        fn mul_int(self, other: Self) -> Self { Self::from_bits(vmulq_s32(self.bits(), other.bits())) }
        fn look_up(self, table: [u8; 16]) -> Self {
            let entries = vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_f32(self.0));
            Self(vreinterpretq_f32_u8(entries))
        }
    }
}
