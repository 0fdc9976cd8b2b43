//! Only Vulkan runs in the tests, so each shader is also translated for the other APIs.

use hetr_graph::program::Program;
use naga::back::{hlsl, msl, spv};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use naga::{AddressSpace, StorageAccess};

use crate::wgpu::render::Target;
use crate::wgpu::route::Route;

/// With no more than an adapter that hetr accepts may have.
pub fn check(program: &Program, target: Target) {
    let mut capabilities = Capabilities::SHADER_INT64 | Capabilities::IMMEDIATES;
    capabilities.set(Capabilities::SUBGROUP, target.subgroup > 1);
    capabilities.set(Capabilities::SHADER_FLOAT16, target.has_f16);
    let Ok(route) = Route::new(program, target) else { return };
    for source in &route.renderer.sources {
        let text = source.wgsl();
        translate(&text, capabilities).unwrap_or_else(|problem| panic!("{problem}"));
    }
}

fn translate(text: &str, capabilities: Capabilities) -> Result<(), String> {
    let module = naga::front::wgsl::parse_str(text).map_err(|error| error.emit_to_string(text))?;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    let info = info.map_err(|error| error.emit_to_string(text))?;

    let options = spv::Options { lang_version: (1, 3), ..Default::default() };
    spv::write_vec(&module, &info, &options, None).map_err(|error| format!("SPIR-V: {error}"))?;

    let mut resources = msl::EntryPointResources {
        immediates_buffer: Some(0),
        sizes_buffer: Some(1),
        ..Default::default()
    };
    for (_, variable) in module.global_variables.iter() {
        let (Some(binding), AddressSpace::Storage { access }) = (variable.binding, variable.space)
        else {
            continue;
        };
        let (buffer, mutable) =
            (Some(2 + binding.binding as u8), access.contains(StorageAccess::STORE));
        resources
            .resources
            .insert(binding, msl::BindTarget { buffer, mutable, ..Default::default() });
    }
    let per_entry_point_map = [("main".into(), resources)].into();
    let options = msl::Options {
        lang_version: (2, 3),
        per_entry_point_map,
        fake_missing_bindings: false,
        ..Default::default()
    };
    let (_, written) = msl::write_string(&module, &info, &options, &Default::default())
        .map_err(|error| format!("MSL: {error}"))?;
    written.entry_point_names[0].as_ref().map_err(|error| format!("MSL: {error}"))?;

    let options = hlsl::Options {
        shader_model: hlsl::ShaderModel::V6_2,
        immediates_target: Some(Default::default()),
        ..Default::default()
    };
    let written = hlsl::Writer::new(&mut String::new(), &options, &Default::default())
        .write(&module, &info, None);
    let written = written.map_err(|error| format!("HLSL: {error}"))?;
    written.entry_point_names[0].as_ref().map(drop).map_err(|error| format!("HLSL: {error}"))
}
