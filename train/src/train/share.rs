//! One rank's samples: those that its device uses, or a part of its own.

use std::ops::Range;

use hetr_graph::Array;
use hetr_runtime::internal::{ComputationExt, PlanExt};
use hetr_runtime::{Computation, Error, Result};

use super::evaluate::feeds;
use crate::data::{Arrays, Dataset};
use crate::internal::ArraysExt;

/// A data set whose whole batches are zeros outside a span of rows.
pub(super) struct Share<'a> {
    data: &'a dyn Dataset,
    batch: usize,
    span: Option<Range<usize>>,
}

/// `data`, as far as this process needs it to run `computations` on batches of this size.
pub(super) fn share<'a, 'c>(
    computations: impl IntoIterator<Item = &'c Computation>,
    data: &'a dyn Dataset,
    batch: usize,
) -> Result<Share<'a>> {
    let mut spans = Vec::new();
    for computation in computations {
        let Some(span) = span(computation, data, batch)? else {
            return Ok(Share { data, batch, span: None });
        };
        spans.push(span);
    }
    Ok(Share { data, batch, span: hull(spans) })
}

fn hull(spans: impl IntoIterator<Item = Range<usize>>) -> Option<Range<usize>> {
    spans.into_iter().reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
}

/// The rows of a batch that this process needs, unless that may be all.
fn span(
    computation: &Computation,
    data: &dyn Dataset,
    batch: usize,
) -> Result<Option<Range<usize>>> {
    // A second open axis could have another length in each rank's samples.
    if !computation.session()?.is_spmd()
        || computation.function().open_axes().len() > 1
        || !(1..=data.len()).contains(&batch)
    {
        return Ok(None);
    }
    let sample = data.batch(&Vec::from_iter(0..batch))?;
    let binding = computation.function().binding(&feeds(computation, &sample))?;
    let has_rows = sample.iter().all(|(_, array)| array.shape().first() == Some(&batch));
    let (reads_values, compiled) =
        (binding.has_values(), computation.plan_of(binding)?.compiled().clone());
    if !has_rows || reads_values || compiled.plan.placed.module.prefix.is_some() {
        return Ok(None);
    }
    let inputs = compiled.plan.parts.iter().flat_map(|part| &part.inputs);
    let spans = inputs.map(|(_, region)| region[0].clone()).filter(|rows| !rows.is_empty());
    // A rank that needs no sample still needs the shapes.
    Ok(Some(hull(spans).unwrap_or(0..1)))
}

impl Dataset for Share<'_> {
    fn len(&self) -> usize {
        self.data.len()
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        let Some(span) = self.span.clone().filter(|_| rows.len() == self.batch) else {
            return self.data.batch(rows);
        };
        let mut batch = Arrays::new();
        for (name, part) in self.data.batch(&rows[span.clone()])?.into_arrays() {
            let Some(inner) = part.shape().strip_prefix(&[span.len()]) else {
                return self.data.batch(rows);
            };
            // The zeros cost nothing: their pages are never touched.
            let mut whole = Array::zeros(part.dtype(), [&[self.batch], inner].concat());
            whole.write_region(
                &[std::slice::from_ref(&span), &part.whole()[1..]].concat(),
                part.bytes(),
            );
            batch.insert(&name, whole);
        }
        Ok(batch)
    }

    fn check(&self) -> Result<()> {
        self.data.check()
    }
}

/// Every `size`th sample of `data` from number `rank` on: one rank's part, for ranks that train on
/// data of their own. The parts differ in length by at most one, and no sample is repeated.
///
/// ```
/// use hetr::data::{Arrays, Dataset};
///
/// let data = Arrays::new().with("x", &[0f32, 1., 2., 3., 4.]);
/// let own = hetr::train::share_of(&data, 1, 2);
/// assert_eq!((own.len(), own.batch(&[0, 1])?), (2, Arrays::new().with("x", &[1f32, 3.])));
/// # Ok::<(), hetr::Error>(())
/// ```
pub fn share_of(data: &dyn Dataset, rank: usize, size: usize) -> impl Dataset + '_ {
    Every { data, rank, size }
}

struct Every<'a> {
    data: &'a dyn Dataset,
    rank: usize,
    size: usize,
}

impl Dataset for Every<'_> {
    fn len(&self) -> usize {
        self.data.len().saturating_sub(self.rank).div_ceil(self.size.max(1))
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        let row = |row: &usize| row.saturating_mul(self.size).saturating_add(self.rank);
        self.data.batch(&Vec::from_iter(rows.iter().map(row)))
    }

    fn checksum(&self, name: &str) -> Option<u64> {
        self.data.checksum(name)
    }

    fn check(&self) -> Result<()> {
        match self.rank < self.size {
            true => self.data.check(),
            false => Err(Error::data(format!("there is no share {} of {}", self.rank, self.size))),
        }
    }
}
