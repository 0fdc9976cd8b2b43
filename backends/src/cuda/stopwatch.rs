//! Times the kernels of one run by the GPU's clock.

use std::ops::Range;
use std::time::Instant;

use super::driver::Context;
use super::render::Command;
use super::stream::{Event, Stream};
use crate::Error;

pub struct Stopwatch<'a> {
    context: Context,
    start: (Instant, Event),
    /// The end of each command, or else the start of the next.
    laps: Vec<(Event, Option<&'a Command>)>,
}

impl<'a> Stopwatch<'a> {
    /// `stream` is idle.
    pub fn start(context: Context, stream: &Stream) -> Result<Self, Error> {
        let event = Event::new(context, true)?;
        stream.record(&event)?;
        Ok(Self { context, start: (Instant::now(), event), laps: Vec::new() })
    }

    pub fn lap(&mut self, stream: &Stream, command: Option<&'a Command>) -> Result<(), Error> {
        let event = Event::new(self.context, true)?;
        stream.record(&event)?;
        self.laps.push((event, command));
        Ok(())
    }

    /// When each of the program's `kernels` ran. Those of one launch share its time by their blocks.
    pub fn read(self, kernels: usize) -> Result<Vec<Range<Instant>>, Error> {
        let (start, mut times) = (self.start.0, vec![None::<Range<Instant>>; kernels]);
        let mut now = start;
        for (event, command) in &self.laps {
            let end = now.max(start + event.since(&self.start.1)?);
            let whole = end - now;
            for &(kernel, share) in command.iter().flat_map(|command| &command.kernels) {
                let part = whole.mul_f32(share);
                times[kernel].get_or_insert(now..now).end += part;
                now += part;
            }
            now = end;
        }
        Ok(times.into_iter().map(|time| time.unwrap_or(start..start)).collect())
    }
}
