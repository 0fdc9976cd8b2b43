//! From values to bytes, with error feedback.

use hetr_graph::half::{bf16, f16};
use hetr_graph::random::{threefry, uniform_f32};

use super::bits::pack;
use super::decode::apply;
use super::{Codec, drawn, index_bits, kept};

/// The sending end of one tensor, which remembers what its encodings have left out.
#[derive(Clone, Debug)]
pub struct Encoder {
    codec: Codec,
    seed: u64,
    round: u64,
    residual: Vec<f32>,
    /// Scratch for top-k.
    magnitudes: Vec<u32>,
}

impl Encoder {
    /// The random codecs draw from `seed`, which should differ between ranks and between tensors. A
    /// codec that fails [`Codec::check`] writes zeros, and refuses to decode them.
    pub fn new(codec: Codec, seed: u64) -> Self {
        Self { codec, seed, round: 0, residual: Vec::new(), magnitudes: Vec::new() }
    }

    /// The codec that it was made with.
    pub fn codec(&self) -> Codec {
        self.codec
    }

    /// What has not been sent yet. It is empty before the first tensor, and without error feedback.
    #[cfg(test)]
    pub(super) fn residual(&self) -> &[f32] {
        &self.residual
    }

    /// Encodes `values` plus the residual. A tensor of another length starts with no residual.
    pub fn encode(&mut self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; self.codec.encoded_len(values.len())];
        self.encode_into(values, &mut bytes);
        bytes
    }

    /// The same into `out`, which must have the [length](Codec::encoded_len) of the encoding.
    pub fn encode_into(&mut self, values: &[f32], out: &mut [u8]) {
        let Self { codec, residual, magnitudes, .. } = self;
        assert_eq!(out.len(), codec.encoded_len(values.len()));
        let key = threefry(self.seed, self.round);
        self.round += 1;
        if values.is_empty() || codec.check().is_err() {
            return out.fill(0);
        }
        // The first two leave nothing out. The error of the third, fed back, would only grow.
        if matches!(codec, Codec::None | Codec::Steps { .. } | Codec::Qsgd { bits: 2 }) {
            return write(*codec, values, key, magnitudes, out);
        }
        if residual.len() != values.len() {
            *residual = vec![0.0; values.len()];
        }
        residual.iter_mut().zip(values).for_each(|(total, value)| *total += value);
        write(*codec, residual, key, magnitudes, out);
        apply(*codec, out, residual, |left, sent| *left -= sent);
        residual.iter_mut().for_each(|left| *left = if left.is_finite() { *left } else { 0.0 });
    }
}

/// Orders like the magnitude, with NaN above infinity.
fn magnitude(value: f32) -> u32 {
    value.to_bits() & !(1 << 31)
}

fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().map(|&value| magnitude(value)).max().unwrap_or(0))
}

fn fill<const N: usize>(out: &mut [u8], items: impl Iterator<Item = [u8; N]>) {
    out.as_chunks_mut().0.iter_mut().zip(items).for_each(|(slot, item)| *slot = item);
}

/// Packs `N` codes into each byte.
fn by_bytes<const N: usize>(values: &[f32], out: &mut [u8], code: impl Fn(f32) -> u8) {
    // Codes are worked out by the block, which vectorises, and one product then gathers a byte's.
    const BLOCK: usize = 256;
    let gather = (0..N).fold(0u64, |factor, at| factor | 1 << (64 - 8 / N * (at + 1) - 8 * at));
    for (values, out) in values.chunks(BLOCK).zip(out.chunks_mut(BLOCK / N)) {
        let mut codes = [0; BLOCK];
        codes.iter_mut().zip(values).for_each(|(slot, &value)| *slot = code(value));
        for (byte, codes) in out.iter_mut().zip(codes.as_chunks::<N>().0) {
            let mut word = [0; 8];
            word[..N].copy_from_slice(codes);
            *byte = (u64::from_le_bytes(word).wrapping_mul(gather) >> 56) as u8;
        }
    }
}

