//! Merging the updates of a round.

use std::iter::repeat;

use hetr_graph::{Array, Kind};
use hetr_runtime::{DType, Error, Result};
use hetr_train::data::Arrays;
use hetr_train::internal::ArraysExt;

/// What a client, or a [`relay`](super::relay) for several, has made of the model.
#[derive(Debug)]
#[non_exhaustive]
pub struct Update {
    /// Whose work it is.
    pub clients: Vec<usize>,
    /// How many samples they trained on.
    pub samples: u64,
    /// By how many rounds the server has moved on since they got the model.
    pub staleness: u64,
    /// It is finite, and has the names, order, dtypes and shapes of the server's.
    pub model: Arrays,
}

/// A rule that makes the next model of a round's updates. It sees each once, as it arrives, so it
/// need not keep them.
///
/// ```
/// use hetr::data::Arrays;
/// use hetr::federated::{Aggregator, Clients, FedAvg, Server, Trainer, Update};
///
/// /// FedAvg without the clients that have few samples.
/// struct AtLeast(u64, FedAvg);
///
/// impl Aggregator for AtLeast {
///     fn begin(&mut self, model: &Arrays) -> hetr::Result<()> {
///         self.1.begin(model)
///     }
///
///     fn add(&mut self, update: Update) -> hetr::Result<()> {
///         if update.samples < self.0 { Ok(()) } else { self.1.add(update) }
///     }
///
///     fn finish(&mut self) -> hetr::Result<Option<Arrays>> {
///         self.1.finish()
///     }
///
///     fn state(&mut self) -> Option<&mut Arrays> {
///         self.1.state()
///     }
/// }
///
/// let model = |w: f32| Arrays::new().with("w", &[w]);
/// let trainer = Trainer::new(|client, _, _| Ok([(model(2.), 1), (model(6.), 3)][client].clone()));
/// let server = Server::new(model(0.), 2).aggregator(AtLeast(2, FedAvg::new()));
/// assert_eq!(server.simulate(Clients::new(0..2, [trainer]))?, model(6.));
/// # Ok::<(), hetr::Error>(())
/// ```
pub trait Aggregator {
    /// Starts a round from `model`. A round that misses its quorum is never finished.
    fn begin(&mut self, model: &Arrays) -> Result<()>;

    /// Takes one update.
    fn add(&mut self, update: Update) -> Result<()>;

    /// The next model, or `None` if the updates weigh nothing, which fails the round.
    fn finish(&mut self) -> Result<Option<Arrays>>;

    /// What it carries from round to round, such as momentum, for checkpoints to save and restore.
    fn state(&mut self) -> Option<&mut Arrays> {
        None
    }
}

/// The mean of the updates, weighted by their samples. Of integers and bools, such as counters, it
/// takes the greatest. The result does not depend on the order of arrival.
///
/// ```
/// use hetr::federated::{Clients, FedAvg, Server, Trainer};
///
/// let model = |w: f32| hetr::data::Arrays::new().with("w", &[w]);
/// let updates = [(model(2.), 1), (model(6.), 3)];
/// for (rule, mean) in [(FedAvg::new(), 5.), (FedAvg::unweighted(), 4.)] {
///     let clients = Clients::new(0..2, [Trainer::new(|client, _, _| Ok(updates[client].clone()))]);
///     assert_eq!(Server::new(model(0.), 2).aggregator(rule).simulate(clients)?, model(mean));
/// }
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Debug, Default)]
pub struct FedAvg {
    is_unweighted: bool,
    weight: f64,
    /// Its integers are the greatest so far.
    model: Arrays,
    /// For each array of floats, the weighted sum of its changes.
    sums: Vec<Vec<Sum>>,
}

impl FedAvg {
    /// Weighted by samples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Every client weighs the same.
    pub fn unweighted() -> Self {
        Self { is_unweighted: true, ..Self::default() }
    }
}

