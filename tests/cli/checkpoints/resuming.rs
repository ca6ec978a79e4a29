//! A run that is stopped and resumed is the run that was not.

use std::fs;

use super::{RUN, assert_unbroken, contents, desk_with_whole_run, names_in};
use crate::support::{Desk, Outcome, assert_relatively_close};

#[test]
fn on_the_same_layout_it_gives_the_bits_of_an_unbroken_run() {
    for layout in ["--nproc 1", "--dp 2", "--fsdp 3 --precision bf16", "--tp 2 --fsdp 2"] {
        let desk = desk_with_whole_run(layout);
        for stop in ["--stop-after 2", "--resume --stop-after 5", "--resume"] {
            assert!(!desk.path("out/model").exists());
            desk.train(&format!("{RUN} {layout} {stop}")).succeeds();
        }
        assert_unbroken(&desk, "out");
    }
}

#[track_caller]
pub fn assert_resumes_on(layouts: &[&str], saved_on: &str) {
    let desk = desk_with_whole_run("--nproc 1");
    desk.train(&format!("{RUN} {saved_on} --stop-after 2 --out stopped")).succeeds();
    for (index, layout) in layouts.iter().enumerate() {
        let out = format!("out{index}");
        super::copy_folder(&desk.path("stopped"), &desk.path(&out));
        let printed = desk.train(&format!("{RUN} {layout} --resume --out {out}")).succeeds();
        assert!(printed.contains("step-2") && !printed.contains("step 1/"), "{printed}");
        let [found, expected] = [&*out, "whole"].map(|run| desk.column(run, "loss"));
        assert_relatively_close(layout, &found, &expected, 2e-6);
    }
}

#[test]
fn on_another_layout_it_gives_the_same_losses() {
    let layouts = ["--fsdp 3", "--nproc 1", "--tp 3 --sequence-parallel", "--dp 2 --fsdp 2"];
    assert_resumes_on(&layouts, "--tp 2 --fsdp 2");
}

#[test]
fn a_pipeline_resumes_on_other_stages_and_on_none() {
    assert_resumes_on(&["--stages 0,1,1", "--fsdp 2"], "--pp 2");
}

#[test]
fn each_sample_is_seen_once_though_the_ranks_and_the_batch_change() {
    let desk = Desk::new();
    fs::write(desk.path("text.txt"), &fs::read(desk.path("text.txt")).unwrap()[..24 * 8 + 1])
        .unwrap();
    // With frozen weights, a step's loss is the mean of its samples' own.
    desk.train("--lr 0 --no-shuffle --batch-size 1 --steps 24 --out each").succeeds();
    desk.train("--lr 0 --fsdp 2 --batch-size 1 --steps 99 --stop-after 9").succeeds();
    desk.train("--lr 0 --fsdp 3 --batch-size 1 --steps 99 --stop-after 18 --resume").succeeds();
    desk.train("--lr 0 --fsdp 3 --batch-size 6 --steps 19 --resume").succeeds();
    let (mut unseen, losses) = (desk.column("each", "loss"), desk.column("out", "loss"));
    assert_ne!(losses[..18], unseen[..18]);
    for loss in &losses[..18] {
        unseen.remove(unseen.iter().position(|candidate| (candidate - loss).abs() < 1e-6).unwrap());
    }
    assert_relatively_close("the rest", &[unseen.iter().sum::<f64>() / 6.0], &losses[18..], 1e-6);
}

#[test]
fn another_model_data_or_seed_is_named_and_nothing_changes() {
    let desk = Desk::new();
    desk.train("--stop-after 1").succeeds();
    desk.train("--out finished").succeeds();
    let run_files = || {
        let mut files = contents(&desk.path("out"));
        files.retain(|path, _| !path.ends_with(".lock"));
        files
    };
    let before = run_files();
    fs::write(desk.path("other.txt"), "another text, of more than eight letters").unwrap();
    let refused = |flags: &str, words: &[&str]| {
        for out in ["out", "finished"] {
            let errors =
                desk.train(&format!("--resume --fsdp 2 --out {out} {flags}")).fails(2, words);
            assert_eq!(errors.lines().count(), 1, "{errors}");
        }
    };
    refused("--seed 9", &["--seed was 0, and is now 9"]);
    refused("--data other.txt", &["the data was 299 tokens", "is now 40 tokens"]);
    refused("--no-shuffle --seq-len 4", &["--shuffle was on", "--seq-len was 8"]);
    desk.change_weights(|weights| weights.get_mut("model.norm.weight").unwrap().1[0] += 1.0);
    refused("", &["the model's start was weights with hash"]);
    desk.set_config("rms_norm_eps", 0.5);
    refused("", &["the model's rms_norm_eps was", "is now 0.5"]);
    assert!(before == run_files());
}

