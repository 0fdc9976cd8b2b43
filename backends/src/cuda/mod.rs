//! The CUDA back end.
//!
//! `load` renders and compiles a program and takes all its memory. Kernels run on one stream, copies
//! on another and NCCL's transfers on a third. From a program's second call on, each run of kernels
//! is one CUDA graph.

mod cache;
mod collective;
mod compiler;
mod driver;
mod library;
mod loaded;
mod peers;
mod render;
mod route;
mod run;
mod stopwatch;
mod stream;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use bytesize::ByteSize;
use hetr_graph::program::{BadIndex, Capabilities, Program};
use hetr_graph::{DType, Device, DeviceKind};

use self::cache::Cache;
use self::compiler::Compiler;
use self::driver::{Context, Driver, GpuInfo, Memory, Pinned};
use self::library::nccl::{Loopback, Nccl};
use self::library::planner::{Handles, Planner};
use self::library::{blas, dnn};
use self::loaded::Executable;
use self::peers::Link;
use self::route::{Route, Target};
use self::run::Run;
use self::stream::{Event, Stream};
use crate::backend::{self, Backend, Buffers, NUMBERS, claims};
use crate::client::Open;
use crate::{Access, Error, Found, Host, HostStep, Peers, Settings};

pub const DRIVER: backend::Driver = backend::Driver {
    kind: DeviceKind::Gpu,
    capabilities,
    probe,
    libraries,
    open: |device, settings, peers| Ok(Box::new(Gpu::open(device, settings, peers)?)),
};

fn capabilities() -> Capabilities {
    Capabilities {
        claims: claims(render::KERNELS),
        dtypes: DType::ALL,
        emulates: None,
        // No GPU has this much, and within it no offset overflows.
        max_buffer: usize::MAX >> 8,
        collectives: Some(NUMBERS),
        max_row: render::MAX_ROW,
        overlaps: true,
        batches: true,
        max_lanes: 1,
        row_alignment: 128,
    }
}

/// The GPUs, if there are any and the libraries can drive them.
fn probe() -> Result<Vec<Found>, Error> {
    if library::is_emulator(library::driver::load()?) {
        return Err(Error::Unavailable("the CUDA driver is the emulator of hetr's tests".into()));
    }
    let driver = Driver::load()?;
    let gpus = (0..driver.gpus.max(1)).map(|id| driver.describe(id));
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    Compiler::new(gpus.iter().map(|gpu| gpu.architecture).fold(0, u32::max), driver.major)?;
    let describe = |GpuInfo { name, memory, architecture, .. }| {
        format!("{name}, {}, sm_{architecture}", ByteSize(memory as u64))
    };
    Ok(gpus.into_iter().map(describe).map(Found::offered).collect())
}

fn libraries() -> Vec<backend::Library> {
    let Ok(Driver { major, gpus: 1.., .. }) = Driver::load() else { return Vec::new() };
    let all = [
        ("NVRTC", compiler::version()),
        ("cuBLASLt", blas::version(major)),
        ("cuDNN", dnn::version(major)),
        ("NCCL", Nccl::load().map(|nccl| nccl.version)),
    ];
    all.map(|(name, version)| (name, version.map(|[major, minor]| format!("{major}.{minor}"))))
        .into()
}

/// Says once in a process that `what` is done without its library.
fn report_slower_path(settings: Settings, what: &str, why: &Error) {
    static REPORTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = REPORTED.lock().unwrap_or_else(PoisonError::into_inner).insert(what.into());
    if let Some(warn) = settings.warn.filter(|_| is_new) {
        warn(&format!("{what} take a slower path: {why}"));
    }
}

/// One GPU.
struct Gpu {
    device: Device,
    settings: Settings,
    driver: Driver,
    info: GpuInfo,
    context: Context,
    compiler: Compiler,
    /// Missing only if memory ran out while it grew.
    arena: Option<Memory>,
    staging: Pinned,
    libraries: Handles,
    link: Option<Link>,
    compute: Stream,
    copies: Stream,
    transfers: Stream,
}

impl Gpu {
    fn open(
        device: &Device,
        settings: Settings,
        peers: Option<&mut dyn Peers>,
    ) -> Result<Open<Self>, Error> {
        let is_local =
            |peers: &dyn Peers| (0..peers.devices().len()).all(|at| peers.shares_host(at));
        let _loopback = peers.as_deref().is_some_and(is_local).then(Loopback::new);
        let (driver, ordinal) = (Driver::load(), settings.ordinal.unwrap_or(device.id()));
        let Some(peers) = peers else {
            return Ok(Open::new(Self::new(device, settings, driver?, ordinal)?, capabilities()));
        };
        let ordinal = peers::ordinal(driver.as_ref().ok().copied(), peers)?.unwrap_or(ordinal);
        let gpu = driver.and_then(|driver| Self::new(device, settings, driver, ordinal));
        let entered = gpu.as_ref().ok().and_then(|gpu| Some((gpu, gpu.context.enter().ok()?)));
        let link =
            peers::link(entered.as_ref().map(|(gpu, _)| (gpu.info.uuid, gpu.context)), peers)?;
        let mut gpu = gpu?;
        if let Err(Some(why)) = &link {
            report_slower_path(settings, "transfers between GPUs", why);
        }
        gpu.link = link.ok();
        Ok(Open::new(gpu, capabilities()))
    }

