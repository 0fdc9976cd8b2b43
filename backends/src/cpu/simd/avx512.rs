//! AVX-512: 32 registers of 512 bits. Partial vectors use mask registers.

use std::arch::x86_64::*;

use super::bytes::{Bitwise, pairs};
use super::words::product;
use super::{Single, Vector, inlined, intrinsics};

pub fn detected() -> bool {
    is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
}

pub fn has_vnni() -> bool {
    detected() && is_x86_feature_detected!("avx512vnni")
}

pub fn has_bf16() -> bool {
    has_vnni() && is_x86_feature_detected!("avx512bf16")
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn enabled<R>(mut body: impl FnMut() -> R) -> R {
    body()
}

#[inline(always)]
fn mask(lanes: usize) -> u16 {
    ((1u32 << lanes) - 1) as u16
}

#[derive(Clone, Copy)]
pub struct F32(__m512);

impl Vector for F32 {
    type Element = f32;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        Self(unsafe { _mm512_maskz_loadu_ps(mask(lanes), from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        unsafe { _mm512_mask_storeu_ps(to, mask(lanes), self.0) }
    }

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        // SAFETY: the type is handed out only if the host has its instructions.
        unsafe { enabled(body) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm512_set1_ps(value)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm512_fmadd_ps(self.0, factor.0, term.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            )
        }
    }
}

#[derive(Clone, Copy)]
pub struct F64(__m512d);

impl Vector for F64 {
    type Element = f64;
    const LANES: usize = 8;
    const REGISTERS: usize = 32;

    #[inline(always)]
    unsafe fn load(from: *const f64, lanes: usize) -> Self {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        Self(unsafe { _mm512_maskz_loadu_pd(mask(lanes) as u8, from) })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f64, lanes: usize) {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        unsafe { _mm512_mask_storeu_pd(to, mask(lanes) as u8, self.0) }
    }

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        // SAFETY: the type is handed out only if the host has its instructions.
        unsafe { enabled(body) }
    }

    intrinsics! {
        fn splat(value: f64) -> Self { Self(_mm512_set1_pd(value)) }
        fn add(self, other: Self) -> Self { Self(_mm512_add_pd(self.0, other.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm512_fmadd_pd(self.0, factor.0, term.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            let low = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let high = _mm512_add_epi64(low, _mm512_set1_epi64(4));
            (
                Self(_mm512_permutex2var_pd(self.0, low, other.0)),
                Self(_mm512_permutex2var_pd(self.0, high, other.0)),
            )
        }
    }
}

impl Single for F32 {
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                from.cast(),
            ))))
        })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        // SAFETY: the caller vouches for a whole vector.
        unsafe {
            let high = _mm512_srli_epi32::<16>(self.high_half_rounded());
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(high));
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        // SAFETY: the caller vouches for a whole vector.
        unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(self.bits())) }
    }

    intrinsics! {
        fn round_to_bf16(self) -> Self {
            Self::from_bits(_mm512_and_si512(self.high_half_rounded(), _mm512_set1_epi32(!0xffff)))
        }
        fn round(self) -> Self { Self(_mm512_roundscale_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn int_to_float(self) -> Self { Self(_mm512_cvtepi32_ps(self.bits())) }
        fn float_to_int(self) -> Self { Self::from_bits(_mm512_cvttps_epi32(self.0)) }
        fn add_int(self, other: Self) -> Self {
            Self::from_bits(_mm512_add_epi32(self.bits(), other.bits()))
        }
        fn sub_int(self, other: Self) -> Self {
            Self::from_bits(_mm512_sub_epi32(self.bits(), other.bits()))
        }
        fn sub(self, other: Self) -> Self { Self(_mm512_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm512_div_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm512_sqrt_ps(self.0)) }
        fn neg(self) -> Self { Self(_mm512_xor_ps(self.0, _mm512_set1_ps(-0.0))) }
        fn abs(self) -> Self { Self(_mm512_abs_ps(self.0)) }
        fn if_less(self, other: Self, yes: Self, no: Self) -> Self {
            let less = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, other.0);
            Self(_mm512_mask_blend_ps(less, no.0, yes.0))
        }
        fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
            let equal = _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0);
            Self(_mm512_mask_blend_ps(equal, no.0, yes.0))
        }
        fn clamp(self, low: f32, high: f32) -> Self {
            // Both give their second operand if it is NaN.
            Self(_mm512_min_ps(_mm512_set1_ps(high), _mm512_max_ps(_mm512_set1_ps(low), self.0)))
        }
        fn scale(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn scale_down(self, exponent: Self) -> Self { Self(_mm512_scalef_ps(self.0, exponent.0)) }
        fn split(self) -> (Self, Self) {
            let mantissa = _mm512_getmant_ps::<_MM_MANT_NORM_1_2, _MM_MANT_SIGN_ZERO>(self.0);
            (Self(mantissa), Self(_mm512_getexp_ps(self.0)))
        }
    }
}

