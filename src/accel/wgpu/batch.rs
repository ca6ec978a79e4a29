//! Collects dispatches and copies, and submits many at once.

use wgpu::{BufferUsages, MapMode};

use super::driver::{Driver, count};
use super::mapped::{MapRequest, Mapped};
use crate::{Error, Result};

/// Enough to hide the cost of a submit, and few enough that the device starts early.
const MOST_COMMANDS: usize = 96;
/// The room for one dispatch's parameters, and the largest alignment that a uniform can need.
pub(super) const PARAMETER_BYTES: usize = 256;
const PARAMETER_ROOM: usize = MOST_COMMANDS * PARAMETER_BYTES;
/// The most that one batch uploads.
pub(super) const UPLOAD_BYTES: usize = 1 << 20;
/// The batches in flight. The host waits when it is this far ahead of the device.
const DEPTH: usize = 8;

/// A buffer and a byte offset.
pub(super) type Position<'a> = (&'a wgpu::Buffer, usize);

pub(super) struct Dispatch {
    pub pipeline: wgpu::ComputePipeline,
    pub bindings: wgpu::BindGroup,
    pub parameters: Vec<u32>,
    /// Whether the parameters are immediates, and not in the uniform buffer.
    pub immediate: bool,
    pub grid: [u32; 2],
}

enum Command {
    Dispatch(Dispatch),
    Copy { from: (wgpu::Buffer, u64), to: (wgpu::Buffer, u64), len: u64 },
}

pub(super) struct Batch {
    commands: Vec<Command>,
    requests: Vec<MapRequest>,
    /// Taken in turn. Each holds a batch's uniform parameters, and then its uploads.
    outboxes: Vec<Mapped>,
    uploaded: usize,
    uniforms: wgpu::Buffer,
    submitted: usize,
}

impl Batch {
    pub fn new(driver: &Driver) -> Result<Self> {
        let outbox = |_| Mapped::new(driver, MapMode::Write, PARAMETER_ROOM + UPLOAD_BYTES);
        let outboxes = (0..DEPTH).map(outbox).collect::<Result<_>>()?;
        let uniforms =
            driver.create_buffer(PARAMETER_ROOM, BufferUsages::UNIFORM | BufferUsages::COPY_DST);
        let uniforms = uniforms.ok_or_else(|| Error::Device(format!("{} is full", driver.name)))?;
        let (commands, requests) = (Vec::new(), Vec::new());
        Ok(Self { commands, requests, outboxes, uploaded: 0, uniforms, submitted: 0 })
    }

    /// The buffer that holds the parameters of dispatches that have no immediates.
    pub fn uniforms(&self) -> &wgpu::Buffer {
        &self.uniforms
    }

    /// The count of batches before the one being collected.
    pub fn number(&self) -> usize {
        self.submitted
    }

    pub fn dispatch(&mut self, driver: &Driver, dispatch: Dispatch) -> Result<()> {
        count(&driver.counters.dispatches);
        self.push(driver, Command::Dispatch(dispatch))
    }

    /// Copies whole words, and then serves `request`.
    pub fn copy(
        &mut self,
        driver: &Driver,
        [from, to]: [Position; 2],
        len: usize,
        request: Option<MapRequest>,
    ) -> Result<()> {
        self.requests.extend(request);
        let [from, to] = [from, to].map(|(buffer, offset)| (buffer.clone(), offset as u64));
        self.push(driver, Command::Copy { from, to, len: len as u64 })
    }

    /// Writes whole words, after the commands so far. `Queue::write_buffer` would overtake those.
    pub fn upload(&mut self, driver: &Driver, (to, offset): Position, bytes: &[u8]) -> Result<()> {
        for (index, piece) in bytes.chunks(UPLOAD_BYTES).enumerate() {
            if self.uploaded + piece.len() > UPLOAD_BYTES {
                self.submit(driver)?;
            }
            let (outbox, start) =
                (&self.outboxes[self.submitted % DEPTH], PARAMETER_ROOM + self.uploaded);
            outbox.write(driver, start, piece)?;
            self.uploaded += piece.len().next_multiple_of(8);
            let from = outbox.raw().clone();
            self.copy(
                driver,
                [(&from, start), (to, offset + index * UPLOAD_BYTES)],
                piece.len(),
                None,
            )?;
        }
        Ok(())
    }

    fn push(&mut self, driver: &Driver, command: Command) -> Result<()> {
        self.commands.push(command);
        if self.commands.len() == MOST_COMMANDS { self.submit(driver) } else { driver.check() }
    }

    pub fn submit(&mut self, driver: &Driver) -> Result<()> {
        let (commands, mut requests) =
            (std::mem::take(&mut self.commands), std::mem::take(&mut self.requests));
        if commands.is_empty() {
            return driver.check();
        }
        let uniforms = uniform_parameters(&commands);
        let outbox = &mut self.outboxes[self.submitted % DEPTH];
        outbox.write(driver, 0, bytemuck::cast_slice(&uniforms))?;
        requests.push(outbox.lend());

        let mut encoder = driver.device.create_command_encoder(&Default::default());
        let len = size_of_val(&uniforms[..]) as u64;
        encoder.copy_buffer_to_buffer(outbox.raw(), 0, &self.uniforms, 0, len);
        encode(&mut encoder, &commands);
        driver.queue.submit([encoder.finish()]);
        count(&driver.counters.submits);
        requests.into_iter().for_each(MapRequest::make);
        (self.submitted, self.uploaded) = (self.submitted + 1, 0);
        driver.check()
    }
}

/// Command `i` has its parameters at `i·PARAMETER_BYTES`. There is at least one word.
fn uniform_parameters(commands: &[Command]) -> Vec<u32> {
    let mut words = vec![0];
    for (index, command) in commands.iter().enumerate() {
        if let Command::Dispatch(Dispatch { parameters, immediate: false, .. }) = command {
            words.resize(index * PARAMETER_BYTES / 4, 0);
            words.extend(parameters);
        }
    }
    words
}

fn encode(encoder: &mut wgpu::CommandEncoder, commands: &[Command]) {
    let mut commands = commands.iter().enumerate().peekable();
    while let Some(&(_, next)) = commands.peek() {
        if let Command::Copy { from, to, len } = next {
            encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *len);
            commands.next();
            continue;
        }
        let mut pass = encoder.begin_compute_pass(&Default::default());
        while let Some(&(index, Command::Dispatch(dispatch))) = commands.peek() {
            pass.set_pipeline(&dispatch.pipeline);
            if dispatch.immediate {
                pass.set_bind_group(0, &dispatch.bindings, &[]);
                pass.set_immediates(0, bytemuck::cast_slice(&dispatch.parameters));
            } else {
                pass.set_bind_group(0, &dispatch.bindings, &[(index * PARAMETER_BYTES) as u32]);
            }
            pass.dispatch_workgroups(dispatch.grid[0], dispatch.grid[1], 1);
            commands.next();
        }
    }
}
