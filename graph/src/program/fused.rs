//! The kernel that lowering makes of elementwise ops and reductions.

use serde::{Deserialize, Serialize};

use super::View;
use crate::{DType, Elementwise, Reduction, Scalar};

/// Elementwise work and reductions over one index space. Copies and fills are the simplest cases.
///
/// All views have one stride per axis of `shape`. Axes are not merged: the back end does that.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fused {
    /// The index space.
    pub shape: Vec<usize>,
    /// Which axes the reductions run over.
    pub kind: FusionKind,
    /// Each computes one value from earlier ones, which it names by position.
    pub values: Vec<Value>,
    /// What is written. All loads of a position come before its stores, so a store may have the
    /// very view of a load.
    pub stores: Vec<Store>,
}

impl Fused {
    /// The kernel that writes a load, a constant or an index to all of `to`.
    pub fn writing(shape: &[usize], instr: Instr, to: &View) -> Self {
        Self {
            shape: shape.to_vec(),
            kind: FusionKind::Map,
            values: vec![Value { dtype: to.dtype, instr }],
            stores: vec![Store { value: 0, view: to.clone() }],
        }
    }
}

/// How a [`Fused`] kernel reduces.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FusionKind {
    /// It does not.
    Map,
    /// The axes from `first` on form a row of 1 to
    /// [`Capabilities::max_row`](super::Capabilities::max_row) elements. [`Instr::Reduce`] combines
    /// a row, and later values may use the result. A value is *per row* if it cannot vary along a
    /// row: a reduction, a constant, a load with zero strides there, an index of an earlier axis,
    /// or a function of those. Only such a value is stored to a view with zero strides along the
    /// row.
    Rows {
        /// The first axis of the row.
        first: usize,
    },
    /// The last value is the only [`Instr::Reduce`]. It runs over these axes, of any length, and
    /// nothing but a store uses it. That store has zero strides on them; other stores are whole.
    Reduce {
        /// In ascending order.
        axes: Vec<usize>,
    },
}

/// One value of a [`Fused`] kernel, at each position of its index space.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value {
    /// Its type.
    pub dtype: DType,
    /// How it is computed.
    pub instr: Instr,
}

/// How a [`Value`] is computed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Instr {
    /// Read from memory.
    Load(View),
    /// The same everywhere.
    Constant(Scalar),
    /// The position along `axis` plus `start`, as an i64.
    Index {
        /// An axis of the index space.
        axis: usize,
        /// The value at position zero.
        start: usize,
    },
    /// A function of earlier values.
    Apply(Elementwise, Vec<usize>),
    /// An earlier value, combined over the axes that the [`FusionKind`] names.
    Reduce(Reduction, usize),
}

/// A write of a [`Fused`] kernel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Store {
    /// The position of the value.
    pub value: usize,
    /// Where it goes.
    pub view: View,
}
