//! The layers, optimizers, data sets and training loop of hetr. Internal: depend on `hetr` instead.

pub mod data;
#[doc(hidden)]
pub mod internal;
pub mod nn;
pub mod optim;
pub mod train;
