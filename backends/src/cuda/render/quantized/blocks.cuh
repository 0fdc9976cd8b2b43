
// Weights in blocks of bytes. `graph/src/blocks.rs` defines these, and their members are literals.
struct Field { u32 start, run, width; };
// A number for each group of a block: `least` plus that group's four bits of `steps`.
struct Member { u32 least; u64 steps; };
struct Packed { Member low_byte, low_shift, low_width, high_byte, high_shift, high_width; u32 flip; i32 offset; };
struct Blocks {
  u32 elements, bytes, group, factor, min_factor;
  // What the address of each block is a multiple of.
  u32 alignment;
  bool is_factor_f32, has_mins, is_non_linear;
  Field low, high;
  // What a quant is when it stands for zero.
  f32 zero;
  // The scale and the minimum of each group.
  Packed integers[2];
  const i8* non_linear;
};

// 32 activations as bytes, with the sum of each half.
struct alignas(16) Rounded { i32 words[8]; f32 scale, sums[2]; };

// Adds the products of four pairs of i8.
DEVICE i32 dot4(i32 a, i32 b, i32 sum) {
#if __CUDA_ARCH__ >= 610
  return __dp4a(a, b, sum);
#else
  EACH(e, 4) sum += (i8)(a >> 8 * e) * (i8)(b >> 8 * e);
  return sum;
#endif
}

// The `group`th of `count`, by four neighbouring threads. Whole warps call it.
DEVICE void round_group(const f32* x, u64 group, u64 count, f32 least, Rounded* to) {
  const u32 quarter = threadIdx.x % 4;
  f32 own[8], most = least, sum = 0;
  EACH(e, 8) own[e] = x[smaller(group, count - 1) * 32 + 8 * quarter + e];
  EACH(e, 8) most = larger(most, fabsf(own[e]));
  most = combine<Max, 4, 1, 32>(most);
  u32 words[2] = {};
  EACH(e, 8) {
    // What is not finite makes the sum NaN, and so reaches the result.
    const f32 quant = rintf(own[e] * (127 / most));
    sum += quant;
    words[e / 4] |= (u32)(u8)saturate<i8>(quant, -127, 127) << e % 4 * 8;
  }
  sum = combine<Sum, 2, 1, 32>(sum);
  if (group >= count) return;
  EACH(e, 2) to[group].words[2 * quarter + e] = words[e];
  if (quarter % 2 == 0) to[group].sums[quarter / 2] = sum;
  if (quarter == 0) to[group].scale = most / 127;
}

// A block of 256 rounds up to ROOM groups for itself. Kernels of one launch share the room.
template <int ROOM> DEVICE const Rounded* rounded_by_block(const f32* x, u32 count, f32 least) {
  __shared__ Rounded all[ROOM];
  for (u32 first = 0; first < count; first += 64) round_group(x, first + threadIdx.x / 4, count, least, all);
  __syncthreads();
  return all;
}

// The numbers of four elements, in the bytes of a word.
DEVICE u32 four_of(Field field, u32 alignment, const u8* block, u32 element) {
  if (field.width == 0) return 0;
  const u32 layer = element / field.run, layers = 8 / field.width, shift = layer % layers * field.width;
  const u8* at = block + field.start + layer / layers * field.run + element % field.run;
  if (field.run == 1) return (*at >> shift & 15) * 0x00204081 & 0x01010101;
  const u32 known = alignment | field.start | field.run;
  const u32 word = known % 16 == 0  ? load_pack<4>((const u32*)(at - element % 16)).at[element % 16 / 4]
                   : known % 4 == 0 ? *(const u32*)at
                                    : ((const u16*)at)[0] | (u32)((const u16*)at)[1] << 16;
  return word >> shift & ((1u << field.width) - 1) * 0x01010101;
}

// The quants of four elements of a block, as i8.
DEVICE i32 quants_of(const Blocks& format, const u8* block, u32 at) {
  const u32 bits = four_of(format.low, format.alignment, block, at) |
                   four_of(format.high, format.alignment, block, at) << format.low.width;
  u32 values = 0;
  if (format.is_non_linear) EACH(e, 4) values |= (u32)(u8)format.non_linear[bits >> 8 * e & 15] << 8 * e;
  return format.is_non_linear ? values : bits;
}

// An element is `scale * quant - offset`.
struct Factors { f32 scale, offset; };

DEVICE Factors factors_of(const Blocks& format, const u8* block, u32 at) {
  const auto of = [&](Member member) { return member.least + (u32)(member.steps >> at / format.group * 4 & 15); };
  const auto times = [&](u32 factor, int which) {
    const Packed own = format.integers[which];
    const u32 low = block[of(own.low_byte)] >> of(own.low_shift) & (1u << of(own.low_width)) - 1;
    const u32 high = block[of(own.high_byte)] >> of(own.high_shift) & (1u << of(own.high_width)) - 1;
    const u16* halves = (const u16*)(block + factor);
    const f32 number = format.is_factor_f32 ? __uint_as_float(halves[0] | (u32)halves[1] << 16) : widen(*(const f16*)halves);
    return number * (f32)((i32)((low | high << of(own.low_width)) ^ own.flip) + own.offset);
  };
  return {times(format.factor, 0), format.has_mins ? times(format.min_factor, 1) : 0};
}

