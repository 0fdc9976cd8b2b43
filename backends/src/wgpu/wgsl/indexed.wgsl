// Scatters. A shader defines `entry_of(list, pick)`, which is ENTRIES for an index outside the table.
// Picks are sorted by the key `entry * 2^32 + pick`, which `key(list, at)` reads.

fn key_of(list: u32, pick: u32) -> u64 { return joined(vec2(pick, entry_of(list, pick))); }

// One pass of a merge sort: each WAYS sorted runs of `run` keys become one.
fn merge_runs(list: u32, at: u32, run: u32) {
  let own = key(list, at);
  let first = at - at % (run * WAYS);
  var place = first;
  for (var start = first; start < min(first + run * WAYS, PICKS); start += run) {
    var range = vec2(start, min(start + run, PICKS));
    while range.x < range.y {
      let middle = (range.x + range.y) / 2u;
      range = select(vec2(range.x, middle), vec2(middle + 1u, range.y), key(list, middle) < own);
    }
    place += range.x - start;
  }
  put_key(list, place, own);
}

// The first position after `at` with the same entry, or else PICKS.
fn next_alike(list: u32, at: u32) -> u32 {
  let entry = halved(key(list, at)).y;
  for (var other = at + 1u; other < PICKS; other++) {
    if halved(key(list, other)).y == entry { return other; }
    when IS_SORTED {
      break;
    }
  }
  return PICKS;
}

fn is_first_alike(list: u32, at: u32) -> bool {
  let entry = halved(key(list, at)).y;
  for (var other = at; other > 0u; other--) {
    if halved(key(list, other - 1u)).y == entry { return false; }
    when IS_SORTED {
      break;
    }
  }
  return true;
}
