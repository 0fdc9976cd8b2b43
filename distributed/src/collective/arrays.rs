//! The collectives, on ndarray's arrays and views of any strides.

use std::marker::PhantomData;

use hetr_comm::engine::Kind;
use hetr_runtime::internal::errors;
use hetr_runtime::{Number, Result};
use ndarray::{Array, ArrayView, ArrayViewMut, AsArray, Dimension};

use super::{Group, error};

/// How the workers' tensors become one. Tensors are added in order of rank, so the bits repeat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduce {
    /// Over the workers that have not joined. Integers are rounded towards zero, and neither they
    /// nor 16-bit floats overflow on the way.
    #[default]
    Mean,
    /// Integers wrap, and 16-bit floats are rounded once.
    Sum,
}

/// A push-pull under way. If it is dropped, the call still takes place.
///
/// ```
/// use hetr::collective::{Group, Reduce};
/// use hetr::ndarray::array;
///
/// Group::builder().on_threads(2, |group| {
///     let mut x = array![1f32, 2.];
///     let first = group.start_push_pull("first", &x, Reduce::Sum);
///     let second = group.start_push_pull("second", &[5i64], Reduce::Sum);
///     if !first.is_done() {
///         // There is time for other work.
///     }
///     first.wait_into(&mut x)?;
///     assert_eq!((x, second.wait()?), (array![2., 4.], array![10]));
///     Ok(())
/// })?.into_iter().collect::<hetr::Result<()>>()?;
/// # Ok::<(), hetr::Error>(())
/// ```
#[must_use = "the result comes from `wait`"]
pub struct Handle<'a, T, D> {
    group: &'a Group,
    name: String,
    ticket: u64,
    result: PhantomData<Array<T, D>>,
}

/// The collectives. They take ndarray's arrays and views of any strides, and slices.
///
/// ```
/// use hetr::collective::{Group, Reduce};
/// use hetr::{Number, ndarray::array};
///
/// fn total<T: Number>(group: &Group, name: &str, own: T) -> hetr::Result<T> {
///     Ok(group.push_pull(name, &[own], Reduce::Sum)?[0])
/// }
///
/// Group::builder().on_threads(2, |group| {
///     let rank = group.rank();
///     let mut x = [array![1f32, 2.], array![3., 6.]][rank].clone();
///     assert_eq!(total(group, "samples", 10u64)?, 20);
///     assert_eq!(group.start_push_pull("sum", &x, Reduce::Sum).wait()?, array![4., 8.]);
///     assert_eq!(group.broadcast("first", &x, 0)?, array![1., 2.]);
///     assert_eq!(group.all_gather("all", &x)?, array![1., 2., 3., 6.]);
///     assert_eq!(group.reduce_scatter("part", &x, Reduce::Sum)?, [array![4.], array![8.]][rank]);
///     let (rows, _counts) = group.all_to_all("swap", &x, &[1, 1])?;
///     assert_eq!(rows, [array![1., 3.], array![2., 6.]][rank]);
///
///     group.push_pull_in_place("mean", &mut x, Reduce::Mean)?;
///     x *= rank as f32;
///     group.broadcast_in_place("last", &mut x, 1)?;
///     assert_eq!(x, array![2., 4.]);
///     Ok(())
/// })?.into_iter().collect::<hetr::Result<()>>()?;
/// # Ok::<(), hetr::Error>(())
/// ```
impl Group {
    /// The mean or sum of all workers' tensors called `name`. The first push-pull of a name fixes its
    /// dtype and shape.
    pub fn push_pull<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl AsArray<'a, T, D>,
        reduce: Reduce,
    ) -> Result<Array<T, D>> {
        let mut result = tensor.into().as_standard_layout().into_owned();
        self.push_pull_in_place(name, &mut result, reduce).map(|()| result)
    }

    /// The same into `tensor`. Only a failure of the group can leave it half changed.
    pub fn push_pull_in_place<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl Into<ArrayViewMut<'a, T, D>>,
        reduce: Reduce,
    ) -> Result<()> {
        self.in_place(name, self.summing(name, reduce), tensor.into())
    }

    /// Starts a [`push_pull`](Self::push_pull) of a copy of `tensor`, and returns at once.
    pub fn start_push_pull<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl AsArray<'a, T, D>,
        reduce: Reduce,
    ) -> Handle<'_, T, D> {
        let ticket = self.submit(name, self.summing(name, reduce), untyped(tensor.into()));
        self.engine.wake();
        Handle { group: self, name: name.into(), ticket, result: PhantomData }
    }

    /// The tensor of worker `root`. The others pass one of the same shape, whose values do not
    /// matter.
    pub fn broadcast<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl AsArray<'a, T, D>,
        root: usize,
    ) -> Result<Array<T, D>> {
        let mut result = tensor.into().as_standard_layout().into_owned();
        self.broadcast_in_place(name, &mut result, root).map(|()| result)
    }

    /// The same into `tensor`.
    pub fn broadcast_in_place<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl Into<ArrayViewMut<'a, T, D>>,
        root: usize,
    ) -> Result<()> {
        self.in_place(name, Kind::Broadcast { root }, tensor.into())
    }

    /// All workers' tensors, joined along the first axis, in which they may differ.
    pub fn all_gather<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl AsArray<'a, T, D>,
    ) -> Result<Array<T, D>> {
        Ok(typed(&self.run(name, Kind::AllGather, untyped(tensor.into()))?.array).to_owned())
    }

    /// This worker's rows of the mean or sum. The first axis is divided evenly, and the first workers
    /// get one more of what is left.
    pub fn reduce_scatter<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl AsArray<'a, T, D>,
        reduce: Reduce,
    ) -> Result<Array<T, D>> {
        let kind = Kind::ReduceScatter { is_mean: reduce == Reduce::Mean };
        Ok(typed(&self.run(name, kind, untyped(tensor.into()))?.array).to_owned())
    }

    /// Sends the first `rows[0]` rows to worker 0, the next `rows[1]` to worker 1, and so on. Returns
    /// the rows that came, in order of rank, and how many came from each worker.
    pub fn all_to_all<'a, T: Number, D: Dimension>(
        &self,
        name: &str,
        tensor: impl AsArray<'a, T, D>,
        rows: &[usize],
    ) -> Result<(Array<T, D>, Vec<usize>)> {
        let done = self.run(name, Kind::AllToAll { rows: rows.into() }, untyped(tensor.into()))?;
        Ok((typed(&done.array).to_owned(), done.rows))
    }

    pub(super) fn summing(&self, name: &str, reduce: Reduce) -> Kind {
        Kind::PushPull { is_mean: reduce == Reduce::Mean, codec: self.declared(name).1 }
    }

    fn in_place<T: Number, D: Dimension>(
        &self,
        name: &str,
        kind: Kind,
        mut tensor: ArrayViewMut<'_, T, D>,
    ) -> Result<()> {
        let call = self.call(name, kind, T::DTYPE, tensor.shape());
        let run = |memory: &mut [u8]| {
            self.engine.in_place(call, memory).map_err(|fault| error(name, fault))
        };
        if let Some(dense) = tensor.as_slice_mut() {
            return run(bytemuck::cast_slice_mut(dense));
        }
        let mut dense = untyped(tensor.view());
        run(dense.bytes_mut())?;
        tensor.assign(&typed::<T, D>(&dense));
        Ok(())
    }
}

