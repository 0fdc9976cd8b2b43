//! Conversions between f32 and the low-precision dtypes, as arithmetic on bits that the compiler
//! vectorises. They agree with `DType::cast`, and do not depend on how denormal f32s are treated.

/// The difference between the exponent biases of f32 and f16, in its place in an f32.
const REBIAS: u32 = (127 - 15) << 23;
/// The least normal f16, and the least f32 whose exponent is too large for one.
const F16_NORMAL: u32 = REBIAS + (1 << 23);
const F16_OVERFLOW: u32 = REBIAS + (31 << 23);

#[inline(always)]
pub fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

#[inline(always)]
pub fn to_bf16(x: f32) -> u16 {
    // Rounding could turn a NaN into an infinity.
    if x.is_nan() { (x.to_bits() >> 16) as u16 | 0x40 } else { rounded(x.to_bits(), 16) as u16 }
}

#[inline(always)]
pub fn from_f16(bits: u16) -> f32 {
    let (sign, size) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff));
    let denormal = (size as i32 as f32 / (1 << 24) as f32).to_bits();
    let normal = (size << 13) + if size < 0x7c00 { REBIAS } else { 2 * REBIAS };
    f32::from_bits(sign | if size < 0x400 { denormal } else { normal })
}

#[inline(always)]
pub fn to_f16(x: f32) -> u16 {
    let (sign, size) = (x.to_bits() >> 16 & 0x8000, x.abs().to_bits());
    // The last bit of 0.5 is worth as much as that of a denormal f16, so this sum rounds to one.
    let denormal = (x.abs() + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let finite = if size < F16_NORMAL { denormal } else { rounded(size.wrapping_sub(REBIAS), 13) };
    let beyond = if x.is_nan() { 0x7e00 } else { 0x7c00 };
    (sign | if size < F16_OVERFLOW { finite } else { beyond }) as u16
}

/// Drops the last `dropped` bits. A tie goes to the even neighbour.
#[inline(always)]
fn rounded(bits: u32, dropped: u32) -> u32 {
    bits.wrapping_add((1 << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped
}

/// What `as` gives for an integer type with these bounds. `as` itself is not vectorised.
#[inline(always)]
pub fn saturated(x: f32, low: i16, high: i16) -> i32 {
    let x = if x.is_nan() { 0.0 } else { x.max(low.into()).min(high.into()) };
    // SAFETY: the number is finite, and within the bounds of i16.
    unsafe { x.to_int_unchecked() }
}
