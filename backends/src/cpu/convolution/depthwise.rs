//! The output of a convolution with one channel to a group, in any precision.
//!
//! A task is a box of windows, with its channels along the vectors. It reads f32 in place, and widens
//! anything else to a [`Slab`]. Sums of so few bytes are exact in f32.

use std::array::from_fn;
use std::slice::from_raw_parts_mut;

use hetr_graph::DType;
use hetr_graph::program::{BadIndex, Call, View};

use super::correlation::{Correlation, Sweep, Tensor};
use super::depthwise_tile::{Routine, Sums, Tile};
use super::slab::{Slab, Windows};
use super::tiles::MAX_WIDTH;
use crate::cpu::convert::Converter;
use crate::cpu::epilogue::{self, Bound, Epilogue, ROWS_AT_ONCE, Rows};
use crate::cpu::fused::low_precision::{from_bf16, to_bf16};
use crate::cpu::grid::{AXES, Grid, unravel};
use crate::cpu::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use crate::cpu::matmul::TILE_ROWS;
use crate::cpu::matrix::Matrix;
use crate::cpu::packed::MIN_BAND_ROWS;
use crate::cpu::simd::MAX_LANES;
use crate::problem::zero_points;

/// So many products of centred bytes add up to less than 2²⁴.
const MAX_TAPS: usize = 256;
/// The windows of a box. Its slab then fits the second-level cache many times.
const BOX_WINDOWS: usize = 256;

/// Whether it takes a correlation, which is lanewise if it can be.
pub fn suits(correlation @ Correlation { output, .. }: &Correlation) -> bool {
    let taps: usize = correlation.largest().iter().map(|sweep| sweep.taps).product();
    correlation.is_lanewise
        && (correlation.sets, correlation.channels, output.column) == (1, 1, 1)
        && (1..=MAX_TAPS).contains(&taps)
}

struct Depthwise {
    correlation: Correlation,
    /// Of the source and of the filter.
    converters: [Converter; 2],
    zero_points: Option<[View; 2]>,
    rounds_weights: bool,
    epilogue: Epilogue,
    routine: Routine,
    /// Whether tiles read the source itself, and not a slab.
    reads_in_place: bool,
    /// The most columns of a task, and its most windows along each axis.
    width: usize,
    extent: [usize; AXES],
    /// The scratch of the epilogue, the filter, the tables of offsets, the slab and the sums.
    parts: [Part; 5],
    per_thread: usize,
}

pub fn prepare(correlation: Correlation, call: &Call, target: Target) -> Box<dyn Prepared> {
    let (sweeps, columns) = (correlation.largest(), correlation.columns);
    let width = MAX_WIDTH.min(columns.next_multiple_of(MAX_LANES));
    let (mut extent, mut room) = ([1; AXES], BOX_WINDOWS);
    // Threads get whole lines, as in the matmuls before and after.
    let windows: usize = sweeps.iter().map(|sweep| sweep.windows).product();
    if windows >= target.threads * MIN_BAND_ROWS {
        room = room.min(windows.div_ceil(target.threads));
    }
    for axis in (0..AXES).rev() {
        // A box that is a single line would widen each line of the source several times.
        let most = if axis == AXES - 1 && sweeps[axis - 1].windows > 1 {
            room.min(BOX_WINDOWS / 8)
        } else {
            room
        };
        extent[axis] = sweeps[axis].windows.div_ceil(sweeps[axis].windows.div_ceil(most));
        room /= extent[axis];
    }
    let slab = Slab::new(
        &correlation,
        from_fn(|axis| Sweep { windows: extent[axis], ..sweeps[axis] }),
        width,
    );
    let Tensor { view, column, .. } = &correlation.source;
    let reads_in_place = (view.dtype, *column) == (DType::F32, 1)
        && columns.is_multiple_of(MAX_LANES)
        && sweeps.iter().map(|sweep| sweep.taps).product::<usize>() <= u64::BITS as usize;
    let map = Epilogue::of(call, DType::F32, target);
    let has_applied = map.is_some();
    let epilogue = map.unwrap_or_else(|| Epilogue::store(call, DType::F32, target));
    let mut space = Space::default();
    let parts = [
        space.take::<u8>(epilogue.bytes()),
        space.take::<f32>((MAX_TAPS + 1) * MAX_WIDTH),
        space.take::<Tables>(1),
        space.take::<f32>(if reads_in_place { 0 } else { slab.elements() }),
        space.take::<Sums>(ROWS_AT_ONCE / TILE_ROWS),
    ];
    let widen = |view: &View| Converter::new(target.instructions, view.dtype, DType::F32);
    let kernel = Depthwise {
        converters: [&correlation.source.view, &correlation.filter.view].map(widen),
        zero_points: zero_points(call),
        rounds_weights: call.rounds_weights,
        routine: target.instructions.specialise(),
        reads_in_place,
        per_thread: space.bytes,
        correlation,
        epilogue,
        width,
        extent,
        parts,
    };
    epilogue::finished(Box::new(kernel), has_applied, call, target)
}

