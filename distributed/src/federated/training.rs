//! A client's work as an ordinary computation.

use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;

use hetr_graph::{Array, DType, Element, Function, Scalar};
use hetr_runtime::internal::checkpoint::owner_of_residual;
use hetr_runtime::internal::{ComputationExt, TransformerExt, variable_source_op, variable_value};
use hetr_runtime::{Computation, Error, Mode, Result, Tensor, Transformer};
use hetr_train::data::{Arrays, Dataset, Loader};
use hetr_train::internal::ArraysExt;
use hetr_train::optim::Optimizer;

use super::Trainer;
use super::protocol::check;
use super::random::Random;

/// Clients' last batches come in every size, which is more plans than one computation keeps.
const COMPUTATIONS: usize = 4;

/// How a client trains: some epochs over its own samples.
///
/// The model is every variable that the loss reads, running statistics included. The optimizer
/// starts afresh for each client and round, and the order of the samples and all random draws
/// depend only on those two and the graph's seed.
///
/// ```
/// use hetr::federated::{Clients, Server, Training};
/// use hetr::{data::Arrays, optim::Sgd};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let batch = g.open_axis("batch");
/// # let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
/// # let loss = w.squared_error(g.input::<f32>("y", batch)).mean(batch);
/// // Each client has one sample. Its first step goes half of the way there, and at that point
/// // the proximal term pulls back as hard as the sample pulls on.
/// let data = Arrays::new().with("y", &[4f32, 8.]);
/// let training = Training::new(loss, Sgd::new(0.25)).batch(1).epochs(2).proximal(2.0);
/// let trainer = training.trainer(&hetr, &data, |client| vec![client])?;
/// let model = Server::new(training.model(&hetr)?, 2).simulate(Clients::new(0..2, [trainer]))?;
///
/// training.set_model(&hetr, &model)?;
/// assert_eq!(hetr.get::<f32>(w)?[[]], 3.0);
/// # Ok::<(), hetr::Error>(())
/// ```
#[must_use]
pub struct Training<'g> {
    loss: Tensor<'g>,
    optimizer: Box<dyn Optimizer + 'g>,
    batch: usize,
    epochs: u64,
    proximal: f64,
}

impl<'g> Training<'g> {
    /// One epoch in batches of 32. The last may be short, which needs an open batch axis.
    pub fn new(loss: Tensor<'g>, optimizer: impl Optimizer + 'g) -> Self {
        Self { loss, optimizer: Box::new(optimizer), batch: 32, epochs: 1, proximal: 0.0 }
    }

    /// Sets the size of a batch.
    pub fn batch(self, samples: usize) -> Self {
        Self { batch: samples, ..self }
    }

    /// Sets the passes over a client's samples in each round.
    pub fn epochs(self, epochs: u64) -> Self {
        Self { epochs, ..self }
    }

    /// FedProx: adds to the loss `mu / 2` times the squared distance from the server's model.
    pub fn proximal(self, mu: f64) -> Self {
        Self { proximal: mu, ..self }
    }

    /// The model as `hetr` holds it, or else as it starts. Variables in f16 or bf16 come as f32, so
    /// that the rounds add up steps that are too small for them.
    pub fn model(&self, hetr: &Transformer) -> Result<Arrays> {
        let mut model = Arrays::new();
        for variable in self.variables()? {
            let held = hetr.session()?.get(&variable.name())?;
            let value = held.map_or_else(|| first_value(hetr, variable), Ok)?;
            model.insert(&variable.name(), value.cast(value.dtype().widened()));
        }
        Ok(model)
    }

