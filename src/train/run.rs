//! A training run under way.

mod together;

use std::ops::ControlFlow;
use std::time::Instant;

use hetr_graph::Function;

use super::evaluate::{check_names, no_samples};
use super::exchange::Exchanged;
use super::metric::{Measure, Tally};
use super::report::Reporter;
use super::{Fit, Progress};
use crate::checkpoint::{Position, Store};
use crate::data::{Arrays, Dataset, Loader};
use crate::{Computation, Error, LaunchError, Mode, Plan, Result, Tensor, Transformer};

impl Fit<'_, '_> {
    /// The training step, compiled for a whole batch. That gives the variables their homes, so that
    /// each device can load its own slices.
    pub(super) fn compile(
        &self,
        hetr: &Transformer,
        data: &dyn Dataset,
    ) -> Result<(Computation, Plan)> {
        let step = self.computation(hetr)?;
        let plan = step.check_batches(&self.loader, data, ", or use `Loader::drop_last`")?;
        Ok((step, plan))
    }

    fn computation(&self, hetr: &Transformer) -> Result<Computation> {
        check_names(&self.measures)?;
        let outputs = Measure::outputs(&self.measures).chain([self.loss]);
        hetr.computation_in(Mode::Train, outputs.chain(self.method.outputs.iter().copied()))
    }
}

impl Computation {
    /// The plan for the first batch. A short last one is tried too, rather than an epoch later.
    fn check_batches(&self, loader: &Loader, data: &dyn Dataset, advice: &str) -> Result<Plan> {
        let (len, size) = (data.len(), loader.batch_size());
        let batches = batches(loader, data)?;
        let plan = |rows: usize| {
            let batch = data.batch(&Vec::from_iter(0..rows))?;
            self.plan_of(self.function.binding(&self.feeds(&batch))?)
        };
        let first = plan(size.min(len))?;
        if batches > len / size {
            plan(len % size).map_err(|error| match error {
                Error::Input(error) => Error::data(format!(
                    "{len} samples leave a last batch of {}, and {error}; make the batch an open \
                     axis{advice}",
                    len % size
                )),
                other => other,
            })?;
        }
        Ok(first)
    }
}

/// Says that a fault of the data is one of the validation set.
fn in_validation(error: Error) -> Error {
    match error {
        Error::Input(_) | Error::Data(_) => Error::data(format!("in validation: {error}")),
        other => other,
    }
}

/// The number of batches in an epoch, which must have some.
fn batches(loader: &Loader, data: &dyn Dataset) -> Result<usize> {
    data.check()?;
    match (loader.batches(data.len()), data.len()) {
        (0, 0) => Err(no_samples()),
        (0, len) => {
            Err(Error::data(format!("{len} samples make no batch of {}", loader.batch_size())))
        }
        (batches, _) => Ok(batches),
    }
}

/// The steps since some moment.
struct Stretch {
    tally: Tally,
    samples: usize,
    since: Instant,
}

impl Stretch {
    fn new() -> Self {
        Self { tally: Tally::default(), samples: 0, since: Instant::now() }
    }
}

pub(super) struct Run<'r, 'g, 'a> {
    fit: Fit<'g, 'a>,
    hetr: &'r Transformer,
    data: &'r dyn Dataset,
    /// Absent when only the input is timed.
    step: Option<Computation>,
    /// Present when gradients are exchanged outside the graph.
    ranks: Option<Exchanged<'g, 'a>>,
    validation: Option<(Computation, &'a dyn Dataset)>,
    /// Those of the graph when the run starts, whatever callbacks add.
    variables: Vec<Tensor<'g>>,
    /// Those that a step assigns to.
    trained: Vec<Tensor<'g>>,
    store: Option<Store>,
    reporter: Reporter,
    /// Of the next sample. Epochs count from 0 here.
    position: Position,
    /// The step of the newest checkpoint.
    saved: u64,
    is_stopped: bool,
}

