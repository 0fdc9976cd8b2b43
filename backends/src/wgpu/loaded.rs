//! A program on a device.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use hetr_graph::program::Storage;
use wgpu::{BindGroup, BindGroupDescriptor, BindGroupEntry};

use super::context::Context;
use super::memory::Pages;
use super::pipelines::Pipeline;
use super::recorder::Recording;
use super::render::Page;
use super::route::Leg;
use crate::backend::Buffers;

pub struct Executable {
    pub legs: Vec<Leg>,
    /// Their ranges of the host's memory.
    pub inputs: Vec<std::ops::Range<usize>>,
    pub results: Vec<std::ops::Range<usize>>,
    pub kernels: usize,
    /// The bytes of the arena, of the host's memory and of the downloads.
    pub sizes: [usize; 3],
    /// The pipeline and the pages of each bind group.
    pub bindings: Vec<(Arc<Pipeline>, Vec<Page>)>,
    pub buffers: Buffers<Pages>,
    pub warm: RefCell<Warm>,
}

/// What is kept from call to call, for as long as the arena stays the same.
#[derive(Default)]
pub struct Warm {
    pub generation: u64,
    pub bind_groups: Vec<BindGroup>,
    /// Commands that were recorded while the device worked on the last call, by their leg and
    /// whether they go ahead. wgpu cannot replay them.
    pub recordings: HashMap<(usize, bool), Recording>,
}

impl Executable {
    pub fn storage<'a>(&'a self, storage: Storage, arena: &'a Pages) -> &'a Pages {
        self.buffers.get(storage).unwrap_or(arena)
    }

    pub fn bind_groups(&self, context: &Context, arena: &Pages) -> Vec<BindGroup> {
        let bind = |(pipeline, pages): &(Arc<Pipeline>, Vec<Page>)| {
            let entry = |(binding, &(storage, page)): (u32, &Page)| BindGroupEntry {
                binding,
                resource: self.storage(storage, arena).page(page).as_entire_binding(),
            };
            let entries = Vec::from_iter((0..).zip(pages).map(entry));
            context.device.create_bind_group(&BindGroupDescriptor {
                label: None,
                layout: &pipeline.layout,
                entries: &entries,
            })
        };
        self.bindings.iter().map(bind).collect()
    }
}
