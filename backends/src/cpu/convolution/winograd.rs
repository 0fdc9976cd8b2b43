//! The method for 3×3 windows a step apart, with 16 products for 2×2 windows rather than 36.
//!
//! Such windows form a *patch*. Blocks of the patches, the channels and the columns are transformed
//! to sixteen matrices for each tensor, those are multiplied, and the results transformed back.
//! The transforms subtract, so a sum with an infinite term may come out as NaN. They
//! also widen bf16, so that it is no slower than f32 where no instruction multiplies it.

use std::array::from_fn;
use std::ops::Range;

use hetr_graph::{DType, Kind};

use super::correlation::{Correlation, Sweep, Tensor};
use super::tiles::{MAX_WIDTH, Rows, STEPS_PER_PREFETCH, Tile, Tiles};
use super::transforms::{POINT_STRIDE, POINTS, Transform, Transforms};
use super::{Finish, Method, Plan};
use crate::cpu::convert::Converter;
use crate::cpu::epilogue::{self, ROWS_AT_ONCE};
use crate::cpu::grid::{Scattered, parts, unravel};
use crate::cpu::kernel::{Context, Target};
use crate::cpu::matmul::{Ahead, TILE_ROWS, row_tiles};
use crate::cpu::matrix::Matrix;

/// The most rows and columns of a point's matrix, and the stride of its rows.
const SIDE: usize = MAX_WIDTH;
const TAPS: usize = 9;
/// With fewer of either, the transforms take about as long as they save.
const MIN_CHANNELS: usize = 24;
const MIN_PATCHES: usize = 32;
/// With this many blocks to a slice, transforming its sums back costs little.
const BLOCKS_PER_SLICE: usize = 4;

const fn multiples(of: usize) -> [usize; SIDE] {
    let (mut table, mut at) = ([0; SIDE], 0);
    while at < SIDE {
        table[at] = at * of;
        at += 1;
    }
    table
}

/// The offsets of the rows and of the columns in a point's matrix.
static ROWS: [usize; SIDE] = multiples(SIDE);
static COLUMNS: [usize; SIDE] = multiples(1);
/// What padding reads as.
static ZEROS: [f32; SIDE] = [0.0; SIDE];

/// A thread's scratch: the points of each tensor.
#[derive(Clone, Copy)]
struct Points {
    /// By patch and channel.
    source: Matrix<f32>,
    /// By channel and column.
    filter: Matrix<f32>,
    /// By patch and column.
    output: Matrix<f32>,
}

impl Points {
    const LEN: usize = POINTS * POINT_STRIDE;

    fn new(scratch: *mut u8) -> Self {
        let start = |number: usize| scratch.cast::<f32>().wrapping_add(number * Self::LEN);
        let [source, filter, output] = from_fn(|number| Matrix::row_major(start(number), SIDE));
        Self { source, filter, output }
    }

    /// Room for a tap of the filter, while the source's points are not in use.
    fn tap(self, tap: usize) -> Matrix<f32> {
        self.source.skip(0, tap * POINT_STRIDE)
    }
}

/// The source or the output, from one channel on.
#[derive(Clone, Copy)]
struct Image {
    start: *mut f32,
    /// The bytes of an element.
    size: usize,
    /// Between images, lines and pixels.
    strides: [usize; 3],
    /// Down and across: the first pixel of the first patch, and how many pixels there are.
    first: [isize; 2],
    lens: [usize; 2],
}

impl Image {
    fn at(&self, offset: usize) -> *mut f32 {
        self.start.wrapping_byte_add(offset.wrapping_mul(self.size))
    }

    /// The offsets of the square of `N` pixels that starts at a patch. `None` is outside the image.
    #[inline(always)]
    fn square<const N: usize>(&self, [image, y, x]: [usize; 3]) -> [Option<usize>; N] {
        let side = const { N.isqrt() };
        let along = |axis: usize, at: usize| {
            let at = at.wrapping_add_signed(self.first[axis]);
            (at < self.lens[axis]).then(|| at * self.strides[axis + 1])
        };
        from_fn(|at| {
            Some(
                image * self.strides[0]
                    + along(0, 2 * y + at / side)?
                    + along(1, 2 * x + at % side)?,
            )
        })
    }
}

