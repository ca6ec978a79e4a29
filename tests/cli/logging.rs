//! What `-v` and `RUST_LOG` show on standard error.

use std::process::Command;

use crate::child::Watched;
use crate::support::{Desk, Outcome};

/// A run with these flags gets a warning and a note from the library.
const ODD_FLAGS: &str = "--master-addr 127.0.0.1 --tf32";
const WARNING: &str = "warning: with no --nnodes above 1, this machine runs the job alone";
const NOTE: &str = "note: TF32 is CUDA's alone, so it has no effect here";

/// The lines on standard error, after status 0.
#[track_caller]
fn log_of(mut command: Command, rust_log: &str) -> Vec<String> {
    let output = command.env("RUST_LOG", rust_log).finish();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{command:?}\n{log}");
    log.lines().map(Into::into).collect()
}

fn count(log: &[String], words: &str) -> usize {
    log.iter().filter(|line| line.contains(words)).count()
}

#[test]
fn by_default_only_warnings_and_notes_are_shown() {
    assert_eq!(log_of(Desk::new().train(ODD_FLAGS), ""), [WARNING, NOTE]);
}

#[test]
fn one_v_adds_info_from_each_rank() {
    let log = log_of(Desk::new().train("--nproc 2 --tf32 -v"), "");
    for rank in 0..2 {
        let device = format!("Z  INFO rank {rank} gradmesh::launch: starting the program device=");
        assert_eq!(count(&log, &device), 1, "{log:#?}");
    }
    assert!(log.contains(&NOTE.into()), "{log:#?}");
    assert_eq!(count(&log, "DEBUG"), 0, "{log:#?}");
}

#[test]
fn two_add_debug() {
    let log = log_of(Desk::new().train("--nproc 2 -vv"), "");
    assert_ne!(count(&log, "DEBUG rank 1 gradmesh_comms::node::links: "), 0, "{log:#?}");
}

#[test]
fn rust_log_overrides_the_flag() {
    let log = log_of(Desk::new().train(&format!("{ODD_FLAGS} -vv")), "gradmesh=warn");
    assert_eq!(log, [WARNING]);
}

#[test]
fn a_level_that_was_meant_for_another_program_hides_no_warning() {
    assert_eq!(log_of(Desk::new().train(ODD_FLAGS), "error"), [WARNING, NOTE]);
}

#[test]
fn a_bad_rust_log_is_ignored_with_a_warning() {
    let log = log_of(Desk::new().train(ODD_FLAGS), "gradmesh=loud");
    assert!(log[0].starts_with("warning: RUST_LOG=\"gradmesh=loud\" is ignored"), "{log:#?}");
    assert_eq!(log[1..], [WARNING, NOTE]);
}

#[test]
fn the_error_behind_an_exit_status_is_shown_once_whatever_the_filter() {
    for rust_log in ["", "off", "debug"] {
        let desk = Desk::new();
        let log = desk.train("--data absent.txt").env("RUST_LOG", rust_log).fails(2, &[]);
        let is_the_error = |line: &&str| line.starts_with("error: ") && line.contains("absent.txt");
        assert_eq!(log.lines().filter(is_the_error).count(), 1, "{rust_log}: {log}");
    }
}

#[cfg(feature = "quic")]
#[test]
fn quinn_is_heard_and_the_token_is_not() {
    let (desk, token) = (Desk::new(), "a-token-that-must-stay-out-of-the-log");
    let words = "train --model start --data text.txt --steps 1 --batch-size 2 --seq-len 8 \
                 --device cpu --threads 1 --out out --comms quic";
    // The launcher would make a fresh token, so the test starts the ranks.
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let logs = std::thread::scope(|scope| {
        let ranks = ["0", "1"].map(|rank| {
            let mut command = desk.command(words);
            command.envs([("RANK", rank), ("LOCAL_RANK", rank), ("GRADMESH_TOKEN", token)]);
            command.envs([("WORLD_SIZE", "2"), ("LOCAL_WORLD_SIZE", "2")]);
            command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
            scope.spawn(|| log_of(command, "trace"))
        });
        ranks.map(|rank| rank.join().unwrap()).concat()
    });
    assert_ne!(count(&logs, " quinn_proto::"), 0);
    assert_eq!(count(&logs, token), 0);
}

#[cfg(feature = "wgpu")]
#[test]
fn the_log_records_of_wgpu_are_shown_under_their_own_targets() {
    let log = log_of(Desk::new().command("doctor"), "wgpu=trace");
    assert_ne!(count(&log, " wgpu_core::"), 0, "{log:#?}");
    assert_eq!(count(&log, "log.target"), 0, "{log:#?}");
}
