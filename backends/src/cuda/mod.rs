//! The CUDA back end.
//!
//! `load` renders and compiles a program and takes all its memory. Kernels run on one stream and
//! copies on another. From a program's second call on, each run of kernels is one CUDA graph.

mod blas;
mod cache;
mod collective;
mod compiler;
mod driver;
mod library;
mod loaded;
mod render;
mod route;
mod stream;
#[cfg(test)]
pub mod tests;

use bytesize::ByteSize;
use hetr_graph::program::{BadIndex, Capabilities, Program};
use hetr_graph::{DType, Device, DeviceKind};

use self::blas::Blas;
use self::cache::Cache;
use self::compiler::Compiler;
use self::driver::{Context, Driver, GpuInfo, Memory, Pinned};
use self::loaded::{Executable, Queue};
use self::render::Command;
use self::route::{Route, Staged, SyncPoint};
use self::stream::Stream;
use crate::backend::{self, Backend, Buffers, NUMBERS, claims};
use crate::client::Open;
use crate::{Access, Error, Host, HostStep, Settings};

pub const DRIVER: backend::Driver = backend::Driver {
    kind: DeviceKind::Gpu,
    capabilities,
    probe,
    open: |device, settings| Ok(Box::new(Gpu::open(device, settings)?)),
};

fn capabilities() -> Capabilities {
    Capabilities {
        claims: claims(render::KERNELS),
        dtypes: DType::ALL,
        // No GPU has this much, and within it no offset overflows.
        max_buffer: usize::MAX >> 8,
        collectives: Some(NUMBERS),
        max_row: render::MAX_ROW,
        // Messages go through staging memory, while the kernels that `route` puts ahead run.
        overlaps: false,
    }
}

/// The GPUs, if there are any and the libraries can drive them.
fn probe() -> Result<Vec<String>, Error> {
    if library::is_emulator(library::driver::load()?) {
        return Err(Error::Unavailable("the CUDA driver is the emulator of hetr's tests".into()));
    }
    let driver = Driver::load()?;
    let gpus = (0..driver.gpus.max(1)).map(|id| driver.describe(id));
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    Compiler::new(gpus.iter().map(|gpu| gpu.architecture).fold(0, u32::max), driver.major)?;
    blas::load_for(driver)?;
    let describe = |GpuInfo { name, memory, architecture }| {
        format!("{name}, {}, sm_{architecture}", ByteSize(memory as u64))
    };
    Ok(gpus.into_iter().map(describe).collect())
}

/// One GPU.
struct Gpu {
    device: Device,
    settings: Settings,
    driver: Driver,
    context: Context,
    compiler: Compiler,
    /// Missing only if memory ran out while it grew.
    arena: Option<Memory>,
    staging: Pinned,
    /// Made for the first program that multiplies matrices.
    blas: Option<Blas>,
    compute: Stream,
    copies: Stream,
}

impl Gpu {
    fn open(device: &Device, settings: Settings) -> Result<Open<Self>, Error> {
        let driver = Driver::load()?;
        let ordinal = settings.ordinal.unwrap_or(device.id());
        let compiler = Compiler::new(driver.describe(ordinal)?.architecture, driver.major)?;
        let context = driver.context(ordinal)?;
        let _entered = context.enter()?;
        let gpu = Self {
            device: device.clone(),
            settings,
            driver,
            context,
            compiler,
            arena: None,
            staging: context.pinned(0)?,
            blas: None,
            compute: Stream::new(context)?,
            copies: Stream::new(context)?,
        };
        Ok(Open::new(gpu, capabilities()))
    }

