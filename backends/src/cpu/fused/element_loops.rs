//! The routines for all that `vector_loops` leaves: plain loops, which the compiler vectorises.
//!
//! All unsafe functions have the contract of a [`Routine`].

use hetr_graph::random::DRAWS;
use hetr_graph::{
    Binary, Compare, DType, Element, Elementwise, Reduction, Unary, random, with_element,
};

use super::low_precision;
use super::routine::{Call, Folds, Routine};
use crate::cpu::element::{Number, Stored, with_number, with_wide};
use crate::cpu::simd::{Single, inlined};

/// A routine from a closure over typed elements. With `$S` it is compiled for that instruction set.
macro_rules! routine {
    (|$($input:ident: $ty:ty),*| $result:expr) => {
        |call| routine!(@run call, |$($input: $ty),*| $result)
    };
    ($S:ty, |$($input:ident: $ty:ty),*| $result:expr) => {
        |call| <$S>::enable(inlined!(|| routine!(@run call, |$($input: $ty),*| $result)))
    };
    (@run $call:ident, |$($input:ident: $ty:ty),*| $result:expr) => {{
        let &Call { rows, columns, out, inputs: [$($input,)* ..] } = $call;
        for row in 0..rows {
            let out = out.cast().at(row, 0);
            $(let $input = $input.cast::<$ty>().at(row, 0);)*
            for column in 0..columns {
                // SAFETY: the position is within the call's extent, and rows are contiguous.
                unsafe {
                    $(let $input = <$ty>::read($input.add(column));)*
                    write(out, column, $result);
                }
            }
        }
    }};
}

/// Writes `row[column]`, which must exist.
#[inline(always)]
unsafe fn write<T>(row: *mut T, column: usize, value: T) {
    // SAFETY: the caller vouches for the element.
    unsafe { row.add(column).write(value) }
}

unsafe fn draw_f32<S: Single>(call: &Call) {
    let &Call { rows, columns, out, inputs: [keys, counters, ..] } = call;
    S::enable(inlined!(|| {
        let mut operands = [[0i64; DRAWS]; 2];
        for (row, start) in
            (0..rows).flat_map(|row| (0..columns).step_by(DRAWS).map(move |at| (row, at)))
        {
            let count = DRAWS.min(columns - start);
            // SAFETY: the positions are within the call's extent, and rows are contiguous.
            unsafe {
                for (own, input) in operands.iter_mut().zip([keys, counters]) {
                    own.as_mut_ptr().copy_from(input.cast::<i64>().at(row, 0).add(start), count);
                }
                let draws = random::uniform_f32s(operands[0], operands[1]);
                out.cast::<f32>().at(row, 0).add(start).copy_from(draws.as_ptr(), count);
            }
        }
    }))
}

pub fn function<S: Single>(function: Elementwise, input: DType, result: DType) -> Routine {
    match function {
        Elementwise::Unary(op) => unary::<S>(op, result),
        Elementwise::Binary(op) => binary::<S>(op, result),
        Elementwise::Compare(op) => with_wide!(input, T => match op {
            Compare::Eq => routine!(S, |a: T, b: T| Compare::Eq.eval(a, b)),
            Compare::Ne => routine!(S, |a: T, b: T| Compare::Ne.eval(a, b)),
            Compare::Lt => routine!(S, |a: T, b: T| Compare::Lt.eval(a, b)),
            Compare::Le => routine!(S, |a: T, b: T| Compare::Le.eval(a, b)),
        }),
        // With `if`, the compiler selects an address and then loads one element at a time.
        Elementwise::Select => match result {
            DType::Bool => routine!(S, |c: bool, a: bool, b: bool| (c & a) | (!c & b)),
            DType::I32 | DType::F32 => {
                routine!(S, |c: bool, a: i32, b: i32| b ^ ((a ^ b) * i32::from(c)))
            }
            _ => {
                routine!(S, |c: bool, a: i64, b: i64| b ^ ((a ^ b) * i64::from(c)))
            }
        },
        Elementwise::Cast if input.is_low_precision() || result.is_low_precision() => {
            low_precision_cast::<S>(input, result)
        }
        Elementwise::Cast => with_wide!(input, T => with_wide!(result, U => {
            routine!(S, |x: T| U::from_scalar(x.to_scalar()))
        })),
        Elementwise::Random => match result {
            DType::F64 => routine!(S, |key: i64, counter: i64| random::uniform_f64(key, counter)),
            _ => draw_f32::<S>,
        },
    }
}

fn low_precision_cast<S: Single>(input: DType, result: DType) -> Routine {
    use DType::{BF16, F16, F32, I8, I32, U8};
    match (input, result) {
        (BF16, F32) => routine!(S, |x: u16| low_precision::from_bf16(x)),
        (F16, F32) => routine!(S, |x: u16| low_precision::from_f16(x)),
        (U8, F32) => routine!(S, |x: u8| f32::from(x)),
        (I8, F32) => routine!(S, |x: i8| f32::from(x)),
        (F32, BF16) => routine!(S, |x: f32| low_precision::to_bf16(x)),
        (F32, F16) => routine!(S, |x: f32| low_precision::to_f16(x)),
        (F32, U8) => routine!(S, |x: f32| low_precision::saturated(x, 0, 255) as u8),
        (F32, I8) => routine!(S, |x: f32| low_precision::saturated(x, -128, 127) as i8),
        (U8, I32) => routine!(S, |x: u8| i32::from(x)),
        (I8, I32) => routine!(S, |x: i8| i32::from(x)),
        (I32, U8 | I8) => routine!(S, |x: i32| x as u8),
        _ => rare_cast(input, result),
    }
}

