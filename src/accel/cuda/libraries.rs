//! Loads NVIDIA's libraries. cudarc panics on a missing library or function, so nothing calls it
//! before [`open`] has succeeded for that library.

use std::path::Path;

use cudarc::{cublas, driver, nvrtc};
use gradmesh_comms::nvidia::{Library, load};

const DRIVER: &str = "cuInit cuDriverGetVersion cuGetErrorName cuGetErrorString cuDeviceGetCount \
    cuDeviceGet cuDeviceGetName cuDeviceGetUuid_v2 cuDeviceGetAttribute cuDeviceTotalMem_v2 \
    cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 cuCtxSetCurrent cuStreamCreate \
    cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent cuEventCreate cuEventRecord \
    cuEventQuery cuEventSynchronize cuEventDestroy_v2 cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc \
    cuMemFreeHost cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuModuleLoadData cuModuleUnload \
    cuModuleGetFunction cuLaunchKernel";
const NVRTC: &str = "nvrtcVersion nvrtcGetErrorString nvrtcGetNumSupportedArchs \
    nvrtcGetSupportedArchs nvrtcCreateProgram nvrtcCompileProgram nvrtcGetProgramLogSize \
    nvrtcGetProgramLog nvrtcGetCUBINSize nvrtcGetCUBIN nvrtcDestroyProgram";
const CUBLAS: &str = "cublasCreate_v2 cublasDestroy_v2 cublasGetProperty cublasSetStream_v2 \
    cublasSetWorkspace_v2 cublasSetMathMode cublasGemmEx cublasGemmStridedBatchedEx";

/// The functions that this back end calls.
pub(super) fn symbols(library: Library) -> Vec<&'static str> {
    let names = match library {
        Library::Driver => DRIVER,
        Library::Nvrtc => NVRTC,
        Library::Cublas => CUBLAS,
        Library::Nccl => "",
    };
    names.split_whitespace().collect()
}

/// Makes the library's [`symbols`] safe to look up through cudarc, and returns its path.
pub(super) fn open(library: Library) -> Result<&'static Path, String> {
    let (loaded, names) = (load(library)?, symbols(library));
    loaded.check_symbols(&names)?;
    // cudarc opens the library again, by name, and so could miss it or come upon another copy.
    macro_rules! complete {
        ($name:ident) => {
            // SAFETY: NVIDIA's libraries may be loaded at any time, and no address is called.
            unsafe {
                $name::sys::is_culib_present()
                    && names.iter().all(|&name| $name::sys::culib().get::<*const ()>(name).is_ok())
            }
        };
    }
    let complete = match library {
        Library::Driver => complete!(driver),
        Library::Nvrtc => complete!(nvrtc),
        Library::Cublas => complete!(cublas),
        Library::Nccl => true,
    };
    let path = loaded.path.as_path();
    complete.then_some(path).ok_or_else(|| {
        let variable = if cfg!(windows) { "PATH" } else { "LD_LIBRARY_PATH" };
        let path = path.display();
        format!(
            "{path} is not what the system loads by that name; put its folder first in {variable}"
        )
    })
}
