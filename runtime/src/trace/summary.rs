//! The totals of a trace, and the bottleneck that they show.

use std::collections::BTreeMap;
use std::fmt;

use indexmap::IndexMap;

use super::timeline::{Activity, Span};
use crate::Device;

/// The table lists the busiest devices, and no more than this.
const MAX_ROWS: usize = 8;
/// Shapes that vary make ever new names. Those beyond this many count only in the sums.
const MAX_NAMES: usize = 4096;

/// All times are microseconds.
#[derive(Debug, Default)]
pub struct Summary {
    pub calls: usize,
    /// Of the calls, as their caller saw them.
    pub time: f64,
    devices: BTreeMap<Device, Totals>,
}

#[derive(Debug, Default)]
struct Totals {
    /// By activity.
    held: [f64; 3],
    /// Of transfers, with what kernels hid of them.
    travel: f64,
    names: [IndexMap<String, f64>; 3],
}

impl Totals {
    fn busy(&self) -> f64 {
        self.held[Activity::Compute as usize] + self.held[Activity::Transfer as usize]
    }
}

impl Summary {
    pub fn add(&mut self, device: &Device, spans: &[Span]) {
        let totals = self.devices.entry(device.clone()).or_default();
        let overlaps = spans.iter().any(|span| span.is_beside);
        for Span { activity, name, time, is_beside } in spans {
            let time = time.end - time.start;
            if *activity == Activity::Transfer && *is_beside == overlaps {
                totals.travel += time;
            }
            if !is_beside {
                totals.held[*activity as usize] += time;
                let names = &mut totals.names[*activity as usize];
                if let Some(sum) = names.get_mut(*name) {
                    *sum += time;
                } else if names.len() < MAX_NAMES {
                    names.insert((*name).into(), time);
                }
            }
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut devices: Vec<_> = self.devices.iter().collect();
        devices.sort_by(|a, b| b.1.busy().total_cmp(&a.1.busy()));
        let Some(&(busiest, most)) = devices.first() else { return Ok(()) };
        let (share, calls) = (|time: f64| 100.0 * time / self.time.max(1.0), self.calls as f64);
        writeln!(f, "device    compute  transfer  waiting  hidden transfer")?;
        for (device, Totals { held, travel, .. }) in devices.iter().take(MAX_ROWS) {
            let ([compute, transfer, waiting], device) = (held.map(share), device.to_string());
            let hidden = (share(*travel) - transfer).max(0.0);
            writeln!(
                f,
                "{device:<9} {compute:>6.0}% {transfer:>8.0}% {waiting:>7.0}% {hidden:>15.0}%"
            )?;
        }
        let [compute, transfer, waiting] = most.held;
        let outside = self.time - compute - transfer - waiting;
        let causes = [
            (compute, Some(Activity::Compute), format!("compute on {busiest}")),
            // A link that is busy for longer than the device sets the pace, however much is hidden.
            (most.travel, Some(Activity::Transfer), format!("transfers of {busiest}")),
            (waiting, Some(Activity::Waiting), "devices that wait for each other in turn".into()),
            (outside, None, "starting, feeding and fetching, outside the devices".into()),
        ];
        let (time, activity, cause) =
            causes.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).expect("there are four");
        write!(
            f,
            "bottleneck: {cause}, {:.0}% of {:.3} ms a call",
            share(time),
            self.time / calls / 1e3
        )?;
        let names = activity.iter().flat_map(|&activity| &most.names[activity as usize]);
        match names.max_by(|a, b| a.1.total_cmp(b.1)) {
            Some((name, time)) => write!(f, "; most of all {name:?}, {:.0}%", share(*time)),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Activity::{Compute, Transfer, Waiting};
    use super::*;

    #[test]
    fn the_bottleneck_is_what_takes_longest_on_the_device_that_waits_least() {
        let verdict = |devices: &[&[(Activity, f64, bool)]]| {
            let mut summary = Summary { calls: 1, time: 100.0, ..Summary::default() };
            for (spans, id) in devices.iter().zip(0..) {
                let span = |&(activity, end, is_beside)| Span {
                    activity,
                    name: "x",
                    time: 0.0..end,
                    is_beside,
                };
                summary.add(&Device::cpu(id), &Vec::from_iter(spans.iter().map(span)));
            }
            summary.to_string().split_once("bottleneck: ").unwrap().1.to_owned()
        };
        let late = verdict(&[
            &[(Compute, 10.0, false), (Waiting, 90.0, false)],
            &[(Compute, 95.0, false)],
        ]);
        assert_eq!(late, "compute on cpu:1, 95% of 0.100 ms a call; most of all \"x\", 95%");
        let hidden = [(Compute, 60.0, false), (Transfer, 40.0, false), (Transfer, 85.0, true)];
        assert!(verdict(&[&hidden]).starts_with("transfers of cpu:0, 85%"));
        assert!(verdict(&[&[(Compute, 20.0, false)]]).starts_with("starting, feeding"));
    }
}
