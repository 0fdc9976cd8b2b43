//! Batched matmuls: the choice of a method, and the tasks that it is cut into.
//!
//! The method and every cut of `k` follow from lengths and strides alone. Only the cuts of `m` and
//! `n`, which change no sum, depend on the number of threads.
#![allow(unsafe_code)]

mod blocked;
mod direct;
mod flipped;
mod micro;
mod panels;
mod resident;
mod streams;
mod weights;

use hetr_graph::DType;
use hetr_graph::half::{bf16, f16};
use hetr_graph::program::{BadIndex, Call, View};

use self::blocked::Blocked;
use self::direct::{Dots, Plain};
use self::flipped::Flipped;
pub use self::micro::{DOTS, MAX_TILE_VECTORS, Micro, STEPS_PER_PREFETCH, TILE_ROWS, Tile};
pub use self::panels::{Ahead, Size, row_tiles};
use super::element::{Number, with_number};
use super::epilogue;
use super::kernel::{Context, Nothing, Prepared, Scratch, Target, Weighted};
use super::matrix::{Matrix, copy_elements};
use super::packed::{self, Matrices, Multiplier, Operands};
use super::simd::Specialised;
use crate::problem::{MatMul, zero_points};

/// With at most this many results, a long `k` is cut into slices that are summed afterwards.
const FEW_RESULTS: usize = 4096;
const MIN_SLICE: usize = 4096;
const MAX_SLICES: usize = 256;
/// With more rows and columns, packing both operands pays.
const LARGE: usize = 192;

/// The operands of one matmul, or of a part of it.
#[derive(Clone, Copy)]
struct Gemm<T, W = T> {
    out: Matrix<T>,
    lhs: Matrix<T>,
    rhs: Matrix<W>,
    size: Size,
}

/// A way to compute matmuls on one thread.
trait Method<T, W = T>: Send + Sync {
    /// The most rows and columns of a task's result.
    fn task_extent(&self) -> (usize, usize);

    /// The elements of scratch that a thread needs.
    fn scratch_len(&self) -> usize {
        0
    }

    /// Computes the matmuls in turn.
    ///
    /// # Safety
    ///
    /// Each has the strides that the method was chosen for, and matrices of its size, which is
    /// within the task extent. No other thread uses its result or `scratch`.
    unsafe fn compute(&self, matmuls: &mut dyn Iterator<Item = Gemm<T, W>>, scratch: *mut T);
}

pub fn prepare(call: &Call, target: Target) -> Box<dyn Prepared> {
    let kernel = MatMul::of(call);
    if kernel.batch.iter().product::<usize>() * kernel.m * kernel.n == 0 {
        return Box::new(Nothing);
    }
    let kernel = fold_batch(kernel);
    let is_plain = [&kernel.lhs, &kernel.rhs].iter().all(|view| view.dtype == DType::F32);
    if is_plain && target.weights == Weighted::InLoop && resident::suits(&kernel) {
        return resident::prepare(kernel, call, target);
    }
    let packs = is_plain && kernel.k > 0 && weights::are_worth_packing(&kernel);
    if packed::is_low_precision(call)
        || packs && (target.has_weights() || needs_panels(&kernel, target))
    {
        return on_words(kernel, call, target);
    }
    epilogue::finished(in_place(kernel, target), false, call, target)
}

/// Whether it is large, and its tiles are so narrow that the second-level cache cannot feed them.
fn needs_panels(&MatMul { m, n, k, .. }: &MatMul, target: Target) -> bool {
    m.min(n).min(2 * k) > LARGE && !Multiplier::new(DType::F32, target).is_wide()
}

fn on_words(mut kernel: MatMul, call: &Call, target: Target) -> Box<dyn Prepared> {
    let mut zero_points = zero_points(call);
    if !target.has_weights() && !call.rounds_weights && is_by_columns(&kernel) {
        kernel = transposed(kernel);
        zero_points.iter_mut().for_each(|views| views.reverse());
    }
    let MatMul { batch, m, n, k, lhs, rhs, out } = &kernel;
    let operands = Operands {
        left: Box::new(Matrices::of(lhs, batch, [*m, *k])),
        right: Matrices::of(rhs, batch, [*k, *n]),
        result: Matrices::of(out, batch, [*m, *n]),
        zero_points,
        has_weights: target.has_weights(),
    };
    packed::prepare(operands, call, target)
}

