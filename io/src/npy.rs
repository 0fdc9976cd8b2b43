//! NumPy's `.npy`: a magic string, a version, a Python dict that describes the array, and its
//! elements.
//!
//! The `npyz` crate cannot read the headers of Python 2, and puts no limit on a header or a shape.

use std::io::{self, Read, Write};

use hetr_graph::{Array, DType};

use super::elements::{self, Layout, bytes};
use super::{refuse, unsupported};

pub const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// Only structured dtypes have longer headers.
const MAX_HEADER_BYTES: usize = u16::MAX as usize;
const ALIGNMENT: usize = 64;
const QUOTES: [char; 2] = ['\'', '"'];

const CODES: [(DType, &str); 12] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::I16, "i2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::U8, "u1"),
    (DType::U16, "u2"),
    (DType::U32, "u4"),
    (DType::U64, "u8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

pub fn header(mut reader: impl Read) -> io::Result<Layout> {
    if bytes(&mut reader)? != *MAGIC {
        return refuse("it is not in the .npy format");
    }
    let len = match bytes(&mut reader)? {
        [1, 0] => u16::from_le_bytes(bytes(&mut reader)?).into(),
        [2 | 3, 0] => u32::from_le_bytes(bytes(&mut reader)?) as usize,
        [major, minor] => {
            return refuse(format!("its .npy version is {major}.{minor}; 1.0 to 3.0 are read"));
        }
    };
    if len > MAX_HEADER_BYTES {
        return unsupported(format!(
            "its header of {len} bytes is over the limit of {MAX_HEADER_BYTES}"
        ));
    }
    let mut header = vec![0; len];
    reader.read_exact(&mut header)?;
    let header = String::from_utf8_lossy(&header);

    let (dtype, big_endian) = parse_dtype(field(&header, "descr", Some)?)?;
    let shape = field(&header, "shape", parse_shape)?;
    let is_fortran = field(&header, "fortran_order", |text| {
        ["False", "True"].iter().position(|word| text.starts_with(word)).map(|found| found == 1)
    })?;
    Ok(Layout { dtype, shape, big_endian, is_fortran })
}

/// Parses the text that follows `key` in the dict.
fn field<'a, T>(header: &'a str, key: &str, parse: fn(&'a str) -> Option<T>) -> io::Result<T> {
    let value = || {
        let (_, rest) = header.split_once(key)?;
        parse(rest.strip_prefix(QUOTES)?.trim_start().strip_prefix(':')?.trim_start())
    };
    value().map_or_else(|| refuse(format!("its .npy header has no valid {key:?}")), Ok)
}

/// The dtype, and whether it is big-endian.
fn parse_dtype(text: &str) -> io::Result<(DType, bool)> {
    if text.starts_with(['[', '(']) {
        return unsupported("its dtype is structured; save each field as an array of its own");
    }
    // Python 2 may put a `u` before the quote.
    let descr = text.split(QUOTES).nth(1).unwrap_or_default();
    let code = descr.strip_prefix(['<', '>', '|', '=']).unwrap_or(descr);
    if let Some((dtype, _)) = CODES.iter().find(|(_, known)| *known == code) {
        return Ok((*dtype, descr.starts_with('>')));
    }
    let kind = match code.chars().next() {
        Some('O') => "pickled Python objects",
        Some('S' | 'U' | 'T') => "strings",
        Some('c') => "complex numbers",
        Some('M' | 'm') => "dates or durations",
        Some('V') => "raw bytes",
        _ => "an unknown type",
    };
    unsupported(format!(
        "its dtype {descr:?} holds {kind}; only bools, integers and floats of up to 64 bits \
         are read"
    ))
}

/// A tuple, whose numbers Python 2 may end with `L`.
fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let (lens, _) = text.strip_prefix('(')?.split_once(')')?;
    let lens = lens.trim().split_terminator(',');
    lens.map(|len| len.trim().trim_end_matches('L').parse().ok()).collect()
}

pub fn write(mut writer: impl Write, array: &Array) -> io::Result<()> {
    let dtype = array.dtype();
    elements::byte_len(dtype, array.shape())?;
    let Some((_, code)) = CODES.iter().find(|(known, _)| *known == dtype) else {
        return refuse(format!("NumPy has no {dtype}; write a .safetensors file"));
    };
    let order = if dtype.size() == 1 { '|' } else { '<' };
    let lens: String = array.shape().iter().map(|len| format!("{len},")).collect();
    let dict = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({lens}), }}");
    // The magic string, the version and the length come before it, and a newline after.
    let before = MAGIC.len() + 4;
    let len = (before + dict.len() + 1).next_multiple_of(ALIGNMENT) - before;
    let padded = format!("{dict:width$}\n", width = len - 1);
    let header = [MAGIC, &[1, 0][..], &(len as u16).to_le_bytes(), padded.as_bytes()];
    writer.write_all(&header.concat())?;
    writer.write_all(array.bytes())
}
