//! The weights that a node has been sent, as files that are named by their SHA-256.
//!
//! A file is checked whenever it is read, so a damaged or a false one is only a miss. So is any
//! failure of the disk.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::SystemTime;

use hetr_comm::lock;
use ring::digest::{SHA256, digest};

pub type Hash = [u8; 32];

pub fn hash(bytes: &[u8]) -> Hash {
    digest(&SHA256, bytes).as_ref().try_into().expect("that is the size of SHA-256")
}

pub struct Cache {
    folder: PathBuf,
    limit: u64,
    /// The bytes in the folder.
    used: Mutex<u64>,
}

impl Cache {
    /// It removes what is over the `limit`.
    pub fn open(folder: PathBuf, limit: u64) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let cache = Self { folder, limit, used: Mutex::new(0) };
        *lock(&cache.used) = cache.evict(limit, SystemTime::now())?;
        Ok(cache)
    }

    /// Fills `room` with the bytes that have this hash, and returns whether it has them.
    pub fn read(&self, wanted: &Hash, room: &mut [u8]) -> bool {
        let Ok(mut file) = File::open(self.path(wanted)) else { return false };
        _ = file.set_modified(SystemTime::now());
        file.read_exact(room).is_ok() && hash(room) == *wanted
    }

    /// Keeps `bytes`, if it can without removing what has been used `since`. So a model that is too
    /// large for the cache keeps a part there, where otherwise each tensor would push out the next.
    pub fn write(&self, hash: &Hash, bytes: &[u8], since: SystemTime) {
        let (mut used, len) = (lock(&self.used), bytes.len() as u64);
        let Some(room) = self.limit.checked_sub(len) else { return };
        let mut write = || {
            if *used > room {
                *used = self.evict(room, since)?;
            }
            if *used <= room {
                let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
                file.write_all(bytes)?;
                file.persist(self.path(hash))?.set_modified(SystemTime::now())?;
                *used += len;
            }
            io::Result::Ok(())
        };
        _ = write().inspect_err(|error| tracing::info!(%error, "cannot cache a tensor"));
    }

    /// Removes the files that were used longest ago, and `before` then, until at most `bytes` are
    /// left. Returns how many are.
    fn evict(&self, bytes: u64, before: SystemTime) -> io::Result<u64> {
        let describe = |entry: fs::DirEntry| {
            let metadata = entry.metadata().ok()?;
            Some((metadata.modified().ok()?, metadata.len(), entry.path()))
        };
        let mut files = Vec::from_iter(fs::read_dir(&self.folder)?.flatten().filter_map(describe));
        files.sort();
        let mut used = files.iter().map(|(_, len, _)| len).sum();
        for (last_use, len, path) in files {
            if used > bytes && last_use < before && fs::remove_file(path).is_ok() {
                used -= len;
            }
        }
        Ok(used)
    }

    fn path(&self, hash: &Hash) -> PathBuf {
        self.folder.join(hex::encode(hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_what_was_used_last_within_its_limit_and_takes_no_damaged_file() {
        let folder = tempfile::tempdir().unwrap();
        let cache = Cache::open(folder.path().into(), 250).unwrap();
        let write = |byte, since| cache.write(&hash(&[byte; 100]), &[byte; 100], since);
        let holds = |byte| {
            let mut room = [0; 100];
            cache.read(&hash(&[byte; 100]), &mut room) && room == [byte; 100]
        };
        let first_job = SystemTime::now();
        [1, 2, 3].into_iter().for_each(|byte| write(byte, first_job));
        assert_eq!([2, 3, 1].map(holds), [true, false, true]);
        write(4, SystemTime::now());
        assert_eq!([1, 2, 4].map(holds), [true, false, true]);

        fs::write(cache.path(&hash(&[1; 100])), [9; 100]).unwrap();
        assert!(!cache.read(&hash(&[1; 100]), &mut [0; 100]));
        Cache::open(folder.path().into(), 99).unwrap();
        assert!(!holds(4));
    }
}
