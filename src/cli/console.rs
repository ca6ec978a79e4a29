//! Text for people. A closed pipe loses the text, and never the run.

use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};

use crate::messages::harmless;
use crate::units::bytes;

/// The latest progress bar, which lines must not run into.
static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Prints a line on standard output.
pub(super) fn say(line: impl AsRef<str>) {
    print_line(io::stdout(), line.as_ref());
}

/// Prints a line on standard error.
pub(super) fn note(line: impl AsRef<str>) {
    print_line(io::stderr(), line.as_ref());
}

fn print_line(mut stream: impl Write, line: &str) {
    let mut print = || drop(stream.write_all(format!("{line}\n").as_bytes()));
    match BAR.lock().ok().and_then(|bar| bar.as_ref()?.upgrade()) {
        Some(bar) => bar.suspend(print),
        None => print(),
    }
}

/// Prints a model's text as it comes. A terminal gets no control character to act on.
pub(super) fn show_text(text: &str) -> io::Result<()> {
    let mut out = io::stdout();
    let text = if out.is_terminal() { harmless(text) } else { text.to_owned() };
    out.write_all(text.as_bytes())?;
    out.flush()
}

/// A bar that disappears when it is dropped. `template` is in indicatif's syntax.
pub(super) fn progress_bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
    if let Ok(mut latest) = BAR.lock() {
        *latest = Some(bar.downgrade());
    }
    bar
}

/// A bar for `action` on the `total` bytes of `subject`. With no terminal, one line says so.
pub(super) fn byte_bar(action: &str, subject: &str, total: u64) -> ProgressBar {
    let message = harmless(&format!("{action} {subject}"));
    if !io::stderr().is_terminal() {
        note(format!("{message} ({})", bytes(total)));
    }
    progress_bar(total, "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left").with_message(message)
}
