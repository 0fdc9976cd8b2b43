//! The sum, maximum or minimum of several tensors, element by element. Every collective and the
//! key-value store reduce with it.

use std::ops::{Add, Div};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use hetr_graph::half::{bf16, f16};
use hetr_graph::{DType, Reduction};

/// The accumulators of this many elements stay in the first cache.
const BLOCK: usize = 512;

/// How tensors become one.
#[derive(Clone, Copy, Debug)]
pub struct Reducer {
    /// What is computed.
    pub reduction: Reduction,
    /// The type of the tensors and of the result.
    pub dtype: DType,
    /// Floats are added in f64 if this or `dtype` is f64, and otherwise in f32, and are rounded
    /// once. Integers are added exactly, and the result wraps.
    pub accumulator: DType,
    /// What a sum is divided by before it is rounded. Integers are rounded towards zero.
    pub divisor: usize,
}

impl Reducer {
    /// With the narrowest accumulator, and no division.
    pub fn new(reduction: Reduction, dtype: DType) -> Self {
        Self { reduction, dtype, accumulator: dtype, divisor: 1 }
    }

    /// Reduces `inputs`, in their order, into `total`. An input of `None` stands for what `total`
    /// holds. All must be aligned for the dtype.
    pub fn apply(&self, inputs: &[Option<&[u8]>], total: &mut [u8]) {
        macro_rules! within {
            ($wide:ty, $round:expr) => {
                self.typed(inputs, total, self.divisor as $wide, $round)
            };
        }
        match (self.dtype, self.accumulator == DType::F64) {
            _ if total.is_empty() => {}
            (DType::Bool, _) => within!(u32, |sum| u8::from(sum != 0)),
            (DType::I8, _) => within!(i64, |sum| sum as i8),
            (DType::I16, _) => within!(i64, |sum| sum as i16),
            (DType::I32, _) => within!(i64, |sum| sum as i32),
            (DType::I64, _) => within!(i128, |sum| sum as i64),
            (DType::U8, _) => within!(i64, |sum| sum as u8),
            (DType::U16, _) => within!(i64, |sum| sum as u16),
            (DType::U32, _) => within!(i64, |sum| sum as u32),
            (DType::U64, _) => within!(i128, |sum| sum as u64),
            (DType::F16, false) => within!(f32, f16::from_f32),
            (DType::F16, true) => within!(f64, f16::from_f64),
            (DType::BF16, false) => within!(f32, bf16::from_f32),
            (DType::BF16, true) => within!(f64, bf16::from_f64),
            (DType::F32, false) => within!(f32, |sum| sum),
            (DType::F32, true) => within!(f64, |sum| sum as f32),
            (DType::F64, _) => within!(f64, |sum| sum),
            (other, _) => unreachable!("{other} has no sum"),
        }
    }

    fn typed<T, W>(
        &self,
        inputs: &[Option<&[u8]>],
        total: &mut [u8],
        divisor: W,
        round: impl Fn(W) -> T,
    ) where
        T: Pod + PartialOrd + Into<W>,
        W: Copy + Default + Add<Output = W> + Div<Output = W>,
    {
        let is_nan = |x: T| x.partial_cmp(&x).is_none();
        match self.reduction {
            Reduction::Max => {
                pairwise(inputs, total, |a, b| if a > b || is_nan(a) { a } else { b })
            }
            Reduction::Min => {
                pairwise(inputs, total, |a, b| if a < b || is_nan(a) { a } else { b })
            }
            // One addition needs no accumulators in memory.
            Reduction::Sum if inputs.len() == 2 && self.divisor == 1 => {
                pairwise(inputs, total, |a: T, b| round(a.into() + b.into()))
            }
            Reduction::Sum => sum(inputs, total, (self.divisor > 1).then_some(divisor), round),
        }
    }
}

/// For an `op` to which the order of `inputs` does not matter.
fn pairwise<T: Pod>(inputs: &[Option<&[u8]>], total: &mut [u8], op: impl Fn(T, T) -> T) {
    let mut others = inputs.iter().flatten().copied();
    let mut first = if inputs.contains(&None) { None } else { others.next() };
    others.for_each(|other| zip_with(total, first.take(), other, &op));
    first.inspect(|only| total.copy_from_slice(only));
}

