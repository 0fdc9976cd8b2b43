//! A training run under way.

mod compile;
mod interrupt;
mod keep;
mod resume;
mod together;

use std::ops::ControlFlow;
use std::time::Instant;

use hetr_launcher::signal::Catcher;
use hetr_runtime::internal::checkpoint::origin::Origin;
use hetr_runtime::internal::checkpoint::{Position, Store};
use hetr_runtime::internal::{CheckpointsExt, ComputationExt, ResultsExt, TransformerExt, errors};
use hetr_runtime::{Computation, Error, LaunchError, Mode, Result, Tensor, Transformer};

use super::accumulate::is_accumulator;
use super::evaluate::{feeds, measure};
use super::exchange::Exchanged;
use super::metric::{Measure, Tally};
use super::report::Reporter;
use super::share::share;
use super::{Fit, Metrics, Progress};

use crate::data::{Arrays, Dataset, Loader};
use compile::{batches, check_batches, in_validation};
use keep::Keeper;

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

/// The batches of the step that is under way.
#[derive(Default)]
struct Pending {
    batches: usize,
    samples: usize,
    tally: Tally,
}

pub(super) struct Run<'r, 'g, 'a> {
    fit: Fit<'g, 'a>,
    hetr: &'r Transformer,
    data: &'r dyn Dataset,
    /// Absent when only the input is timed.
    step: Option<Computation>,
    /// For each batch of a step but the last.
    accumulating: Option<Computation>,
    pending: Pending,
    /// That of the last step.
    gradient_norm: Option<f64>,
    /// Present when gradients are exchanged outside the graph.
    ranks: Option<Exchanged<'g, 'a>>,
    validation: Option<(Computation, &'a dyn Dataset)>,
    /// Those of the graph when the run starts, whatever callbacks add.
    variables: Vec<Tensor<'g>>,
    /// Those that only carry gradients from batch to batch, and are not among the others.
    accumulators: Vec<Tensor<'g>>,
    /// Those that a step assigns to.
    trained: Vec<Tensor<'g>>,
    store: Option<Store>,
    keeper: Option<Keeper<'g>>,
    reporter: Reporter,
    /// Of the next sample. Epochs count from 0 here.
    position: Position,
    /// The step of the newest checkpoint.
    saved: u64,
    is_stopped: bool,
    origin: Origin,
    /// Present while steps are taken.
    catcher: Option<Catcher>,
    /// The signal that ends the run, once all ranks know of it.
    signal: Option<i32>,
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
        let rank = ranks.as_ref().map_or_else(hetr_runtime::rank, |ranks| ranks.exchange.rank());
        let reporter = Reporter::new(rank, fit.quiet, fit.log.as_deref())?;
        let (step, validation, store, saved) = (None, None, None, 0);
        let mut run = Self {
            fit,
            hetr,
            data,
            step,
            accumulating: None,
            pending: Pending::default(),
            gradient_norm: None,
            ranks,
            validation,
            variables: Vec::new(),
            accumulators: Vec::new(),
            trained: Vec::new(),
            store,
            keeper: None,
            reporter,
            position,
            saved,
            is_stopped: false,
            origin: Origin::default(),
            catcher: None,
            signal: None,
        };
        if run.fit.checkpoints.is_some() && run.ranks.is_none() {
            run.fit.restarts.get_or_insert(run.hetr.lock()?.nodes() as u32);
        }
        if run.fit.restarts > Some(0) && run.fit.checkpoints.is_none() {
            return Err(Error::Setting("restarts need checkpoints to go on from".into()));
        } else if !run.fit.input_only {
            run.check_keeping()?;
            (run.accumulators, run.variables) =
                run.fit.loss.graph().variables().into_iter().partition(|&v| is_accumulator(v));
            let prepared = if run.ranks.is_some() { run.prepare_together() } else { run.prepare() };
            prepared.inspect_err(|error| run.tell_ranks(error))?;
        }
        Ok(run)
    }

    fn prepare(&mut self) -> Result<()> {
        let (step, plan) = self.fit.compile(self.hetr, self.data)?;
        self.accumulating = self.fit.accumulating(self.hetr)?;
        self.validation = self.compile_validation().map_err(in_validation)?;
        self.trained = step.function().assigned_among(self.variables.clone());
        self.restore(step.function(), &plan)?;
        self.step = Some(step);
        self.start_keeping()
    }

    /// An error of this rank's data or callbacks ends the run on all ranks.
    fn tell_ranks(&mut self, error: &Error) {
        self.ranks.iter_mut().for_each(|ranks| ranks.tell(error));
        self.hetr.session().into_iter().for_each(|mut session| session.refuse(error));
    }

    /// Starts the devices again after `error`, or returns the error that ends the run.
    fn restart(&mut self, mut error: Error) -> Result<()> {
        let variables = self.variables.iter().chain(&self.accumulators);
        let names = Vec::from_iter(variables.map(|variable| variable.name()));
        loop {
            let mut session = self.hetr.lock()?;
            let Error::Launch(LaunchError::Failed { device, .. }) = &error else {
                return Err(error);
            };
            let is_wanted = self.fit.restarts > Some(0)
                && self.catcher.as_ref().and_then(Catcher::received).is_none();
            let host = session.host_of(device).filter(|_| is_wanted && session.can_restart(&names));
            let Some((host, devices)) = host else { return Err(error) };
            self.fit.restarts = self.fit.restarts.map(|left| left - 1);
            let children = if session.nodes() > 0 { "nodes' devices" } else { "servers" };
            self.reporter.say(&format!("{error}\nstarting the {children} again"));
            session.restart();
            drop(session);
            let mut outcome = self.prepare();
            let mut suspect = Some((host, devices));
            // More nodes may be lost meanwhile.
            while let Err(Error::Launch(LaunchError::Start(cause))) = &outcome {
                let mut session = self.hetr.lock()?;
                let Some(lost) = session.config.give_up(suspect.take()) else { break };
                self.reporter.say(&format!("{cause}\ngoing on without {lost}"));
                session.restart();
                drop(session);
                outcome = self.prepare();
                if outcome.is_ok() {
                    self.reporter
                        .say(&format!("placement: {}", self.hetr.lock()?.config.strategy()));
                }
            }
            let Err(next) = outcome else { return Ok(()) };
            // The variables are lost, so no later call may start from their first values.
            self.hetr.lock()?.end(next.clone());
            error = next;
        }
    }

    fn compile_validation(&self) -> Result<Option<(Computation, &'a dyn Dataset)>> {
        let Some(data) = self.fit.validation else { return Ok(None) };
        let computation =
            self.hetr.computation_in(Mode::Eval, Measure::outputs(&self.fit.measures))?;
        check_batches(&computation, &Loader::new(self.fit.loader.batch_size()), data, "")?;
        Ok(Some((computation, data)))
    }

    pub fn finish(mut self) -> Result<Vec<Progress>> {
        self.catcher = (!self.fit.input_only).then(Catcher::start);
        let mut epochs = Vec::new();
        while !self.is_over() {
            let outcome = match self.epoch() {
                Ok(progress) => self.end_epoch().map(|()| epochs.push(progress)),
                Err(
                    error @ (Error::Diverged { .. } | Error::Launch(_) | Error::Interrupted { .. }),
                ) => Err(error),
                Err(error) => {
                    self.tell_ranks(&error);
                    Err(self.saved_before(error))
                }
            };
            match outcome {
                Ok(()) => {}
                // All ranks know.
                Err(error @ Error::Interrupted { .. }) => return Err(error),
                Err(error) => {
                    self.ranks.iter_mut().for_each(|ranks| ranks.tell(&error));
                    self.restart(error)?;
                    self.is_stopped = false;
                }
            }
        }
        self.catcher = None;
        self.ranks.iter_mut().try_for_each(|ranks| ranks.finish(self.hetr))?;
        self.restore_best().inspect_err(|error| self.tell_ranks(error))?;
        Ok(epochs)
    }

    fn end_epoch(&mut self) -> Result<()> {
        self.save()?;
        if self.is_interrupted()? { self.interrupt() } else { Ok(()) }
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

    fn batches_per_step(&self) -> usize {
        match (&self.ranks, &self.fit.method.accumulation) {
            (Some(ranks), _) => ranks.exchange.batches_per_step().max(1),
            (_, Some(accumulation)) => accumulation.batches,
            _ => 1,
        }
    }

    fn end_epoch_if_used_up(&mut self) {
        if self.batches_left() == 0 {
            (self.position.epoch, self.position.row) = (self.position.epoch + 1, 0);
        }
    }

    fn epoch(&mut self) -> Result<Progress> {
        let (Position { step, epoch, row, .. }, loader) = (self.position, self.fit.loader.clone());
        let steps_left = self.fit.steps.map_or(u64::MAX, |steps| steps - step);
        let steps = self.batches_left().div_ceil(self.batches_per_step());
        self.reporter.begin(epoch + 1, steps_left.min(steps as u64));
        let mut stretches = [(); 3].map(|()| Stretch::new());
        self.pending = Pending::default();
        let computations = self.step.iter().chain(&self.accumulating);
        let share = share(computations, self.data, loader.batch_size())?;
        loader.for_each(&share, epoch, row, |rows, batch| {
            self.step(rows.len(), &batch, &mut stretches)?;
            Ok(if self.is_over() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        while self.ranks.is_some() && self.position.epoch == epoch && !self.is_over() {
            self.step_together(&mut stretches)?;
        }

        let mut progress = self.progress(epoch, &stretches[2]);
        progress.validation = self.validate()?;
        progress.validation.iter().try_for_each(|metrics| self.judge(epoch + 1, metrics))?;
        progress.best = self.keeper.as_ref().and_then(|keeper| keeper.choice.best.clone());
        self.reporter.end(&progress)?;
        if let Some(loss) = progress
            .validation
            .as_ref()
            .map(|metrics| metrics["loss"])
            .filter(|loss| !loss.is_finite())
        {
            return Err(self.saved_before(errors::diverged(progress.step, loss)));
        }
        for callback in &mut self.fit.on_epoch {
            self.is_stopped |= callback(&progress)?.is_break();
        }
        self.agree_on_stopping().map(|()| progress)
    }

    fn validate(&mut self) -> Result<Option<Metrics>> {
        let Some((computation, data)) = &self.validation else { return Ok(None) };
        let measured =
            measure(computation, &self.fit.measures, *data, self.fit.loader.batch_size());
        let tally = self.tally_of_all(measured.map_err(in_validation)?)?;
        Ok(Some(tally.means(&self.fit.measures)))
    }

    /// Adds a batch to the step, and ends that if it is due. `stretches` run since the last step, the
    /// last report and the start of the epoch.
    fn step(&mut self, rows: usize, batch: &Arrays, stretches: &mut [Stretch; 3]) -> Result<()> {
        let (step, epoch) = (self.position.step + 1, self.position.epoch);
        let is_last = self.pending.batches + 1 >= self.batches_per_step().min(self.batches_left());
        let computation = self.accumulating.as_ref().filter(|_| !is_last).or(self.step.as_ref());
        if let Some(computation) = computation {
            if let Some(accumulation) = &self.fit.method.accumulation {
                accumulation.announce(self.hetr, rows)?;
            }
            let results =
                computation.run(feeds(computation, batch)).map_err(|error| match error {
                    Error::Input(cause) => errors::batch(step, cause),
                    other => other,
                })?;
            if self.ranks.is_some() {
                return self.add_batch(&results, rows, stretches);
            }
            let loss = results.number(self.fit.loss)?;
            if !loss.is_finite() {
                return Err(errors::diverged(step, loss));
            }
            self.pending.tally.add(&self.fit.measures, &results, rows)?;
            let norm = self.fit.method.norm.filter(|_| is_last);
            self.gradient_norm = norm.map(|norm| results.number(norm)).transpose()?;
        }
        self.pending.batches += 1;
        self.pending.samples += rows;
        if !is_last {
            return Ok(());
        }
        let Pending { samples, tally, .. } = std::mem::take(&mut self.pending);
        (self.position.step, self.position.row) = (step, self.position.row + samples);
        self.end_epoch_if_used_up();
        self.report_step(epoch, samples, &tally, stretches)?;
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

    /// Follows each step. The end of an epoch is saved, and a signal heeded, after its callbacks.
    fn save_if_due(&mut self, epoch: u64) -> Result<()> {
        let every = self.fit.checkpoints.as_ref().and_then(|folder| folder.interval());
        let is_due = every.is_some_and(|every| self.position.step.is_multiple_of(every));
        let goes_on = self.position.epoch == epoch && !self.is_over();
        match self.is_interrupted()? {
            true if goes_on => self.interrupt(),
            // Whoever sent the signal may not wait for the validation.
            true if self.validation.is_some() => self.save().map(|()| self.saved = 0),
            false if is_due && goes_on => self.save(),
            _ => Ok(()),
        }
    }

    fn progress(&self, epoch: u64, stretch: &Stretch) -> Progress {
        let schedule = self.fit.method.schedule.as_ref().filter(|_| self.step.is_some());
        Progress {
            epoch: epoch + 1,
            step: self.position.step,
            samples_per_second: stretch.samples as f64 / stretch.since.elapsed().as_secs_f64(),
            metrics: stretch.tally.means(&self.fit.measures),
            validation: None,
            learning_rate: schedule
                .and_then(|schedule| schedule.at(self.position.step.saturating_sub(1))),
            gradient_norm: self.gradient_norm,
            best: None,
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
