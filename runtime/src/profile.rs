//! Where the time of a call goes.

use std::fmt;
use std::ops::Range;
use std::time::{Duration, Instant};

use hetr_graph::program::{Step, Summary};
use hetr_launcher::Timings;
use hetr_passes::Part;
use indexmap::IndexMap;

use crate::{Computation, Device, Feed, Result};

/// The time of the steps of one device that are alike in kind and size.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KernelTime {
    /// The device.
    pub device: Device,
    /// Their kind and sizes, for people, such as `matmul 128×784, 784×512 → 128×512`.
    pub kernel: String,
    /// How many one call runs.
    pub count: usize,
    /// What they take together. For a transfer that includes the wait for other devices.
    pub time: Duration,
    /// The arithmetic operations of their definitions, together.
    pub flops: u64,
    /// What they read and write together, counting each element once.
    pub bytes: u64,
}

/// The time of each kernel and transfer of a call. Printing it gives a table.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Profile {
    /// The whole call, with feeding it.
    pub call: Duration,
    /// Device by device, the slowest first.
    pub kernels: Vec<KernelTime>,
}

impl Computation {
    /// Makes one call to warm up and then `calls` more, and returns the median time of each kernel.
    /// They apply their updates like any calls.
    ///
    /// ```
    /// use hetr::{KernelTime, Profile};
    ///
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// let x = g.input::<f32>("x", g.axis("n", 1000));
    /// let profile: Profile = hetr.computation([x.tanh()])?.profile([x.feed(&[1f32; 1000])], 3)?;
    /// for KernelTime { kernel, time, .. } in &profile.kernels {
    ///     println!("{kernel}: {time:?} of {:?}", profile.call);
    /// }
    /// # Ok::<(), hetr::Error>(())
    /// ```
    pub fn profile<'a>(
        &self,
        feeds: impl IntoIterator<Item = Feed<'a>>,
        calls: usize,
    ) -> Result<Profile> {
        let feeds: Vec<_> = feeds.into_iter().collect();
        let mut session = self.shared.session()?;
        let staged = session.in_step(|session| {
            let staged = self.compiled_for(session, &feeds)?;
            session.run(&staged.last, &self.function, &staged.feeds(&feeds))?;
            Ok(staged)
        })?;
        let (feeds, mut totals, mut timings) = (staged.feeds(&feeds), Vec::new(), Vec::new());
        for _ in 0..calls.max(1) {
            let since = Instant::now();
            let stages = staged.stages().map(|stage| session.profile(stage, &feeds));
            timings.push(Vec::from_iter(stages.collect::<Result<Vec<_>>>()?.into_iter().flatten()));
            totals.push(since.elapsed());
        }
        let of_part = |(at, part)| {
            kernel_times(part, &timings.iter().map(|call| &call[at]).collect::<Vec<_>>())
        };
        let kernels = staged
            .stages()
            .flat_map(|stage| stage.all_parts())
            .enumerate()
            .flat_map(of_part)
            .collect();
        Ok(Profile { call: median(totals.into_iter()), kernels })
    }
}

fn length(span: &Range<Duration>) -> Duration {
    span.end - span.start
}

fn median(times: impl Iterator<Item = Duration>) -> Duration {
    let mut times: Vec<_> = times.collect();
    times.sort_unstable();
    times[times.len() / 2]
}

fn kernel_times(part: &Part, calls: &[&Timings]) -> Vec<KernelTime> {
    let steps = &part.program.steps;
    let mut times: IndexMap<String, KernelTime> = IndexMap::new();
    let mut add = |Summary { what, flops, bytes }: Summary, time: Duration| {
        let (device, kernel) = (part.device.clone(), what.clone());
        let blank =
            KernelTime { device, kernel, count: 0, time: Duration::ZERO, flops: 0, bytes: 0 };
        let sum = times.entry(what).or_insert(blank);
        (sum.count, sum.time) = (sum.count + 1, sum.time + time);
        (sum.flops, sum.bytes) = (sum.flops + flops, sum.bytes + bytes);
    };
    let (kernels, comm_steps): (Vec<_>, Vec<_>) =
        steps.iter().partition(|step| matches!(step, Step::Kernel(_)));
    for (at, step) in kernels.into_iter().enumerate() {
        add(step.summary(), median(calls.iter().map(|call| length(&call.kernels[at]))));
    }
    if part.device.is_accelerator() {
        // They run in the background, so only the time that they keep the kernels waiting shows.
        let idle =
            |call: &&Timings| call.total.saturating_sub(call.kernels.iter().map(length).sum());
        let what = "copies, transfers and waits".into();
        add(Summary { what, flops: 0, bytes: 0 }, median(calls.iter().map(idle)));
    } else {
        for (at, step) in comm_steps.into_iter().enumerate() {
            add(step.summary(), median(calls.iter().map(|call| length(&call.comm_steps[at].span))));
        }
    }
    times.sorted_by(|_, a, _, b| b.time.cmp(&a.time)).map(|(_, time)| time).collect()
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "device        ms  share  count  GFLOP/s    GB/s  kernel")?;
        let call = self.call.as_secs_f64();
        for KernelTime { device, kernel, count, time, flops, bytes } in &self.kernels {
            let (device, seconds) = (device.to_string(), time.as_secs_f64());
            let (ms, share) = (seconds * 1e3, seconds / call * 100.0);
            let [flops, bytes] =
                [flops, bytes].map(|&amount| amount as f64 / seconds.max(1e-9) / 1e9);
            writeln!(
                f,
                "{device:<6} {ms:>9.3} {share:>5.1}% {count:>6} {flops:>8.1} {bytes:>7.1}  {kernel}"
            )?;
        }
        write!(f, "call   {:>9.3}", call * 1e3)
    }
}
