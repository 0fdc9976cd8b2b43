//! Matmuls of a few rows, as in decoding. They read each weight once, as it is kept, so the memory's
//! bandwidth is all that limits them.

use hetr_graph::program::{Epilogue, View};
use hetr_graph::{BlockFormat, DType, Reduction};

use super::Renderer;
use super::shader::Shader;
use crate::codegen::THREADS;
use crate::problem::MatMul;

pub const MAX_ROWS: usize = 8;
/// So many slices of rounded rows fit the memory of any workgroup.
const MAX_SLICES: usize = 512;
/// What fills a large GPU. With more outputs, a thread uses what it reads of a row for several.
const ENOUGH_THREADS: usize = 1 << 16;
const ENOUGH_OUTPUTS: usize = if cfg!(test) { 32 } else { 2048 };

/// `[matrices.., outputs, inputs]`, where the inputs may be blocks.
pub struct Weights<'a> {
    pub view: View,
    pub format: Option<BlockFormat>,
    pub matrices: &'a [usize],
    pub outputs: usize,
    pub inputs: usize,
}

impl Renderer {
    /// Multiplies, and says so, if there are few rows and each column of the weights lies along memory.
    pub(super) fn matvec(&mut self, kernel: &MatMul, epilogue: &Epilogue) -> bool {
        let &MatMul { ref batch, m, n, k, ref lhs, ref out, .. } = kernel;
        let mut view = kernel.rhs.clone();
        view.strides.swap(batch.len(), batch.len() + 1);
        if m > MAX_ROWS || view.strides[batch.len() + 1] != 1 || !(16..1 << 20).contains(&k) {
            return false;
        }
        let mut shader = self.shader();
        shader.function("matrix_of(band: u32) -> u32", "band");
        shader.function("source_of(band: u32) -> u32", "band");
        shader.reader("rows", lhs, batch, [m, k]);
        shader.writer(out, batch, [m, n], epilogue, 1);
        let weights = Weights { view, format: None, matrices: batch, outputs: n, inputs: k };
        self.by_bands(shader, &weights, [batch.iter().product(), m]);
        true
    }

    /// Multiplies `bands` of so many `rows`. The shader has `matrix_of`, `source_of`, `rows` and `put`.
    pub(super) fn by_bands(
        &mut self,
        mut shader: Shader,
        weights: &Weights,
        [bands, rows]: [usize; 2],
    ) {
        let &Weights { ref view, format, matrices, outputs, inputs } = weights;
        let all = bands * outputs;
        let (lanes, columns) = match format {
            Some(format) => {
                let room = (inputs / 32).min(MAX_SLICES / rows / 32 * 32);
                shader.constants([("ROOM", room), ("N", outputs)]);
                self.define_blocks(
                    &mut shader,
                    format,
                    view,
                    matrices.iter().product::<usize>() * outputs * inputs,
                );
                (32, 1 << (all / ENOUGH_OUTPUTS).clamp(1, if rows > 2 { 2 } else { 4 }).ilog2())
            }
            None => {
                let columns = if all >= ENOUGH_OUTPUTS { 2 } else { 1 };
                let lanes = (ENOUGH_THREADS * columns / all)
                    .clamp(32, THREADS)
                    .min(inputs / 16)
                    .next_power_of_two();
                shader.constants([(
                    "DEPTH",
                    if rows > 2 { 2 } else { 4 }.min(inputs.div_ceil(4 * lanes)),
                )]);
                shader.reader("weights", view, matrices, [outputs, inputs]);
                (lanes, columns)
            }
        };
        let groups = (outputs.div_ceil(columns) * lanes).div_ceil(THREADS);
        shader.constants([
            ("ROWS", rows),
            ("COLUMNS", columns),
            ("LANES", lanes),
            ("K", inputs),
            ("GROUPS_PER_BAND", groups),
        ]);
        shader.counts_to(groups * THREADS);
        shader.products = (all * rows).saturating_mul(inputs);
        shader.combiner("sum_of_lanes", Reduction::Sum, Some(DType::F32), [lanes, 1]);
        self.dispatch(
            shader,
            if format.is_some() { "matvec_on_blocks" } else { "matvec" },
            bands * groups,
        );
    }
}
