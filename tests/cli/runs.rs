//! What a run prints and writes.

use std::fs;
use std::process::Stdio;

use crate::child::Watched;
use crate::support::{Desk, Outcome, assert_relatively_close};

#[test]
fn the_built_in_run_learns_on_two_ranks_and_prints_a_sample() {
    let desk = Desk::new();
    let printed = desk.command("train --steps 30 --batch-size 4 --device cpu").succeeds();
    for words in [
        if cfg!(unix) { "FSDP over shared memory" } else { "FSDP over tcp" },
        "random weights",
        "step 30/30",
        "The little otter",
    ] {
        assert!(printed.contains(words), "{words:?} is not in: {printed}");
    }
    let losses = desk.column("runs/tiny", "loss");
    assert!(losses[0] > 5.0 && losses[29] < 3.3, "{losses:?}");
    desk.command("train --steps 1 --device cpu").succeeds();
    assert_eq!([desk.metrics("runs/tiny").len(), desk.metrics("runs/tiny-2").len()], [30, 1]);
}

#[test]
fn each_step_has_one_line_of_metrics() {
    let desk = Desk::new();
    desk.train("--fsdp 2 --schedule constant --lr 0.01 --warmup 2").succeeds();
    assert_eq!(desk.column("out", "step"), [1.0, 2.0, 3.0]);
    assert_eq!(desk.column("out", "tokens"), [32.0; 3]);
    assert_eq!(desk.column("out", "lr"), [0.005, 0.01, 0.01]);
    for key in ["step_seconds", "peak_bytes"] {
        assert!(desk.column("out", key).iter().all(|&value| value > 0.0));
    }
}

#[test]
fn a_seed_gives_the_same_bits_again_and_the_same_numbers_on_any_layout() {
    let desk = Desk::new();
    fs::remove_file(desk.path("start/model.safetensors")).unwrap();
    for (out, flags) in [("a", "--fsdp 3"), ("b", "--fsdp 3"), ("c", ""), ("d", "--seed 1")] {
        assert!(desk.train(&format!("--out {out} {flags}")).succeeds().contains("random weights"));
    }
    assert_eq!(desk.weights("a"), desk.weights("b"));
    assert_relatively_close("loss", &desk.column("a", "loss"), &desk.column("c", "loss"), 1e-6);
    assert_ne!(desk.column("c", "loss")[0], desk.column("d", "loss")[0]);
}

#[test]
fn flags_win_over_the_config_file() {
    let desk = Desk::new();
    let config = "steps = 50\nlr = 0.25\nschedule = 'constant'\nno_shuffle = true\n";
    fs::write(desk.path("run.toml"), config).unwrap();
    desk.train("--config run.toml --shuffle").succeeds();
    assert_eq!(desk.column("out", "lr"), [0.25; 3]);
    desk.train("--out plain --lr 0.25 --schedule constant").succeeds();
    assert_eq!(desk.column("out", "loss"), desk.column("plain", "loss"));
}

#[test]
fn a_run_is_replaced_only_on_request_and_may_start_from_its_own_model() {
    let desk = Desk::new();
    desk.train("--lr 0.01 --no-shuffle").succeeds();
    let (first_losses, first_weights) = (desk.column("out", "loss"), desk.weights("out"));
    desk.train("--fsdp 2").fails(2, &["already holds a run", "--overwrite"]);
    desk.train("--overwrite --data missing.txt").fails(2, &["missing.txt"]);
    assert_eq!(
        (desk.column("out", "loss"), desk.weights("out")),
        (first_losses.clone(), first_weights)
    );

    desk.train("--overwrite --model out/model --steps 1 --no-shuffle").succeeds();
    let losses = desk.column("out", "loss");
    assert!(losses.len() == 1 && losses[0] < first_losses[0]);
    assert!(!desk.path("out/replaced").exists());
}

#[test]
fn a_gradient_that_is_not_finite_changes_no_weight() {
    let desk = Desk::with_model("biased");
    // Only the first window, which one rank takes in step 1, has this letter.
    desk.change_weights(|weights| {
        weights.get_mut("model.embed_tokens.weight").unwrap().1[usize::from(b'A') * 16] = f32::NAN;
    });
    let output = desk.train("--fsdp 2 --no-shuffle").finish();
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("step 1 was skipped"));
    let skipped: Vec<bool> = desk.metrics("out").iter().map(|row| row["skipped"] == true).collect();
    assert_eq!(skipped, [true, false, false]);
    let values = desk.weights("out").into_values().flat_map(|(_, values)| values);
    assert_eq!(values.filter(|value| !value.is_finite()).count(), 1);

    desk.train("--fsdp 2 --no-shuffle --steps 1 --out none").fails(1, &["no gradient was finite"]);
}

#[test]
fn a_closed_pipe_does_not_end_a_run() {
    let desk = Desk::new();
    let mut child = desk.train("--fsdp 2").stdout(Stdio::piped()).spawn().unwrap();
    drop(child.stdout.take());
    assert!(child.wait().unwrap().success());
    assert!(!desk.weights("out").is_empty());
}

#[test]
fn under_a_launcher_its_variables_decide_the_ranks() {
    let desk = Desk::new();
    let inner = desk.train("--nproc 7");
    let mut launcher = desk.command("run --nproc 3 --");
    let printed = launcher.arg(inner.get_program()).args(inner.get_args()).succeeds();
    assert!(printed.contains("3 ranks with FSDP"), "{printed}");
    desk.command("run --nproc 2 -- no-such-program").fails(2, &["cannot start `no-such-program`"]);
}

#[test]
fn a_run_that_fails_keeps_the_one_that_it_was_to_replace() {
    let desk = Desk::new();
    desk.train("").succeeds();
    let (losses, weights) = (desk.column("out", "loss"), desk.weights("out"));
    for start in ["out/model", "out/replaced/model"] {
        let flags = format!("--overwrite --model {start} --lr 1e30 --steps 60");
        desk.train(&flags).fails(1, &["no gradient was finite"]);
        assert_eq!(desk.column("out/replaced", "loss"), losses);
        assert_eq!(desk.weights("out/replaced"), weights);
    }
}

#[test]
fn the_schedules_and_adams_flags_take_effect() {
    let desk = Desk::new();
    let run = "--steps 5 --warmup 1 --lr 0.01 --schedule wsd --decay-steps 2 --min-lr 0.002";
    desk.train(run).succeeds();
    assert_relatively_close(
        "lr",
        &desk.column("out", "lr"),
        &[0.01, 0.01, 0.01, 0.01, 0.006],
        1e-9,
    );
    for flag in ["--adam-beta1 0.5", "--adam-beta2 0.5", "--adam-eps 1e-3"] {
        desk.train(&format!("{run} {flag} --out other --overwrite")).succeeds();
        assert_ne!(desk.column("other", "loss")[4], desk.column("out", "loss")[4], "{flag}");
    }
    desk.train("--lr 0.01 --min-lr 0.1 --out none").fails(2, &["--min-lr 0.1 is above"]);
}
