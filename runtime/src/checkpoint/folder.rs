//! A folder of numbered checkpoints that one job at a time writes to.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{self, Path, PathBuf};
use std::str::FromStr;

use hetr_io::safetensors::Metadata;
use hetr_io::{AtomicFile, refuse};

use super::origin::Origin;
use super::{Match, Source, check_finite, save};
use crate::error::at;
use crate::internal::CheckpointsExt;
use crate::session::Session;
use crate::{Error, Result, Tensor, Transformer};

const LOCK: &str = ".lock";
/// What the names of checkpoints start with, and those of the files of best weights.
const STEP: &str = "step";
const BEST: &str = "best";
/// The key under which a checkpoint names the step of the best weights so far.
pub const BEST_STEP: &str = "best.step";

/// Where and how often training saves its state, and so where it resumes from.
///
/// The files have names like `step-00000120.safetensors`, and [`Transformer::load`] reads them too.
///
/// ```
/// use hetr::train::{Checkpoints, Fit};
///
/// # let (g, hetr) = (hetr::Graph::new(), hetr::Transformer::new());
/// # let temporary = tempfile::tempdir()?;
/// # let folder = temporary.path();
/// # let (batch, data) = (g.open_axis("batch"), hetr::data::Arrays::new().with("y", &[1f32; 4]));
/// # let w = g.variable::<f32>("w", [], hetr::Init::Zeros);
/// # let loss = w.squared_error(g.input::<f32>("y", batch)).mean(batch);
/// let checkpoints = Checkpoints::new(folder).every(2).keep(1);
/// assert_eq!(checkpoints.latest()?, None);
/// let fit = Fit::new(loss, hetr::optim::Sgd::new(0.1)).batch(1).steps(3);
/// fit.checkpoints(checkpoints.clone()).run(&hetr, &data)?;
/// assert_eq!(checkpoints.latest()?, Some(folder.join("step-00000003.safetensors")));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Checkpoints {
    folder: PathBuf,
    keep: usize,
    every: Option<u64>,
}

impl Checkpoints {
    /// Saves in `folder` at the end of each epoch, and keeps the last three.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), keep: 3, every: None }
    }

    /// Keeps the last `count`, which must be at least 1.
    pub fn keep(self, count: usize) -> Self {
        Self { keep: count, ..self }
    }

    /// Also saves after every `steps` steps, which must be at least 1.
    pub fn every(self, steps: u64) -> Self {
        Self { every: Some(steps), ..self }
    }

    /// The checkpoint of the highest step, if the folder exists and has one.
    pub fn latest(&self) -> Result<Option<PathBuf>> {
        Ok(steps_in(&self.folder)?.first().map(|&step| self.folder.join(file_name(step))))
    }

    fn store(&self, lock: Option<File>) -> io::Result<Store> {
        let (given, folder) = (self.folder.clone(), path::absolute(&self.folder)?);
        let (origin, best) = Default::default();
        Ok(Store { folder, given, keep: self.keep, origin, best, lock })
    }

    /// Takes the folder for this job, and removes what killed jobs left half written.
    fn open(&self) -> Result<Store> {
        if self.keep == 0 || self.every == Some(0) {
            let problem = "`keep` and `every` of checkpoints must be at least 1";
            return Err(Error::Setting(problem.into()));
        }
        at(&self.folder, |folder| {
            if folder.is_file() {
                return refuse("it is a file, and checkpoints need a folder");
            }
            fs::create_dir_all(folder)?;
            let lock = File::options().append(true).create(true).open(folder.join(LOCK))?;
            take(&lock)?;
            let store = self.store(Some(lock))?;
            for name in names_in(folder)? {
                let is_own = |name| step_of(name).or_else(|| number_of(BEST, name)).is_some();
                if AtomicFile::destination_of(&name).is_some_and(is_own) {
                    fs::remove_file(folder.join(name))?;
                }
            }
            Ok(store)
        })
    }
}

impl CheckpointsExt for Checkpoints {
    fn of_rank(self, rank: usize) -> Self {
        Self { folder: self.folder.join(format!("rank-{rank}")), ..self }
    }

    fn interval(&self) -> Option<u64> {
        self.every
    }

    fn open_for(&self, hetr: &Transformer) -> Result<Store> {
        let mut held = None;
        hetr.shared
            .session()?
            .on_first_rank("opening checkpoints", || self.open().map(|store| held = Some(store)))?;
        held.map_or_else(|| at(&self.folder, |_| self.store(None)), Ok)
    }
}

/// How far training has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    pub step: u64,
    pub epoch: u64,
    /// The samples of this epoch that have been used.
    pub row: usize,
    /// The samples in the data set.
    pub rows: usize,
    /// The graph's seed.
    pub seed: u64,
    /// The loader's seed.
    pub shuffle: Option<u64>,
}

