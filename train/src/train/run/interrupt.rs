//! Ending a run on Ctrl-C or SIGTERM, after a step that all ranks agree on.

use std::path::PathBuf;

use hetr_launcher::signal::{self, Catcher};
use hetr_runtime::Result;
use hetr_runtime::internal::{CheckpointsExt, TransformerExt, errors};

use super::Run;
use crate::train::Checkpoints;

impl Run<'_, '_, '_> {
    /// Whether this rank, or one that steps with it, has had a signal. All ranks ask at once.
    pub(super) fn is_interrupted(&mut self) -> Result<bool> {
        let own = self.catcher.as_ref().and_then(Catcher::received);
        self.signal = match &mut self.ranks {
            _ if self.signal.is_some() || self.catcher.is_none() => self.signal,
            Some(ranks) => ranks.agree(&own)?.into_iter().flatten().next(),
            None => self
                .hetr
                .session()?
                .all_gather(|| "ending a step".into(), own)?
                .into_iter()
                .flatten()
                .next(),
        };
        Ok(self.signal.is_some())
    }

    /// Saves the steps so far, and ends the run.
    pub(super) fn interrupt(&mut self) -> Result<()> {
        // A program that handles the signal itself may have ended the run for it.
        let is_open = |&signal: &i32| !(self.is_stopped && signal::is_handled(signal));
        let Some(signal) = self.signal.filter(is_open) else { return Ok(()) };
        if let (None, Some(command)) = (&self.store, &self.fit.command) {
            let folder = (self.hetr.session()?)
                .on_first_rank("naming a folder", || Ok(unused(&command.spare).into_os_string()))?;
            let mut store = Checkpoints::new(folder).open_for(self.hetr)?;
            store.start_from(&self.origin);
            (self.store, self.saved) = (Some(store), 0);
            self.store_best()?;
        }
        self.save()?;
        let step = self.position.step;
        let mut checkpoint = self.store.as_ref().map(|store| store.shown(step).into_os_string());
        if let Some(ranks) = &mut self.ranks {
            // No rank may exit, and so end the job, while the first is still saving.
            checkpoint = ranks.agree(&checkpoint)?.swap_remove(0);
        }
        Err(errors::interrupted(signal, step, checkpoint.map(PathBuf::from)))
    }
}

/// `path`, or the first of `path-2`, `path-3` and so on that does not exist.
fn unused(path: &std::path::Path) -> PathBuf {
    let numbered = (2..).map(|number| {
        let mut name = path.as_os_str().to_owned();
        name.push(format!("-{number}"));
        PathBuf::from(name)
    });
    let mut all = std::iter::once(path.into()).chain(numbered);
    all.find(|path| path.symlink_metadata().is_err()).expect("there are numbers enough")
}
