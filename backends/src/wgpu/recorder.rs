//! Turns commands into command buffers.

use wgpu::{BindGroup, CommandBuffer, CommandEncoder, ComputePass, ComputePassDescriptor};

use super::context::Context;
use super::loaded::Executable;
use super::render::{Dispatch, MAX_PRODUCTS};
use super::stopwatch::Stopwatch;

/// The most in one submission.
pub const MAX_DISPATCHES: usize = 256;

/// Command buffers that are to be submitted one by one, and how many dispatches they hold.
#[derive(Default)]
pub struct Recording {
    pub buffers: Vec<CommandBuffer>,
    pub dispatches: usize,
}

pub struct Recorder<'a> {
    context: &'a Context,
    program: &'a Executable,
    bind_groups: &'a [BindGroup],
    /// It ends before its encoder.
    pass: Option<ComputePass<'static>>,
    encoder: Option<CommandEncoder>,
    /// The dispatches in the encoder, and their products.
    count: usize,
    products: usize,
    done: Recording,
}

impl<'a> Recorder<'a> {
    pub fn new(
        context: &'a Context,
        program: &'a Executable,
        bind_groups: &'a [BindGroup],
    ) -> Self {
        Self {
            context,
            program,
            bind_groups,
            pass: None,
            encoder: None,
            count: 0,
            products: 0,
            done: Recording::default(),
        }
    }

    /// For anything but a dispatch.
    pub fn encoder(&mut self) -> &mut CommandEncoder {
        self.pass = None;
        self.encoder
            .get_or_insert_with(|| self.context.device.create_command_encoder(&Default::default()))
    }

    /// `positions` are those of the loops around it. A dispatch that is timed has a pass of its own.
    pub fn dispatch(
        &mut self,
        dispatch: &Dispatch,
        positions: &[usize],
        stopwatch: Option<&mut Stopwatch>,
    ) {
        if !self.has_room_for(dispatch) {
            self.cut();
        }
        let timestamp_writes = stopwatch.map(|stopwatch| stopwatch.lap(dispatch.kernel));
        let mut pass =
            self.pass.take().filter(|_| timestamp_writes.is_none()).unwrap_or_else(|| {
                self.encoder()
                    .begin_compute_pass(&ComputePassDescriptor { label: None, timestamp_writes })
                    .forget_lifetime()
            });
        let starts = dispatch.arguments.iter().map(|start| start.at(positions) as u32);
        let arguments = Vec::from_iter([0].into_iter().chain(starts));
        pass.set_pipeline(&self.program.bindings[dispatch.bind_group].0.raw);
        pass.set_bind_group(0, &self.bind_groups[dispatch.bind_group], &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&arguments));
        pass.dispatch_workgroups(dispatch.groups[0], dispatch.groups[1], 1);
        (self.pass, self.count) = (Some(pass), self.count + 1);
        self.products += dispatch.products;
    }

    /// Whether it can go into the same submission as those before it.
    pub fn has_room_for(&self, dispatch: &Dispatch) -> bool {
        self.count < MAX_DISPATCHES
            && (self.products == 0 || self.products + dispatch.products <= MAX_PRODUCTS)
    }

    fn cut(&mut self) {
        (self.pass, self.products) = (None, 0);
        self.done.buffers.extend(self.encoder.take().map(CommandEncoder::finish));
        self.done.dispatches += std::mem::take(&mut self.count);
    }

    /// All that has been recorded so far.
    pub fn take(&mut self) -> Recording {
        self.cut();
        std::mem::take(&mut self.done)
    }
}
