//! The values that a call returns.

use std::sync::{Arc, Mutex, PoisonError};

use hetr_graph::{Array, Function, SourceOpId};
use ndarray::ArrayViewD;

use crate::internal::ResultsExt;
use crate::{Element, Error, InputError, Result, Tensor};

/// The values of one call's outputs.
///
/// ```
/// use hetr::ndarray::array;
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// let n = g.axis("n", 2);
/// let x = g.input::<f32>("x", n);
/// let (squares, total) = (x * x, x.sum(n));
/// let results = hetr.computation([squares, total])?.run([x.feed(&[3f32, 4.])])?;
/// assert_eq!(results.get::<f32>(squares)?, array![9., 16.].into_dyn());
/// assert_eq!(results.scalar::<f32>(total)?, 7.0);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone)]
pub struct Results {
    function: Arc<Function>,
    values: Vec<Array>,
    spare: Spare,
}

/// The memory of the results that were dropped last. Fresh memory costs a page fault every few
/// kilobytes, which for a large result is several times what filling it costs.
#[derive(Clone, Default)]
pub struct Spare(Arc<Mutex<Vec<Array>>>);

impl Spare {
    /// A buffer of exactly `len` bytes, with any contents, if there is one.
    pub fn take(&self, len: usize) -> Option<Vec<u8>> {
        let mut arrays = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let at = arrays.iter().position(|array| array.bytes().len() == len)?;
        let mut buffer = arrays.swap_remove(at).into_buffer();
        buffer.truncate(len);
        Some(buffer)
    }

    /// Takes back one result that has outlived the others of its call.
    pub fn give(&self, array: Array) {
        const KEPT: usize = 4;
        if let Ok(mut arrays) = self.0.try_lock() {
            arrays.insert(0, array);
            arrays.truncate(KEPT);
        }
    }
}

impl Drop for Results {
    fn drop(&mut self) {
        // It does not wait, since in a forked process the lock may never be released.
        if let Ok(mut arrays) = self.spare.0.try_lock() {
            std::mem::swap(&mut *arrays, &mut self.values);
        }
    }
}

impl Results {
    pub(crate) fn new(function: Arc<Function>, values: Vec<Array>, spare: Spare) -> Self {
        Self { function, values, spare }
    }

    /// The value of `output`, with its axes in the order of [`Tensor::axes`].
    pub fn get<T: Element>(&self, output: Tensor<'_>) -> Result<ArrayViewD<'_, T>> {
        to_ndarray(self.array(output)?, output)
    }

    /// The value of an `output` that has no axes.
    pub fn scalar<T: Element>(&self, output: Tensor<'_>) -> Result<T> {
        let value = self.get::<T>(output)?;
        value
            .first()
            .copied()
            .filter(|_| value.ndim() == 0)
            .ok_or_else(|| misuse(output, &format!("is {output}, not a scalar")))
    }
}

impl ResultsExt for Results {
    fn number(&self, output: Tensor<'_>) -> Result<f64> {
        match self.array(output)? {
            value if value.shape().is_empty() => Ok(f64::from_scalar(value.get(&[]))),
            _ => Err(misuse(output, &format!("is {output}, not a scalar"))),
        }
    }

    fn into_arrays(mut self) -> (Vec<Array>, Spare) {
        (std::mem::take(&mut self.values), std::mem::take(&mut self.spare))
    }

    fn arrays(&self) -> &[Array] {
        &self.values
    }

    fn array(&self, output: Tensor<'_>) -> Result<&Array> {
        let position = self.function.result_position(output);
        position
            .map(|at| &self.values[at])
            .ok_or_else(|| misuse(output, "is not a value that the call returned"))
    }
}

impl std::fmt::Debug for Results {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list()
            .entries(self.values.iter().map(|value| (value.dtype(), value.shape())))
            .finish()
    }
}

fn misuse(tensor: Tensor<'_>, problem: &str) -> Error {
    Error::Tensor { name: tensor.name(), problem: problem.into() }
}

pub(crate) fn to_ndarray<'a, T: Element>(
    value: &'a Array,
    of: Tensor<'_>,
) -> Result<ArrayViewD<'a, T>> {
    value.view().ok_or_else(|| misuse(of, &format!("is {}, not {}", value.dtype(), T::DTYPE)))
}

/// The op that made `variable`, if it is a variable.
pub fn variable_source_op(variable: Tensor<'_>) -> Result<SourceOpId> {
    // A mistake made after the variable must not stand between the user and its value.
    if variable.source_op().is_none() {
        variable.graph().check()?;
    }
    variable
        .source_op()
        .filter(|_| variable.is_variable())
        .ok_or_else(|| misuse(variable, "is not a variable"))
}

/// `value`, if `variable` is a variable that can hold it.
pub fn variable_value(variable: Tensor<'_>, value: Array) -> Result<Array> {
    variable_source_op(variable)?;
    let (dtype, shape) = (value.dtype(), value.shape().to_vec());
    if dtype == variable.dtype()
        && variable.axes().iter().map(|axis| axis.len()).eq(shape.iter().copied().map(Some))
    {
        return Ok(value);
    }
    Err(InputError::Mismatch {
        name: variable.name(),
        expected: variable.to_string(),
        dtype,
        shape,
    }
    .into())
}
