//! First values that are read only when a device needs them, and only in the slices that it needs.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use crate::{Array, DType};

/// The row-major bytes of a tensor.
pub trait Contents: Send + Sync {
    /// Fills `bytes` with whole elements from `offset` on, which the tensor has.
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), String>;

    /// Whether all are zero, as the memory of a new variable is. Nothing is then written, so its
    /// pages cost nothing until they are used.
    fn is_blank(&self) -> bool {
        false
    }
}

/// Where in a file those bytes lie.
#[derive(Clone, Debug)]
pub struct InFile {
    /// An absolute path.
    pub path: PathBuf,
    /// When the file that this process has open was written.
    pub modified: Option<SystemTime>,
    /// Bytes from the start of the file to the value.
    pub offset: u64,
    /// Whether a device should map it rather than copy it, where it can.
    pub is_mapped: bool,
}

/// A variable's first value.
#[derive(Clone)]
pub struct Stored {
    /// Where devices can read it for themselves, if it is not worked out as it is read.
    pub file: Option<InFile>,
    /// The value as this process sees it.
    pub contents: Arc<dyn Contents>,
}

impl Stored {
    /// Fills `bytes` from `offset` on. Any bool that is not zero becomes one.
    pub fn read(&self, dtype: DType, offset: usize, bytes: &mut [u8]) -> Result<(), String> {
        self.contents.read(offset, bytes)?;
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    }

    /// A copy of the whole value.
    pub fn to_array(&self, dtype: DType, shape: Vec<usize>) -> Result<Array, String> {
        let size = format!("{dtype}{shape:?}");
        let mut array =
            Array::try_zeros(dtype, shape).ok_or(format!("there is no room for {size}"))?;
        self.read(dtype, 0, array.bytes_mut()).map(|()| array)
    }
}

impl fmt::Debug for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(InFile { path, offset, .. }) => write!(f, "stored in {path:?} at {offset}"),
            None => f.write_str("converted from a file"),
        }
    }
}
