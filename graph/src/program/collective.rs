//! Collectives: what a group does, and what each member sends.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::codec::Codec;
use crate::{DType, Device, Reduction};

/// Communication in which all members of a group do the same. The tensor that they share is a
/// matrix whose columns are divided among them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Collective {
    /// What they do.
    pub kind: CollectiveKind,
    /// The members, in order.
    pub group: Arc<[Device]>,
    /// The type of the elements.
    pub dtype: DType,
    /// The rows of the matrix.
    pub rows: usize,
    /// Member `m` owns the columns `bounds[m]..bounds[m + 1]`.
    pub bounds: Arc<[usize]>,
    /// The elements in one row of one column.
    pub width: usize,
    /// For a sum of f32s, how its partials are encoded. An all-reduce then has one row.
    pub compression: Option<Compression>,
}

/// How the partials of one tensor's sums are encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Compression {
    /// The codec.
    pub codec: Codec,
    /// What one sum leaves out is added to the next with this key, in any program.
    pub key: u64,
}

/// What a [`Collective`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CollectiveKind {
    /// From each member's columns to the whole matrix.
    AllGather,
    /// From a partial of the whole matrix to the member's columns of the total.
    ReduceScatter(Reduction),
    /// From a partial of the whole matrix to the total, with the same bits on every member.
    AllReduce(Reduction),
}

impl CollectiveKind {
    /// What people call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllGather => "all-gather",
            Self::ReduceScatter(_) => "reduce-scatter",
            Self::AllReduce(_) => "all-reduce",
        }
    }
}

impl Collective {
    /// The size of the columns that `member` owns.
    pub fn shard_bytes(&self, member: usize) -> usize {
        (self.bounds[member + 1] - self.bounds[member]) * self.column_bytes()
    }

    /// The size of the whole matrix.
    pub fn total_bytes(&self) -> usize {
        self.bounds[self.group.len()] * self.column_bytes()
    }

    fn column_bytes(&self) -> usize {
        self.rows * self.width * self.dtype.size()
    }

    /// What member `from` sends to another member, `to`.
    pub fn bytes_sent(&self, from: usize, to: usize) -> usize {
        let sent = |member, partials| match self.compression {
            Some(how) => {
                how.codec.for_sum_of(partials, 1).encoded_len(self.shard_bytes(member) / 4)
            }
            None => self.shard_bytes(member),
        };
        match self.kind {
            CollectiveKind::AllGather => sent(from, 1),
            CollectiveKind::ReduceScatter(_) => sent(to, 1),
            CollectiveKind::AllReduce(_) => sent(to, 1) + sent(from, self.group.len()),
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind.name())?;
        if let CollectiveKind::ReduceScatter(by) | CollectiveKind::AllReduce(by) = self.kind {
            write!(f, " {by}")?;
        }
        write!(f, " among {}", self.group.len())?;
        self.compression.iter().try_for_each(|how| write!(f, " as {}", how.codec))
    }
}
