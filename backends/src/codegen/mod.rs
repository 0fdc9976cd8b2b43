//! What the back ends that generate source for GPUs share. Nothing here knows a language, but for
//! arithmetic on integers that reads the same in C++ and in WGSL.

pub mod blocks;
pub mod footprint;
pub mod index;
pub mod nest;
pub mod rewrite;
pub mod scratch;
pub mod windows;
