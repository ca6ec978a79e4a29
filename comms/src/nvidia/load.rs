//! Loads NVIDIA's libraries, each once.

use std::env;
use std::error::Error as _;
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::search::{Candidate, LIBRARY_PATH, Library, Search};

/// What a toolkit's stub answers to every call.
const CUDA_ERROR_STUB_LIBRARY: c_int = 34;

/// A library in this process's memory.
#[derive(Debug)]
pub struct Loaded {
    /// The file that it came from.
    pub path: PathBuf,
    library: libloading::Library,
    _companion: Option<libloading::Library>,
}

impl Loaded {
    /// Fails unless the library has every one of these functions.
    pub fn check_symbols(&self, names: &[&str]) -> Result<(), String> {
        // SAFETY: the address is not used.
        let missing = |name: &&str| unsafe { self.symbol::<*const ()>(name) }.is_err();
        let missing: Vec<_> = names.iter().copied().filter(missing).collect();
        if missing.is_empty() { Ok(()) } else { Err(self.lacks(&missing.join(", "))) }
    }

    /// The function called `name`.
    ///
    /// # Safety
    ///
    /// `F` is a pointer with that function's signature, and is not called once `self` is dropped.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F, String> {
        // SAFETY: the caller vouches for the type.
        let symbol = unsafe { self.library.get::<F>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| self.lacks(name))
    }

    fn lacks(&self, names: &str) -> String {
        format!("{} has no {names}: install a newer version", self.path.display())
    }

    /// The status of `cuDriverGetVersion`, which needs no `cuInit`, and the version.
    fn driver_version(&self) -> Option<(c_int, c_int)> {
        let mut version = 0;
        // SAFETY: this is the function's signature in cuda.h, and it writes one integer.
        let status = unsafe {
            self.symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion").ok()?(
                &mut version,
            )
        };
        Some((status, version))
    }
}

/// Finds and loads `library`, once for each process. It is never unloaded, and whoever later opens
/// it by its versioned name gets this copy. The error says where it looked and how to get it.
pub fn load(library: Library) -> Result<&'static Loaded, String> {
    static LOADED: [OnceLock<Result<Loaded, String>>; 4] = [const { OnceLock::new() }; 4];
    let loaded = LOADED[library as usize].get_or_init(|| {
        let driver = (library != Library::Driver).then(|| load(Library::Driver).ok()).flatten();
        let version = driver.and_then(Loaded::driver_version).map(|(_, version)| version);
        let variable = |name: &str| env::var_os(name);
        let search = Search { variable: &variable, toolkits: Path::new("/usr/local") };
        let found = find(library, &search, majors(version));
        match &found {
            Ok(Loaded { path, .. }) => tracing::debug!(?library, ?path, "loaded an NVIDIA library"),
            Err(reason) => tracing::debug!(?library, %reason, "cannot load an NVIDIA library"),
        }
        found
    });
    loaded.as_ref().map_err(String::clone)
}

/// The versions of CUDA to look for, the better first. A driver for 12 cannot run 13's libraries,
/// but to find them lets the caller say so.
pub(super) fn majors(driver_version: Option<c_int>) -> [u32; 2] {
    if driver_version.is_some_and(|version| version < 13_000) { [12, 13] } else { [13, 12] }
}

pub(super) fn find(library: Library, search: &Search, majors: [u32; 2]) -> Result<Loaded, String> {
    if !cfg!(any(target_os = "linux", windows)) {
        return Err(format!("NVIDIA does not make {library} for this operating system"));
    }
    let (mut files, mut places, mut faults) = (Vec::new(), Vec::new(), String::new());
    for candidate in search.candidates(library, majors) {
        match attempt(library, &candidate) {
            Ok(Some(loaded)) => return Ok(loaded),
            Ok(None) => {}
            Err(fault) => faults += &format!("{fault}; "),
        }
        let place = candidate.folder.map(|folder| folder.display().to_string());
        push_new(&mut places, place.unwrap_or("the system's library path".into()));
        push_new(&mut files, candidate.file);
    }
    let mend = match (search.named_folders(), library) {
        (Some(_), _) => format!("add its folder to {LIBRARY_PATH}, or unset that variable"),
        (None, Library::Driver) => "install NVIDIA's driver".into(),
        (None, Library::Nccl) if cfg!(windows) => "NVIDIA makes it only for Linux".into(),
        (None, _) => {
            format!("install it, for instance with `pip install {}`", wheel(library, majors[0]))
        }
    };
    let (files, places) = (files.join(" or "), places.join(", "));
    Err(format!("cannot find {library} ({files}) in {places}: {faults}{mend}"))
}

