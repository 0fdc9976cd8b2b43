//! A matrix of weights, panel by panel.

use std::ops::Range;
use std::sync::OnceLock;
use std::time::Instant;

use hetr_graph::op::ACTIVATION_GROUP;
use hetr_graph::program::Operand;
use hetr_graph::{BlockFormat, DType};

use super::panel::{FLOAT_STEP, FLOATS, Group, MAX_ROWS, Panel, Routines, Rows, Table, Tiles};
use crate::cpu::kernel::{Part, Space, Target};
use crate::cpu::simd::{CACHE_LINE, MAX_LANES, UNIT_SIDE, UNIT_STEP, prefetch};

/// What a matrix unit may read beyond the prepared rows.
pub const SLACK: usize = UNIT_SIDE * size_of::<Group>();
/// A task has at least this many products, if there are enough to go round.
const TASK_PRODUCTS: usize = 1 << 14;

/// Rows that are prepared together, and meet a panel at once.
#[derive(Clone, Copy)]
pub struct Band {
    pub first: usize,
    pub rows: usize,
}

/// Multiplies by dense weights whose last axis is the inputs.
pub struct Multiplier {
    pub inputs: usize,
    pub outputs: usize,
    /// The outputs of a panel.
    pub lanes: usize,
    /// The most rows of a band.
    pub max_rows: usize,
    /// The bytes of a row of weights.
    pub stride: usize,
    routines: Routines,
    on_unit: Option<Routines>,
    /// How many steps a row of weights has, and the bytes of each.
    steps: [usize; 2],
    /// The same for a prepared row.
    groups: [usize; 2],
    sums: Part,
    tiles: Part,
    /// For a panel that lacks rows or ends within a step.
    padded: Part,
}

impl Multiplier {
    /// It takes what each thread needs from `space`.
    pub fn new(
        format: Option<BlockFormat>,
        weight: &Operand,
        [outputs, inputs]: [usize; 2],
        target: Target,
        space: &mut Space,
    ) -> Self {
        let dtype: DType = weight.view.dtype;
        let (kind, steps, groups) = match format {
            Some(format) => (
                format as usize,
                [inputs / format.layout().elements, format.layout().bytes],
                [inputs / ACTIVATION_GROUP, size_of::<Group>()],
            ),
            None => {
                let (float, count) =
                    (FLOATS.iter().position(|&own| own == dtype), inputs.div_ceil(FLOAT_STEP));
                (
                    BlockFormat::ALL.len() + float.expect("the dtype was checked"),
                    [count, FLOAT_STEP * dtype.size()],
                    [count, FLOAT_STEP * size_of::<f32>()],
                )
            }
        };
        let (Table(vectors), unit) = target.instructions.over_bytes();
        let unit = unit.filter(|Table(unit)| format.is_some() && is_faster(unit[0], vectors[0]));
        let cached_rows = target.caches.l2 / 2 / (groups[0] * groups[1]).max(1);
        Self {
            inputs,
            outputs,
            lanes: vectors[kind].lanes,
            max_rows: cached_rows.clamp(UNIT_SIDE, MAX_ROWS) / UNIT_STEP * UNIT_STEP,
            stride: weight.shape[weight.shape.len() - 1] * dtype.size(),
            routines: vectors[kind],
            on_unit: unit.map(|Table(unit)| unit[kind]),
            steps,
            groups,
            sums: space.take::<Rows<MAX_ROWS>>(1),
            tiles: space.take::<Tiles>(1),
            padded: space.take::<u8>(MAX_LANES * steps[0] * steps[1]),
        }
    }

    /// The size of a prepared row.
    pub fn row_bytes(&self) -> usize {
        self.groups[0] * self.groups[1]
    }

    /// Roughly what this many rows take.
    pub fn cycles(&self, rows: usize) -> usize {
        (self.inputs * self.outputs / 64).saturating_mul(rows + 8)
    }

    /// The outputs of each task, when they meet about `rows` rows each.
    pub fn task_outputs(&self, rows: usize, threads: usize) -> usize {
        // Many rows are worth keeping in the cache for several panels.
        let wanted = (TASK_PRODUCTS / self.inputs.max(1)).max(rows.min(4 * self.lanes));
        wanted.min(self.outputs / (4 * threads)).max(1).next_multiple_of(self.lanes)
    }

