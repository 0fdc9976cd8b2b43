// f64 in software, on its bits. Metal has none, and optimizers work out their rates in it. Arithmetic
// and casts round as IEEE 754 says, but subnormal numbers are zero.

const SIGN_64 = 0x8000000000000000lu;
const INFINITY_64 = 0x7ff0000000000000lu;
const NAN_64 = 0x7ff8000000000000lu;
const ONE_64 = 0x3ff0000000000000lu;
const LN2_HIGH_64 = 0x3fe62e42fee00000lu;
const LN2_LOW_64 = 0x3dea39ef35793c76lu;

fn abs_f64(x: u64) -> u64 { return x & ~SIGN_64; }
fn neg_f64(x: u64) -> u64 { return x ^ SIGN_64; }
fn exponent_64(x: u64) -> i32 { return i32(halved(abs_f64(x) >> 52u).x); }
fn is_zero_64(x: u64) -> bool { return exponent_64(x) == 0; }
fn is_finite_64(x: u64) -> bool { return abs_f64(x) < INFINITY_64; }
fn is_nan_64(x: u64) -> bool { return abs_f64(x) > INFINITY_64; }

// With its leading one in the highest bit.
fn mantissa_64(x: u64) -> u64 { return select((x << 11u) | SIGN_64, 0lu, is_zero_64(x)); }

// The nearest to `mantissa * 2^(exponent - 1086)`.
fn nearest_64(sign: u64, exponent: i32, mantissa: u64) -> u64 {
  let halves = halved(mantissa);
  let zeros = select(countLeadingZeros(halves.y), 32u + countLeadingZeros(halves.x), halves.y == 0u);
  let own = exponent - i32(zeros);
  if (mantissa == 0lu) | (own < 1) { return sign; }
  let all = mantissa << zeros;
  let carry = ((all & 0x7fflu) + 0x3fflu + ((all >> 11u) & 1lu)) >> 11u;
  return sign | min((u64(u32(min(own, 2047) - 1)) << 52u) + (all >> 11u) + carry, INFINITY_64);
}

// Numbers in their order.
fn rank_64(x: u64) -> i64 {
  let size = bitcast<i64>(select(abs_f64(x), 0lu, is_zero_64(x)));
  return select(size, -size, x >= SIGN_64);
}

fn eq_f64(a: u64, b: u64) -> bool { return (rank_64(a) == rank_64(b)) & !is_nan_64(a); }
fn lt_f64(a: u64, b: u64) -> bool { return (rank_64(a) < rank_64(b)) & !is_nan_64(a) & !is_nan_64(b); }
fn le_f64(a: u64, b: u64) -> bool { return lt_f64(a, b) | eq_f64(a, b); }
fn max_f64(a: u64, b: u64) -> u64 { return select(b, a, lt_f64(b, a) | is_nan_64(a)); }
fn min_f64(a: u64, b: u64) -> u64 { return select(b, a, lt_f64(a, b) | is_nan_64(a)); }

fn sign_f64(x: u64) -> u64 {
  return select(select((x & SIGN_64) | ONE_64, 0lu, is_zero_64(x)), x, is_nan_64(x));
}

fn add_f64(a: u64, b: u64) -> u64 {
  let large = select(a, b, abs_f64(a) < abs_f64(b));
  let small = a ^ b ^ large;
  if !is_finite_64(large) { return select(large, NAN_64, small == neg_f64(large)); }
  let apart = u32(min(exponent_64(large) - exponent_64(small), 63));
  let whole = mantissa_64(small) >> 1u;
  let term = (whole >> apart) | u64(((whole >> apart) << apart) != whole);
  let first = mantissa_64(large) >> 1u;
  let sum = select(first + term, first - term, (a ^ b) >= SIGN_64);
  return nearest_64(select(large, a & b, sum == 0lu) & SIGN_64, exponent_64(large) + 1, sum);
}

fn sub_f64(a: u64, b: u64) -> u64 { return add_f64(a, neg_f64(b)); }

