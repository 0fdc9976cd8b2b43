//! Matmuls by weights in blocks. A few rows multiply their bytes. For many, the weights are restored a
//! part at a time. Both round the rows as the CPU does.

use hetr_graph::blocks::{BlockLayout, Field, NON_LINEAR, Packed};
use hetr_graph::op::{ACTIVATION_GROUP, MIN_ACTIVATION};
use hetr_graph::program::{Call, Epilogue, Operand, View};
use hetr_graph::{BlockFormat, DType, Op};

use super::Renderer;
use super::matmul::Product;
use super::matvec::{MAX_ROWS, Weights};
use super::shader::{Shader, emit, groups};
use super::tensors::Access;
use crate::codegen::THREADS;
use crate::codegen::blocks::members;
use crate::codegen::scratch::advanced;
use crate::problem::CANONICAL;

/// The elements that a thread decodes at once.
const SLICE: usize = ACTIVATION_GROUP;
/// With more rows, restoring the weights pays.
const MAX_BYTE_ROWS: usize = 3 * MAX_ROWS;
/// How many weights are restored at a time.
const RESTORED_ELEMENTS: usize = if cfg!(test) { 1 << 14 } else { 1 << 24 };

/// `view` as `[1, rows, columns]`.
fn matrix(view: &View, columns: usize) -> View {
    View { strides: vec![0, columns, 1], ..view.clone() }
}

impl Renderer {
    /// Declares what `blocks.wgsl` needs for the blocks in `view`, which hold so many `elements`.
    pub(super) fn define_blocks(
        &mut self,
        shader: &mut Shader,
        format: BlockFormat,
        view: &View,
        elements: usize,
    ) {
        let layout @ BlockLayout { bytes, group, factor, min_factor, low, high, .. } =
            format.layout();
        let size = elements / layout.elements * bytes;
        let mut view = View { strides: vec![1], ..view.clone() };
        if view.alignment() < 4 {
            let copy = self.room.take(DType::U8, &[size]);
            self.copy(&[size], &view, &copy);
            view = copy;
        }
        let runs = [low, high].into_iter().filter(|field| field.run > 1);
        let alignment = runs.fold(view.alignment() | bytes, |all, field| all | field.start);
        let (words, all) =
            (View { dtype: DType::U32, ..view }, [("at", vec![(size.div_ceil(4), 1)])]);
        shader.counts_to(size);
        let word = shader.access(Access::Load, &words, &all);
        shader.function("word(at: u32) -> u32", word + ")");
        if alignment.is_multiple_of(16) {
            let quad = shader.access(Access::LoadPack, &words, &all);
            shader.function("quad(at: u32) -> vec4<u32>", quad + ")");
        }

        // Whole bytes are read as they are, with their sign.
        let zero = if low.width == 8 { 0 } else { layout.zero as usize };
        shader.constants([
            ("BYTES", bytes),
            ("GROUP", group),
            ("SLICES", layout.elements / SLICE),
            ("ZERO", zero),
        ]);
        shader.constants([("FACTOR", factor), ("MIN_FACTOR", min_factor.unwrap_or(0))]);
        shader.flags([
            ("HAS_QUADS", alignment.is_multiple_of(16)),
            ("HAS_WORDS", alignment.is_multiple_of(4)),
            ("HAS_MINS", min_factor.is_some()),
            ("IS_FACTOR_F32", layout.is_factor_f32),
            ("IS_NON_LINEAR", layout.is_non_linear),
        ]);
        for (name, Field { start, run, width }) in [("LOW", low), ("HIGH", high)] {
            emit!(shader, "const {name} = vec3({start}u, {run}u, {width}u);");
        }
        for (which, name) in ["SCALES", "MINS"].into_iter().enumerate() {
            let Packed { flip, zero, .. } = layout.scale_and_min(0)[which];
            let member = |(least, steps): (u64, u64)| {
                format!("vec3({least}u, {:#x}u, {:#x}u)", steps as u32, steps >> 32)
            };
            emit!(
                shader,
                "const {name} = array({});",
                members(layout, which).map(member).join(", ")
            );
            emit!(shader, "const {name}_FLIP = {flip}u;");
            emit!(shader, "const {name}_ZERO = {zero}i;");
        }
        let table: [u32; 4] = bytemuck::cast(NON_LINEAR);
        emit!(
            shader,
            "const NON_LINEAR = vec4({});",
            table.map(|word| format!("{word:#x}u")).join(", ")
        );
        emit!(shader, "const MIN_ACTIVATION = {:#x}u;", MIN_ACTIVATION.to_bits());
    }

