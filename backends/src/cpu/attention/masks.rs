//! The bias and the dropout of one head's scores, a row at a time.

use std::ops::Range;

use hetr_graph::program::View;
use hetr_graph::random::{DRAWS, uniform_f32s};

use crate::cpu::kernel::Context;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Single, Specialised, Vector, inlined};
use crate::problem::{Dropout, Heads};

/// A bias this low marks padding.
const PADDING: f32 = -1e30;

/// The next uniform draws from a key and a counter, for one instruction set.
#[derive(Clone, Copy)]
pub struct Draws(fn(i64, i64) -> [f32; DRAWS]);

impl Specialised for Draws {
    fn new<S: Single, D: Vector<Element = f64>>() -> Self {
        Self(|key, first| {
            S::enable(inlined!(move || {
                let mut counters = [first; DRAWS];
                for (at, counter) in counters.iter_mut().enumerate() {
                    *counter = counter.wrapping_add(at as i64);
                }
                uniform_f32s([key; DRAWS], counters)
            }))
        })
    }
}

/// Its unsafe methods take a row in scratch, of a query of the head and of no more than its keys.
#[derive(Clone, Copy)]
pub struct Masks {
    bias: Option<Matrix<f32>>,
    dropout: Option<(f64, [Matrix<i64>; 2])>,
}

/// A view `[batch.., queries]` as a matrix of one column.
pub fn per_query<T>(context: &Context, view: &View, batch: &[usize], head: usize) -> Matrix<T> {
    Matrix::new(context.start(view, batch, head), view.strides[batch.len()], 0)
}

impl Masks {
    pub fn of(context: &Context, Heads { batch, bias, dropout, .. }: &Heads, head: usize) -> Self {
        let dropout = dropout.as_ref().map(|Dropout { rate, draws }| {
            (*rate, draws.each_ref().map(|view| per_query(context, view, batch, head)))
        });
        Self { bias: bias.as_ref().map(|view| context.matrix(view, batch, head)), dropout }
    }

    pub fn drops(&self) -> bool {
        self.dropout.is_some()
    }

    /// Of so many `keys`, those from the first to the last that the bias leaves any weight beside
    /// others. That is all if it varies with the query.
    pub unsafe fn unpadded(&self, keys: usize) -> Range<usize> {
        let Some(bias) = self.bias.filter(|bias| bias.row_stride == 0) else { return 0..keys };
        // SAFETY: the bias was checked to have an element for each score.
        let term = |key: usize| unsafe { *bias.at(0, key) };
        let shows = |key: &usize| term(*key) > PADDING || term(*key).is_nan();
        let ends = (0..keys).find(shows).zip((0..keys).rfind(shows));
        let is_far_above =
            |(first, last): &(usize, usize)| term(*first).min(term(*last)) > PADDING / 2.0;
        ends.filter(is_far_above).map_or(0..keys, |(first, last)| first..last + 1)
    }

    /// The scale and the bias that the products of a query with some `keys` still lack. It applies
    /// both itself if the bias is not contiguous.
    #[inline]
    pub unsafe fn bias(
        &self,
        row: *mut f32,
        query: usize,
        keys: Range<usize>,
        scale: f32,
    ) -> (f32, Option<*const f32>) {
        let Some(bias) = self.bias else { return (scale, None) };
        if bias.column_stride == 1 {
            return (scale, Some(bias.at(query, keys.start)));
        }
        // SAFETY: the bias was checked to have an element for each score.
        keys.enumerate().for_each(|(at, key)| unsafe {
            *row.add(at) = *row.add(at) * scale + *bias.at(query, key)
        });
        (1.0, None)
    }

    /// Applies any dropout to each of `rows` alike, which start at some key.
    pub unsafe fn drop<const N: usize>(
        &self,
        mut rows: [&mut [f32]; N],
        [query, first_key]: [usize; 2],
        next: Draws,
    ) {
        let Some((rate, draws)) = self.dropout else { return };
        // SAFETY: both were checked to have an element for each query.
        let [key, first] = draws.map(|column| unsafe { *column.at(query, 0) });
        let kept = (1.0 / (1.0 - rate)) as f32;
        for start in (0..rows[0].len()).step_by(DRAWS) {
            let draws = next.0(key, first.wrapping_add((first_key + start) as i64));
            for row in &mut rows {
                for (x, &draw) in row[start..].iter_mut().zip(&draws) {
                    *x = if draw >= rate as f32 { *x * kept } else { 0.0 };
                }
            }
        }
    }
}
