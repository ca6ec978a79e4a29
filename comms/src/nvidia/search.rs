//! Where NVIDIA's libraries may be, in the order in which to try them.

use std::env;
use std::ffi::OsString;
use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

/// The variable that lists folders to search instead of the usual places.
pub const LIBRARY_PATH: &str = "GRADMESH_CUDA_LIBRARY_PATH";

/// Where WSL, NixOS and container hosts put a driver that the system's loader may not know of.
const DRIVER_FOLDERS: [&str; 3] =
    ["/usr/lib/wsl/lib", "/run/opengl-driver/lib", "/usr/local/nvidia/lib64"];

/// One of NVIDIA's libraries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// The CUDA driver.
    Driver,
    /// The compiler of kernels.
    Nvrtc,
    /// Matrix products.
    Cublas,
    /// Collectives.
    Nccl,
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Driver => "the CUDA driver",
            Self::Nvrtc => "NVRTC",
            Self::Cublas => "cuBLAS",
            Self::Nccl => "NCCL",
        })
    }
}

impl Library {
    /// Its file in CUDA `major`. The name with no version is no use: wheels do not have it, and it
    /// is the name of a toolkit's stubs.
    pub(super) fn file(self, major: u32) -> String {
        match (self, cfg!(windows)) {
            (Self::Driver, false) => "libcuda.so.1".into(),
            (Self::Driver, true) => "nvcuda.dll".into(),
            (Self::Nvrtc, false) => format!("libnvrtc.so.{major}"),
            (Self::Nvrtc, true) => format!("nvrtc64_{major}0_0.dll"),
            (Self::Cublas, false) => format!("libcublas.so.{major}"),
            (Self::Cublas, true) => format!("cublas64_{major}.dll"),
            (Self::Nccl, false) => "libnccl.so.2".into(),
            (Self::Nccl, true) => "nccl.dll".into(),
        }
    }

    /// The file in `folder` that the library needs, and would not find there by itself.
    pub(super) fn companion(self, major: u32, folder: &Path) -> Option<PathBuf> {
        let prefix = match (self, cfg!(windows)) {
            (Self::Driver | Self::Nccl, _) => return None,
            (Self::Nvrtc, false) => format!("libnvrtc-builtins.so.{major}"),
            (Self::Nvrtc, true) => format!("nvrtc-builtins64_{major}"),
            (Self::Cublas, false) => format!("libcublasLt.so.{major}"),
            (Self::Cublas, true) => format!("cublasLt64_{major}"),
        };
        entries(folder, &prefix).into_iter().next()
    }

    /// Its folder under `nvidia` in the wheels that give each library its own.
    fn wheel(self) -> &'static str {
        match self {
            Self::Driver => "",
            Self::Nvrtc => "cuda_nvrtc",
            Self::Cublas => "cublas",
            Self::Nccl => "nccl",
        }
    }
}

/// A file to try.
#[derive(Debug, PartialEq)]
pub(super) struct Candidate {
    /// `None` leaves the search to the system's loader.
    pub folder: Option<PathBuf>,
    pub file: String,
    pub major: u32,
}

impl Candidate {
    pub fn path(&self) -> PathBuf {
        self.folder.clone().unwrap_or_default().join(&self.file)
    }
}

/// What decides where to look.
pub(super) struct Search<'a> {
    pub variable: &'a dyn Fn(&str) -> Option<OsString>,
    /// The folder that holds the toolkits, each named `cuda*`.
    pub toolkits: &'a Path,
}