/// There are many of these, so they are compiled once rather than for each instruction set.
fn rare_cast(input: DType, result: DType) -> Routine {
    with_element!(input, T => with_element!(result, U => {
        routine!(|x: T| U::from_scalar(x.to_scalar()))
    }))
}

fn unary<S: Single>(op: Unary, dtype: DType) -> Routine {
    macro_rules! by_definition {
        ($($op:ident)*) => {
            match op {
                $(Unary::$op => with_number!(dtype, T => {
                    routine!(|x: T| T::from_scalar(Unary::$op.eval(x.to_scalar())))
                }),)*
                Unary::Not => routine!(S, |x: bool| !x),
            }
        };
    }
    match (op, dtype) {
        (Unary::Floor, DType::F32) => routine!(S, |x: f32| x.floor()),
        (Unary::Round, DType::F32) => routine!(S, |x: f32| x.round_ties_even()),
        (Unary::Neg, DType::F64) => routine!(S, |x: f64| -x),
        (Unary::Abs, DType::F64) => routine!(S, |x: f64| x.abs()),
        (Unary::Sqrt, DType::F64) => routine!(S, |x: f64| x.sqrt()),
        _ => by_definition!(
            Neg Abs Sign Floor Round Sqrt Exp Expm1 Log Log1p Sin Cos Atan Tanh Sigmoid Gelu Erf
        ),
    }
}

fn binary<S: Single>(op: Binary, dtype: DType) -> Routine {
    macro_rules! by_definition {
        ($op:expr) => {
            with_number!(dtype, T => {
                routine!(|a: T, b: T| T::from_scalar($op.eval(a.to_scalar(), b.to_scalar())))
            })
        };
    }
    match op {
        Binary::Add => with_number!(dtype, T => routine!(S, |a: T, b: T| a.plus(b))),
        Binary::Sub => with_number!(dtype, T => routine!(S, |a: T, b: T| a.minus(b))),
        Binary::Mul => with_number!(dtype, T => routine!(S, |a: T, b: T| a.times(b))),
        Binary::Max => with_wide!(dtype, T => routine!(S, |a: T, b: T| a.greater(b))),
        Binary::Min => with_wide!(dtype, T => routine!(S, |a: T, b: T| a.lesser(b))),
        Binary::Div if dtype == DType::F64 => routine!(S, |a: f64, b: f64| a / b),
        Binary::Div => by_definition!(Binary::Div),
        Binary::Rem => by_definition!(Binary::Rem),
        Binary::Pow => by_definition!(Binary::Pow),
        Binary::BitAnd => by_definition!(Binary::BitAnd),
        Binary::BitOr => by_definition!(Binary::BitOr),
        Binary::BitXor => by_definition!(Binary::BitXor),
    }
}

pub fn folds<S: Single>(reduction: Reduction, dtype: DType) -> Folds {
    macro_rules! folds {
        ($combine:expr) => {
            Folds {
                // SAFETY: the contract is the same.
                rows: |call| S::enable(inlined!(|| unsafe { fold_rows(call, $combine) })),
                // SAFETY: the contract is the same.
                columns: |call| S::enable(inlined!(|| unsafe { fold_columns(call, $combine) })),
            }
        };
    }
    match reduction {
        Reduction::Sum => with_number!(dtype, T => folds!(T::plus)),
        Reduction::Max => with_wide!(dtype, T => folds!(T::greater)),
        Reduction::Min => with_wide!(dtype, T => folds!(T::lesser)),
    }
}

#[inline(always)]
unsafe fn fold_rows<T: Stored>(call: &Call, combine: impl Fn(T, T) -> T) {
    let &Call { rows, columns, out, inputs: [values, before, _] } = call;
    for row in 0..rows {
        let start = values.cast::<T>().at(row, 0);
        // SAFETY: every position is within the call's extent.
        unsafe {
            let mut total = T::read(before.cast().at(row, 0));
            for column in 0..columns {
                total = combine(total, T::read(start.add(column)));
            }
            *out.cast().at(row, 0) = total;
        }
    }
}

#[inline(always)]
unsafe fn fold_columns<T: Stored>(call: &Call, combine: impl Fn(T, T) -> T) {
    let &Call { rows, columns, out, inputs: [values, ..] } = call;
    let out = out.cast::<T>().start;
    for row in 0..rows {
        let start = values.cast::<T>().at(row, 0);
        for column in 0..columns {
            // SAFETY: the position is within the call's extent.
            unsafe {
                *out.add(column) = combine(T::read(out.add(column)), T::read(start.add(column)))
            };
        }
    }
}
