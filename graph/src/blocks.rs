//! The block formats of quantised weights: those of GGUF files, and two that ONNX's are repacked into.
//!
//! A format is data: where in a block each integer lies. The decomposition and every kernel are
//! written once over that, and a new format is a row of [`BlockFormat::layout`].
//!
//! An element is `factor * scale * quant - min_factor * min`. The factors are floats and belong to
//! the block. The integers `scale` and `min` belong to a group of its elements.

use std::fmt;

use half::f16;
use serde::{Deserialize, Serialize};

/// The values that the four bits of the IQ4 formats stand for.
pub const NON_LINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Some bits of one byte of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bits {
    /// Which byte.
    pub byte: usize,
    /// The lowest of them.
    pub shift: u32,
    /// How many, which may be none.
    pub width: u32,
}

const NO_BITS: Bits = Bits { byte: 0, shift: 0, width: 0 };

/// Numbers of `width` bits from the byte `start` on. They fill the lowest bits of `run` bytes, then
/// the next bits of those, and when these are full the next `run` bytes.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Its first byte.
    pub start: usize,
    /// How many neighbours have the same bits of neighbouring bytes.
    pub run: usize,
    /// The bits of each.
    pub width: u32,
}

const fn field(start: usize, run: usize, width: u32) -> Field {
    Field { start, run, width }
}

const NO_FIELD: Field = field(0, 1, 0);

impl Field {
    /// Where one of the numbers is.
    #[inline(always)]
    pub const fn at(self, index: usize) -> Bits {
        let Self { start, run, width } = self;
        if width == 0 {
            return NO_BITS;
        }
        let (layer, layers) = (index / run, 8 / width as usize);
        let shift = (layer % layers) as u32 * width;
        Bits { byte: start + layer / layers * run + index % run, shift, width }
    }
}

/// An integer of a block: `((low | high << low.width) ^ flip) - zero`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Packed {
    pub low: Bits,
    pub high: Bits,
    pub flip: u32,
    pub zero: i32,
}

impl Packed {
    #[inline(always)]
    const fn new(low: Bits, high: Bits, zero: i32) -> Self {
        // A whole byte is in two's complement.
        Self { low, high, flip: if low.width == 8 { 128 } else { 0 }, zero }
    }

    #[inline(always)]
    const fn constant(value: i32) -> Self {
        Self::new(NO_BITS, NO_BITS, -value)
    }

    #[inline(always)]
    fn read(self, block: &[u8]) -> i32 {
        let bits = |Bits { byte, shift, width }| u32::from(block[byte]) >> shift & !(!0 << width);
        ((bits(self.low) | bits(self.high) << self.low.width) ^ self.flip) as i32 - self.zero
    }
}

/// How the groups of a block get their scales and minimums.
#[derive(Clone, Copy, Debug)]
enum Groups {
    /// There is one, which adds the second factor if there is that.
    Single,
    /// The low and the high bits of scales, and their zero.
    Scales(Field, Field, i32),
    /// Sixteen scales and then as many minimums.
    Both(Field),
    /// Eight of each with six bits, in the twelve bytes from this one on.
    SixBits(usize),
}

/// Where the numbers of a block are.
#[derive(Clone, Copy, Debug)]
pub struct BlockLayout {
    /// The elements of a block.
    pub elements: usize,
    /// Its size.
    pub bytes: usize,
    /// The elements of a group.
    pub group: usize,
    /// The first byte of the factor.
    pub factor: usize,
    /// Whether that is an f32. Otherwise it is an f16, like the other.
    pub is_factor_f32: bool,
    /// That of the factor of the minimums, if there are any.
    pub min_factor: Option<usize>,
    /// The low bits of the quants.
    pub low: Field,
    /// Their high bits, if any.
    pub high: Field,
    /// What is taken from those bits.
    pub zero: i32,
    /// Whether they pick from [`NON_LINEAR`].
    pub is_non_linear: bool,
    groups: Groups,
}

/// A format of quantised weights, by llama.cpp's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs, non_camel_case_types)]
pub enum BlockFormat {
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    /// `Q4_0` with a factor in f32. No GGUF file has this or the next.
    Q4_F,
    /// `Q8_0` with a factor in f32.
    Q8_F,
}

impl BlockFormat {
    /// In the order of their declaration.
    pub const ALL: [Self; 14] = {
        use BlockFormat::*;
        [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, Q4_F, Q8_F]
    };