#[test]
fn it_starts_afresh_with_no_checkpoint_and_leaves_a_finished_run_alone() {
    let desk = desk_with_whole_run("");
    desk.train(&format!("{RUN} --resume")).succeeds();
    assert!(desk.train(&format!("{RUN} --resume --fsdp 2")).succeeds().contains("is finished"));
    desk.train(&format!("{RUN} --resume --steps 9")).fails(2, &["no checkpoint", "--model"]);
    assert_unbroken(&desk, "out");
}

#[test]
fn a_finished_run_can_go_further_at_another_rate() {
    let desk = Desk::new();
    desk.train("--schedule constant --lr 0.01 --checkpoint-every 3").succeeds();
    let weights = desk.weights("out");
    let flags = "--schedule constant --lr 0 --steps 5 --resume";
    desk.train(&format!("{flags} --stop-after 4 --checkpoint-every 3")).succeeds();
    assert!(!desk.path("out/model").exists() && desk.weights("out/replaced") == weights);
    fs::remove_dir_all(desk.path("out/checkpoints/step-4")).unwrap();
    let notes = String::from_utf8(desk.train(flags).output().unwrap().stderr).unwrap();
    assert!(notes.contains("--checkpoint-every was 3, and is now unset"), "{notes}");
    assert!(notes.contains("--lr was 0.01, and is now 0"), "{notes}");
    assert_eq!(desk.column("out", "lr"), [0.01, 0.01, 0.01, 0.0, 0.0]);
    assert!(desk.weights("out") == weights);
    desk.train("--steps 2 --resume").succeeds();
}

#[test]
fn keep_removes_the_oldest_and_a_resume_repeats_no_line() {
    let desk = desk_with_whole_run("--fsdp 2");
    desk.train(&format!("{RUN} --fsdp 2 --checkpoint-every 1 --keep 2 --stop-after 5")).succeeds();
    assert_eq!(names_in(&desk.path("out/checkpoints")), ["step-4", "step-5"]);
    assert!(desk.metrics("out").iter().all(|row| row["checkpoint_seconds"].as_f64() > Some(0.0)));
    desk.train(RUN).fails(2, &["--resume to continue from step 5"]);
    assert!(desk.train(&format!("{RUN} --resume --stop-after 5")).succeeds().contains("at step 5"));
    desk.train(&format!("{RUN} --resume --steps 4")).fails(2, &["step-5", "past --steps 4"]);

    fs::remove_dir_all(desk.path("out/checkpoints/step-5")).unwrap();
    desk.train(&format!("{RUN} --fsdp 2 --resume")).succeeds();
    assert_unbroken(&desk, "out");
}

#[test]
fn overwrite_holds_the_old_checkpoints_until_the_new_run_is_finished() {
    let desk = Desk::new();
    desk.train("--stop-after 2").succeeds();
    desk.train("--overwrite --seed 1 --stop-after 1").succeeds();
    assert_eq!(names_in(&desk.path("out/checkpoints")), ["step-1"]);
    assert_eq!(names_in(&desk.path("out/replaced/checkpoints")), ["step-2"]);
    desk.train("--overwrite --seed 1 --stop-after 2").succeeds();
    assert_eq!(names_in(&desk.path("out/replaced/2/checkpoints")), ["step-1"]);
    for inner in ["out/checkpoints", "out/checkpoints/step-2"] {
        desk.train(&format!("--resume --out {inner}")).fails(2, &["the run's own folder"]);
    }
    fs::write(desk.path("run.toml"), "overwrite = true").unwrap();
    desk.train("--resume --seed 1 --config run.toml").succeeds();
    assert!(!desk.path("out/replaced").exists());
}

#[test]
fn with_no_out_it_resumes_the_latest_run() {
    let desk = Desk::new();
    let run = |flags| {
        desk.command(&format!(
            "train --model start --data text.txt --device cpu --seq-len 8 --steps 3 {flags}"
        ))
        .succeeds()
    };
    run("");
    run("--stop-after 1 --fsdp 2");
    run("--resume --fsdp 2");
    assert_eq!(names_in(&desk.path("runs")), ["start", "start-2"]);
    assert_eq!(desk.column("runs/start-2", "step"), [1.0, 2.0, 3.0]);
}

#[test]
fn a_run_that_started_from_the_model_that_it_replaces_can_be_resumed() {
    let desk = Desk::new();
    desk.train("").succeeds();
    desk.train("--model out/model --out whole").succeeds();
    desk.train("--model out/model --overwrite --stop-after 1").succeeds();
    desk.train("--model out/model --resume").succeeds();
    assert_unbroken(&desk, "out");
}
