//! Memory that processes of one host share. It has no name in any file system, so nothing is left
//! of it however they end, and the size of `/dev/shm` sets no limit.

use std::fs::{self, File};
use std::io;

use memmap2::MmapRaw;
use serde::{Deserialize, Serialize};

use crate::channel::Secret;

/// Where other processes of the same user find a segment, while its file is open.
#[derive(Clone, Serialize, Deserialize)]
pub struct Address {
    path: String,
    /// Random, because in another container the path leads to something else. A peer that names
    /// any file but such a segment is refused.
    name: String,
}

impl Address {
    pub fn map(&self, len: usize) -> io::Result<MmapRaw> {
        if fs::read_link(&self.path)?.as_os_str()
            != &*format!("/memfd:hetr-{} (deleted)", self.name)
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(&self.path)?)?;
        if map.len() == len { Ok(map) } else { Err(io::ErrorKind::InvalidData.into()) }
    }
}

/// A new segment of zeros.
pub fn create(len: usize) -> io::Result<(File, Address)> {
    let name = Secret::random().expose().to_owned();
    let (file, path) = hetr_system::memory_file(&format!("hetr-{name}"), len)?;
    Ok((file, Address { path, name }))
}
