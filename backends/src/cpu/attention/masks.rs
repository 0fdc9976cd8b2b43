//! The bias and the dropout of one head's scores, a row at a time.

use hetr_graph::program::View;
use hetr_graph::random::{DRAWS, uniform_f32s};

use crate::cpu::kernel::Context;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Single, Specialised, Vector, inlined};
use crate::problem::{Dropout, Heads};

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

    /// Adds any bias to the scaled scores, and returns the factor that is still to be applied.
    pub unsafe fn add_bias(&self, row: &mut [f32], query: usize, scale: f32) -> f32 {
        let Some(bias) = self.bias.filter(|_| !row.is_empty()) else { return scale };
        // SAFETY: the bias was checked to have an element for each score.
        unsafe {
            if bias.column_stride == 1 {
                let terms = std::slice::from_raw_parts(bias.at(query, 0), row.len());
                row.iter_mut().zip(terms).for_each(|(x, term)| *x = *x * scale + term);
            } else {
                (0..).zip(row).for_each(|(key, x)| *x = *x * scale + *bias.at(query, key));
            }
        }
        1.0
    }

    /// Applies any dropout to each of `rows` alike.
    pub unsafe fn drop<const N: usize>(
        &self,
        mut rows: [&mut [f32]; N],
        query: usize,
        next: Draws,
    ) {
        let Some((rate, draws)) = self.dropout else { return };
        // SAFETY: both were checked to have an element for each query.
        let [key, first] = draws.map(|column| unsafe { *column.at(query, 0) });
        let kept = (1.0 / (1.0 - rate)) as f32;
        for start in (0..rows[0].len()).step_by(DRAWS) {
            let draws = next.0(key, first.wrapping_add(start as i64));
            for row in &mut rows {
                for (x, &draw) in row[start..].iter_mut().zip(&draws) {
                    *x = if draw >= rate as f32 { *x * kept } else { 0.0 };
                }
            }
        }
    }
}
