//! Runs whose disk refuses their last save, or that are killed at their very end.

use std::fs;
use std::path::PathBuf;

use super::{assert_unbroken, names_in};
use crate::child::{Running, Watched, command};
use crate::support::{Desk, Outcome, read_tensors};
use crate::survival::{process_of, signal, start};

/// A run on two ranks that waits, since it cannot give its model the name, and their ids.
fn start_blocked_export(desk: &Desk, flags: &str) -> (Running, Vec<i32>) {
    // The run cannot pass its profile until that is read.
    fs::create_dir(desk.path("out")).unwrap();
    command("mkfifo").arg(desk.path("out/profile.json")).succeeds();
    let mut run = desk.train(&format!("--resume --profile {flags}"));
    run.env("TMPDIR", desk.path(""));
    let (mut run, ranks) = start(run);
    fs::create_dir_all(desk.path("out/model/obstacle")).unwrap();
    command("cat").arg(desk.path("out/profile.json")).finish();
    run.wait_for_text("`model` is not saved yet");
    (run, ranks)
}

fn spare_folder(desk: &Desk) -> Option<PathBuf> {
    let mut names = names_in(&desk.path("")).into_iter();
    names.find(|name| name.starts_with("gradmesh-spare-")).map(|name| desk.path(&name))
}

#[test]
fn an_export_that_fails_is_tried_again_and_meanwhile_has_a_spare() {
    let desk = Desk::new();
    let (run, _) = start_blocked_export(&desk, "--fsdp 2");
    let spare = read_tensors(&spare_folder(&desk).unwrap().join("model/model.safetensors"));
    fs::remove_dir(desk.path("out/model/obstacle")).unwrap();
    assert!(run.finish().status.success());
    assert!(desk.weights("out") == spare && spare_folder(&desk).is_none());
}

#[test]
fn a_signal_or_the_limit_ends_the_wait_and_names_the_spare() {
    for limit in ["30", "0.001"] {
        let desk = Desk::new();
        let (run, _) = start_blocked_export(&desk, &format!("--fsdp 2 --retry-minutes {limit}"));
        if limit == "30" {
            signal(run.id() as i32, libc::SIGTERM);
        }
        let (output, spare) = (run.finish(), spare_folder(&desk).unwrap().join("model"));
        let errors = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{errors}");
        assert!(errors.ends_with(&format!("a copy of it is in {}\n", spare.display())), "{errors}");
        assert!(spare.join("training.json").exists());
    }
}

#[test]
fn the_save_of_a_stop_by_signal_is_tried_again() {
    let desk = Desk::new();
    let mut run = desk.train("--fsdp 2 --steps 1000000000").env("TMPDIR", desk.path("")).start();
    run.wait_for_text("step 1/");
    fs::write(desk.path("out/checkpoints"), "an obstacle").unwrap();
    signal(run.id() as i32, libc::SIGTERM);
    run.wait_for_text("is not saved yet");
    let name = format!("step-{}", desk.metrics("out").len());
    desk.command("checkpoint verify").arg(spare_folder(&desk).unwrap().join(&name)).succeeds();
    fs::remove_file(desk.path("out/checkpoints")).unwrap();
    assert!(run.finish().status.success());
    assert_eq!(names_in(&desk.path("out/checkpoints")), [name]);
}

#[test]
fn the_last_step_outlives_the_loss_of_the_rank_that_exports() {
    let desk = Desk::new();
    desk.train("--dp 2 --out whole").succeeds();
    let (run, ranks) = start_blocked_export(&desk, "--dp 2");
    signal(process_of(0, &ranks), libc::SIGKILL);
    assert_eq!(run.finish().status.code(), Some(1));
    fs::remove_dir_all(desk.path("out/model")).unwrap();
    assert!(desk.train("--dp 2 --resume").succeeds().contains("step-3\n"));
    assert_unbroken(&desk, "out");
}

#[test]
fn a_resume_writes_the_report_of_a_run_that_was_killed_after_its_export() {
    let desk = Desk::new();
    desk.train("").succeeds();
    fs::remove_file(desk.path("out/report.html")).unwrap();
    fs::create_dir_all(desk.path("out/replaced/model")).unwrap();
    desk.train("--resume --fsdp 2").succeeds();
    let page = fs::read_to_string(desk.path("out/report.html")).unwrap();
    assert!(page.contains("The run finished after step 3") && page.contains("<svg"), "{page}");
    assert!(!desk.path("out/replaced").exists());
}
