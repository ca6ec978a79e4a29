//! Ranks that share no disk.

use std::fs;
use std::process::Command;

use super::{RUN, assert_unbroken, contents, copy_folder, desk_with_whole_run, names_in};
use crate::support::{Desk, Outcome, assert_relatively_close, reference};

/// A run in which each rank writes the folder `hostN`, with N from the shell's arithmetic `host`.
pub fn on_hosts(desk: &Desk, ranks: usize, host: &str, flags: &str) -> Command {
    with_variables(desk, "", ranks, host, flags)
}

/// As [`on_hosts`], in one of the starts of the launch with that `id`.
fn in_launch(desk: &Desk, id: &str, ranks: usize, host: &str, flags: &str) -> Command {
    with_variables(desk, &format!("GRADMESH_LAUNCH_ID={id}"), ranks, host, flags)
}

pub fn with_variables(
    desk: &Desk,
    variables: &str,
    ranks: usize,
    host: &str,
    flags: &str,
) -> Command {
    let (inner, script) =
        (desk.train(flags), format!("{variables} exec \"$@\" --out host$(({host}))"));
    let mut command = desk.command(&format!("run --nproc {ranks} -- sh -c"));
    command.args([&script, "sh"]).arg(inner.get_program()).args(inner.get_args());
    command
}

/// The numbers of the shards of `step` on each of so many `hosts`.
fn shards_on(desk: &Desk, hosts: usize, step: u64) -> Vec<Vec<u32>> {
    let number = |name: &String| name.strip_prefix("shard-")?.split('.').next()?.parse().ok();
    let names = |host| names_in(&desk.path(&format!("host{host}/checkpoints/step-{step}")));
    (0..hosts).map(|host| names(host).iter().filter_map(number).collect()).collect()
}

fn lose(desk: &Desk, host: &str) {
    fs::remove_dir_all(desk.path(host)).unwrap();
}

/// Each of `hosts` has the losses of the run in `whole`.
#[track_caller]
fn assert_same_losses(desk: &Desk, hosts: &[&str]) {
    let expected = desk.column("whole", "loss");
    for host in hosts {
        assert_relatively_close(host, &desk.column(host, "loss"), &expected, 1e-5);
    }
}

