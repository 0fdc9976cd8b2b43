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
enum Message {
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
        self.all_gather(doing, ()).map(drop)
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
        replicas::compare(&self.all_gather(doing, checksums)?)
            .inspect_err(|_| self.has_refused = true)
    }

    /// What each rank passes as `own`, if all are `doing` the same.
    pub fn all_gather<T: Serialize + DeserializeOwned>(
        &mut self,
        doing: impl FnOnce() -> String,
        own: T,
    ) -> Result<Vec<T>> {
        if !self.is_spmd() {
            return Ok(vec![own]);
        }
        let all =
            self.exchange(Message::Doing(doing(), postcard::to_stdvec(&own).map_err(garbled)?))?;
        all.iter().map(|told| postcard::from_bytes(told).map_err(garbled)).collect()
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
        let is_first = !self.is_spmd() || crate::rank() == 0;
        let own = self.in_step(|_| is_first.then(work).transpose())?;
        Ok(self.all_gather(|| doing.into(), own)?.swap_remove(0).expect("rank 0 has done it"))
    }

    /// Tells the other ranks of an error here, unless they know.
    pub fn refuse(&mut self, error: &Error) {
        if self.is_spmd() && !self.has_refused && self.ended.is_none() {
            let _ = self.exchange(Message::Refused(error.to_string()));
        }
    }

    /// Returns what each rank had to tell.
    fn exchange(&mut self, own: Message) -> Result<Vec<Vec<u8>>> {
        let Method::Ranks(ranks) = &self.config.method else { return Ok(Vec::new()) };
        let all = ranks.all_gather(postcard::to_stdvec(&own).expect("it is plain data"));
        let all = all.map_err(Error::from).inspect_err(|error| self.end(error.clone()))?;
        let mut doings = Vec::new();
        for (rank, message) in all.iter().enumerate() {
            match postcard::from_bytes(message).map_err(garbled)? {
                Message::Doing(doing, told) => doings.push((doing, told)),
                Message::Refused(cause) => {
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

fn garbled(error: postcard::Error) -> Error {
    Error::Internal(error.to_string())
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
                file.slices
                    .iter()
                    .for_each(|slice| (&slice.slot.name, slice.offset).hash(&mut hasher));
                format!("using a file to {:?}", file.access).to_lowercase()
            }
            _ => "using a plan".into(),
        };
    }
    format!("{doing} (hash {:016x})", hasher.finish())
}