/// Its unsafe methods have the contract of [`Prepared::run`], and take the thread's scratch.
impl Depthwise {
    /// Widens `columns` of the filter from `first` on. A last row has what each sum starts from, which
    /// makes up for the source's zero point.
    unsafe fn filter(
        &self,
        context: &Context,
        scratch: *mut u8,
        [first, columns]: [usize; 2],
        zeros: [f32; 2],
    ) -> Matrix<f32> {
        let Correlation { filter, .. } = &self.correlation;
        let (taps, size) =
            (self.correlation.tap_rows(&self.correlation.largest()).1, filter.view.dtype.size());
        let to = Matrix::row_major(self.parts[1].within::<f32>(scratch), MAX_WIDTH);
        // SAFETY: the view was checked, and the scratch has a row for each tap and one more.
        unsafe {
            taps.runs(0..taps.count(), |offset, run| {
                let [start, tap, column] =
                    [offset, taps.step(), filter.column].map(|stride| stride.wrapping_mul(size));
                let from =
                    Matrix::new(filter.bytes(context, 0, first).wrapping_add(start), tap, column);
                (self.converters[1].copy)(to.skip(run.start, 0).bytes(), from, run.len(), columns);
            });
            let initial = from_raw_parts_mut(to.at(taps.count(), 0), columns);
            initial.fill(0.0);
            for row in (0..taps.count()).map(|tap| from_raw_parts_mut(to.at(tap, 0), columns)) {
                if self.rounds_weights {
                    row.iter_mut().for_each(|weight| *weight = from_bf16(to_bf16(*weight)));
                } else if self.zero_points.is_some() {
                    row.iter_mut().for_each(|weight| *weight -= zeros[1]);
                    initial
                        .iter_mut()
                        .zip(row)
                        .for_each(|(sum, weight)| *sum -= zeros[0] * *weight);
                }
            }
        }
        to
    }

    /// Fills in the tables of a box.
    fn enter(&self, index: [usize; AXES], tables: &mut Tables) -> [Sweep; AXES] {
        let (correlation @ Correlation { source, .. }, mut sweeps) =
            (&self.correlation, self.correlation.largest());
        for (axis, sweep) in sweeps.iter_mut().enumerate() {
            sweep.window_start = index[axis] * self.extent[axis];
            sweep.windows = self.extent[axis].min(sweep.windows - sweep.window_start);
            sweep.first += (sweep.window_start * sweep.stride) as isize;
        }
        let windows = match self.reads_in_place {
            true => Windows::in_source(source, std::ptr::null_mut(), &sweeps),
            false => Slab::new(correlation, sweeps, self.width).windows(std::ptr::null_mut()),
        };
        let counts = sweeps.map(|sweep| sweep.windows);
        for (grid, table) in [
            (correlation.summed(&sweeps, windows.tap_strides, 0), &mut tables.taps[..]),
            (Grid::new(counts, windows.window_strides), &mut tables.starts),
            (correlation.window_rows(&sweeps).1, &mut tables.results),
        ] {
            grid.offsets(0..grid.count(), table);
        }
        if self.reads_in_place {
            mark_padding(&sweeps, &mut tables.padded[..counts.iter().product()]);
        }
        sweeps
    }

