//! The best checkpoint, and merged exports.

use std::fs;

use super::{contents, names_in};
use crate::finetunes::{CHATS, chat_desk};
use crate::support::{Desk, Outcome};

#[test]
fn the_best_is_kept_whatever_keep_says_and_across_a_resume() {
    let desk = Desk::new();
    let run = "--eval-data text.txt --eval-every 1 --steps 6 --schedule constant --fsdp 2 \
               --checkpoint-every 3 --keep 1";
    let checkpoints = || names_in(&desk.path("out/checkpoints"));
    desk.train(&format!("{run} --lr 0.003 --stop-after 2")).succeeds();
    // Such a decay makes every later step worse.
    let printed = desk.train(&format!("{run} --lr 0.003 --weight-decay 700 --resume")).succeeds();
    assert_eq!(checkpoints(), ["step-2", "step-6"]);
    assert!(printed.contains("step-2, the best checkpoint"), "{printed}");
    desk.command("checkpoint export out --step best --out best").succeeds();
    let best = crate::evaluation::eval(&desk, "--model best --data text.txt");
    assert!(
        (best["eval_loss"].as_f64().unwrap() - desk.column("out", "eval_loss")[1]).abs() < 1e-5
    );
    desk.command("checkpoint export out --step 3 --out none").fails(2, &["step-2, step-6"]);

    fs::write(desk.path("other.txt"), "another text, of more than eight letters").unwrap();
    let run = run.replace("text.txt", "other.txt");
    desk.train(&format!("{run} --lr 0 --steps 7 --resume")).fails(0, &["step 2 no longer counts"]);
    assert_eq!(checkpoints(), ["step-7"]);
    let page = fs::read_to_string(desk.path("out/report.html")).unwrap();
    let best = page.lines().find(|line| line.contains("<th>best<")).unwrap();
    assert!(
        best.contains("after step 7") && page.contains("step-7, the best checkpoint"),
        "{best}"
    );
}

/// With a rate of 0 no later loss is lower, so step 1 stays the best.
const BEST_AT_STEP_1: &str = "--eval-data text.txt --eval-every 1 --lr 0";

#[test]
fn a_longer_run_never_goes_back_to_the_best_step() {
    let desk = Desk::new();
    desk.train(&format!("{BEST_AT_STEP_1} --lora-rank 2")).succeeds();
    let printed = desk.command("train --resume --out out --steps 4").succeeds();
    assert!(printed.contains("step 4/4") && !printed.contains("after step 2"), "{printed}");

    desk.train(&format!("{BEST_AT_STEP_1} --keep-best --out whole")).succeeds();
    desk.command("train --resume --out whole --steps 4").fails(2, &["only the best, of step 1"]);
    assert!(desk.path("whole/model").exists());
}

#[test]
fn an_extra_best_does_not_count_for_keep() {
    let desk = Desk::new();
    desk.train(&format!("{BEST_AT_STEP_1} --no-keep-best --steps 9 --stop-after 1")).succeeds();
    let resume = "train --resume --out out --keep-best --keep 2 --stop-after 3";
    let printed = desk.command(resume).succeeds();
    assert_eq!(names_in(&desk.path("out/checkpoints")), ["step-1", "step-2", "step-3"]);
    assert!(printed.contains("\nlatest  eval") && !printed.contains("\nfinal"), "{printed}");
}

#[test]
fn the_best_is_exported_though_a_later_checkpoint_is_damaged() {
    let desk = Desk::new();
    desk.train(&format!("{BEST_AT_STEP_1} --lora-rank 2")).succeeds();
    for (file, out) in [("shard-00001.safetensors", "first"), ("manifest.json", "second")] {
        fs::remove_file(desk.path("out/checkpoints/step-3").join(file)).unwrap();
        let export = format!("checkpoint export out --step best --merge --out {out}");
        assert!(desk.command(&export).succeeds().contains("step-1"));
    }
    let best = crate::evaluation::eval(&desk, "--model first --data text.txt");
    assert!(
        (best["eval_loss"].as_f64().unwrap() - desk.column("out", "eval_loss")[0]).abs() < 1e-5
    );
}

#[test]
fn only_an_adapters_best_is_saved_unasked() {
    let desk = Desk::new();
    for (flags, expected) in [
        ("", &[][..]),
        ("--keep-best", &["step-3"]),
        ("--lora-rank 2", &["step-3"]),
        ("--lora-rank 2 --no-keep-best", &[]),
        ("--checkpoint-every 2", &["step-2", "step-3"]),
    ] {
        let run = "--eval-data text.txt --eval-every 1 --lr 0.003 --batch-size 37 --overwrite";
        desk.train(&format!("{run} {flags}")).succeeds();
        assert_eq!(names_in(&desk.path("out/checkpoints")), expected, "{flags}");
    }
}

#[test]
fn a_merged_checkpoint_or_adapter_is_the_model_that_the_run_exports() {
    for (model, flags) in [("gpt2", "--precision bf16 --dropout 0.1"), ("biased", "--fsdp 2")] {
        let desk = chat_desk(model);
        desk.train(&format!("{CHATS} --lora-rank 2 --checkpoint-every 3 {flags}")).succeeds();
        let mut expected = contents(&desk.path("out/model"));
        expected.retain(|path, _| !path.ends_with("training.json"));
        desk.command("checkpoint export out --merge --out merged").succeeds();
        fs::remove_file(desk.path("merged/exported_step.json")).unwrap();
        assert!(contents(&desk.path("merged")) == expected, "{model}");
        if model == "gpt2" {
            continue;
        }
        desk.command("export --model start --adapter out/adapter --format hf --out again")
            .succeeds();
        assert!(contents(&desk.path("again")) == expected);
        desk.command("export --model start --out again").fails(2, &["already exists"]);
        desk.command("export --model again --type bf16 --out half").succeeds();
        let weights = fs::read(desk.path("half/model.safetensors")).unwrap();
        assert!(String::from_utf8_lossy(&weights).contains("BF16"));
        desk.command("checkpoint export out --merge --model again --out twice")
            .fails(2, &["not those that the run started from"]);
        desk.command("checkpoint inspect out --step best").fails(2, &["no best checkpoint"]);
    }
}
