// Weights in blocks of bytes, as `graph/src/blocks.rs` defines them. A shader gives the format as
// constants, and the bytes as `word(at)` or `quad(at)`. A *slice* is 32 elements of a block.

// Activations as bytes, with the sum of each half.
struct Rounded { halves: array<vec4<u32>, 2>, sums: vec2<f32>, scale: f32 }

// The quants of a slice as bytes. An element of a half is `scale * quant - offset`.
struct Decoded { halves: array<vec4<u32>, 2>, scales: vec2<f32>, offsets: vec2<f32> }

fn bits_at(byte: u32, shift: u32, width: u32) -> u32 {
  return (word(byte / 4u) >> (byte % 4u * 8u + shift)) & ((1u << width) - 1u);
}

fn sixteen_bytes(first: u32) -> vec4<u32> {
  when HAS_QUADS {
    return quad(first / 4u);
  }
  when !HAS_QUADS {
    let at = first / 4u;
    var words = vec4(word(at), word(at + 1u), word(at + 2u), word(at + 3u));
    when !HAS_WORDS {
      let next = vec4(words.yzw, word((first + 15u) / 4u));
      words = select(words, (words >> vec4(16u)) | (next << vec4(16u)), first % 4u == 2u);
    }
    return words;
  }
}

// The numbers of 16 elements, a byte each. A field is its start, its run and its width.
fn sixteen_of(field: vec3<u32>, block: u32, element: u32) -> vec4<u32> {
  if field.z == 0u { return vec4<u32>(); }
  if field.y == 1u {
    let bits = vec4(bits_at(block + field.x + element / 8u, 0u, 16u)) >> vec4(0u, 4u, 8u, 12u);
    return ((bits & vec4(15u)) * 0x00204081u) & vec4(0x01010101u);
  }
  let layer = element / field.y;
  let layers = 8u / field.z;
  let bytes = sixteen_bytes(block + field.x + layer / layers * field.y + element % field.y);
  return (bytes >> vec4(layer % layers * field.z)) & vec4(((1u << field.z) - 1u) * 0x01010101u);
}

fn non_linear(quants: u32) -> u32 {
  var table = NON_LINEAR;
  var values = 0u;
  each e < 4 {
    let quant = (quants >> (8u * e)) & 15u;
    values |= ((table[quant / 4u] >> (quant % 4u * 8u)) & 255u) << (8u * e);
  }
  return values;
}

// A least value, and four bits for each group that are added to it.
fn member(steps: vec3<u32>, number: u32) -> u32 {
  return steps.x + ((select(steps.y, steps.z, number >= 8u) >> (number % 8u * 4u)) & 15u);
}

// The scale or the minimum of a group, from the byte, shift and width of its low and its high bits.
fn integer(members: array<vec3<u32>, 6>, flip: u32, block: u32, number: u32) -> i32 {
  let width = member(members[2], number);
  let low = bits_at(block + member(members[0], number), member(members[1], number), width);
  let high = bits_at(block + member(members[3], number), member(members[4], number), member(members[5], number));
  return i32((low | (high << width)) ^ flip);
}

fn factor(byte: u32) -> f32 {
  when IS_FACTOR_F32 {
    return bitcast<f32>(word(byte / 4u));
  }
  when !IS_FACTOR_F32 {
    return f16_to_f32(bits_at(byte, 0u, 16u));
  }
}

fn decode(block: u32, slice: u32) -> Decoded {
  var own: Decoded;
  each side < 2 {
    let element = 32u * slice + 16u * side;
    var quants = sixteen_of(LOW, block, element) | (sixteen_of(HIGH, block, element) << vec4(LOW.z));
    when IS_NON_LINEAR {
      quants = vec4(non_linear(quants.x), non_linear(quants.y), non_linear(quants.z), non_linear(quants.w));
    }
    own.halves[side] = quants;
    let number = slice * (32u / GROUP) + side * 16u / GROUP;
    own.scales[side] = factor(block + FACTOR) * f32(integer(SCALES, SCALES_FLIP, block, number) - SCALES_ZERO);
    when HAS_MINS {
      own.offsets[side] = factor(block + MIN_FACTOR) * f32(integer(MINS, MINS_FLIP, block, number) - MINS_ZERO);
    }
  }
  return own;
}

fn dequantize() {
  let slice = group * THREADS + thread;
  if slice >= COUNT { return; }
  let own = decode(slice / SLICES * BYTES, slice % SLICES);
  each side < 2 {
    each e < 4 {
      let quants = vec4<f32>(unpack4xI8(own.halves[side][e])) - f32(ZERO);
      put(0u, slice, 16u * side + 4u * e, own.scales[side] * quants - own.offsets[side]);
    }
  }
}

// 32 elements of a row. What is not finite reaches the result through the scale.
fn round_slice(source: u32, row: u32, first: u32) -> Rounded {
  var x: array<vec4<f32>, 8>;
  var sizes = vec4(MIN_ACTIVATION);
  each at < 8 {
    x[at] = rows(source, row, first + 4u * at);
    sizes = max(sizes, bitcast<vec4<u32>>(x[at]) & vec4(~SIGN));
  }
  let most = bitcast<f32>(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
  let inverse = div_f32(127.0, most);
  var own: Rounded;
  each at < 8 {
    let quants = round(x[at] * inverse);
    own.halves[at / 4u][at % 4u] = pack4xI8(vec4<i32>(quants));
    own.sums[at / 4u] += dot(quants, vec4(1.0));
  }
  own.scale = div_f32(most, 127.0);
  return own;
}

// The rows as the products with blocks see them.
fn round_rows() {
  let slice = group * THREADS + thread;
  if slice >= COUNT { return; }
  let own = round_slice(0u, slice, 0u);
  each at < 8 {
    put(0u, slice, 4u * at, vec4<f32>(unpack4xI8(own.halves[at / 4u][at % 4u])) * own.scale);
  }
}

fn slice_product(w: Decoded, x: Rounded) -> f32 {
  var dots = vec2<i32>();
  each side < 2 {
    each e < 4 {
      dots[side] += dot4I8Packed(w.halves[side][e], x.halves[side][e]);
    }
  }
  return (dot(w.scales, vec2<f32>(dots) - f32(ZERO) * x.sums) - dot(w.offsets, x.sums)) * x.scale;
}

var<workgroup> rounded: array<Rounded, ROWS * ROOM>;

// As `matvec`. A workgroup rounds the rows itself, ROOM slices at a time, which saves a dispatch.
fn matvec_on_blocks() {
  let band = group / GROUPS_PER_BAND;
  let matrix = matrix_of(band);
  var sums: array<f32, ROWS * COLUMNS>;
  for (var first = 0u; first < K / 32u; first += ROOM) {
    if first > 0u { workgroupBarrier(); }
    for (var at = thread; at < ROWS * ROOM; at += THREADS) {
      rounded[at] = round_slice(source_of(band), at / ROOM, 32u * (first + at % ROOM));
    }
    workgroupBarrier();
    for (var at = thread % LANES; at < min(ROOM, K / 32u - first); at += LANES) {
      each c < COLUMNS {
        let output = matrix * N + min(first_output() + c, N - 1u);
        let w = decode((output * (K / 32u / SLICES) + (first + at) / SLICES) * BYTES, thread % SLICES);
        each m < ROWS {
          sums[m * COLUMNS + c] += slice_product(w, rounded[m * ROOM + at]);
        }
      }
    }
  }
  put_outputs(band, sums);
}
