//! Pooling and its gradient, with vectors along the channels.
//!
//! Overlapping windows add their gradients in row-major order, and within one task.
#![allow(unsafe_code)]

use std::ops::Range;

use hetr_graph::Reduction;
use hetr_graph::program::{self, BadIndex, View};

use super::kernel::{Context, Nothing, Prepared, Scratch, Target};
use super::simd::{Single, Specialised, Vector, inlined, prefetch};
use crate::window::{Pool, SPACE_AXES, Space};

/// The most channels of a task that may not share its image with others.
const BAND: usize = 128;

pub fn prepare(call: &program::Call, target: Target) -> Box<dyn Prepared> {
    let (pool, input_grad) = Pool::of(call);
    Pooling::prepare(&pool, input_grad, target)
}

/// A line of an image: the pixels along its last axis of space.
#[derive(Clone, Copy)]
struct Line {
    start: *mut f32,
    pixel_stride: usize,
    channel_stride: usize,
}

impl Line {
    #[inline(always)]
    fn at(self, pixel: usize, channel: usize) -> *mut f32 {
        let offset = pixel.wrapping_mul(self.pixel_stride);
        self.start.wrapping_add(offset).wrapping_add(channel.wrapping_mul(self.channel_stride))
    }
}

/// Offsets in the input and in its gradient.
type Offsets = [usize; 2];

/// Windows of one line that have the same elements, since padding cuts them alike.
#[derive(Clone, Copy)]
struct Call<'a> {
    windows: usize,
    channels: usize,
    /// Whether a vector can hold several channels.
    is_contiguous: bool,
    /// From an element to the like one in the next line of windows, which is prefetched.
    lead: Offsets,
    /// Of a window's elements from its pixel in these lines, which have one for each window.
    elements: &'a [Offsets],
    pooled: Line,
    input: Line,
    input_grad: Line,
}

/// The operands must have the call's extent.
type Routine = unsafe fn(&Call);

/// Forward and backward, by reduction.
struct Routines(fn(Reduction) -> [Routine; 2]);

impl Specialised for Routines {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        macro_rules! routines {
            ($identity:expr, $combine:expr, $is_sum:literal) => {
                [
                    // SAFETY: the contract is the same.
                    |call| unsafe { pool::<S>(call, $identity, $combine) },
                    // SAFETY: the contract is the same.
                    |call| unsafe { unpool::<S, $is_sum>(call, $identity, $combine) },
                ]
            };
        }
        Self(|reduction| match reduction {
            Reduction::Sum => routines!(0.0, S::add, true),
            Reduction::Max => routines!(f32::NEG_INFINITY, S::greater, false),
            Reduction::Min => routines!(f32::INFINITY, S::lesser, false),
        })
    }
}

/// The first of a window's elements that is not padding, and how many are not.
fn inside(&Space { len, size, window_axis, .. }: &Space, window: usize) -> (usize, usize) {
    let (first, before) = (window * window_axis.stride, window_axis.padding[0]);
    let taps_before =
        |end: usize| end.saturating_sub(first).div_ceil(window_axis.dilation).min(size);
    let (low, high) = (taps_before(before), taps_before(before + len));
    if low == high { (0, 0) } else { (first + low * window_axis.dilation - before, high - low) }
}

/// Neighbouring windows that have as many elements, a stride apart.
struct Run {
    windows: Range<usize>,
    first: usize,
    elements: usize,
}

fn runs(axis: &Space) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for window in 0..axis.windows {
        let (first, elements) = inside(axis, window);
        let follows = |run: &Run| first == run.first + run.windows.len() * axis.window_axis.stride;
        match runs.last_mut() {
            Some(run) if run.elements == elements && (elements == 0 || follows(run)) => {
                run.windows.end += 1;
            }
            _ => runs.push(Run { windows: window..window + 1, first, elements }),
        }
    }
    runs
}

