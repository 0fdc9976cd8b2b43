//! All the settings of a strategy, as a user gives them or a search chooses them.

use std::fmt;

use hetr_graph::{Device, Module};

use super::offload::offload;
use super::{Split, Strategy, StrategyError, pipeline};
use crate::Homes;

/// How to divide a model. Without devices, it only recomputes and offloads.
#[derive(Clone, Debug, PartialEq)]
pub struct Division {
    /// Among which devices.
    pub devices: Vec<Device>,
    /// Along what.
    pub split: Split,
    /// In what proportions, along the first way that `split` names.
    pub shares: Option<Vec<u32>>,
    /// In how many micro-batches, if not the usual number.
    pub micro_batches: Option<usize>,
    /// Whether the backward pass computes most activations again.
    pub recompute: bool,
    /// Where the optimizer runs, if not beside the variables.
    pub offload: Option<Device>,
}

impl Default for Division {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            split: Split::data(),
            shares: None,
            micro_batches: None,
            recompute: false,
            offload: None,
        }
    }
}

impl Division {
    fn strategy(&self) -> Result<Option<Strategy>, StrategyError> {
        let Self { devices, split, shares, micro_batches, .. } = self;
        (!devices.is_empty())
            .then(|| Strategy::new(devices, split, shares.as_deref(), *micro_batches))
            .transpose()
    }

    /// Refuses settings that contradict each other.
    pub fn check(&self) -> Result<(), StrategyError> {
        match (self.split.is_auto(), &self.shares) {
            (true, Some(_)) => Err(StrategyError("auto chooses the shares itself".into())),
            (true, None) => Self { split: Split::data(), ..self.clone() }.check(),
            (false, _) => self.strategy().map(drop),
        }
    }

    /// Writes its hints for the ops of a freshly bound module that have none.
    pub fn write_hints(&self, module: &mut Module, homes: &Homes) -> Result<(), StrategyError> {
        self.strategy()?.iter().for_each(|strategy| strategy.write_hints(module, homes));
        if self.recompute {
            pipeline::recompute_by_segments(module);
        }
        self.offload.iter().for_each(|device| offload(module, device));
        Ok(())
    }

    /// The same as a table of a placement file.
    pub fn to_toml(&self) -> String {
        let Self { devices, split, shares, micro_batches, recompute, offload } = self;
        let rows = devices
            .chunks(4)
            .map(|row| row.iter().map(|device| format!(" \"{device}\",")).collect::<String>());
        let lines = [
            Some(format!(
                "[strategy]\ndevices = [\n{}]",
                rows.map(|row| format!(" {row}\n")).collect::<String>()
            )),
            Some(format!("split = \"{split}\"")),
            shares.as_ref().map(|shares| format!("shares = {shares:?}")),
            micro_batches.map(|count| format!("micro_batches = {count}")),
            recompute.then(|| "recompute = true".into()),
            offload.as_ref().map(|device| format!("offload = \"{device}\"")),
        ];
        lines.into_iter().flatten().map(|line| line + "\n").collect()
    }
}

/// In a few words, such as `data 3:1 on 2 devices, 4 micro-batches`.
impl fmt::Display for Division {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shares = self
            .shares
            .iter()
            .map(|all| format!(" {}", Vec::from_iter(all.iter().map(u32::to_string)).join(":")));
        match &self.devices[..] {
            [only] => write!(f, "{only} alone")?,
            all => {
                write!(f, "{}{} on {} devices", self.split, shares.collect::<String>(), all.len())?
            }
        }
        self.micro_batches
            .iter()
            .filter(|&&count| count > 1)
            .try_for_each(|count| write!(f, ", {count} micro-batches"))?;
        f.write_str(if self.recompute { ", recomputed" } else { "" })?;
        self.offload.iter().try_for_each(|device| write!(f, ", optimizer on {device}"))
    }
}
