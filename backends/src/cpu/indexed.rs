//! Gathers, scatters and the check of indices.
//!
//! An index is read once and used only if it is inside the table, whatever memory holds.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use hetr_graph::program::{BadIndex, Call, View};
use hetr_graph::{DType, with_element};

use super::element::{Number, Stored, with_number};
use super::kernel::{Context, Nothing, Prepared, Target};
use super::matrix::clear;
use crate::problem::{CheckIndex, Indexed};

/// Elements that one task gathers.
const TASK_ELEMENTS: usize = 8192;

pub fn gather(call: &Call, _: Target) -> Box<dyn Prepared> {
    let kernel = Indexed::of(call);
    if kernel.batch * kernel.picks * kernel.width == 0 {
        return Box::new(Nothing);
    }
    with_element!(kernel.table.dtype, T => Box::new(Gather::<T>(kernel, PhantomData)))
}

pub fn scatter(call: &Call, _: Target) -> Box<dyn Prepared> {
    let kernel = Indexed::of(call);
    with_element!(kernel.table.dtype, T => Box::new(Scatter::<T>(kernel, PhantomData)))
}

pub fn scatter_add(call: &Call, target: Target) -> Box<dyn Prepared> {
    let kernel = Indexed::of(call);
    if kernel.batch * kernel.entries * kernel.width == 0 {
        return Box::new(Nothing);
    }
    let parts = target.threads.div_ceil(kernel.batch);
    with_number!(kernel.table.dtype, T => {
        Box::new(ScatterAdd::<T> { kernel, parts, element: PhantomData })
    })
}

pub fn check(call: &Call, _: Target) -> Box<dyn Prepared> {
    Box::new(CheckIndex::of(call))
}

/// Reads the index `offset` elements into `view`, where the caller knows that there is one.
#[inline]
unsafe fn read_index(context: &Context, view: &View, offset: usize) -> i64 {
    // SAFETY: the caller vouches for the element, and indices were checked to be integers.
    unsafe {
        match view.dtype {
            DType::I32 => context.address::<i32>(view).add(offset).read().into(),
            _ => context.address::<i64>(view).add(offset).read(),
        }
    }
}

/// The entry that `indices[table, pick]` names, if any. The position must exist.
#[inline]
unsafe fn entry(context: &Context, kernel: &Indexed, table: usize, pick: usize) -> Option<usize> {
    let strides = &kernel.indices.strides;
    let offset = table * strides[0] + pick * strides[1];
    // SAFETY: the caller vouches for the position.
    let index = unsafe { read_index(context, &kernel.indices, offset) };
    usize::try_from(index).ok().filter(|&entry| entry < kernel.entries)
}

struct Gather<T>(Indexed, PhantomData<T>);

impl<T: Stored> Prepared for Gather<T> {
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let kernel @ &Indexed { batch, picks, width, .. } = &self.0;
        let picks_per_task = TASK_ELEMENTS.div_ceil(width);
        let parts = picks.div_ceil(picks_per_task);
        context.share(batch * parts, batch * picks * width / 2, |_, tasks| {
            for task in tasks {
                let (b, first) = (task / parts, task % parts * picks_per_task);
                let table = context.matrix::<T>(&kernel.table, &[batch], b);
                let rows = context.matrix::<T>(&kernel.rows, &[batch], b);
                for pick in first..picks.min(first + picks_per_task) {
                    // SAFETY: the views were checked, and only this task writes this row.
                    unsafe {
                        match entry(context, kernel, b, pick) {
                            Some(entry) => (0..width).for_each(|column| {
                                *rows.at(pick, column) = T::read(table.at(entry, column));
                            }),
                            None => clear(rows.skip(pick, 0), 1, width),
                        }
                    }
                }
            }
        });
        Ok(())
    }
}

/// Each task owns a table, and goes through its picks in order.
struct Scatter<T>(Indexed, PhantomData<T>);

impl<T: Stored> Prepared for Scatter<T> {
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let kernel @ &Indexed { batch, picks, width, .. } = &self.0;
        context.share(batch, batch * picks * width / 2, |_, tasks| {
            for b in tasks {
                let table = context.matrix::<T>(&kernel.table, &[batch], b);
                let rows = context.matrix::<T>(&kernel.rows, &[batch], b);
                for pick in 0..picks {
                    // SAFETY: the views were checked, and only this task writes this table.
                    unsafe {
                        let Some(entry) = entry(context, kernel, b, pick) else { continue };
                        (0..width).for_each(|at| *table.at(entry, at) = T::read(rows.at(pick, at)));
                    }
                }
            }
        });
        Ok(())
    }
}

/// Each task owns a range of entries and goes through all picks in order, so the sums do not
/// depend on the number of `parts` in a table.
struct ScatterAdd<T> {
    kernel: Indexed,
    parts: usize,
    element: PhantomData<T>,
}

impl<T: Number> Prepared for ScatterAdd<T> {
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        let kernel @ &Indexed { batch, entries, picks, width, .. } = &self.kernel;
        let entries_per_task = entries.div_ceil(self.parts);
        let parts = entries.div_ceil(entries_per_task);
        context.share(batch * parts, batch * (entries + picks) * width / 2, |_, tasks| {
            for task in tasks {
                let (b, first) = (task / parts, task % parts * entries_per_task);
                let own = first..entries.min(first + entries_per_task);
                let table = context.matrix::<T>(&kernel.table, &[batch], b);
                let rows = context.matrix::<T>(&kernel.rows, &[batch], b);
                // SAFETY: the views were checked, and only this task writes these entries.
                unsafe {
                    clear(table.skip(first, 0), own.len(), width);
                    for pick in 0..picks {
                        let entry = entry(context, kernel, b, pick).filter(|e| own.contains(e));
                        let Some(entry) = entry else { continue };
                        for column in 0..width {
                            let sum = table.at(entry, column);
                            *sum = (*sum).plus(*rows.at(pick, column));
                        }
                    }
                }
            }
        });
        Ok(())
    }
}

impl Prepared for CheckIndex {
    unsafe fn run(&self, context: &Context) -> Result<(), BadIndex> {
        (0..self.count).try_for_each(|at| {
            // SAFETY: the view was checked to hold `count` indices.
            let index = unsafe { read_index(context, &self.indices, at * self.indices.strides[0]) };
            let inside = usize::try_from(index).is_ok_and(|index| index < self.bound);
            if inside { Ok(()) } else { Err(BadIndex { check: self.check, index }) }
        })
    }
}
