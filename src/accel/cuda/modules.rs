//! Loads each file of kernels when it is first used, from the cache folder if it can.

use std::collections::HashMap;
use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::Arc;

use super::compiler::{Nvrtc, options, with_common};
use super::driver::{Stream, call, describe};
use super::libraries::driver::{self as sys, CUresult};
use crate::accel::cache;
use crate::{Error, Result};

/// A kernel of a file of `shaders/cuda`.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub file: &'static str,
    pub text: &'static str,
    pub name: &'static str,
}

pub(super) struct Modules {
    stream: Arc<Stream>,
    nvrtc: &'static Nvrtc,
    architecture: i32,
    folder: Option<PathBuf>,
    modules: HashMap<&'static str, sys::CUmodule>,
    functions: HashMap<[&'static str; 2], sys::CUfunction>,
}

impl Modules {
    pub fn new(stream: &Arc<Stream>, nvrtc: &'static Nvrtc, architecture: i32) -> Self {
        let (stream, (modules, functions)) = (Arc::clone(stream), Default::default());
        let folder = cache::folder().map(|folder| folder.join("cuda"));
        Self { stream, nvrtc, architecture, folder, modules, functions }
    }

    pub fn function(&mut self, kernel: Kernel) -> Result<sys::CUfunction> {
        if let Some(&function) = self.functions.get(&[kernel.file, kernel.name]) {
            return Ok(function);
        }
        let module = match self.modules.get(kernel.file) {
            Some(&module) => module,
            None => self.module(kernel)?,
        };
        self.modules.insert(kernel.file, module);
        let (mut function, name) = (null_mut(), CString::new(kernel.name).unwrap_or_default());
        // SAFETY: the module is loaded, and the name is a C string.
        unsafe {
            call!(self.stream.context, cuModuleGetFunction(&mut function, module, name.as_ptr()))
        }?;
        self.functions.insert([kernel.file, kernel.name], function);
        Ok(function)
    }

    fn module(&self, Kernel { file, text, .. }: Kernel) -> Result<sys::CUmodule> {
        let context = &self.stream.context;
        context.enter()?;
        let (text, options) = (with_common(text), options(self.architecture));
        let key = digest((&text, &options, self.nvrtc.version(), self.nvrtc.path));
        let name = format!("{file}-sm_{}-{key:016x}", self.architecture);
        let path = self.folder.as_ref().map(|folder| folder.join(name));
        let cached = path.as_deref().and_then(|path| recall(path, key));
        if let Some(Ok(module)) = cached.as_deref().map(load) {
            return Ok(module);
        }
        let failed =
            |why| Error::Device(format!("cannot build {file}.cu for {}: {why}", context.card));
        let cubin =
            self.nvrtc.compile(&format!("{file}.cu"), &text, &options).map_err(failed)?.cubin;
        let module = load(&cubin).map_err(|status| failed(describe(status)))?;
        if let Some(path) = path {
            cache::write(&path, [&cubin[..], &digest((key, &cubin[..])).to_le_bytes()].concat());
        }
        Ok(module)
    }
}

/// It may change with Rust's version, which costs one more compilation.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The driver trusts a cubin, so a file counts only if it ends in the digest of the rest.
fn recall(path: &Path, key: u64) -> Option<Vec<u8>> {
    let bytes = std::fs::read(path).ok()?;
    let (cubin, seal) = bytes.split_last_chunk()?;
    (u64::from_le_bytes(*seal) == digest((key, cubin))).then(|| cubin.to_vec())
}

/// Into the current context.
fn load(cubin: &[u8]) -> std::result::Result<sys::CUmodule, CUresult> {
    let mut module = null_mut();
    // SAFETY: the bytes are all of what NVRTC made.
    match unsafe { sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()) } {
        CUresult::CUDA_SUCCESS => Ok(module),
        status => Err(status),
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.stream.drain();
        for &module in self.modules.values() {
            // SAFETY: none of its kernels is queued, and none will be.
            self.stream.context.release(|| unsafe { sys::cuModuleUnload(module) });
        }
    }
}
