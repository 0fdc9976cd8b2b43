//! A heterogeneous tensor graph compiler and runtime. Write one graph, place it on any devices, and
//! get the answer that one device would give.
//!
//! ```
//! use hetr::ndarray::array;
//! use hetr::optim::{Optimizer, Sgd};
//! use hetr::{Devices, Graph, Init, Transformer};
//!
//! let g = Graph::new();
//! let (batch, feature) = (g.open_axis("batch"), g.axis("feature", 2));
//! let (x, y) = (g.input::<f32>("x", [batch, feature]), g.input::<f32>("y", [batch]));
//!
//! // Each of two devices takes its part of the batch.
//! let (w, loss) = g.on(Devices::cpu(0..2).parallel(batch), || {
//!     let w = g.variable::<f32>("w", [feature], Init::Zeros);
//!     let error = x.dot(w) - y;
//!     (w, (error * error).mean(batch))
//! });
//! let update = Sgd::new(0.3).minimize(loss);
//!
//! let hetr = Transformer::new();
//! let step = hetr.computation([loss, update])?;
//! let (xs, ys) = (array![[1f32, 0.], [0., 1.], [1., 1.]], array![2f32, 3., 5.]);
//! for _ in 0..100 {
//!     step.run([x.feed(&xs), y.feed(&ys)])?;
//! }
//! assert!((hetr.get::<f32>(w)?[0] - 2.0).abs() < 1e-4);
//! # Ok::<(), hetr::Error>(())
//! ```
//!
//! - [`Graph`] and [`Tensor`] build the graph, with layers from [`nn`].
//! - [`optim`] adds updates, and [`train`] runs them over a data set from [`data`].
//! - [`Graph::on`] places parts of it by hand, and a [`Builder`] all of it, by strategy or file.
//! - A [`Transformer`] compiles it into [`Computation`]s, and holds the variables that they share.
//! - A [`Plan`] says what a computation costs, and [`passes`] shows how it came about.
//! - [`onnx`] imports a model, and [`language`] generates text with a pretrained one.
//! - [`collective`], [`kvstore`] and [`federated`] are for programs that communicate by hand.
//!
//! The examples leave out some setup. `g` is a [`Graph`], `hetr` a [`Transformer`], and `folder` or
//! `path` a place for files. `values` computes a tensor, as [`Tensor`] shows. Unless an example
//! defines it, `loss` is the mean squared error of a scalar `w`, which starts at zero, against the
//! input `y`.
//!
//! The cargo features `onnx`, `language`, `serve`, `distributed`, `hub`, `cli`, `cuda` and `wgpu` are on by
//! default, and `mpi` is off.
//!
//! The manual is the repository's `docs` folder. Unoptimised kernels are very slow, so build with
//! `--release`, or set `opt-level = 3` under `[profile.dev.package."*"]` in your `Cargo.toml`.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "cli")]
mod flags;
#[cfg(feature = "language")]
pub mod language;
mod log;
#[cfg(feature = "onnx")]
pub mod onnx;

#[cfg(feature = "cli")]
pub use flags::Flags;
#[doc(no_inline)]
pub use half::{bf16, f16};
#[cfg(feature = "distributed")]
#[doc(inline)]
pub use hetr_distributed::{collective, federated, kvstore};
#[doc(inline)]
pub use hetr_runtime::{
    Assignment, Axes, Axis, Builder, Codec, CodecError, Computation, DType, Device, DeviceCost,
    DeviceError, DeviceKind, DeviceTime, Devices, Difference, Element, Error, Feed, Graph,
    GraphError, Init, InputError, KernelTime, LaunchError, Launcher, Mismatch, Mode, Number,
    Operand, PlacementError, Plan, Precision, Prediction, Profile, Reference, Result, Results,
    Shard, Split, StrategyError, Tensor, TransferCost, Transformer, UnknownPrecision, Window,
    passes, rank, ranks,
};
#[doc(inline)]
pub use hetr_train::{data, nn, optim, train};
pub use log::init_logging;
pub use ndarray;

/// The code in the manual is compiled and run with the other doc tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/rust.md")]
#[doc = include_str!("../docs/reference/checkpoints.md")]
#[doc = include_str!("../docs/reference/collectives.md")]
#[doc = include_str!("../docs/reference/data.md")]
#[doc = include_str!("../docs/reference/federated.md")]
#[doc = include_str!("../docs/reference/graphs.md")]
#[doc = include_str!("../docs/reference/kvstore.md")]
#[doc = include_str!("../docs/reference/language-models.md")]
#[doc = include_str!("../docs/reference/launchers.md")]
#[doc = include_str!("../docs/reference/long-axes.md")]
#[doc = include_str!("../docs/reference/onnx.md")]
#[doc = include_str!("../docs/reference/placement.md")]
struct Manual;
