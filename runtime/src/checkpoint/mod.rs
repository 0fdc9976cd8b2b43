//! Variables in safetensors files: whole tensors under their global names, so that a file says
//! nothing about the placement that wrote it.

mod folder;
mod load;
pub mod origin;
mod save;

use std::fmt;

use hetr_graph::SourceOpId;
use indexmap::IndexMap;

pub use folder::Checkpoints;
pub use folder::{BEST_STEP, Position, Store};
pub use load::{Match, RESIDUAL, Source, owner_of_residual};
pub use save::save;

use crate::compile::check_variable;
use crate::results::variable_source_op;
use crate::session::Session;
use crate::{DType, Error, Result, Tensor};

/// A name under which a file and the variables differ.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mismatch {
    /// The name.
    pub name: String,
    /// The variable's type, such as `f32[2, 3]`, if there is a variable.
    pub variable: Option<String>,
    /// What the file has, if anything.
    pub stored: Option<String>,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stored = self.stored.as_deref().unwrap_or("nothing");
        match &self.variable {
            Some(ty) => write!(f, "{:?} is {ty}, but the file has {stored}", self.name),
            None => write!(f, "{:?} is no variable, but the file has {stored}", self.name),
        }
    }
}

/// Refuses a `trained` variable that has `overflowed`, saying what `follows` from that.
pub fn check_finite(trained: &[String], overflowed: &[String], follows: &str) -> Result<()> {
    match trained.iter().find(|name| overflowed.contains(name)) {
        Some(name) => Err(Error::Tensor {
            name: name.clone(),
            problem: format!("is no longer finite, so {follows}"),
        }),
        None => Ok(()),
    }
}

struct Variable<'g> {
    tensor: Tensor<'g>,
    source_op: SourceOpId,
    dtype: DType,
    shape: Vec<usize>,
}

/// Each variable once, checked against what `session` holds under its name.
fn by_name<'g>(
    session: Option<&Session>,
    all: &[Tensor<'g>],
) -> Result<IndexMap<String, Variable<'g>>> {
    let mut variables = IndexMap::new();
    for &tensor in all {
        let (source_op, name, dtype) = (variable_source_op(tensor)?, tensor.name(), tensor.dtype());
        let shape: Vec<_> = tensor.axes().iter().filter_map(|axis| axis.len()).collect();
        session.iter().try_for_each(|session| session.check_type(&name, dtype, &shape))?;
        let variable = Variable { tensor, source_op, dtype, shape: shape.clone() };
        let first = variables.entry(name.clone()).or_insert(variable);
        check_variable(&name, (first.dtype, &first.shape), (dtype, &shape))?;
    }
    Ok(variables)
}
