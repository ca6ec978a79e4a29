//! Shows whether the device ran every batch.
//!
//! When Metal aborts a command buffer, wgpu reports nothing and later reads succeed. So each batch
//! ends by writing its number to the device, and each read checks the numbers since the last.

use wgpu::BufferUsages;

use super::driver::Driver;
use crate::Result;

/// The batches between two reads that can be checked. Only loading a huge model takes more.
const ENTRIES: usize = 1 << 14;
pub(super) const LOGBOOK_BYTES: usize = ENTRIES * size_of::<u32>();

pub(super) struct Logbook {
    pub buffer: wgpu::Buffer,
    checked: usize,
}

impl Logbook {
    pub fn new(driver: &Driver) -> Result<Self> {
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        Ok(Self { buffer: driver.create_own_buffer(LOGBOOK_BYTES, usage)?, checked: 0 })
    }

    /// The byte offset and the value of the entry of batch `number`.
    pub fn entry(number: usize) -> (u64, u32) {
        ((number % ENTRIES * size_of::<u32>()) as u64, (number as u32).wrapping_add(1))
    }

    /// Checks a `copy` of the buffer that was taken at the end of batch `last`.
    pub fn check(&mut self, driver: &Driver, copy: &[u8], last: usize) -> Result<()> {
        let first =
            std::mem::replace(&mut self.checked, last + 1).max((last + 1).saturating_sub(ENTRIES));
        let ran = |(offset, value): (u64, u32)| copy[offset as usize..][..4] == value.to_ne_bytes();
        match (first..=last).map(Self::entry).all(ran) {
            true => Ok(()),
            false => {
                Err(driver.fail("it dropped some work, as after a timeout or a lack of memory"))
            }
        }
    }
}
