//! The training loop, with its metrics and checkpoints.
//!
//! ```
//! use hetr::data::Arrays;
//! use hetr::ndarray::array;
//! use hetr::nn::Linear;
//! use hetr::optim::Sgd;
//! use hetr::train::{Fit, Metric};
//!
//! let g = hetr::Graph::new();
//! let (batch, feature, class) = (g.open_axis("batch"), g.axis("feature", 2), g.axis("class", 2));
//! let (x, y) = (g.input::<f32>("x", [batch, feature]), g.input::<i64>("y", batch));
//! let logits = Linear::new("out", feature, class).apply(x);
//!
//! let data = Arrays::new().with("x", &array![[1f32, 0.], [0., 1.]]).with("y", &array![1i64, 0]);
//! let epochs = Fit::new(logits.cross_entropy(y, class).mean(batch), Sgd::new(1.0))
//!     .metric(Metric::accuracy(logits, y, class))
//!     .epochs(10)
//!     .run(&hetr::Transformer::new(), &data)?;
//! assert_eq!(epochs[9].metrics["accuracy"], 1.0);
//! # Ok::<(), hetr::Error>(())
//! ```

pub(crate) mod accumulate;
mod best;
mod evaluate;
#[allow(missing_docs)]
pub(crate) mod exchange;
#[allow(missing_docs)]
pub(crate) mod fit;
mod labels;
mod metric;
pub(crate) mod objective;
pub(crate) mod report;
mod run;
mod share;

pub use best::{Best, BestEpoch};
pub use evaluate::{evaluate, predict};
pub use exchange::Learner;
pub use fit::Fit;
pub use metric::{Metric, Metrics};
pub use report::Progress;
pub use share::share_of;

pub use hetr_runtime::Checkpoints;