impl<'r, 'g, 'a> Run<'r, 'g, 'a> {
    pub fn start(
        mut fit: Fit<'g, 'a>,
        hetr: &'r Transformer,
        data: &'r dyn Dataset,
    ) -> Result<Self> {
        let ranks = fit.method.exchanged.take().filter(|_| !fit.input_only);
        if ranks.is_none() {
            batches(&fit.loader, data)?;
        }
        let (seed, shuffle) = (fit.loss.graph().seed(), fit.loader.seed());
        let position = Position { step: 0, epoch: 0, row: 0, rows: data.len(), seed, shuffle };
        let rank = ranks.as_ref().map_or_else(crate::rank, |it| it.exchange.rank());
        let reporter = Reporter::new(rank, fit.quiet, fit.log.as_deref())?;
        let (step, validation, store, saved) = (None, None, None, 0);
        let mut run = Self {
            fit,
            hetr,
            data,
            step,
            ranks,
            validation,
            variables: Vec::new(),
            trained: Vec::new(),
            store,
            reporter,
            position,
            saved,
            is_stopped: false,
        };
        if run.fit.restarts > 0 && run.fit.checkpoints.is_none() {
            return Err(Error::Setting("restarts need checkpoints to go on from".into()));
        } else if !run.fit.input_only {
            run.variables = run.fit.loss.graph().variables();
            let prepared = if run.ranks.is_some() { run.prepare_together() } else { run.prepare() };
            prepared.inspect_err(|error| run.tell_ranks(error))?;
        }
        Ok(run)
    }

    fn prepare(&mut self) -> Result<()> {
        let (step, plan) = self.fit.compile(self.hetr, self.data)?;
        self.validation = self.compile_validation().map_err(in_validation)?;
        self.trained = step.function.assigned_among(self.variables.clone());
        self.restore(&step.function, &plan)?;
        self.step = Some(step);
        Ok(())
    }

    /// An error of this rank's data or callbacks ends the run on all ranks.
    fn tell_ranks(&mut self, error: &Error) {
        self.ranks.iter_mut().for_each(|ranks| ranks.tell(error));
        self.hetr.shared.session().into_iter().for_each(|mut session| session.refuse(error));
    }

    /// Starts the servers again after `error`, or returns the error that ends the run.
    fn restart(&mut self, mut error: Error) -> Result<()> {
        let names = Vec::from_iter(self.variables.iter().map(|it| it.name()));
        loop {
            let mut session = self.hetr.shared.lock()?;
            let Error::Launch(LaunchError::Failed { device, .. }) = &error else {
                return Err(error);
            };
            let host = session
                .host_of(device)
                .filter(|_| self.fit.restarts > 0 && session.can_restart(&names));
            let Some((host, devices)) = host else { return Err(error) };
            self.fit.restarts -= 1;
            self.reporter.say(&format!("{error}\nstarting the servers again"));
            session.restart();
            drop(session);
            let mut outcome = self.prepare();
            if let Err(Error::Launch(cause @ LaunchError::Start(_))) = &outcome {
                let mut session = self.hetr.shared.lock()?;
                if session.config.give_up(&host, &devices) {
                    self.reporter.say(&format!("{cause}\ngoing on without {host}"));
                    session.restart();
                    drop(session);
                    outcome = self.prepare();
                }
            }
            let Err(next) = outcome else { return Ok(()) };
            // The variables are lost, so no later call may start from their first values.
            self.hetr.shared.lock()?.end(next.clone());
            error = next;
        }
    }

    fn compile_validation(&self) -> Result<Option<(Computation, &'a dyn Dataset)>> {
        let Some(data) = self.fit.validation else { return Ok(None) };
        let computation =
            self.hetr.computation_in(Mode::Eval, Measure::outputs(&self.fit.measures))?;
        computation.check_batches(&Loader::new(self.fit.loader.batch_size()), data, "")?;
        Ok(Some((computation, data)))
    }

