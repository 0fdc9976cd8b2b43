//! What can be wrong with a graph, or with what is fed to it.

use crate::DType;

/// A graph that cannot be computed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GraphError {
    /// An op was given operands that it does not accept.
    #[error("{op}: {problem}")]
    Op {
        /// The op's name, and the line of your program that made it, if one did.
        op: String,
        /// What is wrong.
        problem: String,
    },
    /// A hint cannot be followed.
    #[error("hint at {at}: {problem}")]
    Hint {
        /// Where the hint was written.
        at: String,
        /// What is wrong.
        problem: String,
    },
    /// A text is not a graph in the JSON format.
    #[error("damaged graph JSON: {0}")]
    Json(String),
    /// A graph was saved in a format that this release does not know.
    #[error("the graph JSON has version {found}, and this hetr reads only version {supported}")]
    Version {
        /// The version in the file.
        found: u64,
        /// The newest version that can be read.
        supported: u64,
    },
}

/// Inputs that a call refuses. Such a call changes no variable.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InputError {
    /// An input that the computation reads was not fed.
    #[error("input {name:?} was not fed; it is {expected}")]
    Missing {
        /// The input.
        name: String,
        /// Its dtype and axes.
        expected: String,
    },
    /// The graph has no input of this name.
    #[error("the graph has no input {name:?}; the computation reads {known:?}")]
    Unknown {
        /// The name that was fed.
        name: String,
        /// The inputs that the computation reads.
        known: Vec<String>,
    },
    /// One input was fed twice.
    #[error("input {0:?} was fed twice")]
    Repeated(String),
    /// An array has the wrong dtype or shape.
    #[error("{name:?} is {expected}, but was given {dtype}{shape:?}")]
    Mismatch {
        /// The input or variable.
        name: String,
        /// Its dtype and axes.
        expected: String,
        /// The array's dtype.
        dtype: DType,
        /// The array's shape.
        shape: Vec<usize>,
    },
    /// The function behind [`Feed::from_fn`](crate::Feed::from_fn) failed.
    #[error("the provider of input {name:?} failed: {cause}")]
    Provider {
        /// The input.
        name: String,
        /// Its error.
        cause: String,
    },
    /// An index does not lie on the axis that it picks from.
    #[error("{op}: index {index} is out of range for axis {axis:?} of length {len}")]
    Index {
        /// The op's name, and the line of your program that made it, if one did.
        op: String,
        /// The index.
        index: i64,
        /// The axis that it picks from.
        axis: String,
        /// The length of that axis.
        len: usize,
    },
}

/// Returns the message as a `String` error unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    }};
}
