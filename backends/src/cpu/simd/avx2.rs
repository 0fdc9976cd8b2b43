//! AVX2 with FMA and F16C: 16 registers of 256 bits. Only partial vectors pay for masked moves.

use std::arch::x86_64::*;

use super::bytes::{Bitwise, pairs};
use super::words::product;
use super::{Single, Vector, inlined, intrinsics};

pub fn detected() -> bool {
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("fma")
        && is_x86_feature_detected!("f16c")
}

pub fn has_vnni() -> bool {
    detected() && is_x86_feature_detected!("avxvnni")
}

#[target_feature(enable = "avx2,fma,f16c")]
fn enabled<R>(mut body: impl FnMut() -> R) -> R {
    body()
}

/// All ones in the first `words` of eight 32-bit words.
#[inline]
#[target_feature(enable = "avx2")]
fn mask(words: usize) -> __m256i {
    _mm256_cmpgt_epi32(_mm256_set1_epi32(words as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

#[derive(Clone, Copy)]
pub struct F32(__m256);

impl Vector for F32 {
    type Element = f32;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[inline(always)]
    unsafe fn load(from: *const f32, lanes: usize) -> Self {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        Self(unsafe {
            if lanes == Self::LANES {
                _mm256_loadu_ps(from)
            } else {
                _mm256_maskload_ps(from, mask(lanes))
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32, lanes: usize) {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        unsafe {
            if lanes == Self::LANES {
                _mm256_storeu_ps(to, self.0)
            } else {
                _mm256_maskstore_ps(to, mask(lanes), self.0)
            }
        }
    }

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        // SAFETY: the type is handed out only if the host has its instructions.
        unsafe { enabled(body) }
    }

    intrinsics! {
        fn splat(value: f32) -> Self { Self(_mm256_set1_ps(value)) }
        fn add(self, other: Self) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, term.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            let low = _mm256_unpacklo_ps(self.0, other.0);
            let high = _mm256_unpackhi_ps(self.0, other.0);
            (
                Self(_mm256_permute2f128_ps::<0x20>(low, high)),
                Self(_mm256_permute2f128_ps::<0x31>(low, high)),
            )
        }
    }
}

#[derive(Clone, Copy)]
pub struct F64(__m256d);

impl Vector for F64 {
    type Element = f64;
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    #[inline(always)]
    unsafe fn load(from: *const f64, lanes: usize) -> Self {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        Self(unsafe {
            if lanes == Self::LANES {
                _mm256_loadu_pd(from)
            } else {
                _mm256_maskload_pd(from, mask(2 * lanes))
            }
        })
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f64, lanes: usize) {
        // SAFETY: the caller vouches for `lanes` elements, and no others are touched.
        unsafe {
            if lanes == Self::LANES {
                _mm256_storeu_pd(to, self.0)
            } else {
                _mm256_maskstore_pd(to, mask(2 * lanes), self.0)
            }
        }
    }

    #[inline(always)]
    fn enable<R>(body: impl FnMut() -> R) -> R {
        // SAFETY: the type is handed out only if the host has its instructions.
        unsafe { enabled(body) }
    }

    intrinsics! {
        fn splat(value: f64) -> Self { Self(_mm256_set1_pd(value)) }
        fn add(self, other: Self) -> Self { Self(_mm256_add_pd(self.0, other.0)) }
        fn mul_add(self, factor: Self, term: Self) -> Self {
            Self(_mm256_fmadd_pd(self.0, factor.0, term.0))
        }
        fn interleave(self, other: Self) -> (Self, Self) {
            let low = _mm256_unpacklo_pd(self.0, other.0);
            let high = _mm256_unpackhi_pd(self.0, other.0);
            (
                Self(_mm256_permute2f128_pd::<0x20>(low, high)),
                Self(_mm256_permute2f128_pd::<0x31>(low, high)),
            )
        }
    }
}

impl Single for F32 {
    #[inline(always)]
    unsafe fn load_bf16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(
                from.cast(),
            ))))
        })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const i8) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn load_u8(from: *const u8) -> Self {
        // SAFETY: the caller vouches for a whole vector.
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u16) {
        // SAFETY: the caller vouches for a whole vector.
        unsafe {
            let high = _mm256_srli_epi32::<16>(self.high_half_rounded());
            let halves = [_mm256_castsi256_si128(high), _mm256_extracti128_si256::<1>(high)];
            _mm_storeu_si128(to.cast(), _mm_packus_epi32(halves[0], halves[1]));
        }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        // SAFETY: the caller vouches for a whole vector.
        unsafe {
            let low = _mm256_shuffle_epi8(self.bits(), _mm256_set1_epi32(0x0c08_0400));
            let halves = [_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)];
            _mm_storel_epi64(to.cast(), _mm_unpacklo_epi32(halves[0], halves[1]));
        }
    }

    intrinsics! {
        fn round_to_bf16(self) -> Self {
            Self::from_bits(_mm256_and_si256(self.high_half_rounded(), _mm256_set1_epi32(!0xffff)))
        }
        fn round(self) -> Self { Self(_mm256_round_ps::<_MM_FROUND_NO_EXC>(self.0)) }
        fn int_to_float(self) -> Self { Self(_mm256_cvtepi32_ps(self.bits())) }
        fn float_to_int(self) -> Self { Self::from_bits(_mm256_cvttps_epi32(self.0)) }
        fn add_int(self, other: Self) -> Self {
            Self::from_bits(_mm256_add_epi32(self.bits(), other.bits()))
        }
        fn sub_int(self, other: Self) -> Self {
            Self::from_bits(_mm256_sub_epi32(self.bits(), other.bits()))
        }
        fn sub(self, other: Self) -> Self { Self(_mm256_sub_ps(self.0, other.0)) }
        fn mul(self, other: Self) -> Self { Self(_mm256_mul_ps(self.0, other.0)) }
        fn div(self, other: Self) -> Self { Self(_mm256_div_ps(self.0, other.0)) }
        fn sqrt(self) -> Self { Self(_mm256_sqrt_ps(self.0)) }
        fn neg(self) -> Self { Self(_mm256_xor_ps(self.0, _mm256_set1_ps(-0.0))) }
        fn abs(self) -> Self { Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0)) }
        fn if_less(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm256_blendv_ps(no.0, yes.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, other.0)))
        }
        fn if_equal(self, other: Self, yes: Self, no: Self) -> Self {
            Self(_mm256_blendv_ps(no.0, yes.0, _mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)))
        }
        fn clamp(self, low: f32, high: f32) -> Self {
            // Both give their second operand if it is NaN.
            Self(_mm256_min_ps(_mm256_set1_ps(high), _mm256_max_ps(_mm256_set1_ps(low), self.0)))
        }
        fn scale(self, exponent: Self) -> Self {
            // Two factors, since one could leave the range of f32.
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(exponent.0), _mm256_set1_epi32(254));
            let half = _mm256_srai_epi32::<1>(biased);
            let first = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(half));
            let rest = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_sub_epi32(biased, half)));
            self.mul(Self(first)).mul(Self(rest))
        }
        fn split(self) -> (Self, Self) {
            let fraction = _mm256_andnot_ps(_mm256_set1_ps(f32::NEG_INFINITY), self.0);
            let biased = _mm256_cvtepi32_ps(_mm256_srli_epi32::<23>(_mm256_castps_si256(self.0)));
            let mantissa = _mm256_or_ps(fraction, _mm256_set1_ps(1.0));
            (Self(mantissa), Self(biased).sub(Self::splat(127.0)))
        }
    }
}

