//! Moving variables between their devices and a file. Only the shards of nodes pass through the driver.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use hetr_graph::{Function, SourceOpId};
use hetr_launcher::Request;
use hetr_launcher::files::{self, Access, Digest, Slice};
use hetr_passes::{Home, Homes};

use super::Session;
use super::variables::shards;
use crate::compile::check_variable;
use crate::{DType, Device, Error, Result};

/// The name of a variable that has a home, and where it starts in a file.
pub type Stored<'a> = (&'a str, u64);

impl Session {
    /// Checks that the variable of this name, if there is one, has this type.
    pub fn check_type(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<()> {
        let held = match (self.homes.get(name), self.waiting.get(name)) {
            (Some(home), _) => (home.ty.dtype, home.ty.shape()),
            (None, Some(value)) => (value.dtype(), value.shape().to_vec()),
            (None, None) => return Ok(()),
        };
        check_variable(name, (held.0, &held.1), (dtype, shape))
    }

    pub fn is_resident(&self, name: &str) -> bool {
        self.resident.contains(name)
    }

    pub fn has_value(&self, name: &str) -> bool {
        self.is_resident(name) || self.waiting.contains_key(name)
    }

    /// Gives those of these variables of `function` that have a home their first values there.
    pub fn initialise<'a>(
        &mut self,
        function: &Function,
        variables: impl Iterator<Item = (&'a str, SourceOpId)>,
    ) -> Result<()> {
        // A home may have been fixed by another graph, whose source ops mean nothing in this one.
        let homes: Homes = variables
            .filter_map(|(name, source_op)| {
                Some((name.into(), Home { source_op, ..self.homes.get(name)?.clone() }))
            })
            .collect();
        if homes.is_empty() {
            return Ok(());
        }
        self.start([])?;
        self.settle(&homes, function)
    }

    /// Has each device write, verify or load its slices of `variables`, and returns the digest of
    /// each whole variable. `path` is absolute, and errors call the file `shown`.
    pub fn transfer(
        &mut self,
        access: Access,
        variables: &[Stored<'_>],
        (path, shown): (&Path, &Path),
    ) -> Result<Vec<Digest>> {
        let failed = |problem| Error::File { path: shown.into(), problem };
        if variables.is_empty() {
            return Ok(Vec::new());
        }
        if path.to_str().is_none() && !self.config.method.keeps_files() {
            return Err(failed("a path that is sent to servers must be UTF-8".into()));
        }
        if access == Access::Verify {
            self.start([])?;
        }

        // With each slice goes its variable and its box, which its replicas have too.
        let mut work: BTreeMap<Device, (Vec<Slice>, Vec<_>)> = BTreeMap::new();
        for (index, &(name, offset)) in variables.iter().enumerate() {
            let home = &self.homes[name];
            for (member, slot, region) in shards(name, home) {
                // Every replica verifies, so that none first finds the file missing when it loads.
                if access != Access::Save || home.placement.is_first_replica(member) {
                    let (dtype, shape) = (home.ty.dtype, home.ty.shape());
                    let (slices, owners) =
                        work.entry(home.placement.mesh.devices[member].clone()).or_default();
                    owners.push((index, region.clone()));
                    slices.push(Slice { slot, region, dtype, shape, offset, is_mapped: false });
                }
            }
        }
        let requests = work.iter_mut().map(|(device, (slices, _))| {
            let slices = std::mem::take(slices);
            (
                device,
                Request::File(files::Request {
                    path: path.into(),
                    access,
                    slices,
                    wants_digests: true,
                }),
            )
        });
        let replies = self.call(requests.collect(), None).map_err(|error| match error {
            Error::Backend { device, problem } => failed(format!("{problem}, on {device}")),
            other => other,
        })?;

        let (mut wholes, mut seen) = (vec![Digest::default(); variables.len()], HashMap::new());
        for ((device, (_, owners)), reply) in work.iter().zip(replies) {
            for (owner @ (index, _), part) in owners.iter().zip(Digest::all_in(&reply)) {
                match seen.insert(owner, (device, part)) {
                    None => {
                        wholes[*index].crc ^= part.crc;
                        wholes[*index].has_overflowed |= part.has_overflowed;
                    }
                    Some((other, theirs)) if theirs != part => {
                        return Err(failed(format!(
                            "{other} and {device} find different values of {:?} in it; all \
                             devices must see the same file",
                            variables[*index].0
                        )));
                    }
                    Some(_) => {}
                }
            }
        }
        Ok(wholes)
    }

    /// Loads variables that were just verified to have these digests. If that fails half-way, some
    /// shards are old and some new, so the session ends.
    pub fn load_verified(
        &mut self,
        variables: &[Stored<'_>],
        digests: &[Digest],
        (path, shown): (&Path, &Path),
    ) -> Result<()> {
        let error = match self.transfer(Access::Load, variables, (path, shown)) {
            Ok(loaded) if loaded == digests => {
                for &(name, _) in variables {
                    self.waiting.remove(name);
                    self.resident.insert(name.into());
                }
                return Ok(());
            }
            Ok(_) => Error::File { path: shown.into(), problem: "it changed while loading".into() },
            Err(error) => error,
        };
        if variables.iter().any(|(name, _)| self.is_resident(name)) {
            self.end(error.clone());
        }
        Err(error)
    }
}
