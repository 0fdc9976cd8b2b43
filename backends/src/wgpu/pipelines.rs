//! Compiled shaders. A device keeps them between programs, and drivers keep them on disk.

use std::collections::HashMap;
use std::sync::Arc;

use wgpu::{
    BindGroupLayout, BindGroupLayoutDescriptor, BindGroupLayoutEntry, BindingType,
    BufferBindingType, ComputePipeline, ComputePipelineDescriptor, PipelineCompilationOptions,
    PipelineLayoutDescriptor, ShaderModuleDescriptor, ShaderRuntimeChecks, ShaderSource,
    ShaderStages,
};

use super::context::{Context, explain};
use super::render::Source;
use crate::Error;
use crate::codegen::on_all_cores;

/// Beyond this many, those that no program uses go.
const MAX_KEPT: usize = 2048;

pub struct Pipeline {
    pub raw: ComputePipeline,
    pub layout: BindGroupLayout,
}

#[derive(Default)]
pub struct Pipelines(HashMap<Source, Arc<Pipeline>>);

impl Pipelines {
    pub fn get(
        &mut self,
        context: &Context,
        sources: &[Source],
    ) -> Result<Vec<Arc<Pipeline>>, Error> {
        if self.0.len() > MAX_KEPT {
            self.0.retain(|_, pipeline| Arc::strong_count(pipeline) > 1);
        }
        let new = Vec::from_iter(sources.iter().filter(|source| !self.0.contains_key(source)));
        let compiled = on_all_cores(&new, |source| {
            context
                .attempt(|| compile(context, source))
                .map_err(|error| Error::Wgpu(explain(&error)))
        });
        context.poll()?;
        for (source, pipeline) in new.into_iter().zip(compiled) {
            self.0.insert(source.clone(), pipeline?.into());
        }
        Ok(sources.iter().map(|source| self.0[source].clone()).collect())
    }
}

#[allow(unsafe_code)]
fn compile(Context { device, .. }: &Context, source: &Source) -> Pipeline {
    let entry = |(binding, &writes): (u32, &bool)| BindGroupLayoutEntry {
        binding,
        visibility: ShaderStages::COMPUTE,
        ty: BindingType::Buffer {
            ty: BufferBindingType::Storage { read_only: !writes },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    };
    let entries = Vec::from_iter((0..).zip(&source.writes).map(entry));
    let layout = device
        .create_bind_group_layout(&BindGroupLayoutDescriptor { label: None, entries: &entries });
    let whole = device.create_pipeline_layout(&PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(&layout)],
        immediate_size: 4 * source.arguments as u32,
    });
    let descriptor =
        ShaderModuleDescriptor { label: None, source: ShaderSource::Wgsl(source.wgsl().into()) };
    // A counter in each loop would keep it from being unrolled. Bounds are still checked.
    let checks = ShaderRuntimeChecks {
        force_loop_bounding: false,
        int_div_checks: false,
        ..ShaderRuntimeChecks::checked()
    };
    // SAFETY: every loop of the renderer's ends, and its divisions guard their divisors.
    let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
    let raw = device.create_compute_pipeline(&ComputePipelineDescriptor {
        label: None,
        layout: Some(&whole),
        module: &module,
        entry_point: Some("main"),
        compilation_options: PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    });
    Pipeline { raw, layout }
}
