
// A few rows `x` times a matrix of weights whose columns lie along memory. A warp has COLUMNS of
// them. Each lane asks for eight packs before it uses one, which keeps the memory busy.
template <int ROWS, int COLUMNS, class X, class W, class Store>
DEVICE void matvec_along(u64 thread, const X* x, u64 x_stride, const W* w, u64 w_stride, u32 n,
                         u32 k, Store store) {
  constexpr int N = 16 / sizeof(W), DEPTH = 8 / COLUMNS;
  const u32 lane = thread % 32, first = thread / 32 * COLUMNS;
  if (first >= n) return;
  f32 sums[ROWS][COLUMNS] = {};
  _Pragma("unroll 1") for (u32 start = 0; start < k; start += 32 * N * DEPTH) {
    Pack<W, N> weights[DEPTH][COLUMNS];
    EACH(d, DEPTH) EACH(c, COLUMNS) {
      const u32 at = smaller(start + (d * 32 + lane) * N, k - N);
      weights[d][c] = load_pack<N>(w + smaller(first + c, n - 1) * w_stride + at);
    }
    EACH(d, DEPTH) EACH(m, ROWS) {
      const u32 at = start + (d * 32 + lane) * N;
      const Pack<X, N> row = load_pack<N>(x + m * x_stride + smaller(at, k - N));
      EACH(c, COLUMNS) {
        f32 sum = sums[m][c];
        EACH(e, N) sum = fmaf(widen(row.at[e]), widen(weights[d][c].at[e]), sum);
        if (at < k) sums[m][c] = sum;
      }
    }
  }
  EACH(m, ROWS) EACH(c, COLUMNS) {
    const f32 sum = combine<Sum, 32, 1, 32>(sums[m][c]);
    if (lane == 0 && first + c < n) store(m, first + c, sum);
  }
}

// The same for weights whose rows lie along memory. A block of 256 has ACROSS packs of each.
template <int ROWS, int ACROSS, class X, class W, class Store>
DEVICE void matvec_across(u32 block, const X* x, u64 x_stride, const W* w, u64 w_stride, u32 n,
                          u32 k, Store store) {
  constexpr int N = 16 / sizeof(W), LANES = 256 / ACROSS, DEPTH = ROWS > 2 ? 4 : 8;
  const u32 lane = threadIdx.x / ACROSS, first = (block * ACROSS + threadIdx.x % ACROSS) * N;
  f32 sums[ROWS][N] = {};
  _Pragma("unroll 1") for (u32 start = lane; start < k; start += LANES * DEPTH) {
    Pack<W, N> weights[DEPTH];
    EACH(d, DEPTH) {
      weights[d] = load_pack<N>(w + smaller(start + d * LANES, k - 1) * w_stride + smaller(first, n - N));
    }
    EACH(d, DEPTH) EACH(m, ROWS) {
      const u32 at = start + d * LANES;
      const f32 factor = widen(x[m * x_stride + smaller(at, k - 1)]);
      EACH(e, N) if (at < k) sums[m][e] = fmaf(factor, widen(weights[d].at[e]), sums[m][e]);
    }
  }
  EACH(m, ROWS) EACH(e, N) {
    const f32 sum = combine<Sum, LANES, ACROSS, 256>(sums[m][e]);
    if (lane == 0 && first < n) store(m, first + e, sum);
  }
}

DEVICE f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
DEVICE f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

// One 64 by 64 tile of the sum over `first <= k < end` of `a(m, k) * b(k, n)`, by 256 threads. The
// flags say whether an operand's neighbours in memory lie along `k`.
template <class T, bool A_ALONG, bool B_ALONG, class I, class A, class B, class Store>
DEVICE void tile_product(I tile, I rows, I columns, I first, I end, A a, B b, Store store) {
  __shared__ T left[16][65], right[16][65];
  const I across = (columns + 63) / 64, top = tile / across * 64, side = tile % across * 64;
  const u32 y = threadIdx.x / 16, x = threadIdx.x % 16;
  T sums[4][4] = {};
  for (I start = first; start < end; start += 16) {
    _Pragma("unroll 1") for (u32 at = threadIdx.x; at < 1024; at += 256) {
      const u32 i = A_ALONG ? at % 16 : at / 64, m = A_ALONG ? at / 16 : at % 64;
      left[i][m] = start + i < end && top + m < rows ? a(top + m, start + i) : 0;
      const u32 j = B_ALONG ? at % 16 : at / 64, n = B_ALONG ? at / 16 : at % 64;
      right[j][n] = start + j < end && side + n < columns ? b(start + j, side + n) : 0;
    }
    __syncthreads();
    _Pragma("unroll 4") for (int k = 0; k < 16; ++k) {
      EACH(i, 4) EACH(j, 4) sums[i][j] = multiply_add(left[k][y + 16 * i], right[k][x + 16 * j], sums[i][j]);
    }
    __syncthreads();
  }
  EACH(i, 4) EACH(j, 4) {
    const I m = top + y + 16 * i, n = side + x + 16 * j;
    if (m < rows && n < columns) store(m, n, sums[i][j]);
  }
}