impl F32 {
    intrinsics! {
        fn bits(self) -> __m256i { _mm256_castps_si256(self.0) }
        fn high_half_rounded(self) -> __m256i {
            let bits = self.bits();
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
            let quiet = _mm256_or_si256(bits, _mm256_set1_epi32(1 << 22));
            self.if_nan(Self::from_bits(quiet), Self::from_bits(rounded)).bits()
        }
        fn from_bits(bits: __m256i) -> Self { Self(_mm256_castsi256_ps(bits)) }
    }
}

product! {
    /// Four u8 times four i8.
    Bytes, "avx2,fma,f16c,avxvnni", true,
    |left, right, sums| _mm256_dpbusd_avx_epi32(sums, left, right)
}

product! {
    /// Pairs of i16. The instruction for bytes would saturate.
    Shorts, "avx2,fma,f16c", true,
    |left, right, sums| _mm256_add_epi32(sums, _mm256_madd_epi16(left, right))
}

impl Bitwise for F32 {
    #[inline(always)]
    unsafe fn load_transposed(from: *const u8, stride: usize) -> [Self; 4] {
        // SAFETY: the caller vouches for sixteen bytes of each row.
        unsafe {
            let mut rows = [_mm256_setzero_ps(); 4];
            for (at, rows) in rows.iter_mut().enumerate() {
                let row = inlined!(|row: usize| _mm_loadu_ps(from.add((at + row) * stride).cast()));
                *rows = _mm256_set_m128(row(4), row(0));
            }
            let [a, b, c, d] = rows;
            let (early, late) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
            let (third, fourth) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
            [
                Self(_mm256_shuffle_ps::<0x44>(early, late)),
                Self(_mm256_shuffle_ps::<0xee>(early, late)),
                Self(_mm256_shuffle_ps::<0x44>(third, fourth)),
                Self(_mm256_shuffle_ps::<0xee>(third, fourth)),
            ]
        }
    }

    intrinsics! {
        fn and(self, other: Self) -> Self { Self::from_bits(_mm256_and_si256(self.bits(), other.bits())) }
        fn or(self, other: Self) -> Self { Self::from_bits(_mm256_or_si256(self.bits(), other.bits())) }
        fn xor(self, other: Self) -> Self { Self::from_bits(_mm256_xor_si256(self.bits(), other.bits())) }
        fn shift_left(self, by: u32) -> Self {
            Self::from_bits(_mm256_sllv_epi32(self.bits(), _mm256_set1_epi32(by as i32)))
        }
        fn shift_right(self, by: u32) -> Self {
            Self::from_bits(_mm256_srlv_epi32(self.bits(), _mm256_set1_epi32(by as i32)))
        }
        fn mul_int(self, other: Self) -> Self {
            Self::from_bits(_mm256_mullo_epi32(self.bits(), other.bits()))
        }
        fn look_up(self, table: [u8; 16]) -> Self {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            Self::from_bits(_mm256_shuffle_epi8(table, self.bits()))
        }
        fn half_to_float(self) -> Self {
            let low = _mm256_and_si256(self.bits(), _mm256_set1_epi32(0xffff));
            let halves = [_mm256_castsi256_si128(low), _mm256_extracti128_si256::<1>(low)];
            Self(_mm256_cvtph_ps(_mm_packus_epi32(halves[0], halves[1])))
        }
    }
}

pairs!(
    _mm256_maddubs_epi16,
    _mm256_add_epi16,
    _mm256_madd_epi16,
    _mm256_set1_epi16,
    _mm256_abs_epi8,
    _mm256_sign_epi8
);
