//! The functions of NVIDIA's libraries that this back end calls, with cudarc's types.
//!
//! They are looked up in the copy that [`load`] chose. cudarc's own loader would open whichever
//! has no version in its name, which may be a toolkit's stub or an old toolkit's, and would panic
//! if there were none.

use std::path::Path;

use gradmesh_comms::nvidia::{Library, load};

/// Makes a module like cudarc's `sys` of that name. Its functions need its `open` to have succeeded.
macro_rules! library {
    ($module:ident, $library:ident, $($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        #[allow(non_snake_case, clippy::too_many_arguments, reason = "they are NVIDIA's")]
        pub(super) mod $module {
            use std::ffi::*;
            use std::sync::OnceLock;

            pub use cudarc::$module::sys::*;

            use super::{Library, Path, load};

            /// Loads the library, checks that it has every function, and returns its path.
            pub fn open() -> Result<&'static Path, String> {
                let loaded = load(Library::$library)?;
                loaded.check_symbols(&[$(stringify!($name)),+]).map(|()| loaded.path.as_path())
            }

            $(pub unsafe fn $name($($argument: $type),*) -> $result {
                const _: unsafe fn($($type),*) -> $result = cudarc::$module::sys::$name;
                static FUNCTION: OnceLock<unsafe extern "C" fn($($type),*) -> $result> = OnceLock::new();
                let function = FUNCTION.get_or_init(|| {
                    // SAFETY: the constant above shows that this is the signature in NVIDIA's header.
                    let found = load(Library::$library).and_then(|loaded| unsafe { loaded.symbol(stringify!($name)) });
                    found.expect("`open` has found every function")
                });
                // SAFETY: the caller keeps to NVIDIA's rules for it.
                unsafe { function($($argument),*) }
            })+
        }
    };
}

library! {
    driver, Driver,
    cuInit(Flags: c_uint) -> CUresult;
    cuDriverGetVersion(driverVersion: *mut c_int) -> CUresult;
    cuGetErrorName(error: CUresult, pStr: *mut *const c_char) -> CUresult;
    cuGetErrorString(error: CUresult, pStr: *mut *const c_char) -> CUresult;
    cuDeviceGetCount(count: *mut c_int) -> CUresult;
    cuDeviceGet(device: *mut CUdevice, ordinal: c_int) -> CUresult;
    cuDeviceGetName(name: *mut c_char, len: c_int, dev: CUdevice) -> CUresult;
    cuDeviceGetUuid_v2(uuid: *mut CUuuid, dev: CUdevice) -> CUresult;
    cuDeviceGetAttribute(pi: *mut c_int, attrib: CUdevice_attribute, dev: CUdevice) -> CUresult;
    cuDeviceTotalMem_v2(bytes: *mut usize, dev: CUdevice) -> CUresult;
    cuDevicePrimaryCtxRetain(pctx: *mut CUcontext, dev: CUdevice) -> CUresult;
    cuDevicePrimaryCtxRelease_v2(dev: CUdevice) -> CUresult;
    cuCtxSetCurrent(ctx: CUcontext) -> CUresult;
    cuStreamCreate(phStream: *mut CUstream, Flags: c_uint) -> CUresult;
    cuStreamDestroy_v2(hStream: CUstream) -> CUresult;
    cuStreamSynchronize(hStream: CUstream) -> CUresult;
    cuStreamWaitEvent(hStream: CUstream, hEvent: CUevent, Flags: c_uint) -> CUresult;
    cuEventCreate(phEvent: *mut CUevent, Flags: c_uint) -> CUresult;
    cuEventRecord(hEvent: CUevent, hStream: CUstream) -> CUresult;
    cuEventQuery(hEvent: CUevent) -> CUresult;
    cuEventSynchronize(hEvent: CUevent) -> CUresult;
    cuEventDestroy_v2(hEvent: CUevent) -> CUresult;
    cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> CUresult;
    cuMemAlloc_v2(dptr: *mut CUdeviceptr, bytesize: usize) -> CUresult;
    cuMemFree_v2(dptr: CUdeviceptr) -> CUresult;
    cuMemHostAlloc(pp: *mut *mut c_void, bytesize: usize, Flags: c_uint) -> CUresult;
    cuMemFreeHost(p: *mut c_void) -> CUresult;
    cuMemcpyHtoDAsync_v2(
        dstDevice: CUdeviceptr, srcHost: *const c_void, ByteCount: usize, hStream: CUstream
    ) -> CUresult;
    cuMemcpyDtoHAsync_v2(
        dstHost: *mut c_void, srcDevice: CUdeviceptr, ByteCount: usize, hStream: CUstream
    ) -> CUresult;
    cuModuleLoadData(module: *mut CUmodule, image: *const c_void) -> CUresult;
    cuModuleUnload(hmod: CUmodule) -> CUresult;
    cuModuleGetFunction(hfunc: *mut CUfunction, hmod: CUmodule, name: *const c_char) -> CUresult;
    cuFuncSetAttribute(hfunc: CUfunction, attrib: CUfunction_attribute, value: c_int) -> CUresult;
    cuLaunchKernel(
        f: CUfunction, gridDimX: c_uint, gridDimY: c_uint, gridDimZ: c_uint, blockDimX: c_uint,
        blockDimY: c_uint, blockDimZ: c_uint, sharedMemBytes: c_uint, hStream: CUstream,
        kernelParams: *mut *mut c_void, extra: *mut *mut c_void
    ) -> CUresult;
}