impl F32 {
    intrinsics! {
        fn bits(self) -> __m512i { _mm512_castps_si512(self.0) }
        fn high_half_rounded(self) -> __m512i {
            let (bits, is_nan) = (self.bits(), _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(self.0, self.0));
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), _mm512_set1_epi32(1));
            let rounded = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff)), odd);
            _mm512_mask_or_epi32(rounded, is_nan, bits, _mm512_set1_epi32(1 << 22))
        }
        fn from_bits(bits: __m512i) -> Self { Self(_mm512_castsi512_ps(bits)) }
    }
}

product! {
    /// Pairs of bf16.
    Bf16, "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16", false,
    |left, right, sums| _mm512_dpbf16_ps(sums, left, right)
}

product! {
    /// Four u8 times four i8.
    Bytes, "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", true,
    |left, right, sums| _mm512_dpbusd_epi32(sums, left, right)
}

product! {
    /// Pairs of i16.
    Shorts, "avx512f,avx512bw,avx512dq,avx512vl", true,
    |left, right, sums| _mm512_add_epi32(sums, _mm512_madd_epi16(left, right))
}

impl Bitwise for F32 {
    #[inline(always)]
    unsafe fn load_transposed(from: *const u8, stride: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for sixteen bytes of each row.
        unsafe {
            let mut rows = [_mm512_setzero_ps(); 4];
            for (at, rows) in rows.iter_mut().enumerate() {
                let row = inlined!(|row: usize| _mm_loadu_ps(from.add((at + row) * stride).cast()));
                let two = _mm512_insertf32x4::<1>(_mm512_castps128_ps512(row(0)), row(4));
                *rows = _mm512_insertf32x4::<3>(_mm512_insertf32x4::<2>(two, row(8)), row(12));
            }
            let [a, b, c, d] = rows;
            let (early, late) = (_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d));
            let (third, fourth) = (_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d));
            [
                Self(_mm512_shuffle_ps::<0x44>(early, late)),
                Self(_mm512_shuffle_ps::<0xee>(early, late)),
                Self(_mm512_shuffle_ps::<0x44>(third, fourth)),
                Self(_mm512_shuffle_ps::<0xee>(third, fourth)),
            ]
        }
    }

    intrinsics! {
        fn and(self, other: Self) -> Self { Self::from_bits(_mm512_and_si512(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::from_bits(_mm512_or_si512(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::from_bits(_mm512_xor_si512(self.bits(), other.bits())) }
        fn shift_left(self, by: u32) -> Self {
            Self::from_bits(_mm512_sllv_epi32(self.bits(), _mm512_set1_epi32(by as i32)))
        }
        fn shift_right(self, by: u32) -> Self {
            Self::from_bits(_mm512_srlv_epi32(self.bits(), _mm512_set1_epi32(by as i32)))
        }
        fn mul_int(self, other: Self) -> Self {
            Self::from_bits(_mm512_mullo_epi32(self.bits(), other.bits()))
        }
        fn look_up(self, table: [u8; 16]) -> Self {
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            Self::from_bits(_mm512_shuffle_epi8(table, self.bits()))
        }
        fn half_to_float(self) -> Self {
            Self(_mm512_cvtph_ps(_mm512_cvtepi32_epi16(self.bits())))
        }
    }
}

/// What AVX2 has an instruction for, but for the zeros, which change no product.
#[inline]
#[target_feature(enable = "avx512bw")]
fn with_sign(x: __m512i, of: __m512i) -> __m512i {
    _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(of), _mm512_setzero_si512(), x)
}

pairs!(
    _mm512_maddubs_epi16,
    _mm512_add_epi16,
    _mm512_madd_epi16,
    _mm512_set1_epi16,
    _mm512_abs_epi8,
    with_sign
);
