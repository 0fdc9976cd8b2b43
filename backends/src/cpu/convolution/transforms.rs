//! The transforms of Winograd's F(2×2, 3×3), with vectors along the channels.
//!
//! Each maps a square of pixels or taps to sixteen *points*, or back. It is one small matrix,
//! applied to the rows and then to the columns. See Lavin and Gray, "Fast Algorithms for
//! Convolutional Neural Networks".

use hetr_graph::DType;

use super::tiles::MAX_WIDTH;
use crate::cpu::simd::{MAX_LANES, Single, Specialised, Vector, inlined, partial};

pub const POINTS: usize = 16;
/// The elements from one point's matrix to the next: not a power of two, for the cache's sake.
pub const POINT_STRIDE: usize = MAX_WIDTH * MAX_WIDTH + MAX_LANES;

/// Takes the square in row-major order, the first point, and the elements that each has.
pub type Transform = unsafe fn(&[*mut f32], *mut f32, usize);

pub struct Transforms {
    /// From 4×4 pixels of a dtype.
    pub source: fn(DType) -> Transform,
    /// From 3×3 taps, which may be rounded to bf16 first.
    pub filter: fn(bool) -> Transform,
    /// To 2×2 pixels.
    pub output: Transform,
    /// The transpose of `output`.
    pub output_grad: fn(DType) -> Transform,
    /// The transpose of `filter`.
    pub filter_grad: Transform,
}

impl Specialised for Transforms {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        macro_rules! transform {
            ($to_points:literal, $read:ident, |$($x:ident),*| $result:expr) => {
                // SAFETY: the contract is the same.
                |square, points, len| unsafe {
                    let matrix = inlined!(|[$($x),*]: [S; _]| $result);
                    transform::<S, _, _, $to_points>(square, points, len, inlined!(|start, at, lanes| $read::<S>(start, at, lanes)), matrix)
                }
            };
        }
        macro_rules! either {
            ($is_second:expr, $first:ident, $second:ident, $($matrix:tt)*) => {
                if $is_second { transform!(true, $second, $($matrix)*) } else { transform!(true, $first, $($matrix)*) }
            };
        }
        Self {
            source: |dtype| {
                either!(dtype == DType::BF16, plain, widened, |a, b, c, d| [
                    a.sub(c),
                    b.add(c),
                    c.sub(b),
                    b.sub(d)
                ])
            },
            filter: |rounds| {
                either!(rounds, plain, rounded, |a, b, c| [
                    a,
                    half(a.add(c).add(b)),
                    half(a.add(c).sub(b)),
                    c
                ])
            },
            output: transform!(false, plain, |a, b, c, d| [a.add(b).add(c), b.sub(c).sub(d)]),
            output_grad: |dtype| {
                either!(dtype == DType::BF16, plain, widened, |a, b| [
                    a,
                    a.add(b),
                    a.sub(b),
                    b.neg()
                ])
            },
            filter_grad: transform!(false, plain, |a, b, c, d| {
                [a.add(half(b.add(c))), half(b.sub(c)), d.add(half(b.add(c)))]
            }),
        }
    }
}

/// Reads some `lanes` from the element `at` on, which must exist.
#[inline(always)]
unsafe fn plain<S: Single>(start: *mut f32, at: usize, lanes: usize) -> S {
    // SAFETY: the contract is the same.
    unsafe { S::load(start.add(at), lanes) }
}

/// The same, of bf16.
#[inline(always)]
unsafe fn widened<S: Single>(start: *mut f32, at: usize, lanes: usize) -> S {
    // SAFETY: the contract is the same.
    unsafe { partial::load(start.cast::<u16>().add(at), lanes, S::load_bf16) }
}

/// The same, of f32 that it rounds to bf16.
#[inline(always)]
unsafe fn rounded<S: Single>(start: *mut f32, at: usize, lanes: usize) -> S {
    // SAFETY: the contract is the same.
    unsafe { plain::<S>(start, at, lanes).round_to_bf16() }
}

#[inline(always)]
fn half<S: Single>(x: S) -> S {
    x.mul(S::splat(0.5))
}

/// Every member of the square and every point must have `len` elements.
#[inline(always)]
unsafe fn transform<S: Single, const FROM: usize, const TO: usize, const TO_POINTS: bool>(
    square: &[*mut f32],
    points: *mut f32,
    len: usize,
    read: impl Fn(*mut f32, usize, usize) -> S,
    matrix: impl Fn([S; FROM]) -> [S; TO],
) {
    // SAFETY: the caller vouches for the elements.
    S::enable(inlined!(move || unsafe {
        let square = &square[..if TO_POINTS { FROM * FROM } else { TO * TO }];
        let start = inlined!(|is_point: bool, number: usize| match is_point {
            true => points.add(number * POINT_STRIDE),
            false => square[number],
        });
        let vector = inlined!(|at: usize, lanes: usize| {
            let mut columns = [[S::zero(); FROM]; TO];
            for row in 0..FROM {
                let mut values = [S::zero(); FROM];
                for (column, value) in values.iter_mut().enumerate() {
                    *value = read(start(!TO_POINTS, row * FROM + column), at, lanes);
                }
                columns.iter_mut().zip(matrix(values)).for_each(|(column, x)| column[row] = x);
            }
            for (column, &values) in columns.iter().enumerate() {
                for (row, value) in matrix(values).iter().enumerate() {
                    value.store(start(TO_POINTS, row * TO + column).add(at), lanes);
                }
            }
        });
        S::sweep(len, vector);
    }));
}
