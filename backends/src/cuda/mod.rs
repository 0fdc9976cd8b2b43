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

use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::Device;
use hetr_graph::program::{BadIndex, Capabilities, Program, VariableSlot};

use self::blas::Blas;
use self::cache::Cache;
use self::compiler::Compiler;
use self::driver::{Context, Driver, Memory, Pinned};
use self::loaded::{Loaded, Queue};
use self::render::Command;
use self::route::{Route, Staged, Stop};
use self::stream::Stream;
use crate::{Access, Backend, Error, GpuInfo, Itinerary, Pause, Settings, check};

/// What the CUDA back end can do, on any GPU.
pub fn capabilities() -> Capabilities {
    Capabilities {
        claims: render::KERNELS.iter().map(|(claim, _)| *claim).collect(),
        max_row: render::MAX_ROW,
        // Messages go through staging memory, while the kernels that `route` puts ahead run.
        overlaps: false,
    }
}

/// The GPUs, if there are any and the libraries can drive them.
pub fn probe() -> Result<Vec<GpuInfo>, Error> {
    if library::is_emulator(library::driver::load()?) {
        return Err(Error::Unavailable("the CUDA driver is the emulator of hetr's tests".into()));
    }
    let driver = Driver::load()?;
    let gpus = (0..driver.gpus.max(1)).map(|id| driver.describe(id));
    let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
    Compiler::new(gpus.iter().map(|gpu| gpu.architecture).fold(0, u32::max), driver.major)?;
    blas::load_for(driver).map(|()| gpus)
}

/// One GPU.
pub struct Gpu {
    device: Device,
    settings: Settings,
    driver: Driver,
    context: Context,
    compiler: Compiler,
    programs: HashMap<u64, Loaded>,
    variables: HashMap<String, Arc<Memory>>,
    /// Missing only if memory ran out while it grew.
    arena: Option<Memory>,
    staging: Pinned,
    /// Made for the first program that multiplies matrices.
    blas: Option<Blas>,
    compute: Stream,
    copies: Stream,
}

impl Gpu {
    pub fn open(device: &Device, settings: Settings) -> Result<Self, Error> {
        let driver = Driver::load()?;
        let ordinal = settings.gpu.unwrap_or(device.id());
        let compiler = Compiler::new(driver.describe(ordinal)?.architecture, driver.major)?;
        let context = driver.context(ordinal)?;
        let _entered = context.enter()?;
        Ok(Self {
            device: device.clone(),
            settings,
            driver,
            context,
            compiler,
            programs: HashMap::new(),
            variables: HashMap::new(),
            arena: None,
            staging: context.pinned(0)?,
            blas: None,
            compute: Stream::new(context)?,
            copies: Stream::new(context)?,
        })
    }

    /// Comes before anything is freed: a call that was refused midway leaves work queued.
    fn wait(&self) -> Result<(), Error> {
        self.compute.wait().and(self.copies.wait())
    }

    /// The old arena goes first, because it holds nothing and the new one may need its room.
    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        if self.arena.as_ref().is_none_or(|arena| arena.len < bytes) {
            self.wait()?;
            let old = self.arena.take().map(|arena| arena.len);
            let grown = self.context.allocate(bytes).inspect_err(|_| {
                self.arena = old.and_then(|bytes| self.context.allocate(bytes).ok());
            });
            self.arena = Some(grown?);
        }
        Ok(())
    }

    /// The memory of `slot`, zeroed if it is new. The caller keeps it.
    fn find(&self, VariableSlot { name, bytes }: &VariableSlot) -> Result<Arc<Memory>, Error> {
        match self.variables.get(name) {
            Some(known) if known.len == *bytes => Ok(known.clone()),
            Some(known) => Err(Error::variable_size(name, known.len, *bytes)),
            None => {
                let memory = self.context.allocate(*bytes)?;
                self.compute.clear(&memory)?;
                self.compute.wait().map(|()| Arc::new(memory))
            }
        }
    }

    /// Queues the copies that take to the host what it needs at `stop`.
    #[allow(unsafe_code)]
    fn arrive(&self, stop: &Stop, arena: u64) -> Result<(), Error> {
        let is_sending = !stop.downloads.is_empty() || !stop.offers.is_empty();
        if is_sending || !stop.uploads.is_empty() || !stop.pulls.is_empty() {
            self.compute.mark()?;
            self.copies.follow(&self.compute)?;
        }
        for Staged { arena: from, staging } in &stop.downloads {
            let to = self.staging.start().wrapping_add(*staging);
            // SAFETY: `load` sized the staging memory, and it is lent only after a wait.
            unsafe { self.copies.download(to, arena + from.start as u64, from.len()) }?;
        }
        if is_sending {
            self.copies.mark()?;
        }
        if stop.overwrites { self.compute.follow(&self.copies) } else { Ok(()) }
    }

    /// Queues the copies of what the host has received at `stop`.
    #[allow(unsafe_code)]
    fn leave(&self, stop: &Stop, arena: u64) -> Result<(), Error> {
        for Staged { arena: to, staging } in &stop.uploads {
            let from = self.staging.start().wrapping_add(*staging);
            // SAFETY: as in `arrive`.
            unsafe { self.copies.upload(arena + to.start as u64, from, to.len()) }?;
        }
        for (peer, Staged { arena: to, staging }) in
            stop.pulls.iter().filter(|it| !it.1.arena.is_empty())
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
        if !stop.uploads.is_empty() || !stop.pulls.is_empty() {
            self.copies.mark()?;
            self.compute.follow(&self.copies)?;
        }
        Ok(())
    }
}

