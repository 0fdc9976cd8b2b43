//! Convolution in all three roles, as matmuls.
//!
//! Low precisions and filters that stay packed go to [`unfolded`], and single channels to
//! [`depthwise`]. The other methods compute in f32, and never unfold the windows.
//!
//! In those, the windows are cut into blocks and the columns into panels. For the output and the input's
//! gradient a task is one of each, and sums over the taps. For the filter's gradient a task sums
//! over a slice of the blocks, and the slices are added in order. The method and every cut that
//! changes a sum follow from lengths and strides alone.
#![allow(unsafe_code)]

mod correlation;
mod depthwise;
mod depthwise_tile;
mod direct;
mod matmul;
mod slab;
mod tiles;
mod transforms;
mod unfolded;
mod winograd;

use hetr_graph::DType;
use hetr_graph::op::Role;
use hetr_graph::program::{BadIndex, Call};

use self::correlation::{Correlation, with_channels};
use self::direct::Direct;
use self::tiles::{MAX_WIDTH, Rows, Tiles};
use self::winograd::Winograd;
use super::convert::Converter;
use super::epilogue::{self, Bound, Epilogue};
use super::fused;
use super::grid::{AXES, Grid, Scattered, unravel};
use super::kernel::{Context, Part, Prepared, Scratch, Space, Target};
use super::matrix::Matrix;
use super::packed::{self, Multiplier};
use crate::window::Convolution;

/// With fewer products of channels in a group, widening the operands is faster than unfolding.
pub const MIN_GROUP: usize = 64;
/// The tasks that slicing the filter's gradient aims at.
const FILTER_TASKS: usize = 32;
/// The rows of the filter's gradient whose slices one task adds.
const MERGED_ROWS: usize = 32;

/// A way to compute the sums. Both functions have the contract of [`Prepared::run`].
trait Method: Send + Sync {
    /// The most slices that the filter's gradient is worth cutting into.
    fn most_slices(&self) -> usize;

    /// The bytes that a thread needs.
    fn scratch_bytes(&self, plan: &Plan) -> usize;

    /// Writes the output.
    unsafe fn sum_over_taps(&self, plan: &Plan, context: &Context);

    /// Writes the [sums of each slice](Plan::slice_sums).
    unsafe fn sum_over_windows(&self, plan: &Plan, context: &Context);
}

/// What the methods share.
struct Plan {
    correlation: Correlation,
    /// With its part of a thread's scratch, which follows that of the method.
    epilogue: Option<(Epilogue, Part)>,
    per_thread: usize,
    tiles: Tiles,
    copier: Converter,
    /// The columns of a panel, a whole number of vectors. The last has what is left.
    width: usize,
    panels: usize,
    /// Of the filter's gradient. Several leave their sums in the shared scratch.
    slices: usize,
    cycles: usize,
}

struct Planned {
    plan: Plan,
    method: Box<dyn Method>,
    result: Role,
}

pub fn prepare(call: &Call, target: Target) -> Box<dyn Prepared> {
    let kernel = &Convolution::of(call);
    let (shapes, result) = (kernel.shapes(), kernel.result);
    let shape = &shapes[result as usize];
    if shapes.as_flattened().contains(&0) {
        let zeros = fused::zeros(&kernel.views[result as usize], shape, target);
        return epilogue::finished(zeros, false, call, target);
    }
    let tiles: Tiles = target.instructions.specialise();
    let correlation = Correlation::new(kernel, Some(tiles.lanes));
    let (is_narrow, dtype) = (packed::is_low_precision(call), kernel.views[result as usize].dtype);
    // Instructions for bf16 make up for Winograd's saving, unless the operands need more packing.
    let multiplier = Multiplier::new(DType::BF16, target);
    let widens =
        multiplier.widen.is_some() || result != Role::Output && !multiplier.needs_padding();
    let may_widen = widens && (result != Role::Filter || dtype == DType::F32);
    let winograd = Winograd::new(&correlation, call.rounds_weights, target)
        .filter(|_| !is_narrow || may_widen);
    let keeps = target.has_weights() && correlation.channels >= tiles.lanes;
    if result == Role::Output && depthwise::suits(&correlation) {
        return depthwise::prepare(correlation, call, target);
    } else if winograd.is_none() && (keeps || is_narrow) {
        return unfolded::prepare(Correlation::new(kernel, None), result, call, target);
    }
    let &Correlation { sets, columns, is_lanewise, .. } = &correlation;
    let widest = if is_lanewise || winograd.is_some() { MAX_WIDTH } else { tiles.width };
    let panels = columns.div_ceil(widest);
    let width = columns.div_ceil(panels).next_multiple_of(tiles.lanes);

    let sums = shapes[Role::Output as usize].iter().product::<usize>().div_ceil(tiles.lanes);
    let cycles = sums.saturating_mul(shapes[Role::Filter as usize][..AXES].iter().product());
    let copier = Converter::new(target.instructions, DType::F32, DType::F32);
    let (epilogue, per_thread, slices) = (None, 0, 1);
    let mut plan =
        Plan { correlation, epilogue, per_thread, tiles, copier, width, panels, slices, cycles };
    let threads = if result == Role::Filter { 1 } else { target.threads };
    let method: Box<dyn Method> = match winograd {
        Some(winograd) => Box::new(winograd),
        None => Box::new(Direct::new(&plan, threads)),
    };
    if result == Role::Filter {
        plan.slices = FILTER_TASKS.div_ceil(sets * panels).min(method.most_slices());
    }
    let mut space = Space::default();
    space.take::<u8>(method.scratch_bytes(&plan));
    let epilogue =
        Epilogue::of(call, DType::F32, target).filter(|_| plan.correlation.output.column == 1);
    let has_applied = epilogue.is_some();
    let epilogue = epilogue
        .or_else(|| (dtype != DType::F32).then(|| Epilogue::store(call, DType::F32, target)));
    plan.epilogue = epilogue.map(|epilogue| {
        let part = space.take::<u8>(epilogue.bytes());
        (epilogue, part)
    });
    plan.per_thread = space.bytes;
    epilogue::finished(Box::new(Planned { plan, method, result }), has_applied, call, target)
}