    /// Loads the newest checkpoint. Without one, loads any supplied weights, and starts the
    /// optimizer afresh, so that its schedule counts the steps of this run.
    fn restore(&mut self, update: &Function, plan: &Plan) -> Result<()> {
        if self.store.is_none() {
            self.store =
                self.fit.checkpoints.as_ref().map(|it| it.open_for(self.hetr)).transpose()?;
        }
        let stored = self.store.as_ref().map(|store| store.resume(self.hetr, &self.variables));
        if let Some(stored) = stored.transpose()?.flatten() {
            return self.resume(stored);
        }
        let model = Function::in_mode(&[self.fit.loss], Some(Mode::Train))?;
        if let Some(path) = &self.fit.weights {
            self.hetr.load(model.read_among(self.variables.clone()), path)?;
        }
        let state =
            self.trained.iter().filter(|&&it| model.sites_of(it).is_empty()).map(|it| it.name());
        let homes =
            state.filter_map(|name| Some((name.clone(), plan.compiled.homes.get(&name)?.clone())));
        self.hetr.shared.session()?.reset(&homes.collect(), update)?;
        // A restart could not otherwise get back the values that the run was given.
        let store = self.store.as_ref().filter(|_| self.fit.restarts > 0);
        store
            .map_or(Ok(()), |it| it.save(self.hetr, &self.variables, &[], &self.position).map(drop))
    }

