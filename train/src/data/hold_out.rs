//! Setting a part of a data set aside for validation.

use std::sync::Arc;

use hetr_graph::random::threefry;
use hetr_runtime::{Error, Result};

use super::{Arrays, Dataset};

/// Keeps the choice independent of a graph or a loader that has the same seed.
const STREAM: u64 = u64::from_be_bytes(*b"held out");

/// Divides `data` into the samples to train on, and a `fraction` of them to validate on. With a
/// `seed` those are drawn at random, alike in every release, and otherwise they are the last. Both
/// parts keep their order, and neither may be empty.
///
/// ```
/// use hetr::data::{Arrays, Dataset, hold_out};
///
/// let data = Arrays::new().with("x", &[1f32, 2., 3., 4.]);
/// let (training, validation) = hold_out(&data, 0.25, None)?;
/// assert_eq!((training.len(), validation.len()), (3, 1));
/// assert_eq!(validation.batch(&[0])?, Arrays::new().with("x", &[4f32]));
/// # Ok::<(), hetr::Error>(())
/// ```
pub fn hold_out(
    data: &dyn Dataset,
    fraction: f64,
    seed: Option<u64>,
) -> Result<(impl Dataset + '_, impl Dataset + '_)> {
    if !(fraction > 0.0 && fraction < 1.0) {
        let problem = format!("the fraction to hold out must lie between 0 and 1, not {fraction}");
        return Err(Error::Setting(problem));
    }
    let len = data.len();
    let count = ((len as f64 * fraction).round() as usize).max(1);
    if count >= len {
        data.check()?;
        let problem = format!("holding out {fraction} of {len} samples leaves none to train on");
        return Err(Error::data(problem));
    }
    let mut gaps = Vec::new();
    gaps.try_reserve_exact(count).map_err(|_| {
        Error::data(format!("there is not enough memory to hold out {count} samples"))
    })?;
    // Knuth's selection sampling. Checkpoints depend on its choice, so it must never change.
    let key = seed.map(|seed| threefry(seed ^ STREAM, 0));
    for row in 0..len {
        let draw = key.map_or(u64::MAX, |key| threefry(key, row as u64));
        if (u128::from(draw) * (len - row) as u128) >> 64 < (count - gaps.len()) as u128 {
            gaps.push(row - gaps.len());
        }
    }
    let (gaps, salt) = (Arc::new(gaps), threefry(key.unwrap_or(0), count as u64));
    let part = |is_held| Part { data, read: None, gaps: gaps.clone(), is_held, salt };
    Ok((part(false), part(true)))
}

struct Part<'a> {
    data: &'a dyn Dataset,
    /// Stands in for `data`, with only the arrays that a model reads.
    read: Option<Box<dyn Dataset + 'a>>,
    /// For each sample that is held out, how many others come before it.
    gaps: Arc<Vec<usize>>,
    is_held: bool,
    /// Tells this choice of samples from others.
    salt: u64,
}

impl Part<'_> {
    fn data(&self) -> &dyn Dataset {
        self.read.as_deref().unwrap_or(self.data)
    }
}

impl Dataset for Part<'_> {
    fn len(&self) -> usize {
        if self.is_held { self.gaps.len() } else { self.data.len().saturating_sub(self.gaps.len()) }
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        let len = self.len();
        let original = |&row: &usize| match self.is_held {
            _ if row >= len => {
                Err(Error::data(format!("row {row} is out of range for {len} samples")))
            }
            true => Ok(row + self.gaps[row]),
            false => Ok(row + self.gaps.partition_point(|&gap| gap <= row)),
        };
        self.data().batch(&rows.iter().map(original).collect::<Result<Vec<_>>>()?)
    }

    fn check(&self) -> Result<()> {
        self.data().check()
    }

    fn checksum(&self, name: &str) -> Option<u64> {
        Some(self.data().checksum(name)? ^ self.salt ^ u64::from(self.is_held))
    }

    fn read_by(&self, names: &[String]) -> Result<Option<Box<dyn Dataset + '_>>> {
        let Some(read) = self.data.read_by(names)? else { return Ok(None) };
        Ok(Some(Box::new(Part { read: Some(read), gaps: self.gaps.clone(), ..*self })))
    }
}