/// The methods that need no operand to be packed whole.
fn in_place(mut kernel: MatMul, target: Target) -> Box<dyn Prepared> {
    if kernel.lhs.dtype != kernel.out.dtype {
        kernel = fold_batch(transposed(kernel));
    } else if kernel.rhs.dtype == kernel.out.dtype {
        kernel = oriented(kernel);
    }
    match kernel.rhs.dtype {
        DType::BF16 => weights::prepare::<bf16>(kernel, target),
        DType::F16 => weights::prepare::<f16>(kernel, target),
        DType::I8 => weights::prepare::<i8>(kernel, target),
        DType::F32 if weights::suits_f32(&kernel) => weights::prepare::<f32>(kernel, target),
        DType::F32 if kernel.k > 0 => float::<f32>(kernel, target),
        DType::F64 if kernel.k > 0 => float::<f64>(kernel, target),
        dtype => with_number!(dtype, T => {
            let (method, slice) = (Box::new(Plain::new(&kernel)), kernel.k);
            Box::new(Batched::<T> { kernel, method, slice, slices: 1 })
        }),
    }
}

fn float<T: Number>(kernel: MatMul, target: Target) -> Box<dyn Prepared>
where
    Micro<T>: Specialised,
{
    let MatMul { m, n, k, .. } = kernel;
    let batch: usize = kernel.batch.iter().product();
    let few = batch * m * n <= FEW_RESULTS;
    let slice = if few { k.div_ceil(MAX_SLICES).max(MIN_SLICE).min(k) } else { k };
    let (size, slices) = (Size { m, n, k: slice }, k.div_ceil(slice));

    let micro = target.instructions.specialise();
    let (lhs, rhs) = (strides(&kernel.lhs), strides(&kernel.rhs));
    let method: Box<dyn Method<T>> = if Dots::suits(&micro, size, lhs, rhs) {
        Box::new(Dots::new(micro, size))
    } else if Flipped::suits(&micro, size, rhs) {
        Box::new(Flipped::new(micro, size))
    } else {
        let threads = target.threads.div_ceil(batch * slices);
        Box::new(Blocked::new(micro, size, lhs, rhs, threads))
    };
    Box::new(Batched { kernel, method, slice, slices })
}

/// The length of even parts, a multiple of `unit`, when `length` is cut into about `parts`.
fn part(length: usize, parts: usize, unit: usize) -> usize {
    length.div_ceil(parts).next_multiple_of(unit)
}

/// The strides between the rows and between the columns of a view's matrices.
fn strides(view: &View) -> [usize; 2] {
    *view.strides.last_chunk().expect("the rank was checked")
}

/// Turns batch axes that share the right operand into rows, so that it is packed once.
fn fold_batch(mut kernel: MatMul) -> MatMul {
    while let Some(&length) = kernel.batch.last() {
        let axis = kernel.batch.len() - 1;
        let continues = |view: &View| {
            kernel.m == 1 || view.strides[axis] == view.strides[axis + 1].wrapping_mul(kernel.m)
        };
        let shared = kernel.rhs.strides[axis] == 0;
        if length > 1 && !(shared && continues(&kernel.lhs) && continues(&kernel.out)) {
            break;
        }
        let dropped = if kernel.m == 1 { axis + 1 } else { axis };
        kernel.lhs.strides.remove(dropped);
        kernel.out.strides.remove(dropped);
        kernel.rhs.strides.remove(axis);
        kernel.batch.pop();
        kernel.m *= length;
    }
    kernel
}

/// Transposes the whole matmul if that lets vectors run along the rows of the result.
fn oriented(kernel: MatMul) -> MatMul {
    if is_by_columns(&kernel) { transposed(kernel) } else { kernel }
}

fn is_by_columns(kernel: &MatMul) -> bool {
    let [row_stride, column_stride] = strides(&kernel.out);
    kernel.n == 1 || kernel.m > 1 && row_stride == 1 && column_stride != 1
}

