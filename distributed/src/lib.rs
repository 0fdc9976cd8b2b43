//! The collectives, key-value store and federation of hetr. Internal: depend on `hetr` instead.

pub mod collective;
pub mod federated;
pub mod kvstore;

/// What the `hetr` command needs, and users must not see.
#[doc(hidden)]
pub mod internal {
    pub use crate::kvstore::server::owning_process;
}
