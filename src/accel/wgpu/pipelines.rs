//! Compiles each variant of a kernel once.

mod cache_file;

use std::cell::RefCell;
use std::collections::HashMap;
use std::num::NonZeroU64;
use std::rc::Rc;

use cache_file::CacheFile;
use wgpu::{BindGroupLayoutEntry, BindingResource, BindingType, BufferBindingType};

use super::batch::PARAMETER_BYTES;
use super::driver::{Driver, count};
use super::source::Variant;
use crate::{Error, Result};

/// Their inner loops do little but read workgroup memory, and each check is a `min` on a read.
const WITHOUT_BOUNDS_CHECKS: [&str; 3] = ["attention", "attention_dquery", "attention_dkey"];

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
        all.iter().map(|(variant, own)| (variant.kernel, variant.source(own.immediate))).collect()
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
            .map(|own| BufferBindingType::Storage { read_only: !own.writable });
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
            bounds_checks: !WITHOUT_BOUNDS_CHECKS.contains(&variant.kernel),
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop of our shaders ends. The kernels with no bounds checks stay in bounds
        // whatever their operands hold:
        // - A slot of workgroup memory comes from a thread's band and seat, a vector below `BAND`
        //   and a column below `COLUMNS`, or below `TILE` in one half. Other arrays have constant
        //   indices, and a vector is indexed only by a seat below `row_count`, which is at most 4.
        // - An element of an operand comes from a workgroup below `p.groups`, a row clamped to the
        //   last, a column that `columns_before` clamps, and a vector below `p.width`. Those bounds
        //   are the shapes of the bound operands. Operands that share strides are dense and of one
        //   shape, as `attention_sizes` and `check_attention_gradients` ensure, and an `Operand`
        //   lies within its buffer.
        // - The search of `sample_starts` ends at `p.samples`, its last index.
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