impl Backend for Gpu {
    fn load(&mut self, id: u64, program: &Program) -> Result<Itinerary, Error> {
        check::program(program, &capabilities())?;
        let _entered = self.context.enter()?;
        self.wait()?;
        // No GPU has this much, and within it no offset overflows.
        if program.arena_bytes > usize::MAX >> 8 {
            self.context.allocate(program.arena_bytes)?;
        }
        let route = Route::new(program, &self.device, self.settings.shares_process);
        let Route { stops, itinerary, sources, arena_bytes, staging_bytes } = route;

        let mut commands = stops.iter().flat_map(|stop| stop.ahead.iter().chain(&stop.after));
        if self.blas.is_none() && commands.any(|command| matches!(command, Command::Gemm(_))) {
            self.blas =
                Some(Blas::new(self.driver, self.context, &self.compute, self.settings.tf32)?);
        }
        for (peer, _) in stops.iter().flat_map(|stop| &stop.pulls) {
            // A peer that cannot be opened says so itself.
            self.driver.context(*peer).into_iter().for_each(|peer| self.context.reach(peer));
        }
        let constant = |bytes: &[u8]| {
            let memory = self.context.allocate(bytes.len())?;
            self.compute.write(&memory, bytes).map(|()| memory)
        };
        let constants = program.constants.iter().map(|bytes| constant(bytes));
        let constants = constants.collect::<Result<_, _>>()?;
        let mut found: HashMap<String, Arc<Memory>> = HashMap::new();
        for slot in &program.variables {
            match found.get(&slot.name) {
                Some(twin) if twin.len == slot.bytes => {}
                Some(twin) => return Err(Error::variable_size(&slot.name, twin.len, slot.bytes)),
                None => _ = found.insert(slot.name.clone(), self.find(slot)?),
            }
        }
        let variables = program.variables.iter().map(|slot| found[&slot.name].clone()).collect();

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
        self.variables.extend(found);
        let loaded = Loaded::new(stops, arena_bytes, modules, functions, constants, variables);
        self.programs.insert(id, loaded);
        Ok(itinerary)
    }

    fn unload(&mut self, id: u64) {
        if let Ok(_entered) = self.context.enter() {
            let _ = self.wait();
        }
        self.programs.remove(&id);
    }

    #[allow(unsafe_code)]
    fn advance(&mut self, id: u64, stop: usize) -> Result<Pause<'_>, Error> {
        let _entered = self.context.enter()?;
        if stop == 0 {
            self.reserve(self.programs[&id].arena_bytes)?;
        }
        let arena = self.arena.as_ref().expect("the first stop reserves it").address();
        let program = &self.programs[&id];
        let queue = Queue { stream: &self.compute, blas: self.blas.as_ref(), arena };
        if let Some(previous) = stop.checked_sub(1) {
            self.leave(&program.stops[previous], arena)?;
            program.run_after(previous, queue)?;
        }
        let here = &program.stops[stop];
        self.arrive(here, arena)?;
        program.run_ahead(stop, queue)?;
        if stop + 1 == program.stops.len() {
            self.compute.wait()?;
        }
        self.copies.wait_for_mark()?;

        // SAFETY: the mark comes after every copy that uses the staging memory, and no more are
        // queued while `self` is borrowed.
        let memory =
            unsafe { std::slice::from_raw_parts_mut(self.staging.start(), self.staging.len) };
        for Staged { arena: range, staging } in &here.offers {
            let address = (arena + range.start as u64).to_ne_bytes();
            memory[*staging..][..address.len()].copy_from_slice(&address);
        }
        let bad_index = here.status.and_then(|at| {
            let [check, index]: [i64; 2] = bytemuck::pod_read_unaligned(&memory[at..][..16]);
            Some(BadIndex { check: usize::try_from(check).ok()?, index })
        });
        Ok(Pause { memory, bad_index })
    }

    fn variable(
        &mut self,
        slot: &VariableSlot,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error> {
        let _entered = self.context.enter()?;
        let memory = self.find(slot)?;
        let mut bytes = match access {
            Access::Read => self.compute.read(&memory)?,
            Access::Replace => vec![0; memory.len],
        };
        work(&mut bytes);
        if access == Access::Replace {
            self.compute.write(&memory, &bytes)?;
        }
        self.variables.insert(slot.name.clone(), memory);
        Ok(())
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        if let Ok(_entered) = self.context.enter() {
            let _ = self.wait();
        }
    }
}
