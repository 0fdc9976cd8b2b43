//! Safetensors: the length of a JSON header, the header, and then little-endian row-major tensors
//! with no gaps.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;

use hetr_graph::{Array, DType};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use super::elements::{self, bytes};
use super::{Named, in_array, refuse, unsupported};

/// The limit of the format's own library.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: u64 = 8;

const CODES: [(DType, &str); 13] = [
    (DType::Bool, "BOOL"),
    (DType::I8, "I8"),
    (DType::I16, "I16"),
    (DType::I32, "I32"),
    (DType::I64, "I64"),
    (DType::U8, "U8"),
    (DType::U16, "U16"),
    (DType::U32, "U32"),
    (DType::U64, "U64"),
    (DType::F16, "F16"),
    (DType::BF16, "BF16"),
    (DType::F32, "F32"),
    (DType::F64, "F64"),
];

#[derive(Serialize, Deserialize)]
pub struct Header {
    #[serde(rename = "__metadata__", skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    pub entries: IndexMap<String, Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    /// The dtype as the file names it, so that an unknown one harms only those who want it.
    #[serde(rename = "dtype")]
    pub code: String,
    pub shape: Vec<usize>,
    /// Where it starts and ends, counted from the end of the header.
    pub data_offsets: [u64; 2],
}

impl Entry {
    pub fn dtype(&self) -> Option<DType> {
        CODES.iter().find(|(_, code)| *code == self.code).map(|(dtype, _)| *dtype)
    }
}

impl Header {
    /// Lays tensors out with the widest dtypes first, which aligns them all.
    pub fn of<'a>(
        tensors: impl IntoIterator<Item = (&'a str, DType, Vec<usize>)>,
    ) -> io::Result<Self> {
        let mut entries = IndexMap::new();
        for (name, dtype, shape) in tensors {
            if name == "__metadata__" {
                return refuse("safetensors keeps the name \"__metadata__\" for itself");
            }
            let Some((_, code)) = CODES.iter().find(|(known, _)| *known == dtype) else {
                return refuse(format!("safetensors has no {dtype}"));
            };
            let data_offsets = [0, elements::byte_len(dtype, &shape).map_err(in_array(name))?];
            entries.insert(name.to_owned(), Entry { code: (*code).into(), shape, data_offsets });
        }
        let (mut by_width, mut end) = (Vec::from_iter(entries.values_mut()), 0);
        by_width.sort_by_key(|entry| Reverse(entry.dtype().map(DType::size)));
        for entry in by_width {
            entry.data_offsets = entry.data_offsets.map(|offset| end + offset);
            end = entry.data_offsets[1];
        }
        Ok(Self { metadata: None, entries })
    }

    /// All that comes before the tensors.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
        check_header_len(json.len() as u64)?;
        Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
    }

    /// Writes a whole file, whose `arrays` are in the order of the entries.
    pub fn write<'a>(
        &self,
        mut file: &File,
        arrays: impl IntoIterator<Item = &'a Array>,
    ) -> io::Result<()> {
        let start = self.encode()?;
        file.write_all(&start)?;
        for (array, entry) in arrays.into_iter().zip(self.entries.values()) {
            file.seek(SeekFrom::Start(start.len() as u64 + entry.data_offsets[0]))?;
            file.write_all(array.bytes())?;
        }
        Ok(())
    }

    /// Checks that the tensors fill `len` bytes exactly.
    fn check(&self, len: u64) -> io::Result<()> {
        let (mut by_offset, mut end) = (Vec::from_iter(&self.entries), 0);
        by_offset.sort_by_key(|(_, entry)| entry.data_offsets);
        for (name, entry) in by_offset {
            let [from, to] = entry.data_offsets;
            let size = entry.dtype().map(|dtype| elements::byte_len(dtype, &entry.shape));
            let size = size.transpose().map_err(in_array(name))?;
            if from != end || to < from || size.is_some_and(|size| size != to - from) {
                return refuse(format!(
                    "its header is damaged: bytes {from}..{to} do not fit the shape and place of \
                     {name:?}"
                ));
            }
            end = to;
        }
        if len != end {
            let problem = if len < end { "is cut short" } else { "is too long" };
            return refuse(format!("the file {problem}: its tensors need {end} bytes, not {len}"));
        }
        Ok(())
    }
}

fn check_header_len(len: u64) -> io::Result<()> {
    if len > MAX_HEADER_BYTES {
        return refuse(format!(
            "its header of {len} bytes is over the limit of {MAX_HEADER_BYTES}"
        ));
    }
    Ok(())
}

/// A file whose header agrees with its length.
pub struct Reader {
    pub file: File,
    pub header: Header,
    /// Where the tensors start.
    pub start: u64,
}

impl Reader {
    pub fn new(mut file: File) -> io::Result<Self> {
        let len = u64::from_le_bytes(bytes(&mut file)?);
        check_header_len(len)?;
        let start = LENGTH_BYTES + len;
        let rest = file.metadata()?.len().checked_sub(start).ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut json = vec![0; len as usize];
        file.read_exact(&mut json)?;
        let header: Header = serde_json::from_slice(&json)
            .or_else(|error| refuse(format!("its header is damaged: {error}")))?;
        header.check(rest)?;
        Ok(Self { file, header, start })
    }

    /// Checks that others who open `path` get the file that this header describes.
    pub fn check_still_at(&self, path: &Path) -> io::Result<()> {
        let stamp = |it: fs::Metadata| (it.len(), it.modified().ok());
        match stamp(self.file.metadata()?) == stamp(fs::metadata(path)?) {
            true => Ok(()),
            false => refuse("it was replaced while it was being read"),
        }
    }

    pub fn read(&mut self, name: &str) -> io::Result<Array> {
        let entry = &self.header.entries[name];
        let Some(dtype) = entry.dtype() else {
            return unsupported(format!("its dtype {:?} is not one that hetr has", entry.code));
        };
        let [from, to] = entry.data_offsets;
        self.file.seek(SeekFrom::Start(self.start + from))?;
        elements::read((&self.file).take(to - from), to - from, dtype, entry.shape.clone(), false)
    }
}

pub fn write(file: &File, arrays: &Named<'_>) -> io::Result<()> {
    let types = arrays.iter().map(|&(name, array)| (name, array.dtype(), array.shape().to_vec()));
    Header::of(types)?.write(file, arrays.iter().map(|&(_, array)| array))
}
