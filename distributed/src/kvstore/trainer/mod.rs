//! Training a graph through a store.

mod exchange;

use std::collections::BTreeMap;
use std::fmt;

use exchange::StoreExchange;
use hetr_graph::Function;
use hetr_launcher::world::environment::variable;
use hetr_runtime::{Mode, Result, Results, Tensor, Transformer};
use hetr_train::internal::{Exchanged, Method};
use hetr_train::optim::Optimizer;
use hetr_train::train::Learner;

use super::KvStore;
use super::kind::Kind;
use crate::setting;

/// Set to 0, it keeps updates off the store unless they must be there.
const PREFERENCE: &str = "HETR_UPDATE_ON_KVSTORE";
/// A `local` store is not asked to update a parameter of more elements.
const LARGEST_LOCAL: usize = 1 << 24;

/// An optimizer that works through a store, for [`Fit::new`](hetr_train::train::Fit::new) or a loop
/// of [`Steps`]. Each worker has its own transformer and samples. The parameters' names are the
/// keys, and the end of the training is the store's [`finish`](KvStore::finish).
///
/// A worker that rejoins goes through its batches again, from its own checkpoint if it has one. The
/// servers ignore the steps that they already have.
///
/// ```
/// use hetr::data::Arrays;
/// use hetr::kvstore::{KvStore, Trainer};
/// use hetr::optim::Sgd;
/// use hetr::train::{Fit, share_of};
/// use hetr::{Graph, Init, Transformer};
///
/// let g = Graph::new();
/// let y = g.input::<f32>("y", g.open_axis("batch"));
/// let w = g.variable::<f32>("w", [], Init::Zeros);
/// let loss = ((w - y) * (w - y)).mean(y.axes());
/// let data = Arrays::new().with("y", &[1f32, 2., 6.]);
///
/// let mut store = KvStore::create("local")?; // or "dist_sync" under `hetr launch --servers 2`
/// let (hetr, own) = (Transformer::new(), share_of(&data, store.rank(), store.num_workers()));
/// Fit::new(loss, Trainer::new(&mut store, Sgd::new(0.5))).run(&hetr, &own)?;
/// assert!((hetr.get::<f32>(w)?.sum() - 3.0).abs() < 1e-6);
/// # Ok::<(), hetr::Error>(())
/// ```
#[must_use]
pub struct Trainer<'a> {
    store: &'a mut KvStore,
    optimizer: Box<dyn Optimizer + 'a>,
    preference: Option<bool>,
    /// The parameters with row-sparse gradients, and whether they are pulled by rows too.
    sparse: BTreeMap<String, bool>,
}

impl<'a> Trainer<'a> {
    /// Trains through `store`, which must not have the parameters' keys yet.
    pub fn new(store: &'a mut KvStore, optimizer: impl Optimizer + 'a) -> Self {
        Self { store, optimizer: Box::new(optimizer), preference: None, sparse: BTreeMap::new() }
    }

    /// Whether the store runs the optimizer and workers pull weights, or else workers pull the sum
    /// of the gradients and each runs it. Unless told, it [decides](Self::store_updates).
    pub fn update_on_kvstore(self, on_store: bool) -> Self {
        Self { preference: Some(on_store), ..self }
    }

    /// Pushes only those rows of this parameter's gradient that are not zero.
    pub fn sparse_gradient(mut self, parameter: Tensor<'_>) -> Self {
        self.sparse.entry(parameter.name()).or_default();
        self
    }

    /// Besides, pulls only those of its rows that some worker has changed.
    pub fn sparse_weight(mut self, parameter: Tensor<'_>) -> Self {
        self.sparse.insert(parameter.name(), true);
        self
    }

