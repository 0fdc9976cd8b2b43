//! The matmul of a loop's round: a few rows by f32 weights that are packed and in cache. It takes about
//! a microsecond, so it has no blocks, no scratch and no prefetching to set up.

use hetr_graph::program::{BadIndex, Call, Instr, View};
use hetr_graph::{Binary, Elementwise};

use super::{Micro, TILE_ROWS, Tile, row_tiles, strides};
use crate::cpu::epilogue;
use crate::cpu::kernel::{Context, Prepared, Target};
use crate::cpu::packed::{Matrices, Multiplier, Packing};
use crate::problem::MatMul;

/// More rows are worth blocking for.
const MAX_ROWS: usize = 8 * TILE_ROWS;

struct Resident {
    kernel: MatMul,
    /// A term that the map which follows would add.
    addend: Option<View>,
    packing: Packing,
    micro: Micro<f32>,
}

pub fn suits(kernel: &MatMul) -> bool {
    kernel.batch.is_empty() && kernel.m <= MAX_ROWS && kernel.k > 0 && strides(&kernel.out)[1] == 1
}

pub fn prepare(mut kernel: MatMul, call: &Call, target: Target) -> Box<dyn Prepared> {
    let micro: Micro<f32> = target.instructions.specialise();
    let mut multiplier = Multiplier::new(kernel.rhs.dtype, target);
    multiplier.width = micro.thin(kernel.m).map_or(micro.tile_columns, |(columns, _)| columns);
    let packing =
        Packing::new(Matrices::of(&kernel.rhs, &[], [kernel.k, kernel.n]), &multiplier, target);
    let addend = sum_in(call).map(|[addend, sum]| {
        kernel.out = sum.clone();
        addend.clone()
    });
    let has_applied = addend.is_some();
    epilogue::finished(
        Box::new(Resident { kernel, addend, packing, micro }),
        has_applied,
        call,
        target,
    )
}

/// The other term and the sum, if the map of `call` only adds rows to its result.
fn sum_in(call: &Call) -> Option<[&View; 2]> {
    let (map, result) = (call.then.as_ref()?, &call.output().view);
    let ([a, b, sum], [store]) = (&map.values[..], &map.stores[..]) else { return None };
    let (Instr::Load(a), Instr::Load(b)) = (&a.instr, &b.instr) else { return None };
    let is_result = |view: &View| (view.storage, view.offset) == (result.storage, result.offset);
    let adds = matches!(&sum.instr, Instr::Apply(Elementwise::Binary(Binary::Add), terms) if terms[0] != terms[1]);
    let other = if is_result(a) { b } else { a };
    let fits = adds && store.value == 2 && is_result(a) != is_result(b) && other.strides[1] == 1;
    fits.then_some([other, &store.view])
}

impl Prepared for Resident {
    fn packing(&self) -> Option<&Packing> {
        Some(&self.packing)
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let (Self { packing, micro, .. }, &MatMul { m, n, k, .. }) = (self, &self.kernel);
        let packed = context.packed.expect("its loop packs the weights");
        context.share(packing.panels(), m.max(2) * n * k / 16, |_, panels| {
            let matrix = |view| context.matrix::<f32>(view, &[], 0);
            let (out, lhs, addend) = (
                matrix(&self.kernel.out),
                matrix(&self.kernel.lhs),
                self.addend.as_ref().map(matrix),
            );
            for panel in panels {
                let (rhs, all) =
                    (packing.panel(packed.start().cast(), 0, panel).cast(), packing.columns(panel));
                let tile = |row: usize, column: usize, columns| {
                    let at = panel * packing.width + column;
                    let (out, addend) = (out.skip(row, at), addend.map(|all| all.skip(row, at)));
                    let (lhs, rhs) = (lhs.skip(row, 0), rhs.skip(0, column));
                    Tile { out, lhs, rhs, columns, depth: k, addend, ahead: (lhs.start, 0) }
                };
                // SAFETY: each tile is within the checked views and its panel, which one thread has.
                unsafe {
                    if let Some((_, thin)) = micro.thin(m).filter(|&(columns, _)| columns == all) {
                        thin(&tile(0, 0, all));
                        continue;
                    }
                    for column in (0..all).step_by(micro.tile_columns) {
                        for rows in row_tiles(m, TILE_ROWS) {
                            micro.compute(
                                &tile(rows.start, column, micro.tile_columns.min(all - column)),
                                rows.len(),
                            );
                        }
                    }
                }
            }
        });
        Ok(())
    }
}
