//! Pretrained weights in safetensors and GGUF files.

mod files;
mod rearrange;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use hetr_graph::{BlockFormat, Stored};
use hetr_io::gguf;
use hetr_runtime::{Axis, DType, Graph, Result, Tensor};
use indexmap::IndexMap;

use super::quantize::{self, Layout, Quantize};

/// The integers of a quantised weight, and the factors for its outputs and for its inputs.
pub(super) const QUANTIZED: [&str; 3] = ["weight", "output_scale", "input_scale"];

/// The axes of the weight of a matmul.
#[derive(Clone, Copy)]
pub(super) struct Sides<'a, 'g> {
    pub inputs: &'a [Axis<'g>],
    pub outputs: &'a [Axis<'g>],
    pub outputs_first: bool,
    pub is_table: bool,
}

impl<'g> Sides<'_, 'g> {
    pub fn axes(self) -> Vec<Axis<'g>> {
        if self.outputs_first { [self.outputs, self.inputs] } else { [self.inputs, self.outputs] }
            .concat()
    }
}

/// The tensors of a pretrained model, for layers to start from. Only their headers are read here:
/// each device reads its own slices when it first needs them.
///
/// A tensor may merge neighbouring axes of its variable, as `[576, 576]` does for
/// `[head, head_dim, width]`.
///
/// ```
/// use hetr::nn::{Linear, Quantize, Weights};
/// use hetr::{data::Arrays, ndarray::array};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let values = |x: hetr::Tensor| -> Vec<f32> {
/// #     let x = x.cast(hetr::DType::F32);
/// #     let results = hetr.computation([x]).unwrap().run([]).unwrap();
/// #     results.get::<f32>(x).unwrap().iter().map(|v| (v * 1e3).round() / 1e3).collect()
/// # };
/// # let temporary = tempfile::tempdir()?;
/// # let path = temporary.path().join("model.safetensors");
/// let file = Arrays::new().with("model.x", &[1f32, 1.]);
/// file.with("model.out.weight", &array![[127f32], [2.4]]).write(&path)?;
///
/// let weights = Weights::open(&path)?.without_prefix("model.").quantize(Quantize::Int8);
/// let (width, class) = (g.axis("width", 2), g.axis("class", 1));
/// let x = weights.variable(&g, "x", &[width]);
/// assert_eq!(weights.unused().len(), 1);
///
/// // 2.4 is rounded to a whole 127th of the greatest weight.
/// let y = Linear::new("out", width, class).no_bias().weights(&weights).apply(x);
/// assert_eq!(values(y), [129.]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Weights {
    path: PathBuf,
    tensors: Arc<IndexMap<String, Entry>>,
    /// The parts of names that have been replaced, in order, each with what took its place.
    renamed: Vec<[String; 2]>,
    quantize: Option<Quantize>,
    used: Arc<Mutex<BTreeSet<String>>>,
}

#[derive(Clone, Debug)]
struct Entry {
    /// What the file calls it, or the tensor that it was made from.
    origin: String,
    /// The dtype, or else the file's name for it.
    dtype: Result<DType, String>,
    /// With it, the dtype is u8 and the shape still counts elements.
    format: Option<BlockFormat>,
    shape: Vec<usize>,
    stored: Stored,
}

impl Entry {
    /// The size of this many of its elements, if they can be told apart from the others.
    fn bytes_of(&self, elements: usize) -> Option<usize> {
        match self.format {
            Some(format) => format.bytes_of(elements),
            None => Some(elements * self.dtype.as_ref().ok()?.size()),
        }
    }

    fn bytes(&self) -> usize {
        self.bytes_of(self.shape.iter().product()).unwrap_or(0)
    }
}