fn push_new(list: &mut Vec<String>, item: String) {
    if !list.contains(&item) {
        list.push(item);
    }
}

fn wheel(library: Library, major: u32) -> &'static str {
    match (library, major) {
        (Library::Nvrtc, 12) => "nvidia-cuda-nvrtc-cu12",
        (Library::Nvrtc, _) => "nvidia-cuda-nvrtc",
        (Library::Cublas, 12) => "nvidia-cublas-cu12",
        (Library::Cublas, _) => "nvidia-cublas",
        (_, 12) => "nvidia-nccl-cu12",
        (_, _) => "nvidia-nccl-cu13",
    }
}

/// `None` if there is no such file, and an error if there is one that will not do.
fn attempt(library: Library, candidate: &Candidate) -> Result<Option<Loaded>, String> {
    let path = candidate.path();
    if candidate.folder.is_some() && !path.exists() {
        return Ok(None);
    }
    // If the companion fails to load, the library's own error says so.
    let companion = |folder: &Path| open(&library.companion(candidate.major, folder)?).ok();
    let early = candidate.folder.as_deref().and_then(companion);
    let opened = match open(&path) {
        Ok(opened) => opened,
        Err(error) => {
            let reason = error.source().map_or(error.to_string(), ToString::to_string);
            let absent = cfg!(windows) || reason.starts_with(&candidate.file);
            return match candidate.folder {
                None if absent => Ok(None),
                _ => Err(format!("{} does not load ({reason})", path.display())),
            };
        }
    };
    let mut loaded = Loaded { path, library: opened, _companion: early };
    if candidate.folder.is_none() {
        loaded.path = origin(library, &loaded).unwrap_or(loaded.path);
        loaded._companion = loaded.path.parent().and_then(companion);
    }
    let real = loaded.path.canonicalize().unwrap_or_default();
    let in_stubs = real.parent().is_some_and(|folder| folder.ends_with("stubs"));
    let says_stub = || matches!(loaded.driver_version(), Some((CUDA_ERROR_STUB_LIBRARY, _)));
    if in_stubs || (library == Library::Driver && says_stub()) {
        return Err(format!("{} is a toolkit's stub, only for linking", loaded.path.display()));
    }
    Ok(Some(loaded))
}

#[cfg(unix)]
fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) }.map(Into::into)
}

#[cfg(not(unix))]
fn open(path: &Path) -> Result<libloading::Library, libloading::Error> {
    // SAFETY: NVIDIA's libraries may be loaded at any time, from any thread.
    unsafe { libloading::Library::new(path) }
}

/// The file that the system's loader chose.
#[cfg(unix)]
fn origin(library: Library, loaded: &Loaded) -> Option<PathBuf> {
    use std::ffi::{CStr, OsStr, c_void};
    use std::os::unix::ffi::OsStrExt;

    let function = match library {
        Library::Driver => "cuInit",
        Library::Nvrtc => "nvrtcVersion",
        Library::Cublas => "cublasCreate_v2",
        Library::Nccl => "ncclGetVersion",
    };
    // SAFETY: the address is only looked up. `Dl_info` is plain data, and its name is a C string
    // that lives as long as the library does.
    unsafe {
        let address = loaded.symbol::<*const c_void>(function).ok()?;
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null())
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

#[cfg(not(unix))]
fn origin(_: Library, _: &Loaded) -> Option<PathBuf> {
    None
}