impl Call<'_> {
    /// Calls `visit` with each window, and the first channel and the lanes of each of its vectors.
    #[inline(always)]
    fn vectors<S: Single>(self, mut visit: impl FnMut(usize, usize, usize)) {
        for window in 0..self.windows {
            if self.is_contiguous {
                S::sweep(self.channels, inlined!(|at, lanes| visit(window, at, lanes)));
            } else {
                (0..self.channels).for_each(inlined!(|channel| visit(window, channel, 1)));
            }
        }
    }

    /// Combines a vector of each element of the window at `start`, which must exist.
    #[inline(always)]
    unsafe fn fold<S: Single>(
        self,
        start: *mut f32,
        lanes: usize,
        mut total: S,
        combine: impl Fn(S, S) -> S,
    ) -> S {
        for &[offset, _] in self.elements {
            prefetch(start.wrapping_add(offset).wrapping_add(self.lead[0]));
            // SAFETY: the caller vouches for the window.
            total = combine(total, unsafe { S::load(start.add(offset), lanes) });
        }
        total
    }
}

#[inline(always)]
unsafe fn pool<S: Single>(&call: &Call, identity: f32, combine: impl Fn(S, S) -> S + Copy) {
    // SAFETY: every position is within the call's extent.
    S::enable(inlined!(move || unsafe {
        call.vectors::<S>(inlined!(|window, channel, lanes| {
            let total =
                call.fold(call.input.at(window, channel), lanes, S::splat(identity), combine);
            total.store(call.pooled.at(window, channel), lanes);
        }));
    }));
}

/// Adds the gradient of each window to the elements that it comes from.
#[inline(always)]
unsafe fn unpool<S: Single, const IS_SUM: bool>(
    &call: &Call,
    identity: f32,
    combine: impl Fn(S, S) -> S + Copy,
) {
    // SAFETY: every position is within the call's extent.
    S::enable(inlined!(move || unsafe {
        call.vectors::<S>(inlined!(|window, channel, lanes| {
            let (input, grad) =
                (call.input.at(window, channel), call.input_grad.at(window, channel));
            let (extreme, zero) = (call.fold(input, lanes, S::splat(identity), combine), S::zero());
            // The gradient that no element has taken yet.
            let mut left = S::load(call.pooled.at(window, channel), lanes);
            for &[offset, grad_offset] in call.elements {
                let (mut share, to) = (left, grad.add(grad_offset));
                prefetch(to.wrapping_add(call.lead[1]));
                if !IS_SUM {
                    let x = S::load(input.add(offset), lanes);
                    share = x.if_nan(left, x.if_equal(extreme, left, zero));
                    left = x.if_nan(zero, x.if_equal(extreme, zero, left));
                }
                S::load(to, lanes).add(share).store(to, lanes);
            }
        }));
    }));
}

struct Pooling {
    pool: Pool,
    input_grad: Option<View>,
    routine: Routine,
    /// Along the last axis of space.
    runs: Vec<Run>,
}

impl Pooling {
    fn prepare(pool: &Pool, input_grad: Option<View>, target: Target) -> Box<dyn Prepared> {
        let [input, pooled] = pool.shapes();
        if (if input_grad.is_some() { input } else { pooled }).contains(&0) {
            return Box::new(Nothing);
        }
        let Routines(routines) = target.instructions.specialise();
        let routine = routines(pool.reduction)[usize::from(input_grad.is_some())];
        Box::new(Self {
            pool: pool.clone(),
            input_grad,
            routine,
            runs: runs(&pool.space[SPACE_AXES - 1]),
        })
    }

    /// The most elements of a window that are not padding.
    fn most_elements(&self) -> usize {
        self.pool.space.iter().map(|axis| axis.size.min(axis.len)).product()
    }

