//! What a run says as it goes: a bar on a terminal, plain lines elsewhere, and JSON Lines.

use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};

use hetr_io::screen::{SCREEN, Stderr};
use hetr_runtime::Result;
use hetr_runtime::internal::at;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Map, Value, json};

use super::{BestEpoch, Metrics};

/// How some steps of training went: one step, or one epoch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The epoch, counted from 1.
    pub epoch: u64,
    /// The steps so far, in all epochs.
    pub step: u64,
    /// How fast they went, input included.
    pub samples_per_second: f64,
    /// The `loss` and the metrics, averaged over their samples as they were trained on.
    pub metrics: Metrics,
    /// The same on the validation set, after an epoch.
    pub validation: Option<Metrics>,
    /// The learning rate of the last step, if a schedule of hetr's alone decides it.
    pub learning_rate: Option<f64>,
    /// The joint norm of the last step's gradients before they were clipped, if a transformer's own
    /// optimizer clips them.
    pub gradient_norm: Option<f64>,
    /// After an epoch, the best so far, if the run [keeps](super::Fit::keep_best) that.
    pub best: Option<BestEpoch>,
}

impl Progress {
    fn figures(&self) -> String {
        let speed = self.samples_per_second;
        let speed = format!("{speed:.*} samples/s", if speed < 100.0 { 2 } else { 0 });
        if self.metrics.iter().next().is_some() {
            format!("{}, {speed}", self.metrics)
        } else {
            speed
        }
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "epoch {}, step {}: {}", self.epoch, self.step, self.figures())?;
        self.validation.iter().try_for_each(|metrics| write!(f, "; validation {metrics}"))?;
        let is_best = self.best.as_ref().is_some_and(|best| best.step == self.step);
        f.write_str(if is_best { " (best so far)" } else { "" })
    }
}

enum Screen {
    Nothing,
    /// The bar of the current epoch.
    Terminal(ProgressBar),
    Lines,
}

pub(super) struct Reporter {
    screen: Screen,
    rank: usize,
    log: Option<(PathBuf, File)>,
}

impl Reporter {
    pub fn new(rank: usize, quiet: bool, log: Option<&Path>) -> Result<Self> {
        let open = |path: &Path| {
            path.parent().into_iter().try_for_each(std::fs::create_dir_all)?;
            Ok((path.into(), OpenOptions::new().create(true).append(true).open(path)?))
        };

        let screen = match rank {
            _ if quiet => Screen::Nothing,
            _ if SCREEN.is_hidden() => Screen::Lines,
            0 => Screen::Terminal(ProgressBar::hidden()),
            _ => Screen::Nothing,
        };
        Ok(Self { screen, rank, log: log.map(|path| at(path, open)).transpose()? })
    }

    /// Training goes on if no one listens.
    pub fn say(&self, line: &str) {
        let line = match self.screen {
            Screen::Nothing => return,
            Screen::Terminal(_) => format!("{line}\n"),
            Screen::Lines => format!("[rank {}] {line}\n", self.rank),
        };
        let _ = Stderr.write_all(line.as_bytes());
    }

    pub fn begin(&mut self, epoch: u64, steps: u64) {
        if let Screen::Terminal(bar) = &mut self.screen {
            let style = ProgressStyle::with_template(
                "epoch {prefix} {bar:20} {pos}/{len} {eta} left  {wide_msg}",
            );
            *bar = SCREEN
                .add(ProgressBar::new(steps))
                .with_style(style.expect("the template is valid"))
                .with_prefix(epoch.to_string())
                .with_finish(ProgressFinish::AndClear);
        }
    }

    /// Moves the bar on by a step.
    pub fn advance(&self, recent: impl FnOnce() -> Progress) {
        if let Screen::Terminal(bar) = &self.screen {
            bar.set_message(recent().figures());
            bar.inc(1);
        }
    }

    /// Reports the steps since the last report.
    pub fn report(&mut self, progress: &Progress) -> Result<()> {
        if let Screen::Lines = self.screen {
            self.say(&progress.to_string());
        }
        self.write_log("steps", progress)
    }

    /// Reports an epoch.
    pub fn end(&mut self, progress: &Progress) -> Result<()> {
        if let Screen::Terminal(bar) = &self.screen {
            bar.finish_and_clear();
        }
        self.say(&format!("end of {progress}"));
        self.write_log("epoch", progress)
    }

    fn write_log(&mut self, kind: &str, progress: &Progress) -> Result<()> {
        let Some((path, file)) = &mut self.log else { return Ok(()) };
        let mut line = json!({ "kind": kind, "rank": self.rank });
        line.as_object_mut().expect("it is one").extend(progress_json(progress));
        at(path, |_| file.write_all(format!("{line}\n").as_bytes()))
    }
}

/// With the keys of a log.
pub fn progress_json(progress: &Progress) -> Map<String, Value> {
    let object = |metrics: &Metrics| metrics.iter().collect::<Value>();
    let best = |BestEpoch { epoch, step, validation }: &BestEpoch| json!({ "epoch": epoch, "step": step, "validation": object(validation) });
    let fields = [
        ("epoch", json!(progress.epoch)),
        ("step", json!(progress.step)),
        ("samples_per_second", json!(progress.samples_per_second)),
        ("metrics", object(&progress.metrics)),
        ("validation", json!(progress.validation.as_ref().map(object))),
        ("learning_rate", json!(progress.learning_rate)),
        ("gradient_norm", json!(progress.gradient_norm)),
        ("best", json!(progress.best.as_ref().map(best))),
    ];
    fields.into_iter().map(|(key, value)| (key.into(), value)).collect()
}
