//! From bytes, which may be anything, back to values.

use std::array::from_fn;

use hetr_graph::half::{bf16, f16};

use super::bits::unpack;
use super::{Codec, CodecError, drawn, index_bits, kept};

/// Overwrites `out` with the tensor in `bytes`. After an error it is as it was.
pub fn decode(codec: Codec, bytes: &[u8], out: &mut [f32]) -> Result<(), CodecError> {
    check_bytes(codec, bytes, out.len())?;
    if matches!(codec, Codec::TopK { .. } | Codec::RandomK { .. }) {
        out.fill(0.0);
    }
    apply(codec, bytes, out, |slot, value| *slot = value);
    Ok(())
}

/// Adds the tensor in `bytes` to `total`. After an error it is as it was.
pub fn decode_add(codec: Codec, bytes: &[u8], total: &mut [f32]) -> Result<(), CodecError> {
    check_bytes(codec, bytes, total.len())?;
    apply(codec, bytes, total, |slot, value| *slot += value);
    Ok(())
}

fn check_bytes(codec: Codec, bytes: &[u8], elements: usize) -> Result<(), CodecError> {
    codec.check()?;
    let (found, expected) = (bytes.len(), codec.encoded_len(elements));
    if found != expected {
        return Err(CodecError(format!(
            "{elements} elements take {expected} bytes as {codec}, not {found}"
        )));
    }
    if let (Codec::TopK { ratio }, 1..) = (codec, elements) {
        let count = kept(elements, ratio);
        let indices = unpack(&bytes[4 * count..], index_bits(elements)).take(count);
        if !indices.chain([elements as u64]).is_sorted_by(|a, b| a < b) {
            return Err(CodecError(format!("the indices of {codec} do not rise to {elements}")));
        }
    }
    Ok(())
}

/// Calls `put` with each value in `bytes`, which have been checked, and its slot in `out`.
pub(super) fn apply(codec: Codec, bytes: &[u8], out: &mut [f32], put: impl Fn(&mut f32, f32)) {
    fn all(out: &mut [f32], values: impl Iterator<Item = f32>, put: impl Fn(&mut f32, f32)) {
        out.iter_mut().zip(values).for_each(|(slot, value)| put(slot, value));
    }
    let floats =
        |from: usize| bytes[from..].as_chunks().0.iter().map(|word| f32::from_le_bytes(*word));
    let (halves, elements) = (bytes.as_chunks().0.iter(), out.len());
    let scale = floats(0).next().unwrap_or(0.0);
    match codec {
        _ if elements == 0 => {}
        Codec::None => all(out, floats(0), put),
        Codec::Fp16 => all(out, halves.map(|half| f16::from_le_bytes(*half).into()), put),
        Codec::Bf16 => all(out, halves.map(|half| bf16::from_le_bytes(*half).into()), put),
        Codec::OneBit => by_table::<8>(&bytes[4..], &[scale, -scale], out, put),
        Codec::TwoBit { threshold } => {
            by_table::<4>(bytes, &[0.0, f32::NAN, -threshold, threshold], out, put);
        }
        Codec::Steps { step, bits, .. } => {
            let mut codes: [f32; 256] =
                from_fn(|code| (code as i32 - (1 << (bits - 1))) as f32 * step);
            codes[0] = f32::NAN;
            if bits == 4 {
                by_table::<2>(bytes, &codes, out, put)
            } else {
                by_table::<1>(bytes, &codes, out, put)
            }
        }
        Codec::TopK { ratio } => {
            let count = kept(elements, ratio);
            let indices = unpack(&bytes[4 * count..], index_bits(elements)).take(count);
            indices.zip(floats(0)).for_each(|(at, value)| put(&mut out[at as usize], value));
        }
        Codec::RandomK { ratio } => {
            let indices = drawn(u64::from_le_bytes(bytes.as_chunks().0[0]), elements, ratio);
            indices.zip(floats(8)).for_each(|(at, value)| put(&mut out[at], value));
        }
        Codec::Qsgd { bits } | Codec::Dither { bits } => {
            let top = (1u64 << (bits - 1)) - 1;
            let value = |code: u64| {
                let fraction = match (codec, code & top) {
                    (Codec::Qsgd { .. }, level) | (_, level @ 0) => level as f32 / top as f32,
                    (_, level) => f32::from_bits(((127 + level - top) as u32) << 23),
                };
                fraction * if code > top { -scale } else { scale }
            };
            all(out, unpack(&bytes[4..], bits.into()).map(value), put);
        }
        _ => unreachable!("{codec} has no decoder"),
    }
}

/// Looks up the `N` codes in each byte.
fn by_table<const N: usize>(
    bytes: &[u8],
    codes: &[f32],
    out: &mut [f32],
    put: impl Fn(&mut f32, f32),
) {
    let width = 8 / N;
    let table: [[f32; N]; 256] =
        from_fn(|byte| from_fn(|at| codes[byte >> (8 - width * (at + 1)) & ((1 << width) - 1)]));
    let spread = |slots: &mut [f32], byte: u8| {
        slots.iter_mut().zip(table[usize::from(byte)]).for_each(|(slot, value)| put(slot, value));
    };
    let (whole, rest) = out.as_chunks_mut::<N>();
    whole.iter_mut().zip(bytes).for_each(|(slots, &byte)| spread(slots, byte));
    spread(rest, bytes[bytes.len() - 1]);
}
