//! The state behind a transformer: its job, its loaded programs, and where each variable's value
//! is.
//!
//! A job has a fixed set of devices. It starts with the first call, and if a later plan needs
//! another device, the variables are fetched and a larger job takes its place.

mod budget;
mod calls;
mod files;
mod host;
mod ranks;
mod replicas;
mod restart;
mod room;
mod stored;
mod variables;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use hetr_graph::{Array, Function, Type};
use hetr_launcher::signal::SIGINT;
use hetr_launcher::{Job, Method, Refusal, Reply, Request};
use hetr_passes::Homes;

pub use self::calls::Submitted;
use crate::checkpoint::origin::Values;
use crate::compile::{Compiled, check_variable};
use crate::config::Config;
use crate::results::Spare;
use crate::{Device, Devices, Error, LaunchError, Result};

pub struct Session {
    pub config: Config,
    /// The devices that some plan uses.
    pub devices: BTreeSet<Device>,
    /// Fixed by the first plan that uses the variable.
    pub homes: Homes,
    /// The most memory besides variables that any plan needs on each device.
    working: BTreeMap<Device, usize>,
    /// The variables whose values are on the devices.
    resident: BTreeSet<String>,
    /// Those of them that are in a front end's memory.
    loans: BTreeSet<String>,
    /// Values that wait here until their variable has a home in a running job.
    waiting: HashMap<String, Array>,
    /// What has been loaded from files since training last started.
    pub loaded: Values,
    job: Option<Job>,
    /// The plans whose programs each child holds. The variables of such a plan are resident.
    programs: HashMap<Device, HashMap<u64, Weak<Compiled>>>,
    /// Buffers for inputs and results, kept from call to call.
    buffers: Vec<Vec<u8>>,
    /// The arrays of the results that were dropped last.
    pub spare: Spare,
    /// Why nothing more can be done.
    ended: Option<Error>,
    /// Whether the ranks have last told each other of an error.
    has_refused: bool,
    /// Those of the inputs of the request that is being made, which ranks compare.
    checksums: Vec<replicas::Checksum>,
    /// How often it has been restarted. Plans of an earlier generation are void.
    pub generation: u32,
}

impl Session {
    pub fn new(config: Config) -> Self {
        let (devices, homes, working, resident, waiting, programs) = Default::default();
        Self {
            config,
            devices,
            homes,
            working,
            resident,
            loans: BTreeSet::new(),
            waiting,
            loaded: Values::default(),
            job: None,
            programs,
            buffers: Vec::new(),
            spare: Spare::default(),
            ended: None,
            has_refused: false,
            checksums: Vec::new(),
            generation: 0,
        }
    }

    pub fn check_open(&self) -> Result<()> {
        self.ended.clone().map_or(Ok(()), Err)
    }

    /// Stops the children. Every later call fails with `reason`, or with an earlier one.
    pub fn end(&mut self, reason: Error) {
        self.ended.get_or_insert(reason);
        self.job = None;
    }

    /// Refuses a plan that is over the budget, and otherwise fixes the homes of its variables.
    pub fn register(&mut self, compiled: &Compiled, function: &Function) -> Result<()> {
        for (name, home) in &compiled.homes {
            if let Some(value) = self.waiting.get(name) {
                check_variable(
                    name,
                    (value.dtype(), value.shape()),
                    (home.ty.dtype, &home.ty.shape()),
                )?;
            }
        }
        let mut devices = self.devices.clone();
        devices.extend(compiled.devices.iter().cloned());
        Job::check_size(devices.len())?;
        self.admit(compiled, function)?;
        self.devices = devices;
        self.homes.extend(compiled.homes.clone());
        Ok(())
    }

    fn is_loaded(&self, compiled: &Compiled) -> bool {
        let holds =
            |device| self.programs.get(device).is_some_and(|held| held.contains_key(&compiled.id));
        compiled.devices.iter().all(holds)
    }

    /// Makes sure that a job has every registered device and those of `extra`.
    fn start(&mut self, extra: impl IntoIterator<Item = Device>) -> Result<()> {
        let devices: BTreeSet<_> = self.devices.iter().cloned().chain(extra).collect();
        let devices = Vec::from_iter(devices);
        // A spare rank may bear the name of a device that has since been given to another.
        let mapping = self.rank_mapping(&devices)?;
        let is_in = |job: &Job, device| {
            job.rank(device)
                .is_some_and(|rank| mapping.get(rank).is_none_or(|mapped| mapped == device))
        };
        if self.job.as_ref().is_some_and(|job| devices.iter().all(|device| is_in(job, device))) {
            return Ok(());
        }
        if matches!(&self.config.method, Method::Servers(cluster) if cluster.attach.is_some())
            && self.job.is_some()
        {
            return Err(Error::Setting("servers that you started cannot take on another device; compile all computations before the first call".into()));
        }
        if !self.loans.is_empty() {
            return Err(Error::Setting(
                "this call needs a device that the first did not; list it in `devices`".into(),
            ));
        }
        let clear = if self.config.options.trusts_network { " on a trusted network" } else { "" };
        self.agree(|| format!("starting {}{clear}", Devices::new(mapping)))?;
        let names: Vec<_> = self.resident.iter().cloned().collect();
        let values = names.iter().map(|name| self.read(name)).collect::<Result<Vec<_>>>()?;
        self.waiting.extend(names.into_iter().zip(values));
        (self.job, self.resident, self.programs) = Default::default();
        self.job = Some(Job::start(&self.config.method, devices, self.config.options)?);
        Ok(())
    }