pub struct Winograd {
    transforms: Transforms,
    /// Those that read the source, the filter and the output's gradient.
    to_points: [Transform; 3],
    widen_filter: Converter,
    /// Down and across.
    sweeps: [Sweep; 2],
    /// The images, and the patches down and across each.
    patches: [usize; 3],
    /// The most patches of a block.
    block: usize,
}

impl Winograd {
    /// `None` unless it suits the convolution, and is faster.
    pub fn new(correlation: &Correlation, rounds_weights: bool, target: Target) -> Option<Self> {
        let Correlation { source, filter, output, channels, columns, window_steps, .. } =
            correlation;
        let [batch, z, y, x] = correlation.largest();
        let is_flat = (z.len, z.windows, z.taps, z.first) == (1, 1, 1, 0);
        let is_dense =
            |sweep: Sweep| (sweep.taps, sweep.stride, sweep.dilation) == (3, 1, 1) && sweep.len > 0;
        let patches = [batch.windows, y.windows.div_ceil(2), x.windows.div_ceil(2)];
        let count: usize = patches.iter().product();
        let suits = is_flat
            && [y, x].into_iter().all(is_dense)
            && source.view.dtype.kind() == Kind::Float
            && window_steps.iter().all(|&step| step == 1)
            && (source.channel, output.column, correlation.is_lanewise) == (1, 1, false);
        // Patches at an odd edge are partly wasted.
        let pays = *channels.min(columns) >= MIN_CHANNELS
            && count >= MIN_PATCHES
            && 8 * count <= 3 * batch.windows * y.windows * x.windows;
        (suits && pays).then(|| {
            let block = count.div_ceil(count.div_ceil(SIDE)).next_multiple_of(TILE_ROWS).min(SIDE);
            let transforms: Transforms = target.instructions.specialise();
            let [source, output] = [source, output].map(|tensor| tensor.view.dtype);
            let to_points = [
                (transforms.source)(source),
                (transforms.filter)(rounds_weights),
                (transforms.output_grad)(output),
            ];
            let widen_filter = Converter::new(target.instructions, filter.view.dtype, DType::F32);
            Self { transforms, to_points, widen_filter, sweeps: [y, x], patches, block }
        })
    }

    fn blocks(&self) -> usize {
        self.patches.iter().product::<usize>().div_ceil(self.block)
    }

    /// The indices of a block's patches.
    fn patches(&self, block: usize) -> impl ExactSizeIterator<Item = [usize; 3]> {
        let (first, count) = (block * self.block, self.patches.iter().product::<usize>());
        let mut next = unravel(first, self.patches);
        (first..count.min(first + self.block)).map(move |_| {
            let index @ [image, y, x] = next;
            next = match [y + 1 < self.patches[1], x + 1 < self.patches[2]] {
                [_, true] => [image, y, x + 1],
                [true, _] => [image, y + 1, 0],
                _ => [image + 1, 0, 0],
            };
            index
        })
    }

    fn image(tensor: &Tensor, start: *mut f32, first: [isize; 2], lens: [usize; 2]) -> Image {
        Image {
            start,
            size: tensor.view.dtype.size(),
            strides: [0, 2, 3].map(|axis| tensor.axes[axis]),
            first,
            lens,
        }
    }

    fn source(&self, plan: &Plan, context: &Context, set: usize, channel: usize) -> Image {
        let tensor = &plan.correlation.source;
        let start =
            tensor.start(context, set, 0).wrapping_byte_add(channel * tensor.view.dtype.size());
        Self::image(
            tensor,
            start,
            self.sweeps.map(|sweep| sweep.first),
            self.sweeps.map(|sweep| sweep.len),
        )
    }

    fn output(&self, plan: &Plan, context: &Context, set: usize, panel: usize) -> Image {
        let tensor = &plan.correlation.output;
        let start = tensor.start(context, set, panel * plan.width);
        Self::image(tensor, start, [0, 0], self.sweeps.map(|sweep| sweep.windows))
    }

