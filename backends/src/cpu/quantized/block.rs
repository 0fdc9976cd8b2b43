//! Decodes one block of each row of a panel, with a row in each lane. After one transposition all of
//! it is shifts and masks, which the format's layout gives at compile time.

use hetr_graph::blocks::{Bits, BlockLayout, NON_LINEAR, Packed};

use crate::cpu::simd::{Bitwise, inlined};

/// The words of the largest block.
const MAX_WORDS: usize = 52;
const EACH_BYTE: u32 = 0x0101_0101;

pub struct Block<V> {
    layout: BlockLayout,
    /// The byte at which the words start. Two that are left over are the factor.
    first: usize,
    words: [V; MAX_WORDS],
    /// That of the scales, and that of the minimums.
    factors: [V; 2],
}

impl<V: Bitwise> Block<V> {
    /// Reads a block from each of `V::LANES` rows, which the caller vouches for.
    #[inline(always)]
    pub unsafe fn load(layout: BlockLayout, from: *const u8, stride: usize) -> Self {
        // SAFETY: every load lies inside the block.
        let load = inlined!(|at: usize| unsafe { V::load_transposed(from.add(at), stride) });
        let (count, first) =
            (layout.bytes / 4, if layout.factor == 0 { layout.bytes % 4 } else { 0 });
        let (mut words, head) = ([V::zero(); MAX_WORDS], load(0));
        for at in 0..count % 4 {
            words[at] = match first {
                0 => head[at],
                _ => head[at].shift_right(16).or(head[at + 1].shift_left(16)),
            };
        }
        for chunk in 0..count / 4 {
            let at = count % 4 + 4 * chunk;
            [words[at], words[at + 1], words[at + 2], words[at + 3]] = load(first + 4 * at);
        }
        let half = inlined!(|byte: usize| {
            let word = match byte {
                0 => head[0],
                _ if byte < 4 * count => words[byte / 4].shift_right(byte as u32 % 4 * 8),
                _ => load(layout.bytes - 16)[3].shift_right(16),
            };
            word.half_to_float()
        });
        let factors = match layout.min_factor {
            Some(byte) => [half(layout.factor), half(byte)],
            None => [half(layout.factor), V::zero()],
        };
        Self { layout, first, words, factors }
    }

    /// `bits` at the bottom of a word, and whatever is above them.
    #[inline(always)]
    fn lowered(&self, Bits { byte, shift, .. }: Bits) -> V {
        let byte = byte - self.first;
        self.words[byte / 4].shift_right(byte as u32 % 4 * 8 + shift)
    }

    /// The quants of four elements from `element` on, in the bytes of a word. They are
    /// [`zero`] too large.
    #[inline(always)]
    pub fn quants(&self, element: usize, is_unsigned: bool) -> V {
        let Packed { low, high, flip, .. } = self.layout.quant(element);
        let masked = inlined!(|x: V, mask: u32| x.and(V::splat_bits(mask * EACH_BYTE)));
        let mut quants = masked(self.lowered(low), !(!0 << low.width));
        if high.width > 0 {
            let moved = match self.layout.high.run {
                // The product has each of four neighbouring bits in a byte of its own.
                1 => {
                    let spread = V::splat_bits(0x0020_4081 << low.width);
                    self.lowered(high).and(V::splat_bits(15)).mul_int(spread)
                }
                _ => self.lowered(high).shift_left(low.width),
            };
            quants = quants.or(masked(moved, !(!0 << high.width) << low.width));
        }
        match (self.layout.is_non_linear, is_unsigned) {
            (true, true) => quants.look_up(const { table(128) }),
            (true, false) => quants.look_up(const { table(0) }),
            (false, true) => quants.xor(V::splat_bits(flip * EACH_BYTE)),
            (false, false) => quants,
        }
    }

    /// The scale and the minimum of a group, with their factors.
    #[inline(always)]
    pub fn scale_and_min(&self, group: usize) -> [V; 2] {
        let [scale, min] = self.layout.scale_and_min(group);
        [self.times(scale, self.factors[0]), self.times(min, self.factors[1])]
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
