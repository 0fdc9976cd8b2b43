//! The parts of a run in which ranks exchange their gradients.
//!
//! Synchronous ranks count steps and epochs alike, and report the metrics of all their samples. Rank
//! 0 alone has checkpoints, and what it resumes from it gives to the others, however many they are
//! by then. So that they can find their place, `Position::row` goes on past the end of its samples.

use std::collections::HashSet;

use hetr_graph::Function;
use hetr_runtime::internal::{CheckpointsExt, ComputationExt, errors};
use hetr_runtime::{Error, Mismatch, Mode, Plan, Result, Results, Tensor};

use super::{Run, Stretch};
use crate::train::evaluate::no_samples;
use crate::train::metric::Tally;

impl<'g> Run<'_, 'g, '_> {
    /// In place of [`prepare`](Self::prepare).
    pub(super) fn prepare_together(&mut self) -> Result<()> {
        let Some(ranks) = &mut self.ranks else { return Ok(()) };
        let (rank, size) = (ranks.exchange.rank(), self.fit.loader.batch_size());
        if self.fit.restarts > Some(0) {
            let problem = "ranks that exchange gradients are restarted by `hetr launch --restarts`";
            return Err(Error::Setting(problem.into()));
        }
        self.data.check()?;
        let step = match size > 0 && self.fit.loader.batches(self.data.len()) == 0 {
            true => self.fit.computation(self.hetr)?,
            false => self.fit.compile(self.hetr, self.data)?.0,
        };
        if !ranks.exchange.is_synchronous() {
            self.fit.checkpoints = self.fit.checkpoints.take().map(|folder| folder.of_rank(rank));
        } else if rank > 0 {
            (self.fit.checkpoints, self.fit.weights) = (None, None);
        }
        let is_saved = self.fit.checkpoints.is_some();
        let remote = if is_saved { ranks.declare_remote_state() } else { Vec::new() };
        let apply = ranks.compile(self.hetr)?;
        let (function, plan) = (apply.function().clone(), apply.plan()?);
        let model = Function::in_mode(&[self.fit.loss], Some(Mode::Train))?;
        self.trained = function.assigned_among(self.variables.clone());
        self.trained.extend(step.function().assigned_among(self.variables.clone()));
        let is_used = |variable: &_| {
            !model.source_ops_of(*variable).is_empty()
                || !function.source_ops_of(*variable).is_empty()
        };
        let used = Vec::from_iter(self.variables.iter().copied().filter(is_used));
        self.validation = self.compile_validation().map_err(super::in_validation)?;
        let has_remote_state = self.restore_with(&remote, &function, &plan)?;
        let batch = self.step.insert(step).function().clone();

        let (Some(ranks), at) = (&mut self.ranks, &mut self.position) else { return Ok(()) };
        let (step, epoch, batches) = ranks.agree(&(at.step, at.epoch, at.row.div_ceil(size)))?[0];
        (at.step, at.epoch, at.row) = (step, epoch, batches * size);
        let states = has_remote_state.then(|| ranks.remote_state(self.hetr)).transpose()?;
        ranks.exchange.resume(step, states);
        ranks.start(self.hetr, &used, &batch)?;
        self.start_keeping()
    }

    /// [Restores](Self::restore) the run, and says whether a checkpoint has given it the `remote`
    /// state of the optimizer. One that lacks this is still of use beside the servers' snapshots.
    fn restore_with(
        &mut self,
        remote: &[Tensor<'g>],
        update: &Function,
        plan: &Plan,
    ) -> Result<bool> {
        let names = HashSet::<_>::from_iter(remote.iter().map(|variable| variable.name()));
        self.variables.retain(|variable| !names.contains(&variable.name()));
        let own = self.variables.len();
        self.variables.extend(remote);
        self.trained.extend(remote);
        let is_remote =
            |missing: &Mismatch| missing.stored.is_none() && names.contains(&missing.name);
        match self.restore(update, plan) {
            Err(Error::OtherModel { mismatches, .. }) if mismatches.iter().all(is_remote) => {
                self.variables.truncate(own);
                self.restore(update, plan)?;
                self.variables.extend(remote);
                Ok(false)
            }
            outcome => outcome.map(|()| self.position.step > 0 && !remote.is_empty()),
        }
    }

    /// Adds a batch to the next step, and takes that if it is due.
    pub(super) fn add_batch(
        &mut self,
        results: &Results,
        rows: usize,
        stretches: &mut [Stretch; 3],
    ) -> Result<()> {
        let (left, mut tally) = (self.batches_left(), Tally::default());
        let Some(ranks) = &mut self.ranks else { return Ok(()) };
        tally.add(&self.fit.measures, results, rows)?;
        let is_due = ranks.add(results, tally.loss()[1])?;
        ranks.pending.tally.merge(&tally);
        ranks.pending.samples += rows;
        ranks.pending.has_more = left > ranks.pending.batches;
        if is_due || !ranks.pending.has_more { self.step_together(stretches) } else { Ok(()) }
    }

    /// Takes a step with the other ranks, whether or not this one has a batch for it.
    pub(super) fn step_together(&mut self, stretches: &mut [Stretch; 3]) -> Result<()> {
        let (Some(ranks), at) = (&mut self.ranks, &mut self.position) else { return Ok(()) };
        ranks.pending.is_watched = !self.fit.on_step.is_empty();
        let (round, epoch) = (ranks.step()?, at.epoch);
        let [total, weight] = round.tally.loss();
        if !total.is_finite() {
            return Err(errors::diverged(at.step + 1, total / weight));
        } else if round.batches == 0 && at.row == 0 {
            return Err(no_samples());
        }
        let rows = ranks.exchange.batches_per_step().saturating_mul(self.fit.loader.batch_size());
        (at.epoch, at.row) =
            if round.has_more { (epoch, at.row.saturating_add(rows)) } else { (epoch + 1, 0) };
        if round.batches == 0 {
            return Ok(());
        }
        at.step += 1;
        self.report_step(epoch, round.samples, &round.tally, stretches)?;
        if round.is_watched {
            self.agree_on_stopping()?;
        }
        self.save_if_due(epoch)
    }

    /// A callback that stops one rank stops all.
    pub(super) fn agree_on_stopping(&mut self) -> Result<()> {
        if let Some(ranks) = &mut self.ranks {
            self.is_stopped = ranks.agree(&self.is_stopped)?.contains(&true);
        }
        Ok(())
    }

    /// The sum of the ranks' tallies, so that they may share a validation set or divide it.
    pub(super) fn tally_of_all(&mut self, own: Tally) -> Result<Tally> {
        let Some(ranks) = &mut self.ranks else { return Ok(own) };
        let mut total = Tally::default();
        ranks.agree(&own)?.iter().for_each(|tally| total.merge(tally));
        Ok(total)
    }
}
