//! Shows whether the device ran all its work.
//!
//! wgpu makes a command buffer of each compute pass, and one of the copies between two passes. When
//! Metal aborts one, wgpu reports nothing, and those after it succeed.
//!
//! So a batch is a series of rounds, each of some copies and then a pass. A round's last copy brings
//! a ticket, which names the mark that the logbook should hold and the next one. Its last dispatch
//! moves the mark on, if it is that one. Once either is lost, the mark never catches up.

use wgpu::BufferUsages;

use super::batch::Position;
use super::driver::Driver;
use crate::Result;

/// The size of a copy of the mark.
pub(super) const LOGBOOK_BYTES: usize = size_of::<u32>();
/// In one batch.
pub(super) const MOST_ROUNDS: usize = 64;
pub(super) const TICKET_BYTES: usize = 2 * size_of::<u32>();

pub(super) struct Logbook {
    /// The mark, and then the last ticket.
    buffer: wgpu::Buffer,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
}

/// The mark before `round` of batch `number`.
fn mark(number: usize, round: usize) -> u32 {
    number.wrapping_mul(MOST_ROUNDS).wrapping_add(round) as u32
}

impl Logbook {
    pub fn new(driver: &Driver) -> Result<Self> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = driver.create_own_buffer(LOGBOOK_BYTES + TICKET_BYTES, usage)?;
        let (device, label) = (&driver.device, Some("logbook"));
        let text = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/shaders/wgsl/logbook.wgsl"));
        let source = wgpu::ShaderSource::Wgsl(text.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: Some("main"),
            compilation_options: Default::default(),
            cache: None,
        });
        let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }],
        });
        driver.check()?;
        Ok(Self { buffer, pipeline, bindings })
    }

    /// The words of the tickets for the `rounds` of batch `number`.
    pub fn tickets(number: usize, rounds: usize) -> impl Iterator<Item = u32> {
        (0..rounds).flat_map(move |round| {
            let next = if round + 1 == rounds { MOST_ROUNDS } else { round + 1 };
            [mark(number, round), mark(number, next)]
        })
    }

    pub fn end_copies(&self, encoder: &mut wgpu::CommandEncoder, (ticket, offset): Position) {
        let [from, to, len] = [offset, LOGBOOK_BYTES, TICKET_BYTES].map(|bytes| bytes as u64);
        encoder.copy_buffer_to_buffer(ticket, from, &self.buffer, to, len);
    }

    pub fn end_pass(&self, mut pass: wgpu::ComputePass) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
    }

    /// If this copy is lost, `to` keeps an older mark, which fails the check too.
    pub fn copy_mark(&self, encoder: &mut wgpu::CommandEncoder, to: &wgpu::Buffer) {
        encoder.copy_buffer_to_buffer(&self.buffer, 0, to, 0, LOGBOOK_BYTES as u64);
    }

    /// Checks a `copy` of the mark that was taken at the end of batch `number`.
    pub fn check(driver: &Driver, copy: &[u8], number: usize) -> Result<()> {
        if copy.starts_with(&mark(number, MOST_ROUNDS).to_ne_bytes()) {
            return Ok(());
        }
        Err(driver.fail("it dropped some work, as after a timeout or a lack of memory"))
    }
}
