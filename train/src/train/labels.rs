//! The labels of a classifier, in the forms in which people save them.

use hetr_graph::{Array, Scalar};

use hetr_runtime::{DType, Element, Error, Result};

/// The label of a position that takes no part in the loss, as in PyTorch.
pub const IGNORED: i64 = -100;
/// How far from one a row of probabilities may sum, which allows for bf16.
const ROUNDING: f64 = 0.01;

pub struct Labels<'a> {
    pub name: &'a str,
    pub array: &'a Array,
}

impl Labels<'_> {
    fn numbers(&self) -> impl Iterator<Item = f64> {
        self.array.scalars().map(f64::from_scalar)
    }

    fn refusal(&self, element: usize, problem: String) -> Error {
        let sample = element / self.array.shape().iter().skip(1).product::<usize>().max(1);
        Error::data(format!("sample {sample} of the labels {:?} {problem}", self.name))
    }

    fn check_each(&self, is_valid: impl Fn(f64) -> bool, expected: &str) -> Result<()> {
        if self.array.elements() > 0 && self.numbers().all(|label| label == IGNORED as f64) {
            let problem = format!("all the labels {:?} are {IGNORED}, which is ignored", self.name);
            return Err(Error::data(problem));
        }
        let Some((element, label)) =
            self.numbers().enumerate().find(|(_, label)| !is_valid(*label))
        else {
            return Ok(());
        };
        // 0.1 as an f32 has many more digits as an f64.
        let is_short = self.array.dtype().widened() == DType::F32;
        let label = if is_short { (label as f32).to_string() } else { label.to_string() };
        Err(self.refusal(element, format!("has {label}, which is not {expected}")))
    }

    /// The labels as i64. Each must be the number of one of `count` classes, or be ignored.
    pub fn classes(&self, count: Option<usize>) -> Result<Array> {
        let classes = 0.0..count.map_or(f64::INFINITY, |count| count as f64);
        let is_class = |label: f64| label.fract() == 0.0 && classes.contains(&label);
        let expected = match count {
            Some(count) => format!("one of the model's {count} classes, which count from 0"),
            None => "the number of a class".into(),
        };
        self.check_each(|label| is_class(label) || label == IGNORED as f64, &expected)?;
        Ok(self.array.cast(DType::I64))
    }

    /// The labels as f32. Each must be a probability, or be ignored.
    pub fn probabilities(&self) -> Result<Array> {
        let is_valid = |label| (0.0..=1.0).contains(&label) || label == IGNORED as f64;
        self.check_each(is_valid, "a probability from 0 to 1")?;
        Ok(self.array.cast(DType::F32))
    }

    /// Rows along `axis`, each of which must sum to one. If all are one-hot they become i64 classes,
    /// without that axis, and otherwise f32.
    pub fn distributions(&self, axis: usize) -> Result<Array> {
        self.check_each(|label| (0.0..=1.0).contains(&label), "a probability from 0 to 1")?;
        let mut shape = self.array.shape().to_vec();
        let (inner, count) = (shape[axis + 1..].iter().product::<usize>(), shape.remove(axis));
        let mut rows = vec![(0.0, 0); shape.iter().product()];
        for (element, label) in self.numbers().enumerate().filter(|(_, label)| *label > 0.0) {
            let (sum, class) = &mut rows[element / (count * inner) * inner + element % inner];
            (*sum, *class) = (*sum + label, element / inner % count);
        }
        if let Some(row) = rows.iter().position(|(sum, _)| (sum - 1.0).abs() > ROUNDING) {
            let problem = format!("sums to {} over the classes, and not to 1", rows[row].0 as f32);
            return Err(self.refusal(row * count, problem));
        } else if self.numbers().any(|label| label.fract() != 0.0) {
            return Ok(self.array.cast(DType::F32));
        }
        let mut classes = rows.iter().map(|(_, class)| Scalar::Int(*class as i128));
        Ok(Array::from_fn(DType::I64, shape, |_| classes.next().expect("there is one a row")))
    }
}
