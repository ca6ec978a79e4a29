//! The least of a CUDA back end: a context, a compute stream, and copies on it.

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::io::{Write, stderr};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::{env, ptr, thread};

use gradmesh_comms::nvidia::{ComputeStream, CudaMemory, Library, Nccl, load};

use crate::conformance::Memory;

type Handle = *mut c_void;

/// Calls a function of the driver, and gives its status.
macro_rules! attempt {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> c_int;
        let driver = load(Library::Driver).unwrap();
        // SAFETY: each use spells out the signature in cuda.h, and passes live objects.
        unsafe { driver.symbol::<Function>(stringify!($name)).unwrap()($($argument),*) }
    }};
}

macro_rules! call {
    ($name:ident $arguments:tt) => {
        assert_eq!(attempt!($name $arguments), 0, stringify!($name))
    };
}

pub fn on_stand_ins() -> bool {
    env::var_os("CUDA_STANDIN").is_some()
}

/// What the stand-in for NCCL has counted on this thread's GPU.
pub fn counted(name: &CStr) -> i64 {
    type Counter = unsafe extern "C" fn(*const c_char) -> i64;
    let nccl = load(Library::Nccl).unwrap();
    // SAFETY: that is its signature, and the name is a C string.
    unsafe { nccl.symbol::<Counter>("cudaStandinNcclCounter").unwrap()(name.as_ptr()) }
}

/// Says that the running test is skipped, past the harness's capture.
pub fn skip(reason: &str) {
    let line = format!("SKIPPED {}: {reason}\n", thread::current().name().unwrap());
    stderr().write_all(line.as_bytes()).unwrap();
}

/// Whether there are NCCL and this many GPUs. If not, the test is skipped, or fails.
pub fn has_gpus(needed: usize) -> bool {
    let count = load(Library::Driver).and_then(|_| Nccl::version()).and_then(|_| {
        let mut count = 0;
        match attempt!(cuInit(0 => c_uint)) {
            0 => call!(cuDeviceGetCount(&mut count => *mut c_int)),
            status => return Err(format!("cuInit gave error {status}")),
        }
        Ok(count as usize)
    });
    let (reason, is_required) = match count {
        Ok(count) if count >= needed => return true,
        Ok(count) => (format!("it needs {needed} GPUs, and there are {count}"), on_stand_ins()),
        Err(reason) => (reason, env::var_os("GRADMESH_REQUIRE_CUDA").is_some()),
    };
    assert!(!is_required, "{reason}");
    skip(&reason);
    false
}

struct Gpu {
    device: c_int,
    context: usize,
    stream: usize,
    heap: Mutex<Heap>,
}

/// Everything is kept to the end, since freeing waits for the GPU.
#[derive(Default)]
struct Heap {
    blocks: Vec<u64>,
    /// The rest of the last block.
    free: Range<u64>,
    /// The sources of copies that may not have run yet.
    uploads: Vec<Vec<u8>>,
}

impl Heap {
    /// Small buffers share a block, since some tests make tens of thousands.
    fn take(&mut self, len: usize) -> u64 {
        let len = len.next_multiple_of(256);
        if self.free.end - self.free.start < len as u64 {
            let (mut block, size) = (0, len.max(64 << 10));
            call!(cuMemAlloc_v2(&mut block => *mut u64, size => usize));
            self.blocks.push(block);
            self.free = block..block + size as u64;
        }
        self.free.start += len as u64;
        self.free.start - len as u64
    }
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<Gpu>>> = const { RefCell::new(None) };
}

/// Runs `body` with a new stream on GPU `ordinal`, where this thread's buffers then live.
pub fn on_gpu<T>(ordinal: usize, body: impl FnOnce(ComputeStream) -> T) -> T {
    let (mut device, mut uuid) = (0, [0; 16]);
    let (mut context, mut stream): (Handle, Handle) = (ptr::null_mut(), ptr::null_mut());
    call!(cuInit(0 => c_uint));
    call!(cuDeviceGet(&mut device => *mut c_int, ordinal as c_int => c_int));
    call!(cuDeviceGetUuid_v2(&mut uuid => *mut [u8; 16], device => c_int));
    call!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, device => c_int));
    call!(cuCtxSetCurrent(context => Handle));
    call!(cuStreamCreate(&mut stream => *mut Handle, 1 => c_uint));
    let heap = Mutex::default();
    let gpu = Arc::new(Gpu { device, context: context as usize, stream: stream as usize, heap });
    CURRENT.set(Some(gpu.clone()));
    // SAFETY: `gpu` keeps the context and the stream until it is dropped.
    let result = body(unsafe { ComputeStream::new(context, stream, uuid, gpu) });
    CURRENT.set(None);
    result
}

impl Drop for Gpu {
    fn drop(&mut self) {
        attempt!(cuCtxSetCurrent(self.context as Handle => Handle));
        attempt!(cuStreamSynchronize(self.stream as Handle => Handle));
        for address in &self.heap.get_mut().unwrap().blocks {
            attempt!(cuMemFree_v2(*address => u64));
        }
        attempt!(cuStreamDestroy_v2(self.stream as Handle => Handle));
        attempt!(cuDevicePrimaryCtxRelease_v2(self.device => c_int));
    }
}

#[derive(Clone)]
pub struct Buffer {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
}

impl Buffer {
    /// Queues a copy on the compute stream.
    pub fn copy_from(&self, source: &Self) {
        assert_eq!(self.len, source.len);
        call!(cuMemcpyDtoDAsync_v2(
            self.address => u64, source.address => u64, self.len => usize, self.stream() => Handle
        ));
    }

    /// Blocks until the compute stream is idle.
    pub fn synchronise(&self) {
        call!(cuStreamSynchronize(self.stream() => Handle));
    }

    fn stream(&self) -> Handle {
        self.gpu.stream as Handle
    }
}

// SAFETY: the allocation lives as long as `gpu`, and every copy is on its stream.
unsafe impl CudaMemory for Buffer {
    fn addresses(&self) -> Range<u64> {
        self.address..self.address + self.len as u64
    }
}

impl Memory for Buffer {
    fn upload(bytes: Vec<u8>) -> Self {
        let (gpu, len) = (CURRENT.with_borrow(Clone::clone).unwrap(), bytes.len());
        let address = gpu.heap.lock().unwrap().take(len);
        call!(cuMemcpyHtoDAsync_v2(
            address => u64, bytes.as_ptr() => *const u8, len => usize, gpu.stream as Handle => Handle
        ));
        gpu.heap.lock().unwrap().uploads.push(bytes);
        Self { gpu, address, len }
    }

    fn download(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        call!(cuMemcpyDtoHAsync_v2(
            bytes.as_mut_ptr() => *mut u8, self.address => u64, self.len => usize,
            self.stream() => Handle
        ));
        self.synchronise();
        bytes
    }
}