#[test]
fn save_resume_and_export_work() {
    let desk = desk_with_whole_run("--fsdp 3");
    let run = format!("{RUN} --checkpoint-every 1 --keep 2");
    on_hosts(&desk, 3, "RANK", &format!("{run} --stop-after 3")).succeeds();
    assert_eq!(names_in(&desk.path("host2/checkpoints")), ["step-2", "step-3"]);
    assert_eq!(shards_on(&desk, 3, 3), [vec![1, 3], vec![1, 2], vec![2, 3]]);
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
fn hosts_are_lost_in_turn_with_no_save_in_between() {
    let desk = desk_with_whole_run("");
    let stop = format!("{RUN} --stop-after 2");
    on_hosts(&desk, 6, "RANK / 2", &format!("{stop} --tp 2")).succeeds();
    assert_eq!(shards_on(&desk, 3, 2), [vec![1, 2, 5, 6], vec![1, 2, 3, 4], vec![3, 4, 5, 6]]);
    lose(&desk, "host0");
    on_hosts(&desk, 2, "RANK + 1", &format!("{stop} --resume")).succeeds();
    lose(&desk, "host1");
    // Rank 0 has an empty disk.
    on_hosts(&desk, 2, "3 - RANK", &format!("{RUN} --resume")).succeeds();
    assert_same_losses(&desk, &["host2", "host3"]);
    desk.command("checkpoint verify host3").succeeds();
}

#[test]
fn replicas_are_the_same_files_on_both_disks() {
    let desk = desk_with_whole_run("");
    on_hosts(&desk, 2, "RANK", &format!("{RUN} --dp 2 --stop-after 4")).succeeds();
    assert!(contents(&desk.path("host0/checkpoints")) == contents(&desk.path("host1/checkpoints")));
    lose(&desk, "host0");
    desk.train(&format!("{RUN} --resume --out host1")).succeeds();
    assert_same_losses(&desk, &["host1"]);
}

#[test]
fn a_damaged_copy_is_named_read_from_the_other_disk_and_mended() {
    let desk = Desk::new();
    on_hosts(&desk, 2, "RANK", "--stop-after 1").succeeds();
    let flip = |host: &str| {
        let shard = desk.path(host).join("checkpoints/step-1/shard-00002.safetensors");
        let mut bytes = fs::read(&shard).unwrap();
        *bytes.last_mut().unwrap() ^= 4;
        fs::write(shard, bytes).unwrap();
    };
    let words = "shard-00002.safetensors fails its checksum";
    flip("host1");
    on_hosts(&desk, 2, "RANK", "--resume --stop-after 1").fails(0, &[words, "another copy"]);
    desk.command("checkpoint verify host1").succeeds();
    ["host0", "host1"].into_iter().for_each(flip);
    on_hosts(&desk, 2, "1 - RANK", "--resume").fails(2, &[words]);
}

#[test]
fn of_two_saves_of_a_step_the_whole_one_is_taken() {
    let desk = desk_with_whole_run("");
    for host in ["host0", "host1"] {
        desk.train(&format!("{RUN} --stop-after 2 --out {host}")).succeeds();
    }
    fs::remove_file(desk.path("host0/checkpoints/step-2/shard-00001.safetensors")).unwrap();
    on_hosts(&desk, 2, "RANK", &format!("{RUN} --resume")).succeeds();
    assert_same_losses(&desk, &["host0", "host1"]);
    desk.command("checkpoint verify host0").succeeds();
}

#[test]
fn a_restart_waits_for_the_hosts_that_it_needs() {
    let desk = desk_with_whole_run("");
    in_launch(&desk, "a", 3, "RANK", &format!("{RUN} --stop-after 2")).succeeds();
    let before = contents(&desk.path("host0/checkpoints"));
    let words = ["shard-00002.safetensors is missing, with `", "bring one of those back"];
    in_launch(&desk, "a", 2, "3 * RANK", RUN).fails(1, &words);
    let errors = in_launch(&desk, "b", 2, "3 * RANK", &format!("{RUN} --resume")).fails(2, &words);
    assert!(!errors.contains("--overwrite"), "{errors}");
    assert!(contents(&desk.path("host0/checkpoints")) == before);
    // This start ends when the new rank 0 has been given its files, and the next takes them for the run's.
    in_launch(&desk, "a", 3, "(3 + RANK) % 4", &format!("{RUN} --stop-after 2")).succeeds();
    assert_eq!(desk.metrics("host3").len(), 2);
    in_launch(&desk, "a", 3, "(3 + RANK) % 4", RUN).succeeds();
    assert_same_losses(&desk, &["host0", "host1", "host3"]);
}

#[test]
fn what_a_returning_host_has_of_later_saves_is_no_damage() {
    let desk = desk_with_whole_run("");
    let run = format!("{RUN} --checkpoint-every 2");
    in_launch(&desk, "a", 3, "RANK", &run).succeeds();
    lose(&desk, "host0/model");
    for host in ["host1", "host2"] {
        lose(&desk, &format!("{host}/checkpoints/step-4"));
        lose(&desk, &format!("{host}/checkpoints/step-6"));
    }
    fs::write(desk.path("host0/checkpoints/step-6/unconfirmed"), "").unwrap();
    let errors = in_launch(&desk, "a", 3, "RANK", &run).fails(0, &["absent hosts", "cut short"]);
    assert!(!errors.contains("warning") && !errors.contains("damaged"), "{errors}");
    let names = ["step-2", "step-4", "step-4.incomplete", "step-6"];
    assert_eq!(names_in(&desk.path("host0/checkpoints")), names);
    assert_same_losses(&desk, &["host0", "host1", "host2"]);
}

#[test]
fn a_joining_host_that_holds_another_run_is_refused_and_left_alone() {
    let desk = Desk::new();
    // With the same flags, so that only the marks tell the runs apart.
    in_launch(&desk, "other", 1, "0", &format!("{RUN} --checkpoint-every 6")).succeeds();
    in_launch(&desk, "a", 1, "1", &format!("{RUN} --stop-after 2")).succeeds();
    let stored = || (contents(&desk.path("host0/checkpoints")), desk.metrics("host0"));
    let before = stored();
    in_launch(&desk, "a", 2, "RANK", RUN).fails(2, &["host0 on ", "holds another run"]);

    // A run of one process has no mark, and so is not the run that has one.
    desk.train(&format!("{RUN} --seed 6 --stop-after 1 --out host2")).succeeds();
    on_hosts(&desk, 2, "RANK + 1", &format!("{RUN} --resume"))
        .fails(2, &["host2 on ", "holds another run"]);

    // With no marks, its checkpoints tell, although the newest of all is the job's own.
    fs::remove_file(desk.path("host1/.launch")).unwrap();
    let words = ["host2/checkpoints/step-1 is of another run", "--seed"];
    on_hosts(&desk, 2, "RANK + 1", &format!("{RUN} --resume")).fails(2, &words);
    assert!(stored() == before);
}

#[test]
fn a_copy_of_a_disk_needs_no_mark() {
    let desk = desk_with_whole_run("");
    on_hosts(&desk, 2, "RANK", &format!("{RUN} --stop-after 2")).succeeds();
    copy_folder(&desk.path("host1/checkpoints"), &desk.path("host2/checkpoints"));
    on_hosts(&desk, 2, "2 * RANK", &format!("{RUN} --resume")).succeeds();
    assert_same_losses(&desk, &["host0", "host2"]);
}

#[test]
fn the_only_disk_of_a_resumed_run_is_taken_back_after_the_others_started_over() {
    let (desk, resume) = (Desk::new(), format!("{RUN} --resume"));
    in_launch(&desk, "a", 1, "1", &format!("{RUN} --stop-after 2")).succeeds();
    in_launch(&desk, "b", 1, "1", &format!("{resume} --stop-after 4")).succeeds();
    let restart = "GRADMESH_ELASTIC=1 GRADMESH_RESTARTED=1 GRADMESH_LAUNCH_ID=b";
    with_variables(&desk, restart, 1, "0", &format!("{resume} --stop-after 1"))
        .fails(0, &["none of these machines has any of the run's files"]);
    let printed = with_variables(&desk, restart, 2, "RANK", &resume).succeeds();
    assert!(printed.contains("resume  from host0/checkpoints/step-4"), "{printed}");
    assert_eq!(fs::read_to_string(desk.path("host0/.launch")).unwrap(), "b\na\n");
}

#[test]
fn a_restart_with_none_of_the_runs_files_says_that_it_starts_over() {
    let (desk, warning) = (Desk::new(), "none of these machines has any of the run's files");
    let start = |variable: &str, host: &str| {
        let variables = format!("GRADMESH_ELASTIC=1 GRADMESH_LAUNCH_ID=a {variable}");
        with_variables(&desk, &variables, 1, host, "--stop-after 1").fails(0, &[])
    };
    assert!(!start("", "0").contains(warning));
    assert!(!start("GRADMESH_RESTARTED=1", "0").contains(warning));
    assert!(start("GRADMESH_RESTARTED=1", "1").contains(warning));
}

#[test]
fn the_ranks_on_a_disk_take_its_lock_from_a_frozen_machine_of_their_launch_only() {
    let desk = Desk::new();
    fs::create_dir(desk.path("host1")).unwrap();
    fs::write(desk.path("host1/.lock"), "a frozen rank of launch-a").unwrap();
    let frozen = fs::File::open(desk.path("host1/.lock")).unwrap();
    frozen.lock().unwrap();
    let start = |id: &str| {
        let variables = format!("GRADMESH_ELASTIC=1 GRADMESH_LAUNCH_ID={id}");
        with_variables(&desk, &variables, 3, "RANK > 0", "--stop-after 1")
    };
    start("launch-b").fails(2, &["host1 is being written by another run"]);
    start("launch-a").succeeds();
    desk.command("checkpoint verify host1").succeeds();
}

/// The folder's README says how it was made.
#[test]
fn a_checkpoint_of_the_released_commit_resumes_onto_private_disks() {
    let desk = Desk::new();
    copy_folder(&reference("format-1"), &desk.path(""));
    fs::rename(desk.path("out"), desk.path("host1")).unwrap();
    let run = "--model small-llama --steps 4 --warmup 1 --lr 0.01 --seed 3 --dropout 0.1 --resume";
    on_hosts(&desk, 3, "RANK", run).succeeds();
    assert_same_losses(&desk, &["host0", "host1", "host2"]);
    assert_eq!(shards_on(&desk, 3, 2), [vec![], vec![1, 2, 3, 4], vec![1, 2, 3, 4]]);
}
