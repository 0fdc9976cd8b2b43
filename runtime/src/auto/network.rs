//! Measures the links between hosts, and between them and the caller. Messages grow until one takes
//! long enough to be timed, so a slow link takes little longer to measure than a fast one.

use std::thread;
use std::time::{Duration, Instant};

use hetr_graph::program::{Collective, CollectiveKind, Program, Step};
use hetr_graph::{DType, Reduction};
use hetr_launcher::{Request, Timings};
use hetr_passes::auto::{Caller, Link};

use crate::session::Session;
use crate::{Device, Result};

const SMALLEST: usize = 16 << 10;
pub const LARGEST: usize = 8 << 20;
/// A message that takes this long, in seconds and in latencies, shows the bandwidth.
const LONG_ENOUGH: (f64, f64) = (0.03, 16.0);
/// How often the empty message is sent, and the largest at most.
const REPEATS: usize = 5;
/// A message that is this much faster than the bandwidth has been part of a burst.
const BURSTING: f64 = 1.25;
/// Each host is tried with this many others, and the caller with this many hosts.
const MAX_ROUNDS: usize = 5;
const MAX_HOSTS: usize = 8;

enum Way<'a> {
    /// An all-reduce, which uses both directions at once.
    Between([&'a Device; 2]),
    To(&'a Device),
    /// Each device sends its part of the bytes.
    From(&'a [&'a Device], &'a [f64]),
}

impl<'a> Way<'a> {
    fn devices(&self) -> &[&'a Device] {
        match self {
            Self::Between(pair) => pair,
            Self::To(device) => std::slice::from_ref(device),
            Self::From(devices, _) => devices,
        }
    }

    /// What `device` does for a message of `bytes`.
    fn program(&self, device: &Device, bytes: usize) -> Program {
        let mut program = Program { arena_bytes: 2 * bytes.max(SMALLEST), ..Program::default() };
        match self {
            Self::Between([a, b]) => {
                let peer = if device == *a { *b } else { *a };
                let meeting =
                    Step::exchange(vec![(peer.clone(), 0..8)], vec![(peer.clone(), 8..16)]);
                let collective = Collective {
                    kind: CollectiveKind::AllReduce(Reduction::Sum),
                    group: [*a, *b].map(Device::clone).into(),
                    dtype: DType::F32,
                    rows: 1,
                    bounds: [0, bytes / 8, bytes / 4].into(),
                    width: 1,
                    compression: None,
                };
                let sum =
                    Step::Collective { collective, input: 0..bytes, output: bytes..2 * bytes };
                // The first two only bring the pair into step.
                program.steps =
                    vec![meeting.clone(), meeting.clone(), if bytes > 0 { sum } else { meeting }];
            }
            Self::To(_) => program.inputs.push(0..bytes),
            Self::From(devices, parts) => {
                let own = devices.iter().zip(*parts).filter(|(other, _)| **other == device);
                program.results.extend(own.map(|(_, part)| 0..(bytes as f64 * part) as usize));
            }
        }
        program
    }
}

/// The messages that a way has carried, as their bytes and seconds.
#[derive(Default)]
struct Samples {
    empty: Vec<f64>,
    growing: Vec<(f64, f64)>,
    /// More of the last size, by when any burst is spent.
    steady: Vec<f64>,
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Samples {
    /// The position in `sizes` of the next message, if more are needed.
    fn next(&self, sizes: &[usize]) -> Option<usize> {
        if self.empty.len() < REPEATS {
            return Some(0);
        }
        let enough = LONG_ENOUGH.0.max(LONG_ENOUGH.1 * median(self.empty.clone()));
        let is_long = |times: &[f64]| times.iter().sum::<f64>() >= 2.0 * enough;
        match self.growing.len() {
            count
                if count + 1 < sizes.len()
                    && self.growing.last().is_none_or(|last| last.1 < enough) =>
            {
                Some(count + 1)
            }
            count => (self.steady.len() < REPEATS && !is_long(&self.steady)).then_some(count),
        }
    }

    fn add(&mut self, at: usize, bytes: usize, time: f64) {
        match at {
            0 => self.empty.push(time),
            _ if at > self.growing.len() => self.growing.push((bytes as f64, time)),
            _ => self.steady.push(time),
        }
    }

    /// An empty message has taken this many `latencies`.
    fn link(&self, latencies: f64) -> Link {
        let fixed = median(self.empty.clone());
        let rate = |bytes: f64, time: f64| bytes / (time - fixed).max(time / 2.0).max(1e-9);
        let largest = self.growing.last().map_or(0.0, |last| last.0);
        let mut link = Link::steady(fixed / latencies, rate(largest, median(self.steady.clone())));
        let mut spent = 0.0f64;
        for &(bytes, time) in &self.growing {
            spent = (spent + bytes / link.bandwidth - time).max(0.0);
            if rate(bytes, time) > BURSTING * link.bandwidth {
                (link.burst, link.peak) = (link.burst.max(spent), link.peak.max(rate(bytes, time)));
            }
        }
        link
    }
}

pub struct Prober<'a> {
    session: &'a mut Session,
    /// Of the messages, from none on.
    sizes: Vec<usize>,
    /// What the links need to save up again after the last measurement.
    rest: Duration,
}

impl<'a> Prober<'a> {
    /// No message has more than `largest` bytes. The session's job must be running.
    pub fn new(session: &'a mut Session, largest: usize) -> Self {
        let sizes =
            (0..).map(|power| SMALLEST << power).take_while(|&size| size <= largest.max(SMALLEST));
        Self { session, sizes: [0].into_iter().chain(sizes).collect(), rest: Duration::ZERO }
    }

    /// Measures `ways` at the same time. They share no device, and one with the caller goes alone.
    fn measure(&mut self, ways: &[Way<'_>]) -> Result<Vec<Link>> {
        // Far from the numbers of plans.
        let id = |at: usize| u64::MAX - at as u64;
        for (at, &bytes) in self.sizes.iter().enumerate() {
            let loads = ways.iter().flat_map(|way| {
                let load = move |device| Request::Load {
                    id: id(at),
                    program: way.program(device, bytes),
                    stale: vec![id(at)],
                };
                way.devices().iter().map(move |&device| (device, load(device)))
            });
            self.session.call(loads.collect(), None)?;
        }
        thread::sleep(self.rest);

        let (mut all, payload) =
            (Vec::from_iter(ways.iter().map(|_| Samples::default())), vec![1; LARGEST]);
        loop {
            let next = ways
                .iter()
                .zip(&mut all)
                .filter_map(|(way, samples)| Some((samples.next(&self.sizes)?, way, samples)));
            let next = Vec::from_iter(next);
            if next.is_empty() {
                break;
            }
            let mut runs = Vec::new();
            for &(at, way, _) in &next {
                let (is_timed, is_fed) =
                    (matches!(way, Way::Between(_)), matches!(way, Way::To(_)));
                for &device in way.devices() {
                    let inputs = Vec::from_iter(is_fed.then(|| payload[..self.sizes[at]].into()));
                    let (buffer, interrupt) = Default::default();
                    runs.push((
                        device,
                        Request::Run { ids: vec![id(at)], inputs, is_timed, buffer, interrupt },
                    ));
                }
            }
            let since = Instant::now();
            let mut replies = self.session.call(runs, None)?.into_iter();
            let whole = since.elapsed();
            for (at, way, samples) in next {
                // Ranks must all decide alike, so they go by the devices' clocks.
                let last_step = |mut reply| {
                    let Timings { mut comm_steps, total, .. } = Timings::take(&mut reply);
                    // GPUs that are linked take no step on their hosts.
                    comm_steps.pop().map_or(total, |step| step.span.end - step.span.start)
                };
                let pair = replies.by_ref().take(2).filter(|_| matches!(way, Way::Between(_)));
                samples.add(
                    at,
                    self.sizes[at],
                    pair.map(last_step).max().unwrap_or(whole).as_secs_f64(),
                );
            }
        }
        let latencies = |way: &Way<'_>| if matches!(way, Way::Between(_)) { 1.0 } else { 2.0 };
        let links =
            Vec::from_iter(ways.iter().zip(all).map(|(way, samples)| samples.link(latencies(way))));
        self.rest = Duration::from_secs_f64(
            links.iter().fold(0.0, |most, link| link.burst.clamp(most, 1.0)),
        );
        Ok(links)
    }

    /// The network of each host, given one device on each. A pair is as slow as its slower host, so
    /// a host is as fast as its best pair.
    pub fn networks(&mut self, hosts: &[&Device]) -> Result<Vec<Link>> {
        let mut best = vec![None::<Link>; hosts.len()];
        // As in a tournament: one seat stays, and the others turn.
        let mut seats = Vec::from_iter(0..hosts.len().next_multiple_of(2));
        for _ in 0..(seats.len() - 1).min(MAX_ROUNDS) {
            let pairs =
                seats.iter().zip(seats.iter().rev()).take(seats.len() / 2).map(|(&a, &b)| [a, b]);
            let pairs = Vec::from_iter(pairs.filter(|pair| !pair.contains(&hosts.len())));
            let ways =
                Vec::from_iter(pairs.iter().map(|pair| Way::Between(pair.map(|at| hosts[at]))));
            for (pair, link) in pairs.into_iter().zip(self.measure(&ways)?) {
                for at in pair {
                    best[at] =
                        best[at].filter(|best| best.bandwidth > link.bandwidth).or(Some(link));
                }
            }
            seats[1..].rotate_left(1);
        }
        Ok(best.into_iter().map(|link| link.unwrap_or(Link::FREE)).collect())
    }

    /// The ways of a caller on `host`. Of many hosts, the later ones count as the worst of the first.
    pub fn caller(&mut self, hosts: &[&Device], host: Option<usize>) -> Result<Caller> {
        let (mut feeds, mut fetches) = (Vec::new(), Vec::new());
        for device in hosts.iter().take(MAX_HOSTS) {
            feeds.extend(self.measure(&[Way::To(device)])?);
            fetches.extend(self.measure(&[Way::From(&[device], &[1.0])])?);
        }
        for links in [&mut feeds, &mut fetches] {
            links.resize(hosts.len(), links.iter().copied().fold(Link::FREE, Link::and));
        }
        // Each sends for as long as the others, unless the caller's own link holds them up.
        let far = (0..hosts.len()).filter(|&at| Some(at) != host);
        let total: f64 = far.clone().map(|at| fetches[at].bandwidth).sum();
        let (far, parts): (Vec<_>, Vec<_>) =
            far.map(|at| (hosts[at], fetches[at].bandwidth / total)).unzip();
        let intake =
            if far.len() > 1 { self.measure(&[Way::From(&far, &parts)])?[0] } else { Link::FREE };
        Ok(Caller { host, feeds, fetches, intake })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_and_the_burst_of_a_token_bucket_are_found() {
        let (rate, depth, latency) = (1.25e6, 262_144.0f64, 1e-4);
        let (sizes, mut samples, mut tokens) =
            ([0, 16, 32, 64, 128, 256, 512, 1024].map(|n| n << 10), Samples::default(), depth);
        while let Some(at) = samples.next(&sizes) {
            let bytes = sizes[at] as f64;
            let time = latency + (bytes / 1e9).max((bytes - tokens) / rate);
            tokens = depth.min(tokens - bytes + time * rate);
            samples.add(at, sizes[at], time);
        }
        let link = samples.link(1.0);
        assert_eq!(samples.growing.len(), 5, "it stops at the first slow message");
        for (found, expected) in
            [(link.bandwidth, rate), (link.burst * rate, depth), (link.latency, latency)]
        {
            assert!((found / expected - 1.0).abs() < 0.1, "{link:?}");
        }
    }
}