/// A thread's epilogue, for sums that lie in the output.
struct Finish<'a>(Bound<'a>);

impl Finish<'_> {
    fn rows<'r>(&self, Rows { start, offsets }: Rows<'r>, columns: usize) -> epilogue::Rows<'r> {
        let first = start.addr().wrapping_sub(self.0.result.addr()) / size_of::<f32>();
        epilogue::Rows { first, offsets, columns }
    }

    fn prefetch(&self, rows: Rows, columns: usize) {
        self.0.prefetch(self.rows(rows, columns));
    }

    /// The rows are within the output, and no other thread uses them.
    unsafe fn apply(&mut self, rows: Rows, columns: usize) {
        // SAFETY: the contract is the same.
        unsafe { self.0.apply(self.rows(rows, columns), None) }
    }
}

impl Plan {
    fn columns(&self, panel: usize) -> usize {
        self.width.min(self.correlation.columns - panel * self.width)
    }

    /// One panel of the filter, if there is one phase.
    fn filter(&self, context: &Context, set: usize, panel: usize) -> Scattered {
        self.correlation.taps(context, &self.correlation.largest(), set, panel * self.width)
    }

    /// The epilogue of the thread that has `scratch`, under the contract of [`Prepared::run`].
    unsafe fn finish(&self, context: &Context, scratch: *mut u8) -> Option<Finish<'_>> {
        let (epilogue, part) = self.epilogue.as_ref()?;
        // SAFETY: the contract is the same.
        Some(Finish(unsafe { epilogue.bind(context, part.within(scratch)) }))
    }

    /// The rows of the filter in one set.
    fn filter_rows(&self) -> usize {
        let taps = self.correlation.phases.iter().map(|phases| phases[0].taps);
        taps.product::<usize>() * self.correlation.channels
    }

    /// Where a slice leaves its sums, which is the filter itself if it is the only one.
    fn slice_sums(&self, context: &Context, [slice, set, panel]: [usize; 3]) -> Scattered {
        if self.slices == 1 {
            return self.filter(context, set, panel);
        }
        let rows = self.filter_rows();
        let number = (slice * self.correlation.sets + set) * self.panels + panel;
        Scattered {
            start: context.shared_scratch(number * rows * self.width),
            rows: Grid::new(with_channels([1; AXES], rows), [self.width; AXES]),
            column_stride: 1,
        }
    }

    /// Writes the filter from the sums of several slices, under the contract of [`Prepared::run`].
    unsafe fn add_slices(&self, context: &Context) {
        let (rows, width) = (self.filter_rows(), self.width);
        let counts = [self.correlation.sets, self.panels, rows.div_ceil(MERGED_ROWS)];
        let tasks = counts.iter().product();
        // SAFETY: each task has its own rows, of the scratch and of the checked view.
        context.share(tasks, tasks * self.slices * MERGED_ROWS * width / 4, |_, tasks| unsafe {
            for [set, panel, band] in tasks.map(|task| unravel(task, counts)) {
                let band = band * MERGED_ROWS..rows.min((band + 1) * MERGED_ROWS);
                let sums = |slice: usize| {
                    let start = self.slice_sums(context, [slice, set, panel]).start;
                    std::slice::from_raw_parts_mut(
                        start.add(band.start * width),
                        band.len() * width,
                    )
                };
                let total = sums(0);
                for slice in 1..self.slices {
                    total.iter_mut().zip(sums(slice)).for_each(|(total, sum)| *total += *sum);
                }
                let total = Matrix::row_major(total.as_mut_ptr(), width);
                self.filter(context, set, panel).runs(band, |to, run| {
                    (self.tiles.copy)(to, total.skip(run.start, 0), run.len(), self.columns(panel));
                });
            }
        });
    }
}

impl Prepared for Planned {
    fn scratch(&self) -> Scratch {
        let Plan { correlation, width, panels, slices, .. } = &self.plan;
        let slices = if *slices > 1 { *slices } else { 0 };
        let sums = slices * correlation.sets * panels * self.plan.filter_rows() * width;
        Scratch { shared: sums * size_of::<f32>(), per_thread: self.plan.per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        // SAFETY: the contract is the same.
        unsafe {
            match self.result {
                Role::Filter => self.method.sum_over_windows(&self.plan, context),
                Role::Input | Role::Output => self.method.sum_over_taps(&self.plan, context),
            }
            if self.plan.slices > 1 {
                self.plan.add_slices(context);
            }
        }
        Ok(())
    }
}