impl<T: Number, D: Dimension> Handle<'_, T, D> {
    /// Whether waiting would return at once.
    pub fn is_done(&self) -> bool {
        self.group.engine.is_done(self.ticket)
    }

    /// Waits for the result.
    pub fn wait(self) -> Result<Array<T, D>> {
        Ok(typed(&self.result()?).to_owned())
    }

    /// Waits for the result and writes it into `tensor`, which may be the one that was pushed.
    pub fn wait_into<'a>(self, tensor: impl Into<ArrayViewMut<'a, T, D>>) -> Result<()> {
        let (result, mut tensor) = (self.result()?, tensor.into());
        if result.shape() != tensor.shape() {
            let problem = format!("is {:?}, and does not fit {:?}", result.shape(), tensor.shape());
            return Err(errors::tensor(self.name.clone(), problem));
        }
        tensor.assign(&typed::<T, D>(&result));
        Ok(())
    }

    fn result(&self) -> Result<hetr_graph::Array> {
        Ok(self.group.engine.wait(self.ticket).map_err(|fault| error(&self.name, fault))?.array)
    }
}

impl<T, D> Drop for Handle<'_, T, D> {
    fn drop(&mut self) {
        self.group.engine.forget(self.ticket);
    }
}

impl<T, D> std::fmt::Debug for Handle<'_, T, D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Handle").field("name", &self.name).finish_non_exhaustive()
    }
}

fn untyped<T: Number, D: Dimension>(tensor: ArrayView<'_, T, D>) -> hetr_graph::Array {
    let Some(dense) = tensor.as_slice() else { return hetr_graph::Array::from_view(tensor) };
    let bytes = bytemuck::cast_slice(dense).to_vec();
    hetr_graph::Array::from_buffer(T::DTYPE, tensor.shape().into(), bytes)
}

fn typed<T: Number, D: Dimension>(array: &hetr_graph::Array) -> ArrayView<'_, T, D> {
    let view = array.view().and_then(|view| view.into_dimensionality().ok());
    view.expect("a collective keeps the dtype and the number of axes")
}
