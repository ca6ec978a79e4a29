//! `gradmesh eval`, and what a run shows of its evaluations.

use std::fs;

use serde_json::Value;

use crate::finetunes::{CHATS, chat_desk, last};
use crate::support::{Desk, Outcome, assert_relatively_close};

pub fn eval(desk: &Desk, flags: &str) -> Value {
    let printed = desk.command(&format!("eval --json --device cpu --threads 1 {flags}")).succeeds();
    serde_json::from_str(&printed).unwrap()
}

#[test]
fn eval_gives_a_runs_first_and_last_loss_on_any_layout() {
    let desk = chat_desk("biased");
    desk.train(&format!("{CHATS} --lora-rank 2 --eval-data chats.jsonl")).succeeds();
    let initial = desk.metrics("out")[0]["initial_eval_loss"].as_f64().unwrap();
    let last = last(&desk, "out", "eval_loss");
    assert!(last < initial - 1e-3);
    for (flags, expected) in [
        ("--model start --chat-template turns.jinja", initial),
        ("--model out/model --tp 2", last),
        ("--model start --adapter out/adapter --fsdp 2 --batch-size 3", last),
    ] {
        let results = eval(&desk, &format!("--data chats.jsonl {flags}"));
        let found = ["eval_loss", "perplexity"].map(|key| results[key].as_f64().unwrap());
        assert_relatively_close(flags, &found, &[expected, expected.exp()], 1e-5);
        // The seven conversations have 123 bytes, and the last of each is not read.
        assert_eq!(
            [&results["samples"], &results["targets"], &results["input_tokens"]],
            [7, 46, 116]
        );
    }
    assert!(!desk.path("runs").exists());
}

#[test]
fn eval_takes_a_runs_config_and_window_but_no_training_flag() {
    let desk = Desk::new();
    let config = "data = 'text.txt'\neval_fraction = 0.2\nlr = 0.01\nresume = true";
    fs::write(desk.path("run.toml"), config).unwrap();
    desk.train("--config run.toml").succeeds();
    let results = eval(&desk, "--config run.toml --model out/model");
    assert_eq!(results["eval_loss"], last(&desk, "out", "eval_loss"));
    desk.command("eval --model start --data text.txt --lr 1").fails(2, &["--lr is for"]);
    desk.command("eval --model start").fails(2, &["needs --model and --data"]);
}

#[test]
fn the_first_evaluation_changes_no_number_and_outlasts_a_resume() {
    let desk = chat_desk("tied");
    let run = format!("{CHATS} --fsdp 2 --dropout 0.1 --batch-size 7 --samples 1");
    desk.train(&format!("{run} --out plain")).succeeds();
    let run = format!("{run} --eval-data chats.jsonl");
    let first = desk.train(&format!("{run} --stop-after 1")).succeeds();
    let second = desk.train(&format!("{run} --resume")).succeeds();
    assert!(first.contains("eval before step 1") && !second.contains("eval before step 1"));
    assert_eq!(desk.column("out", "loss"), desk.column("plain", "loss"));
    assert_eq!(desk.column("out", "input_tokens"), [116.0; 3]);

    let initial = desk.metrics("out")[0]["initial_eval_loss"].as_f64().unwrap();
    let page = fs::read_to_string(desk.path("out/report.html")).unwrap();
    for words in [
        format!("eval loss {initial:.4}  before step 1"),
        format!("eval loss {:.4}  after step 3", last(&desk, "out", "eval_loss")),
    ] {
        assert!(second.contains(&words) && page.contains(&words), "{words} is not in: {second}");
    }
    assert!(page.contains("Speed, in tokens a second") && page.contains("cut short by the limit"));
}

#[test]
fn the_model_and_data_on_evals_command_line_replace_all_of_a_configs() {
    let desk = Desk::new();
    desk.train("--lora-rank 2 --lr 0.01").succeeds();
    fs::write(desk.path("other.txt"), "another text, of more than eight letters").unwrap();
    let config = "model = 'start'\nadapter = 'out/adapter'\nquantize = 'q8_0'\n\
                  data = 'text.txt'\neval_data = 'text.txt'";
    fs::write(desk.path("run.toml"), config).unwrap();
    let flags = "--model out/model --data other.txt";
    assert_eq!(eval(&desk, &format!("--config run.toml {flags}")), eval(&desk, flags));
    let printed = desk.command("eval --config run.toml --device cpu").succeeds();
    assert!(printed.contains("start in q8_0, with the adapter out/adapter"), "{printed}");
}

#[test]
fn dpo_is_measured_with_the_runs_beta_against_a_reference() {
    let desk = chat_desk("biased");
    let pair = r#"{"instruction": "a", "chosen": "yes", "rejected": "no"}"#;
    fs::write(desk.path("pairs.jsonl"), pair).unwrap();
    let data = "--data pairs.jsonl --chat-template turns.jinja --objective dpo";
    let run = "--eval-data pairs.jsonl --seq-len 40 --lora-rank 2 --lr 0.003 --dpo-beta 0.5";
    desk.train(&format!("{data} {run}")).succeeds();
    let expected = last(&desk, "out", "eval_loss");
    assert!(expected < 0.68, "{expected}");
    for flags in [
        "--model start --adapter out/adapter",
        "--model start --adapter out/adapter --reference start --tp 2",
        "--model out/model --reference start --fsdp 2",
    ] {
        let found = eval(&desk, &format!("{data} {flags}"))["eval_loss"].as_f64().unwrap();
        assert_relatively_close(flags, &[found], &[expected], 1e-4);
    }
    let refused = |flags: &str| desk.command(&format!("eval --model out/model {data} {flags}"));
    refused("").fails(2, &["--reference", "--adapter"]);
    refused("--reference tiny --device cpu").fails(2, &["--reference tiny", "no weights"]);

    let page = fs::read_to_string(desk.path("out/report.html")).unwrap();
    let (chosen, rejected) = page.split_once("Chosen:").unwrap().1.split_once("Rejected:").unwrap();
    assert!(chosen.contains("<mark>yes") && rejected.contains("<mark>no"), "{page}");
    desk.command("train --resume --out out --steps 4 --dpo-beta 0.1")
        .fails(0, &["no longer counts as the best"]);
}
