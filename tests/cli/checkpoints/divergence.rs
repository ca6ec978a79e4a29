//! A run that diverges keeps what was good.

use super::names_in;
use crate::support::{Desk, Outcome};

#[test]
fn the_last_good_checkpoint_outlives_a_divergence_and_a_lower_rate_goes_back_to_it() {
    let desk = Desk::new();
    let run = "--steps 12 --schedule constant --checkpoint-every 2 --keep 1";
    desk.train(&format!("{run} --lr 0.01 --out whole")).succeeds();
    // The weights stay finite at both rates, and at the lower one only the loss explodes.
    for rate in ["1e6", "4"] {
        let train = |flags: &str| desk.train(&format!("{run} --out {rate} {flags}"));
        let checkpoints = || names_in(&desk.path(rate).join("checkpoints"));
        train("--lr 0.01 --stop-after 4").succeeds();
        train(&format!("--lr {rate} --resume"))
            .fails(1, &["lower --lr", "of step 4 is from before"]);
        assert_eq!(checkpoints(), ["step-12", "step-4"]);
        train("--lr 0.01 --resume").fails(0, &["goes back to step 4"]);
        assert_eq!(checkpoints(), ["step-12", "step-12.diverged"]);
        assert_eq!(desk.column(rate, "loss"), desk.column("whole", "loss"));
        assert!(desk.weights(rate) == desk.weights("whole"));
    }
}

#[test]
fn a_last_update_that_ruins_the_weights_fails_and_replaces_nothing() {
    let desk = Desk::new();
    desk.train("").succeeds();
    let weights = desk.weights("out");
    let last_update = "--overwrite --steps 1 --checkpoint-every 1";
    desk.train(&format!("{last_update} --fsdp 2 --lr 3e38"))
        .fails(1, &["the weights are not finite after step 1", "the earlier run is kept in"]);
    assert!(!desk.path("out/model").exists() && !desk.path("out/checkpoints").exists());
    desk.train(&format!("{last_update} --lr 1e6"))
        .fails(1, &["RMS has grown", "start again with --overwrite"]);
    assert!(!desk.path("out/model/training.json").exists());
    assert!(desk.weights("out/replaced") == weights);
}

#[test]
fn a_run_that_skips_most_of_its_steps_fails_also_across_a_resume() {
    let desk = Desk::with_model("biased");
    desk.change_weights(|weights| {
        weights.get_mut("model.embed_tokens.weight").unwrap().1[usize::from(b'A') * 16] = f32::NAN;
    });
    // Only the last window has no such letter.
    std::fs::write(desk.path("text.txt"), "A".repeat(24) + &"b".repeat(9)).unwrap();
    let run = "--no-shuffle --batch-size 1 --steps 4";
    desk.train(&format!("{run} --stop-after 3")).succeeds();
    desk.train(&format!("{run} --resume")).fails(1, &["finite in 3 of the 4 steps"]);
}

/// With the flags of a run in `tuned`, whose loss is near 0 until it meets new text after step 16.
fn desk_with_rising_loss() -> (Desk, String) {
    let run = "--batch-size 1 --schedule constant --warmup 0 --checkpoint-every 5 --keep 1";
    let (desk, easy) = (Desk::new(), "ab".repeat(68));
    std::fs::write(desk.path("text.txt"), &easy).unwrap();
    let errors = desk.train(&format!("{run} --steps 30 --lr 0.1")).fails(0, &[]);
    assert!(!errors.contains("has been high"), "{errors}");
    let hard = "The quick fox jumps over the lazy dog. ".repeat(4);
    std::fs::write(desk.path("text.txt"), easy + &hard).unwrap();
    (desk, format!("{run} --model out/model --out tuned --no-shuffle --resume"))
}

#[test]
fn a_loss_that_stays_up_after_a_raised_rate_is_a_warning_and_keeps_what_was_good() {
    let (desk, run) = desk_with_rising_loss();
    let train = |flags: &str| desk.train(&format!("{run} {flags}"));
    let checkpoints = || names_in(&desk.path("tuned/checkpoints"));
    train("--steps 15 --lr 1e-4").succeeds();
    train("--steps 25 --lr 2e-4").fails(0, &["has been high", "go back to step 15"]);
    assert_eq!(checkpoints(), ["step-15", "step-25"]);
    assert!(desk.path("tuned/replaced/model").exists());
    train("--steps 30 --lr 1e-4 --stop-after 16").fails(0, &["goes back to step 15"]);
    assert_eq!(checkpoints(), ["step-16", "step-25.diverged"]);
}

#[test]
fn the_last_good_checkpoint_is_kept_before_a_rise_is_certain() {
    let (desk, run) = desk_with_rising_loss();
    let run = run.replace("--checkpoint-every 5", "--checkpoint-every 1");
    desk.train(&format!("{run} --steps 25 --lr 1e-4")).fails(0, &["go back to step 15"]);
    assert_eq!(names_in(&desk.path("tuned/checkpoints")), ["step-15", "step-25"]);
}

#[test]
fn a_blow_up_in_the_first_steps_replaces_nothing_though_the_loss_comes_down() {
    let (desk, _) = desk_with_rising_loss();
    let tune = "--model out/model --out tuned --batch-size 1 --no-shuffle --overwrite";
    desk.train(&format!("{tune} --steps 1 --lr 1e-4")).succeeds();
    let weights = desk.weights("tuned");
    desk.train(&format!("{tune} --steps 60 --lr 0.3")).fails(0, &["the earlier run is kept"]);
    assert!(desk.weights("tuned/replaced") == weights);
}

#[test]
fn harder_data_is_no_divergence_and_a_lower_rate_does_not_undo_it() {
    let (desk, run) = desk_with_rising_loss();
    let train = |flags: &str| desk.train(&format!("{run} --steps 25 {flags}"));
    train("--lr 1e-4 --stop-after 23").fails(0, &["has been high"]);
    let errors = train("--lr 1e-5").fails(0, &["go back to step 15"]);
    assert!(!errors.contains("goes back"), "{errors}");
    assert!(desk.path("tuned/model/training.json").exists());
}

#[cfg(unix)]
#[test]
fn a_disk_that_missed_a_rollback_costs_no_later_checkpoint() {
    let (desk, run) = (Desk::new(), "--steps 20 --schedule constant --checkpoint-every 2 --keep 1");
    let on_hosts = |hosts, flags: &str| {
        super::disks::on_hosts(&desk, hosts, "RANK", &format!("{run} --resume {flags}"))
    };
    on_hosts(2, "--lr 0.01 --stop-after 4").succeeds();
    on_hosts(2, "--lr 1e6 --stop-after 10").succeeds();
    on_hosts(1, "--lr 0.01 --stop-after 6").fails(0, &["goes back to step 4"]);
    on_hosts(2, "--lr 0.01 --stop-after 7").fails(0, &["goes back to step 6"]);
}