    /// Adds roughly what a block covers of `len` channels of an image.
    fn push(&self, ahead: &mut Ahead<f32>, image: Image, block: usize, len: usize) {
        let [number, y, _] = unravel(block * self.block, self.patches);
        let offset = number
            .wrapping_mul(image.strides[0])
            .wrapping_add(image.strides[1].wrapping_mul(2 * y));
        let pixels = 4 * self.block + 2 * image.lens[1].min(self.block);
        let pixel = image.strides[2].wrapping_mul(image.size);
        ahead.push_bytes(
            Matrix::new(image.at(offset).cast(), pixel, image.size),
            [pixels, len],
            image.size,
        );
    }

    /// Transforms a block's squares of `N` pixels to `points`. They must have `len` channels.
    unsafe fn gather<const N: usize>(
        &self,
        transform: Transform,
        (image, block, len): (Image, usize, usize),
        points: Matrix<f32>,
    ) {
        for (row, patch) in self.patches(block).enumerate() {
            let square = image.square::<N>(patch).map(|offset| match offset {
                Some(offset) => image.at(offset),
                None => ZEROS.as_ptr().cast_mut(),
            });
            // SAFETY: each pixel is in the image or is zeros, and is only read.
            unsafe { transform(&square, points.at(row, 0), len) };
        }
    }

    /// Transforms the output's points back to a block of `image`, which must have `len` channels. An
    /// epilogue gets them where the source's points were.
    unsafe fn scatter(
        &self,
        (image, block, len): (Image, usize, usize),
        points: Points,
        mut finish: Option<&mut Finish>,
    ) {
        let (mut offsets, mut count, patches) = ([0; ROWS_AT_ONCE], 0, self.patches(block));
        let (last, staged) = (patches.len() - 1, points.source);
        for (row, patch) in patches.enumerate() {
            let square = image.square::<4>(patch).map(|offset| match (offset, &finish) {
                (None, _) => staged.at(ROWS_AT_ONCE, 0),
                (Some(offset), None) => image.at(offset),
                (Some(offset), Some(_)) => {
                    (offsets[count], count) = (offset, count + 1);
                    staged.at(count - 1, 0)
                }
            });
            // SAFETY: each pixel is in the image or in the scratch.
            unsafe {
                (self.transforms.output)(&square, points.output.at(row, 0), len);
                if let Some(Finish(epilogue)) =
                    finish.as_mut().filter(|_| count + 4 > ROWS_AT_ONCE || row == last)
                {
                    let first = (image.start.addr() - epilogue.result.addr()) / image.size;
                    let offsets = &offsets[..std::mem::take(&mut count)];
                    epilogue.apply(epilogue::Rows { first, offsets, columns: len }, Some(staged));
                }
            }
        }
    }

    /// Transforms some channels of `filter`, which must have them and the `columns`, to its points.
    unsafe fn transform_filter(
        &self,
        plan: &Plan,
        filter: Scattered,
        (channels, columns): (&Range<usize>, usize),
        points: Points,
    ) {
        // SAFETY: the caller vouches for the filter, and the source's points hold any block.
        unsafe {
            let together = all_taps(plan, filter, channels.start).map(|from| {
                (self.widen_filter.copy)(
                    points.source.bytes(),
                    from,
                    TAPS * channels.len(),
                    columns,
                );
                Matrix::row_major(points.source.start, TAPS * SIDE)
            });
            let taps: [_; TAPS] = from_fn(|number| {
                if let Some(together) = together {
                    return together.skip(0, number * SIDE);
                }
                let from = tap(plan, filter, number, channels.start);
                if filter.column_stride == 1 && self.widen_filter.keeps_bits {
                    return from.words();
                }
                (self.widen_filter.copy)(points.tap(number).bytes(), from, channels.len(), columns);
                points.tap(number)
            });
            for row in 0..channels.len() {
                self.to_points[1](
                    &taps.map(|tap| tap.at(row, 0)),
                    points.filter.at(row, 0),
                    columns,
                );
            }
        }
    }
}

