//! The collectives, key-value store and federation of hetr. Internal: depend on `hetr` instead.

pub mod collective;
pub mod federated;
pub mod kvstore;

use hetr_comm::channel::Secret;
use hetr_runtime::{Error, Result};

fn setting(problem: impl ToString) -> Error {
    Error::Setting(problem.to_string())
}

/// The secret that a builder was given, or else that of the environment.
fn secret(given: Option<Result<Secret>>) -> Result<Secret> {
    given.unwrap_or_else(|| Secret::from_environment().map_err(setting))
}

/// What the `hetr` command and the Python package need, and users must not see.
#[doc(hidden)]
pub mod internal {
    pub use hetr_comm::engine::Kind;

    pub use crate::collective::untyped as group;
    pub use crate::kvstore::server::owning_process;
    pub use crate::kvstore::untyped as store;
}
