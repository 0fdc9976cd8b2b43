//! Matmuls. cuBLAS takes matrices with one unit stride and evenly spaced batches, and any
//! others are copied first. What it does badly or not at all is a fused reduction.

use hetr_graph::program::{Call, Fused, FusionKind, Instr, Store, Value, View};
use hetr_graph::{Binary, DType, Elementwise, Kind, Reduction};

use super::function::merged;
use super::{Address, Command, Renderer};
use crate::problem::MatMul;

const MAX_SIZE: usize = i32::MAX as usize;
/// Some of cuBLAS's kernels lay the batch along an axis of the grid that ends at 65,535. A round
/// number keeps the later parts aligned.
const MAX_BATCH: usize = 63 << 10;

/// `c = scale * a * b`, plus the old `c` if it accumulates, in cuBLAS's column-major terms.
#[derive(Debug)]
pub struct Gemm {
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub a: Operand,
    pub b: Operand,
    pub c: Operand,
    pub scale: f64,
    pub accumulates: bool,
}

#[derive(Debug)]
pub struct Operand {
    pub start: Address,
    pub dtype: DType,
    /// Whether it lies in memory by rows.
    pub is_transposed: bool,
    /// Elements from one column in memory to the next.
    pub leading: usize,
    /// Elements from one matrix to the next. Zero shares an operand: cuBLAS's manual rules that
    /// out, but NVIDIA's own libraries rely on it.
    pub step: usize,
}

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
        stack.operand().is_some().then_some(stack)
    }

    pub fn transposed(&self) -> Self {
        let mut other = self.clone();
        other.view.strides.swap(1, 2);
        other.shape.swap(1, 2);
        other
    }

    /// `len` positions along `axis`, from `start` on.
    pub fn part(&self, axis: usize, start: usize, len: usize) -> Self {
        let mut part = self.clone();
        part.view.offset += start * self.view.strides[axis] * self.view.dtype.size();
        part.shape[axis] = len;
        part
    }

    fn operand(&self) -> Option<Operand> {
        let Self { view, shape } = self;
        [(1, 2), (2, 1)].into_iter().find_map(|(inner, outer)| {
            let leading = if shape[outer] == 1 { shape[inner] } else { view.strides[outer] };
            let fits = (shape[inner] == 1 || view.strides[inner] == 1)
                && (shape[inner]..=MAX_SIZE).contains(&leading);
            let (start, dtype, step) = (view.into(), view.dtype, view.strides[0]);
            fits.then_some(Operand { start, dtype, is_transposed: inner == 2, leading, step })
        })
    }
}

impl Renderer {
    pub(super) fn matmul(&mut self, call: &Call) {
        let kernel = &MatMul::of(call);
        let &MatMul { ref batch, m, n, k, ref lhs, ref rhs, ref out } = kernel;
        let sizes = [batch.iter().product(), m, n, k];
        let is_thin = k == 1 || [m, n] == [1, 1];
        let fits = sizes.iter().all(|size| (1..=MAX_SIZE).contains(size));
        if out.dtype.kind() != Kind::Float || is_thin || !fits {
            return self.fused(&as_reduction(kernel));
        }
        let shapes = kernel.shapes();
        let (lhs, rhs) = (self.stack(lhs, &shapes[0]), self.stack(rhs, &shapes[1]));
        let (out, copy) = self.target(out, &shapes[2]);
        self.gemm([&lhs, &rhs], &out, 1.0, false);
        copy.iter().for_each(|copy| self.fused(copy));
    }

    /// `view` as cuBLAS can read it.
    pub(super) fn stack(&mut self, view: &View, shape: &[usize]) -> Stack {
        Stack::of(view, shape).unwrap_or_else(|| {
            let (copy, stack) = self.twin(view, shape);
            self.write(shape, Instr::Load(view.clone()), &copy);
            stack
        })
    }

    /// Where cuBLAS can write what is meant for `view`, and the copy that must follow, if any.
    pub(super) fn target(&mut self, view: &View, shape: &[usize]) -> (Stack, Option<Fused>) {
        Stack::of(view, shape).map(|stack| (stack, None)).unwrap_or_else(|| {
            let (copy, stack) = self.twin(view, shape);
            (stack, Some(Fused::writing(shape, Instr::Load(copy), view)))
        })
    }

    /// Dense scratch that lies by rows or by columns as `view` does, so that copies are coalesced.
    fn twin(&mut self, view: &View, shape: &[usize]) -> (View, Stack) {
        let (mut copy, rows) = (self.scratch(view.dtype, shape), shape.len() - 2);
        if view.strides[rows] == 1 {
            copy.strides[rows..].copy_from_slice(&[1, shape[rows]]);
        }
        let stack = Stack::of(&copy, shape).expect("cuBLAS takes dense matrices");
        (copy, stack)
    }

    pub(super) fn gemm(&mut self, [a, b]: [&Stack; 2], c: &Stack, scale: f64, accumulates: bool) {
        let operand = |stack: &Stack| stack.operand().expect("a part of a stack is one");
        if operand(c).is_transposed {
            // cuBLAS writes by columns, and those of the transposed matmul are the rows of this.
            return self.gemm(
                [&b.transposed(), &a.transposed()],
                &c.transposed(),
                scale,
                accumulates,
            );
        }
        let ([batch, m, n], k) = (c.shape, a.shape[2]);
        for first in (0..batch).step_by(MAX_BATCH) {
            let batch = MAX_BATCH.min(batch - first);
            let [a, b, c] = [a, b, c].map(|stack| operand(&stack.part(0, first, batch)));
            self.commands.push(Command::Gemm(Gemm { batch, m, n, k, a, b, c, scale, accumulates }));
        }
    }
}

/// The matmul as a sum over the axes `[batch.., m, n, k]`.
fn as_reduction(MatMul { batch, m, n, k, lhs, rhs, out }: &MatMul) -> Fused {
    let at = batch.len();
    let spread = |view: &View, axes: [usize; 2]| {
        let mut strides = [&view.strides[..at], &[0; 3]].concat();
        [strides[at + axes[0]], strides[at + axes[1]]] = [view.strides[at], view.strides[at + 1]];
        View { strides, ..view.clone() }
    };
    let loads = [spread(lhs, [0, 2]), spread(rhs, [2, 1])];
    let loads = loads.map(|view| Value { dtype: view.dtype, instr: Instr::Load(view) });
    let work = [
        Instr::Apply(Elementwise::Cast, vec![0]),
        Instr::Apply(Elementwise::Cast, vec![1]),
        Instr::Apply(Elementwise::Binary(Binary::Mul), vec![2, 3]),
        Instr::Reduce(Reduction::Sum, 4),
    ];
    Fused {
        shape: [batch, &[*m, *n, *k][..]].concat(),
        kind: FusionKind::Reduce { axes: vec![at + 2] },
        values: loads
            .into_iter()
            .chain(work.map(|instr| Value { dtype: out.dtype, instr }))
            .collect(),
        stores: vec![Store { value: 5, view: spread(out, [0, 1]) }],
    }
}
