//! Compiles a file of kernels to a cubin. A driver loads one from a newer NVRTC, unlike PTX.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;
use std::ptr::{null, null_mut};

use super::libraries::nvrtc::{self as sys, nvrtcProgram, nvrtcResult};

/// NVIDIA's run-time compiler, loaded.
pub(super) struct Nvrtc {
    pub path: &'static Path,
    pub major: i32,
    minor: i32,
    /// 86 for `sm_86`.
    pub architectures: Vec<i32>,
}

/// A compiler's results.
pub(super) struct Compiled {
    pub cubin: Vec<u8>,
    #[cfg_attr(not(test), expect(dead_code, reason = "only tests look for warnings"))]
    pub log: String,
}

fn require(status: nvrtcResult) -> Result<(), String> {
    if status == nvrtcResult::NVRTC_SUCCESS {
        return Ok(());
    }
    // SAFETY: it gives a static C string for any status.
    let name = unsafe { CStr::from_ptr(sys::nvrtcGetErrorString(status)) };
    Err(format!("NVRTC reports {}", name.to_string_lossy()))
}

/// What is compiled into one module.
pub(super) struct Source {
    /// Of its file in `shaders/cuda`, less `.cu`. It names the cached cubin too.
    pub name: String,
    pub text: String,
    /// Macros, as `NAME=value`.
    pub defines: Vec<String>,
}

impl Source {
    /// Puts `common.cuh` and `headers` before a file's `text`. Messages count lines from the
    /// file's own first.
    pub fn new(name: &str, headers: &[&str], text: &str) -> Self {
        let common = include_str!("../../../shaders/cuda/common.cuh");
        let text = [&[common], headers, &["#line 1\n", text]].concat().concat();
        Self { name: name.into(), text, defines: Vec::new() }
    }

    /// A file that lies directly in `shaders/cuda`.
    pub fn of_file(name: &str, text: &str) -> Self {
        Self::new(name, &[include_str!("../../../shaders/cuda/sliding.cuh")], text)
    }

    pub fn options(&self, architecture: i32) -> Vec<String> {
        let common = [format!("--gpu-architecture=sm_{architecture}"), "--std=c++17".into()];
        common.into_iter().chain(self.defines.iter().map(|define| format!("-D{define}"))).collect()
    }
}

impl Nvrtc {
    pub fn open() -> Result<Self, String> {
        let (path, mut major, mut minor, mut count) = (sys::open()?, 0, 0, 0);
        // SAFETY: NVRTC is open, and it writes single integers, then as many as it announced.
        unsafe {
            require(sys::nvrtcVersion(&mut major, &mut minor))?;
            require(sys::nvrtcGetNumSupportedArchs(&mut count))?;
            let mut architectures = vec![0; count.max(0) as usize];
            require(sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()))?;
            Ok(Self { path, major, minor, architectures })
        }
    }

    pub fn version(&self) -> String {
        format!("{}.{}", self.major, self.minor)
    }

    /// Several threads may compile at once.
    pub fn compile(&self, source: &Source, options: &[String]) -> Result<Compiled, String> {
        let c_string = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let (name, text) = (c_string(&format!("{}.cu", source.name))?, c_string(&source.text)?);
        let options =
            options.iter().map(|option| c_string(option)).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut raw = null_mut();
        // SAFETY: the strings outlive the call, and there are no headers.
        require(unsafe {
            sys::nvrtcCreateProgram(&mut raw, text.as_ptr(), name.as_ptr(), 0, null(), null())
        })?;
        let program = Program(raw);
        // SAFETY: the program is alive, and the count is that of the options.
        let status =
            unsafe { sys::nvrtcCompileProgram(raw, options.len() as i32, options.as_ptr()) };
        let log = program.output(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        require(status).map_err(|why| format!("{why}: {log}"))?;
        Ok(Compiled { cubin: program.output(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)?, log })
    }
}

struct Program(nvrtcProgram);

impl Program {
    fn output(
        &self,
        measure: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        fetch: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> Result<Vec<u8>, String> {
        let mut size = 0;
        // SAFETY: the program is alive, and `fetch` writes as many bytes as `measure` says.
        unsafe {
            require(measure(self.0, &mut size))?;
            let mut bytes = vec![0u8; size.max(1)];
            require(fetch(self.0, bytes.as_mut_ptr().cast())).map(|()| bytes)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}
