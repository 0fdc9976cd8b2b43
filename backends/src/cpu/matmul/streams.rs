//! The loops that read weights from memory once, and widen them in registers.

use std::array::from_fn;

use hetr_graph::half::{bf16, f16};

use super::{Gemm, Size};
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{MAX_LANES, Single, Specialised, Vector, inlined, prefetch};

/// The rows of weights that are read side by side.
pub const STREAMS: usize = 4;
/// The rows of the left operand that share a read, if there is more than one.
pub const SHARERS: usize = 4;
/// How far ahead each stream is prefetched.
const AHEAD_BYTES: usize = 2048;

/// A type in which weights are stored.
pub trait Weight: Copy + Default + 'static {
    /// Reads a whole vector, which the caller vouches for.
    unsafe fn load<S: Single>(from: *const Self) -> S;
}

macro_rules! weights {
    ($($weight:ty: |$from:ident| $load:expr;)*) => {$(
        impl Weight for $weight {
            #[inline(always)]
            unsafe fn load<S: Single>($from: *const Self) -> S {
                // SAFETY: the contract is the same.
                unsafe { $load }
            }
        }
    )*};
}

weights! {
    f32: |from| S::load(from, S::LANES);
    bf16: |from| S::load_bf16(from.cast());
    f16: |from| S::load_f16(from.cast());
    i8: |from| S::load_i8(from);
}

/// [`Vector::load`] for weights.
#[inline(always)]
unsafe fn load<S: Single, W: Weight>(from: *const W, lanes: usize) -> S {
    // SAFETY: the caller vouches for `lanes` elements, and the array holds any vector.
    unsafe {
        if lanes == S::LANES {
            return W::load(from);
        }
        let mut padded = [W::default(); MAX_LANES];
        padded.as_mut_ptr().copy_from_nonoverlapping(from, lanes);
        W::load(padded.as_ptr())
    }
}

/// Computes a matmul of the size that it names. One of several rows takes at most [`SHARERS`].
pub type Routine<W> = unsafe fn(Gemm<f32, W>);

/// The routines for one type of weight and one instruction set. Each pair is for one row of the
/// left operand, and for several.
pub struct Streams<W> {
    pub dots: [Routine<W>; 2],
    pub sums: [Routine<W>; 2],
    pub widen: unsafe fn(Matrix<f32>, Matrix<W>, usize, usize),
}

impl<W: Weight> Specialised for Streams<W> {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self {
            dots: [dots::<S, W, 1>, dots::<S, W, SHARERS>],
            sums: [sums::<S, W, 1>, sums::<S, W, SHARERS>],
            widen: widen::<S, W>,
        }
    }
}

/// For operands that are both contiguous along `k`. Each stream has its own part of the columns,
/// so that it runs through memory without a break.
unsafe fn dots<S: Single, W: Weight, const M: usize>(matmul: Gemm<f32, W>) {
    let Gemm { out, lhs, rhs, size: Size { m, n, k } } = matmul;
    // SAFETY: every position is within the size, since surplus rows and columns repeat the last.
    S::enable(inlined!(move || unsafe {
        let (rows, part): ([_; M], _) =
            (from_fn(|row| lhs.at(row.min(m - 1), 0)), n.div_ceil(STREAMS));
        for first in 0..part {
            let columns: [_; STREAMS] = from_fn(|stream| (first + stream * part).min(n - 1));
            let (weights, mut sums) =
                (columns.map(|column| rhs.at(0, column)), [[S::zero(); STREAMS]; M]);
            S::sweep(
                k,
                inlined!(|at, lanes| {
                    for stream in 0..STREAMS {
                        prefetch(weights[stream].add(at).wrapping_byte_add(AHEAD_BYTES));
                        let weight = load::<S, W>(weights[stream].add(at), lanes);
                        for row in 0..M {
                            sums[row][stream] = S::load(rows[row].add(at), lanes)
                                .mul_add(weight, sums[row][stream]);
                        }
                    }
                }),
            );
            for (row, sums) in sums.into_iter().enumerate() {
                for stream in 0..STREAMS {
                    *out.at(row.min(m - 1), columns[stream]) = sums[stream].fold(S::add);
                }
            }
        }
    }));
}

/// For weights and a result that are contiguous along `n`. Each stream has its own part of `k`.
unsafe fn sums<S: Single, W: Weight, const M: usize>(matmul: Gemm<f32, W>) {
    let Gemm { out, lhs, rhs, size: Size { m, n, k } } = matmul;
    // SAFETY: every position is within the size, since surplus rows repeat the last.
    S::enable(inlined!(move || unsafe {
        (0..m).for_each(|row| out.at(row, 0).write_bytes(0, n));
        let part = k / STREAMS;
        for first in 0..part {
            add_rows::<S, W, M, STREAMS>(
                out,
                lhs,
                rhs,
                [m, n],
                from_fn(|stream| first + stream * part),
            );
        }
        for step in part * STREAMS..k {
            add_rows::<S, W, M, 1>(out, lhs, rhs, [m, n], [step]);
        }
    }));
}

/// Adds the terms of these `steps` of `k` to a result of `m` by `n`.
#[inline(always)]
unsafe fn add_rows<S: Single, W: Weight, const M: usize, const N: usize>(
    out: Matrix<f32>,
    lhs: Matrix<f32>,
    rhs: Matrix<W>,
    [m, n]: [usize; 2],
    steps: [usize; N],
) {
    // SAFETY: the caller vouches for the size and the steps.
    unsafe {
        let (weights, mut factors) = (steps.map(|step| rhs.at(step, 0)), [[S::zero(); N]; M]);
        for (row, factors) in factors.iter_mut().enumerate() {
            for stream in 0..N {
                factors[stream] = S::splat(*lhs.at(row.min(m - 1), steps[stream]));
            }
        }
        S::sweep(
            n,
            inlined!(|at, lanes| {
                let mut terms = [S::zero(); N];
                for stream in 0..N {
                    prefetch(weights[stream].add(at).wrapping_byte_add(AHEAD_BYTES));
                    terms[stream] = load::<S, W>(weights[stream].add(at), lanes);
                }
                for (row, factors) in factors.iter().enumerate() {
                    if row < m {
                        let to = out.at(row, 0).add(at);
                        let mut sum = S::load(to, lanes);
                        for stream in 0..N {
                            sum = factors[stream].mul_add(terms[stream], sum);
                        }
                        sum.store(to, lanes);
                    }
                }
            }),
        );
    }
}

/// Widens `rows` by `columns` weights, which both matrices have. The rows of `to` are contiguous.
unsafe fn widen<S: Single, W: Weight>(
    to: Matrix<f32>,
    from: Matrix<W>,
    rows: usize,
    columns: usize,
) {
    // SAFETY: every position is within the extent.
    S::enable(inlined!(move || unsafe {
        for row in 0..rows {
            let to = to.at(row, 0);
            if from.column_stride == 1 {
                S::sweep(
                    columns,
                    inlined!(|at, lanes| {
                        prefetch(from.at(row + 2 * STREAMS, 0).wrapping_add(at));
                        load::<S, W>(from.at(row, 0).add(at), lanes).store(to.add(at), lanes);
                    }),
                );
            } else {
                for at in 0..columns {
                    load::<S, W>(from.at(row, at), 1).store(to.add(at), 1);
                }
            }
        }
    }));
}
