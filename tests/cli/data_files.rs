//! Runs on tables, compressed files, folders with splits, and mixtures.

#[path = "../../src/data/formats/tests/parquet_writer.rs"]
mod parquet_writer;

use std::fs;

use parquet::basic::Compression;
use parquet_writer::parquet_file;
use serde_json::{Value, json};

use crate::child::Watched;
use crate::support::{Desk, Outcome, assert_relatively_close};

/// Writes `count` records, whose texts are `word` and a number.
fn write_texts(desk: &Desk, name: &str, word: &str, count: usize) {
    let line = |number| format!("{}\n", json!({"text": format!("{word}{number}")}));
    fs::create_dir_all(desk.path(name).parent().unwrap()).unwrap();
    fs::write(desk.path(name), String::from_iter((0..count).map(line))).unwrap();
}

/// The text of every training sample in order, and the warnings.
fn preview(desk: &Desk, flags: &str) -> (Vec<String>, String) {
    let mut command = desk.command(&format!("data preview --json --first 99 {flags}"));
    let output = command.finish();
    let warnings = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{warnings}");
    let text = |line: &str| {
        let ids = serde_json::from_str::<Value>(line).unwrap()["ids"].take();
        String::from_utf8(serde_json::from_value(ids).unwrap()).unwrap()
    };
    (String::from_utf8(output.stdout).unwrap().lines().map(text).collect(), warnings)
}

#[test]
fn the_same_records_give_the_same_losses_in_every_format() {
    let desk = Desk::new();
    let prompts = ["a, b", "\"c\"", "d\ne", "\\n", " 1"];
    let completions = ["f", "g\th", "007", "i;j", "true"];
    let pairs = || prompts.into_iter().zip(completions);
    let line = |(prompt, completion)| json!({"prompt": prompt, "completion": completion});
    let lines = String::from_iter(pairs().map(|pair| format!("{}\n", line(pair))));
    let table = |separator| {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        writer.write_record(["prompt", "completion"]).unwrap();
        pairs().for_each(|pair| writer.serialize(pair).unwrap());
        writer.into_inner().unwrap()
    };
    let columns = "required binary prompt (STRING); required binary completion (STRING);";
    let leaves = [(&prompts[..], &[][..], &[][..]), (&completions, &[], &[])];
    let files = [
        ("a.jsonl.zst", zstd::encode_all(lines.as_bytes(), 1).unwrap()),
        ("a.jsonl", lines.into_bytes()),
        ("a.parquet", parquet_file(columns, &leaves, 1, Compression::SNAPPY)),
        ("a.csv", table(b',')),
        ("a.tsv", table(b'\t')),
    ];
    let losses = files.map(|(name, content)| {
        fs::write(desk.path(name), content).unwrap();
        desk.train(&format!("--data {name} --out out-{name}")).succeeds();
        desk.column(&format!("out-{name}"), "loss")
    });
    assert!(losses.iter().all(|found| found.len() == 3 && *found == losses[0]), "{losses:?}");
}

#[test]
fn a_damaged_table_beside_a_readme_is_refused_by_name() {
    let desk = Desk::new();
    fs::create_dir(desk.path("set")).unwrap();
    fs::copy(desk.path("text.txt"), desk.path("set/README.md")).unwrap();
    fs::write(desk.path("set/train.parquet"), "PAR1").unwrap();
    desk.train("--data set").fails(2, &["train.parquet", "damaged"]);
}

#[test]
fn only_the_training_split_is_learnt_and_the_rest_is_named() {
    let desk = Desk::new();
    for split in ["train", "valid", "test"] {
        write_texts(&desk, &format!("set/{split}.jsonl"), split, 2);
    }
    let left_out = |flags| {
        let (texts, warnings) = preview(&desk, &format!("--data set {flags}"));
        assert!(texts.iter().all(|text| text.starts_with("train")), "{texts:?}");
        ["valid.jsonl", "test.jsonl"].map(|name| warnings.matches(name).count())
    };
    assert_eq!(left_out(""), [0, 1]);
    assert_eq!(left_out("--eval-data set"), [0, 1]);
    assert_eq!(left_out("--eval-data set:test"), [1, 0]);
    assert_eq!(left_out("--eval-fraction 0.5"), [1, 1]);

    desk.train("--data set").succeeds();
    desk.train("--data set/train.jsonl --eval-data set/valid.jsonl --out named").succeeds();
    let last_evaluation = |out| desk.metrics(out).last().unwrap()["eval_loss"].as_f64().unwrap();
    assert_eq!(last_evaluation("out"), last_evaluation("named"));
}

#[test]
fn a_mixture_has_its_shares_and_never_learns_what_is_held_out() {
    let desk = Desk::new();
    write_texts(&desk, "a.jsonl", "a", 2);
    write_texts(&desk, "b.jsonl", "b", 2);
    let flags = "--data a.jsonl b.jsonl --data-weights 3,1";
    assert_eq!(preview(&desk, flags).0, ["a0", "a1", "a0", "b0", "a1", "a0", "a1", "b1"]);
    assert_eq!(preview(&desk, &format!("{flags} --eval-fraction 0.5")).0, ["a0", "a0", "a0", "b0"]);
    let shown = desk.command(&format!("data preview {flags}")).succeeds();
    assert!(shown.contains("75.0% from source 1, seen 3.00 times"), "{shown}");
    desk.train("--data a.jsonl --data-weights 3,1").fails(2, &["2 weights", "1 source"]);
}

#[test]
fn a_mixture_is_the_same_on_another_layout_and_after_a_resume() {
    let desk = Desk::new();
    write_texts(&desk, "a.jsonl", "word", 5);
    let train = |flags: &str| desk.train(&format!("--data text.txt a.jsonl --steps 4 {flags}"));
    train("--data-weights 1,2 --out whole").succeeds();
    train("--data-weights 1,2 --stop-after 2").succeeds();
    train("--data-weights 1,3 --resume").fails(2, &["a mixture of"]);
    train("--data-weights 2,4 --resume --nproc 2").succeeds();
    let losses = |out| desk.column(out, "loss");
    assert_relatively_close("loss", &losses("out"), &losses("whole"), 1e-5);
}
