
template <class T> struct Rows {
  T* start;
  u64 stride;
  __device__ __forceinline__ T* operator[](u64 row) const { return start + row * stride; }
};

// All that decides the weights of one head besides its queries and keys. Its flags are literals.
template <class T> struct Masks {
  u32 queries, keys;
  T scale;
  bool is_causal, has_last, has_bias, is_block;
  Rows<i64> last;
  Rows<T> bias;
  u64 bias_step;
  f32 rate;
  T kept;
  Rows<i64> random_key, counter;
};

// How many keys a query sees.
template <class T> DEVICE u32 seen_by(const Masks<T>& masks, u32 query) {
  if (masks.has_last) return larger<i64>(smaller<i64>(*masks.last[query], masks.keys - 1), -1) + 1;
  return masks.is_causal ? smaller(query + 1, masks.keys) : masks.keys;
}

template <class T> DEVICE T biased(const Masks<T>& masks, T score, u32 query, u32 key) {
  return masks.has_bias ? score + masks.bias[query][key * masks.bias_step] : score;
}

// What dropout multiplies a weight by.
template <class T> DEVICE T dropout(const Masks<T>& masks, u32 query, u32 key) {
  if (masks.rate == 0) return 1;
  const i64 counter = wrapping_add(*masks.counter[query], (i64)key);
  return draw(*masks.random_key[query], counter) >= masks.rate ? masks.kept : 0;
}

// Maxima start here rather than at minus infinity, so that a query that sees nothing gets no NaN.
DEVICE f32 lowest(f32) { return -0x1.fffffep127f; }
DEVICE f64 lowest(f64) { return -0x1.fffffffffffffp1023; }
DEVICE f32 logarithm(f32 x) { return logf(x); }
DEVICE f64 logarithm(f64 x) { return log(x); }
template <class T> DEVICE T share_of(T total) { return total == 0 ? 0 : 1 / total; }

// A warp turns the `count` scaled scores of one query into weights, and gives their log-sum-exp.
template <bool DROPS, class T>
DEVICE T attention_weights(const Masks<T>& masks, T* x, u32 query, u32 count) {
  const u32 lane = threadIdx.x % 32, seen = seen_by(masks, query);
  T most = lowest(T()), total = 0;
  for (u32 key = lane; key < seen; key += 32) {
    most = larger(most, x[key] = biased(masks, x[key], query, key));
  }
  most = combine<Max, 32, 1, 32>(most);
  for (u32 key = lane; key < seen; key += 32) total += x[key] = exponential(x[key] - most);
  total = combine<Sum, 32, 1, 32>(total);
  const T share = share_of(total);
  for (u32 key = lane; key < count; key += 32) {
    x[key] = key < seen ? x[key] * share * (DROPS ? dropout(masks, query, key) : 1) : 0;
  }
  return most + logarithm(total);
}

// A warp makes the weights of one query on a block of the keys, whose log-sum-exp is `own`, its
// weights among `all` keys. It gives the dot product of the query's result and that result's gradient.
template <class T>
DEVICE T attention_block(T* weights, u32 count, T own, T all, const T* out, u64 out_step,
                         const T* out_grad, u64 grad_step, u32 values) {
  const u32 lane = threadIdx.x % 32;
  const T share = exponential(own - larger(all, lowest(T())));
  for (u32 key = lane; key < count; key += 32) weights[key] *= share;
  T mean = 0;
  for (u32 at = lane; at < values; at += 32) mean += out[at * out_step] * out_grad[at * grad_step];
  return combine<Sum, 32, 1, 32>(mean);
}

// The gradients of the dropped weights become those of the scores, and the weights are dropped. Only
// a block needs to be given their `mean`.
template <class T>
DEVICE void attention_slopes(const Masks<T>& masks, T* weights, T* slopes, u32 query, u32 count,
                             T mean = 0) {
  const u32 lane = threadIdx.x % 32;
  if (!masks.is_block) {
    for (u32 key = lane; key < count; key += 32) {
      mean += weights[key] * slopes[key] * dropout(masks, query, key);
    }
    mean = combine<Sum, 32, 1, 32>(mean);
  }
  for (u32 key = lane; key < count; key += 32) {
    const T kept = dropout(masks, query, key);
    slopes[key] = weights[key] * (slopes[key] * kept - mean);
    if (masks.rate != 0) weights[key] *= kept;
  }
}

