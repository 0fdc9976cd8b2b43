//! Training with gradients that are exchanged outside the graph.
//!
//! Each rank has a transformer and samples of its own. [`Exchanged`] does all that the ways of
//! exchanging have in common: it accumulates and weighs gradients, keeps the ranks in step, lets one
//! without batches join the others, and passes on errors. An [`Exchange`] only moves the data.

mod remote;
mod statistics;

use hetr_graph::{Array, Function};
use hetr_runtime::internal::{ResultsExt, TransformerExt, errors};
use hetr_runtime::{Computation, DType, Error, Feed, Result, Results, Tensor, Transformer};
pub use remote::{MASTER, State};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::accumulate::Accumulation;
use super::metric::Tally;
use crate::nn::converted;
use crate::optim::portable::Portable;
use crate::optim::{Optimizer, Schedule, clip};

/// How ranks combine their gradients. Arrays go in the order of the names given to
/// [`start`](Self::start), and are f32, or f64 for an f64 parameter.
pub trait Exchange {
    /// This rank among those that train.
    fn rank(&self) -> usize;

    /// The optimizer that each rank applies to the sums that come back. Without one, it is the new
    /// weights that come back.
    fn optimizer(&self) -> Option<&dyn Optimizer>;

    /// The optimizer that runs elsewhere, and whose state checkpoints must fetch from there.
    fn remote_optimizer(&self) -> Option<Portable> {
        None
    }

    /// What that holds for the parameter at this position.
    fn remote_state(&mut self, _parameter: usize, _with_master: bool) -> Result<State> {
        Ok(State::new())
    }

    /// How many batches make one step.
    fn batches_per_step(&self) -> usize {
        1
    }

    /// Whether all ranks take each step together. If not, [`all_gather`](Self::all_gather) is never
    /// called, and each rank has its own steps, metrics and checkpoints.
    fn is_synchronous(&self) -> bool {
        true
    }

    /// What each rank passes as `own`, in order of rank. It is called once or twice a step with a few
    /// bytes, and at the start with each variable of rank 0.
    fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>>;

    /// Learns, before [`start`](Self::start), how many steps this rank has behind it, and what its
    /// checkpoint has of the remote optimizer's state.
    fn resume(&mut self, _steps: u64, _states: Option<Vec<State>>) {}

    /// Learns the parameters, and may replace their `weights`, which synchronous ranks already agree
    /// on.
    fn start(&mut self, names: &[String], weights: &mut [Array]) -> Result<()>;

    /// The same for the statistics, if there are any: the variables that a batch assigns to by
    /// itself. They travel as f64.
    fn start_statistics(&mut self, names: &[String], values: &mut [Array]) -> Result<()>;

    /// Replaces this rank's statistics by the mean over the ranks. They come weighted like gradients.
    fn average(&mut self, values: &mut [Array]) -> Result<()>;

    /// Replaces them by those of a rank that has gone on for longer, if one may have.
    fn latest_statistics(&mut self, _values: &mut [Array]) -> Result<()> {
        Ok(())
    }

    /// Learns what the gradients of the next exchange count for, which only ranks that are not
    /// synchronous need to know.
    fn weigh(&mut self, _weight: f64) {}

    /// Replaces this rank's gradients by their *sums* over the ranks, or by the new weights. They come
    /// weighted by this rank's share of the step's samples, so the sum is the whole step's gradient,
    /// and a rank without a batch passes zeros.
    fn exchange(&mut self, arrays: &mut [Array]) -> Result<()>;

    /// Ends a run that went well, and may replace the `weights` a last time.
    fn finish(&mut self, _weights: &mut [Array]) -> Result<()> {
        Ok(())
    }
}

