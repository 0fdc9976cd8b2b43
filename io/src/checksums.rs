//! Hetr's own safetensors files, whose metadata has a format, a version and checksums.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crc32fast::Hasher;
use hetr_graph::Array;
use indexmap::IndexMap;

use crate::safetensors::{self, Header, Metadata, Reader};
use crate::{AtomicFile, Named, refuse};

/// Of both formats.
const VERSION: u64 = 1;
const HEADER_CRC: &str = "header_crc32";
const FILE_CRC: &str = "crc32";

/// What a file holds. The checksums of each are part of its stored form.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    /// Variables, with one checksum for the header and one for each tensor.
    Checkpoint,
    /// A parameter server's tensors, named by their positions. One checksum covers them and the
    /// metadata `contents`.
    Snapshot,
}

impl Format {
    fn name(self) -> &'static str {
        match self {
            Self::Checkpoint => "hetr-checkpoint",
            Self::Snapshot => "hetr-kvstore",
        }
    }

    /// Gives `header` this metadata and its checksums. `crc` gives the CRC-32 of a tensor. The
    /// header's length does not depend on those, so it is known before the tensors are written.
    pub fn stamp(self, header: &mut Header, mut metadata: Metadata, crc: impl Fn(&str) -> u32) {
        metadata.insert("format".into(), self.name().into());
        metadata.insert("version".into(), VERSION.to_string());
        if self == Self::Snapshot {
            metadata.insert(FILE_CRC.into(), file_crc(header, &metadata, crc));
        } else {
            metadata.extend(header.entries.keys().map(|name| (crc_key(name), hex(crc(name)))));
            metadata.insert(HEADER_CRC.into(), header_crc(header, &metadata));
        }
        header.metadata = Some(metadata);
    }

    /// Replaces the file at `path` in one step.
    pub fn write(self, path: &Path, metadata: Metadata, arrays: &Named<'_>) -> io::Result<()> {
        let crcs = crcs(arrays.iter().copied());
        let mut header = Header::of_arrays(arrays)?;
        self.stamp(&mut header, metadata, |name| crcs[name]);
        AtomicFile::replace(path, |file| header.write(file, arrays))
    }

    /// The metadata of a file of this format whose header is sound, or `None` for any other file.
    pub fn check_header(self, header: &Header) -> io::Result<Option<&Metadata>> {
        // Either mark of a checkpoint will do, so that damage to one does not turn the checks off.
        let is_marked = |metadata: &&Metadata| {
            metadata.get("format").is_some_and(|format| format == self.name())
                || self == Self::Checkpoint && metadata.contains_key(HEADER_CRC)
        };
        let Some(metadata) = header.metadata.as_ref().filter(is_marked) else { return Ok(None) };
        let is_sound = if self == Self::Snapshot {
            check_version(metadata, "version", VERSION, "snapshot")?;
            metadata.get("version") == Some(&VERSION.to_string())
        } else {
            check_version(metadata, "version", VERSION, "checkpoint")?;
            metadata.get(HEADER_CRC) == Some(&header_crc(header, metadata))
        };
        match is_sound {
            true => Ok(Some(metadata)),
            false => refuse("it is damaged: its header does not match its checksum"),
        }
    }

    /// Reads and verifies a whole file, if it is of this format.
    pub fn read(self, reader: Reader) -> io::Result<Option<(Metadata, IndexMap<String, Array>)>> {
        let Some(metadata) = self.check_header(&reader.header)? else { return Ok(None) };
        let read = |name: &String| Ok((name.clone(), reader.read(name)?));
        let arrays: IndexMap<_, _> =
            reader.header.entries.keys().map(read).collect::<io::Result<_>>()?;
        let crcs = crcs(arrays.iter().map(|(name, array)| (&**name, array)));
        if self == Self::Checkpoint {
            crcs.iter().try_for_each(|(name, &crc)| check_tensor(metadata, name, crc))?;
        } else if metadata.get(FILE_CRC)
            != Some(&file_crc(&reader.header, metadata, |name| crcs[name]))
        {
            return refuse("it is damaged: it does not match its checksum");
        }
        Ok(Some((metadata.clone(), arrays)))
    }
}

