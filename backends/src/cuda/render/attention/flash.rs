//! Attention in 16 bits on tensor cores. `flash.cuh` has the kernels.

use hetr_graph::DType;
use hetr_graph::program::{Call, Operand};

use crate::cuda::render::function::{Function, emit};
use crate::cuda::render::scratch::has_aligned_rows;
use crate::cuda::render::{AMPERE, Renderer};
use crate::problem::{Heads, results};

const THREADS: usize = 128;
/// The rows of a block if each of its warps has one fragment.
const ROWS: usize = 64;
/// Longer rows do not fit the registers.
const MAX_DIM: usize = 128;

pub fn suits(heads: &Heads, architecture: u32) -> bool {
    let fits = |len: usize| (1..=MAX_DIM).contains(&len) && len.is_multiple_of(8);
    architecture >= AMPERE
        && heads.q.dtype.size() == 2
        && fits(heads.head_dim)
        && fits(heads.value_dim)
}

pub fn is_fit(Operand { shape, view }: &Operand) -> bool {
    has_aligned_rows(view, shape)
}

/// A function whose blocks each have the `rows` from `first` on, of the `len` that a head has. Under
/// a causal mask the last queries have the most work, so they can be made to start first.
fn by_blocks(heads: &Heads, len: usize, rows: usize, is_reversed: bool) -> (Function, usize) {
    let (mut function, tiles) = (Function::default(), len.div_ceil(rows));
    function.unravel("block", &[("head", heads.count()), ("tile", tiles)]);
    let tile = if is_reversed { format!("({} - tile)", tiles - 1) } else { "tile".into() };
    emit!(function, "const u32 first = {tile} * {rows};");
    heads.define_masks(&mut function);
    (function, heads.count() * tiles * THREADS)
}

/// Whether a warp has the registers for larger tiles.
fn is_slim(heads: &Heads) -> bool {
    heads.head_dim.max(heads.value_dim) <= MAX_DIM / 2 && heads.dropout.is_none()
}

impl Renderer<'_> {
    pub(super) fn flash(&mut self, call: &Call) {
        let heads @ &Heads { queries, head_dim, value_dim, .. } = &Heads::of(call);
        let step = if is_slim(heads) { 64 } else { 32 };
        // Two fragments halve the reads of shared memory.
        let fragments =
            if is_slim(heads) && heads.bias.is_none() && queries > ROWS { 2 } else { 1 };
        let (mut function, threads) = by_blocks(heads, queries, fragments * ROWS, true);
        let operands = heads.operands(&mut function).join(", ");
        let [out, log_sum_exp] =
            results(call).map(|view| heads.rows(&mut function, view.as_ref(), queries, DType::F32));
        emit!(
            function,
            "flash_forward<{fragments}, {step}, {head_dim}, {value_dim}>(masks, first, {operands}, {out}, {log_sum_exp});"
        );
        self.launch(function, threads, THREADS);
    }

    pub(super) fn flash_gradient(&mut self, call: &Call) {
        let heads @ &Heads { queries, keys, head_dim, value_dim, .. } = &Heads::of(call);
        let notes = self.scratch(DType::F32, &[heads.count(), queries, 4]);
        let [q_grad, k_grad, v_grad] = results(call);
        let arguments = |function: &mut Function, saved: usize| {
            let mut all = heads.operands(function).to_vec();
            let saved = call.inputs[3..][..saved].iter();
            all.extend(
                saved.map(|input| heads.rows(function, Some(&input.view), queries, DType::F32)),
            );
            all.push(format!(
                "(QueryNotes*)({})",
                function.start(&notes, "head", &[heads.count()])
            ));
            all.join(", ")
        };

        let [by_queries, by_keys] = if is_slim(heads) { [64, 64] } else { [32, 16] };
        let (mut function, threads) = by_blocks(heads, queries, ROWS, true);
        let (inputs, grad) = (
            arguments(&mut function, 3),
            heads.rows(&mut function, q_grad.as_ref(), queries, DType::F32),
        );
        emit!(
            function,
            "flash_by_queries<{by_queries}, {head_dim}, {value_dim}>(masks, first, {inputs}, {grad});"
        );
        self.launch(function, threads, THREADS);

        if k_grad.is_some() || v_grad.is_some() {
            let (mut function, threads) = by_blocks(heads, keys, ROWS, false);
            let inputs = arguments(&mut function, 1);
            let grads = [k_grad, v_grad]
                .map(|view| heads.rows(&mut function, view.as_ref(), keys, DType::F32));
            let grads = grads.join(", ");
            emit!(
                function,
                "flash_by_keys<{by_keys}, {head_dim}, {value_dim}>(masks, first, {inputs}, {grads});"
            );
            self.launch(function, threads, THREADS);
        }
    }
}