library! {
    nvrtc, Nvrtc,
    nvrtcVersion(major: *mut c_int, minor: *mut c_int) -> nvrtcResult;
    nvrtcGetErrorString(result: nvrtcResult) -> *const c_char;
    nvrtcGetNumSupportedArchs(numArchs: *mut c_int) -> nvrtcResult;
    nvrtcGetSupportedArchs(supportedArchs: *mut c_int) -> nvrtcResult;
    nvrtcCreateProgram(
        prog: *mut nvrtcProgram, src: *const c_char, name: *const c_char, numHeaders: c_int,
        headers: *const *const c_char, includeNames: *const *const c_char
    ) -> nvrtcResult;
    nvrtcCompileProgram(
        prog: nvrtcProgram, numOptions: c_int, options: *const *const c_char
    ) -> nvrtcResult;
    nvrtcGetProgramLogSize(prog: nvrtcProgram, logSizeRet: *mut usize) -> nvrtcResult;
    nvrtcGetProgramLog(prog: nvrtcProgram, log: *mut c_char) -> nvrtcResult;
    nvrtcGetCUBINSize(prog: nvrtcProgram, cubinSizeRet: *mut usize) -> nvrtcResult;
    nvrtcGetCUBIN(prog: nvrtcProgram, cubin: *mut c_char) -> nvrtcResult;
    nvrtcDestroyProgram(prog: *mut nvrtcProgram) -> nvrtcResult;
}

library! {
    cublas, Cublas,
    cublasCreate_v2(handle: *mut cublasHandle_t) -> cublasStatus_t;
    cublasDestroy_v2(handle: cublasHandle_t) -> cublasStatus_t;
    cublasGetProperty(type_: libraryPropertyType, value: *mut c_int) -> cublasStatus_t;
    cublasSetStream_v2(handle: cublasHandle_t, streamId: cudaStream_t) -> cublasStatus_t;
    cublasSetWorkspace_v2(
        handle: cublasHandle_t, workspace: *mut c_void, workspaceSizeInBytes: usize
    ) -> cublasStatus_t;
    cublasSetMathMode(handle: cublasHandle_t, mode: cublasMath_t) -> cublasStatus_t;
    cublasGemmEx(
        handle: cublasHandle_t, transa: cublasOperation_t, transb: cublasOperation_t, m: c_int,
        n: c_int, k: c_int, alpha: *const c_void, A: *const c_void, Atype: cudaDataType, lda: c_int,
        B: *const c_void, Btype: cudaDataType, ldb: c_int, beta: *const c_void, C: *mut c_void,
        Ctype: cudaDataType, ldc: c_int, computeType: cublasComputeType_t, algo: cublasGemmAlgo_t
    ) -> cublasStatus_t;
    cublasGemmStridedBatchedEx(
        handle: cublasHandle_t, transa: cublasOperation_t, transb: cublasOperation_t, m: c_int,
        n: c_int, k: c_int, alpha: *const c_void, A: *const c_void, Atype: cudaDataType, lda: c_int,
        strideA: c_longlong, B: *const c_void, Btype: cudaDataType, ldb: c_int, strideB: c_longlong,
        beta: *const c_void, C: *mut c_void, Ctype: cudaDataType, ldc: c_int, strideC: c_longlong,
        batchCount: c_int, computeType: cublasComputeType_t, algo: cublasGemmAlgo_t
    ) -> cublasStatus_t;
}
