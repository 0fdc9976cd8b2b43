//! What the other crates of hetr need, and its users must not see.

use std::path::Path;

use hetr_graph::Array;
use hetr_runtime::Result;

pub use crate::optim::portable::Portable;
use crate::train::Fit;
pub use crate::train::exchange::{Exchange, Exchanged, MASTER, Method, State};
pub use crate::train::fit::Command;
pub use crate::train::objective::{Loss, Objective};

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

pub trait WeightsExt {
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
