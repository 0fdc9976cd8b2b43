//! Matmuls of a few rows, as in decoding. They read each weight once, in the dtype that it is kept
//! in, so the memory's bandwidth is all that limits them.

use hetr_graph::DType;
use hetr_graph::program::Epilogue;

use super::batch::Class;
use super::function::{Function, emit};
use super::matmul::Stack;
use super::scratch::{VECTOR_BYTES, has_aligned_rows};
use super::{Renderer, THREADS};

/// With more rows, cuBLAS is ahead. For mixed dtypes it needs a copy first, so there are two limits.
const MAX_ROWS: usize = 4;
const MAX_MIXED_ROWS: usize = 8;
/// About two for each multiprocessor.
const ENOUGH_BLOCKS: usize = 256;

impl Renderer<'_> {
    /// Multiplies, and says so, if one operand is a few vectors and the other is aligned.
    pub(super) fn matvec(&mut self, [a, b]: [&Stack; 2], out: &Stack, epilogue: &Epilogue) -> bool {
        let [batch, m, n] = out.shape;
        let ([x, w], names) = match m <= n {
            true => ([a.clone(), b.clone()], ["row", "column"]),
            false => ([b.transposed(), a.transposed()], ["column", "row"]),
        };
        let ([_, rows, k], columns) = (x.shape, w.shape[2]);
        let is_aligned = |stack: &Stack| has_aligned_rows(&stack.view, &stack.shape);
        let lies_along = is_aligned(&w.transposed()) && is_aligned(&x);
        let lies_across = is_aligned(&w) && x.view.strides[2] == 1;
        let most = if x.view.dtype == w.view.dtype { MAX_ROWS } else { MAX_MIXED_ROWS };
        let is_narrow = w.view.dtype.size() <= x.view.dtype.size() && out.view.dtype != DType::F64;
        if batch > 1 || rows > most || !is_narrow || !(lies_along || lies_across) {
            return false;
        }

        let mut function = Function::default();
        emit!(function, "const auto store = [&](Index row, Index column, f32 sum) {{");
        let axes = [("0", 1), (names[0], m), (names[1], n)];
        function
            .store(("sum", DType::F32), epilogue, &out.view, |to, view| to.element(view, &axes));
        emit!(function, "}};");
        let operands = [(&x, 1), (&w, if lies_along { 2 } else { 1 })].map(|(stack, axis)| {
            let stride = if stack.shape[axis] == 1 { 0 } else { stack.view.strides[axis] };
            format!("{}, {stride}", function.pointer(&stack.view))
        });
        let rest = format!("{}, {columns}, {k}, store", operands.join(", "));
        let threads = if lies_along {
            // With more rows, a warp uses what it loads of them for more columns.
            let each = rows.div_ceil(2).next_power_of_two();
            emit!(function, "matvec_along<{rows}, {each}>(THREAD, {rest});");
            32 * columns.div_ceil(each)
        } else {
            let packs = columns * w.view.dtype.size() / VECTOR_BYTES;
            let across = (packs / ENOUGH_BLOCKS).clamp(2, 8).next_power_of_two();
            emit!(function, "matvec_across<{rows}, {across}>(block, {rest});");
            THREADS * packs.div_ceil(across)
        };
        self.launch_as(Some(Class::MatrixVector), function, threads, THREADS);
        true
    }
}
