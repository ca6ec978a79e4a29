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
fn a_run_with_no_stored_flags_asks_for_them_and_notes_only_real_changes() {
    let desk = Desk::new();
    copy_folder(&reference("format-1"), &desk.path(""));
    desk.command("train --resume --out out --device cpu --nproc 1").fails(2, &["no stored flags"]);
    let run = "--model small-llama --steps 4 --warmup 1 --lr 0.01 --seed 3 --dropout 0.1";
    let words = ["--adam-eps was 1e-8, and is now 1e-6"];
    let notes = desk.train(&format!("{run} --resume --adam-eps 1e-6")).fails(0, &words);
    assert_eq!(notes.matches("is now").count(), 1, "{notes}");
}
