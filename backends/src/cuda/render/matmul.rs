//! Matmuls. cuBLASLt takes matrices of one dtype, with one unit stride and evenly spaced batches,
//! and any others are copied first. What it does badly or not at all goes to kernels of our own.

use hetr_graph::op::Real;
use hetr_graph::program::{Call, Epilogue, Operand, View};
use hetr_graph::{DType, Kind, Unary};

use super::function::{Function, emit};
use super::scalar::cast;
use super::scratch::{VECTOR_BYTES, has_aligned_rows};
use super::tiled::Product;
use super::{AMPERE, Activation, Address, Gemm, Matrices, Problem, Renderer, THREADS};
use crate::codegen::index::merged;
use crate::codegen::rewrite;
use crate::codegen::scratch::advanced;
use crate::problem::MatMul;

const MAX_SIZE: usize = i32::MAX as usize;
/// Some of cuBLAS's kernels lay the batch along an axis of the grid that ends at 65,535. A round
/// number keeps the later parts aligned.
const MAX_BATCH: usize = 63 << 10;

/// From this many products on, and this length of every axis, copies repay the faster kernels that
/// aligned 16-bit operands get.
const MIN_PADDED: [usize; 2] = if cfg!(test) { [1 << 14, 16] } else { [1 << 28, 128] };
/// How many weights are widened at a time. They stay in the L2 cache.
const WIDENED_ELEMENTS: usize = if cfg!(test) { 1 << 12 } else { 1 << 22 };

/// Matrices: a view of three axes, with its shape.
#[derive(Clone)]
pub struct Stack {
    pub view: View,
    pub shape: [usize; 3],
}

impl Stack {
    /// `view` with its leading axes as one, if cuBLAS can take it so.
    fn of(view: &View, shape: &[usize]) -> Option<Self> {
        let (batch, &[rows, columns]) = shape.split_last_chunk()?;
        let (count, step) = match merged(batch.iter().copied().zip(view.strides.clone()))[..] {
            [] => (1, 0),
            [axis] => axis,
            _ => return None,
        };
        let strides = [&[step], &view.strides[batch.len()..]].concat();
        let stack = Self { view: View { strides, ..view.clone() }, shape: [count, rows, columns] };
        stack.matrices().is_some().then_some(stack)
    }

    pub fn transposed(&self) -> Self {
        let mut other = self.clone();
        other.view.strides.swap(1, 2);
        other.shape.swap(1, 2);
        other
    }

    /// `len` positions along `axis`, from `start` on.
    pub fn part(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut part = Self { view: advanced(&self.view, axis, start), ..*self };
        part.shape[axis] = len;
        part
    }

    /// What adds these matrices to a product.
    pub fn as_residual(&self) -> Epilogue {
        let residual = Some(Operand { shape: self.shape.into(), view: self.view.clone() });
        Epilogue { residual, ..Epilogue::default() }
    }

    fn matrices(&self) -> Option<Matrices> {
        let Self { view, shape } = self;
        [(2, 1), (1, 2)].into_iter().find_map(|(inner, outer)| {
            let leading = if shape[outer] == 1 { shape[inner] } else { view.strides[outer] };
            let fits = (shape[inner] == 1 || view.strides[inner] == 1)
                && (shape[inner]..=MAX_SIZE).contains(&leading);
            let (dtype, step) = (view.dtype, if shape[0] == 1 { 0 } else { view.strides[0] });
            let alignment = 1 << (view.alignment() | (step * dtype.size()) | 256).trailing_zeros();
            fits.then_some(Matrices { dtype, is_transposed: inner == 2, leading, step, alignment })
        })
    }

    fn is_aligned(&self) -> bool {
        [self.clone(), self.transposed()].iter().any(|own| has_aligned_rows(&own.view, &own.shape))
    }

    /// Whether it would be, if its rows were shorter.
    fn starts_aligned(&self) -> bool {
        self.matrices().is_some_and(|own| {
            own.alignment >= VECTOR_BYTES
                && (own.leading * own.dtype.size()).is_multiple_of(VECTOR_BYTES)
        })
    }
}