impl Weights {
    /// Opens a safetensors or GGUF file, or a folder with `model.safetensors` or with shards that
    /// `model.safetensors.index.json` lists.
    ///
    /// Quantised tensors stay in their blocks. They serve embeddings, and linear layers that have
    /// their [outputs first](super::Linear::outputs_first).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let tensors = match gguf::is_gguf(path) {
            true => files::of_gguf(&gguf::Model::open(path)?)?,
            false => files::of_safetensors(path)?,
        };
        Ok(Self::new(path, tensors))
    }

    fn new(path: &Path, tensors: IndexMap<String, Entry>) -> Self {
        let (renamed, quantize, used) = Default::default();
        Self { path: path.into(), tensors: tensors.into(), renamed, quantize, used }
    }

    /// Makes linear layers, attention and embeddings keep their weights in this form.
    #[must_use]
    pub fn quantize(self, form: Quantize) -> Self {
        Self { quantize: Some(form), ..self }
    }

    /// The same tensors, with `prefix` taken from the names that start with it.
    #[must_use]
    pub fn without_prefix(self, prefix: &str) -> Self {
        let renamed = |(name, entry): (&String, &Entry)| {
            (name.strip_prefix(prefix).unwrap_or(name).to_owned(), entry.clone())
        };
        Self { tensors: Arc::new(self.tensors.iter().map(renamed).collect()), ..self }
    }

    /// The tensors that no layer has taken so far.
    pub fn unused(&self) -> Vec<String> {
        let used = self.used.lock().unwrap_or_else(PoisonError::into_inner);
        self.tensors.keys().filter(|name| !used.contains(*name)).cloned().collect()
    }

    /// A variable called `name` that starts as the tensor of its whole name. It is a mistake of the
    /// graph if there is none that fits.
    #[track_caller]
    pub fn variable<'g>(&self, g: &'g Graph, name: &str, axes: &[Axis<'g>]) -> Tensor<'g> {
        match self.find_plain(&g.qualified(name), axes) {
            Ok((dtype, stored)) => g.variable_from(name, g.stored(name, stored, dtype, axes)),
            Err(problem) => g.refuse(name, problem),
        }
    }

    pub(super) fn is_quantized(&self) -> bool {
        self.quantize.is_some()
    }

    /// The `weight` of a matmul as the variables [`QUANTIZED`], the last only for a table.
    pub(super) fn quantized<'g>(&self, g: &'g Graph, sides: Sides<'_, 'g>) -> Vec<Tensor<'g>> {
        let (Sides { inputs, outputs, outputs_first, is_table }, axes) = (sides, sides.axes());
        let count = |axes: &[Axis<'g>]| axes.iter().filter_map(|axis| axis.len()).product();
        let found =
            self.find_plain(&g.qualified(QUANTIZED[0]), &axes).and_then(|(dtype, stored)| {
                let layout = Layout {
                    inputs: count(inputs),
                    outputs: count(outputs),
                    outputs_first,
                    is_table,
                };
                quantize::to_int8(stored, dtype, layout)
            });
        let types = [(DType::I8, &axes[..]), (DType::F32, outputs), (DType::F32, inputs)];
        let variable = |at: usize| match (&found, QUANTIZED[at], types[at]) {
            (Ok(stored), name, (dtype, axes)) => {
                g.variable_from(name, g.stored(name, stored[at].clone(), dtype, axes)).freeze()
            }
            (Err(problem), name, _) => g.refuse(name, problem.clone()),
        };
        (0..2 + usize::from(is_table)).map(variable).collect()
    }

    /// That of the blocks of the present layer's `weight`, if it has any.
    pub(super) fn format(&self, g: &Graph) -> Option<BlockFormat> {
        self.tensors.get(&g.qualified(QUANTIZED[0]))?.format
    }

    /// Such a weight.
    pub(super) fn blocks<'g>(
        &self,
        g: &'g Graph,
        sides: Sides<'_, 'g>,
        format: BlockFormat,
    ) -> Tensor<'g> {
        let name = g.qualified(QUANTIZED[0]);
        let weight =
            self.find(&name, &sides.axes()).and_then(|Entry { origin, stored, .. }| {
                let inner = format.axes_for(sides.inputs).filter(|_| sides.outputs_first);
                let inner =
                    inner.ok_or(format!("{origin:?} is in blocks, which must hold the inputs"))?;
                let first = g.stored(
                    QUANTIZED[0],
                    stored.clone(),
                    DType::U8,
                    &[sides.outputs, &inner].concat(),
                );
                Ok(g.variable_from(QUANTIZED[0], first).freeze())
            });
        weight.unwrap_or_else(|problem| g.refuse(QUANTIZED[0], problem))
    }

    fn find_plain(&self, name: &str, axes: &[Axis<'_>]) -> Result<(DType, Stored), String> {
        let (Entry { origin, dtype, format, stored, .. }, path) =
            (self.find(name, axes)?, self.path.display());
        match (dtype, format) {
            (Ok(dtype), None) => Ok((*dtype, stored.clone())),
            (Err(code), _) => {
                Err(format!("{origin:?} in {path} has the dtype {code}, which hetr lacks"))
            }
            (_, Some(format)) => {
                Err(format!("{origin:?} in {path} is {format}, but no matmul's weight"))
            }
        }
    }

    fn find(&self, name: &str, axes: &[Axis<'_>]) -> Result<&Entry, String> {
        let path = self.path.display();
        let absent = || format!("{path} has no tensor {:?}", self.as_in_file(name));
        let entry @ Entry { origin, shape, .. } = self.tensors.get(name).ok_or_else(absent)?;
        let lengths: Option<Vec<_>> = axes.iter().map(|axis| axis.len()).collect();
        if !lengths.is_some_and(|lengths| merges(&lengths, shape)) {
            return Err(format!("{origin:?} in {path} has the shape {shape:?}, not {axes:?}"));
        }
        self.used.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
        Ok(entry)
    }
}

/// Whether merging neighbours among `lengths` can give `shape`.
fn merges(lengths: &[usize], shape: &[usize]) -> bool {
    let products = |lengths: &[usize]| -> Vec<usize> {
        (0..=lengths.len())
            .map(|end| lengths[..end].iter().fold(1, |all: usize, &len| all.saturating_mul(len)))
            .collect()
    };
    let (fine, coarse) = (products(lengths), products(shape));
    fine.last() == coarse.last() && coarse.iter().all(|bound| fine.contains(bound))
}