impl Position {
    fn to_metadata(self) -> Metadata {
        let Self { step, epoch, row, rows, seed, shuffle } = self;
        let (row, rows) = (row as u64, rows as u64);
        [("step", step), ("epoch", epoch), ("row", row), ("rows", rows), ("seed", seed)]
            .into_iter()
            .chain(shuffle.map(|seed| ("shuffle", seed)))
            .map(|(key, number)| (key.into(), number.to_string()))
            .collect()
    }

    fn from_metadata(metadata: &Metadata) -> Option<Self> {
        fn number<T: FromStr>(metadata: &Metadata, key: &str) -> Option<T> {
            metadata.get(key)?.parse().ok()
        }
        Some(Self {
            step: number(metadata, "step")?,
            epoch: number(metadata, "epoch")?,
            row: number(metadata, "row")?,
            rows: number(metadata, "rows")?,
            seed: number(metadata, "seed")?,
            shuffle: number(metadata, "shuffle"),
        })
    }
}

/// A folder of checkpoints that this job holds.
#[derive(Debug)]
pub struct Store {
    /// Absolute, so that the working folder may change.
    folder: PathBuf,
    given: PathBuf,
    keep: usize,
    /// What each checkpoint says of the start of its run.
    origin: Metadata,
    /// What each says of the best weights so far, under keys that start with `best.`.
    pub best: Metadata,
    /// Of several ranks, only the first has it.
    lock: Option<File>,
}

/// The step of the newest checkpoint in a folder, and those of the others.
pub struct Newest {
    step: u64,
    older: Vec<u64>,
}

