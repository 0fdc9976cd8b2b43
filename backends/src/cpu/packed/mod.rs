//! Matmuls on packed words: all of bf16 and of bytes, and those of f32 whose weights stay packed.
//! A convolution is one too, with its windows for rows.
//!
//! A task is a band of rows by a few panels. A piece of a panel stays in the nearest cache that it
//! needs while the band streams past it, and each tile goes through the epilogue as soon as its
//! sums are whole. The pieces follow from the lengths and the caches, never from the threads.
#![allow(unsafe_code)]

mod multiplier;
mod operands;
mod packing;
mod task;

use hetr_graph::program::{BadIndex, Call, Storage, View};
use hetr_graph::{DType, Kind};

pub use self::multiplier::{Multiplier, Started};
pub use self::operands::{Left, Matrices, Padding};
pub use self::packing::Packing;
use self::task::Worker;
use super::convert::Converter;
use super::epilogue::{self, Epilogue};
use super::kernel::{Context, Part, Prepared, Scratch, Space, Target, Weighted};
use super::simd::{MAX_LANES, Word};

/// The most rows of a band.
const BAND_ROWS: usize = 384;
/// With fewer, the next piece of the right operand would not arrive in time.
pub const MIN_BAND_ROWS: usize = 48;
/// A band with more words is packed a chunk at a time, and again for each task.
const MAX_BAND_WORDS: usize = 1 << 20;
/// A right operand of floats with more bytes is packed a piece at a time, and again for each band.
const MAX_SHARED_BYTES: usize = 4 << 20;
/// The tasks that each thread should get, so that none waits long for another.
const TASKS_PER_THREAD: usize = 4;

/// Sets of `result = left * right`.
pub struct Operands {
    pub left: Box<dyn Left>,
    pub right: Matrices,
    pub result: Matrices,
    /// Of both operands, if they are integers that have them.
    pub zero_points: Option<[View; 2]>,
    /// Whether the right operand is worth keeping packed.
    pub has_weights: bool,
}

/// The lengths that a matmul is cut into.
struct Blocks {
    /// The rows and the panels of a task.
    rows: usize,
    panels: usize,
    /// Terms of the sum: of a piece, of the pieces that are multiplied by all of a task's panels
    /// before the next, and of the chunks that a band holds.
    piece: usize,
    chunk: usize,
    band: usize,
}

/// The parts of a thread's scratch.
struct Parts {
    epilogue: Part,
    band: Part,
    sums: Part,
    piece: Part,
    widened: Part,
    column_terms: Part,
    row_terms: Part,
    offsets: Part,
}

struct Packed {
    left: Box<dyn Left>,
    right: Packing,
    result: Matrices,
    zero_points: Option<[View; 2]>,
    has_weights: bool,
    multiplier: Multiplier,
    to_words: Converter,
    epilogue: Epilogue,
    /// Takes the place of the epilogue if the result lacks contiguous rows.
    to_result: Option<Converter>,
    /// Whether a right operand that is not kept is packed whole before the tasks start.
    packs_ahead: bool,
    blocks: Blocks,
    parts: Parts,
    per_thread: usize,
}

/// The kernel for `operands`, which are all or a part of `call` and have a result that is not empty.
pub fn prepare(operands: Operands, call: &Call, target: Target) -> Box<dyn Prepared> {
    let Operands { left, right, result, zero_points, has_weights } = operands;
    let (dtype, m) = (left.dtype(), result.rows.count());
    let multiplier = Multiplier::new(dtype, target);
    let right = Packing::new(right, &multiplier, target);
    let is_kept = target.weights == Weighted::InLoop || right.storage() != Storage::Arena;
    let has_weights = has_weights && is_kept;
    let blocks = Blocks::new(&multiplier, &right, m, target);
    let packs_ahead = dtype.kind() == Kind::Int
        || !right.source.rows.is_one_run()
        || blocks.rows < m && right.bytes() <= MAX_SHARED_BYTES;

    let (sums, is_by_rows) = (dtype.widened(), result.column_stride == 1 || result.columns == 1);
    let map = Epilogue::of(call, sums, target).filter(|_| is_by_rows);
    let has_applied = map.is_some();
    let epilogue = map.unwrap_or_else(|| Epilogue::store(call, sums, target));

    let (mut space, width) = (Space::default(), multiplier.width);
    let rows = blocks.rows.next_multiple_of(multiplier.rows);
    let parts = Parts {
        epilogue: space.take::<u8>(epilogue.bytes()),
        band: space.take::<Word>(rows * band_stride(multiplier.words(0, blocks.band))),
        sums: space.take::<Word>(rows * width * blocks.panels),
        piece: space.take::<Word>(multiplier.words(1, blocks.piece) * width),
        widened: space.take::<Word>(multiplier.words(0, blocks.piece) * width),
        column_terms: space.take::<i32>(width),
        row_terms: space.take::<i32>(rows),
        offsets: space.take::<usize>(rows),
    };
    let convert = |from, to| Converter::new(target.instructions, from, to);
    let kernel = Packed {
        to_words: convert(dtype, multiplier.dtypes[0]),
        to_result: (!is_by_rows).then(|| convert(sums, result.view.dtype)),
        per_thread: space.bytes,
        left,
        right,
        result,
        zero_points,
        has_weights,
        multiplier,
        epilogue,
        packs_ahead,
        blocks,
        parts,
    };
    epilogue::finished(Box::new(kernel), has_applied, call, target)
}