/// Sets `total` to `op` of `first`, or else of itself, and `second`.
fn zip_with<T: Pod>(total: &mut [u8], first: Option<&[u8]>, second: &[u8], op: impl Fn(T, T) -> T) {
    let pairs = cast_slice_mut::<_, T>(total).iter_mut().zip(cast_slice::<_, T>(second));
    match first.map(cast_slice::<_, T>) {
        Some(first) => pairs.zip(first).for_each(|((total, &b), &a)| *total = op(a, b)),
        None => pairs.for_each(|(a, &b)| *a = op(*a, b)),
    }
}

// Inlined, its accumulators would be on the stack of the smallest reduction too.
#[inline(never)]
fn sum<T: Pod + Into<W>, W: Copy + Default + Add<Output = W> + Div<Output = W>>(
    inputs: &[Option<&[u8]>],
    total: &mut [u8],
    divisor: Option<W>,
    round: impl Fn(W) -> T,
) {
    let mut sums = [W::default(); BLOCK];
    for (number, out) in cast_slice_mut::<_, T>(total).chunks_mut(BLOCK).enumerate() {
        let (sums, len) = (&mut sums[..out.len()], out.len());
        let mut blocks = inputs.iter().map(|input| match input {
            Some(input) => &cast_slice::<_, T>(input)[number * BLOCK..][..len],
            None => &*out,
        });
        let firsts = sums.iter_mut().zip(blocks.next().unwrap_or_default());
        match blocks.next() {
            Some(second) => {
                firsts.zip(second).for_each(|((sum, &a), &b)| *sum = a.into() + b.into())
            }
            None => firsts.for_each(|(sum, &only)| *sum = only.into()),
        }
        for block in blocks {
            sums.iter_mut().zip(block).for_each(|(sum, &next)| *sum = *sum + next.into());
        }
        let pairs = out.iter_mut().zip(sums);
        match divisor {
            None => pairs.for_each(|(out, sum)| *out = round(*sum)),
            Some(divisor) => pairs.for_each(|(out, sum)| *out = round(*sum / divisor)),
        }
    }
}

/// Moves the f32s or f64s of `mean` the fraction `part` of the way to `target`.
pub fn blend(dtype: DType, mean: &mut [u8], target: &[u8], part: f64) {
    match dtype {
        _ if part == 1.0 => mean.copy_from_slice(target),
        DType::F64 => zip_with(mean, None, target, |a: f64, b| a + (b - a) * part),
        _ => zip_with(mean, None, target, |a: f32, b| a + (b - a) * part as f32),
    }
}

/// Multiplies f32s or f64s by `factor`. Zero gives zeros, even of NaN.
pub fn scale(dtype: DType, values: &mut [u8], factor: f64) {
    match (dtype, factor) {
        (_, 0.0) => values.fill(0),
        (_, 1.0) => {}
        (DType::F64, _) => {
            cast_slice_mut::<_, f64>(values).iter_mut().for_each(|value| *value *= factor)
        }
        _ => cast_slice_mut::<_, f32>(values).iter_mut().for_each(|value| *value *= factor as f32),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each input is one element, and `total` holds the last.
    fn reduced<T: Pod>(reducer: Reducer, values: &[T]) -> T {
        let (&(mut total), others) = values.split_last().unwrap();
        let others = others.iter().map(|value| Some(bytemuck::bytes_of(value)));
        reducer.apply(&Vec::from_iter(others.chain([None])), bytemuck::bytes_of_mut(&mut total));
        total
    }

    #[test]
    fn the_accumulator_decides_what_a_sum_loses() {
        let (sum, values) = (Reducer::new(Reduction::Sum, DType::F32), [1e8f32, 1.0, -1e8]);
        assert_eq!(reduced(sum, &values), 0.0);
        assert_eq!(reduced(Reducer { accumulator: DType::F64, ..sum }, &values), 1.0);
        let halves = [2048.0, 1.0, 1.0].map(f16::from_f32);
        assert_eq!(reduced(Reducer { dtype: DType::F16, ..sum }, &halves).to_f32(), 2050.0);
    }

    #[test]
    fn integer_sums_wrap_but_means_do_not_and_a_nan_is_the_greatest() {
        let sum = Reducer::new(Reduction::Sum, DType::I64);
        assert_eq!(reduced(sum, &[i64::MAX, 1]), i64::MIN);
        assert_eq!(reduced(Reducer { divisor: 2, ..sum }, &[i64::MAX; 2]), i64::MAX);
        let max = Reducer::new(Reduction::Max, DType::F32);
        assert_eq!(reduced(max, &[1f32, 3.0, 2.0]), 3.0);
        assert!(reduced(max, &[1.0, f32::NAN, 2.0]).is_nan());
    }
}
