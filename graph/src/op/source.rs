//! Ops without operands.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Op, Primitive, Signature, Terminal, ensure};
use crate::{Array, DType, Region, Scalar, Type};

/// A tensor that the caller feeds, or a box of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Input {
    /// What it is fed as.
    pub name: String,
    /// The first index of the box. Empty means the origin.
    #[serde(skip)]
    pub start: Vec<usize>,
}

impl Input {
    /// The box of the fed array that a node of type `ty` reads.
    pub fn region(&self, ty: &Type) -> Region {
        window(&self.start, ty)
    }
}

fn window(starts: &[usize], ty: &Type) -> Region {
    let start = |axis| starts.get(axis).copied().unwrap_or(0);
    ty.dims.iter().enumerate().map(|(axis, dim)| start(axis)..start(axis) + dim.len).collect()
}

impl Terminal for Input {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        types.exactly::<0>().map(drop)
    }

    fn shifted(&self, starts: &[usize], part: &Type) -> Option<Op> {
        let start = self.region(part).iter().zip(starts).map(|(own, by)| own.start + by).collect();
        Some(Self { name: self.name.clone(), start }.into())
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "input {:?}", self.name)?;
        if self.start.iter().any(|&start| start > 0) {
            write!(f, " from {:?}", self.start)
        } else {
            Ok(())
        }
    }
}

/// The value that a variable has when the call starts.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Variable {
    /// Its identity within a transformer.
    pub name: String,
}

impl Terminal for Variable {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        ensure!(!types.result.has_open_axis(), "a variable cannot have an open axis");
        types.exactly::<0>().map(drop)
    }
}

impl fmt::Display for Variable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "variable {:?}", self.name)
    }
}

/// A tensor that is part of the graph.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Constant {
    /// Its elements.
    pub value: Arc<Array>,
}

impl Terminal for Constant {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let (dtype, shape) = (self.value.dtype(), self.value.shape());
        let fits = dtype == types.result.dtype && shape == types.result.shape();
        ensure!(fits, "the array is {dtype}{shape:?}");
        types.exactly::<0>().map(drop)
    }

    fn shifted(&self, starts: &[usize], part: &Type) -> Option<Op> {
        let is_part = self.value.shape() != part.shape();
        is_part.then(|| Self { value: Arc::new(self.value.region(&window(starts, part))) }.into())
    }
}

impl Primitive for Constant {
    fn evaluate(&self, _: &[&Array], _: &Type) -> Array {
        (*self.value).clone()
    }
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 6;
        let show = |value| match value {
            Scalar::Float(value) if self.value.dtype() == DType::F32 => {
                format!("{:?}", value as f32)
            }
            value => value.to_string(),
        };
        let values = self.value.scalars().take(SHOWN).map(show).collect::<Vec<_>>().join(", ");
        match self.value.elements() {
            _ if self.value.shape().is_empty() => write!(f, "constant {values}"),
            ..=SHOWN => write!(f, "constant [{values}]"),
            _ => write!(f, "constant [{values}, ...]"),
        }
    }
}

/// Consecutive i64s along one axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Iota {
    /// The first.
    #[serde(skip)]
    pub start: usize,
}

impl Terminal for Iota {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        ensure!(
            types.result.dtype == DType::I64 && types.result.rank() == 1,
            "it is i64 on one axis"
        );
        types.exactly::<0>().map(drop)
    }

    fn shifted(&self, starts: &[usize], _: &Type) -> Option<Op> {
        Some(Self { start: self.start + starts[0] }.into())
    }
}

impl Primitive for Iota {
    fn evaluate(&self, _: &[&Array], result: &Type) -> Array {
        Array::from_fn(result.dtype, result.shape(), |i| Scalar::Int((self.start + i[0]) as i128))
    }
}

impl fmt::Display for Iota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "iota from {}", self.start)
    }
}