    /// Runs some lines of windows of one image, under the contract of [`Prepared::run`]. For a
    /// gradient they are all its lines.
    unsafe fn run_lines(
        &self,
        context: &Context,
        table: &mut [Offsets],
        image: usize,
        lines: Range<usize>,
        channels: Range<usize>,
    ) {
        let Pool { space: [z, y, x], input, pooled, .. } = &self.pool;
        let grad = self.input_grad.as_ref().unwrap_or(input);
        let offset = |view: &View, at: [usize; SPACE_AXES]| -> usize {
            at.iter().zip(&view.strides[1..]).map(|(at, stride)| at * stride).sum()
        };
        let line = |view: &View, at, step: usize| {
            let (pixel_stride, channel_stride) =
                (view.strides[3].wrapping_mul(step), view.strides[4]);
            let corner = image.wrapping_mul(view.strides[0]).wrapping_add(offset(view, at));
            let start = context.address::<f32>(view).wrapping_add(corner);
            let line = Line { start, pixel_stride, channel_stride };
            Line { start: line.at(0, channels.start), ..line }
        };
        // A line of the gradient is cleared when a window first reaches it, and so is in cache.
        let mut cleared = 0;
        let mut clear_to = |end: usize| {
            for number in (cleared..end).take_while(|_| self.input_grad.is_some()) {
                let line = line(grad, [number / y.len, number % y.len, 0], 1);
                // SAFETY: the line is within the checked view, and this task's.
                unsafe { clear(line, x.len, channels.len()) };
            }
            cleared = cleared.max(end);
        };

        for number in lines {
            let (window_z, window_y) = (number / y.windows, number % y.windows);
            let ((first_z, depth), (first_y, height)) = (inside(z, window_z), inside(y, window_y));
            for run in &self.runs {
                let mut count = 0;
                for at_z in (0..depth).map(|tap| first_z + tap * z.window_axis.dilation) {
                    for at_y in (0..height).map(|tap| first_y + tap * y.window_axis.dilation) {
                        clear_to(at_z * y.len + at_y + 1);
                        for at_x in
                            (0..run.elements).map(|tap| run.first + tap * x.window_axis.dilation)
                        {
                            table[count] =
                                [input, grad].map(|view| offset(view, [at_z, at_y, at_x]));
                            count += 1;
                        }
                    }
                }
                let call = Call {
                    windows: run.windows.len(),
                    channels: channels.len(),
                    is_contiguous: [input, pooled, grad].iter().all(|view| view.strides[4] == 1),
                    lead: [input, grad]
                        .map(|view| view.strides[2].wrapping_mul(y.window_axis.stride)),
                    elements: &table[..count],
                    pooled: line(pooled, [window_z, window_y, run.windows.start], 1),
                    input: line(input, [0; SPACE_AXES], x.window_axis.stride),
                    input_grad: line(grad, [0; SPACE_AXES], x.window_axis.stride),
                };
                // SAFETY: the windows are in the checked views, and what is written is this task's.
                unsafe { (self.routine)(&call) };
            }
        }
        clear_to(z.len * y.len);
    }
}

/// Sets a line to zero. It must have this extent.
unsafe fn clear(line: Line, mut pixels: usize, mut channels: usize) {
    if (line.pixel_stride, line.channel_stride) == (channels, 1) {
        (pixels, channels) = (1, pixels * channels);
    }
    for pixel in 0..pixels {
        // SAFETY: every position is within the extent.
        unsafe {
            match line.channel_stride {
                1 => line.at(pixel, 0).write_bytes(0, channels),
                _ => (0..channels).for_each(|channel| *line.at(pixel, channel) = 0.0),
            }
        }
    }
}

impl Prepared for Pooling {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.most_elements() * size_of::<Offsets>() }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let Pool { batch, space: [z, y, _], channels, .. } = self.pool;
        let (lines, is_gradient) = (z.windows * y.windows, self.input_grad.is_some());
        let parts = if is_gradient { channels.div_ceil(BAND) } else { lines };
        let cycles = self.pool.shapes()[0].iter().product::<usize>() / 4;
        // SAFETY: the contract is the same, tasks write disjoint parts, and any bytes are a table.
        context.share(batch * parts, cycles, |scratch, tasks| unsafe {
            let table = std::slice::from_raw_parts_mut(scratch.cast(), self.most_elements());
            for (image, part) in tasks.map(|task| (task / parts, task % parts)) {
                let (lines, channels) = match is_gradient {
                    true => (0..lines, part * BAND..channels.min((part + 1) * BAND)),
                    false => (part..part + 1, 0..channels),
                };
                self.run_lines(context, table, image, lines, channels);
            }
        });
        Ok(())
    }
}
