// What rendered kernels call. It includes no header, so NVRTC needs no toolkit beside it.
// `graph/src/op/elementwise.rs` defines each function of elements.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

#define DEVICE static __device__ __forceinline__
#define EACH(e, count) _Pragma("unroll") for (int e = 0; e < count; ++e)

// Neighbours, moved by as few instructions as there can be.
template <class T, int N = 4> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  T at[N];
};

// As words, since the compiler would move narrow elements in several parts.
template <int N, class T> DEVICE Pack<T, N> load_pack(const T* from) {
  typedef Pack<u32, N * sizeof(T) / 4> Words;
  const Words words = *(const Words*)from;
  Pack<T, N> pack;
  memcpy(&pack, &words, sizeof pack);
  return pack;
}

// Signed overflow is undefined in C++, so integers wrap by way of their unsigned twins.
#define INTEGER(T, U)                                                                   \
  DEVICE T wrapping_add(T a, T b) { return (T)((U)a + (U)b); }                          \
  DEVICE T wrapping_sub(T a, T b) { return (T)((U)a - (U)b); }                          \
  DEVICE T wrapping_mul(T a, T b) { return (T)((U)a * (U)b); }                          \
  DEVICE T wrapping_neg(T x) { return (T)(0 - (U)x); }                                  \
  DEVICE bool is_minus_one(T x) { return (T)-1 < (T)1 && x == (T)-1; }                  \
  DEVICE T quotient(T a, T b) { return !b ? 0 : is_minus_one(b) ? wrapping_neg(a) : a / b; } \
  DEVICE T rest(T a, T b) { return !b || is_minus_one(b) ? 0 : a % b; }
INTEGER(i32, u32)
INTEGER(i64, u64)
INTEGER(u64, u64)

template <class T> DEVICE T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> DEVICE T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEVICE T sign(T x) { return x != x ? x : x == 0 ? (T)0 : x > 0 ? (T)1 : (T)-1; }

template <class T, class F> DEVICE T saturate(F x, T low, T high) {
  return x != x ? (T)0 : x <= (F)low ? low : x >= (F)high ? high : (T)x;
}

DEVICE f32 exponential(f32 x) { return expf(x); }
DEVICE f64 exponential(f64 x) { return exp(x); }
template <class T> DEVICE T sigmoid(T x) { return (T)1 / ((T)1 + exponential(-x)); }

DEVICE f32 widen(f32 x) { return x; }
DEVICE f32 widen(i8 x) { return x; }
DEVICE f32 widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }

#if __CUDA_ARCH__ >= 800
DEVICE f32 widen(f16 x) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

DEVICE bf16 to_bf16(f32 x) {
  bf16 rounded;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  return rounded;
}

DEVICE f16 to_f16(f32 x) {
  f16 rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  return rounded;
}
#else
DEVICE f32 widen(f16 x) {
  const u32 sign = (u32)(x.bits & 0x8000) << 16, size = (u32)(x.bits & 0x7fff) << 13;
  if (size >= 0x0f800000) return __uint_as_float(sign | size | 0x7f800000);
  return __uint_as_float(sign | __float_as_uint(__uint_as_float(size) * 0x1p112f));
}