/// What [`Fit::new`](super::Fit::new) trains with: any [`Optimizer`], or something that trains
/// together with other ranks.
///
/// ```
/// use hetr::optim::{Optimizer, Sgd};
/// use hetr::train::{Fit, Learner};
///
/// fn one_by_one<'g, 'a>(loss: hetr::Tensor<'g>, learner: impl Learner<'a>) -> Fit<'g, 'a> {
///     Fit::new(loss, learner).batch(1)
/// }
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let batch = g.open_axis("batch");
/// # let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
/// # let loss = w.squared_error(g.input::<f32>("y", batch)).mean(batch);
/// // One step on both batches takes `w` to their mean.
/// let data = hetr::data::Arrays::new().with("y", &[2f32, 4.]);
/// one_by_one(loss, Sgd::new(0.5).accumulate(2)).run(&hetr, &data)?;
/// assert_eq!(hetr.get::<f32>(w)?[[]], 3.0);
/// # Ok::<(), hetr::Error>(())
/// ```
pub trait Learner<'a> {
    #[doc(hidden)]
    #[track_caller]
    fn method<'g>(self, loss: Tensor<'g>) -> Method<'g, 'a>;
}

impl<'a, O: Optimizer> Learner<'a> for O {
    fn method<'g>(self, loss: Tensor<'g>) -> Method<'g, 'a> {
        let (parameters, schedule) = (loss.parameters(), self.schedule());
        if self.clipping().is_none() || parameters.is_empty() {
            return Method { schedule, ..Method::of(vec![self.minimize(loss)]) };
        }
        let mut gradients = Vec::new();
        for w in parameters {
            gradients.push((w, loss.gradient(w)));
        }
        let (updates, norm) = clip::updates_and_norm(&self, &gradients);
        Method { schedule, norm, ..Method::of(vec![loss.graph().group(updates)]) }
    }
}

/// Other crates cannot name it, and so cannot implement [`Learner`].
pub struct Method<'g, 'a> {
    /// What to compute on each batch: an update, or the gradients.
    pub(super) outputs: Vec<Tensor<'g>>,
    pub(super) exchanged: Option<Exchanged<'g, 'a>>,
    /// With one, the `outputs` are for the last batch of each step.
    pub(super) accumulation: Option<Accumulation<'g, 'a>>,
    /// For reports: the learning rate, and the norm of the gradients if clipping works it out.
    pub(super) schedule: Option<Schedule>,
    pub(super) norm: Option<Tensor<'g>>,
}

impl<'g, 'a> Method<'g, 'a> {
    pub(super) fn of(outputs: Vec<Tensor<'g>>) -> Self {
        Self { outputs, exchanged: None, accumulation: None, schedule: None, norm: None }
    }

    /// The whole body of [`Learner::method`] for an [`Exchange`].
    #[track_caller]
    pub fn exchanged(loss: Tensor<'g>, exchange: impl Exchange + 'a) -> Self {
        let schedule = exchange.optimizer().and_then(Optimizer::schedule);
        let exchanged = Exchanged::new(loss, exchange);
        let gradients = exchanged.gradients.clone();
        Self { exchanged: Some(exchanged), schedule, ..Self::of(gradients) }
    }
}

/// What goes into a step, on one rank or on all.
#[derive(Default, Serialize, Deserialize)]
pub struct Round {
    pub batches: usize,
    pub samples: usize,
    /// What the gradients were multiplied by, in total.
    weight: f64,
    pub(super) tally: Tally,
    /// Whether a rank has batches left in this epoch.
    pub has_more: bool,
    /// Whether a rank has callbacks that could stop after this step.
    pub is_watched: bool,
}

