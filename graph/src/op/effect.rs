//! Ops that act outside the graph: on variables, on the call, and on other devices.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Applied, Factors, Rules, Signature, Terminal, ensure};
use crate::program::{Collective, Sparse};
use crate::{Device, Dim, InputError, Kind, Module, Node, Val};

/// `(variable, value)`: the variable has the value once the call ends.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Assign {}

impl Terminal for Assign {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [variable, value] = types.exactly()?;
        ensure!(variable.dtype == value.dtype, "the value's dtype is not the variable's");
        ensure!(variable.rank() == value.rank() && types.result.rank() == 0, "the ranks differ");
        Ok(())
    }
}

impl fmt::Display for Assign {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("assign")
    }
}

/// Refuses the call unless every element of the operand is an index on `axis`. Binding adds one for
/// each op that takes indices.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CheckIndex {
    /// The axis that is indexed, at its global length.
    pub axis: Dim,
}

impl CheckIndex {
    /// The error of `node` on meeting `index`.
    pub fn error(&self, module: &Module, node: &Node, index: i64) -> InputError {
        let axis = module.axis_names[self.axis.label.index()].clone();
        InputError::Index {
            op: module.source_op(node).to_string(),
            index,
            axis,
            len: self.axis.len,
        }
    }
}

impl Terminal for CheckIndex {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        let [indices] = types.exactly()?;
        ensure!(indices.dtype.kind() == Kind::Int, "indices must be integers");
        Ok(())
    }
}

impl fmt::Display for CheckIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "check_index below {}", self.axis.len)
    }
}

/// One device's part in communication.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Message {
    /// Sends the operand. The sends and receives of one transfer stand together.
    Send {
        /// Which transfer it belongs to.
        transfer: usize,
        /// The receiver.
        to: Device,
        /// See [`Step::Exchange`](crate::program::Step::Exchange).
        sparse: Option<Sparse>,
    },
    /// Its value arrives from another device.
    Receive {
        /// Which transfer it belongs to.
        transfer: usize,
        /// The sender.
        from: Device,
        /// As for the send.
        sparse: Option<Sparse>,
    },
    /// Its value is this device's result of a collective on the operand.
    Collective(Collective),
    /// See [`Step::Commit`](crate::program::Step::Commit).
    Commit {
        /// All devices of the plan.
        group: Arc<[Device]>,
    },
}

impl Rules for Message {
    fn check(&self, types: &Signature<'_>) -> Result<(), String> {
        match self {
            Self::Send { .. } => types.exactly::<1>().map(drop),
            Self::Collective(_) => types.same_dtype(&types.exactly::<1>()?),
            Self::Receive { .. } | Self::Commit { .. } => types.exactly::<0>().map(drop),
        }
    }

    fn factors(&self, types: &Signature<'_>) -> Factors {
        let operands = types.operands.iter().map(|ty| vec![None; ty.rank()]).collect();
        Factors::new(operands, vec![None; types.result.rank()])
    }

    fn gradient<'e>(&self, _: &Applied<'_, 'e>, _: usize) -> Option<Val<'e>> {
        None
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Send { transfer, to, .. } => {
                write!(f, "send #{transfer} to {}", to.transformer())
            }
            Self::Receive { transfer, from, .. } => {
                write!(f, "receive #{transfer} from {}", from.transformer())
            }
            Self::Collective(collective) => write!(f, "{collective}"),
            Self::Commit { .. } => f.write_str("commit"),
        }
    }
}