// The keys or values of one sequence in a paged cache. Outside the cache there is no row.
template <class T> struct PagedRows {
  Rows<T> slots;
  // Without them, all are the first.
  const i32* pages;
  u32 page, first, count;
  __device__ __forceinline__ T* operator[](u32 key) const {
    const i64 slot = (i64)(pages ? pages[key / page] : 0) * page + key % page - first;
    return (u64)slot < count ? slots[slot] : nullptr;
  }
};

// One query on the `part`th of `parts` of the keys from `first` to `seen`, by 256 threads of which
// LANES share a key. `score_of` gets a product and its key. `store` gets each value's weighted sum,
// the greatest score, and the sum of the weights.
template <int LANES, int HEAD_DIM, int VALUE_DIM, class Q, class Cache, class Score, class Store>
DEVICE void attend_once(const Q* q, Cache k, Cache v, u32 first, u32 seen, u32 part, u32 parts,
                        Score score_of, Store store) {
  constexpr int GROUPS = 256 / LANES;
  constexpr int KEY = (HEAD_DIM + LANES - 1) / LANES, VALUE = (VALUE_DIM + LANES - 1) / LANES;
  const u32 lane = threadIdx.x % LANES, group = threadIdx.x / LANES;
  const auto element = [&](const auto* row, int e, u32 len) {
    return row && (len % LANES == 0 || lane + e * LANES < len) ? widen(row[lane + e * LANES]) : 0;
  };
  f32 own[KEY], sums[VALUE] = {}, most = lowest(0.f), total = 0;
  EACH(e, KEY) own[e] = element(q, e, HEAD_DIM);
  _Pragma("unroll 2") for (u32 start = first + part * GROUPS; start < seen; start += parts * GROUPS) {
    const u32 key = smaller(start + group, seen - 1);
    f32 dot = 0, values[VALUE];
    EACH(e, KEY) dot = fmaf(own[e], element(k[key], e, HEAD_DIM), dot);
    EACH(e, VALUE) values[e] = element(v[key], e, VALUE_DIM);
    const f32 score = score_of(combine<Sum, LANES, 1, 32>(dot), key);
    if (start + group >= seen || !k[key]) continue;
    const f32 top = fmaxf(most, score), decay = expf(most - top), weight = expf(score - top);
    EACH(e, VALUE) sums[e] = fmaf(weight, values[e], sums[e] * decay);
    total = fmaf(total, decay, weight);
    most = top;
  }

  __shared__ f32 all[GROUPS][VALUE_DIM + 1];
  const f32 top = combine<Max, GROUPS, LANES, 256>(most), decay = expf(most - top);
  EACH(e, VALUE) if (lane + e * LANES < VALUE_DIM) all[group][lane + e * LANES] = sums[e] * decay;
  total = combine<Sum, GROUPS, LANES, 256>(total * decay);
  for (u32 value = threadIdx.x; value < VALUE_DIM; value += 256) {
    f32 sum = 0;
    EACH(other, GROUPS) sum += all[other][value];
    store(value, sum, top, total);
  }
}

// One value from what `attend_once` gave for each part: the sums, the greatest score, the total.
// The first also stores any log-sum-exp.
template <int VALUE_DIM>
DEVICE f32 merge_parts(const f32* parts, int count, u32 value, f32* log_sum_exp) {
  f32 top = lowest(0.f), sum = 0, total = 0;
  for (int at = 0; at < count; ++at) top = fmaxf(top, parts[at * (VALUE_DIM + 2) + VALUE_DIM]);
  for (int at = 0; at < count; ++at, parts += VALUE_DIM + 2) {
    const f32 decay = expf(parts[VALUE_DIM] - top);
    sum = fmaf(parts[value], decay, sum);
    total = fmaf(parts[VALUE_DIM + 1], decay, total);
  }
  if (log_sum_exp && value == 0) *log_sum_exp = top + logarithm(total);
  return sum * share_of(total);
}
