//! What each device did in one call, on one clock.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use hetr_launcher::{CommStep, Timings};

/// What a device's time goes to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activity {
    Compute,
    /// All who take part are there, and their messages travel.
    Transfer,
    /// Another device is late.
    Waiting,
}

#[derive(Debug, PartialEq)]
pub struct Span<'a> {
    pub activity: Activity,
    pub name: &'a str,
    /// In microseconds.
    pub time: Range<f64>,
    /// Whether it went on beside the kernels.
    pub is_beside: bool,
}

/// One device's call.
pub struct Run<'a> {
    pub timings: &'a Timings,
    /// When it began, in microseconds.
    pub began: f64,
    pub kernels: &'a [String],
}

impl<'a> Run<'a> {
    fn time(&self, span: &Range<Duration>) -> Range<f64> {
        self.began + micros(span.start)..self.began + micros(span.end)
    }

    /// While the messages of `comm_step` were being waited for or moved.
    fn travel(&self, comm_step: &CommStep) -> Range<f64> {
        self.time(comm_step.beside.as_ref().unwrap_or(&comm_step.span))
    }

    /// `ready` says of each communication step when all who take part had come.
    fn spans(&self, ready: &[f64]) -> Vec<Span<'a>> {
        let Timings { kernels, comm_steps, .. } = self.timings;
        let mut spans = Vec::new();
        let mut add = |activity, name, time: Range<f64>, is_beside| {
            spans.extend((time.start < time.end).then_some(Span {
                activity,
                name,
                time,
                is_beside,
            }))
        };
        for (span, name) in kernels.iter().zip(self.kernels) {
            add(Activity::Compute, &name[..], self.time(span), false);
        }
        // The part of a communication step's travel that lies `within`.
        let mut travel = |at: usize, within: Range<f64>, is_beside| {
            let (whole, name) = (self.travel(&comm_steps[at]), &comm_steps[at].label[..]);
            let (start, end) = (whole.start.max(within.start), whole.end.min(within.end));
            add(Activity::Waiting, name, start..ready[at].min(end), is_beside);
            add(Activity::Transfer, name, ready[at].max(start)..end, is_beside);
        };
        let mut awaited = 0;
        for (at, comm_step) in comm_steps.iter().enumerate() {
            let Some(count) = comm_step.awaits else {
                travel(at, self.travel(comm_step), comm_step.beside.is_some());
                continue;
            };
            for earlier in (awaited..count).filter(|&index| comm_steps[index].beside.is_some()) {
                travel(earlier, self.time(&comm_step.span), false);
            }
            awaited = count;
        }
        spans
    }
}

pub fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

/// The spans of each run. The k-th communication step of one rank with another is the other's k-th
/// with it.
pub fn spans<'a>(runs: &[Run<'a>]) -> Vec<Vec<Span<'a>>> {
    let mut arrivals: HashMap<_, VecDeque<f64>> = HashMap::new();
    for run in runs {
        for comm_step in &run.timings.comm_steps {
            for &peer in &comm_step.ranks {
                arrivals
                    .entry((run.timings.rank, peer))
                    .or_default()
                    .push_back(run.travel(comm_step).start);
            }
        }
    }
    let of_run = |run: &Run<'a>| {
        let ready = |comm_step: &CommStep| {
            let arrival = |&peer: &usize| arrivals.get_mut(&(peer, run.timings.rank))?.pop_front();
            comm_step.ranks.iter().filter_map(arrival).fold(f64::MIN, f64::max)
        };
        run.spans(&run.timings.comm_steps.iter().map(ready).collect::<Vec<_>>())
    };
    runs.iter().map(of_run).collect()
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::Activity::{Compute, Transfer, Waiting};
    use super::*;

    #[test]
    fn a_comm_step_is_waiting_until_the_last_has_come_and_a_wait_shows_what_it_is_for() {
        let span =
            |range: Range<u64>| Duration::from_secs(range.start)..Duration::from_secs(range.end);
        let comm_step = |ranks: &[usize], held, beside: Option<_>, awaits| CommStep {
            label: "sum".into(),
            ranks: ranks.into(),
            span: span(held),
            beside: beside.map(span),
            awaits,
        };
        let timings = |rank, kernel, comm_steps| Timings {
            rank,
            began: SystemTime::now(),
            total: Duration::from_secs(9),
            kernels: vec![span(kernel)],
            comm_steps,
        };
        let overlapping =
            vec![comm_step(&[0, 1], 0..0, Some(0..9), None), comm_step(&[], 4..9, None, Some(1))];
        let all = [
            timings(0, 0..4, overlapping),
            timings(1, 0..6, vec![comm_step(&[0, 1], 6..9, None, None)]),
        ];
        let kernels = &["dot".to_owned()];
        let spans = spans(&all.each_ref().map(|timings| Run { timings, began: 0.0, kernels }));
        let brief = |span: &Span| {
            (span.activity, span.time.start / 1e6..span.time.end / 1e6, span.is_beside)
        };
        assert_eq!(
            Vec::from_iter(spans[0].iter().map(brief)),
            [
                (Compute, 0.0..4.0, false),
                (Waiting, 0.0..6.0, true),
                (Transfer, 6.0..9.0, true),
                (Waiting, 4.0..6.0, false),
                (Transfer, 6.0..9.0, false)
            ]
        );
        assert_eq!(
            Vec::from_iter(spans[1].iter().map(brief)),
            [(Compute, 0.0..6.0, false), (Transfer, 6.0..9.0, false)]
        );
    }
}
