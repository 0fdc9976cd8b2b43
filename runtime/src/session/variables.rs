//! Giving variables their values, and reading them back.

use std::ops::Range;
use std::sync::Arc;

use hetr_graph::program::VariableSlot;
use hetr_graph::{Array, Devices, Function, Hint, Op, Region, SourceOpId};
use hetr_launcher::Request;
use hetr_passes::{Home, Homes};

use super::Session;
use crate::Result;
use crate::compile::{Compiled, check_variable};

/// The member, slot and box of each shard of a variable.
pub fn shards<'a>(
    name: &'a str,
    home: &'a Home,
) -> impl Iterator<Item = (usize, VariableSlot, Region)> + 'a {
    (0..home.placement.mesh.devices.len()).map(move |member| {
        let region = home.placement.region(member);
        let bytes = region.iter().map(Range::len).product::<usize>() * home.ty.dtype.size();
        (member, VariableSlot { name: name.into(), bytes }, region)
    })
}

impl Session {
    /// Puts these variables on their devices: the value that waits, or else the first value, which
    /// is computed in place so that no one ever holds all of a sharded variable.
    pub(super) fn settle(&mut self, homes: &Homes, function: &Function) -> Result<()> {
        for name in homes.keys() {
            if let Some(value) = self.waiting.remove(name) {
                self.write(name, &value)
                    .inspect_err(|_| _ = self.waiting.insert(name.clone(), value))?;
            }
        }
        self.load_stored(homes, function)?;
        if let Some(initialiser) = self.initialiser(homes, function)?.map(Arc::new) {
            self.execute(&[(&initialiser, &[])])?;
            self.resident.extend(initialiser.homes.keys().cloned());
        }
        Ok(())
    }

    /// Gives these variables of `function` their first values again.
    pub fn reset(&mut self, homes: &Homes, function: &Function) -> Result<()> {
        self.waiting.retain(|name, _| !homes.contains_key(name));
        let mut placed = homes.clone();
        placed.retain(|name, _| self.resident.remove(name));
        self.settle(&placed, function)
    }

    /// The plan that gives first values to those of these variables that have none, here or in a
    /// file, if there are any.
    pub(super) fn initialiser(
        &self,
        homes: &Homes,
        function: &Function,
    ) -> Result<Option<Compiled>> {
        let mut fresh = homes.clone();
        fresh.retain(|name, home| {
            !self.has_value(name) && function.stored(home.source_op).is_none()
        });
        if fresh.is_empty() {
            return Ok(None);
        }
        let module =
            function.initialiser(&fresh.values().map(|home| home.source_op).collect::<Vec<_>>())?;
        let mut hints = vec![Hint::default(); module.source_ops.len()];
        for Home { source_op, placement, .. } in fresh.values() {
            hints[source_op.index()].devices =
                Some(Arc::new(Devices::of_mesh(placement.mesh.clone())));
        }
        self.config.compile(&module, &hints, &fresh).map(Some)
    }

    pub(super) fn read(&mut self, name: &str) -> Result<Array> {
        let home = self.homes[name].clone();
        let wanted: Vec<_> = shards(name, &home)
            .filter(|(member, ..)| home.placement.is_first_replica(*member))
            .collect();
        let requests = wanted.iter().map(|(member, slot, _)| {
            (&home.placement.mesh.devices[*member], Request::Read(slot.clone()))
        });
        let mut value = Array::zeros(home.ty.dtype, home.ty.shape());
        for ((_, _, region), bytes) in wanted.iter().zip(self.call(requests.collect(), None)?) {
            value.write_region(region, &bytes);
        }
        Ok(value)
    }

    fn write(&mut self, name: &str, value: &Array) -> Result<()> {
        let home = self.homes[name].clone();
        let request = |(member, slot, region): (usize, _, Region)| {
            (
                &home.placement.mesh.devices[member],
                Request::Write(slot, value.region(&region).bytes().to_vec().into()),
            )
        };
        self.call(shards(name, &home).map(request).collect(), None)?;
        self.resident.insert(name.into());
        Ok(())
    }

    /// The value of a variable, if it has one yet.
    pub fn get(&mut self, name: &str) -> Result<Option<Array>> {
        match self.resident.contains(name) {
            true => self.read(name).map(Some),
            false => Ok(self.waiting.get(name).cloned()),
        }
    }

    /// The first value of a variable of `function`. It fixes no home: that is for the first real
    /// use.
    pub fn first_value(&mut self, function: &Function, variable: SourceOpId) -> Result<Array> {
        let module = function.first_value(variable)?;
        if let Some(Op::Constant(constant)) = module.nodes.first().map(|node| &node.op)
            && function.stored(variable).is_some()
        {
            return Ok((*constant.value).clone());
        }
        let hinted = module.hints()[variable.index()]
            .devices
            .as_ref()
            .and_then(|group| group.iter().next().cloned());
        let device =
            self.devices.first().cloned().or(hinted).unwrap_or(self.config.default_device.clone());
        let hint = Hint { devices: Some(Arc::new(device.clone().into())), ..Hint::default() };
        let compiled =
            self.config.compile(&module, &vec![hint; module.source_ops.len()], &Homes::new())?;
        self.start([device])?;
        Ok(self.execute(&[(&Arc::new(compiled), &[])])?.remove(0).remove(0))
    }

    pub fn set(&mut self, name: &str, value: Array) -> Result<()> {
        if let Some(Home { ty, .. }) = self.homes.get(name) {
            check_variable(name, (ty.dtype, &ty.shape()), (value.dtype(), value.shape()))?;
        }
        if self.resident.contains(name) {
            return self.write(name, &value);
        }
        self.waiting.insert(name.into(), value);
        Ok(())
    }
}
