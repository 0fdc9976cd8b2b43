//! Models in the ONNX format. `docs/reference/onnx.md` says which files can be read.
//!
//! ```
//! use hetr::ndarray::Array2;
//! use hetr::{Devices, Graph, Transformer, onnx};
//!
//! # std::env::set_current_dir("tests/it/fixtures/manual").unwrap();
//! let g = Graph::new();
//! let model = onnx::Import::new("model.onnx").into_graph(&g)?;
//! let (x, logits) = (model.inputs()[0].1, model.outputs()[0].1);
//!
//! let hetr = Transformer::builder().devices(Devices::cpu(0..2)).split("data".parse()?).build()?;
//! let results = hetr.computation([logits])?.run([x.feed(&Array2::<f32>::ones((8, 4)))])?;
//! assert_eq!(results.get::<f32>(logits)?.shape(), [8, 3]);
//! # Ok::<(), hetr::Error>(())
//! ```

pub(crate) mod write;

use std::path::{self, Path, PathBuf};

use hetr_runtime::internal::{TransformerExt, errors};

use crate::{Graph, Result, Tensor, Transformer};

/// An ONNX file to read, and how.
///
/// ```
/// use hetr::onnx::Import;
///
/// let path = "model.onnx";
/// # let path = "tests/it/fixtures/manual/model.onnx";
/// let g = hetr::Graph::new();
/// // This model is our own, so it may name files outside its folder.
/// let model = Import::new(path).allow_outside_data().results(["logits"]).into_graph(&g)?;
/// assert_eq!(model.outputs()[0].0, "logits");
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "nothing is read until `into_graph`"]
pub struct Import {
    path: PathBuf,
    allows_outside_data: bool,
    results: Vec<String>,
}

impl Import {
    /// The model at `path`, or else `OWNER/REPO[@REVISION][/FILE]` on Hugging Face.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { path: path.into(), allows_outside_data: false, results: Vec::new() }
    }

    /// Lets the model name data files outside its folder. It can then read any file that this
    /// process can, so do this only for a model that you trust.
    pub fn allow_outside_data(self) -> Self {
        Self { allows_outside_data: true, ..self }
    }

    /// Says that only the values of these names are wanted. If the model has ops or tensors that are not
    /// supported, it is then cut down to what these need, and they become its outputs.
    pub fn results(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { results: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// Adds the model to `graph`, under the scopes that enclose this call.
    ///
    /// Weights stay in their files until a computation first runs, and each device then reads its
    /// own part. The files must not be rewritten while the graph is in use.
    #[track_caller]
    pub fn into_graph(self, graph: &Graph) -> Result<Model<'_>> {
        graph.check()?;
        let path = hetr_io::huggingface::find_onnx(&self.path, hetr_onnx::data_files)?;
        let imported = hetr_onnx::import(&path, self.allows_outside_data, &self.results, graph);
        // The working folder may change before the model is written.
        let source = path::absolute(&path).unwrap_or_else(|_| path.clone());
        imported
            .map(|imported| Model(imported, source))
            .map_err(|problem| errors::file(path, problem))
    }
}

/// An ONNX model as part of a graph. [`Graph::tensor`] finds any other of its values by name.
///
/// ```
/// use hetr::{Graph, Transformer, ndarray::array, onnx::Import};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let path = "model.onnx"; // Linear(4, 8), ReLU and Linear(8, 3), from PyTorch
/// # let path = "tests/it/fixtures/manual/model.onnx";
/// let (g, hetr) = (Graph::new(), Transformer::new());
/// let model = Import::new(path).into_graph(&g)?;
/// assert_eq!((&*model.inputs()[0].0, &*model.outputs()[0].0), ("x", "logits"));
///
/// hetr.set(model.weights()[3], &[1f32, 2., 3.])?;
/// model.write(&hetr, folder.join("changed.onnx"))?;
///
/// let g = Graph::new();
/// let bias = Import::new(folder.join("changed.onnx")).into_graph(&g)?.weights()[3];
/// assert_eq!(Transformer::new().get::<f32>(bias)?, array![1., 2., 3.].into_dyn());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Model<'g>(pub(crate) hetr_onnx::Imported<'g>, PathBuf);

impl<'g> Model<'g> {
    /// Its inputs, in the file's order and under their ONNX names. An open axis is called after its
    /// `dim_param`, or else like `tokens.1`, after its input and position.
    pub fn inputs(&self) -> &[(String, Tensor<'g>)] {
        &self.0.inputs
    }

    /// Its outputs, in the file's order and under their ONNX names.
    /// [`Graph::tensor`](crate::Graph::tensor) finds one by its name.
    pub fn outputs(&self) -> &[(String, Tensor<'g>)] {
        &self.0.outputs
    }

    /// The variables that training changes, under their ONNX names. Running statistics are frozen
    /// variables, and shapes, scales and epsilons are constants.
    pub fn weights(&self) -> &[Tensor<'g>] {
        &self.0.weights
    }

    /// Writes the model with the weights and running statistics that `hetr` holds, so that any ONNX
    /// runtime computes what hetr does in [`Mode::Eval`](crate::Mode::Eval). Dropout and batch norms
    /// that were exported in training mode are switched to evaluation, and the rest of the file stays.
    ///
    /// Tensors that lay in data files, and weights that would take the file beyond 2 GiB, go to one file
    /// beside it, whose name ends in a further `.data`. A failure leaves what was there. The model's own
    /// files are refused as destinations, and must not have changed since the import.
    pub fn write(&self, hetr: &Transformer, path: impl AsRef<Path>) -> Result<()> {
        let variables = self.0.variables.iter().cloned().collect();
        let prepare = |_: &mut _| write::Export::new(&self.1, variables, path.as_ref());
        let export = hetr.session()?.together("writing a model", prepare)?;
        export.write(hetr, |_, _| Ok(()))
    }
}
