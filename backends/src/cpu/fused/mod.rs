//! Fused kernels: compiled at `load` into a register program, which runs tile by tile.
//!
//! `tiling` cuts the index space, `lower` writes the program, and this module shares out the tiles.
//! A long reduction is cut into chunks by its number of tiles alone, and they are merged in order.
#![allow(unsafe_code)]

mod element_loops;
pub mod low_precision;
mod lower;
mod machine;
mod multiply_add;
mod routine;
mod steps;
mod tiling;
mod vector_loops;

use hetr_graph::program::{ALIGNMENT, BadIndex, Fused, FusionKind, Instr, Store, Value, View};
use hetr_graph::{Elementwise, Scalar};

use self::lower::{Accumulator, Lowered, lower};
use self::machine::Machine;
pub use self::routine::{Call, Function, Library, Routine};
use super::kernel::{Context, Nothing, Prepared, Scratch, Target};
use super::matrix::Matrix;

const MAX_TILES_PER_TASK: usize = 8;
const MIN_TILES_PER_CHUNK: usize = 32;
/// Beyond this, chunks grow rather than take more scratch for their results.
const MAX_CHUNK_BYTES: usize = 16 << 20;

pub fn prepare(kernel: &Fused, target: Target) -> Box<dyn Prepared> {
    if kernel.shape.contains(&0) {
        return identity_fill(kernel).map_or(Box::new(Nothing), |fill| prepare(&fill, target));
    }
    let lowered = lower(kernel, &target.instructions.specialise());
    let steps = 2 + kernel.values.iter().map(cost).sum::<usize>();
    let cycles = kernel.shape.iter().product::<usize>().saturating_mul(steps) / 12;
    Box::new(Tiled::new(lowered, cycles, target.threads))
}

/// Roughly how many additions a value takes as long as.
fn cost(value: &Value) -> usize {
    use hetr_graph::Unary::{Cos, Erf, Exp, Expm1, Gelu, Log, Log1p, Sigmoid, Sin, Tanh};
    match value.instr {
        Instr::Apply(
            Elementwise::Unary(Exp | Expm1 | Log | Log1p | Sin | Cos | Tanh | Sigmoid | Gelu | Erf),
            _,
        ) => 12,
        _ => 1,
    }
}

/// The kernel that sets a checked view of floats to zero.
pub fn zeros(view: &View, shape: &[usize], target: Target) -> Box<dyn Prepared> {
    let values = vec![Value { dtype: view.dtype, instr: Instr::Constant(Scalar::Float(0.0)) }];
    let stores = vec![Store { value: 0, view: view.clone() }];
    prepare(&Fused { shape: shape.to_vec(), kind: FusionKind::Map, values, stores }, target)
}

/// What is left of a reduction of no elements, if `kernel` is one.
fn identity_fill(kernel: &Fused) -> Option<Fused> {
    let FusionKind::Reduce { axes } = &kernel.kind else { return None };
    let &Value { dtype, instr: Instr::Reduce(reduction, _) } = kernel.values.last()? else {
        return None;
    };
    let mut shape = kernel.shape.clone();
    axes.iter().for_each(|&axis| shape[axis] = 1);
    let values = vec![Value { dtype, instr: Instr::Constant(reduction.identity(dtype)) }];
    let stores = kernel.stores.iter().filter(|store| store.value + 1 == kernel.values.len());
    let stores = stores.map(|store| Store { value: 0, view: store.view.clone() }).collect();
    Some(Fused { shape, kind: FusionKind::Map, values, stores })
}

struct Tiled {
    lowered: Lowered,
    cycles: usize,
    tiles_per_task: usize,
    /// The tiles that reduce together form a group, which is cut into `chunks` tasks.
    groups: usize,
    chunks: usize,
    tiles_per_chunk: usize,
    accumulator_bytes: usize,
}

