//! The wgpu back end, for any GPU with a driver for Vulkan, Metal or DirectX 12.
//!
//! `load` renders a program as WGSL, compiles that and takes all its memory. A call is a few
//! submissions to one queue, and the host waits only where it needs a value.

mod adapters;
mod context;
mod loaded;
mod memory;
mod pipelines;
mod recorder;
mod render;
mod route;
mod run;
mod stopwatch;
#[cfg(test)]
pub mod tests;
mod tuning;

use hetr_graph::program::{BadIndex, Capabilities, Program};
use hetr_graph::{DType, Device, DeviceKind};

use self::context::Context;
use self::loaded::Executable;
use self::memory::Pages;
use self::pipelines::Pipelines;
use self::render::Target;
use self::route::Route;
use self::run::{Counts, Run};
use crate::backend::{self, Backend, Buffers, claims};
use crate::client::Open;
use crate::{Access, Error, Host, HostStep, Settings};

pub const DRIVER: backend::Driver = backend::Driver {
    kind: DeviceKind::Wgpu,
    capabilities,
    probe: adapters::probe,
    libraries: Vec::new,
    open: |device, settings, _| Ok(Box::new(Gpu::open(device, settings)?)),
};

fn capabilities() -> Capabilities {
    Capabilities {
        claims: claims(render::KERNELS),
        dtypes: DType::ALL,
        emulates: Some((DType::F64, render::NOT_IN_F64)),
        // No GPU has this much, and within it no offset overflows.
        max_buffer: usize::MAX >> 8,
        collectives: None,
        max_row: render::MAX_ROW,
        overlaps: true,
        batches: false,
        max_lanes: 1,
        row_alignment: 8,
    }
}

/// The memory that all programs of a device share.
struct Room {
    arena: Pages,
    /// Downloads go through it to the host's `staging`, whose words keep any dtype aligned.
    readable: Pages,
    staging: Vec<u64>,
    /// Differs from that of any earlier room.
    generation: u64,
}

/// One adapter.
struct Gpu {
    device: Device,
    /// Missing only at first, and if memory ran out while it grew.
    room: Option<Room>,
    generations: u64,
    pipelines: Pipelines,
    /// That of large matmuls, once one has been loaded.
    tile: Option<[usize; 2]>,
    /// Of the last call.
    counts: Counts,
    context: Context,
}

impl Gpu {
    fn open(device: &Device, settings: Settings) -> Result<Open<Self>, Error> {
        let context = Context::open(&adapters::get(settings.ordinal.unwrap_or(device.id()))?)?;
        let (room, generations, pipelines, tile, counts) = Default::default();
        let gpu =
            Self { device: device.clone(), room, generations, pipelines, tile, counts, context };
        Ok(Open::new(gpu, capabilities()))
    }

    /// The old room goes first, because it holds nothing and the new one may need its memory.
    fn reserve(&mut self, wanted: [usize; 3]) -> Result<(), Error> {
        let held = self
            .room
            .as_ref()
            .map(|room| [room.arena.len, size_of_val(&room.staging[..]), room.readable.len]);
        let sizes @ [arena, staging, readable] =
            [0, 1, 2].map(|at| wanted[at].max(held.unwrap_or_default()[at]));
        if held != Some(sizes) {
            self.room = None;
            self.context.drain()?;
            let (arena, readable) =
                (Pages::new(&self.context, arena)?, Pages::readable(&self.context, readable)?);
            self.generations += 1;
            let (staging, generation) = (vec![0; staging.div_ceil(8)], self.generations);
            self.room = Some(Room { arena, readable, staging, generation });
        }
        Ok(())
    }

    fn prepare(&mut self, route: Route, buffers: Buffers<Pages>) -> Result<Executable, Error> {
        let [staging, downloads] = route.staging_bytes();
        let Route { legs, inputs, results, renderer, kernels, .. } = route;
        let sizes = [renderer.room.arena_bytes, staging, downloads];
        self.reserve(sizes)?;
        let pipelines = self.pipelines.get(&self.context, &Vec::from_iter(renderer.sources))?;
        let bindings = renderer
            .bind_groups
            .into_iter()
            .map(|(source, pages)| (pipelines[source].clone(), pages));
        Ok(Executable {
            legs,
            inputs,
            results,
            kernels,
            sizes,
            bindings: bindings.collect(),
            buffers,
            warm: Default::default(),
        })
    }
}

impl Backend for Gpu {
    type Buffer = Pages;
    type Executable = Executable;

    fn memory(&self) -> Option<usize> {
        // The driver and the screen take some, and scratch grows with the plan.
        self.context.memory.map(|all| all - (all / 8).min(1 << 30).max(all / 16))
    }

    fn allocate(&mut self, bytes: usize) -> Result<Pages, Error> {
        Pages::new(&self.context, bytes)
    }

    fn map(
        &mut self,
        pages: &Pages,
        access: Access,
        work: &mut dyn FnMut(&mut [u8]),
    ) -> Result<(), Error> {
        let mut bytes = vec![0; pages.len];
        if access == Access::Read {
            pages.read(&self.context, 0, &mut bytes)?;
        }
        work(&mut bytes);
        if access == Access::Replace { pages.replace(&self.context, &bytes) } else { Ok(()) }
    }

    fn load(
        &mut self,
        program: &Program,
        buffers: Buffers<Pages>,
    ) -> Result<(Executable, Vec<HostStep>), Error> {
        let target = self.context.target;
        let mut route =
            Route::new(program, Target { tile: self.tile.unwrap_or(target.tile), ..target })?;
        if route.renderer.uses_tile && self.tile.is_none() {
            self.tile = Some(self.best_tile()?);
            return self.load(program, buffers);
        }
        let host_steps = std::mem::take(&mut route.host_steps);
        Ok((self.prepare(route, buffers)?, host_steps))
    }

    fn run(
        &mut self,
        program: &Executable,
        host: &mut dyn Host,
    ) -> Result<Option<BadIndex>, Error> {
        self.reserve(program.sizes)?;
        let room = self.room.as_mut().expect("it was reserved");
        let bad_index;
        (bad_index, self.counts) = Run::carry_out(&self.context, room, program, host)?;
        let Counts { dispatches, submissions, bytes_in, bytes_out } = self.counts;
        tracing::debug!(device = %self.device, dispatches, submissions, bytes_in, bytes_out, "ran a call");
        Ok(bad_index)
    }
}