impl Search<'_> {
    /// Every place is tried for the first of `majors` before any is for the second.
    pub fn candidates(&self, library: Library, majors: [u32; 2]) -> Vec<Candidate> {
        let mut candidates: Vec<Candidate> = Vec::new();
        for major in majors {
            let folders = match self.named_folders() {
                Some(folders) => folders.into_iter().map(Some).collect(),
                None => self.usual_folders(library, major),
            };
            for folder in folders {
                let file = library.file(major);
                if !candidates.iter().any(|seen| seen.folder == folder && seen.file == file) {
                    candidates.push(Candidate { folder, file, major });
                }
            }
        }
        candidates
    }

    pub fn named_folders(&self) -> Option<Vec<PathBuf>> {
        Some(self.paths(LIBRARY_PATH)).filter(|folders| !folders.is_empty())
    }

    fn usual_folders(&self, library: Library, major: u32) -> Vec<Option<PathBuf>> {
        let folders = match library {
            Library::Driver => DRIVER_FOLDERS.map(PathBuf::from).into(),
            _ => [self.toolkit_folders(major), self.conda_folders(), self.wheels(library, major)]
                .concat(),
        };
        let present = folders.into_iter().filter(|folder| folder.is_dir());
        [None].into_iter().chain(present.map(Some)).collect()
    }

    fn toolkit_folders(&self, major: u32) -> Vec<PathBuf> {
        let mut roots = [self.paths("CUDA_HOME"), self.paths("CUDA_PATH")].concat();
        roots.push(self.toolkits.join("cuda"));
        roots.extend(entries(self.toolkits, &format!("cuda-{major}")));
        within(&roots, if cfg!(windows) { &["bin/x64", "bin"] } else { &["lib64", "lib"] })
    }

    fn conda_folders(&self) -> Vec<PathBuf> {
        let folders: &[&str] =
            if cfg!(windows) { &["Library/bin/x64", "Library/bin", "bin"] } else { &["lib"] };
        within(&self.paths("CONDA_PREFIX"), folders)
    }

    /// CUDA 13's wheels share `nvidia/cu13`, but for NCCL's. CUDA 12's have a folder each.
    fn wheels(&self, library: Library, major: u32) -> Vec<PathBuf> {
        let packages = [&format!("nvidia/cu{major}"), &format!("nvidia/{}", library.wheel())];
        let packages = within(&self.python_sites(), &packages.map(String::as_str));
        within(&packages, if cfg!(windows) { &["bin/x86_64", "bin"] } else { &["lib"] })
    }

    /// The folders from which Python would import, found without running it.
    fn python_sites(&self) -> Vec<PathBuf> {
        let active = [self.paths("VIRTUAL_ENV"), self.paths("CONDA_PREFIX")].concat();
        let mut sites: Vec<_> = active.iter().flat_map(|prefix| sites_of(prefix)).collect();
        sites.extend(self.paths("PYTHONPATH"));
        sites.extend(self.python_prefixes().iter().flat_map(|prefix| sites_of(prefix)));
        let user = [self.paths("PYTHONUSERBASE"), within(&self.paths("HOME"), &[".local"])];
        sites.extend(user.concat().iter().flat_map(|prefix| sites_of(prefix)));
        for data in self.paths("APPDATA") {
            sites.extend(within(&entries(&data.join("Python"), "Python3"), &["site-packages"]));
        }
        sites
    }

    /// The prefixes of the Python on `PATH`: where it is, and where it links to.
    fn python_prefixes(&self) -> Vec<PathBuf> {
        let name = if cfg!(windows) { "python.exe" } else { "python3" };
        let found = within(&self.paths("PATH"), &[name]).into_iter().find(|file| file.is_file());
        let linked = found.as_ref().and_then(|file| file.canonicalize().ok());
        let mut prefixes = Vec::new();
        for python in found.iter().chain(&linked) {
            // On Windows the program may lie in the prefix itself.
            prefixes.extend(python.ancestors().skip(1).take(2).map(Path::to_owned));
            // A distribution's Python has pip install into /usr/local.
            prefixes.extend(python.ancestors().nth(2).map(|prefix| prefix.join("local")));
        }
        prefixes
    }

    fn paths(&self, variable: &str) -> Vec<PathBuf> {
        let value = (self.variable)(variable).unwrap_or_default();
        env::split_paths(&value).filter(|path| !path.as_os_str().is_empty()).collect()
    }
}

fn sites_of(prefix: &Path) -> Vec<PathBuf> {
    if cfg!(windows) {
        return vec![prefix.join("Lib/site-packages")];
    }
    let versions = ["lib", "lib64"].map(|lib| entries(&prefix.join(lib), "python3")).concat();
    within(&versions, &["site-packages", "dist-packages"])
}

fn within(roots: &[PathBuf], names: &[&str]) -> Vec<PathBuf> {
    roots.iter().flat_map(|root| names.iter().map(|name| root.join(name))).collect()
}

/// The entries of `folder` whose names start with `prefix`, the highest version first.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        names.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.retain(|name| name.starts_with(prefix));
    names.sort_by_cached_key(|name| {
        let numbers = name.split(|c: char| !c.is_ascii_digit()).filter_map(|n| n.parse().ok());
        (numbers.collect::<Vec<u32>>(), name.clone())
    });
    names.iter().rev().map(|name| folder.join(name)).collect()
}