    fn new(
        device: &Device,
        settings: Settings,
        driver: Driver,
        ordinal: u32,
    ) -> Result<Self, Error> {
        let info = driver.describe(ordinal)?;
        let compiler = Compiler::new(info.architecture, driver.major)?;
        let context = driver.context(ordinal)?;
        let _entered = context.enter()?;
        Ok(Self {
            device: device.clone(),
            settings,
            driver,
            info,
            context,
            compiler,
            arena: None,
            staging: context.pinned(0)?,
            libraries: Handles::default(),
            link: None,
            compute: Stream::new(context, false)?,
            copies: Stream::new(context, false)?,
            transfers: Stream::new(context, true)?,
        })
    }

    fn wait(&self) -> Result<(), Error> {
        self.compute.wait().and(self.copies.wait()).and(self.transfers.wait())
    }

    /// Ends all work, even a transfer whose peer will never come.
    fn abort(&mut self) {
        self.link = None;
        let _ = self.wait();
    }

    /// The old arena goes first, because it holds nothing and the new one may need its room.
    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        if self.arena.as_ref().is_none_or(|arena| arena.len < bytes) {
            let old = self.arena.take().map(|arena| arena.len);
            let grown = self.context.allocate(bytes).inspect_err(|_| {
                self.arena = old.and_then(|bytes| self.context.allocate(bytes).ok());
            });
            self.arena = Some(grown?);
        }
        Ok(())
    }
}

impl Backend for Gpu {
    type Buffer = Memory;
    type Executable = Executable;

    fn memory(&self) -> Option<usize> {
        // The context and the libraries take about a GiB, and scratch grows with the plan.
        let all = self.info.memory;
        Some(all - (all / 8).min(1 << 30).max(all / 16))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Memory, Error> {
        let _entered = self.context.enter()?;
        let memory = self.context.allocate(bytes)?;
        self.compute.clear(&memory)?;
        self.compute.wait().map(|()| memory)
    }

    fn map(
        &mut self,
        memory: &Memory,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error> {
        let _entered = self.context.enter()?;
        let mut bytes = match access {
            Access::Read => self.compute.read(memory)?,
            Access::Replace => vec![0; memory.len],
        };
        work(&mut bytes);
        if access == Access::Replace { self.compute.write(memory, &bytes) } else { Ok(()) }
    }

    fn load(
        &mut self,
        program: &Program,
        buffers: Buffers<Memory>,
    ) -> Result<(Executable, Vec<HostStep>), Error> {
        let _entered = self.context.enter()?;
        let target = Target {
            device: &self.device,
            architecture: self.compiler.architecture,
            shares_process: self.settings.shares_process,
            linked: self.link.as_ref().map_or(&[], |link| &link.devices),
        };
        let mut planner = Planner {
            handles: &mut self.libraries,
            context: self.context,
            stream: &self.compute,
            driver_major: self.driver.major,
            settings: self.settings,
            plans: Ok(Vec::new()),
        };
        let mut route = Route::new(program, target, &mut planner);
        let (plans, sources) = (planner.plans?, std::mem::take(&mut route.sources));
        for (peer, _) in route.points.iter().flat_map(|point| &point.pulls) {
            // A peer that cannot be opened says so itself.
            self.driver.context(*peer).into_iter().for_each(|peer| self.context.reach(peer));
        }

        let texts: Vec<_> = sources.iter().map(|source| source.text.as_str()).collect();
        let (mut modules, mut functions) = (Vec::new(), Vec::new());
        for (source, image) in sources.iter().zip(self.compiler.images(&texts, &Cache::of_user())?)
        {
            let module = self.context.module(&image)?;
            for name in &source.names {
                functions.push(module.function(name)?);
            }
            modules.push(module);
        }
        self.reserve(route.arena_bytes)?;
        if self.staging.len < route.staging_bytes {
            self.staging = self.context.pinned(route.staging_bytes)?;
        }
        let arrivals = (0..route.transfers).map(|_| Event::new(self.context, false));
        let (arrivals, host_steps) =
            (arrivals.collect::<Result<_, _>>()?, std::mem::take(&mut route.host_steps));
        let (replays, _modules) = (Default::default(), modules);
        Ok((
            Executable { route, replays, arrivals, plans, functions, _modules, buffers },
            host_steps,
        ))
    }

    fn run(
        &mut self,
        program: &Executable,
        host: &mut dyn Host,
    ) -> Result<Option<BadIndex>, Error> {
        let _entered = self.context.enter()?;
        self.reserve(program.route.arena_bytes)?;
        Run::carry_out(self, program, host).inspect_err(|_| self.abort())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            self.abort();
        }
    }
}
