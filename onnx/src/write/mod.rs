//! Writes a model again with other weights, as it computes in evaluation.
//!
//! The file is copied field by field, and only tensors and a few nodes change. This module lays the
//! new files out and does no writing, so that the caller can fetch one variable at a time.

mod edits;
mod messages;
mod wire;

use std::path::{Path, PathBuf};

use prost::bytes::Bytes;

use crate::build::analyse;
use crate::data::Files;
use crate::pytorch::Exporter;
use crate::{Result, ensure, reader};
use messages::Writer;

/// What Protocol Buffers allow for one message.
const MAX_MODEL_BYTES: usize = i32::MAX as usize;

/// A part of a file.
#[derive(Clone, Debug)]
pub enum Piece {
    /// These bytes.
    Bytes(Bytes),
    /// The elements of a variable.
    Variable {
        /// Its name in the model.
        name: String,
        /// How many bytes they take.
        len: usize,
    },
}

impl Piece {
    fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Variable { len, .. } => *len,
        }
    }
}

/// The files of a model with other weights.
#[derive(Debug)]
pub struct Rewritten {
    /// The `.onnx` file.
    pub model: Vec<Piece>,
    /// Its data file. There are no pieces if it needs none.
    pub data: Vec<Piece>,
    /// The real paths of the files that it is made from.
    pub sources: Vec<PathBuf>,
}

/// Lays out the model at `path` with a gap for each initializer that `is_variable`. Tensors that lay in
/// data files go to one called `data_name`, and so do the variables of a model that outgrows 2 GiB.
///
/// The model must have been [imported](crate::import), which settles whether it may name files outside
/// its folder: no file is read here that importing does not read. The error does not name the model.
pub fn rewrite(
    path: &Path,
    is_variable: &dyn Fn(&str) -> bool,
    data_name: &str,
) -> Result<Rewritten> {
    let (mut files, model) = Files::open(path, true)?;
    let (mut body, exporter) = (reader::read(&model, &mut files)?, Exporter::of(&model));
    let separated = analyse(&mut body, &exporter);
    let edits = edits::find(&model, &body, &separated)?;

    let variables = body.initializers.iter().filter(|(name, _)| is_variable(name));
    let variables = variables.map(|(name, data)| (&**name, data.elements() * data.dtype.size()));
    let mut writer = Writer {
        files: &files,
        folder: path.parent().unwrap_or(path),
        edits: &edits,
        variables: variables.collect(),
        data_name,
        moves_variables: false,
        data: Default::default(),
    };
    let mut output = writer.model(model.ir_version)?;
    if output.len > MAX_MODEL_BYTES {
        (writer.moves_variables, writer.data) = (true, Default::default());
        output = writer.model(model.ir_version)?;
    }
    ensure!(output.len <= MAX_MODEL_BYTES, "it would have over 2 GiB even without its weights");
    let sources = files.contents().map(|(path, _)| path.into()).collect();
    Ok(Rewritten { model: output.pieces, data: writer.data.pieces, sources })
}
