//! The two ways in which vocabularies spell bytes.

use std::sync::LazyLock;

/// SentencePiece's space.
pub const SPACE: &str = "▁";

/// The printable character that stands for each byte in a vocabulary of bytes.
pub static LETTERS: LazyLock<[char; 256]> = LazyLock::new(|| {
    let mut others = '\u{100}'..;
    std::array::from_fn(|byte| match byte as u8 {
        own @ (b'!'..=b'~' | 0xa1..=0xac | 0xae..) => own.into(),
        _ => others.next().unwrap_or_default(),
    })
});

pub fn of_byte_level(piece: &str) -> Vec<u8> {
    let other = |letter| Some(LETTERS.iter().position(|&own| own == letter)? as u8);
    piece.chars().filter_map(|letter| u8::try_from(letter).ok().or_else(|| other(letter))).collect()
}

/// A piece such as `<0x0A>` is one byte.
pub fn of_sentencepiece(piece: &str) -> Vec<u8> {
    let digits = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
    let byte = digits.and_then(|digits| hex::decode(digits).ok()).filter(|bytes| bytes.len() == 1);
    byte.unwrap_or_else(|| piece.replace(SPACE, " ").into())
}