    /// Prepares `x` as one `row` of a `band`, among all that start at `prepared`.
    ///
    /// # Safety
    ///
    /// `x` has all inputs, and there are [`row_bytes`](Self::row_bytes) for each row.
    pub unsafe fn prepare(&self, x: *const f32, prepared: *mut u8, band: Band, row: usize) {
        let to = prepared.wrapping_add(band.first * self.row_bytes() + row * self.groups[1]);
        // SAFETY: the contract is the same.
        unsafe { (self.routines.prepare)(x, self.inputs, to, band.rows * self.groups[1]) }
    }

    /// The first outputs of the panels that cover these.
    pub fn panels(&self, outputs: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        (outputs.start..outputs.end.min(self.outputs)).step_by(self.lanes)
    }

    /// Asks for a panel that no other has fetched ahead.
    pub fn fetch(&self, panel: *const u8) {
        (0..self.lanes * self.stride)
            .step_by(CACHE_LINE)
            .for_each(|at| prefetch(panel.wrapping_add(at)));
    }

    /// The products of a `band` with the panel of `matrix` from this `output` on. They last until the
    /// next call. Meanwhile it fetches the panel that is `ahead`.
    ///
    /// # Safety
    ///
    /// The band has been prepared, with [`SLACK`] after it, and has at most [`MAX_ROWS`]. The matrix
    /// has all outputs, and the scratch is this thread's.
    pub unsafe fn multiply<'a>(
        &self,
        (matrix, output): (*const u8, usize),
        (prepared, band): (*const u8, Band),
        ahead: *const u8,
        scratch: *mut u8,
    ) -> &'a [[f32; MAX_LANES]] {
        let mut panel = Panel {
            weights: matrix.wrapping_add(output * self.stride),
            stride: self.steps[0] * self.steps[1],
            steps: self.steps[0],
            ahead,
            x: prepared.wrapping_add(band.first * self.row_bytes()),
            rows: band.rows,
            sums: self.sums.within(scratch),
            tiles: self.tiles.within(scratch),
        };
        let count = self.lanes.min(self.outputs - output);
        // SAFETY: the contract is the same, and the scratch has room for a whole panel.
        unsafe {
            if (count, self.stride) != (self.lanes, panel.stride) {
                let padded = self.padded.within::<u8>(scratch);
                padded.write_bytes(0, self.lanes * panel.stride);
                for row in 0..count {
                    let from = panel.weights.add(row * self.stride);
                    padded.add(row * panel.stride).copy_from_nonoverlapping(from, self.stride);
                }
                panel.weights = padded;
            }
            let unit = self.on_unit.filter(|_| band.rows >= UNIT_STEP);
            (unit.unwrap_or(self.routines).multiply)(&panel);
            &(&(*panel.sums).0)[..band.rows]
        }
    }
}

/// Whether a matrix unit beats the vectors, which depends on how fast it stores its sums. Both give
/// the same bits, so it is safe to go by a measurement. Tests always take the unit.
fn is_faster(unit: Routines, vectors: Routines) -> bool {
    const STEPS: usize = 32;
    const ROWS: usize = 128;
    static IS_FASTER: OnceLock<bool> = OnceLock::new();
    let measure = || {
        let zeros = vec![0u32; STEPS * ROWS * size_of::<Group>() / 4 + SLACK];
        let (mut sums, mut tiles) = (Box::new_uninit(), Box::new_uninit());
        let panel = Panel {
            weights: zeros.as_ptr().cast(),
            stride: STEPS * BlockFormat::ALL[0].layout().bytes,
            steps: STEPS,
            ahead: zeros.as_ptr().cast(),
            x: zeros.as_ptr().cast(),
            rows: ROWS,
            sums: sums.as_mut_ptr(),
            tiles: tiles.as_mut_ptr(),
        };
        let time = |routines: Routines| {
            let since = Instant::now();
            // SAFETY: the zeros are enough for either operand, and the rest is written first.
            unsafe { (routines.multiply)(&panel) };
            since.elapsed()
        };
        let [unit, vectors] = [unit, vectors].map(|own| (0..20).map(|_| time(own)).min());
        unit < vectors
    };
    cfg!(test) || *IS_FASTER.get_or_init(measure)
}
