//! Where the tensors of a model's files are.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use hetr_graph::{Contents, InFile, Stored};
use hetr_io::gguf::{self, Encoding};
use hetr_io::safetensors::{self, INDEX, WHOLE};
use hetr_io::{Archive, refuse};
use hetr_runtime::internal::{at, errors};
use hetr_runtime::{DType, Result};
use indexmap::IndexMap;

use super::Entry;

/// A tensor in an open file. It is read and not mapped, so it never counts as this process's memory.
struct Part {
    file: Arc<Mutex<File>>,
    offset: u64,
}

impl Contents for Part {
    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<(), String> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        let found = file.seek(io::SeekFrom::Start(self.offset + offset as u64));
        found.and_then(|_| file.read_exact(bytes)).map_err(|error| error.to_string())
    }
}

/// Gives the tensor of an open file that is at an offset, and that devices may map.
fn tensors_in(path: &Path, file: &File) -> io::Result<impl Fn(u64, bool) -> Stored + use<>> {
    let (path, modified) = (path.canonicalize()?, file.metadata()?.modified().ok());
    let file = Arc::new(Mutex::new(file.try_clone()?));
    Ok(move |offset, is_mapped| Stored {
        file: Some(InFile { path: path.clone(), modified, offset, is_mapped }),
        contents: Arc::new(Part { file: file.clone(), offset }),
    })
}

pub fn of_gguf(model: &gguf::Model) -> Result<IndexMap<String, Entry>> {
    let files = model.files.iter().map(|(path, file)| at(path, |path| tensors_in(path, file)));
    let files = files.collect::<Result<Vec<_>>>()?;
    let entry = |(name, tensor): (&String, &gguf::Tensor)| {
        let (dtype, format) = match tensor.encoding {
            Encoding::Plain(dtype) => (Ok(dtype), None),
            Encoding::Blocks(format) => (Ok(DType::U8), Some(format)),
        };
        // Matrices of floats are packed for their kernels, so only experts are used as they lie.
        let stored = files[tensor.file](tensor.offset, format.is_some() || tensor.shape.len() > 2);
        (
            name.clone(),
            Entry { origin: name.clone(), dtype, format, shape: tensor.shape.clone(), stored },
        )
    };
    Ok(model.tensors.iter().map(entry).collect())
}

pub fn of_safetensors(path: &Path) -> Result<IndexMap<String, Entry>> {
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
    Ok(tensors)
}

fn add_tensors(path: &Path, tensors: &mut IndexMap<String, Entry>) -> io::Result<()> {
    let Archive::Safetensors(reader) = Archive::open(path)? else {
        return refuse("it is a zip archive, not a safetensors file");
    };
    let stored = tensors_in(path, &reader.file)?;
    for (name, entry) in &reader.header.entries {
        let entry = Entry {
            origin: name.clone(),
            dtype: safetensors::dtype(entry),
            format: None,
            shape: entry.shape.clone(),
            stored: stored(reader.offset(entry), false),
        };
        if tensors.insert(name.clone(), entry).is_some() {
            return refuse(format!("{name:?} is in another shard too"));
        }
    }
    Ok(())
}
