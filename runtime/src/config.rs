//! The settings of a transformer, once they have been checked.

use std::path::PathBuf;
use std::sync::Arc;

use hetr_launcher::{Interrupt, Method, Options};
use hetr_passes::auto::{Machine, Trial};
use hetr_passes::{Division, PlacementFile};

use crate::Builder;
use crate::trace::Trace;
use crate::{Codec, Device, Launcher, Precision};

/// Settings that have been checked.
#[derive(Debug)]
pub struct Config {
    pub method: Method,
    pub options: Options,
    pub precision: Precision,
    pub compress: Option<Codec>,
    pub overlap: Option<bool>,
    pub trace: Option<Trace>,
    pub memory: Option<u64>,
    pub default_device: Device,
    /// The first plan replaces `auto` by its choice.
    pub division: Division,
    /// As it was before that.
    pub asked: Division,
    /// Whether it has one device, and `auto` is to take over if the first plan is over the budget.
    pub may_search: bool,
    /// Whether some ops of the latest plan have devices of their own.
    pub has_hints: bool,
    /// What that choice was made from, the best first.
    pub trials: Arc<[Trial]>,
    /// As described, or once it has been measured.
    pub machine: Option<Arc<Machine>>,
    /// Whether to measure even what has been measured lately.
    pub measures_afresh: bool,
    pub placement: Option<(PathBuf, PlacementFile)>,
    /// How a front end stops a call.
    pub interrupt: Option<Interrupt>,
}

/// Threads of this process, whatever the environment says.
impl Default for Config {
    fn default() -> Self {
        Builder::default()
            .launcher(Launcher::Threads)
            .trusted_network(false)
            .into_config()
            .expect("the defaults are valid")
    }
}