fn mul_f64(a: u64, b: u64) -> u64 {
  let sign = (a ^ b) & SIGN_64;
  if !is_finite_64(a) | !is_finite_64(b) {
    return select(sign | INFINITY_64, NAN_64, is_nan_64(a) | is_nan_64(b) | is_zero_64(a) | is_zero_64(b));
  }
  let x = vec2<u64>(halved(mantissa_64(a)));
  let y = vec2<u64>(halved(mantissa_64(b)));
  let low = x.x * y.x;
  let inner = x.y * y.x + (low >> 32u);
  let middle = x.x * y.y + (inner & 0xfffffffflu);
  let high = x.y * y.y + (inner >> 32u) + (middle >> 32u);
  let is_inexact = ((low | middle) << 32u) != 0lu;
  return nearest_64(sign, exponent_64(a) + exponent_64(b) - 1022, high | u64(is_inexact));
}

fn div_f64(a: u64, b: u64) -> u64 {
  let sign = (a ^ b) & SIGN_64;
  let is_zero = is_zero_64(a) | !is_finite_64(b);
  let is_infinite = is_zero_64(b) | !is_finite_64(a);
  if (is_zero & is_infinite) | is_nan_64(a) | is_nan_64(b) { return NAN_64; }
  if is_zero | is_infinite { return sign | select(INFINITY_64, 0lu, is_zero); }
  let divisor = mantissa_64(b) >> 11u;
  var rest = mantissa_64(a) >> 11u;
  var quotient = 0lu;
  for (var bit = 0u; bit < 57u; bit++) {
    let fits = rest >= divisor;
    quotient = (quotient << 1u) | u64(fits);
    rest = select(rest, rest - divisor, fits) << 1u;
  }
  return nearest_64(sign, exponent_64(a) - exponent_64(b) + 1030, quotient | u64(rest != 0lu));
}

fn sqrt_f64(x: u64) -> u64 {
  if is_zero_64(x) { return x & SIGN_64; }
  if x >= INFINITY_64 { return select(NAN_64, x, x == INFINITY_64); }
  var digits = mantissa_64(x) >> u32(exponent_64(x) & 1);
  var rest = 0lu;
  var root = 0lu;
  for (var bit = 0u; bit < 56u; bit++) {
    rest = (rest << 2u) | (digits >> 62u);
    digits <<= 2u;
    let trial = (root << 2u) | 1lu;
    root = (root << 1u) | u64(rest >= trial);
    rest = select(rest, rest - trial, rest >= trial);
  }
  return nearest_64(0lu, (exponent_64(x) + 1023) / 2 + 8, root | u64(rest != 0lu));
}

fn round_f64(x: u64) -> u64 {
  const WHOLE = 0x4330000000000000lu;
  return select((x & SIGN_64) | sub_f64(add_f64(abs_f64(x), WHOLE), WHOLE), x, abs_f64(x) >= WHOLE);
}

fn floor_f64(x: u64) -> u64 {
  let near = round_f64(x);
  return select(near, sub_f64(near, ONE_64), lt_f64(x, near));
}

fn u64_to_f64(x: u64) -> u64 { return nearest_64(0lu, 1086, x); }

fn i64_to_f64(x: i64) -> u64 {
  return nearest_64(bitcast<u64>(x) & SIGN_64, 1086, bitcast<u64>(abs_i64(x)));
}

fn f64_to_u64(x: u64) -> u64 {
  if (x > INFINITY_64) | (x < ONE_64) { return 0lu; }
  return select(mantissa_64(x) >> u32(clamp(1086 - exponent_64(x), 0, 63)), ~0lu, exponent_64(x) > 1086);
}

fn f64_to_i64(x: u64) -> i64 {
  let size = min(f64_to_u64(abs_f64(x)), ~SIGN_64 + (x >> 63u));
  return bitcast<i64>(select(size, 0lu - size, x >= SIGN_64));
}

fn f32_to_f64(x: f32) -> u64 {
  let sign = u64(sign_of(x)) << 32u;
  if !is_finite(x) { return select(sign | INFINITY_64, NAN_64, is_nan(x)); }
  return sign | select((u64(size_of(x)) << 29u) + (896lu << 52u), 0lu, exponent_of(x) == 0);
}

fn f64_to_f32(x: u64) -> f32 {
  if is_nan_64(x) { return from_bits(NAN); }
  let all = mantissa_64(x) >> 1u;
  let mantissa = (all + 0x3ffffffffflu + ((all >> 39u) & 1lu)) >> 39u;
  return assembled(halved(x).y & SIGN, exponent_64(x) - 896, halved(mantissa).x);
}

