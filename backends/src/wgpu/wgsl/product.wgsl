// One tile of a matmul, by 16 by 16 threads. A shader has a copy of this for each `NAME`, and
// defines `left_NAME(row, term)` and `right_NAME(term, column)`. A thread gets the sums of ROWS by
// COLUMNS squares of four by four, which lie 64 apart.
fn product_NAME(top: u32, side: u32, first: u32, end: u32) -> Sums {
  var sums = Sums();
  // Each round fetches the next 16 terms while it multiplies those before.
  for (var start = first; start < end + 16u; start += 16u) {
    var fetched = array<vec4<f32>, ROWS + COLUMNS>();
    let left = fetcher(LEFT_ALONG_NAME);
    let right = fetcher(RIGHT_ALONG_NAME);
    each e < 4 {
      each i < ROWS {
        if start + left.x < end { fetched[i][e] = left_NAME(top + 4u * (left.y + 16u * i) + e, start + left.x); }
      }
      each j < COLUMNS {
        if start + right.x < end { fetched[ROWS + j][e] = right_NAME(start + right.x, side + 4u * (right.y + 16u * j) + e); }
      }
    }
    if start > first {
      for (var term = 0u; term < 16u; term++) {
        each i < ROWS {
          let a = vec4<f32>(left_tile[term][thread / 16u + 16u * i]);
          each j < COLUMNS {
            let b = vec4<f32>(right_tile[term][thread % 16u + 16u * j]);
            each e < 4 {
              const at = (4u * i + e) * COLUMNS + j;
              sums[at] = fma(vec4(a[e]), b, sums[at]);
            }
          }
        }
      }
    }
    workgroupBarrier();
    each i < ROWS {
      left_tile[left.x][left.y + 16u * i] = vec4<Kept>(fetched[i]);
    }
    each j < COLUMNS {
      right_tile[right.x][right.y + 16u * j] = vec4<Kept>(fetched[ROWS + j]);
    }
    workgroupBarrier();
  }
  return sums;
}
