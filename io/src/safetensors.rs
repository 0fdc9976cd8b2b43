//! Safetensors files, of which devices read and write their own parts.
//!
//! The `safetensors` crate describes and validates the tensors. Its own header is a hash map, which
//! would lose the order of the tensors and give other bytes on each run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Component, Path};

use ::safetensors::tensor::{self, Dtype, TensorInfo};
use hetr_graph::{Array, DType};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::elements::{self, Layout, bytes};
use crate::{Named, Result, Rows, at, in_array, read_text, refuse, unsupported};

/// The weights of a pretrained model, if they are in one file.
pub const WHOLE: &str = "model.safetensors";
/// Otherwise, the list of their files.
pub const INDEX: &str = "model.safetensors.index.json";

/// The limit of the format's own library.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const MAX_INDEX_BYTES: u64 = 64 << 20;
const LENGTH_BYTES: u64 = 8;

const DTYPES: [(DType, Dtype); 13] = [
    (DType::Bool, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
];

/// The texts that a file holds beside its tensors.
pub type Metadata = BTreeMap<String, String>;

/// The dtype of a tensor, or the file's name for one that hetr lacks.
pub fn dtype(entry: &TensorInfo) -> Result<DType, String> {
    let found = DTYPES.iter().find(|(_, stored)| *stored == entry.dtype);
    found.map(|(dtype, _)| *dtype).ok_or_else(|| entry.dtype.to_string())
}

/// The JSON at the start of a file.
#[derive(Serialize, Deserialize)]
pub struct Header {
    /// Its texts.
    #[serde(rename = "__metadata__", skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Metadata>,
    /// Its tensors, whose offsets count from the end of the header.
    #[serde(flatten)]
    pub entries: IndexMap<String, TensorInfo>,
}

impl Header {
    /// Lays tensors out with the widest dtypes first, which aligns them all.
    pub fn of<'a>(
        tensors: impl IntoIterator<Item = (&'a str, DType, &'a [usize])>,
    ) -> io::Result<Self> {
        let mut entries = IndexMap::new();
        for (name, dtype, shape) in tensors {
            if name == "__metadata__" {
                return refuse("safetensors keeps the name \"__metadata__\" for itself");
            }
            let len = elements::byte_len(dtype, shape).map_err(in_array(name))? as usize;
            let Some(&(_, dtype)) = DTYPES.iter().find(|(known, _)| *known == dtype) else {
                return refuse(format!("safetensors has no {dtype}"));
            };
            let entry = TensorInfo { dtype, shape: shape.into(), data_offsets: (0, len) };
            entries.insert(name.to_owned(), entry);
        }
        let (mut by_width, mut end) = (Vec::from_iter(entries.values_mut()), 0);
        by_width.sort_by_key(|entry| Reverse(entry.dtype.bitsize()));
        for TensorInfo { data_offsets, .. } in by_width {
            *data_offsets = (end, end + data_offsets.1);
            end = data_offsets.1;
        }
        Ok(Self { metadata: None, entries })
    }

    pub(crate) fn of_arrays(arrays: &Named<'_>) -> io::Result<Self> {
        Self::of(arrays.iter().map(|&(name, array)| (name, array.dtype(), array.shape())))
    }

    /// All that comes before the tensors.
    pub fn encode(&self) -> io::Result<Vec<u8>> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(size_of::<u64>()), b' ');
        check_header_len(json.len() as u64)?;
        Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
    }

    /// Writes a whole file.
    pub(crate) fn write(&self, mut file: &File, arrays: &Named<'_>) -> io::Result<()> {
        let start = self.encode()?;
        file.write_all(&start)?;
        for &(name, array) in arrays {
            file.seek(SeekFrom::Start((start.len() + self.entries[name].data_offsets.0) as u64))?;
            file.write_all(array.bytes())?;
        }
        Ok(())
    }

    /// Checks that the tensors are within hetr's limits, and fill `len` bytes exactly.
    fn check(&self, len: u64) -> io::Result<()> {
        for (name, entry) in &self.entries {
            let size = dtype(entry).ok().map(|dtype| elements::byte_len(dtype, &entry.shape));
            let (size, (from, to)) =
                (size.transpose().map_err(in_array(name))?, entry.data_offsets);
            if size.is_some_and(|size| to.checked_sub(from) != Some(size as usize)) {
                return damaged(format!("bytes {from}..{to} do not fit the shape of {name:?}"));
            }
        }
        let mut by_offset = Vec::from_iter(self.entries.clone());
        by_offset.sort_by_key(|(_, entry)| entry.data_offsets);
        let end = tensor::Metadata::new(None, by_offset).or_else(damaged)?.data_len() as u64;
        if len != end {
            let problem = if len < end { "is cut short" } else { "is too long" };
            return refuse(format!("the file {problem}: its tensors need {end} bytes, not {len}"));
        }
        Ok(())
    }
}

