use clap::{Args, Command, FromArgMatches};

use super::super::explanation::Explanation;
use super::super::survey::Timings;
use super::super::survey::tests::{survey_of, timed};
use super::super::wire_warning::wire_warning;
use super::*;
use crate::cli::train::options::Options;
use crate::cli::train::plan::described_run;
use crate::cli::train::plan::hardware::{MeasuredSpeed, PartSeconds, PassSeconds};

const LORA: &str = "--lora-rank 4";

/// The preset `tiny`, of 4 layers and 3 MB, on two machines and 16 samples of 16 tokens.
fn run_with(flags: &str) -> DryRun {
    let words = format!("train --device cpu --nnodes 2 --nproc 1 --seq-len 16 {flags}");
    let command = Options::augment_args(Command::new("train"));
    let options = Options::from_arg_matches(&command.get_matches_from(words.split_whitespace()));
    described_run(&options.unwrap(), &Default::default()).unwrap().0
}

/// Machines that take about so many `seconds` each for a whole step, on a link of so many `mbits`.
fn timings(seconds: [f64; 2], mbits: f64) -> Timings {
    let speed = |seconds: f64| {
        let pass = PassSeconds { fixed: seconds / 2000.0, per_token: seconds / 2048.0 };
        MeasuredSpeed { block: PartSeconds { forward: pass, backward: pass }, ..Default::default() }
    };
    let links = vec![timed([0, 1], mbits * 1e6 / 8.0)];
    Timings { speeds: seconds.map(speed).into(), links, layers: 4, tokens: 256.0 }
}

/// What `--layout auto` says, if it may leave out any machine but the `needed` ones.
fn explained(flags: &str, timings: &Timings, needed: &[usize]) -> String {
    let (run, survey) = (&run_with(flags), &survey_of(2));
    let fixed = Fixed { needed_machines: Some(needed.into()), ..Fixed::default() };
    let selection = select(run, &survey.nominal_hardware(), &timings.hardware(survey), &fixed);
    Explanation { run, survey, timings }.of_selection(&selection.unwrap().unwrap()).join("\n")
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    phrases
        .iter()
        .for_each(|phrase| assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}"));
}

#[test]
fn adapters_on_unlike_machines_get_shares_by_speed() {
    let phrases = [
        "device  machine 1 (box1), cpu: 21 tokens/s and 16.0 GiB free",
        "link    between machines 0 and 1: 100.0 Mbit/s, with 0.10 ms of latency",
        "chose   2 ranks with DDP, shares of 12 + 4 samples\n",
        "--dp 2 --fsdp 1 --tp 1 --shares 12,4\npredict 3.0",
        "over    1 rank, without machine 1: 4.02 s a step",
    ];
    assert_says(&explained(LORA, &timings([4.0, 12.0], 100.0), &[]), &phrases);
}

#[test]
fn whole_gradients_on_a_slow_link_get_a_pipeline() {
    let text = explained("", &timings([4.0, 4.0], 5.0), &[]);
    assert_says(
        &text,
        &["chose   2 ranks with 2 pipeline stages of 2 + 2 layers", "over    2 ranks with DDP"],
    );
}

#[test]
fn a_machine_that_only_slows_the_job_is_left_out_unless_it_holds_its_files() {
    let timings = &timings([400.0, 4.0], 1.0);
    assert_says(&explained("", timings, &[]), &["chose   1 rank, without machine 0\n"]);
    assert_says(&explained("", timings, &[0]), &["chose   2 ranks"]);
}

#[test]
fn a_gain_that_noise_could_explain_changes_nothing() {
    for seconds in [[4.0, 4.4], [0.005, 0.05]] {
        let text = explained(&format!("{LORA} --batch-size 24"), &timings(seconds, 1e5), &[]);
        assert_says(&text, &["chose   2 ranks with DDP\n"]);
    }
}

#[test]
fn stages_follow_the_speeds_only_where_those_differ() {
    let run = run_with("--stages 3,1");
    let cut = |seconds, mbits| {
        let hardware = timings(seconds, mbits).hardware(&survey_of(2));
        stages_for(&run, &hardware, Fixed::default()).unwrap().stages
    };
    assert_eq!([cut([4.0, 4.0], 1e4), cut([12.0, 4.0], 1e4)], [[3, 1], [1, 3]]);
}

#[test]
fn only_a_slow_link_brings_more_micro_batches_into_flight() {
    let run = run_with("--stages 2,2");
    let extra = |mbits| {
        let hardware = timings([4.0, 4.0], mbits).hardware(&survey_of(2));
        stages_for(&run, &hardware, Fixed::default()).unwrap().extra_in_flight
    };
    assert_eq!([extra(1e4), extra(1.0)].map(|extra| extra > 0), [false, true]);
}

#[test]
fn a_layout_that_waits_for_the_wire_is_told_of_a_better_one() {
    let warning = |flags: &str, mbits| {
        wire_warning(&run_with(flags), &survey_of(2), &timings([4.0, 4.0], mbits)).unwrap()
    };
    assert_says(
        &warning("", 5.0).unwrap(),
        &["on the wire", "5.0 Mbit/s", "`--pp 2 ", "--stages 2,2"],
    );
    assert_says(&warning(&format!("{LORA} --fsdp 2"), 5.0).unwrap(), &["--fsdp 1"]);
    assert_says(&warning("", 0.01).unwrap(), &["without machine 1"]);
    assert_eq!([warning("", 1000.0), warning("--pp 2", 5.0)], [None, None]);
}
