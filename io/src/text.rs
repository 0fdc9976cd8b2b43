//! Text files, as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{at, refuse};
use crate::Result;

/// A text file of at most `limit` bytes, which errors call `what`.
pub fn read_text(path: &Path, what: &str, limit: u64) -> Result<String> {
    at(path, |path| {
        let mut bytes = Vec::new();
        match File::open(path)?.take(limit + 1).read_to_end(&mut bytes)? as u64 {
            len if len > limit => refuse(format!("{what} may have at most {limit} bytes")),
            _ => Ok(decode(&bytes)),
        }
    })
}

/// UTF-8, or the UTF-16 that Windows tools save, without its byte-order mark. Other bytes, as in a
/// comment, are replaced.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let utf16 = |text: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(text.as_chunks().0.iter().copied().map(unit)))
    };
    match bytes {
        [0xff, 0xfe, text @ ..] => utf16(text, u16::from_le_bytes),
        [0xfe, 0xff, text @ ..] => utf16(text, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, text @ ..] | text => String::from_utf8_lossy(text).into_owned(),
    }
}
