//! Sums of dense and row-sparse tensors, in a fixed order.

use std::sync::Arc;

use hetr_comm::Reducer;
use hetr_graph::{Array, Kind, Reduction};
use hetr_runtime::DType;
use serde::{Deserialize, Serialize};

use super::form::Form;

#[derive(Clone, Serialize, Deserialize)]
pub struct Term<A = Arc<Array>> {
    /// Those that `values` hold, if not all.
    pub rows: Option<Vec<usize>>,
    pub values: A,
    /// What it counts for, if it goes into a mean.
    pub weight: Option<f64>,
}

/// The dtype in which sums of `dtype` are formed.
pub fn wide(dtype: DType) -> DType {
    if dtype.kind() == Kind::Float { dtype.widened() } else { dtype }
}

pub fn cast(array: Array, dtype: DType) -> Array {
    if array.dtype() == dtype { array } else { array.cast(dtype) }
}

/// The sum or the weighted mean of `terms`, which are tensors of this `form`, in its [`wide`]
/// dtype. Its rows are those that some term has, ascending and once each.
pub fn total(terms: Vec<Term>, form: &Form) -> (Option<Vec<usize>>, Array) {
    let rows: Option<Vec<_>> = terms.iter().map(|term| term.rows.as_deref()).collect();
    let rows = rows.map(|all| distinct(all.concat()));
    let weight: f64 = terms.iter().filter_map(|term| term.weight).sum();
    let form = Form { dtype: wide(form.dtype), shape: form.shape.clone() };
    let form = form.with_height(rows.as_ref().map_or(form.height(), Vec::len));
    let reducer = Reducer::new(Reduction::Sum, form.dtype);
    let add = |to: &mut [u8], from: &[u8]| reducer.apply(&[None, Some(from)], to);

    let mut total = None;
    for term in terms {
        let mut values = cast(Arc::unwrap_or_clone(term.values), form.dtype);
        if let Some(own) = term.weight.filter(|&own| own != weight) {
            hetr_comm::scale(form.dtype, values.bytes_mut(), own / weight);
        }
        if total.is_none() && term.rows == rows {
            total = Some(values);
            continue;
        }
        let sum = total.get_or_insert_with(|| Array::zeros(form.dtype, form.shape.clone()));
        let Some(own) = term.rows else {
            add(sum.bytes_mut(), values.bytes());
            continue;
        };
        for (from, row) in own.into_iter().enumerate() {
            let to = rows.as_ref().map_or(row, |all| all.partition_point(|&it| it < row));
            let [to, from] = [to, from].map(|row| form.bytes_of(&(row..row + 1)));
            add(&mut sum.bytes_mut()[to], &values.bytes()[from]);
        }
    }
    (rows, total.unwrap_or_else(|| Array::zeros(form.dtype, form.shape.clone())))
}

pub fn distinct(mut rows: Vec<usize>) -> Vec<usize> {
    rows.sort_unstable();
    rows.dedup();
    rows
}

pub fn gather(from: &Array, rows: &[usize]) -> Array {
    let (form, mut bytes) = (Form::of(from), Vec::new());
    let width = form.row_bytes();
    rows.iter().for_each(|row| bytes.extend_from_slice(&from.bytes()[row * width..][..width]));
    Array::from_buffer(form.dtype, form.with_height(rows.len()).shape, bytes)
}

pub fn scatter(to: &mut Array, rows: &[usize], from: &Array) {
    let width = Form::of(to).row_bytes();
    for (row, bytes) in rows.iter().zip(from.bytes().chunks_exact(width.max(1))) {
        to.bytes_mut()[row * width..][..width].copy_from_slice(bytes);
    }
}
