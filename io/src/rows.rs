//! An array that stays in its file, and is read some rows at a time.
//!
//! Rows are read and not mapped, so they do not count as this process's memory, and a file that
//! shrinks gives an error rather than a signal.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use crc32fast::Hasher;
use hetr_graph::{Array, DType};
use tempfile::{SpooledData, SpooledTempFile};

use crate::elements::{self, Layout, byte_len};
use crate::refuse;

/// An array of up to this size is kept in memory. A pass over a larger one takes this much at a time.
const PIECE_BYTES: usize = 4 << 20;
/// Each block of a transposition takes one read for each column, so these are larger.
const TRANSPOSED_BYTES: usize = 32 << 20;

impl Layout {
    /// Whether the array is better left in its file.
    pub fn is_large(&self) -> bool {
        byte_len(self.dtype, &self.shape).is_ok_and(|len| len > PIECE_BYTES as u64)
    }

    fn check_len(&self, found: u64) -> io::Result<()> {
        let (Self { dtype, shape, .. }, needed) = (self, byte_len(self.dtype, &self.shape)?);
        let problem = if found < needed { "is cut short" } else { "has more" };
        match found == needed {
            true => Ok(()),
            false => {
                refuse(format!("{dtype}{shape:?} needs {needed} bytes, and the file {problem}"))
            }
        }
    }
}

enum Store {
    Memory(Vec<u8>),
    File { file: File, start: u64, stamp: (u64, Option<SystemTime>) },
}

fn stamp(file: &File) -> io::Result<(u64, Option<SystemTime>)> {
    file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()))
}

impl Store {
    fn of_file(file: File, start: u64) -> io::Result<Self> {
        Ok(Self::File { stamp: stamp(&file)?, file, start })
    }

