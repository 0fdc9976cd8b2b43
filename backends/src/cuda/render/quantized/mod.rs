//! Matmuls by weights in blocks. A few rows read each weight once, a warp to each output. More rows
//! share the decoded weights in tiles. Both multiply bytes, and so agree with the CPU to rounding.

mod experts;

use hetr_graph::blocks::{BlockLayout, Field, NON_LINEAR, Packed};
use hetr_graph::op::{ACTIVATION_GROUP, MIN_ACTIVATION};
use hetr_graph::program::{Call, Operand, View};
use hetr_graph::{BlockFormat, DType, Op};

use super::batch::Class;
use super::function::{Function, emit};
use super::{Renderer, THREADS};
use crate::codegen::blocks::members;
use crate::problem::CANONICAL;

/// The most rows that a warp takes, and the side of a tile.
const WARP_ROWS: usize = 8;
const TILE: usize = 64;
/// The size of a `Rounded`.
const ROUNDED_WORDS: usize = 12;
/// Rooms of this size and of each smaller power of two fit a block's shared memory together.
const MAX_SHARED_GROUPS: usize = 512;
const ENOUGH_BLOCKS: usize = 256;

/// `[.., output, input]`, dense.
struct Weights {
    view: View,
    format: Option<BlockFormat>,
    outputs: usize,
    inputs: usize,
    /// The elements from one output to the next.
    stride: usize,
}

/// Defines the `format` of the blocks in `view`.
fn define(function: &mut Function, format: BlockFormat, view: &View) {
    let layout @ BlockLayout { elements, bytes, group, factor, min_factor, is_non_linear, .. } =
        format.layout();
    let [scale, min] = [0, 1].map(|which| {
        let members =
            members(layout, which).map(|(least, steps)| format!("{{{least}, {steps:#x}ull}}"));
        let Packed { flip, zero, .. } = layout.scale_and_min(0)[which];
        format!("{{{}, {flip}, {}}}", members.join(", "), -zero)
    });
    emit!(
        function,
        "static const i8 non_linear[] = {{{}}};",
        NON_LINEAR.map(|x| x.to_string()).join(", ")
    );
    let [low, high] = [layout.low, layout.high]
        .map(|Field { start, run, width }| format!("{{{start}, {run}, {width}}}"));
    // Whole bytes are read as they are, with their sign.
    let zero = if layout.low.width == 8 { 0 } else { layout.zero };
    emit!(
        function,
        "const Blocks format = {{{elements}, {bytes}, {group}, {factor}, {}, {}, {}, {}, {is_non_linear}, {low}, {high}, {zero}, {{{scale}, {min}}}, non_linear}};",
        min_factor.unwrap_or(0),
        1 << (view.alignment() | bytes).trailing_zeros(),
        layout.is_factor_f32,
        min_factor.is_some()
    );
}

/// The rows of a band, where each matrix meets about `usual` rows and at most `most`.
fn band_rows(usual: usize, most: usize) -> usize {
    if usual > WARP_ROWS { TILE } else { most.clamp(1, WARP_ROWS) }
}

