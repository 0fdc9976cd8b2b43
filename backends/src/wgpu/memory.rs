//! Memory of any size, as *pages* that are no larger than a binding.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use wgpu::{Buffer, BufferDescriptor, BufferUsages, CommandEncoder, MapMode};

use super::context::{Context, IsAborted, explain};
use crate::Error;

/// Copies start and end at multiples of this.
pub const WORD: usize = wgpu::COPY_BUFFER_ALIGNMENT as usize;
/// The widest cell that a shader reads.
const CELL: usize = 16;
/// How much of a variable is on its way at a time.
const CHUNK: usize = if cfg!(test) { 1 << 16 } else { 32 << 20 };

pub struct Pages {
    buffers: Vec<Buffer>,
    pub len: usize,
    page_bytes: usize,
    /// The count of the device's bytes, and its own part of that.
    counted: (Arc<AtomicUsize>, usize),
}

/// Bytes that the device is handing to the host.
pub struct Arrival(Vec<Arc<OnceLock<bool>>>);

impl Pages {
    /// Zeros, for shaders.
    pub fn new(context: &Context, len: usize) -> Result<Self, Error> {
        // A driver may take more than it has, and then page or kill the process.
        if len > context.free() {
            return Err(context.no_room_for(len));
        }
        let mut pages = Self::of(
            context,
            len,
            BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
        )?;
        context.used.fetch_add(len, Ordering::Relaxed);
        pages.counted.1 = len;
        Ok(pages)
    }

    /// For the host to read.
    pub fn readable(context: &Context, len: usize) -> Result<Self, Error> {
        Self::of(context, len, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    fn of(context: &Context, len: usize, usage: BufferUsages) -> Result<Self, Error> {
        let (page_bytes, padded) = (context.target.page_bytes, len.max(1).next_multiple_of(CELL));
        let page = |start: usize| {
            let size = page_bytes.min(padded - start) as u64;
            let descriptor =
                BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
            context.attempt(|| context.device.create_buffer(&descriptor)).map_err(|error| {
                match error {
                    // Other programs hold some, or the driver has limits of its own.
                    wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory(len),
                    other => Error::Wgpu(explain(&other)),
                }
            })
        };
        let buffers = (0..padded).step_by(page_bytes).map(page).collect::<Result<_, _>>();
        context.poll()?;
        Ok(Self { buffers: buffers?, len, page_bytes, counted: (context.used.clone(), 0) })
    }

    pub fn page(&self, number: usize) -> &Buffer {
        &self.buffers[number]
    }

    /// Each page that `bytes` touch, with its part of them and how many come before that.
    fn parts(&self, bytes: Range<usize>) -> impl Iterator<Item = (&Buffer, Range<u64>, usize)> {
        let size = self.page_bytes;
        (bytes.start / size..bytes.end.div_ceil(size)).filter_map(move |page| {
            let [start, end] = [bytes.start.max(page * size), bytes.end.min((page + 1) * size)];
            let within = (start - page * size) as u64..(end - page * size) as u64;
            (start < end).then(|| (&self.buffers[page], within, start - bytes.start))
        })
    }

    /// Happens ahead of the next submission. It starts at a word, and the rest of its last is cleared.
    pub fn write(&self, context: &Context, start: usize, bytes: &[u8]) {
        let (words, rest) = bytes.split_at(bytes.len() / WORD * WORD);
        for (page, within, before) in self.parts(start..start + words.len()) {
            context.queue.write_buffer(page, within.start, &words[before..][..within.count()]);
        }
        if !rest.is_empty() {
            self.write(context, start + words.len(), &[rest, &[0; WORD][rest.len()..]].concat());
        }
    }

    /// Copies whole words to `to`, from `start` on.
    pub fn copy(&self, encoder: &mut CommandEncoder, bytes: Range<usize>, to: &Self, start: usize) {
        for (from, within, before) in self.parts(bytes) {
            for (page, part, more) in
                to.parts(start + before..start + before + within.clone().count())
            {
                encoder.copy_buffer_to_buffer(
                    from,
                    within.start + more as u64,
                    page,
                    part.start,
                    part.end - part.start,
                );
            }
        }
    }

    /// Asks for its first words, once what has been submitted so far has written them.
    pub fn request(&self, len: usize) -> Arrival {
        let request = |(page, within, _): (&Buffer, Range<u64>, usize)| {
            let outcome = Arc::<OnceLock<bool>>::default();
            let own = outcome.clone();
            page.map_async(MapMode::Read, within, move |result| _ = own.set(result.is_ok()));
            outcome
        };
        Arrival(self.parts(0..len).map(request).collect())
    }

    /// Waits for as many bytes as `to` has room for.
    pub fn receive(
        &self,
        context: &Context,
        Arrival(all): Arrival,
        to: &mut [u8],
        is_aborted: IsAborted,
    ) -> Result<(), Error> {
        let mut outcome = context.wait(|| all.iter().all(|page| page.get().is_some()), is_aborted);
        for (page, within, before) in self.parts(0..to.len().next_multiple_of(WORD)) {
            outcome = outcome.and_then(|()| {
                let bytes =
                    page.get_mapped_range(within).map_err(|error| Error::Wgpu(explain(&error)))?;
                let len = bytes.len().min(to.len() - before);
                to[before..][..len].copy_from_slice(&bytes[..len]);
                Ok(())
            });
            _ = context.attempt(|| page.unmap());
        }
        outcome
    }

    /// The bytes from a word on, once earlier work is done.
    pub fn read(&self, context: &Context, start: usize, to: &mut [u8]) -> Result<(), Error> {
        let staging = Self::readable(context, to.len().min(CHUNK))?;
        for (first, part) in (start..).step_by(CHUNK).zip(to.chunks_mut(CHUNK)) {
            let (mut encoder, len) = (
                context.device.create_command_encoder(&Default::default()),
                part.len().next_multiple_of(WORD),
            );
            self.copy(&mut encoder, first..first + len, &staging, 0);
            context.queue.submit([encoder.finish()]);
            staging.receive(context, staging.request(len), part, &mut || false)?;
        }
        Ok(())
    }

    /// Replaces all its bytes, and waits.
    pub fn replace(&self, context: &Context, bytes: &[u8]) -> Result<(), Error> {
        (0..).step_by(CHUNK).zip(bytes.chunks(CHUNK)).try_for_each(|(start, part)| {
            self.write(context, start, part);
            context.drain()
        })
    }
}

impl Drop for Pages {
    /// The bind groups of other programs would keep an old arena.
    fn drop(&mut self) {
        self.buffers.iter().for_each(Buffer::destroy);
        self.counted.0.fetch_sub(self.counted.1, Ordering::Relaxed);
    }
}
