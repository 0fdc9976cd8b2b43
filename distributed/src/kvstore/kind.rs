//! The types of store, by their names.

use hetr_runtime::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Local,
    /// Local, but each device's value may be compressed.
    Device,
    Synchronous,
    Asynchronous,
}

const NAMES: [(&str, Kind); 13] = [
    ("local", Kind::Local),
    ("local_update_cpu", Kind::Local),
    ("local_allreduce_cpu", Kind::Local),
    ("device", Kind::Device),
    ("local_allreduce_device", Kind::Device),
    ("nccl", Kind::Device),
    ("dist", Kind::Synchronous),
    ("dist_sync", Kind::Synchronous),
    ("dist_sync_device", Kind::Synchronous),
    ("dist_device_sync", Kind::Synchronous),
    ("dist_async", Kind::Asynchronous),
    ("dist_async_device", Kind::Asynchronous),
    ("dist_device_async", Kind::Asynchronous),
];

impl Kind {
    /// With the name as it is listed.
    pub fn named(name: &str) -> Result<(&'static str, Self)> {
        let found = NAMES.into_iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| {
            let known = NAMES.map(|(name, _)| name).join(", ");
            Error::Setting(format!("{name:?} is no type of store; there are {known}"))
        })
    }

    pub fn is_distributed(self) -> bool {
        matches!(self, Self::Synchronous | Self::Asynchronous)
    }
}
