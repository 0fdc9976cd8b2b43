//! How a trainer's steps become pushes and pulls. Step `n` is push `n` of every key, so a worker
//! that goes on from a checkpoint knows which of its steps the servers already have.

use std::collections::BTreeMap;

use hetr_graph::Array;
use hetr_runtime::{Graph, Init, Result, Tensor};
use hetr_train::internal::{Exchange, MASTER, Portable, State};
use hetr_train::optim::Optimizer;

use super::Trainer;
use crate::kvstore::Key;
use crate::kvstore::contribution::gather;
use crate::kvstore::key::KeyExt;
use crate::kvstore::kind::Kind;
use crate::kvstore::tensor_type::TensorType;
use crate::kvstore::transfer::PushOptions;
use crate::kvstore::values::{Output, Value};
use crate::setting;

/// A trainer at work.
pub struct StoreExchange<'a> {
    trainer: Trainer<'a>,
    on_store: Result<bool>,
    keys: Vec<Key>,
    statistics: Vec<Key>,
    /// Each sparse weight, and the versions of its parts.
    copies: BTreeMap<Key, (Array, Vec<u64>)>,
    /// What this worker's next gradients count for.
    weight: f64,
    /// Those that this worker has behind it.
    steps: u64,
    /// What its checkpoint has of each parameter, until the store has it.
    restored: Option<Vec<State>>,
    /// Whether a step has broken off after some of its pushes.
    is_in_step: bool,
}

impl<'a> StoreExchange<'a> {
    pub fn new(trainer: Trainer<'a>, loss: Tensor<'_>) -> Self {
        let (on_store, weight) = (trainer.store_updates(loss), 1.0);
        let (keys, statistics, copies, steps, restored, is_in_step) = Default::default();
        Self { trainer, on_store, keys, statistics, copies, weight, steps, restored, is_in_step }
    }

    /// Workers in step have weighed their values already.
    fn options(&self, replaces: bool) -> PushOptions {
        let weight = (!self.is_synchronous()).then_some(self.weight.max(f64::MIN_POSITIVE));
        PushOptions { weight, replaces }
    }

    /// Creates `keys`, and has the servers agree with this worker on the number of its next push.
    /// Servers that are behind it get its `values` and `states`; those that are ahead ignore the
    /// steps that it repeats.
    fn init(&mut self, keys: &[Key], values: &[Array], states: Option<&[State]>) -> Result<()> {
        let (is_together, on_store) = (self.is_synchronous(), self.is_on_store());
        let store = &mut *self.trainer.store;
        store.init(keys, Vec::from_iter(values.iter().map(Value::of)))?;
        let mut counts = Vec::from_iter(keys.iter().map(|key| store.entries[key].pushes));
        if is_together {
            let all = store.all_gather(counts.iter().flat_map(|n| n.to_le_bytes()).collect())?;
            counts = all.concat().as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        }
        // Old sums are of no use, so all go on beyond any push that a server may have.
        let beyond = counts.iter().max().filter(|&&most| most > 0).map_or(0, |most| most + 1);
        let pushes = if on_store { self.steps } else { beyond };
        if counts.iter().any(|&count| count < pushes) {
            for (at, (key, value)) in keys.iter().zip(values).enumerate() {
                if store.rank() == 0 || !is_together {
                    store.restore(key, pushes, value, states.map(|states| &states[at]))?;
                }
            }
            if is_together {
                store.all_gather(Vec::new())?;
            }
        }
        keys.iter().for_each(|key| store.entries[key].pushes = pushes);
        Ok(())
    }

    /// Refuses to go on from a checkpoint without the optimizer's state, unless the store has that.
    fn check_state(&mut self) -> Result<()> {
        let has_checkpoint = self.steps > 0 && (self.rank() == 0 || !self.is_synchronous());
        let needs_state =
            has_checkpoint && self.is_on_store() && keeps_state(&*self.trainer.optimizer);
        match self.keys.first().filter(|_| needs_state) {
            Some(key) if self.trainer.store.state_of(key, None)?.0.is_empty() => {
                Err(setting(format!(
                    "the checkpoint of step {} lacks the optimizer's state, which was in a store \
                     that is gone; give the servers their snapshots, or start anew from \
                     `Fit::weights`",
                    self.steps
                )))
            }
            _ => Ok(()),
        }
    }

