//! The first elements of each sorted row. It selects them in linear time, and sorts only those.
#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::marker::PhantomData;

use hetr_graph::Op;
use hetr_graph::program::{BadIndex, Call, View};

use super::element::{Stored, with_number};
use super::kernel::{Context, Prepared, Scratch, Target};
use crate::problem::{results, views};

pub fn prepare(call: &Call, _: Target) -> Box<dyn Prepared> {
    let Op::TopK(op) = &call.op else { unreachable!("{} is no top-k", call.op) };
    let (&len, batch) = call.inputs[0].shape.split_last().expect("the rank was checked");
    let ([input], [values, positions]) = (views(call), results(call));
    let (batch, k, descending) = (batch.to_vec(), op.k.unwrap_or(len), op.descending);
    with_number!(input.dtype, T => Box::new(TopK::<T> {
        batch, len, k, descending, input, values, positions, element: PhantomData
    }))
}

struct TopK<T> {
    batch: Vec<usize>,
    len: usize,
    k: usize,
    descending: bool,
    input: View,
    values: Option<View>,
    positions: Option<View>,
    element: PhantomData<T>,
}

impl<T: Stored> TopK<T> {
    fn order(&self, (a, a_position): &(T, i64), (b, b_position): &(T, i64)) -> Ordering {
        let by_value = a.partial_cmp(b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()));
        if self.descending { by_value.reverse() } else { by_value }.then(a_position.cmp(b_position))
    }

    /// The address of each element of one row of `view`.
    fn row<E>(
        &self,
        context: &Context,
        view: &View,
        row: usize,
    ) -> impl Fn(usize) -> *mut E + use<E, T> {
        let (start, stride) =
            (context.start::<E>(view, &self.batch, row), view.strides[self.batch.len()]);
        move |at| start.wrapping_add(at.wrapping_mul(stride))
    }
}

impl<T: Stored> Prepared for TopK<T> {
    fn scratch(&self) -> Scratch {
        Scratch { shared: 0, per_thread: self.len * size_of::<(T, i64)>() }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let rows = if self.k == 0 { 0 } else { self.batch.iter().product() };
        context.share(rows, (rows * self.len).saturating_mul(10), |scratch, rows| {
            // SAFETY: the thread's scratch is aligned and this long, and any bytes make numbers.
            let pairs = unsafe { std::slice::from_raw_parts_mut(scratch.cast(), self.len) };
            for row in rows {
                let input = self.row::<T>(context, &self.input, row);
                for (at, pair) in pairs.iter_mut().enumerate() {
                    // SAFETY: the view was checked.
                    *pair = (unsafe { T::read(input(at)) }, at as i64);
                }
                let (first, ..) = pairs.select_nth_unstable_by(self.k - 1, |a, b| self.order(a, b));
                first.sort_unstable_by(|a, b| self.order(a, b));
                let values = self.values.as_ref().map(|view| self.row::<T>(context, view, row));
                let positions =
                    self.positions.as_ref().map(|view| self.row::<i64>(context, view, row));
                for (at, &(value, position)) in pairs[..self.k].iter().enumerate() {
                    // SAFETY: the views were checked, and only this task writes this row.
                    unsafe {
                        values.iter().for_each(|values| values(at).write(value));
                        positions.iter().for_each(|positions| positions(at).write(position));
                    }
                }
            }
        });
        Ok(())
    }
}
