//! `--resume --out DIR` with no other flag.

use std::fs;

use super::{RUN, assert_unbroken, copy_folder, desk_with_whole_run};
use crate::support::{Desk, Outcome, reference};

#[test]
fn a_run_goes_on_from_any_folder_with_the_flags_of_its_config_too() {
    let desk = desk_with_whole_run("--fsdp 2 --shares 3,1 --adam-beta2 0.5 --no-shuffle");
    fs::write(desk.path("run.toml"), "shares = [3, 1]\nadam_beta2 = 0.5\nshuffle = false").unwrap();
    fs::write(desk.path("secret"), "a secret of the job").unwrap();
    let once = "--stop-after 2 --overwrite --token-file secret --config run.toml";
    desk.train(&format!("{RUN} --fsdp 2 {once}")).succeeds();
    fs::remove_file(desk.path("run.toml")).unwrap();
    assert!(!fs::read_to_string(desk.path("out/flags.json")).unwrap().contains("secret"));

    let resume =
        || desk.command("train --resume --out ../out").current_dir(desk.path("start")).succeeds();
    assert!(resume().contains("2 ranks with FSDP"));
    assert_unbroken(&desk, "out");
    assert!(resume().contains("is finished"));
}

#[test]
fn flags_given_now_win_and_are_stored() {
    let desk = Desk::new();
    desk.train("--tp 2 --sequence-parallel --steps 4 --lr 0.5 --schedule constant --stop-after 1")
        .succeeds();
    fs::rename(desk.path("text.txt"), desk.path("moved.txt")).unwrap();
    let resume = |flags: &str| desk.command(&format!("train --resume --out out {flags}"));
    let printed = resume("--nproc 1 --data moved.txt --lr 0.25 --stop-after 2").succeeds();
    assert!(printed.contains("1 rank"), "{printed}");
    resume("").succeeds();
    assert_eq!(desk.column("out", "lr"), [0.5, 0.25, 0.25, 0.25]);

    fs::write(desk.path("out/flags.json"), r#"{"flags": ["--from-the-future"]}"#).unwrap();
    resume("").fails(2, &["flags.json", "--from-the-future", "whole command"]);
}

#[test]
fn stored_stages_hold_until_a_mesh_flag_replaces_them() {
    let desk = Desk::new();
    fs::write(desk.path("run.toml"), "stages = [2, 0]\nextra_in_flight = 1").unwrap();
    desk.train("--config run.toml --memory 1GB,2GB --stop-after 1").succeeds();
    let resume =
        |flags: &str| desk.command(&format!("train --resume --out out {flags}")).succeeds();
    let printed = resume("--stop-after 2");
    assert!(printed.contains("stages of 2 + 0 layers (1 extra in flight)"), "{printed}");
    let printed = resume("--fsdp 3");
    assert!(printed.contains("3 ranks with FSDP") && !printed.contains("flight"), "{printed}");
}

#[test]
fn a_run_with_no_stored_flags_asks_for_them_and_notes_only_real_changes() {
    let desk = Desk::new();
    copy_folder(&reference("format-1"), &desk.path(""));
    desk.command("train --resume --out out --device cpu --nproc 1").fails(2, &["no stored flags"]);
    let run = "--model small-llama --steps 4 --warmup 1 --lr 0.01 --seed 3 --dropout 0.1";
    let words = ["--adam-eps was 1e-8, and is now 1e-6"];
    let notes = desk.train(&format!("{run} --resume --adam-eps 1e-6")).fails(0, &words);
    assert_eq!(notes.matches("is now").count(), 1, "{notes}");
}

#[test]
fn naming_only_inputs_restores_the_rest_and_a_whole_command_does_not() {
    let desk = Desk::new();
    desk.train("--steps 4 --lr 0.5 --schedule constant --stop-after 1").succeeds();
    fs::rename(desk.path("text.txt"), desk.path("moved.txt")).unwrap();
    let resume = "train --resume --out out --model start --data moved.txt --device cpu --nproc 1";
    desk.command(&format!("{resume} --stop-after 2")).succeeds();
    desk.command(&format!("{resume} --seq-len 8 --steps 3 --schedule constant")).succeeds();
    assert_eq!(desk.column("out", "lr"), [0.5, 0.5, 5e-5]);
}

#[test]
fn the_built_in_run_replaces_no_other_runs_metrics() {
    let desk = Desk::new();
    let metrics = "{\"step\":1,\"loss\":2.5}\n";
    fs::create_dir_all(desk.path("runs/tiny")).unwrap();
    fs::write(desk.path("runs/tiny/metrics.jsonl"), metrics).unwrap();
    let resume = |flags: &str| {
        desk.command(&format!("train --resume --device cpu --nproc 1 --stop-after 1 {flags}"))
    };
    resume("--out runs/tiny").fails(2, &["no stored flags", "--overwrite"]);
    fs::write(desk.path("runs/tiny/flags.json"), r#"{"flags": ["--data=text.txt"]}"#).unwrap();
    resume("").fails(2, &["another run", "--out"]);
    assert_eq!(fs::read_to_string(desk.path("runs/tiny/metrics.jsonl")).unwrap(), metrics);
    resume("--out new").fails(0, &["so the built-in run"]);
}

#[test]
fn a_run_in_a_folder_with_its_presets_name_resumes() {
    let desk = Desk::new();
    let run = "--data text.txt --steps 3 --batch-size 1 --seq-len 8 --device cpu --stop-after 1";
    desk.command(&format!("train --model tiny --out tiny {run}")).succeeds();
    desk.command("train --resume --out tiny --stop-after 2").succeeds();
    desk.command("train --resume --out ../tiny").current_dir(desk.path("start")).succeeds();
    assert_eq!(desk.column("tiny", "step"), [1.0, 2.0, 3.0]);
}

#[test]
fn a_stored_mesh_gives_way_to_a_launchers_ranks() {
    let desk = Desk::new();
    desk.train("--fsdp 3 --stop-after 1").succeeds();
    let mut launcher = desk.command("run --nproc 2 --");
    launcher.arg(env!("CARGO_BIN_EXE_gradmesh")).args(["train", "--resume", "--out", "out"]);
    launcher.fails(0, &["does not fit the launcher's 2 ranks"]);
    assert_eq!(desk.column("out", "step"), [1.0, 2.0, 3.0]);
}
