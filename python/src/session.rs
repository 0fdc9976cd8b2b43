//! Transformers, their programs and plans.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use clap::Parser;
use hetr::ndarray::aview0;
use hetr::{Computation, Feed, Flags, Graph};
use hetr_graph::{Function, Op};
use hetr_runtime::internal::{ComputationExt, PlanExt, ResultsExt, TransformerExt, computation};
use pyo3::prelude::*;

use crate::error::{Result, misuse};
use crate::interrupt::Watch;
use crate::tensor::{Output, Shared};
use crate::trace::{Built, SEED, Trace};
use crate::update::Training;

#[derive(Parser)]
#[command(no_binary_name = true)]
struct Placement {
    #[command(flatten)]
    flags: Flags,
}

/// From the flags of the command.
pub fn placement(flags: Vec<String>) -> Result<Flags> {
    Placement::try_parse_from(flags).map(|placement| placement.flags).map_err(|error| {
        let message = error.to_string();
        let first = message.split("\n\n").next().unwrap_or_default();
        misuse(first.trim_start_matches("error: ").replace("'--", "'"))
    })
}

/// Every method lets go of the GIL before it locks the session, since a call may take the GIL.
#[pyclass(module = "hetr._hetr", frozen)]
pub struct Transformer {
    /// It is dropped first, and so the devices stop before the loans end.
    hetr: hetr::Transformer,
    loans: Mutex<HashMap<String, Shared>>,
    watch: Watch,
}

#[pymethods]
impl Transformer {
    #[new]
    fn new(py: Python<'_>, flags: Vec<String>) -> Result<Self> {
        let flags = placement(flags)?;
        let (hetr, watch) = (py.detach(|| flags.builder().build())?, Watch::default());
        hetr.session()?.config.interrupt = Some(watch.interrupt());
        Ok(Self { hetr, loans: Mutex::default(), watch })
    }

    /// Compiles a trace, and starts the devices.
    fn compile(
        &self,
        py: Python<'_>,
        trace: Trace<'_>,
        training: Option<Training>,
    ) -> Result<Program> {
        let graph = Graph::new();
        let Built { inputs, settings, outputs } = trace.build(&graph, training.as_ref())?;
        let function = Function::of(&outputs).map_err(hetr::Error::from)?;
        let (computation, plan) = py.detach(|| {
            let computation = computation(&self.hetr, function)?;
            let plan = computation.plan()?;
            self.hetr.session()?.in_step(|session| session.start_for(plan.compiled()))?;
            Ok::<_, hetr::Error>((computation, plan))
        })?;
        let (module, mut variables) = (&plan.compiled().plan.placed.module, BTreeMap::new());
        variables.extend(plan.compiled().homes.keys().map(|name| (name.clone(), false)));
        for node in module.nodes.iter().filter(|node| matches!(node.op, Op::Assign(_))) {
            if let Op::Variable(variable) = &module[node.inputs[0]].op {
                variables.insert(variable.name.clone(), true);
            }
        }
        Ok(Program { settings, variables, ..self.program(computation, inputs) })
    }

    /// The program of an ONNX file, and the names of its outputs: `results`, or else the model's.
    fn import_onnx(
        &self,
        py: Python<'_>,
        path: PathBuf,
        results: Vec<String>,
        allow_outside_data: bool,
        weights: Option<PathBuf>,
        train_mode: bool,
    ) -> Result<(Program, Vec<String>)> {
        Ok(py.detach(|| {
            let graph = Graph::new();
            let import = hetr::onnx::Import::new(path).results(&results);
            let import = if allow_outside_data { import.allow_outside_data() } else { import };
            let model = import.into_graph(&graph)?;
            let mut wanted = if results.is_empty() { model.outputs().to_vec() } else { Vec::new() };
            for name in &results {
                let missing = || hetr::Error::Setting(format!("the model has no tensor {name:?}"));
                wanted.push((name.clone(), graph.tensor(name).ok_or_else(missing)?));
            }
            let (names, outputs): (_, Vec<_>) = wanted.into_iter().unzip();
            let inputs = model.inputs().iter().map(|(name, _)| name.clone()).collect();
            let computation = match train_mode {
                true => self.hetr.computation_in(hetr::Mode::Train, outputs)?,
                false => self.hetr.computation(outputs)?,
            };
            if let Some(path) = weights {
                self.hetr.load(computation.function().read_among(graph.variables()), path)?;
            }
            Ok::<_, hetr::Error>((self.program(computation, inputs), names))
        })?)
    }

