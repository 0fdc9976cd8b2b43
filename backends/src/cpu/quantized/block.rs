//! Decodes one block of each row of a panel, with a row in each lane. After one transposition all of
//! it is shifts and masks, which the format's layout gives at compile time.

use hetr_graph::BlockFormat;
use hetr_graph::blocks::{Bits, BlockLayout, NON_LINEAR, Packed};
use hetr_graph::op::ACTIVATION_GROUP;

use crate::cpu::simd::{Bitwise, inlined};

/// The words of the largest block.
const MAX_WORDS: usize = 52;
const EACH_BYTE: u32 = 0x0101_0101;
/// The words of a group's quants.
pub const WORDS: usize = ACTIVATION_GROUP / 4;

/// Repeats an expression with `$name` as each of these constants. The compiler does not unroll long
/// loops, and in one that is left, every index and shift is a variable.
macro_rules! unroll {
    ($name:ident in [$($value:literal)*] $body:expr) => {{
        $({
            const $name: usize = $value;
            $body;
        })*
    }};
}
pub(super) use unroll;

pub struct Block<V, const FORMAT: usize> {
    words: [V; MAX_WORDS],
    /// That of the scales, and that of the minimums.
    factors: [V; 2],
}

/// The weights that meet one group of activations.
pub struct Weights<V> {
    /// Four in the bytes of each word. They are [`zero`] too large.
    pub quants: [V; WORDS],
    /// The scale and the minimum of each half, or only of the whole.
    pub factors: [[V; 2]; 2],
}

impl<V: Bitwise, const FORMAT: usize> Block<V, FORMAT> {
    const LAYOUT: BlockLayout = BlockFormat::ALL[FORMAT].layout();
    /// The byte at which the words start. Two that are left over are the factor.
    const FIRST: usize = if Self::LAYOUT.factor == 0 { Self::LAYOUT.bytes % 4 } else { 0 };
    const COUNT: usize = Self::LAYOUT.bytes / 4;

    /// Reads a block from each of `V::LANES` rows, which the caller vouches for.
    #[inline(always)]
    pub unsafe fn load(from: *const u8, stride: usize) -> Self {
        // SAFETY: every load lies inside the block.
        let load = inlined!(|at: usize| unsafe { V::load_transposed(from.add(at), stride) });
        let (mut words, head) = ([V::zero(); MAX_WORDS], load(0));
        for at in 0..Self::COUNT % 4 {
            words[at] = match Self::FIRST {
                0 => head[at],
                _ => head[at].shift_right(16).or(head[at + 1].shift_left(16)),
            };
        }
        unroll!(CHUNK in [0 1 2 3 4 5 6 7 8 9 10 11 12] if const { CHUNK < Self::COUNT / 4 } {
            let at = Self::COUNT % 4 + 4 * CHUNK;
            [words[at], words[at + 1], words[at + 2], words[at + 3]] = load(Self::FIRST + 4 * at);
        });
        let half = inlined!(|byte: usize| {
            let word = match byte {
                0 => head[0],
                _ if byte < 4 * Self::COUNT => words[byte / 4].shift_right(byte as u32 % 4 * 8),
                _ => load(Self::LAYOUT.bytes - 16)[3].shift_right(16),
            };
            word.half_to_float()
        });
        let factors = match Self::LAYOUT.min_factor {
            Some(byte) => [half(Self::LAYOUT.factor), half(byte)],
            None if Self::LAYOUT.is_factor_f32 => [words[Self::LAYOUT.factor / 4], V::zero()],
            None => [half(Self::LAYOUT.factor), V::zero()],
        };
        Self { words, factors }
    }

    #[inline(always)]
    pub fn group<const GROUP: usize>(&self, is_unsigned: bool) -> Weights<V> {
        let mut weights = Weights { quants: [V::zero(); WORDS], factors: [[V::zero(); 2]; 2] };
        unroll!(WORD in [0 1 2 3 4 5 6 7] {
            let packed = const { Self::LAYOUT.quant(GROUP * ACTIVATION_GROUP + 4 * WORD) };
            weights.quants[WORD] = self.quants(packed, is_unsigned);
        });
        unroll!(HALF in [0 1] {
            let [scale, min] = const {
                Self::LAYOUT.scale_and_min((2 * GROUP + HALF) * ACTIVATION_GROUP / 2 / Self::LAYOUT.group)
            };
            weights.factors[HALF] = [self.times(scale, self.factors[0]), self.times(min, self.factors[1])];
        });
        weights
    }

    /// `bits` at the bottom of a word, and whatever is above them.
    #[inline(always)]
    fn lowered(&self, Bits { byte, shift, .. }: Bits) -> V {
        let byte = byte - Self::FIRST;
        self.words[byte / 4].shift_right(byte as u32 % 4 * 8 + shift)
    }

    /// This quant and the next three.
    #[inline(always)]
    fn quants(&self, Packed { low, high, flip, .. }: Packed, is_unsigned: bool) -> V {
        let masked = inlined!(|x: V, mask: u32| x.and(V::splat_bits(mask * EACH_BYTE)));
        let mut quants = masked(self.lowered(low), !(!0 << low.width));
        if const { Self::LAYOUT.high.width > 0 } {
            let moved = if const { Self::LAYOUT.high.run == 1 } {
                // The product has each of four neighbouring bits in a byte of its own.
                let spread = V::splat_bits(0x0020_4081 << low.width);
                self.lowered(high).and(V::splat_bits(15)).mul_int(spread)
            } else {
                self.lowered(high).shift_left(low.width)
            };
            quants = quants.or(masked(moved, !(!0 << high.width) << low.width));
        }
        if const { Self::LAYOUT.is_non_linear } {
            return quants.look_up(if is_unsigned {
                const { table(128) }
            } else {
                const { table(0) }
            });
        }
        if is_unsigned { quants.xor(V::splat_bits(flip * EACH_BYTE)) } else { quants }
    }

    #[inline(always)]
    fn times(&self, Packed { low, high, flip, zero }: Packed, factor: V) -> V {
        if low.width == 0 {
            return factor.mul(V::splat(-zero as f32));
        }
        let bits =
            inlined!(|bits: Bits| self.lowered(bits).and(V::splat_bits(!(!0 << bits.width))));
        let mut integer = bits(low).xor(V::splat_bits(flip));
        if high.width > 0 {
            integer = integer.or(bits(high).shift_left(low.width));
        }
        factor.mul(integer.sub_int(V::splat_bits(zero as u32)).int_to_float())
    }
}

const fn table(zero: u8) -> [u8; 16] {
    let (mut table, mut at) = ([0; 16], 0);
    while at < 16 {
        table[at] = (NON_LINEAR[at] as u8).wrapping_add(zero);
        at += 1;
    }
    table
}

/// The bits of a decoded quant.
#[inline(always)]
pub const fn quant_bits(layout: &BlockLayout) -> u32 {
    if layout.is_non_linear { 8 } else { layout.low.width + layout.high.width }
}

/// What a decoded quant is when it stands for zero.
#[inline(always)]
pub const fn zero(layout: &BlockLayout, is_unsigned: bool) -> i32 {
    match (quant_bits(layout), is_unsigned) {
        (8, true) => 128,
        (8, false) => 0,
        _ => layout.zero,
    }
}
