//! What NVIDIA's real libraries can show with no GPU.

use std::io::Write;
use std::path::Path;
use std::{env, fs};

use gradmesh_comms::nvidia::{Library, NCCL_SYMBOLS, load};

use super::compiler::{Nvrtc, options, with_common};
use super::libraries::{open, symbols};

fn wanted(test: &str) -> bool {
    let wanted = env::var_os("GRADMESH_REQUIRE_NVIDIA_WHEELS").is_some();
    if !wanted {
        // The test harness captures `eprintln!`, and would hide it for a test that passes.
        let notice = format!("SKIPPED wheels::{test}: GRADMESH_REQUIRE_NVIDIA_WHEELS is not set\n");
        std::io::stderr().write_all(notice.as_bytes()).ok();
    }
    wanted
}

/// The name and text of each file of a folder of this crate that ends in `extension`.
fn files(folder: &Path, extension: &str) -> Vec<(String, String)> {
    let mut found = Vec::new();
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|own| own == extension) {
            let name = path.file_name().unwrap().to_string_lossy().into_owned();
            found.push((name, fs::read_to_string(path).unwrap()));
        }
    }
    assert!(!found.is_empty(), "{} has no .{extension} file", folder.display());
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
        for (name, text) in files("shaders/cuda".as_ref(), "cu") {
            let compiled = nvrtc.compile(&name, &with_common(&text), &options);
            let compiled = compiled.unwrap_or_else(|why| panic!("{why}"));
            let report = format!("{name} for sm_{architecture}:\n{}", compiled.log);
            println!("{report}");
            assert!(compiled.cubin.starts_with(b"\x7fELF"), "no cubin from {report}");
            assert!(!compiled.log.to_lowercase().contains("warning"), "{report}");
            let spills: Vec<_> = compiled.log.lines().filter(|line| line.contains("spill")).collect();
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
    open(Library::Nvrtc).unwrap();
    open(Library::Cublas).unwrap();
    load(Library::Nccl).unwrap().check_symbols(NCCL_SYMBOLS).unwrap();
}

#[test]
fn the_lists_of_symbols_hold_every_function_that_is_called() {
    let listed = [Library::Driver, Library::Nvrtc, Library::Cublas].map(symbols).concat();
    for (name, text) in files("src/accel/cuda".as_ref(), "rs") {
        for call in text.split_inclusive('(').filter_map(|piece| piece.strip_suffix('(')) {
            let word = call.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            let has = |prefix| word.strip_prefix(prefix).is_some_and(|rest| rest.starts_with(char::is_uppercase));
            let is_nvidias = ["cu", "nvrtc", "cublas"].into_iter().any(has);
            assert!(!is_nvidias || listed.contains(&word), "{name} calls {word}, which is not listed");
        }
    }
}
