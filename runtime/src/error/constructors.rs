//! Constructors for other crates, which cannot write out a `#[non_exhaustive]` variant.

use std::path::PathBuf;

use crate::{Device, Error, FederationError, InputError, Key, StoreError};

macro_rules! constructors {
    ($($name:ident => $error:ident::$variant:ident { $($field:ident: $ty:ty),* })*) => {$(
        #[doc = concat!("[`", stringify!($error), "::", stringify!($variant), "`].")]
        pub fn $name($($field: $ty),*) -> $error {
            $error::$variant { $($field),* }
        }
    )*};
}

constructors! {
    file => Error::File { path: PathBuf, problem: String }
    tensor => Error::Tensor { name: String, problem: String }
    rank => Error::Rank { rank: usize, host: String, cause: String }
    collective => Error::Collective { name: String, problem: String }
    diverged => Error::Diverged { step: u64, loss: f64 }
    batch => Error::Batch { step: u64, cause: InputError }
    other_run => Error::OtherRun { path: PathBuf, differences: Vec<String> }
    interrupted => Error::Interrupted { signal: i32, step: u64, checkpoint: Option<PathBuf> }
    backend => Error::Backend { device: Device, problem: String }
    request => Error::Request { field: String, problem: String }
    prompt_too_long => Error::PromptTooLong { context: usize }
    queue_full => Error::QueueFull { queue: usize }
    store_key => StoreError::Key { key: Key, problem: String }
    store_worker => StoreError::Worker { rank: usize, problem: String }
    store_server => StoreError::Server { rank: usize, server: usize, address: String, problem: String }
    federation_connect => FederationError::Connect { address: String, problem: String }
    federation_gone => FederationError::Gone { rank: usize, cause: String }
    federation_timeout => FederationError::Timeout { rank: usize }
    federation_malformed => FederationError::Malformed { rank: usize, problem: String }
    federation_too_few => FederationError::TooFew { present: usize, quorum: usize }
}