    pub(super) fn dequantize(&mut self, call: &Call) {
        let Op::Dequantize(op) = &call.op else { unreachable!("{} has no blocks", call.op) };
        let Operand { shape, view } = call.output();
        self.restore(op.format, &call.inputs[0].view, shape.iter().product(), view);
    }

    /// Writes the `elements` of some blocks. Both tensors are dense.
    fn restore(&mut self, format: BlockFormat, blocks: &View, elements: usize, to: &View) {
        if elements > 0 {
            let mut shader = self.shader();
            self.define_blocks(&mut shader, format, blocks, elements);
            self.by_slices(shader, "dequantize", elements, to);
        }
    }

    fn by_slices(&mut self, mut shader: Shader, entry: &str, elements: usize, to: &View) {
        let count = elements / SLICE;
        shader.constants([("COUNT", count)]);
        shader.writer(&matrix(to, SLICE), &[1], [count, SLICE], &Epilogue::default(), 4);
        self.dispatch(shader, entry, count.div_ceil(THREADS));
    }

    pub(super) fn quantized_matmul(&mut self, call: &Call) {
        let (Op::QuantizedMatmul(op), &[rows, 1, inputs]) = (&call.op, &call.inputs[0].shape[..])
        else {
            unreachable!("{CANONICAL}")
        };
        let Operand { shape, view: out } = call.output();
        if inputs == 0 || shape.contains(&0) {
            return self.fill(shape, 0.0, out);
        }
        let ([x, blocks], outputs) = (crate::problem::views(call), shape[1]);
        let weights =
            Weights { view: blocks, format: Some(op.format), matrices: &[1], outputs, inputs };
        let (x, out) = (matrix(&x, inputs), matrix(out, outputs));
        if rows > MAX_BYTE_ROWS {
            return self.on_restored(&weights, op.format, [&x, &out], rows);
        }
        for first in (0..rows).step_by(MAX_ROWS) {
            let (mut shader, count) = (self.shader(), MAX_ROWS.min(rows - first));
            shader.function("matrix_of(band: u32) -> u32", "0u");
            shader.function("source_of(band: u32) -> u32", "0u");
            shader.reader("rows", &advanced(&x, 1, first), &[1], [count, inputs]);
            shader.writer(
                &advanced(&out, 1, first),
                &[1],
                [count, outputs],
                &Epilogue::default(),
                1,
            );
            self.by_bands(shader, &weights, [1, count]);
        }
    }

    fn on_restored(
        &mut self,
        weights: &Weights,
        format: BlockFormat,
        [x, out]: [&View; 2],
        rows: usize,
    ) {
        let (&Weights { outputs, inputs, .. }, mut shader) = (weights, self.shader());
        let rounded = self.room.take(DType::F32, &[rows, inputs]);
        emit!(shader, "const MIN_ACTIVATION = {:#x}u;", MIN_ACTIVATION.to_bits());
        shader.reader("rows", &matrix(x, SLICE), &[1], [rows * inputs / SLICE, SLICE]);
        self.by_slices(shader, "round_rows", rows * inputs, &rounded);

        let step = (RESTORED_ELEMENTS / inputs).next_multiple_of(64).clamp(1, outputs);
        let restored = self.room.take(DType::F32, &[step, inputs]);
        let row_bytes = format.bytes_of(inputs).expect("the call was checked");
        for first in (0..outputs).step_by(step) {
            let (count, taken) = (step.min(outputs - first), self.room.taken.end);
            let blocks =
                View { offset: weights.view.offset + first * row_bytes, ..weights.view.clone() };
            self.restore(format, &blocks, count * inputs, &restored);
            let [row, column, term] = [("row", rows), ("column", count), ("term", inputs)];
            self.tiled(&Product {
                sizes: [1, rows, count, inputs],
                operands: [
                    &|shader| {
                        emit!(shader, "return {};", shader.load(&rounded, &groups(&[row, term])))
                    },
                    &|shader| {
                        emit!(
                            shader,
                            "return {};",
                            shader.load(&restored, &groups(&[column, term]))
                        )
                    },
                ],
                lie_along: [true; 2],
                are_f16: false,
                out: &advanced(out, 2, first),
                out_axes: groups(&[("batch", 1), row, column]),
                locate: &|_| {},
                epilogue: &Epilogue::default(),
            });
            self.room.taken.end = taken;
        }
    }
}