    /// Whether the store would run the optimizer for the parameters of `loss`, or why neither it nor
    /// the workers can.
    pub fn store_updates(&self, loss: Tensor<'_>) -> Result<bool> {
        let (kind, parameters) = (self.store.kind, loss.parameters());
        let is_parameter =
            |name: &String| parameters.iter().any(|parameter| parameter.name() == *name);
        if let Some(name) = self.sparse.keys().find(|name| !is_parameter(name)) {
            return Err(setting(format!(
                "{name:?} is marked sparse, but is no parameter of the loss"
            )));
        }
        let need = match kind {
            _ if self.sparse.values().any(|&is_weight| is_weight) => Some("sparse weights need"),
            _ if !self.sparse.is_empty() && kind.is_distributed() => {
                Some("sparse gradients in a distributed store need")
            }
            Kind::Asynchronous => Some("an asynchronous store needs"),
            _ if self.store.may_rejoin() => Some("workers that may rejoin need"),
            _ => None,
        };
        let elements = |parameter: &Tensor<'_>| {
            parameter.axes().iter().filter_map(|axis| axis.len()).product::<usize>()
        };
        let is_large = kind == Kind::Local
            && parameters.iter().any(|parameter| elements(parameter) > LARGEST_LOCAL);
        let is_preferred = match variable(PREFERENCE).as_deref() {
            None | Some("1") => self.sparse.is_empty() && !is_large,
            Some("0") => false,
            Some(other) => return Err(setting(format!("{PREFERENCE} is {other:?}, not 0 or 1"))),
        };
        let is_able = self.optimizer.portable().is_some();
        match (need, self.preference) {
            (Some(need), Some(false)) => Err(setting(format!("{need} update_on_kvstore"))),
            (Some(_), _) | (_, Some(true)) if !is_able => Err(setting(format!(
                "{} an optimizer that a store can run: Sgd, Adam or AdamW, without `clip_norm` or \
                 `Schedule::scaled_by`",
                need.unwrap_or("update_on_kvstore needs")
            ))),
            (_, Some(preference)) => Ok(preference),
            (need, None) => Ok(need.is_some() || is_able && is_preferred),
        }
    }

    /// Starts a loop of your own that minimises `loss`, the mean over a batch. All workers then have
    /// the store's weights.
    ///
    /// ```
    /// use hetr::kvstore::{KvStore, Trainer};
    /// use hetr::{Init, optim::Sgd};
    ///
    /// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
    /// let (entry, width) = (g.axis("entry", 1000), g.axis("width", 4));
    /// let [a, b] = ["a", "b"].map(|name| g.variable::<f32>(name, [entry, width], Init::Xavier));
    /// let token = g.input::<i64>("token", []);
    /// let loss = a.gather(entry, token).dot(b.gather(entry, token));
    ///
    /// let mut store = KvStore::create("local")?;
    /// let trainer = Trainer::new(&mut store, Sgd::new(0.1)).update_on_kvstore(true);
    /// let trainer = trainer.sparse_gradient(a).sparse_weight(b);
    /// assert!(trainer.store_updates(loss)?);
    /// trainer.start(&hetr, loss)?.finish()?;
    /// # Ok::<(), hetr::Error>(())
    /// ```
    #[track_caller]
    pub fn start<'g>(self, hetr: &'a Transformer, loss: Tensor<'g>) -> Result<Steps<'g, 'a>> {
        self.store_updates(loss)?;
        let mut exchanged = Exchanged::new(loss, StoreExchange::new(self, loss));
        exchanged.compile(hetr)?;
        let batch = Function::in_mode(&[loss], Some(Mode::Train))?;
        exchanged.start(hetr, &loss.graph().variables(), &batch)?;
        Ok(Steps { hetr, exchanged })
    }
}

impl<'a> Learner<'a> for Trainer<'a> {
    fn method<'g>(self, loss: Tensor<'g>) -> Method<'g, 'a> {
        Method::exchanged(loss, StoreExchange::new(self, loss))
    }
}

impl fmt::Debug for Trainer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trainer").field("store", &self.store).finish_non_exhaustive()
    }
}

/// A [`Trainer`] in a loop of your own.
///
/// ```
/// use hetr::kvstore::{KvStore, Trainer};
/// use hetr::{Feed, optim::Sgd};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let batch = g.open_axis("batch");
/// # let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
/// # let loss = w.squared_error(g.input::<f32>("y", batch)).mean(batch);
/// let mut store = KvStore::create("local")?;
/// let mut steps = Trainer::new(&mut store, Sgd::new(0.5)).start(&hetr, loss)?;
/// let gradients = hetr.computation(steps.gradients())?;
/// steps.step(&gradients.run([Feed::new("y", &[2f32, 4.])])?, 2)?;
/// steps.finish()?;
/// assert_eq!(hetr.get::<f32>(w)?[[]], 3.0);
/// # Ok::<(), hetr::Error>(())
/// ```
pub struct Steps<'g, 'a> {
    hetr: &'a Transformer,
    exchanged: Exchanged<'g, 'a>,
}

impl<'g> Steps<'g, '_> {
    /// What the computation of each batch must return.
    pub fn gradients(&self) -> Vec<Tensor<'g>> {
        self.exchanged.gradients.clone()
    }

    /// Updates the parameters by the gradients in `results`, which are those of this many samples.
    pub fn step(&mut self, results: &Results, samples: usize) -> Result<()> {
        self.exchanged.add(results, samples as f64)?;
        self.exchanged.step().map(drop)
    }

    /// Waits until all workers have run out of batches, and leaves all with the same weights.
    pub fn finish(mut self) -> Result<()> {
        while self.exchanged.step()?.batches > 0 {}
        self.exchanged.finish(self.hetr)
    }
}

impl fmt::Debug for Steps<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps").finish_non_exhaustive()
    }
}
