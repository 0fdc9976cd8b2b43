//! Reading variables from a file. Everything is compared and verified before the first changes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use hetr_graph::{Array, Kind};
use hetr_io::checksums::{self, Format};
use hetr_io::convert::{convert, misfit};
use hetr_io::safetensors::{self, Metadata};
use hetr_io::{Archive, refuse};
use hetr_launcher::files::Access;
use indexmap::{IndexMap, IndexSet};

use super::origin;
use super::{Checkpoints, Mismatch, Variable, by_name};
use crate::error::at;
use crate::session::Session;
use crate::{DType, Error, Graph, Result, Tensor};

/// How closely a file must fit the variables.
#[derive(Clone, Copy, PartialEq)]
pub enum Match {
    /// It may hold more, hold floats of other dtypes, and lack the random counter.
    Loose,
    /// It holds these variables and nothing else.
    Exact,
}

/// An open file of variables.
pub struct Source<'a> {
    path: &'a Path,
    archive: Archive,
    /// If it is a checkpoint, and so has checksums.
    pub metadata: Option<Metadata>,
    /// The arrays that the driver has read.
    arrays: HashMap<String, Array>,
}

/// The state that holds what rounding to f16 or bf16 took from a variable. The two add up to its
/// master weight. Unlike a copy in f32 this starts at zero, so loading the variable needs no care.
pub const RESIDUAL: &str = "residual";

/// The weight whose residual the variable `name` is, if it is one.
pub fn owner_of_residual(name: &str, is_weight: impl Fn(&str) -> bool) -> Option<&str> {
    let scope = name.strip_suffix(RESIDUAL)?.strip_suffix('.')?;
    scope.match_indices('.').map(|(dot, _)| &scope[dot + 1..]).find(|name| is_weight(name))
}

type Crcs = BTreeMap<String, u32>;

/// Release 0.1.0 took some buffers of ONNX models for weights, and missed some weights. So where
/// both sides have the same optimizer, its state for a variable may be on one side alone.
fn leave_out_unshared_state(
    variables: &mut IndexMap<String, Variable<'_>>,
    names: &mut IndexSet<String>,
) {
    // State is called `OPTIMIZER.VARIABLE.STATE`.
    let owner = |name: &str| {
        let (owner, _) = name.split_once('.')?.1.rsplit_once('.')?;
        variables.contains_key(owner).then(|| owner.to_owned())
    };
    if !names.iter().any(|name| variables.contains_key(name) && owner(name).is_some()) {
        return;
    }
    let stored: IndexSet<_> = names.iter().filter_map(|name| owner(name)).collect();
    let trained: IndexSet<_> = variables.keys().filter_map(|name| owner(name)).collect();
    let unshared: IndexSet<_> = stored.symmetric_difference(&trained).cloned().collect();
    let is_unshared = |name: &&String| owner(name).is_some_and(|owner| unshared.contains(&owner));
    let left_out: HashSet<_> =
        names.iter().chain(variables.keys()).filter(is_unshared).cloned().collect();
    if !unshared.is_empty() {
        hetr_comm::warn!("only one of this run and its checkpoint trains {unshared:?}");
    }
    names.retain(|name| !left_out.contains(name));
    variables.retain(|name, _| !left_out.contains(name));
}

/// The dtype, if hetr has it, and the shape.
type Type = (Option<DType>, Vec<usize>);

