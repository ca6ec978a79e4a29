//! The cache of tokens, and what damage to it does.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use crate::child::Watched;
use crate::support::{Desk, Outcome};

const NOTE: &str = "note: the cached tokens of long.txt are damaged, so they are made again";

fn cached(desk: &Desk, mut command: Command) -> Command {
    command.env("GRADMESH_CACHE_DIR", desk.path("cache"));
    command
}

fn cache_file(desk: &Desk) -> PathBuf {
    desk.path("cache/data").read_dir().unwrap().next().unwrap().unwrap().path()
}

/// The first ids of `long.txt`, and whether there was a note on damage.
fn preview(desk: &Desk) -> (Value, bool) {
    let words = "data preview --model start --data long.txt --seq-len 2 --first 1 --json";
    let output = cached(desk, desk.command(words)).finish();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{errors}");
    (serde_json::from_slice::<Value>(&output.stdout).unwrap()["ids"].take(), errors.contains(NOTE))
}

#[test]
fn tokens_are_cached_until_the_data_changes_or_the_cache_is_damaged() {
    let desk = Desk::new();
    fs::write(desk.path("long.txt"), "abc".repeat(100_000)).unwrap();
    assert_eq!(preview(&desk), (json!([97, 98, 99]), false));
    let file = cache_file(&desk);
    fs::hard_link(&file, desk.path("same")).unwrap();
    assert_eq!(preview(&desk), (json!([97, 98, 99]), false));
    let good = fs::read(&file).unwrap();
    // The link reaches the cached file only if the second run left that in place.
    fs::write(desk.path("same"), b"").unwrap();
    assert!(fs::read(&file).unwrap().is_empty());
    assert_eq!(preview(&desk), (json!([97, 98, 99]), true));

    // In a token, the findings, the footer, and each half of the checksum.
    for from_end in [good.len(), 50, 40, 8, 1] {
        let mut bytes = good.clone();
        bytes[good.len() - from_end] ^= 1;
        fs::write(&file, bytes).unwrap();
        assert_eq!(preview(&desk), (json!([97, 98, 99]), true), "{from_end} from the end");
        assert!(fs::read(&file).unwrap() == good);
    }
    fs::write(desk.path("long.txt"), "cba".repeat(100_000)).unwrap();
    assert_eq!(preview(&desk), (json!([99, 98, 97]), false));
}

#[test]
fn a_large_cache_that_is_damaged_far_from_its_end_is_made_again_once_for_all_ranks() {
    let desk = Desk::new();
    fs::write(desk.path("long.txt"), "abc".repeat(5_700_000)).unwrap();
    let train = |flags: &str| {
        cached(&desk, desk.train(&format!("--data long.txt --no-shuffle --fsdp 2 {flags}")))
    };
    train("--out whole").succeeds();
    let file = cache_file(&desk);
    let mut bytes = fs::read(&file).unwrap();
    assert!(bytes.len() > 64 << 20);
    bytes[..1 << 20].fill(0);
    fs::write(&file, bytes).unwrap();
    assert_eq!(train("").fails(0, &[NOTE]).matches(NOTE).count(), 1);
    assert_eq!(desk.column("out", "loss"), desk.column("whole", "loss"));
}
