//! Counter-based random numbers: a draw is a pure function of a key and a counter, so it cannot
//! depend on how a tensor is split.

/// Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3").
/// The first word of each pair is the low half.
#[inline(always)]
pub fn threefry(key: u64, counter: u64) -> u64 {
    let [[low], [high]] = blocks([key as i64], [counter as i64]);
    u64::from(low) | u64::from(high) << 32
}

/// The low and the high words of `N` blocks. Each round goes over all of them, so that compilers
/// make vectors of it.
#[inline(always)]
fn blocks<const N: usize>(keys: [i64; N], counters: [i64; N]) -> [[u32; N]; 2] {
    let (mut words, mut x) = ([[0; N]; 3], [[0u32; N]; 2]);
    for at in 0..N {
        let (k0, k1) = (keys[at] as u32, (keys[at] >> 32) as u32);
        [words[0][at], words[1][at], words[2][at]] = [k0, k1, k0 ^ k1 ^ 0x1BD1_1BDA];
        x[0][at] = (counters[at] as u32).wrapping_add(k0);
        x[1][at] = ((counters[at] >> 32) as u32).wrapping_add(k1);
    }
    four_rounds::<N, 1>(&mut x, &words);
    four_rounds::<N, 2>(&mut x, &words);
    four_rounds::<N, 3>(&mut x, &words);
    four_rounds::<N, 4>(&mut x, &words);
    four_rounds::<N, 5>(&mut x, &words);
    x
}

#[inline(always)]
fn four_rounds<const N: usize, const BLOCK: usize>(
    [x0, x1]: &mut [[u32; N]; 2],
    keys: &[[u32; N]; 3],
) {
    const ROTATIONS: [[u32; 4]; 2] = [[17, 29, 16, 24], [13, 15, 26, 6]];
    for at in 0..N {
        for rotation in ROTATIONS[BLOCK % 2] {
            x0[at] = x0[at].wrapping_add(x1[at]);
            x1[at] = x1[at].rotate_left(rotation) ^ x0[at];
        }
        x0[at] = x0[at].wrapping_add(keys[BLOCK % 3][at]);
        x1[at] = x1[at].wrapping_add(keys[(BLOCK + 1) % 3][at]).wrapping_add(BLOCK as u32);
    }
}

/// The f32 draw in `[0, 1)`: the top 24 bits of [`threefry`].
#[inline(always)]
pub fn uniform_f32(key: i64, counter: i64) -> f32 {
    uniform_f32s([key], [counter])[0]
}

/// The `N` that is fastest: several vectors are under way, and all stay in registers.
pub const DRAWS: usize = 32;

/// `N` of those at once.
#[inline(always)]
pub fn uniform_f32s<const N: usize>(keys: [i64; N], counters: [i64; N]) -> [f32; N] {
    let ([_, high], mut draws) = (blocks(keys, counters), [0.0; N]);
    for at in 0..N {
        draws[at] = (high[at] >> 8) as i32 as f32 / (1u32 << 24) as f32;
    }
    draws
}

/// The f64 draw in `[0, 1)`: the top 53 bits of [`threefry`].
#[inline(always)]
pub fn uniform_f64(key: i64, counter: i64) -> f64 {
    (threefry(key as u64, counter as u64) >> 11) as i64 as f64 / (1u64 << 53) as f64
}

#[cfg(test)]
mod tests {
    use super::threefry;

    #[test]
    fn threefry_gives_the_known_answers_of_random123() {
        assert_eq!(threefry(0, 0), 0x99ba4efe_6b200159);
        assert_eq!(threefry(u64::MAX, u64::MAX), 0xbb002be7_1cb996fc);
        assert_eq!(threefry(0x03707344_13198a2e, 0x85a308d3_243f6a88), 0x483df7a0_c4923a9c);
    }
}
