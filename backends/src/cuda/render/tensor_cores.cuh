
// Products of 16-bit floats on the tensor cores of sm_80 and later, by blocks of four warps.
//
// A warp holds some rows of a matrix in registers, 16 to a fragment, and multiplies them with tiles
// of other rows in shared memory. Of each 8 by 8 square, lane `l` has two neighbours: row `l / 4`,
// from column `l % 4 * 2` on. "Matrix Fragments for mma.m16n8k16" in the PTX manual has the rest.

// The emulator of the tests has its own of these.
#ifdef __CUDA_ARCH__
DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

#define MMA(type)                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                       \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                    \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <bool IS_BF16> DEVICE void mma(f32 (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (IS_BF16) MMA("bf16"); else MMA("f16");
}

// Four squares, whose rows the lanes point to in order.
#define LDMATRIX(how)                                                                      \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
               : "r"(shared_address(row))                                                  \
               : "memory")
template <bool TRANSPOSES> DEVICE void load_squares(u32 (&to)[4], const void* row) {
  if constexpr (TRANSPOSES) LDMATRIX(".trans"); else LDMATRIX("");
}

// Starts to fill 16 bytes of shared memory, with zeros unless `is_inside`.
DEVICE void copy_async(void* to, const void* from, bool is_inside) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(from), "r"(is_inside ? 16 : 0)
               : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE f32 fast_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#endif

template <class T> constexpr bool is_bf16 = false;
template <> constexpr bool is_bf16<bf16> = true;

template <class T> DEVICE u32 round_pair(f32 first, f32 second) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  if constexpr (is_bf16<T>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  T pair[2];
  put(pair[0], first);
  put(pair[1], second);
  return pair[0].bits | (u32)pair[1].bits << 16;
#endif
}

DEVICE u32 lane_row() { return threadIdx.x % 32 / 4; }
DEVICE u32 lane_column() { return threadIdx.x % 4 * 2; }

// `16 * M` rows of WIDTH elements, a multiple of 8, as left operands.
template <class T, int M, int WIDTH> struct Fragments {
  u32 at[M][(WIDTH + 15) / 16][4];
};

// Sums of `16 * M` rows. `at[m][n][e]` is in row `16 * m + e / 2 * 8` and column `8 * n + e % 2`,
// counted from the lane's own.
template <int M, int WIDTH> struct Sums {
  f32 at[M][(WIDTH + 15) / 16 * 2][4];
};

// The padding puts the rows of a square into different banks.
template <class T, int ROWS, int WIDTH> struct alignas(16) Tile {
  T at[ROWS][(WIDTH + 15) / 16 * 16 + 8];
};

// Rows from `first` on. Those from `end` on repeat the last.
template <int M, int WIDTH, class T>
DEVICE Fragments<T, M, WIDTH> load_fragments(Rows<T> rows, u32 first, u32 end) {
  Fragments<T, M, WIDTH> own;
  EACH(m, M) EACH(k, (WIDTH + 15) / 16) EACH(e, 4) {
    const T* row = rows[smaller(first + 16 * m + e % 2 * 8 + lane_row(), end - 1)];
    const int column = 16 * k + e / 2 * 8;
    own.at[m][k][e] = column < WIDTH ? *(const u32*)(row + column + lane_column()) : 0;
  }
  return own;
}

// Stores the rows before `end`, each times its factor.
template <class T, int M, int WIDTH>
DEVICE void store_sums(Rows<T> rows, u32 first, u32 end, const Sums<M, WIDTH>& sums,
                       const f32 (&factors)[M][2]) {
  EACH(m, M) EACH(half, 2) {
    const u32 row = first + 16 * m + 8 * half + lane_row();
    if (row >= end) continue;
    EACH(n, WIDTH / 8) {
      Pack<T, 2> pair;
      EACH(e, 2) put(pair.at[e], sums.at[m][n][2 * half + e] * factors[m][half]);
      *(Pack<T, 2>*)(rows[row] + 8 * n + lane_column()) = pair;
    }
  }
}

// Rows from `end` on are zeros.
template <class T, int ROWS, int WIDTH>
DEVICE void fetch(Tile<T, ROWS, WIDTH>& tile, Rows<T> rows, u32 first, u32 end) {
  constexpr u32 PACKS = (WIDTH + 15) / 16 * 2;
  EACH(turn, (ROWS * PACKS + 127) / 128) {
    const u32 at = turn * 128 + threadIdx.x, row = at / PACKS, column = at % PACKS * 8;
    const bool is_inside = first + row < end && (WIDTH % 16 == 0 || column < WIDTH);
    if (ROWS * PACKS % 128 != 0 && row >= ROWS) continue;
    copy_async(&tile.at[row][column], is_inside ? rows[first + row] + column : rows[0], is_inside);
  }
}

// Shows `visit` the rows `first..end` of two matrices a tile at a time, while the next arrives.
template <int ROWS, int A, int B, class T, class Visit>
DEVICE void for_each_tile(Rows<T> a, Rows<T> b, u32 first, u32 end, Visit visit) {
  __shared__ Tile<T, ROWS, A> of_a[2];
  __shared__ Tile<T, ROWS, B> of_b[2];
  const auto prefetch = [&](u32 at, int slot) {
    if (at >= end) return;
    fetch(of_a[slot], a, at, end);
    fetch(of_b[slot], b, at, end);
  };
  prefetch(first, 0);
  _Pragma("unroll 1") for (u32 at = first, slot = 0; at < end; at += ROWS, slot ^= 1) {
    wait_for_copies();
    // This tile is whole, and no warp still reads the one before.
    __syncthreads();
    prefetch(at + ROWS, slot ^ 1);
    visit(at, of_a[slot], of_b[slot]);
  }
}

// The dot product of each own row with each row of the tile.
template <class T, int M, int ROWS, int WIDTH>
DEVICE Sums<M, ROWS> dots(const Fragments<T, M, WIDTH>& own, const Tile<T, ROWS, WIDTH>& tile) {
  Sums<M, ROWS> sums = {};
  const u32 lane = threadIdx.x % 32;
  EACH(k, (WIDTH + 15) / 16) EACH(n, ROWS / 16) {
    u32 b[4];
    load_squares<false>(b, &tile.at[16 * n + lane / 16 * 8 + lane % 8][16 * k + lane / 8 % 2 * 8]);
    EACH(m, M) EACH(half, 2) {
      mma<is_bf16<T>>(sums.at[m][2 * n + half], own.at[m][k], b[2 * half], b[2 * half + 1]);
    }
  }
  return sums;
}

// Adds the rows of the tile to each row of `sums`, times its rounded `weights`.
template <class T, int M, int ROWS, int WIDTH>
DEVICE void add_weighted(Sums<M, WIDTH>& sums, const Sums<M, ROWS>& weights,
                         const Tile<T, ROWS, WIDTH>& tile) {
  const u32 lane = threadIdx.x % 32;
  EACH(k, ROWS / 16) {
    u32 a[M][4];
    EACH(m, M) EACH(e, 4) {
      const f32* pair = weights.at[m][2 * k + e / 2] + e % 2 * 2;
      a[m][e] = round_pair<T>(pair[0], pair[1]);
    }
    EACH(n, (WIDTH + 15) / 16) {
      u32 b[4];
      load_squares<true>(b, &tile.at[16 * k + lane % 16][16 * n + lane / 16 * 8]);
      EACH(m, M) EACH(half, 2) {
        mma<is_bf16<T>>(sums.at[m][2 * n + half], a[m], b[2 * half], b[2 * half + 1]);
      }
    }
  }
}