/// One rank's part in training through an [`Exchange`].
pub struct Exchanged<'g, 'a> {
    pub exchange: Box<dyn Exchange + 'a>,
    /// What the computation of a batch must return.
    pub gradients: Vec<Tensor<'g>>,
    /// The batches since the last step.
    pub pending: Round,
    parameters: Vec<Tensor<'g>>,
    /// For what comes back, which `update` applies.
    inputs: Vec<Tensor<'g>>,
    statistics: Vec<Tensor<'g>>,
    /// For each parameter, the variables that stand for the remote optimizer's state, by its names.
    remote: Vec<Vec<(String, Tensor<'g>)>>,
    update: Tensor<'g>,
    apply: Option<Computation>,
    sums: Vec<Array>,
    /// Whether all ranks know that the run is over.
    has_failed: bool,
}

impl<'g, 'a> Exchanged<'g, 'a> {
    #[track_caller]
    pub fn new(loss: Tensor<'g>, exchange: impl Exchange + 'a) -> Self {
        let (g, parameters) = (loss.graph(), loss.parameters());
        let (mut gradients, mut returned) = (Vec::new(), Vec::new());
        for &w in &parameters {
            let (gradient, name) = (loss.gradient(w), format!("exchanged.{}", w.name()));
            gradients.push(g.following(w, || converted(gradient, w.dtype().widened())));
            let input = g.inputs().into_iter().find(|input| input.name() == name);
            returned.push((
                w,
                input.unwrap_or_else(|| match w.dtype() {
                    DType::F64 => g.input::<f64>(&name, w.axes()),
                    _ => g.input::<f32>(&name, w.axes()),
                }),
            ));
        }
        let assign = |&(w, value): &(Tensor<'g>, _)| {
            g.following(w, || w.assign(converted(value, w.dtype())))
        };
        let update = g.group(match exchange.optimizer() {
            Some(optimizer) => optimizer.updates(&returned),
            None => returned.iter().map(assign).collect(),
        });
        Self {
            exchange: Box::new(exchange),
            gradients,
            pending: Round::default(),
            parameters,
            inputs: returned.iter().map(|&(_, input)| input).collect(),
            statistics: Vec::new(),
            remote: Vec::new(),
            update,
            apply: None,
            sums: Vec::new(),
            has_failed: false,
        }
    }

    /// The computation that applies what comes back.
    pub fn compile(&mut self, hetr: &Transformer) -> Result<&Computation> {
        if hetr.session()?.is_spmd() {
            return Err(Error::Setting(
                "this transformer spans the ranks, which exchange gradients by themselves; join the \
                 job before making it"
                    .into(),
            ));
        }
        Ok(self.apply.insert(hetr.computation([self.update])?))
    }