impl Store {
    /// Publishes a checkpoint unless one of the `trained` variables is not finite, and only then
    /// removes old ones.
    pub fn save(
        &self,
        hetr: &Transformer,
        variables: &[Tensor<'_>],
        trained: &[Tensor<'_>],
        position: &Position,
    ) -> Result<PathBuf> {
        let path = self.path(position.step);
        let record = self.origin.clone().into_iter().chain(self.best.clone());
        let metadata = record.chain(position.to_metadata()).collect();
        publish(hetr, [variables, trained], &path, position.step, metadata)?;
        if self.lock.is_some() {
            self.remove_old(position.step)?;
        }
        Ok(path)
    }

    /// Removes all but the last checkpoints up to `step`, and the best weights that none of those
    /// names. One file too many is no reason to stop training.
    fn remove_old(&self, step: u64) -> Result<()> {
        let sound = |&step: &u64| Some((step, open(&self.path(step)).ok()?.0.metadata?));
        let steps = steps_in(&self.folder)?;
        let mut sound = Vec::from_iter(steps.iter().filter_map(sound));
        let kept = sound.partition_point(|&(other, _)| other > step).saturating_add(self.keep);
        for (old, _) in sound.split_off(kept.min(sound.len())) {
            _ = fs::remove_file(self.path(old));
        }
        let is_named = |best| sound.iter().any(|(_, metadata)| best_step(metadata) == Some(best));
        let names = at(&self.folder, names_in)?;
        let all = names.iter().filter_map(|name| number_of(BEST, name));
        for old in all.filter(|&best| best <= step && !is_named(best)) {
            _ = fs::remove_file(self.best_path(old));
        }
        Ok(())
    }

    /// Publishes `weights` as the best so far, for later checkpoints to name. Earlier ones keep
    /// theirs, so whichever is resumed finds the best of its own time.
    pub fn save_best(
        &self,
        hetr: &Transformer,
        weights: &[Tensor<'_>],
        trained: &[Tensor<'_>],
        step: u64,
    ) -> Result<()> {
        publish(hetr, [weights, trained], &self.best_path(step), step, Metadata::new())
    }

    /// Finds out now, and not at the end of the run, whether the best weights are still there.
    pub fn check_best(&self, hetr: &Transformer, step: u64) -> Result<()> {
        let path = self.best_path(step);
        let check = || match path.exists() {
            true => Source::open(&path).map(drop),
            false => at(&path, |_| refuse("the checkpoint's best weights are missing")),
        };
        hetr.shared.session()?.on_first_rank("looking for the best weights", check)
    }

    /// The file of the weights that were the best at `step`.
    pub fn best_path(&self, step: u64) -> PathBuf {
        self.folder.join(numbered(BEST, step))
    }

    /// Has all later checkpoints record that their run began with `origin`.
    pub fn start_from(&mut self, origin: &Origin) {
        self.origin = origin.record(&Metadata::new());
    }

    /// The newest checkpoint, if there is one.
    pub fn newest(&self, hetr: &Transformer) -> Result<Option<Newest>> {
        let mut session = hetr.shared.session()?;
        let steps = session.on_first_rank("looking for a checkpoint", || steps_in(&self.folder))?;
        Ok(steps.split_first().map(|(&step, older)| Newest { step, older: older.into() }))
    }

    /// Loads the newest checkpoint, which must hold exactly these variables, and be of a run that was
    /// `given` the same. It never falls back to an older one by itself, because that would lose work
    /// without a word.
    pub fn resume(
        &mut self,
        hetr: &Transformer,
        variables: &[Tensor<'_>],
        Newest { step, older }: &Newest,
        given: Option<(&Origin, &Position)>,
    ) -> Result<Position> {
        let (path, shown) = (self.path(*step), self.shown(*step));
        let load = |session: &mut Session| {
            let (source, position) = open(&path)?;
            if let (Some((origin, start)), Some(metadata)) = (given, &source.metadata) {
                let best = best_step(metadata).map(|step| self.best_path(step));
                let best = best.and_then(|path| Source::open(&path).ok()?.metadata);
                let differences = origin.differences(start, &position, metadata, best.as_ref());
                if !differences.is_empty() {
                    return Err(Error::OtherRun { path: shown, differences });
                }
                self.origin = origin.record(metadata);
            }
            self.best = source.metadata.clone().unwrap_or_default();
            self.best.retain(|key, _| key.starts_with("best."));
            source.load(session, variables, Match::Exact)?;
            Ok(position)
        };
        hetr.shared.session()?.together("resuming", load).map_err(|error| match error {
            Error::File { path, problem } => {
                let instead = match Vec::from_iter(older.iter().copied().map(file_name))[..] {
                    [] => "start afresh; there is no older checkpoint".into(),
                    ref names => format!("fall back on the older {}", names.join(", ")),
                };
                Error::File { path, problem: format!("{problem}. Move it away to {instead}") }
            }
            Error::OtherModel { path, mismatches, .. } => {
                Error::OtherModel { path, mismatches, is_resuming: true }
            }
            other => other,
        })
    }

    /// The checkpoint of `step`, in the folder as the user wrote it.
    pub fn shown(&self, step: u64) -> PathBuf {
        self.given.join(file_name(step))
    }

    fn path(&self, step: u64) -> PathBuf {
        self.folder.join(file_name(step))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Closing is not enough while a process that another thread is starting shares the file.
        self.lock.iter().for_each(|lock| _ = lock.unlock());
    }
}

/// Without the lock, two jobs could write to one folder and remove each other's checkpoints.
fn take(lock: &File) -> io::Result<()> {
    match lock.try_lock() {
        Ok(()) => Ok(()),
        Err(TryLockError::WouldBlock) => {
            refuse("another job is using this folder for its checkpoints")
        }
        Err(TryLockError::Error(error)) => refuse(format!(
            "it cannot be locked against other jobs: {error}. Keep checkpoints on a file system that \
             has locks; Lustre needs the mount option `flock`"
        )),
    }
}

fn open(path: &Path) -> Result<(Source<'_>, Position)> {
    let source = Source::open(path)?;
    match source.metadata.as_ref().and_then(Position::from_metadata) {
        Some(position) => Ok((source, position)),
        None => at(path, |_| refuse("it holds no position in training to resume from")),
    }
}

/// Writes `variables` unless one of the `trained` ones is not finite.
fn publish(
    hetr: &Transformer,
    [variables, trained]: [&[Tensor<'_>]; 2],
    path: &Path,
    step: u64,
    metadata: Metadata,
) -> Result<()> {
    let trained = Vec::from_iter(trained.iter().map(|variable| variable.name()));
    let approve = |overflowed: &[String]| {
        check_finite(&trained, overflowed, &format!("step {step} was not saved"))
    };
    save(&mut *hetr.shared.session()?, variables, path, metadata, approve)
}

fn best_step(metadata: &Metadata) -> Option<u64> {
    metadata.get(BEST_STEP)?.parse().ok()
}

fn numbered(kind: &str, step: u64) -> String {
    format!("{kind}-{step:08}.safetensors")
}

fn number_of(kind: &str, name: &str) -> Option<u64> {
    let step = name.split_once('-')?.1.strip_suffix(".safetensors")?.parse().ok()?;
    (numbered(kind, step) == name).then_some(step)
}

fn file_name(step: u64) -> String {
    numbered(STEP, step)
}

fn step_of(name: &str) -> Option<u64> {
    number_of(STEP, name)
}

fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
    fs::read_dir(folder)?.map(|entry| entry.map(name)).collect()
}

/// The steps that have a checkpoint, the newest first.
fn steps_in(folder: &Path) -> Result<Vec<u64>> {
    let names = at(folder, |folder| match names_in(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        names => names,
    })?;
    let mut steps: Vec<_> = names.iter().filter_map(|name| step_of(name)).collect();
    steps.sort_by(|a, b| b.cmp(a));
    Ok(steps)
}

#[cfg(test)]
mod tests;