/// Refuses a file whose version under `key` is above the `known` one. Errors call it `what`.
pub fn check_version(metadata: &Metadata, key: &str, known: u64, what: &str) -> io::Result<()> {
    match metadata.get(key).and_then(|version| version.parse::<u64>().ok()) {
        Some(version) if version > known => refuse(format!(
            "it is a {what} of version {version}, and this hetr reads only version {known}"
        )),
        _ => Ok(()),
    }
}

/// Checks that a checkpoint has `crc` for the tensor `name`.
pub fn check_tensor(metadata: &Metadata, name: &str, crc: u32) -> io::Result<()> {
    match metadata.get(&crc_key(name)) == Some(&hex(crc)) {
        true => Ok(()),
        false => refuse(format!("it is damaged: {name:?} does not match its checksum")),
    }
}

fn crcs<'a>(arrays: impl Iterator<Item = (&'a str, &'a Array)>) -> BTreeMap<&'a str, u32> {
    arrays.map(|(name, array)| (name, crc32fast::hash(array.bytes()))).collect()
}

fn crc_key(tensor: &str) -> String {
    format!("crc32.{tensor}")
}

fn hex(crc: u32) -> String {
    format!("{crc:08x}")
}

/// Of what the header means rather than of its text, so that any library may rewrite the file.
fn header_crc(header: &Header, metadata: &Metadata) -> String {
    let mut text = String::new();
    for (key, value) in metadata.iter().filter(|(key, _)| *key != HEADER_CRC) {
        text += &format!("{key}\0{value}\0");
    }
    for (name, entry) in BTreeMap::from_iter(&header.entries) {
        let lens: String = entry.shape.iter().map(|len| format!("{len},")).collect();
        text += &format!("{name}\0{}\0{lens}\0", entry.dtype);
    }
    hex(crc32fast::hash(text.as_bytes()))
}

/// Of a snapshot's `contents`, and then of the type and the bytes of each tensor by position.
fn file_crc(header: &Header, metadata: &Metadata, crc: impl Fn(&str) -> u32) -> String {
    let (mut hasher, mut entries) = (Hasher::new(), Vec::from_iter(&header.entries));
    hasher.update(metadata.get("contents").map_or(&[], String::as_bytes));
    entries.sort_by_key(|(name, _)| (name.len(), *name));
    for (name, entry) in entries {
        let dtype = safetensors::dtype(entry).map_or(String::new(), |dtype| dtype.to_string());
        let (from, to) = entry.data_offsets;
        hasher.update(format!("{dtype}{:?}", entry.shape).as_bytes());
        hasher.combine(&Hasher::new_with_initial_len(crc(name), (to - from) as u64));
    }
    hex(hasher.finalize())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stored fixtures have too few tensors to tell positions from names.
    #[test]
    fn a_snapshots_checksum_takes_its_tensors_by_position() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        let arrays = (0..12).map(|len| {
            let bytes = vec![len as u8; len];
            (len.to_string(), Array::from_buffer(hetr_graph::DType::U8, vec![len], bytes))
        });
        let arrays = Vec::from_iter(arrays);
        let named = Vec::from_iter(arrays.iter().map(|(name, array)| (&**name, array)));
        Format::Snapshot.write(&path, [("contents".into(), "{}".into())].into(), &named).unwrap();

        let mut hashed = b"{}".to_vec();
        for (name, array) in &arrays {
            hashed.extend([format!("u8[{name}]").as_bytes(), array.bytes()].concat());
        }
        let reader = Reader::new(std::fs::File::open(&path).unwrap()).unwrap();
        let (metadata, read) = Format::Snapshot.read(reader).unwrap().unwrap();
        assert_eq!(metadata[FILE_CRC], hex(crc32fast::hash(&hashed)));
        assert!(read.into_iter().eq(arrays));
    }
}