impl Renderer<'_> {
    pub(super) fn dequantize(&mut self, call: &Call) {
        let Op::Dequantize(op) = &call.op else { unreachable!("{} has no blocks", call.op) };
        let (layout, out) = (op.format.layout(), call.output());
        let blocks = out.shape.iter().product::<usize>() / layout.elements;
        if blocks == 0 {
            return;
        }
        let (from, mut function) = (self.evenly_placed(&call.inputs[0]), Function::default());
        let count = function.spread_over(&[("number", blocks), ("word", layout.elements / 4)]);
        function.counts_to(blocks * layout.elements.max(layout.bytes));
        define(&mut function, op.format, &from);
        emit!(function, "const u8* own = {} + number * {};", function.pointer(&from), layout.bytes);
        emit!(function, "const Factors factors = factors_of(format, own, 4 * word);");
        emit!(function, "const i32 quants = quants_of(format, own, 4 * word);");
        emit!(
            function,
            "EACH(e, 4) {}[4 * i + e] = factors.scale * ((i8)(quants >> 8 * e) - format.zero) - factors.offset;",
            function.pointer(&out.view)
        );
        self.launch(function, count, THREADS);
    }

    pub(super) fn quantized_matmul(&mut self, call: &Call) {
        let (Op::QuantizedMatmul(op), &[rows, 1, inputs]) = (&call.op, &call.inputs[0].shape[..])
        else {
            unreachable!("{CANONICAL}")
        };
        let out = call.output();
        if inputs == 0 || out.shape.contains(&0) {
            return self.clear(&out.shape, &out.view);
        }
        let weights = self.weights(&call.inputs[1], Some(op.format), [out.shape[1], inputs]);
        if rows <= WARP_ROWS && rows * inputs <= MAX_SHARED_GROUPS * ACTIVATION_GROUP {
            return self.quantized_matvec(&weights, [&call.inputs[0].view, &out.view], rows);
        }
        let (x, each) = (self.rounded(&call.inputs[0].view, rows * inputs), band_rows(rows, rows));
        self.project(&weights, [&x, &out.view], [rows.div_ceil(each), each], |function| {
            emit!(
                function,
                "const u32 rows = smaller<Index>({rows} - band * {each}, {each}), matrix = 0;"
            );
            emit!(function, "const auto to = [&](u32 m) {{ return (u64)band * {each} + m; }};");
            emit!(function, "const auto from = to;");
        });
    }

    /// Each block rounds the rows itself. That saves a launch, and lets the projections of one input
    /// share theirs.
    fn quantized_matvec(&mut self, weights: &Weights, [x, out]: [&View; 2], rows: usize) {
        let Weights { view, format, outputs, inputs, stride } = weights;
        let (groups, mut function) = (inputs / ACTIVATION_GROUP, Function::default());
        let (w, x, out) = (function.pointer(view), function.pointer(x), function.pointer(out));
        let (warps, room) = (THREADS / 32, (rows * groups).next_power_of_two().max(64));
        let each = (outputs / (warps * ENOUGH_BLOCKS)).clamp(1, 8);
        let first = format!("THREAD / 32 * {each}");
        define(&mut function, format.expect("the weights are blocks"), view);
        emit!(
            function,
            "const Rounded* all = rounded_by_block<{room}>({x}, {}, {MIN_ACTIVATION:e}f);",
            rows * groups
        );
        emit!(function, "const auto x = [&](u32 m) {{ return all + m * {groups}; }};");
        emit!(
            function,
            "for (u64 n = {first}; n < smaller<u64>({first} + {each}, {outputs}); ++n) {{"
        );
        emit!(
            function,
            "const auto store = [&](u32 m, f32 sum) {{ if (THREAD % 32 == 0) {out}[m * {outputs}ull + n] = sum; }};"
        );
        emit!(
            function,
            "warp_product<{rows}>(format, {w} + n * {stride}, {inputs}, {rows}, x, store);"
        );
        emit!(function, "}}");
        self.launch_as(Some(Class::MatrixVector), function, 32 * outputs.div_ceil(each), THREADS);
    }

    /// Blocks are read two bytes at a time.
    fn evenly_placed(&mut self, Operand { shape, view }: &Operand) -> View {
        if view.alignment() >= 2 { view.clone() } else { self.copied(view, shape, view.dtype) }
    }

    fn weights(
        &mut self,
        operand: &Operand,
        format: Option<BlockFormat>,
        [outputs, inputs]: [usize; 2],
    ) -> Weights {
        let stride = operand.shape[operand.shape.len() - 1];
        Weights { view: self.evenly_placed(operand), format, outputs, inputs, stride }
    }

    /// A `Rounded` for each group of the `count` elements of `x`.
    fn rounded(&mut self, x: &View, count: usize) -> View {
        let groups = count / ACTIVATION_GROUP;
        let (rounded, mut function) =
            (self.scratch(DType::F32, &[groups, ROUNDED_WORDS]), Function::default());
        let (x, to) = (function.pointer(x), function.pointer(&rounded));
        emit!(
            function,
            "round_group({x}, THREAD / 4, {groups}, {MIN_ACTIVATION:e}f, (Rounded*){to});"
        );
        self.launch(function, 4 * groups, THREADS);
        rounded
    }

    /// Multiplies `bands` of up to `each` rows of `x`, which is rounded if the weights are blocks.
    /// For a `band`, `locate` defines how many `rows` it has, which `matrix` they meet, and which
    /// rows of `x` and `out` they are: `from(m)` and `to(m)`.
    fn project(
        &mut self,
        Weights { view, format, outputs, inputs, stride }: &Weights,
        [x, out]: [&View; 2],
        [bands, each]: [usize; 2],
        locate: impl Fn(&mut Function),
    ) {
        let mut function = Function::default();
        let (columns, threads) = if each == TILE { (TILE, THREADS) } else { (1, 32) };
        let count = function.spread_over(&[
            ("band", bands),
            ("part", outputs.div_ceil(columns)),
            ("thread", threads),
        ]);
        locate(&mut function);
        emit!(function, "if (rows == 0) return;");
        emit!(function, "const u32 first = part * {columns};");
        let (w, x, out) = (function.pointer(view), function.pointer(x), function.pointer(out));
        let w = format!("{w} + ((u64)matrix * {outputs} + first) * {stride}");
        let (format, row) = match format {
            Some(format) => {
                define(&mut function, *format, view);
                (
                    "format, ",
                    format!("(const Rounded*){x} + from(m) * {}", inputs / ACTIVATION_GROUP),
                )
            }
            None => ("", format!("{x} + from(m) * {inputs}")),
        };
        emit!(function, "const auto x = [&](u32 m) {{ return {row}; }};");
        let result = format!("{out}[to(m) * {outputs} + first");
        if each == TILE {
            emit!(
                function,
                "const auto store = [&](u32 m, u32 n, f32 sum) {{ {result} + n] = sum; }};"
            );
            let (w, columns) = (
                format!("Rows<{}>{{{w}, {stride}}}", view.dtype),
                format!("smaller({outputs}u - first, {TILE}u)"),
            );
            emit!(function, "block_product({format}{w}, {inputs}, rows, {columns}, x, store);");
        } else {
            emit!(
                function,
                "const auto store = [&](u32 m, f32 sum) {{ if (thread == 0) {result}] = sum; }};"
            );
            emit!(function, "warp_product<{each}>({format}{w}, {inputs}, rows, x, store);");
        }
        self.launch(function, count, THREADS);
    }
}
