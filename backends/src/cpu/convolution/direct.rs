//! The method for any convolution: each block of windows is a box, whose elements are read where
//! they lie, or from a [`Slab`] if they need padding.

use std::array::from_fn;

use super::correlation::{Correlation, Sweep};
use super::matmul::{Gemm, MAX_ROWS, Workspace};
use super::slab::{self, Slab, Windows};
use super::{Method, Plan};
use crate::cpu::grid::{AXES, Grid, Scattered, unravel};
use crate::cpu::kernel::Context;
use crate::cpu::matmul::Ahead;

/// The elements of the source or the output that a block aims at, if it has enough windows then.
const BLOCK_ELEMENTS: usize = 32 << 10;
/// With this many windows, packing a panel of the filter costs little.
const BLOCK_WINDOWS: usize = 256;
/// Blocks get no smaller than this to keep more threads busy.
const MIN_WINDOWS: usize = 48;

pub struct Direct {
    /// The most windows of a block along each axis.
    block: [usize; AXES],
    blocks: [usize; AXES],
    phases: [usize; AXES],
}

/// One block of one phase, with one panel of one set.
struct Part {
    sweeps: [Sweep; AXES],
    columns: usize,
    source: *mut f32,
    filter: Scattered,
    output: Scattered,
}

impl Part {
    /// Its windows, copied to the slab in a thread's `scratch` if they need that.
    unsafe fn windows(&self, plan: &Plan, scratch: *mut u8) -> Windows {
        Windows::in_place(&plan.correlation, self.source, &self.sweeps).unwrap_or_else(|| {
            let slab = Slab::new(&plan.correlation, self.sweeps, plan.width);
            let start = scratch.wrapping_add(size_of::<Workspace>()).cast();
            // SAFETY: the part lies in a checked view, and the scratch holds the largest slab.
            unsafe { slab.fill((&plan.copier, 0.0), start, self.source.cast(), self.columns) }
        })
    }

    /// The offsets of the windows and of their elements.
    fn grids(&self, windows: &Windows, plan: &Plan) -> (Grid, Grid) {
        (
            Grid::new(self.sweeps.map(|sweep| sweep.windows), windows.window_strides),
            plan.correlation.summed(&self.sweeps, windows.tap_strides, windows.channel_stride),
        )
    }
}

/// What the `next` part, if there is one, reads of the source.
fn ahead(plan: &Plan, next: Option<&Part>) -> Ahead<f32> {
    next.map_or(Ahead::nothing(), |next| slab::ahead(&plan.correlation, next.source, &next.sweeps))
}

impl Direct {
    pub fn new(&Plan { ref correlation, width, panels, .. }: &Plan, threads: usize) -> Self {
        let windows = correlation.largest().map(|sweep| sweep.windows);
        let parts = threads.div_ceil(correlation.sets * panels);
        let mut room = (BLOCK_ELEMENTS / correlation.channels.max(width))
            .clamp(BLOCK_WINDOWS, MAX_ROWS)
            .min(windows.iter().product::<usize>().div_ceil(parts).max(MIN_WINDOWS));
        let mut block = [1; AXES];
        for axis in (0..AXES).rev() {
            block[axis] = windows[axis].div_ceil(windows[axis].div_ceil(room));
            room /= block[axis];
        }
        let blocks = from_fn(|axis| windows[axis].div_ceil(block[axis]));
        Self { block, blocks, phases: correlation.phases.each_ref().map(Vec::len) }
    }

    /// `None` if the phase has too few windows to reach the block.
    fn part(&self, plan: &Plan, context: &Context, index: [usize; 4]) -> Option<Part> {
        let (correlation, [block, phase, set, panel]) = (&plan.correlation, index);
        let (block, phase) = (unravel(block, self.blocks), unravel(phase, self.phases));
        let mut sweeps: [Sweep; AXES] = from_fn(|axis| correlation.phases[axis][phase[axis]]);
        for (axis, sweep) in sweeps.iter_mut().enumerate() {
            let skipped = block[axis] * self.block[axis];
            sweep.windows = (sweep.windows.checked_sub(skipped + 1)? + 1).min(self.block[axis]);
            sweep.first += (skipped * sweep.stride) as isize;
            sweep.window_start += skipped * correlation.window_steps[axis];
        }
        let column = panel * plan.width;
        Some(Part {
            sweeps,
            columns: plan.columns(panel),
            source: correlation.source.start(context, set, column),
            filter: correlation.taps(context, &sweeps, set, column),
            output: correlation.windows(context, &sweeps, set, column),
        })
    }
}

