//! What a plan is predicted to take, and why it was chosen.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytesize::ByteSize;
use hetr_passes::auto::{self, Activity, Machine, Trial, simulate};

use crate::config::Config;
use crate::{Device, Plan};

/// How many other strategies are shown.
const RUNNERS_UP: usize = 5;

/// What one device does in a call.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct DeviceTime {
    /// The device.
    pub device: Device,
    /// Its kernels.
    pub compute: Duration,
    /// Its transfers, as far as they hold up its kernels.
    pub transfer: Duration,
    /// Waiting for other devices.
    pub waiting: Duration,
}

/// How long a call should take, from [`Plan::predict`]. Printing it gives a table of the devices
/// and, if the split was chosen automatically, the runners-up.
///
/// ```
/// use hetr::{DeviceTime, Transformer};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// // Two hosts that are described, and so need not exist.
/// let host = r#"
///     cpu = { compute = "100 GFLOP/s", bandwidth = "20 GB/s", memory = "8 GiB" }
///     network = { bandwidth = "10 Gbit/s", latency = "50 us" }
/// "#;
/// let hosts = ["a", "b"].map(|name| format!("[[hosts]]\nname = '{name}'{host}")).concat();
/// std::fs::write(folder.join("cluster.toml"), format!("version = 1\n{hosts}"))?;
/// let settings = Transformer::builder().cluster(folder.join("cluster.toml"));
/// let hetr = settings.split("data".parse()?).build()?;
///
/// let g = hetr::Graph::new();
/// let batch = g.axis("batch", 1000);
/// let total = g.input::<f32>("x", batch).exp().sum(batch);
/// let prediction = hetr.computation([total])?.plan()?.predict()?;
/// assert_eq!(prediction.strategy(), "data on 2 devices");
/// for DeviceTime { compute, .. } in prediction.devices() {
///     assert!(compute <= prediction.time());
/// }
/// std::fs::write(folder.join("placement.toml"), prediction.to_placement())?;
/// std::fs::write(folder.join("plan.html"), prediction.to_html(None)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Prediction {
    pub(super) plan: Plan,
    pub(super) simulated: auto::Prediction,
    is_described: bool,
    /// Whether the caller is on another host than some device.
    is_remote: bool,
    strategy: String,
    pinned: String,
    trials: Arc<[Trial]>,
}

impl Prediction {
    pub(crate) fn new(plan: Plan, machine: &Machine, config: &Config) -> Self {
        let simulated =
            simulate(plan.compiled.shown_parts(), &machine.using(&plan.compiled.devices));
        // Trials were for the first plan of their transformer, and say nothing of a later one. With
        // hints, their names say little of what they were.
        let is_for_this =
            |trial: &Trial| (trial.time / simulated.time - 1.0).abs() < 0.02 && !config.has_hints;
        let trials = if config.trials.first().is_some_and(is_for_this) {
            config.trials.clone()
        } else {
            Arc::default()
        };
        let (strategy, pinned) = (config.strategy(), config.pinned());
        let is_far = |device: &Device| {
            machine
                .caller
                .as_ref()
                .is_some_and(|caller| caller.host != Some(machine.speeds[device].host))
        };
        let (is_described, is_remote) =
            (machine.is_described, plan.compiled.devices.iter().any(is_far));
        Self { plan, simulated, is_described, is_remote, strategy, pinned, trials }
    }

    /// The time of one call.
    pub fn time(&self) -> Duration {
        seconds(self.simulated.time)
    }

    /// The same devices as [`Plan::devices`].
    pub fn devices(&self) -> Vec<DeviceTime> {
        let lanes = self.plan.compiled.shown_parts().iter().zip(&self.simulated.lanes);
        let time = |(part, lane): (&hetr_passes::Part, &auto::Lane)| {
            let [compute, transfer, waiting] =
                [Activity::Compute, Activity::Transfer, Activity::Waiting]
                    .map(|activity| seconds(lane.time_of(activity)));
            DeviceTime { device: part.device.clone(), compute, transfer, waiting }
        };
        lanes.map(time).collect()
    }

    /// The strategy in a few words, such as `data 3:1 on 2 devices`.
    pub fn strategy(&self) -> String {
        self.strategy.clone()
    }

    /// The strategy as a placement file, which pins an automatic choice and can be edited. It keeps
    /// the rules of any placement file that was given.
    pub fn to_placement(&self) -> String {
        self.pinned.clone()
    }

