//! Models on Hugging Face, fetched as its Python client fetches them and into the same cache.
//!
//! The `hf-hub` crate cannot do this: its version 1.0 has no offline mode, does not check sizes or
//! resume downloads, and needs an async runtime.

mod cache;
#[cfg(feature = "hub")]
mod client;
#[cfg(feature = "hub")]
mod download;
mod environment;
mod name;
mod onnx;
#[cfg(feature = "hub")]
mod remote;

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use self::cache::Cache;
pub use self::name::Name;
pub use self::onnx::find_onnx;
use crate::{FileError, Result, at, refuse};

/// The files that make up one kind of model. Their names start at the repository's root.
pub trait ModelFiles {
    /// Why such a model cannot be fetched.
    type Error: From<FileError> + Display;

    /// A file that every such model has.
    fn first(&self) -> String;

    /// Whether the folder of a commit has enough to run it. Another client may have fetched less.
    fn is_complete(&self, root: &Path) -> bool;

    /// Brings all of its files into the cache.
    fn fetch(&self, snapshot: &Snapshot<'_>) -> Result<(), Self::Error>;
}

/// A repository at one revision, with its part of the cache.
pub struct Repository {
    name: Name,
    cache: Cache,
}

/// One commit of a repository.
pub struct Snapshot<'a> {
    repository: &'a Repository,
    commit: String,
    /// Whether the cache has the commit, and Hugging Face may not be reachable at all.
    is_pinned: bool,
    find: Find<'a>,
}

/// Gives the local path of a file, if the commit has it.
type Find<'a> = Box<dyn Fn(&str) -> Result<Option<PathBuf>> + 'a>;

impl Repository {
    /// It asks nothing of Hugging Face yet.
    pub fn new(name: Name) -> io::Result<Self> {
        Ok(Self { cache: Cache::of(&name.repository)?, name })
    }

    /// The commit of the revision at which the cache has the model.
    fn cached(&self, model: &impl ModelFiles) -> Option<String> {
        self.cache
            .commit(&self.name)
            .filter(|commit| model.is_complete(&self.cache.snapshot(commit)))
    }

    /// Brings the model up to date, and returns the folder of its commit. What the cache has will do
    /// when Hugging Face cannot be asked.
    pub fn fetch<M: ModelFiles>(&self, model: &M) -> Result<PathBuf, M::Error> {
        let snapshot = at(&self.label(&model.first()), |_| self.resolve(model))?;
        self.fill(snapshot, model)
    }

    /// The commit to fetch, or none if the cached one must do.
    fn resolve(&self, model: &impl ModelFiles) -> io::Result<Option<Snapshot<'_>>> {
        let is_cached = self.cached(model).is_some();
        let why = match environment::offline() {
            Some(variable) => format!("{variable} is set"),
            #[cfg(feature = "hub")]
            None => return self.ask(&model.first(), is_cached),
            #[cfg(not(feature = "hub"))]
            None => "this hetr was built without the cargo feature `hub`".into(),
        };
        if is_cached {
            Ok(None)
        } else {
            refuse(format!("the model is not in the cache, and {why}"))
        }
    }

    fn fill<M: ModelFiles>(
        &self,
        snapshot: Option<Snapshot<'_>>,
        model: &M,
    ) -> Result<PathBuf, M::Error> {
        let Some(snapshot) = snapshot else {
            return Ok(self.cache.snapshot(&self.cache.commit(&self.name).unwrap_or_default()));
        };
        match model.fetch(&snapshot) {
            Err(error) if !snapshot.is_pinned => return Err(error),
            Err(error) => tracing::info!("{error}; using the cached {}", self.name.repository),
            Ok(()) => {}
        }
        // This comes last, so that an update that fails leaves the older commit in use. A cache that
        // has all the files may be read-only.
        if self.cache.commit(&self.name).as_ref() != Some(&snapshot.commit)
            && let Err(error) = self.cache.set_commit(&self.name.revision, &snapshot.commit)
        {
            tracing::info!("cannot note the commit of {}: {error}", self.name.repository);
        }
        Ok(self.cache.snapshot(&snapshot.commit))
    }

    fn error(&self, file: &str, problem: impl ToString) -> FileError {
        FileError { path: self.label(file), problem: problem.to_string() }
    }

    /// What errors call a file.
    fn label(&self, file: &str) -> PathBuf {
        match &self.name {
            Name { repository, revision, .. } if revision == "main" => {
                format!("hf:{repository}/{file}")
            }
            Name { repository, revision, .. } => format!("hf:{repository}@{revision}/{file}"),
        }
        .into()
    }
}

impl Snapshot<'_> {
    /// The local path of a file, which is downloaded unless the cache has it.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        self.look_for(file)?.ok_or_else(|| self.error(file, "the repository has no such file"))
    }

    /// The same for a file that need not be there.
    pub fn look_for(&self, file: &str) -> Result<Option<PathBuf>> {
        if !name::descends(file) {
            return Err(self.error(file, "it is outside the repository"));
        }
        (self.find)(file)
    }

    /// An error about one of its files.
    pub fn error(&self, file: &str, problem: impl ToString) -> FileError {
        self.repository.error(file, problem)
    }
}
