
// Attention whose scores never leave the registers (Dao, "FlashAttention-2"). The gradient takes two
// kernels, one by queries and one by keys, so that nothing is added atomically.

constexpr f32 LOG2_E = 1.44269504088896341f;

// Scores are kept in powers of two. With a bias they are not: it may be too low to be scaled.
DEVICE f32 unit(const Masks<f32>& masks) { return masks.has_bias ? 1 : LOG2_E; }
DEVICE f32 power(const Masks<f32>& masks, f32 x) { return fast_exp2(masks.has_bias ? x * LOG2_E : x); }

DEVICE f32 quad_max(f32 x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffff, x, 2));
}

// Shows `visit` each element of the lane, with its query and key. The rows are keys if BY_KEY.
template <bool BY_KEY, int M, int STEP, class Visit>
DEVICE void for_each_score(u32 first_row, u32 first_column, Visit visit) {
  EACH(m, M) EACH(n, STEP / 8) EACH(e, 4) {
    const u32 row = first_row + 16 * m + e / 2 * 8 + lane_row();
    const u32 column = first_column + 8 * n + e % 2 + lane_column();
    visit(m, n, e, BY_KEY ? column : row, BY_KEY ? row : column);
  }
}

// Turns dot products into scores. Only tiles on an edge pay for the mask.
template <bool BY_KEY, int M, int STEP>
DEVICE void to_scores(const Masks<f32>& masks, Sums<M, STEP>& x, u32 first_row, u32 first_column) {
  for_each_score<BY_KEY, M, STEP>(first_row, first_column, [&](int m, int n, int e, u32 query, u32 key) {
    const f32 scaled = x.at[m][n][e] * (masks.scale * unit(masks));
    x.at[m][n][e] = biased(masks, scaled, smaller(query, masks.queries - 1), smaller(key, masks.keys - 1));
  });
  const u32 first_query = BY_KEY ? first_column : first_row;
  const u32 key_end = BY_KEY ? first_row + 16 * M : first_column + STEP;
  const bool is_ragged = BY_KEY ? first_column + STEP > masks.queries : key_end > masks.keys;
  if (!is_ragged && !masks.has_last && !(masks.is_causal && key_end > first_query + 1)) return;
  for_each_score<BY_KEY, M, STEP>(first_row, first_column, [&](int m, int n, int e, u32 query, u32 key) {
    const bool sees = query < masks.queries && key < seen_by(masks, smaller(query, masks.queries - 1));
    if (!sees) x.at[m][n][e] = -__uint_as_float(0x7f800000);
  });
}

DEVICE f32 dropout_near(const Masks<f32>& masks, u32 query, u32 key) {
  return dropout(masks, smaller(query, masks.queries - 1), key);
}

// How many keys any of a block's COUNT queries sees.
template <int COUNT> DEVICE u32 seen_by_block(const Masks<f32>& masks, u32 first) {
  const u32 last = smaller(first + COUNT, masks.queries) - 1;
  if (!masks.has_last) return seen_by(masks, last);
  return combine<Max, 128, 1, 128>(seen_by(masks, smaller(first + threadIdx.x, last)));
}

// The `64 * M` queries from `first` on. A result that is not wanted has no rows.
template <int M, int STEP, int HEAD_DIM, int VALUE_DIM, class T, class Out>
DEVICE void flash_forward(const Masks<f32>& masks, u32 first, Rows<T> q, Rows<T> k, Rows<T> v,
                          Rows<Out> out, Rows<f32> log_sum_exp) {
  const u32 own = first + threadIdx.x / 32 * 16 * M;
  const auto queries = load_fragments<M, HEAD_DIM>(q, own, masks.queries);
  Sums<M, VALUE_DIM> sums = {};
  f32 most[M][2], totals[M][2] = {};
  EACH(m, M) EACH(half, 2) most[m][half] = lowest(0.f);

  const u32 end = seen_by_block<64 * M>(masks, first);
  for_each_tile<STEP, HEAD_DIM, VALUE_DIM>(k, v, 0, end, [&](u32 at, auto& keys, auto& values) {
    if (masks.is_causal && at >= own + 16 * M) return;
    Sums<M, STEP> x = dots(queries, keys);
    to_scores<false>(masks, x, own, at);
    EACH(m, M) EACH(half, 2) {
      f32 top = most[m][half];
      EACH(n, STEP / 8) EACH(e, 2) top = fmaxf(top, x.at[m][n][2 * half + e]);
      top = quad_max(top);
      const f32 decay = power(masks, most[m][half] - top);
      most[m][half] = top;
      totals[m][half] *= decay;
      EACH(n, VALUE_DIM / 8) EACH(e, 2) sums.at[m][n][2 * half + e] *= decay;
    }
    for_each_score<false, M, STEP>(own, at, [&](int m, int n, int e, u32 query, u32 key) {
      const f32 weight = power(masks, x.at[m][n][e] - most[m][e / 2]);
      totals[m][e / 2] += weight;
      x.at[m][n][e] = weight * dropout_near(masks, query, key);
    });
    add_weighted(sums, x, values);
  });

  EACH(m, M) EACH(half, 2) {
    const f32 total = combine<Sum, 4, 1, 32>(totals[m][half]);
    const u32 query = own + 16 * m + 8 * half + lane_row();
    if (log_sum_exp.start && query < masks.queries && lane_column() == 0) {
      *log_sum_exp[query] = most[m][half] / unit(masks) + logf(total);
    }
    totals[m][half] = share_of(total);
  }
  if (out.start) store_sums(out, own, masks.queries, sums, totals);
}