    fn wait(&self) -> Result<(), Error> {
        self.compute.wait().and(self.copies.wait())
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

    /// Queues the copies that take to the host what it needs at `point`.
    #[allow(unsafe_code)]
    fn arrive(&self, point: &SyncPoint, arena: u64) -> Result<(), Error> {
        let is_sending = !point.downloads.is_empty() || !point.offers.is_empty();
        if is_sending || !point.uploads.is_empty() || !point.pulls.is_empty() {
            self.compute.mark()?;
            self.copies.follow(&self.compute)?;
        }
        for Staged { arena: from, staging } in &point.downloads {
            let to = self.staging.start().wrapping_add(*staging);
            // SAFETY: `load` sized the staging memory, and it is lent only after a wait.
            unsafe { self.copies.download(to, arena + from.start as u64, from.len()) }?;
        }
        if is_sending {
            self.copies.mark()?;
        }
        if point.overwrites { self.compute.follow(&self.copies) } else { Ok(()) }
    }

    /// Queues the copies of what the host has received at `point`.
    #[allow(unsafe_code)]
    fn leave(&self, point: &SyncPoint, arena: u64) -> Result<(), Error> {
        for Staged { arena: to, staging } in &point.uploads {
            let from = self.staging.start().wrapping_add(*staging);
            // SAFETY: as in `arrive`.
            unsafe { self.copies.upload(arena + to.start as u64, from, to.len()) }?;
        }
        for (peer, Staged { arena: to, staging }) in
            point.pulls.iter().filter(|pull| !pull.1.arena.is_empty())
        {
            // SAFETY: the address lies in the staging memory, and no copy is writing there.
            let from = unsafe { self.staging.start().add(*staging).cast::<u64>().read() };
            self.copies.pull(
                arena + to.start as u64,
                self.driver.context(*peer)?,
                from,
                to.len(),
            )?;
        }
        if !point.uploads.is_empty() || !point.pulls.is_empty() {
            self.copies.mark()?;
            self.compute.follow(&self.copies)?;
        }
        Ok(())
    }

    /// Queues the work up to each sync point, and lends the host its staging memory there.
    #[allow(unsafe_code)]
    fn work_through(
        &self,
        program: &Executable,
        host: &mut dyn Host,
    ) -> Result<Option<BadIndex>, Error> {
        let arena = self.arena.as_ref().expect("it was reserved").address();
        let queue = Queue { stream: &self.compute, blas: self.blas.as_ref(), arena };
        let (last, mut bad_index) = (program.points.len() - 1, None);
        for (at, point) in program.points.iter().enumerate() {
            self.arrive(point, arena)?;
            program.run_ahead(at, queue)?;
            if at == last {
                self.compute.wait()?;
            }
            self.copies.wait_for_mark()?;

            // SAFETY: the mark comes after every copy that uses the staging memory, and no more
            // are queued until the host is done.
            let memory =
                unsafe { std::slice::from_raw_parts_mut(self.staging.start(), self.staging.len) };
            for Staged { arena: range, staging } in &point.offers {
                let address = (arena + range.start as u64).to_ne_bytes();
                memory[*staging..][..address.len()].copy_from_slice(&address);
            }
            bad_index = point.status.and_then(|at| {
                let [check, index]: [i64; 2] = bytemuck::pod_read_unaligned(&memory[at..][..16]);
                Some(BadIndex { check: usize::try_from(check).ok()?, index })
            });
            if at == 0 {
                for (index, input) in program.inputs.iter().enumerate() {
                    memory[input.clone()].copy_from_slice(host.input(index));
                }
            } else if at == last {
                program.results.iter().for_each(|result| host.result(&memory[result.clone()]));
                break;
            } else {
                // SAFETY: the memory is borrowed for the step, since overlap is not claimed.
                let flow = unsafe { host.communicate(at - 1, memory, bad_index.is_some()) };
                if flow.is_break() {
                    break;
                }
            }
            self.leave(point, arena)?;
            program.run_after(at, queue)?;
        }
        Ok(bad_index)
    }
}

impl Backend for Gpu {
    type Buffer = Memory;
    type Executable = Executable;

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
        let route = Route::new(program, &self.device, self.settings.shares_process);
        let Route { points, host_steps, inputs, results, sources, arena_bytes, staging_bytes } =
            route;

        let mut commands = points.iter().flat_map(|point| point.ahead.iter().chain(&point.after));
        if self.blas.is_none() && commands.any(|command| matches!(command, Command::Gemm(_))) {
            self.blas =
                Some(Blas::new(self.driver, self.context, &self.compute, self.settings.tf32)?);
        }
        for (peer, _) in points.iter().flat_map(|point| &point.pulls) {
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
        self.reserve(arena_bytes)?;
        if self.staging.len < staging_bytes {
            self.staging = self.context.pinned(staging_bytes)?;
        }
        let replays = points.iter().map(|_| Default::default()).collect();
        let _modules = modules;
        Ok((
            Executable {
                points,
                inputs,
                results,
                arena_bytes,
                replays,
                functions,
                _modules,
                buffers,
            },
            host_steps,
        ))
    }

    fn run(
        &mut self,
        program: &Executable,
        host: &mut dyn Host,
    ) -> Result<Option<BadIndex>, Error> {
        let _entered = self.context.enter()?;
        self.reserve(program.arena_bytes)?;
        let outcome = self.work_through(program, host);
        // A run that ends early leaves work queued.
        let waited = self.wait();
        outcome.and_then(|bad_index| waited.map(|()| bad_index))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            let _ = self.wait();
        }
    }
}