    /// Gives `hetr` this model, to evaluate or save it.
    pub fn set_model(&self, hetr: &Transformer, model: &Arrays) -> Result<()> {
        let checked = |variable: Tensor<'_>| {
            let absent = || Error::data(format!("there is no {:?} in {model:?}", variable.name()));
            let value = model.array(&variable.name()).ok_or_else(absent)?;
            Ok((variable.name(), variable_value(variable, rounded(value, variable.dtype()))?))
        };
        let values = self.variables()?.into_iter().map(checked).collect::<Result<Vec<_>>>()?;
        values.into_iter().try_for_each(|(name, value)| hetr.session()?.set(&name, value))
    }

    /// A trainer that runs on `hetr`, under any placement, and must have it to itself. `rows` gives
    /// the samples of `data` that a client has. Arrays are fed to the inputs of the same names.
    #[track_caller]
    pub fn trainer<'a>(
        &self,
        hetr: &'a Transformer,
        data: &'a dyn Dataset,
        rows: impl Fn(usize) -> Vec<usize> + Send + 'a,
    ) -> Result<Trainer<'a>> {
        let (g, mu) = (self.loss.graph(), self.proximal);
        if !(mu >= 0.0 && mu.is_finite()) || self.batch == 0 || self.epochs == 0 {
            let needs = "a batch, an epoch, and a proximal weight that is finite and not negative";
            return Err(Error::Setting(format!("training needs {needs}, not {self:?}")));
        }
        if hetr.session()?.config.compress.is_some_and(|codec| codec != hetr_runtime::Codec::None) {
            let why =
                "it would carry one client's gradients over to the next; use `Server::compress`";
            return Err(Error::Setting(format!("a client's placement cannot compress: {why}")));
        }
        data.check()?;
        let (mut gradients, mut anchors) = (Vec::new(), HashMap::new());
        for w in self.loss.parameters() {
            let mut gradient = self.loss.gradient(w);
            if mu > 0.0 {
                g.following(w, || {
                    let anchor = g.state(&format!("fedprox.{}", w.name()), w);
                    anchors.insert(w.name(), anchor.name());
                    gradient = gradient + (w - anchor) * mu;
                });
            }
            gradients.push((w, gradient));
        }
        let update = g.group(self.optimizer.updates(&gradients));
        let steps = (0..COMPUTATIONS).map(|_| hetr.computation_in(Mode::Train, [update]));
        let (steps, layout) = (steps.collect::<Result<Vec<_>>>()?, self.model(hetr)?);

        let counter = g.variables().into_iter().find(|variable| variable.is_counter());
        let (counter, mut fresh) =
            (counter.map(|counter| (counter.name(), counter.dtype())), Arrays::new());
        for variable in steps[0].function().assigned_among(g.variables()) {
            if layout.array(&variable.name()).is_none() {
                fresh.insert(&variable.name(), first_value(hetr, variable)?);
            }
        }
        let dtypes =
            self.variables()?.into_iter().map(|variable| (variable.name(), variable.dtype()));
        let dtypes = HashMap::<_, _>::from_iter(dtypes);
        let is_low_precision =
            |name: &str| dtypes.get(name).is_some_and(|dtype| dtype.is_low_precision());
        let owned =
            |name: &str| Some((owner_of_residual(name, is_low_precision)?.into(), name.into()));
        let residuals = HashMap::<String, String>::from_iter(fresh.names().filter_map(owned));
        let (seed, epochs, loader) = (g.seed(), self.epochs, Loader::new(self.batch).prefetch(0));
        Ok(Trainer::new(move |client, round, model| {
            let misfit =
                |problem| Error::data(format!("the server's model does not fit: {problem}"));
            check(model, &layout).map_err(misfit)?;
            let mut random = Random::new(b"training", seed, round);
            let mut random = Random::new(b"training", random.bits(), client as u64);
            let set = |name: &str, value| hetr.session()?.set(name, value);
            fresh.iter().try_for_each(|(name, value)| set(name, value.clone()))?;
            for (name, master) in model.iter() {
                let value = rounded(master, dtypes[name]);
                if let Some(residual) = residuals.get(name) {
                    set(residual, sum(master, -1.0, &value))?;
                }
                anchors.get(name).map(|anchor| set(anchor, value.clone())).transpose()?;
                set(name, value)?;
            }
            let (shuffled, draws) = (loader.clone().shuffle(random.bits()), random.bits());
            if let Some((name, dtype)) = &counter {
                hetr.session()?.set(name, Array::scalar(*dtype, Scalar::Int(draws.into())))?;
            }
            let own = Part { data, rows: rows(client) };
            for epoch in 0..epochs {
                shuffled.for_each(&own, epoch, 0, |rows, batch| {
                    step(&steps[rows.len() % COMPUTATIONS], &batch).map(ControlFlow::Continue)
                })?;
            }
            let get = |name: &str| {
                let lost = || Error::Internal(format!("{name:?} has lost its value"));
                hetr.session()?.get(name)?.ok_or_else(lost)
            };
            let mut trained = Arrays::new();
            for (name, old) in model.iter() {
                let master = match residuals.get(name) {
                    Some(residual) => sum(&get(name)?, 1.0, &get(residual)?),
                    None => get(name)?.cast(old.dtype()),
                };
                trained.insert(name, master);
            }
            Ok((trained, own.len() as u64))
        }))
    }

    fn variables(&self) -> Result<Vec<Tensor<'g>>> {
        let train = Function::in_mode(&[self.loss], Some(Mode::Train))?;
        let eval = Function::in_mode(&[self.loss], Some(Mode::Eval))?;
        let is_read = |variable| {
            [&train, &eval].iter().any(|function| !function.source_ops_of(variable).is_empty())
        };
        let all = self.loss.graph().variables();
        Ok(all
            .into_iter()
            .filter(|&variable| is_read(variable) && !variable.is_counter())
            .collect())
    }
}

impl fmt::Debug for Training<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Training");
        fields.field("batch", &self.batch).field("epochs", &self.epochs);
        fields.field("proximal", &self.proximal).finish_non_exhaustive()
    }
}

/// `value` as `dtype` if it is the master weight of such a variable.
fn rounded(value: &Array, dtype: DType) -> Array {
    if value.dtype() == dtype.widened() { value.cast(dtype) } else { value.clone() }
}

/// `a + factor * b`, as f32.
fn sum(a: &Array, factor: f64, b: &Array) -> Array {
    let element = |at: &[usize]| f64::from_scalar(a.get(at)) + factor * f64::from_scalar(b.get(at));
    Array::from_fn(DType::F32, a.shape().into(), |at| Scalar::Float(element(at)))
}

fn first_value(hetr: &Transformer, variable: Tensor<'_>) -> Result<Array> {
    hetr.session()?.first_value(&Function::of(&[variable])?, variable_source_op(variable)?)
}

fn step(computation: &Computation, batch: &Arrays) -> Result<()> {
    let is_read = |name: &str| computation.function().inputs().any(|input| input == name);
    computation.run(batch.feeds().filter(|feed| is_read(feed.name()))).map(drop)
}

/// One client's samples.
struct Part<'a> {
    data: &'a dyn Dataset,
    rows: Vec<usize>,
}

impl Dataset for Part<'_> {
    fn len(&self) -> usize {
        self.rows.len()
    }

    fn batch(&self, rows: &[usize]) -> Result<Arrays> {
        self.data.batch(&Vec::from_iter(rows.iter().map(|&row| self.rows[row])))
    }
}
