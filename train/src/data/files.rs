//! Named arrays that stay in their files.

use std::fmt;
use std::path::Path;

use hetr_io::Archive;
use hetr_runtime::internal::at;
use hetr_runtime::{DType, Error, Result};
use indexmap::IndexMap;

use super::arrays::{check_lengths, checksum, describe};
use super::column::Column;
use super::{Arrays, Dataset};
use crate::internal::{ArrayFilesExt, ArraysExt};

/// A [`Dataset`] of any size, which reads each batch from its files. Its samples lie along the first
/// axis of every array, and its batches and checksums are those of [`Arrays`] on the same files.
///
/// An array that is compressed or in Fortran's order is first unpacked into a temporary file. A
/// file that is rewritten while it is in use gives an error.
///
/// ```
/// use hetr::data::{ArrayFiles, Arrays, Dataset};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// # Arrays::new().with("x", &[1f32, 2., 3.]).with("id", &[0u8; 3]).write(folder.join("data.npz"))?;
/// # Arrays::new().with("y", &[7i64, 8, 9]).write(folder.join("labels.npy"))?;
/// let inputs = ArrayFiles::open(folder.join("data.npz"))?.only(["x"]);
/// assert!(inputs.names().eq(["x"]));
///
/// let labels = ArrayFiles::new().with_file("y", folder.join("labels.npy"))?; // 7, 8, 9
/// assert_eq!(labels.batch(&[2, 0])?, Arrays::new().with("y", &[9i64, 7]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct ArrayFiles {
    columns: IndexMap<String, Column>,
    /// The arrays of a file that have no dtype of hetr, each with the error for whoever wants it.
    unreadable: IndexMap<String, Error>,
}

impl ArrayFiles {
    /// No arrays.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens a `.npz` or safetensors file, whatever its name. It leaves out the arrays that
    /// [`Arrays::read`] does.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_some(path.as_ref(), |_| true)
    }

    /// Adds the array of a `.npy` or IDX file, which may be gzipped, in place of any other of that
    /// name.
    pub fn with_file(mut self, name: &str, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        self.insert(name, Column::new(path, at(path, hetr_io::rows_of_one)?));
        Ok(self)
    }

    /// Only the arrays of these names.
    #[must_use]
    pub fn only<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut kept = Self::new();
        for name in names {
            kept.columns.extend(self.columns.swap_remove_entry(name));
            kept.unreadable.extend(self.unreadable.swap_remove_entry(name));
        }
        kept
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.columns.keys().map(String::as_str)
    }

    pub(crate) fn column(&self, name: &str) -> Option<&Column> {
        self.columns.get(name)
    }

    pub(crate) fn insert(&mut self, name: &str, column: Column) {
        self.unreadable.swap_remove(name);
        self.columns.insert(name.into(), column);
    }
}

impl ArrayFilesExt for ArrayFiles {
    fn open_some(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let (mut archive, mut all) = (at(path, Archive::open)?, Self::new());
        for name in archive.names().into_iter().filter(|name| wanted(name)) {
            let rows = archive.rows(&name);
            let is_unsupported = rows.as_ref().is_err_and(hetr_io::is_unsupported);
            match at(path, |_| rows) {
                Err(error) if is_unsupported => _ = all.unreadable.insert(name, error),
                rows => all.insert(&name, Column::new(path, rows?)),
            }
        }
        Ok(all)
    }

    fn check_readable(&self, name: &str) -> Result<()> {
        self.unreadable.get(name).cloned().map_or(Ok(()), Err)
    }

    fn extend(&mut self, other: Self) {
        self.columns.extend(other.columns);
    }

    fn convert(&mut self, name: &str, dtype: DType) -> Result<()> {
        let is_alike = |column: &&mut Column| column.dtype.kind() == dtype.kind();
        if let Some(column) = self.columns.get_mut(name).filter(is_alike) {
            *column = column.converted(name, dtype)?;
        }
        Ok(())
    }
}

impl Dataset for ArrayFiles {
    fn len(&self) -> usize {
        self.columns.first().and_then(|(_, column)| column.shape.first().copied()).unwrap_or(0)
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        self.check()?;
        let mut batch = Arrays::new();
        for (name, column) in &self.columns {
            batch.insert(name, column.read(rows)?);
        }
        Ok(batch)
    }

    fn check(&self) -> Result<()> {
        check_lengths(self, self.columns.values().map(|column| &*column.shape))?;
        self.columns.values().try_for_each(Column::verify)
    }

    fn checksum(&self, name: &str) -> Option<u64> {
        // A file that cannot be read fails again, and with its error, at the batch that needs it.
        let column = self.column(name)?;
        Some(checksum(column.dtype, &column.shape, column.crc().ok()?))
    }

    fn read_by(&self, names: &[String]) -> Result<Option<Box<dyn Dataset + '_>>> {
        names.iter().try_for_each(|name| self.check_readable(name))?;
        let read = self.clone().only(names.iter().map(String::as_str));
        // With no array left there would be no samples, which would hide that an input is missing.
        Ok(if read.columns.is_empty() { None } else { Some(Box::new(read)) })
    }
}

/// Names, dtypes and shapes, as in `{"x": f32[3, 2]}`.
impl fmt::Debug for ArrayFiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe(
            f,
            self.columns.iter().map(|(name, column)| (&**name, column.dtype, &*column.shape)),
        )
    }
}
