//! Keeping the ranks of one program in step. Before the children do anything, the ranks tell each
//! other what they are about to ask of them, so ranks that disagree get an error and not a hang or
//! a wrong answer. Under the other launchers, all of this does nothing.

use std::hash::{DefaultHasher, Hash, Hasher};

use hetr_launcher::world::World;
use hetr_launcher::{Method, Request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Session;
use super::replicas::{self, Checksum};
use crate::{Device, Error, LaunchError, Result};

#[derive(Serialize, Deserialize)]
enum Said {
    /// What it is doing, and what it has to tell.
    Doing(String, #[serde(with = "serde_bytes")] Vec<u8>),
    Refused(String),
}

impl Session {
    pub fn is_spmd(&self) -> bool {
        matches!(self.config.method, Method::Ranks(_))
    }

    /// The device of each rank, once `devices` have their ranks. Empty under the other launchers.
    pub(super) fn rank_mapping(&self, devices: &[Device]) -> Result<Vec<Device>> {
        let Method::Ranks(ranks) = &self.config.method else { return Ok(Vec::new()) };
        Ok(ranks.assign(devices)?)
    }

    /// Checks that all ranks are `doing` the same.
    pub(super) fn agree(&mut self, doing: impl FnOnce() -> String) -> Result<()> {
        if self.is_spmd() {
            self.confer(Said::Doing(doing(), Vec::new())).map(drop)
        } else {
            Ok(())
        }
    }

    /// The same for a call with inputs, whose `checksums` they compare too. If those differ, all get
    /// the error and the job goes on.
    pub(super) fn agree_on_inputs(
        &mut self,
        doing: impl FnOnce() -> String,
        checksums: Vec<Checksum>,
    ) -> Result<()> {
        if !self.is_spmd() {
            return Ok(());
        }
        let garbled = |error: postcard::Error| Error::Internal(error.to_string());
        let own = postcard::to_stdvec(&checksums).map_err(garbled)?;
        let all = self.confer(Said::Doing(doing(), own))?;
        let all = all.iter().map(|told| postcard::from_bytes(told)).collect::<Result<Vec<_>, _>>();
        replicas::compare(&all.map_err(garbled)?).inspect_err(|_| self.has_refused = true)
    }

    /// Runs `work`, which may fail on this rank alone, and ends with a request. If it does fail,
    /// the other ranks get an error for the same call.
    pub fn in_step<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.has_refused = false;
        work(self).inspect_err(|error| self.refuse(error))
    }

    /// The same, for work that may end in any way.
    pub fn together<T>(
        &mut self,
        doing: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let value = self.in_step(work)?;
        self.agree(|| doing.into()).map(|()| value)
    }

    /// Runs `work` on rank 0 alone, and gives its outcome to all.
    pub fn on_first_rank<T: Serialize + DeserializeOwned>(
        &mut self,
        doing: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if !self.is_spmd() {
            return work();
        }
        let garbled = |error: postcard::Error| Error::Internal(error.to_string());
        let told = |_: &mut Self| match crate::rank() {
            0 => postcard::to_stdvec(&work()?).map_err(garbled),
            _ => Ok(Vec::new()),
        };
        let told = self.in_step(told)?;
        postcard::from_bytes(&self.confer(Said::Doing(doing.into(), told))?[0]).map_err(garbled)
    }

    /// Tells the other ranks of an error here, unless they know.
    pub fn refuse(&mut self, error: &Error) {
        if self.is_spmd() && !self.has_refused && self.ended.is_none() {
            let _ = self.confer(Said::Refused(error.to_string()));
        }
    }

    /// Returns what each rank had to tell.
    fn confer(&mut self, own: Said) -> Result<Vec<Vec<u8>>> {
        let Method::Ranks(ranks) = &self.config.method else { return Ok(Vec::new()) };
        let all = ranks.all_gather(postcard::to_stdvec(&own).expect("it is plain data"));
        let all = all.map_err(Error::from).inspect_err(|error| self.end(error.clone()))?;
        let mut doings = Vec::new();
        for (rank, said) in all.iter().enumerate() {
            match postcard::from_bytes(said).map_err(|error| Error::Internal(error.to_string()))? {
                Said::Doing(doing, told) => doings.push((doing, told)),
                Said::Refused(cause) => {
                    self.has_refused = true;
                    let host = World::join()?.member().rank_infos()[rank].host.clone();
                    return Err(Error::Rank { rank, host, cause });
                }
            }
        }
        self.has_refused = false;
        let Some(rank) = doings.iter().position(|(doing, _)| *doing != doings[0].0) else {
            return Ok(doings.into_iter().map(|(_, told)| told).collect());
        };
        let error = Error::Launch(LaunchError::Ranks(format!(
            "all ranks must make the same calls with the same graph, shapes and settings, but rank 0 \
             is {} while rank {rank} is {}",
            doings[0].0, doings[rank].0
        )));
        self.end(error.clone());
        Err(error)
    }
}

/// What `requests` that involve no plan ask for, such that ranks can compare it.
pub(super) fn describe(requests: &[(&Device, Request)]) -> String {
    let (mut hasher, mut doing) = (DefaultHasher::new(), String::new());
    for (device, request) in requests {
        device.hash(&mut hasher);
        doing = match request {
            Request::Read(slot) => format!("reading {:?}", slot.name),
            Request::Write(slot, value) => {
                crc32fast::hash(value).hash(&mut hasher);
                format!("setting {:?} to a value", slot.name)
            }
            Request::File(file) => {
                file.slices.iter().for_each(|it| (&it.slot.name, it.offset).hash(&mut hasher));
                format!("using a file to {:?}", file.access).to_lowercase()
            }
            _ => "using a plan".into(),
        };
    }
    format!("{doing} (hash {:016x})", hasher.finish())
}
