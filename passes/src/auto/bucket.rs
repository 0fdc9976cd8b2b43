//! A token bucket, by which routers, clouds and `tc` shape a link.

use super::Link;

/// What a transfer takes, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// At the link's bandwidth, and at its peak.
    pub steady: f64,
    pub at_peak: f64,
    /// The part of `steady` for which its bytes fill the link.
    pub wire: f64,
    /// The link's [`burst`](Link::burst).
    pub burst: f64,
}

impl Cost {
    /// Of `bytes` on `link`, without its latency.
    pub fn of(link: Link, bytes: f64) -> Self {
        let wire = bytes / link.bandwidth;
        Self { steady: wire, at_peak: bytes / link.peak, wire, burst: link.burst }
    }
}

/// One direction of a link.
#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    /// The seconds of bandwidth that it had saved `at` the end of its last transfer.
    credit: f64,
    at: f64,
    /// For how long it has been full in this call. Call after call, none can be shorter.
    pub busy: f64,
}

impl Bucket {
    pub const FULL: Self = Self { credit: f64::INFINITY, at: 0.0, busy: 0.0 };

    /// The time of a transfer that begins at `start`.
    pub fn spend(&mut self, start: f64, cost: Cost) -> f64 {
        if cost.wire <= 0.0 {
            return cost.steady;
        }
        let credit = (self.credit + (start - self.at).max(0.0)).min(cost.burst);
        let time = cost.at_peak.max(cost.steady - credit);
        *self = Self {
            credit: credit + time - cost.wire,
            at: start + time,
            busy: self.busy + cost.wire,
        };
        time
    }

    /// As the next call finds it, if this one has taken `time`.
    pub fn after(self, time: f64) -> Self {
        Self { credit: self.credit + (time - self.at).max(0.0), ..Self::FULL }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_spent_once_and_saved_up_again() {
        let link = Link { latency: 0.0, bandwidth: 100.0, burst: 2.0, peak: f64::INFINITY };
        let mut bucket = Bucket::FULL;
        let times = [(0.0, 150.0), (0.0, 150.0), (2.0, 300.0), (100.0, 300.0)]
            .map(|(start, bytes)| bucket.spend(start, Cost::of(link, bytes)));
        assert_eq!(times, [0.0, 1.0, 2.0, 1.0]);
    }
}
