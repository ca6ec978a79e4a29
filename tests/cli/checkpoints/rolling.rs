//! The checkpoint that a long run keeps unasked.

use super::{RUN, assert_unbroken, desk_with_whole_run, names_in};
use crate::support::{Desk, Outcome};

/// Due as soon as its cost allows, which is after the first step.
const ROLLING: &str = "--checkpoint-minutes 1e-9";

#[test]
fn a_rolling_checkpoint_goes_when_a_newer_one_or_the_model_is_there() {
    let (desk, run) = (desk_with_whole_run("--fsdp 2"), format!("{RUN} --fsdp 2 {ROLLING}"));
    let checkpoints = || names_in(&desk.path("out/checkpoints"));
    let printed = desk.train(&format!("{run} --stop-after 3")).succeeds();
    assert!(printed.contains("step-1\n"), "{printed}");
    assert_eq!(checkpoints(), ["step-3"]);
    // It does not take the place of the one that was asked for.
    let printed = desk.train(&format!("{run} --keep 1 --resume")).succeeds();
    assert!(printed.contains("step-4\n"), "{printed}");
    assert_eq!(checkpoints(), ["step-3"]);
    assert_unbroken(&desk, "out");
}

#[test]
fn a_finished_run_leaves_the_same_files_however_long_it_took() {
    let desk = Desk::new();
    assert!(desk.train(ROLLING).succeeds().contains("step-1\n"));
    assert!(!desk.train("--out short --checkpoint-minutes 0").succeeds().contains("step-"));
    assert_eq!(names_in(&desk.path("out")).len(), names_in(&desk.path("short")).len());
    assert!(!desk.path("out/checkpoints").exists());
}

#[cfg(unix)]
#[test]
fn in_an_elastic_job_it_stays_on_the_disks_that_lack_the_model() {
    let desk = Desk::new();
    super::disks::with_variables(&desk, "GRADMESH_ELASTIC=1", 2, "RANK", ROLLING).succeeds();
    assert!(!desk.path("host0/checkpoints").exists());
    let last = format!("step-{}", desk.metrics("host0").len());
    assert_eq!(names_in(&desk.path("host1/checkpoints")), [last]);
    assert!(desk.train("--resume --out host1").succeeds().contains("resume  from"));
    assert!(desk.weights("host1") == desk.weights("host0"));
}
