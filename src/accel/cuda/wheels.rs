//! What NVIDIA's real libraries can show with no GPU.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use gradmesh_comms::nvidia::{Library, Nccl, load};

use super::attention::fused::variant::{Pass, Variant};
use super::compiler::{Compiled, Nvrtc, Source};
use super::libraries::{cublas, nvrtc};
use crate::Error;
use crate::workers::in_parallel;

fn wanted(test: &str) -> bool {
    let wanted = env::var_os("GRADMESH_REQUIRE_NVIDIA_WHEELS").is_some();
    if !wanted {
        // The test harness captures `eprintln!`, and would hide it for a test that passes.
        let notice = format!("SKIPPED wheels::{test}: GRADMESH_REQUIRE_NVIDIA_WHEELS is not set\n");
        std::io::stderr().write_all(notice.as_bytes()).ok();
    }
    wanted
}

/// Each file of kernels that lies directly in `shaders/cuda`.
fn files() -> Vec<Source> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join("shaders/cuda").read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let source = |path: PathBuf| {
        let name = path.file_stem().unwrap().to_str().unwrap();
        Source::of_file(name, &fs::read_to_string(&path).unwrap())
    };
    let found: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "cu"))
        .map(source)
        .collect();
    assert!(!found.is_empty());
    found
}

/// Compiles each source for each architecture, and asserts that none spills or gets a warning.
fn assert_clean(sources: &[Source], architectures: &[i32]) {
    let nvrtc = Nvrtc::open().unwrap();
    let jobs = sources.iter().flat_map(|source| architectures.iter().map(move |&sm| (source, sm)));
    let faults = in_parallel(&Vec::from_iter(jobs), usize::MAX, |&(source, architecture)| {
        let options = [source.options(architecture), vec!["--ptxas-options=-v".into()]].concat();
        let Compiled { cubin, log } = nvrtc.compile(source, &options).map_err(Error::Device)?;
        let spills = Vec::from_iter(log.lines().filter(|line| line.contains("spill")));
        let is_clean = cubin.starts_with(b"\x7fELF")
            && !log.to_lowercase().contains("warning")
            && spills.len() >= source.text.matches("__global__").count()
            && spills
                .iter()
                .all(|line| line.contains(", 0 bytes spill stores, 0 bytes spill loads"));
        Ok((!is_clean).then(|| format!("{} with {options:?}:\n{log}\n", source.name)))
    });
    let faults = String::from_iter(faults.unwrap().into_iter().flatten());
    assert!(faults.is_empty(), "{faults}");
}

#[test]
fn every_kernel_compiles_with_no_spill_and_no_warning() {
    if wanted("every_kernel_compiles_with_no_spill_and_no_warning") {
        assert_clean(&files(), &[75, 80, 90]);
    }
}

#[test]
fn fused_attention_compiles_with_no_spill_and_no_warning() {
    if wanted("fused_attention_compiles_with_no_spill_and_no_warning") {
        let sources = Variant::all().flat_map(|variant| Pass::ALL.map(|pass| variant.source(pass)));
        assert_clean(&Vec::from_iter(sources), &[80, 89, 90, 120]);
    }
}

#[test]
fn every_symbol_resolves() {
    if !wanted("every_symbol_resolves") {
        return;
    }
    nvrtc::open().unwrap();
    cublas::open().unwrap();
    let (_, names) =
        Nccl::symbols().into_iter().find(|&(library, _)| library == Library::Nccl).unwrap();
    load(Library::Nccl).unwrap().check_symbols(names).unwrap();
}
