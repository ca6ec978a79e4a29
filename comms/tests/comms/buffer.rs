//! A buffer that behaves like a device's, and holds the ring to the terms of its loans.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use gradmesh_comms::{
    Access, Collective, ElementType, Error, HostBuffer, Result, Ring, Span, Staged,
};

use crate::conformance::Memory;

const GARBAGE: u8 = 0xA5;

#[derive(Clone, Default)]
pub struct Buffer(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    bytes: Vec<u8>,
    pub accesses: Vec<Access>,
    /// The thread on which each loan ended.
    pub returned_on: Vec<ThreadId>,
    pub fails_to_arrive: bool,
}

impl Buffer {
    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }
}

impl Memory for Buffer {
    fn upload(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(State { bytes, ..State::default() })))
    }

    fn download(&self) -> Vec<u8> {
        self.state().bytes.clone()
    }
}

impl HostBuffer for Buffer {
    fn stage(&self, range: Range<usize>, access: Access) -> Result<Box<dyn Staged>> {
        assert!(!range.is_empty(), "an empty span was staged");
        if range.end > self.state().bytes.len() {
            return Err(Error::Staging("the span is out of bounds".into()));
        }
        self.state().accesses.push(access);
        Ok(Box::new(HostCopy { buffer: self.clone(), range, access, bytes: Vec::new() }))
    }
}

struct HostCopy {
    buffer: Buffer,
    range: Range<usize>,
    access: Access,
    bytes: Vec<u8>,
}

impl Staged for HostCopy {
    fn arrive(&mut self) -> Result<()> {
        let state = self.buffer.state();
        if state.fails_to_arrive {
            return Err(Error::Staging("the device is lost".into()));
        }
        self.bytes = match self.access {
            Access::Write => vec![GARBAGE; self.range.len()],
            _ => state.bytes[self.range.clone()].to_vec(),
        };
        Ok(())
    }

    fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        assert_ne!(self.access, Access::Read);
        &mut self.bytes
    }

    fn finish(self: Box<Self>) -> Result<()> {
        if matches!(self.access, Access::Write | Access::Update) {
            self.buffer.state().bytes[self.range.clone()].copy_from_slice(&self.bytes);
        }
        Ok(())
    }
}

impl Drop for HostCopy {
    fn drop(&mut self) {
        self.buffer.state().returned_on.push(thread::current().id());
    }
}

pub fn zeros(len: usize) -> Span<Buffer> {
    Span { buffer: Buffer::upload(vec![0; 4 * len]), element: ElementType::F32, offset: 0, len }
}

pub fn barrier(ring: &Ring) -> Result<()> {
    Collective::<Buffer>::barrier(ring)
}

pub fn split(ring: &Ring, groups: &[Vec<usize>]) -> Ring {
    Collective::<Buffer>::split(ring, groups).unwrap()
}