DEVICE bf16 to_bf16(f32 x) {
  const u32 bits = __float_as_uint(x);
  return {(u16)(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

DEVICE f16 to_f16(f32 x) {
  const u32 sign = __float_as_uint(x) >> 16 & 0x8000, size = __float_as_uint(x) & 0x7fffffff;
  if (size >= 0x47800000) return {(u16)(sign | (x != x ? 0x7e00 : 0x7c00))};
  // Beside one half, the last place of an f32 is that of a subnormal f16.
  if (size < 0x38800000) return {(u16)(sign | __float_as_uint(__uint_as_float(size) + 0.5f))};
  return {(u16)(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13)};
}
#endif

DEVICE void put(f32& to, f32 x) { to = x; }
DEVICE void put(f16& to, f32 x) { to = to_f16(x); }
DEVICE void put(bf16& to, f32 x) { to = to_bf16(x); }

// `graph/src/random.rs`, in C++.
DEVICE u64 threefry(u64 key, u64 counter) {
  const u32 keys[3] = {(u32)key, (u32)(key >> 32), (u32)key ^ (u32)(key >> 32) ^ 0x1BD11BDA};
  const int rotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  u32 x0 = (u32)counter + keys[0], x1 = (u32)(counter >> 32) + keys[1];
  EACH(block, 5) {
    EACH(step, 4) {
      const int by = rotations[block % 2][step];
      x0 += x1;
      x1 = (x1 << by | x1 >> (32 - by)) ^ x0;
    }
    x0 += keys[(block + 1) % 3];
    x1 += keys[(block + 2) % 3] + block + 1;
  }
  return x0 | (u64)x1 << 32;
}
DEVICE f32 draw(i64 key, i64 counter) { return (threefry(key, counter) >> 40) * 0x1p-24f; }

// Inlined, these make a model's initial weights take ten times as long to compile.
#define OUTLINED static __device__ __noinline__
OUTLINED f32 uniform_f32(i64 key, i64 counter) { return draw(key, counter); }
OUTLINED f64 uniform_f64(i64 key, i64 counter) { return (threefry(key, counter) >> 11) * 0x1p-53; }
OUTLINED f32 cosinef(f32 x) { return cosf(x); }
OUTLINED f64 cosine(f64 x) { return cos(x); }

struct Sum {
  DEVICE f32 of(f32 a, f32 b) { return a + b; }
  DEVICE f64 of(f64 a, f64 b) { return a + b; }
  template <class T> DEVICE T of(T a, T b) { return wrapping_add(a, b); }
};
struct Max { template <class T> DEVICE T of(T a, T b) { return larger(a, b); } };
struct Min { template <class T> DEVICE T of(T a, T b) { return smaller(a, b); } };

// Combines `x` among groups of LANES threads that lie APART from each other, in a fixed order. All
// THREADS of the block call it, and all members of a group get its result. Each is a power of two.
template <class By, int LANES, int APART, int THREADS, class T> DEVICE T combine(T x) {
  _Pragma("unroll") for (int bit = APART; bit < APART * LANES && bit < 32; bit *= 2) {
    x = By::of(x, (T)__shfl_xor_sync(0xffffffff, x, bit));
  }
  if constexpr (APART * LANES > 32 && LANES > 1) {
    __shared__ T parts[THREADS];
    const int span = APART * LANES, step = APART < 32 ? 32 : APART;
    const int first = threadIdx.x / span * span + threadIdx.x % step;
    parts[threadIdx.x] = x;
    __syncthreads();
    x = parts[first];
    for (int other = step; other < span; other += step) x = By::of(x, parts[first + other]);
    __syncthreads();
  }
  return x;
}

// A launch may hold several kernels, so each is told its `block`.
#define THREAD ((u64)block * blockDim.x + threadIdx.x)

// How many of the sorted `keys` are below `key`.
DEVICE u64 count_below(const u64* keys, u64 count, u64 key) {
  u64 low = 0;
  while (low < count) {
    const u64 middle = (low + count) / 2;
    if (keys[middle] < key) low = middle + 1; else count = middle;
  }
  return low;
}

// One pass of a merge sort over lists of `count` distinct keys: each `ways` sorted runs become one.
DEVICE void merge_runs(u64 i, const u64* from, u64* to, u64 total, u64 count, u64 run, u64 ways) {
  if (i >= total) return;
  const u64 first = i - i % count % (run * ways);
  const u64 end = smaller(first + run * ways, i - i % count + count);
  u64 place = first;
  for (u64 start = first; start < end; start += run) {
    place += count_below(from + start, smaller(run, end - start), from[i]);
  }
  to[place] = from[i];
}
