//! What the other crates of hetr need, and its users must not see.

use std::path::Path;

use hetr_graph::{Array, BlockFormat};
use hetr_io::gguf;
use hetr_runtime::{Axis, DType, Graph, Result, Tensor};

pub use crate::optim::portable::Portable;
use crate::train::Fit;
pub use crate::train::exchange::{Exchange, Exchanged, MASTER, Method, State};
pub use crate::train::fit::Command;
pub use crate::train::objective::{Criterion, Loss, Objective};
pub use crate::train::report::progress_json;

/// The arrays of a set, of any dtypes.
pub trait ArraysExt: Sized {
    /// Reads from a file only the arrays whose names are `wanted`.
    fn read_some(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self>;
    /// Says why `name` is absent, if its file has it.
    fn check_readable(&self, name: &str) -> Result<()>;
    fn array(&self, name: &str) -> Option<&Array>;
    fn iter(&self) -> impl Iterator<Item = (&str, &Array)>;
    fn into_arrays(self) -> impl Iterator<Item = (String, Array)>;
    fn insert(&mut self, name: &str, array: Array);
}

/// The same for a set that stays in its files.
pub trait ArrayFilesExt: Sized {
    fn open_some(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<Self>;
    fn check_readable(&self, name: &str) -> Result<()>;
    fn extend(&mut self, other: Self);
    /// Reads the array `name` as `dtype` if it is of that kind, unless a value does not fit.
    fn convert(&mut self, name: &str, dtype: DType) -> Result<()>;
}

/// What changes a tensor does nothing if there is none of that name.
pub trait WeightsExt: Sized {
    fn of_gguf(model: &gguf::Model) -> Result<Self>;
    fn names(&self) -> Vec<String>;
    /// What its file calls a tensor, and its shape.
    fn describe(&self, name: &str) -> Option<(&str, &[usize])>;
    /// The same tensors, none of which has been used.
    fn afresh(&self) -> Self;
    /// Replaces a run of the dotted parts of names.
    fn rename(&mut self, from: &str, to: &str) -> Result<(), String>;
    /// Gives a tensor these names in place of its own.
    fn alias(&mut self, name: &str, others: &[String]) -> Result<(), String>;
    /// Replaces a tensor with its parts, which have these lengths along `axis`.
    fn split(&mut self, name: &str, axis: usize, parts: &[(String, usize)]) -> Result<(), String>;
    /// Replaces `parts` with one tensor that has them along a first axis.
    fn stack(&mut self, name: &str, parts: impl Iterator<Item = String>) -> Result<(), String>;
    /// Removes a vector, and returns its elements.
    fn take_floats(&mut self, name: &str, len: usize) -> Result<Option<Vec<f32>>, String>;
    /// A variable of several matrices with their outputs first, and the format of any blocks.
    fn matrices<'g>(
        &self,
        g: &'g Graph,
        name: &str,
        axes: [Axis<'g>; 3],
    ) -> (Tensor<'g>, Option<BlockFormat>);
    /// The same tensors, in which `other` stands in for `name` if there is none of that name.
    fn or_from(self, name: &str, other: &str) -> Self;
    /// Whether there are tensors of both names, which are not the same.
    fn differ(&self, names: [&str; 2]) -> bool;
}

/// `fit` as a run of `hetr train`.
pub fn with_command<'g, 'a>(mut fit: Fit<'g, 'a>, command: Command) -> Fit<'g, 'a> {
    fit.command = Some(command);
    fit
}
