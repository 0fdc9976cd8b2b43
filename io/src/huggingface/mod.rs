//! Models on Hugging Face, fetched as its Python client fetches them and into the same cache.
//!
//! The `hf-hub` crate cannot do this: its version 1.0 has no offline mode, does not check sizes or
//! resume downloads, and needs an async runtime.

mod cache;
mod client;
mod download;
mod environment;
mod name;
mod onnx;

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use self::cache::{Cache, with_folder};
use self::client::{Client, Failure};
use self::download::Download;
pub use self::name::Name;
pub use self::onnx::find_onnx;
use crate::{FileError, Result, at, refuse};

/// The files that make up one kind of model. Their names start at the repository's root.
pub trait ModelFiles {
    type Error: From<FileError> + Display;

    /// A file that every such model has.
    fn first(&self) -> String;

    /// Whether the folder of a commit has enough to run it. Another client may have fetched less.
    fn is_complete(&self, root: &Path) -> bool;

    fn fetch(&self, snapshot: &Snapshot<'_>) -> Result<(), Self::Error>;
}

pub struct Repository {
    name: Name,
    cache: Cache,
}

/// One commit of a repository.
pub struct Snapshot<'a> {
    repository: &'a Repository,
    client: Client,
    commit: String,
    /// False if the cache has the commit, and Hugging Face may not be reachable at all.
    should_retry: bool,
}

impl Repository {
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
        let (Name { repository, revision, .. }, cached) = (&self.name, self.cached(model));
        match (environment::offline(), &cached) {
            (Some(_), Some(_)) => return Ok(None),
            (Some(variable), None) => {
                return refuse(format!("the model is not in the cache, and {variable} is set"));
            }
            (None, _) => {}
        }
        let client = Client::new()?;
        let url = client.url(repository, revision, &model.first());
        let is_pinned = self.name.is_commit() && cached.is_some();
        let commit = match is_pinned {
            true => revision.clone(),
            false => match client.metadata(&url, cached.is_none()) {
                Ok(metadata) => metadata.commit,
                Err(failure @ (Failure::NoRevision | Failure::NoFile { commit: Some(_) })) => {
                    return Err(failure.into());
                }
                Err(failure) if cached.is_some() => {
                    tracing::info!("{failure}; using the cached {repository}");
                    return Ok(None);
                }
                Err(failure) if self.name.may_be_path => {
                    let error = io::Error::from(failure);
                    let problem = format!("no file or folder here has that name, and {error}");
                    return Err(io::Error::new(error.kind(), problem));
                }
                Err(failure) => return Err(failure.into()),
            },
        };
        Ok(Some(Snapshot { repository: self, client, commit, should_retry: !is_pinned }))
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
            Err(error) if snapshot.should_retry => return Err(error),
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
        let cache = &self.repository.cache;
        let (path, absence) =
            (cache.snapshot(&self.commit).join(file), cache.absence(&self.commit, file));
        if path.is_file() || absence.exists() {
            return Ok(path.is_file().then_some(path));
        }
        match self.download(file) {
            Ok(()) => Ok(Some(path)),
            Err(Failure::NoFile { commit }) => {
                // Only Hugging Face's own word holds for ever. The note merely saves a request.
                if commit.is_some() {
                    _ = with_folder(&absence).and_then(File::create);
                }
                Ok(None)
            }
            Err(Failure::Local(error)) => {
                Err(self.error(file, format!("cannot keep it as {}: {error}", path.display())))
            }
            Err(failure) => Err(self.error(file, failure)),
        }
    }

    fn download(&self, file: &str) -> Result<(), Failure> {
        let Self { repository: Repository { name, cache }, client, commit, .. } = self;
        let url = &client.url(&name.repository, commit, file);
        let metadata = &client.metadata(url, self.should_retry)?;
        let lock = cache.lock(&metadata.etag, file)?;
        let saved = Download { client, url, file, metadata }
            .save(&cache.blob(&metadata.etag), lock.is_some());
        saved.map_err(|failure| match failure {
            // It has just been described, so it must not pass for one that the model can do without.
            Failure::NoFile { .. } => Failure::Refused(failure.to_string()),
            other => other,
        })?;
        Ok(cache.link(&metadata.etag, commit, file)?)
    }

    pub fn error(&self, file: &str, problem: impl ToString) -> FileError {
        FileError { path: self.repository.label(file), problem: problem.to_string() }
    }
}
