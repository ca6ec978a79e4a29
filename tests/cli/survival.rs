//! Runs that are killed or signalled, or that meet another.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::checkpoints::disks::on_hosts;
use crate::checkpoints::{assert_unbroken, names_in};
use crate::child::{Running, Watched};
use crate::support::{Desk, Outcome};

/// A run that does not end by itself, once it has taken its first step, and its ranks' ids.
fn start_endless(desk: &Desk) -> (Running, Vec<i32>) {
    start(desk.train("--fsdp 3 --steps 1000000000"))
}

pub fn start(mut command: Command) -> (Running, Vec<i32>) {
    let mut launcher = command.start();
    launcher.wait_for_text("step 1/");
    let parent = format!("PPid:\t{}\n", launcher.id());
    let ranks = fs::read_dir("/proc").unwrap().filter_map(|entry| {
        let id: i32 = entry.ok()?.file_name().to_str()?.parse().ok()?;
        fs::read_to_string(format!("/proc/{id}/status")).ok()?.contains(&parent).then_some(id)
    });
    (launcher, ranks.collect())
}

pub fn process_of(rank: usize, ranks: &[i32]) -> i32 {
    let is_it = |id: &&i32| {
        let variables = fs::read(format!("/proc/{id}/environ")).unwrap();
        variables
            .split(|&byte| byte == 0)
            .any(|variable| variable == format!("RANK={rank}").as_bytes())
    };
    *ranks.iter().find(is_it).unwrap()
}

pub fn signal(id: i32, signal: i32) {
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
    signal(process_of(1, &ranks), libc::SIGKILL);
    let output = launcher.finish();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{errors}");
    assert_eq!(errors.matches("lost rank 1").count(), 2, "{errors}");
    assert_gone(&ranks);
}

#[test]
fn two_runs_cannot_write_one_folder() {
    let desk = Desk::new();
    let (launcher, ranks) = start_endless(&desk);
    let second = std::panic::catch_unwind(|| {
        desk.train("--overwrite").fails(2, &["another run"]);
        desk.train("--resume --fsdp 2").fails(2, &["another run"]);
        // Only its rank 1 would write there.
        std::os::unix::fs::symlink("out", desk.path("host1")).unwrap();
        on_hosts(&desk, 2, "RANK", "--overwrite").fails(2, &["on rank 1", "another run"]);
    });
    signal(launcher.id() as i32, libc::SIGTERM);
    launcher.finish();
    assert_gone(&ranks);
    assert!(second.is_ok());
}

#[test]
fn a_signal_to_any_process_makes_all_ranks_save_at_one_step() {
    use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
    let cases = [
        (Some(2), SIGTERM),
        (Some(0), SIGUSR1),
        (Some(1), SIGINT),
        (None, SIGINT),
        (None, SIGUSR1),
        (None, SIGHUP),
    ];
    for (rank, number) in cases {
        let desk = Desk::new();
        let (launcher, ranks) = start_endless(&desk);
        signal(rank.map_or(launcher.id() as i32, |rank| process_of(rank, &ranks)), number);
        let output = launcher.finish();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let step = desk.metrics("out").len();
        assert_eq!(names_in(&desk.path("out/checkpoints")), [format!("step-{step}")]);
        let flags = format!("--fsdp 3 --steps 1000000000 --stop-after {}", step + 2);
        desk.train(&format!("{flags} --resume")).succeeds();
        desk.train(&format!("{flags} --out whole")).succeeds();
        assert_eq!(desk.column("out", "loss"), desk.column("whole", "loss"));
    }
}

#[test]
fn a_second_ctrl_c_quits_at_once() {
    let desk = Desk::new();
    let (mut launcher, ranks) = start_endless(&desk);
    // The save can then never end.
    signal(process_of(1, &ranks), libc::SIGSTOP);
    signal(launcher.id() as i32, libc::SIGINT);
    std::thread::sleep(std::time::Duration::from_millis(700));
    assert!(!launcher.has_ended());
    signal(launcher.id() as i32, libc::SIGINT);
    assert_eq!(launcher.finish().status.code(), Some(128 + libc::SIGINT));
    assert_gone(&ranks);
}

#[test]
fn a_restart_goes_on_from_its_own_runs_checkpoint_though_it_was_to_overwrite() {
    let (desk, flags) = (Desk::new(), "--fsdp 3 --steps 200 --lr 0.001");
    desk.train(&format!("{flags} --out whole")).succeeds();
    desk.train("--seed 1 --stop-after 1").succeeds();
    let restarting = format!("{flags} --overwrite --max-restarts 1 --checkpoint-every 20");
    let (mut launcher, ranks) = start(desk.train(&restarting));
    launcher.wait_until("a checkpoint", || desk.path("out/checkpoints/step-20").exists());
    signal(process_of(2, &ranks), libc::SIGKILL);
    let output = launcher.finish();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && errors.contains("restart 1 of 1"), "{errors}");
    assert!(!errors.contains("starts at step 1"), "{errors}");
    assert_unbroken(&desk, "out");
}
