//! Compiles each variant of a kernel once.

mod cache_file;

use std::cell::RefCell;
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::time::Instant;

use cache_file::CacheFile;
use wgpu::{BindGroupLayoutEntry, BindingResource, BindingType, BufferBindingType};

use super::batch::PARAMETER_BYTES;
use super::driver::{Driver, count};
use super::source::Variant;
use crate::{Error, Result};

pub(super) struct Pipeline {
    pub raw: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    /// Whether its parameters are immediates.
    pub immediate: bool,
}

#[derive(Default)]
pub(super) struct Pipelines(RefCell<HashMap<Variant, Rc<Pipeline>>>);

impl Pipelines {
    pub fn get(
        &self,
        driver: &Driver,
        variant: Variant,
        parameter_bytes: usize,
    ) -> Result<Rc<Pipeline>> {
        if let Some(known) = self.0.borrow().get(&variant) {
            return Ok(Rc::clone(known));
        }
        assert!(parameter_bytes <= PARAMETER_BYTES, "{} has too many parameters", variant.kernel);
        let start = Instant::now();
        // Caught here, a compiler's refusal leaves the device usable.
        let scope = driver.device.push_error_scope(wgpu::ErrorFilter::Internal);
        let (pipeline, file) = Pipeline::compile(driver, &variant, parameter_bytes as u32);
        if let Some(cause) = pollster::block_on(scope.pop()) {
            let (name, kernel) = (&driver.name, variant.kernel);
            return Err(Error::Device(format!(
                "the driver of {name} cannot compile {kernel}: {cause}"
            )));
        }
        driver.check()?;
        tracing::debug!(kernel = variant.kernel, elapsed = ?start.elapsed(), "compiled a pipeline");
        if let Some(file) = file {
            file.save();
        }
        let pipeline = Rc::new(pipeline);
        self.0.borrow_mut().insert(variant, Rc::clone(&pipeline));
        Ok(pipeline)
    }

    /// The name and the WGSL of each.
    pub fn sources(&self) -> Vec<(&'static str, String)> {
        let all = self.0.borrow();
        all.iter()
            .map(|(variant, pipeline)| (variant.kernel, variant.source(pipeline.immediate)))
            .collect()
    }
}

fn layout_entry(binding: usize, ty: BufferBindingType) -> BindGroupLayoutEntry {
    let has_dynamic_offset = ty == BufferBindingType::Uniform;
    BindGroupLayoutEntry {
        binding: binding as u32,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: BindingType::Buffer { ty, has_dynamic_offset, min_binding_size: None },
        count: None,
    }
}

impl Pipeline {
    fn compile(
        driver: &Driver,
        variant: &Variant,
        parameter_bytes: u32,
    ) -> (Self, Option<CacheFile>) {
        let (device, label) = (&driver.device, Some(variant.kernel));
        let immediate = parameter_bytes <= device.limits().max_immediate_size;
        let storage = variant
            .bindings
            .iter()
            .map(|binding| BufferBindingType::Storage { read_only: !binding.writable });
        let kinds = storage.chain((!immediate).then_some(BufferBindingType::Uniform));
        let entries: Vec<_> =
            kinds.enumerate().map(|(index, kind)| layout_entry(index, kind)).collect();
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label,
            entries: &entries,
        });
        let whole_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: if immediate { parameter_bytes } else { 0 },
        });

        let text = variant.source(immediate);
        let file = CacheFile::open(device, variant.kernel, &text);
        let source = wgpu::ShaderSource::Wgsl(text.into());
        // The counters that bound loops keep a driver from unrolling them.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            bounds_checks: variant.has_bounds_checks,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop of our shaders ends, and the caller of `Kernel::without_bounds_checks`
        // answers for a kernel's indices.
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let raw = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&whole_layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: file.as_ref().map(|file| &file.cache),
        });
        count(&driver.counters.pipelines_created);
        (Self { raw, layout, immediate }, file)
    }

    /// `operands` are buffers, each with a first byte and a size.
    pub fn bind<'a>(
        &self,
        driver: &Driver,
        mut operands: Vec<(&'a wgpu::Buffer, usize, usize)>,
        uniforms: &'a wgpu::Buffer,
    ) -> wgpu::BindGroup {
        operands.extend((!self.immediate).then_some((uniforms, 0, PARAMETER_BYTES)));
        let entry = |((buffer, offset, size), binding): ((_, usize, usize), u32)| {
            let (offset, size) = (offset as u64, NonZeroU64::new(size as u64));
            let resource = BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size });
            wgpu::BindGroupEntry { binding, resource }
        };
        let entries: Vec<_> = operands.into_iter().zip(0..).map(entry).collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &self.layout, entries: &entries };
        driver.device.create_bind_group(&descriptor)
    }
}
