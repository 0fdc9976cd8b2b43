//! Reads an ONNX model into a graph of hetr.
//!
//! Importing checks the file, makes its inputs and weights, and adds each node as a
//! [recipe](hetr_graph::Recipe). A recipe is followed once per binding, when its operands have
//! integer shapes, and lowers the node to the graph's own ops.
//!
//! This crate is internal to `hetr` and has no stable API.

mod build;
mod call;
mod copies;
mod data;
mod modes;
mod ops;
mod program;
mod proto;
mod pytorch;
mod recognise;
mod roles;
mod value;

pub use build::{Imported, import};
pub use data::data_files;
use hetr_graph::ensure;

/// The error says what is wrong, and the caller where.
type Result<T> = std::result::Result<T, String>;
