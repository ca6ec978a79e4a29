//! The driver's objects, each released when it is dropped.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};

use gradmesh_comms::device_watch::DeviceWatch;

use super::libraries::driver::{self as sys, CUresult};
use super::survey::Card;
use crate::{Error, Result};

/// Calls a function of the driver in a [`Context`]. The caller supplies the `unsafe`.
macro_rules! call {
    ($context:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $context.call(stringify!($function), || {
            $crate::accel::cuda::libraries::driver::$function($($argument),*)
        })
    };
}
pub(super) use call;

/// A status in the driver's words.
pub(super) fn describe(status: CUresult) -> String {
    let text = |lookup: unsafe fn(CUresult, *mut *const c_char) -> CUresult| {
        let mut text = null();
        // SAFETY: each lookup leaves the pointer null, or points it at a static C string.
        unsafe {
            lookup(status, &mut text);
            (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy())
        }
    };
    match (text(sys::cuGetErrorString), text(sys::cuGetErrorName)) {
        (Some(meaning), Some(name)) => format!("{meaning} ({name})"),
        _ => format!("error {}", status as u32),
    }
}

/// A card's primary context, which cuBLAS and NCCL use too.
pub(super) struct Context {
    pub card: Card,
    pub raw: sys::CUcontext,
    /// Any call may block behind a kernel that hangs, so all go through it.
    pub watch: DeviceWatch,
    /// After one, the contents of the device's memory are unknown.
    failure: OnceLock<Error>,
}

// SAFETY: any thread may use the driver's handles, once it has made their context current.
unsafe impl Send for Context {}
// SAFETY: as above; the driver does its own locking.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(card: Card) -> Result<Arc<Self>> {
        let (mut raw, watch) = (null_mut(), DeviceWatch::new(card.to_string())?);
        // SAFETY: the survey that found the card has initialised the driver.
        match unsafe { sys::cuDevicePrimaryCtxRetain(&mut raw, card.device) } {
            CUresult::CUDA_SUCCESS => {
                Ok(Arc::new(Self { card, raw, watch, failure: OnceLock::new() }))
            }
            status => Err(Error::Device(format!(
                "cannot open {card}: {}; see with nvidia-smi whether another program holds it",
                describe(status)
            ))),
        }
    }

    /// Makes it this thread's context, or repeats the device's first failure.
    pub fn enter(&self) -> Result<()> {
        if let Some(failure) = self.failure.get() {
            return Err(failure.clone());
        }
        // SAFETY: `self` keeps the context alive.
        self.require("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(self.raw) })
    }

    /// Records a failure of the device, and returns the first that it had.
    pub fn fail(&self, problem: impl std::fmt::Display) -> Error {
        self.failure
            .get_or_init(|| Error::Device(format!("{} failed: {problem}", self.card)))
            .clone()
    }

    fn require(&self, name: &str, status: CUresult) -> Result<()> {
        match status {
            CUresult::CUDA_SUCCESS => Ok(()),
            _ => Err(self.fail(format_args!("{name} reports: {}", describe(status)))),
        }
    }

    pub fn call(&self, name: &str, function: impl FnOnce() -> CUresult) -> Result<()> {
        self.enter()?;
        self.require(name, self.watch.time(function))
    }

    /// Like [`call`](Self::call), but the status `refusal` gives `false`, and is no failure.
    pub fn attempt(
        &self,
        name: &str,
        refusal: CUresult,
        function: impl FnOnce() -> CUresult,
    ) -> Result<bool> {
        self.enter()?;
        let status = self.watch.time(function);
        if status == refusal { Ok(false) } else { self.require(name, status).map(|()| true) }
    }

    /// The card's memory that no process holds now.
    pub fn free_bytes(&self) -> Result<usize> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two integers.
        unsafe { call!(self, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(free)
    }

    /// Runs a destructor, even after a failure.
    pub fn release<T>(&self, destroy: impl FnOnce() -> T) {
        // SAFETY: `self` keeps the context alive.
        unsafe { sys::cuCtxSetCurrent(self.raw) };
        self.watch.time(destroy);
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it balances `new`, and every object of the context held `self`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.card.device) };
    }
}

/// A queue of work that never waits for another unless it is told to.
pub(super) struct Stream {
    pub context: Arc<Context>,
    pub raw: sys::CUstream,
}

// SAFETY: see `Context`.
unsafe impl Send for Stream {}
// SAFETY: see `Context`.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: it writes one handle.
        unsafe { call!(context, cuStreamCreate(&mut raw, flags)) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(self.context, cuStreamSynchronize(self.raw)) }
    }

    /// Makes `event` stand for the work queued so far.
    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.context, cuEventRecord(event.raw, self.raw)) }
    }

    /// Holds later work back until what `event` now stands for is done. The host does not wait.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(self.context, cuStreamWaitEvent(self.raw, event.raw, 0)) }
    }

    /// Waits for queued work, even after a failure, so that what it uses may be released.
    pub fn drain(&self) {
        // SAFETY: the stream is alive.
        self.context.release(|| unsafe { sys::cuStreamSynchronize(self.raw) });
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.drain();
        // SAFETY: this is the handle's last use.
        self.context.release(|| unsafe { sys::cuStreamDestroy_v2(self.raw) });
    }
}

/// A point in a stream. Until it is first recorded, it counts as done.
pub(super) struct Event {
    context: Arc<Context>,
    raw: sys::CUevent,
}

// SAFETY: see `Context`.
unsafe impl Send for Event {}

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        // A transfer thread that waits should sleep, and leave its core to the others.
        let flags = CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32;
        let mut raw = null_mut();
        // SAFETY: it writes one handle.
        unsafe { call!(context, cuEventCreate(&mut raw, flags)) }?;
        Ok(Self { context: Arc::clone(context), raw })
    }

    pub fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        let query = || unsafe { sys::cuEventQuery(self.raw) };
        self.context.attempt("cuEventQuery", CUresult::CUDA_ERROR_NOT_READY, query)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(self.context, cuEventSynchronize(self.raw)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use, and the driver lets a pending event go.
        self.context.release(|| unsafe { sys::cuEventDestroy_v2(self.raw) });
    }
}
