//! Tensors to and from Python, by DLPack and without copies.
#![allow(unsafe_code)]

use dlpark::ffi::{DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned};
use dlpark::metadata::Dynamic;
use dlpark::python::{ImportedDlpack, from_dlpack};
use hetr::ndarray::ArrayViewD;
use hetr_graph::{Array, DType, Feed, with_element};
use hetr_launcher::Loan;
use hetr_runtime::internal::Spare;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use crate::error::misuse;

/// Each dtype as PyTorch and DLPack call it.
const DTYPES: &[(DType, &str, DLDataType)] = &[
    (DType::Bool, "bool", DLDataType::BOOL),
    (DType::I8, "int8", DLDataType::I8),
    (DType::I16, "int16", DLDataType::I16),
    (DType::I32, "int32", DLDataType::I32),
    (DType::I64, "int64", DLDataType::I64),
    (DType::U8, "uint8", DLDataType::U8),
    (DType::U16, "uint16", DLDataType::U16),
    (DType::U32, "uint32", DLDataType::U32),
    (DType::U64, "uint64", DLDataType::U64),
    (DType::F16, "float16", DLDataType::F16),
    (DType::BF16, "bfloat16", DLDataType::BF16),
    (DType::F32, "float32", DLDataType::F32),
    (DType::F64, "float64", DLDataType::F64),
];

pub fn dtype_names() -> Vec<&'static str> {
    DTYPES.iter().map(|row| row.1).collect()
}

/// A dtype, from PyTorch's or its name.
#[derive(Clone, Copy)]
pub struct Dtype(pub DType);

impl FromPyObject<'_, '_> for Dtype {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let name = object.str()?.to_string();
        let row = DTYPES.iter().find(|row| row.1 == name.trim_start_matches("torch."));
        Ok(Self(row.ok_or_else(|| misuse(format!("hetr has no dtype {name}")))?.0))
    }
}

/// A row-major tensor that Python owns, and that lives at least as long as this.
pub struct Shared {
    _owner: ImportedDlpack,
    pub dtype: DType,
    pub shape: Vec<usize>,
    bytes: *mut [u8],
}

// SAFETY: the pointer is to plain bytes, which `_owner` keeps.
unsafe impl Send for Shared {}
// SAFETY: as above. Writing needs `&mut self`.
unsafe impl Sync for Shared {}

impl FromPyObject<'_, '_> for Shared {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let owner = from_dlpack(object, None, None)?;
        let tensor = owner.validate().map_err(misuse)?;
        let row = DTYPES.iter().find(|row| row.2.matches(tensor.dtype()));
        let dtype = row.ok_or_else(|| misuse("hetr does not have this tensor's dtype"))?.0;
        let shape = Vec::from_iter(tensor.shape().iter().map(|&len| len as usize));
        let start = match tensor.num_bytes() {
            0 => std::ptr::dangling_mut::<u64>().cast(),
            _ => tensor
                .data_ptr()
                .cast::<u8>()
                .cast_mut()
                .wrapping_add(tensor.byte_offset() as usize),
        };
        let strides = tensor.strides_or_compact().map_err(misuse)?;
        let mut axes = tensor.shape().iter().zip(&*strides).rev();
        let dense = axes
            .try_fold(1, |step, (&len, &stride)| (len < 2 || stride == step).then(|| step * len));
        let is_plain = (dense.is_some() || shape.contains(&0)) && !start.is_null();
        if tensor.device().device_type != DLDevice::CPU.device_type {
            return Err(misuse("a tensor must be on the CPU; hetr moves it to its devices").into());
        } else if !is_plain || !start.addr().is_multiple_of(dtype.size()) {
            return Err(misuse("a tensor must be contiguous and aligned").into());
        }
        let bytes = std::ptr::slice_from_raw_parts_mut(start, tensor.num_bytes());
        Ok(Self { _owner: owner, dtype, shape, bytes })
    }
}

impl Shared {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the producer has described these bytes, and keeps them. As with any extension
        // that lets go of the GIL, a program must not write a tensor that it has passed meanwhile.
        unsafe { &*self.bytes }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the package passes only PyTorch's tensors, which are writable.
        unsafe { &mut *self.bytes }
    }

    /// # Safety
    ///
    /// This must live until the loan has ended.
    pub unsafe fn loan(&self) -> Loan {
        // SAFETY: the bytes are aligned, and the caller keeps them.
        unsafe { Loan::new(self.bytes) }
    }

    pub fn to_array(&self) -> PyResult<Array> {
        let copy = Array::from_bytes(self.dtype, self.shape.clone(), self.bytes());
        copy.ok_or_else(|| pyo3::exceptions::PyMemoryError::new_err("no room to copy a tensor"))
    }

    pub fn feed(&self, name: &str) -> hetr::Result<Feed<'_>> {
        with_element!(self.dtype, T => {
            let elements = bytemuck::checked::try_cast_slice::<u8, T>(self.bytes()).ok();
            let view = elements.and_then(|all| ArrayViewD::from_shape(&*self.shape, all).ok());
            let problem = || hetr::Error::Setting(format!("{name} has a bool that is not 0 or 1"));
            Ok(Feed::new(name, view.ok_or_else(problem)?))
        })
    }
}

/// An array whose memory serves a later call once Python is done with it.
struct Lent(Option<Array>, Spare);

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|array| self.1.give(array));
    }
}

/// A result, which one call of `from_dlpack` takes over.
#[pyclass(module = "hetr._hetr")]
pub struct Output(Option<Lent>);

impl Output {
    pub fn new(array: Array, spare: Spare) -> Self {
        Self(Some(Lent(Some(array), spare)))
    }
}

impl From<Array> for Output {
    fn from(array: Array) -> Self {
        Self::new(array, Spare::default())
    }
}

#[pymethods]
impl Output {
    #[pyo3(signature = (*, max_version = None, **_others))]
    fn __dlpack__<'py>(
        &mut self,
        py: Python<'py>,
        max_version: Option<(u32, u32)>,
        _others: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let taken = || PyBufferError::new_err("the result has been taken");
        let mut lent = self.0.take().ok_or_else(taken)?;
        let array = lent.0.as_mut().ok_or_else(taken)?;
        let row = DTYPES.iter().find(|row| row.0 == array.dtype());
        let dtype = row.expect("DLPack has every dtype").2;
        let (shape, start) = (array.shape().to_vec(), array.bytes_mut().as_mut_ptr());
        macro_rules! capsule {
            ($abi:ty) => {{
                let prepared = Dynamic::compact(&*shape).prepare_as::<$abi>().map_err(misuse)?;
                let mut tensor = prepared.initialize(Box::new(lent));
                tensor.set_data(start.cast()).set_dtype(dtype).set_device(DLDevice::CPU);
                // SAFETY: the capsule owns the array, whose bytes are as described and do not move.
                unsafe { tensor.finish() }.into_pyobject(py).map(Bound::into_any)
            }};
        }
        match max_version {
            Some((1.., _)) => capsule!(DLManagedTensorVersioned),
            _ => capsule!(DLManagedTensor),
        }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (1, 0)
    }
}
