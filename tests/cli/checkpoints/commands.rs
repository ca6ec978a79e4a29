//! `gradmesh checkpoint`, and the checkpoint that every release must open.

use std::fs;

use super::{copy_folder, names_in};
use crate::support::{Desk, Outcome, assert_relatively_close, read_json, reference};

#[test]
fn an_export_is_the_model_that_the_run_exports() {
    let desk = Desk::new();
    fs::write(desk.path("start/generation_config.json"), "{}").unwrap();
    desk.train("--tp 2 --fsdp 2 --checkpoint-every 3").succeeds();
    desk.command("checkpoint export out --out copy/model").succeeds();
    assert!(desk.weights("copy") == desk.weights("out"));
    let files =
        ["config.json", "exported_step.json", "generation_config.json", "model.safetensors"];
    assert_eq!(names_in(&desk.path("copy/model")), files);
    desk.command("generate --model copy/model --prompt A --max-tokens 1 --device cpu").succeeds();
    desk.command("checkpoint export out --out copy/model").fails(2, &["already exists"]);
    desk.command("checkpoint export out --type bf16 --out half").succeeds();
    assert_eq!(read_json(&desk.path("half/config.json"))["dtype"], "bfloat16");
    desk.train("--out next --model out/checkpoints/step-3").fails(2, &["checkpoint export"]);

    fs::remove_file(desk.path("out/checkpoints/step-3/shard-00004.safetensors")).unwrap();
    desk.command("checkpoint export out --out copy/torn").fails(2, &["shard-00004", "one folder"]);
    assert_eq!(names_in(&desk.path("copy")), ["model"]);
}

#[test]
fn inspect_lists_files_tensors_and_values() {
    let desk = Desk::new();
    desk.train("--fsdp 2 --stop-after 2").succeeds();
    let printed = desk.command("checkpoint inspect out/checkpoints/step-2").succeeds();
    for line in [
        "shard-00002.safetensors (",
        "position.step: 2",
        "model.model.norm.weight: f32 [18] in 2 boxes",
    ] {
        assert!(printed.contains(line), "{line:?} is not in: {printed}");
    }
    assert!(desk.command("checkpoint verify out/checkpoints").succeeds().contains("all whole"));
    desk.command("checkpoint inspect nowhere").fails(2, &["nowhere"]);
    desk.train("--out plain").succeeds();
    desk.command("checkpoint verify plain").fails(2, &["--checkpoint-every"]);
}

/// The folder's README says how it was made. It is never made again.
#[test]
fn a_run_that_was_stopped_in_format_1_goes_on() {
    let desk = Desk::new();
    copy_folder(&reference("format-1"), &desk.path(""));
    let run = "--model small-llama --steps 4 --warmup 1 --lr 0.01 --seed 3 --dropout 0.1";
    desk.command("checkpoint verify out").succeeds();
    assert!(desk.train(&format!("{run} --resume")).succeeds().contains("step-2"));
    let [found, expected] = ["out", "whole"].map(|run| desk.column(run, "loss"));
    assert_relatively_close("loss", &found, &expected, 1e-5);
}

/// The folder's README says how it was made. It is never made again.
#[test]
fn a_run_of_the_first_release_goes_on_with_its_own_samples() {
    let desk = Desk::new();
    copy_folder(&reference("format-1/small-llama"), &desk.path("small-llama"));
    copy_folder(&reference("first-release"), &desk.path(""));
    let run = "train --model small-llama --data ds --chat-template t.jinja --steps 4 --batch-size 2 \
               --lr 0.01 --device cpu --threads 1 --out out --resume";
    let warning = "an earlier gradmesh began this run";
    desk.command(&format!("{run} --stop-after 3 --nproc 2")).fails(0, &[warning]);

    let test_set = desk.path("ds/test.jsonl");
    let content = std::fs::read(&test_set).unwrap();
    std::fs::write(&test_set, r#"{"text": "other data"}"#).unwrap();
    desk.command(run).fails(2, &["of another run: the data was"]);
    std::fs::write(&test_set, content).unwrap();

    desk.command(run).fails(0, &[warning]);
    let [found, expected] = ["out", "whole"].map(|run| desk.column(run, "loss"));
    assert_relatively_close("loss", &found, &expected, 1e-5);
}
