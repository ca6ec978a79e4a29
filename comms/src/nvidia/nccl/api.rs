//! The functions of NCCL and of the driver that collectives call, as nccl.h and cuda.h give them.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::ptr;
use std::sync::OnceLock;

use super::config::Config;
use crate::nvidia::stream::Handle;
use crate::nvidia::{Library, load};
use crate::{Error, Result};

/// Before 2.19, aborting communicators from several threads could hang.
const OLDEST_NCCL: c_int = 21_900;

/// The `ncclResult_t` of a call that NCCL goes on with in a thread of its own.
pub(super) const IN_PROGRESS: c_int = 7;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

/// A device pointer. CUDA runs only where pointers have 64 bits.
pub(super) type Address = u64;

macro_rules! functions {
    ($table:ident in $library:expr; $($name:ident($($argument:ty),*) -> $output:ty;)*) => {
        #[allow(non_snake_case)]
        pub(super) struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $output,)*
        }

        impl $table {
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            fn resolve() -> std::result::Result<Self, String> {
                let loaded = load($library)?;
                // SAFETY: the signatures are the headers', and the library is never unloaded.
                unsafe { Ok(Self { $($name: loaded.symbol(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    Driver in Library::Driver;
    cuGetErrorString(c_int, *mut *const c_char) -> c_int;
    cuCtxSetCurrent(Handle) -> c_int;
    cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int) -> c_int;
    cuStreamCreateWithPriority(*mut Handle, c_uint, c_int) -> c_int;
    cuStreamDestroy_v2(Handle) -> c_int;
    cuStreamWaitEvent(Handle, Handle, c_uint) -> c_int;
    cuEventCreate(*mut Handle, c_uint) -> c_int;
    cuEventRecord(Handle, Handle) -> c_int;
    cuEventQuery(Handle) -> c_int;
    cuEventDestroy_v2(Handle) -> c_int;
    cuMemcpyDtoDAsync_v2(Address, Address, usize, Handle) -> c_int;
}

functions! {
    Collectives in Library::Nccl;
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclGetLastError(Handle) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclCommCount(Handle, *mut c_int) -> c_int;
    ncclCommFinalize(Handle) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclAllReduce(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclAllGather(Address, Address, usize, c_int, Handle, Handle) -> c_int;
    ncclReduceScatter(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclBroadcast(Address, Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclReduce(Address, Address, usize, c_int, c_int, c_int, Handle, Handle) -> c_int;
    ncclSend(Address, usize, c_int, c_int, Handle, Handle) -> c_int;
    ncclRecv(Address, usize, c_int, c_int, Handle, Handle) -> c_int;
}

pub(super) struct Api {
    pub driver: Driver,
    pub nccl: Collectives,
    /// NCCL's, such as `2.27.3`.
    pub version: String,
    /// The same as a number, such as 22703.
    pub version_code: c_int,
}

impl Api {
    pub fn get() -> std::result::Result<&'static Self, String> {
        static API: OnceLock<std::result::Result<Api, String>> = OnceLock::new();
        API.get_or_init(Self::resolve).as_ref().map_err(String::clone)
    }

    fn resolve() -> std::result::Result<Self, String> {
        let nccl = Collectives::resolve()?;
        let mut code = 0;
        // SAFETY: it writes one integer.
        unsafe { (nccl.ncclGetVersion)(&mut code) };
        let version = format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100);
        if code < OLDEST_NCCL {
            let path = load(Library::Nccl)?.path.display();
            return Err(format!("found NCCL {version} in {path}, need 2.19 or newer"));
        }
        Ok(Self { driver: Driver::resolve()?, nccl, version, version_code: code })
    }

    /// The outcome of a driver call that was made in order to `action`.
    pub fn cuda(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        let mut reason = ptr::null();
        // SAFETY: it gives a static string, or null.
        let reason = unsafe {
            (self.driver.cuGetErrorString)(status, &mut reason);
            text(reason)
        };
        Err(Error::system(action, format!("{reason} (CUDA error {status})")))
    }

    /// The outcome so far of an NCCL call that was made in order to `action`.
    pub fn nccl(&self, action: &str, status: c_int) -> Result<()> {
        if status == 0 || status == IN_PROGRESS {
            return Ok(());
        }
        // SAFETY: both give static strings, and the second ignores its communicator.
        let [kind, detail] = unsafe {
            [(self.nccl.ncclGetErrorString)(status), (self.nccl.ncclGetLastError)(Handle::NULL)]
                .map(|string| text(string))
        };
        let detail = if detail.is_empty() { detail } else { format!(": {detail}") };
        Err(Error::system(action, format!("NCCL says {kind}{detail}")))
    }
}

/// # Safety
///
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().trim().to_owned()
}
