//! The dtype and shape of a tensor, seen as rows.

use std::fmt;
use std::ops::Range;

use hetr_graph::Array;
use hetr_runtime::DType;
use serde::{Deserialize, Serialize};

/// The type of a tensor. Its rows lie along the first axis, and a scalar is one row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorType {
    pub dtype: DType,
    pub shape: Vec<usize>,
}

impl TensorType {
    pub fn of(array: &Array) -> Self {
        Self { dtype: array.dtype(), shape: array.shape().into() }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn height(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    pub fn row_bytes(&self) -> usize {
        self.shape.iter().skip(1).product::<usize>() * self.dtype.size()
    }

    /// Where these rows lie.
    pub fn bytes_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start * self.row_bytes()..rows.end * self.row_bytes()
    }

    pub fn with_height(&self, height: usize) -> Self {
        let mut ty = self.clone();
        ty.shape.first_mut().into_iter().for_each(|len| *len = height);
        ty
    }

    /// The system gives such an array memory only where it is written.
    pub fn zeros(&self) -> Result<Array, String> {
        Array::try_zeros(self.dtype, self.shape.clone())
            .ok_or_else(|| format!("needs {self}, for which there is no room"))
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}
