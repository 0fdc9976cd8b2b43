//! The order of an epoch, and its batches.

use std::ops::ControlFlow;
use std::sync::mpsc::sync_channel;
use std::{panic, thread};

use hetr_graph::random::threefry;
use hetr_runtime::{Error, Result};

use super::{Arrays, Dataset};

/// The queue's slots are allocated at once, and no input pipeline gains from more.
const MAX_PREFETCH: usize = 1024;
/// Keeps the order independent of a graph that has the same seed.
const SHUFFLE_STREAM: u64 = u64::from_be_bytes(*b"shuffled");

/// Divides a [`Dataset`] into batches. A batch is the whole, global one, so neither the order nor
/// the batches depend on the devices.
///
/// ```
/// use std::ops::ControlFlow;
///
/// use hetr::data::{Arrays, Loader};
///
/// let data = Arrays::new().with("x", &[1f32, 2., 3., 4., 5.]);
/// let loader = Loader::new(2).shuffle(7).drop_last().prefetch(4);
/// assert_eq!(loader.batches(5), 2);
///
/// let mut lengths = Vec::new();
/// loader.for_each(&data, 0, 0, |_rows, batch| {
///     lengths.push(batch.get::<f32>("x")?.len());
///     Ok(ControlFlow::Continue(()))
/// })?;
/// assert_eq!(lengths, [2, 2]);
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Loader {
    batch_size: usize,
    seed: Option<u64>,
    drop_last: bool,
    prefetch: usize,
}

impl Loader {
    /// Batches of this many samples in the data set's order. The last may be shorter.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, seed: None, drop_last: false, prefetch: 2 }
    }

    /// Gives each epoch its own order, which depends on `seed`, the epoch and the number of samples
    /// alone, in every release.
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Leaves out a last batch that is short.
    pub fn drop_last(self) -> Self {
        Self { drop_last: true, ..self }
    }

    /// Lets another thread fetch up to this many batches ahead: 2 by default, and at most 1024.
    /// With 0, the caller's thread fetches each when it is needed.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches.min(MAX_PREFETCH), ..self }
    }

    /// The number of batches that `len` samples make.
    pub fn batches(&self, len: usize) -> usize {
        match (self.batch_size, self.drop_last) {
            (0, _) => 0,
            (size, true) => len / size,
            (size, false) => len.div_ceil(size),
        }
    }

    /// Calls `visit` with the rows and the arrays of each batch of `epoch`, leaving out the first
    /// `skip_rows` samples of its order, until `visit` breaks or fails.
    ///
    /// An error or panic of the data set reaches the caller after the batches before it.
    pub fn for_each(
        &self,
        dataset: &(impl Dataset + ?Sized),
        epoch: u64,
        skip_rows: usize,
        mut visit: impl FnMut(&[usize], Arrays) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        if self.batch_size == 0 {
            return Err(Error::Setting("the batch size must be at least 1".into()));
        }
        dataset.check()?;
        let len = dataset.len();
        let order = self.seed.map(|seed| permutation(seed, epoch, len)).transpose()?;
        let mut batches = (0..self.batches(len.saturating_sub(skip_rows))).map(|batch| {
            let start = skip_rows + batch * self.batch_size;
            let span = start..start + self.batch_size.min(len - start);
            let rows = match &order {
                Some(order) => order[span].to_vec(),
                None => span.collect(),
            };
            dataset.batch(&rows).map(|arrays| (rows, arrays))
        });
        let mut consume = |batches: &mut dyn Iterator<Item = Result<(Vec<usize>, Arrays)>>| {
            for batch in batches {
                let (rows, arrays) = batch?;
                if visit(&rows, arrays)?.is_break() {
                    break;
                }
            }
            Ok(())
        };
        if self.prefetch == 0 {
            return consume(&mut batches);
        }

        thread::scope(|scope| {
            // The fetcher holds one more batch while it waits to send.
            let (sender, receiver) = sync_channel(self.prefetch - 1);
            let fetch = move || {
                for batch in batches {
                    let failed = batch.is_err();
                    if sender.send(batch).is_err() || failed {
                        break;
                    }
                }
            };
            let fetcher = thread::Builder::new()
                .name("hetr-prefetch".into())
                .spawn_scoped(scope, fetch)
                .map_err(|error| Error::data(format!("no thread for prefetching: {error}")))?;
            // However this ends, it drops the receiver, which stops the fetcher.
            let outcome = consume(&mut receiver.into_iter());
            fetcher.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
            outcome
        })
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batch_size
    }

    pub(crate) fn seed(&self) -> Option<u64> {
        self.seed
    }
}

/// A Fisher-Yates shuffle. Checkpoints hold positions in it, so it must never change.
fn permutation(seed: u64, epoch: u64, len: usize) -> Result<Vec<usize>> {
    let mut order = Vec::new();
    order
        .try_reserve_exact(len)
        .map_err(|_| Error::data(format!("there is not enough memory to shuffle {len} samples")))?;
    order.extend(0..len);
    let key = threefry(seed ^ SHUFFLE_STREAM, epoch);
    for last in (1..len).rev() {
        let draw = u128::from(threefry(key, last as u64));
        order.swap(last, ((draw * (last as u128 + 1)) >> 64) as usize);
    }
    Ok(order)
}