/// One tap of a panel of the filter, by channel from `channel` on and by column.
fn tap(plan: &Plan, filter: Scattered, tap: usize, channel: usize) -> Matrix<u8> {
    let Correlation { channels, is_channel_major, filter: ref tensor, .. } = plan.correlation;
    let run = |row: usize| filter.run_of_bytes(filter.rows.offset(row), tensor.view.dtype.size());
    match is_channel_major {
        true => Matrix {
            row_stride: tensor.channel.wrapping_mul(tensor.view.dtype.size()),
            ..run(channel * TAPS + tap)
        },
        false => run(tap * channels + channel),
    }
}

/// All taps from this channel on as one matrix, if each channel's follow each other.
fn all_taps(plan: &Plan, filter: Scattered, channel: usize) -> Option<Matrix<u8>> {
    let is_one_run = plan.correlation.is_channel_major && filter.rows.is_one_run();
    let size = plan.correlation.filter.view.dtype.size();
    is_one_run.then(|| filter.run_of_bytes(filter.rows.offset(channel * TAPS), size))
}

/// `out = lhs * rhs`, or `out += lhs * rhs`, at every point.
struct Gemms<'a> {
    out: Matrix<f32>,
    /// The first element, and the offsets of the rows and of the columns.
    lhs: (*mut f32, &'a [usize], &'a [usize]),
    rhs: Matrix<f32>,
    columns: usize,
    accumulate: bool,
}

impl Gemms<'_> {
    /// The matrices are those of a thread's [`Points`]. It prefetches all that is `ahead`.
    unsafe fn compute(&self, tiles: &Tiles, mut ahead: impl Iterator<Item = Ahead<f32>>) {
        let (&Self { out, lhs: (lhs, lhs_rows, steps), rhs, accumulate, .. }, mut current) =
            (self, Ahead::nothing());
        let count = steps.len() / STEPS_PER_PREFETCH;
        for point in (0..POINTS).map(|point| point * POINT_STRIDE) {
            for column in (0..self.columns).step_by(tiles.width) {
                let columns = tiles.width.min(self.columns - column);
                let routines = &tiles.broadcast[columns.div_ceil(tiles.lanes) - 1];
                for rows in row_tiles(lhs_rows.len(), TILE_ROWS) {
                    let lines = current.take(count).or_else(|| {
                        current = ahead.next()?;
                        current.take(count)
                    });
                    let tile = Tile {
                        out: Rows {
                            start: out.at(0, point + column),
                            offsets: &ROWS[rows.clone()],
                        },
                        lhs: Rows {
                            start: lhs.wrapping_add(point),
                            offsets: &lhs_rows[rows.clone()],
                        },
                        steps,
                        rhs: rhs.skip(0, point + column),
                        columns,
                        accumulate,
                        ahead: lines.unwrap_or((lhs, 0)),
                        lead: 0,
                    };
                    // SAFETY: the tile is within the matrices, and the routine has its extent.
                    unsafe { routines[rows.len() - 1](&tile) };
                }
            }
        }
    }
}

impl Method for Winograd {
    fn most_slices(&self) -> usize {
        self.blocks().div_ceil(BLOCKS_PER_SLICE)
    }

    fn scratch_bytes(&self, _: &Plan) -> usize {
        3 * Points::LEN * size_of::<f32>()
    }

