//! A store of tensors by key, in this process or on parameter servers. Workers push gradients and
//! pull weights.
//!
//! ```
//! use hetr::kvstore::KvStore;
//! use hetr::ndarray::array;
//! use hetr::optim::Sgd;
//!
//! let mut store = KvStore::create("local")?; // or "dist_sync" under `hetr launch --servers 2`
//! let mut w = array![1f32, 2.];
//! store.init("w", &w)?;
//! store.set_optimizer(&Sgd::new(0.5))?;
//! // The gradients of two devices.
//! store.pushpull("w", [&array![1f32, 1.], &array![1f32, 3.]], &mut w)?;
//! assert_eq!(w, array![0., 0.]);
//! # Ok::<(), hetr::Error>(())
//! ```

// A `KvStore` turns each call into ops on the parts of its keys, and a `Table` carries them out:
// its own, or that of a `Server` behind a `Link`. Every op may be repeated without harm, so a call
// whose connection breaks is simply sent again.

mod builder;
mod contribution;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod journal;
mod key;
mod kind;
mod link;
mod part;
mod protocol;
mod restore;
mod saver;
pub(crate) mod server;
mod session;
mod settings;
mod snapshot;
mod stepper;
mod store;
mod table;
mod tensor_type;
mod trainer;
mod transfer;
#[doc(hidden)]
pub mod untyped;
mod values;

pub use builder::KvStoreBuilder;
pub use hetr_runtime::{Key, Keys, StoreError};
pub use server::Server;
pub use store::KvStore;
pub use trainer::{Steps, Trainer};
pub use values::{Outputs, RowSparse, Values};

type Outcome<T> = Result<T, StoreError>;