fn damaged<T>(cause: impl std::fmt::Display) -> io::Result<T> {
    refuse(format!("its header is damaged: {cause}"))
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
    /// The file.
    pub file: File,
    /// Its header.
    pub header: Header,
    /// Where the tensors start.
    start: u64,
}

impl Reader {
    /// Reads only the header.
    pub fn new(mut file: File) -> io::Result<Self> {
        let len = u64::from_le_bytes(bytes(&mut file)?);
        check_header_len(len)?;
        let start = LENGTH_BYTES + len;
        let rest = file.metadata()?.len().checked_sub(start).ok_or(io::ErrorKind::UnexpectedEof)?;
        let mut json = vec![0; len as usize];
        file.read_exact(&mut json)?;
        let header: Header = serde_json::from_slice(&json).or_else(damaged)?;
        header.check(rest)?;
        Ok(Self { file, header, start })
    }

    /// Where one of its tensors starts in the file.
    pub fn offset(&self, entry: &TensorInfo) -> u64 {
        self.start + entry.data_offsets.0 as u64
    }

    /// Checks that others who open `path` get the file that this header describes.
    pub fn check_still_at(&self, path: &Path) -> io::Result<()> {
        let stamp = |metadata: fs::Metadata| (metadata.len(), metadata.modified().ok());
        match stamp(self.file.metadata()?) == stamp(fs::metadata(path)?) {
            true => Ok(()),
            false => refuse("it was replaced while it was being read"),
        }
    }

    pub(crate) fn read(&self, name: &str) -> io::Result<Array> {
        let ((layout, range), mut file) = (self.locate(name)?, &self.file);
        let len = range.end - range.start;
        file.seek(SeekFrom::Start(range.start))?;
        layout.read(file.take(len), len)
    }

    pub(crate) fn rows(&self, name: &str) -> io::Result<Rows> {
        let (layout, range) = self.locate(name)?;
        Rows::in_place(&self.file, range, layout)
    }

    fn locate(&self, name: &str) -> io::Result<(Layout, Range<u64>)> {
        let entry = &self.header.entries[name];
        let dtype = dtype(entry)
            .or_else(|code| unsupported(format!("its dtype {code:?} is not one that hetr has")))?;
        let shape = entry.shape.clone();
        let range = self.offset(entry)..self.start + entry.data_offsets.1 as u64;
        Ok((Layout { dtype, shape, big_endian: false, is_fortran: false }, range))
    }
}

/// The files that an [`INDEX`] lists, which are in its folder.
pub fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = read_text(index, "an index of shards", MAX_INDEX_BYTES)?;
    at(index, |_| {
        let index: Index = serde_json::from_str(&text)?;
        let names: BTreeSet<_> = index.weight_map.into_values().collect();
        let is_inside = |name: &String| {
            Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        match names.iter().find(|name| !is_inside(name)) {
            Some(name) => refuse(format!("the shard {name:?} is outside the model's folder")),
            None => Ok(names),
        }
    })
}
