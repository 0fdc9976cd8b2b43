//! What a rank asks for, and when two ranks ask for the same.

use std::fmt;

use hetr_graph::DType;
use serde::{Deserialize, Serialize};

use crate::codec::Codec;

/// A collective on one tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    /// The nth call of a name on one rank meets the nth on the others.
    pub name: String,
    /// What is to be done.
    pub kind: Kind,
    /// The type of the elements, which is not bool.
    pub dtype: DType,
    /// The shape of this rank's tensor.
    pub shape: Vec<usize>,
    /// The higher goes first. The ranks' highest counts.
    pub priority: i32,
}

/// What a [`Call`] does. Rows are along the first axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    PushPull { is_mean: bool, codec: Codec },
    Broadcast { root: usize },
    AllGather,
    ReduceScatter { is_mean: bool },
    AllToAll { rows: Vec<usize> },
    Barrier,
}

impl Call {
    pub(super) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn bytes(&self) -> usize {
        self.elements() * self.dtype.size()
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.shape.iter().skip(1).product::<usize>() * self.dtype.size()
    }

    pub(super) fn meets(&self, other: &Self) -> bool {
        self.dtype == other.dtype
            && match (&self.kind, &other.kind) {
                (Kind::AllGather, Kind::AllGather)
                | (Kind::AllToAll { .. }, Kind::AllToAll { .. }) => {
                    self.shape.get(1..) == other.shape.get(1..)
                }
                (own, theirs) => own == theirs && self.shape == other.shape,
            }
    }

    /// Refuses a call that is senseless among `workers`, of whom `members` have not joined.
    pub(super) fn check(&self, members: &[usize], workers: usize) -> Result<(), String> {
        let total =
            |rows: &[usize]| rows.iter().try_fold(0usize, |sum, &count| sum.checked_add(count));
        Err(match &self.kind {
            Kind::PushPull { codec, .. } if *codec != Codec::None && self.dtype != DType::F32 => {
                "codecs take only f32".into()
            }
            Kind::PushPull { codec, .. } => {
                return codec.check().map_err(|error| error.to_string());
            }
            Kind::Broadcast { root } if *root >= workers => format!("there are {workers} workers"),
            Kind::Broadcast { root } if !members.contains(root) => "the root has joined".into(),
            Kind::Broadcast { .. } | Kind::Barrier => return Ok(()),
            _ if self.shape.is_empty() => "a scalar has no rows".into(),
            Kind::AllGather => return Ok(()),
            _ if members.len() < workers => "a worker that has joined cannot take its rows".into(),
            Kind::AllToAll { rows }
                if (rows.len(), total(rows)) != (workers, Some(self.shape[0])) =>
            {
                format!("it must divide all its rows among {workers} workers")
            }
            _ => return Ok(()),
        })
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let by = |is_mean: bool| if is_mean { "mean" } else { "sum" };
        match &self.kind {
            Kind::PushPull { is_mean, codec: Codec::None } => {
                write!(f, "push_pull ({})", by(*is_mean))
            }
            Kind::PushPull { is_mean, codec } => write!(f, "push_pull ({}, {codec})", by(*is_mean)),
            Kind::Broadcast { root } => write!(f, "broadcast (from {root})"),
            Kind::AllGather => f.write_str("all_gather"),
            Kind::ReduceScatter { is_mean } => write!(f, "reduce_scatter ({})", by(*is_mean)),
            Kind::AllToAll { rows } => write!(f, "all_to_all (rows {rows:?})"),
            Kind::Barrier => return f.write_str("barrier"),
        }?;
        write!(f, " of {}{:?}", self.dtype, self.shape)
    }
}
