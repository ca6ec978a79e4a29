//! What NVIDIA's real libraries can show with no GPU.

use std::io::Write;
use std::path::Path;
use std::{env, fs};

use gradmesh_comms::nvidia::{Library, Nccl, load};

use super::compiler::{Nvrtc, options, with_common};
use super::libraries::{cublas, nvrtc};

fn wanted(test: &str) -> bool {
    let wanted = env::var_os("GRADMESH_REQUIRE_NVIDIA_WHEELS").is_some();
    if !wanted {
        // The test harness captures `eprintln!`, and would hide it for a test that passes.
        let notice = format!("SKIPPED wheels::{test}: GRADMESH_REQUIRE_NVIDIA_WHEELS is not set\n");
        std::io::stderr().write_all(notice.as_bytes()).ok();
    }
    wanted
}

/// The name and text of each file of kernels.
fn files() -> Vec<(String, String)> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join("shaders/cuda").read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let found: Vec<_> = (paths.filter(|path| path.extension().is_some_and(|own| own == "cu")))
        .map(|path| (path.display().to_string(), fs::read_to_string(path).unwrap()))
        .collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn every_kernel_compiles_with_no_spill_and_no_warning() {
    if !wanted("every_kernel_compiles_with_no_spill_and_no_warning") {
        return;
    }
    let nvrtc = Nvrtc::open().unwrap();
    let check = |architecture| {
        let options = [options(architecture), vec!["--ptxas-options=-v".into()]].concat();
        for (name, text) in files() {
            let compiled = nvrtc.compile(&name, &with_common(&text), &options);
            let compiled = compiled.unwrap_or_else(|why| panic!("{why}"));
            let report = format!("{name} for sm_{architecture}:\n{}", compiled.log);
            println!("{report}");
            assert!(compiled.cubin.starts_with(b"\x7fELF"), "no cubin from {report}");
            assert!(!compiled.log.to_lowercase().contains("warning"), "{report}");
            let spills: Vec<_> =
                compiled.log.lines().filter(|line| line.contains("spill")).collect();
            assert!(spills.len() >= text.matches("__global__").count(), "too little in {report}");
            let none = ", 0 bytes spill stores, 0 bytes spill loads";
            assert!(spills.iter().all(|line| line.contains(none)), "{report}");
        }
    };
    std::thread::scope(|scope| {
        scope.spawn(|| check(80));
        check(90);
    });
}

#[test]
fn every_symbol_resolves() {
    if !wanted("every_symbol_resolves") {
        return;
    }
    nvrtc::open().unwrap();
    cublas::open().unwrap();
    let (_, names) = Nccl::symbols().into_iter().find(|&(own, _)| own == Library::Nccl).unwrap();
    load(Library::Nccl).unwrap().check_symbols(names).unwrap();
}