impl Method for Direct {
    fn most_slices(&self) -> usize {
        self.blocks.iter().product()
    }

    fn scratch_bytes(&self, plan: &Plan) -> usize {
        let largest = plan.correlation.largest();
        let sweeps = from_fn(|axis| Sweep { windows: self.block[axis], ..largest[axis] });
        let slab = Slab::new(&plan.correlation, sweeps, plan.width).elements();
        size_of::<Workspace>() + slab.saturating_mul(size_of::<f32>()).min(isize::MAX as usize)
    }

    unsafe fn sum_over_taps(&self, plan: &Plan, context: &Context) {
        let Correlation { sets, is_lanewise, .. } = plan.correlation;
        let counts =
            [self.blocks.iter().product(), self.phases.iter().product(), sets, plan.panels];
        // SAFETY: parts have disjoint outputs in checked views, and the scratch is the thread's.
        context.share(counts.iter().product(), plan.cycles, |scratch, tasks| unsafe {
            let mut held: Option<(usize, Windows)> = None;
            let mut finish = plan.finish(context, scratch);
            for task in tasks {
                let index @ [.., panel] = unravel(task, counts);
                let Some(part) = self.part(plan, context, index) else { continue };
                // Neighbouring tasks read the same windows, unless those are lanewise.
                let key = if is_lanewise { task } else { task / plan.panels };
                let kept = held.filter(|&(held, _)| held == key);
                let (_, windows) =
                    *held.insert(kept.unwrap_or_else(|| (key, part.windows(plan, scratch))));
                let (rows, steps) = part.grids(&windows, plan);
                let next = self.part(plan, context, unravel(task + 1, counts));
                let matmul = Gemm {
                    out: part.output,
                    lhs: (windows.start, rows, steps),
                    rhs: part.filter,
                    columns: part.columns,
                    is_lanewise,
                    accumulate: false,
                    finish: finish.as_mut(),
                    next_rhs: next.as_ref().unwrap_or(&part).filter.start,
                    next_lhs: ahead(plan, next.as_ref().filter(|_| panel + 1 == plan.panels)),
                };
                matmul.compute(&plan.tiles, &mut *scratch.cast());
            }
        });
    }

    unsafe fn sum_over_windows(&self, plan: &Plan, context: &Context) {
        let Correlation { sets, is_lanewise, .. } = plan.correlation;
        let (counts, blocks) = ([plan.slices, sets, plan.panels], self.most_slices());
        // SAFETY: the tasks have disjoint results in checked views or in the shared scratch.
        context.share(counts.iter().product(), plan.cycles, |scratch, tasks| unsafe {
            for index @ [slice, set, panel] in tasks.map(|task| unravel(task, counts)) {
                let parts = (slice * blocks / plan.slices..(slice + 1) * blocks / plan.slices)
                    .filter_map(|block| self.part(plan, context, [block, 0, set, panel]));
                let (mut parts, mut accumulate) = (parts.peekable(), false);
                while let Some(part) = parts.next() {
                    let windows = part.windows(plan, scratch);
                    let (steps, rows) = part.grids(&windows, plan);
                    let matmul = Gemm {
                        out: plan.slice_sums(context, index),
                        lhs: (windows.start, rows, steps),
                        rhs: part.output,
                        columns: part.columns,
                        is_lanewise,
                        accumulate: std::mem::replace(&mut accumulate, true),
                        finish: None,
                        next_rhs: parts.peek().unwrap_or(&part).output.start,
                        next_lhs: ahead(plan, parts.peek()),
                    };
                    matmul.compute(&plan.tiles, &mut *scratch.cast());
                }
            }
        });
    }
}