// The weights that meet one `Rounded`.
struct Decoded { i32 words[8]; Factors factors[2]; };

DEVICE f32 group_product(const Blocks& format, const Decoded& w, const Rounded& x) {
  const bool has_halves = format.group < 32;
  i32 dots[2] = {};
  EACH(e, 8) dots[has_halves ? e / 4 : 0] = dot4(w.words[e], x.words[e], dots[has_halves ? e / 4 : 0]);
  f32 product = 0;
  EACH(half, (has_halves ? 2 : 1)) {
    const f32 sum = has_halves ? x.sums[half] : x.sums[0] + x.sums[1];
    product += w.factors[half].scale * ((f32)dots[half] - format.zero * sum) - w.factors[half].offset * sum;
  }
  return product * x.scale;
}

// Up to ROWS rows `x(m)` times one row of `k` weights, by a warp.
template <int ROWS, class Row, class Store>
DEVICE void warp_product(const Blocks& format, const u8* w, u32 k, u32 rows, Row x, Store store) {
  f32 sums[ROWS] = {};
  // A lane has the same part of each of its blocks.
  const u32 at = threadIdx.x * 32 % format.elements;
  _Pragma("unroll 2") for (u32 group = threadIdx.x % 32; group < k / 32; group += 32) {
    const u8* block = w + group / (format.elements / 32) * format.bytes;
    Decoded own;
    EACH(e, 8) own.words[e] = quants_of(format, block, at + 4 * e);
    EACH(half, 2) own.factors[half] = factors_of(format, block, at + 16 * half);
    EACH(m, ROWS) if (m < rows) sums[m] += group_product(format, own, x(m)[group]);
  }
  EACH(m, ROWS) if (m < rows) store(m, combine<Sum, 32, 1, 32>(sums[m]));
}

template <int ROWS, class W, class Row, class Store>
DEVICE void warp_product(const W* w, u32 k, u32 rows, Row x, Store store) {
  f32 sums[ROWS] = {};
  _Pragma("unroll 4") for (u32 at = threadIdx.x % 32; at < k; at += 32) {
    const f32 weight = widen(w[at]);
    EACH(m, ROWS) if (m < rows) sums[m] = fmaf(x(m)[at], weight, sums[m]);
  }
  EACH(m, ROWS) if (m < rows) store(m, combine<Sum, 32, 1, 32>(sums[m]));
}

// Up to 64 rows `x(m)` times up to 64 rows of weights, by 256 threads. Each weight is decoded once.
template <class Row, class Store>
DEVICE void block_product(const Blocks& format, Rows<u8> w, u32 k, u32 rows, u32 columns, Row x, Store store) {
  // The odd size keeps neighbours in different banks.
  __shared__ struct { Decoded weights; u32 gap; } right[64];
  __shared__ Rounded left[64];
  const u32 y = threadIdx.x / 16, z = threadIdx.x % 16, own = threadIdx.x / 4, quarter = threadIdx.x % 4;
  const u8* weights = w[smaller(own, columns - 1)];
  const Rounded* row = x(smaller(own, rows - 1));
  f32 sums[4][4] = {};
  for (u32 group = 0; group < k / 32; ++group) {
    Decoded& to = right[own].weights;
    const u8* block = weights + group / (format.elements / 32) * format.bytes;
    const u32 at = 32 * group % format.elements;
    EACH(e, 2) to.words[2 * quarter + e] = quants_of(format, block, at + 8 * quarter + 4 * e);
    if (quarter < 2) to.factors[quarter] = factors_of(format, block, at + 16 * quarter);
    if (quarter == 2) left[own] = row[group];
    __syncthreads();
    EACH(j, 4) {
      const Decoded decoded = right[z + 16 * j].weights;
      EACH(i, 4) if (16 * i < rows) sums[i][j] += group_product(format, decoded, left[y + 16 * i]);
    }
    __syncthreads();
  }
  EACH(i, 4) EACH(j, 4) if (y + 16 * i < rows && z + 16 * j < columns) store(y + 16 * i, z + 16 * j, sums[i][j]);
}

template <class W, class Row, class Store>
DEVICE void block_product(Rows<W> w, u32 k, u32 rows, u32 columns, Row x, Store store) {
  const auto left = [&](u32 m, u32 at) { return x(m)[at]; };
  const auto right = [&](u32 at, u32 n) { return widen(w[n][at]); };
  tile_product<f32, true, true>(0u, rows, columns, 0u, k, left, right, store);
}

// Each `most`th route to an expert leads a band: how many there are from it on, and then which.
DEVICE void find_band(const i64* choices, u32 routes, u32 route, bool is_here, u32 most, i32* band) {
  u32 earlier = 0, count = 0;
  for (u32 other = 0; other < route; ++other) earlier += choices[other] == choices[route];
  for (u32 other = route; is_here && earlier % most == 0 && other < routes && count < most; ++other) {
    if (choices[other] == choices[route]) band[++count] = other;
  }
  band[0] = count;
}