    /// Computes the box that has been entered, for the columns from `first` on.
    unsafe fn run_box(
        &self,
        (context, scratch): (&Context, *mut u8),
        (sweeps, tables): ([Sweep; AXES], &Tables),
        epilogue: &mut Bound,
        first: usize,
    ) {
        let Self { correlation: correlation @ Correlation { source, .. }, width, parts, .. } = self;
        let (columns, (corner, results)) =
            ((*width).min(correlation.columns - first), correlation.window_rows(&sweeps));
        let (count, taps) =
            (results.count(), &tables.taps[..sweeps.iter().map(|sweep| sweep.taps).product()]);
        // SAFETY: the views were checked, the scratch holds the largest box, and no tap is read that
        // is outside the source.
        unsafe {
            let read = |views: &[View; 2]| {
                views.each_ref().map(|view| *context.address::<i32>(view) as f32)
            };
            let zeros = self.zero_points.as_ref().map_or([0.0; 2], read);
            let (filter, own) = (
                self.filter(context, scratch, [first, columns], zeros),
                source.bytes(context, 0, first),
            );
            let how = (&self.converters[0], zeros[0]);
            let Windows { start, .. } = match self.reads_in_place {
                true => Windows::in_source(source, own.cast(), &sweeps),
                false => Slab::new(correlation, sweeps, *width).fill(
                    how,
                    parts[3].within(scratch),
                    own,
                    columns,
                ),
            };
            let sums =
                from_raw_parts_mut(parts[4].within::<Sums>(scratch), ROWS_AT_ONCE / TILE_ROWS);
            for (top, offsets) in
                (0..).step_by(ROWS_AT_ONCE).zip(tables.results[..count].chunks(ROWS_AT_ONCE))
            {
                let rows = Rows { first: corner.wrapping_add(first), offsets, columns };
                for (number, offsets) in offsets.chunks(TILE_ROWS).enumerate() {
                    epilogue.prefetch(Rows { offsets, ..rows });
                    // Rows that do not exist repeat the last.
                    let window = |row: usize| (top + number * TILE_ROWS + row).min(count - 1);
                    let starts = from_fn(|row| start.wrapping_add(tables.starts[window(row)]));
                    let padded =
                        from_fn(
                            |row| if self.reads_in_place { tables.padded[window(row)] } else { 0 },
                        );
                    self.routine.0(
                        &mut sums[number],
                        &Tile { starts, padded, taps, filter, columns },
                    );
                }
                epilogue.apply(rows, Some(Matrix::row_major(sums.as_mut_ptr().cast(), MAX_WIDTH)));
            }
        }
    }
}

/// Offsets for each tap and each window of a box. Any bytes make one.
struct Tables {
    taps: [usize; MAX_TAPS],
    starts: [usize; BOX_WINDOWS],
    results: [usize; BOX_WINDOWS],
    /// A bit for each tap that is outside the source.
    padded: [u64; BOX_WINDOWS],
}

fn mark_padding(sweeps: &[Sweep; AXES], padded: &mut [u64]) {
    padded.fill(0);
    let (mut inner_taps, mut inner_windows, all_taps) =
        (1, 1, sweeps.iter().map(|sweep| sweep.taps).product());
    for sweep in sweeps.iter().rev() {
        for window in 0..sweep.windows {
            let is_outside = |tap: usize| sweep.position(window, tap) >= sweep.len;
            if is_outside(0) || is_outside(sweep.taps - 1) {
                let outside = (0..all_taps).filter(|tap| is_outside(tap / inner_taps % sweep.taps));
                let bits = outside.fold(0, |bits, tap| bits | 1 << tap);
                let lines = padded.chunks_mut(inner_windows).skip(window).step_by(sweep.windows);
                lines.flatten().for_each(|own| *own |= bits);
            }
        }
        (inner_taps, inner_windows) = (inner_taps * sweep.taps, inner_windows * sweep.windows);
    }
}

impl Prepared for Depthwise {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let (sweeps, columns) = (self.correlation.largest(), self.correlation.columns);
        let (boxes, panels) = (
            from_fn(|axis| sweeps[axis].windows.div_ceil(self.extent[axis])),
            columns.div_ceil(self.width),
        );
        let cycles = sweeps
            .iter()
            .fold(columns / 8, |all, sweep| all.saturating_mul(sweep.windows * sweep.taps));
        // SAFETY: the contract is the same, and each task has its own results.
        context.share(boxes.iter().product::<usize>() * panels, cycles, |scratch, tasks| unsafe {
            let mut epilogue = self.epilogue.bind(context, self.parts[0].within(scratch));
            let (tables, mut held) = (&mut *self.parts[2].within::<Tables>(scratch), None);
            for task in tasks {
                held.take_if(|(number, _)| *number != task / panels);
                let enter = || (task / panels, self.enter(unravel(task / panels, boxes), tables));
                let (_, sweeps) = *held.get_or_insert_with(enter);
                self.run_box(
                    (context, scratch),
                    (sweeps, tables),
                    &mut epilogue,
                    task % panels * self.width,
                );
            }
        });
        Ok(())
    }
}