    /// Where the numbers of a block are.
    #[inline(always)]
    #[rustfmt::skip]
    pub const fn layout(self) -> BlockLayout {
        use Groups::*;
        const NONE: Field = NO_FIELD;
        let ((elements, bytes, group), (factor, min_factor), (low, high, zero), groups) = match self {
            Self::Q8_0 => ((32, 34, 32), (0, None), (field(2, 32, 8), NONE, 128), Single),
            Self::Q4_0 => ((32, 18, 32), (0, None), (field(2, 16, 4), NONE, 8), Single),
            Self::Q4_1 => ((32, 20, 32), (0, Some(2)), (field(4, 16, 4), NONE, 0), Single),
            Self::Q5_0 => ((32, 22, 32), (0, None), (field(6, 16, 4), field(2, 1, 1), 16), Single),
            Self::Q5_1 => ((32, 24, 32), (0, Some(2)), (field(8, 16, 4), field(4, 1, 1), 0), Single),
            Self::IQ4_NL => ((32, 18, 32), (0, None), (field(2, 16, 4), NONE, 0), Single),
            Self::Q4_F => ((32, 20, 32), (0, None), (field(4, 16, 4), NONE, 8), Single),
            Self::Q8_F => ((32, 36, 32), (0, None), (field(4, 32, 8), NONE, 128), Single),
            Self::Q2_K => (
                (256, 84, 16), (80, Some(82)), (field(16, 32, 2), NONE, 0), Both(field(0, 16, 4)),
            ),
            Self::Q3_K => (
                (256, 110, 16), (108, None), (field(32, 32, 2), field(0, 32, 1), 4),
                Scales(field(96, 8, 4), field(104, 4, 2), 32),
            ),
            Self::Q4_K => ((256, 144, 32), (0, Some(2)), (field(16, 32, 4), NONE, 0), SixBits(4)),
            Self::Q5_K => (
                (256, 176, 32), (0, Some(2)), (field(48, 32, 4), field(16, 32, 1), 0), SixBits(4),
            ),
            Self::Q6_K => (
                (256, 210, 16), (208, None), (field(0, 64, 4), field(128, 32, 2), 32),
                Scales(field(192, 16, 8), NONE, 128),
            ),
            Self::IQ4_XS => (
                (256, 136, 32), (0, None), (field(8, 16, 4), NONE, 0),
                Scales(field(4, 1, 4), field(2, 1, 2), 32),
            ),
        };
        let is_non_linear = matches!(self, Self::IQ4_NL | Self::IQ4_XS);
        let is_factor_f32 = matches!(self, Self::Q4_F | Self::Q8_F);
        BlockLayout {
            elements, bytes, group, factor, is_factor_f32, min_factor, low, high, zero, is_non_linear, groups,
        }
    }

    /// The bytes of this many elements, if they are whole blocks.
    pub fn bytes_of(self, elements: usize) -> Option<usize> {
        let layout = self.layout();
        let blocks = elements.is_multiple_of(layout.elements).then(|| elements / layout.elements);
        blocks?.checked_mul(layout.bytes)
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl BlockLayout {
    /// The quant of an element, or its place in [`NON_LINEAR`].
    #[inline(always)]
    pub const fn quant(&self, element: usize) -> Packed {
        Packed::new(self.low.at(element), self.high.at(element), self.zero)
    }

    /// The scale and the minimum of a group.
    #[inline(always)]
    pub const fn scale_and_min(&self, group: usize) -> [Packed; 2] {
        const fn bits(byte: usize, shift: u32, width: u32) -> Bits {
            Bits { byte, shift, width }
        }
        match self.groups {
            Groups::Single => [Packed::constant(1), Packed::constant(-1)],
            Groups::Scales(low, high, zero) => {
                [Packed::new(low.at(group), high.at(group), zero), Packed::constant(0)]
            }
            Groups::Both(all) => [
                Packed::new(all.at(group), NO_BITS, 0),
                Packed::new(all.at(16 + group), NO_BITS, 0),
            ],
            Groups::SixBits(start) if group < 4 => [
                Packed::new(bits(start + group, 0, 6), NO_BITS, 0),
                Packed::new(bits(start + group + 4, 0, 6), NO_BITS, 0),
            ],
            Groups::SixBits(start) => [
                Packed::new(bits(start + group + 4, 0, 4), bits(start + group - 4, 6, 2), 0),
                Packed::new(bits(start + group + 4, 4, 4), bits(start + group, 6, 2), 0),
            ],
        }
    }

    /// Writes the elements of one block.
    #[inline(always)]
    pub fn dequantize(&self, block: &[u8], elements: &mut [f32]) {
        let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
        let factor = match self.is_factor_f32 {
            true => f32::from_le_bytes(std::array::from_fn(|at| block[self.factor + at])),
            false => half(self.factor),
        };
        let factors = [factor, self.min_factor.map_or(0.0, half)];
        for (group, elements) in elements.chunks_mut(self.group).enumerate() {
            let integers = self.scale_and_min(group);
            let [scale, min] = [0, 1].map(|at| factors[at] * integers[at].read(block) as f32);
            for (at, element) in elements.iter_mut().enumerate() {
                let quant = self.quant(group * self.group + at).read(block);
                let quant =
                    if self.is_non_linear { NON_LINEAR[quant as usize].into() } else { quant };
                *element = scale * quant as f32 - min;
            }
        }
    }
}
