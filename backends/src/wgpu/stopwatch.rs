//! Times the dispatches of one run by the device's clock.

use std::ops::Range;
use std::time::{Duration, Instant};

use wgpu::{
    Buffer, BufferDescriptor, BufferUsages, ComputePassTimestampWrites, Features, QuerySet,
    QuerySetDescriptor, QueryType,
};

use super::context::Context;
use super::memory::Pages;
use super::recorder::MAX_DISPATCHES;
use crate::Error;

const STAMPS: usize = 2 * MAX_DISPATCHES;

pub struct Stopwatch {
    queries: QuerySet,
    resolved: Buffer,
    readable: Pages,
    /// The kernel of each dispatch that has not been read yet.
    laps: Vec<Option<usize>>,
    start: Instant,
    times: Vec<Option<Range<Instant>>>,
}

impl Stopwatch {
    /// For a program of so many kernels, if the device has a clock.
    pub fn new(
        context @ Context { device, .. }: &Context,
        kernels: usize,
    ) -> Result<Option<Self>, Error> {
        if !device.features().contains(Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let queries = device.create_query_set(&QuerySetDescriptor {
            label: None,
            ty: QueryType::Timestamp,
            count: STAMPS as u32,
        });
        let (size, usage) =
            (8 * STAMPS as u64, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
        let resolved = device.create_buffer(&BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        });
        let (readable, times) = (Pages::readable(context, 8 * STAMPS)?, vec![None; kernels]);
        Ok(Some(Self {
            queries,
            resolved,
            readable,
            laps: Vec::new(),
            start: Instant::now(),
            times,
        }))
    }

    /// For the pass of the next dispatch.
    pub fn lap(&mut self, kernel: Option<usize>) -> ComputePassTimestampWrites<'_> {
        let first = 2 * self.laps.len() as u32;
        self.laps.push(kernel);
        ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        }
    }

    /// Waits for the dispatches of a submission that was made at this time.
    pub fn read(&mut self, context: &Context, mut now: Instant) -> Result<(), Error> {
        let mut stamps = vec![[0u64; 2]; self.laps.len()];
        if stamps.is_empty() {
            return Ok(());
        }
        let (mut encoder, bytes) =
            (context.device.create_command_encoder(&Default::default()), size_of_val(&stamps[..]));
        encoder.resolve_query_set(&self.queries, 0..2 * stamps.len() as u32, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, self.readable.page(0), 0, bytes as u64);
        context.queue.submit([encoder.finish()]);
        self.readable.receive(
            context,
            self.readable.request(bytes),
            bytemuck::cast_slice_mut(&mut stamps),
            &mut || false,
        )?;
        let (tick, mut last) = (f64::from(context.queue.get_timestamp_period()), 0);
        for (kernel, [start, end]) in self.laps.drain(..).zip(stamps) {
            let time =
                Duration::from_nanos((end.saturating_sub(start.max(last)) as f64 * tick) as u64);
            kernel
                .into_iter()
                .for_each(|kernel| self.times[kernel].get_or_insert(now..now).end += time);
            (now, last) = (now + time, end);
        }
        Ok(())
    }

    pub fn times(self) -> impl Iterator<Item = Range<Instant>> {
        self.times.into_iter().map(move |time| time.unwrap_or(self.start..self.start))
    }
}
