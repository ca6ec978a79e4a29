//! The search for libraries, in folders laid out as installers leave them.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::tempdir;

use super::load::{find, majors};
use super::search::Search;
use super::{LIBRARY_PATH, Library, Loaded};

/// Each variable lists folders under `root`.
fn with_search<T>(root: &Path, variables: &[(&str, &str)], body: impl Fn(&Search) -> T) -> T {
    let variable = |name: &str| -> Option<OsString> {
        let (_, folders) = variables.iter().find(|(set, _)| *set == name)?;
        std::env::join_paths(folders.split(':').map(|folder| root.join(folder))).ok()
    };
    body(&Search { variable: &variable, toolkits: &root.join("opt") })
}

fn touch(path: PathBuf) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, "").unwrap();
}

/// Makes `files`, and lists those that would be tried. A bare name is left to the system's loader.
fn tried(files: &[&str], variables: &[(&str, &str)], library: Library, driver: i32) -> Vec<String> {
    let root = tempdir().unwrap();
    let root = root.path().canonicalize().unwrap();
    files.iter().filter(|file| file.contains('/')).for_each(|file| touch(root.join(file)));
    touch(root.join("python/bin/python3"));
    let candidates =
        with_search(&root, variables, |search| search.candidates(library, majors(Some(driver))));
    let name = |path: PathBuf| match path.strip_prefix(&root) {
        Ok(relative) => path.exists().then(|| relative.display().to_string()),
        Err(_) => path.is_relative().then(|| path.display().to_string()),
    };
    candidates.iter().filter_map(|candidate| name(candidate.path())).collect()
}

const EVERYWHERE: [(&str, &str); 7] = [
    ("CUDA_HOME", "toolkit"),
    ("CUDA_PATH", "other-toolkit"),
    ("CONDA_PREFIX", "conda"),
    ("VIRTUAL_ENV", "venv"),
    ("PYTHONPATH", "nothing:target"),
    ("PATH", "nothing:python/bin"),
    ("HOME", "home"),
];

#[test]
fn places_are_tried_in_order() {
    let order = [
        "libnvrtc.so.12",
        "toolkit/lib64/libnvrtc.so.12",
        "other-toolkit/lib/libnvrtc.so.12",
        "opt/cuda/lib64/libnvrtc.so.12",
        "opt/cuda-12.10/lib64/libnvrtc.so.12",
        "opt/cuda-12.9/lib64/libnvrtc.so.12",
        "conda/lib/libnvrtc.so.12",
        "venv/lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "conda/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "target/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "python/lib/python3/dist-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "python/local/lib/python3.13/dist-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "home/.local/lib/python3.13/site-packages/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
        "libnvrtc.so.13",
        "toolkit/lib64/libnvrtc.so.13",
    ];
    assert_eq!(tried(&order, &EVERYWHERE, Library::Nvrtc, 12_080), order);
}

#[test]
fn the_driver_chooses_between_the_wheels_of_12_and_13() {
    let old = ["libcublas.so.12", "target/nvidia/cublas/lib/libcublas.so.12"];
    let new = ["libcublas.so.13", "target/nvidia/cu13/lib/libcublas.so.13"];
    for (driver, order) in [(12_090, [old, new].concat()), (13_000, [new, old].concat())] {
        assert_eq!(tried(&order, &EVERYWHERE, Library::Cublas, driver), order);
        let nccl = ["libnccl.so.2", "target/nvidia/nccl/lib/libnccl.so.2"];
        assert_eq!(tried(&nccl, &EVERYWHERE, Library::Nccl, driver), nccl);
    }
}

#[test]
fn our_variable_replaces_every_other_place() {
    let files = ["b/libnccl.so.2", "a/libnccl.so.2", "conda/lib/libnccl.so.2"];
    let variables = [&EVERYWHERE[..], &[(LIBRARY_PATH, "b:a")]].concat();
    assert_eq!(tried(&files, &variables, Library::Nccl, 13_000), files[..2]);
}

#[test]
fn the_driver_is_not_sought_in_toolkits() {
    let files = ["toolkit/lib64/libcuda.so.1", "conda/lib/libcuda.so.1"];
    assert_eq!(tried(&files, &EVERYWHERE, Library::Driver, 13_000), ["libcuda.so.1"]);
}

/// Builds a shared library with the C compiler, which Rust links with.
fn build(path: &Path, source: &str, needs: &[&Path]) {
    let file = path.with_file_name("source.c");
    touch(file.clone());
    fs::write(&file, source).unwrap();
    let soname = format!("-Wl,-soname,{}", path.file_name().unwrap().display());
    let mut cc = Command::new("cc");
    cc.args(["-shared", "-fPIC", &soname, "-o"]).args([path, &file]).args(needs);
    assert!(cc.status().unwrap().success());
}

fn find_in(root: &Path, folders: &str, library: Library) -> Result<Loaded, String> {
    with_search(root, &[(LIBRARY_PATH, folders)], |search| find(library, search, [13, 12]))
}

#[test]
fn a_lone_libnccl_so_2_is_loaded() {
    let root = tempdir().unwrap();
    let path = root.path().join("lib/libnccl.so.2");
    build(&path, "void present(void) {}", &[]);
    let loaded = find_in(root.path(), "lib", Library::Nccl).unwrap();
    assert_eq!(loaded.path, path);
    loaded.check_symbols(&["present"]).unwrap();
    let error = loaded.check_symbols(&["absent", "present", "missing"]).unwrap_err();
    assert!(error.contains("libnccl.so.2 has no absent, missing"), "{error}");
}

#[test]
fn a_library_comes_with_its_companion_and_then_answers_to_its_name() {
    let root = tempdir().unwrap();
    let [main, companion] =
        ["libcublas.so.12", "libcublasLt.so.12"].map(|file| root.path().join("lib").join(file));
    build(&companion, "int helper(void) { return 7; }", &[]);
    build(&main, "int helper(void); int ours(void) { return helper(); }", &[&companion]);
    let _loaded = find_in(root.path(), "lib", Library::Cublas).unwrap();
    // SAFETY: the library and its function are the ones built above.
    let answer = unsafe {
        let by_name = libloading::Library::new("libcublas.so.12").unwrap();
        by_name.get::<extern "C" fn() -> i32>("ours").unwrap()()
    };
    assert_eq!(answer, 7);
}

#[test]
fn stubs_and_broken_files_are_passed_over_and_named() {
    let root = tempdir().unwrap();
    let driver = |folder: &str| root.path().join(folder).join("libcuda.so.1");
    let answering = |status| format!("int cuDriverGetVersion(int *version) {{ return {status}; }}");
    build(&driver("stubs"), &answering(0), &[]);
    build(&driver("copied"), &answering(34), &[]);
    build(&driver("real"), &answering(0), &[]);
    touch(driver("empty"));
    let error = find_in(root.path(), "stubs:copied:empty:nowhere", Library::Driver).unwrap_err();
    for part in [
        "stubs/libcuda.so.1 is a toolkit's stub",
        "copied/libcuda.so.1 is a toolkit's stub",
        "empty/libcuda.so.1 does not load",
        "nowhere",
        LIBRARY_PATH,
    ] {
        assert!(error.contains(part), "{error}");
    }
    let loaded = find_in(root.path(), "stubs:copied:empty:real", Library::Driver).unwrap();
    assert_eq!(loaded.path, driver("real"));
}
