//! Collects dispatches and copies, and submits many at once.

use std::ops::Range;

use wgpu::{BufferUsages, MapMode};

use super::driver::{Driver, count};
use super::logbook::{Logbook, MOST_ROUNDS, TICKET_BYTES};
use super::mapped::{MapRequest, Mapped};
use crate::Result;

/// Enough to hide the cost of a submit, and few enough that the device starts early.
const MOST_COMMANDS: usize = 96;
/// The room for one dispatch's parameters, and the largest alignment that a uniform can need.
pub(super) const PARAMETER_BYTES: usize = 256;
/// After the parameters come the batch's tickets for the logbook.
const PARAMETER_ROOM: usize = MOST_COMMANDS * PARAMETER_BYTES + MOST_ROUNDS * TICKET_BYTES;
const _: () = assert!(MOST_COMMANDS / 2 < MOST_ROUNDS);
/// The multiplications after which a batch ends, since some watchdogs time a whole submit.
const MOST_WORK: usize = 1 << 33;
/// The most that one batch uploads.
pub(super) const UPLOAD_BYTES: usize = 2 << 20;
/// The batches in flight. The host waits when it is this far ahead of the device.
const DEPTH: usize = 8;
/// All the buffers through which batches upload.
pub(super) const OUTBOXES_BYTES: usize = DEPTH * (PARAMETER_ROOM + UPLOAD_BYTES);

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

struct Transfer {
    from: (wgpu::Buffer, u64),
    to: (wgpu::Buffer, u64),
    len: u64,
}

enum Command {
    Dispatch(Dispatch),
    Copy(Transfer),
}

pub(super) struct Batch {
    commands: Vec<Command>,
    requests: Vec<MapRequest>,
    /// Taken in turn. Each holds a batch's uniform parameters, and then its uploads.
    outboxes: Vec<Mapped>,
    uploaded: usize,
    uniforms: wgpu::Buffer,
    submitted: usize,
    work: usize,
    logbook: Logbook,
    /// Where the logbook is to be copied, after this batch's last round.
    logbook_to: Vec<wgpu::Buffer>,
    /// Lets a test lose some of the next batch's command buffers, as Metal does those it aborts.
    /// Each round has two, and the logbook's copies one.
    pub to_drop: Range<usize>,
}

impl Batch {
    pub fn new(driver: &Driver) -> Result<Self> {
        let outbox = |_| Mapped::new(driver, MapMode::Write, PARAMETER_ROOM + UPLOAD_BYTES);
        let outboxes = (0..DEPTH).map(outbox).collect::<Result<_>>()?;
        let usage = BufferUsages::UNIFORM | BufferUsages::COPY_DST;
        Ok(Self {
            commands: Vec::new(),
            requests: Vec::new(),
            outboxes,
            uploaded: 0,
            uniforms: driver.create_own_buffer(PARAMETER_ROOM, usage)?,
            submitted: 0,
            work: 0,
            logbook: Logbook::new(driver)?,
            logbook_to: Vec::new(),
            to_drop: 0..0,
        })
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

    /// Counts the `multiplications` of the last dispatches.
    pub fn add_work(&mut self, driver: &Driver, multiplications: usize) -> Result<()> {
        self.work = self.work.saturating_add(multiplications);
        if self.work >= MOST_WORK { self.submit(driver) } else { Ok(()) }
    }

    /// Makes this batch end by copying the logbook to the start of `buffer`.
    pub fn copy_logbook_to(&mut self, buffer: &wgpu::Buffer) {
        self.logbook_to.push(buffer.clone());
    }

    /// The same for a buffer that holds nothing else, which is then mapped.
    pub fn lend_for_logbook(&mut self, receipt: &mut Mapped) {
        self.copy_logbook_to(receipt.raw());
        self.requests.push(receipt.lend());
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
        self.push(driver, Command::Copy(Transfer { from, to, len: len as u64 }))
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
        let (rounds, mut words) = (rounds(&commands), uniform_parameters(&commands));
        let uniform_bytes = size_of_val(&words[..]);
        words.extend(Logbook::tickets(self.submitted, rounds.len()));
        let outbox = &mut self.outboxes[self.submitted % DEPTH];
        outbox.write(driver, 0, bytemuck::cast_slice(&words))?;
        requests.push(outbox.lend());

        let mut encoder = driver.device.create_command_encoder(&Default::default());
        let dropped = std::mem::take(&mut self.to_drop);
        if !dropped.contains(&0) {
            encoder.copy_buffer_to_buffer(outbox.raw(), 0, &self.uniforms, 0, uniform_bytes as u64);
        }
        for (index, round) in rounds.iter().enumerate() {
            if !dropped.contains(&(2 * index)) {
                round.encode_copies(&mut encoder);
                let ticket = (outbox.raw(), uniform_bytes + index * TICKET_BYTES);
                self.logbook.end_copies(&mut encoder, ticket);
            }
            if !dropped.contains(&(2 * index + 1)) {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                round.encode_dispatches(&mut pass);
                self.logbook.end_pass(pass);
            }
        }
        for to in self.logbook_to.drain(..).filter(|_| !dropped.contains(&(2 * rounds.len()))) {
            self.logbook.copy_mark(&mut encoder, &to);
        }
        driver.watch.time(|| driver.queue.submit([encoder.finish()]));
        count(&driver.counters.submits);
        requests.into_iter().for_each(MapRequest::make);
        (self.submitted, self.uploaded, self.work) = (self.submitted + 1, 0, 0);
        driver.check()
    }
}

/// Command `i` has its parameters at `i·PARAMETER_BYTES`.
fn uniform_parameters(commands: &[Command]) -> Vec<u32> {
    let mut words = Vec::new();
    for (index, command) in commands.iter().enumerate() {
        if let Command::Dispatch(Dispatch { parameters, immediate: false, .. }) = command {
            words.resize(index * PARAMETER_BYTES / 4, 0);
            words.extend(parameters);
        }
    }
    words
}

/// Some copies and then a compute pass. The logbook adds to both, so either may be empty.
#[derive(Default)]
struct Round<'a> {
    copies: Vec<&'a Transfer>,
    /// Each with its index among the batch's commands.
    dispatches: Vec<(usize, &'a Dispatch)>,
}

fn rounds(commands: &[Command]) -> Vec<Round<'_>> {
    let (mut rounds, mut round) = (Vec::new(), Round::default());
    for (index, command) in commands.iter().enumerate() {
        match command {
            Command::Dispatch(dispatch) => round.dispatches.push((index, dispatch)),
            Command::Copy(transfer) => {
                if !round.dispatches.is_empty() {
                    rounds.push(std::mem::take(&mut round));
                }
                round.copies.push(transfer);
            }
        }
    }
    rounds.push(round);
    rounds
}

impl Round<'_> {
    fn encode_copies(&self, encoder: &mut wgpu::CommandEncoder) {
        for Transfer { from, to, len } in &self.copies {
            encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *len);
        }
    }

    fn encode_dispatches(&self, pass: &mut wgpu::ComputePass) {
        for &(index, dispatch) in &self.dispatches {
            pass.set_pipeline(&dispatch.pipeline);
            if dispatch.immediate {
                pass.set_bind_group(0, &dispatch.bindings, &[]);
                pass.set_immediates(0, bytemuck::cast_slice(&dispatch.parameters));
            } else {
                pass.set_bind_group(0, &dispatch.bindings, &[(index * PARAMETER_BYTES) as u32]);
            }
            pass.dispatch_workgroups(dispatch.grid[0], dispatch.grid[1], 1);
        }
    }
}
