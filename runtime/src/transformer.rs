//! The owner of devices and variables.

use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hetr_graph::{Array, Function};
use hetr_io::refuse;
use ndarray::{ArrayD, AsArray, Dimension};

use crate::checkpoint::{self, Match, Source};
use crate::config::Config;
use crate::error::at;
use crate::internal::TransformerExt;
use crate::results::{to_ndarray, variable_value};
use crate::session::Session;
use crate::trace::Trace;
use crate::{Builder, Computation, Device, Element, Error, Mode, Result, Tensor};

/// Compiles graphs, runs them on one child transformer per device, and holds their variables.
///
/// Its computations share variables by name. Calls from several threads take turns. Dropping it
/// stops its children.
///
/// ```
/// use hetr::{Graph, Init, Transformer};
///
/// let g = Graph::new();
/// let count = g.variable::<i64>("count", [], Init::Zeros);
///
/// let hetr = Transformer::new();
/// let (add, double) = (count.assign(count + 1), count.assign(count * 2));
/// hetr.computation([add])?.run([])?;
/// hetr.computation([double])?.run([])?;
/// assert_eq!(hetr.get::<i64>(count)?[[]], 2);
/// # Ok::<(), hetr::Error>(())
/// ```
///
/// Weights that are saved under one placement load under any other:
///
/// ```
/// use hetr::{Device, Error, Graph, Init, Mode, Transformer};
///
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// let g = Graph::new();
/// let n = g.axis("n", 2);
/// let w = g.variable::<f32>("w", n, Init::Zeros);
/// let first = Transformer::new();
/// first.set(w, &[1f32, 2.])?;
/// first.save(g.variables(), folder.join("weights.safetensors"))?;
/// first.close();
/// assert_eq!(first.get::<f32>(w), Err(Error::Closed));
///
/// let second = Transformer::builder().default_device(Device::cpu(1)).build()?;
/// let total = w.dropout(0.5).sum(n);
/// let sum = second.computation_in(Mode::Eval, [total])?;
/// second.load([w], folder.join("weights.safetensors"))?;
/// assert_eq!(sum.run([])?.scalar::<f32>(total)?, 3.0);
/// assert_eq!(second.transformers(), ["cpu1"]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Transformer {
    pub(crate) shared: Arc<Shared>,
}

/// What a transformer and its computations share.
pub struct Shared {
    session: Mutex<Session>,
    owner: u32,
}

impl Shared {
    /// In a forked process the lock may be held by a thread that was not copied, so it is not
    /// touched.
    pub fn lock(&self) -> Result<MutexGuard<'_, Session>> {
        if std::process::id() != self.owner {
            return Err(Error::Forked);
        }
        Ok(self.session.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The session, if it can still be used.
    pub fn session(&self) -> Result<MutexGuard<'_, Session>> {
        let session = self.lock()?;
        session.check_open()?;
        Ok(session)
    }
}

impl Transformer {
    /// A transformer with the default [launcher](Builder::launcher), whose default device is `cpu:0`.
    /// A mistake in the environment is returned by every call.
    pub fn new() -> Self {
        Self::builder().build().unwrap_or_else(|error| {
            let hetr = Self::with(Config::default());
            hetr.shared.lock().into_iter().for_each(|mut session| session.end(error.clone()));
            hetr
        })
    }