/// Whether `call` multiplies in a precision that only these kernels have.
pub fn is_low_precision(call: &Call) -> bool {
    call.rounds_weights || call.inputs[..2].iter().all(|input| input.view.dtype.is_low_precision())
}

/// An odd number of cache lines, so that the rows of a tile do not evict each other.
pub fn band_stride(words: usize) -> usize {
    (words.div_ceil(MAX_LANES) | 1) * MAX_LANES
}

/// The length of even parts of at most about `most`, a multiple of `unit`.
fn even(len: usize, most: usize, unit: usize) -> usize {
    len.div_ceil(len.div_ceil(most.max(1)).max(1)).max(1).next_multiple_of(unit)
}

impl Blocks {
    fn new(multiplier: &Multiplier, right: &Packing, m: usize, target: Target) -> Self {
        let (k, panels, sets) =
            (right.source.rows.count(), right.panels(), right.source.set_count());
        let (size, Target { caches, threads, .. }) = (multiplier.dtypes[0].size(), target);
        let piece = even(k, multiplier.piece(caches), multiplier.step);

        // Threads share out rows if each still gets many, since each packs its own.
        let wanted = if threads > 1 { (TASKS_PER_THREAD * threads).div_ceil(sets) } else { 1 };
        let worthwhile = (m / (2 * MIN_BAND_ROWS)).max(threads);
        let mut bands = m.div_ceil(BAND_ROWS).max(wanted.div_ceil(panels).min(worthwhile));
        // From one kernel to the next, a thread then reads the rows that it wrote.
        let prefers_rows = m >= threads * MIN_BAND_ROWS && right.source.columns <= 8 * m;
        if sets < threads && prefers_rows {
            bands = bands.next_multiple_of(threads);
        } else if sets < threads {
            bands = bands.next_multiple_of(threads.min(bands));
        }
        let rows = m.div_ceil(bands).next_multiple_of(multiplier.rows);

        let pieces = (caches.l2 / 2 / (rows * piece * size)).max(1);
        let chunk = even(k.div_ceil(piece), pieces, 1) * piece;
        let band = if rows * multiplier.words(0, k) <= MAX_BAND_WORDS { k.max(1) } else { chunk };
        let most_panels = caches.l2 / 4 / (rows * multiplier.width * size_of::<Word>());
        let parts = wanted.div_ceil(m.div_ceil(rows));
        let panels = even(panels, most_panels.min(panels / parts), 1);
        Self { rows, panels, piece, chunk, band }
    }
}

impl Packed {
    /// The sets, the bands and the groups of panels.
    fn counts(&self) -> [usize; 3] {
        let Self { result, right, blocks, .. } = self;
        [
            result.set_count(),
            result.rows.count().div_ceil(blocks.rows),
            right.panels().div_ceil(blocks.panels),
        ]
    }

    /// The zero points of the operands as they are stored, under the contract of [`Prepared::run`].
    unsafe fn zero_points(&self, context: &Context) -> [i32; 2] {
        // SAFETY: both views were checked to be scalars of i32.
        let read =
            |views: &[View; 2]| views.each_ref().map(|view| unsafe { *context.address(view) });
        self.zero_points.as_ref().map_or([0; 2], read)
    }

    fn is_integer(&self) -> bool {
        self.result.view.dtype == DType::I32
    }
}

impl Prepared for Packed {
    fn scratch(&self) -> Scratch {
        let shared = if self.packs_ahead { self.right.bytes().min(isize::MAX as usize) } else { 0 };
        Scratch { shared, per_thread: self.per_thread }
    }

    fn packing(&self) -> Option<&Packing> {
        self.has_weights.then_some(&self.right)
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let kept = context.packed.filter(|_| self.has_weights);
        let panels = || match kept {
            Some(block) => Some(block.start().cast()),
            None => self.packs_ahead.then(|| context.shared_scratch::<Word>(0)),
        };
        if let Some(panels) = panels().filter(|_| kept.is_none()) {
            // SAFETY: the view was checked, and the scratch sized for this.
            unsafe { self.right.pack(context.pool, self.right.source.storage(context), panels) };
        }
        let (counts, Matrices { rows, columns, .. }) = (self.counts(), &self.result);
        let sums = counts[0] * rows.count().max(8) * columns.div_ceil(MAX_LANES);
        let cycles =
            sums.saturating_mul(self.multiplier.words(0, self.right.source.rows.count()) + 16) / 2;
        // SAFETY: the contract is the same, and each task goes to one thread.
        context.share(counts.iter().product(), cycles, |scratch, tasks| unsafe {
            let mut worker = Worker::new(self, context, scratch, panels());
            tasks.for_each(|task| worker.run(task));
        });
        Ok(())
    }
}
