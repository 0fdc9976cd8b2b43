//! The first elements of each sorted row. It keeps about twice as many candidates as are wanted,
//! drops the worse half whenever those fill up, and sorts only the last that are left.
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

    /// How many candidates a thread holds.
    fn capacity(&self) -> usize {
        self.len.min((2 * self.k).max(256))
    }

    /// Leaves the first `k` of a row in order at the start of `pairs`.
    fn select(&self, row: impl Iterator<Item = T>, pairs: &mut [(T, i64)]) {
        let order = |a: &(T, i64), b: &(T, i64)| self.order(a, b);
        let (mut held, mut worst) = (0, None);
        for pair in row.zip(0..) {
            if held == pairs.len() {
                (held, worst) = (self.k, Some(*pairs.select_nth_unstable_by(self.k - 1, order).1));
            }
            if worst.is_none_or(|worst| order(&pair, &worst).is_lt()) {
                pairs[held] = pair;
                held += 1;
            }
        }
        pairs[..held].select_nth_unstable_by(self.k - 1, order).0.sort_unstable_by(order);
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
        let bytes = self.capacity() * size_of::<(T, i64)>();
        match self.batch.iter().product::<usize>() {
            1 => Scratch { shared: bytes, per_thread: 0 },
            _ => Scratch { shared: 0, per_thread: bytes },
        }
    }

    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let rows = if self.k == 0 { 0 } else { self.batch.iter().product() };
        let is_alone = rows == 1;
        context.share(rows, (rows * self.len).saturating_mul(10), |scratch, rows| {
            let scratch = if is_alone { context.shared_scratch(0) } else { scratch.cast() };
            // SAFETY: the scratch is aligned, this long and this thread's. Any bytes make numbers.
            let pairs = unsafe { std::slice::from_raw_parts_mut(scratch, self.capacity()) };
            for row in rows {
                let input = self.row::<T>(context, &self.input, row);
                // SAFETY: the view was checked.
                self.select((0..self.len).map(|at| unsafe { T::read(input(at)) }), pairs);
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
