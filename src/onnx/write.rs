//! Writing a model's files, with one variable in memory at a time.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use hetr_graph::Array;
use hetr_io::{AtomicFile, refuse};
use hetr_onnx::{Piece, Rewritten};
use hetr_runtime::internal::{TransformerExt, at, errors};

use crate::{Result, Tensor, Transformer};

/// A model that is ready to be written, so that what stands in the way shows before any training.
pub struct Export<'g> {
    /// The data file comes first, so that no model is ever in place without its data.
    files: Vec<(PathBuf, Vec<Piece>)>,
    variables: HashMap<String, Tensor<'g>>,
}

impl<'g> Export<'g> {
    /// `source` has been imported, which made these `variables`.
    pub fn new(source: &Path, variables: HashMap<String, Tensor<'g>>, path: &Path) -> Result<Self> {
        let name = at(path, |path| match path.file_name().and_then(|name| name.to_str()) {
            Some(name) => Ok(format!("{name}.data")),
            None => refuse("it needs a name in UTF-8"),
        })?;
        let unwritable =
            |problem| errors::file(source.into(), format!("it cannot be written again: {problem}"));
        let Rewritten { model, data, sources } =
            hetr_onnx::rewrite(source, &|name| variables.contains_key(name), &name)
                .map_err(unwritable)?;
        let mut files = vec![(path.with_file_name(name), data), (path.into(), model)];
        files.retain(|(_, pieces)| !pieces.is_empty());
        for (path, _) in &files {
            // Checkpoints and further training need the original, and two files cannot be replaced
            // in one step.
            at(path, |path| {
                match fs::canonicalize(path).is_ok_and(|real| sources.contains(&real)) {
                    true => refuse(
                        "the model is read from this file; write the new one under another name",
                    ),
                    false => AtomicFile::new(path, false).map(drop),
                }
            })?;
        }
        Ok(Self { files, variables })
    }

    /// Replaces the files, if each variable is `approve`d. All ranks fetch the variables, and the first
    /// writes.
    pub fn write(
        &self,
        hetr: &Transformer,
        approve: impl Fn(&str, &Array) -> Result<()>,
    ) -> Result<()> {
        let on_first_rank = |path: &Path, work: &mut dyn FnMut() -> io::Result<()>| {
            hetr.session()?.on_first_rank("writing a model", || at(path, |_| work()))
        };
        let mut written = Vec::new();
        for (path, pieces) in &self.files {
            let mut file = None;
            on_first_rank(path, &mut || AtomicFile::new(path, false).map(|new| file = Some(new)))?;
            for run in pieces.split_inclusive(|piece| matches!(piece, Piece::Variable { .. })) {
                let value = match run.last() {
                    Some(Piece::Variable { name, len }) => {
                        let value = hetr.array(self.variables[name])?;
                        if value.bytes().len() != *len {
                            let problem = "has another size in the model's file than at the import";
                            return Err(errors::tensor(name.clone(), problem.into()));
                        }
                        approve(name, &value).map(|()| Some(value))?
                    }
                    _ => None,
                };
                let value = value.as_ref().map_or(&[][..], Array::bytes);
                on_first_rank(path, &mut || {
                    file.iter().try_for_each(|file| append(file, run, value))
                })?;
            }
            // A full disk must show before either file is replaced.
            on_first_rank(path, &mut || file.iter().try_for_each(|file| file.file().sync_all()))?;
            written.push((path, file));
        }
        for (path, mut file) in written {
            on_first_rank(path, &mut || file.take().map_or(Ok(()), AtomicFile::publish))?;
        }
        Ok(())
    }
}

/// `value` is that of the variable among `pieces`, if there is one.
fn append(file: &AtomicFile, pieces: &[Piece], value: &[u8]) -> io::Result<()> {
    let mut writer = BufWriter::new(file.file());
    for piece in pieces {
        writer.write_all(match piece {
            Piece::Bytes(bytes) => bytes,
            Piece::Variable { .. } => value,
        })?;
    }
    writer.flush()
}
