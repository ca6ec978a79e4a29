//! Ranks that share no disk.

use std::fs;
use std::process::Command;

use super::{RUN, assert_unbroken, copy_folder, desk_with_whole_run, names_in};
use crate::support::{Desk, Outcome, assert_relatively_close};

/// A run in which each rank writes the folder `hostN`, with N from the shell's arithmetic `host`.
pub fn on_hosts(desk: &Desk, ranks: usize, host: &str, flags: &str) -> Command {
    let (inner, script) = (desk.train(flags), format!("exec \"$@\" --out host$(({host}))"));
    let mut command = desk.command(&format!("run --nproc {ranks} -- sh -c"));
    command.args([&script, "sh"]).arg(inner.get_program()).args(inner.get_args());
    command
}

#[test]
fn save_resume_and_export_work() {
    let desk = desk_with_whole_run("--fsdp 3");
    let run = format!("{RUN} --checkpoint-every 1 --keep 2");
    on_hosts(&desk, 3, "RANK", &format!("{run} --stop-after 3")).succeeds();
    assert_eq!(names_in(&desk.path("host2/checkpoints")), ["step-2", "step-3"]);
    let own_files = ["config.json", "manifest.json", "shard-00003.safetensors"];
    assert_eq!(names_in(&desk.path("host2/checkpoints/step-3")), own_files);
    // Ranks 1 and 2 trade hosts, so each needs what the other has.
    on_hosts(&desk, 3, "(3 - RANK) % 3", &format!("{run} --resume")).succeeds();
    assert_unbroken(&desk, "host0");

    for host in 0..3 {
        copy_folder(&desk.path(&format!("host{host}/checkpoints/step-6")), &desk.path("all"));
    }
    desk.command("checkpoint export all --out copy/model").succeeds();
    assert!(desk.weights("copy") == desk.weights("whole"));
}

#[test]
fn a_new_host_gets_its_boxes_from_the_others_and_a_lost_one_is_named() {
    let desk = desk_with_whole_run("");
    on_hosts(&desk, 4, "RANK / 2", &format!("{RUN} --tp 2 --stop-after 2")).succeeds();
    fs::rename(desk.path("host1"), desk.path("away")).unwrap();
    let words = ["shard-00003.safetensors is missing, with `model.", "shard-00004"];
    on_hosts(&desk, 2, "RANK", &format!("{RUN} --resume")).fails(2, &words);

    fs::rename(desk.path("away"), desk.path("host2")).unwrap();
    on_hosts(&desk, 3, "RANK", &format!("{RUN} --resume")).succeeds();
    let [found, expected] = ["host0", "whole"].map(|run| desk.column(run, "loss"));
    assert_relatively_close("loss", &found, &expected, 2e-6);
}

#[test]
fn a_flipped_bit_in_a_box_that_another_rank_needs_is_named() {
    let desk = Desk::new();
    on_hosts(&desk, 2, "RANK", "--stop-after 1").succeeds();
    let shard = desk.path("host1/checkpoints/step-1/shard-00002.safetensors");
    let mut bytes = fs::read(&shard).unwrap();
    *bytes.last_mut().unwrap() ^= 4;
    fs::write(shard, bytes).unwrap();
    on_hosts(&desk, 2, "1 - RANK", "--resume")
        .fails(2, &["shard-00002.safetensors fails its checksum"]);
}
