//! `--layout auto`, and stages that are cut by timing. The model is so small that no timing can
//! change the choice, so memory decides here. src/cli/train/auto has tests with made-up speeds.

use std::fs;
use std::process::Output;

use serde_json::{Value, json};

use crate::child::Watched;
use crate::clusters::on_machines;
use crate::support::{Desk, Outcome, assert_relatively_close, read_json};

const AUTO: &str = "--layout auto";

/// What a run's bits and memory show in its metrics.
fn numbers(desk: &Desk, out: &str) -> [Vec<f64>; 3] {
    ["loss", "grad_norm", "peak_bytes"].map(|key| desk.column(out, key))
}

fn edit_choice(desk: &Desk, changes: Value) {
    let mut record = read_json(&desk.path("out/layout.json"));
    for (key, value) in changes.as_object().unwrap() {
        record["choice"][key] = value.clone();
    }
    fs::write(desk.path("out/layout.json"), record.to_string()).unwrap();
}

/// Its standard output and then its standard error, after status 0.
fn said(output: &Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8([&output.stdout[..], &output.stderr].concat()).unwrap()
}

#[test]
fn a_run_says_what_it_chose_and_is_the_run_of_those_flags() {
    let desk = Desk::new();
    let flags = "--nproc 2 --lora-rank 2 --dropout 0.2 --batch-size 2 --seq-len 3";
    let text = desk.train(&format!("{AUTO} {flags}")).succeeds();
    for words in
        ["tokens/s and", "link    within machine 0", "chose   2 ranks", "predict ", "over "]
    {
        assert!(text.contains(words), "{words:?} is not in {text}");
    }
    let chosen = text.lines().find_map(|line| line.split_once("as flags: ")).unwrap().1;
    desk.train(&format!("{flags} {chosen} --out by-hand")).succeeds();
    assert_eq!(numbers(&desk, "out"), numbers(&desk, "by-hand"));
    assert_eq!(desk.weights("out"), desk.weights("by-hand"));
    desk.train("--overwrite").succeeds();
    assert!(!desk.path("out/layout.json").exists());
}

#[test]
fn the_flags_that_are_given_stay_and_any_other_axis_takes_the_rest() {
    let desk = Desk::new();
    let flags = "--nproc 2 --dp 1 --fsdp 1 --tp 1 --recompute --micro-batch-size 3";
    let text = desk.train(&format!("{AUTO} {flags}")).succeeds();
    assert!(text.contains("--pp 2") && text.contains("--recompute --micro-batch-size 3"), "{text}");
    desk.train(&format!("{AUTO} --nproc 2 --tp 3")).fails(2, &["a multiple of 3 ranks"]);
    desk.train("--layout best").fails(2, &["possible values: auto"]);
}

#[test]
fn a_resume_takes_the_recorded_layout_unless_the_machines_or_the_flags_differ() {
    let desk = Desk::new();
    let resume =
        |flags: &str| said(&desk.command(&format!("train --resume --out out {flags}")).finish());
    desk.train(&format!("{AUTO} --nproc 2 --steps 7 --out whole")).succeeds();
    desk.train(&format!("{AUTO} --nproc 2 --steps 7 --stop-after 1")).succeeds();
    let text = resume("--stop-after 2");
    assert!(text.contains("keeps its layout") && !text.contains("timing"), "{text}");
    assert_eq!(desk.column("out", "grad_norm"), desk.column("whole", "grad_norm")[..2]);

    edit_choice(&desk, json!({"pp": 2, "dp": 1, "fsdp": 1, "stages": [0, 2], "recompute": true}));
    assert!(resume("--stop-after 3").contains("stages of 0 + 2 layers, recomputation"));
    edit_choice(&desk, json!({"ranks": [0, 7]}));
    assert!(resume("--stop-after 4").contains("layout.json is damaged, so it is chosen afresh"));
    assert!(resume("--stop-after 5 --micro-batch-size 1").contains("not the flags that"));
    let text = resume("--nproc 1");
    assert!(text.contains("not the machines that") && text.contains("chose   1 rank"), "{text}");
    assert_relatively_close(
        "loss",
        &desk.column("out", "loss"),
        &desk.column("whole", "loss"),
        1e-5,
    );
}

