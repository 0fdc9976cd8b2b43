//! The compiler of hetr: from one bound module to one program per device.
//!
//! | Pass | Does |
//! |---|---|
//! | [`prepare`] | removes duplicates and dead ops, and unrolls recomputation and micro-batches |
//! | [`device_assign`] | gives every op its devices and its split |
//! | [`communication`] | puts a transfer on each edge whose ends disagree |
//! | [`schedule`] | fixes the one global order |
//! | [`distributed`] | clones each op once per member |
//! | [`axes_update`] | gives each clone its local lengths and offsets |
//! | [`split`] | makes one module per device, with transfers as messages |
//! | [`lower`] | fuses ops into kernels and plans memory |
//!
//! Every pass takes time linear in the graph, up to sorting, and none recurses on its depth.
//!
//! This crate is internal to `hetr` and has no stable API.

pub mod auto;
mod axes_update;
mod choice;
mod communication;
mod compress;
mod device_assign;
mod distributed;
mod lower;
mod micro_batches;
mod overlap;
mod placed;
mod placement_file;
mod plan;
mod propagate;
mod recompute;
mod report;
mod resample;
mod schedule;
mod sequence;
mod simplify;
mod split;
mod strategy;
mod transfer;
pub mod verify;
mod versioned;

pub use axes_update::axes_update;
pub use communication::communication;
pub use compress::compress;
pub use device_assign::{device_assign, stand_ins};
pub use distributed::{Distributed, distributed};
pub use lower::{Part, lower};
pub use placed::{Home, Homes, Placed};
pub use placement_file::{PlacementError, PlacementFile};
pub use plan::{Plan, prepare};
pub use report::{DeviceCost, TransferCost};
pub use schedule::schedule;
pub use split::{Local, split};
pub use strategy::{Division, Split, StrategyError};