impl<'a> Source<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let archive = at(path, Archive::open)?;
        let metadata = match &archive {
            Archive::Safetensors(reader) => {
                at(path, |_| Format::Checkpoint.check_header(&reader.header))?.cloned()
            }
            Archive::Npz(_) => None,
        };
        Ok(Self { path, archive, metadata, arrays: HashMap::new() })
    }

    /// `path`, or the newest checkpoint in it if it is a folder.
    pub fn file_for(path: &Path) -> Result<PathBuf> {
        match path.is_dir().then(|| Checkpoints::new(path).latest()).transpose()? {
            Some(None) => at(path, |_| refuse("it is a folder with no checkpoint in it")),
            newest => Ok(newest.flatten().unwrap_or(path.into())),
        }
    }

    /// The CRC-32 that each of `variables` would have after loading. It changes none.
    pub fn checksums(mut self, variables: &[Tensor<'_>]) -> Result<Crcs> {
        let variables = self.select(by_name(None, variables)?, Match::Loose)?;
        let crc = |(name, variable): (String, Variable<'_>)| {
            let crc = crc32fast::hash(self.take(&name, variable.dtype)?.bytes());
            Ok((name, crc))
        };
        variables.into_iter().map(crc).collect()
    }

    /// Those of `variables` that are to be loaded, if the file fits them.
    fn select<'g>(
        &mut self,
        mut variables: IndexMap<String, Variable<'g>>,
        matching: Match,
    ) -> Result<IndexMap<String, Variable<'g>>> {
        let mut names = IndexSet::from_iter(self.archive.names());
        self.separate(&variables, &mut names)?;
        if matching == Match::Exact && self.metadata.as_ref().is_some_and(origin::is_unrecorded) {
            leave_out_unshared_state(&mut variables, &mut names);
        }
        // Without its residual, a weight is its own master weight.
        let is_low_precision = |name: &str| {
            variables.get(name).is_some_and(|variable| variable.dtype.is_low_precision())
        };
        let is_residual = |name: &str| owner_of_residual(name, is_low_precision).is_some();
        let absent = variables.iter().filter(|(name, variable)| {
            !names.contains(*name) && (variable.tensor.is_counter() || is_residual(name))
        });
        let absent: HashSet<_> = absent.map(|(name, _)| name.clone()).collect();
        variables.retain(|name, _| !absent.contains(name));
        for (name, variable) in variables.iter().filter(|(name, _)| names.contains(*name)) {
            // A .npz has no index of types, and other integers are refused by their values too.
            let is_int = |dtype: DType| dtype.kind() == Kind::Int;
            let is_other_int =
                |dtype| dtype != variable.dtype && is_int(dtype) && is_int(variable.dtype);
            if matches!(self.archive, Archive::Npz(_))
                || self.type_of(name).0.0.is_some_and(is_other_int)
            {
                self.read(name)?;
            }
        }
        self.compare(&variables, &names, matching).map(|()| variables)
    }

    /// A file that was trained while an exporter's merged weights were still one has only the
    /// originals. Each then also stands for its copies, and so does the optimizer's state for it.
    fn separate(
        &mut self,
        variables: &IndexMap<String, Variable<'_>>,
        names: &mut IndexSet<String>,
    ) -> Result<()> {
        let graph = variables.first().map(|(_, variable)| variable.tensor.graph());
        let pairs = graph.map(Graph::separated).unwrap_or_default();
        if pairs.iter().any(|[copy, _]| names.contains(copy)) {
            return Ok(());
        }
        for name in variables.keys() {
            let stored = pairs.iter().find_map(|[copy, original]| match name.split_once('.') {
                _ if name == copy => Some(original.clone()),
                Some((optimizer, rest)) => {
                    let state = rest.strip_prefix(copy)?.strip_prefix('.')?;
                    Some(format!("{optimizer}.{original}.{state}"))
                }
                None => None,
            });
            if let Some(stored) = stored.filter(|stored| names.contains(stored))
                && names.insert(name.clone())
            {
                self.read(&stored)?;
                self.arrays.insert(name.clone(), self.arrays[&stored].clone());
            }
        }
        Ok(())
    }

    /// Returns the CRC-32 of each variable.
    pub fn load(
        mut self,
        session: &mut Session,
        variables: &[Tensor<'_>],
        matching: Match,
    ) -> Result<Crcs> {
        let variables = self.select(by_name(Some(session), variables)?, matching)?;
        let (mut placed, mut read) = (Vec::new(), Vec::new());
        for (name, variable) in &variables {
            match self.offset(name, variable.dtype).filter(|_| session.homes.contains_key(name)) {
                Some(offset) => placed.push((name.as_str(), offset)),
                None => read.push((name, self.take(name, variable.dtype)?)),
            }
        }

        let absolute = at(self.path, |path| std::path::absolute(path))?;
        let digests = session.transfer(Access::Verify, &placed, (&absolute, self.path))?;
        if let (Archive::Safetensors(reader), false) = (&self.archive, placed.is_empty()) {
            at(self.path, |path| reader.check_still_at(path))?;
        }
        for ((name, _), digest) in placed.iter().zip(&digests) {
            self.check(name, || digest.crc)?;
        }
        session.load_verified(&placed, &digests, (&absolute, self.path))?;
        let placed =
            placed.iter().zip(digests).map(|(&(name, _), digest)| (name.into(), digest.crc));
        let mut crcs: Crcs = placed.collect();
        for (name, array) in read {
            crcs.insert(name.clone(), crc32fast::hash(array.bytes()));
            session.set(name, array)?;
        }
        Ok(crcs)
    }

    /// An array as `dtype`, if all its values fit that.
    fn take(&mut self, name: &str, dtype: DType) -> Result<Array> {
        self.read(name)?;
        let array = self.arrays.remove(name).expect("it has been read");
        at(self.path, |_| convert(name, array, dtype).or_else(refuse))
    }

    /// Reads an array in the driver, unless it has been.
    fn read(&mut self, name: &str) -> Result<()> {
        if !self.arrays.contains_key(name) {
            let array = at(self.path, |_| self.archive.read(name))?;
            self.check(name, || crc32fast::hash(array.bytes()))?;
            self.arrays.insert(name.into(), array);
        }
        Ok(())
    }

    fn check(&self, name: &str, crc: impl FnOnce() -> u32) -> Result<()> {
        let Some(metadata) = &self.metadata else { return Ok(()) };
        at(self.path, |_| checksums::check_tensor(metadata, name, crc()))
    }

    /// Where devices can read an array, if it lies in the file as they hold it.
    fn offset(&self, name: &str, dtype: DType) -> Option<u64> {
        let Archive::Safetensors(reader) = &self.archive else { return None };
        let entry = reader.header.entries.get(name)?;
        (safetensors::dtype(entry) == Ok(dtype)).then(|| reader.offset(entry))
    }

    /// The type of an array, as far as it is known, and the same in words.
    fn type_of(&self, name: &str) -> (Type, String) {
        let (dtype, shape) = match (&self.archive, self.arrays.get(name)) {
            (_, Some(array)) => (Ok(array.dtype()), array.shape()),
            (Archive::Safetensors(reader), None) => {
                let entry = &reader.header.entries[name];
                (safetensors::dtype(entry), &entry.shape[..])
            }
            (Archive::Npz(_), None) => return ((None, Vec::new()), "an array".into()),
        };
        let code = dtype.as_ref().map_or_else(String::clone, DType::to_string);
        ((dtype.ok(), shape.to_vec()), format!("{code}{shape:?}"))
    }

    fn compare(
        &self,
        variables: &IndexMap<String, Variable<'_>>,
        names: &IndexSet<String>,
        matching: Match,
    ) -> Result<()> {
        let mut mismatches = Vec::new();
        for (name, Variable { dtype, shape, .. }) in variables {
            let converts = |from: DType| {
                matching == Match::Loose
                    && [from, *dtype].iter().all(|dtype| dtype.kind() == Kind::Float)
            };
            let stored = names.contains(name).then(|| self.type_of(name));
            if let Some(((Some(from), stored_shape), _)) = &stored
                && stored_shape == shape
                && (from == dtype || converts(*from))
            {
                continue;
            }
            let alike = self.arrays.get(name).filter(|array| array.dtype().kind() == dtype.kind());
            let misfit = alike.and_then(|array| misfit(array, *dtype));
            let stored = stored
                .map(|(_, ty)| misfit.iter().fold(ty, |ty, value| format!("{ty} with {value}")));
            let variable = Some(format!("{dtype}{shape:?}"));
            mismatches.push(Mismatch { name: name.clone(), variable, stored });
        }
        // What is missing is often there under another name.
        if matching == Match::Exact || mismatches.iter().any(|mismatch| mismatch.stored.is_none()) {
            for name in names
                .iter()
                .filter(|name| !variables.contains_key(*name) && *name != hetr_graph::RANDOM_STATE)
            {
                let stored = Some(self.type_of(name).1);
                mismatches.push(Mismatch { name: name.clone(), variable: None, stored });
            }
        }
        match mismatches.is_empty() {
            true => Ok(()),
            false => {
                Err(Error::OtherModel { path: self.path.into(), mismatches, is_resuming: false })
            }
        }
    }
}
