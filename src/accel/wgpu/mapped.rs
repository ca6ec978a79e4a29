//! Buffers in the host's memory, through which bytes reach and leave the device.

use std::sync::{Arc, OnceLock};

use wgpu::{BufferUsages, MapMode};

use super::driver::Driver;
use crate::Result;

/// Set to whether a mapping succeeded, once the device has finished with the buffer.
type Outcome = Arc<OnceLock<bool>>;

pub(super) struct Mapped {
    raw: wgpu::Buffer,
    mode: MapMode,
    outcome: Outcome,
}

/// A mapping that must be asked for after the commands that use the buffer are submitted.
pub(super) struct MapRequest(wgpu::Buffer, MapMode, Outcome);

impl MapRequest {
    pub fn make(self) {
        let Self(raw, mode, outcome) = self;
        raw.map_async(mode, .., move |result| {
            outcome.get_or_init(|| result.is_ok());
        });
    }
}

impl Mapped {
    pub fn new(driver: &Driver, mode: MapMode, size: usize) -> Result<Self> {
        let usage = match mode {
            MapMode::Read => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            MapMode::Write => BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        };
        let raw = driver.create_own_buffer(size, usage)?;
        Ok(Self { raw, mode, outcome: Arc::new(OnceLock::from(true)) })
    }

    pub fn raw(&self) -> &wgpu::Buffer {
        &self.raw
    }

    /// Gives it to the device, until the returned request is served.
    pub fn lend(&mut self) -> MapRequest {
        if self.mode == MapMode::Write {
            self.raw.unmap();
        }
        self.outcome = Outcome::default();
        MapRequest(self.raw.clone(), self.mode, Arc::clone(&self.outcome))
    }

    fn wait(&self, driver: &Driver) -> Result<()> {
        driver.poll_until(|| self.outcome.get().is_some())?;
        match self.outcome.get() {
            Some(true) => Ok(()),
            _ => Err(driver.fail("a transfer did not complete")),
        }
    }

    /// `offset` is a multiple of 8, and the length of `bytes` one of 4.
    pub fn write(&self, driver: &Driver, offset: usize, bytes: &[u8]) -> Result<()> {
        self.wait(driver)?;
        let view = self.raw.get_mapped_range_mut(offset as u64..(offset + bytes.len()) as u64);
        view.map_err(|cause| driver.fail(cause))?.copy_from_slice(bytes);
        Ok(())
    }

    /// Shows `look` its bytes, which ends the mapping.
    pub fn read<T>(&self, driver: &Driver, look: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.wait(driver)?;
        let seen = look(&self.raw.get_mapped_range(..).map_err(|cause| driver.fail(cause))?);
        self.raw.unmap();
        Ok(seen)
    }
}