/// The changes are cut into multiples of 2^-11 and of 2^-44, which add up without rounding and so in
/// any order alike, for a million of them whose sum stays under 2^40. Beyond that it is a float sum.
#[derive(Clone, Copy, Debug)]
struct Sum {
    origin: f64,
    coarse: f64,
    fine: f64,
}

impl Sum {
    #[inline(always)]
    fn add(&mut self, value: f64, weight: f64) {
        // Adding 3 * 2^(k + 51) rounds to a multiple of 2^k.
        const COARSE: f64 = (3u64 << 40) as f64;
        const FINE: f64 = (3u64 << 7) as f64;
        let change = (value - self.origin) * weight;
        let coarse = (change + COARSE) - COARSE;
        self.coarse += coarse;
        self.fine += (change - coarse + FINE) - FINE;
    }
}

impl Aggregator for FedAvg {
    fn begin(&mut self, model: &Arrays) -> Result<()> {
        (self.weight, self.model) = (0.0, model.clone());
        self.sums.resize(model.names().count(), Vec::new());
        for ((_, array), sums) in model.iter().zip(&mut self.sums) {
            sums.clear();
            for_each_float(array, repeat(()), |origin, _| {
                sums.push(Sum { origin, coarse: 0., fine: 0. })
            });
        }
        Ok(())
    }

    fn add(&mut self, update: Update) -> Result<()> {
        let weight = if self.is_unweighted { update.clients.len() as u64 } else { update.samples };
        if weight == 0 {
            return Ok(());
        }
        for ((name, array), sums) in update.model.iter().zip(&mut self.sums) {
            for_each_float(array, sums, |value, sum| sum.add(value, weight as f64));
            if !is_float(array) {
                let so_far = self.model.array(name).filter(|_| self.weight > 0.0);
                self.model.insert(name, greatest(so_far.unwrap_or(array), array));
            }
        }
        self.weight += weight as f64;
        Ok(())
    }

    fn finish(&mut self) -> Result<Option<Arrays>> {
        let (mut next, weight) = (Arrays::new(), self.weight);
        for ((name, array), sums) in std::mem::take(&mut self.model).into_arrays().zip(&self.sums) {
            let means = sums.iter().map(|sum| sum.origin + (sum.coarse + sum.fine) / weight);
            next.insert(&name, if is_float(&array) { like(&array, means) } else { array });
        }
        Ok((weight > 0.0).then_some(next))
    }
}

/// How much an update that is `s` rounds old counts.
///
/// ```
/// use hetr::federated::Staleness;
///
/// assert_eq!(Staleness::HINGE, Staleness::Hinge { a: 10.0, b: 4 });
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Staleness {
    /// In full.
    Constant,
    /// `(s + 1)^-a`.
    Polynomial {
        /// The exponent.
        a: f64,
    },
    /// In full while `s <= b`, and then `1 / (a (s - b + 1))`.
    Hinge {
        /// The slope, at least 1/2.
        a: f64,
        /// The rounds of grace.
        b: u64,
    },
}

impl Staleness {
    /// The usual hinge, with `a` 10 and `b` 4.
    pub const HINGE: Self = Self::Hinge { a: 10.0, b: 4 };

    fn factor(self, rounds: u64) -> f64 {
        match self {
            Self::Polynomial { a } => (rounds as f64 + 1.0).powf(-a),
            Self::Hinge { a, b } if rounds > b => 1.0 / (a * ((rounds - b) as f64 + 1.0)),
            _ => 1.0,
        }
    }
}

/// FedAsync's rule: each update that has samples moves the model a part of the way to itself. Of
/// integers and bools it keeps the greater.
///
/// ```
/// use hetr::federated::{Clients, Mixing, Server, Staleness, Trainer};
///
/// // Each round goes half of the way to 8.
/// let model = |w: f32| hetr::data::Arrays::new().with("w", &[w]);
/// let clients = Clients::new(0..1, [Trainer::new(|_, _, _| Ok((model(8.), 1)))]);
/// let server = Server::new(model(0.), 1).asynchronous().rounds(2);
/// assert_eq!(server.aggregator(Mixing::new(0.5, Staleness::HINGE)).simulate(clients)?, model(6.));
/// # Ok::<(), hetr::Error>(())
/// ```
#[derive(Debug)]
pub struct Mixing {
    rate: f64,
    staleness: Staleness,
    model: Arrays,
    has_moved: bool,
}

