//! Stopping, resuming, and `gradmesh checkpoint`.

mod best;
mod commands;
mod damage;
#[cfg(unix)]
pub mod disks;
mod divergence;
#[cfg(target_os = "linux")]
mod endings;
#[cfg(target_os = "linux")]
mod faults;
pub mod resuming;
mod rolling;
mod stored_flags;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::support::{Desk, Outcome};

/// Shuffled, with dropout, and in its warm-up until step 3.
pub const RUN: &str = "--steps 6 --warmup 3 --lr 0.01 --dropout 0.1 --seed 5";

/// A desk with the run, unbroken, in `whole`.
pub fn desk_with_whole_run(layout: &str) -> Desk {
    let desk = Desk::new();
    desk.train(&format!("{RUN} {layout} --out whole")).succeeds();
    desk
}

/// The run in `out` has the bits of the one in `whole`.
#[track_caller]
pub fn assert_unbroken(desk: &Desk, out: &str) {
    for key in ["step", "loss", "grad_norm", "lr"] {
        assert_eq!(desk.column(out, key), desk.column("whole", key), "{key}");
    }
    assert!(desk.weights(out) == desk.weights("whole"));
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// Every file below `folder`, by its path from there.
fn contents(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let below = |name: String| match folder.join(&name) {
        path if path.is_dir() => contents(&path)
            .into_iter()
            .map(|(inner, bytes)| (Path::new(&name).join(inner), bytes))
            .collect(),
        path => vec![(name.into(), fs::read(path).unwrap())],
    };
    names_in(folder).into_iter().flat_map(below).collect()
}

fn copy_folder(from: &Path, to: &Path) {
    for (path, bytes) in contents(from) {
        fs::create_dir_all(to.join(&path).parent().unwrap()).unwrap();
        fs::write(to.join(path), bytes).unwrap();
    }
}
