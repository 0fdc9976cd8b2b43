//! Results go to stdout or to files, and everything else to stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use hetr_io::AtomicFile;
use hetr_io::screen::Stderr;
use hetr_runtime::internal::{at, errors};
use hetr_train::internal::ArraysExt;
use serde_json::Value;

use crate::data::Arrays;
use crate::{DType, Result};

/// What stdout gets.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    /// Only JSON, an object on each line.
    Json,
}

impl Format {
    /// Prints one of two forms of a result.
    pub fn show(self, text: impl Display, json: Value) -> Result<()> {
        self.text(text).and_then(|()| self.json(json))
    }

    /// Prints what only people get.
    pub fn text(self, text: impl Display) -> Result<()> {
        if self == Self::Text { print(&printable(text)) } else { Ok(()) }
    }

    /// Prints what only scripts get.
    pub fn json(self, json: Value) -> Result<()> {
        let escape = |c: char| match c.is_control() {
            true => format!("\\u{:04x}", u32::from(c)),
            false => c.into(),
        };
        match self {
            Self::Text => Ok(()),
            Self::Json => print(&String::from_iter(json.to_string().chars().map(escape))),
        }
    }
}

/// A reader that has had enough, such as `head`, is no failure. All ranks have the same results, so
/// only the first writes them.
fn print(line: &str) -> Result<()> {
    if crate::rank() > 0 {
        return Ok(());
    }
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(errors::file("stdout".into(), error.to_string()))
        }
        _ => Ok(()),
    }
}

pub fn remark(text: impl Display) {
    // In one write, so that the lines of several ranks do not mix.
    let _ = Stderr.write_all((printable(text) + "\n").as_bytes());
}

/// Names from a model must not steer the terminal.
pub fn printable(text: impl Display) -> String {
    text.to_string().replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}")
}

pub fn write_text(path: &Path, text: &str) -> Result<()> {
    at(path, |path| AtomicFile::replace(path, |mut file| file.write_all(text.as_bytes())))
}

/// NumPy has no bf16, so its files get the same values as f32.
pub fn write_arrays(mut arrays: Arrays, path: &Path) -> Result<()> {
    if !path.extension().is_some_and(|suffix| suffix.eq_ignore_ascii_case("safetensors")) {
        let bf16 = arrays.iter().filter(|(_, array)| array.dtype() == DType::BF16);
        let widened = bf16.map(|(name, array)| (name.to_owned(), array.cast(DType::F32)));
        Vec::from_iter(widened).into_iter().for_each(|(name, array)| arrays.insert(&name, array));
    }
    arrays.write(path)
}
