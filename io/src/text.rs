//! Text files, as people save them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{at, refuse};
use crate::Result;

/// A text file of at most `limit` bytes, which errors call `what`.
pub fn read_text(path: &Path, what: &str, limit: u64) -> Result<String> {
    at(path, |path| {
        let (file, mut bytes) = (File::open(path)?, Vec::new());
        // A pipe does not tell its length.
        if file.metadata()?.len() > limit
            || file.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit
        {
            return refuse(format!("{what} may have at most {limit} bytes"));
        }
        Ok(decode(&bytes))
    })
}

/// UTF-8, or the UTF-16 that Windows tools save, without its byte-order mark. Other bytes, as in a
/// comment, are replaced.
pub(crate) fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}
