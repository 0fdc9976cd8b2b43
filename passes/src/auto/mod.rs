//! Choosing a strategy: what the devices can do, how long a plan would take on them, and a search.

mod bucket;
mod caller;
mod cluster_file;
mod estimate;
mod machine;
mod search;
mod simulate;

pub use machine::{Caller, Host, Link, Machine, Speed};
pub use search::{Problem, Trial, search};
pub use simulate::{Activity, Lane, Prediction, Span, representatives, simulate};
