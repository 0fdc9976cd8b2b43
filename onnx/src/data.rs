//! The model's file, and the tensors in it and beside it. Files are mapped and not read, so weights
//! cost nothing until a device loads them.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use hetr_graph::{Array, Contents, DType, InFile, Kind, Scalar, Stored, Type};
use prost::Message;
use prost::bytes::Bytes;

use crate::narrow::{self, Unpacked};
use crate::reader::MAX_DEPTH;
use crate::{Result, ensure, proto};

/// What Protocol Buffers allow for one message.
const MAX_MODEL_BYTES: usize = 1 << 31;
const EXTERNAL: i32 = 1;
const MAX_LINKS: usize = 40;

/// The dtype that ONNX gives this number.
pub fn dtype(number: i64) -> Result<DType> {
    use DType::{BF16, Bool, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let unsupported = match number {
        1..=7 => return Ok([F32, U8, I8, U16, I16, I32, I64][number as usize - 1]),
        9..=13 => return Ok([Bool, F16, F64, U32, U64][number as usize - 9]),
        16 => return Ok(BF16),
        8 => "strings".into(),
        14 | 15 => "complex numbers".into(),
        17..=20 | 24 => "8-bit floats".into(),
        21 | 22 | 25 | 26 => "elements smaller than a byte, other than in stored tensors,".into(),
        23 => "4-bit floats".into(),
        _ => format!("elements of type {number}"),
    };
    Err(format!("{unsupported} are not supported"))
}

/// A file in memory.
struct Mapped {
    /// Where it really is.
    path: PathBuf,
    modified: Option<SystemTime>,
    bytes: Bytes,
}

impl Mapped {
    fn stored(&self, range: Range<usize>) -> Stored {
        let (path, modified, offset) = (self.path.clone(), self.modified, range.start as u64);
        let contents = Arc::new(Part(self.bytes.slice(range)));
        Stored { file: Some(InFile { path, modified, offset, is_mapped: false }), contents }
    }
}

/// Some of a mapped file.
struct Part(Bytes);

impl Contents for Part {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.0[offset..][..bytes.len()]);
        Ok(())
    }
}

fn real(path: &Path) -> Result<PathBuf> {
    path.canonicalize().map_err(|error| error.to_string())
}

fn map(path: &Path) -> Result<Mapped> {
    // Opening a pipe would wait for ever.
    let metadata = path.metadata().map_err(|error| error.to_string())?;
    ensure!(metadata.is_file(), "it is not a regular file");
    #[allow(unsafe_code)]
    // SAFETY: the bytes are only read, and any value is valid. The manual says that a model's files
    // must not be rewritten while it is in use.
    let mapped = File::open(path).and_then(|file| unsafe { memmap2::Mmap::map(&file) });
    let bytes = Bytes::from_owner(mapped.map_err(|error| error.to_string())?);
    ensure!(
        !bytes.starts_with(b"version https://git-lfs."),
        "it is a Git LFS pointer and not the file itself; fetch that with `git lfs pull`"
    );
    Ok(Mapped { path: real(path)?, modified: metadata.modified().ok(), bytes })
}

/// A model's file, and the data files that it has named so far.
pub struct Files {
    model: Mapped,
    /// Where it was said to be, which is where the names of data files start, and then the folders
    /// that its links lead through.
    folders: Vec<PathBuf>,
    allow_outside: bool,
    external: HashMap<PathBuf, Mapped>,
}

/// The data files that the model at `path` names, or none if it is no model.
pub fn data_files(path: &Path) -> BTreeSet<String> {
    let Ok((_, model)) = Files::open(path, false) else { return BTreeSet::new() };
    let mut tensors = Vec::from_iter(model.graph.iter().flat_map(|graph| &graph.initializer));
    let mut nodes = Vec::from_iter(model.graph.iter().flat_map(|graph| &graph.node));
    nodes.extend(model.functions.iter().flat_map(|function| &function.node));
    while let Some(node) = nodes.pop() {
        for attribute in &node.attribute {
            tensors.extend(attribute.t.as_deref());
            tensors.extend(attribute.g.iter().flat_map(|graph| &graph.initializer));
            nodes.extend(attribute.g.iter().flat_map(|graph| &graph.node));
        }
    }
    let external = tensors.into_iter().filter(|tensor| tensor.data_location == EXTERNAL);
    let fields = external.flat_map(|tensor| &tensor.external_data);
    let locations = fields.filter(|field| field.key == "location");
    locations.map(|field| String::from_utf8_lossy(&field.value).into_owned()).collect()
}

/// A tensor of a model, whose size has been checked.
#[derive(Clone)]
pub struct Data {
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Those of each element in the file, if it has [fewer than eight](narrow).
    pub bits: Option<u8>,
    pub content: Content,
}

