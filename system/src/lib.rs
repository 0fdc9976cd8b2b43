//! The calls that only Linux has. Elsewhere each does nothing, or says that it is not supported, and
//! hetr takes a plainer way. No other crate asks which system it is built for.
//!
//! This crate is internal to `hetr` and has no stable API.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod calls;
pub mod memory;

pub use calls::*;
