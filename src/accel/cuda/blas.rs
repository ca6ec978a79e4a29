//! Matrix products on cuBLAS.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use super::CudaBuffer;
use super::driver::Stream;
use super::libraries::cublas::{
    self as sys, cublasComputeType_t, cublasGemmAlgo_t, cublasMath_t, cublasOperation_t,
    cublasStatus_t, cudaDataType,
};
use super::operand::Array;
use super::runtime::Runtime;
use crate::accel::DType;
use crate::accel::gpu_scratch::CUBLAS_WORKSPACE_BYTES;
use crate::{Error, Result};

/// The longest side, and the longest step between lines, that cuBLAS takes.
pub(super) const LONGEST: usize = c_int::MAX as usize;
/// The products of one call. Each may take a place on an axis of a grid, which has 65,535.
const MOST_PRODUCTS: usize = 1 << 15;

/// Matrices whose lines are contiguous.
#[derive(Clone, Copy)]
pub(super) struct Matrices {
    pub first: Array,
    /// Whether its lines are columns rather than rows.
    pub by_column: bool,
    /// The step from one line to the next, which is at least their length.
    pub pitch: usize,
    /// The step from one matrix to the next.
    pub step: usize,
}

impl Matrices {
    /// cuBLAS reads by column, so it sees rows as a transpose. That suits: `outᵀ = bᵀ·aᵀ`.
    fn operation(self) -> cublasOperation_t {
        if self.by_column { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
    }

    fn kind(self) -> cudaDataType {
        match self.first.dtype() {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_32F,
        }
    }

    fn address(self, index: usize) -> *mut c_void {
        self.first.skip(index * self.step).address as *mut c_void
    }
}

/// A cuBLAS handle on the compute stream.
pub(super) struct Blas {
    /// Whether f32 factors may be rounded to TF32.
    pub tf32: Cell<bool>,
    handle: sys::cublasHandle_t,
    stream: Arc<Stream>,
    /// With one of its own, its choice of algorithm does not depend on other streams.
    workspace: CudaBuffer,
}

/// Calls a function of cuBLAS in the context of `stream`.
fn call(stream: &Stream, name: &str, function: impl FnOnce() -> cublasStatus_t) -> Result<()> {
    stream.context.enter()?;
    let card = &stream.context.card;
    match stream.context.watch.time(function) {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Err(Error::Device(format!(
            "{card} has no memory left for cuBLAS ({name}); use a smaller batch, or stop other \
             programs on it"
        ))),
        status => Err(stream.context.fail(format!("{name} gave {status:?}"))),
    }
}

impl Blas {
    /// A runtime exists only once cuBLAS is loaded, with every function that is called here.
    pub fn new(runtime: &Runtime) -> Result<Self> {
        let is_before_hopper = runtime.context.card.capability < 90;
        let bytes = CUBLAS_WORKSPACE_BYTES / if is_before_hopper { 8 } else { 1 };
        let (workspace, stream) = (runtime.memory.allocate(bytes)?, &runtime.stream);
        let mut handle = null_mut();
        // SAFETY: it writes one handle.
        call(stream, "cublasCreate", || unsafe { sys::cublasCreate_v2(&mut handle) })?;
        let blas = Self { tf32: Cell::new(false), handle, stream: Arc::clone(stream), workspace };
        // The default mode, but partial sums stay in f32 even if the result is bf16.
        let mode = cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        let room = blas.workspace.address() as *mut c_void;
        // SAFETY: `blas` keeps the stream and the workspace for as long as the handle.
        unsafe {
            call(stream, "cublasSetMathMode", || sys::cublasSetMathMode(handle, mode))?;
            // This forgets any workspace, so it comes first.
            call(stream, "cublasSetStream", || sys::cublasSetStream_v2(handle, stream.raw.cast()))?;
            call(stream, "cublasSetWorkspace", || sys::cublasSetWorkspace_v2(handle, room, bytes))?;
        }
        Ok(blas)
    }

    /// Runs `work` with whole f32 factors, for a recurrence in which TF32's rounding would add up.
    pub fn without_tf32<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_allowed = self.tf32.replace(false);
        let result = work();
        self.tf32.set(was_allowed);
        result
    }

    /// The dtype in which it takes factors of `dtype`. Before capability 8.0 no tensor core takes
    /// bf16, and cuBLAS does not promise to, so they are widened. That is exact.
    pub fn factor_dtype(&self, dtype: DType) -> DType {
        if self.stream.context.card.capability >= 80 { dtype } else { DType::F32 }
    }

    /// Queues `out = a·b`, or `out += a·b`, for `[batch, rows, depth, columns]`.
    ///
    /// # Safety
    ///
    /// The matrices lie in this device's buffers, and no size or pitch is 0 or past [`LONGEST`].
    /// `a` and `b` have one dtype. `out` has that or f32, is by row, and overlaps nothing.
    pub unsafe fn multiply(
        &self,
        [batch, rows, depth, columns]: [usize; 4],
        [a, b, out]: [Matrices; 3],
        accumulate: bool,
    ) -> Result<()> {
        let compute = if self.tf32.get() && a.first.dtype() == DType::F32 {
            cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32
        } else {
            cublasComputeType_t::CUBLAS_COMPUTE_32F
        };
        let (alpha, beta) = (1f32, f32::from(accumulate));
        if batch == 1 {
            // SAFETY: the caller vouches for the matrices, and `alpha` and `beta` are read at once.
            return call(&self.stream, "cublasGemmEx", || unsafe {
                sys::cublasGemmEx(
                    self.handle,
                    b.operation(),
                    a.operation(),
                    columns as c_int,
                    rows as c_int,
                    depth as c_int,
                    from_ref(&alpha).cast(),
                    b.address(0),
                    b.kind(),
                    b.pitch as c_int,
                    a.address(0),
                    a.kind(),
                    a.pitch as c_int,
                    from_ref(&beta).cast(),
                    out.address(0),
                    out.kind(),
                    out.pitch as c_int,
                    compute,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
                )
            });
        }
        (0..batch).step_by(MOST_PRODUCTS).try_for_each(|first| {
            // SAFETY: as above.
            call(&self.stream, "cublasGemmStridedBatchedEx", || unsafe {
                sys::cublasGemmStridedBatchedEx(
                    self.handle,
                    b.operation(),
                    a.operation(),
                    columns as c_int,
                    rows as c_int,
                    depth as c_int,
                    from_ref(&alpha).cast(),
                    b.address(first),
                    b.kind(),
                    b.pitch as c_int,
                    b.step as i64,
                    a.address(first),
                    a.kind(),
                    a.pitch as c_int,
                    a.step as i64,
                    from_ref(&beta).cast(),
                    out.address(first),
                    out.kind(),
                    out.pitch as c_int,
                    out.step as i64,
                    MOST_PRODUCTS.min(batch - first) as c_int,
                    compute,
                    cublasGemmAlgo_t::CUBLAS_GEMM_DFALT,
                )
            })
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        self.stream.drain();
        // SAFETY: nothing that it queued is left, and this is the handle's last use.
        self.stream.context.release(|| unsafe { sys::cublasDestroy_v2(self.handle) });
    }
}
