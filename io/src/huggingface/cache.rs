//! A repository's part of the cache, in the layout that all of Hugging Face's clients share.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::environment;
use super::name::{Name, descends};
use crate::AtomicFile;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(repository: &str) -> io::Result<Self> {
        let (root, name) =
            (environment::cache()?, format!("models--{}", repository.replace('/', "--")));
        Ok(Self { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    /// The commit that a revision was when it was last fetched.
    pub fn commit(&self, name: &Name) -> Option<String> {
        if name.is_commit() {
            return Some(name.revision.clone());
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(&name.revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| descends(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        let path = self.folder.join("refs").join(revision);
        AtomicFile::replace(with_folder(&path)?, |mut file| file.write_all(commit.as_bytes()))
    }

    /// The folder with those files of a commit that have been fetched.
    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The empty file that says that a commit lacks `file`.
    pub fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Waits until no other process writes this blob. Some file systems have no locks to give.
    pub fn lock(&self, etag: &str, file: &str) -> io::Result<Option<File>> {
        let path = self.locks.join(format!("{etag}.lock"));
        let opened = File::options().append(true).create(true).open(with_folder(&path)?);
        // In a shared cache, the file may be another user's.
        let lock = opened.or_else(|error| File::open(&path).or(Err(error)))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another process that downloads {file}");
                lock.lock()?;
            }
            Err(TryLockError::Error(_)) => return Ok(None),
        }
        Ok(Some(lock))
    }

    /// Makes a blob a file of a commit: by a relative link, or else by giving it that name.
    pub fn link(&self, etag: &str, commit: &str, file: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(file);
        if with_folder(&path)?.is_file() {
            return Ok(());
        }
        // It may be a link whose blob was deleted.
        _ = fs::remove_file(&path);
        #[cfg(unix)]
        if !environment::is_set("HF_HUB_DISABLE_SYMLINKS") {
            let up = "../".repeat(1 + file.split('/').count());
            if std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), &path).is_ok() {
                return Ok(());
            }
        }
        let blob = self.blob(etag).canonicalize()?;
        fs::hard_link(&blob, &path).or_else(|_| {
            AtomicFile::replace(&path, |mut copy| {
                io::copy(&mut File::open(&blob)?, &mut copy).map(drop)
            })
        })
    }
}

/// `path`, whose folder now exists.
pub fn with_folder(path: &Path) -> io::Result<&Path> {
    path.parent().into_iter().try_for_each(fs::create_dir_all).map(|()| path)
}
