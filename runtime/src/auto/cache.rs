//! Calibrations on disk. One that cannot be read or written is simply measured again.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use hetr_comm::group::RankInfo;
use hetr_io::AtomicFile;
use hetr_passes::auto::Machine;

const FRESH_FOR: Duration = Duration::from_secs(24 * 3600);
const MAX_BYTES: u64 = 1 << 20;

fn path(key: &str) -> Option<PathBuf> {
    let (mut hasher, RankInfo { host, cores, affinity, .. }) =
        (DefaultHasher::new(), RankInfo::here());
    (env!("CARGO_PKG_VERSION"), key, host, cores, affinity).hash(&mut hasher);
    Some(hetr_backends::cache_folder()?.join(format!("calibration/{:016x}.json", hasher.finish())))
}

pub fn read(key: &str) -> Option<Machine> {
    let path = path(key)?;
    let metadata = path.metadata().ok()?;
    let is_usable =
        metadata.len() <= MAX_BYTES && metadata.modified().ok()?.elapsed().ok()? < FRESH_FOR;
    let (stored, machine): (String, Machine) =
        serde_json::from_slice(&is_usable.then(|| fs::read(path).ok())??).ok()?;
    let ways = machine.caller.iter().flat_map(|caller| [caller.feeds.len(), caller.fetches.len()]);
    let hosts = ways.fold(machine.hosts.len(), usize::min);
    (stored == key && machine.speeds.values().all(|speed| speed.host < hosts)).then_some(machine)
}

pub fn write(key: &str, machine: &Machine) {
    let write = |path: PathBuf| -> io::Result<()> {
        path.parent().into_iter().try_for_each(fs::create_dir_all)?;
        AtomicFile::replace(&path, |mut file| file.write_all(&serde_json::to_vec(&(key, machine))?))
    };
    let _ = path(key).filter(|_| crate::rank() == 0).map(write);
}
