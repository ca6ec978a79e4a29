//! The messages that a program's user must see, as `tracing` events.
//!
//! A program that sets no subscriber would lose them, so they then go to standard error. No other
//! code of either library writes there.

use std::io::{self, Write};

use tracing::Level;
use tracing::subscriber::NoSubscriber;

/// The target of events whose message is a whole line for the user, to be shown as it is.
pub const TARGET: &str = "gradmesh::notice";

/// Tells the user of a choice or a wait that they may not expect.
pub fn note(line: &str) {
    tracing::info!(target: TARGET, "{line}");
    if !has_subscriber() {
        write_to_stderr(line);
    }
}

/// Warns of a likely mistake or a fallback. `text` has no `warning:` prefix.
pub fn warning(text: &str) {
    tracing::warn!(target: "gradmesh", "{text}");
    if !has_subscriber() {
        write_to_stderr(&format!("warning: {text}"));
    }
}

/// Explains a failing exit status. Unlike the others, it also goes to standard error if the
/// subscriber filters it out.
pub fn failure(line: &str) {
    if tracing::event_enabled!(target: TARGET, Level::ERROR) {
        tracing::error!(target: TARGET, "{line}");
    } else {
        write_to_stderr(line);
    }
}

fn has_subscriber() -> bool {
    tracing::dispatcher::get_default(|current| !current.is::<NoSubscriber>())
}

/// One write, so that the ranks' lines do not interleave. No one is left to tell if it fails.
fn write_to_stderr(line: &str) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}
