//! The labels of a classifier, in the forms in which people save them. They are checked in one pass
//! over their file, and converted batch by batch.

use hetr_graph::{Array, Scalar};
use hetr_runtime::{DType, Element, Error, Result};

use crate::data::column::Column;

/// The label of a position that takes no part in the loss, as in PyTorch.
pub const IGNORED: i64 = -100;
/// How far from one a row of probabilities may sum, which allows for bf16.
const ROUNDING: f64 = 0.01;
const PROBABILITY: &str = "a probability from 0 to 1";

pub struct Labels<'a> {
    pub name: &'a str,
    pub column: &'a Column,
}

fn numbers(array: &Array) -> impl Iterator<Item = f64> {
    array.scalars().map(f64::from_scalar)
}

/// The sum of each row along `axis`, and its last class that has a share.
fn rows(array: &Array, axis: usize) -> Vec<(f64, usize)> {
    let (before, after) = (&array.shape()[..axis], &array.shape()[axis + 1..]);
    let (inner, count) = (after.iter().product::<usize>(), array.shape()[axis]);
    let mut rows = vec![(0.0, 0); before.iter().product::<usize>() * inner];
    for (element, label) in numbers(array).enumerate().filter(|(_, label)| *label > 0.0) {
        let (sum, class) = &mut rows[element / (count * inner) * inner + element % inner];
        (*sum, *class) = (*sum + label, element / inner % count);
    }
    rows
}

impl Labels<'_> {
    /// `element` counts from the start of the sample `first`.
    fn refusal(&self, first: usize, element: usize, problem: String) -> Error {
        let sample = first + element / self.column.shape.iter().skip(1).product::<usize>().max(1);
        Error::data(format!("sample {sample} of the labels {:?} {problem}", self.name))
    }

    fn check_piece(
        &self,
        (first, piece): (usize, &Array),
        is_valid: impl Fn(f64) -> bool,
        expected: &str,
    ) -> Result<()> {
        let Some((element, label)) =
            numbers(piece).enumerate().find(|(_, label)| !is_valid(*label))
        else {
            return Ok(());
        };
        // 0.1 as an f32 has many more digits as an f64.
        let is_short = piece.dtype().widened() == DType::F32;
        let label = if is_short { (label as f32).to_string() } else { label.to_string() };
        Err(self.refusal(first, element, format!("has {label}, which is not {expected}")))
    }

    /// Each label must be valid or ignored, and not all may be ignored.
    fn check_each(&self, is_valid: impl Fn(f64) -> bool, expected: &str) -> Result<()> {
        let (is_ignored, mut any_counts) = (|label| label == IGNORED as f64, false);
        self.column.for_each(|first, piece| {
            any_counts = any_counts || !numbers(&piece).all(is_ignored);
            self.check_piece(
                (first, &piece),
                |label| is_valid(label) || is_ignored(label),
                expected,
            )
        })?;
        if any_counts || self.column.shape.contains(&0) {
            return Ok(());
        }
        Err(Error::data(format!("all the labels {:?} are {IGNORED}, which is ignored", self.name)))
    }

    /// The labels as i64. Each must be the number of one of `count` classes, or be ignored.
    pub fn classes(&self, count: Option<usize>) -> Result<Column> {
        let classes = 0.0..count.map_or(f64::INFINITY, |count| count as f64);
        let expected = match count {
            Some(count) => format!("one of the model's {count} classes, which count from 0"),
            None => "the number of a class".into(),
        };
        self.check_each(|label| label.fract() == 0.0 && classes.contains(&label), &expected)?;
        Ok(self.column.cast(DType::I64))
    }

    /// The labels as f32. Each must be a probability, or be ignored.
    pub fn probabilities(&self) -> Result<Column> {
        self.check_each(|label| (0.0..=1.0).contains(&label), PROBABILITY)?;
        Ok(self.column.cast(DType::F32))
    }

    /// Rows along `axis`, each of which must sum to one. If all are one-hot and they need not
    /// `stay_rows`, they become i64 classes, without that axis. Otherwise they are f32.
    pub fn distributions(&self, axis: usize, stay_rows: bool) -> Result<Column> {
        let (count, mut stay_rows) = (self.column.shape[axis], stay_rows);
        self.column.for_each(|first, piece| {
            self.check_piece((first, &piece), |label| (0.0..=1.0).contains(&label), PROBABILITY)?;
            stay_rows = stay_rows || numbers(&piece).any(|label| label.fract() != 0.0);
            let mut sums = rows(&piece, axis).into_iter().map(|(sum, _)| sum).enumerate();
            sums.find(|(_, sum)| (sum - 1.0).abs() > ROUNDING).map_or(Ok(()), |(row, sum)| {
                let problem = format!("sums to {} over the classes, and not to 1", sum as f32);
                Err(self.refusal(first, row * count, problem))
            })
        })?;
        if stay_rows {
            return Ok(self.column.cast(DType::F32));
        }
        let without_axis = move |shape: &[usize]| [&shape[..axis], &shape[axis + 1..]].concat();
        Ok(self.column.mapped(DType::I64, without_axis(&self.column.shape), move |piece| {
            let mut classes = rows(&piece, axis).into_iter().map(|(_, class)| class as i128);
            Array::from_fn(DType::I64, without_axis(piece.shape()), |_| {
                Scalar::Int(classes.next().expect("there is one a row"))
            })
        }))
    }
}
