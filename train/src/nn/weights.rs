//! Pretrained weights in safetensors files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use hetr_graph::{Contents, InFile, Stored};
use hetr_io::safetensors::{self, INDEX, WHOLE};
use hetr_io::{Archive, refuse};
use hetr_runtime::internal::{at, errors};
use hetr_runtime::{Axis, DType, Graph, Result, Tensor};
use indexmap::IndexMap;

use super::quantize::{self, Layout, Quantize};
use crate::internal::WeightsExt;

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
#[derive(Clone, Debug)]
pub struct Weights {
    path: PathBuf,
    tensors: Arc<IndexMap<String, Entry>>,
    quantize: Option<Quantize>,
    used: Arc<Mutex<BTreeSet<String>>>,
}

#[derive(Clone, Debug)]
struct Entry {
    /// The dtype, or else the file's name for it.
    dtype: Result<DType, String>,
    shape: Vec<usize>,
    stored: Stored,
}

/// A tensor in an open file. It is read and not mapped, so it never counts as this process's memory.
struct Part {
    file: Arc<Mutex<File>>,
    offset: u64,
}

impl Contents for Part {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), String> {
        use io::{Read, Seek};
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let found = file.seek(io::SeekFrom::Start(self.offset + offset as u64));
        found.and_then(|_| file.read_exact(bytes)).map_err(|error| error.to_string())
    }
}

impl Weights {
    /// Opens a safetensors file, or a folder with `model.safetensors` or with shards that
    /// `model.safetensors.index.json` lists.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let [whole, index] = [WHOLE, INDEX].map(|name| path.join(name));
        let paths = match (path.is_dir(), whole.exists(), index.exists()) {
            (false, ..) => vec![path.into()],
            (true, true, _) => vec![whole],
            (true, false, true) => {
                safetensors::shards(&index)?.iter().map(|name| path.join(name)).collect()
            }
            (true, false, false) => {
                let problem = format!("it has neither {WHOLE} nor {INDEX}");
                return Err(errors::file(path.into(), problem));
            }
        };
        let mut tensors = IndexMap::new();
        for shard in paths {
            at(&shard, |shard| match shard.exists() || shard == path {
                true => add_tensors(shard, &mut tensors),
                false => refuse(format!("this shard is missing, though {INDEX} lists it")),
            })?;
        }
        Ok(Self {
            path: path.into(),
            tensors: tensors.into(),
            quantize: None,
            used: Arc::default(),
        })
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
        match self.find(&g.qualified(name), axes) {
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
        let found = self.find(&g.qualified(QUANTIZED[0]), &axes).and_then(|(dtype, stored)| {
            let layout =
                Layout { inputs: count(inputs), outputs: count(outputs), outputs_first, is_table };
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

    fn find(&self, name: &str, axes: &[Axis<'_>]) -> Result<(DType, Stored), String> {
        let path = self.path.display();
        let entry = self.tensors.get(name).ok_or(format!("{path} has no tensor {name:?}"))?;
        let unknown = |code| format!("{name:?} in {path} has the dtype {code}, which hetr lacks");
        let dtype = entry.dtype.clone().map_err(unknown)?;
        let lengths: Option<Vec<_>> = axes.iter().map(|axis| axis.len()).collect();
        if !lengths.is_some_and(|lengths| merges(&lengths, &entry.shape)) {
            return Err(format!(
                "{name:?} in {path} has the shape {:?}, not {axes:?}",
                entry.shape
            ));
        }
        self.used.lock().unwrap_or_else(PoisonError::into_inner).insert(name.into());
        Ok((dtype, entry.stored.clone()))
    }
}

impl WeightsExt for Weights {
    fn or_from(mut self, name: &str, other: &str) -> Self {
        if let Some(entry) = self.tensors.get(other).cloned() {
            Arc::make_mut(&mut self.tensors).entry(name.into()).or_insert(entry);
        }
        self
    }

    fn differ(&self, names: [&str; 2]) -> bool {
        const CHUNK: usize = 1 << 20;
        let [Some(a), Some(b)] = names.map(|name| self.tensors.get(name)) else { return false };
        let len =
            a.shape.iter().product::<usize>() * a.dtype.as_ref().map_or(0, |dtype| dtype.size());
        let read = |entry: &Entry, start: usize| {
            let mut bytes = vec![0; CHUNK.min(len - start)];
            entry.stored.contents.read(start, &mut bytes).map(|()| bytes)
        };
        (&a.dtype, &a.shape) != (&b.dtype, &b.shape)
            || (0..len).step_by(CHUNK).any(|at| read(a, at) != read(b, at))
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

fn add_tensors(path: &Path, tensors: &mut IndexMap<String, Entry>) -> io::Result<()> {
    let Archive::Safetensors(reader) = Archive::open(path)? else {
        return refuse("it is a zip archive, not a safetensors file");
    };
    let (path, file) = (path.canonicalize()?, reader.file.try_clone()?);
    let (modified, file) = (file.metadata()?.modified().ok(), Arc::new(Mutex::new(file)));
    for (name, entry) in &reader.header.entries {
        let offset = reader.offset(entry);
        let stored = Stored {
            file: Some(InFile { path: path.clone(), modified, offset }),
            contents: Arc::new(Part { file: file.clone(), offset }),
        };
        let entry = Entry { dtype: safetensors::dtype(entry), shape: entry.shape.clone(), stored };
        if tensors.insert(name.clone(), entry).is_some() {
            return refuse(format!("{name:?} is in another shard too"));
        }
    }
    Ok(())
}