impl Tiled {
    fn new(lowered: Lowered, cycles: usize, threads: usize) -> Self {
        let bytes = lowered.accumulator.as_ref().map_or(0, |total| total.len * total.dtype.size());
        let accumulator_bytes = bytes.next_multiple_of(ALIGNMENT);
        let tiles = lowered.tiling.reduced_tiles();
        let groups = lowered.tiling.tiles() / tiles;
        // The square root balances the rounding within a chunk against that of merging them.
        let most_chunks = (MAX_CHUNK_BYTES / accumulator_bytes.max(1) / groups).max(1);
        let tiles_per_chunk =
            tiles.isqrt().max(MIN_TILES_PER_CHUNK).max(tiles.div_ceil(most_chunks));
        let chunks = tiles.div_ceil(tiles_per_chunk);
        let tiles_per_task = (groups / threads.max(1)).clamp(1, MAX_TILES_PER_TASK);
        Self { lowered, cycles, tiles_per_task, groups, chunks, tiles_per_chunk, accumulator_bytes }
    }

    /// Runs a kernel without an accumulator, under the contract of [`Prepared::run`].
    unsafe fn map(&self, context: &Context) {
        let Self { groups: tiles, tiles_per_task, .. } = *self;
        // SAFETY: the contract is the same, and each tile goes to one thread.
        context.share(tiles.div_ceil(tiles_per_task), self.cycles, |scratch, tasks| unsafe {
            let mut machine = Machine::new(&self.lowered, context, scratch);
            for task in tasks {
                machine.run_tiles(task * tiles_per_task..tiles.min((task + 1) * tiles_per_task));
            }
        });
    }

    /// Runs a kernel with an accumulator, under the contract of [`Prepared::run`].
    unsafe fn reduce(&self, context: &Context, accumulator: &Accumulator) {
        let Self { groups, chunks, tiles_per_chunk, accumulator_bytes, .. } = *self;
        let (steps, tiles) = (&self.lowered.steps, self.lowered.tiling.reduced_tiles());
        let chunk_results = |task: usize| context.shared_scratch::<u8>(task * accumulator_bytes);

        // SAFETY: the contract is the same, and each chunk has its own tiles and accumulator.
        context.share(groups * chunks, self.cycles, |scratch, tasks| unsafe {
            let mut machine = Machine::new(&self.lowered, context, scratch);
            for task in tasks {
                let (group, first) = (task / chunks * tiles, task % chunks * tiles_per_chunk);
                if chunks > 1 {
                    machine.accumulator = chunk_results(task);
                }
                machine.run_at(group, &steps.begin);
                machine.run_tiles(group + first..group + tiles.min(first + tiles_per_chunk));
                if chunks == 1 {
                    machine.run_at(group, &steps.finish);
                }
            }
        });
        if chunks == 1 {
            return;
        }

        let stride = accumulator_bytes / accumulator.dtype.size();
        // SAFETY: the contract is the same, and each group has its own accumulators and results.
        context.share(groups, groups * chunks * stride / 4, |scratch, groups| unsafe {
            let mut machine = Machine::new(&self.lowered, context, scratch);
            for group in groups {
                let out = Matrix::row_major(chunk_results(group * chunks), stride);
                let inputs = [Matrix::row_major(chunk_results(group * chunks + 1), stride); 3];
                (accumulator.merge)(&Call {
                    rows: chunks - 1,
                    columns: accumulator.len,
                    out,
                    inputs,
                });
                machine.accumulator = out.start;
                machine.run_at(group * tiles, &steps.finish);
            }
        });
    }
}

impl Prepared for Tiled {
    fn scratch(&self) -> Scratch {
        let chunks = if self.chunks > 1 { self.groups * self.chunks } else { 0 };
        let per_thread = Machine::bytes(&self.lowered) + self.accumulator_bytes;
        Scratch { shared: chunks * self.accumulator_bytes, per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        // SAFETY: the contract is the same.
        unsafe {
            match &self.lowered.accumulator {
                Some(accumulator) => self.reduce(context, accumulator),
                None => self.map(context),
            }
        }
        Ok(())
    }
}
