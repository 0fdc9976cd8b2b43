//! NumPy's `.npz`: a zip archive of `.npy` files.

use std::fs::File;
use std::io::{self, BufReader, Read};

use hetr_graph::Array;
use indexmap::IndexMap;
use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::format::{Format, PICKLE};
use super::{Named, Rows, in_array, npy, refuse};

pub struct Reader {
    zip: ZipArchive<BufReader<File>>,
    /// Each array's place in the archive.
    members: IndexMap<String, usize>,
    file: File,
    len: u64,
}

impl Reader {
    pub fn new(file: File) -> io::Result<Self> {
        let len = file.metadata()?.len();
        let mut zip = ZipArchive::new(BufReader::new(file.try_clone()?)).map_err(damaged)?;
        let mut members = IndexMap::new();
        for (index, name) in zip.file_names().enumerate() {
            let name = name.map_err(damaged)?;
            if name.ends_with("/data.pkl") {
                return Format::Other(PICKLE.into()).refuse("a .npz or safetensors file");
            }
            // Archive tools add files of their own.
            if let Some(name) = name.strip_suffix(".npy").filter(|_| !name.starts_with("__MACOSX/"))
            {
                members.insert(name.to_owned(), index);
            }
        }
        if members.is_empty() && !zip.is_empty() {
            return refuse("it is a zip archive with no .npy file in it");
        }
        // Members that share bytes could make a small file fill any memory.
        if zip.has_duplicate_names() || zip.has_overlapping_files().map_err(damaged)? {
            return refuse("two of its members have the same name or the same bytes");
        }
        Ok(Self { zip, members, file, len })
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.members.keys()
    }

    pub fn read(&mut self, name: &str) -> io::Result<Array> {
        let mut member = self.zip.by_index(self.members[name])?;
        npy::header(&mut member)?.read(member, self.len)
    }

    pub fn rows(&mut self, name: &str) -> io::Result<Rows> {
        let mut member = self.zip.by_index(self.members[name])?;
        let is_stored = member.compression() == CompressionMethod::Stored;
        let (start, len, crc) = (member.data_start(), member.compressed_size(), member.crc32());
        let mut rest = member.by_ref().take(if is_stored { len } else { u64::MAX });
        let layout = npy::header(&mut rest)?;
        match start.filter(|_| is_stored && layout.is_large() && !layout.is_fortran) {
            Some(start) => {
                let end = start.saturating_add(len);
                Rows::in_place(&self.file, end - rest.limit()..end, layout)?.with_crc(start, crc)
            }
            None => Rows::copied(member, layout),
        }
    }
}

fn damaged(error: ZipError) -> io::Error {
    io::Error::other(format!("its zip archive is cut short or damaged ({error})"))
}

pub fn write(file: &File, arrays: &Named<'_>) -> io::Result<()> {
    let mut zip = ZipWriter::new(file);
    // Always zip64, as NumPy writes it.
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, array) in arrays {
        zip.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut zip, array).map_err(in_array(name))?;
    }
    zip.finish()?;
    Ok(())
}
