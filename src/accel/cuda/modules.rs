//! Loads modules of kernels when they are first used, from the cache folder if it can.

use std::collections::HashMap;
use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::Arc;

use super::compiler::{Nvrtc, Source};
use super::driver::{Context, Stream, call, describe};
use super::libraries::driver::{self as sys, CUresult};
use super::runtime::kernel;
use crate::accel::cache;
use crate::workers::in_parallel;
use crate::{Error, Result};

/// A kernel of a file of `shaders/cuda`.
#[derive(Clone, Copy)]
pub(super) struct Kernel {
    pub file: &'static str,
    pub text: &'static str,
    pub name: &'static str,
}

/// The files that a transformer's step needs, slowest to compile first. The first use of one loads
/// them all, so that they compile side by side.
const STEP_FILES: [Kernel; 11] = [
    kernel!("unary", ""),
    kernel!("binary", ""),
    kernel!("norm", ""),
    kernel!("norm_bf16", ""),
    kernel!("softmax", ""),
    kernel!("attention", ""),
    kernel!("optimizer", ""),
    kernel!("reduce", ""),
    kernel!("embedding", ""),
    kernel!("rotary", ""),
    kernel!("copy", ""),
];

/// A kernel that is loaded. It lives as long as its [`Modules`].
#[derive(Clone, Copy)]
pub(super) struct Function {
    pub raw: sys::CUfunction,
    pub name: &'static str,
    /// The dynamic shared memory of each block.
    pub shared_bytes: u32,
}

pub(super) struct Modules {
    stream: Arc<Stream>,
    nvrtc: &'static Nvrtc,
    architecture: i32,
    folder: Option<PathBuf>,
    loaded: Vec<sys::CUmodule>,
    files: HashMap<&'static str, sys::CUmodule>,
    functions: HashMap<[&'static str; 2], Function>,
}

impl Modules {
    pub fn new(stream: &Arc<Stream>, nvrtc: &'static Nvrtc, architecture: i32) -> Self {
        let (stream, (loaded, files, functions)) = (Arc::clone(stream), Default::default());
        let folder = cache::folder().map(|folder| folder.join("cuda"));
        Self { stream, nvrtc, architecture, folder, loaded, files, functions }
    }

    pub fn function(&mut self, kernel: Kernel) -> Result<Function> {
        if let Some(&function) = self.functions.get(&[kernel.file, kernel.name]) {
            return Ok(function);
        }
        if !self.files.contains_key(kernel.file) {
            let is_of_step = STEP_FILES.iter().any(|other| other.file == kernel.file);
            let files = if is_of_step { &STEP_FILES[..] } else { &[kernel] };
            let source = |kernel: &Kernel| Source::of_file(kernel.file, kernel.text);
            let modules = self.load(&Vec::from_iter(files.iter().map(source)))?;
            self.files.extend(files.iter().map(|kernel| kernel.file).zip(modules));
        }
        let function = self.find(self.files[kernel.file], kernel.name, 0)?;
        self.functions.insert([kernel.file, kernel.name], function);
        Ok(function)
    }

    /// The kernel `name` of a module from [`load`](Self::load), allowed `shared_bytes`.
    pub fn find(
        &self,
        module: sys::CUmodule,
        name: &'static str,
        shared_bytes: u32,
    ) -> Result<Function> {
        let (context, mut raw) = (&self.stream.context, null_mut());
        let c_name = CString::new(name).unwrap_or_default();
        // SAFETY: the module is loaded, and the name is a C string.
        unsafe { call!(context, cuModuleGetFunction(&mut raw, module, c_name.as_ptr())) }?;
        let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the function is loaded.
        let allow = || unsafe { sys::cuFuncSetAttribute(raw, attribute, shared_bytes as i32) };
        let refusal = CUresult::CUDA_ERROR_INVALID_VALUE;
        if shared_bytes > 0 && !context.attempt("cuFuncSetAttribute", refusal, allow)? {
            let card = &context.card;
            let problem = format!("{card} lacks the {shared_bytes} shared bytes that {name} needs");
            return Err(Error::Device(problem));
        }
        Ok(Function { raw, name, shared_bytes })
    }

    /// A module for each of `sources`. Those that the cache lacks compile on all cores.
    pub fn load(&mut self, sources: &[Source]) -> Result<Vec<sys::CUmodule>> {
        let context = Arc::clone(&self.stream.context);
        context.enter()?;
        let mut modules = Vec::from_iter(sources.iter().map(|source| self.load_cached(source)));
        self.loaded.extend(modules.iter().flatten());

        let missing = Vec::from_iter((0..sources.len()).filter(|&index| modules[index].is_none()));
        let failed = |index: usize, why| {
            let name = &sources[index].name;
            Error::Device(format!("cannot build {name}.cu for {}: {why}", context.card))
        };
        let (nvrtc, architecture) = (self.nvrtc, self.architecture);
        let compiled = in_parallel(&missing, usize::MAX, |&index| {
            let source = &sources[index];
            tracing::info!(
                file = source.name,
                defines = ?source.defines,
                architecture,
                "compiling CUDA kernels"
            );
            nvrtc.compile(source, &source.options(architecture)).map_err(|why| failed(index, why))
        })?;
        for (index, compiled) in missing.into_iter().zip(compiled) {
            let module = load(&context, &compiled.cubin)
                .map_err(|status| failed(index, describe(status)))?;
            self.loaded.push(module);
            modules[index] = Some(module);
            if let Some(path) = self.cache_file(&sources[index]) {
                cache::write_sealed(&path, &compiled.cubin);
            }
        }
        Ok(modules.into_iter().flatten().collect())
    }

    fn load_cached(&self, source: &Source) -> Option<sys::CUmodule> {
        load(&self.stream.context, &cache::read_sealed(&self.cache_file(source)?)?).ok()
    }

    /// The file of a source's cubin. Its name has a digest of all that decides its contents.
    fn cache_file(&self, source: &Source) -> Option<PathBuf> {
        let options = source.options(self.architecture);
        let key = digest((&source.text, options, self.nvrtc.version(), self.nvrtc.path));
        let name = format!("{}-sm_{}-{key:016x}", source.name, self.architecture);
        Some(self.folder.as_ref()?.join(name))
    }
}

/// It may change with Rust's version, which costs one more compilation.
fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Into `context`, which is the current one.
fn load(context: &Context, cubin: &[u8]) -> std::result::Result<sys::CUmodule, CUresult> {
    let mut module = null_mut();
    // SAFETY: the bytes are all of what NVRTC made.
    let load = || unsafe { sys::cuModuleLoadData(&mut module, cubin.as_ptr().cast()) };
    match context.watch.time(load) {
        CUresult::CUDA_SUCCESS => Ok(module),
        status => Err(status),
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        self.stream.drain();
        for &module in &self.loaded {
            // SAFETY: none of its kernels is queued, and none will be.
            self.stream.context.release(|| unsafe { sys::cuModuleUnload(module) });
        }
    }
}