impl Mixing {
    /// That part is `rate`, above 0 and at most 1, times what `staleness` gives.
    pub fn new(rate: f64, staleness: Staleness) -> Self {
        Self { rate, staleness, model: Arrays::new(), has_moved: false }
    }
}

impl Aggregator for Mixing {
    fn begin(&mut self, model: &Arrays) -> Result<()> {
        let Self { rate, staleness, .. } = *self;
        let decays = match staleness {
            Staleness::Constant => true,
            Staleness::Polynomial { a } => a >= 0.0,
            Staleness::Hinge { a, .. } => a >= 0.5,
        };
        if !(rate > 0.0 && rate <= 1.0 && decays) {
            return Err(Error::Setting(format!(
                "mixing needs a rate above 0 and at most 1 that does not grow with staleness, not \
                 {rate} and {staleness:?}"
            )));
        }
        (self.model, self.has_moved) = (model.clone(), false);
        Ok(())
    }

    fn add(&mut self, update: Update) -> Result<()> {
        let part = self.rate * self.staleness.factor(update.staleness);
        for (name, new) in update.model.iter().filter(|_| update.samples > 0) {
            let Some(old) = self.model.array(name) else { continue };
            let mut values = Vec::new();
            for_each_float(old, repeat(()), |value, _| values.push(value));
            for_each_float(new, &mut values, |to, value| *value += part * (to - *value));
            let mixed =
                if is_float(old) { like(old, values.into_iter()) } else { greatest(old, new) };
            self.model.insert(name, mixed);
            self.has_moved = true;
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<Option<Arrays>> {
        Ok(self.has_moved.then(|| std::mem::take(&mut self.model)))
    }
}

fn is_float(array: &Array) -> bool {
    array.dtype().kind() == Kind::Float
}

pub(super) fn is_finite(array: &Array) -> bool {
    let mut is_finite = true;
    for_each_float(array, repeat(()), |value, _| is_finite &= value.is_finite());
    is_finite
}

/// Calls `visit` with each element and the next of `others`, if `array` holds floats.
fn for_each_float<T>(
    array: &Array,
    others: impl IntoIterator<Item = T>,
    mut visit: impl FnMut(f64, T),
) {
    if array.dtype() == DType::F32 {
        let values: &[f32] = bytemuck::cast_slice(array.bytes());
        values.iter().zip(others).for_each(|(&value, other)| visit(value.into(), other));
    } else if is_float(array) {
        let wide = array.cast(DType::F64);
        let values: &[f64] = bytemuck::cast_slice(wide.bytes());
        values.iter().zip(others).for_each(|(&value, other)| visit(value, other));
    }
}

/// `values`, with the dtype and shape of `array`.
fn like(array: &Array, values: impl Iterator<Item = f64>) -> Array {
    let is_single = array.dtype() == DType::F32;
    let mut new =
        Array::zeros(if is_single { DType::F32 } else { DType::F64 }, array.shape().into());
    if is_single {
        let places: &mut [f32] = bytemuck::cast_slice_mut(new.bytes_mut());
        places.iter_mut().zip(values).for_each(|(place, value)| *place = value as f32);
        return new;
    }
    let places: &mut [f64] = bytemuck::cast_slice_mut(new.bytes_mut());
    places.iter_mut().zip(values).for_each(|(place, value)| *place = value);
    new.cast(array.dtype())
}

fn greatest(a: &Array, b: &Array) -> Array {
    Array::from_fn(a.dtype(), a.shape().into(), |at| {
        if a.get(at) > b.get(at) { a.get(at) } else { b.get(at) }
    })
}
