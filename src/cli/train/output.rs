//! The file that `hetr train` ends with.

use std::path::Path;

use hetr_graph::{Array, Scalar};
use hetr_runtime::internal::{TransformerExt, checkpoint, errors};
use hetr_train::internal::ArraysExt;

use crate::data::Arrays;
#[cfg(feature = "onnx")]
use crate::onnx::write::Export;
use crate::{Error, Result, Tensor, Transformer};

pub struct Output<'g, 'p> {
    path: &'p Path,
    /// The model's own variables.
    weights: Vec<Tensor<'g>>,
    #[cfg(feature = "onnx")]
    export: Option<Export<'g>>,
}

fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.extension().is_some_and(|own| own.eq_ignore_ascii_case(suffix))
}

/// Refuses what can be seen to fail before the `model` is read.
pub fn check(path: &Path, model: &Path) -> Result<()> {
    if has_suffix(path, "onnx") && has_suffix(model, "json") {
        let problem = "only an ONNX model is written as .onnx; write .safetensors or .npz";
        Err(Error::Setting(problem.into()))
    } else if has_suffix(path, "onnx") {
        Ok(())
    } else if has_suffix(path, "safetensors") || has_suffix(path, "npz") {
        Ok(hetr_io::check_writable(path)?)
    } else {
        Err(errors::file(path.into(), "its name must end in .npz, .safetensors or .onnx".into()))
    }
}

impl<'g, 'p> Output<'g, 'p> {
    /// For a `model` that has been read, and has these `weights`.
    #[cfg_attr(not(feature = "onnx"), allow(unused_variables))]
    pub fn new(path: &'p Path, model: &Path, weights: Vec<Tensor<'g>>) -> Result<Self> {
        #[cfg(feature = "onnx")]
        let export = || {
            let source = hetr_io::huggingface::find_onnx(model, hetr_onnx::data_files)?;
            Export::new(&source, weights.iter().map(|&w| (w.name(), w)).collect(), path)
        };
        Ok(Self {
            path,
            #[cfg(feature = "onnx")]
            export: has_suffix(path, "onnx").then(export).transpose()?,
            weights,
        })
    }

    /// No loss has yet shown whether the last step left the `trained` weights finite.
    pub fn write(&self, hetr: &Transformer, trained: &[String]) -> Result<()> {
        let approve = |overflowed: &[String]| {
            checkpoint::check_finite(trained, overflowed, "nothing was written")
        };
        let approve_one = |name: &str, value: &Array| {
            let is_wild = |value| matches!(value, Scalar::Float(number) if !number.is_finite());
            let has_overflowed =
                trained.iter().any(|own| own == name) && value.scalars().any(is_wild);
            if has_overflowed { approve(&[name.into()]) } else { Ok(()) }
        };
        #[cfg(feature = "onnx")]
        if let Some(export) = &self.export {
            return export.write(hetr, approve_one);
        }
        if !has_suffix(self.path, "npz") {
            let session = &mut *hetr.session()?;
            return checkpoint::save(
                session,
                &self.weights,
                self.path,
                Default::default(),
                approve,
            );
        }
        let mut arrays = Arrays::new();
        for &weight in &self.weights {
            let (name, value) = (weight.name(), hetr.array(weight)?);
            approve_one(&name, &value)?;
            arrays.insert(&name, value);
        }
        crate::cli::output::write_arrays(arrays, self.path)
    }
}
