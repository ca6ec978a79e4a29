//! What NCCL needs to know of a CUDA back end.

use std::any::Any;
use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

/// Device memory that NCCL can move.
///
/// # Safety
///
/// The addresses are those of device memory in the context of the rank's [`ComputeStream`]. They
/// stay valid, and belong to no other buffer, until the value is dropped. Whatever else reads or
/// writes them is queued on that stream.
pub unsafe trait CudaMemory: 'static {
    /// The device addresses of its bytes.
    fn addresses(&self) -> Range<u64>;
}

/// The stream on which a rank computes.
#[derive(Clone)]
pub struct ComputeStream {
    pub(super) context: Handle,
    pub(super) stream: Handle,
    pub(super) uuid: [u8; 16],
    _owner: Arc<dyn Any + Send + Sync>,
}

impl ComputeStream {
    /// Describes `stream`, which runs on the GPU that `uuid` names.
    ///
    /// # Safety
    ///
    /// `context` is a `CUcontext` and `stream` a `CUstream` in it, both from the driver that
    /// this crate finds. They stay valid for as long as `owner` lives.
    pub unsafe fn new(
        context: *mut c_void,
        stream: *mut c_void,
        uuid: [u8; 16],
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { context: Handle(context), stream: Handle(stream), uuid, _owner: owner }
    }
}

/// An object of the driver's or of NCCL's.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Handle(pub *mut c_void);

impl Handle {
    pub const NULL: Self = Self(std::ptr::null_mut());
}

// SAFETY: a handle is never dereferenced here, and NVIDIA's libraries take it from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}
