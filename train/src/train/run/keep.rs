//! Keeping the weights of the best epoch: beside the checkpoints if there are any, or else in memory.
//!
//! Of ranks that exchange gradients in step, the first keeps them, and hands them out at the end.

use std::collections::HashSet;

use hetr_graph::{Array, Function};
use hetr_runtime::internal::checkpoint::origin::checksum;
use hetr_runtime::internal::{ComputationExt, TransformerExt, errors};
use hetr_runtime::{Error, Mode, Result, Tensor};

use super::Run;
use crate::train::best::Choice;
use crate::train::{BestEpoch, Metrics};

pub(super) struct Keeper<'g> {
    pub choice: Choice,
    /// The variables that are not an optimizer's.
    weights: Vec<Tensor<'g>>,
    /// Those of them that training changes.
    changing: Vec<Tensor<'g>>,
    /// The best values of those, unless they are in a file.
    values: Vec<Array>,
}

impl<'g> Run<'_, 'g, '_> {
    /// Refuses a choice that no validation could make.
    pub(super) fn check_keeping(&self) -> Result<()> {
        let Some(rule) = &self.fit.keep_best else { return Ok(()) };
        let names = Vec::from_iter(self.fit.measures.iter().map(|measure| &measure.name));
        let problem = match self.fit.validation {
            None => "keeping the best weights needs a validation set".into(),
            Some(_) if names.contains(&&rule.metric) => return Ok(()),
            Some(_) => {
                format!(
                    "keeping the best weights needs {:?} among the metrics {names:?}",
                    rule.metric
                )
            }
        };
        Err(Error::Setting(problem))
    }

    /// Follows the start of a run, or its resumption, from which it takes the choice so far.
    pub(super) fn start_keeping(&mut self) -> Result<()> {
        let (Some(rule), Some((validation, data))) = (&self.fit.keep_best, &self.validation) else {
            return Ok(());
        };
        let model = Function::in_mode(&[self.fit.loss], Some(Mode::Train))?;
        let is_read = |variable| {
            [&model, &**validation.function()].iter().any(|f| !f.source_ops_of(variable).is_empty())
        };
        let trained = HashSet::<_>::from_iter(self.trained.iter().map(|variable| variable.name()));
        let mut weights = self.variables.clone();
        weights.retain(|&w| !w.is_counter() && (is_read(w) || !trained.contains(&w.name())));
        let changing = weights.iter().copied().filter(|w| trained.contains(&w.name())).collect();

        let inputs = validation.function().inputs().filter(|_| self.fit.may_save());
        let sums = inputs.filter_map(|name| data.checksum(name)).chain([data.len() as u64]);
        // Ranks that exchange gradients may divide the validation set anew.
        let sums = sums.filter(|_| self.ranks.is_none()).map(|sum| sum.to_string());
        let mut choice =
            Choice { rule: rule.clone(), data: checksum(sums), best: None, validated: 0 };
        let mut stored = self.store.as_ref().map(|store| store.best.clone()).unwrap_or_default();
        if let Some(ranks) = &mut self.ranks {
            stored = ranks.agree(&stored)?.swap_remove(0);
        }
        choice.resume(&stored, &self.fit.measures).map_err(|difference| {
            let path = self.store.as_ref().map(|store| store.shown(self.position.step));
            errors::other_run(path.unwrap_or_default(), vec![difference])
        })?;
        if let (Some(store), Some(best)) = (&self.store, &choice.best) {
            store.check_best(self.hetr, best.step)?;
        }
        let is_unjudged = choice.validated < self.position.step;
        self.keeper = Some(Keeper { choice, weights, changing, values: Vec::new() });

        // The run may have been killed between the last step of an epoch and its validation.
        let is_at_end = self.position.row == 0;
        if is_unjudged
            && (is_at_end || self.is_over())
            && let Some(metrics) = self.validate()?
        {
            self.judge(self.position.epoch + u64::from(!is_at_end), &metrics)?;
        }
        Ok(())
    }

    /// Keeps the weights as they are if this `validation` of `epoch` is the best so far.
    pub(super) fn judge(&mut self, epoch: u64, validation: &Metrics) -> Result<()> {
        let Some(Keeper { choice, weights, changing, values }) = &mut self.keeper else {
            return Ok(());
        };
        let (step, old) = (self.position.step, choice.best.as_ref().map(|best| &best.validation));
        if validation["loss"].is_finite() && choice.rule.prefers(validation, old) {
            if let Some(store) = &self.store {
                store.save_best(self.hetr, weights, changing, step)?;
            } else if !self.ranks.as_ref().is_some_and(|ranks| ranks.is_follower()) {
                values.clear();
                *values = changing.iter().map(|&w| self.hetr.array(w)).collect::<Result<_>>()?;
            }
            choice.best = Some(BestEpoch { epoch, step, validation: validation.clone() });
        }
        choice.validated = step;
        self.store.iter_mut().for_each(|store| store.best = choice.to_metadata());
        Ok(())
    }

    /// Moves the best weights from memory to a folder of checkpoints that has just been opened.
    pub(super) fn store_best(&mut self) -> Result<()> {
        let (Some(keeper), Some(store)) = (&mut self.keeper, &mut self.store) else {
            return Ok(());
        };
        let Some(best) = &keeper.choice.best else { return Ok(()) };
        // Devices write a checkpoint from their variables, so these hold the best for a moment.
        let swap = |values: &mut [Array]| {
            keeper.changing.iter().zip(values).try_for_each(|(&w, value)| {
                let held = std::mem::replace(value, self.hetr.array(w)?);
                self.hetr.session()?.set(&w.name(), held)
            })
        };
        swap(&mut keeper.values)?;
        let saved = store.save_best(self.hetr, &keeper.weights, &keeper.changing, best.step);
        swap(&mut keeper.values).and(saved)?;
        (keeper.values, store.best) = (Vec::new(), keeper.choice.to_metadata());
        Ok(())
    }

    /// Ends a run that went well. Its last checkpoint still has the last weights.
    pub(super) fn restore_best(&mut self) -> Result<()> {
        let Some(Keeper { choice, changing, values, .. }) = self.keeper.take() else {
            return Ok(());
        };
        let Some(BestEpoch { epoch, step, validation }) = choice.best else { return Ok(()) };
        if let Some(store) = &self.store {
            self.hetr.load(changing.clone(), store.best_path(step))?;
        }
        for (w, value) in changing.iter().zip(values) {
            self.hetr.session()?.set(&w.name(), value)?;
        }
        if let Some(ranks) = &mut self.ranks {
            for &w in &changing {
                let value = ranks.of_first_rank(self.hetr.array(w)?)?;
                self.hetr.session()?.set(&w.name(), value)?;
            }
        }
        let kept = format!("keeping the weights of epoch {epoch}, step {step}");
        self.reporter.say(&format!("{kept}: validation {validation}"));
        Ok(())
    }
}
