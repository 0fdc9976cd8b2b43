//! On any other system. `linux.rs` says what each call is for.
#![allow(missing_docs)]

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

pub fn use_huge_pages(_: *const [u8]) {}

pub fn populate(_: *const [u8]) {}

pub fn return_freed_memory() {}

pub fn trim_memory() {}

pub fn permit_amx() -> bool {
    false
}

pub fn ask_for_short_slices() {}

pub fn affinities() -> [Vec<u16>; 2] {
    Default::default()
}

pub fn adopt(_: &mut Command) {}

pub fn limit_unacknowledged(_: &TcpStream, _: Duration) -> io::Result<()> {
    Ok(())
}

pub fn unnamed_file(_: &Path) -> Option<(File, PathBuf)> {
    None
}

pub fn memory_file(_: &str, _: usize) -> io::Result<(File, String)> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn sleep(_: &AtomicU32, _: Duration) {}

pub fn wake(_: &AtomicU32) {}
