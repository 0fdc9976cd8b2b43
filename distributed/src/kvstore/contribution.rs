//! Sums of dense and row-sparse tensors, in a fixed order.

use std::sync::Arc;

use hetr_comm::Reducer;
use hetr_graph::{Array, Kind, Reduction};
use hetr_runtime::DType;
use serde::{Deserialize, Serialize};

use super::tensor_type::TensorType;

#[derive(Clone, Serialize, Deserialize)]
pub struct Contribution<A = Arc<Array>> {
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

/// The sum or the weighted mean of `contributions`, which are tensors of this `ty`, in its [`wide`]
/// dtype. Its rows are those that some contribution has, ascending and once each.
pub fn total(contributions: Vec<Contribution>, ty: &TensorType) -> (Option<Vec<usize>>, Array) {
    let rows: Option<Vec<_>> =
        contributions.iter().map(|contribution| contribution.rows.as_deref()).collect();
    let rows = rows.map(|all| distinct(all.concat()));
    let weight: f64 = contributions.iter().filter_map(|contribution| contribution.weight).sum();
    let ty = TensorType { dtype: wide(ty.dtype), shape: ty.shape.clone() };
    let ty = ty.with_height(rows.as_ref().map_or(ty.height(), Vec::len));
    let reducer = Reducer::new(Reduction::Sum, ty.dtype);
    let add = |to: &mut [u8], from: &[u8]| reducer.apply(&[None, Some(from)], to);

    let mut total = None;
    for contribution in contributions {
        let mut values = cast(Arc::unwrap_or_clone(contribution.values), ty.dtype);
        if let Some(own) = contribution.weight.filter(|&own| own != weight) {
            hetr_comm::scale(ty.dtype, values.bytes_mut(), own / weight);
        }
        if total.is_none() && contribution.rows == rows {
            total = Some(values);
            continue;
        }
        let sum = total.get_or_insert_with(|| Array::zeros(ty.dtype, ty.shape.clone()));
        let Some(own) = contribution.rows else {
            add(sum.bytes_mut(), values.bytes());
            continue;
        };
        for (from, row) in own.into_iter().enumerate() {
            let to = rows.as_ref().map_or(row, |all| all.partition_point(|&other| other < row));
            let [to, from] = [to, from].map(|row| ty.bytes_of(&(row..row + 1)));
            add(&mut sum.bytes_mut()[to], &values.bytes()[from]);
        }
    }
    (rows, total.unwrap_or_else(|| Array::zeros(ty.dtype, ty.shape.clone())))
}

pub fn distinct(mut rows: Vec<usize>) -> Vec<usize> {
    rows.sort_unstable();
    rows.dedup();
    rows
}

pub fn gather(from: &Array, rows: &[usize]) -> Array {
    let (ty, mut bytes) = (TensorType::of(from), Vec::new());
    let width = ty.row_bytes();
    rows.iter().for_each(|row| bytes.extend_from_slice(&from.bytes()[row * width..][..width]));
    Array::from_buffer(ty.dtype, ty.with_height(rows.len()).shape, bytes)
}

pub fn scatter(to: &mut Array, rows: &[usize], from: &Array) {
    let width = TensorType::of(to).row_bytes();
    for (row, bytes) in rows.iter().zip(from.bytes().chunks_exact(width.max(1))) {
        to.bytes_mut()[row * width..][..width].copy_from_slice(bytes);
    }
}
