//! A language model's engine. `hetr/language.py` has the interface.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clap::ValueEnum;
use hetr::language::LanguageModel;
use hetr::nn::Quantize;
use hetr::{Devices, Error};
use hetr_language::internal::{Endpoint, Exchange, name_of};
use pyo3::prelude::*;

use crate::error::{Result, misuse};
use crate::session::placement;

/// How often a wait lets Python's signal handlers run.
const TICK: Duration = Duration::from_millis(50);

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    lora: Vec<PathBuf>,
    quantize: Option<String>,
    experts: Option<String>,
    context: Option<usize>,
    batch: Option<usize>,
    cache: Option<usize>,
    queue: Option<usize>,
}

#[pyclass(module = "hetr._hetr", frozen)]
pub struct Engine {
    engine: Mutex<Option<Arc<hetr::language::Engine>>>,
    name: String,
    /// A forked process has no copy of the engine's thread.
    owner: u32,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, name: PathBuf, settings: Settings, flags: Vec<String>) -> Result<Self> {
        let Settings { lora, quantize, experts, context, batch, cache, queue } = settings;
        let quantize = quantize.map(|form| Quantize::from_str(&form, false)).transpose();
        let quantize = quantize.map_err(|problem| misuse(format!("quantize: {problem}")))?;
        let flags = placement(flags)?;
        let engine = py.detach(|| {
            let model = lora.iter().try_fold(LanguageModel::open(&name)?, LanguageModel::lora)?;
            let model = quantize.into_iter().fold(model, LanguageModel::quantize);
            let experts = experts.map(|text| text.parse::<Devices>()).transpose()?;
            let model = experts.into_iter().fold(model, LanguageModel::experts);
            let model = queue.into_iter().fold(model, LanguageModel::queue);
            let model = context.into_iter().fold(model, LanguageModel::context);
            let model = cache.into_iter().fold(model, LanguageModel::cache);
            batch.into_iter().fold(model, LanguageModel::batch).engine(flags.builder())
        })?;
        let (engine, name) = (Mutex::new(Some(engine.into())), name_of(&name));
        Ok(Self { engine, name, owner: std::process::id() })
    }

    /// Queues a request, whose `body` is JSON.
    fn start(&self, py: Python<'_>, is_chat: bool, body: &str) -> Result<Answer> {
        if std::process::id() != self.owner {
            return Err(Error::Forked.into());
        }
        let engine =
            self.engine.lock().ok().and_then(|engine| engine.clone()).ok_or(Error::Closed)?;
        let endpoint = if is_chat { Endpoint::Chat } else { Endpoint::Completion };
        let body = serde_json::from_str(body).map_err(misuse)?;
        Ok(Answer(Some(py.detach(|| Exchange::start(&engine, &self.name, endpoint, body))?)))
    }

    fn close(&self, py: Python<'_>) {
        let engine = self.take();
        py.detach(|| drop(engine));
    }
}

impl Engine {
    fn take(&self) -> Option<Arc<hetr::language::Engine>> {
        let engine = self.engine.lock().ok()?.take();
        if std::process::id() == self.owner {
            return engine;
        }
        std::mem::forget(engine);
        None
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.take();
    }
}

/// The bodies that answer one request.
#[pyclass(module = "hetr._hetr")]
pub struct Answer(Option<Exchange>);

#[pymethods]
impl Answer {
    /// The next as JSON, or `None` after the last.
    fn next(&mut self, py: Python<'_>) -> Result<Option<String>> {
        while let Some(exchange) = &mut self.0 {
            py.check_signals()?;
            if !py.detach(|| exchange.stream.wait(TICK)) {
                continue;
            }
            let piece = exchange.stream.next().transpose()?;
            let (is_last, body) = (piece.is_none(), exchange.push(piece));
            self.0.take_if(|_| is_last);
            if let Some(body) = body {
                return Ok(Some(body.to_string()));
            }
        }
        Ok(None)
    }

    /// Ends the request.
    fn close(&mut self) {
        self.0 = None;
    }
}
