//! The type of a value: a dtype and labelled lengths.

use serde::{Deserialize, Serialize};

use crate::DType;

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 16;
/// The most elements that a tensor may have. Sizes in bytes then never overflow.
pub const MAX_ELEMENTS: usize = 1 << (usize::BITS * 11 / 16);
/// The label of an imported value's axis that stems from no input and no weight.
pub const UNNAMED: &str = "_";

/// An axis of a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AxisId(pub(crate) u32);

impl AxisId {
    /// The position in the model's list of axes.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// One axis of a value. Ops go by position; the label is for hints, printing and errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim {
    /// The number of elements.
    pub len: usize,
    /// The axis that this one is, or is a part of.
    pub label: AxisId,
}

impl Dim {
    /// The length of an open axis, when ops are checked before binding. No module holds it.
    pub(crate) const OPEN: usize = usize::MAX;

    /// An axis that is never shown, and that no hint names.
    pub fn unlabelled(len: usize) -> Self {
        Self { len, label: AxisId(0) }
    }

    pub(crate) fn is_open(self) -> bool {
        self.len == Self::OPEN
    }

    /// Whether the two lengths are, or may turn out to be, equal.
    pub(crate) fn agrees(self, other: Self) -> bool {
        self.len == other.len || self.is_open() || other.is_open()
    }
}

/// The dtype and axes of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    /// The type of the elements.
    pub dtype: DType,
    /// The axes, outermost first.
    pub dims: Vec<Dim>,
}

impl Type {
    /// A single element.
    pub fn scalar(dtype: DType) -> Self {
        Self { dtype, dims: Vec::new() }
    }

    /// What an op has that is run for its effect alone.
    pub fn unit() -> Self {
        Self::scalar(DType::Bool)
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.dims.len()
    }

    /// The lengths.
    pub fn shape(&self) -> Vec<usize> {
        self.dims.iter().map(|dim| dim.len).collect()
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.dims.iter().map(|dim| dim.len).product()
    }

    /// The size when stored densely.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    /// The same axes with another dtype.
    pub fn with_dtype(&self, dtype: DType) -> Self {
        Self { dtype, dims: self.dims.clone() }
    }

    /// The same labels with other lengths.
    pub fn with_shape(&self, shape: impl IntoIterator<Item = usize>) -> Self {
        let dims = self.dims.iter().zip(shape).map(|(dim, len)| Dim { len, ..*dim });
        Self { dtype: self.dtype, dims: dims.collect() }
    }

    /// The same type with another length for one axis.
    pub fn with_len(&self, axis: usize, len: usize) -> Self {
        let mut ty = self.clone();
        ty.dims[axis].len = len;
        ty
    }

    pub(crate) fn has_open_axis(&self) -> bool {
        self.dims.iter().any(|dim| dim.is_open())
    }

    pub(crate) fn check_size(&self) -> Result<(), String> {
        Self::check_shape(self.dims.iter().map(|dim| if dim.is_open() { 1 } else { dim.len }))
    }

    /// Checks a shape against the limits on axes and elements.
    pub fn check_shape(mut shape: impl ExactSizeIterator<Item = usize>) -> Result<(), String> {
        if shape.len() > MAX_RANK {
            return Err(format!("a tensor may have at most {MAX_RANK} axes"));
        }
        // An empty axis excuses nothing: strides are products of the other lengths.
        match shape.try_fold(1, |count: usize, len| count.checked_mul(len.max(1))) {
            Some(..=MAX_ELEMENTS) => Ok(()),
            _ => Err(format!("a tensor may have at most {MAX_ELEMENTS} elements")),
        }
    }

    /// Such as `f32[batch=8, width=256]`, given the names of all axes.
    pub fn describe(&self, axis_names: &[String]) -> String {
        let dims = self.dims.iter().map(|dim| match &axis_names[dim.label.index()] {
            name if dim.is_open() => format!("{name}=?"),
            name => format!("{name}={}", dim.len),
        });
        format!("{}[{}]", self.dtype, dims.collect::<Vec<_>>().join(", "))
    }
}