#[test]
fn a_pipeline_records_its_cut_and_a_tiny_one_is_not_timed() {
    let desk = Desk::new();
    let text = desk.train("--pp 2 --stop-after 1").succeeds();
    assert!(!text.contains("tokens/s and") && !text.contains("0 + 2 layers"), "{text}");
    edit_choice(&desk, json!({"stages": [0, 2]}));
    assert!(desk.train("--pp 2 --resume --stop-after 2").succeeds().contains("0 + 2 layers"));
    edit_choice(&desk, json!({"stages": [5, 5]}));
    let resumed = desk.command("train --resume --out out --stop-after 3").finish();
    assert!(said(&resumed).contains("layout.json is damaged"), "{resumed:?}");
}

#[test]
fn a_machine_that_is_left_out_says_where_the_output_is_and_succeeds() {
    let desk = Desk::new();
    desk.train("--out alone").succeeds();
    let each = |flags: &str| {
        let own = ["--memory 1KiB --out first", "--nproc 2 --out second"];
        let [first, second] = own.map(|own| format!("{AUTO} {own} {flags}"));
        Vec::from_iter(
            on_machines(&desk, "127.0.0.1", &[&first, &second]).unwrap().iter().map(said),
        )
    };
    let texts = each("--stop-after 1");
    assert!(
        texts[0].contains("left out") && texts[0].contains("in second on machine 1"),
        "{texts:?}"
    );
    assert!(texts[1].contains("without machine 0") && !texts[0].contains("waiting for the job"));
    let texts = each("--resume --max-restarts 1");
    assert!(texts[0].contains("left out") && texts[0].contains("waiting for the job"), "{texts:?}");
    assert!(
        texts[1].contains("keeps its layout") && texts[1].contains("resume  from"),
        "{texts:?}"
    );
    assert_relatively_close(
        "loss",
        &desk.column("second", "loss"),
        &desk.column("alone", "loss"),
        1e-5,
    );
    assert!(!desk.path("first/metrics.jsonl").exists());
}

#[test]
fn an_older_run_on_a_left_out_machine_is_never_resumed_and_no_metrics_are_lost_when_it_rejoins() {
    let desk = Desk::new();
    let each = |memory: &str, flags: &str| {
        let own = [format!("--memory {memory} --out first"), "--out second".into()];
        let [first, second] = own.map(|own| format!("--steps 4 {own} {flags}"));
        on_machines(&desk, "127.0.0.1", &[&first, &second]).unwrap()
    };
    desk.train("--steps 4 --out alone").succeeds();
    desk.train("--steps 4 --lr 0.5 --stop-after 3 --out first").succeeds();
    for output in each("1KiB", AUTO) {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && errors.contains("already holds"), "{errors}");
    }
    let texts = each("1KiB", &format!("{AUTO} --overwrite --stop-after 2"));
    assert!(said(&texts[0]).contains("left out") && said(&texts[1]).contains("step 2"));
    assert!(desk.path("first/replaced/checkpoints/step-3").is_dir());

    let texts = each("1GiB", "--pp 2 --resume");
    assert!(said(&texts[0]).contains("step-2") && texts[1].status.success(), "{texts:?}");
    let [found, expected] = ["first", "alone"].map(|out| desk.column(out, "loss"));
    assert_relatively_close("loss", &found, &expected, 1e-5);
}

#[test]
fn machines_must_agree_on_the_flag() {
    for output in on_machines(&Desk::new(), "127.0.0.1", &[AUTO, ""]).unwrap() {
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && errors.contains("0 has [auto=2]"), "{errors}");
    }
}

#[test]
fn if_nothing_fits_the_missing_memory_is_named() {
    let desk = Desk::new();
    let words = ["no layout fits the 64.0 KiB free on 1 rank", "more is missing", "--lora-rank"];
    desk.train(&format!("{AUTO} --memory 64KiB")).fails(2, &words);
    assert!(!desk.path("out").exists());
    desk.train(&format!("{AUTO} --memory 64KiB --ignore-plan")).succeeds();
}
