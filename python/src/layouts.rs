//! Noticing that a tensor which a device works in has been given other memory or another shape.
//!
//! Asking PyTorch's methods takes longer than a small step, so this asks DLPack's C interface.
#![allow(unsafe_code)]

use dlpark::ffi::{DLPackDLTensorFromPyObjectNoSync, DLPackExchangeAPI, DLTensor};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyType};
use pyo3::{PyTraverseError, PyVisit};

/// Where some tensors lay, and how, when it was made.
#[pyclass(module = "hetr._hetr")]
pub struct Layouts {
    describe: DLPackDLTensorFromPyObjectNoSync,
    tensors: Vec<(Py<PyAny>, Option<u64>)>,
}

impl Layouts {
    /// A hash of its address, dtype, shape and strides.
    fn of(&self, tensor: &Bound<'_, PyAny>) -> Option<u64> {
        let mut own = DLTensor::default();
        // SAFETY: `new` has checked that the tensor is of the type whose function this is.
        if unsafe { self.describe?(tensor.as_ptr().cast(), &mut own) } != 0 {
            PyErr::take(tensor.py());
            return None;
        }
        let axes = [own.shape, own.strides].into_iter().filter(|numbers| !numbers.is_null());
        // SAFETY: each has a number for each axis, until Python code runs again.
        let axes = axes
            .flat_map(|numbers| unsafe { std::slice::from_raw_parts(numbers, own.ndim as usize) });
        let dtype = u64::from(own.dtype.code.0) << 8 | u64::from(own.dtype.bits);
        let numbers = [own.data.addr() as u64 + own.byte_offset, dtype].into_iter();
        let mix = |hash: u64, number: u64| {
            (hash.rotate_left(23) ^ number).wrapping_mul(0x9E37_79B9_7F4A_7C15)
        };
        Some(numbers.chain(axes.map(|&number| number as u64)).fold(0, mix))
    }
}

#[pymethods]
impl Layouts {
    #[new]
    fn new(class: Bound<'_, PyType>, tensors: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let capsule = class.getattr("__dlpack_c_exchange_api__")?.cast_into::<PyCapsule>()?;
        let table = capsule.pointer_checked(Some(c"dlpack_exchange_api"))?;
        // SAFETY: a capsule of that name holds this table, which lives as long as the process.
        let table = unsafe { table.cast::<DLPackExchangeAPI>().as_ref() };
        let describe =
            table.dltensor_from_py_object_no_sync.filter(|_| table.header.version.major == 1);
        let mut layouts = Self { describe, tensors: Vec::new() };
        for tensor in tensors {
            let layout = tensor.is_instance(&class)?.then(|| layouts.of(&tensor)).flatten();
            layouts.tensors.push((tensor.unbind(), layout));
        }
        Ok(layouts)
    }

    /// What cannot be told counts as changed.
    fn is_current(&self, py: Python<'_>) -> bool {
        self.tensors
            .iter()
            .all(|(tensor, layout)| layout.is_some() && self.of(tensor.bind(py)) == *layout)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.tensors.iter().try_for_each(|(tensor, _)| visit.call(tensor))
    }

    fn __clear__(&mut self) {
        self.tensors.clear();
    }
}