impl From<Array> for Data {
    fn from(array: Array) -> Self {
        let (dtype, shape) = (array.dtype(), array.shape().into());
        Self { dtype, shape, bits: None, content: Content::Decoded(Arc::new(array)) }
    }
}

#[derive(Clone)]
pub enum Content {
    Stored(Stored),
    Decoded(Arc<Array>),
}

impl Data {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// Fills `bytes` from `offset` on. The tensor has that many.
    pub fn read_bytes(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match &self.content {
            Content::Decoded(array) => {
                bytes.copy_from_slice(&array.bytes()[offset..][..bytes.len()])
            }
            Content::Stored(stored) => stored.read(self.dtype, offset, bytes)?,
        }
        Ok(())
    }

    pub fn read(&self) -> Result<Arc<Array>> {
        match &self.content {
            Content::Decoded(array) => Ok(array.clone()),
            Content::Stored(stored) => {
                stored.to_array(self.dtype, self.shape.clone()).map(Arc::new)
            }
        }
    }
}

impl Files {
    pub fn open(path: &Path, allow_outside: bool) -> Result<(Self, proto::Model)> {
        let mapped = map(path)?;
        let bytes = &mapped.bytes;
        ensure!(!bytes.is_empty(), "the file is empty");
        ensure!(bytes.len() <= MAX_MODEL_BYTES, "an ONNX file may have at most 2 GiB");
        ensure!(
            !bytes.starts_with(b"PK\x03\x04"),
            "it is a zip archive and not an ONNX model; what torch.save wrote needs torch.onnx.export"
        );
        ensure!(
            !bytes.starts_with(b"GGUF"),
            "it is a GGUF file and not an ONNX model; `hetr generate` runs those"
        );
        let model =
            proto::Model::decode(bytes.clone()).map_err(|error| match error.to_string() {
                cause if cause.ends_with("recursion limit reached") => {
                    format!("it nests more than {MAX_DEPTH} functions and subgraphs")
                }
                cause => format!("it is truncated, damaged or not an ONNX model ({cause})"),
            })?;
        let folders = folders(path)?;
        Ok((Self { model: mapped, folders, allow_outside, external: HashMap::new() }, model))
    }

    /// The real path and the bytes of the model's file, and then of each data file that is open.
    pub fn contents(&self) -> impl Iterator<Item = (&Path, &Bytes)> {
        [&self.model]
            .into_iter()
            .chain(self.external.values())
            .map(|file| (&*file.path, &file.bytes))
    }

    pub fn data(&mut self, tensor: &proto::Tensor) -> Result<Data> {
        let shape = tensor.dims.iter().map(|&len| usize::try_from(len).ok()).collect::<Option<_>>();
        let shape: Vec<usize> = shape.ok_or("it has a negative length")?;
        Type::check_shape(shape.iter().copied())?;
        let Some((dtype, bits)) = narrow::of(tensor.data_type.into()) else {
            return self.elements(tensor, dtype(tensor.data_type.into())?, shape);
        };
        let bytes = shape.iter().product::<usize>().div_ceil(usize::from(8 / bits));
        let contents = Arc::new(Unpacked {
            packed: self.elements(tensor, DType::U8, vec![bytes])?,
            dtype,
            bits,
        });
        Ok(Data {
            dtype,
            shape,
            bits: Some(bits),
            content: Content::Stored(Stored { file: None, contents }),
        })
    }

    fn elements(
        &mut self,
        tensor: &proto::Tensor,
        dtype: DType,
        shape: Vec<usize>,
    ) -> Result<Data> {
        let elements: usize = shape.iter().product();
        let size = elements * dtype.size();
        let content = match &tensor.raw_data {
            _ if tensor.data_location == EXTERNAL => Content::Stored(self.external(tensor, size)?),
            Some(raw) if !raw.is_empty() => {
                let held = raw.len();
                ensure!(held == size, "{dtype}{shape:?} takes {size} bytes, but it has {held}");
                // The decoder hands out parts of its input, and copies nothing.
                let offset = raw.as_ptr().addr() - self.model.bytes.as_ptr().addr();
                Content::Stored(self.model.stored(offset..offset + size))
            }
            _ => Content::Decoded(Arc::new(listed(tensor, dtype, &shape)?)),
        };
        Ok(Data { dtype, shape, bits: None, content })
    }