    /// The bytes that plans may use on each of `devices`, which have run one, if it has its own.
    pub fn memories(&mut self, devices: &[Device]) -> Result<HashMap<Device, Option<u64>>> {
        let answers =
            self.call(devices.iter().map(|device| (device, Request::Memory)).collect(), None)?;
        let bytes =
            answers.iter().map(|answer| answer.first_chunk().copied().map(u64::from_le_bytes));
        Ok(devices.iter().cloned().zip(bytes).collect())
    }

    /// Sends each child its own program, and tells it which of those it holds are no longer wanted.
    fn load(&mut self, compiled: &Arc<Compiled>) -> Result<()> {
        self.check_room(compiled)?;
        let requests = compiled.devices.iter().map(|device| {
            let held = self.programs.entry(device.clone()).or_default();
            let stale =
                held.extract_if(|_, plan| plan.strong_count() == 0).map(|(id, _)| id).collect();
            let program =
                compiled.part(device).map(|part| part.program.clone()).unwrap_or_default();
            (device, Request::Load { id: compiled.id, program, stale })
        });
        let requests = requests.collect();
        self.call(requests, Some(compiled))?;
        for device in &compiled.devices {
            self.programs
                .entry(device.clone())
                .or_default()
                .insert(compiled.id, Arc::downgrade(compiled));
        }
        Ok(())
    }

    /// What each device answers. A failure ends the session; a refusal does not.
    fn replies(
        &mut self,
        requests: Vec<(&Device, Request)>,
        plan: Option<&Compiled>,
    ) -> Result<Vec<Reply>> {
        let doing = || match (plan, requests.first()) {
            (Some(plan), Some((_, Request::Load { .. }))) => format!("loading {}", plan.name()),
            (Some(plan), _) => format!("running {}", plan.name()),
            (None, _) => ranks::describe(&requests),
        };
        let checksums = std::mem::take(&mut self.checksums);
        self.agree_on_inputs(doing, checksums)?;
        self.on_job(plan, |job| job.call(by_rank(job, requests)))
    }

    /// Ends the session if `work` fails.
    fn on_job<T>(
        &mut self,
        plan: Option<&Compiled>,
        work: impl FnOnce(&mut Job) -> Result<T, LaunchError>,
    ) -> Result<T> {
        work(self.job.as_mut().ok_or(Error::Closed)?).map_err(|mut error| {
            if let LaunchError::Failed { op: op @ None, .. } = &mut error {
                *op = plan.map(Compiled::purpose);
            }
            self.end(error.clone().into());
            error.into()
        })
    }

    /// The [`replies`](Self::replies), with any refusal as an error. `running` explains a bad index.
    pub(crate) fn call(
        &mut self,
        requests: Vec<(&Device, Request)>,
        running: Option<&Compiled>,
    ) -> Result<Vec<Vec<u8>>> {
        let devices: Vec<_> = requests.iter().map(|(device, _)| *device).collect();
        answers(devices, self.replies(requests, running)?, running)
    }
}

fn by_rank<'a>(job: &Job, requests: Vec<(&Device, Request<'a>)>) -> Vec<(usize, Request<'a>)> {
    let rank = |device| job.rank(device).expect("the job has every device");
    requests.into_iter().map(|(device, request)| (rank(device), request)).collect()
}

fn answers<'a>(
    devices: impl IntoIterator<Item = &'a Device>,
    replies: Vec<Reply>,
    running: Option<&Compiled>,
) -> Result<Vec<Vec<u8>>> {
    let (mut answers, mut refusals) = (Vec::with_capacity(replies.len()), Vec::new());
    for (device, reply) in devices.into_iter().zip(replies) {
        match reply {
            Ok(bytes) => answers.push(bytes.into_vec()),
            Err(refusal) => refusals.push((device, refusal)),
        }
    }
    // One device's interruption gives others bad indices, and either stops the rest.
    let cause = refusals.into_iter().min_by_key(|(_, refusal)| match refusal {
        Refusal::Interrupted => 0,
        Refusal::Stopped => 2,
        _ => 1,
    });
    cause.map_or(Ok(answers), |(device, refusal)| Err(refused(device, refusal, running)))
}

fn refused(device: &Device, refusal: Refusal, running: Option<&Compiled>) -> Error {
    match refusal {
        Refusal::Backend(problem) | Refusal::File(problem) => {
            Error::Backend { device: device.clone(), problem }
        }
        Refusal::BadIndex(bad) => {
            let error = running.and_then(|compiled| compiled.plan.explain(bad));
            error.map_or(Error::Internal(format!("unknown check {bad:?}")), Error::from)
        }
        Refusal::Interrupted => Error::Interrupted { signal: SIGINT, step: 0, checkpoint: None },
        Refusal::Stopped | Refusal::NotCached => {
            Error::Internal(format!("{device} has stopped for no reason"))
        }
    }
}

/// The type of a plan's one result, if that is the whole reply of its one device.
fn sole_result(compiled: &Compiled) -> Option<&Type> {
    let module = &compiled.plan.placed.module;
    match (&compiled.devices[..], &compiled.plan.parts[..], &module.results[..]) {
        ([_], [_], &[result]) => Some(&module[result].ty),
        _ => None,
    }
}