    unsafe fn sum_over_taps(&self, plan: &Plan, context: &Context) {
        let Correlation { sets, channels: depth, .. } = plan.correlation;
        let counts = [sets, plan.panels, self.blocks()];
        // SAFETY: tasks have disjoint outputs in checked views, and the scratch is the thread's.
        context.share(counts.iter().product(), plan.cycles, |scratch, tasks| unsafe {
            let (points, mut held) = (Points::new(scratch), None);
            let mut finish = plan.finish(context, scratch);
            for task in tasks {
                let [set, panel, block] = unravel(task, counts);
                let (filter, columns) = (plan.filter(context, set, panel), plan.columns(panel));
                let output = self.output(plan, context, set, panel);
                for channels in parts(depth, SIDE) {
                    let key = [set, panel, channels.start];
                    if held.replace(key) != Some(key) {
                        self.transform_filter(plan, filter, (&channels, columns), points);
                    }
                    let source = self.source(plan, context, set, channels.start);
                    self.gather::<16>(
                        self.to_points[0],
                        (source, block, channels.len()),
                        points.source,
                    );

                    let is_last = channels.end == depth;
                    let [set, panel, block_after] = unravel(task + usize::from(is_last), counts);
                    let (mut pixels, channel) = (Ahead::nothing(), channels.end % depth);
                    if is_last {
                        self.push(&mut pixels, output, block, columns);
                    }
                    let source = self.source(plan, context, set, channel);
                    self.push(&mut pixels, source, block_after, channels.len());
                    let filter = plan.filter(context, set, panel);
                    let together = all_taps(plan, filter, channel);
                    let parts = if together.is_some() { 1 } else { TAPS };
                    let taps = (0..parts).filter(|_| key != [set, panel, channel]).map(|number| {
                        let mut ahead = Ahead::nothing();
                        let part = together.unwrap_or_else(|| tap(plan, filter, number, channel));
                        ahead.push_bytes(
                            part,
                            [channels.len() * TAPS / parts, columns],
                            self.widen_filter.sizes[0],
                        );
                        ahead
                    });
                    let rows = &ROWS[..self.patches(block).len()];
                    let lhs = (points.source.start, rows, &COLUMNS[..channels.len()]);
                    let (out, rhs, accumulate) = (points.output, points.filter, channels.start > 0);
                    Gemms { out, lhs, rhs, columns, accumulate }
                        .compute(&plan.tiles, std::iter::once(pixels).chain(taps));
                }

                self.scatter((output, block, columns), points, finish.as_mut());
            }
        });
    }

    unsafe fn sum_over_windows(&self, plan: &Plan, context: &Context) {
        let Correlation { sets, channels: depth, .. } = plan.correlation;
        let (counts, blocks) = ([plan.slices, sets, plan.panels], self.blocks());
        // SAFETY: the tasks have disjoint results in checked views or in the shared scratch.
        context.share(counts.iter().product(), plan.cycles, |scratch, tasks| unsafe {
            let points = Points::new(scratch);
            for index @ [slice, set, panel] in tasks.map(|task| unravel(task, counts)) {
                let blocks = slice * blocks / plan.slices..(slice + 1) * blocks / plan.slices;
                let (output, columns) =
                    (self.output(plan, context, set, panel), plan.columns(panel));
                for channels in parts(depth, SIDE) {
                    let (source, len) =
                        (self.source(plan, context, set, channels.start), channels.len());
                    for block in blocks.clone() {
                        self.gather::<16>(self.to_points[0], (source, block, len), points.source);
                        self.gather::<4>(
                            self.to_points[2],
                            (output, block, columns),
                            points.output,
                        );
                        let mut ahead = Ahead::nothing();
                        self.push(&mut ahead, source, block + 1, len);
                        self.push(&mut ahead, output, block + 1, columns);
                        let steps = &ROWS[..self.patches(block).len()];
                        let lhs = (points.source.start, &COLUMNS[..len], steps);
                        let (out, rhs, accumulate) =
                            (points.filter, points.output, block > blocks.start);
                        Gemms { out, lhs, rhs, columns, accumulate }
                            .compute(&plan.tiles, std::iter::once(ahead));
                    }

                    for row in 0..len {
                        let taps: [_; TAPS] = from_fn(|tap| points.tap(tap).at(row, 0));
                        (self.transforms.filter_grad)(&taps, points.filter.at(row, 0), columns);
                    }
                    let sums = plan.slice_sums(context, index);
                    for number in 0..TAPS {
                        let to = tap(plan, sums, number, channels.start);
                        (plan.tiles.copy)(to.words(), points.tap(number), len, columns);
                    }
                }
            }
        });
    }
}
