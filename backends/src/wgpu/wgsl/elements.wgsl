// Functions of single elements, as `graph/src/op/elementwise.rs` defines them.
//
// A WGSL compiler may assume that no float is infinite or NaN, and may regroup any arithmetic. So such
// values are told by their bits, and `exact` hides a value from it.

const THREADS = 256u;
const SIGN = 0x80000000u;
const INFINITY = 0x7f800000u;
const NAN = 0x7fc00000u;

var<private> group: u32;
var<private> thread: u32;

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits ^ arguments.zero); }
fn exact(x: f32) -> f32 { return from_bits(bitcast<u32>(x)); }
fn size_of(x: f32) -> u32 { return bitcast<u32>(x) & ~SIGN; }
fn sign_of(x: f32) -> u32 { return bitcast<u32>(x) & SIGN; }
fn is_nan(x: f32) -> bool { return size_of(x) > INFINITY; }
fn is_finite(x: f32) -> bool { return size_of(x) < INFINITY; }
fn with_sign(x: f32, sign: u32) -> f32 { return bitcast<f32>(size_of(x) | sign); }

fn eq_f32(a: f32, b: f32) -> bool { return (a == b) & !is_nan(a) & !is_nan(b); }
fn lt_f32(a: f32, b: f32) -> bool { return (a < b) & !is_nan(a) & !is_nan(b); }
fn le_f32(a: f32, b: f32) -> bool { return (a <= b) & !is_nan(a) & !is_nan(b); }
fn max_f32(a: f32, b: f32) -> f32 { return select(b, a, lt_f32(b, a) | is_nan(a)); }
fn min_f32(a: f32, b: f32) -> f32 { return select(b, a, lt_f32(a, b) | is_nan(a)); }
fn add_f32(a: f32, b: f32) -> f32 { return exact(a + b); }
fn sub_f32(a: f32, b: f32) -> f32 { return exact(a - b); }
fn mul_f32(a: f32, b: f32) -> f32 { return exact(a * b); }
fn neg_f32(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ SIGN); }
fn abs_f32(x: f32) -> f32 { return with_sign(x, 0u); }
fn floor_f32(x: f32) -> f32 { return floor(x); }
fn round_f32(x: f32) -> f32 { return round(x); }

fn sign_f32(x: f32) -> f32 {
  return select(select(with_sign(1.0, sign_of(x)), 0.0, size_of(x) == 0u), x, is_nan(x));
}

// Mesa 22 gets it wrong when it compares a constant with a number that it knows was widened.
fn i32_to_i64(x: i32) -> i64 { return i64(x) ^ i64(arguments.zero); }
fn u32_to_u64(x: u32) -> u64 { return u64(x) ^ u64(arguments.zero); }

fn abs_i32(x: i32) -> i32 { return select(x, 0 - x, x < 0); }
fn abs_i64(x: i64) -> i64 { return select(x, 0li - x, x < 0li); }
fn abs_u64(x: u64) -> u64 { return x; }

fn div_i32(a: i32, b: i32) -> i32 {
  let is_plain = (b != 0) & (b != -1);
  return select(a * b, a / select(1, b, is_plain), is_plain);
}

fn div_i64(a: i64, b: i64) -> i64 {
  let is_plain = (b != 0li) & (b != -1li);
  return select(a * b, a / select(1li, b, is_plain), is_plain);
}

fn div_u64(a: u64, b: u64) -> u64 { return select(0lu, a / max(b, 1lu), b != 0lu); }

// Vulkan leaves `%` of a negative number undefined.
fn rem_i32(a: i32, b: i32) -> i32 { return select(0, a - div_i32(a, b) * b, b != 0); }
fn rem_i64(a: i64, b: i64) -> i64 { return select(0li, a - div_i64(a, b) * b, b != 0li); }
fn rem_u64(a: u64, b: u64) -> u64 { return a % max(b, 1lu); }

// The whole part of a size below 2^64. NVIDIA's own conversion gets the low word of large ones wrong.
fn whole_part(x: f32) -> u64 {
  let exponent = size_of(x) >> 23u;
  let mantissa = u64((size_of(x) << 8u) | SIGN) << 32u;
  return select(0lu, mantissa >> ((190u - exponent) & 63u), exponent >= 127u);
}

fn f32_to_u64(x: f32) -> u64 {
  let bits = bitcast<u32>(x);
  if bits > INFINITY { return 0lu; }
  if bits >= 0x5f800000u { return ~0lu; }
  return whole_part(x);
}

fn f32_to_i64(x: f32) -> i64 {
  if is_nan(x) { return 0li; }
  if size_of(x) >= 0x5f000000u { return bitcast<i64>(0x7ffffffffffffffflu + u64(sign_of(x) >> 31u)); }
  let size = bitcast<i64>(whole_part(x));
  return select(size, 0li - size, sign_of(x) != 0u);
}

fn f32_to_i32(x: f32) -> i32 {
  if is_nan(x) { return 0; }
  if size_of(x) >= 0x4f000000u { return bitcast<i32>(~SIGN + (sign_of(x) >> 31u)); }
  return i32(x);
}

fn joined(halves: vec2<u32>) -> u64 { return u64(halves.x) | (u64(halves.y) << 32u); }
fn halved(bits: u64) -> vec2<u32> { return vec2(u32(bits & 0xfffffffflu), u32(bits >> 32u)); }

// The 16-bit floats are kept as their bits.
fn bf16_to_f32(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn f32_to_bf16(x: f32) -> u32 {
  let bits = bitcast<u32>(x);
  return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, (bits >> 16u) | 0x40u, is_nan(x));
}

fn f16_to_f32(bits: u32) -> f32 {
  when HAS_F16 {
    return unpack2x16float(bits).x;
  }
  when !HAS_F16 {
    let size = bits & 0x7fffu;
    let normal = (size << 13u) + select(0x38000000u, 0x70000000u, size >= 0x7c00u);
    let wide = select(normal, bitcast<u32>(f32(size) * 0x1p-24f), size < 0x400u);
    return bitcast<f32>(wide | ((bits & 0x8000u) << 16u));
  }
}

// Hardware may round towards zero.
fn f32_to_f16(x: f32) -> u32 {
  let size = size_of(x);
  var bits = (size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u;
  if size < 0x38800000u { bits = u32(round(abs(x) * 0x1p24f)); }
  if size >= 0x47800000u { bits = select(0x7c00u, 0x7e00u, is_nan(x)); }
  return bits | (sign_of(x) >> 16u);
}

// `graph/src/random.rs`, in WGSL.
fn threefry(key: i64, counter: i64) -> vec2<u32> {
  let halves = halved(bitcast<u64>(key));
  var keys = vec3(halves, halves.x ^ halves.y ^ 0x1bd11bdau);
  var x = halved(bitcast<u64>(counter)) + halves;
  each block < 5 {
    let rotations = select(vec4(13u, 15u, 26u, 6u), vec4(17u, 29u, 16u, 24u), block % 2u == 1u);
    each turn < 4 {
      x.x += x.y;
      x.y = ((x.y << rotations[turn]) | (x.y >> (32u - rotations[turn]))) ^ x.x;
    }
    keys = keys.yzx;
    x += keys.xy + vec2(0u, block + 1u);
  }
  return x;
}

fn random_f32(key: i64, counter: i64) -> f32 { return f32(threefry(key, counter).y >> 8u) * 0x1p-24f; }
