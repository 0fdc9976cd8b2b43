//! Named arrays in memory.

use std::fmt;
use std::path::Path;

use hetr_graph::Array;
use hetr_io::Archive;
use hetr_runtime::internal::at;
use hetr_runtime::{DType, Element, Error, Feed, Result};
use indexmap::IndexMap;
use ndarray::{ArrayViewD, AsArray, Dimension};

use super::Dataset;
use crate::internal::ArraysExt;

/// An ordered set of named arrays of any dtypes: a batch, a whole data set, or a file's contents.
///
/// As a [`Dataset`], its samples lie along the first axis of every array. Two sets are equal when
/// the same names have the same bits, in whatever order.
///
/// ```
/// use hetr::data::Arrays;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let data = Arrays::new().with("x", &[1f32, 2.]).with("y", &[0i64, 1]);
/// data.write(folder.join("data.npz"))?;
/// data.only(["y"]).write(folder.join("labels.npy"))?;
///
/// let data = Arrays::read(folder.join("data.npz"))?.with_file("z", folder.join("labels.npy"))?;
/// assert!(data.names().eq(["x", "y", "z"]));
/// assert_eq!(data.get::<i64>("z")?[1], 1);
///
/// let n = g.axis("n", 2);
/// let total = g.input::<f32>("x", n).sum(n);
/// let results = hetr.computation([total])?.run(data.only(["x"]).feeds())?;
/// assert_eq!(results.scalar::<f32>(total)?, 3.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Arrays {
    arrays: IndexMap<String, Array>,
    /// The arrays of a file that have no dtype of hetr, each with the error for whoever wants it.
    unreadable: IndexMap<String, Error>,
}

impl PartialEq for Arrays {
    fn eq(&self, other: &Self) -> bool {
        self.arrays == other.arrays
    }
}

impl Eq for Arrays {}

impl Arrays {
    /// No arrays.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a `.npz` or safetensors file, whatever its name.
    ///
    /// Arrays of text, Python objects and other dtypes that hetr does not have are left out, and
    /// nothing is unpickled. Asking for one of them gives an error that says why it is absent.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        Self::read_some(path.as_ref(), |_| true)
    }

    /// Adds a copy of an array or view of any strides, in place of any other of that name.
    #[must_use]
    pub fn with<'a, T: Element, D: Dimension>(
        mut self,
        name: &str,
        array: impl AsArray<'a, T, D>,
    ) -> Self {
        self.insert(name, Array::from_view(array));
        self
    }

    /// Adds the array of a `.npy` or IDX file, which may be gzipped, whatever its name.
    pub fn with_file(mut self, name: &str, path: impl AsRef<Path>) -> Result<Self> {
        self.insert(name, at(path.as_ref(), hetr_io::read_one)?);
        Ok(self)
    }

    /// Only the arrays of these names.
    #[must_use]
    pub fn only<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        let mut kept = Self::new();
        for name in names {
            kept.arrays.extend(self.arrays.swap_remove_entry(name));
            kept.unreadable.extend(self.unreadable.swap_remove_entry(name));
        }
        kept
    }

    /// Writes a `.npz`, a `.safetensors` or, for one array, a `.npy` file, as the suffix says. If
    /// it fails, a file that was there stays as it was.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<()> {
        at(path.as_ref(), |path| hetr_io::write(path, &self.all().0))
    }

    /// The array of this name, whose dtype must be `T`.
    pub fn get<T: Element>(&self, name: &str) -> Result<ArrayViewD<'_, T>> {
        self.check_readable(name)?;
        let absent = || Error::data(format!("there is no array {name:?} among {self:?}"));
        let array = self.array(name).ok_or_else(absent)?;
        array.view().ok_or_else(|| {
            Error::data(format!("array {name:?} is {}, not {}", array.dtype(), T::DTYPE))
        })
    }

    /// The names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.arrays.keys().map(String::as_str)
    }

    /// Each array as a feed for the input of its name.
    pub fn feeds(&self) -> impl Iterator<Item = Feed<'_>> {
        self.iter().map(|(name, array)| Feed::of_array(name, array))
    }

    fn all(&self) -> Selection<'_> {
        Selection(self.iter().collect())
    }
}

impl ArraysExt for Arrays {
    fn read_some(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        let (mut archive, mut all) = (at(path, Archive::open)?, Self::new());
        for name in archive.names().into_iter().filter(|name| wanted(name)) {
            let read = archive.read(&name);
            let is_unsupported = read.as_ref().is_err_and(hetr_io::is_unsupported);
            match at(path, |_| read) {
                Err(error) if is_unsupported => _ = all.unreadable.insert(name, error),
                read => all.insert(&name, read?),
            }
        }
        Ok(all)
    }

