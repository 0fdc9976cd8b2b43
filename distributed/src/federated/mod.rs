//! Federated learning: clients train on their own data, and a server merges their models.
//!
//! ```
//! use hetr::data::Arrays;
//! use hetr::federated::{Clients, Server, Trainer};
//! use hetr::ndarray::array;
//!
//! // Client 0 has one sample, and client 1 has three.
//! let trainer = Trainer::new(|client, _round, _model| {
//!     let (w, samples) = [(array![1f32, 2.], 1), (array![3., 6.], 3)][client].clone();
//!     Ok((Arrays::new().with("w", &w), samples))
//! });
//! let first = Arrays::new().with("w", &array![0f32, 0.]);
//! let model = Server::new(first, 2).simulate(Clients::new(0..2, [trainer]))?;
//! assert_eq!(model, Arrays::new().with("w", &array![2.5f32, 5.]));
//! # Ok::<(), hetr::Error>(())
//! ```
//!
//! - A [`Server`] runs rounds over [`Clients`], in one process or across a [`Network`], perhaps
//!   through a [`relay`] for each group.
//! - [`Training`] makes a [`Trainer`] of a loss and an optimizer.
//! - An [`Aggregator`], such as [`FedAvg`] or [`Mixing`], merges the updates.
//! - A [`Partition`] divides a data set among simulated clients.

mod aggregate;
mod checkpoint;
mod clients;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod network;
mod partition;
mod protocol;
mod random;
mod relay;
mod remote;
mod round_tracker;
mod server;
mod training;

pub use aggregate::{Aggregator, FedAvg, Mixing, Staleness, Update};
pub use clients::{Clients, Trainer};

pub use hetr_runtime::FederationError;
pub use network::{Network, NetworkBuilder, Package, Volume};
pub use partition::Partition;
pub use relay::relay;
pub use round_tracker::Round;
pub use server::Server;
pub use training::Training;

/// The target of this module's log events, which is its public path.
const LOG: &str = "hetr::federated";
