//! Compiled kernels on disk. The cache only saves time: whatever is wrong with it, the kernel is
//! compiled again.
//!
//! A file holds the source, a zero byte, the image and a checksum of the image.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fs, io};

use crate::Error;

/// Beyond this the oldest files go.
const MAX_BYTES: u64 = 256 << 20;
const EXTENSION: &str = "kernels";

pub struct Cache {
    pub folder: Option<PathBuf>,
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

impl Cache {
    /// In `HETR_CACHE`, or else in the user's cache folder.
    pub fn of_user() -> Self {
        Self { folder: crate::cache_folder().map(|root| root.join("cuda")) }
    }

    pub fn get_or_make(
        &self,
        source: &str,
        make: impl FnOnce() -> Result<Vec<u8>, Error>,
    ) -> Result<Vec<u8>, Error> {
        let Some(folder) = &self.folder else { return make() };
        let path = folder.join(format!("{:016x}.{EXTENSION}", hash(source.as_bytes())));
        if let Some((_, image)) = read(&path).filter(|(stored, _)| stored == source) {
            return Ok(image);
        }
        let image = make()?;
        let contents = [source.as_bytes(), &[0], &image, &hash(&image).to_le_bytes()].concat();
        let _ = self.store(folder, &path, &contents);
        Ok(image)
    }

    /// Under another name first, so that no reader meets half a file.
    fn store(&self, folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
        static STORED: AtomicU64 = AtomicU64::new(0);
        let count = STORED.fetch_add(1, Ordering::Relaxed);
        fs::create_dir_all(folder)?;
        if count.is_multiple_of(256) {
            self.trim(MAX_BYTES);
        }
        let temporary =
            folder.join(format!("temporary-{}-{count}.{EXTENSION}", std::process::id()));
        let stored = fs::write(&temporary, contents).and_then(|()| fs::rename(&temporary, path));
        stored.inspect_err(|_| _ = fs::remove_file(&temporary))
    }

    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let entries = self.folder.iter().flat_map(fs::read_dir).flatten().flatten();
        let paths = entries.map(|entry| entry.path());
        paths.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION))
    }

    fn trim(&self, mut room: u64) {
        let dated = |path: PathBuf| {
            let metadata = path.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let mut files: Vec<_> = self.files().filter_map(dated).collect();
        files.sort();
        for (_, bytes, path) in files.into_iter().rev() {
            if bytes > room {
                let _ = fs::remove_file(path);
            }
            room = room.saturating_sub(bytes);
        }
    }
}

/// The source and the image, if the file is whole.
pub fn read(path: &Path) -> Option<(String, Vec<u8>)> {
    path.metadata().ok().filter(|metadata| metadata.is_file() && metadata.len() <= MAX_BYTES)?;
    let contents = fs::read(path).ok()?;
    let (contents, checksum) = contents.split_last_chunk()?;
    let end = contents.iter().position(|&byte| byte == 0)?;
    let (source, image) = (str::from_utf8(&contents[..end]).ok()?, &contents[end + 1..]);
    (hash(image).to_le_bytes() == *checksum).then(|| (source.into(), image.into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_file_is_used_and_any_other_is_made_again() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache { folder: Some(folder.path().join("new")) };
        let get = |source, made: u8| cache.get_or_make(source, || Ok(vec![0, made])).unwrap()[1];
        assert_eq!([get("a", 1), get("a", 2)], [1, 1]);

        let path = cache.files().next().unwrap();
        let whole = fs::read(&path).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(&path, damaged).unwrap();
                assert_eq!([get("a", 3), get("a", 4)], [3, 3]);
            }
        }
        let unwritable = Cache { folder: Some(path.join("inside a file")) };
        assert_eq!(unwritable.get_or_make("a", || Ok(vec![5])).unwrap(), [5]);
    }

    #[test]
    fn trimming_removes_the_oldest_files_and_only_its_own() {
        let folder = tempfile::tempdir().unwrap();
        for (age, name) in (0..).zip(["new.kernels", "old.kernels", "notes.txt"]) {
            let file = fs::File::create(folder.path().join(name)).unwrap();
            file.set_len(100).unwrap();
            let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(1000 - age);
            file.set_modified(time).unwrap();
        }
        Cache { folder: Some(folder.path().into()) }.trim(150);
        let exists = |name| folder.path().join(name).exists();
        assert_eq!(["new.kernels", "old.kernels", "notes.txt"].map(exists), [true, false, true]);
    }
}
