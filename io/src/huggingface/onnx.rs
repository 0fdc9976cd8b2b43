//! An ONNX model on Hugging Face, with the data files that it names.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::{ModelFiles, Name, Repository, Snapshot, environment, name};
use crate::{FileError, Result, at};

/// Where exporters put the model of a repository.
const USUAL: [&str; 2] = ["model.onnx", "onnx/model.onnx"];

/// Lists the data files that the model at a path names.
type Locations = fn(&Path) -> BTreeSet<String>;

struct Onnx(String, Locations);

impl Onnx {
    /// The data files of the model at `path`. The importer refuses those that lead elsewhere.
    fn data_files(&self, path: &Path) -> Vec<String> {
        let folder = &self.0[..self.0.rfind('/').map_or(0, |slash| slash + 1)];
        let locations = self.1(path).into_iter();
        let files =
            locations.map(|location| format!("{folder}{}", location.trim_start_matches("./")));
        files.filter(|file| name::descends(file)).collect()
    }
}

impl ModelFiles for Onnx {
    type Error = FileError;

    fn first(&self) -> String {
        self.0.clone()
    }

    fn is_complete(&self, root: &Path) -> bool {
        let path = root.join(&self.0);
        path.is_file() && self.data_files(&path).iter().all(|file| root.join(file).is_file())
    }

    fn fetch(&self, snapshot: &Snapshot<'_>) -> Result<()> {
        let path = snapshot.fetch(&self.0)?;
        self.data_files(&path).iter().try_for_each(|file| snapshot.fetch(file).map(drop))
    }
}

/// The local path of a model's file, which is downloaded if `model` names one on Hugging Face.
pub fn find_onnx(model: &Path, locations: Locations) -> Result<PathBuf> {
    let Some(name) = at(model, Name::of)? else { return Ok(model.into()) };
    // A single word is far more likely a misspelt file than one of the oldest repositories.
    if !name.repository.contains('/') && !model.to_string_lossy().starts_with("hf:") {
        return Ok(model.into());
    }
    let path = name.path.clone();
    let repository = at(model, |_| Repository::new(name))?;
    if !path.is_empty() {
        return Ok(repository.fetch(&Onnx(path.clone(), locations))?.join(path));
    }
    let mut candidates = USUAL.map(|file| Onnx(file.into(), locations));
    candidates.sort_by_cached_key(|onnx| repository.cached(onnx).is_none());
    for onnx in candidates {
        match repository.resolve(&onnx) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            outcome => return Ok(repository.fill(at(model, |_| outcome)?, &onnx)?.join(onnx.0)),
        }
    }
    let problem = format!(
        "{} has neither {} under this name; name the file, as in hf:OWNER/REPO/FILE",
        environment::endpoint(),
        USUAL.join(" nor ")
    );
    Err(FileError { path: model.into(), problem })
}