    fn check_readable(&self, name: &str) -> Result<()> {
        self.unreadable.get(name).cloned().map_or(Ok(()), Err)
    }

    fn array(&self, name: &str) -> Option<&Array> {
        self.arrays.get(name)
    }

    fn iter(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.arrays.iter().map(|(name, array)| (name.as_str(), array))
    }

    fn into_arrays(self) -> impl Iterator<Item = (String, Array)> {
        self.arrays.into_iter()
    }

    fn insert(&mut self, name: &str, array: Array) {
        self.unreadable.swap_remove(name);
        self.arrays.insert(name.into(), array);
    }
}

impl Dataset for Arrays {
    fn len(&self) -> usize {
        self.all().len()
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        self.all().batch(rows)
    }

    fn check(&self) -> Result<()> {
        self.all().check()
    }

    fn checksum(&self, name: &str) -> Option<u64> {
        self.all().checksum(name)
    }

    fn read_by(&self, names: &[String]) -> Result<Option<Box<dyn Dataset + '_>>> {
        names.iter().try_for_each(|name| self.check_readable(name))?;
        let mut read = self.all();
        read.0.retain(|(name, _)| names.iter().any(|wanted| wanted == name));
        // With no array left there would be no samples, which would hide that an input is missing.
        Ok(if read.0.is_empty() { None } else { Some(Box::new(read)) })
    }
}

/// Some arrays of a set, as a data set.
struct Selection<'a>(Vec<(&'a str, &'a Array)>);

impl Dataset for Selection<'_> {
    fn len(&self) -> usize {
        self.0.first().and_then(|(_, array)| array.shape().first().copied()).unwrap_or(0)
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        self.check()?;
        let (len, mut batch) = (self.len(), Arrays::new());
        if let Some(row) = rows.iter().find(|&&row| row >= len) {
            return Err(Error::data(format!("row {row} is out of range for {len} samples")));
        }
        self.0.iter().for_each(|(name, array)| batch.insert(name, select(array, rows)));
        Ok(batch)
    }

    fn check(&self) -> Result<()> {
        check_lengths(self, self.0.iter().map(|(_, array)| array.shape()))
    }

    fn checksum(&self, name: &str) -> Option<u64> {
        let (_, array) = self.0.iter().find(|(own, _)| *own == name)?;
        Some(checksum(array.dtype(), array.shape(), crc32fast::hash(array.bytes())))
    }
}

/// Refuses `data` unless each of its arrays, which have these `shapes`, has all its samples.
pub(super) fn check_lengths<'a>(
    data: &(impl Dataset + fmt::Debug),
    mut shapes: impl Iterator<Item = &'a [usize]>,
) -> Result<()> {
    match shapes.all(|shape| shape.first() == Some(&data.len())) {
        true => Ok(()),
        false => Err(Error::data(format!(
            "the arrays of a data set need first axes of one length, but they are {data:?}"
        ))),
    }
}

/// Of an array whose bytes have this `crc`. Checkpoints hold it, so it must never change.
pub(super) fn checksum(dtype: DType, shape: &[usize], crc: u32) -> u64 {
    let ty = crc32fast::hash(format!("{dtype}{shape:?}").as_bytes());
    u64::from(ty) << 32 | u64::from(crc)
}

fn select(array: &Array, rows: &[usize]) -> Array {
    let inner = &array.shape()[1..];
    let width = inner.iter().product::<usize>() * array.dtype().size();
    let mut selected = Array::zeros(array.dtype(), [&[rows.len()], inner].concat());
    let from = array.bytes();
    for (to, row) in selected.bytes_mut().chunks_exact_mut(width.max(1)).zip(rows) {
        to.copy_from_slice(&from[row * width..][..width]);
    }
    selected
}

/// Names, dtypes and shapes, as in `{"x": f32[3, 2]}`.
impl fmt::Debug for Arrays {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.all().fmt(f)
    }
}

impl fmt::Debug for Selection<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        describe(f, self.0.iter().map(|&(name, array)| (name, array.dtype(), array.shape())))
    }
}

pub(super) fn describe<'a>(
    f: &mut fmt::Formatter<'_>,
    arrays: impl Iterator<Item = (&'a str, DType, &'a [usize])>,
) -> fmt::Result {
    let mut map = f.debug_map();
    for (name, dtype, shape) in arrays {
        let shape = format!("{shape:?}");
        map.entry(&name, &format_args!("{dtype}{shape}"));
    }
    map.finish()
}