    /// Gives all ranks the `variables` of rank 0, but random draws of their own, and starts the
    /// exchange. `batch` is what runs on each batch.
    pub fn start(
        &mut self,
        hetr: &Transformer,
        variables: &[Tensor<'g>],
        batch: &Function,
    ) -> Result<()> {
        let own = Vec::from_iter(
            variables.iter().map(|variable| format!("{:?} as {variable}", variable.name())),
        );
        let all = self.agree(&own)?;
        if let Some(rank) = all.iter().position(|theirs| *theirs != all[0]) {
            let at = all[0].iter().zip(&all[rank]).take_while(|(a, b)| a == b).count();
            let [first, other] =
                [0, rank].map(|rank| all[rank].get(at).map_or("no more", |text| text));
            return Err(Error::Setting(format!(
                "the ranks have different variables: rank 0 has {first}, and rank {rank} {other}"
            )));
        }
        let rank = self.exchange.rank();
        for &variable in variables {
            let mut value = self.of_first_rank(hetr.array(variable)?)?;
            if let (true, Ok(key)) = (variable.is_counter(), value.bytes().try_into()) {
                let key = i64::from_ne_bytes(key).wrapping_add((rank as i64) << 40);
                value.bytes_mut().copy_from_slice(&key.to_ne_bytes());
            }
            hetr.session()?.set(&variable.name(), value)?;
        }
        let names = Vec::from_iter(self.parameters.iter().map(|parameter| parameter.name()));
        self.with_weights(hetr, |exchange, weights| exchange.start(&names, weights))?;
        self.start_statistics(batch.assigned_among(variables.into()))
    }

    /// Whether it has its variables from rank 0.
    pub fn is_follower(&self) -> bool {
        self.exchange.is_synchronous() && self.exchange.rank() > 0
    }

    /// What rank 0 has for `value`, if this rank steps with it.
    pub fn of_first_rank(&mut self, mut value: Array) -> Result<Array> {
        if self.exchange.is_synchronous() {
            let told = if self.is_follower() { &[] } else { value.bytes() };
            let heard = self.agree(&serde_bytes::ByteBuf::from(told))?;
            value.bytes_mut().copy_from_slice(&heard[0]);
        }
        Ok(value)
    }

    /// Ends a run that went well on this rank.
    pub fn finish(&mut self, hetr: &Transformer) -> Result<()> {
        self.agree(&())?;
        self.with_weights(hetr, |exchange, weights| exchange.finish(weights))?;
        self.with_statistics(|exchange, values| exchange.latest_statistics(values))
    }

    fn with_weights(
        &mut self,
        hetr: &Transformer,
        change: impl FnOnce(&mut dyn Exchange, &mut [Array]) -> Result<()>,
    ) -> Result<()> {
        let cast = |array: Array, to| if array.dtype() == to { array } else { array.cast(to) };
        let read = |&w: &Tensor<'_>| Ok(cast(hetr.array(w)?, w.dtype().widened()));
        self.sums = self.parameters.iter().map(read).collect::<Result<_>>()?;
        change(&mut *self.exchange, &mut self.sums).inspect_err(|_| self.has_failed = true)?;
        self.parameters.iter().zip(&self.sums).try_for_each(|(w, value)| {
            hetr.session()?.set(&w.name(), cast(value.clone(), w.dtype()))
        })
    }

    /// Adds the gradients of one batch, which count by `weight`. Returns whether a step is due.
    pub fn add(&mut self, results: &Results, weight: f64) -> Result<bool> {
        // The mean over no elements is NaN, and so is its gradient.
        if weight > 0.0 {
            // `sums` holds the weighted mean so far, so one batch is copied exactly.
            let part = weight / (self.pending.weight + weight);
            for (sum, &gradient) in self.sums.iter_mut().zip(&self.gradients) {
                let contribution = results.array(gradient)?.bytes();
                hetr_comm::blend(sum.dtype(), sum.bytes_mut(), contribution, part);
            }
        }
        self.pending.weight += weight;
        self.pending.batches += 1;
        Ok(self.pending.batches >= self.exchange.batches_per_step())
    }

    /// Takes a step on what the ranks have added, unless that is no batch at all.
    pub fn step(&mut self) -> Result<Round> {
        let (own, mut total) = (std::mem::take(&mut self.pending), Round::default());
        for round in self.agree(&own)? {
            total.batches += round.batches;
            total.samples += round.samples;
            total.weight += round.weight;
            total.tally.merge(&round.tally);
            total.has_more |= round.has_more;
            total.is_watched |= round.is_watched;
        }
        if total.batches > 0 {
            let share = if own.weight > 0.0 { own.weight / total.weight } else { 0.0 };
            self.sums
                .iter_mut()
                .for_each(|sum| hetr_comm::scale(sum.dtype(), sum.bytes_mut(), share));
            self.exchange.weigh(own.weight);
            self.average_statistics(&own, &total)?;
            self.exchange.exchange(&mut self.sums).inspect_err(|_| self.has_failed = true)?;
            let feed = |(input, sum): (&Tensor<'_>, _)| Feed::of_array(&input.name(), sum);
            self.apply().run(self.inputs.iter().zip(&self.sums).map(feed))?;
        }
        Ok(total)
    }

    fn apply(&self) -> &Computation {
        self.apply.as_ref().expect("it is compiled before it starts")
    }

    /// What each rank that steps with this one passes, or the error that one of them has told.
    pub fn agree<T: Serialize + DeserializeOwned>(&mut self, own: &T) -> Result<Vec<T>> {
        self.gather(Ok(own)).inspect_err(|_| self.has_failed = true)
    }

    /// Ends the run on the other ranks too, at their next [`agree`](Self::agree).
    pub fn tell(&mut self, error: &Error) {
        if !std::mem::replace(&mut self.has_failed, true) {
            let _ = self.gather::<()>(Err((hetr_comm::net::host_name(), error.to_string())));
        }
    }

    fn gather<T>(&mut self, own: Result<&T, (String, String)>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let own = postcard::to_stdvec(&own).map_err(|error| Error::Internal(error.to_string()))?;
        let is_together = self.exchange.is_synchronous();
        let all = if is_together { self.exchange.all_gather(own)? } else { vec![own] };
        let read = |(rank, bytes): (usize, &Vec<u8>)| match postcard::from_bytes(bytes) {
            Ok(Ok(value)) => Ok(value),
            Ok(Err((host, cause))) => Err(errors::rank(rank, host, cause)),
            Err(_) => Err(Error::Setting(format!("rank {rank} is at another point of its run"))),
        };
        all.iter().enumerate().map(read).collect()
    }
}
