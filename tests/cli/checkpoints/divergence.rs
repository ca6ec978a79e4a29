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
    desk.train(&format!("{last_update} --lr 1e6")).fails(1, &["RMS has grown"]);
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
