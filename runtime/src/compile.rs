//! From a function to a plan, under a transformer's settings.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use hetr_graph::program::Capabilities;
use hetr_graph::{Binding, Function, Hint, Module, Op};
use hetr_launcher::Method;
use hetr_launcher::world::World;
use hetr_passes::auto::representatives;
use hetr_passes::{Homes, Part, Placed, device_assign, prepare};

use crate::config::Config;
use crate::{Device, DeviceKind, Error, Result};

/// A plan that can be run.
#[derive(Debug)]
pub struct Compiled {
    /// What children know it by.
    pub id: u64,
    /// In a rank, it has only that rank's part.
    pub plan: hetr_passes::Plan,
    /// The devices that it uses, in order.
    pub devices: Vec<Device>,
    /// In a rank, a hash of the placed graph, by which ranks know that they agree.
    pub hash: Option<u64>,
    /// The variables that it uses.
    pub homes: Homes,
    /// Whether a call can be given up, and then changes nothing.
    pub is_interruptible: bool,
    /// Whether `plan` has only the parts that stand for all, because it may never run.
    is_sample: bool,
    all_parts: OnceLock<Vec<Part>>,
}

impl Config {
    /// The module for `binding`, with the hints of the placement file written in.
    pub fn bind(&self, function: &Function, binding: &Binding, homes: &Homes) -> Result<Module> {
        let mut module = function.bind(binding, self.precision)?;
        for node in &module.nodes {
            if let Op::Variable(variable) = &node.op
                && let Some(home) = homes.get(&variable.name)
            {
                check_variable(
                    &variable.name,
                    (home.ty.dtype, &home.ty.shape()),
                    (node.ty.dtype, &node.ty.shape()),
                )?;
            }
        }
        if let Some((path, file)) = &self.placement {
            file.write_hints(&mut module)
                .map_err(|error| Error::Placement { path: path.clone(), error })?;
            if self.division.devices.is_empty() {
                function.spread_hints(&mut module);
            }
        }
        Ok(module)
    }

    /// Between the CPUs of a host a transfer is work for the same cores, so only a network or the
    /// links between accelerators are worth hiding.
    fn overlaps(&self, devices: &[Device]) -> Result<bool> {
        let is_spread = match &self.method {
            Method::Threads => false,
            Method::Servers(cluster) => {
                let layout = cluster.layout(devices);
                cluster.attach.is_some() || layout.iter().any(|(host, _)| *host != layout[0].0)
            }
            Method::Nodes(_) => {
                self.method.hosts(devices)?.windows(2).any(|pair| pair[0] != pair[1])
            }
            Method::Ranks(_) => {
                let (_, here) = World::join()?.member().local_place();
                here < crate::ranks()
            }
        };
        let accelerators = devices.iter().filter(|device| device.is_accelerator()).count();
        Ok(self.overlap.unwrap_or(is_spread || accelerators > 1) && devices.len() > 1)
    }

    pub fn compile(&self, module: &Module, hints: &[Hint], homes: &Homes) -> Result<Compiled> {
        self.compile_assigned(&self.assign(module, hints, homes))
    }

    pub fn assign(&self, module: &Module, hints: &[Hint], homes: &Homes) -> Placed {
        device_assign(&prepare(module, hints), hints, &self.default_device, homes, &of_kind)
    }

    pub fn compile_assigned(&self, assigned: &Placed) -> Result<Compiled> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let devices = Vec::from_iter(assigned.devices());
        let described = self
            .machine
            .as_ref()
            .filter(|machine| machine.is_described && !matches!(self.method, Method::Ranks(_)));
        let mut targets = targets(
            &described.map_or(devices.clone(), |machine| representatives(assigned, machine)),
        )?;
        let is_sample = targets.len() < devices.len();
        let (mut hash, overlaps) = (None, self.overlaps(&devices)?);
        if let Method::Ranks(ranks) = &self.method {
            let own = ranks.assign(&devices)?.swap_remove(crate::rank());
            targets.retain(|(_, device)| *device == own);
            hash = Some(assigned.fingerprint() ^ u64::from(overlaps));
        }
        // Only a CPU of this process hears of it, and a codec would remember what was sent after it.
        let is_interruptible = self.interrupt.is_some()
            && !overlaps
            && !self.method.is_remote()
            && !devices.iter().any(Device::is_accelerator)
            && self.compress.is_none()
            && self.placement.is_none();
        let plan = match is_interruptible {
            true => hetr_passes::Plan::interruptible(assigned, targets),
            false => hetr_passes::Plan::new(assigned, targets, overlaps),
        };
        let (plan, all_parts) = (plan.map_err(Error::Internal)?, OnceLock::new());
        let (id, homes) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), assigned.homes());
        Ok(Compiled { id, plan, devices, hash, homes, is_interruptible, is_sample, all_parts })
    }
}

impl Compiled {
    /// What ranks call it when they compare notes.
    pub fn name(&self) -> String {
        let ops = self.plan.placed.module.nodes.len();
        format!("a plan of {ops} ops with the hash {:016x}", self.hash.unwrap_or_default())
    }

    /// What an error calls it if no one lived to name the op.
    pub fn purpose(&self) -> String {
        let module = &self.plan.placed.module;
        let name = |&id| {
            format!(
                "the computation of {}",
                module.source_ops[module[id].origin.source_op.index()].name
            )
        };
        module.results.first().map_or("an update of variables".into(), name)
    }

    /// The part of `device`, if this process has compiled it.
    pub fn part(&self, device: &Device) -> Option<&Part> {
        let parts = if self.is_sample { self.all_parts() } else { &self.plan.parts };
        Some(&parts[parts.binary_search_by_key(&device, |part| &part.device).ok()?])
    }

    /// The parts whose costs are shown and checked.
    pub fn shown_parts(&self) -> &[Part] {
        if self.is_sample { &self.plan.parts } else { self.all_parts() }
    }

    /// The part of every device. A rank compiles those of the others only when it is asked for them.
    pub fn all_parts(&self) -> &[Part] {
        if self.plan.parts.len() == self.devices.len() {
            return &self.plan.parts;
        }
        let all = || {
            let targets = targets(&self.devices).expect("compiling has asked too");
            Part::all(&self.plan.placed, targets, self.plan.overlaps)
        };
        self.all_parts.get_or_init(all)
    }
}

fn targets(devices: &[Device]) -> Result<Vec<(Capabilities, Device)>> {
    devices.iter().map(|device| Ok((capabilities(device)?, device.clone()))).collect()
}

pub(crate) fn capabilities(device: &Device) -> Result<Capabilities> {
    hetr_backends::capabilities(device.kind())
        .map_err(|error| Error::Backend { device: device.clone(), problem: error.to_string() })
}

/// If this build has a back end for it.
pub(crate) fn of_kind(kind: DeviceKind) -> Option<Capabilities> {
    hetr_backends::capabilities(kind).ok()
}

/// Variables are shared by name, also between graphs, so all who use a name must agree on its type.
pub(crate) fn check_variable(
    name: &str,
    held: (crate::DType, &[usize]),
    used: (crate::DType, &[usize]),
) -> Result<()> {
    if held == used {
        return Ok(());
    }
    let problem = format!(
        "is {}{:?} here, but the variable of that name is {}{:?}",
        used.0, used.1, held.0, held.1
    );
    Err(Error::Tensor { name: name.into(), problem })
}