    /// Gives a variable the value of `tensor`. Returns whether its device now works in the tensor's
    /// own memory, as it may if `lend`.
    #[allow(unsafe_code)]
    fn put(&self, py: Python<'_>, name: &str, tensor: Shared, lend: bool) -> Result<bool> {
        // SAFETY: a tensor that is taken stays in `loans` until the next `put`, or the devices' end.
        // As with PyTorch's own ops, no other thread may write or resize it during a call.
        let loan = lend.then(|| unsafe { tensor.loan() });
        let value = tensor.bytes();
        let outcome = py.detach(move || self.hetr.session()?.put(name, value, loan));
        // A failure may have left either loan in place, so it ends the devices.
        let is_lent = outcome.inspect_err(|_| py.detach(|| self.hetr.close()))?;
        let mut loans = self.loans.lock().expect("nothing panics with it");
        let ended = if is_lent { loans.insert(name.into(), tensor) } else { loans.remove(name) };
        drop((loans, ended));
        Ok(is_lent)
    }

    /// Copies a variable into `tensor`.
    fn fetch(&self, py: Python<'_>, name: &str, mut tensor: Shared) -> Result<()> {
        let value = tensor.bytes_mut();
        Ok(py.detach(|| self.hetr.session()?.fetch(name, value))?)
    }

    fn marked_anywhere(
        &self,
        py: Python<'_>,
        variables: Vec<(String, bool)>,
    ) -> Result<Vec<String>> {
        Ok(py.detach(|| self.hetr.session()?.marked_anywhere(variables))?)
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| self.hetr.close());
        let ended = std::mem::take(&mut *self.loans.lock().expect("nothing panics with it"));
        drop(ended);
    }
}

impl Transformer {
    fn program(&self, computation: Computation, inputs: Vec<String>) -> Program {
        let (settings, variables, calls) = Default::default();
        Program { computation, inputs, settings, variables, calls, watch: self.watch.clone() }
    }
}

#[pyclass(module = "hetr._hetr", frozen)]
pub struct Program {
    computation: Computation,
    /// The names of the tensors that a call takes.
    #[pyo3(get)]
    inputs: Vec<String>,
    /// The names of the optimizer's settings that it takes.
    #[pyo3(get)]
    settings: Vec<String>,
    /// Each variable that it uses, and whether it writes it.
    #[pyo3(get)]
    variables: BTreeMap<String, bool>,
    calls: AtomicU64,
    watch: Watch,
}

#[pymethods]
impl Program {
    /// The outputs, or `None` if a signal that raised nothing has made it give up.
    #[pyo3(signature = (tensors, settings = Vec::new(), seed = None))]
    fn run(
        &self,
        py: Python<'_>,
        tensors: Vec<Shared>,
        settings: Vec<f64>,
        seed: Option<i64>,
    ) -> Result<Option<Vec<Output>>> {
        let results = self.watch.run(py, || {
            let tensors = self.inputs.iter().zip(&tensors).map(|(name, tensor)| tensor.feed(name));
            let mut feeds = tensors.collect::<hetr::Result<Vec<_>>>()?;
            let settings = self.settings.iter().zip(&settings);
            feeds.extend(settings.map(|(name, number)| Feed::new(name, aview0(number))));
            feeds.extend(seed.iter().map(|seed| Feed::new(SEED, aview0(seed))));
            self.computation.run(feeds)
        })?;
        Ok(results.map(|results| {
            self.calls.fetch_add(1, Relaxed);
            let (arrays, spare) = results.into_arrays();
            arrays.into_iter().map(|array| Output::new(array, spare.clone())).collect()
        }))
    }

    /// How many calls it has completed.
    #[getter]
    fn calls(&self) -> u64 {
        self.calls.load(Relaxed)
    }

    /// The strategy in a few words, and a table of the devices.
    fn summary(&self, py: Python<'_>) -> Result<(String, String)> {
        Ok(py.detach(|| {
            let table = self.computation.plan()?.to_string();
            Ok::<_, hetr::Error>((self.computation.session()?.config.strategy(), table))
        })?)
    }

    /// The strategy as a placement file.
    fn pinned(&self, py: Python<'_>) -> Result<String> {
        Ok(py.detach(|| self.computation.session().map(|session| session.config.pinned()))?)
    }

    /// The plan as a page.
    fn page(&self, py: Python<'_>) -> Result<String> {
        Ok(py.detach(|| self.computation.plan()?.predict()?.to_html(None))?)
    }
}
