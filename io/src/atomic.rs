//! Replacing a file in one step.

use std::fs::{self, File};
use std::io;
use std::path::{self, Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use hetr_comm::lock;
use rustix::fs::{AtFlags, CWD, linkat};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use tempfile::NamedTempFile;

use super::refuse;

const SUFFIX: &str = ".partial";
/// After this long without a write, a partial file from another host counts as left behind.
const STALE: Duration = Duration::from_secs(3600);

/// The partial files of this process that have names.
static NAMED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// A file that replaces its destination when it is published, and is gone otherwise.
///
/// Where it can, it has no name until then, so that not even a crash leaves it behind. Otherwise it
/// is a hidden file beside the destination, which after a crash the next writer removes.
pub struct AtomicFile {
    file: File,
    path: PathBuf,
    is_named: bool,
    destination: PathBuf,
}

impl AtomicFile {
    /// Replaces `destination` by what `write` writes, unless that fails.
    pub fn replace(
        destination: &Path,
        write: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<()> {
        let new = Self::of(destination)?;
        write(new.file())?;
        new.publish()
    }

    /// Makes sure that `destination` can be replaced, for a caller that is its only writer.
    pub fn prepare(destination: &Path) -> io::Result<()> {
        destination.parent().map(fs::create_dir_all).transpose()?;
        Self::of(destination)?;
        Self::sweep(destination)
    }

    pub(crate) fn of(destination: &Path) -> io::Result<Self> {
        Self::new(destination, false)
    }

    /// One whose [`path`](Self::path) other processes can open too, if it `is_shared`.
    pub fn new(destination: &Path, is_shared: bool) -> io::Result<Self> {
        let destination = resolved(destination)?;
        let existing = fs::metadata(&destination).ok();
        let (Some(folder), Some(_), true) = (
            destination.parent(),
            destination.file_name(),
            existing.as_ref().is_none_or(fs::Metadata::is_file),
        ) else {
            return refuse("it is not a regular file");
        };
        if existing.as_ref().is_some_and(|file| file.permissions().readonly()) {
            return refuse("it is read-only");
        }
        for partial in partials_of(&destination).into_iter().filter(|partial| is_abandoned(partial))
        {
            _ = fs::remove_file(partial);
        }
        let partial = match (!is_shared).then(|| hetr_system::unnamed_file(folder)).flatten() {
            Some((file, path)) => Self { file, path, is_named: false, destination },
            None => {
                let mut named = lock(&NAMED);
                let (file, path) = beside(&destination, |path| File::create_new(path))?.keep()?;
                named.push(path.clone());
                Self { file, path, is_named: true, destination }
            }
        };
        if let Some(existing) = existing {
            // Not every file system has permissions.
            _ = partial.file.set_permissions(existing.permissions());
        }
        Ok(partial)
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Where it can be opened until it is published. It is absolute.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// If `name` is that of a partial file, the start of the name of its destination.
    pub fn destination_of(name: &str) -> Option<&str> {
        Some(parts(name)?.0)
    }

    /// After a crash at any moment, the destination is either what it was or all of this file.
    pub fn publish(self) -> io::Result<()> {
        self.file.sync_all()?;
        let link = |to: &Path| Ok(linkat(CWD, &self.path, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
        if self.is_named {
            fs::rename(&self.path, &self.destination)?;
        } else if link(&self.destination).is_err() {
            // A link cannot replace a file.
            let _no_exit_meanwhile = lock(&NAMED);
            beside(&self.destination, link)?
                .persist(&self.destination)
                .map_err(|failed| failed.error)?;
        }
        // Some file systems cannot sync a folder, and the file is in place by now.
        _ = self.destination.parent().map(|folder| File::open(folder)?.sync_all());
        Ok(())
    }

    /// Removes every partial file of `destination`, for a caller that knows that no one is writing it.
    pub fn sweep(destination: &Path) -> io::Result<()> {
        partials_of(&resolved(destination)?).iter().try_for_each(fs::remove_file)
    }

    /// Removes all partial files of this process, and lets none be made while `exit` ends it.
    pub fn abandon_all(exit: impl FnOnce()) {
        let named = lock(&NAMED);
        named.iter().for_each(|path| _ = fs::remove_file(path));
        exit();
    }
}

impl Drop for AtomicFile {
    fn drop(&mut self) {
        if self.is_named {
            _ = fs::remove_file(&self.path);
            lock(&NAMED).retain(|path| *path != self.path);
        }
    }
}

/// The file that a link leads to, so that the link keeps pointing at it.
fn resolved(destination: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(destination).or_else(|_| path::absolute(destination))
}

/// Cut, so that a name of the greatest length still leaves room.
fn stem(destination: &Path) -> String {
    format!("{:.48}", destination.file_name().unwrap_or_default().to_string_lossy())
}

/// Has `make` make `.STEM.HOST-PID-RANDOM.partial`.
fn beside<F>(
    destination: &Path,
    make: impl FnMut(&Path) -> io::Result<F>,
) -> io::Result<NamedTempFile<F>> {
    let prefix = format!(".{}.{}-{}-", stem(destination), host_tag(), std::process::id());
    let folder = destination.parent().unwrap_or(destination);
    tempfile::Builder::new().prefix(&prefix).suffix(SUFFIX).make_in(folder, make)
}

/// The stem of a partial file's name, and what follows it.
fn parts(name: &str) -> Option<(&str, &str)> {
    name.strip_prefix('.')?.strip_suffix(SUFFIX)?.rsplit_once('.')
}

/// Stands for the processes that share their ids with this one.
fn host_tag() -> String {
    let place =
        format!("{} {:?}", hetr_comm::net::host_name(), fs::read_link("/proc/self/ns/pid").ok());
    format!("{:08x}", crc32fast::hash(place.as_bytes()))
}

fn partials_of(destination: &Path) -> Vec<PathBuf> {
    let (folder, stem) = (destination.parent().unwrap_or(destination), stem(destination));
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let is_own = |name: &str| AtomicFile::destination_of(name) == Some(&stem);
    entries
        .filter(|entry| entry.file_name().to_str().is_some_and(is_own))
        .map(|entry| entry.path())
        .collect()
}

/// Whether the writer of a partial file was killed.
fn is_abandoned(partial: &Path) -> bool {
    let name = partial.file_name().and_then(|name| name.to_str());
    let writer = name.and_then(parts).map_or("", |(_, writer)| writer);
    match writer.split('-').collect::<Vec<_>>()[..] {
        [host, id, _] if host == host_tag() => (id.parse().ok().and_then(Pid::from_raw))
            .is_some_and(|id| test_kill_process(id) == Err(Errno::SRCH)),
        _ => (partial.metadata().and_then(|metadata| metadata.modified()))
            .is_ok_and(|written| written.elapsed().is_ok_and(|age| age > STALE)),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn the_next_writer_removes_those_of_dead_writers_and_no_others() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let dead = format!("{}-{}-abc123", host_tag(), child.id());
        let gone = [format!(".w.npz.{dead}.partial"), ".w.npz.old123.partial".into()];
        let kept = [format!(".v.npz.{dead}.partial"), ".w.npz.elsewhere-1-abc123.partial".into()];
        gone.iter().chain(&kept).for_each(|name| fs::write(path(name), "").unwrap());
        File::open(path(&gone[1])).unwrap().set_modified(SystemTime::now() - 2 * STALE).unwrap();

        let live = AtomicFile::new(&path("w.npz"), true).unwrap();
        for (is_shared, text) in [(false, "first"), (false, "second"), (true, "third")] {
            let partial = AtomicFile::new(&path("w.npz"), is_shared).unwrap();
            partial.file().write_all(text.as_bytes()).unwrap();
            partial.publish().unwrap();
            assert_eq!(fs::read_to_string(path("w.npz")).unwrap(), text);
        }
        assert!(live.path().exists() && kept.iter().all(|name| path(name).exists()));
        drop(live);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 1 + kept.len());
    }
}
