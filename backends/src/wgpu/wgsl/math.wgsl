// Functions of f32 to within a few units in the last place. WGSL's own promise far less: 11 bits of
// a sine, and nothing for a large argument. The polynomials are Taylor's.

// ln 2 in two parts, of which the first times any exponent is exact.
const LN2_HIGH = 0.693359375f;
const LN2_LOW = -2.12194440e-4f;
const LOG2_E = 1.44269504f;
const HALF_PI = 1.57079633f;

fn exponent_of(x: f32) -> i32 { return i32(size_of(x) >> 23u); }
fn mantissa_of(x: f32) -> u32 { return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u; }
fn is_normal(x: f32) -> bool { return size_of(x) - 0x800000u < 0x7f000000u; }

// Its first 12 bits, so that products of two are exact.
fn leading(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) & 0xfffff000u); }

// A mantissa from 2^23 to 2^24, with this biased exponent.
fn assembled(sign: u32, exponent: i32, mantissa: u32) -> f32 {
  let bits = min((u32(clamp(exponent, 1, 255) - 1) << 23u) + mantissa, INFINITY);
  return bitcast<f32>(sign | select(bits, 0u, exponent < 1));
}

// Rounded to the nearest, so that the floor of 6 / 3 is 2. The remainder of the hardware's quotient
// is small, and so exact in 32 bits.
fn div_f32(a: f32, b: f32) -> f32 {
  let divisor = mantissa_of(b);
  let is_less = u32(mantissa_of(a) < divisor);
  let dividend = mantissa_of(a) << is_less;
  let inverse = 1.0 / f32(divisor);
  let guess = u32(f32(dividend) * inverse * 0x1p23f);
  let rest = bitcast<i32>((dividend << 23u) - guess * divisor);
  let mantissa = guess + bitcast<u32>(i32(round(f32(rest) * inverse)));
  let exponent = exponent_of(a) - exponent_of(b) + 127 - i32(is_less);
  let sign = sign_of(a) ^ sign_of(b);
  if is_normal(a) & is_normal(b) { return assembled(sign, exponent, mantissa); }
  let is_zero = (exponent_of(a) == 0) | !is_finite(b);
  let is_infinite = (exponent_of(b) == 0) | !is_finite(a);
  let has_no_value = (is_zero & is_infinite) | is_nan(a) | is_nan(b);
  return bitcast<f32>(select(sign | select(INFINITY, 0u, is_zero), NAN, has_no_value));
}

fn rem_f32(a: f32, b: f32) -> f32 {
  if !is_finite(a) | is_nan(b) | (exponent_of(b) == 0) { return from_bits(NAN); }
  if size_of(a) < size_of(b) { return a; }
  var rest = u64(mantissa_of(a));
  for (var left = exponent_of(a) - exponent_of(b); left >= 0; left -= 32) {
    rest = (rest << u32(min(left, 32))) % u64(mantissa_of(b));
  }
  let whole = f32(halved(rest).x);
  let exponent = select(exponent_of(whole) + exponent_of(b) - 150, 0, rest == 0lu);
  return assembled(sign_of(a), exponent, mantissa_of(whole));
}

fn sqrt_f32(x: f32) -> f32 {
  if is_normal(x) { return select(sqrt(x), from_bits(NAN), sign_of(x) != 0u); }
  if is_finite(x) { return with_sign(0.0, sign_of(x)); }
  return select(x, from_bits(NAN), sign_of(x) != 0u);
}

// For `x` within ln 2 / 2 of zero.
fn small_expm1(x: f32) -> f32 {
  let high = 1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0));
  return x + exact(x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * high))));
}

// Of a sum, whose second term is the smaller.
fn exp_of_sum(high: f32, low: f32) -> f32 {
  if size_of(high) > 0x43000000u {
    return select(from_bits(select(INFINITY, 0u, sign_of(high) != 0u)), high, is_nan(high));
  }
  let twos = round((high + low) * LOG2_E);
  let y = 1.0 + exact(small_expm1(exact(high - twos * LN2_HIGH) + exact(low - twos * LN2_LOW)));
  return assembled(0u, exponent_of(y) + i32(twos), mantissa_of(y));
}

fn exp_f32(x: f32) -> f32 { return exp_of_sum(x, 0.0); }

fn expm1_f32(x: f32) -> f32 { return select(exp_f32(x) - 1.0, small_expm1(x), size_of(x) < 0x3eb17218u); }

// The logarithm of a positive normal number, as its first 12 bits and the rest.
fn long_log(x: f32) -> vec2<f32> {
  let is_high = mantissa_of(x) > 0xb504f3u;
  let twos = f32(exponent_of(x) - 127 + i32(is_high));
  let m = assembled(0u, 127 - i32(is_high), mantissa_of(x));
  // It is twice the inverse hyperbolic tangent of `s`.
  let above = exact(m - 1.0);
  let below = exact(m + 1.0);
  let s = above / below;
  let below_rest = exact(m - exact(leading(below) - 1.0));
  let s_rest = (exact(above - leading(s) * leading(below)) - leading(s) * below_rest) / below;
  let z = s * s;
  let tail = s * z * (2.0 / 3.0 + z * (2.0 / 5.0 + z * (2.0 / 7.0 + z * (2.0 / 9.0 + z * (2.0 / 11.0)))));
  let rest = exact(2.0 * s_rest + tail + twos * LN2_LOW);
  let high = leading(twos * LN2_HIGH + 2.0 * leading(s) + rest);
  return vec2(high, exact(exact(exact(twos * LN2_HIGH - high) + 2.0 * leading(s)) + rest));
}

