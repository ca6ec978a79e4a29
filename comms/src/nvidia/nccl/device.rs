//! Streams and events in the context of a rank's compute stream.

use std::ffi::{c_int, c_uint};

use super::api::{Address, Api};
use crate::Result;
use crate::nvidia::ComputeStream;
use crate::nvidia::stream::Handle;

const CU_STREAM_NON_BLOCKING: c_uint = 1;
const CU_EVENT_DISABLE_TIMING: c_uint = 2;
const CUDA_ERROR_NOT_READY: c_int = 600;

/// It keeps the context alive.
#[derive(Clone)]
pub(super) struct Device {
    pub api: &'static Api,
    pub compute: ComputeStream,
}

impl Device {
    /// Makes the context this thread's. NCCL takes the GPU from it too.
    pub fn enter(&self) -> Result<()> {
        // SAFETY: the compute stream keeps its context alive.
        let status = unsafe { (self.api.driver.cuCtxSetCurrent)(self.compute.context) };
        self.api.cuda("use the GPU's context", status)
    }

    /// A stream of the highest priority, so that its kernels, which other GPUs wait for, start
    /// ahead of the compute stream's queued blocks.
    pub fn urgent_stream(&self) -> Result<Stream> {
        self.enter()?;
        let (driver, action) = (&self.api.driver, "create a stream");
        let (mut lowest, mut highest, mut handle) = (0, 0, Handle::NULL);
        // SAFETY: it writes two integers.
        let status = unsafe { (driver.cuCtxGetStreamPriorityRange)(&mut lowest, &mut highest) };
        self.api.cuda(action, status)?;
        // SAFETY: it writes one handle.
        let status = unsafe {
            (driver.cuStreamCreateWithPriority)(&mut handle, CU_STREAM_NON_BLOCKING, highest)
        };
        self.api.cuda(action, status)?;
        Ok(Stream { handle, device: self.clone() })
    }

    /// Queues a copy on the compute stream.
    ///
    /// # Safety
    ///
    /// Both ranges are memory of this context, and only that stream uses them.
    pub unsafe fn copy(&self, source: Address, target: Address, bytes: usize) -> Result<()> {
        self.enter()?;
        let copy = self.api.driver.cuMemcpyDtoDAsync_v2;
        // SAFETY: the caller vouches for the memory, and the stream is alive.
        self.api.cuda("copy a buffer", unsafe { copy(target, source, bytes, self.compute.stream) })
    }

    pub fn event(&self) -> Result<Event> {
        self.enter()?;
        let mut handle = Handle::NULL;
        // SAFETY: it writes one handle.
        let status =
            unsafe { (self.api.driver.cuEventCreate)(&mut handle, CU_EVENT_DISABLE_TIMING) };
        self.api.cuda("create an event", status)?;
        Ok(Event { handle, device: self.clone() })
    }
}

pub(super) struct Stream {
    pub handle: Handle,
    device: Device,
}

impl Stream {
    /// Holds this stream's later work until the compute stream has done what it has been given,
    /// which is when the returned event happens.
    pub fn follow_compute(&self) -> Result<Event> {
        let event = self.device.event()?;
        event.record_on(self.device.compute.stream)?;
        event.hold(self.handle).map(|()| event)
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.device.enter();
        // SAFETY: the stream is ours, and the driver lets its work finish.
        unsafe { (self.device.api.driver.cuStreamDestroy_v2)(self.handle) };
    }
}

pub(super) struct Event {
    handle: Handle,
    device: Device,
}

impl Event {
    pub fn record(&self, stream: &Stream) -> Result<()> {
        self.record_on(stream.handle)
    }

    /// Holds the compute stream's later work until the event has happened.
    pub fn hold_compute(&self) -> Result<()> {
        self.device.enter()?;
        self.hold(self.device.compute.stream)
    }

    pub fn has_happened(&self) -> Result<bool> {
        self.device.enter()?;
        let api = self.device.api;
        // SAFETY: the event is alive.
        match unsafe { (api.driver.cuEventQuery)(self.handle) } {
            CUDA_ERROR_NOT_READY => Ok(false),
            status => api.cuda("finish a collective", status).map(|()| true),
        }
    }

    fn record_on(&self, stream: Handle) -> Result<()> {
        let api = self.device.api;
        // SAFETY: the event and the stream are alive, and of one context.
        api.cuda("record an event", unsafe { (api.driver.cuEventRecord)(self.handle, stream) })
    }

    fn hold(&self, stream: Handle) -> Result<()> {
        let api = self.device.api;
        // SAFETY: the event and the stream are alive.
        let status = unsafe { (api.driver.cuStreamWaitEvent)(stream, self.handle, 0) };
        api.cuda("order two streams", status)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _ = self.device.enter();
        // SAFETY: the event is ours, and the driver keeps it for streams that still wait for it.
        unsafe { (self.device.api.driver.cuEventDestroy_v2)(self.handle) };
    }
}