    fn external(&mut self, tensor: &proto::Tensor, size: usize) -> Result<Stored> {
        let field = |key: &str| {
            let pair = tensor.external_data.iter().rfind(|pair| pair.key == key);
            pair.map(|pair| String::from_utf8_lossy(&pair.value))
        };
        let number = |key: &str, default: usize| {
            field(key).map_or(Ok(default), |text| {
                text.trim().parse().map_err(|_| format!("its {key} is {text:?}, not a number"))
            })
        };
        let (offset, length) = (number("offset", 0)?, number("length", size)?);
        ensure!(length == size, "its shape takes {size} bytes, but it claims {length}");
        let location = field("location").ok_or("it names no data file")?;
        let named = |problem| format!("its data file {location:?}: {problem}");
        let path = self.locate(Path::new(&*location)).map_err(named)?;
        if !self.external.contains_key(&path) {
            self.external.insert(path.clone(), map(&path).map_err(named)?);
        }
        let (file, end) = (&self.external[&path], offset.saturating_add(size));
        if end > file.bytes.len() {
            return Err(named(format!(
                "it is truncated: it has {} bytes of {end}",
                file.bytes.len()
            )));
        }
        Ok(file.stored(offset..end))
    }

    /// Where a data file really is. Neither its name nor a link may lead to just any file, since both
    /// can come from a stranger's archive.
    fn locate(&self, location: &Path) -> Result<PathBuf> {
        let outside = "it is outside the model's folder, which must be allowed explicitly";
        let descends = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        ensure!(self.allow_outside || location.components().all(descends), "{outside}");
        let path = real(&self.folders[0].join(location))?;
        let belongs_to = |folder: &PathBuf| {
            (path.starts_with(folder) || is_blob_for(folder, &path))
                && real(&folder.join(location)).is_ok_and(|own| own == path)
        };
        // A store of blobs may have been moved to another disk, with the model in it.
        let is_fellow_blob = path.parent().is_some_and(|store| {
            store.ends_with("blobs") && self.model.path.parent() == Some(store)
        });
        ensure!(
            self.allow_outside || is_fellow_blob || self.folders.iter().any(belongs_to),
            "{outside}"
        );
        Ok(path)
    }
}

/// The real folder of `path`, and that of each link on the way to the file.
fn folders(path: &Path) -> Result<Vec<PathBuf>> {
    let (mut folders, mut next) = (Vec::new(), Some(Path::new(".").join(path)));
    while let Some(path) = next.filter(|_| folders.len() < MAX_LINKS) {
        let folder = real(path.parent().unwrap_or(&path))?;
        next = path.read_link().ok().map(|target| folder.join(target));
        folders.push(folder);
    }
    Ok(folders)
}

/// Whether `folder` is in `CACHE/models--NAME/snapshots`, and `file` among the blobs of that Hugging
/// Face cache: a repository's own, or those that all share. Both are real paths, so a link that is
/// merely called `blobs` does not count.
fn is_blob_for(folder: &Path, file: &Path) -> bool {
    let is_repository = |folder: &Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        ["models--", "datasets--", "spaces--"].iter().any(|kind| name.starts_with(kind))
    };
    let snapshots = folder.ancestors().filter(|above| above.ends_with("snapshots"));
    let repositories = snapshots.filter_map(Path::parent).filter(|above| is_repository(above));
    repositories.filter_map(Path::parent).any(|cache| {
        let stores = file.ancestors().skip(1).filter(|above| above.ends_with("blobs"));
        stores
            .filter_map(Path::parent)
            .any(|owner| owner == cache || owner.parent() == Some(cache) && is_repository(owner))
    })
}

/// A tensor whose elements are in the field for their type.
fn listed(tensor: &proto::Tensor, dtype: DType, shape: &[usize]) -> Result<Array> {
    use hetr_graph::half::{bf16, f16};
    let small = tensor.int32_data.iter();
    let mut values: Box<dyn ExactSizeIterator<Item = Scalar>> = match dtype {
        DType::F32 => Box::new(tensor.float_data.iter().map(|&x| Scalar::Float(x.into()))),
        DType::F64 => Box::new(tensor.double_data.iter().map(|&x| Scalar::Float(x))),
        DType::I64 => Box::new(tensor.int64_data.iter().map(|&x| Scalar::Int(x.into()))),
        DType::U32 | DType::U64 => {
            Box::new(tensor.uint64_data.iter().map(|&x| Scalar::Int(x.into())))
        }
        DType::F16 => Box::new(small.map(|&x| Scalar::Float(f16::from_bits(x as u16).into()))),
        _ if dtype.kind() == Kind::Float => {
            Box::new(small.map(|&x| Scalar::Float(bf16::from_bits(x as u16).into())))
        }
        _ => Box::new(small.map(|&x| Scalar::Int(x.into()))),
    };
    let (held, needed) = (values.len(), shape.iter().product::<usize>());
    ensure!(held == needed, "{dtype}{shape:?} takes {needed} elements, but it has {held}");
    Ok(Array::from_fn(dtype, shape.into(), |_| values.next().expect("they were counted")))
}
