//! Where a run starts: at its newest checkpoint if that is its own, or else at its first weights.

use hetr_graph::{Function, Op};
use hetr_launcher::files::CHUNK;
use hetr_runtime::internal::checkpoint::origin::{Origin, Values, checksum};
use hetr_runtime::internal::checkpoint::{Position, Source};
use hetr_runtime::internal::{CheckpointsExt, PlanExt, TransformerExt, errors};
use hetr_runtime::{Mode, Plan, Result, Tensor};

use super::Run;

impl<'g> Run<'_, 'g, '_> {
    /// Loads the newest checkpoint. Without one, loads any supplied weights, and starts the
    /// optimizer afresh, so that its schedule counts the steps of this run.
    pub(super) fn restore(&mut self, update: &Function, plan: &Plan) -> Result<()> {
        self.hetr.session()?.check_room(plan.compiled())?;
        // An earlier run may have failed in the middle of a step.
        let homes = |variables: &[Tensor<'g>]| {
            let home =
                |name: String| Some((name.clone(), plan.compiled().homes.get(&name)?.clone()));
            variables.iter().map(|variable| variable.name()).filter_map(home).collect()
        };
        if self.fit.method.accumulation.is_some() {
            self.hetr.session()?.reset(&homes(&self.accumulators), update)?;
        }
        let model = Function::in_mode(&[self.fit.loss], Some(Mode::Train))?;
        let weights = model.read_among(self.variables.clone());
        // After a restart, the folder is open and known to be this run's.
        let is_restart = self.store.is_some();
        if !is_restart {
            self.describe_data()?;
            self.store = self
                .fit
                .checkpoints
                .as_ref()
                .map(|folder| folder.open_for(self.hetr))
                .transpose()?;
        }
        let newest =
            self.store.as_ref().map(|store| store.newest(self.hetr)).transpose()?.flatten();
        if let Some(newest) = newest {
            if !is_restart {
                self.describe_weights(&model, &weights, true)?;
            }
            let Self { store: Some(store), origin, .. } = self else { return Ok(()) };
            let given = Some((&*origin, &self.position)).filter(|_| !is_restart);
            let stored = store.resume(self.hetr, &self.variables, &newest, given)?;
            self.resume(stored);
            return Ok(());
        }

        if let Some(path) = &self.fit.weights {
            self.hetr.load(weights.clone(), path)?;
        }
        self.describe_weights(&model, &weights, false)?;
        let mut state = self.trained.clone();
        state.retain(|&variable| model.source_ops_of(variable).is_empty());
        self.hetr.session()?.reset(&homes(&state), update)?;
        let Some(store) = &mut self.store else { return Ok(()) };
        store.start_from(&self.origin);
        // A restart could not otherwise get back the values that the run was given.
        if self.fit.restarts > Some(0) {
            store.save(self.hetr, &self.variables, &[], &self.position)?;
        }
        Ok(())
    }

    fn resume(&mut self, stored: Position) {
        self.position = Position { rows: self.position.rows, seed: self.position.seed, ..stored };
        if self.ranks.is_none() {
            self.end_epoch_if_used_up();
        }
        self.saved = self.position.step;
        let left = if self.is_over() { ", with nothing left to do" } else { "" };
        self.reporter.say(&format!("resuming after step {}{left}", self.position.step));
    }

    fn describe_data(&mut self) -> Result<()> {
        let command = self.fit.command.as_ref();
        let data_name = command.map(|command| command.data.clone());
        self.origin = Origin { is_command: command.is_some(), data_name, ..Origin::default() };
        if !self.fit.may_save() && self.ranks.is_none() {
            return Ok(());
        }
        let inputs = self.fit.reads()?;
        let own = Vec::from_iter(inputs.iter().filter_map(|name| self.data.checksum(name)));
        let mut all = vec![own];
        if let Some(ranks) = &mut self.ranks {
            all = ranks.agree(&all[0])?;
            self.origin.ranks = Some(all.len().max(hetr_runtime::ranks()));
        }
        let all = all.concat();
        self.origin.data = (!all.is_empty()).then(|| checksum(all.iter().map(u64::to_string)));
        Ok(())
    }

    /// The file of [`Fit::weights`](crate::train::Fit::weights) has been loaded, unless the run
    /// `resumes`.
    fn describe_weights(
        &mut self,
        model: &Function,
        weights: &[Tensor<'g>],
        resumes: bool,
    ) -> Result<()> {
        let mut session = self.hetr.session()?;
        let mut given = std::mem::take(&mut session.loaded);
        if !self.fit.may_save() {
            return Ok(());
        }
        let weights = Vec::from_iter(weights.iter().copied().filter(|weight| !weight.is_counter()));
        let names: std::collections::HashSet<_> =
            weights.iter().map(|weight| weight.name()).collect();
        given.crcs.retain(|name, _| names.contains(name));
        let command = self.fit.command.as_ref();
        if let Some(path) = &self.fit.weights {
            if resumes {
                let read = || Source::open(&Source::file_for(path)?)?.checksums(&weights);
                given.crcs = session.on_first_rank("comparing weights", read)?;
            }
            given.name = format!("{}{}", command.map_or("", |_| "--weights "), path.display());
        }
        if !given.crcs.is_empty() {
            self.origin.weights = Some(given);
            return Ok(());
        }
        let crcs = session.on_first_rank("reading the model", || {
            let crc = |weight: &Tensor<'_>| {
                let crc = first_crc(model, *weight, command.is_some()).transpose()?;
                Some(crc.map(|crc| (weight.name(), crc)))
            };
            weights.iter().filter_map(crc).collect()
        })?;
        let name = command.map_or("the model's files".into(), |command| command.model.clone());
        self.origin.model = Some(Values { name, crcs }).filter(|values| !values.crcs.is_empty());
        Ok(())
    }
}

/// The CRC-32 of a first value that comes from a file. A constant does if the whole graph `is_read`
/// from one; a program's own may be drawn anew on each start.
fn first_crc(model: &Function, weight: Tensor<'_>, is_read: bool) -> Result<Option<u32>> {
    let Some(source_op) = weight.source_op() else { return Ok(None) };
    let mut hasher = crc32fast::Hasher::new();
    if let Some(stored) = model.stored(source_op) {
        let elements: usize = weight.axes().iter().filter_map(|axis| axis.len()).product();
        let (len, mut chunk) = (elements * weight.dtype().size(), Vec::new());
        for start in (0..len).step_by(CHUNK) {
            chunk.resize(CHUNK.min(len - start), 0);
            stored.read(weight.dtype(), start, &mut chunk).map_err(|problem| {
                errors::tensor(weight.name(), format!("cannot be read: {problem}"))
            })?;
            hasher.update(&chunk);
        }
    } else if is_read {
        for node in model.first_value(source_op)?.nodes {
            if let Op::Constant(constant) = node.op {
                hasher.update(constant.value.bytes());
            }
        }
    } else {
        return Ok(None);
    }
    Ok(Some(hasher.finalize()))
}
