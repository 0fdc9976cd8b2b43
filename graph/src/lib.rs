//! The tensor graph of hetr: how it is built, what its ops mean, and the vocabulary in which it is
//! placed and run. No I/O happens here.
//!
//! A graph exists in two forms. A *model* is what the user's [`Graph`] records: its axes may be
//! open and its gradients are only asked for. Binding it to lengths gives a [`Module`], which has
//! integer shapes and is differentiated, and which the passes and the reference interpreter read.
//!
//! This crate is internal to `hetr` and has no stable API.

mod array;
mod autocast;
mod autodiff;
mod bind;
pub mod blocks;
mod builder;
pub mod codec;
mod device;
mod dtype;
mod emit;
mod error;
mod feed;
mod fold;
mod follow;
mod hint;
mod imported;
mod json;
mod length;
mod listing;
mod location;
mod mesh;
mod model;
mod module;
pub mod op;
mod pattern;
mod placement;
mod precision;
pub mod program;
pub mod random;
pub mod reference;
mod simplify;
mod stored;
mod types;

pub use array::{Array, Region, for_each_index, runs};
pub use autocast::{Precision, UnknownPrecision};
pub use bind::{Function, Prefix};
pub use blocks::BlockFormat;
pub use builder::{Axes, Axis, Graph, Init, Operand, RANDOM_STATE, Tensor, Window};
pub use device::{DEVICE_KINDS, Device, DeviceError, DeviceKind, check_host};
pub use dtype::{DType, Element, Kind, Scalar};
pub use emit::{Combine, Emitter, MAX_NODES, Round, Trace, Val, Windows, contract};
pub use error::{GraphError, InputError};
pub use feed::{Binding, Feed};
pub use fold::Folder;
pub use half;
pub use hint::{Devices, Hint, MicroBatches, Shard};
pub use imported::{Head, ImportedOp};
pub use listing::{Line, Listing};
pub use mesh::{Mesh, MeshAxes, MeshAxis};
pub use model::Mode;
use model::Model;
pub use module::{Module, Node, NodeId, Origin, Phase, SourceOp, SourceOpId};
pub use op::Op;
pub use op::{Binary, Compare, Elementwise, GELU_CUBIC, GELU_LINEAR, Reduction, Unary};
pub use pattern::{Match, Matchable, Pattern};
pub use placement::{Cut, Placement, apportion};
pub use stored::{Contents, InFile, Stored};
pub use types::{AxisId, Dim, MAX_ELEMENTS, MAX_RANK, Type, UNNAMED};