fn random_f64(key: i64, counter: i64) -> u64 {
  return nearest_64(0lu, 1033, joined(threefry(key, counter)) >> 11u);
}

// `x` less a whole multiple of a constant that has two parts.
fn reduced_64(x: u64, times: u64, high: u64, low: u64) -> u64 {
  return sub_f64(sub_f64(x, mul_f64(times, high)), mul_f64(times, low));
}

fn exp_f64(x: u64) -> u64 {
  if exponent_64(x) > 1032 { return select(select(INFINITY_64, 0lu, x >= SIGN_64), x, is_nan_64(x)); }
  let twos = i32(round(f64_to_f32(x) * LOG2_E));
  let r = reduced_64(x, i64_to_f64(i32_to_i64(twos)), LN2_HIGH_64, LN2_LOW_64);
  var y = ONE_64;
  for (var n = 13lu; n > 0lu; n -= 1lu) {
    y = add_f64(ONE_64, div_f64(mul_f64(r, y), u64_to_f64(n)));
  }
  return nearest_64(0lu, exponent_64(y) + twos, mantissa_64(y));
}

fn log_f64(x: u64) -> u64 {
  if is_zero_64(x) { return SIGN_64 | INFINITY_64; }
  if x >= INFINITY_64 { return select(NAN_64, x, x == INFINITY_64); }
  let is_high = i32(mantissa_64(x) > 0xb504f333f9de6484lu);
  let m = nearest_64(0lu, 1023 - is_high, mantissa_64(x));
  let s = div_f64(sub_f64(m, ONE_64), add_f64(m, ONE_64));
  var series = 0lu;
  for (var n = 11lu; n > 0lu; n -= 1lu) {
    series = add_f64(div_f64(0x4000000000000000lu, u64_to_f64(2lu * n - 1lu)), mul_f64(mul_f64(s, s), series));
  }
  let twos = i64_to_f64(i32_to_i64(exponent_64(x) - 1023 + is_high));
  return add_f64(mul_f64(twos, LN2_HIGH_64), add_f64(mul_f64(twos, LN2_LOW_64), mul_f64(s, series)));
}

// As exact as a change of `x` or `y` in the last place allows.
fn pow_f64(x: u64, y: u64) -> u64 {
  if is_zero_64(y) | (x == ONE_64) { return ONE_64; }
  if is_nan_64(x) | is_nan_64(y) { return NAN_64; }
  let is_whole = round_f64(y) == y;
  var count = f64_to_u64(abs_f64(y));
  if is_whole & (count < (1lu << 53u)) {
    var square = x;
    var product = ONE_64;
    if y >= SIGN_64 { square = div_f64(ONE_64, x); }
    for (; count > 0lu; count >>= 1u) {
      product = select(product, mul_f64(product, square), (count & 1lu) == 1lu);
      square = mul_f64(square, square);
    }
    return product;
  }
  if (x >= SIGN_64) & is_finite_64(x) & !is_zero_64(x) & !is_whole { return NAN_64; }
  return select(exp_f64(mul_f64(y, log_f64(abs_f64(x)))), ONE_64, abs_f64(x) == ONE_64);
}

// As exact as a change of `x` in the last place allows.
fn sine_64(x: u64, right_angles: i64) -> u64 {
  if !is_finite_64(x) { return NAN_64; }
  var r = x;
  var quadrant = right_angles;
  while abs_f64(r) > 0x3fe999999999999alu {
    let whole = round_f64(mul_f64(r, 0x3fe45f306dc9c883lu));
    r = reduced_64(r, whole, 0x3ff921fb54400000lu, 0x3dd0b4611a626331lu);
    quadrant += f64_to_i64(whole) & 3li;
  }
  let is_even = (quadrant & 1li) == 1li;
  var y = ONE_64;
  for (var n = select(19lu, 18lu, is_even); n > 1lu; n -= 2lu) {
    y = sub_f64(ONE_64, div_f64(mul_f64(mul_f64(r, r), y), u64_to_f64(n * (n - 1lu))));
  }
  return mul_f64(select(r, ONE_64, is_even), y) ^ (bitcast<u64>(quadrant & 2li) << 62u);
}

fn sin_f64(x: u64) -> u64 { return sine_64(x, 0li); }
fn cos_f64(x: u64) -> u64 { return sine_64(x, 1li); }
