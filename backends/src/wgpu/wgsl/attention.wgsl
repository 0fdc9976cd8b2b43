// Attention whose scores never leave the workgroup. A shader defines, for the head `batch`:
// `seen(query)`, the first key and the end; `score(query, key, dot)`; and `dropout(query, key)`.

// Maxima start here rather than at minus infinity, so that a query that sees nothing gets no NaN.
const LOWEST = -0x1.fffffep127f;
const NO_SLOT = 0xffffffffu;

// For an argument that is not positive. It may be minus infinity.
fn weight_of(x: f32) -> f32 { return select(exp(x), 0.0, bitcast<u32>(x) - 0xc2ae0000u <= 0x3cd20000u); }
fn weights_of(x: vec4<f32>) -> vec4<f32> { return vec4(weight_of(x.x), weight_of(x.y), weight_of(x.z), weight_of(x.w)); }
fn greatest(x: vec4<f32>) -> f32 { return max(max(x.x, x.y), max(x.z, x.w)); }
fn share_of(total: f32) -> f32 { return select(1.0 / total, 0.0, size_of(total) == 0u); }

// The positions from `before` ahead of `own` to `after` behind it, of `count`.
fn band(own: u32, before: i32, after: i32, count: u32) -> vec2<u32> {
  return vec2<u32>(clamp(i32(own) + vec2(-before, after + 1), vec2(0), vec2(i32(count))));
}

// By columns, and with an odd length for the banks.
var<workgroup> mixing: array<array<vec4<f32>, 17>, 64>;

fn left_mixed(row: u32, term: u32) -> f32 { return mixing[term % 64u][row / 4u][row % 4u]; }

// A workgroup has 64 rows and 64 of their results, and meets 64 columns at a time. The rows are
// queries, or for the gradients of keys and values they are keys. So nothing is added atomically.
fn attend_by_tiles() {
  batch = group / (ACROSS * DOWN);
  let top = group / ACROSS % DOWN * 64u;
  let block = group % ACROSS * 64u;
  let own = top + thread / 16u * 4u;
  let columns = columns_for(top);
  var sums: Sums;
  var most = vec4(LOWEST);
  var total = vec4<f32>();
  for (var side = columns.x / 64u * 64u; side < columns.y; side += 64u) {
    var x = product_scores(top, side, 0u, HEAD_DIM);
    var kept: Sums;
    each e < 4 {
      each j < 4 {
        let places = vec2(own + e, side + thread % 16u * 4u + j);
        let at = select(places, places.yx, BY_KEYS == 1u);
        let inside = min(at, vec2(QUERIES - 1u, KEYS - 1u));
        let range = seen(inside.x);
        let is_seen = (at.x < QUERIES) & (at.y >= range.x) & (at.y < range.y);
        x[e][j] = select(from_bits(SIGN | INFINITY), score(inside.x, inside.y, x[e][j]), is_seen);
        kept[e][j] = dropout(inside.x, inside.y);
        when IS_GRADIENT {
          x[e][j] = weight(inside.x, x[e][j]);
        }
      }
    }
    when !IS_GRADIENT {
      let top_scores = max(most, max_of_lanes(vec4(greatest(x[0]), greatest(x[1]), greatest(x[2]), greatest(x[3]))));
      let decay = weights_of(most - top_scores);
      most = top_scores;
      each e < 4 {
        x[e] = weights_of(x[e] - most[e]);
        total[e] = total[e] * decay[e] + dot(x[e], vec4(1.0));
        sums[e] *= decay[e];
      }
    }
    when HAS_SLOPES {
      let slopes = product_slopes(top, side, 0u, VALUE_DIM);
      each e < 4 {
        each j < 4 {
          let query = min(select(own + e, side + thread % 16u * 4u + j, BY_KEYS == 1u), QUERIES - 1u);
          kept[e][j] = (slopes[e][j] * kept[e][j] - mean(query)) * scale();
        }
      }
    }
    when HAS_RESULT {
      each j < 4 {
        let weights = vec4(x[0][j], x[1][j], x[2][j], x[3][j]);
        mixing[thread % 16u * 4u + j][thread / 16u] = weights * vec4(kept[0][j], kept[1][j], kept[2][j], kept[3][j]);
      }
      workgroupBarrier();
      let mixed = product_mixed(0u, block, side, min(side + 64u, columns.y));
      each e < 4 {
        sums[e] += mixed[e];
      }
    }
  }
  when !IS_GRADIENT {
    total = sum_of_lanes(total);
    each e < 4 {
      sums[e] *= share_of(total[e]);
      if (block == 0u) & (thread % 16u == 0u) & (own + e < QUERIES) { note(own + e, most[e], total[e]); }
    }
  }
  when HAS_RESULT {
    each e < 4 {
      put(batch, own + e, block + thread % 16u * 4u, sums[e]);
    }
  }
}

// One query on a part of its keys, as in decoding. LANES threads share four keys at a time.
// `slot_of(query, key)` is where a key lies, if anywhere.
fn attend_once() {
  const TEAMS = THREADS / LANES;
  let query = group / PARTS % QUERIES;
  let column = thread % LANES * 4u;
  batch = group / (PARTS * QUERIES);
  part = group % PARTS;
  let range = seen(query);
  let own = queries(batch, query, column);
  var sums = vec4<f32>();
  var most = LOWEST;
  var total = 0.0;
  for (var start = range.x + part * 4u * TEAMS; start < range.y; start += PARTS * 4u * TEAMS) {
    var x: vec4<f32>;
    var slots: vec4<u32>;
    var fetched: array<vec4<f32>, 4>;
    each e < 4 {
      let key = start + e * TEAMS + thread / LANES;
      slots[e] = select(NO_SLOT, slot_of(query, min(key, range.y - 1u)), key < range.y);
      x[e] = dot(own, keys(cache_of(batch), slots[e], column));
      fetched[e] = values(cache_of(batch), slots[e], column);
    }
    x = sum_of_lanes(x);
    each e < 4 {
      let key = min(start + e * TEAMS + thread / LANES, range.y - 1u);
      x[e] = select(score(query, key, x[e]), from_bits(SIGN | INFINITY), slots[e] == NO_SLOT);
    }
    let top = max(most, greatest(x));
    let decay = weight_of(most - top);
    let weights = weights_of(x - top);
    sums = sums * decay + mat4x4(fetched[0], fetched[1], fetched[2], fetched[3]) * weights;
    total = total * decay + dot(weights, vec4(1.0));
    most = top;
  }
  let top = max_of_teams(most);
  let decay = weight_of(most - top);
  sums = sum_of_teams(sums * decay);
  total = total_of_teams(total * decay);
  if thread < LANES { finish(query, column, sums, top, total); }
}

// What `attend_once` left for each part: its sums, and after them its greatest score and its total.
fn merge_parts() {
  let own = group * THREADS + thread;
  let row = own / LANES;
  if row >= COUNT { return; }
  var top = LOWEST;
  var sums = vec4<f32>();
  var total = 0.0;
  for (var at = 0u; at < PARTS; at++) { top = max(top, partials(row, at, 4u * LANES).x); }
  for (var at = 0u; at < PARTS; at++) {
    let notes = partials(row, at, 4u * LANES);
    sums += partials(row, at, own % LANES * 4u) * weight_of(notes.x - top);
    total += notes.y * weight_of(notes.x - top);
  }
  batch = row / QUERIES;
  finish(row % QUERIES, own % LANES * 4u, sums, top, total);
}