    /// Other settings: the launcher, the default device, a strategy, a memory budget.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn with(config: Config) -> Self {
        Self {
            shared: Arc::new(Shared {
                session: Mutex::new(Session::new(config)),
                owner: std::process::id(),
            }),
        }
    }

    /// Compiles `outputs`, which are values to return and updates to apply. With open axes,
    /// compiling waits for the first call. The graph is not changed, and may grow afterwards.
    ///
    /// It is in [`Mode::Train`] if it computes a gradient, and otherwise in [`Mode::Eval`].
    #[track_caller]
    pub fn computation<'g>(
        &self,
        outputs: impl IntoIterator<Item = Tensor<'g>>,
    ) -> Result<Computation> {
        let function = Function::of(&outputs.into_iter().collect::<Vec<_>>())?;
        Computation::new(self.shared.clone(), function)
    }

    /// A [`computation`](Self::computation) in this `mode`, whether or not it computes a gradient.
    #[track_caller]
    pub fn computation_in<'g>(
        &self,
        mode: Mode,
        outputs: impl IntoIterator<Item = Tensor<'g>>,
    ) -> Result<Computation> {
        let function = Function::in_mode(&outputs.into_iter().collect::<Vec<_>>(), Some(mode))?;
        Computation::new(self.shared.clone(), function)
    }

    /// The whole value of `variable`, however it is placed.
    pub fn get<T: Element>(&self, variable: Tensor<'_>) -> Result<ArrayD<T>> {
        Ok(to_ndarray(&self.array(variable)?, variable)?.to_owned())
    }

    /// Gives `variable` a new value, from an array or view of any strides.
    pub fn set<'a, T: Element, D: Dimension>(
        &self,
        variable: Tensor<'_>,
        value: impl AsArray<'a, T, D>,
    ) -> Result<()> {
        let (name, value) = (variable.name(), variable_value(variable, Array::from_view(value)));
        let mut session = self.shared.session()?;
        // Agreeing first keeps a value that only waits from changing on some ranks alone.
        let value = session.together(&format!("setting {name:?}"), |_| value)?;
        session.set(&name, value)
    }

    /// Writes `variables`, such as [`Graph::variables`](crate::Graph::variables), whole and under
    /// their names to one safetensors file with checksums. Each device writes its own slices. The
    /// file is replaced in one step, so a failure or a crash leaves what was there.
    pub fn save<'g>(
        &self,
        variables: impl IntoIterator<Item = Tensor<'g>>,
        path: impl AsRef<Path>,
    ) -> Result<()> {
        let (variables, path) = (Vec::from_iter(variables), path.as_ref());
        let mut session = self.shared.session()?;
        if path.extension().is_some_and(|suffix| suffix == "npz" || suffix == "npy") {
            let problem = "variables are saved as safetensors, not for NumPy";
            return session.in_step(|_| at(path, |_| refuse(problem)));
        }
        checkpoint::save(&mut session, &variables, path, Default::default(), |_| Ok(()))
    }

    /// Gives `variables` the values under their names in a file from [`save`](Self::save), under
    /// any placement, or in a safetensors or `.npz` file from elsewhere. Floats are converted to
    /// the variable's dtype, and one that is too large for it is an error. Other entries of the file
    /// are ignored. A folder stands for its newest checkpoint.
    ///
    /// Names, types and checksums are verified before any variable changes. If the file fails or
    /// changes after that, the transformer is closed rather than left with mixed values.
    ///
    /// A variable that a compiled plan uses is read by its own devices. Any other is read whole by
    /// this process, so compile first if the model is larger than its memory.
    pub fn load<'g>(
        &self,
        variables: impl IntoIterator<Item = Tensor<'g>>,
        path: impl AsRef<Path>,
    ) -> Result<()> {
        let (variables, path) = (Vec::from_iter(variables), path.as_ref());
        self.shared.session()?.together("loading variables", |session| {
            if variables.is_empty() {
                let problem = "there are no variables to load it into; a layer makes its own when \
                               it is first applied";
                return at(path, |_| refuse(problem));
            }
            let crcs =
                Source::open(&Source::file_for(path)?)?.load(session, &variables, Match::Loose)?;
            session.loaded.crcs.extend(crcs);
            session.loaded.name = path.display().to_string();
            Ok(())
        })
    }

    /// The names of the child transformers that the computations so far use, such as `cpu0`.
    pub fn transformers(&self) -> Vec<String> {
        self.shared
            .lock()
            .map(|session| session.devices.iter().map(Device::transformer).collect())
            .unwrap_or_default()
    }

    /// Stops the children and waits for them to end. It is harmless to close twice, and in a forked
    /// process it does nothing.
    pub fn close(&self) {
        if let Ok(mut session) = self.shared.lock() {
            session.end(Error::Closed);
            session.config.trace.take().into_iter().for_each(Trace::finish);
        }
    }
}

impl TransformerExt for Transformer {
    fn session(&self) -> Result<MutexGuard<'_, Session>> {
        self.shared.session()
    }

    fn lock(&self) -> Result<MutexGuard<'_, Session>> {
        self.shared.lock()
    }

    fn array(&self, variable: Tensor<'_>) -> Result<Array> {
        let name = variable.name();
        self.shared.session()?.together(&format!("reading {name:?}"), |session| {
            let source_op = crate::results::variable_source_op(variable)?;
            let value = match session.get(&name)? {
                Some(value) => value,
                None => session.first_value(&Function::of(&[variable])?, source_op)?,
            };
            variable_value(variable, value)
        })
    }
}

impl Default for Transformer {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Transformer {
    fn drop(&mut self) {
        self.close();
    }
}

impl std::fmt::Debug for Transformer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transformer").field("transformers", &self.transformers()).finish()
    }
}