// What the gradient of the keys needs to know of a query.
struct alignas(16) QueryNotes {
  f32 log_sum_exp;
  // The dot product of its result and that result's gradient.
  f32 mean;
  // What makes its weights sum to one, should a huge bias have swallowed their logarithm.
  f32 share;
};

// The gradient of the 64 queries from `first` on, and their notes.
template <int STEP, int HEAD_DIM, int VALUE_DIM, class T, class Out>
DEVICE void flash_by_queries(const Masks<f32>& masks, u32 first, Rows<T> q, Rows<T> k, Rows<T> v,
                             Rows<T> out_grad, Rows<T> out, Rows<f32> log_sum_exp,
                             QueryNotes* notes, Rows<Out> q_grad) {
  const u32 own = first + threadIdx.x / 32 * 16;
  const auto queries = load_fragments<1, HEAD_DIM>(q, own, masks.queries);
  const auto grads = load_fragments<1, VALUE_DIM>(out_grad, own, masks.queries);
  const auto results = load_fragments<1, VALUE_DIM>(out, own, masks.queries);
  f32 shifts[2], means[2] = {}, totals[2] = {};
  EACH(n, (VALUE_DIM + 15) / 16) EACH(e, 4) EACH(part, 2) {
    const T a = {(u16)(grads.at[0][n][e] >> 16 * part)}, b = {(u16)(results.at[0][n][e] >> 16 * part)};
    means[e % 2] = fmaf(widen(a), widen(b), means[e % 2]);
  }
  EACH(half, 2) {
    const u32 query = smaller(own + 8 * half + lane_row(), masks.queries - 1);
    shifts[half] = fmaxf(*log_sum_exp[query] * unit(masks), lowest(0.f));
    means[half] = combine<Sum, 4, 1, 32>(means[half]);
  }

  Sums<1, HEAD_DIM> sums = {};
  const u32 end = seen_by_block<64>(masks, first);
  for_each_tile<STEP, HEAD_DIM, VALUE_DIM>(k, v, 0, end, [&](u32 at, auto& keys, auto& values) {
    if (masks.is_causal && at >= own + 16) return;
    Sums<1, STEP> x = dots(queries, keys);
    to_scores<false>(masks, x, own, at);
    const Sums<1, STEP> slopes = dots(grads, values);
    for_each_score<false, 1, STEP>(own, at, [&](int, int n, int e, u32 query, u32 key) {
      const f32 weight = power(masks, x.at[0][n][e] - shifts[e / 2]);
      totals[e / 2] += weight;
      x.at[0][n][e] = weight * (slopes.at[0][n][e] * dropout_near(masks, query, key) - means[e / 2]);
    });
    add_weighted(sums, x, keys);
  });

  f32 factors[1][2];
  EACH(half, 2) {
    const bool rescales = masks.has_bias && !masks.is_block;
    const f32 share = rescales ? share_of(combine<Sum, 4, 1, 32>(totals[half])) : 1;
    const u32 query = own + 8 * half + lane_row();
    if (query < masks.queries && lane_column() == 0) notes[query] = {shifts[half], means[half], share};
    factors[0][half] = masks.scale * share;
  }
  if (q_grad.start) store_sums(q_grad, own, masks.queries, sums, factors);
}

// The gradients of the 64 keys and values from `first` on.
template <int STEP, int HEAD_DIM, int VALUE_DIM, class T, class KeyOut, class ValueOut>
DEVICE void flash_by_keys(const Masks<f32>& masks, u32 first, Rows<T> q, Rows<T> k, Rows<T> v,
                          Rows<T> out_grad, const QueryNotes* notes, Rows<KeyOut> k_grad,
                          Rows<ValueOut> v_grad) {
  const u32 own = first + threadIdx.x / 32 * 16, start = masks.is_causal ? first : 0;
  const auto keys = load_fragments<1, HEAD_DIM>(k, own, masks.keys);
  const auto values = load_fragments<1, VALUE_DIM>(v, own, masks.keys);
  Sums<1, HEAD_DIM> key_sums = {};
  Sums<1, VALUE_DIM> value_sums = {};
  for_each_tile<STEP, HEAD_DIM, VALUE_DIM>(q, out_grad, start, masks.queries, [&](u32 at, auto& queries, auto& grads) {
    if (masks.is_causal && at + STEP <= own) return;
    Sums<1, STEP> x = dots(keys, queries);
    to_scores<true>(masks, x, own, at);
    Sums<1, STEP> slopes = dots(values, grads);
    for_each_score<true, 1, STEP>(own, at, [&](int, int n, int e, u32 query, u32 key) {
      const QueryNotes& note = notes[smaller(query, masks.queries - 1)];
      const f32 kept = dropout_near(masks, query, key), share = masks.has_bias ? note.share : 1;
      const f32 weight = power(masks, x.at[0][n][e] - note.log_sum_exp) * share;
      slopes.at[0][n][e] = weight * (slopes.at[0][n][e] * kept - note.mean);
      x.at[0][n][e] = weight * kept;
    });
    add_weighted(value_sums, x, grads);
    add_weighted(key_sums, slopes, queries);
  });
  const f32 scales[1][2] = {{masks.scale, masks.scale}}, ones[1][2] = {{1, 1}};
  if (k_grad.start) store_sums(k_grad, own, masks.keys, key_sums, scales);
  if (v_grad.start) store_sums(v_grad, own, masks.keys, value_sums, ones);
}