impl Renderer<'_> {
    pub(super) fn matmul(&mut self, call: &Call) {
        let (kernel, epilogue) = (&MatMul::of(call), &call.epilogue);
        let &MatMul { ref batch, m, n, k, ref lhs, ref rhs, ref out } = kernel;
        let (sizes, shapes) = ([batch.iter().product(), m, n, k], kernel.shapes());
        let is_thin = k == 1 || [m, n] == [1, 1];
        let fits = sizes.iter().all(|size| (1..=MAX_SIZE).contains(size));
        if out.dtype.kind() != Kind::Float || is_thin || !fits {
            let wide = out.dtype.widened();
            let sums = if wide == out.dtype { out.clone() } else { self.scratch(wide, &shapes[2]) };
            self.fused(&rewrite::matmul(&MatMul { out: sums.clone(), ..kernel.clone() }));
            return self.finish(&shapes[2], &sums, epilogue, out);
        }
        let (lhs, rhs) = (self.stack(lhs, &shapes[0]), self.stack(rhs, &shapes[1]));
        match self.target(out, &shapes[2]) {
            (stack, None) => {
                let mut epilogue = epilogue.clone();
                if let Some(Operand { shape, view }) = &mut epilogue.residual {
                    (*shape, view.strides) = (stack.shape.into(), stack.view.strides.clone());
                }
                self.multiply([&lhs, &rhs], &stack, &epilogue);
            }
            (stack, Some(twin)) => {
                self.multiply([&lhs, &rhs], &stack, &Epilogue::default());
                self.finish(&shapes[2], &twin, epilogue, out);
            }
        }
    }

    /// `view` as cuBLAS can read it.
    pub(super) fn stack(&mut self, view: &View, shape: &[usize]) -> Stack {
        let (stack, twin) = self.target(view, shape);
        twin.iter().for_each(|twin| self.copy(shape, view, twin));
        stack
    }

    /// Where cuBLAS can write what is meant for `view`. If that is elsewhere, it also comes with the
    /// axes of `view`.
    pub(super) fn target(&mut self, view: &View, shape: &[usize]) -> (Stack, Option<View>) {
        Stack::of(view, shape).map(|stack| (stack, None)).unwrap_or_else(|| {
            let twin = self.twin(view, shape);
            (Stack::of(&twin, shape).expect("cuBLAS takes dense matrices"), Some(twin))
        })
    }

    /// Dense scratch that lies by rows or by columns as `view` does, so that copies are coalesced.
    fn twin(&mut self, view: &View, shape: &[usize]) -> View {
        let (mut twin, rows) = (self.scratch(view.dtype, shape), shape.len() - 2);
        if view.strides[rows] == 1 {
            twin.strides[rows..].copy_from_slice(&[1, shape[rows]]);
        }
        twin
    }

    fn multiply(&mut self, operands @ [a, b]: [&Stack; 2], out: &Stack, epilogue: &Epilogue) {
        let [m, n, k] = [out.shape[1], out.shape[2], a.shape[2]];
        let is_large = m.saturating_mul(n).saturating_mul(k) >= MIN_PADDED[0]
            && m.min(n).min(k) >= MIN_PADDED[1];
        if self.matvec(operands, out, epilogue) {
        } else if a.view.dtype != b.view.dtype {
            match a.view.dtype {
                DType::F32 => self.mixed(operands, out),
                _ => self.mixed([&b.transposed(), &a.transposed()], &out.transposed()),
            }
            self.finish(&out.shape, &out.view, epilogue, &out.view);
        } else if a.view.dtype.size() == 2
            && is_large
            && ![a, b, out].map(Stack::is_aligned).iter().all(|&is| is)
        {
            match [a, b, out].map(Stack::starts_aligned) {
                [true, true, true] if *epilogue == Epilogue::default() => {
                    self.trimmed(operands, out)
                }
                _ => self.padded(operands, out, epilogue),
            }
        } else {
            self.gemm(operands, out, 1.0, epilogue);
        }
    }

    /// Multiplies the ragged ends of the axes apart from the rest, which then gets a fast kernel.
    fn trimmed(&mut self, [a, b]: [&Stack; 2], out: &Stack) {
        // The ragged end comes first, so that the greater part of a sum is rounded only once.
        let cut = |len: usize| {
            let whole = len - len % (VECTOR_BYTES / 2);
            [(whole, len - whole), (0, whole)].into_iter().filter(|&(_, len)| len > 0)
        };
        for (row, m) in cut(out.shape[1]) {
            for (column, n) in cut(out.shape[2]) {
                let (out, mut epilogue) =
                    (out.part(1, row, m).part(2, column, n), Epilogue::default());
                for (term, k) in cut(a.shape[2]) {
                    let a = a.part(1, row, m).part(2, term, k);
                    self.gemm([&a, &b.part(1, term, k).part(2, column, n)], &out, 1.0, &epilogue);
                    epilogue = out.as_residual();
                }
            }
        }
    }

    /// Multiplies copies that are padded with zeros, where lowering could not align the rows.
    fn padded(&mut self, [a, b]: [&Stack; 2], out: &Stack, epilogue: &Epilogue) {
        let letters = [(a, ['m', 'k']), (b, ['k', 'n']), (out, ['m', 'n'])];
        let is_innermost = |letter| {
            letters
                .iter()
                .any(|(stack, own)| own[usize::from(stack.view.strides[1] != 1)] == letter)
        };
        let [a, b, whole] = letters.map(|(stack, own)| {
            let mut shape = stack.shape;
            for axis in (1..3).filter(|&axis| is_innermost(own[axis - 1])) {
                shape[axis] = shape[axis].next_multiple_of(VECTOR_BYTES / 2);
            }
            if shape == stack.shape && stack.is_aligned() {
                return stack.clone();
            }
            let copy = Stack { view: self.twin(&stack.view, &shape), shape };
            if !std::ptr::eq(stack, out) {
                self.copy(&stack.shape, &stack.view, &copy.view);
                for (axis, len) in [1, 2].map(|axis| (axis, stack.shape[axis])) {
                    let margin = copy.part(axis, len, shape[axis] - len);
                    self.clear(&margin.shape, &margin.view);
                }
            }
            copy
        });
        if whole.view == out.view {
            return self.gemm([&a, &b], out, 1.0, epilogue);
        }
        self.gemm([&a, &b], &whole, 1.0, &Epilogue::default());
        self.finish(&out.shape, &whole.view, epilogue, &out.view);
    }

    /// `x` in f32 times `weights` in a lower precision, which no library takes.
    fn mixed(&mut self, [x, weights]: [&Stack; 2], out: &Stack) {
        let plain = Epilogue::default();
        if weights.view.dtype == DType::BF16 && self.architecture >= AMPERE {
            // Three bf16 hold all the digits of an f32, and tensor cores are ten times as fast.
            let terms = self.terms(x);
            self.gemm([&terms[2], weights], out, 1.0, &plain);
            return [1, 0]
                .into_iter()
                .for_each(|at| self.gemm([&terms[at], weights], out, 1.0, &out.as_residual()));
        }
        let [batch, k, n] = weights.shape;
        let step = (WIDENED_ELEMENTS / (batch * k)).next_multiple_of(VECTOR_BYTES).clamp(1, n);
        let shape = [batch, k, step];
        let room = Stack {
            view: self.twin(&View { dtype: DType::F32, ..weights.view.clone() }, &shape),
            shape,
        };
        for first in (0..n).step_by(step) {
            let len = step.min(n - first);
            let (part, wide) = (weights.part(2, first, len), room.part(2, 0, len));
            self.copy(&part.shape, &part.view, &wide.view);
            self.gemm([x, &wide], &out.part(2, first, len), 1.0, &plain);
        }
    }

    /// Matrices of bf16 whose sum is `x`, the largest first.
    fn terms(&mut self, x: &Stack) -> [Stack; 3] {
        let terms = [(); 3].map(|()| Stack { view: self.scratch(DType::BF16, &x.shape), ..*x });
        let axes = [("b", x.shape[0]), ("m", x.shape[1]), ("k", x.shape[2])];
        let mut function = Function::default();
        let count = function.spread_over(&axes);
        emit!(function, "f32 rest = {};", function.element(&x.view, &axes));
        for term in &terms {
            // Cut off rather than rounded, so that the largest numbers do not overflow.
            let term = function.element(&term.view, &axes);
            emit!(
                function,
                "{term} = to_bf16(rest != rest ? rest : __uint_as_float(__float_as_uint(rest) >> 16 << 16));"
            );
            emit!(function, "rest = rest == widen({term}) ? 0 : rest - widen({term});");
        }
        self.launch(function, count, THREADS);
        terms
    }

    /// `out = scale * a * b`, and then the epilogue, whose residual may be `out`.
    pub(super) fn gemm(
        &mut self,
        operands: [&Stack; 2],
        out: &Stack,
        scale: f64,
        epilogue: &Epilogue,
    ) {
        let accumulates = epilogue.residual.as_ref().is_some_and(|own| own.view == out.view);
        if self.by_library(operands, out, scale, epilogue) {
            return;
        } else if !accumulates && self.by_library(operands, out, scale, &Epilogue::default()) {
            return self.finish(&out.shape, &out.view, epilogue, &out.view);
        }
        let ([a, b], [batch, m, n]) = (operands, out.shape);
        let [batch, m, n, k] = [("at", batch), ("row", m), ("column", n), ("term", a.shape[2])];
        let read = |function: &mut Function, Stack { view, .. }: &Stack, axes: [_; 3]| {
            let element = function.element(view, &axes);
            emit!(function, "return {};", cast(view.dtype, &element, view.dtype.widened()));
        };
        self.tiled(&Product {
            axes: [batch, m, n, k].map(|axis| vec![axis]),
            operands: [&|to| read(to, a, [batch, m, k]), &|to| read(to, b, [batch, k, n])],
            lie_along: [a.view.strides[2] == 1, b.view.strides[1] == 1],
            scale,
            out: (&out.view, vec![batch, m, n]),
            epilogue,
        });
    }

    /// Whether cuBLASLt does all of it.
    fn by_library(
        &mut self,
        [a, b]: [&Stack; 2],
        out: &Stack,
        scale: f64,
        epilogue: &Epilogue,
    ) -> bool {
        let matrices = |stack: &Stack| stack.matrices().expect("a part of a stack is one");
        let Epilogue { bias, residual, activation, floor, ceiling } = epilogue;
        let activation = match (activation, floor, ceiling) {
            (None, None, None) => None,
            (None, Some(0.0), None) => Some(Activation::Relu),
            // Its accuracy is not stated, so it serves only where the result is rounded anyway.
            (Some(Unary::Gelu), None, None) if out.view.dtype.size() == 2 => Some(Activation::Gelu),
            _ => return false,
        };
        let addend = residual.as_ref().map_or(&out.view, |residual| &residual.view);
        let mut stacks =
            [a.clone(), b.clone(), Stack { view: addend.clone(), ..*out }, out.clone()];
        // cuBLAS writes by columns, and those of the transposed matmul are the rows of this.
        if matrices(out).is_transposed {
            stacks = [1, 0, 2, 3].map(|at| stacks[at].transposed());
        } else if bias.is_some() {
            return false;
        }

        let ([all, m, n], k) = (stacks[3].shape, stacks[0].shape[2]);
        let mut calls = Vec::new();
        for first in (0..all).step_by(MAX_BATCH) {
            let batch = MAX_BATCH.min(all - first);
            let parts = stacks.each_ref().map(|stack| stack.part(0, first, batch));
            let mut matrices = parts.each_ref().map(matrices);
            for (result, part) in
                matrices.iter_mut().zip(&parts).skip(2).filter(|(own, _)| own.is_transposed)
            {
                // One that is dense both ways.
                let leading = if n == 1 { m } else { part.view.strides[2] };
                (result.is_transposed, result.leading) = (false, leading);
            }
            let (scale, adds, has_bias) = (Real(scale), residual.is_some(), bias.is_some());
            let gemm = Gemm { batch, m, n, k, matrices, scale, adds, has_bias, activation };
            let Some(plan) = self.plan(Problem::Gemm(gemm)) else { return false };
            calls.push((plan, parts.map(|part| Address::from(&part.view))));
        }
        let bias = bias.as_ref().map(|Operand { shape, view }| {
            let is_fit = view.dtype == out.view.dtype
                && view.strides[0] == 1
                && view.alignment() >= VECTOR_BYTES;
            Address::from(&if is_fit {
                view.clone()
            } else {
                self.copied(view, shape, out.view.dtype)
            })
        });
        for (plan, tensors) in calls {
            self.call_library(plan, tensors.into_iter().chain(bias).collect());
        }
        true
    }
}