fn log_f32(x: f32) -> f32 {
  if exponent_of(x) == 0 { return from_bits(SIGN | INFINITY); }
  if sign_of(x) != 0u { return from_bits(NAN); }
  let parts = long_log(x);
  return select(x, parts.x + parts.y, is_finite(x));
}

fn log1p_f32(x: f32) -> f32 {
  let sum = exact(1.0 + x);
  let lost = select(0.0, exact(x - exact(sum - 1.0)) / sum, is_normal(sum) & (size_of(x) < 0x4b000000u));
  return log_f32(sum) + lost;
}

fn pow_f32(x: f32, y: f32) -> f32 {
  if (size_of(y) == 0u) | (bitcast<u32>(x) == 0x3f800000u) { return 1.0; }
  if is_nan(x) | is_nan(y) { return from_bits(NAN); }
  let is_whole = size_of(y) >= 0x4b000000u || floor(y) == y;
  let is_odd = is_whole && size_of(y) < 0x4b800000u && (i32(y) & 1) == 1;
  let sign = select(0u, sign_of(x), is_odd);
  if size_of(x) == 0x3f800000u && is_whole { return with_sign(1.0, sign); }
  if !is_normal(x) | (size_of(y) >= 0x50000000u) {
    let grows = (size_of(x) > 0x3f800000u) == (sign_of(y) == 0u);
    return from_bits(sign | select(0u, INFINITY, grows));
  }
  if (sign_of(x) != 0u) & !is_whole { return from_bits(NAN); }
  // Squares and the like are exact where they can be.
  if is_whole & (y > 0.0) & (y <= 4.0) {
    let square = exact(x * x);
    return select(square * select(x, square, y == 4.0), select(x, square, y == 2.0), y <= 2.0);
  }
  let parts = long_log(x);
  let low = exact(exact(y - leading(y)) * parts.x + y * parts.y);
  return with_sign(exp_of_sum(exact(leading(y) * parts.x), low), sign);
}

// The sine of `|x|` and so many right angles. Large arguments are reduced by Payne and Hanek's method.
fn sine(x: f32, right_angles: u32) -> f32 {
  if !is_finite(x) { return from_bits(NAN); }
  var quadrant = right_angles;
  var r = abs(x);
  if r > 0.75 {
    // The bits of 2 / pi.
    var table = array(0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu);
    let first = u32(exponent_of(x) - 120);
    var terms: array<u64, 3>;
    each at < 3 {
      let both = joined(vec2(table[first / 32u + at + 1u], table[first / 32u + at]));
      terms[at] = ((both << (first % 32u)) >> 32u) * u64(mantissa_of(x));
    }
    // Right angles, with 62 bits after the point.
    let angle = (terms[0] << 32u) + terms[1] + (terms[2] >> 32u);
    let whole = (angle + (1lu << 61u)) >> 62u;
    quadrant += u32(whole);
    r = f32(bitcast<i64>(angle - (whole << 62u))) * (HALF_PI * 0x1p-62f);
  }
  let z = r * r;
  let odd = r + exact(r * z * (-1.0 / 6.0 + z * (1.0 / 120.0 + z * (-1.0 / 5040.0 + z * (1.0 / 362880.0)))));
  let high = -1.0 / 720.0 + z * (1.0 / 40320.0 + z * (-1.0 / 3628800.0));
  let even = 1.0 + exact(z * (-0.5 + z * (1.0 / 24.0 + z * high)));
  return bitcast<f32>(bitcast<u32>(select(odd, even, quadrant % 2u == 1u)) ^ ((quadrant & 2u) << 30u));
}

fn sin_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(sine(x, 0u)) ^ sign_of(x)); }
fn cos_f32(x: f32) -> f32 { return sine(x, 1u); }

fn atan_f32(x: f32) -> f32 {
  let size = bitcast<f32>(min(size_of(x), 0x60000000u));
  var r = size;
  var angle = 0.0;
  if size > 2.41421356 {
    r = -1.0 / size;
    angle = HALF_PI;
  } else if size > 0.41421356 {
    r = exact(size - 1.0) / (size + 1.0);
    angle = HALF_PI / 2.0;
  }
  var series = 0.0;
  each at < 8 {
    series = r * r * (1.0 / f32(17u - 2u * at) - series);
  }
  return select(with_sign(angle + exact(r - r * series), sign_of(x)), x, is_nan(x));
}

fn tanh_f32(x: f32) -> f32 {
  let grown = expm1_f32(2.0 * bitcast<f32>(min(size_of(x), 0x41200000u)));
  return select(with_sign(div_f32(grown, grown + 2.0), sign_of(x)), x, is_nan(x));
}

fn sigmoid_f32(x: f32) -> f32 {
  let small = exp_f32(with_sign(x, SIGN));
  return select(1.0, small, sign_of(x) != 0u) / (1.0 + small);
}

fn gelu_f32(x: f32) -> f32 { return x * exact(sigmoid_f32(x * (1.59576912 + 0.0713548163 * x * x))); }

fn erf_f32(x: f32) -> f32 {
  let size = bitcast<f32>(min(size_of(x), 0x40a00000u));
  let z = size * size;
  var series = 0.0;
  each at < 10 {
    const n = f32(10u - at);
    series = z * (1.0 / n) * (1.0 / (2.0 * n + 1.0) - series);
  }
  // Abramowitz and Stegun, 7.1.26.
  let t = 1.0 / (1.0 + 0.3275911 * size);
  let tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  let y = select(1.0 - tail * exp_f32(-z), 1.12837917 * (size - size * series), size < 1.0);
  return select(with_sign(y, sign_of(x)), x, is_nan(x));
}
