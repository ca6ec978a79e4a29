//! The tests' own guard against a child that hangs.

use std::panic::catch_unwind;
use std::path::Path;
use std::time::Duration;

use crate::child::{Watched, command};

#[test]
fn a_child_past_its_time_limit_is_killed_and_its_output_is_shown() {
    let mut child = command("sh").args(["-c", "echo stuck $((6 * 7)); exec sleep 600"]).start();
    child.wait_for_text("stuck 42");
    let process = format!("/proc/{}", child.id());
    let wait = std::panic::AssertUnwindSafe(|| child.with_time_limit(Duration::ZERO).finish());
    let message = catch_unwind(wait).unwrap_err().downcast::<String>().unwrap();
    assert!(message.ends_with("still runs:\nstuck 42\n"), "{message}");
    assert!(!Path::new(&process).exists());
}

#[test]
fn ctrl_c_reaches_a_child_though_the_tests_ignore_it() {
    let ignoring = "trap '' INT; exec \"$0\" --exact deadlines::ctrl_c_ends_a_child";
    let output =
        command("sh").args(["-c", ignoring]).arg(std::env::current_exe().unwrap()).finish();
    let report = String::from_utf8(output.stdout).unwrap();
    assert!(report.contains(" 1 passed"), "{report}");
}

#[test]
fn ctrl_c_ends_a_child() {
    let output = command("sh").args(["-c", "kill -INT $$; echo alive"]).finish();
    assert_eq!((output.status.code(), output.stdout.len()), (None, 0));
}
