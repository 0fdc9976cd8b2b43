//! Variables whose values a front end keeps in memory of its own, as PyTorch does its parameters.

use hetr_graph::runs;
use hetr_launcher::{Loan, Request};

use super::Session;
use super::variables::shards;
use crate::compile::Compiled;
use crate::{Error, Result};

impl Session {
    /// Starts the job for `compiled`, so that its variables can be given values. The job also has
    /// the devices that only a later plan may use, since loans do not move to a larger one.
    pub fn start_for(&mut self, compiled: &Compiled) -> Result<()> {
        self.check_room(compiled)?;
        self.agree(|| format!("starting {}", compiled.name()))?;
        let division = &self.config.division;
        let all = compiled.devices.iter().chain(&division.devices).chain(&division.offload);
        self.start(Vec::from_iter(all.cloned()))
    }

    /// Gives a variable that has a home the row-major `value`. If it can, the one device of this
    /// process that holds the variable takes the `loan` of those bytes in place of a copy, and then
    /// it returns true. Either way an earlier loan ends.
    pub fn put(&mut self, name: &str, value: &[u8], loan: Option<Loan>) -> Result<bool> {
        let home = self.home(name, value.len())?;
        self.agree(|| {
            format!("setting {name:?} to a value (hash {:08x})", crc32fast::hash(value))
        })?;
        let devices = &home.placement.mesh.devices;
        let mut own = Vec::from_iter(shards(name, &home));
        own.retain(|(member, ..)| self.is_driven_here(&devices[*member]));
        let is_alone =
            own.len() == 1 && !self.config.method.is_remote() && !self.is_read_together(name);
        let mut is_lent = false;
        for (member, slot, region) in own {
            let device = &devices[member];
            let loan = loan.filter(|_| is_alone && slot.bytes == value.len());
            if loan.is_some() || self.loans.remove(name) {
                is_lent = self.call_alone(device, Request::Lend(slot.clone(), loan))? == [1];
            }
            if is_lent {
                self.loans.insert(name.into());
                continue;
            }
            let (shape, mut shard) = (home.ty.shape(), Vec::with_capacity(slot.bytes));
            runs(&shape, home.ty.dtype.size(), &region)
                .for_each(|(whole, _)| shard.extend_from_slice(&value[whole]));
            self.call_alone(device, Request::Write(slot, shard.into()))?;
        }
        self.resident.insert(name.into());
        Ok(is_lent)
    }

    /// Copies a variable that has a value into `value`. If every rank has a copy, each reads its own.
    pub fn fetch(&mut self, name: &str, value: &mut [u8]) -> Result<()> {
        let home = self.home(name, value.len())?;
        let devices = &home.placement.mesh.devices;
        let whole = shards(name, &home).find(|(member, slot, _)| {
            slot.bytes == value.len() && self.is_driven_here(&devices[*member])
        });
        match whole.filter(|_| !self.is_read_together(name)) {
            Some((member, slot, _)) => {
                value.copy_from_slice(&self.call_alone(&devices[member], Request::Read(slot))?)
            }
            None => value.copy_from_slice(self.read(name)?.bytes()),
        }
        Ok(())
    }

    /// Of `variables`, those that are marked. If all ranks must read one together, any rank's mark
    /// counts.
    pub fn marked_anywhere(&mut self, variables: Vec<(String, bool)>) -> Result<Vec<String>> {
        let (joint, mut marked): (Vec<_>, Vec<_>) =
            variables.into_iter().partition(|(name, _)| self.is_read_together(name));
        if !joint.is_empty() {
            marked.extend(self.all_gather(|| "taking back weights".into(), joint)?.concat());
        }
        Ok(marked.into_iter().filter_map(|(name, is_marked)| is_marked.then_some(name)).collect())
    }

    /// Whether some rank has no copy of a variable, and so needs the others to read it.
    fn is_read_together(&self, name: &str) -> bool {
        let is_everywhere = |home: &hetr_passes::Home| {
            let copies = shards(name, home).filter(|(_, slot, _)| slot.bytes == home.ty.bytes());
            copies.count() == crate::ranks()
        };
        self.is_spmd() && !self.homes.get(name).is_some_and(is_everywhere)
    }

    fn home(&self, name: &str, bytes: usize) -> Result<hetr_passes::Home> {
        let home = self.homes.get(name).filter(|home| home.ty.bytes() == bytes).cloned();
        home.ok_or_else(|| Error::Internal(format!("{name:?} is no variable of {bytes} bytes")))
    }

    fn is_driven_here(&self, device: &crate::Device) -> bool {
        let rank = self.job.as_ref().and_then(|job| job.rank(device));
        !self.is_spmd() || rank == Some(crate::rank())
    }

    /// A request that no other rank hears of.
    fn call_alone(&mut self, device: &crate::Device, request: Request) -> Result<Vec<u8>> {
        let job = self.job.as_mut().ok_or(Error::Closed)?;
        let rank = job.rank(device).expect("the job has every device");
        match job.call_alone(rank, request) {
            Ok(Ok(reply)) => Ok(reply.into_vec()),
            Ok(Err(refusal)) => Err(super::refused(device, refusal, None)),
            Err(error) => {
                self.end(error.clone().into());
                Err(error.into())
            }
        }
    }
}
