//! Tensor files, checksums, atomic writes and Hugging Face. Internal: depend on `hetr` instead.
//!
//! A file's format is told by its content, and memory is taken only for elements that are there.

mod atomic;
pub mod checksums;
pub mod convert;
mod elements;
mod format;
pub mod gguf;
// Only downloads use the token and write blobs. The build with `hub` still finds dead code.
#[cfg_attr(not(feature = "hub"), allow(dead_code))]
pub mod huggingface;
mod idx;
mod npy;
mod npz;
mod rows;
pub mod safetensors;
pub mod screen;
mod text;

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

pub use atomic::AtomicFile;
use elements::Layout;
use flate2::bufread::MultiGzDecoder;
use format::Format;
use hetr_graph::Array;
pub use rows::Rows;
pub use text::read_text;

/// A file that cannot be read or written. It is hidden so that the manual of `hetr::Error` does not
/// show its conversion.
#[doc(hidden)]
#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub problem: String,
}

type Result<T, E = FileError> = std::result::Result<T, E>;

/// Arrays with their names.
pub type Named<'a> = [(&'a str, &'a Array)];

/// Runs `work` on `path`, and names the file in its error.
pub fn at<T>(path: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    work(path).map_err(|error| FileError { path: path.into(), problem: explain(&error) })
}

fn explain(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the file is cut short".into(),
        _ => error.to_string(),
    }
}

/// An error with this text.
pub fn refuse<T>(problem: impl Into<String>) -> io::Result<T> {
    Err(io::Error::other(problem.into()))
}

/// Refuses an array that is sound, but of a dtype that hetr does not have.
fn unsupported<T>(problem: impl Into<String>) -> io::Result<T> {
    Err(io::Error::new(io::ErrorKind::Unsupported, problem.into()))
}

/// Whether `error` is about an array that is sound, but of a dtype that hetr does not have.
pub fn is_unsupported(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported
}

/// Names the array in an error about it.
fn in_array(name: &str) -> impl Fn(io::Error) -> io::Error {
    move |error| {
        let kind = if is_unsupported(&error) { error.kind() } else { io::ErrorKind::Other };
        io::Error::new(kind, format!("array {name:?}: {}", explain(&error)))
    }
}

/// Reads a file of one array.
pub fn read_one(path: &Path) -> io::Result<Array> {
    let file = File::open(path)?;
    let (layout, elements, _) = open_one(&file)?;
    layout.read(elements, file.metadata()?.len())
}

/// Opens a file of one array, to read some rows at a time.
pub fn rows_of_one(path: &Path) -> io::Result<Rows> {
    let file = File::open(path)?;
    let ((layout, elements, start), metadata) = (open_one(&file)?, file.metadata()?);
    match start.filter(|_| metadata.is_file()) {
        Some(start) => Rows::in_place(&file, start..metadata.len(), layout),
        None => Rows::copied(elements, layout),
    }
}

/// The header of a file of one array, the elements, and where those start unless it is gzipped.
fn open_one(file: &File) -> io::Result<(Layout, impl Read, Option<u64>)> {
    let (format, reader) = Format::of(BufReader::new(file))?;
    let is_packed = matches!(format, Format::Gzip);
    let (format, reader): (_, Box<dyn Read>) = if is_packed {
        let (format, unpacked) = Format::of(MultiGzDecoder::new(BufReader::new(reader)))?;
        (format, Box::new(unpacked))
    } else {
        (format, Box::new(reader))
    };
    let mut counted = reader.take(u64::MAX);
    let layout = match format {
        Format::Npy => npy::header(&mut counted),
        Format::Idx => idx::header(&mut counted),
        other => other.refuse("a .npy or IDX file"),
    }?;
    let start = (!is_packed).then(|| u64::MAX - counted.limit());
    Ok((layout, counted, start))
}

/// A file of named arrays, which are read one by one.
pub enum Archive {
    /// A `.npz` file.
    Npz(npz::Reader),
    /// A safetensors file.
    Safetensors(safetensors::Reader),
}

impl Archive {
    /// Reads only its index.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::open(path)?;
        let (format, _) = Format::of(&file)?;
        file.rewind()?;
        match format {
            Format::Zip => npz::Reader::new(file).map(Self::Npz),
            Format::Safetensors => safetensors::Reader::new(file).map(Self::Safetensors),
            other => other.refuse("a .npz or safetensors file"),
        }
    }

    /// In the order of the file.
    pub fn names(&self) -> Vec<String> {
        match self {
            Self::Npz(reader) => reader.names().cloned().collect(),
            Self::Safetensors(reader) => reader.header.entries.keys().cloned().collect(),
        }
    }

    /// `name` must be one of [`Self::names`].
    pub fn read(&mut self, name: &str) -> io::Result<Array> {
        match self {
            Self::Npz(reader) => reader.read(name),
            Self::Safetensors(reader) => reader.read(name),
        }
        .map_err(in_array(name))
    }

    /// Opens one of [`Self::names`], to read some rows at a time.
    pub fn rows(&mut self, name: &str) -> io::Result<Rows> {
        match self {
            Self::Npz(reader) => reader.rows(name),
            Self::Safetensors(reader) => reader.rows(name),
        }
        .map_err(in_array(name))
    }
}

/// Writes the format that the suffix names.
pub fn write(path: &Path, arrays: &Named<'_>) -> io::Result<()> {
    let write = writer(path)?;
    AtomicFile::replace(path, |file| write(file, arrays))
}

/// Reports now what would keep [`write()`] from starting, rather than after long work.
pub fn check_writable(path: &Path) -> Result<()> {
    at(path, |path| writer(path).and_then(|_| AtomicFile::of(path))).map(drop)
}

fn writer(path: &Path) -> io::Result<fn(&File, &Named<'_>) -> io::Result<()>> {
    let suffix = path.extension().unwrap_or_default().to_ascii_lowercase();
    Ok(match suffix.to_str() {
        Some("npz") => npz::write,
        Some("safetensors") => {
            |file, arrays| safetensors::Header::of_arrays(arrays)?.write(file, arrays)
        }
        Some("npy") => |file, arrays| match *arrays {
            [(name, array)] => npy::write(file, array).map_err(in_array(name)),
            _ => refuse(format!("a .npy file holds one array, not {}; write a .npz", arrays.len())),
        },
        _ => return refuse("its name must end in .npz, .safetensors or .npy"),
    })
}