    /// What `fill` writes: in memory if that is little, and otherwise in a file without a name.
    fn spooled(fill: impl FnOnce(&mut Spool) -> io::Result<()>) -> io::Result<Self> {
        let mut spool = Spool(SpooledTempFile::new(PIECE_BYTES));
        fill(&mut spool)?;
        match spool.0.into_inner() {
            SpooledData::InMemory(bytes) => Ok(Self::Memory(bytes.into_inner())),
            SpooledData::OnDisk(file) => Self::of_file(file, 0),
        }
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> io::Result<()> {
        match self {
            Self::Memory(bytes) => into.copy_from_slice(&bytes[offset..][..into.len()]),
            Self::File { file, start, .. } => file.read_exact_at(into, start + offset as u64)?,
        }
        Ok(())
    }

    fn check_unchanged(&self) -> io::Result<()> {
        match self {
            Self::File { file, stamp: first, .. } if stamp(file)? != *first => {
                refuse("it was changed while it was in use")
            }
            _ => Ok(()),
        }
    }
}

/// A temporary copy, whose errors say where it is.
struct Spool(SpooledTempFile);

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).or_else(|error| {
            refuse(format!(
                "it cannot be unpacked into {}: {error}. Set TMPDIR to a folder with room, or save \
                 it uncompressed and in C order",
                std::env::temp_dir().display()
            ))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The checksum of a member of a zip archive, which the first whole pass compares.
struct Crc {
    header: Hasher,
    expected: u32,
    is_compared: AtomicBool,
}

/// An array whose rows, along its first axis, can be read in any order and from any thread.
pub struct Rows {
    /// Never in Fortran's order.
    layout: Layout,
    store: Store,
    crc: Option<Crc>,
}

impl Rows {
    /// The elements that fill this range of `file`.
    pub(crate) fn in_place(file: &File, range: Range<u64>, layout: Layout) -> io::Result<Self> {
        let len = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
        layout.check_len(len)?;
        if layout.is_large() {
            return Self::new(Store::of_file(file.try_clone()?, range.start)?, layout);
        }
        let mut bytes = vec![0; len as usize];
        file.read_exact_at(&mut bytes, range.start)?;
        Self::new(Store::Memory(bytes), layout)
    }

    /// A copy of the elements that fill the rest of `reader`, which cannot seek.
    pub(crate) fn copied(reader: impl Read, layout: Layout) -> io::Result<Self> {
        // Asking for one byte more also makes gzip and zip compare their checksums.
        let mut reader = reader.take(byte_len(layout.dtype, &layout.shape)? + 1);
        let store = Store::spooled(|spool| {
            let mut spool = io::BufWriter::with_capacity(1 << 18, spool);
            layout.check_len(io::copy(&mut reader, &mut spool)?)?;
            spool.flush()
        })?;
        Self::new(store, layout)
    }

    /// Says that the file has this checksum from the `header` before the elements to their end.
    pub(crate) fn with_crc(mut self, header: u64, expected: u32) -> io::Result<Self> {
        if let Store::File { file, start, .. } = &self.store {
            let (mut bytes, mut hasher) = (vec![0; (start - header) as usize], Hasher::new());
            file.read_exact_at(&mut bytes, header)?;
            hasher.update(&bytes);
            self.crc = Some(Crc { header: hasher, expected, is_compared: false.into() });
        }
        Ok(self)
    }

    fn new(store: Store, layout: Layout) -> io::Result<Self> {
        let mut rows = Self { layout, store, crc: None };
        if std::mem::take(&mut rows.layout.is_fortran) && rows.shape().len() > 1 {
            rows.store = Store::spooled(|spool| rows.transpose(spool))?;
            rows.layout.big_endian = cfg!(target_endian = "big");
        }
        Ok(rows)
    }

    /// Writes elements that lie in Fortran's order row by row, since each row would take a read
    /// for every element.
    fn transpose(&self, to: &mut Spool) -> io::Result<()> {
        let size = self.dtype().size();
        for block in self.blocks(TRANSPOSED_BYTES) {
            let mut reversed = self.zeros(block.len())?;
            let shape = Vec::from_iter(reversed.shape().iter().rev().copied());
            for (column, into) in reversed.bytes_mut().chunks_mut(block.len() * size).enumerate() {
                self.store.read((column * self.len() + block.start) * size, into)?;
            }
            elements::normalise(&mut reversed, self.layout.big_endian);
            let reversed = reversed.reshaped(shape).expect("it has as many elements");
            to.write_all(elements::transposed(&reversed).bytes())?;
        }
        Ok(())
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.layout.dtype
    }

    /// That of the whole array.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    /// An array without axes has no rows.
    fn len(&self) -> usize {
        self.shape().first().copied().unwrap_or(0)
    }

    fn row_bytes(&self) -> usize {
        self.shape().iter().skip(1).product::<usize>() * self.dtype().size()
    }

    /// All rows, in runs of about this many bytes.
    fn blocks(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        let len = self.len();
        let count = bytes.checked_div(self.row_bytes()).unwrap_or(len).max(1);
        (0..len).step_by(count).map(move |start| start..len.min(start + count))
    }

    fn zeros(&self, rows: usize) -> io::Result<Array> {
        let shape = Vec::from_iter([rows].into_iter().chain(self.shape().iter().skip(1).copied()));
        let array = Array::try_zeros(self.dtype(), shape);
        array.map_or_else(|| refuse(format!("there is not enough memory for {rows} rows")), Ok)
    }

    /// These rows, in this order.
    pub fn read(&self, rows: &[usize]) -> io::Result<Array> {
        if let Some(row) = rows.iter().find(|&&row| row >= self.len()) {
            return refuse(format!("row {row} is out of range for {} samples", self.len()));
        }
        let (mut array, width, mut filled) = (self.zeros(rows.len())?, self.row_bytes(), 0);
        let outcome = rows.chunk_by(|a, b| a + 1 == *b).try_for_each(|run| {
            let into = &mut array.bytes_mut()[filled..][..run.len() * width];
            filled += into.len();
            self.store.read(run[0] * width, into)
        });
        self.store.check_unchanged().and(outcome)?;
        elements::normalise(&mut array, self.layout.big_endian);
        Ok(array)
    }

    /// Whether it has a checksum that no pass has compared yet.
    pub fn is_unverified(&self) -> bool {
        self.crc.as_ref().is_some_and(|crc| !crc.is_compared.load(Ordering::Relaxed))
    }

    /// One pass over all rows: some at a time, with the number of the first. The last piece fails if
    /// the file does not match its checksum.
    pub fn pieces(&self) -> impl Iterator<Item = io::Result<(usize, Array)>> {
        let mut crc = self.crc.as_ref().map(|crc| (crc, crc.header.clone()));
        self.blocks(PIECE_BYTES).map(move |block| {
            let mut array = self.zeros(block.len())?;
            let outcome = self.store.read(block.start * self.row_bytes(), array.bytes_mut());
            self.store.check_unchanged().and(outcome)?;
            if let Some((crc, hasher)) = &mut crc {
                hasher.update(array.bytes());
                if block.end == self.len() {
                    if hasher.clone().finalize() != crc.expected {
                        return refuse("it is damaged: it does not match its checksum");
                    }
                    crc.is_compared.store(true, Ordering::Relaxed);
                }
            }
            elements::normalise(&mut array, self.layout.big_endian);
            Ok((block.start, array))
        })
    }
}