    fn resume(&mut self, stored: Position) -> Result<()> {
        let Position { rows, shuffle, .. } = self.position;
        if stored.row > 0 && (stored.rows, stored.shuffle.is_some()) != (rows, shuffle.is_some()) {
            let order = |seed: Option<u64>| if seed.is_some() { "shuffled" } else { "unshuffled" };
            return Err(Error::data(format!(
                "the checkpoint stopped in an epoch of {} {} samples, and this run has {rows} {}; \
                 to start anew from its weights, give it to `Fit::weights` and use another folder",
                stored.rows,
                order(stored.shuffle),
                order(shuffle),
            )));
        }
        let shuffle = shuffle.map(|own| stored.shuffle.unwrap_or(own));
        self.fit.loader = shuffle.into_iter().fold(self.fit.loader.clone(), Loader::shuffle);
        self.position = Position { rows, shuffle, ..stored };
        if self.ranks.is_none() {
            self.end_epoch_if_used_up();
        }
        self.saved = self.position.step;
        let left = if self.is_over() { ", with nothing left to do" } else { "" };
        self.reporter.say(&format!("resuming after step {}{left}", self.position.step));
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Progress>> {
        let mut epochs = Vec::new();
        while !self.is_over() {
            let outcome = match self.epoch() {
                Ok(progress) => self.save().map(|()| epochs.push(progress)),
                Err(error @ (Error::Diverged { .. } | Error::Launch(_))) => Err(error),
                Err(error) => {
                    self.tell_ranks(&error);
                    Err(self.saved_before(error))
                }
            };
            if let Err(error) = outcome {
                self.ranks.iter_mut().for_each(|ranks| ranks.tell(&error));
                self.restart(error)?;
                self.is_stopped = false;
            }
        }
        self.ranks.iter_mut().try_for_each(|ranks| ranks.finish(self.hetr))?;
        Ok(epochs)
    }

    /// Saves the steps so far. `error` is the one to return, even if that fails too.
    fn saved_before(&mut self, error: Error) -> Error {
        if let Err(failure) = self.save() {
            self.reporter.say(&format!("the last steps were not saved: {failure}"));
        }
        error
    }

    fn is_over(&self) -> bool {
        let Fit { epochs, steps, .. } = self.fit;
        let epochs = epochs.or(steps.is_none().then_some(1));
        let reached = |done: u64, limit: Option<u64>| limit.is_some_and(|limit| done >= limit);
        self.is_stopped
            || reached(self.position.epoch, epochs)
            || reached(self.position.step, steps)
    }

    fn batches_left(&self) -> usize {
        self.fit.loader.batches(self.position.rows.saturating_sub(self.position.row))
    }

    fn end_epoch_if_used_up(&mut self) {
        if self.batches_left() == 0 {
            (self.position.epoch, self.position.row) = (self.position.epoch + 1, 0);
        }
    }

    fn epoch(&mut self) -> Result<Progress> {
        let (Position { step, epoch, row, .. }, loader) = (self.position, self.fit.loader.clone());
        let steps_left = self.fit.steps.map_or(u64::MAX, |steps| steps - step);
        let per_step = self.ranks.as_ref().map_or(1, |it| it.exchange.batches_per_step().max(1));
        self.reporter
            .begin(epoch + 1, steps_left.min(self.batches_left().div_ceil(per_step) as u64));
        let mut stretches = [(); 3].map(|()| Stretch::new());
        let share =
            self.step.as_ref().map(|it| it.share(self.data, loader.batch_size())).transpose()?;
        loader.for_each(share.as_ref().map_or(self.data, |it| it), epoch, row, |rows, batch| {
            self.step(rows.len(), &batch, &mut stretches)?;
            Ok(if self.is_over() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        while self.ranks.is_some() && self.position.epoch == epoch && !self.is_over() {
            self.step_together(&mut stretches)?;
        }

        let mut progress = self.progress(epoch, &stretches[2]);
        if let Some((computation, data)) = &self.validation {
            let measured = computation.measure(&self.fit.measures, *data, loader.batch_size());
            let tally = self.tally_of_all(measured.map_err(in_validation)?)?;
            progress.validation = Some(tally.means(&self.fit.measures));
        }
        self.reporter.end(&progress)?;
        if let Some(loss) =
            progress.validation.as_ref().map(|it| it["loss"]).filter(|it| !it.is_finite())
        {
            return Err(self.saved_before(Error::Diverged { step: progress.step, loss }));
        }
        for callback in &mut self.fit.on_epoch {
            self.is_stopped |= callback(&progress)?.is_break();
        }
        self.agree_on_stopping().map(|()| progress)
    }

    /// `stretches` run since the last step, the last report and the start of the epoch.
    fn step(&mut self, rows: usize, batch: &Arrays, stretches: &mut [Stretch; 3]) -> Result<()> {
        let (step, epoch) = (self.position.step + 1, self.position.epoch);
        let mut tally = Tally::default();
        if let Some(computation) = &self.step {
            let results =
                computation.run(computation.feeds(batch)).map_err(|error| match error {
                    Error::Input(cause) => Error::Batch { step, cause },
                    other => other,
                })?;
            if self.ranks.is_some() {
                return self.add_batch(&results, rows, stretches);
            }
            let loss = results.number(self.fit.loss)?;
            if !loss.is_finite() {
                return Err(Error::Diverged { step, loss });
            }
            tally.add(&self.fit.measures, &results, rows)?;
        }
        (self.position.step, self.position.row) = (step, self.position.row + rows);
        self.end_epoch_if_used_up();
        self.report_step(epoch, rows, &tally, stretches)?;
        self.save_if_due(epoch)
    }

    fn report_step(
        &mut self,
        epoch: u64,
        samples: usize,
        tally: &Tally,
        stretches: &mut [Stretch; 3],
    ) -> Result<()> {
        for stretch in &mut *stretches {
            stretch.tally.merge(tally);
            stretch.samples += samples;
        }
        let [last, recent, _] = stretches;
        self.reporter.advance(|| self.progress(epoch, recent));
        if self.position.step.is_multiple_of(self.fit.report_every) {
            let progress = self.progress(epoch, &std::mem::replace(recent, Stretch::new()));
            self.reporter.report(&progress)?;
        }
        if !self.fit.on_step.is_empty() {
            let progress = self.progress(epoch, &std::mem::replace(last, Stretch::new()));
            for callback in &mut self.fit.on_step {
                self.is_stopped |= callback(&progress)?.is_break();
            }
        }
        Ok(())
    }

    /// The end of an epoch is saved after its callbacks.
    fn save_if_due(&mut self, epoch: u64) -> Result<()> {
        let every = self.fit.checkpoints.as_ref().and_then(|it| it.interval());
        let is_due = every.is_some_and(|every| self.position.step.is_multiple_of(every));
        if is_due && self.position.epoch == epoch && !self.is_over() { self.save() } else { Ok(()) }
    }

    fn progress(&self, epoch: u64, stretch: &Stretch) -> Progress {
        Progress {
            epoch: epoch + 1,
            step: self.position.step,
            samples_per_second: stretch.samples as f64 / stretch.since.elapsed().as_secs_f64(),
            metrics: stretch.tally.means(&self.fit.measures),
            validation: None,
        }
    }

    /// Tries each step once.
    fn save(&mut self) -> Result<()> {
        let is_new = std::mem::replace(&mut self.saved, self.position.step) != self.position.step;
        match self.store.as_ref().filter(|_| is_new) {
            Some(store) => {
                self.ranks.iter_mut().try_for_each(|ranks| ranks.fetch_remote_state(self.hetr))?;
                store.save(self.hetr, &self.variables, &self.trained, &self.position).map(drop)
            }
            None => Ok(()),
        }
    }
}
