//! Children on machines that run `hetr node`.
//!
//! A node has one port, and runs each of a job's children on a thread. The client is the driver. It
//! calls the nodes, and they call each other by the addresses that it gives them, but never it.

mod address;
mod cache;
mod client;
mod node;
mod orders;
mod protocol;
mod rank;
mod roster;

pub use address::{LOCAL, parse_list};
pub use hetr_system::trim_memory;
pub use node::{Node, Settings};
pub use protocol::Survey;
pub use roster::Nodes;

/// The variable that holds the key which nodes and their clients share.
pub const KEY: &str = "HETR_CLUSTER_KEY";

/// Keeps the CPU devices of this process within so many `bytes` together.
pub fn limit_memory(bytes: u64) {
    hetr_backends::quota::set_limit(bytes as usize);
    hetr_system::return_freed_memory();
}