fn transposed(mut kernel: MatMul) -> MatMul {
    let axis = kernel.batch.len();
    for view in [&mut kernel.lhs, &mut kernel.rhs, &mut kernel.out] {
        view.strides.swap(axis, axis + 1);
    }
    std::mem::swap(&mut kernel.lhs, &mut kernel.rhs);
    std::mem::swap(&mut kernel.m, &mut kernel.n);
    kernel
}

struct Batched<T, W = T> {
    kernel: MatMul,
    method: Box<dyn Method<T, W>>,
    /// `k` is cut into `slices` of this length. Several leave their sums in the shared scratch.
    slice: usize,
    slices: usize,
}

impl<T: Number, W> Batched<T, W> {
    fn batch(&self) -> usize {
        self.kernel.batch.iter().product()
    }

    fn slice_sums(&self, context: &Context, index: usize, slice: usize) -> Matrix<T> {
        let MatMul { m, n, .. } = self.kernel;
        Matrix::row_major(context.shared_scratch((index * self.slices + slice) * m * n), n)
    }

    /// Tasks go down the rows first, so that neighbours share their right operand.
    fn task(&self, context: &Context, task: usize) -> Gemm<T, W> {
        let MatMul { batch, m, n, k, lhs, rhs, out } = &self.kernel;
        let (rows, columns) = self.method.task_extent();
        let (row, task) = (task % m.div_ceil(rows) * rows, task / m.div_ceil(rows));
        let (column, task) = (task % n.div_ceil(columns) * columns, task / n.div_ceil(columns));
        let (slice, index) = (task % self.slices, task / self.slices);
        let out = match self.slices {
            1 => context.matrix(out, batch, index),
            _ => self.slice_sums(context, index, slice),
        };
        let first = slice * self.slice;
        Gemm {
            out: out.skip(row, column),
            lhs: context.matrix(lhs, batch, index).skip(row, first),
            rhs: context.matrix(rhs, batch, index).skip(first, column),
            size: Size {
                m: rows.min(m - row),
                n: columns.min(n - column),
                k: self.slice.min(k - first),
            },
        }
    }

    /// Writes the results from the sums of all slices, under the contract of [`Prepared::run`].
    unsafe fn add_slices(&self, context: &Context) {
        let MatMul { batch, m, n, out, .. } = &self.kernel;
        for index in 0..self.batch() {
            let total = self.slice_sums(context, index, 0);
            // SAFETY: the scratch holds `m * n` sums for each slice, and the view was checked.
            unsafe {
                for slice in 1..self.slices {
                    let sums = self.slice_sums(context, index, slice).start;
                    for at in 0..m * n {
                        *total.start.add(at) = (*total.start.add(at)).plus(*sums.add(at));
                    }
                }
                copy_elements(context.matrix(out, batch, index), total, *m, *n);
            }
        }
    }
}

impl<T: Number, W> Prepared for Batched<T, W> {
    fn scratch(&self) -> Scratch {
        let results = self.batch() * self.kernel.m * self.kernel.n;
        let sums = if self.slices > 1 { self.slices * results } else { 0 };
        let per_thread = self.method.scratch_len() * size_of::<T>();
        Scratch { shared: sums * size_of::<T>(), per_thread }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let MatMul { m, n, k, .. } = self.kernel;
        let (rows, columns) = self.method.task_extent();
        let tasks = self.batch() * self.slices * m.div_ceil(rows) * n.div_ceil(columns);
        // Thin matmuls wait for memory rather than for arithmetic.
        let cycles = (self.batch() * m.max(8) * n.max(8)).saturating_mul(k + 8) / 32;
        context.share(tasks, cycles, |scratch, tasks| {
            let mut matmuls = tasks.map(|task| self.task(context, task));
            // SAFETY: tasks are disjoint parts of checked views, cut to the method's extent.
            unsafe { self.method.compute(&mut matmuls, scratch.cast()) };
        });
        if self.slices > 1 {
            // SAFETY: the contract is the same.
            unsafe { self.add_slices(context) };
        }
        Ok(())
    }
}
