// Matmuls of floats. A shader defines `put(batch, row, column, sums)`, which stores four columns.

alias Sums = array<vec4<f32>, 4u * ROWS * COLUMNS>;

// The odd lengths keep the terms in different banks.
var<workgroup> left_tile: array<array<vec4<Kept>, 16u * ROWS + 1u>, 16>;
var<workgroup> right_tile: array<array<vec4<Kept>, 16u * COLUMNS + 1u>, 16>;

var<private> batch: u32;
// Which of the parts of a long sum.
var<private> part: u32;

// The term and the square that this thread fetches. Neighbouring threads read neighbouring elements.
fn fetcher(lies_along_terms: u32) -> vec2<u32> {
  return select(vec2(thread / 16u, thread % 16u), vec2(thread % 16u, thread / 16u), lies_along_terms == 1u);
}

fn matmul_by_tiles() {
  let top = group / ACROSS % DOWN * 64u * ROWS;
  let side = group % ACROSS * 64u * COLUMNS;
  batch = group / (ACROSS * DOWN) % BATCH;
  part = group / (ACROSS * DOWN * BATCH);
  let sums = product_all(top, side, part * TERMS, min((part + 1u) * TERMS, K));
  each i < ROWS {
    each e < 4 {
      each j < COLUMNS {
        let row = top + 4u * (thread / 16u + 16u * i) + e;
        put(batch, row, side + 4u * (thread % 16u + 16u * j), sums[(4u * i + e) * COLUMNS + j]);
      }
    }
  }
}

// For so few columns that a tile would be mostly empty, as in a depthwise convolution.
fn matmul_by_threads() {
  let own = group * THREADS + thread;
  let row = own / (BATCH * ACROSS) % DOWN;
  let side = own / BATCH % ACROSS * 4u;
  batch = own % BATCH;
  part = own / (BATCH * ACROSS * DOWN);
  if part >= PARTS { return; }
  var sums = vec4<f32>();
  for (var term = part * TERMS; term < min((part + 1u) * TERMS, K); term++) {
    let a = left_all(row, term);
    each e < WIDTH {
      sums[e] = fma(a, right_all(term, side + e), sums[e]);
    }
  }
  put(batch, row, side, sums);
}

// The first of this thread's COLUMNS outputs in a product of a few rows. LANES threads share them.
fn first_output() -> u32 { return (group % GROUPS_PER_BAND * THREADS + thread) / LANES * COLUMNS; }

fn put_outputs(band: u32, sums: array<f32, ROWS * COLUMNS>) {
  each m < ROWS {
    each c < COLUMNS {
      let sum = sum_of_lanes(sums[m * COLUMNS + c]);
      if thread % LANES == 0u { put(band, m, first_output() + c, vec4(sum)); }
    }
  }
}

// Each band of up to ROWS rows reads the weights once. `rows` and `weights` give four terms.
fn matvec() {
  let band = group / GROUPS_PER_BAND;
  let matrix = matrix_of(band);
  var sums: array<f32, ROWS * COLUMNS>;
  for (var start = thread % LANES * 4u; start < K; start += 4u * LANES * DEPTH) {
    // All are asked for before any is used, which keeps the memory busy.
    var fetched: array<vec4<f32>, DEPTH * COLUMNS>;
    each d < DEPTH {
      each c < COLUMNS {
        fetched[d * COLUMNS + c] = weights(matrix, first_output() + c, start + 4u * LANES * d);
      }
    }
    each d < DEPTH {
      each m < ROWS {
        let x = rows(source_of(band), m, start + 4u * LANES * d);
        each c < COLUMNS {
          sums[m * COLUMNS + c] += dot(x, fetched[d * COLUMNS + c]);
        }
      }
    }
  }
  put_outputs(band, sums);
}
