//! Runs that are killed, or that meet another.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Stdio};

use crate::support::{Desk, Outcome};

/// A run that does not end by itself, once it has taken its first step, and its ranks' ids.
fn start_endless(desk: &Desk) -> (Child, Vec<i32>) {
    let mut command = desk.train("--fsdp 3 --steps 1000000000");
    let mut launcher = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().starts_with("step 1/")));
    let parent = format!("PPid:\t{}\n", launcher.id());
    let ranks = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let id: i32 = entry.ok()?.file_name().to_str()?.parse().ok()?;
        fs::read_to_string(format!("/proc/{id}/status")).ok()?.contains(&parent).then_some(id)
    });
    (launcher, ranks.collect())
}

fn signal(id: i32, signal: i32) {
    // SAFETY: `kill` takes no pointer, and the process is one that this test started.
    assert_eq!(unsafe { libc::kill(id, signal) }, 0);
}

fn assert_gone(ranks: &[i32]) {
    assert_eq!(ranks.len(), 3);
    assert!(ranks.iter().all(|id| !Path::new(&format!("/proc/{id}")).exists()));
}

#[test]
fn when_a_rank_dies_the_rest_name_it_and_leave_no_process() {
    let desk = Desk::new();
    let (launcher, ranks) = start_endless(&desk);
    let is_rank_one = |id: &&i32| {
        let variables = fs::read(format!("/proc/{id}/environ")).unwrap();
        variables.split(|&byte| byte == 0).any(|variable| variable == b"RANK=1")
    };
    signal(*ranks.iter().find(is_rank_one).unwrap(), libc::SIGKILL);
    let output = launcher.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{errors}");
    assert_eq!(errors.matches("lost rank 1").count(), 2, "{errors}");
    assert_gone(&ranks);
}

#[test]
fn two_runs_cannot_write_one_folder() {
    let desk = Desk::new();
    let (mut launcher, ranks) = start_endless(&desk);
    let second = std::panic::catch_unwind(|| desk.train("--overwrite").fails(2, &["another run"]));
    signal(launcher.id() as i32, libc::SIGTERM);
    launcher.wait().unwrap();
    assert_gone(&ranks);
    assert!(second.is_ok());
}