    /// Pushes the statistics if it `must_push`, and pulls them.
    fn transfer_statistics(&mut self, values: &mut [Array], must_push: bool) -> Result<()> {
        let (own, options) =
            (if must_push { values.to_vec() } else { Vec::new() }, self.options(true));
        let keys = || self.statistics.iter().cloned();
        let pushes = keys().zip(own.iter().map(|value| vec![Value::of(value)]));
        let pulls = keys().zip(values.iter_mut().map(|value| vec![Box::new(value) as Output<'_>]));
        self.trainer.store.transfer(pushes.collect(), options, pulls.collect())
    }

    fn is_on_store(&self) -> bool {
        self.on_store == Ok(true)
    }

    fn is_sparse(&self, key: &Key) -> Option<bool> {
        self.trainer.sparse.get(&key.name()).copied().filter(|_| self.is_on_store())
    }

    /// Pushes `gradients`, if there are any, and pulls into `outputs`.
    fn transfer(&mut self, gradients: &[Array], outputs: &mut [Array]) -> Result<()> {
        let value = |(key, gradient): (&Key, _)| match self.is_sparse(key) {
            Some(_) => (key.clone(), vec![nonzero_rows(gradient)]),
            None => (key.clone(), vec![Value::of(gradient)]),
        };
        let pushes = self.keys.iter().zip(gradients).map(value).collect();
        let (sparse, dense): (Vec<_>, Vec<_>) =
            self.keys.iter().zip(outputs).partition(|(key, _)| self.is_sparse(key) == Some(true));
        let pulls = dense
            .into_iter()
            .map(|(key, output)| (key.clone(), vec![Box::new(output) as Output<'_>]));
        let options = self.options(!self.is_on_store());
        self.trainer.store.transfer(pushes, options, pulls.collect())?;
        for (key, output) in sparse {
            let (copy, versions) =
                self.copies.entry(key.clone()).or_insert_with(|| (output.clone(), Vec::new()));
            self.trainer.store.pull_changes(key, copy, versions)?;
            output.bytes_mut().copy_from_slice(copy.bytes());
        }
        Ok(())
    }
}

/// Whether it has moments, or a count of steps for a schedule.
fn keeps_state(optimizer: &dyn Optimizer) -> bool {
    let g = Graph::new();
    let w = g.variable::<f32>("w", [], Init::Zeros);
    optimizer.updates(&[(w, w)]);
    g.variables().len() > 1
}

fn nonzero_rows(gradient: &Array) -> Value<'_> {
    let ty = TensorType::of(gradient);
    if ty.shape.is_empty() {
        return Value::of(gradient);
    }
    let is_used = |row: &usize| {
        let elements = gradient.bytes()[ty.bytes_of(&(*row..row + 1))].chunks(ty.dtype.size());
        // All but the sign, since -0 is zero too.
        elements
            .filter_map(<[u8]>::split_last)
            .any(|(top, rest)| top << 1 != 0 || rest.iter().any(|&byte| byte != 0))
    };
    let rows = Vec::from_iter((0..ty.height()).filter(is_used));
    Value { bytes: gather(gradient, &rows).bytes().to_vec().into(), rows: Some(rows), ty }
}

impl Exchange for StoreExchange<'_> {
    fn rank(&self) -> usize {
        self.trainer.store.rank()
    }

    fn optimizer(&self) -> Option<&dyn Optimizer> {
        (!self.is_on_store()).then_some(&*self.trainer.optimizer)
    }

    fn remote_optimizer(&self) -> Option<Portable> {
        self.trainer.optimizer.portable().filter(|_| self.is_on_store())
    }

    /// A worker that rejoins cannot know what the others had agreed on, so where one may, each
    /// counts its own steps and only the store's rounds keep them together.
    fn is_synchronous(&self) -> bool {
        let store = &self.trainer.store;
        store.kind != Kind::Asynchronous && !store.may_rejoin()
    }

    fn all_gather(&mut self, own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.trainer.store.all_gather(own)
    }

    fn start(&mut self, names: &[String], weights: &mut [Array]) -> Result<()> {
        // A snapshot must not pass off sums as weights.
        let prefix = if self.on_store.clone()? { "" } else { "gradient of " };
        self.keys = names.iter().map(|name| Key::from(&format!("{prefix}{name}"))).collect();
        let mut states = self.restored.take();
        for (state, weight) in states.iter_mut().flatten().zip(&mut *weights) {
            state.remove(MASTER).into_iter().for_each(|master| *weight = master);
        }
        self.init(&self.keys.clone(), weights, states.as_deref())?;
        if !self.is_on_store() {
            return Ok(());
        } else if states.is_none() {
            self.check_state()?;
        }
        let Trainer { store, optimizer, .. } = &mut self.trainer;
        optimizer.portable().map_or(Ok(()), |portable| portable.check(names)).map_err(setting)?;
        store.set_optimizer(optimizer)?;
        self.transfer(&[], weights)
    }

    fn start_statistics(&mut self, names: &[String], values: &mut [Array]) -> Result<()> {
        self.statistics = names.iter().map(|name| Key::from(&format!("mean of {name}"))).collect();
        self.init(&self.statistics.clone(), values, None)?;
        self.latest_statistics(values)
    }

    fn resume(&mut self, steps: u64, states: Option<Vec<State>>) {
        (self.steps, self.restored) = (steps, states);
    }

    fn remote_state(&mut self, parameter: usize, with_master: bool) -> Result<State> {
        let (store, key) = (&mut self.trainer.store, &self.keys[parameter]);
        let (state, rounds) = store.state_of(key, with_master.then_some(MASTER))?;
        match self.is_in_step && store.kind != Kind::Asynchronous && rounds > self.steps {
            true => Err(key.error("has moved on in a step that broke off").into()),
            false => Ok(state),
        }
    }

    fn weigh(&mut self, weight: f64) {
        self.weight = weight;
    }

    fn exchange(&mut self, arrays: &mut [Array]) -> Result<()> {
        let mut returned = Vec::from_iter(
            arrays.iter().map(|array| Array::zeros(array.dtype(), array.shape().into())),
        );
        self.is_in_step = true;
        self.transfer(arrays, &mut returned)?;
        (self.is_in_step, self.steps) = (false, self.steps + 1);
        arrays.swap_with_slice(&mut returned);
        Ok(())
    }

    /// An asynchronous store keeps the latest. Adding up stale changes could make a variance
    /// negative.
    fn average(&mut self, values: &mut [Array]) -> Result<()> {
        self.transfer_statistics(values, true)
    }

    fn latest_statistics(&mut self, values: &mut [Array]) -> Result<()> {
        if self.is_on_store() { self.transfer_statistics(values, false) } else { Ok(()) }
    }

    fn finish(&mut self, weights: &mut [Array]) -> Result<()> {
        self.trainer.store.finish()?;
        if self.is_on_store() { self.transfer(&[], weights) } else { Ok(()) }
    }
}
