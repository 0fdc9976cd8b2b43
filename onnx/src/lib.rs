//! Reads an ONNX model into a graph of hetr.
//!
//! Importing checks the file, makes its inputs and weights, and adds each node as an
//! [`ImportedOp`](hetr_graph::ImportedOp). That is lowered to the graph's own ops once per binding,
//! when its operands have integer shapes.
//!
//! This crate is internal to `hetr` and has no stable API.

mod build;
mod call;
mod copies;
mod data;
mod modes;
mod narrow;
mod needed;
mod ops;
mod program;
mod proto;
mod pytorch;
mod reader;
mod recognise;
mod roles;
mod sequence;
mod tensors;
mod write;

pub use build::{Imported, import};
pub use data::data_files;
use hetr_graph::ensure;
pub use write::{Piece, Rewritten, rewrite};

/// The error says what is wrong, and the caller where.
type Result<T> = std::result::Result<T, String>;