    /// Why `trial` is not the choice.
    fn why_not(&self, trial: &Trial) -> String {
        let (best, (device, bytes)) = (&self.trials[0], &trial.fullest);
        if let Some(budget) = trial.budget.filter(|_| !trial.fits()) {
            return format!(
                "needs {} on {device}, over its {}",
                ByteSize(*bytes),
                ByteSize(budget)
            );
        } else if trial.time < best.time && trial.amortized() > best.amortized() {
            return format!("{} to send its weights", brief(trial.upload));
        } else if trial.time < best.time * 1.01 {
            return "no faster to speak of, and less simple".into();
        }
        let losses = trial.shares.iter().zip(best.shares).map(|(own, best)| own - best);
        let (loss, what) = losses
            .zip(["computing", "transferring", "waiting"])
            .fold((0.0, "on inputs and results"), |a, b| if b.0 > a.0 { b } else { a });
        let loss = if loss > 0.0 { loss } else { trial.time - best.time };
        format!("{} more {what}", brief(loss))
    }
}

fn seconds(time: f64) -> Duration {
    Duration::try_from_secs_f64(time).unwrap_or(Duration::MAX)
}

/// Three digits and a unit.
fn brief(seconds: f64) -> String {
    let (scale, unit) = [(1.0, "s"), (1e3, "ms")]
        .into_iter()
        .find(|(scale, _)| seconds * scale >= 1.0)
        .unwrap_or((1e6, "µs"));
    let value = seconds * scale;
    format!(
        "{value:.*} {unit}",
        [1e-9, 10.0, 100.0].into_iter().filter(|&limit| value >= 1e-9 && value < limit).count()
    )
}

impl fmt::Display for Prediction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}{}", if self.trials.is_empty() { "" } else { "chosen: " }, self.strategy)?;
        let basis = if self.is_described {
            "simulated on a described cluster"
        } else {
            "predicted from a calibration"
        };
        write!(f, "{} a call, {basis}", brief(self.simulated.time))?;
        let is_alone = |trial: &&Trial| trial.division.devices.len() == 1;
        match self.trials.iter().find(is_alone).filter(|_| self.plan.compiled.devices.len() > 1) {
            Some(alone) if alone.fits() => write!(
                f,
                "; {:.2} times as fast as {}",
                alone.time / self.simulated.time,
                alone.division
            )?,
            Some(alone) => write!(
                f,
                "; {:.2} times as fast as {}, where it would not fit",
                alone.time / self.simulated.time,
                alone.division
            )?,
            None => {}
        }

        if self.is_remote && self.simulated.with_caller > self.simulated.time / 100.0 {
            write!(f, "\n{} of that is for inputs and results", brief(self.simulated.with_caller))?;
        }

        let times = self.devices();
        let width =
            times.iter().map(|time| time.device.to_string().len()).fold("device".len(), usize::max);
        write!(
            f,
            "\n\n{:width$}    compute   transfer    waiting  peak memory       sends",
            "device"
        )?;
        for (time, cost) in times.iter().zip(self.plan.devices()) {
            let [compute, transfer, waiting] =
                [time.compute, time.transfer, time.waiting].map(|time| brief(time.as_secs_f64()));
            let [peak, sent] = [cost.peak_bytes, cost.sent.values().sum()]
                .map(|bytes| ByteSize(bytes as u64).to_string());
            write!(
                f,
                "\n{:width$} {compute:>10} {transfer:>10} {waiting:>10} {peak:>12} {sent:>11}",
                time.device.to_string()
            )?;
        }
        self.plan.write_notes(f)?;

        let others = self.trials.iter().skip(1).filter(|trial| trial.fits()).take(RUNNERS_UP);
        let too_large = self
            .trials
            .iter()
            .filter(|trial| !trial.fits() && trial.time < self.simulated.time)
            .take(2);
        let others: Vec<_> = others.chain(too_large).collect();
        let width = others
            .iter()
            .map(|trial| trial.division.to_string().chars().count())
            .max()
            .unwrap_or(0);
        f.write_str(if others.is_empty() { "" } else { "\n\nrunners-up" })?;
        others.iter().try_for_each(|trial| {
            write!(
                f,
                "\n{:width$} {:>10}  {}",
                trial.division.to_string(),
                brief(trial.time),
                self.why_not(trial)
            )
        })
    }
}
