//! One array of a data set that stays in its file, and how its samples are converted as they are read.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crc32fast::Hasher;
use hetr_graph::Array;
use hetr_io::Rows;
use hetr_io::convert::convert;
use hetr_runtime::internal::{Task, at};
use hetr_runtime::{DType, Result};

#[derive(Clone)]
pub struct Column {
    path: PathBuf,
    rows: Arc<Rows>,
    /// Converts any number of samples.
    map: Arc<dyn Fn(Array) -> Array + Send + Sync>,
    pub dtype: DType,
    pub shape: Vec<usize>,
    crc: OnceLock<Result<u32>>,
}

impl Column {
    pub fn new(path: &Path, rows: Rows) -> Self {
        let (dtype, shape, crc) = (rows.dtype(), rows.shape().to_vec(), OnceLock::new());
        Self {
            path: path.into(),
            rows: rows.into(),
            map: Arc::new(|array| array),
            dtype,
            shape,
            crc,
        }
    }

    pub fn read(&self, rows: &[usize]) -> Result<Array> {
        at(&self.path, |_| self.rows.read(rows)).map(&*self.map)
    }

    /// Calls `visit` with all samples, some at a time, and the number of the first.
    pub fn for_each(&self, mut visit: impl FnMut(usize, Array) -> Result<()>) -> Result<()> {
        let task = Task::of("reading the data", self.rows.shape().first().map_or(1, |&len| len));
        self.rows.pieces().try_for_each(|piece| {
            let (first, array) = at(&self.path, |_| piece)?;
            task.advance(array.shape().first().map_or(1, |&len| len));
            visit(first, (self.map)(array))
        })
    }

    /// The CRC-32 of all samples, which takes a pass over them the first time.
    pub fn crc(&self) -> Result<u32> {
        let compute = || {
            let mut hasher = Hasher::new();
            self.for_each(|_, array| {
                hasher.update(array.bytes());
                Ok(())
            })?;
            Ok(hasher.finalize())
        };
        self.crc.get_or_init(compute).clone()
    }

    /// Compares the file with its own checksum, if it has one.
    pub fn verify(&self) -> Result<()> {
        if self.rows.is_unverified() { self.crc().map(drop) } else { Ok(()) }
    }

    /// The samples after `map`, which makes a whole array of this type.
    pub fn mapped(
        &self,
        dtype: DType,
        shape: Vec<usize>,
        map: impl Fn(Array) -> Array + Send + Sync + 'static,
    ) -> Self {
        let first = self.map.clone();
        let map = Arc::new(move |array| map(first(array)));
        Self { map, dtype, shape, crc: OnceLock::new(), ..self.clone() }
    }

    pub fn cast(&self, dtype: DType) -> Self {
        match dtype == self.dtype {
            true => self.clone(),
            false => self.mapped(dtype, self.shape.clone(), move |array| cast(&array, dtype)),
        }
    }

    /// The array called `name` as `dtype`, if all its values fit that.
    pub fn converted(&self, name: &str, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        // The checksum comes with the same pass.
        let mut hasher = Hasher::new();
        self.for_each(|_, array| {
            let array = at(&self.path, |_| convert(name, array, dtype).or_else(hetr_io::refuse))?;
            hasher.update(array.bytes());
            Ok(())
        })?;
        Ok(Self { crc: Ok(hasher.finalize()).into(), ..self.cast(dtype) })
    }

    /// The same samples with this many axes, if adding or dropping last lengths of 1 gives that.
    pub fn with_rank(&self, rank: usize) -> Option<Self> {
        let mut dropped = self.shape.iter().skip(rank);
        if rank == 0 || self.shape.is_empty() || dropped.any(|&len| len != 1) {
            return None;
        }
        let resized = move |shape: &[usize]| {
            Vec::from_iter(shape.iter().copied().chain(std::iter::repeat(1)).take(rank))
        };
        Some(self.mapped(self.dtype, resized(&self.shape), move |array| {
            let shape = resized(array.shape());
            array.reshaped(shape).expect("it has as many elements")
        }))
    }
}

/// NumPy's floats are f64 unless told otherwise, so every batch of many data sets takes the first way.
fn cast(array: &Array, dtype: DType) -> Array {
    match array.view::<f64>().filter(|_| dtype == DType::F32) {
        Some(wide) => Array::from_view(&wide.mapv(|value| value as f32)),
        None => array.cast(dtype),
    }
}
