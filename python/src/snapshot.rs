//! Noticing that a module or an optimizer has changed, quickly enough to ask before every call.
#![allow(unsafe_code)]

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, ffi};

/// The objects that some dicts and lists held when it was made.
#[pyclass(module = "hetr._hetr")]
pub struct Snapshot(Vec<(Py<PyAny>, Vec<Py<PyAny>>)>);

/// Whether the values of a dict, or the items of a list, are these very objects.
fn holds(container: &Bound<'_, PyAny>, held: &[Py<PyAny>]) -> bool {
    let Ok(dict) = container.cast::<PyDict>() else {
        let list = container.cast::<PyList>().ok().filter(|list| list.len() == held.len());
        return list.is_some_and(|list| list.iter().zip(held).all(|(item, own)| item.is(own)));
    };
    // PyO3's iterator counts references, which takes most of the time.
    let (mut position, mut value) = (0, std::ptr::null_mut());
    let mut is_next = |own: &Py<PyAny>| {
        // SAFETY: it is a dict, the thread is attached, and the value is only compared.
        unsafe { ffi::PyDict_Next(dict.as_ptr(), &mut position, std::ptr::null_mut(), &mut value) };
        value == own.as_ptr()
    };
    dict.len() == held.len() && held.iter().all(&mut is_next)
}

#[pymethods]
impl Snapshot {
    #[new]
    fn new(containers: Vec<Bound<'_, PyAny>>) -> PyResult<Self> {
        let entry = |container: Bound<'_, PyAny>| {
            let items = match container.cast::<PyDict>() {
                Ok(dict) => dict.values(),
                Err(_) => container.cast::<PyList>()?.clone(),
            };
            Ok((container.unbind(), items.iter().map(Bound::unbind).collect()))
        };
        containers.into_iter().map(entry).collect::<PyResult<_>>().map(Self)
    }

    fn is_current(&self, py: Python<'_>) -> bool {
        self.0.iter().all(|(container, held)| holds(container.bind(py), held))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let mut all = self.0.iter().flat_map(|(container, held)| held.iter().chain([container]));
        all.try_for_each(|object| visit.call(object))
    }

    fn __clear__(&mut self) {
        self.0.clear();
    }
}
