//! The part of a repository's work that takes the network.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use super::cache::with_folder;
use super::client::{Client, Failure};
use super::download::Download;
use super::{Name, Repository, Snapshot};
use crate::Result;

struct Remote {
    client: Client,
    commit: String,
    should_retry: bool,
}

impl Repository {
    /// The commit that has the file `first`, or none if the cached one must do.
    pub(super) fn ask(&self, first: &str, is_cached: bool) -> io::Result<Option<Snapshot<'_>>> {
        let Name { repository, revision, .. } = &self.name;
        let client = Client::new()?;
        let url = client.url(repository, revision, first);
        let is_pinned = self.name.is_commit() && is_cached;
        let commit = match is_pinned {
            true => revision.clone(),
            false => match client.metadata(&url, !is_cached) {
                Ok(metadata) => metadata.commit,
                Err(failure @ (Failure::NoRevision | Failure::NoFile { commit: Some(_) })) => {
                    return Err(failure.into());
                }
                Err(failure) if is_cached => {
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
        let remote = Remote { client, commit: commit.clone(), should_retry: !is_pinned };
        let find = Box::new(move |file: &str| self.find(&remote, file));
        Ok(Some(Snapshot { repository: self, commit, is_pinned, find }))
    }

    fn find(&self, remote: &Remote, file: &str) -> Result<Option<PathBuf>> {
        let (cache, commit) = (&self.cache, &remote.commit);
        let (path, absence) = (cache.snapshot(commit).join(file), cache.absence(commit, file));
        if path.is_file() || absence.exists() {
            return Ok(path.is_file().then_some(path));
        }
        match self.download(remote, file) {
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

    fn download(&self, remote: &Remote, file: &str) -> Result<(), Failure> {
        let (Self { name, cache }, Remote { client, commit, should_retry }) = (self, remote);
        let url = &client.url(&name.repository, commit, file);
        let metadata = &client.metadata(url, *should_retry)?;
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
}