fn write(codec: Codec, values: &[f32], key: u64, magnitudes: &mut Vec<u32>, out: &mut [u8]) {
    let within = |limit: f32| {
        values
            .iter()
            .map(move |&value| if value.is_finite() { value.clamp(-limit, limit) } else { value })
    };
    match codec {
        Codec::None => fill(out, values.iter().map(|value| value.to_le_bytes())),
        Codec::Fp16 => {
            fill(out, within(f16::MAX.into()).map(|value| f16::from_f32(value).to_le_bytes()))
        }
        Codec::Bf16 => {
            fill(out, within(bf16::MAX.into()).map(|value| bf16::from_f32(value).to_le_bytes()));
        }
        Codec::OneBit => {
            let total: f64 = values.iter().map(|value| f64::from(value.abs())).sum();
            out[..4].copy_from_slice(&((total / values.len() as f64) as f32).to_le_bytes());
            by_bytes::<8>(values, &mut out[4..], |value| u8::from(value < 0.0));
        }
        // 11 and 10 are the threshold and its negative, and the spare 01 stands for NaN.
        Codec::TwoBit { threshold } => by_bytes::<4>(values, out, |value| {
            let is_lost = !value.is_finite();
            u8::from((value.abs() >= threshold) & !is_lost) << 1
                | u8::from((value >= threshold) | is_lost)
        }),
        // Zero is the middle code, and the code 0 stands for NaN.
        Codec::Steps { step, bits: 4, .. } => {
            by_bytes::<2>(values, out, |value| (value / step + 8.5) as u8 & 15)
        }
        Codec::Steps { step, .. } => {
            by_bytes::<1>(values, out, |value| (value / step + 128.5) as u8)
        }
        Codec::TopK { ratio } => top_k(values, kept(values.len(), ratio), magnitudes, out),
        Codec::RandomK { ratio } => {
            let is_finite = largest(values).is_finite();
            let value = |at: usize| if is_finite { values[at] } else { f32::NAN };
            out[..8].copy_from_slice(&key.to_le_bytes());
            fill(&mut out[8..], drawn(key, values.len(), ratio).map(|at| value(at).to_le_bytes()));
        }
        Codec::Qsgd { bits } | Codec::Dither { bits } => {
            let (scale, top) = (largest(values), (1u64 << (bits - 1)) - 1);
            let code = |(at, &value): (usize, &f32)| {
                let fraction = if scale > 0.0 { value.abs() / scale } else { 0.0 };
                let (below, rest) = match codec {
                    Codec::Qsgd { .. } => even_level(fraction, top),
                    _ => halving_level(fraction, top),
                };
                let level = below + u64::from(uniform_f32(key as i64, at as i64) < rest);
                level.min(top) | (u64::from(value < 0.0) * (top + 1))
            };
            out[..4].copy_from_slice(&scale.to_le_bytes());
            pack(values.iter().enumerate().map(code), bits.into(), &mut out[4..]);
        }
        _ => unreachable!("{codec} has no encoder"),
    }
}

/// The level below `fraction`, and how far it is on the way to the next. Level `top` is 1.
fn even_level(fraction: f32, top: u64) -> (u64, f32) {
    let level = fraction * top as f32;
    (level as u64, level - level as u64 as f32)
}

/// The same where each level but 0 is half of the next.
fn halving_level(fraction: f32, top: u64) -> (u64, f32) {
    let lowest = f32::from_bits(((128 - top) as u32) << 23);
    if fraction < lowest {
        return (0, fraction / lowest);
    }
    let (exponent, mantissa) = (fraction.to_bits() >> 23, fraction.to_bits() & 0x7F_FFFF);
    (top + u64::from(exponent) - 127, mantissa as f32 / (1 << 23) as f32)
}

/// The values, and then their rising indices.
fn top_k(values: &[f32], count: usize, magnitudes: &mut Vec<u32>, out: &mut [u8]) {
    magnitudes.clear();
    magnitudes.extend(values.iter().map(|&value| magnitude(value)));
    let (_, &mut least, above) = magnitudes.select_nth_unstable(values.len() - count);
    let mut ties = count - above.iter().filter(|&&magnitude| magnitude > least).count();
    let chosen = values.iter().enumerate().filter(|&(_, &value)| {
        let is_tie = magnitude(value) == least && ties > 0;
        ties -= usize::from(is_tie);
        is_tie || magnitude(value) > least
    });
    let (slots, indices) = out.split_at_mut(4 * count);
    let codes = chosen.zip(slots.as_chunks_mut().0).map(|((at, value), slot)| {
        *slot = value.to_le_bytes();
        at as u64
    });
    pack(codes, index_bits(values.len()), indices);
}
