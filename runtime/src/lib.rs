//! The runtime of hetr: transformers, computations, plans, traces, calibration, checkpoints and the
//! error type. Internal: depend on `hetr` instead.

mod auto;
mod builder;
mod check;
#[allow(missing_docs)]
mod checkpoint;
mod cluster;
mod compile;
mod computation;
mod config;
mod error;
#[doc(hidden)]
pub mod internal;
#[allow(missing_docs)]
mod key;
mod memory;
mod number;
pub mod passes;
mod plan;
mod profile;
#[allow(missing_docs)]
mod progress;
mod reference;
mod results;
#[allow(missing_docs)]
mod session;
mod trace;
mod transformer;

pub use auto::report::{DeviceTime, Prediction};
pub use builder::Builder;
pub use check::Difference;
pub use checkpoint::{Checkpoints, Mismatch};
pub use cluster::{Launcher, rank, ranks};
pub use computation::Computation;
pub use error::{Error, FederationError, Result, StoreError};
pub use half::{bf16, f16};
pub use hetr_comm::codec::{Codec, CodecError};
pub use hetr_graph::{
    Axes, Axis, DType, Device, DeviceError, DeviceKind, Devices, Element, Feed, Graph, GraphError,
    Init, InputError, Mode, Operand, Precision, Shard, Tensor, UnknownPrecision, Window,
};
pub use hetr_launcher::LaunchError;
pub use hetr_passes::{DeviceCost, PlacementError, Split, StrategyError, TransferCost};
pub use key::{Key, Keys};
pub use number::Number;
pub use plan::{Assignment, Plan};
pub use profile::{KernelTime, Profile};
pub use reference::Reference;
pub use results::Results;
pub use transformer::Transformer;
