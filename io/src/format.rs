//! Telling what a file is by its first bytes.

use std::io::{self, Cursor, Read};

use super::{npy, refuse};

pub enum Format {
    Npy,
    Idx,
    Zip,
    Safetensors,
    Gguf,
    Gzip,
    /// Something that is not read, in words.
    Other(String),
}

pub const PICKLE: &str = "a Python pickle, such as torch.save writes, which is never read because \
    it can run code (save the arrays with safetensors or numpy.savez)";

impl Format {
    /// The format, and a reader that starts where `reader` did.
    pub fn of(mut reader: impl Read) -> io::Result<(Self, impl Read)> {
        let mut start = Vec::new();
        reader.by_ref().take(64).read_to_end(&mut start)?;
        Ok((Self::starting_with(&start), Cursor::new(start).chain(reader)))
    }

    fn starting_with(start: &[u8]) -> Self {
        let other = |what: &str| Self::Other(what.into());
        let text = crate::text::decode(start);
        let text = text.as_bytes().trim_ascii_start();
        match start {
            [] => other("empty"),
            // First, because it starts with a length, which can look like any magic number.
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Self::Safetensors,
            _ if start.starts_with(npy::MAGIC) => Self::Npy,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => Self::Zip,
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0, 0, 0x08..=0x0e, ..] => Self::Idx,
            [0x80, 2..=5, ..] => other(PICKLE),
            [0x89, b'H', b'D', b'F', ..] => other("an HDF5 file"),
            _ if text.starts_with(b"version https://git-lfs") => {
                other("a Git LFS pointer (`git lfs pull` fetches the file itself)")
            }
            _ if matches!(text, [b'<', b'!' | b'?' | b'h' | b'H', ..]) => {
                other("an HTML or XML page, as a failed download leaves")
            }
            [_, _, _, _, _, _, _, _, b'{', b'"', ..] => Self::Safetensors,
            _ => {
                let first = start[..start.len().min(16)].escape_ascii();
                Self::Other(format!("something that starts with \"{first}\""))
            }
        }
    }

    /// The error for a file of this format where `wanted` was.
    pub fn refuse<T>(self, wanted: &str) -> io::Result<T> {
        let found = match &self {
            Self::Npy => "a .npy file, whose one array has no name",
            Self::Idx => "an IDX file, whose one array has no name",
            Self::Zip => "a zip archive, such as a .npz file of named arrays",
            Self::Safetensors => "a safetensors file of named arrays",
            Self::Gguf => "a GGUF file, which `hetr generate` takes",
            Self::Gzip => "gzipped",
            Self::Other(what) => what,
        };
        refuse(format!("it is not {wanted}: it is {found}"))
    }
}
